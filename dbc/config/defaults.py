"""What each format of vehicle.toml means where a file is silent.

A stored file never changes its bytes on the wire, so a default that shows there changes only with the format.
"""

from dbc.config import schema
from dbc.limits import MIN_CMAC_BITS

_PLANNED_IN_FORMAT_2 = "When a DBC changes, run `secoc plan --from` on this file"


def least_default_mac_bits(format: int, bus: schema.Bus) -> int:
    """For a session-key message that has no `mac_bits`."""
    return bus.min_mac_bits if format > 2 else MIN_CMAC_BITS


def lists_every_message(format: int, bus: schema.Bus, text: str) -> bool:
    """Whether `plan` has decided on each message of the bus, so that any other has joined the DBC since.

    In format 2 `upgrade` wrote `meaning` too, but left plain messages out. Only the heading shows which
    command has written such a file.
    """
    recorded = any(message.meaning for message in bus.messages.values())
    return recorded and (format > 2 or _PLANNED_IN_FORMAT_2 in text)
