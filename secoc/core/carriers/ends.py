"""What the sending end and the receiving end of every carrier share."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Protocol

from dbc.errors import InputError, SecocError
from dbc.frames import frame_text, padded
from dbc.message import Secured
from keymgmt.events import Event, Report
from secoc.core.freshness import SendError
from secoc.core.keying import NO_KEYS, Keying
from secoc.core.pdu import Codec
from secoc.core.port import Frame, Handler, Port
from secoc.core.reception import Reception
from secoc.core.status import MessageStatus
from secoc.core.timers import Timers
from secoc.core.verifier import Verified, Verifier

# The message; its bare payload, or None if it did not verify; the id; the data as programs see it; flags;
# when it arrived
Deliver = Callable[[Secured, Verified | None, int, bytes, int, float], object]

# Told of a payload's end: with None once the port has all its frames, or else with the reason
Done = Callable[[SendError | None], None]

# Whom to give the frame to later; the id; the data; flags; now
Hold = Callable[[Handler, int, bytes, int, float], None]

WHY_NO_KEY = {
    "no_key": "this node lacks its key, or has been stopped; see `secoc keys status`",
    "no_sync": "no timekeeper has answered; is one running?",
}
_WHY_NOT_TAKEN = {
    "link_down": "the interface is down; run `secoc doctor`",
    "bus_off": "the controller is off the bus; check the bit rate, the wiring and the termination",
    "unfit": "the interface does not take such a frame; run `secoc doctor`",
    "queue_full": "more urgent frames have filled the transmit queue; send less",
    "too_old": "the bus did not take it in time; send less, or check that another node acknowledges",
}


def unheeded(error: SendError | None) -> None:
    pass


class Carry(Protocol):
    def __call__(
        self, can_id: int, payload: bytes, flags: int, now: float, done: Done = ..., /
    ) -> str | None:
        """Returns the reason, if the port has dropped a frame at once."""


class Sender(ABC):
    """Sending raises InputError for a wrong length, and SendError if nothing could be secured.

    Otherwise it tells `done`, now or later. In observe mode, what cannot be secured goes out plain.
    """

    def __init__(
        self,
        message: Secured,
        port: Port,
        timers: Timers,
        report: Report,
        on_failure: Callable[[SecocError], None],
    ) -> None:
        self.message, self.codec = message, Codec(message.layout)
        self.keying = NO_KEYS
        self.carry: Carry = self.carry_now
        self.diverted = False
        self.observe = message.observe
        self.sent = self.sent_plain = self.impersonated = 0
        self.unsent: Counter[str] = Counter()
        self._port, self._report, self._on_failure = port, report, on_failure
        self._lengths, self._clock = self.codec.lengths, timers.clock
        self._sealed_at = -math.inf
        self._attach(timers)

    @property
    def busy(self) -> bool:
        return False

    def send(self, can_id: int, data: bytes, flags: int, now: float, done: Done = unheeded) -> str | None:
        """What a program gives: a payload, or a whole frame with padding or room for an inline trailer."""
        if self.message.hides_its_length:
            data = self._delimited(data)
        payload = data if len(data) in self._lengths else self._payload_in(data)
        return self.carry(can_id, payload, flags, now, done)

    def sealed_pdu(self, data: bytes, now: float) -> bytes:
        """For a caller that puts it into a container by itself."""
        payload = data if len(data) in self._lengths else self._payload_in(data)
        payload, trailer = self._seal(payload, self.message.id, now) or (payload, b"")
        pdu = self.codec.header(payload) + payload + trailer
        return pdu.ljust(self.message.length, b"\0") if self.message.carrier == "inline" else pdu

    def resign(self, can_id: int, payload: Verified, flags: int, now: float) -> str | None:
        """Secure another message's payload, which is never cut to fit."""
        if len(payload) not in self._lengths:
            raise self._wrong_length(payload)
        return self.send(can_id, payload, flags, now)

    def rekey(self, keying: Keying) -> None:
        self.keying = keying

    def set_mode(self, *, observe: bool) -> None:
        self.observe = observe

    def divert(self, carry: Carry | None) -> None:
        """Give payloads to `carry` in place of the bus, until this is called with None."""
        self.carry, self.diverted = carry or self.carry_now, carry is not None

    def status(self) -> MessageStatus:
        return MessageStatus(
            bus=self.message.bus,
            message=self.message.name,
            sent=self.sent,
            not_sent=dict(self.unsent),
            sent_plain=self.sent_plain,
            own_id=self.impersonated,
        )

    def hear_own_id(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        """A bus gives nobody their own frames back, so someone else has sent this one."""
        if not self._port.hears_itself:
            self.impersonated += 1
            self._report(self._impersonation((can_id, data, flags)))

    def _impersonation(self, frame: Frame | None) -> Event:
        text = "another node has sent a frame under this id"
        return Event(
            "own_id",
            text,
            bus=self.message.bus,
            message=self.message.name,
            frame=frame and frame_text(*frame),
        )

    @abstractmethod
    def carry_now(
        self, can_id: int, payload: bytes, flags: int, now: float, done: Done = unheeded
    ) -> str | None: ...

    def _attach(self, timers: Timers) -> None:  # noqa: B027
        """For a carrier that has state of its own."""

    def _transmit(self, can_id: int, data: bytes, flags: int) -> str | None:
        length = len(data) if self.message.within else padded(len(data))
        return self._port.transmit(can_id, data.ljust(length, b"\0"), flags or self._flags_for(length))

    def _flags_for(self, length: int) -> int:
        return self.message.fd_flags if length > 8 else 0

    def _delimited(self, data: bytes) -> bytes:
        """A container, such that a receiver can tell where it ends."""
        container = self.message.container
        if container and self.message.carrier == "append":
            return container.join(container.split(data)) if container.is_whole(data) else data
        return data.ljust(padded(len(data)), b"\0")

    def _payload_in(self, frame: bytes) -> bytes:
        message, layout = self.message, self.message.layout
        if len(frame) not in (message.length, padded(message.length)):
            raise self._wrong_length(frame)
        start = layout.header_bytes if message.carrier == "inline" else 0
        return frame[start : start + layout.length]

    def _wrong_length(self, data: bytes) -> InputError:
        message, lengths = self.message, self.codec.lengths
        wanted = f"{lengths[0]} to {lengths[-1]}" if message.layout.dynamic else message.length
        text = (
            f"takes {wanted} bytes, not {len(data)}; if the DBC is wrong, set length_bytes or dynamic_length"
        )
        self._refusal("bad_length", f"it {text}")
        return InputError(f"{message.name} {text}")

    def _seal(self, payload: bytes, can_id: int, now: float) -> tuple[bytes, bytes] | None:
        """None if it is to go out plain."""
        keying = self.keying
        try:
            if not keying.keys:
                raise SendError(keying.lacking, WHY_NO_KEY[keying.lacking])
            key, freshness = keying.keys[0]
            if now - self._sealed_at > keying.unbroken_s and now >= freshness.clock.trusted_until:
                raise SendError("no_sync", WHY_NO_KEY["no_sync"])  # no receiver would deliver it
            sealed = self.codec.seal(key, payload, freshness.next(), can_id)
        except SecocError as error:
            if not isinstance(error, SendError):
                self._on_failure(error)
            if self.observe:
                return None
            raise self._refusal(getattr(error, "reason", "unavailable"), str(error)) from None
        self.sent, self._sealed_at = self.sent + 1, now
        return sealed

    def _send_plain(self, can_id: int, payload: bytes, flags: int, done: Done) -> str | None:
        """As the DBC draws it."""
        if self.message.carrier == "inline":
            payload = (self.codec.header(payload) + payload).ljust(self.message.length, b"\0")
        if dropped := self._transmit(can_id, payload, flags):
            self.unsent[dropped] += 1
        else:
            self.sent_plain += 1
        done(not_taken(self.message.name, dropped) if dropped else None)
        return dropped

    def _handed_over(self, dropped: str | None, done: Done) -> str | None:
        """The port reports its own trouble, so this only corrects the counts."""
        if dropped:
            self.sent -= 1
            self.unsent[dropped] += 1
        done(not_taken(self.message.name, dropped) if dropped else None)
        return dropped

    def _refusal(self, reason: str, text: str) -> SendError:
        self.unsent[reason] += 1
        self._report(Event("not_sent", text, bus=self.message.bus, message=self.message.name, reason=reason))
        return SendError(reason, f"{self.message.name} was not sent: {text}")


def not_taken(name: str, reason: str) -> SendError:
    return SendError(reason, f"{name} was not sent: {_WHY_NOT_TAKEN.get(reason, reason)}")


class Receiver(ABC):
    """On either plane."""

    def __init__(self, verifier: Reception, port: Port) -> None:
        self.verifier, self.message = verifier, verifier.message
        self._port, self.diverted = port, False
        self.listeners = self._handlers()
        for can_id, listener in self.listeners.items():
            port.listen(can_id, listener)

    def divert(self, hold: Hold | None) -> None:
        """Give frames to `hold` in place of the verifier, until this is called with None."""
        if self.diverted != (hold is not None):
            self.diverted = hold is not None
            for can_id, listener in self.listeners.items():
                self._port.listen(can_id, partial(hold, listener) if hold else listener)

    def hear_lookalike(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        self.verifier.reject("wrong_frame_type", (can_id, data, flags))

    def _handlers(self) -> dict[int, Handler]:
        return dict.fromkeys(self.message.frame_ids or [self.message.id], self._receive)

    @abstractmethod
    def _receive(self, can_id: int, data: bytes, flags: int, now: float) -> None: ...


class VerifyingReceiver(Receiver):
    """On the Python plane."""

    verifier: Verifier

    def __init__(self, verifier: Verifier, port: Port, timers: Timers, deliver: Deliver) -> None:
        super().__init__(verifier, port)
        self.deliver, self._codec = deliver, verifier.codec
        self._attach(port, timers)

    def _attach(self, port: Port, timers: Timers) -> None:
        """For a carrier that has state of its own."""

    def _deliver_unverified(self, can_id: int, data: bytes, flags: int, arrived: float) -> None:
        self.verifier.unverified += 1
        self.deliver(self.message, None, can_id, data, flags, arrived)
