"""The key protocol's messages over ISO-TP: a pair of ids for each node on each of its buses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Literal

from dbc.model import KEY_BLOCK_FRAMES
from keymgmt.session.channels import MAX_ANSWER_BYTES, MAX_REQUEST_BYTES
from secoc.core.carriers.segments import FLOW_CONTROL, TIMEOUT_S, Reassembler, Segmenter
from secoc.core.port import Port
from secoc.core.timers import Timers

OnMessage = Callable[[str, int, bytes, float], bool]  # node, route, message, now; was it of use?

_QUEUED_MESSAGES = 4
_TRANSFERS = 4  # that are followed at once
_STALLED_S = 0.05
_TIMEOUT_S = 30.0  # far above ISO-TP's second, for a starved CPU; a new message does not wait for it
_LONGEST_SEPARATION_S = 0.005  # so that one forged flow control cannot hold up a revocation


class KeyChannels:
    """The `Channels` of a node or of the service. A `listener` hears both directions and sends nothing."""

    def __init__(
        self,
        ports: Mapping[str, Port],
        timers: Timers,
        side: Literal["node", "service", "listener"],
        nodes: Iterable[str],
        on_message: OnMessage,
    ) -> None:
        self._timers, self._on_message = timers, on_message
        self._outgoing: dict[str, list[tuple[int, Segmenter]]] = defaultdict(list)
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
        routes, now = self._outgoing[node], self._timers.clock()
        can_id, segmenter = routes[route % len(routes)]
        if segmenter.stalled_s(now) > _STALLED_S:
            segmenter.abort()  # a peer that has just restarted need not wait out the time-out
        segmenter.send(can_id, lambda: message, now)

    def sending(self, node: str, patience_s: float = TIMEOUT_S) -> bool:
        now = self._timers.clock()
        return any(each.busy and each.stalled_s(now) < patience_s for _, each in self._outgoing[node])

    def _listen(
        self, port: Port, node: str, route: int, can_id: int, own_id: int | None, max_bytes: int
    ) -> None:
        inbox = _Inbox(port, self._timers, own_id, max_bytes)
        segmenter = None
        if own_id is not None:
            segmenter = Segmenter(
                port,
                self._timers,
                own_id,
                _QUEUED_MESSAGES,
                on_abort=lambda: None,  # the protocol itself sends a lost message again
                flow=True,
                timeout_s=_TIMEOUT_S,
                longest_separation_s=_LONGEST_SEPARATION_S,
            )
            self._outgoing[node].append((own_id, segmenter))

        def receive(can_id: int, data: bytes, flags: int, now: float) -> None:
            if data and data[0] >> 4 == FLOW_CONTROL:
                if segmenter:
                    segmenter.flow_control(can_id, data, flags, now)
                return
            completed = inbox.feed(data, now)
            for message in completed:
                if not self._on_message(node, route, message, now):
                    # Of transfers that end in the same frame, all but one have taken another's segments.
                    port.reject("key_message", "unusable" if len(completed) == 1 else "bad_transfer")

        port.listen(can_id, receive)


class _Inbox:
    """Follows a few transfers at once, so that a forged first frame does not end the genuine one."""

    def __init__(self, port: Port, timers: Timers, answer_id: int | None, max_bytes: int) -> None:
        self._transfers = [
            Reassembler(
                port,
                timers,
                partial(port.reject, "key_message", "bad_transfer"),
                answer_id=answer_id,
                block_frames=KEY_BLOCK_FRAMES,
                max_bytes=max_bytes,
                timeout_s=_TIMEOUT_S,
            )
            for _ in range(_TRANSFERS)
        ]

    def feed(self, data: bytes, now: float) -> list[bytes]:
        """The messages that this frame completes."""
        takers = [transfer for transfer in self._transfers if transfer.busy]
        if Reassembler.starts(data) or not takers:
            takers = [min(self._transfers, key=_worth)]
        return [message for transfer in takers if (message := transfer.feed(data, now))]


def _worth(transfer: Reassembler) -> tuple[int, float]:
    """A new transfer takes an idle place, or else that of the one which has got least far."""
    return (transfer.frames, transfer.heard_at) if transfer.busy else (0, 0.0)
