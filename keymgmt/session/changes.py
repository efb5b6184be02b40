"""How a message changes its key: receivers take the new one, the sender switches, receivers drop the old.

Each step is in the service's store before any node hears of it, and the next step waits until every
holder has stored this one. So after a power cut at any moment, each sender's key is one that its
receivers have. All messages take a step together, so that a node writes its store once for each. GMAC and
GCM keys are in memory only, and wait for nobody for long.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from dbc.timings import FAILURE_RETRY_S, JOINING_S, OLD_KEY_GRACE_S, VOLATILE_WAIT_S
from keymgmt.events import Event, Report
from keymgmt.records import IssuedKey, KeyState, StoredKey, held_by
from keymgmt.session.derivation import subject_code
from keymgmt.session.history import KeyMade
from keymgmt.session.issuer import Issuer
from keymgmt.session.needs import Needs
from keymgmt.session.peers import Peer
from keymgmt.session.static_keys import exposed_subjects, holders_in_files


class Changes:
    def __init__(
        self, issuer: Issuer, peers: Mapping[str, Peer], fitted: set[str], report: Report, now: float
    ) -> None:
        self._issuer, self._store = issuer, issuer.store
        self._peers, self._fitted, self._report = peers, fitted, report
        self._volatile: dict[str, KeyState] = {}
        self._given: dict[str, set[int]] = {subject: set() for subject in self._needs.volatile}
        self._step_began: dict[str, float] = {}
        self._switched_at: dict[str, float] = {}
        self._started_at = now
        self._wanted = dict.fromkeys(sorted(self._needs.volatile | self._store.ledger.due))
        self._forced: set[str] = set()
        self._starved = False
        self._next_static: dict[str, IssuedKey] = {}  # drawn for a rotation, which waits until it has all
        self.complete = False  # whether every stored subject has a key
        self.leave_removed_holders()

    @property
    def _needs(self) -> Needs:
        return self._issuer.needs

    def state(self, subject: str) -> KeyState | None:
        return (self._volatile if subject in self._needs.volatile else self._store.ledger.keys).get(subject)

    def volatile_keys(self) -> list[KeyMade]:
        return [
            KeyMade(subject, StoredKey(key.id, key.wrapped))
            for subject, state in self._volatile.items()
            for key in state.keys
        ]

    def valid_ids(self) -> set[int]:
        states = (*self._store.ledger.keys.values(), *self._volatile.values())
        return {key.id for state in states for key in state.keys}

    def rotate(self, *, force: bool) -> None:
        """A message that is still changing finishes that first. With `force`, nobody absent is waited for."""
        due = frozenset(self._needs.messages.keys() - self._needs.volatile)
        self._issuer.save({}, generation=self._store.ledger.generation + 1, due=due)
        self._wanted |= dict.fromkeys(self._needs.messages)
        if force:
            self._forced.update(self._needs.messages)
        self.deadline = -math.inf

    def rotate_static(self) -> None:
        ledger = self._store.ledger
        self._issuer.save({}, generation=ledger.generation + 1, static=replace(ledger.static, is_due=True))
        self.deadline = -math.inf

    def expel(self, node: str) -> None:
        """The store has already voided the node's stored keys."""
        for subject, state in list(self._volatile.items()):
            if held_by(state, node) or node in self._needs.holders[subject]:
                del self._volatile[subject]
                self._wanted[subject] = None
        self._next_static.clear()
        self.complete, self.deadline = False, -math.inf

    def leave_removed_holders(self) -> None:
        """Change each key that is known to a node which is no longer to hold it."""
        messages = self._needs.messages
        self._volatile = {subject: state for subject, state in self._volatile.items() if subject in messages}
        wanted = (subject for subject in self._wanted if subject in messages)
        self._wanted = dict.fromkeys((*wanted, *filter(self._has_lost_a_holder, messages)))
        self.deadline = -math.inf

    def may_give_sender(self, subject: str, key_id: int) -> bool:
        """A sender is given a volatile key once. If it asks again, it has lost its counters with it."""
        given, state = self._given[subject], self._volatile[subject]
        if key_id not in given:
            return True
        if state.next is None or state.next.id == key_id:
            self._volatile[subject] = KeyState(state.next or state.current)
            self._wanted[subject], self.deadline = None, -math.inf
        return False

    def note_given(self, subject: str, key_id: int) -> None:
        live = {key.id for key in self._volatile[subject].keys}
        self._given[subject] = (self._given[subject] & live) | {key_id}

    def waiting_for(self) -> dict[str, list[str]]:
        """Each node that holds up a change, and of which messages."""
        waiting: dict[str, list[str]] = {}
        for subject, state in self._changing():
            for node in self._awaited(subject, state):
                waiting.setdefault(node, []).append(self._needs.messages[subject].label)
        return dict(sorted(waiting.items()))

    @property
    def forcing(self) -> bool:
        return not self._forced.isdisjoint(self._needs.messages)

    def removed_holders(self) -> dict[str, list[str]]:
        """Each node that is no longer to hold a key which is still in use, and of which messages."""
        removed: dict[str, list[str]] = {}
        for subject, grant in self._needs.messages.items():
            state = self.state(subject)
            holders = {node for key in (state.keys if state else ()) for node in key.holders}
            for node in holders - self._needs.holders[subject]:
                removed.setdefault(node, []).append(grant.label)
        return dict(sorted(removed.items()))

    @property
    def rotating(self) -> bool:
        """Whether any step is left that does not wait for a node which fails to answer or to store."""
        stuck, switching = set(), False
        for subject, state in self._changing():
            awaited = [self._peers[node] for node in self._awaited(subject, state)]
            if self._waits_for_all(subject) and not all(peer.can_store for peer in awaited):
                stuck.add(subject)
                switching |= any(peer.can_store for peer in awaited)
            elif awaited or not state.switched:
                switching = True
        return switching or bool(self._wanted.keys() - stuck) or self._store.ledger.static.is_due

    def step(self, now: float) -> bool:
        """Returns whether there may be something new to tell a node."""
        self.deadline, ledger = math.inf, self._store.ledger
        changes, complete = ({}, True) if self.complete else self._issuer.complete()
        stale = {
            node
            for subject in changes
            for node in self._issuer.holders(subject)
            if node in self._peers and (subject not in ledger.keys or not held_by(ledger.keys[subject], node))
        }
        retired, busy_steps = {}, self._busy_steps()
        if busy_steps:  # such a node may stop answering
            self.deadline = now + VOLATILE_WAIT_S / 8
        for subject, state in self._changing():
            if subject in changes or (state.switched in busy_steps and subject not in self._needs.volatile):
                continue
            if following := self._next_step(subject, state, stale, now):
                changes[subject] = following
                if state.current and not following.next and subject not in self._needs.volatile:
                    retired[subject] = ledger.retiring(subject, [state.current])
        begun = self._begin_wanted(changes, now) if complete else {}
        changes |= begun
        self._issuer.save(
            {subject: state for subject, state in changes.items() if subject not in self._needs.volatile},
            retired=ledger.retired | retired,
            stale=ledger.stale | stale,
            due=ledger.due.intersection(self._wanted).difference(begun),
        )
        self._commit(changes, begun, now)
        was_complete, self.complete = self.complete, complete
        if not complete:
            self._wait_for_pool(now)
        has_rotated = complete and ledger.static.is_due and self._replace_static_keys(now)
        return bool(changes) or complete != was_complete or has_rotated

    def _replace_static_keys(self, now: float) -> bool:
        """All in one write. A SHE has no room for two keys of a message, so there is no overlap."""
        ledger, vehicle = self._store.ledger, self._needs.files.vehicle
        subjects = sorted(holders_in_files(vehicle).keys() & ledger.keys.keys())
        for subject in (each for each in subjects if each not in self._next_static):
            if (key := self._issuer.new_key(subject)) is None:
                self._wait_for_pool(now)
                return False
            self._next_static[subject] = key
        holders = {subject: self._issuer.holders(subject) for subject in subjects}
        self._issuer.save(
            {subject: KeyState(self._next_static[subject]) for subject in subjects},
            retired=ledger.retired
            | {each: ledger.retiring(each, ledger.keys[each].keys) for each in subjects},
            stale=ledger.stale | (self._peers.keys() & frozenset().union(*holders.values())),
            static=ledger.static.rotated({each: holders[each] for each in exposed_subjects(vehicle, ledger)}),
        )
        self._next_static.clear()
        return True

    def _busy_steps(self) -> set[bool]:
        """Whether keys are switched, for each step that a node which answers and stores is still taking."""
        return {
            state.switched
            for subject, state in self._changing()
            if subject not in self._needs.volatile
            and any(self._peers[node].can_store for node in self._awaited(subject, state))
        }

    def _waits_for_all(self, subject: str) -> bool:
        return subject not in self._forced and subject not in self._needs.volatile

    def _commit(self, changes: Mapping[str, KeyState], begun: Mapping[str, KeyState], now: float) -> None:
        for subject, state in changes.items():
            if subject in self._needs.volatile:
                self._volatile[subject] = state
            if subject in begun:
                del self._wanted[subject]
            if not state.next and subject not in self._wanted:
                self._forced.discard(subject)
            self._step_began[subject], self.deadline = now, now
            self._switched_at.pop(subject, None)

    def _begin_wanted(self, changes: Mapping[str, KeyState], now: float) -> dict[str, KeyState]:
        begun = {}
        for subject in self._wanted:
            state = self.state(subject)
            if subject in changes or (state and state.next):
                continue
            key = self._issuer.new_key(subject)
            if key is None:
                self._wait_for_pool(now)
                break
            begun[subject] = KeyState(state.current if state else None, key)
        else:
            self._starved = False
        return begun

    def _wait_for_pool(self, now: float) -> None:
        if not self._starved:
            self._report(Event("pool_empty", "key changes wait for the entropy source"))
        self._starved, self.deadline = True, min(self.deadline, now + FAILURE_RETRY_S)

    def _next_step(self, subject: str, state: KeyState, stale: set[str], now: float) -> KeyState | None:
        awaited = self._awaited(subject, state)
        if subject in self._needs.volatile:
            gives_up_at = self._step_began[subject] + VOLATILE_WAIT_S
            if now < gives_up_at and any(self._worth_waiting_for(node, subject, now) for node in awaited):
                self.deadline = min(self.deadline, gives_up_at, now + VOLATILE_WAIT_S / 8)
                return None
        elif subject in self._forced:
            if any(self._may_yet_store(node, now) for node in awaited):
                self.deadline = min(self.deadline, now + VOLATILE_WAIT_S / 8)
                return None
        elif awaited:
            return None
        if not state.switched:
            return replace(state, switched=True)
        drop_at = self._switched_at.setdefault(subject, now) + OLD_KEY_GRACE_S
        if now < drop_at:
            self.deadline = min(self.deadline, drop_at)
            return None
        if subject not in self._needs.volatile:
            stale.update(
                node for node in self._issuer.holders(subject) if not self._has_next(node, subject, state)
            )
        return KeyState(state.next)

    def _worth_waiting_for(self, node: str, subject: str, now: float) -> bool:
        """Just after the service's start, a node may be running and only not have joined yet."""
        (name,) = self._needs.messages[subject].senders
        sender = self._peers[name].session
        listed = sender and sender.inventory is not None and sender.inventory.get(subject_code(subject))
        sender_is_mute = bool(listed and not listed.ids)
        just_started = now < self._started_at + VOLATILE_WAIT_S
        return self._peers[node].responsive or (just_started and not sender_is_mute)

    def _may_yet_store(self, node: str, now: float) -> bool:
        """Force passes over a node that is off or cannot store, and not one that a busy bus slows down."""
        peer = self._peers[node]
        if peer.session is None:
            return now < self._started_at + JOINING_S
        return not (peer.gone or peer.session.unstored)

    def _changing(self) -> list[tuple[str, KeyState]]:
        states = ((subject, self.state(subject)) for subject in self._needs.messages)
        return [(subject, state) for subject, state in states if state and state.next]

    def _awaited(self, subject: str, state: KeyState) -> list[str]:
        grant = self._needs.messages[subject]
        due = sorted(self._issuer.holders(subject) & (grant.senders if state.switched else grant.receivers))
        present = (node for node in due if node in self._fitted or self._peers[node].responsive)
        return [node for node in present if not self._has_next(node, subject, state)]

    def _has_next(self, node: str, subject: str, state: KeyState) -> bool:
        session = self._peers[node].session
        if session is None or session.inventory is None or state.next is None:
            return False
        if (session.unstored or session.storing) and subject not in self._needs.volatile:
            return False
        item = session.inventory.get(subject_code(subject))
        if item is None:  # its own files lack the message, and only a stored key is given all the same
            return subject in self._needs.volatile
        sends = state.switched and node in self._needs.messages[subject].senders
        return state.next.id in (item.ids[:1] if sends else item.ids)

    def _has_lost_a_holder(self, subject: str) -> bool:
        state = self.state(subject)
        return bool(state and state.keys[-1].holders - self._needs.holders[subject])
