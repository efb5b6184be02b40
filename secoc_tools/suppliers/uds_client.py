"""Ask one ECU over UDS, and wait for its answer."""

import queue
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from dbc.errors import InputError, SecocError
from dbc.frames import id_text
from dbc.model import Vehicle
from dbc.routes import UdsIds
from secoc.core.port import Port
from secoc.core.uds import NEGATIVE, POSITIVE, Code, IsoTpEnd
from secoc.runtime.attachment import Attachment
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox

_ANSWER_S = 1.0  # the usual limit is 50 ms, but a request's segments may take longer on a busy bus
_AFTER_WAIT_S, _LONGEST_S = 5.5, 60.0
_BUSY_TRIES, _BUSY_PAUSE_S = 25, 0.2
_QUEUED_ANSWERS = 64


class SilenceError(SecocError):
    pass


class NegativeAnswerError(SecocError):
    def __init__(self, code: int) -> None:
        name = f", {Code(code).name.lower().replace('_', ' ')}" if code in set(Code) else ""
        super().__init__(f"it answers 0x{code:02X}{name}")
        self.code = code


class UdsClient:
    """Make it before the loop starts or on the loop's thread, and `ask` from any other."""

    def __init__(self, loop: Loop, port: Port, ids: UdsIds) -> None:
        self._loop, self._ids, self._bus = loop, ids, port.bus.name
        self._answers: queue.Queue[bytes] = queue.Queue(_QUEUED_ANSWERS)
        self._end = IsoTpEnd(port, loop.timers, ids.request, self._take)
        port.listen(ids.answer, self._end.hear)

    def ask(self, request: bytes) -> bytes:
        """The positive answer. It asks again while the ECU is busy."""
        for _ in range(_BUSY_TRIES):
            if (answer := self._exchange(request))[0] != NEGATIVE:
                return answer
            if answer[2] != Code.BUSY:
                break
            time.sleep(_BUSY_PAUSE_S)
        raise NegativeAnswerError(answer[2])

    def _exchange(self, request: bytes) -> bytes:
        self._loop.call(lambda: self._send(request)).result()
        began = time.monotonic()
        deadline = began + _ANSWER_S
        while (left_s := min(deadline, began + _LONGEST_S) - time.monotonic()) > 0:
            with suppress(queue.Empty):
                answer = self._answers.get(timeout=left_s)
                if answer == Code.WAIT.answer_to(request):
                    deadline = time.monotonic() + _AFTER_WAIT_S
                elif answer[0] == request[0] + POSITIVE or answer[:-1] == bytes([NEGATIVE, request[0]]):
                    return answer
        raise SilenceError(f"it does not answer on {id_text(self._ids.answer)} on {self._bus}")

    def _send(self, request: bytes) -> None:
        while not self._answers.empty():  # late ones
            self._answers.get()
        self._end.stop_sending()
        self._end.send(request, self._loop.timers.clock())

    def _take(self, pdu: bytes, now: float) -> None:
        with suppress(queue.Full):
            self._answers.put_nowait(pdu)


def ids_of(vehicle: Vehicle, node: str) -> UdsIds:
    if node not in vehicle.uds_ids:
        raise InputError(f"{vehicle.path}: set uds_ids = [request, answer] in [nodes.{node}]")
    return vehicle.uds_ids[node]


@contextmanager
def connect(vehicle: Vehicle, node: str) -> Iterator[UdsClient]:
    """On the ECU's own bus. Of several, that is the one to which a `diagnose` route leads, or the first."""
    ids, buses = ids_of(vehicle, node), vehicle.roles[node].buses
    guarded = {route.target for route in vehicle.routes if route.diagnosis and node in route.diagnosis.ecus}
    bus = next((each for each in buses if each.name in guarded), buses[0])
    with ExitStack() as cleanup:
        loop = cleanup.enter_context(closing(Loop("uds")))
        attachment = Attachment(loop, bus, Outbox(bus), lambda event: None, patient=False, only={ids.answer})
        cleanup.callback(attachment.close)
        cleanup.callback(loop.close)
        client = UdsClient(loop, attachment.port, ids)
        loop.start()
        yield client
