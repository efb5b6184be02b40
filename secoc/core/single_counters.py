"""When a node stores its single counters: always before it uses a value, and yet not for every frame.

A sender reserves a block of values. A receiver stores ahead by about as many frames as it has lately had, so
after a power cut it delivers nothing twice, and is deaf for about one checkpoint. When a message pauses, the
receiver stores its exact counter, so a rare message loses nothing.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial

from dbc.errors import SecocError
from dbc.layout import Layout
from dbc.message import Secured
from secoc.core.counters import CounterStore
from secoc.core.freshness.single_counter import SingleCounter
from secoc.core.timers import Timers

_AHEAD = 1.5  # checkpoints, so that the next write is done before the stored value is reached
_REVIEWS = 4  # in a checkpoint
_PAUSE_GAPS = 3
_MOST_COUNTED = 100_000


class _Arrivals:
    """How one message has arrived of late."""

    def __init__(self, name: str, stored: int, checkpoint_s: float, cycle_ms: float | None) -> None:
        self.name = name
        self.ordered = stored  # the latest value that was given to the store, which may still be writing
        self._checkpoint_s = checkpoint_s
        # Or each frame of a message that comes once a checkpoint would wait for the disk.
        self._least_ahead = 2 if cycle_ms and cycle_ms / 1000 <= checkpoint_s else 0
        self._arrivals: deque[float] = deque(maxlen=_MOST_COUNTED)
        self._latest = self._pauses_at = -math.inf

    def note(self, now: float) -> None:
        gap_s, self._latest = now - self._latest, now
        self._arrivals.append(now)
        while self._arrivals[0] <= now - self._checkpoint_s:
            self._arrivals.popleft()
        is_flowing = gap_s <= _AHEAD * self._checkpoint_s
        self._pauses_at = now + max(_PAUSE_GAPS * gap_s, self._checkpoint_s / _REVIEWS) if is_flowing else now

    def frames_ahead(self, now: float) -> int:
        if now >= self._pauses_at:
            return 0
        return max(math.floor(_AHEAD * (len(self._arrivals) - 1)), self._least_ahead)


class SingleCounters:
    def __init__(self, store: CounterStore, timers: Timers, checkpoint_s: float) -> None:
        self._store, self._timers, self._checkpoint_s = store, timers, checkpoint_s
        # Two counters have one name if one key has been imported under two names.
        self._senders: dict[SingleCounter, str] = {}
        self._receivers: dict[SingleCounter, _Arrivals] = {}
        self._spare_bits: dict[str, int] = {}  # of the counters that do not fill whole bytes, or once did not
        self._written_at = -math.inf
        self._review = timers.timer(self._review_receivers)

    def open(self, subject: str, message: Secured, *, sending: bool) -> SingleCounter:
        name, layout = f"{subject}/{'sent' if sending else 'received'}", message.layout
        spare_bits = _spare_bits(layout)
        # Both ends count, since an edit may have made the sender a receiver, or the reverse.
        stored = max(self._load(f"{subject}/{end}", spare_bits) for end in ("sent", "received"))
        if spare_bits or f"{name}_spare_bits" in self._store.values:
            self._spare_bits[name] = spare_bits
        reception = _Arrivals(name, stored, self._checkpoint_s, message.cycle_ms)
        counter = SingleCounter(
            stored,
            layout.freshness_full_bits,
            layout.freshness_bits,
            self._renew,
            partial(self._permit, reception),
            message.reserve_frames,
        )
        if sending:
            self._senders[counter] = name
        else:
            self._receivers[counter] = reception
        return counter

    def exact(self) -> dict[str, int]:
        """What to store at an orderly stop."""
        names = self._senders | {counter: reception.name for counter, reception in self._receivers.items()}
        return self._entries((name, counter.value) for counter, name in names.items())

    def _load(self, name: str, spare_bits: int) -> int:
        """Freshness is left-aligned under the MAC, so with more bits an old frame reads as a later one."""
        gained_bits = self._store.values.get(f"{name}_spare_bits", spare_bits) - spare_bits
        return self._store.values.get(name, 0) << max(0, gained_bits)

    def _entries(self, values: Iterable[tuple[str, int]]) -> dict[str, int]:
        highest = dict(sorted(values))  # of the values with one name, sorting puts the highest last
        widths = {
            f"{name}_spare_bits": self._spare_bits[name] for name in highest if name in self._spare_bits
        }
        return highest | widths

    def _renew(self) -> None:
        """One write serves all that are in use. An idle one would skip further with each power cut."""
        used = {counter: name for counter, name in self._senders.items() if counter.in_use}
        stored = self._store.values
        self._store.save(
            self._entries((name, max(c.wanted, stored.get(name, 0))) for c, name in used.items())
        )
        for counter in used:
            counter.reserved = counter.wanted

    def _permit(self, reception: _Arrivals, value: int) -> None:
        now = self._timers.clock()
        reception.note(now)
        self._review.set(now + self._checkpoint_s / _REVIEWS)
        if value <= min(reception.ordered, self._store.values.get(reception.name, 0)):
            return
        if self._store.trouble:
            raise SecocError(self._store.trouble)
        self._store.save(self._order(self._wanted(now, {reception: value}), now))

    def _review_receivers(self, now: float) -> None:
        wanted, stored = self._wanted(now, {}), self._store.values
        entries = self._entries((reception.name, value) for reception, value in wanted.items())
        flowing = {reception.name for reception in wanted if reception.frames_ahead(now)}
        behind = {name for name, value in entries.items() if value != stored.get(name, 0)}
        is_due = behind and now >= self._written_at + self._checkpoint_s
        if is_due or behind - flowing or self._store.trouble:
            self._store.save_soon(self._order(wanted, now))
        if flowing or behind or self._store.trouble:
            self._review.set(now + self._checkpoint_s / _REVIEWS)

    def _wanted(self, now: float, arriving: Mapping[_Arrivals, int]) -> dict[_Arrivals, int]:
        return {
            reception: min(arriving.get(reception, counter.value) + reception.frames_ahead(now), counter.last)
            for counter, reception in self._receivers.items()
        }

    def _order(self, wanted: Mapping[_Arrivals, int], now: float) -> dict[str, int]:
        self._written_at = now
        for reception, value in wanted.items():
            reception.ordered = value
        return self._entries((reception.name, value) for reception, value in wanted.items())


def _spare_bits(layout: Layout) -> int:
    return -layout.freshness_full_bits % 8 if layout.dialect.freshness_align == "left" else 0
