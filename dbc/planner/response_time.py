"""Worst-case response times, up to a PDU's last frame.

This is the revised analysis of Davis, Burns, Bril and Lukkien (Real-Time Systems 35, 2007), which
looks at every instance in the busy period. It is extended to PDUs of several frames:

- All of a PDU's frames are taken to wait at the lowest priority among them.
- A segmented PDU leaves the bus between blocks, so it can be blocked again each time, and it can hit
  others late, which counts as jitter of one period.
- A stream with no known rate is counted once. Whatever ranks below it has no guarantee.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from dbc.frames import priority
from dbc.message import BLOCK_FRAMES, blocks
from dbc.model import Bus
from dbc.planner.traffic import Stream, frame_seconds
from dbc.timings import SEGMENT_POLL_S

_HORIZON_S = 60.0  # a longer busy period counts as unbounded
_ROUNDING = 1e-9

Demand = dict[tuple[float, float], float]  # (period, jitter): seconds of bus time in each period


def response_times(bus: Bus, streams: Sequence[Stream]) -> list[float]:
    """In seconds, in the order of `streams`; infinite where there is no bound."""
    frames = sorted(
        (priority(frame[0]), frame_seconds(bus, *frame), number)
        for number, stream in enumerate(streams)
        for frame in stream.frames
    )
    ranks = [rank for rank, _, _ in frames]
    longest_from = [*accumulate((seconds for _, seconds, _ in reversed(frames)), max, initial=0.0)][::-1]
    levels = [max(priority(frame[0]) for frame in stream.frames) for stream in streams]
    demand: Demand = defaultdict(float)
    times, taken = [math.inf] * len(streams), 0
    for number in sorted(range(len(streams)), key=levels.__getitem__):
        end = bisect_right(ranks, levels[number])
        for _, seconds, owner in frames[taken:end]:
            demand[_arrivals(streams[owner])] += seconds
        taken, stream = end, streams[number]
        others = dict(demand)
        others[_arrivals(stream)] = max(0, others[_arrivals(stream)] - stream.seconds(bus))
        times[number] = _response_time(bus, stream, others, blocking=longest_from[end])
    return times


def _arrivals(stream: Stream) -> tuple[float, float]:
    period = stream.period_s or math.inf
    return period, period if stream.segmented and stream.period_s else 0


def _response_time(bus: Bus, stream: Stream, others: Demand, blocking: float) -> float:
    period, own = stream.period_s or math.inf, stream.seconds(bus)
    last = min(frame_seconds(bus, *frame) for frame in stream.frames)
    if stream.segmented:
        own += (blocks(len(stream.frames), BLOCK_FRAMES) + 1) * (SEGMENT_POLL_S + 2 * blocking)
    if own / period + sum(seconds / every for (every, _), seconds in others.items()) >= 1:
        return math.inf
    busy = _settle(blocking, others | {(period, 0): others.get((period, 0), 0) + own}, 0, blocking + own)
    if busy == math.inf:
        return math.inf
    worst = waiting = 0.0
    for instance in range(max(1, math.ceil(busy / period - _ROUNDING))):
        waiting = _settle(blocking + (instance + 1) * own - last, others, 1 / bus.bitrate, waiting)
        queued_at = instance * period if instance else 0  # the period may be infinite
        worst = max(worst, waiting + last - queued_at)
    return worst + stream.pauses_s


def _settle(fixed: float, demand: Demand, margin: float, window: float) -> float:
    """The least window that holds `fixed` and all that arrives within it."""
    while window <= _HORIZON_S:
        grown = fixed + sum(
            seconds * max(1, math.ceil((window + jitter + margin) / period - _ROUNDING))
            for (period, jitter), seconds in demand.items()
        )
        if grown <= window:
            return window
        window = grown
    return math.inf
