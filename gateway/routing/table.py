"""What happens to each id at a gateway, as plain data. A router runs it."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from dbc.frames import ID_MASK, J1939_DESTINATION, J1939_PRIORITY, id_text, padded
from dbc.message import Message, Secured
from dbc.model import Bus, Route

HopName = tuple[str, str, str, str]  # from, to, action and label

_BURST_S = 0.1


@dataclass(frozen=True, kw_only=True)
class Hop:
    """One way out for a frame or a payload."""

    route: Route
    label: str  # the message or pattern that it is counted under
    far: Message | None = None  # None for time frames, and for a pattern, whose frames keep their ids
    far_id: int = 0  # it leaves under far_id | (id & kept_bits)
    kept_bits: int = 0
    destination: int | None = None  # J1939: only frames to it cross, since the far id cannot name others
    lengths: tuple[int, ...] | None = None  # if set, the data has one of these, and is cut to `payload`
    payload: tuple[int, int] = (0, 0)
    pad_to: int = 0
    taken: frozenset[Message] = frozenset()  # for a pattern: the far bus's messages that it must not send

    @property
    def name(self) -> HopName:
        """Hops of one name share their counts and their rate limit."""
        return self.route.source, self.route.target, self.route.action, self.label

    @property
    def resigns(self) -> bool:
        return self.route.action == "resign"

    @property
    def secures(self) -> Secured | None:
        """The message whose sender it leaves through."""
        return self.far if isinstance(self.far, Secured) and self.route.action != "forward" else None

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
        ways = [(hop.route.source, hop.route.target) for hops in self.patterns.values() for hop in hops]
        return bool(self.middles) or len(set(ways)) < len(ways)


def build_table(routes: Sequence[Route], blocked: Container[Message] = ()) -> Table:
    """Nothing crosses from or to a message that is `blocked`, or that would be misread."""
    payloads: dict[Secured, list[Hop]] = defaultdict(list)
    frames: dict[str, dict[int, list[Hop]]] = defaultdict(lambda: defaultdict(list))
    patterns: dict[str, list[Hop]] = defaultdict(list)
    hops = []
    for route in routes:
        if route.pattern:
            value, mask = route.pattern
            taken = frozenset(far for each in routes for _, far in each.pairs if far.bus == route.target)
            label = f"{id_text(value)}/{mask & ID_MASK:X}"
            hops.append(Hop(route=route, label=label, taken=taken.union(route.misread)))
            patterns[route.source].append(hops[-1])
        for near_id, far_id in route.time_ids:
            hops.append(Hop(route=route, label="time frames", far_id=far_id))
            frames[route.source][near_id].append(hops[-1])
        for near, far in route.pairs:
            if any(end.blocked or end in blocked for end in (near, far)) or far in route.misread:
                continue
            hop = _hop(route, near, far)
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
    by_id = {bus: dict(ids) for bus, ids in frames.items()}
    return Table(dict(payloads), by_id, dict(patterns), frozenset(_middles(routes)), hops, routes)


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
        for _, far in route.pairs:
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
    leaving = [first.pattern] if first.pattern else [(far.id, ~far.free_bits) for _, far in first.pairs]
    taken = [onward.pattern] if onward.pattern else [(near.id, ~near.free_bits) for near, _ in onward.pairs]
    return any(
        not (one ^ other) & mask & other_mask for (one, mask), (other, other_mask) in product(leaving, taken)
    )
