"""Who shares each bus's time, on which ids they speak, and what the gateway relays for that."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from dbc.config import schema
from dbc.config.ids import IdSpace
from dbc.errors import spelled
from dbc.frames import with_flag
from dbc.message import Secured
from dbc.model import SERVICE, Bus, TimeDomain, Vehicle
from dbc.routes import Route

Edge = tuple[str, str]  # the bus nearer to the home bus, and the one further away

_RELAYED_HZ = 40  # for each far node; every request that crosses draws several frames on the home bus


def time_label(bus: str, home: str, speaker: str) -> str:
    """How a bus's `time_ids` table names a speaker."""
    return speaker if home == bus else f"{home}/{speaker}"


def written_time_ids(bus: Bus) -> dict[str, int]:
    """The table that keeps a bus's time ids where they are. The service's own is `key_sync_id`."""
    ids = {time_label(bus.name, *speaker): can_id for speaker, can_id in bus.time_ids.items()}
    return {label: can_id for label, can_id in ids.items() if label != SERVICE}


def with_time(
    vehicle: Vehicle,
    timekeepers: Mapping[str, list[str]],
    tables: Mapping[str, schema.BusTable],
    spaces: Mapping[str, IdSpace],
) -> Vehicle:
    homes = {message.home for message in vehicle.session_messages} | set(
        filter(vehicle.pool_key_users, vehicle.buses)
    )
    domains = [_domain(vehicle, bus, timekeepers[bus]) for bus in vehicle.buses if bus in homes]
    ids: dict[str, dict[tuple[str, str], int]] = defaultdict(dict)

    def free_id(bus: str, home: str, speaker: str) -> int:
        domain = next(domain for domain in domains if domain.bus == home)
        sender = vehicle.key_service.node if speaker == SERVICE else speaker
        relayed = domain.members.get(speaker, home) != bus
        return spaces[bus].urgent(
            (vehicle.gateway.node if relayed else sender) or "", first=speaker in domain.timekeepers
        )

    def time_id(bus: str, home: str, speaker: str) -> int:
        if (home, speaker) not in ids[bus]:
            table = tables[bus]
            label = spelled(time_label(bus, home, speaker), table.time_ids)
            written = table.time_ids[label] if label else None
            if (home, speaker) == (bus, SERVICE):
                written = table.key_sync_id
            ids[bus][home, speaker] = free_id(bus, home, speaker) if written is None else with_flag(written)
        return ids[bus][home, speaker]

    for domain in domains:  # timekeepers first, so that their answers win the bus over further requests
        for speaker in (*domain.timekeepers, *sorted(domain.members)):
            time_id(domain.bus, domain.bus, speaker)
        for speaker in _earlier_speakers(tables[domain.bus], vehicle, domain):
            time_id(domain.bus, domain.bus, speaker)
    routes = []
    for domain in domains:
        for (near, far), beyond in _relays(vehicle, domain).items():
            home = domain.bus
            outward = tuple((time_id(near, home, t), time_id(far, home, t)) for t in domain.timekeepers)
            inward = tuple((time_id(far, home, node), time_id(near, home, node)) for node in beyond)
            routes += [
                Route(near, far, "pass", (), time_ids=outward),
                Route(far, near, "pass", (), max_rate_hz=_RELAYED_HZ * len(beyond), time_ids=inward),
            ]
    buses = {
        name: replace(
            bus,
            time_ids=ids[name],
            key_sync_id=ids[name].get((name, SERVICE)),
            former_time_ids=_former_ids(name, tables[name], ids[name]),
        )
        for name, bus in vehicle.buses.items()
    }
    return replace(vehicle, buses=buses, domains=tuple(domains), time_routes=tuple(routes))


def _former_ids(
    bus: str, table: schema.BusTable, speakers: Iterable[tuple[str, str]]
) -> dict[tuple[str, str], int]:
    labels = {speaker: spelled(time_label(bus, *speaker), table.former_time_ids) for speaker in speakers}
    return {speaker: with_flag(table.former_time_ids[label]) for speaker, label in labels.items() if label}


def _earlier_speakers(table: schema.BusTable, vehicle: Vehicle, domain: TimeDomain) -> list[str]:
    """A node that has an id is answered, so that it can go on with the earlier files during an update."""
    own = (
        label
        for label in table.time_ids
        if not spelled(label.partition("/")[0], vehicle.buses) or "/" not in label
    )
    return [label for label in own if not spelled(label, [*domain.members, SERVICE])]


def _domain(vehicle: Vehicle, home: str, timekeepers: list[str]) -> TimeDomain:
    members = dict.fromkeys(timekeepers, home)
    on_home_bus = vehicle.buses[home].nodes
    for message in vehicle.secured:
        if message.has_session_key and message.home == home:
            for node in (*message.senders, *message.receivers):
                members.setdefault(node, home if node in on_home_bus else message.bus)
    members |= dict.fromkeys(sorted(vehicle.pool_key_users(home)), home)
    return TimeDomain(home, (*timekeepers, SERVICE), members)


def _relays(vehicle: Vehicle, domain: TimeDomain) -> dict[Edge, list[str]]:
    """Each step on the way out to a far member, with the members that lie beyond it."""
    edges = set(_forwards(vehicle, domain.bus))
    nearer, reached = {}, [domain.bus]
    for bus in reached:  # which grows, so that each bus is reached by a shortest way
        for far in sorted(far for near, far in edges if near == bus and far not in reached):
            nearer[far] = bus
            reached.append(far)
    relays: dict[Edge, list[str]] = defaultdict(list)
    for node, bus in sorted(domain.members.items()):
        while bus in nearer:
            relays[nearer[bus], bus].append(node)
            bus = nearer[bus]
    return relays


def _forwards(vehicle: Vehicle, home: str) -> Iterator[Edge]:
    for route in vehicle.routes:
        copies = (far for _, far in route.pairs if isinstance(far, Secured))
        if route.action == "forward" and any(far.has_session_key and far.home == home for far in copies):
            yield route.source, route.target
