"""What each format of vehicle.toml means where a file is silent.

A stored file never changes its bytes on the wire, so a default that shows there changes only with the format.
"""

from typing import Literal, NamedTuple

from dbc.config import schema

_PLANNED_IN_FORMAT_2 = "When a DBC changes, run `secoc plan --from` on this file"


class Defaults(NamedTuple):
    """These are the newest format's."""

    long_macs: bool = True  # an open length under session keys is the bus's `min_mac_bits` at least
    reads_whole_arxml: bool = True  # and not only what cantools finds there
    spares_reserved_ids: bool = True  # of network management
    spare_addresses: range = range(155, 127, -1)  # J1939 assigns none of these
    knows_j1939: bool = True  # a DBC's J1939 messages get J1939's matching, carrier and ids
    other_sources: Literal["deliver", "refuse"] = "refuse"
    reads_bitrate: bool = True  # from the DBC
    several_senders: bool = True
    accept_weak_source: bool = False
    # Without them, session keys came by a protocol that we now only read in recordings.
    has_timekeepers: bool = True


_OF_FORMAT_2 = Defaults(
    long_macs=False, reads_whole_arxml=False, spares_reserved_ids=False, spare_addresses=range(247, 127, -1)
)
OF_FORMAT = {
    1: _OF_FORMAT_2._replace(
        knows_j1939=False,
        other_sources="deliver",
        reads_bitrate=False,
        several_senders=False,
        accept_weak_source=True,
        has_timekeepers=False,
    ),
    2: _OF_FORMAT_2,
    3: Defaults(),
}


def lists_every_message(format: int, bus: schema.BusTable, text: str) -> bool:
    """Whether `plan` has decided on each message of the bus, so that any other has joined the DBC since.

    In format 2 `upgrade` wrote `meaning` too, but left plain messages out. Only the heading shows which
    command has written such a file.
    """
    recorded = any(message.meaning for message in bus.messages.values())
    return recorded and (format > 2 or _PLANNED_IN_FORMAT_2 in text)
