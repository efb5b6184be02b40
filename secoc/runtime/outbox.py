"""Frames that wait for the bus: few, the most urgent first, and never stale."""

import heapq
from collections import Counter
from itertools import count

from dbc.frames import priority
from dbc.model import Bus
from secoc.links.link import Frame

_PATIENT_S = 1.0


class Outbox:
    """Frames of the key channels may wait as long as ISO-TP lets them."""

    def __init__(self, bus: Bus, capacity: int = 1024, max_age_s: float = 0.25) -> None:
        self.capacity, self.max_age_s = capacity, max_age_s
        self._listed = bus.listed
        self._patient = {can_id for ids in bus.key_ids.values() for can_id in ids}
        self._companions = {
            i: m.companion_id for m in bus.secured for i in m.ids if m.companion_id is not None
        }
        self.dropped: Counter[str] = Counter()
        self.heap: list[tuple[int, int, float, Frame]] = []
        self._waiting: Counter[int] = Counter()
        self._order = count()

    def backlog(self, can_id: int) -> int:
        return self._waiting[can_id]

    def put(self, frame: Frame, now: float) -> None:
        until = now + (_PATIENT_S if frame[0] in self._patient else self.max_age_s)
        # A payload never overtakes earlier trailers, since a receiver keeps only a few payloads waiting.
        companion = self._companions.get(self._listed(frame[0]), frame[0])
        rank = priority(companion if companion in self._waiting else frame[0])
        heapq.heappush(self.heap, (rank, next(self._order), until, frame))
        self._waiting[frame[0]] += 1
        if len(self.heap) > self.capacity:
            stale = [entry for entry in self.heap if entry[2] < now]
            least_urgent = max(self.heap)[0]  # of one id the oldest goes, since newer values matter more
            for entry in stale or [min(entry for entry in self.heap if entry[0] == least_urgent)]:
                self.heap.remove(entry)
                self._forget(entry[3], "too_old" if stale else "queue_full")
            heapq.heapify(self.heap)

    def peek(self, now: float) -> Frame | None:
        while self.heap and self.heap[0][2] < now:
            self.pop("too_old")
        return self.heap[0][3] if self.heap else None

    def pop(self, dropped_as: str | None = None) -> None:
        self._forget(heapq.heappop(self.heap)[3], dropped_as)

    def _forget(self, frame: Frame, dropped_as: str | None) -> None:
        self._waiting[frame[0]] -= 1
        if not self._waiting[frame[0]]:
            del self._waiting[frame[0]]
        if dropped_as:
            self.dropped[dropped_as] += 1
