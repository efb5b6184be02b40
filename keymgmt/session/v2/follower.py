"""Read a recording with the service's store. Runs come from beacons, and GMAC and GCM keys from pages."""

import struct
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from dbc.model import SERVICE, Secured, Vehicle
from keymgmt.hsm import HsmError, Key, Use
from keymgmt.records import IssuedKey
from keymgmt.session.v2 import derivation, messages
from keymgmt.session.v2.keyring import Keyring
from keymgmt.session.v2.messages import Kind, Order
from keymgmt.session.v2.time import frames
from keymgmt.session.v2.time.runs import HeldRun
from keymgmt.store import KeyStore

_RUNS = 3  # for each bus
_RESTING_RUNS = 256  # which keep their counters, since replayed beacons may have pushed out the live run
_ENDED_RUNS = 4096
_VOLATILE_KEYS = 3
_JOINS = 8  # for each node; a replayed proof must not hide the genuine one


class _Followed(NamedTuple):
    run: HeldRun
    sync_key: IssuedKey


class Follower:
    """`on_change` is given the bus whose runs or keys have changed."""

    def __init__(self, vehicle: Vehicle, store: KeyStore, on_change: Callable[[str], None]) -> None:
        self._store, self._ledger, self._on_change = store, store.ledger, on_change
        self._keyring = Keyring(store, SERVICE, lambda: self._ledger.storage_key, self._issued)
        self._runs: dict[str, list[_Followed]] = defaultdict(list)  # the newest first
        self._resting: dict[frames.RunId, _Followed] = {}
        self._ended: deque[frames.RunId] = deque(maxlen=_ENDED_RUNS)
        self._heads: dict[tuple[str, str], deque[bytes]] = defaultdict(lambda: deque(maxlen=2))
        self._join_keys: dict[str, deque[Key]] = defaultdict(lambda: deque(maxlen=_JOINS))
        self._storage_keys: dict[str, Key] = {}
        volatile = filter(derivation.is_volatile, vehicle.session_messages)
        subjects = {derivation.message_subject(m, sender): m.home for m in volatile for sender in m.senders}
        self._volatile = {
            derivation.subject_code(subject): (subject, bus) for subject, bus in subjects.items()
        }
        self._overheard: dict[str, dict[int, Key]] = defaultdict(dict)

    def keys_for(self, message: Secured, sender: str) -> list[tuple[Key, HeldRun]]:
        subject, found = derivation.message_subject(message, sender), []
        for run, sync_key in self._runs[message.home]:
            # A key that a revocation has voided counts only in the runs from before that.
            stored = [
                key for key in self._issued(subject) if key.until is None or key.until >= sync_key.since
            ]
            found += [(self._keyring.working_key(message, sender, key, run.id.code), run) for key in stored]
            for base_key in reversed(self._overheard[subject].values()):
                key = derivation.derive_working_key(
                    self._store.session_hsm, base_key, run.id.code, message, sender
                )
                found.append((key, run))
        return found

    def hear_time(self, bus: str, timekeeper: str, frame: bytes) -> bool:
        """Returns False for a sync that fails."""
        kind = frames.kind_of(frame)
        if kind == frames.Kind.BEACON_HEAD:
            self._heads[bus, timekeeper].appendleft(frame)
        elif kind in frames.BEACON_TAILS:
            self._beacon(bus, timekeeper, frame)
        elif kind in frames.SYNCS:
            for run, sync_key in self._runs[bus]:
                opened = self._keyring.opened(derivation.sync_subject(bus), sync_key)
                if (period := frames.read_sync(opened, run.id, run.period, frame)) is not None:
                    run.period = period
                    return True
            return not self._runs[bus]
        return kind is not None

    def hear_message(self, node: str, message: bytes) -> bool:
        """Takes the messages of both directions. Returns False for a forged one."""
        kind, device = messages.kind_of(message), self._store.device(node)
        if kind == Kind.PROOF:
            body = device and messages.unseal(device.mac, message)
            if device and body and len(body) == messages.PROOF.size:
                context = messages.PROOF.unpack(body)[0]
                self._join_keys[node].appendleft(
                    derivation.derive_join_key(self._store.session_hsm, device.mac, context)
                )
            return bool(body)
        if kind == Kind.PAGE and self._join_keys[node]:
            body = next(filter(None, (messages.unseal(key, message) for key in self._join_keys[node])), None)
            if body:
                with suppress(struct.error, HsmError):
                    self._page(node, messages.PAGE.unpack_from(body)[2], body[messages.PAGE.size :])
            return bool(body)
        return kind is not None

    def _page(self, node: str, order: int, body: bytes) -> None:
        device = self._store.device(node)
        if order == Order.WELCOME and device:
            self._storage_keys[node] = self._store.unwrap_from(device, messages.WELCOME.unpack(body)[0])
        elif order == Order.KEYS and node in self._storage_keys:
            for code, keys in messages.unpack_entries(body):
                for key_id, wrapped in keys if code in self._volatile else ():
                    self._overhear(*self._volatile[code], key_id, self._storage_keys[node], wrapped)

    def _overhear(self, subject: str, bus: str, key_id: int, storage_key: Key, wrapped: bytes) -> None:
        known = self._overheard[subject]
        if wrapped and key_id not in known:
            known[key_id] = storage_key.unwrap(wrapped, Use.MAC)
            if len(known) > _VOLATILE_KEYS:
                known.pop(next(iter(known))).destroy()
            self._on_change(bus)

    def _beacon(self, bus: str, timekeeper: str, tail: bytes) -> None:
        subject = derivation.sync_subject(bus)
        for sync_key in self._issued(subject):
            for head in self._heads[bus, timekeeper]:
                if beacon := frames.read_beacon(
                    self._keyring.opened(subject, sync_key), bus, timekeeper, head, tail
                ):
                    return self._follow(beacon, sync_key)

    def _follow(self, beacon: frames.Beacon, sync_key: IssuedKey) -> None:
        runs = self._runs[beacon.run.bus]
        for run, _ in runs:
            if run.id == beacon.run:
                run.period = max(run.period, beacon.period)
                return
        if beacon.run in self._ended:  # its counters are gone, so its frames would verify again
            return
        followed = self._resting.pop(beacon.run, _Followed(HeldRun(beacon.run, 0, 0, 0, 0), sync_key))
        followed.run.period = max(followed.run.period, beacon.period)
        runs.insert(0, followed)
        if len(runs) > _RUNS:
            self._rest(runs.pop())
        self._on_change(beacon.run.bus)

    def _rest(self, followed: _Followed) -> None:
        self._resting[followed.run.id] = followed
        self._keyring.forget_runs([followed.run.id.code])
        if len(self._resting) > _RESTING_RUNS:
            self._ended.append(self._resting.pop(next(iter(self._resting))).run.id)

    def _issued(self, subject: str) -> list[IssuedKey]:
        state = self._ledger.keys.get(subject)
        return [*(state.keys if state else ()), *self._ledger.retired.get(subject, ())]
