"""Run the firmware in QEMU, on the truck's powertrain bus. Usage: run.py BOARD ELF IMAGE

IMAGE is the board's flash from the store onwards. Ctrl-C cuts the power, and leaves the flash there.
The signal USR1 cuts the power and restores it.
"""

import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import can

STORE_ADDRESS, FLASH_BYTES = 0x3C000, 0x2800  # as in memory.ld
EXTENDED, TEXT_ID = 0x8000_0000, 0xFFFF_FFFF


class InterruptedByPowerCut(BaseException):
    pass


def to_board(serial: socket.socket, message: can.Message) -> None:
    if not (message.is_error_frame or message.is_remote_frame):
        can_id = message.arbitration_id | (EXTENDED if message.is_extended_id else 0)
        with suppress(OSError):  # the power is off
            serial.sendall(bytes([4 + len(message.data)]) + can_id.to_bytes(4) + message.data)


def from_board(serial: socket.socket, bus: can.BusABC) -> None:
    records = serial.makefile("rb")
    while length := records.read(1):
        record = records.read(length[0])
        can_id, data = int.from_bytes(record[:4]), record[4:]
        if can_id == TEXT_ID:
            print(data.decode(), flush=True)
        else:
            bus.send(can.Message(arbitration_id=can_id & ~EXTENDED, is_extended_id=can_id > 0x7FF, data=data))


def main(board: str, elf: str, image: Path, scratch: Path) -> None:
    flash = scratch / "flash"
    flash.write_bytes(image.read_bytes().ljust(FLASH_BYTES, b"\xff"))
    serial, uart = socket.socketpair()
    command = ["qemu-system-arm", "-M", board, "-display", "none", "-kernel", elf, "-monitor", "stdio"]
    command += ["-chardev", f"socket,id=uart,fd={uart.fileno()}", "-serial", "chardev:uart"]
    command += ["-device", f"loader,file={flash},addr={STORE_ADDRESS},force-raw=on"]
    with can.Bus(interface="softcan", channel="powertrain") as bus, uart:
        qemu = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[uart.fileno()],
            process_group=0,
        )
        uart.close()
        notifier = can.Notifier(bus, [lambda message: to_board(serial, message)], timeout=0.1)
        try:
            from_board(serial, bus)
        finally:
            qemu.communicate(f'stop\nmemsave {STORE_ADDRESS} {FLASH_BYTES} "{flash}"\nquit\n'.encode())
            image.write_bytes(flash.read_bytes())
            notifier.stop()


def cycle_power(*_: object) -> None:
    raise InterruptedByPowerCut


signal.signal(signal.SIGTERM, signal.default_int_handler)
signal.signal(signal.SIGUSR1, cycle_power)
with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
    while True:
        with suppress(InterruptedByPowerCut):
            main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(folder))
            break
