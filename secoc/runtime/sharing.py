"""Everything that one process opens for the same ECU shares one live node, and so its keys and counters."""

import os
import threading
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from dbc.model import Role
from keymgmt.storage.folder import store_folder
from secoc.runtime.live_node import Listener, LiveNode

_lock = threading.Lock()
_nodes: dict[Path, LiveNode] = {}


def share_node(
    path: str | PathLike[str],
    node: str,
    listener: Listener,
    timeout_s: float | None,
    prepare: Callable[[Role], None] = lambda role: None,
) -> LiveNode:
    """Start the node, or listen to the one that this process has.

    It waits until the node has its keys, unless `timeout_s` is None.
    """
    vehicle = load_vehicle(path)
    role = vehicle.role(node)
    prepare(role)
    with _lock:
        name = store_folder(vehicle, role.name).resolve()
        live = _nodes.get(name)
        if live is None:
            live = _nodes[name] = LiveNode(vehicle, role, listener)
            live.loop.start()
        elif _security_of(live.role) != _security_of(role):
            raise SecocError(
                f"this process is running as {role.name} under another configuration or mode; "
                "close that first"
            )
        else:
            live.listeners += (listener,)
    try:
        if timeout_s is not None:
            live.wait_until_ready(timeout_s)
    except BaseException:
        leave_node(live, listener)
        raise
    return live


def leave_node(live: LiveNode, listener: Listener) -> None:
    """The last to leave closes it."""
    if live.loop.is_forked:  # it would store counters that its parent has moved on from
        return None
    if live.loop.is_current:  # from a program's callback; a thread cannot wait for its own end
        return threading.Thread(target=leave_node, args=(live, listener)).start()
    with _lock:
        live.listeners = tuple(other for other in live.listeners if other is not listener)
        if not live.listeners:
            del _nodes[next(name for name, other in _nodes.items() if other is live)]
            live.close()


def _start_afresh() -> None:
    """A forked child may open nodes of its own."""
    global _lock
    _lock = threading.Lock()
    _nodes.clear()


os.register_at_fork(after_in_child=_start_afresh)


def _security_of(role: Role) -> object:
    """All that decides which frames a program is given, and from where."""
    buses = [(bus.name, bus.interface, bus.channel, bus.security_ids, bus.sync) for bus in role.buses]
    return role.sends, role.receives, role.observed, buses
