"""A message while its settings are gathered: profile, then DBC, then bus, then its own table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dbc import transport
from dbc.algorithms import Algorithm
from dbc.config.document import Place
from dbc.database import Definition
from dbc.layout import Dialect, Layout
from dbc.limits import MIN_CMAC_BITS
from dbc.message import MULTIPLE, NONE, SESSION, SINGLE

_SYNC = {"period_ms": 1000, "flag_bits": 2, "reserve_resets": 4}
PROFILES: dict[str, dict[str, Any]] = {
    "session": {"scheme": SESSION},
    "autosar-1": {"scheme": SINGLE, "freshness_bits": 8, "mac_bits": 24},
    "autosar-2": {"scheme": NONE, "freshness_bits": 0, "freshness_full_bits": 0, "mac_bits": 24},
    "autosar-3": {
        "scheme": MULTIPLE,
        "freshness_bits": 4,
        "mac_bits": 28,
        "sync": _SYNC
        | {"trip_bits": 24, "reset_bits": 16, "counter_bits": 22, "mac_bits": 24, "trip_wrap_window": 0},
    },
    "toyota": {
        "scheme": MULTIPLE,
        "carrier": "inline",
        "freshness_bits": 4,
        "mac_bits": 28,
        "sync": _SYNC
        | {"trip_bits": 16, "reset_bits": 20, "counter_bits": 8, "mac_bits": 28, "trip_wrap_window": 16}
        | {"id": 0x00F},
    },
}


@dataclass(eq=False)
class Draft:
    bus: str
    definition: Definition
    at: Place
    keys: dict[str, Any]  # from the DBC, the bus and its own table
    own: dict[str, Any]  # from its own table
    secured: bool
    senders: list[str]
    receivers: list[str]
    origin: Draft | None = None  # where a forwarded message was secured
    forwarded_to: int = 0
    legacy_receivers: tuple[str, ...] = ()  # which `receivers` leaves out, if it is secured
    is_spoken_for: bool = False  # a container by its secured PDUs, or a PDU by its container
    is_unsupported: bool = (
        False  # the file secures it in a way that secoc lacks, and the user has not decided
    )
    is_pooled: bool = False  # its key is a static one of the key service
    on_j1939: bool = False
    source_address: int | None = None  # J1939: it is matched by its PGN from this address

    @property
    def id(self) -> int:
        can_id = self.definition.id
        return can_id if self.source_address is None else (can_id & ~0xFF) | self.source_address

    @property
    def profile(self) -> str:
        name: str = self.keys.get("profile") or ("autosar-1" if "key" in self.keys else "session")
        return name.lower()

    @property
    def settings(self) -> dict[str, Any]:
        usual = PROFILES.get(self.profile, {"scheme": self.profile})
        if self.is_pooled and self.profile == "autosar-3":  # its widths are ours to choose
            usual = {"scheme": MULTIPLE}
        return usual | self.keys

    def receivers_among(self, nodes: Iterable[str]) -> tuple[str, ...]:
        """A node never receives from itself, so a lone sender is no receiver."""
        return tuple(sorted(node for node in set(nodes) if self.senders != [node]))

    @property
    def cycle_ms(self) -> float | None:
        cycle_ms: float | None = self.keys.get("cycle_ms", self.definition.cycle_ms)
        return cycle_ms

    def wire_format(
        self, fd: bool, data_id: int, full_bits: int | None, least_mac_bits: int = MIN_CMAC_BITS
    ) -> tuple[str, Layout]:
        """The carrier and layout, choosing what the files leave open."""
        keys = self.settings
        room = 64 if fd else 8
        algorithm = Algorithm[keys.get("algorithm", "cmac").upper()]
        least, usual = algorithm.least_mac_bits, algorithm.usual_mac_bits
        is_ours = keys["scheme"] == SESSION or self.is_pooled
        if is_ours and keys.get("carrier") != "inline":  # or else the DBC leaves the room
            least = max(least, least_mac_bits)
        header, link = keys.get("header_bytes", 0), keys.get("link_bits", 0)
        length = keys.get("length_bytes", self.definition.length)
        shortest = (keys.get("mac_bits", least) + keys.get("freshness_bits", 8) + link + 7) // 8
        # Ours to lay out: a header tells a short container from CAN FD's padding.
        wants_header = (
            self.definition.varies and fd and not ({"header_bytes"} & keys.keys() or self.definition.security)
        )
        spare = {
            "append": room - header - wants_header - length,
            "companion": room if header + length <= room else 0,
            "isotp": 64,
            "j1939": 64,
        }
        carrier = keys.get("carrier", "companion" if self.legacy_receivers else "") or next(
            name for name in spare if spare[name] >= min(shortest, 64)
        )
        header += wants_header and carrier == "append"
        if carrier == "isotp" and "carrier" not in keys and self.on_j1939:
            carrier = "j1939"
        bits = spare.get(carrier, 4) * 8 - link  # an inline trailer is 4 bytes unless the file says more
        freshness = keys.get(
            "freshness_bits", 16 if bits >= keys.get("mac_bits", max(48, min(least, 64))) + 16 else 8
        )
        mac = keys.get("mac_bits", max(least, min(usual, bits - freshness)))
        overhead = header + (freshness + mac + 7) // 8
        if carrier == "inline" and "length_bytes" not in keys:
            length -= overhead
        if carrier == "j1939" and "length_bytes" not in keys:  # DBCs give the limit for "any length"
            length = min(length, transport.MAX_BYTES - overhead)
        varies = overhead >= transport.MIN_BYTES if carrier == "j1939" else header > 0 and carrier != "inline"
        return carrier, Layout(
            data_id=data_id,
            length=length,
            mac_bits=mac,
            freshness_bits=freshness,
            freshness_full_bits=full_bits or keys.get("freshness_full_bits", 64),
            algorithm=algorithm,
            header_bytes=header,
            dynamic=keys.get("dynamic_length", varies or (self.definition.varies and carrier != "inline")),
            area_offset=keys.get("area_offset_bytes", 0),
            area_length=keys.get("area_length_bytes"),
            link_position=keys.get("link_position_bits", 0),
            link_bits=link,
            dialect=Dialect(**{key: keys[key] for key in Dialect._fields if key in keys}),
        )
