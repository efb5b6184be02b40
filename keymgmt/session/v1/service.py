"""The key service: its periods, and how its keys change.

- A grant follows a sync, so the period that it names began after the node did.
- Keys are staged, pushed until acknowledged or late, and only then made active by a sync.
- A revocation is stored first, and then replaces keys with no grace.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dbc.errors import SecocError
from dbc.message import Group
from dbc.model import Vehicle
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError, Key
from keymgmt.session.channels import MAX_BACKOFF_S, Channels
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.admission import Admission
from keymgmt.session.v1.generations import Generations
from keymgmt.session.v1.peers import Peer, Session
from keymgmt.session.v1.protocol import MIN_PERIOD_S, TAG_BYTES, Kind, Reason, State
from keymgmt.store import KeyStore, Pair

_ACK_WAIT_S = 2.0  # since the last acknowledgement from anyone
_MAX_STAGING_S = 60.0


class Service:
    """`keys` are the sync key and one for each group. `draw` gives more, or None while it has too few."""

    def __init__(
        self,
        vehicle: Vehicle,
        store: KeyStore,
        keys: list[Key],
        *,
        draw: Callable[[int], list[Key] | None],
        channels: Channels,
        broadcast: Callable[[bytes], None],
        random: Callable[[int], bytes],
        report: Report,
        now: float,
    ) -> None:
        self._store, self._draw = store, draw
        self._broadcast, self._report = broadcast, report
        self._groups = vehicle.groups
        self.peers = {role.name: Peer(role, channels) for role in vehicle.session_roles}
        self.keys = Generations(self._groups, keys)
        self._admission = Admission(store, random, report)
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
                peer.dismiss(session, peer.route, Reason.REVOKED)

    def receive(self, node: str, route: int, message: bytes, now: float) -> bool:
        """Returns whether the message was of any use."""
        peer, kind = self.peers[node], protocol.kind_of(message)
        size = len(message) - 2
        if kind == Kind.HELLO and size == protocol.HELLO.size:
            return self._admission.challenge(peer, route, message[2:], now)
        if kind == Kind.PROOF and size == protocol.PROOF.size + TAG_BYTES:
            proof = self._admission.examine(peer, route, message, now)
            if proof and proof.admitted and not self._to_void:  # a revocation has the first claim on the pool
                self._admit(peer, route, proof.node_run, proof.context, now)
            return proof is not None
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

        def state(node: str, peer: Peer) -> str:
            if node in contents.revoked:
                return "revoked"
            if node not in contents.devices:
                return "no device key"
            if not peer.session:
                return "not joined"
            return "behind" if node in pending else "joined"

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

    def _admit(self, peer: Peer, route: int, node_run: bytes, context: bytes, now: float) -> None:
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
        peer.begin(Session(node_run, Pair(*keys[:2]), not_before, context))
        self.deadline = now
        how = "restarted" if restarted else "again"
        self._report(Event("joined", how if old else "", node))
        earlier_route, peer.route = peer.route, route
        if old:
            peer.dismiss(old, earlier_route, Reason.SUPERSEDED if restarted else None)

    def _acknowledged(self, peer: Peer, session: Session, route: int, body: bytes, now: float) -> bool:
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
            self._void(now)
        elif self._rotation_wanted and self.keys.active == self.keys.issued:
            self._start_rotation(now)

    def _void(self, now: float) -> None:
        if keys := self._take(len(self._to_void)):
            self.keys.void(list(self._to_void), keys)
            self._to_void, self._announce = {}, True
            self._revocations = self._store.contents.revocations
            self._switch_by = self._staging_ends = math.inf
            self._push_soon(now)

    def _start_rotation(self, now: float) -> None:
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

    def _begin_period(self, switch: bool, sessions: list[Session], now: float) -> None:
        if self.period == protocol.LAST_PERIOD:
            raise SecocError("the key service has used its last period; restart it")
        if switch:
            self.keys.activate()
            self._switch_by = self._staging_ends = math.inf
            for session in sessions:
                session.late = session.acknowledged < self.keys.issued
            late = [node for node, peer in self.peers.items() if peer.session and peer.session.late]
            without = f", without {', '.join(late)}" if late else ""
            self._report(Event("rotated", f"generation {self.keys.active}{without}"))
        self._sync = protocol.sync_frame(self.keys.sync_key, self.keys.active, self.period + 1)
        self.period += 1
        self._synced_at, self._announce = now, False
        self._broadcast(self._sync)
        for peer in self.peers.values():
            if peer.session and peer.session.context and not self._to_void:
                self._grant(peer, peer.session, peer.session.context, now)

    def _grant(self, peer: Peer, session: Session, context: bytes, now: float) -> None:
        session.context, peer.tries, peer.push_at = None, 1, now + _ACK_WAIT_S
        device, link = self._store.device(peer.role.name), session.link
        assert device
        body = self._store.wrap_for(device, link.wrap) + link.wrap.wrap(link.mac) + self._state(peer, session)
        peer.send(peer.route, protocol.seal(device.mac, Kind.GRANT, body, context))

    def _push(self, peer: Peer, now: float) -> float:
        """Prompt or update one node if that is due. Returns when to look again."""
        node, session, contents = peer.role.name, peer.session, self._store.contents
        if session is None:
            if node in contents.devices and node not in contents.revoked:
                return peer.prompt(now)
            return math.inf
        behind = session.acknowledged < self.keys.issued or (self._handed_over and session.holding_over)
        if behind and not session.context:
            return peer.push(
                lambda: protocol.seal(session.link.mac, Kind.KEYS, self._state(peer, session)), now
            )
        return math.inf

    def _state(self, peer: Peer, session: Session) -> bytes:
        keys, revocations = self.keys, self._revocations
        entries = list(keys.entries(peer.groups, session.acknowledged, session.link.wrap, session.not_before))
        return State(keys.issued, keys.active, self.period, revocations, self._handed_over, entries).pack()
