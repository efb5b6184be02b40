"""The key service's side of the key protocol.

- A challenge costs no state: its cookie is a MAC over the node's nonce and count of answered
  challenges. So junk evicts nothing, and each answered challenge voids the others.
- A grant follows a sync, so the period that it names began after the node did.
- Keys are staged, pushed until acknowledged or late, and only then made active by a sync.
- A revocation is stored first, and then replaces keys with no grace.
"""

import hmac
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dbc.errors import SecocError
from dbc.model import Group, Role, Vehicle
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError, Key
from keymgmt.session import protocol
from keymgmt.session.generations import Generations
from keymgmt.session.protocol import (
    ID_BYTES,
    MAX_BACKOFF_S,
    MIN_PERIOD_S,
    TAG_BYTES,
    Kind,
    Reason,
    State,
    Wire,
)
from keymgmt.store import KeyStore, Pair

_ANSWER_SPACING_S = 0.02  # between challenges to one node
_PENALTY_S = 0.1  # after a proof that fails, since each one costs a device-key operation
_FIRST_RETRY_S = 0.5
_MAX_RETRY_S = 4.0
_ACK_WAIT_S = 2.0  # since the last acknowledgement from anyone
_MAX_STAGING_S = 60.0
_REMEMBERED_RUNS = 16


@dataclass
class _Session:
    run: bytes
    link: Pair
    not_before: dict[Group, int]  # keys that an earlier run may have sent under are withheld
    context: bytes | None  # set while the grant waits for its sync
    acknowledged: int = 0
    holding_over: bool = True
    late: bool = False  # it missed a switch-over, so the next one does not wait for it


@dataclass
class _Peer:
    role: Role
    groups: list[Group]
    digest: bytes
    session: _Session | None = None
    answered: int = 0
    superseded: deque[bytes] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_RUNS))
    route: int = 0
    tries: int = 0
    push_at: float = -math.inf
    hello_after: float = -math.inf
    proof_after: float = -math.inf


