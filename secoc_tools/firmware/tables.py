"""What the C library has to know of one node, as data. `secoc_tables.h` gives each part its type."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from dbc.algorithms import Algorithm
from dbc.errors import InputError
from dbc.frames import padded, priority, worst_case_bits
from dbc.layout import AUTOSAR, Layout
from dbc.message import BLOCK_FRAMES, MULTIPLE, NONE, SESSION, SINGLE, Secured
from dbc.model import SERVICE, Bus, Role, TimeDomain, Vehicle
from dbc.pacing import Pacing
from keymgmt.session.derivation import subject_code
from keymgmt.session.messages import KEY_ID, LEAST_BUFFER_BYTES
from keymgmt.session.needs import needs_of
from keymgmt.storage.image import FIRST_KEY_ROW, most_fixed_rows
from secoc_tools.firmware.static_tables import StaticTables, sync_layout

_KEY_MESSAGE_BYTES = 96  # the longest that a C node sends: a reply with four items
_MAX_PAGE_BYTES = 4095
_MAX_ROWS = 0xFFFE
_SPARE_KEY_ROWS = 16  # at least, for keys that an update brings early or keeps for a rollback
_QUEUED_FRAMES = 8  # a request, a key message's segment and flow control, and some trailers
_KEEPER_QUEUED_FRAMES = 26  # four answers in two runs, with their beacons and syncs
_SPARE_WAITING_FRAMES = 6  # for a burst of companion messages, whose payloads overtake their trailers


class Channel(NamedTuple):
    """One direction of ISO-TP."""

    bus: Bus
    id: int | None  # on which this end sends segments or flow control
    capacity: int
    sends: bool
    flow_control: bool
    message: Secured | None = None  # None for key messages

    def pacing(self, node: str) -> Pacing:
        """Of the receiving end."""
        return self.message.pacing if self.message else self.bus.key_pacing(SERVICE if self.sends else node)

    @property
    def burst_ms(self) -> int:
        bits = worst_case_bits(self.id or 0, 64 if self.bus.fd else 8, self.bus.fd)
        frame_s = bits.seconds(self.bus.bitrate, self.bus.data_bitrate if self.bus.brs else None)
        return math.ceil(1000 * BLOCK_FRAMES * frame_s)


class Tables:
    """A node that is built without `joining` keeps the keys that it is flashed with."""

    def __init__(
        self,
        vehicle: Vehicle,
        role: Role,
        *,
        joining: bool = True,
        prefix: str = "",
        most_filters: int | None = None,
    ) -> None:
        self.most_filters = most_filters  # of each bus
        self.vehicle, self.role, self.node, self.prefix = vehicle, role, role.name, prefix
        self.joining = joining and role.has_session_keys
        self.messages = sorted({*role.sends, *role.receives}, key=lambda m: (m.bus, priority(m.id), m.name))
        self._sent, self._received = set(role.sends), set(role.receives)
        self.static = StaticTables(vehicle, role, self.messages)
        if problems := [*_unsupported(self.messages), *self.static.problems(dict(vehicle.buses))]:
            raise InputError("\n".join(problems))
        ids = sum(len(bus.security_ids) + 4 * len(bus.messages) for bus in role.buses)
        if max(len(self.streams), len(self.channels) + self.waiting_frames, ids) > _MAX_ROWS:
            raise InputError(
                f"{self.node} is too large for a C node, whose tables have up to {_MAX_ROWS:,} rows"
            )

    def sends(self, message: Secured) -> bool:
        return message in self._sent

    def heard_senders(self, message: Secured) -> list[str]:
        if message not in self._received:
            return []
        if not message.has_session_key:  # its sender may be an ECU that the files do not name
            return [message.sender or "another ECU"]
        return [sender for sender in message.senders if sender != self.node]

    def is_quick(self, message: Secured) -> bool:
        """Whether its usual frames take the short way. They do not tell a sync master of the traffic."""
        layout, sync = message.layout, self.static.synced.get(message.bus)
        is_plain = (
            message.has_session_key
            and message.carrier == "append"
            and not (_is_rare(layout) or layout.addressed)
        )
        in_words = (
            min(layout.length, layout.trailer_bytes) >= 4 and padded(layout.pdu_bytes) - layout.pdu_bytes <= 4
        )
        return (
            is_plain
            and in_words
            and layout.freshness_bits in (8, 16, 24, 32)
            and not (sync and self.static.is_master(sync))
        )

    def stream_senders(self, message: Secured) -> list[str]:
        """Each has its own counters and working key."""
        own = [self.node] if self.sends(message) else []
        return own + self.heard_senders(message) if message.has_session_key else []

    @cached_property
    def streams(self) -> list[str]:
        return [sender for message in self.messages for sender in self.stream_senders(message)]

    def keeps_time(self, domain: TimeDomain) -> bool:
        return self.node in domain.timekeepers

    def speakers(self, domain: TimeDomain) -> list[str]:
        """The timekeepers come first, so that theirs are the only names which an ordinary node needs."""
        time_ids = self.vehicle.buses[domain.members[self.node]].time_ids  # with those of earlier files
        others = sorted(speaker for home, speaker in time_ids if home == domain.bus)
        return list(dict.fromkeys([*domain.timekeepers, self.node, *others]))

    def named_speakers(self, domain: TimeDomain) -> list[str]:
        speakers = self.speakers(domain)
        return speakers if self.keeps_time(domain) else speakers[: len(domain.timekeepers) + 1]

    @cached_property
    def subjects(self) -> list[tuple[bytes, bytes]]:
        """Each subject's code and agreement, for the key service."""
        needs = needs_of(self.role) if self.joining else []
        return sorted((subject_code(need.subject), need.agreement) for need in needs)

    @cached_property
    def key_channels(self) -> list[Channel]:
        """A page must be able to list every key that outlasts a revocation, or the rest are sent again."""
        page_bytes = min(LEAST_BUFFER_BYTES + KEY_ID.size * len(self.subjects), _MAX_PAGE_BYTES)
        channels = []
        for bus in self.role.buses:
            if self.joining and self.node in bus.key_ids:
                to_service, _ = bus.key_ids[self.node]
                channels.append(Channel(bus, to_service, page_bytes, sends=False, flow_control=True))
                channels.append(Channel(bus, to_service, _KEY_MESSAGE_BYTES, sends=True, flow_control=True))
        return channels

    @cached_property
    def channels(self) -> list[Channel]:
        channels = list(self.key_channels)
        is_monitor = self.node in self.vehicle.key_service.monitors
        for message in (each for each in self.messages if each.carrier == "isotp"):
            bus, size = self.vehicle.buses[message.bus], message.layout.pdu_bytes
            flow_id = message.flow_control_id
            if self.sends(message):
                channels.append(Channel(bus, message.id, size, True, flow_id is not None, message))
            if self.heard_senders(message):
                channels.append(
                    Channel(bus, flow_id, size, False, flow_id is not None and not is_monitor, message)
                )
        return channels

    def first_channel(self, message: Secured) -> int | None:
        return next((at for at, channel in enumerate(self.channels) if channel.message == message), None)

    @property
    def features(self) -> dict[str, bool]:
        carriers = {message.carrier for message in self.messages}
        return {
            "SESSION": self.role.has_session_keys,
            "QUICK": any(map(self.is_quick, self.messages)),
            "DOMAINS": len(self.role.domains) > 1,
            "JOINING": self.joining,
            "TIMEKEEPER": any(map(self.keeps_time, self.role.domains)),
            **self.static.features,
            "RARE_LAYOUTS": any(map(_is_rare, self.layouts)),
            "ODD_BITS": any(layout.freshness_bits % 8 for layout in self.layouts),
            "OBSERVE": bool(self.role.observed),
            "INLINE": "inline" in carriers,
            "ISOTP": "isotp" in carriers,
            "COMPANION": "companion" in carriers,
            "J1939": any(message.guards_its_pgn for bus in self.role.buses for message in bus.secured)
            or any(message.by_pgn for bus in self.role.buses for message in bus.on_former_ids),
            "FORMER_IDS": any(bus.on_former_ids for bus in self.role.buses),
            "MOVED_IDS": any(bus.moved_ids for bus in self.role.buses),
        }

    @property
    def layouts(self) -> list[Layout]:
        return [
            *(message.layout for message in self.messages),
            *map(sync_layout, self.static.synced.values()),
        ]

    @property
    def store_rows(self) -> int:
        """That it has room for in RAM."""
        keys = len(needs_of(self.role))
        spare = max(_SPARE_KEY_ROWS, keys // 2 if self.joining else 0) if keys else 2
        return FIRST_KEY_ROW + most_fixed_rows(self.role) + keys + spare

    @property
    def outbox_frames(self) -> int:
        features = self.features
        if not any(features[name] for name in ("SESSION", "MASTER", "COMPANION", "ISOTP")):
            return 0
        keeps = sum(map(self.keeps_time, self.role.domains))
        return _QUEUED_FRAMES * len(self.role.buses) + _KEEPER_QUEUED_FRAMES * keeps

    @property
    def frame_bytes(self) -> int:
        return 64 if any(bus.fd for bus in self.role.buses) else 8

    @property
    def waiting_bytes(self) -> int:
        """The longest frame that may have to wait for the time or for its other half."""
        lengths = [length for message in self._unsegmented for _, length, _ in message.frames()]
        return max([1, *lengths, *(padded(message.length) for message in self._unsegmented)])

    @property
    def waiting_frames(self) -> int:
        """One PDU of each message, as on a wake."""
        if not (self.role.has_session_keys or self.static.singles or self.features["COMPANION"]):
            return 0
        sent = sum(map(self.sends, self._unsegmented))
        received = sum(len(m.frames()) for m in self._unsegmented if self.heard_senders(m))
        return sent + received + _SPARE_WAITING_FRAMES

    @property
    def mac_input_bytes(self) -> int:
        """Rounded up, so that similar nodes compile alike."""
        return 16 * math.ceil(max(map(input_bytes, self.layouts), default=16) / 16)

    @property
    def _unsegmented(self) -> list[Secured]:
        return [message for message in self.messages if not message.segmented]


def input_bytes(layout: Layout) -> int:
    return 2 + layout.addressed + layout.area_bytes + math.ceil(layout.freshness_full_bits / 8)


def mac_blocks(layout: Layout) -> int:
    """With two for loading the key."""
    return 2 + math.ceil(input_bytes(layout) / 16)


def _is_rare(layout: Layout) -> bool:
    has_spare_bits = (layout.freshness_bits + layout.mac_bits) % 8
    has_area = layout.area_bytes != layout.length
    return bool(layout.header_bytes or layout.dynamic or layout.link_bits or has_area or has_spare_bits)


def _unsupported(messages: list[Secured]) -> Iterator[str]:
    for message in messages:
        if lack := _lack(message):
            yield f"{message.where}: {message.label}: a C node has no {lack}"


def _lack(message: Secured) -> str | None:
    if message.within or message.hides_its_length:
        return "secured PDUs in containers, and no container without a length header"
    if message.scheme not in (SESSION, NONE, SINGLE, MULTIPLE):
        return f"plug-ins, such as the profile {message.scheme}"
    if message.layout.dialect != AUTOSAR:
        return "other format of the data id, the freshness or the MAC than AUTOSAR's"
    if message.layout.freshness_full_bits > 64:
        return "freshness of more than 64 bits"
    if message.layout.algorithm is not Algorithm.CMAC:
        return f'{message.layout.algorithm}; set algorithm = "cmac"'
    if message.carrier == "j1939":
        return "J1939 transport; use CAN FD, or the isotp carrier under an id of its own"
    return None
