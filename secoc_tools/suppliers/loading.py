"""`keys load` and `keys rotate --static`: bring the key service's static keys to the SHEs, over UDS."""

import time
from functools import partial
from typing import NamedTuple

from dbc.errors import InputError, SecocError, some, spelled, suggest
from dbc.model import SERVICE, Vehicle
from gateway.daemons import operator
from gateway.daemons.control import Request, ask
from gateway.status import ServiceStatus
from keymgmt.session.static_keys import values_of, wanted_in_she
from keymgmt.she_loading import Loader, RefusedError
from keymgmt.static_state import SheState
from keymgmt.storage.folder import open_store
from keymgmt.store import KeyStore
from secoc.core.uds import ROUTINE_CONTROL, SESSION_CONTROL, TESTER_PRESENT, Code
from secoc_tools.suppliers.uds_client import NegativeAnswerError, SilenceError, UdsClient, connect, ids_of

START_ROUTINE = 0x01
ANSWER_BYTES = 48  # M4 and M5

_EXTENDED_SESSION = bytes([SESSION_CONTROL, 0x03])
_WRONG_SESSION = (0x7E, Code.NOT_IN_THIS_SESSION)
_HOPELESS = {
    Code.SERVICE_NOT_SUPPORTED: "check its `uds_ids`",
    Code.SUB_FUNCTION_NOT_SUPPORTED: "check its `she_routine`",
    Code.WRONG_LENGTH: "check its `she_routine`",
    Code.SECURITY_ACCESS_DENIED: "unlock it with its supplier's tool first",
    Code.AUTHENTICATION_REQUIRED: "connect to the ECU's own bus, or log in first",
}
_SILENCES = 4  # in a row
_PATIENCE_S, _POLL_S = 30.0, 0.02


class Rotation(NamedTuple):
    paused_s: float
    failures: dict[str, str]  # by ECU: why it still has the earlier keys
    status: ServiceStatus


def loadable_node(vehicle: Vehicle, node: str) -> str:
    if name := spelled(node, vehicle.loadable):
        return name
    if spelled(node, vehicle.shes) and not vehicle.has_key_service:
        raise InputError(f"{vehicle.path} has no key service; make M1 to M3 with `secoc she update`")
    is_ours = spelled(node, vehicle.roles) and not spelled(node, vehicle.shes)
    hint = (
        "; a secoc node gets its keys from `secoc provision`" if is_ours else suggest(node, vehicle.loadable)
    )
    raise InputError(f'no node {node!r} has stack = "autosar" and secured messages{hint}')


def load(
    vehicle: Vehicle,
    node: str,
    delivery_key: bytes | None = None,
    *,
    uid: bytes | None = None,
    same_ecu: bool = False,
) -> SheState:
    slots = vehicle.shes[node].slots
    if unplaced := sorted(vehicle.roles[node].static_keys - slots.keys()):
        raise InputError(f"the SHE of {node} has no slot for {some(unplaced)}; run `secoc check`")
    with open_store(vehicle, SERVICE, "read") as service, connect(vehicle, node) as client:
        keys = {slot: _value_of(vehicle, service, node, name) for name, slot in slots.items()}
        routine = _Routine(client, node, vehicle.shes[node].routine)
        loader = Loader(service, node, routine.run, partial(operator.note_load, vehicle, node))
        loader.take_over(delivery_key, uid=uid, same_ecu=same_ecu)
        return loader.load(keys, wanted_in_she(vehicle, service.ledger, node))


def absent_ecus(vehicle: Vehicle) -> dict[str, str]:
    """Those that a rotation would leave behind, and why."""
    status, absent = ask(vehicle, SERVICE, Request("status")), {}
    with open_store(vehicle, SERVICE, "read") as service:
        static = service.ledger.static
    for node in _holders(vehicle, status):
        if node not in vehicle.shes:
            if status["nodes"].get(node) not in ("joined", "behind"):
                absent[node] = "it has not joined"
            continue
        state = static.she(node)
        try:
            with connect(vehicle, node) as client:
                client.ask(bytes([TESTER_PRESENT, 0]))
        except NegativeAnswerError:
            pass  # it is there
        except SilenceError as error:
            absent[node] = str(error)
        if not state.uid and state.lost_since is None:
            absent[node] = "it has its master key of delivery; run `secoc keys load --auth-key`"
    return absent


def rotate(vehicle: Vehicle) -> Rotation:
    began, failures = time.monotonic(), {}
    status = ask(vehicle, SERVICE, Request("rotate", static=True))
    while status["rotating"] and time.monotonic() < began + _PATIENCE_S:
        time.sleep(_POLL_S)
        status = ask(vehicle, SERVICE, Request("status"))
    if status["rotating"]:
        raise SecocError("the key service still waits for new keys; see `secoc keys status`")
    holders = _holders(vehicle, status)
    for node in (each for each in holders if each in vehicle.shes):
        try:
            load(vehicle, node)
        except SecocError as error:
            failures[node] = str(error)
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        status = ask(vehicle, SERVICE, Request("status"))
        late = [node for node in holders if node in (*status["pending"], *status["cannot_start_alone"])]
        if time.monotonic() > deadline or not any(
            status["nodes"][node] in ("joined", "behind") for node in late
        ):
            failures |= dict.fromkeys(late, "it gets them when it next joins the key service")
            return Rotation(time.monotonic() - began, failures, status)
        time.sleep(_POLL_S)


def _holders(vehicle: Vehicle, status: ServiceStatus) -> list[str]:
    roles = (role for role in vehicle.roles.values() if role.pool_keys and vehicle.fitted(role.name))
    nodes = [role.name for role in roles if status["nodes"].get(role.name) != "revoked"]
    for node in (each for each in nodes if each in vehicle.shes):
        ids_of(vehicle, node)
    return nodes


def _value_of(vehicle: Vehicle, service: KeyStore, node: str, name: str) -> bytes:
    if name in vehicle.pool_keys:
        return values_of(service, name)[0]
    with open_store(vehicle, node, "read") as store:
        return store.static(name).export()


class _Routine:
    """The RoutineControl that takes M1 to M3."""

    def __init__(self, client: UdsClient, node: str, routine: int) -> None:
        self._client, self._node, self._silences = client, node, 0
        self._head = bytes([ROUTINE_CONTROL, START_ROUTINE]) + routine.to_bytes(2)

    def run(self, update: bytes) -> bytes:
        try:
            answer = self._ask_in_session(self._head + update)
        except SilenceError as error:
            self._silences += 1
            if self._silences == _SILENCES:
                raise SecocError(f"{self._node}: {error}; check its power and its `uds_ids`") from None
            raise RefusedError(str(error)) from None
        except NegativeAnswerError as error:
            self._silences = 0
            if error.code in _HOPELESS:
                raise SecocError(f"{self._node}: {error}; {_HOPELESS[Code(error.code)]}") from None
            raise RefusedError(str(error)) from None
        self._silences = 0
        if len(answer) < len(self._head) + ANSWER_BYTES:
            raise RefusedError("its answer lacks M4 and M5")
        return answer[-ANSWER_BYTES:]  # some put a status byte first

    def _ask_in_session(self, request: bytes) -> bytes:
        try:
            return self._client.ask(request)
        except NegativeAnswerError as error:
            if error.code not in _WRONG_SESSION:
                raise
        self._client.ask(_EXTENDED_SESSION)
        return self._client.ask(request)
