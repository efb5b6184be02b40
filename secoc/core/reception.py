"""One message at a receiver, on either plane: its keys, its mode and its counts."""

from collections import Counter
from collections.abc import Callable

from dbc.errors import SecocError
from dbc.frames import frame_text
from dbc.message import Secured
from keymgmt.events import Event, Report
from secoc.core.keying import NO_KEYS, Keying
from secoc.core.port import Frame
from secoc.core.status import MessageStatus


class Reception:
    def __init__(self, message: Secured, report: Report, on_failure: Callable[[SecocError], None]) -> None:
        self.message, self.keying = message, NO_KEYS
        self.observe, self.listening = message.observe, True
        self.verified = self.unverified = 0
        self.rejected: Counter[str] = Counter()
        self._report, self._on_failure = report, on_failure

    def rekey(self, keying: Keying) -> None:
        self.keying = keying

    def set_mode(self, *, observe: bool) -> None:
        self.observe = observe

    def listen(self, listening: bool = True) -> None:
        """What passes by before a node's first keys is not a rejection."""
        self.listening = listening

    def reject(self, reason: str, frame: Frame | None = None) -> None:
        if self.listening:
            self.rejected[reason] += 1
            self._report(self._rejection(reason, frame))

    def status(self) -> MessageStatus:
        return MessageStatus(
            bus=self.message.bus,
            message=self.message.name,
            mode="observe" if self.observe else "enforce",
            verified=self.verified,
            unverified=self.unverified,
            rejected=dict(self.rejected),
        )

    def _rejection(self, reason: str, frame: Frame | None) -> Event:
        return Event(
            "unverified" if self.observe else "rejected",
            bus=self.message.bus,
            message=self.message.name,
            reason=reason,
            frame=frame and frame_text(*frame),
        )
