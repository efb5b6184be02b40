"""What the service tells a node next: the difference between what it holds and what it should hold."""

from functools import partial
from hmac import compare_digest

from dbc.errors import some
from keymgmt.events import Event, Report
from keymgmt.records import IssuedKey, Testimony
from keymgmt.session import messages
from keymgmt.session.changes import Changes
from keymgmt.session.derivation import (
    is_stored_message,
    owner_code,
    storage_subject,
    stored_data_id,
    subject_code,
    unknown_message_at,
)
from keymgmt.session.issuer import Issuer, keys_to_hold
from keymgmt.session.messages import MAX_KEYS, NO_AGREEMENT, TIME_AGREEMENT, Entry, Inventory, Item, Order
from keymgmt.session.needs import Need
from keymgmt.session.peers import Page, Peer, Session

_MAX_ITEMS = 70_000  # every data id, and the time keys of every bus
_UNLISTED = Item(NO_AGREEMENT, ())


class Pages:
    def __init__(self, issuer: Issuer, changes: Changes, report: Report) -> None:
        self._issuer, self._changes, self._store, self._report = issuer, changes, issuer.store, report

    def next_for(self, peer: Peer, session: Session) -> Page | None:
        ledger = self._store.ledger
        page = partial(Page, generation=session.generation)
        if not session.pages:
            if storage_subject(peer.name) not in ledger.keys:
                return None
            body = messages.WELCOME.pack(self._issuer.storage_key_for(peer.name), *session.chain)
            return page(Order.WELCOME, body, on_reply=partial(self._welcomed, peer, session))
        if session.inventory is None:
            return page(
                Order.LIST, messages.LIST.pack(len(session.listed)), on_reply=partial(_listed, session)
            )
        if session.chain.revocations < len(ledger.chain):  # no new key is given before this is recorded
            return self._revocation(session, session.inventory)
        if not self._changes.complete:
            return None
        if keys := self._keys(peer, session, session.inventory):
            return keys
        if not session.told_differences and (codes := self.differences(peer)):
            session.told_differences = True
            self._report(Event("mismatch", f"its files differ in {some(self.names(codes), 20)}", peer.name))
            fitting = codes[: session.room // len(codes[0])]
            return page(Order.DIFFERENCES, b"".join(fitting), on_reply=_nothing)
        if session.generation < ledger.generation:
            return Page(Order.KEYS, b"", ledger.generation, _nothing)
        return None

    def differences(self, peer: Peer) -> list[bytes]:
        """The messages on which the node's files and the service's do not agree."""
        return sorted({code for code, agreement in peer.disagreements() if agreement != TIME_AGREEMENT})

    def names(self, codes: list[bytes]) -> list[str]:
        known = {subject_code(subject): grant.label for subject, grant in self._issuer.needs.messages.items()}
        return list(dict.fromkeys(known.get(code) or unknown_message_at(code) for code in codes))

    def _welcomed(self, peer: Peer, session: Session, digest: bytes) -> None:
        """Most nodes hold just what they should, and need not list it."""
        expected = {}
        for code, need in peer.needs.items():
            keys = [] if need.volatile else keys_to_hold(self._changes.state(need.source), need)
            if keys or need.agreement != NO_AGREEMENT:
                expected[code] = Item(need.agreement, tuple(key.id for key in keys))
        if compare_digest(digest, messages.inventory_digest(session.key, expected)):
            session.inventory = expected

    def _revocation(self, session: Session, inventory: Inventory) -> Page:
        ledger, valid = self._store.ledger, self._changes.valid_ids()
        held = dict.fromkeys(key_id for item in inventory.values() for key_id in item.ids)
        room = (session.room - messages.REVOKE.size) // messages.KEY_ID.size
        kept = [key_id for key_id in held if key_id in valid][:room]  # any beyond are sent again
        chain = Testimony(len(ledger.chain), ledger.chain[-1])
        body = messages.REVOKE.pack(session.chain.head, *chain)

        def recorded(_: bytes) -> None:
            session.chain, survivors = chain, set(kept)
            for code, item in inventory.items():
                inventory[code] = item._replace(ids=tuple(each for each in item.ids if each in survivors))

        return Page(Order.REVOKE, body + messages.pack_ids(kept), session.generation, recorded)

    def _keys(self, peer: Peer, session: Session, inventory: Inventory) -> Page | None:
        unneeded = [code for code, item in inventory.items() if item.ids and code not in peer.needs]
        due: list[tuple[bytes, Need | None, list[int], dict[int, IssuedKey]]] = [
            (c, None, [], {}) for c in unneeded
        ]
        for code, need in peer.needs.items():
            # With the keys that its files do not ask for, it can be updated or rolled back with no service.
            if code in inventory or not need.volatile:
                item = inventory.get(code, _UNLISTED)
                ids, lacking = self._target(need, item)
                if tuple(ids) != item.ids:
                    due.append((code, need, ids, lacking))
        if not due:
            return None
        body, sent = b"", {}
        with self._issuer.wrapping_for(peer.name) as wrap:
            for code, wanted, ids, lacking in due:
                values = {key_id: wrap(wanted, key) for key_id, key in lacking.items()} if wanted else {}
                entry: Entry = code, [(key_id, values.get(key_id, b"")) for key_id in ids]
                packed = messages.pack_entry(entry)
                if wanted and lacking:
                    packed += self._owner_entry(wanted, inventory.get(code, _UNLISTED))
                if len(body) + len(packed) > session.room:
                    break
                if wanted and wanted.volatile and wanted.sends and lacking:
                    self._changes.note_given(wanted.source, ids[0])
                body += packed
                sent[code] = inventory.get(code, _UNLISTED)._replace(ids=tuple(ids))
        generation = self._store.ledger.generation if len(sent) == len(due) else session.generation
        return Page(Order.KEYS, body, generation, lambda _: inventory.update(sent))

    def _owner_entry(self, need: Need, item: Item) -> bytes:
        """Whose key it is, unless the node's files say the same. Otherwise later files could misplace it."""
        if not is_stored_message(need.subject) or item.agreement == need.agreement != NO_AGREEMENT:
            return b""
        label = self._issuer.needs.messages[need.subject].label
        return messages.pack_entry((owner_code(label, stored_data_id(need.subject)), []))

    def _target(self, need: Need, item: Item) -> tuple[list[int], dict[int, IssuedKey]]:
        """The ids that the node is to hold, and the keys among them that it lacks."""
        state = self._changes.state(need.source)
        keys = keys_to_hold(state, need)
        lacking = {key.id: key for key in keys if key.id not in item.ids}
        ids = [key.id for key in keys]
        if not need.volatile:
            return ids, lacking
        if need.sends and lacking and not self._changes.may_give_sender(need.source, ids[0]):
            return list(item.ids), {}
        if state is None or state.current is None:  # it may be using a key from before the service's start
            earlier = [key_id for key_id in item.ids if key_id not in ids]
            ids = (ids or earlier) if need.sends else (earlier + ids)[-MAX_KEYS:]
        return ids, lacking


def _listed(session: Session, body: bytes) -> None:
    """The list ends with an empty reply."""
    before = len(session.listed)
    session.listed |= messages.unpack_items(body)
    if len(session.listed) == before or len(session.listed) > _MAX_ITEMS:
        session.inventory = session.listed


def _nothing(body: bytes) -> None:
    pass
