"""What must hold for ECUs with a stock AUTOSAR stack, and for the static keys of the key service."""

from collections.abc import Iterator

from dbc.errors import Problem, some
from dbc.frames import id_text
from dbc.model import Vehicle


def problems(vehicle: Vehicle) -> Iterator[Problem]:
    where = str(vehicle.path)
    for message in vehicle.secured:
        ends = sorted(vehicle.shes.keys() & {*message.senders, *message.receivers})
        if ends and message.has_session_key:
            advice = "use resign" if message.forwarded else 'remove its profile = "session"'
            text = f"{message.name}: {some(ends)} has a stock stack, and so no session keys; {advice}"
            yield Problem("error", message.where, text)
    yield from _rival_senders(vehicle)
    for node, she in vehicle.shes.items():
        if len(keys := vehicle.roles[node].static_keys) > len(she.slots):
            text = f"{node} needs {len(keys)} keys, and its SHE has slots for {len(she.slots)}"
            yield Problem("finding", where, f"{text}; run `secoc plan --from`, or add to its `she_slots`")
    for bus in vehicle.buses.values():
        for node in sorted(vehicle.uds_ids.keys() & {*bus.nodes, *bus.legacy_nodes}):
            for can_id in filter(bus.security_use, vehicle.uds_ids[node]):
                text = f"id clash, {id_text(can_id)} is among the uds_ids of {node}, and serves"
                advice = "choose another, or run `secoc plan --from` to move secoc's"
                yield Problem("error", bus.where, f"{text} {bus.security_use(can_id)}; {advice}")
        if bus.sync and bus.sync.key in vehicle.pool_keys and not bus.sync.master:
            yield Problem("error", bus.where, f"the sync of {bus.name} needs a secoc node as its `master`")
    if vehicle.pool_keys and vehicle.format == 1:
        yield Problem("error", where, "format 1 has no static keys of the key service; run `secoc upgrade`")


def _rival_senders(vehicle: Vehicle) -> Iterator[Problem]:
    """Under a static key, two would repeat each other's counters."""
    rivals: dict[tuple[str, ...], list[str]] = {}
    for message in (each for each in vehicle.secured if each.key):
        if len(fitted := tuple(sorted(filter(vehicle.fitted, message.senders)))) > 1:
            rivals.setdefault(fitted, []).append(message.name)
    for nodes, names in rivals.items():
        text = f"{' and '.join(nodes)} each send {some(names)}, which under a static key only one may"
        advice = "set `fitted = false` on those that this vehicle lacks, or name one `sender`"
        yield Problem("finding", str(vehicle.path), f"{text}; {advice}")
