"""Mutation-test the code that decides to accept, to count and to grant.

Each mutant changes one operator, constant, condition or statement, and must make a test fail.
Those that may survive are listed with their reasons in tools/survivors.txt, a line for each.

    python tools/mutate.py [SOURCE...]
    python tools/mutate.py --list sources|tests
"""

import ast
import copy
import gc
import os
import signal
import sys
import tempfile
import types
from collections import Counter
from itertools import pairwise
from multiprocessing.sharedctypes import RawValue
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol


def tests_in(package, *topics):
    return [f"tests/{package}/test_{topic}.py" for topic in topics]


PROTOCOL = tests_in(
    "keymgmt", "join", "sync", "rotation", "restart", "revocation", "patience", "follower", "transcript"
)
CARRIERS = tests_in("secoc", "carriers", "senders")
STATIC = tests_in("secoc", "stored_counters", "single_counter", "static_sync", "other_makers")
FOLDERS = tests_in("keymgmt", "folders") + tests_in("keymgmt/v2", "provision")
ENROLMENT = tests_in("keymgmt", "enrolment")
ROUTING = tests_in("gateway", "hops")
TARGETS = {
    "secoc/core/pdu.py": tests_in("secoc", "pdu", "pdu_parts", "other_makers"),
    "secoc/core/freshness/periods.py": tests_in("secoc", "periods", "other_makers"),
    "secoc/core/freshness/single_counter.py": STATIC,
    "secoc/core/freshness/static_sync.py": tests_in("secoc", "static_sync"),
    "secoc/core/verifier.py": STATIC + CARRIERS + tests_in("keymgmt/v2", "pacing"),
    "secoc/core/static_keys.py": STATIC,
    "secoc/core/stored_counters.py": STATIC,
    "secoc/core/station.py": [
        *tests_in("secoc", "station", "recordings", "j1939"),
        *tests_in("keymgmt/v2", "reports"),
        *tests_in("native", "pump"),
        *STATIC,
        *CARRIERS,
        *ROUTING,
    ],
    **{f"secoc/core/carriers/{name}.py": CARRIERS for name in ("ends", "frame", "companion", "isotp")},
    "secoc/core/key_channels.py": tests_in("secoc", "key_transfers"),
    "gateway/routing/router.py": ROUTING,
    "gateway/routing/table.py": ROUTING,
    "dbc/config/route_rules.py": tests_in("dbc", "route_rules"),
    "keymgmt/store.py": tests_in("keymgmt", "key_store") + FOLDERS,
    "keymgmt/storage/folder.py": FOLDERS,
    "keymgmt/storage/provision.py": FOLDERS,
    "keymgmt/enrolment/exchange.py": ENROLMENT,
    "keymgmt/enrolment/identity.py": ENROLMENT,
    **{
        f"keymgmt/session/v1/{name}.py": PROTOCOL
        for name in ("protocol", "generations", "keyring", "agent", "service", "admission", "peers")
    },
    "keymgmt/session/v2/time/frames.py": tests_in("keymgmt/v2", "bytes"),
    "keymgmt/session/v2/time/runs.py": tests_in("keymgmt/v2", "clock"),
    "keymgmt/session/v2/admission.py": tests_in("keymgmt/v2", "joins", "changes"),
}
PAIRS = [
    (ast.Lt, ast.LtE),
    (ast.Gt, ast.GtE),
    (ast.Eq, ast.NotEq),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
    (ast.Add, ast.Sub),
    (ast.LShift, ast.RShift),
    (ast.BitAnd, ast.BitOr),
    (ast.And, ast.Or),
]
SWAPS = dict(PAIRS) | {second: first for first, second in PAIRS}
LONGEST_SECONDS = 60  # of CPU, for the tests of a file with no mutant in it
BLOCKED_SECONDS = 120  # a mutant that waits for a lock uses no CPU
TOO_SLOW = {"test_rotations_leave_no_memory_behind"}


def replacements(node):
    changed = copy.copy(node)
    if isinstance(node, ast.Compare):
        for at, operator in enumerate(node.ops):
            yield ast.Compare(
                node.left, [*node.ops[:at], SWAPS[type(operator)](), *node.ops[at + 1 :]], node.comparators
            )
    elif isinstance(node, ast.BinOp | ast.BoolOp) and type(node.op) in SWAPS:
        changed.op = SWAPS[type(node.op)]()
        yield changed
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int):
        yield ast.Constant(node.value + 1)
    elif isinstance(node, ast.Name) and node.id in ("min", "max"):
        yield ast.Name("min" if node.id == "max" else "max", ast.Load())
    elif isinstance(node, ast.If):
        changed.test = ast.Constant(False)
        yield changed
    elif isinstance(node, ast.Assign | ast.AugAssign) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    ):
        yield ast.Pass()


