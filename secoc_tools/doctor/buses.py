"""Are the kernel and the interfaces set up as the vehicle needs them?"""

import errno
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path

from dbc.files import describe
from dbc.model import Bus
from secoc.links import open_link
from secoc.links.netlink import Interface, read_interface
from secoc.runtime.health import differs
from secoc_tools.doctor.finding import Finding

_NET = Path("/sys/class/net")
_RECEIVE_BUFFER = Path("/proc/sys/net/core/rmem_max")
_QUEUE_FRAMES = range(10, 129)
_FD_MTU = 72
_NO_RESTART = ("gs_usb",)  # drivers that refuse `restart-ms`


def examine_bus(bus: Bus) -> Iterator[Finding]:
    return _socketcan(bus) if bus.interface == "socketcan" else _other_link(bus)


def examine_kernel(*, needed: bool) -> Iterator[Finding]:
    try:
        socket.socket(socket.AF_CAN, socket.SOCK_RAW, socket.CAN_RAW).close()
        yield Finding("ok", "modules", "the kernel has SocketCAN")
    except (OSError, AttributeError):
        text = "the kernel has no SocketCAN; softcan works without it"
        yield Finding(
            "problem" if needed else "warning", "modules", text, "sudo modprobe -a can can-raw vcan"
        )
    if _RECEIVE_BUFFER.exists() and int(_RECEIVE_BUFFER.read_text()) < 1 << 20:
        text = "small, so a burst of a few hundred frames overflows it"
        yield Finding("warning", "receive buffer", text, "sudo sysctl -w net.core.rmem_max=4194304")


def _socketcan(bus: Bus) -> Iterator[Finding]:
    name, subject = shlex.quote(bus.channel), f"bus {bus.name}"
    try:
        interface = read_interface(bus.channel)
    except OSError as error:
        if error.errno in (errno.ENODEV, errno.ERANGE):
            text = f"there is no interface {bus.channel}; to try it on a virtual one"
            yield Finding("problem", subject, text, f"sudo ip link add dev {name} mtu {_FD_MTU} up type vcan")
        else:
            text = f"netlink does not say what state {bus.channel} is in: {describe(error)}"
            yield Finding("problem", subject, text, f"ip -details link show dev {name}")
        return
    ip = f"sudo ip link set dev {name}"
    device = _NET / bus.channel / "device"  # slcan has none
    can_restart = device.exists() and (device / "driver").resolve().name not in _NO_RESTART
    settings = (
        f"mtu {_FD_MTU}" if interface.virtual else _controller_settings(bus, has_device=device.exists())
    )
    # A driver that refuses one setting must not leave the bus down.
    restart = f"{ip} type can restart-ms 100; " if can_restart else ""
    set_up = f"{ip} down && {ip} {settings}; {restart}{ip} up"
    if problem := _problem(bus, interface):
        only_down = interface.virtual and not (bus.fd and interface.mtu < _FD_MTU)
        yield Finding("problem", subject, f"{bus.channel} {problem}", f"{ip} up" if only_down else set_up)
    else:
        rate = f", {interface.bitrate} bit/s" if interface.bitrate else ""
        yield Finding("ok", subject, f"{bus.channel} is up, MTU {interface.mtu}{rate}")
        if can_restart and not interface.restart_ms:
            yield Finding("warning", subject, f"{bus.channel} would not come back from bus-off", set_up)
        if not (interface.virtual or interface.bitrate):
            yield Finding(
                "warning", subject, f"the driver of {bus.channel} does not know its bit rate", set_up
            )
    queue = interface.queue_frames
    if queue < _QUEUE_FRAMES.start or (queue not in _QUEUE_FRAMES and not interface.virtual):
        text = f"a kernel queue of {queue} frames; a long one ignores priority and holds stale frames"
        yield Finding("warning", subject, text, f"{ip} txqueuelen 16")


def _controller_settings(bus: Bus, *, has_device: bool) -> str:
    settings = f"type can bitrate {bus.bitrate}"
    if bus.fd:
        settings += f" dbitrate {bus.data_bitrate} fd on"
    return f"{settings} listen-only off" if has_device else settings


def _problem(bus: Bus, interface: Interface) -> str:
    if bus.fd and interface.mtu < _FD_MTU:
        return f"has MTU {interface.mtu}, too small for CAN FD"
    if not interface.up:
        return "is down"
    if differs(interface.bitrate, bus.bitrate):
        return f"runs at {interface.bitrate} bit/s, and the vehicle has {bus.bitrate}"
    if bus.data_bitrate and differs(interface.data_bitrate, bus.data_bitrate):
        return f"sends data at {interface.data_bitrate} bit/s, and the vehicle has {bus.data_bitrate}"
    if interface.listens_only:
        return "only listens"
    if interface.state == "bus_off":
        return "is off the bus; check the wiring, the termination and the other nodes' bit rate"
    if interface.state == "passive":
        return "is error-passive; check that another node is powered and connected, at the same bit rate"
    return ""


def _other_link(bus: Bus) -> Iterator[Finding]:
    try:
        open_link(bus, ()).close()
        yield Finding("ok", f"bus {bus.name}", f"{bus.interface} {bus.channel} opens")
    except OSError as error:
        mend = (
            "secoc bus"
            if bus.interface == "softcan"
            else f"python -m can.logger -i {shlex.quote(bus.interface)} -c {shlex.quote(bus.channel)}"
        )
        yield Finding("problem", f"bus {bus.name}", f"{bus.interface} {bus.channel}: {describe(error)}", mend)
