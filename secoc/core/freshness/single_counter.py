"""The single counter of AUTOSAR profile 1, and how a receiver finds a sender that is far ahead.

A sender uses only values that are reserved on disk. A receiver tries one candidate: the next value
that ends in the bits sent. When that fails it searches further ahead, within a budget. A match
delivers nothing and moves nothing; it only adds a second candidate for the next few frames, so a
forger who gets lucky in the search still has to guess a whole MAC.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from secoc.core.freshness import OVERTAKEN_BY, Freshness, SendError

BLOCK = 4096
SEARCH_PER_FRAME = 32
_SEARCH_PER_S = 3200
_FARTHEST_STEP = 1 << 24
_LEAD_FRAMES = 8
_WRAPS_BEHIND = 8  # as far as a receiver stores ahead of a message that comes each millisecond


def block_for(full_bits: int, sent_bits: int) -> int:
    """Half of what the bits sent can span, so that a receiver which never searches follows a restart."""
    return max(1, min(BLOCK, (1 << sent_bits) // 2, ((1 << full_bits) - 1) >> 6))


class SingleCounter(Freshness):
    """One message's counter at its sender or at a receiver.

    A sender calls `renew`, which stores `wanted` and then sets `reserved`. A receiver calls `permit`
    before it accepts a value, which raises SecocError unless that value or a later one is stored.
    """

    def __init__(
        self,
        stored: int,
        full_bits: int,
        sent_bits: int,
        renew: Callable[[], None],
        permit: Callable[[int], None] = lambda value: None,
        block: int | None = None,
    ) -> None:
        self.value = self.reserved = self._first = stored
        self.in_use = False  # it has been asked for a value since the start
        self._renew, self._permit = renew, permit
        self.last = (1 << full_bits) - 1
        self._block = block or block_for(full_bits, sent_bits)
        self._step = 1 << sent_bits
        self._lead, self._lead_frames = 0, 0
        self._sweep: Iterator[int] | None = None
        self._budget, self._budget_at = float(SEARCH_PER_FRAME), 0.0

    @property
    def wanted(self) -> int:
        return min(self.value + self._block, self.last)

    def next(self) -> int:
        if self.value >= self.reserved:
            if self.value >= self.last:
                raise SendError("counter_spent", "the counter is spent; import a new key")
            self.in_use = True
            self._renew()
        self.value += 1
        return self.value

    def candidates(self, sent: int) -> list[int]:
        values = [self._after(self.value, sent)]
        if self._lead_frames:
            values.append(self._after(self._lead, sent))
        return [value for value in values if value <= self.last]

    def accept(self, value: int) -> None:
        self._permit(value)
        self.value = value
        self._lead_frames, self._sweep = 0, None

    def overtaken(self, sent: int) -> list[int]:
        value = self._after(self.value, sent) - self._step
        return [value] if max(self._first, self.value - OVERTAKEN_BY) < value < self.value else []

    def search(self, sent: int, verifies: Callable[[int], bool], now: float) -> bool:
        """Called for a frame that failed. Returns whether it is genuine, but far ahead or just behind."""
        self._lead_frames = max(0, self._lead_frames - 1)
        self._budget = min(4 * SEARCH_PER_FRAME, self._budget + (now - self._budget_at) * _SEARCH_PER_S)
        self._budget_at = now
        nearest = self._after(self.value, sent)
        if self.value == self._first and any(map(verifies, self._skipped(nearest))):
            return True
        if self._budget < SEARCH_PER_FRAME:
            return False
        self._budget -= SEARCH_PER_FRAME
        self._sweep = self._sweep or _sweep()
        for steps in islice(self._sweep, SEARCH_PER_FRAME):
            value = nearest + steps * self._step
            if value <= self.last and verifies(value):
                self._lead, self._lead_frames = value, _LEAD_FRAMES
                return True
        return False

    def _skipped(self, nearest: int) -> range:
        """After a power cut a receiver begins ahead of its sender, which may be at any of these."""
        return range(nearest - self._step, 0, -self._step)[:_WRAPS_BEHIND]

    def _after(self, value: int, sent: int) -> int:
        return value + 1 + (sent - value - 1) % self._step


def _sweep() -> Iterator[int]:
    """How far ahead to look, in wraps of the bits sent.

    Half of each frame's share goes to the nearest sixteen, where a restarted sender is. The other
    half goes on passes that each reach twice as far, since the sender moves on meanwhile.
    """
    near = SEARCH_PER_FRAME // 2
    while True:
        reach = 4 * near
        while reach <= _FARTHEST_STEP:
            for start in range(near + 1, reach, near):
                yield from range(1, near + 1)
                yield from range(start, start + near)
            reach *= 2
