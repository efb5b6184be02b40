"""Every kind of file that a user brings: unusable, or beyond a limit."""

import gzip
import json
import struct
import sys

import pytest

from dbc.config.load import load_vehicle
from tests.support import STATIC, cli, message, write_vehicle

HEAD = 'format = 3\nkey_service.node = "S"\n[buses.pt]\ndbc = "pt.dbc"\n'
VERIFY = ("verify", "vehicle.toml", "--key", "k=key.hex")
CAPPED = (
    "import resource, secoc_tools.cli; resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30));"
    "secoc_tools.cli.main()"
)
USED_BY = {
    "vehicle.toml": ("check", "vehicle.toml"),
    "pt.dbc": ("check", "vehicle.toml"),
    "pt.arxml": ("plan", "pt.arxml", "-o", "planned"),
    "cpu.json": ("check", "vehicle.toml", "--cpu", "cpu.json"),
    "key.hex": ("keys", "import", "vehicle.toml", "k", "key.hex"),
    "keys/A/store.json": ("send", "vehicle.toml", "--node", "A", "Door"),
    "keys/A/counters.json": ("send", "vehicle.toml", "--node", "A", "Door"),
    **{f"a.{suffix}": (*VERIFY, f"a.{suffix}") for suffix in ("log", "log.gz", "asc", "csv", "trc", "blf")},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "key.hex").write_text("00" * 16)
    cli("provision", write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1"))
    return tmp_path


@pytest.mark.parametrize("name", USED_BY)
@pytest.mark.parametrize("content", [None, b"", bytes(range(256)) * 4], ids=["missing", "empty", "binary"])
def test_an_unusable_file_is_named(folder, name, content):
    (folder / name).unlink(missing_ok=True) if content is None else (folder / name).write_bytes(content)
    assert name in cli(*USED_BY[name], status=2).stderr


@pytest.mark.parametrize("name", ["vehicle.toml", "cpu.json", "keys/A/store.json", "keys/A/counters.json"])
def test_a_newer_format_is_named(folder, name):
    (folder / name).write_text("format = 4" if name.endswith("toml") else json.dumps({"format": 4}))
    assert f"{name}: has format 4" in cli(*USED_BY[name], status=2).stderr


def lines(template, count):
    return "".join(template.format(n=n, id=0x80000000 | n) for n in range(count))


def messages(count, length=8):
    return lines(f"BO_ {{id}} M{{n}}: {length} A\n", count)


def blf_with_a_huge_block():
    header = struct.pack("<4sL", b"LOGG", 144).ljust(144, b"\0")
    return header + struct.pack("<4sHHLL", b"LOBJ", 16, 1, 0xF000_0000, 10) + bytes(99)


TOO_MUCH = {
    "a value is nested too deeply": lambda: {"vehicle.toml": HEAD + "x = " + "[" * 100_000},
    "5: a key is nested deeper than 16": lambda: {"vehicle.toml": HEAD + "x = {" + "a." * 400_000 + "a = 1}"},
    "500,000 keys, tables": lambda: {"vehicle.toml": HEAD + lines("[t{n}" + ".a" * 15 + "]\n", 90_000)},
    "1: a number is far too long": lambda: {"vehicle.toml": "format = 0x" + "f" * 100_000},
    "not valid TOML": lambda: {"vehicle.toml": HEAD + "\n" * 1_000_000 + "x"},
    "64 buses": lambda: {"vehicle.toml": HEAD + lines("[buses.b{n}]\n", 64)},
    "1,000 routes": lambda: {"vehicle.toml": HEAD + "[[routes]]\n" * 1001},
    "250 receivers": lambda: {"vehicle.toml": HEAD + f"receivers = {['B'] * 251}"},
    "250 nodes; ": lambda: {
        "vehicle.toml": HEAD + lines("messages.M{n}.sender = 'N{n}'\n", 5000),
        "pt.dbc": messages(5000),
    },
    "1000 other problems": lambda: {
        "vehicle.toml": HEAD + lines("messages.X{n} = {{}}\n", 10_000),
        "pt.dbc": messages(10_000),
    },
    "10,000 messages in routes": lambda: {
        "vehicle.toml": HEAD
        + f"[[routes]]\nfrom = 'pt'\nto = 'pt'\naction = 'pass'\nmessages = {['Door'] * 99}\n" * 102
    },
    "20,000 messages in a vehicle": lambda: {
        "vehicle.toml": HEAD + lines("[buses.b{n}]\ndbc = 'pt.dbc'\n", 63),
        "pt.dbc": messages(10_000),
    },
    "2,000,000 bytes in all": lambda: {"pt.dbc": message() + messages(9000, 65_000)},
    "pt.dbc:1: more than the limit of 250 nodes": lambda: {"pt.dbc": "BU_: " + lines("N{n} ", 1_000_000)},
    "10,000 messages; ": lambda: {"pt.dbc": messages(10_001)},
    "500,000 statements": lambda: {"pt.dbc": message() + "BS_\n" * 4_000_000},
    "3,000,000 tags": lambda: {"pt.arxml": "<a/>" * 3_000_001},
    "200 levels": lambda: {"pt.arxml": "<AUTOSAR>" + "<a>" * 100_000 + "</a>" * 100_000 + "</AUTOSAR>"},
    "a.log:1: the line is longer": lambda: {"a.log": "x" * 1_000_000},
    "a.log.gz:1: the line is longer": lambda: {"a.log.gz": gzip.compress(b"x" * (1 << 24)) * 100},
    "a.asc:1: the line is longer": lambda: {"a.asc": "x" * 1_000_000},
    "a.blf:0: a block is larger than the limit": lambda: {"a.blf": blf_with_a_huge_block()},
    "store.json: damaged": lambda: {"keys/A/store.json": '{"format": 1, "content": ' + "[" * 1_000_000},
}


def refusal(spawn, name):
    process = spawn(*USED_BY[name], command=(sys.executable, "-c", CAPPED))
    assert process.wait() == 2 and "Traceback" not in process.err, process.err
    return process.err


@pytest.mark.parametrize("cause", TOO_MUCH)
@pytest.mark.slow
def test_beyond_a_limit_is_refused_within_1_gb(folder, spawn, cause):
    for name, content in TOO_MUCH[cause]().items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert cause in refusal(spawn, name)


@pytest.mark.parametrize("name", USED_BY)
@pytest.mark.slow
def test_an_endless_file_is_refused_within_1_gb(folder, spawn, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("/dev/zero")
    assert name in refusal(spawn, name)


@pytest.mark.parametrize("quote", ['"', "'", '"""\n', "'''\n"])
def test_strings_and_comments_count_towards_no_limit_and_hide_nothing(folder, quote):
    dotted, vehicle = ", " + "00." * 20 + "00", folder / "vehicle.toml"
    text = f"{HEAD}# {dotted}\noptions = {{a = {quote}{dotted}{quote.strip()}, b = 1}}\n"
    vehicle.write_text(text)
    assert load_vehicle(vehicle).buses["pt"].options == {"a": dotted, "b": 1}
    vehicle.write_text(text.replace(", b = 1", f"{dotted} = 1"))
    assert f":{len(text.splitlines())}: a key is nested" in cli("check", vehicle, status=2).stderr


@pytest.mark.parametrize(
    ("module", "cause"), [("reader", "2 signals; "), ("databases", "2 signals in a vehicle")]
)
def test_signals_are_limited_in_a_file_and_in_a_vehicle(folder, monkeypatch, module, cause):
    monkeypatch.setattr(f"dbc.formats.{module}.MAX_SIGNALS", 2)  # the real limit takes seconds to reach
    (folder / "pt.dbc").write_text(message() + message("Lock", 1))
    cli("check", "vehicle.toml")
    (folder / "pt.dbc").write_text(message() + message("Lock", 1) + message("Horn", 2))
    assert cause in cli("check", "vehicle.toml", status=2).stderr
