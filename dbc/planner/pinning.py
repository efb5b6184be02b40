"""Write down the ids that the loader has given out, so that they stay when the DBCs change."""

from collections.abc import Container, Iterator
from itertools import product

from dbc.config import schema
from dbc.config.document import Place
from dbc.config.ids import lies_within
from dbc.config.resolve import Resolver
from dbc.config.time_domains import written_time_ids
from dbc.frames import with_flag
from dbc.meaning import meaning_of
from dbc.model import SERVICE, Bus, Vehicle
from dbc.planner.editing import Editor
from dbc.planner.toml_text import Hex
from dbc.planner.written import second_ids


def pin(editor: Editor, vehicle: Vehicle, meanings_of: Container[str] = ()) -> None:
    """`meanings_of` names the buses whose DBCs are known to be the ones that the file is for."""
    for name, bus in vehicle.buses.items():
        for at, value in _given_out(bus):
            if editor.get(("buses", name, *at)) is None:
                editor.set(("buses", name, *at), value)
        if name in meanings_of:
            for message in bus.secured:
                if not (message.forwarded or message.blocked):
                    editor.set(
                        ("buses", name, "messages", message.name, "meaning"), meaning_of(message.definition)
                    )


def free_taken_ids(editor: Editor, document: schema.Document, resolved: Resolver) -> list[str]:
    """Remove each id of ours that others now use, or that lies outside `id_ranges`. Returns their places.

    Those of key channels and time frames are kept as former ones, in place of any that moved before.
    """
    freed: list[str] = []
    moved: dict[Place, object] = {}
    for bus, drafts in resolved.drafts.items():
        settings = document.buses[bus]
        taken = {draft.definition.id for draft in drafts.values()}
        taken |= {with_flag(frame.id) for frame in settings.other_traffic}
        taken |= resolved.databases[bus].reserved_ids
        taken |= {can_id for ids in resolved.uds_ids.values() for can_id in ids}
        ranges = [range(with_flag(low), with_flag(high) + 1) for low, high in settings.id_ranges]
        places: list[Place] = [("key_sync_id",)]
        places += [
            (table, name)
            for table in ("key_ids", "time_ids")
            for name in editor.get(("buses", bus, table)) or ()
        ]
        # Under a static key, the DBC may well draw a message's companion.
        ours = (
            name
            for name, draft in drafts.items()
            if draft.profile == "session" or (draft.is_pooled and not draft.definition.is_marked)
        )
        places += [("messages", name, key) for name in ours for key in ("companion_id", "flow_control_id")]
        for at in places:
            written = editor.get(("buses", bus, *at))
            if written is None:
                continue
            ids = written if isinstance(written, list) else [written]
            if any(each in taken or not lies_within(each, ranges) for each in map(with_flag, ids)):
                editor.remove(("buses", bus, *at))
                freed.append(".".join(map(str, (bus, *at))))
                if at[0] != "messages":
                    table, name = ("time_ids", SERVICE) if at == ("key_sync_id",) else at
                    moved["buses", bus, f"former_{table}", name] = (
                        list(map(Hex, ids)) if table == "key_ids" else Hex(written)
                    )
    for bus, table in product(document.buses if moved else (), ("former_key_ids", "former_time_ids")):
        if editor.get(("buses", bus, table)) is not None:
            editor.remove(("buses", bus, table))
    for at, value in moved.items():
        editor.set(at, value)
    return freed


def _given_out(bus: Bus) -> Iterator[tuple[Place, object]]:
    if bus.key_sync_id is not None:
        yield ("key_sync_id",), Hex.of_frame(bus.key_sync_id)
    if bus.sync:
        yield ("sync", "id"), Hex.of_frame(bus.sync.id)
    for node, ids in bus.key_ids.items():
        yield ("key_ids", node), list(map(Hex.of_frame, ids))
    for label, can_id in written_time_ids(bus).items():
        yield ("time_ids", label), Hex.of_frame(can_id)
    for message in bus.secured:
        if message.has_session_key and not message.forwarded:
            yield ("messages", message.name, "data_id"), message.layout.data_id
        for key, value in second_ids(message).items():
            yield ("messages", message.name, key), value
