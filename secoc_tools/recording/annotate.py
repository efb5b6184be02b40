"""Check a recording, and write every frame of it with its verdict.

A PDU of several frames has no verdict until its last, so a bounded number of frames wait here.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from dbc.frames import ERROR, frame_text
from dbc.message import Secured
from dbc.model import Vehicle
from keymgmt.events import Event, Report
from secoc.core.carriers.segments import Reassembler
from secoc.core.verifier import Verified
from secoc_tools.recording.formats import pcapng
from secoc_tools.recording.logs import LogReader
from secoc_tools.recording.playback import LogKeys
from secoc_tools.recording.transfers import LoggedTransfer
from secoc_tools.recording.verify import Verification

_WAITING_FRAMES = 100_000
_UNFINISHED = "not checked: the rest of its PDU is missing"


@dataclass(slots=True, eq=False)
class _Noted:
    time: float
    channel: str
    frame: tuple[int, bytes, int]
    comment: str = ""


class AnnotatedVerification(Verification):
    def __init__(self, vehicle: Vehicle, keys: LogKeys, writer: pcapng.PcapngWriter, report: Report) -> None:
        self._writer = writer
        self._waiting: deque[_Noted] = deque()
        self._undecided: dict[Secured, deque[_Noted]] = defaultdict(deque)
        self._in_hand: _Noted | None = None
        self._transfers: dict[LoggedTransfer, str] = {}
        self._verdicts: list[str] = []  # on the PDUs of the container in hand
        self._outer_report = report
        super().__init__(vehicle, keys, None, self._note_control)

    def run(self, log: LogReader) -> dict[str, Any]:
        result = super().run(log)
        self._write_out(keep=0)
        return result

    def _receive(self, bus: str, can_id: int, data: bytes, flags: int) -> None:
        model = self.ports[bus].bus
        noted = self._in_hand = self._note(bus, can_id, data, flags)
        message = model.message_at(can_id) or next(
            (m for m in model.secured if m.companion_id == can_id), None
        )
        self._verdicts.clear()
        if isinstance(message, Secured):
            self._undecided[message].append(noted)
        else:
            noted.comment = "error frame" if can_id & ERROR else model.security_use(can_id) or "unsecured"
        super()._receive(bus, can_id, data, flags)
        if self._verdicts:
            noted.comment = "; ".join(self._verdicts)
        self._in_hand = None
        self._write_out(keep=_WAITING_FRAMES)

    def _retell(self, bus: str, transfer: LoggedTransfer, frame: tuple[int, bytes, int]) -> None:
        """A J1939 transfer is judged at its first frame."""
        noted = self._in_hand = self._note(bus, *frame)
        super()._retell(bus, transfer, frame)
        self._in_hand = None
        noted.comment = self._transfers.setdefault(transfer, noted.comment or self._verdict_on(transfer))
        if not transfer.retold:
            del self._transfers[transfer]
        self._write_out(keep=_WAITING_FRAMES)

    def _verdict_on(self, transfer: LoggedTransfer) -> str:
        return _UNFINISHED if transfer.pdu is None else "verified"

    def _deliver(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        if payload is None:  # in observe mode, and its rejection says why
            return
        if message.within:
            return self._verdicts.append(f"{message.name} verified")
        undecided = self._undecided[message]
        frames = list(undecided)
        if message.carrier == "companion":
            start = message.layout.header_bytes
            payloads = [
                each
                for each in frames
                if each.frame[0] == can_id and each.frame[1][start:].startswith(payload)
            ]
            is_clear = not message.layout.algorithm.encrypts
            payloads = payloads if is_clear else [each for each in frames if each.frame[0] == can_id]
            frames = [
                *payloads[-1:],
                *[each for each in frames if each.frame[0] == message.companion_id][-1:],
            ]
        self._decide(message, frames, "verified")

    def _judge(self, event: Event) -> None:
        super()._judge(event)
        if event.kind not in ("rejected", "unverified"):
            return
        assert event.bus and event.message
        message = self.ports[event.bus].bus.messages[event.message]
        assert isinstance(message, Secured)
        if message.within:
            return self._verdicts.append(f"{message.name} rejected: {event.reason}")
        frames = self._frames_of(message, event)
        if self._in_hand and not frames and not event.frame:
            frames = [self._in_hand]
        self._decide(message, frames, f"rejected: {event.reason}")

    def _frames_of(self, message: Secured, event: Event) -> list[_Noted]:
        frames, in_hand = list(self._undecided[message]), self._in_hand
        if in_hand and in_hand not in frames and event.frame == frame_text(*in_hand.frame):
            return [in_hand]  # another form of its id
        if message.carrier == "companion":
            named = [each for each in frames if frame_text(*each.frame) == event.frame][:1]
            judged_with_trailer = event.reason not in ("no_trailer", "no_payload", "bad_length")
            return [*named, in_hand] if judged_with_trailer and in_hand else named
        restarts = event.reason == "bad_transfer" and in_hand and Reassembler.starts(in_hand.frame[1])
        if restarts and in_hand in frames:  # it begins the next transfer
            return frames[:-1] or frames
        return frames

    def _note_control(self, event: Event) -> None:
        if self._in_hand and event.kind in ("sync_rejected", "key_message_rejected", "replayed_run"):
            self._in_hand.comment += f"; {event.kind}: {event.reason or event.detail}"
        self._outer_report(event)

    def _note(self, bus: str, can_id: int, data: bytes, flags: int) -> _Noted:
        self._waiting.append(_Noted(self.time.timestamp, self._channels[bus], (can_id, data, flags)))
        return self._waiting[-1]

    def _decide(self, message: Secured, frames: list[_Noted], comment: str) -> None:
        for noted in frames:
            noted.comment = comment
        self._undecided[message] = deque(
            (each for each in self._undecided[message] if not each.comment), _WAITING_FRAMES
        )

    def _write_out(self, keep: int) -> None:
        while self._waiting and (self._waiting[0].comment or len(self._waiting) > keep):
            noted = self._waiting.popleft()
            noted.comment = noted.comment or _UNFINISHED
            self._writer.write(noted.time, noted.channel, *noted.frame, noted.comment)
