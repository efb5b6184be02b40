"""Open the key traffic in a recording with the nodes' device keys, and give its keys to the receivers."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from dbc.model import Role, Vehicle
from keymgmt.hsm import WRAPPED_BYTES, HsmError, Use
from keymgmt.session.messages import unseal
from keymgmt.store import KeyStore, Pair
from secoc.core.key_channels import KeyChannels
from secoc.core.keying import Keying
from secoc.core.port import Port
from secoc.core.session.ends import Ends
from secoc_tools.recording.format_1 import messages
from secoc_tools.recording.format_1.keys import Group, GroupKeys
from secoc_tools.recording.format_1.messages import LINK_BYTES, OldKind

_PROOFS = 8  # for each node; a replayed one must not hide the genuine one


@dataclass
class _Overheard:
    groups: list[Group]  # in the order in which the protocol numbers them for this node
    proofs: deque[tuple[bytes, KeyStore]] = field(default_factory=lambda: deque(maxlen=_PROOFS))
    link: Pair | None = None
    run: bytes = b""
    granted_in: int = 0


class OldFollower:
    """A node's device key may be in any of the `stores`, since its ECU may have been replaced since."""

    def __init__(self, vehicle: Vehicle, stores: Sequence[KeyStore], ends: Ends) -> None:
        self._stores, self._ends, self._keys = stores, ends, GroupKeys(self._hand_out)
        self._nodes = {role.name: _Overheard(_groups_of(role)) for role in vehicle.session_roles}
        KeyChannels(ends.ports, ends.timers, "listener", self._nodes, self._hear_message)
        for port in ends.ports.values():
            if port.bus.key_sync_id is not None:
                port.listen(port.bus.key_sync_id, partial(self._hear_sync, port))

    def _hear_sync(self, port: Port, can_id: int, data: bytes, flags: int, now: float) -> None:
        if len(data) != messages.SYNC_BYTES or not self._keys.follow(data):
            port.reject("sync", "bad_mac", (can_id, data, flags))

    def _hear_message(self, node: str, route: int, message: bytes, now: float) -> bool:
        """Takes both directions. Returns False for a forged or replayed message."""
        seen, kind = self._nodes[node], messages.kind_of(message)
        if kind == OldKind.PROOF:
            for store, body in self._authentic(node, message):
                if (proof := (body[: messages.CONTEXT_BYTES], store)) not in seen.proofs:
                    seen.proofs.appendleft(proof)
                return True
            return False
        if kind == OldKind.GRANT:
            for context, store in seen.proofs:
                device = store.device(node)
                if device and (granted := unseal(device.mac, message, context)):
                    return self._take_grant(seen, store, device, context[messages.RUN_IN_CONTEXT], granted)
            return False
        if kind == OldKind.KEYS:
            state = seen.link and messages.unpack_state(
                unseal(seen.link.mac, message) or b"", len(seen.groups)
            )
            if not (seen.link and state and self._keys.accepts(seen.run)):
                return False
            self._keys.take(seen.run, state, seen.groups, seen.link.wrap)
        return kind is not None

    def _authentic(self, node: str, proof: bytes) -> Iterator[tuple[KeyStore, bytes]]:
        for store in self._stores:
            with suppress(HsmError):  # a token erases the key of an ECU that is replaced
                if (device := store.device(node)) and (body := unseal(device.mac, proof)):
                    yield store, body

    def _take_grant(self, seen: _Overheard, store: KeyStore, device: Pair, run: bytes, body: bytes) -> bool:
        state = messages.unpack_state(body[LINK_BYTES:], len(seen.groups))
        if not (state and self._keys.accepts(run)) or (run == seen.run and state.period <= seen.granted_in):
            return False
        wrap = store.unwrap_from(device, body[:WRAPPED_BYTES])
        seen.link = Pair(wrap.unwrap(body[WRAPPED_BYTES:LINK_BYTES], Use.MAC), wrap)
        seen.run, seen.granted_in = run, state.period
        self._keys.take(run, state, seen.groups, wrap)
        return True

    def _hand_out(self) -> None:
        for message, receiver in self._ends.receivers.items():
            if message.has_session_key:
                held_keys = self._keys.of(Group.of(message))
                for held in (each for each in held_keys if message not in each.counters):
                    held.counters[message] = self._ends.plane.session_counter(held.run, message)
                receiver.verifier.rekey(
                    Keying(tuple((held.key, held.counters[message]) for held in held_keys))
                )


def _groups_of(role: Role) -> list[Group]:
    return sorted({Group.of(message) for message in role.sends + role.receives if message.has_session_key})
