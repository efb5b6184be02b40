"""What the state machines tell their drivers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dbc.errors import printable


@dataclass(slots=True)
class Event:
    """Something worth knowing. It never holds a key. docs/python.md lists the kinds."""

    kind: str
    detail: str = ""
    node: str | None = None
    bus: str | None = None
    message: str | None = None
    reason: str | None = None
    time: float | None = field(default=None, compare=False)  # as `time.time()` counts; a driver sets it
    frame: str | None = field(default=None, compare=False)  # the one that caused it, as can-utils writes it
    count: int | None = None  # of frames, where it stands for several

    def __str__(self) -> str:
        subject = "/".join(filter(None, (self.bus, self.message)))
        head = " ".join(filter(None, (self.kind, self.node, subject)))
        return printable(": ".join(filter(None, (head, self.reason, self.detail))))


Report = Callable[[Event], None]
