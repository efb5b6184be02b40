"""The part of a station that gets session keys and keeps them current. Each key protocol has its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from dbc.message import Secured
from keymgmt.events import Event
from secoc.core.blockade import Blockade
from secoc.core.carriers.ends import Receiver, Sender
from secoc.core.plane import Plane
from secoc.core.port import Port
from secoc.core.timers import Timers


class Ends(NamedTuple):
    """What a membership gives keys to, and speaks through."""

    senders: Mapping[Secured, Sender]
    receivers: Mapping[Secured, Receiver]
    ports: Mapping[str, Port]
    timers: Timers
    plane: Plane
    blockade: Blockade


class Membership(Protocol):
    @property
    def ready(self) -> bool:
        """Whether the node has its keys and is in step."""

    @property
    def settled(self) -> bool:
        """Whether a program that is opening should stop waiting."""

    @property
    def cause(self) -> str:
        """Why it is not ready."""

    @property
    def unanswered(self) -> bool:
        """Whether that cause is only that no answer has come."""

    @property
    def stopped(self) -> bool:
        """Whether it is revoked or superseded."""

    @property
    def refused(self) -> bool:
        """Whether waiting is of no use until someone changes a file."""

    @property
    def busy(self) -> bool:
        """Whether closing now would leave others waiting."""

    def status(self) -> dict[str, Any]: ...

    def note(self, event: Event) -> None:
        """It is shown every event of the station, and reports those that tell of bad traffic."""

    def start_over(self) -> None:
        """The HSM has lost its volatile keys."""

    def keep_asking(self) -> None:
        """A program is waiting for it to be ready, so it must not fall asleep over that."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...
