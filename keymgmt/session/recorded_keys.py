"""The keys for reading a recording: from the service's store and history, or overheard in its joins."""

import struct
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from dbc.message import Secured
from dbc.model import SERVICE, Vehicle
from keymgmt.hsm import HsmError, Key, Use
from keymgmt.records import IssuedKey, Testimony
from keymgmt.session import derivation, messages
from keymgmt.session.history import History
from keymgmt.session.keyring import Keyring
from keymgmt.session.messages import Kind, Order
from keymgmt.session.time import frames
from keymgmt.session.time.frames import Beacon, RunId
from keymgmt.store import KeyStore

_VOLATILE_KEYS = 3
_JOINS = 8  # for each node; a replayed proof must not hide the genuine one


class KeySource(ABC):
    """A run is asked about only after one of its beacons has been read, and until it is forgotten."""

    saw_newer_keys = False  # a key message has named a generation or a revocation that it does not know

    @abstractmethod
    def read_beacon(self, bus: str, timekeeper: str, head: bytes, tail: bytes) -> Beacon | None: ...

    @abstractmethod
    def read_sync(self, run: RunId, known_period: int, frame: bytes) -> int | None: ...

    @abstractmethod
    def working_keys(self, message: Secured, sender: str, run: RunId) -> list[Key]: ...

    @abstractmethod
    def hear_message(self, node: str, message: bytes, on_change: Callable[[str], None]) -> bool:
        """Returns False for a forged key message. `on_change` is given a bus that has new keys."""

    @abstractmethod
    def came_before(self, run: RunId, other: RunId) -> bool:
        """False if that is not known."""

    @abstractmethod
    def forget(self, run: RunId) -> None: ...


class ServiceKeys(KeySource):
    def __init__(self, vehicle: Vehicle, store: KeyStore, history: History) -> None:
        self._store, self._ledger, self._history = store, store.ledger, history
        self._keyring = Keyring(store, SERVICE, lambda: self._ledger.storage_key, self._issued)
        self._sync_keys: dict[RunId, IssuedKey] = {}
        self._join_keys: dict[str, deque[Key]] = defaultdict(lambda: deque(maxlen=_JOINS))
        self._storage_keys: dict[str, Key] = {}
        volatile = filter(derivation.is_volatile, vehicle.session_messages)
        subjects = {derivation.message_subject(m, sender): m.home for m in volatile for sender in m.senders}
        self._volatile = {
            derivation.subject_code(subject): (subject, bus) for subject, bus in subjects.items()
        }
        self._overheard: dict[str, dict[int, Key]] = defaultdict(dict)

    def read_beacon(self, bus: str, timekeeper: str, head: bytes, tail: bytes) -> Beacon | None:
        subject = derivation.sync_subject(bus)
        for sync_key in self._issued(subject):
            if beacon := frames.read_beacon(
                self._keyring.opened(subject, sync_key), bus, timekeeper, head, tail
            ):
                self._sync_keys[beacon.run] = sync_key
                return beacon
        return None

    def read_sync(self, run: RunId, known_period: int, frame: bytes) -> int | None:
        sync_key = self._keyring.opened(derivation.sync_subject(run.bus), self._sync_keys[run])
        return frames.read_sync(sync_key, run, known_period, frame)

    def working_keys(self, message: Secured, sender: str, run: RunId) -> list[Key]:
        subject, since = derivation.message_subject(message, sender), self._sync_keys[run].since
        # A key that a revocation has voided counts only in the runs from before that.
        issued = [key for key in self._issued(subject) if key.until is None or key.until >= since]
        overheard = self._overheard[subject]
        remembered = [key for key in self._history.keys_during(subject, run) if key.id not in overheard]
        hsm = self._store.session_hsm
        return [
            *(
                derivation.derive_working_key(hsm, key, run.code, message, sender)
                for key in reversed(overheard.values())
            ),
            *(self._keyring.working_key(message, sender, key, run.code) for key in (*issued, *remembered)),
        ]

    def came_before(self, run: RunId, other: RunId) -> bool:
        revoked_since = self._sync_keys[run].since < self._sync_keys[other].since
        return revoked_since or self._history.came_before(run, other)

    def forget(self, run: RunId) -> None:
        self._keyring.forget_runs([run.code])
        self._sync_keys.pop(run, None)

    def hear_message(self, node: str, message: bytes, on_change: Callable[[str], None]) -> bool:
        kind, device = messages.kind_of(message), self._store.device(node)
        self.saw_newer_keys |= self._tells_of_newer_keys(message)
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
                    self._page(
                        node, messages.PAGE.unpack_from(body)[2], body[messages.PAGE.size :], on_change
                    )
            return bool(body)
        return kind is not None

    def _tells_of_newer_keys(self, message: bytes) -> bool:
        """Its join may not be in the log, so it is taken unchecked. It can only change a reason."""
        kind, ledger = messages.kind_of(message), self._ledger
        with suppress(struct.error):
            if kind == Kind.PROOF:
                return not ledger.covers(Testimony(*messages.PROOF.unpack_from(message, 2)[3:5]))
            if kind == Kind.PAGE:
                return bool(messages.PAGE.unpack_from(message, 2)[1] > ledger.generation)
        return False

    def _page(self, node: str, order: int, body: bytes, on_change: Callable[[str], None]) -> None:
        device = self._store.device(node)
        if order == Order.WELCOME and device:
            self._storage_keys[node] = self._store.unwrap_from(device, messages.WELCOME.unpack(body)[0])
        elif order == Order.KEYS and node in self._storage_keys:
            for code, keys in messages.unpack_entries(body):
                if code in self._volatile:
                    for key_id, wrapped in keys:
                        subject, bus = self._volatile[code]
                        if wrapped and key_id not in self._overheard[subject]:
                            self._overhear(subject, key_id, self._storage_keys[node].unwrap(wrapped, Use.MAC))
                            on_change(bus)

    def _overhear(self, subject: str, key_id: int, key: Key) -> None:
        known = self._overheard[subject]
        known[key_id] = key
        if len(known) > _VOLATILE_KEYS:
            known.pop(next(iter(known))).destroy()

    def _issued(self, subject: str) -> list[IssuedKey]:
        state = self._ledger.keys.get(subject)
        return [*(state.keys if state else ()), *self._ledger.retired.get(subject, ())]
