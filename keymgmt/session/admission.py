"""Decide who may join. A challenge costs no state, and each one that is answered voids the others."""

import hmac
from collections.abc import Callable

from dbc.timings import BAD_PROOF_PENALTY_S, CHALLENGE_SPACING_S
from keymgmt.events import Event, Report
from keymgmt.records import Testimony
from keymgmt.session import messages
from keymgmt.session.derivation import derive_join_key, name_code
from keymgmt.session.messages import ID_BYTES, NONCE_BYTES, Kind, Reason
from keymgmt.session.peers import Peer, Session
from keymgmt.store import KeyStore


class Admission:
    def __init__(self, store: KeyStore, random: Callable[[int], bytes], report: Report) -> None:
        self._store, self._report = store, report
        self._secret = random(32)

    def challenge(self, peer: Peer, route: int, nonce: bytes, now: float) -> bool:
        if len(nonce) != NONCE_BYTES or now < peer.hello_after:
            return False
        peer.hello_after = now + CHALLENGE_SPACING_S
        challenge = messages.CHALLENGE.pack(nonce[:ID_BYTES], self._epoch(peer), self._cookie(peer, nonce))
        peer.send(route, messages.plain(Kind.CHALLENGE, challenge))
        return True

    def examine(self, peer: Peer, route: int, message: bytes, now: float) -> bool:
        """Returns whether the proof is authentic and fresh. The node then has a new session, or a refusal."""
        if len(message) != 2 + messages.PROOF.size + messages.TAG_BYTES or now < peer.proof_after:
            return False
        context, node_run, buffer_bytes, revocations, head, version = messages.PROOF.unpack_from(message, 2)
        nonce = context[:NONCE_BYTES]
        if not hmac.compare_digest(context, nonce + self._epoch(peer) + self._cookie(peer, nonce)):
            return False
        device = self._store.device(peer.name)
        if device is None or messages.unseal(device.mac, message) is None:
            peer.proof_after = now + BAD_PROOF_PENALTY_S
            self._report(
                Event("refused", "the proof is not under its device key", peer.name, reason="bad_proof")
            )
            if vehicle := self._store.contents.vehicle:
                peer.send(route, messages.plain(Kind.STRANGER, name_code(vehicle)))
            return False
        peer.answered += 1
        testimony = Testimony(revocations, head)
        reason = self._objection(peer, node_run, testimony)
        peer.testimony = testimony if reason == Reason.STALE_SERVICE else None
        if reason:
            self._report(Event("refused", node=peer.name, reason=reason.name.lower()))
            peer.send(route, messages.seal(device.mac, Kind.REFUSAL, bytes([reason]), context))
            return True
        key = derive_join_key(self._store.session_hsm, device.mac, context)
        how = ""
        if peer.session:
            how = "again" if peer.session.run == node_run else "restarted"
        self._report(Event("joined", how, peer.name, reason="rejoined" if how == "again" else None))
        buffer_bytes = max(buffer_bytes, messages.LEAST_BUFFER_BYTES)
        peer.begin(Session(node_run, key, buffer_bytes, testimony, version.hex()), route)
        return True

    def _cookie(self, peer: Peer, nonce: bytes) -> bytes:
        text = b"cookie" + nonce + peer.answered.to_bytes(8) + peer.name.encode()
        return hmac.digest(self._secret, text, "sha256")[:ID_BYTES]

    def _epoch(self, peer: Peer) -> bytes:
        """It changes when the service starts, and when it doubts or loses the node's session."""
        return hmac.digest(self._secret, b"epoch" + peer.epoch.to_bytes(8), "sha256")[:ID_BYTES]

    def _objection(self, peer: Peer, node_run: bytes, testimony: Testimony) -> Reason | None:
        if peer.name in self._store.contents.revoked:
            return Reason.REVOKED
        if node_run in peer.superseded:
            return Reason.SUPERSEDED
        if not self._store.ledger.covers(testimony):
            return Reason.STALE_SERVICE
        return None
