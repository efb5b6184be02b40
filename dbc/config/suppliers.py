"""What suppliers' ECUs change: the profile and the keys of their messages, and the slots of their SHEs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count

from dbc.config import schema
from dbc.config.drafts import Draft
from dbc.config.key_groups import grouped
from dbc.errors import spelled
from dbc.message import MULTIPLE
from dbc.model import She


def sync_key_of(bus: str) -> str:
    return f"{bus}_sync"


def give_pool_keys(drafts: list[Draft], ecus: Mapping[str, schema.NodeTable], listed: Iterable[str]) -> None:
    """To each message that has one of these ECUs for an end, and names no key. `listed` are pool keys too."""
    taken, static = {*listed, *(draft.keys.get("key") for draft in drafts)}, []
    for draft in (each for each in drafts if each.secured and not each.origin):
        has_such_an_end = not ecus.keys().isdisjoint((*draft.senders, *draft.receivers))
        if has_such_an_end and "key" not in draft.keys:
            draft.keys.setdefault("profile", "autosar-3")
        if draft.profile != "session":
            draft.is_pooled = draft.keys["key"] in listed if "key" in draft.keys else has_such_an_end
            draft.receivers = [node for node in draft.receivers if node not in draft.senders]
            static += [draft] if draft.is_pooled or "key" in draft.keys else []
    if all("key" in draft.keys for draft in static):
        return
    synced = {
        (node, d.bus)
        for d in static
        if d.settings["scheme"] == MULTIPLE
        for node in (*d.senders, *d.receivers)
    }
    syncs = Counter(node for node, _ in synced)
    for group in grouped(
        static, {node: len(set(table.she_slots)) - syncs[node] for node, table in ecus.items()}
    ):
        name = group.name or next(name for n in count(1) if (name := f"{group.bus}_{n}") not in taken)
        taken.add(name)
        for draft in group.drafts:
            draft.keys["key"] = name


def she_of(table: schema.NodeTable, keys: Iterable[str]) -> She:
    """A key stays in the slot that the file gives it. One that finds no room is left out."""
    wanted, slots = sorted(keys, key=lambda name: (len(name), name)), dict[str, int]()
    for written, slot in table.she_keys.items():
        if (name := spelled(written, wanted)) and slot in table.she_slots and slot not in slots.values():
            slots[name] = slot
    free = [slot for slot in dict.fromkeys(table.she_slots) if slot not in slots.values()]
    slots |= dict(zip((name for name in wanted if name not in slots), free, strict=False))
    return She(table.she_routine, dict(sorted(slots.items(), key=lambda item: item[1])))