class Service:
    """`keys` are the sync key and one for each group. `draw` gives more, or None while it has too few."""

    def __init__(
        self,
        vehicle: Vehicle,
        store: KeyStore,
        keys: list[Key],
        draw: Callable[[int], list[Key] | None],
        wire: Wire,
        broadcast: Callable[[bytes], None],
        random: Callable[[int], bytes],
        report: Report,
        now: float,
    ) -> None:
        self._store, self._draw = store, draw
        self._wire, self._broadcast, self._report = wire, broadcast, report
        self._groups = vehicle.groups
        self.peers = {
            role.name: _Peer(role, role.groups, protocol.configuration_digest(role))
            for role in vehicle.session_roles
        }
        self.keys = Generations(self._groups, keys)
        self._run, self._cookie_key = random(ID_BYTES), random(32)
        self._period_s = vehicle.key_service.sync_period_ms / 1000
        self._lifetime_s = vehicle.key_service.rotate_after_s
        self.period = 0
        self._sync = b""
        self._synced_at = -math.inf
        self._rotated_at = now
        self._rotation_wanted = self._announce = self._starved = False
        self._switch_by = self._staging_ends = math.inf
        self._to_void: dict[Group | None, None] = {}
        self._revocations = store.contents.revocations
        self._handed_over = False
        self._hand_over_by = now + (protocol.SILENT_PERIODS + 1) * self._period_s + 3 * MAX_BACKOFF_S
        self.deadline = now

    def rotate(self) -> None:
        self._rotation_wanted, self.deadline = True, -math.inf

    @property
    def rotating(self) -> bool:
        return self._rotation_wanted or self.keys.active < self.keys.issued

    def expel(self, node: str) -> None:
        """Void all that the node held. The store already shuts its device out."""
        peer = self.peers[node]
        self._to_void |= dict.fromkeys((None, *peer.groups))
        peer.answered += 1
        peer.superseded.clear()
        self.deadline = -math.inf
        session, peer.session = peer.session, None
        if session:
            with suppress(HsmError):  # it need not know that it is out
                self._dismiss(node, peer.route, session, Reason.REVOKED)

    def receive(self, node: str, route: int, message: bytes, now: float) -> bool:
        """Returns whether the message was of any use."""
        peer, kind = self.peers[node], protocol.kind_of(message)
        size = len(message) - 2
        if kind == Kind.HELLO and size == protocol.HELLO.size and now >= peer.hello_after:
            peer.hello_after, nonce = now + _ANSWER_SPACING_S, message[2:]
            challenge = protocol.CHALLENGE.pack(nonce[:ID_BYTES], self._run, self._cookie(peer, nonce))
            self._wire.send(node, route, protocol.plain(Kind.CHALLENGE, challenge))
            return True
        if kind == Kind.PROOF and size == protocol.PROOF.size + TAG_BYTES and now >= peer.proof_after:
            return self._proof(peer, route, message, now)
        if kind == Kind.ACK and size == protocol.ACK.size + TAG_BYTES and peer.session:
            body = protocol.unseal(peer.session.link.mac, message)
            return body is not None and self._acknowledged(peer, peer.session, route, body, now)
        return False

    def overhear(self, frame: bytes) -> None:
        """Someone else's frame on the sync id: only a holder of the sync key makes one that verifies."""
        found = protocol.read_sync(self.keys.sync_key, frame, self.keys.active, self.keys.issued, self.period)
        if found and frame != self._sync:
            self._report(Event("foreign_sync", f"a node that holds the sync key announced period {found[1]}"))

    def tick(self, now: float) -> None:
        self._change_keys(now)
        sessions = [peer.session for peer in self.peers.values() if peer.session]
        done = all(s.acknowledged == self.keys.issued or s.late for s in sessions)
        switch = self.keys.active < self.keys.issued and (done or now >= self._switch_by)
        hurry = switch or self._announce or any(s.context and not self._to_void for s in sessions)
        if now >= self._synced_at + (MIN_PERIOD_S if hurry else self._period_s):
            self._begin_period(switch, sessions, now)
            hurry = switch = False
        if not self._handed_over:
            self._handed_over = now >= self._hand_over_by or not self.pending()
        pushes = [self._push(peer, now) for peer in self.peers.values()]
        waits = self._to_void or (self._rotation_wanted and self.keys.active == self.keys.issued)
        self.deadline = min(
            self._synced_at + (MIN_PERIOD_S if hurry else self._period_s),
            now + MIN_PERIOD_S if waits else math.inf,
            math.inf if switch else self._switch_by,
            min(pushes),
        )

    def pending(self) -> list[str]:
        """The nodes that have yet to acknowledge the newest keys."""
        return [
            node
            for node, peer in self.peers.items()
            if node not in self._store.contents.revoked
            and (self._to_void or not peer.session or peer.session.acknowledged < self.keys.issued)
        ]

    def status(self, now: float) -> dict[str, Any]:
        pending, contents = self.pending(), self._store.contents

        def state(node: str, peer: _Peer) -> str:
            if node in contents.revoked or node not in contents.devices:
                return "revoked" if node in contents.revoked else "no device key"
            return "not joined" if not peer.session else "behind" if node in pending else "joined"

        return {
            "generation": self.keys.active,
            "period": self.period,
            "rotating": self.rotating,
            "key_age_s": round(now - self._rotated_at, 3),
            "groups": len(self._groups),
            "nodes": {node: state(node, peer) for node, peer in self.peers.items()},
            "pending": pending,
        }

    def close(self) -> None:
        self.keys.destroy()
        for peer in self.peers.values():
            if peer.session:
                peer.session.link.destroy()

    def _cookie(self, peer: _Peer, nonce: bytes) -> bytes:
        text = nonce + peer.answered.to_bytes(8) + peer.role.name.encode()
        return hmac.digest(self._cookie_key, text, "sha256")[:ID_BYTES]

    def _proof(self, peer: _Peer, route: int, message: bytes, now: float) -> bool:
        node = peer.role.name
        nonce, run, cookie, node_run, digest = protocol.PROOF.unpack_from(message, 2)
        if run != self._run or not hmac.compare_digest(cookie, self._cookie(peer, nonce)):
            return False
        device = self._store.device(node)
        if device is None or protocol.unseal(device.mac, message) is None:
            peer.proof_after = now + _PENALTY_S
            self._report(Event("refused", "the proof is not under its device key", node, reason="bad_proof"))
            return False
        peer.answered += 1
        context = nonce + run + cookie
        if reason := self._objection(peer, node_run, digest):
            body = bytes([reason]) + (protocol.listing_text(peer.role) if reason == Reason.MISMATCH else b"")
            self._report(Event("refused", node=node, reason=reason.name.lower()))
            self._wire.send(node, route, protocol.seal(device.mac, Kind.REFUSAL, body, context))
        elif not self._to_void:  # a revocation has the first claim on the pool
            self._admit(peer, route, node_run, context, now)
        return True

    def _objection(self, peer: _Peer, node_run: bytes, digest: bytes) -> Reason | None:
        if peer.role.name in self._store.contents.revoked:
            return Reason.REVOKED
        if node_run in peer.superseded:
            return Reason.SUPERSEDED
        return Reason.MISMATCH if digest != peer.digest else None

    def _admit(self, peer: _Peer, route: int, node_run: bytes, context: bytes, now: float) -> None:
        old, node = peer.session, peer.role.name
        restarted = old is not None and old.run != node_run
        # The earlier run may be alive, and the two must never share a key that takes nonces.
        replaced = [g for g in peer.groups if restarted and g.sender == node and g.algorithm != "cmac"]
        keys = self._take(2 + len(replaced))
        if keys is None:
            return
        not_before = old.not_before if old else {}
        if replaced:
            self._stage(replaced, keys[2:], now)
            not_before = dict.fromkeys(replaced, self.keys.issued)
        if old and restarted:
            peer.superseded.append(old.run)
        peer.session = _Session(node_run, Pair(*keys[:2]), not_before, context)
        self.deadline = now
        self._report(Event("joined", "restarted" if restarted else "again" if old else "", node))
        earlier_route, peer.route = peer.route, route
        if old:
            self._dismiss(node, earlier_route, old, Reason.SUPERSEDED if restarted else None)

    def _dismiss(self, node: str, route: int, session: _Session, reason: Reason | None) -> None:
        try:
            if reason:
                self._wire.send(node, route, protocol.seal(session.link.mac, Kind.STOP, bytes([reason])))
        finally:
            session.link.destroy()

    def _acknowledged(self, peer: _Peer, session: _Session, route: int, body: bytes, now: float) -> bool:
        generation, holding_over = protocol.ACK.unpack(body)
        news = session.acknowledged < generation <= self.keys.issued
        if not news and (holding_over or not session.holding_over):
            return False
        if not session.acknowledged:  # periods may have passed while the grant was under way
            self._broadcast(self._sync)
        session.holding_over &= holding_over
        if holding_over and not self._handed_over:
            text = "it sends under keys from before the restart while the service waits for other nodes"
            self._report(Event("holding_over", text, peer.role.name))
        if news:
            session.acknowledged, session.late = generation, False
            if self._switch_by < math.inf:
                self._switch_by = min(now + _ACK_WAIT_S, self._staging_ends)
        peer.route, peer.tries, peer.push_at = route, 0, now
        self.deadline = now
        return True

    def _take(self, count: int) -> list[Key] | None:
        keys = self._draw(count)
        if keys is None and not self._starved:
            self._report(Event("pool_empty", "joins and key changes wait for the entropy source"))
        self._starved = keys is None
        return keys

    def _change_keys(self, now: float) -> None:
        self._rotation_wanted |= now >= self._rotated_at + self._lifetime_s
        if self._to_void:
            if keys := self._take(len(self._to_void)):
                self.keys.void(list(self._to_void), keys)
                self._to_void, self._announce = {}, True
                self._revocations = self._store.contents.revocations
                self._switch_by = self._staging_ends = math.inf
                self._push_soon(now)
        elif self._rotation_wanted and self.keys.active == self.keys.issued:  # noqa: SIM102
            if keys := self._take(len(self._groups)):
                self._stage(self._groups, keys, now)
                self._rotation_wanted, self._rotated_at = False, now
                self._report(Event("rotation_started", f"generation {self.keys.issued}"))

    def _stage(self, groups: list[Group], keys: list[Key], now: float) -> None:
        self.keys.stage(groups, keys)
        if self._switch_by == math.inf:
            self._switch_by, self._staging_ends = now + _ACK_WAIT_S, now + _MAX_STAGING_S
        self._push_soon(now)

    def _push_soon(self, now: float) -> None:
        for peer in self.peers.values():
            if peer.session:
                peer.tries, peer.push_at = 0, now

    def _begin_period(self, switch: bool, sessions: list[_Session], now: float) -> None:
        if self.period == protocol.LAST_PERIOD:
            raise SecocError("the key service has used its last period; restart it")
        if switch:
            self.keys.activate()
            self._switch_by = self._staging_ends = math.inf
            for session in sessions:
                session.late = session.acknowledged < self.keys.issued
            late = [node for node, peer in self.peers.items() if peer.session and peer.session.late]
            detail = f"generation {self.keys.active}" + f", without {', '.join(late)}" * bool(late)
            self._report(Event("rotated", detail))
        self._sync = protocol.sync_frame(self.keys.sync_key, self.keys.active, self.period + 1)
        self.period += 1
        self._synced_at, self._announce = now, False
        self._broadcast(self._sync)
        for peer in self.peers.values():
            if peer.session and peer.session.context and not self._to_void:
                self._grant(peer, peer.session, peer.session.context, now)

    def _grant(self, peer: _Peer, session: _Session, context: bytes, now: float) -> None:
        session.context, peer.tries, peer.push_at = None, 1, now + _ACK_WAIT_S
        device, link = self._store.device(peer.role.name), session.link
        assert device
        body = self._store.wrap_for(device, link.wrap) + link.wrap.wrap(link.mac) + self._state(peer, session)
        self._wire.send(peer.role.name, peer.route, protocol.seal(device.mac, Kind.GRANT, body, context))

    def _push(self, peer: _Peer, now: float) -> float:
        """Prompt or update one node if that is due. Returns when to look again."""
        node, session, contents = peer.role.name, peer.session, self._store.contents
        if session is None:
            wanted = node in contents.devices and node not in contents.revoked
        else:
            behind = session.acknowledged < self.keys.issued or (self._handed_over and session.holding_over)
            wanted = behind and not session.context
        if not wanted:
            return math.inf
        if now >= peer.push_at and self._wire.busy(node):
            peer.push_at = now + MIN_PERIOD_S
        elif now >= peer.push_at:
            route = peer.route + peer.tries // 2  # a second try on the same bus, then its other buses
            peer.push_at = now + min(_FIRST_RETRY_S * 2 ** min(peer.tries, 8), _MAX_RETRY_S)
            peer.tries += 1
            if session:
                message = protocol.seal(session.link.mac, Kind.KEYS, self._state(peer, session))
            else:
                route, message = peer.tries, protocol.plain(Kind.PROMPT)
            self._wire.send(node, route, message)
        return peer.push_at

    def _state(self, peer: _Peer, session: _Session) -> bytes:
        keys, revocations = self.keys, self._revocations
        entries = list(keys.entries(peer.groups, session.acknowledged, session.link.wrap, session.not_before))
        return State(keys.issued, keys.active, self.period, revocations, self._handed_over, entries).pack()
