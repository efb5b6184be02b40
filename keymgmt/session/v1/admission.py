"""Decide who may join: the service's challenge, and its judgement of a node's proof.

A challenge costs no state: its cookie is a MAC over the node's nonce and count of answered
challenges. So junk evicts nothing, and each answered challenge voids the others.
"""

import hmac
from collections.abc import Callable
from typing import NamedTuple

from keymgmt.events import Event, Report
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.peers import Peer
from keymgmt.session.v1.protocol import ID_BYTES, Kind, Reason
from keymgmt.store import KeyStore

_ANSWER_SPACING_S = 0.02  # between challenges to one node
_PENALTY_S = 0.1  # after a proof that fails, since each one costs a device-key operation


class Proof(NamedTuple):
    """A proof that is authentic and fresh. If it is not `admitted`, the node has been told why."""

    node_run: bytes
    context: bytes
    admitted: bool


class Admission:
    def __init__(self, store: KeyStore, random: Callable[[int], bytes], report: Report) -> None:
        self._store, self._report = store, report
        self._run = random(ID_BYTES)
        self._cookie_key = random(32)

    def challenge(self, peer: Peer, route: int, nonce: bytes, now: float) -> bool:
        if now < peer.hello_after:
            return False
        peer.hello_after = now + _ANSWER_SPACING_S
        challenge = protocol.CHALLENGE.pack(nonce[:ID_BYTES], self._run, self._cookie(peer, nonce))
        peer.send(route, protocol.plain(Kind.CHALLENGE, challenge))
        return True

    def examine(self, peer: Peer, route: int, message: bytes, now: float) -> Proof | None:
        if now < peer.proof_after:
            return None
        node = peer.role.name
        nonce, run, cookie, node_run, digest = protocol.PROOF.unpack_from(message, 2)
        if run != self._run or not hmac.compare_digest(cookie, self._cookie(peer, nonce)):
            return None
        device = self._store.device(node)
        if device is None or protocol.unseal(device.mac, message) is None:
            peer.proof_after = now + _PENALTY_S
            self._report(Event("refused", "the proof is not under its device key", node, reason="bad_proof"))
            return None
        peer.answered += 1
        context = nonce + run + cookie
        reason = self._objection(peer, node_run, digest)
        if reason:
            listing = protocol.listing_text(peer.role) if reason == Reason.MISMATCH else b""
            self._report(Event("refused", node=node, reason=reason.name.lower()))
            peer.send(route, protocol.seal(device.mac, Kind.REFUSAL, bytes([reason]) + listing, context))
        return Proof(node_run, context, admitted=reason is None)

    def _cookie(self, peer: Peer, nonce: bytes) -> bytes:
        text = nonce + peer.answered.to_bytes(8) + peer.role.name.encode()
        return hmac.digest(self._cookie_key, text, "sha256")[:ID_BYTES]

    def _objection(self, peer: Peer, node_run: bytes, digest: bytes) -> Reason | None:
        if peer.role.name in self._store.contents.revoked:
            return Reason.REVOKED
        if node_run in peer.superseded:
            return Reason.SUPERSEDED
        return Reason.MISMATCH if digest != peer.digest else None
