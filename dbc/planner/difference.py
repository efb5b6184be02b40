"""What two versions of a vehicle differ in, who needs the new files, and what is down in between."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from dbc.meaning import meaning_of, still_means
from dbc.message import Message, Secured
from dbc.model import Bus, Vehicle
from dbc.planner.former_ids import given_up
from dbc.routes import Route
from dbc.version import version_of


class Outage(NamedTuple):
    """A message does not reach a receiver while only one of that and its sender has the new files."""

    message: str
    sender: str
    receiver: str


def difference(old: Vehicle, new: Vehicle) -> dict[str, Any]:
    before, after = _by_label(old), _by_label(new)
    kept = [label for label in after if label in before]
    nodes = [node for node in new.roles if _view(old, node) != _view(new, node)]
    changed = [label for label in kept if _whole(before[label]) != _whole(after[label])]
    added, removed = (sorted(one.keys() - other.keys()) for one, other in ((after, before), (before, after)))
    service = new.key_service.node
    waiting = [message for bus in new.buses.values() for message in _taking_ids(old, bus, marked=True)]
    keyed = [after[label] for label in added + changed] + [before[label] for label in removed]
    first = (
        [service]
        if service
        and (
            waiting
            or any(_moved(old, new, served=True))
            or any(isinstance(m, Secured) and m.has_session_key for m in keyed)
        )
        else []
    )
    outages = sorted({each for label in kept for each in _outages(old, new, before[label], after[label])})
    first = list(dict.fromkeys([*first, *_answering_newcomers(old, new)]))
    order = _order(first, [node for node in nodes if node not in first], outages)
    return {
        "versions": [version_of(old), version_of(new)],
        "added": added,
        "removed": removed,
        "changed": sorted(changed),
        "reused_data_ids": _reused_data_ids(old, new),
        "misread": sorted(label for label in kept if _could_be_misread(before[label], after[label])),
        "blocked": sorted(message.label for message in waiting),
        "moved": sorted(_moved(old, new, served=True)),
        "cut_off": sorted(_moved(old, new, served=False)),
        "observing": {
            name: [message.label for message in role.receives if message.observe]
            for name, role in new.roles.items()
            if role.observes_any
        },
        "takes_ids": sorted(
            m.label for bus in new.buses.values() for m in _taking_ids(old, bus, marked=False)
        ),
        "nodes": sorted(order),
        "order": order,
        "down": [
            _interval(outage, order) for outage in outages if {outage.sender, outage.receiver} <= set(order)
        ],
    }


def _by_label(vehicle: Vehicle) -> dict[str, Message]:
    return {message.label: message for bus in vehicle.buses.values() for message in bus.messages.values()}


def _reused_data_ids(old: Vehicle, new: Vehicle) -> list[str]:
    """The messages that have taken another's data id, and with it the key that the other's holders know."""
    owners = {message.layout.data_id: message.label for message in old.session_messages}
    return [m.label for m in new.session_messages if owners.get(m.layout.data_id, m.label) != m.label]


def _moved(old: Vehicle, new: Vehicle, *, served: bool) -> Iterator[str]:
    """The key channels and time frames that have other ids, and whose earlier ones serve on or not."""
    for before, bus in ((old.buses[name], bus) for name, bus in new.buses.items() if name in old.buses):
        for node, ids in before.key_ids.items():
            if bus.key_ids.get(node, ids) != ids and (bus.former_key_ids.get(node) == ids) == served:
                yield f"the key channel of {node} on {bus.name}"
        for speaker, can_id in before.time_ids.items():
            if (
                bus.time_ids.get(speaker, can_id) != can_id
                and (bus.former_time_ids.get(speaker) == can_id) == served
            ):
                yield f"the time id of {speaker[1]} on {bus.name}"


def _taking_ids(old: Vehicle, bus: Bus, *, marked: bool) -> list[Message]:
    """The plain messages on ids that security has used, which the new file lists in `former_ids` or not."""
    before = old.buses.get(bus.name)
    if marked:
        known = {message.id for message in before.on_former_ids if not message.blocked} if before else set()
        moving_in = bus.on_moved_ids if before and before.moved_ids != bus.moved_ids else []
        return [message for message in bus.on_former_ids if message.id not in known] + moving_in
    unmarked = given_up(None, before, bus) - bus.former_ids
    return replace(bus, former_ids=frozenset(unmarked)).on_former_ids


def _on_the_wire(message: Message) -> object:
    """All that a sender and a receiver must agree on."""
    if not isinstance(message, Secured):
        return message.id, message.length
    second_ids = message.companion_id, message.flow_control_id
    return message.id, message.layout, message.carrier, message.scheme, message.key, second_ids


def _could_be_misread(before: Message, after: Message) -> bool:
    return _on_the_wire(before) == _on_the_wire(after) and not _means_the_same(before, after)


def _means_the_same(before: Message, after: Message) -> bool:
    return still_means(after.definition, meaning_of(before.definition))


def _as_used(message: Message) -> object:
    observe = isinstance(message, Secured) and message.observe
    return (
        message.label,
        _on_the_wire(message),
        message.senders,
        message.fd,
        observe,
        message.e2e and msgspec.json.encode(message.e2e),
        meaning_of(message.definition),
    )


def _whole(message: Message) -> object:
    return _as_used(message), message.receivers


def _as_routed(route: Route) -> object:
    pairs = [(_as_used(near), _as_used(far)) for near, far in route.pairs]
    return replace(route, pairs=(), where=""), pairs


def _view(vehicle: Vehicle, node: str) -> object:
    """All of the files that bears on one node."""
    role = vehicle.roles.get(node)
    if role is None:
        return None
    messages = [m for bus in role.buses for m in bus.messages.values() if node in m.senders + m.receivers]
    routes = vehicle.routes + vehicle.time_routes if node == vehicle.gateway.node else ()
    times = []
    for domain in role.domains:
        ids = vehicle.buses[domain.members[node]].time_ids
        answered = sorted(speaker for home, speaker in ids if home == domain.bus)
        heard = [*domain.timekeepers, *(answered if node in domain.timekeepers else [node])]
        times.append([(speaker, ids.get((domain.bus, speaker))) for speaker in heard])
    buses = [(bus.name, bus.key_ids.get(node), role.follows(bus) and bus.sync) for bus in role.buses]
    moved = role.has_session_keys and [bus.moved_ids for bus in vehicle.buses.values() if bus.moved_ids]
    return set(map(_as_used, messages)), list(map(_as_routed, routes)), times, buses, moved


def _outages(old: Vehicle, new: Vehicle, before: Message, after: Message) -> list[Outage]:
    receivers = set(before.receivers) & set(after.receivers)
    same = _on_the_wire(before) == _on_the_wire(after) and _means_the_same(before, after)
    if same and isinstance(after, Secured) and after.has_session_key:
        earlier = _timekeepers(old, after.home)
        same = earlier in (_timekeepers(new, after.home), _timekeepers(new, after.home, former=True))
    same = same or (_means_the_same(before, after) and _observed_with_plain(before, after))
    if same and set(before.senders) & set(after.senders):
        return []
    return [Outage(after.label, one, other) for one in after.senders for other in receivers if one != other]


def _observed_with_plain(before: Message, after: Message) -> bool:
    """Whether it is plain in one version, and in the other an observed companion with the same frame."""
    secured = [message for message in (before, after) if isinstance(message, Secured)]
    same_frame = (before.id, before.length) == (after.id, after.length)
    return same_frame and len(secured) == 1 and secured[0].observe and secured[0].carrier == "companion"


def _answering_newcomers(old: Vehicle, new: Vehicle) -> Iterator[str]:
    """A timekeeper answers only the nodes that its files list."""
    for domain in new.domains:
        known = old.buses[domain.bus].time_ids if domain.bus in old.buses else {}
        if any((domain.bus, node) not in known for node in domain.members):
            yield from domain.timekeepers[:-1]


def _timekeepers(vehicle: Vehicle, bus: str, *, former: bool = False) -> object:
    if bus not in vehicle.buses:
        return []
    ids = {**vehicle.buses[bus].time_ids, **(vehicle.buses[bus].former_time_ids if former else {})}
    return [
        (name, ids[bus, name])
        for domain in vehicle.domains
        if domain.bus == bus
        for name in domain.timekeepers
    ]


def _order(first: list[str], rest: list[str], outages: list[Outage]) -> list[str]:
    """The key service and any timekeepers come first, so that keys and time are there when they are needed.

    Each next ECU is the one that leaves the fewest messages down. ECUs that affect none come last.
    """
    order, waiting = list(first), list(rest)
    links = Counter((each.sender, each.receiver) for each in outages)
    involved = {node for pair in links for node in pair}

    def down_after(node: str) -> tuple[bool, int]:
        done = {*order, node}
        return node not in involved, sum(
            n for (one, other), n in links.items() if (one in done) != (other in done)
        )

    while waiting:
        order.append(min(waiting, key=down_after))
        waiting.remove(order[-1])
    return order


def _interval(outage: Outage, order: list[str]) -> dict[str, str]:
    start, end = sorted((outage.sender, outage.receiver), key=order.index)
    return {"message": outage.message, "receiver": outage.receiver, "from": start, "until": end}
