"""Check each model, and then that each fault planted in it is caught. docs/proofs.md describes them.

Usage: prove.py [MODEL ...], such as time.pml. With no argument, it checks them all.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent


class Spin(NamedTuple):
    """Each entry is a set of -D switches. Every other switch that a model tests is a planted fault."""

    sizes: tuple[str, ...] = ("",)
    known_gaps: tuple[str, ...] = ()  # these fail as the code does


class Substitution(NamedTuple):
    """A planted fault: `old` becomes `new` wherever it stands, and then `query` must fail."""

    old: str
    new: str
    query: str


class Outcome(NamedTuple):
    case: str
    as_expected: bool
    summary: str
    output: str


SPIN = {
    "time.pml": Spin(sizes=("", "RUNS=1 PERIODS=6"), known_gaps=("TIMEKEEPER_MISSES_A_STEP",)),
    "failover.pml": Spin(),
    "keychange.pml": Spin(),
    "revocation.pml": Spin(),
}

_ANSWER = "authentication? Timekeeper -> Node: answer"
VERIFPAL = {
    "time.vp": {
        "ANSWER_OMITS_NONCE": Substitution("node_name, nonce)", "node_name)", _ANSWER),
        "ANSWER_OMITS_RUN": Substitution(
            "CONCAT(run, period)", "period", "authentication? Timekeeper -> Node: run"
        ),
        "ANSWER_OMITS_FLOOR": Substitution(
            "answer_kind, floor,", "answer_kind,", "authentication? Timekeeper -> Node: floor"
        ),
        "ONE_PAIR_KEY_FOR_ALL": Substitution("pair_label, other_name", "pair_label, node_name", _ANSWER),
    },
    "join.vp": {
        "CONTEXT_OMITS_NONCE": Substitution(
            "CONCAT(nonce, service_run,", "CONCAT(service_run,", "authentication? Service -> Node: welcome"
        ),
        "COOKIE_NEVER_CHANGES": Substitution(
            "CONCAT(nonce, answered)", "nonce", "authentication? Node -> Service: proof"
        ),
        "BASE_KEY_NOT_WRAPPED": Substitution(
            "ENC(storage_key, base_key)", "ENC(nil, base_key)", "confidentiality? base_key"
        ),
    },
}


def run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}\n{' '.join(command)} ended with status {done.returncode}")
    return done.stdout


def search(folder: Path, model: str, switches: str, *, must_hold: bool) -> tuple[bool, str, str]:
    """pan exits with 0 after a violation and after a search that was cut short, so read what it says."""
    shutil.copy(HERE / model, folder)
    run(folder, "spin", *(f"-D{switch}" for switch in switches.split()), "-a", model)
    run(folder, "cc", "-O1" if must_hold else "-O0", "-w", "-DSAFETY", "-DNOREDUCE", "-o", "pan", "pan.c")
    output = run(folder, "./pan", "-m200000", "-n")
    states = re.search(r"(\d+) states, stored", output)
    cut_short = re.search("Search not completed|depth too small|out of memory", output)
    holds = bool(states) and "errors: 0" in output and not cut_short
    violated = "assertion violated" in output
    verdict = "holds" if holds else "violated" if violated else "undecided"
    return holds if must_hold else violated, f"{verdict}, {int(states[1]) if states else 0:,} states", output


def check_spin(folder: Path, model: str) -> Iterator[Outcome]:
    sizes, known_gaps = SPIN[model]
    for size in sizes:
        yield Outcome(size or "clean", *search(folder, model, size, must_hold=True))
    # A bound is a switch too, but the model gives it a default.
    source = (HERE / model).read_text()
    tested = re.findall(r"^#(?:ifn?def |elif defined\()(\w+)", source, re.MULTILINE)
    for switch in dict.fromkeys(tested):
        if f"#define {switch} " not in source:
            kind = "gap" if switch in known_gaps else "fault"
            yield Outcome(f"{kind} {switch}", *search(folder, model, switch, must_hold=False))


def verify(folder: Path, model: str, source: str, must_fail: str = "") -> tuple[bool, str, str]:
    (folder / model).write_text(source)
    output = run(folder, "verifpal", "verify", "--quiet", "--color", "never", model)
    queries = source.partition("queries[")[2].count("?")
    held = len(re.findall(r"PASS \+ \w+\? .*\[search exhausted", output))
    failed = [query.strip() for query in re.findall(r"FAIL x (\w+\? [^[\n]+)", output)]
    holds = 0 < held == queries
    verdict = "holds" if holds else "violated" if failed else "undecided"
    return must_fail in failed if must_fail else holds, f"{verdict}, {held} of {queries} queries pass", output


def check_verifpal(folder: Path, model: str) -> Iterator[Outcome]:
    """A fault keeps all the queries, though that is slow: what Verifpal finds for one depends on the rest."""
    source = (HERE / model).read_text()
    yield Outcome("clean", *verify(folder, model, source))
    for name, (old, new, query) in VERIFPAL[model].items():
        yield Outcome(f"fault {name}", *verify(folder, model, source.replace(old, new), query))


def main(arguments: list[str]) -> int:
    models = [Path(argument).name for argument in arguments] or [*SPIN, *VERIFPAL]
    for model in models:
        if model not in SPIN and model not in VERIFPAL:
            sys.exit(f"there is no model {model}; choose from {', '.join([*SPIN, *VERIFPAL])}")
        for tool in ("spin", "cc") if model in SPIN else ("verifpal",):
            if not shutil.which(tool):
                sys.exit(f"{model} needs {tool}, which is not on PATH; see docs/proofs.md")
    surprises = 0
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            began = time.monotonic()
            for outcome in (check_spin if model in SPIN else check_verifpal)(Path(folder), model):
                mark, seconds = "ok" if outcome.as_expected else "FAIL", time.monotonic() - began
                print(f"{mark:5}{model:16}{outcome.case:34}{outcome.summary:34}{seconds:5.1f} s", flush=True)
                if not outcome.as_expected:
                    surprises += 1
                    print(outcome.output)
                began = time.monotonic()
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
