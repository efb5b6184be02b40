"""A small vehicle whose Brake is a supplier's ECU."""

from tests.support import cli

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
    path = folder / "vehicle.toml"
    text = path.read_text().replace('stack = "autosar"', 'stack = "autosar"\nuds_ids = [0x7E0, 0x7E8]')
    path.write_text(text)
    return path
