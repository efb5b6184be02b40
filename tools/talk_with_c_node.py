"""For test-install: the truck's Engine in C and its Gearbox in Python verify each other's frames."""

import subprocess
import time

import can

ENGINE = ["engine/secoc-node", "engine.img"]
ROUNDS = 200

request = can.Message(arbitration_id=0x0C11_0003, data=b"abc")
with (
    can.Bus(
        interface="secoc", channel="powertrain", vehicle="truck", node="Gearbox", timeout_s=60
    ) as gearbox,
    subprocess.Popen(ENGINE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as engine,
):
    for _ in range(ROUNDS):
        engine.stdin.write("0C100000#0102030405060708\n")
        if status := gearbox.recv(0.3):
            break
    assert status and status.data == bytes(range(1, 9)), status
    for _ in range(10):
        gearbox.send(request)
        time.sleep(0.1)
    printed, _ = engine.communicate(timeout=60)
    assert "0C110003#616263" in printed, printed
    print(f"secoc-node and Python verified each other: {printed.splitlines()[0]}")
