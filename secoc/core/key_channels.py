"""The key protocol's messages over ISO-TP: a pair of ids for each node on each of its buses."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Literal

from dbc.model import SERVICE
from dbc.pacing import Pacing
from dbc.timings import ISOTP_TIMEOUT_S, KEY_TRANSFER_STALLED_S, KEY_TRANSFER_TIMEOUT_S
from keymgmt.session.channels import MAX_ANSWER_BYTES, MAX_REQUEST_BYTES
from keymgmt.session.errands import UnderwayError
from secoc.core.carriers.segments import FLOW_CONTROL, Reassembler, Segmenter
from secoc.core.parcels import Parcel, ParcelQueue
from secoc.core.port import Port
from secoc.core.timers import Timers

OnMessage = Callable[[str, int, bytes, float], bool]  # node, route, message, now; was it of use?

_QUEUED_MESSAGES = 4
_TRANSFERS = 4  # that are followed at once


class KeyChannels:
    """The `Channels` of a node or of the service. A `listener` hears both directions and sends nothing.

    With `former`, the ids that an update has moved are further routes, until `leave_former_ids`.
    """

    def __init__(
        self,
        ports: Mapping[str, Port],
        timers: Timers,
        side: Literal["node", "service", "listener"],
        nodes: Iterable[str],
        on_message: OnMessage,
        *,
        former: bool = False,
    ) -> None:
        self._ports, self._timers, self._on_message = list(ports.values()), timers, on_message
        self._outgoing: dict[str, list[tuple[int, Segmenter]]] = defaultdict(list)
        for node in nodes:
            ways = [(port, port.bus.key_ids[node]) for port in self._ports if node in port.bus.key_ids]
            ways += [
                (port, ids) for port in self._ports if former and (ids := port.bus.former_key_ids.get(node))
            ]
            for route, (port, (up, down)) in enumerate(ways):
                if side != "node":
                    self._listen(port, node, route, SERVICE, up, down if side == "service" else None)
                if side != "service":
                    self._listen(port, node, route, node, down, up if side == "node" else None)

    def send(self, node: str, route: int, message: bytes) -> None:
        routes, now = self._outgoing[node], self._timers.clock()
        can_id, segmenter = routes[route % len(routes)]
        if segmenter.stalled_s(now) > KEY_TRANSFER_STALLED_S:
            segmenter.abort()  # a peer that has just restarted need not wait out the time-out
        # The protocol itself sends a lost message again.
        segmenter.send(Parcel(can_id, lambda: message, lambda reason: None, now), now)

    def leave_former_ids(self) -> None:
        """For the service. The former routes come last."""
        for port in self._ports:
            for node, (up, _) in port.bus.former_key_ids.items():
                if up in port.listeners:
                    port.forget(up)
                    self._outgoing[node].pop()

    def sending(self, node: str, patience_s: float = ISOTP_TIMEOUT_S) -> bool:
        now = self._timers.clock()
        return any(each.busy and each.stalled_s(now) < patience_s for _, each in self._outgoing[node])

    def _listen(
        self, port: Port, node: str, route: int, receiver: str, can_id: int, own_id: int | None
    ) -> None:
        peer, max_bytes = (node, MAX_REQUEST_BYTES) if receiver == SERVICE else (SERVICE, MAX_ANSWER_BYTES)
        inbox = _Inbox(port, self._timers, own_id, max_bytes, port.bus.key_pacing(receiver))
        segmenter = None
        if own_id is not None:
            segmenter = Segmenter(
                port,
                self._timers,
                own_id,
                ParcelQueue(_QUEUED_MESSAGES, perishable=False),
                flow=True,
                pacing=port.bus.key_pacing(peer),
                probe_s=KEY_TRANSFER_TIMEOUT_S,
                timeout_s=KEY_TRANSFER_TIMEOUT_S,
            )
            self._outgoing[node].append((own_id, segmenter))

        def receive(can_id: int, data: bytes, flags: int, now: float) -> None:
            if data and data[0] >> 4 == FLOW_CONTROL:
                if segmenter:
                    segmenter.flow_control(can_id, data, flags, now)
                return
            completed = inbox.feed(data, now)
            for message in completed:
                if not self._take(node, route, message, now):
                    # Of transfers that end in the same frame, all but one have taken another's segments.
                    port.reject("key_message", "unusable" if len(completed) == 1 else "bad_transfer")

        port.listen(can_id, receive)

    def _take(self, node: str, route: int, message: bytes, now: float) -> bool:
        try:
            return self._on_message(node, route, message, now)
        except UnderwayError as underway:
            underway.then = lambda: self._take(node, route, message, self._timers.clock())
            return True


class _Inbox:
    """Follows a few transfers at once, so that a forged first frame does not end the genuine one.

    Some drivers swap two frames now and then, so a frame that is one early waits for the other.
    """

    def __init__(
        self, port: Port, timers: Timers, answer_id: int | None, max_bytes: int, pacing: Pacing
    ) -> None:
        self._early: dict[Reassembler, bytes] = {}
        self._transfers = [
            Reassembler(
                port,
                timers,
                partial(port.reject, "key_message", "bad_transfer"),
                answer_id=answer_id,
                pacing=pacing,
                max_bytes=max_bytes,
                timeout_s=KEY_TRANSFER_TIMEOUT_S,
            )
            for _ in range(_TRANSFERS)
        ]

    def feed(self, data: bytes, now: float) -> list[bytes]:
        """The messages that this frame completes."""
        takers = [transfer for transfer in self._transfers if transfer.busy]
        if Reassembler.starts(data) or not takers:
            takers = [min(self._transfers, key=_worth)]
        return [message for transfer in takers if (message := self._feed(transfer, data, now))]

    def _feed(self, transfer: Reassembler, data: bytes, now: float) -> bytes | None:
        early = self._early.pop(transfer, None)
        if early is None and transfer.is_one_early(data):
            self._early[transfer] = data
            return None
        message = transfer.feed(data, now)
        if early and transfer.busy and not Reassembler.starts(data):
            return transfer.feed(early, now)
        return message


def _worth(transfer: Reassembler) -> tuple[int, float]:
    """A new transfer takes an idle place, or else that of the one which has got least far."""
    return (transfer.frames, transfer.heard_at) if transfer.busy else (0, 0.0)
