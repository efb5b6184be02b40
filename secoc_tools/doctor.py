"""Is this host fit to run the vehicle? Each finding comes with the command that mends it."""

import errno
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from dbc.errors import SecocError
from dbc.files import describe
from dbc.model import SERVICE, Bus, Role, Vehicle
from keymgmt.entropy.sources import KERNEL, Conditioner, open_sources
from keymgmt.hsm.backends import open_hsm
from keymgmt.session.v2.needs import needs_of
from keymgmt.session.v2.wallet import Wallet
from keymgmt.storage.folder import (
    COUNTER_FILE,
    STORE_FILE,
    OtherBackendError,
    has_store,
    open_store,
    store_folder,
)
from keymgmt.store import KeyStore
from secoc.links import open_link
from secoc.native.choice import choose, choose_for_log
from secoc.runtime.counter_file import CounterFile

_NET = Path("/sys/class/net")
_RECEIVE_BUFFER = Path("/proc/sys/net/core/rmem_max")
_QUEUE_FRAMES = range(10, 129)
_FD_MTU = 72


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]
    subject: str
    text: str
    mend: str = ""


def examine(vehicle: Vehicle | None, node: str | None) -> Iterator[Finding]:
    role = vehicle.role(node) if vehicle and node else None
    buses = role.buses if role else tuple(vehicle.buses.values()) if vehicle else ()
    if vehicle is None or any(bus.interface == "socketcan" for bus in buses):
        yield from _kernel(needed=vehicle is not None)
    for bus in buses:
        yield from _socketcan(bus) if bus.interface == "socketcan" else _other_link(bus)
    yield from _entropy(vehicle if vehicle and node in (None, vehicle.key_service.node) else None)
    if vehicle:
        owners = [
            r.name
            for r in ([role] if role else vehicle.roles.values())
            if r.has_session_keys or r.static_keys
        ]
        for owner in owners + [SERVICE] * bool(vehicle.groups and node in (None, vehicle.key_service.node)):
            yield _store(vehicle, owner)
    yield from _data_plane(vehicle, role)


def _data_plane(vehicle: Vehicle | None, role: Role | None) -> Iterator[Finding]:
    """For the gateway, or for a node as its proxy would run it."""
    role = role or (vehicle.roles.get(vehicle.gateway.node or "") if vehicle else None)
    choice = choose(vehicle, role) if vehicle and role else choose_for_log(Role("", (), (), ()))
    if choice.cause:
        yield Finding("ok", "data plane", f"Python, since {choice.cause}")
        return
    from secoc.native._pump import aes_library

    yield Finding("ok", "data plane", f"native for a gateway, a proxy and `verify`, with {aes_library()}")
    for message, cause in choice.causes.items():
        if cause:
            yield Finding("ok", "data plane", f"Python for {message.label}, since {cause}")


def _kernel(*, needed: bool) -> Iterator[Finding]:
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
    device, name, subject = _NET / bus.channel, shlex.quote(bus.channel), f"bus {bus.name}"
    ip = f"sudo ip link set dev {name}"
    if "/" in bus.channel or not (device / "mtu").exists():
        mend = f"sudo ip link add dev {name} mtu {_FD_MTU} up type vcan"
        yield Finding(
            "problem", subject, f"there is no interface {bus.channel}; to try it on a virtual one", mend
        )
        return
    virtual = not (device / "device").exists()
    rates = (
        f"type can bitrate {bus.bitrate}" + f" dbitrate {bus.data_bitrate} fd on" * bus.fd + " restart-ms 100"
    )
    setup = f"{ip} down && {ip} {f'mtu {_FD_MTU}' if virtual else rates} && {ip} up"
    mtu, queue = (int((device / file).read_text()) for file in ("mtu", "tx_queue_len"))
    if bus.fd and mtu < _FD_MTU:
        yield Finding("problem", subject, f"{bus.channel} has MTU {mtu}, too small for CAN FD", setup)
    elif not int((device / "flags").read_text(), 16) & 1:
        yield Finding("problem", subject, f"{bus.channel} is down", f"{ip} up" if virtual else setup)
    else:
        yield Finding("ok", subject, f"{bus.channel} is up, MTU {mtu}")
    if queue < _QUEUE_FRAMES.start or (queue not in _QUEUE_FRAMES and not virtual):
        text = f"a kernel queue of {queue} frames; a long one ignores priority and holds stale frames"
        yield Finding("warning", subject, text, f"{ip} txqueuelen 16")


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


