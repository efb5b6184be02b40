"""Is this host fit to run the vehicle? Each finding comes with the command that mends it."""

import errno
import os
import shlex
from collections.abc import Iterator
from contextlib import closing

from dbc.model import SERVICE, Role, Vehicle
from keymgmt.entropy.sources import KERNEL, Conditioner, open_sources
from keymgmt.hsm.backends import open_hsm
from secoc.native.choice import choose, choose_for_log
from secoc_tools.doctor.buses import examine_bus, examine_kernel
from secoc_tools.doctor.chips import examine_chips
from secoc_tools.doctor.finding import Finding
from secoc_tools.doctor.stores import examine_secret_files, examine_store, examine_strangers


def examine(vehicle: Vehicle | None, node: str | None) -> Iterator[Finding]:
    role = vehicle.role(node) if vehicle and node else None
    buses = tuple(vehicle.buses.values()) if vehicle else ()
    if role:
        buses = role.buses
    if vehicle is None or any(bus.interface == "socketcan" for bus in buses):
        yield from examine_kernel(needed=vehicle is not None)
    for bus in buses:
        yield from examine_bus(bus)
    yield from _entropy(vehicle if vehicle and node in (None, vehicle.key_service.node) else None)
    if vehicle:
        owners = [r.name for r in ([role] if role else vehicle.roles.values()) if r.has_store]
        if vehicle.has_key_service and node in (None, vehicle.key_service.node):
            owners.append(SERVICE)
        for owner in owners:
            yield from examine_chips(vehicle, owner)
            yield examine_store(vehicle, owner)
        yield from examine_secret_files(vehicle, owners)
        if role and any(bus.is_real for bus in role.buses):
            yield from examine_strangers(vehicle, role)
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


def _entropy(vehicle: Vehicle | None) -> Iterator[Finding]:
    try:
        if hasattr(os, "getrandom"):  # a Python that was built for an old C library lacks it
            os.getrandom(1, os.GRND_NONBLOCK)
        yield Finding("ok", "entropy", KERNEL)
    except OSError as error:
        assert error.errno == errno.EAGAIN
        yield Finding("problem", "entropy", "the kernel is not seeded yet", "sudo apt-get install rng-tools5")
    if vehicle and vehicle.has_key_service:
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
