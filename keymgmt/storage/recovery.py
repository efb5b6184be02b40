"""Bring a restored store up to what the ECUs know: revoke whom they name, and void every session key.

An ECU could lie, but only to get others revoked. A head is adopted only with every revocation that it names.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import UNSET

from dbc.errors import SecocError
from dbc.model import SERVICE, Vehicle
from keymgmt.chain import NAMED, ChainLink, links_in, mark_of
from keymgmt.hsm import HsmError
from keymgmt.records import Ledger, Testimony
from keymgmt.storage.folder import stores_at_hand
from keymgmt.store import Contents, KeyStore

_MOST_MISSED = 1000  # a longer chain is a lie, and adopting it would fill the store


class Recovery(NamedTuple):
    revoked: list[str]
    replaced: list[str]  # of the revoked: their replacements' stores were at hand, and are now in force
    witnesses: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Replacement:
    """What `keys replace` has written for a new ECU since the backup."""

    link: ChainLink
    key: tuple[bytes, bytes] | None = field(repr=False)

    def is_last(self, missed: Collection[ChainLink]) -> bool:
        return not any(link.mark == self.link.mark and link.position > self.link.position for link in missed)


def recover(
    vehicle: Vehicle, service: KeyStore, heard: Mapping[str, Testimony], named: Collection[str]
) -> Recovery:
    """`heard` is what refused nodes have proved, and `named` whom the operator knows to have been revoked.

    It raises SecocError if an ECU cannot name everyone, and nobody is `named`. The store is written once.
    """
    contents = service.contents
    testimonies, replacements = list(heard.items()), {}
    for node, store in stores_at_hand(vehicle):
        testimonies.append((node, Testimony(store.holdings.revocations, store.holdings.head)))
        position = store.contents.changed_at.get(node, 0)
        if contents.changed_at.get(node, 0) < position <= contents.revocations + _MOST_MISSED:
            replacements[node] = _Replacement(ChainLink(position, mark_of(node)), _device_key(store, node))
    missed = {each.link for each in replacements.values()}
    testimonies = [(node, each) for node, each in testimonies if _is_news(contents, each)]
    for _, testimony in testimonies:
        missed.update(link for link in links_in(*testimony) if not service.ledger.knows(link))
    if testimonies and not (named or service.ledger.all_named):
        _check_all_are_named(service.ledger, testimonies)
    marks = {link.mark for link in missed}
    known = {*contents.keyed_nodes, *vehicle.loadable}
    revoked = sorted({node for node in known if mark_of(node) in marks}.union(named) - {SERVICE})
    if not (revoked or testimonies):
        return Recovery([], [])

    draft, replaced = service.in_memory(), []
    draft.adopt([each for _, each in testimonies], missed, all_named=bool(named))
    for node in revoked:
        replacement = None if node in named or node in contents.revoked else replacements.get(node)
        if replacement and replacement.key and replacement.is_last(missed):
            draft.keep_device(node, *replacement.key)
            replaced.append(node)
        else:
            draft.revoke(node)
    service.set_contents(draft.contents)
    return Recovery(revoked, replaced, tuple(sorted({node for node, _ in testimonies})))


def _device_key(store: KeyStore, node: str) -> tuple[bytes, bytes] | None:
    """None if it is in a token."""
    device = store.device(node)
    try:
        return (device.mac.export(), device.wrap.export()) if device else None
    except HsmError:
        return None


def _is_news(service: Contents, testimony: Testimony) -> bool:
    if service.ledger is UNSET:  # in format 1, nodes store no revocations
        return False
    return 0 < testimony.revocations <= service.revocations + _MOST_MISSED and not service.ledger.covers(
        testimony
    )


def _check_all_are_named(ledger: Ledger, testimonies: list[tuple[str, Testimony]]) -> None:
    """Each is judged alone, since another could fill the gap with a lie."""
    for node, testimony in testimonies:
        if (missed := testimony.revocations - ledger.common_length) > NAMED:
            raise SecocError(
                f"{node} knows of {missed} revocations that the backup "
                f"lacks, and can name only the last {NAMED}; add --revoke NODE for each ECU that was revoked "
                "or replaced since"
            )
