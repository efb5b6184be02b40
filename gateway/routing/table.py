"""What happens to each id at a gateway, as plain data. A router runs it."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal, cast

from dbc.frames import EXTENDED, ID_MASK, J1939_DESTINATION, J1939_PRIORITY, REMOTE, id_text, padded
from dbc.message import Message, Secured
from dbc.model import Bus
from dbc.routes import Route
from dbc.services import DIAGNOSTIC_IDS
from dbc.transport import CONTROL_PGN, DATA_PGN

HopName = tuple[str, str, str, str]  # from, to, action and label

_BURST_S = 0.1
_PDU_FORMAT = EXTENDED | REMOTE | 0x03FF_0000


@dataclass(frozen=True, kw_only=True)
class Hop:
    """One way out for a frame or a payload."""

    route: Route
    label: str  # the message or pattern that it is counted under
    near: Message | None = None
    far: Message | None = None  # None for time frames, and for a pattern, whose frames keep their ids
    far_id: int = 0  # it leaves under far_id | (id & kept_bits)
    kept_bits: int = 0
    destination: int | None = None  # J1939: only frames to it cross, since the far id cannot name others
    lengths: tuple[int, ...] | None = None  # if set, the data has one of these, and is cut to `payload`
    payload: tuple[int, int] = (0, 0)
    pad_to: int = 0
    taken: frozenset[Message] = frozenset()  # for a pattern: the far bus's messages that it must not send
    # Some lead to work that only Python does: reading signals, guarding diagnostics, or following transfers.
    work: Literal["", "read", "guard", "transfer", "transfer_answer"] = ""
    reads: Message | None = None
    way: tuple[str, str, int] = ("", "", 0)  # which of a guard's

    @property
    def name(self) -> HopName:
        """Hops of one name share their counts and their rate limit."""
        return self.route.source, self.route.target, self.route.action, self.label

    @property
    def arrives_on(self) -> str:
        if self.work in ("guard", "transfer_answer"):
            return self.way[1]
        return self.way[0] or (self.near.bus if self.near else self.route.source)

    @property
    def resigns(self) -> bool:
        """Whether it takes only a verified payload, bare, and not a frame as programs see it."""
        if self.route.mapping and isinstance(self.reads, Secured):
            return isinstance(self.route.mapping.message, Secured) and not self.route.accepts_weak_source
        return self.route.action == "resign" or isinstance(self.reads, Secured)

    @property
    def secures(self) -> Secured | None:
        """The message whose sender it leaves through."""
        return self.far if isinstance(self.far, Secured) and self.route.action != "forward" else None

    @property
    def takes_transfers(self) -> bool:
        """Whether it is for a plain PGN, which may come in J1939's transport protocol."""
        if self.route.pattern:
            value, _ = self.route.pattern
            return bool(value & EXTENDED) and (value & DIAGNOSTIC_IDS[1][1]) != DIAGNOSTIC_IDS[1][0]
        return self.near is not None and self.near.by_pgn and not isinstance(self.near, Secured)

    @property
    def keeps_flags(self) -> bool:
        return self.route.action in ("forward", "pass")

    @property
    def burst(self) -> float:
        """How many frames its rate limit lets through at once."""
        return max(2.0, (self.route.max_rate_hz or 0) * _BURST_S)

    def could_be_misread_on(self, bus: Bus) -> bool:
        """Whether the bits that a frame keeps of its id could make it another message there."""
        if self.route.pattern:
            value, mask = self.route.pattern
            if any((can_id & mask) == value for can_id in (*bus.security_ids, *(m.id for m in self.taken))):
                return True
        elif not self.kept_bits:
            return False
        return any(message.by_pgn for message in bus.messages.values())


@dataclass(frozen=True)
class Table:
    """Whatever it does not list is dropped."""

    payloads: Mapping[Secured, Sequence[Hop]]  # for what the gateway's receivers deliver
    frames: Mapping[str, Mapping[int, Sequence[Hop]]]  # by bus, or a contained PDU's label, and listed id
    patterns: Mapping[str, Sequence[Hop]]  # by bus, for ids that security has no use for
    middles: frozenset[str]  # the buses where one route takes up what another has sent
    hops: Sequence[Hop]  # all of them, in the order of the file
    routes: Sequence[Route]

    @property
    def has_meetings(self) -> bool:
        """Whether one frame could reach a bus in two ways."""
        ways = [
            (hop.route.source, hop.route.target)
            for hops in self.patterns.values()
            for hop in hops
            if not hop.work
        ]
        return bool(self.middles) or len(set(ways)) < len(ways)


