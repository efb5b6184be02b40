"""What every link does, and the kernel's frame structs."""

import struct
from abc import ABC, abstractmethod

Frame = tuple[int, bytes, int]  # id, data, flags

CLASSIC_FRAME = struct.Struct("=IBBxx8s")  # can_frame: id, length, flags, data
FD_FRAME = struct.Struct("=IBBxx64s")  # canfd_frame
READ_BATCH = 64  # so that a flooded bus cannot hold up another


class Link(ABC):
    """Never blocks. `read` and `write` raise OSError when the interface is lost."""

    @abstractmethod
    def fileno(self) -> int:
        """Readable while frames are waiting."""

    @abstractmethod
    def read(self) -> list[Frame]:
        """Others' frames, error frames among them."""

    @abstractmethod
    def write(self, can_id: int, data: bytes, flags: int) -> bool:
        """False if the transmit queue is full."""

    @abstractmethod
    def overflows(self) -> int:
        """How many received frames were lost because they were not read in time."""

    @abstractmethod
    def close(self) -> None: ...
