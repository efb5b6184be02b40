"""J1939: each node's address, and from which address each message is matched."""

from collections import Counter
from collections.abc import Collection, Mapping

from dbc.config.drafts import Draft
from dbc.frames import EXTENDED, J1939_NO_ADDRESS, J1939_PRIORITY


def match_by_pgn(drafts: Collection[Draft], known: Mapping[str, int]) -> dict[str, int]:
    """Sets each draft's source address. Returns the nodes' addresses, with those that their messages show."""
    addresses = dict(known)
    for draft in drafts:
        if draft.definition.id & EXTENDED:
            draft.source_address = draft.keys.get("source_address")
        address = draft.definition.id & 0xFF if draft.source_address is None else draft.source_address
        if draft.on_j1939 and draft.senders and address < J1939_NO_ADDRESS:
            addresses.setdefault(draft.senders[0], address)
    on_j1939 = [draft for draft in drafts if draft.on_j1939]
    wanted = {draft: _address_of(draft, addresses) for draft in on_j1939 if draft.keys.get("match") != "id"}
    # Two that would then be one message stay with their own ids.
    claims = Counter(_identity(draft, address) for draft, address in wanted.items())
    for draft, address in wanted.items():
        if claims[_identity(draft, address)] == 1:
            draft.source_address = address
    return addresses if on_j1939 else {}


def _address_of(draft: Draft, addresses: Mapping[str, int]) -> int:
    if draft.source_address is not None:
        return draft.source_address
    drawn = draft.definition.id & 0xFF
    return addresses.get(draft.senders[0], drawn) if draft.senders and drawn >= J1939_NO_ADDRESS else drawn


def _identity(draft: Draft, address: int) -> int:
    return (draft.definition.id & ~(J1939_PRIORITY | 0xFF)) | address
