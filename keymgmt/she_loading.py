"""Put keys into a supplier's SHE, from whatever state a power cut or a restore has left it in.

A SHE gives the same refusal for a wrong key and for a counter that is too low, and its answer may be lost. So
each write tries every master key that the SHE may have, under ever higher counters.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import product

from msgspec.structs import replace

from dbc.errors import InputError, SecocError
from dbc.model import SERVICE, Vehicle
from keymgmt import she
from keymgmt.session.derivation import she_master_key
from keymgmt.session.static_keys import wanted_in_she
from keymgmt.static_state import SheState
from keymgmt.store import KeyStore

Exchange = Callable[[bytes], bytes]  # M1 to M3 in, M4 and M5 out

_COUNTER_STEPS = [16**power for power in range(7)]
_LOST_REPLACEMENTS = 16  # revocations since a backup that nobody has told the service of


class RefusedError(SecocError):
    """The SHE has not taken this update, or has done so unheard. Another may work."""


class Loader:
    """`record` is given each state that is worth keeping. None of them is needed to get in again."""

    def __init__(
        self, service: KeyStore, node: str, exchange: Exchange, record: Callable[[SheState], None]
    ) -> None:
        if node in service.contents.revoked:
            raise InputError(f"{node} is revoked; make room for a new ECU with `secoc keys replace`")
        device = service.device(SERVICE)
        assert device
        self._node, self._exchange, self._record, self._root = node, exchange, record, device.mac
        self._state, self._revocations = service.ledger.static.she(node), len(service.ledger.chain)

    def take_over(self, delivery_key: bytes | None, *, uid: bytes | None, same_ecu: bool) -> None:
        """Make its master key ours. `same_ecu` admits an ECU that has been loaded and then replaced."""
        state = self._state
        if state.uid:
            return
        # Each is the key that may be there, and the epoch of the one that takes its place.
        tries = [(delivery_key, state.epoch)] if delivery_key else []
        tries += [(self._master(epoch), max(epoch, state.epoch)) for epoch in self._epochs(same_ecu)]
        refusal = None
        for step, (auth_key, epoch) in product(_COUNTER_STEPS, tries):
            try:
                self._write(she.MASTER_ECU_KEY, self._master(epoch), she.NO_FLAGS, auth_key, step, uid)
            except RefusedError as error:
                refusal = error
            else:
                self._state = replace(self._state, epoch=epoch, lost_since=None)
                return self._record(self._state)
        advice = "check --auth-key" if delivery_key else "give the key of its delivery as --auth-key"
        if state.epoch and not same_ecu:
            advice += ", or --same-ecu if it is the one that was replaced"
        raise SecocError(f"{self._node} takes none of the master keys ({refusal}); {advice}")

    def load(self, keys: Mapping[int, bytes], ids: Mapping[int, int]) -> SheState:
        """Both are by slot."""
        master = self._master(self._state.epoch)
        self._state = replace(self._state, loaded={})
        for slot, key in keys.items():
            for step in _COUNTER_STEPS:
                try:
                    self._write(slot, key, she.Flags.KEY_USAGE, master, step, self._state.uid)
                    break
                except RefusedError as error:
                    refusal = error
            else:
                raise SecocError(
                    f"{self._node} takes no key in slot {slot} ({refusal}); check its `she_slots`, "
                    "and run `secoc keys replace` first if it is a new ECU"
                )
        self._state = replace(self._state, loaded=dict(ids))
        self._record(self._state)
        return self._state

    def _epochs(self, same_ecu: bool) -> Iterator[int]:
        own, lost_since = self._state.epoch, self._state.lost_since
        lost = range(lost_since + 1, self._revocations + _LOST_REPLACEMENTS) if lost_since is not None else ()
        return iter(dict.fromkeys((own, *lost, *(reversed(range(own)) if same_ecu else ()))))

    def _master(self, epoch: int) -> bytes:
        return she_master_key(self._root, self._node, epoch)

    def _write(
        self, slot: int, key: bytes, flags: she.Flags, auth_key: bytes, step: int, uid: bytes | None
    ) -> None:
        counter = min(self._state.counters.get(slot, 0) + step, she.MAX_COUNTER)
        content = she.SlotContent(key, counter, flags)
        update = she.update(uid or she.WILDCARD_UID, slot, she.MASTER_ECU_KEY, auth_key, content)
        answer = self._exchange(update.m1 + update.m2 + update.m3)
        try:
            uid = she.confirm(update.m1, content, answer[:32], answer[32:])
        except SecocError:
            raise SecocError(f"{self._node} has answered with a wrong M4 or M5 for slot {slot}") from None
        self._state = replace(self._state, uid=uid, counters=self._state.counters | {slot: counter})


def record_load(vehicle: Vehicle, service: KeyStore, node: str, state: SheState) -> None:
    static = service.ledger.static
    if (
        node not in vehicle.loadable
        or node in service.contents.revoked
        or state.epoch < static.she(node).epoch
    ):
        raise SecocError(f"{node} has been revoked or replaced meanwhile; see `secoc keys status`")
    is_whole = wanted_in_she(vehicle, service.ledger, node).items() <= state.loaded.items()
    service.set_static_state(static.with_she(node, state).settling([node] if is_whole else []))
