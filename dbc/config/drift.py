"""Notice a DBC that has moved on since vehicle.toml was written for it, and block what that makes unsafe."""

from dbc.config import defaults, schema
from dbc.config.document import Source
from dbc.config.drafts import Draft
from dbc.config.resolve import Resolver
from dbc.errors import some
from dbc.meaning import still_means
from dbc.model import Vehicle

_CHANGED = "its signals have changed since the file was planned; run `secoc plan --from`"
_NEW = "it has joined the DBC since the file was planned; run `secoc plan --from`"

_UNSUPPORTED = "set its `profile` and widths yourself, or `secured = false`"


def drifted(source: Source, document: schema.Document, resolved: Resolver) -> dict[Draft, str]:
    """Each message that no node may send or deliver, and why."""
    blocked = {}
    for bus, drafts in resolved.drafts.items():
        for draft in drafts.values():
            if "meaning" in draft.own and not still_means(draft.definition, draft.own["meaning"]):
                blocked[draft] = _CHANGED
        if defaults.lists_every_message(document.format, document.buses[bus], source.text):
            blocked |= dict.fromkeys(undecided(resolved, bus), _NEW)
        for draft in (each for each in drafts.values() if each.is_unsupported):
            blocked[draft] = f"{draft.definition.unsupported}; {_UNSUPPORTED}"
    return blocked


def report_drift(source: Source, resolved: Resolver, vehicle: Vehicle, retired: frozenset[int]) -> None:
    for name, bus in vehicle.buses.items():
        drafts = resolved.drafts[name]
        for message in bus.messages.values():
            if message.blocked:
                text = f"{message.name}: {message.blocked}. Until then, nodes block it"
                source.report(drafts[message.name].at, text, "finding")
        for message in bus.secured:
            if message.layout.data_id in retired:
                text = f"data_id {message.layout.data_id} once meant something else; choose another"
                source.report(drafts[message.name].at, f"{message.name}: {text}")
        # A DBC that is drawn for SecOC defines the sync and the companions as messages of its own.
        open_ones = (bus.messages[draft.definition.name] for draft in undecided(resolved, name))
        if names := [each.name for each in open_ones if not (each.blocked or each.id in bus.security_ids)]:
            text = f"on {name}, {len(names)} are neither secured nor opted out: {some(names)}"
            advice = "run `secoc plan --from`, or set `secured = false` on them or on the bus"
            source.report(("buses", name), f"{text}; {advice}", "warning")


def undecided(resolved: Resolver, bus: str) -> list[Draft]:
    """The messages of which the files say nothing, on a bus that secures others.

    A route's action says whether its ends are secured, except for `map`.
    """
    drafts = resolved.drafts[bus].values()
    if not any(draft.secured for draft in drafts):
        return []
    routed = {draft for route in resolved.routes for pair in route.pairs for draft in pair}
    open_ones = (draft for draft in drafts if "secured" not in draft.keys and not draft.is_unsupported)
    return [draft for draft in open_ones if draft not in routed and not draft.is_spoken_for]
