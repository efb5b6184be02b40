"""Payloads that wait their turn for a transfer. One that has grown old gives way to a newer one."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dbc.timings import STALE_S


class Parcel(NamedTuple):
    subject: int  # its id, or its PGN
    make_pdu: Callable[[], bytes | None]  # called when its turn comes, so that its freshness is current
    on_end: Callable[[str | None], None]  # with the reason, unless the port has taken all its frames
    since: float


class ParcelQueue:
    def __init__(self, capacity: int, *, perishable: bool = True) -> None:
        self._parcels: deque[Parcel] = deque()
        self._capacity, self._perishable = capacity, perishable

    def __iter__(self) -> Iterator[Parcel]:
        return iter(self._parcels)

    def __len__(self) -> int:
        return len(self._parcels)

    def put(self, parcel: Parcel) -> bool:
        """False if it is full."""
        has_room = len(self._parcels) < self._capacity
        if has_room:
            self._parcels.append(parcel)
        return has_room

    def take(self, now: float) -> Parcel:
        self.drop_superseded(now - STALE_S)
        return self._parcels.popleft()

    def drop_superseded(self, until: float) -> None:
        """Those from before `until`, except for the newest of each subject."""
        newest = {parcel.subject: parcel for parcel in self._parcels}
        for parcel in list(self._parcels) if self._perishable else ():
            if parcel.since <= until and parcel is not newest[parcel.subject]:
                self._parcels.remove(parcel)
                parcel.on_end("too_old")
