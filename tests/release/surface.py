"""Print the public surface of whichever secoc is installed, one fact to a line.

A fact is something that a program which follows the manual may rely on, so a later release must print it too.
At a release, save the output of `surface.py README.md docs/*.md` as surface.txt. It has the facts that those pages name.
"""

import enum
import inspect
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from importlib.metadata import distribution
from pathlib import Path

import can
import click
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import keymgmt
import secoc
from secoc_tools.cli import main

PROTOCOL_METHODS = {"__aenter__", "__aexit__", "__aiter__", "__anext__"}
# Under these JSON keys stand users' names or measured things, not keys of ours.
OPEN_TABLES = {
    *("buses", "nodes", "cpu_profiles", "cpu_percent", "added", "results", "faults_by_kind", "signals"),
    *("rejected", "not_sent", "dropped", "reasons", "control_rejected", "failed"),
    *("time", "versions", "waiting_for", "removed_holders", "differences", "fingerprints"),
}


def python_facts():
    for package in (secoc, keymgmt):
        for name in package.__all__:
            yield from described(f"{package.__name__}.{name}", getattr(package, name))
    for point in distribution("secoc").entry_points:
        yield f"entry point {point.group} {point.name} {point.value}"
        if point.name == "softcan":
            yield from described("softcan", point.load())


def described(name, thing):
    yield f"python {name}"
    if inspect.isfunction(thing):
        yield from parameters(name, thing)
    if not inspect.isclass(thing):
        return
    yield from (f"python {name} is a {base.__name__}" for base in thing.__mro__[1:-1])
    if issubclass(thing, enum.Enum):
        yield from (f"python {name}.{member.name} = {member.value}" for member in thing)
        return
    # A plug-in stops working if a new method is abstract, so the whole set is one fact.
    yield f"python {name} leaves abstract {sorted(getattr(thing, '__abstractmethods__', ()))}"
    for member, value in (dict.fromkeys(inspect.get_annotations(thing)) | vars(thing)).items():
        constructor = member == "__init__" and thing not in (secoc.Message, secoc.Cyclic)
        if constructor or member in PROTOCOL_METHODS or not member.startswith("_"):
            yield from described(f"{name}.{member}", value)


def parameters(name, function):
    found = inspect.signature(function).parameters.values()
    required = [each.name for each in found if each.default is each.empty]
    yield f"python {name} is {'async' if inspect.iscoroutinefunction(function) else 'plain'} and needs {required}"
    for position, each in enumerate(found):
        place = position if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"python {name}({each.name}: {place}{default})"


def command_facts(command=main, path="secoc"):
    yield f"command {path} needs {[each.opts[-1] for each in command.params if each.required]}"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"command {path} argument {position} takes {argument.nargs}"
    for option in (each for each in command.params if each not in arguments):
        takes = 0 if option.is_flag else option.nargs
        default = option.default if isinstance(option.default, int | float | str) and option.default else None
        for flag in option.opts:
            yield f"command {path} {flag} takes {takes}, repeats {option.multiple}, default {default}"
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from command_facts(command.get_command(None, name), f"{path} {name}")


def c_facts():
    """The places of fields are facts too, since a port may fill in a struct by position."""
    library = Path(secoc.__file__).with_name("c")
    for name in ("include/secoc.h", "ports/linux/secoc_linux.h", "ports/cortex_m/secoc_cortex_m.h"):
        text = re.sub(r"/\*.*?\*/", "", (library / name).read_text(), flags=re.DOTALL)
        yield from (f"c {name} {line.strip()}" for line in re.findall(r"#define \w+ .*", text))
        for kind, body, type_name in re.findall(r"typedef (enum|struct) \{(.*?)\} (\w+);", text, re.DOTALL):
            members = (" ".join(each.split()) for each in body.split("," if kind == "enum" else ";"))
            for place, member in enumerate(members):
                if member not in ("", "SECOC_EVENTS"):  # which only counts the others
                    yield f"c {name} {type_name}{f' {place}' * (kind == 'struct')}: {member}"
        for prototype in re.findall(r"^\w[\w *]*\([^;]*\);", text, re.MULTILINE):
            yield f"c {name} {' '.join(prototype.split())}"


def keys_in(value, path, open_table=False):
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            place = f"{path}.{'*' if open_table else key}"
            if not open_table:
                yield f"json {place}"
            yield from keys_in(inner, place, key in OPEN_TABLES and not open_table)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.stdout


def report(name, *arguments):
    return keys_in(json.loads(run(*name.split(), *arguments, "--json")), name.replace(" ", "-"))


