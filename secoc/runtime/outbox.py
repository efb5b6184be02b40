"""Frames that wait for the bus: few, the most urgent first, and never stale."""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from dbc.frames import priority
from dbc.model import Bus
from dbc.services import carries_transfers
from secoc.links.link import Frame

SEGMENT_CAPACITY = 2400  # four transfers of 4,095 bytes

_PATIENT_S = 1.0  # ISO-TP's time-out between two frames


class _Entry(NamedTuple):
    rank: int
    order: int
    until: float
    frame: Frame


class Outbox:
    """Frames of the key channels may wait as long as ISO-TP lets them.

    No newer frame makes up for a segment of a transfer, and a faster bus brings hundreds at once. So
    segments have room of their own, and wait for as long as others keep leaving.
    """

    def __init__(self, bus: Bus, capacity: int = 1024, max_age_s: float = 0.25) -> None:
        self.capacity, self.max_age_s = capacity, max_age_s
        self._bus = bus
        self._patient = {can_id for ids in bus.key_ids.values() for can_id in ids}
        self._companions = {
            i: m.companion_id for m in bus.secured for i in m.ids if m.companion_id is not None
        }
        self.dropped: Counter[str] = Counter()
        self._frames: list[_Entry] = []  # both are heaps
        self._segments: list[_Entry] = []
        self._segment_left_at = -math.inf
        self.ids: Counter[int] = Counter()  # of the frames that wait
        self._order = count()
        self._followers: dict[int, list[Callable[[str | None], None]]] = {}  # by an entry's order

    def __len__(self) -> int:
        return len(self._frames) + len(self._segments)

    def backlog(self, can_id: int) -> int:
        return self.ids[can_id]

    def is_crowded_for(self, can_id: int) -> bool:
        """Whether it is half full, and a frame of this id would not go first."""
        if carries_transfers(self._bus, can_id):
            return len(self._segments) > SEGMENT_CAPACITY // 2
        return len(self._frames) > self.capacity // 2 and priority(can_id) >= self._frames[0].rank

    def put(self, frame: Frame, now: float) -> None:
        if carries_transfers(self._bus, frame[0]):
            return self._put_segment(frame, now)
        until = now + (_PATIENT_S if frame[0] in self._patient else self.max_age_s)
        # A payload never overtakes earlier trailers, since a receiver keeps only a few payloads waiting.
        companion = self._companion_of(frame[0])
        self._push(self._frames, priority(companion if companion in self.ids else frame[0]), until, frame)
        if len(self._frames) > self.capacity:
            stale = [entry for entry in self._frames if entry.until < now]
            least_urgent = max(self._frames).rank  # of one id the oldest goes, since newer values matter more
            for entry in stale or [min(entry for entry in self._frames if entry.rank == least_urgent)]:
                self._frames.remove(entry)
                self._forget(entry, "too_old" if stale else "queue_full")
            heapq.heapify(self._frames)

    def mark(self) -> int:
        """For `follow`."""
        return next(self._order)

    def follow(self, mark: int, on_end: Callable[[str | None], None], patience_s: float) -> None:
        """Tell `on_end` once the frames that were put since the mark have left, or why one was dropped.

        They wait `patience_s` longer than other frames.
        """
        waiting = {entry.order for entry in (*self._frames, *self._segments) if entry.order > mark}

        def note(order: int, dropped_as: str | None) -> None:
            waiting.remove(order)
            if dropped_as or not waiting:
                on_end(dropped_as)

        for order in waiting:
            self._followers.setdefault(order, []).append(partial(note, order))
        for heap in (self._frames, self._segments) if patience_s else ():
            heap[:] = [
                entry._replace(until=entry.until + patience_s) if entry.order > mark else entry
                for entry in heap
            ]
        if not waiting:
            on_end(None)

    def peek(self, now: float) -> Frame | None:
        while self._frames and self._frames[0].until < now:
            self._forget(heapq.heappop(self._frames), "too_old")
        while self._segments and max(self._segments[0].until, self._segment_left_at + _PATIENT_S) < now:
            self._forget(heapq.heappop(self._segments), "too_old")
        return self._next_heap()[0].frame if self else None

    def pop(self, now: float, dropped_as: str | None = None) -> None:
        """The frame that `peek` gave has left, unless there is a reason."""
        heap = self._next_heap()
        if heap is self._segments:
            self._segment_left_at = now
        self._forget(heapq.heappop(heap), dropped_as)

    def clear(self, dropped_as: str) -> None:
        for heap in (self._frames, self._segments):
            while heap:
                self._forget(heap.pop(), dropped_as)

    def _companion_of(self, can_id: int) -> int:
        return self._companions.get(self._bus.listed(can_id), can_id)

    def _put_segment(self, frame: Frame, now: float) -> None:
        if len(self._segments) < SEGMENT_CAPACITY:
            self._push(self._segments, priority(frame[0]), now + _PATIENT_S, frame)
        else:
            self.dropped["queue_full"] += 1

    def _push(self, heap: list[_Entry], rank: int, until: float, frame: Frame) -> None:
        heapq.heappush(heap, _Entry(rank, next(self._order), until, frame))
        self.ids[frame[0]] += 1

    def _next_heap(self) -> list[_Entry]:
        if self._segments and (not self._frames or self._segments[0] < self._frames[0]):
            return self._segments
        return self._frames

    def _forget(self, entry: _Entry, dropped_as: str | None) -> None:
        can_id = entry.frame[0]
        self.ids[can_id] -= 1
        if not self.ids[can_id]:
            del self.ids[can_id]
        if dropped_as:
            self.dropped[dropped_as] += 1
        for follower in self._followers.pop(entry.order, ()):
            follower(dropped_as)
