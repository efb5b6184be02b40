"""Everything that one process opens for the same ECU shares a run, and so its keys and counters."""

import threading
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from dbc.model import Role
from keymgmt.storage.folder import store_folder
from secoc.runtime.run import Listener, Run

_lock = threading.Lock()
_runs: dict[Path, Run] = {}


def share_run(
    path: str | PathLike[str],
    node: str,
    listener: Listener,
    timeout_s: float | None,
    prepare: Callable[[Role], None] = lambda role: None,
) -> Run:
    """Start the node's run, or listen to the one that this process has.

    It waits until the node has its keys, unless `timeout_s` is None.
    """
    vehicle = load_vehicle(path)
    role = vehicle.role(node)
    prepare(role)
    with _lock:
        name = store_folder(vehicle, role.name).resolve()
        run = _runs.get(name)
        if run is None:
            run = _runs[name] = Run(vehicle, role, listener)
            run.loop.start()
        elif _security_of(run.role) != _security_of(role):
            raise SecocError(
                f"this process is running as {role.name} under another configuration or mode; "
                "close that first"
            )
        else:
            run.listeners += (listener,)
    try:
        if timeout_s is not None:
            run.wait_until_ready(timeout_s)
    except BaseException:
        leave_run(run, listener)
        raise
    return run


def leave_run(run: Run, listener: Listener) -> None:
    """The last to leave closes it."""
    if run.loop.is_current:  # from a program's callback; a thread cannot wait for its own end
        return threading.Thread(target=leave_run, args=(run, listener)).start()
    with _lock:
        run.listeners = tuple(other for other in run.listeners if other is not listener)
        if not run.listeners:
            del _runs[next(name for name, other in _runs.items() if other is run)]
            run.close()


def _security_of(role: Role) -> object:
    """All that decides which frames a program is given, and from where."""
    buses = [(bus.name, bus.interface, bus.channel, bus.security_ids, bus.sync) for bus in role.buses]
    return role.sends, role.receives, role.observed, buses
