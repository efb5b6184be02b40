"""What a route has carried and dropped."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from typing import Any

from dbc.errors import InputError
from dbc.timings import STALE_S
from secoc.core.freshness import SendError

Emit = Callable[[int, Any, int, float], str | None]  # id, data, flags, now; the reason, if it is dropped

LATENCY_BUCKETS_S = (25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 10e-3, 50e-3, math.inf)


class Tally:
    """One route's counts for one message or pattern. They outlast a reload."""

    def __init__(self) -> None:
        self.dropped: Counter[str] = Counter()
        self.latencies = [0] * len(LATENCY_BUCKETS_S)
        self.latency_sum_s = 0.0
        self.tokens, self.tokens_at = math.inf, 0.0

    def drop(self, reason: str) -> None:
        self.dropped[reason] += 1


def counted(
    emit: Emit, tally: Tally, clock: Callable[[], float], ages: Callable[[bytes], bool] = lambda data: True
) -> Callable[[int, bytes, int, float], bool]:
    """What it returns takes the time of a frame's arrival, and says whether the frame has left."""
    latencies = tally.latencies

    def leave(can_id: int, data: bytes, flags: int, arrived: float) -> bool:
        now = clock()
        try:
            # On the far side it would look fresh, and a new trailer would vouch for that.
            dropped = "too_old" if now - arrived > STALE_S and ages(data) else emit(can_id, data, flags, now)
        except SendError as error:
            dropped = error.reason
        except InputError:
            dropped = "bad_length"
        if dropped:
            tally.dropped[dropped] += 1
            return False
        latency = clock() - arrived
        latencies[bisect_left(LATENCY_BUCKETS_S, latency)] += 1
        tally.latency_sum_s += latency
        return True

    return leave
