"""The key protocol's messages over ISO-TP: a pair of ids for each node on each of its buses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Literal

from dbc.model import KEY_BLOCK_FRAMES
from keymgmt.session.protocol import MAX_ANSWER_BYTES, MAX_REQUEST_BYTES
from secoc.core.carriers.segments import FLOW_CONTROL, Reassembler, Segmenter
from secoc.core.port import Port
from secoc.core.timers import Timers

OnMessage = Callable[[str, int, bytes, float], bool]  # node, route, message, now; was it of use?

_QUEUED_MESSAGES = 4
_STALLED_S = 0.05
_LONGEST_SEPARATION_S = 0.005  # so that one forged flow control cannot hold up a revocation


class KeyChannels:
    """The `Wire` of a node or of the service. A `listener` hears both directions and sends nothing."""

    def __init__(
        self,
        ports: Mapping[str, Port],
        timers: Timers,
        side: Literal["node", "service", "listener"],
        nodes: Iterable[str],
        on_message: OnMessage,
    ) -> None:
        self._timers, self._on_message = timers, on_message
        self._outgoing: dict[str, list[Segmenter]] = defaultdict(list)
        self._incoming: dict[str, list[Reassembler]] = defaultdict(list)
        for node in nodes:
            for route, port in enumerate(port for port in ports.values() if node in port.bus.key_ids):
                up, down = port.bus.key_ids[node]
                if side != "node":
                    self._listen(
                        port, node, route, up, down if side == "service" else None, MAX_REQUEST_BYTES
                    )
                if side != "service":
                    self._listen(port, node, route, down, up if side == "node" else None, MAX_ANSWER_BYTES)

    def send(self, node: str, route: int, message: bytes) -> None:
        segmenter, now = self._outgoing[node][route % len(self._outgoing[node])], self._timers.clock()
        if segmenter.waiting_since is not None and now > segmenter.waiting_since + _STALLED_S:
            segmenter.abort()  # a peer that has just restarted need not wait out the time-out
        segmenter.send(lambda: message, now)

    def busy(self, node: str) -> bool:
        ends: list[Segmenter | Reassembler] = [*self._outgoing[node], *self._incoming[node]]
        return any(end.busy for end in ends)

    def _listen(
        self, port: Port, node: str, route: int, can_id: int, own_id: int | None, max_bytes: int
    ) -> None:
        spoiled = partial(port.reject, "key_message", "bad_transfer")
        reassembler = Reassembler(port, self._timers, own_id, KEY_BLOCK_FRAMES, max_bytes, spoiled)
        self._incoming[node].append(reassembler)
        segmenter = None
        if own_id is not None:  # a lost message is sent again by the protocol itself
            segmenter = Segmenter(port, self._timers, own_id, _QUEUED_MESSAGES, lambda: None, flow=True)
            segmenter.longest_separation_s = _LONGEST_SEPARATION_S
            self._outgoing[node].append(segmenter)

        def receive(can_id: int, data: bytes, flags: int, now: float) -> None:
            if data and data[0] >> 4 == FLOW_CONTROL:
                if segmenter:
                    segmenter.flow_control(can_id, data, flags, now)
            elif (message := reassembler.feed(data, now)) and not self._on_message(node, route, message, now):
                port.reject("key_message", "unusable")

        port.handlers[can_id] = receive
