"""Levers on the guest's controllers."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import threading
import tty
from contextlib import contextmanager, suppress
from pathlib import Path

_N_SLCAN, _SIOCGIFNAME = 17, 0x8910


def shell(command):
    done = subprocess.run(command.replace("sudo ", ""), shell=True, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def pace(name):
    """About 125 frames a second, which the emulated receiver can take."""
    shell(f"tc qdisc replace dev {name} root tbf rate 16kbit burst 20 limit 512")


def interrupts_on_cpu(name, cpu):
    interrupt = re.search(rf"(\d+):.*{name}", Path("/proc/interrupts").read_text())[1]
    Path(f"/proc/irq/{interrupt}/smp_affinity").write_text(str(1 << cpu))


@contextmanager
def no_ack(name):
    """Frames stay in the kernel's queue, as behind one that nobody acknowledges."""
    shell(f"tc qdisc replace dev {name} root handle 1: tbf rate 16kbit burst 20 limit 512")
    shell(f"tc qdisc replace dev {name} parent 1:1 plug limit 256")
    yield
    shell(f"tc qdisc change dev {name} parent 1:1 plug release_indefinite")


class Slcan:
    """The kernel's slcan driver on a pty. QEMU's SJA1000 never goes off the bus, and this does when told to."""

    name = "serial0"

    def __init__(self):
        shell("modprobe slcan")
        self._adapter, self._port = pty.openpty()
        tty.setraw(self._port)
        fcntl.ioctl(self._port, termios.TIOCSETD, struct.pack("i", _N_SLCAN))
        first_name = fcntl.ioctl(self._port, _SIOCGIFNAME, bytes(16)).rstrip(b"\0").decode()
        self.written = b""
        threading.Thread(target=self._read, daemon=True).start()
        shell(f"ip link set dev {first_name} name {self.name}")
        shell(f"ip link set dev {self.name} txqueuelen 16 up type can bitrate 500000")

    def enter(self, state):
        os.write(self._adapter, {"passive": b"sp130130\r", "bus_off": b"sb256256\r"}[state])

    def close(self):
        os.close(self._port)
        os.close(self._adapter)

    def _read(self):
        with suppress(OSError):
            while chunk := os.read(self._adapter, 4096):
                self.written += chunk
