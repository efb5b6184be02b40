"""A small vehicle whose Brake is a supplier's ECU."""

import shutil

import tomlkit

from tests.support import cli, cli_json

DBC = """BU_: Cruise Brake Dash
BO_ 256 Request: 8 Cruise
 SG_ Decel : 0|16@1+ (0.01,0) [0|20] "m/s2" Brake
 SG_ Mode : 16|2@1+ (1,0) [0|3] "" Brake
BO_ 257 Status: 4 Brake
 SG_ Pressure : 0|16@1+ (0.01,0) [0|20] "bar" Cruise
BO_ 258 Lamp: 2 Cruise
 SG_ On : 0|8@1+ (1,0) [0|3] "" Dash
BO_ 259 Seen: 2 Dash
 SG_ On : 0|8@1+ (1,0) [0|3] "" Cruise
BA_DEF_ BO_ "GenMsgCycleTime" INT 0 10000;
BA_DEF_ SG_ "GenSigStartValue" INT 0 10000;
BA_ "GenMsgCycleTime" BO_ 256 10;
BA_ "GenMsgCycleTime" BO_ 257 10;
BA_ "GenMsgCycleTime" BO_ 258 10;
BA_ "GenMsgCycleTime" BO_ 259 10;
BA_ "GenSigStartValue" SG_ 256 Mode 2;
"""
ECHO = "Request.Decel=Status.Pressure"
DELIVERY_KEY = bytes(range(16))


def plan_mixed(folder, *options, dbc=DBC):
    (folder / "pt.dbc").write_text(dbc)
    (folder / "delivery.hex").write_text(DELIVERY_KEY.hex())
    cli("plan", folder / "pt.dbc", "-o", folder, "--stack", "Brake=autosar", *options)
    return _with_uds_ids(folder / "vehicle.toml", 0x7E0)


def _with_uds_ids(path, first):
    document = tomlkit.parse(path.read_text())
    for number, table in enumerate(t for t in document["nodes"].values() if t.get("stack") == "autosar"):
        table["uds_ids"] = [first + number, first + 8 + number]
    path.write_text(tomlkit.dumps(document))
    return path


def plan_ford(folder, corpus):
    """A third of its ECUs on each stack, at the bit rates that `plan` advises, with the petrol engine."""
    stacks = {
        "autosar": ("ABS_ESC", "PSCM", "IPMA_ADAS", "TCCM", "ECM_Diesel"),
        "legacy": ("GWM", "SOBDMC_HPCM_FD1", "CMR_DSMC", "VDM", "TSTR"),
    }
    dbc = shutil.copy(corpus / "dbc" / "ford_lincoln_base_pt.dbc", folder / "pt.dbc")
    (folder / "delivery.hex").write_text(DELIVERY_KEY.hex())
    options = [f"--stack={node}={stack}" for stack, nodes in stacks.items() for node in nodes]
    advice = cli_json("plan", dbc, "-o", folder, *options, status=1)["advice"][0]
    rates = advice.rpartition(": ")[2].split()
    cli("plan", dbc, "-o", folder, "--fresh", *options, *rates, status=1)
    path = _with_uds_ids(folder / "vehicle.toml", 0x6F0)
    document = tomlkit.parse(path.read_text())
    for node in ("ECM_Diesel", "PCM_HEV", "TCM_DSL"):
        document["nodes"].setdefault(node, {})["fitted"] = False
    path.write_text(tomlkit.dumps(document))
    cli("plan", dbc, "-o", folder)
    return path
