"""The Cruise controller, with python-can: brake until there is pressure. Usage: cruise.py FOLDER"""

import sys
from pathlib import Path

import can
import cantools

vehicle = Path(sys.argv[1])
database = cantools.database.load_file(vehicle / "chassis.dbc")
request, status = (database.get_message_by_name(name) for name in ("BrakeRequest", "BrakeStatus"))

with can.Bus(interface="secoc", channel="chassis", vehicle=vehicle, node="Cruise") as bus:
    bus.set_filters([{"can_id": status.frame_id, "can_mask": 0x7FF, "extended": False}])
    data = request.encode({"Deceleration": 2.5, "Mode": "Comfort"})
    bus.send_periodic(can.Message(arbitration_id=request.frame_id, is_extended_id=False, data=data), 0.02)
    for frame in bus:
        if pressure := status.decode(frame.data)["Pressure"]:
            print(f"braking at {pressure} bar")
            break