def build_table(routes: Sequence[Route], blocked: Container[Message] = ()) -> Table:
    """Nothing crosses from or to a message that is `blocked`, or that would be misread."""
    payloads: dict[Secured, list[Hop]] = defaultdict(list)
    frames: dict[str, dict[int, list[Hop]]] = defaultdict(lambda: defaultdict(list))
    patterns: dict[str, list[Hop]] = defaultdict(list)
    hops: list[Hop] = []
    first_guards: dict[str, Route] = {}
    for route in routes:
        if route.pattern:
            value, mask = route.pattern
            taken = frozenset(far for each in routes for far in each.far_messages if far.bus == route.target)
            label = f"{id_text(value)}/{mask & ID_MASK:X}"
            hops.append(Hop(route=route, label=label, taken=taken.union(route.misread)))
            patterns[route.source].append(hops[-1])
        # The diagnose routes from one bus share its log-in, and the signals that its roles demand.
        is_first = not route.diagnosis or route is first_guards.setdefault(route.source, route)
        for hop in _reading_hops(route, blocked) if is_first else ():
            assert hop.reads
            hops.append(hop)
            if isinstance(hop.reads, Secured):
                payloads[hop.reads].append(hop)
            for can_id in () if isinstance(hop.reads, Secured) else hop.reads.ids or [hop.reads.id]:
                frames[hop.reads.label if hop.reads.within else hop.reads.bus][can_id].append(hop)
        for hop in _guarding_hops(route, with_login=is_first):
            hops.append(hop)
            frames[hop.way[1]][hop.way[2]].append(hop)
        for near_id, far_id in route.time_ids:
            hops.append(Hop(route=route, label="time frames", far_id=far_id))
            frames[route.source][near_id].append(hops[-1])
        for near, far in route.pairs:
            if any(end.blocked or end in blocked for end in (near, far)) or far in route.misread:
                continue
            hop = replace(_hop(route, near, far), near=near)
            hops.append(hop)
            if route.action in ("resign", "strip"):
                assert isinstance(near, Secured)
                payloads[near].append(hop)
                continue
            if near.within:
                frames[near.label][near.id].append(hop)
            for can_id in near.ids:
                frames[route.source][can_id].append(hop)
            if isinstance(near, Secured) and isinstance(far, Secured) and near.companion_id is not None:
                assert far.companion_id is not None
                hops.append(Hop(route=route, label=near.name, far=far, far_id=far.companion_id))
                frames[route.source][near.companion_id].append(hops[-1])
    for bus, hop in list(_transfer_hops(hops)):
        patterns[bus].append(hop)
    by_id = {bus: dict(ids) for bus, ids in frames.items()}
    return Table(dict(payloads), by_id, dict(patterns), frozenset(_middles(routes)), hops, routes)


def _reading_hops(route: Route, blocked: Container[Message]) -> Iterator[Hop]:
    """With no frames from a blocked message, its signals are stale."""
    label, sources = "only_while", []
    if mapping := route.mapping:
        is_usable = not (mapping.contradictions or mapping.message.blocked or mapping.message in blocked)
        label, sources = mapping.message.name, mapping.sources if is_usable else []
    elif route.diagnosis:
        sources = list(dict.fromkeys(each.source.message for each in route.diagnosis.conditions))
    for near in (each for each in sources if not (each.blocked or each in blocked)):
        yield Hop(route=route, label=label, work="read", reads=near, near=near)


def _guarding_hops(route: Route, *, with_login: bool) -> Iterator[Hop]:
    if not (diagnosis := route.diagnosis):
        return
    source, target = route.source, route.target
    ways = {(target, source, can_id): "functional" for can_id in diagnosis.functional_ids}
    for name, ids in diagnosis.ecus.items():
        ways |= {(target, source, ids.request): f"to {name}", (target, target, ids.answer): f"from {name}"}
    if diagnosis.login_ids and with_login:
        ways[source, source, diagnosis.login_ids.request] = "log-in"
    yield from (Hop(route=route, label=label, work="guard", way=way) for way, label in ways.items())