def _entropy(vehicle: Vehicle | None) -> Iterator[Finding]:
    try:
        os.getrandom(1, os.GRND_NONBLOCK) if hasattr(os, "getrandom") else os.urandom(1)
        yield Finding("ok", "entropy", KERNEL)
    except OSError as error:
        assert error.errno == errno.EAGAIN
        yield Finding("problem", "entropy", "the kernel is not seeded yet", "sudo apt-get install rng-tools5")
    if vehicle and vehicle.groups:
        settings = vehicle.key_service
        devices = tuple(name for name in settings.entropy if "/" in name)
        sources = open_sources(devices, open_hsm("cryptography"), vehicle.path.parent)
        with closing(
            Conditioner(sources, settings.entropy_bits_per_byte, settings.entropy_stall_s, lambda event: None)
        ) as mixer:
            mixer.material()
        for name in devices:
            path = shlex.quote(str(vehicle.resolve(name)))
            if why := mixer.failures.get(name):
                mend = (
                    f"sudo setfacl -m u:{os.getuid()}:r {path}"
                    if "ermission" in why
                    else f"od -N 64 -t x1 {path}"
                )
                yield Finding("problem", "entropy", f"{name}: {why}", mend)
            else:
                yield Finding("ok", "entropy", f"{name} passes the start-up tests")


def _store(vehicle: Vehicle, owner: str) -> Finding:
    folder, subject = store_folder(vehicle, owner), f"store {owner}"
    provision, quoted = f"secoc provision {shlex.quote(str(vehicle.path))}", shlex.quote(str(folder))
    if not has_store(vehicle, owner):
        return Finding("problem", subject, f"{folder / STORE_FILE} is missing or unreadable", provision)
    if any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())):
        return Finding("problem", subject, "others have access to it", f"chmod -R go-rwx {quoted}")
    role = vehicle.roles.get(owner)
    try:
        with open_store(vehicle, owner, "read") as store:
            nodes = [each.name for each in vehicle.session_roles if owner in (SERVICE, each.name)]
            for node in nodes:
                if (device := store.device(node)) is None:
                    return Finding("problem", subject, f"it lacks the device key of {node}", provision)
                device.mac.cmac(b"")
            if role and role.domains and (lacking := _lacking_keys(store, role)):
                text = f"it lacks {lacking} keys, so it cannot start without the key service"
                return Finding("warning", subject, text, provision)
            if owner == SERVICE and vehicle.domains and store.contents.format == 1:
                return Finding("problem", subject, "it has no keys of format 2", provision)
            for name in role.static_keys if role else ():
                store.static(name).cmac(b"")
            if role and role.static_keys:
                CounterFile(folder / COUNTER_FILE, lambda event: None)
    except OtherBackendError as error:
        return Finding("problem", subject, str(error), f"mv {quoted} {quoted}.old && {provision}")
    except SecocError as error:
        mend = provision if "secoc provision" in str(error) else f"ls -l {quoted}"
        return Finding("problem", subject, str(error), mend)
    if (owner == SERVICE or (role and role.static_keys)) and not os.access(folder, os.W_OK):
        return Finding("problem", subject, "it must be writable", f"sudo chown -R {os.getuid()} {quoted}")
    if role and role.domains and not os.access(folder, os.W_OK):
        return Finding(
            "warning",
            subject,
            "it is read-only, so it cannot keep new keys",
            f"sudo chown -R {os.getuid()} {quoted}",
        )
    return Finding("ok", subject, "opens, and its keys work")


def _lacking_keys(store: KeyStore, role: Role) -> int:
    return sum(not need.volatile for need in Wallet(store, role.name, needs_of(role)).lacking())
