"""Write down what the loader has given suppliers' ECUs, so that no later edit moves a key or a slot."""

from collections.abc import Iterator

from dbc.config import schema
from dbc.config.document import Place
from dbc.errors import some
from dbc.message import MULTIPLE
from dbc.model import Vehicle
from dbc.planner.revision import Revision
from dbc.planner.toml_text import Hex


def given_to_suppliers(vehicle: Vehicle) -> Iterator[tuple[Place, object]]:
    if not vehicle.pool_keys:
        return
    yield ("key_service", "static_keys"), sorted(vehicle.pool_keys, key=lambda name: (len(name), name))
    for message in (each for each in vehicle.secured if each.key in vehicle.pool_keys and not each.forwarded):
        at = "buses", message.bus, "messages", message.name
        yield from (((*at, "key"), message.key), ((*at, "data_id"), message.layout.data_id))
    for name, bus in vehicle.buses.items():
        if (sync := bus.sync) and sync.key in vehicle.pool_keys:
            keys = {
                "id": Hex.of_frame(sync.id),
                "key": sync.key,
                "master": sync.master,
                "mac_bits": sync.mac_bits,
            }
            yield from ((("buses", name, "sync", key), value) for key, value in keys.items())
    for node, she in vehicle.shes.items():
        if she.slots:
            yield ("nodes", node, "she_keys"), dict(she.slots)


def profiles_to_write(vehicle: Vehicle) -> Iterator[Place]:
    """With a `key`, a message that names no profile would have autosar-1."""
    for message in (
        each for each in vehicle.secured if each.key in vehicle.pool_keys and each.scheme == MULTIPLE
    ):
        yield "buses", message.bus, "messages", message.name, "profile"


def is_unpinned(document: schema.Document, vehicle: Vehicle) -> bool:
    return vehicle.pool_keys != set(document.key_service.static_keys) and bool(vehicle.pool_keys)


def pin_suppliers(file: Revision, vehicle: Vehicle) -> None:
    for at in profiles_to_write(vehicle):
        if file.editor.get(at) is None and file.editor.get((*at[:-1], "key")) is None:
            file.editor.set(at, "autosar-3")
    for at, value in given_to_suppliers(vehicle):
        file.editor.set(at, value)


def release_keys(file: Revision) -> None:
    """Take back those of messages that no longer need one, and all where a SHE has run out of slots."""
    resolved = file.resolved()
    pooled = [draft for draft in file.drafts() if draft.is_pooled and "key" in draft.own]
    for draft in pooled:
        if (
            resolved.autosar.keys().isdisjoint((*draft.senders, *draft.receivers))
            and not draft.definition.is_marked
        ):
            for key in {"key", "profile"} & draft.own.keys():
                file.editor.remove((*draft.at, key))
            file.note("given session keys", [f"{draft.bus}/{draft.definition.name}"])
    if not pooled:
        return
    vehicle = file.build()
    crowded = [
        node for node, she in vehicle.shes.items() if len(vehicle.roles[node].static_keys) > len(she.slots)
    ]
    buses = {bus.name for node in crowded for bus in vehicle.roles[node].buses}
    for draft in (each for each in file.drafts() if each.is_pooled and each.bus in buses):
        if "key" in draft.own and "key" not in draft.definition.security:
            file.editor.set((*draft.at, "profile"), draft.profile)
            file.editor.remove((*draft.at, "key"))
    file.note("given keys anew, to fit the slots", crowded)


def remarks_on(vehicle: Vehicle) -> list[str]:
    remarks = [
        f"{bus.sync.master} sends the sync of {name}, without which suppliers' ECUs there are silent"
        for name, bus in vehicle.buses.items()
        if bus.sync and bus.sync.key in vehicle.pool_keys
    ]
    unreachable = [node for node, she in vehicle.shes.items() if she.slots and node not in vehicle.uds_ids]
    if unreachable and vehicle.pool_keys:
        routine = f"she_routine, if that is not 0x{schema.USUAL_SHE_ROUTINE:04X}"
        remarks.append(f"`secoc keys load` needs the uds_ids of {some(unreachable, 8)}, and their {routine}")
    return remarks
