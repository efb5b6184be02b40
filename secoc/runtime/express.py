"""Let a program's own thread secure and verify its usual frames, since waking another costs far more.

That thread may be interrupted at any point, and must not wait for a chip or a disk. So it takes only plain
frames, and those with a CMAC in software. Any other, and all that follows it, is left to the node's thread.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from dbc.algorithms import Algorithm
from dbc.frames import id_text
from dbc.message import MULTIPLE, Secured
from secoc.core.carriers.ends import not_taken
from secoc.core.port import ignore
from secoc.core.station import Station
from secoc.runtime import clock
from secoc.runtime.attachment import Attachment
from secoc.runtime.loop import Finish, Loop
from secoc.runtime.sending import send_frame

SENT: Future[None] = Future()
SENT.set_result(None)


class Express:
    """For one bus of a node. `in_software` says that no chip holds its keys."""

    def __init__(self, loop: Loop, station: Station, attachment: Attachment, *, in_software: bool) -> None:
        self._loop, self._station, self.attachment = loop, station, attachment
        port, bus = attachment.port, attachment.port.bus
        self._is_usable = bus.interface in ("socketcan", "softcan")
        self._senders = {
            can_id: sender
            for message, sender in station.senders.items()
            if message.bus == bus.name and in_software and _is_quick(message)
            for can_id in message.ids
        }
        receivers = [each for message, each in station.receivers.items() if message.bus == bus.name]
        quick = [each for each in receivers if in_software and _is_quick(each.message)]
        self._handlers = {ignore, port.fallback, *(h for each in quick for h in each.listeners.values())}
        self._is_fd, self._is_given_back = bus.fd, False
        step_in: Callable[..., Any] = loop.step_in
        self.send: Callable[[int, bytes, int, float], Future[None] | None] = partial(step_in, self._send)
        # Unless it returns True, the caller must `give_back`.
        self.read: Callable[[], bool | None] = partial(step_in, attachment.read_some, self._handlers)
        # A frame that it has to pass on costs one more wake-up than if it had not looked.
        self.reads = self._is_usable and 2 * len(quick) >= len(receivers)

    def give_back(self) -> None:
        """The node's thread has not been woken for the frames that have come."""
        if not self._is_given_back:
            self._is_given_back = True
            self._loop.soon(self._take_over)

    def _take_over(self) -> None:
        self._is_given_back = False
        self.attachment.take_over()

    def _send(self, can_id: int, data: bytes, flags: int, patience_s: float) -> Future[None] | None:
        """None if the node's thread must do it. Otherwise it is as `LiveNode.hand_over`, but may raise."""
        attachment, sender = self.attachment, self._senders.get(can_id)
        if (
            attachment.outbox.ids
            or self._station.blockade.reasons
            or not (self._is_usable and attachment.link)
        ):
            return None
        if sender is None:
            if attachment.port.bus.security_use(can_id):
                return None
            send_frame(self._station, attachment, (can_id, data, flags), None, _raise_any)
        elif sender.diverted or (flags and not self._is_fd) or attachment.health.state == "bus_off":
            return None
        else:
            message = sender.message
            if dropped := sender.send(
                can_id, data, message.fd_flags if flags else message.flags, clock.now()
            ):
                raise not_taken(message.name, dropped)
        if not attachment.outbox.ids:
            return SENT

        def follow(finish: Finish) -> None:
            attachment.follow(
                -1, lambda why: finish(not_taken(id_text(can_id), why) if why else None), patience_s
            )

        return self._loop.begin(follow)


def _raise_any(error: Exception | None) -> None:
    if error:
        raise error


def _is_quick(message: Secured) -> bool:
    in_frames = message.carrier in ("inline", "append", "companion") and not (
        message.within or message.container
    )
    has_no_disk = message.has_session_key or message.scheme == MULTIPLE  # its sync has reserved ahead
    return in_frames and has_no_disk and message.layout.algorithm is Algorithm.CMAC
