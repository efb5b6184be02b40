import re
import shlex
import subprocess

import click
import msgspec
import pytest

from dbc.config import schema
from secoc_tools.cli import main
from tests.support import ROOT, cli, cli_json, write_vehicle


def commands(group=main, path=()):
    yield path
    for name in group.list_commands(None) if isinstance(group, click.Group) else ():
        yield from commands(group.get_command(None, name), (*path, name))


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_every_help_has_an_example_with_real_options_and_is_documented(path):
    text = cli(*path, "--help").stdout
    example = re.search(r"Examples?:\n((?: +.*\n)+)", text)[1]
    assert f"secoc {' '.join(path)}".strip() in example
    if path:
        assert all(
            word in text.partition("Options:")[2] for word in shlex.split(example) if word.startswith("--")
        )
        assert f"`{' '.join(path)}" in (ROOT / "docs" / "commands.md").read_text()


def test_the_demo(spawn):
    demo = spawn("demo")
    assert demo.wait() == 0, demo.err
    for shown in (
        "with no key service",
        "Suspension keeps time",
        "joined",
        "rejected forged",
        "rejected replayed",
        "resign",
        "rotated",
        "Brake is back",
        "Cruise: 2 x own_id",
    ):
        assert shown in demo.out


def test_the_doctor_gives_a_command_for_each_finding(tmp_path):
    path = write_vehicle(
        tmp_path,
        'interface = "socketcan"\nchannel = "no; such"\nmessages.Door = {}',
        top='key_service.node = "S"',
    )
    findings = cli_json("doctor", path, status=1)["findings"]
    mends = " ".join(finding["mend"] for finding in findings)
    assert all(finding["mend"] for finding in findings if finding["level"] != "ok")
    assert "ip link add dev 'no; such'" in mends
    assert "secoc provision" in mends


def test_every_key_of_vehicle_toml_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    tables = [
        kind
        for kind in vars(schema).values()
        if isinstance(kind, type) and kind.__module__ == schema.__name__
    ]
    names = {field.encode_name for table in tables for field in msgspec.structs.fields(table)}
    assert [name for name in names if not re.search(rf"[`\[.]{name}[`\].]", page)] == []


def test_the_doctor_s_command_moves_a_node_to_another_back_end(truck, token):
    options = ", ".join(f'{name} = "{value}"' for name, value in token().items())
    truck.write_text(
        f'{truck.read_text()}\n[nodes.Brake.hsm]\nbackend = "pkcs11"\noptions = {{ {options} }}\n'
    )
    assert "move its folder away" in cli("provision", truck, status=2).stderr
    (mend,) = (f["mend"] for f in cli_json("doctor", truck, status=1)["findings"] if f["level"] == "problem")
    move, provision = map(shlex.split, mend.split(" && "))
    subprocess.run(move, check=True)
    cli(*provision[1:])
    assert cli_json("doctor", truck)["ok"]
