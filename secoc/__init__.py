"""SecOC-style authenticated CAN. What `__all__` names is the public API; the modules are internal."""

from importlib import import_module
from typing import TYPE_CHECKING

from secoc.shadowing import refuse_shadowed

refuse_shadowed("dbc", "keymgmt")

from dbc.errors import InputError, SecocError
from keymgmt.events import Event
from secoc.core.freshness import Freshness, FreshnessContext

if TYPE_CHECKING:
    from secoc.bus import SecureBus
    from secoc.node import Cyclic, Message, Node

__all__ = [
    "Cyclic",
    "Event",
    "Freshness",
    "FreshnessContext",
    "InputError",
    "Message",
    "Node",
    "SecocError",
    "SecureBus",
]


def __getattr__(name: str) -> object:
    """The drivers load on first use, so that each program pays only for its own."""
    if name not in __all__:
        raise AttributeError(f"module 'secoc' has no attribute {name!r}")
    return getattr(import_module("secoc.bus" if name == "SecureBus" else "secoc.node"), name)
