"""One node's static keys: which freshness each message uses, its syncs, and what is stored."""

import hashlib
from collections.abc import Callable
from functools import cache, partial

from dbc.errors import SecocError
from dbc.frames import padded
from dbc.model import MULTIPLE, NONE, SINGLE, Secured
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from keymgmt.plugins import load_plugin
from secoc.core.counters import CounterStore
from secoc.core.freshness import Freshness, FreshnessContext, NoFreshness, Plugin
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.freshness.single_counter import SingleCounter
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.port import Port
from secoc.core.timers import Timers


class StaticKeys:
    def __init__(
        self,
        key: Callable[[str], Key],
        store: CounterStore,
        timers: Timers,
        checkpoint_s: float,
        report: Report,
    ) -> None:
        self.key = cache(key)
        self._label = cache(self._fingerprint)
        self._store, self._timers, self._checkpoint_s, self._report = store, timers, checkpoint_s, report
        self._senders: dict[str, SingleCounter] = {}
        self._receivers: dict[str, SingleCounter] = {}
        self._periods: dict[str, SyncClock] = {}
        self.clocks: dict[str, SyncClock] = {}
        self._checkpoint = timers.timer(self._save_receivers)

    def freshness(self, message: Secured, *, sending: bool) -> Freshness:
        layout = message.layout
        if message.scheme == NONE:
            return NoFreshness()
        if message.scheme == MULTIPLE:
            clock = self.clocks[message.bus]
            return PeriodCounter(clock, clock.sync.counters, layout.freshness_bits, clock.reserve)
        name = f"{self._label(message.key or '')}/{layout.data_id}/{'sent' if sending else 'received'}"
        load = partial(self._load, name)
        if message.scheme == SINGLE:
            counter = SingleCounter(load(), layout.freshness_full_bits, layout.freshness_bits, self._renew)
            (self._senders if sending else self._receivers)[name] = counter
            if not sending:
                self._checkpoint.set(self._timers.clock() + self._checkpoint_s)
            return counter
        context = FreshnessContext(
            data_id=layout.data_id,
            full_bits=layout.freshness_full_bits,
            sent_bits=layout.freshness_bits,
            options=message.options,
            clock=self._timers.wall_clock,
            load=lambda: self._load(f"{name}/{message.scheme}"),
            save=lambda value: self._store.save({f"{name}/{message.scheme}": value}),
        )
        return Plugin(load_plugin("secoc.freshness", message.scheme, "profile", [])(context), context)

    def attach(self, port: Port, on_wrap: Callable[[], None], *, master: bool) -> None:
        """Take part in the sync of the port's bus."""
        sync = port.bus.sync
        assert sync
        name = f"{self._label(sync.key)}/{sync.data_id}/period"
        clock = SyncClock(
            sync, self.key(sync.key), self._load(name), lambda n: self._store.save({name: n}), on_wrap
        )
        self.clocks[port.bus.name] = self._periods[name] = clock

        def follow(can_id: int, data: bytes, flags: int, now: float) -> None:
            try:
                if reason := clock.follow(data):
                    port.reject("sync", reason)
            except SecocError as error:
                self._report(Event("sync_failed", str(error), bus=port.bus.name))

        def announce(now: float) -> None:
            timer.set(now + sync.period_ms / 1000)
            try:
                frame = clock.advance()
                port.transmit(sync.id, frame.ljust(padded(len(frame)), b"\0"), port.flags_for(len(frame)))
            except SecocError as error:
                self._report(Event("sync_failed", str(error), bus=port.bus.name))

        if master:
            timer = self._timers.timer(announce)
            timer.set(self._timers.clock())
        else:
            port.handlers[sync.id] = follow

    def close(self) -> None:
        """After an orderly stop the stored values are exact, so the next start skips nothing."""
        counters = self._senders | self._receivers
        values = {name: counter.value for name, counter in counters.items()}
        self._store.save(values | {name: clock.exact for name, clock in self._periods.items()})

    def _load(self, name: str) -> int:
        return self._store.values.get(name, 0)

    def _fingerprint(self, key: str) -> str:
        """Counters are filed under the key's value, so a renamed key goes on and a new one starts afresh."""
        return hashlib.sha256(self.key(key).cmac(b"")).hexdigest()[:16]

    def _renew(self) -> None:
        self._store.save({name: counter.wanted for name, counter in self._senders.items()})
        for counter in self._senders.values():
            counter.reserved = counter.wanted

    def _save_receivers(self, now: float) -> None:
        self._checkpoint.set(now + self._checkpoint_s)
        if moved := {name: c.value for name, c in self._receivers.items() if c.value != self._load(name)}:
            self._store.save_soon(moved)