def mutants(tree):
    """Changes the tree in place, yields a description, and changes it back."""

    def visit(parent, function):
        for name, value in ast.iter_fields(parent):
            if name in ("annotation", "returns", "defaults", "kw_defaults") or isinstance(
                parent, ast.Assert | ast.JoinedStr
            ):
                continue
            for at, node in enumerate(value if isinstance(value, list) else [value]):
                if not isinstance(node, ast.AST):
                    continue
                put = (
                    (lambda new, v=value, at=at: v.__setitem__(at, new))
                    if isinstance(value, list)
                    else (lambda new, n=name: setattr(parent, n, new))
                )
                for new in replacements(node) if function else ():
                    put(new)
                    before, after = (ast.unparse(each).split("\n")[0][:90] for each in (node, new))
                    yield node.lineno, f"{function}: {before} -> {after}"
                    put(node)
                yield from visit(node, node.name if isinstance(node, ast.FunctionDef) else function)

    return visit(tree, None)


def code_objects(code):
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from code_objects(constant)


class Mutator:
    """A pytest plug-in. Tests are collected once, and each mutant runs them in a fork."""

    def __init__(self, sources):
        self.sources, self.total, self.survivors = sources, 0, Counter()
        self.finished = False
        lines = Path(__file__).with_name("survivors.txt").read_text().splitlines()
        self.explained = Counter(line.strip() for line in lines if line.startswith(" "))
        self._running = RawValue("i")  # which test the fork has reached

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            pytest.exit("some tests cannot be collected")
        for source in self.sources:
            tests = [item for item in session.items if item.nodeid.partition("::")[0] in TARGETS[source]]
            self.mutate(source, [test for test in tests if test.name not in TOO_SLOW])
        self.finished = True
        return True

    def mutate(self, source, tests):
        path = str(Path(source).resolve())
        functions = [
            f
            for f in gc.get_objects()
            if isinstance(f, types.FunctionType) and f.__code__.co_filename == path
        ]
        tree = ast.parse(Path(source).read_text())
        before = os.times().children_user
        if not (functions and self.passes(tree, functions, tests, LONGEST_SECONDS)):
            pytest.exit(f"the tests of {source} fail as it is, or are too slow")
        # With time to spare, so that no mutant dies only because the tests are slow.
        seconds = 3 * (os.times().children_user - before) + 1
        total = killed = 0
        for line, change in mutants(tree):
            total += 1
            if self.passes(tree, functions, tests, seconds):
                name = f"{source} {change}"
                self.survivors[name] += 1
                if self.survivors[name] > self.explained[name]:
                    print(f"line {line}: {name}", flush=True)
            else:
                killed += 1
                tests.insert(0, tests.pop(self._running.value))  # it is likely to kill the next one too
        if not self.passes(tree, functions, tests, seconds):
            pytest.exit(f"the tests of {source} depend on their order, so their kills mean nothing")
        self.total += total
        print(f"{source}: {killed} of {total}", flush=True)

    def passes(self, tree, functions, tests, seconds):
        module = compile(ast.fix_missing_locations(tree), functions[0].__code__.co_filename, "exec")
        codes = {(code.co_qualname, code.co_firstlineno): code for code in code_objects(module)}
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)  # of CPU, so a busy machine kills nobody
            signal.alarm(BLOCKED_SECONDS)
            gc.disable()
            for function in functions:
                function.__code__ = codes[function.__code__.co_qualname, function.__code__.co_firstlineno]
            for number, (test, following) in enumerate(pairwise([*tests, None])):
                self._running.value = number
                runtestprotocol(test, log=False, nextitem=following)
            os._exit(0)
        finally:
            os._exit(1)  # a fork that returned would remove the folder that the others use

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call):
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            os._exit(1)  # sooner than pytest could describe it


def main(sources):
    mutator, tests = Mutator(sources), sorted({test for source in sources for test in TARGETS[source]})
    with tempfile.TemporaryDirectory() as folder:
        pytest.main(["-q", "-s", "-p", "no:xdist", "--basetemp", f"{folder}/tests", *tests], [mutator])
    if not mutator.finished:
        return True
    for line in sorted(mutator.explained - mutator.survivors):
        if line.split()[0] in sources:
            print(f"listed, but no longer survives: {line}")
    killed = mutator.total - mutator.survivors.total()
    print(f"{killed} of {mutator.total} mutants killed ({killed / mutator.total:.1%})")
    return killed < 0.95 * mutator.total or not mutator.survivors <= mutator.explained


if __name__ == "__main__":
    if sys.argv[1:2] == ["--list"]:
        print(
            *(
                TARGETS
                if sys.argv[2] == "sources"
                else sorted({t for tests in TARGETS.values() for t in tests})
            )
        )
    else:
        sys.exit(main(sys.argv[1:] or list(TARGETS)))
