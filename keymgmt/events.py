"""What the state machines tell their drivers."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class Event:
    """Something worth knowing. It never holds a key. docs/python.md lists the kinds."""

    kind: str
    detail: str = ""
    node: str | None = None
    bus: str | None = None
    message: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        subject = "/".join(filter(None, (self.bus, self.message)))
        head = " ".join(filter(None, (self.kind, self.node, subject)))
        return ": ".join(filter(None, (head, self.reason, self.detail)))


Report = Callable[[Event], None]