def _transfer_hops(hops: Sequence[Hop]) -> Iterator[tuple[str, Hop]]:
    """Where a plain PGN is routed, and no pattern carries the transport protocol itself."""
    wanting = {(hop.arrives_on, hop.route.target): hop for hop in hops if hop.takes_transfers}
    for route, (value, mask) in ((hop.route, hop.route.pattern) for hop in hops if hop.route.pattern):
        if not (value ^ _transport_pattern(CONTROL_PGN)[0]) & mask & _PDU_FORMAT:
            wanting.pop((route.source, route.target), None)
    for (near, far), hop in wanting.items():
        listening = (
            (near, CONTROL_PGN, "transfer"),
            (near, DATA_PGN, "transfer"),
            (far, CONTROL_PGN, "transfer_answer"),
        )
        for bus, pgn, work in listening:
            route = replace(hop.route, pattern=_transport_pattern(pgn))
            yield bus, Hop(route=route, label=hop.label, work=cast(Any, work), way=(near, far, 0))


def _transport_pattern(pgn: int) -> tuple[int, int]:
    return EXTENDED | (pgn << 8), _PDU_FORMAT


def _hop(route: Route, near: Message, far: Message) -> Hop:
    kept = _kept_bits(route.action, near, far)
    hop = Hop(route=route, label=near.name, far=far, far_id=far.id & ~kept, kept_bits=kept)
    if near.free_bits & ~kept & J1939_DESTINATION:
        hop = replace(hop, destination=near.id & J1939_DESTINATION)
    if route.action == "resign":
        assert isinstance(near, Secured) and isinstance(far, Secured)
        # Where both DBCs draw the same frame, the place of an inline trailer stays empty.
        same_drawing = near.carrier == "inline" and near.length == far.length and not near.layout.header_bytes
        unfilled = same_drawing and far.carrier != "inline" and not far.layout.dynamic
        return replace(hop, pad_to=far.length if unfilled else 0)
    if route.action in ("strip", "sign") and near.length != far.length:  # one end has an inline trailer
        start = near.layout.header_bytes if isinstance(near, Secured) else 0
        lengths = (near.length, padded(near.length), max(near.length, near.definition.length))
        return replace(hop, lengths=lengths, payload=(start, start + min(near.length, far.length)))
    return hop


def _kept_bits(action: str, near: Message, far: Message) -> int:
    """The J1939 priority and destination go along, where the far id leaves them open too."""
    if action == "pass" and near.id == far.id:
        return near.free_bits
    kept = near.free_bits & far.free_bits
    if (near.id ^ far.id) & J1939_DESTINATION:  # the route readdresses it
        kept &= ~J1939_DESTINATION
    if action in ("pass", "forward") and near.id != far.id:
        kept &= ~J1939_PRIORITY
    return kept


def _middles(routes: Sequence[Route]) -> Iterator[str]:
    arriving: dict[str, list[Route]] = defaultdict(list)
    for route in routes:
        arriving[route.target].append(route)
    sent_from: dict[Message, set[str]] = defaultdict(set)
    for route in routes:
        for far in route.far_messages:
            sent_from[far].add(route.source)
    for onward in routes:
        # A proxy has a route each way for some messages, and must not send a frame back where it came from.
        by_name = any(sent_from[near] - {onward.target} for near, _ in onward.pairs)
        firsts = (first for first in arriving[onward.source] if first.source != onward.target)
        # The gateway's own node may keep the time that it relays, or ask for it.
        if by_name or onward.time_ids or any(_share_ids(first, onward) for first in firsts):
            yield onward.source


def _share_ids(first: Route, onward: Route) -> bool:
    """Whether a pattern in either route takes ids from the first to the second."""
    if not (first.pattern or onward.pattern):
        return False
    leaving = [first.pattern] if first.pattern else [(far.id, ~far.free_bits) for far in first.far_messages]
    taken = [onward.pattern] if onward.pattern else [(near.id, ~near.free_bits) for near, _ in onward.pairs]
    return any(
        not (one ^ other) & mask & other_mask for (one, mask), (other, other_mask) in product(leaving, taken)
    )
