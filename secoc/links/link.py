"""What every link does, and the kernel's frame structs."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple

from secoc.core.port import Departures

Frame = tuple[int, bytes, int]  # id, data, flags
Arrival = tuple[int, bytes, int, float]  # and when it came, as `time.time()` counts
State = Literal["active", "passive", "bus_off"]

CLASSIC_FRAME = struct.Struct("=IBBxx8s")  # can_frame: id, length, flags, data
FD_FRAME = struct.Struct("=IBBxx64s")  # canfd_frame
READ_BATCH = 64  # so that a flooded bus cannot hold up another


class Reading(NamedTuple):
    """What a driver says of its controller."""

    state: State
    bitrate: int  # 0 if it does not say
    sent_frames: int  # by all programs
    waiting: bool  # frames of this link are in the kernel's queue


class Link(Departures, ABC):
    """Only `ask_driver` may block. `read` and `write` raise OSError when the interface is lost."""

    first_reading: Reading | None = None  # None if there is no driver to ask

    has_more = False  # the latest `read` may have left frames behind

    def ask_driver(self) -> Reading:
        raise OSError("it has no controller")

    def unsent(self) -> int:
        """How many frames it has taken that are still in this process."""
        return 0

    def after_writes(self, on_end: Callable[[str | None], None]) -> None:
        """Tell it, on any thread, once the frames taken so far have left this process, or why not."""
        on_end(None)

    @abstractmethod
    def fileno(self) -> int:
        """Readable while frames are waiting."""

    @abstractmethod
    def read(self) -> list[Arrival]:
        """Others' frames, error frames among them."""

    @abstractmethod
    def write(self, can_id: int, data: bytes, flags: int) -> bool:
        """False if the transmit queue is full."""

    @abstractmethod
    def overflows(self) -> int:
        """How many received frames were lost because they were not read in time."""

    @abstractmethod
    def close(self) -> None: ...
