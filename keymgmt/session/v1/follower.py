"""Follow the key traffic in a recording, with the service's store, and collect every session key."""

from collections import deque
from dataclasses import dataclass, field

from dbc.message import Group
from dbc.model import Vehicle
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.agent import open_grant
from keymgmt.session.v1.keyring import Keyring
from keymgmt.session.v1.protocol import ID_BYTES, NONCE_BYTES, Kind
from keymgmt.store import KeyStore, Pair


@dataclass
class _Overheard:
    groups: list[Group]
    contexts: deque[bytes] = field(default_factory=lambda: deque(maxlen=8))  # a replay must not hide one
    link: Pair | None = None
    run: bytes = b""
    granted_in: int = 0


class Follower:
    def __init__(self, vehicle: Vehicle, store: KeyStore, keyring: Keyring) -> None:
        self._store, self._keyring = store, keyring
        self._nodes = {role.name: _Overheard(role.groups) for role in vehicle.session_roles}

    def receive(self, node: str, message: bytes) -> bool:
        """Takes the messages of both directions. Returns False for a forged or replayed one."""
        seen, kind, device = self._nodes[node], protocol.kind_of(message), self._store.device(node)
        if kind == Kind.PROOF:
            body = device and protocol.unseal(device.mac, message)
            if body and (context := body[: NONCE_BYTES + 2 * ID_BYTES]) not in seen.contexts:
                seen.contexts.appendleft(context)
            return bool(body)
        if kind == Kind.GRANT:
            for context in seen.contexts:
                if device and (body := protocol.unseal(device.mac, message, context)):
                    return self._grant(seen, device, context[NONCE_BYTES:-ID_BYTES], body)
            return False
        if kind == Kind.KEYS:
            body = seen.link and protocol.unseal(seen.link.mac, message)
            state = protocol.unpack_state(body or b"", len(seen.groups))
            if not (seen.link and state and self._keyring.accepts(seen.run)):
                return False
            self._keyring.apply(seen.run, state, seen.groups, seen.link.wrap)
        return kind is not None

    def _grant(self, seen: _Overheard, device: Pair, run: bytes, body: bytes) -> bool:
        opened = open_grant(self._store, device, body, len(seen.groups))
        if opened is None:
            return False
        link, state = opened
        if not self._keyring.accepts(run) or (run == seen.run and state.period <= seen.granted_in):
            link.destroy()
            return False
        self._keyring.apply(run, state, seen.groups, link.wrap)
        if seen.link:
            seen.link.destroy()
        seen.link, seen.run, seen.granted_in = link, run, state.period
        return True