def offline_facts():
    Path("plain.log").write_text("(1.0) chassis 080#01020304\n")
    Path("key.hex").write_text("00" * 16)
    yield from report("plan", "truck/chassis.dbc", "-o", "planned")
    yield from report("check", "truck")
    yield from report("provision", "truck")
    Path("ids.txt").write_text("VIN1\n")
    yield from report("provision", "truck", "--ids", "ids.txt", "-o", "line")
    yield from keys_in(json.loads(Path("line/manifest.json").read_text()), "manifest")
    yield from report("generate", "truck", "--node", "Engine", "-o", "engine")
    Path("chassis.dbc").write_text(Path("truck/chassis.dbc").read_text().replace("Deceleration", "Braking"))
    yield from report("plan", "chassis.dbc", "-o", "next", "--from", "truck")
    yield from report("diff", "truck", "next")
    yield from report("protect", "truck", "plain.log", "-o", "secured.log")
    yield from report("verify", "truck", "secured.log")
    last_line = len(Path("secured.log").read_text().splitlines())
    yield from report("explain", "truck", "--log", "secured.log", "--line", last_line)
    yield from report("simulate", "truck", "--seconds", 0.5)
    yield from report("doctor", "truck")
    yield from report("bench", "--seconds", 0.0001)
    slot = ("--uid", "00" * 15, "--slot", 4, "--auth-slot", 1, "--counter", 1, "--new-key", "key.hex")
    update = json.loads(run("she", "update", *slot, "--auth-key", "key.hex", "--json"))
    yield from keys_in(update, "she-update")
    yield from report("she confirm", *slot, "--m4", update["m4"], "--m5", update["m5"])


def live_facts(cleanup):
    def start(*arguments):
        command = [sys.executable, "-P", "-m", "secoc_tools", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        cleanup.enter_context(process)
        cleanup.callback(process.send_signal, signal.SIGTERM)
        return process

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start("bus").stderr.readline()
    gateway = start("gateway", "truck", "--json", "--metrics", port)
    joined = next(
        event for event in map(json.loads, gateway.stderr) if event["kind"] == "joined" and "node" in event
    )
    yield from keys_in(joined, "log")
    dump = start("dump", "truck", "--node", "Doors", "--json", "-n", 1)
    brake = cleanup.enter_context(can.Bus("chassis", "secoc", vehicle="truck", node="Brake"))
    while dump.poll() is None:
        brake.send(can.Message(arbitration_id=0xB0, is_extended_id=False, data=b"ab"))
        time.sleep(0.05)
    yield from keys_in(json.loads(dump.stdout.readline()), "dump")
    yield from keys_in(brake.status(), "status()")
    with can.Bus("chassis", "softcan") as wire:  # so that the metrics have a rejection to label
        for can_id in (0xB0, 0x10):  # a message, and the first of the ids for syncs
            wire.send(can.Message(arbitration_id=can_id, is_extended_id=False, data=b"ab"))
    while not json.loads(run("keys", "status", "truck", "--json"))["reports"]:
        time.sleep(0.05)
    yield from report("top", "truck")
    yield from report("keys reload", "truck")
    yield from report("keys recover", "truck")
    yield from report("keys status", "truck")
    yield from report("keys revoke", "truck", "Doors")
    yield from report("keys rotate", "truck")
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/metrics"
    )
    for family in text_string_to_metric_families(page.read().decode()):
        yield f"metric {family.name} is a {family.type}"
        yield from (f"metric {sample.name} has labels {sorted(sample.labels)}" for sample in family.samples)


def name_in(fact):
    """What a page has to spell in order to show the fact."""
    pattern = {
        "c": r"\(\*(\w+)\)|(\w+)\(|#define (\w+)|(SECOC_\w+)|(\w+)(?:\[.*\])?$",
        "command": r"([\w-]+) (?:takes \d+, |needs|argument)",
        "entry": r"point (\S+)",
        "json": r"(\w+)$",
        "metric": r"metric (\w+)",
        "python": r"\((\w+):|(\w+)(?: is | leaves | = |$)",
    }[fact.split()[0]]
    return next(filter(None, re.search(pattern, fact).groups()))


def shown(facts, pages):
    manual = "\n".join(Path(page).read_text() for page in pages)
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    return {fact for fact in facts if re.search(rf"(?<![\w-]){re.escape(name_in(fact))}(?![\w-])", code)}


if __name__ == "__main__":
    pages = [Path(page).resolve() for page in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        os.chdir(folder)
        os.environ |= {"SECOC_RUNTIME_DIR": folder, "SECOC_SOFTCAN": f"{folder}/hub"}
        run("demo", "--copy-to", "truck")
        facts = {*python_facts(), *command_facts(), *c_facts(), *offline_facts(), *live_facts(cleanup)}
    print(*sorted(shown(facts, pages) if pages else facts), sep="\n")
