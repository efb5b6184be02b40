"""One node's static keys: which freshness each message uses, its syncs, and what is stored."""

from collections.abc import Callable
from functools import cache, partial

from dbc.errors import SecocError
from dbc.frames import padded
from dbc.message import MULTIPLE, NONE, SINGLE, Secured
from dbc.model import Bus, Role
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from keymgmt.plugins import load_plugin
from keymgmt.store import static_fingerprint
from secoc.core.counters import CounterStore
from secoc.core.freshness import Freshness, FreshnessContext, NoFreshness, Plugin
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.keying import Keying
from secoc.core.port import Port
from secoc.core.single_counters import SingleCounters
from secoc.core.stored_counters import (
    Periods,
    PeriodSubjects,
    refuse_other_dialect,
    refuse_rereading,
)
from secoc.core.timers import Timers


class StaticKeys:
    def __init__(
        self,
        role: Role,
        key: Callable[[str], Key],
        store: CounterStore,
        timers: Timers,
        *,
        checkpoint_s: float,
        report: Report,
    ) -> None:
        self.key = cache(key)
        self.clocks: dict[str, SyncClock] = {}
        self._role, self._store, self._timers, self._report = role, store, timers, report
        self._fingerprint = cache(lambda name: static_fingerprint(self.key(name)))
        self._singles = SingleCounters(store, timers, checkpoint_s)
        self._periods = Periods(
            store, {bus.name: self._period_subjects(bus) for bus in role.buses if role.follows(bus)}
        )

    def keying(self, message: Secured, *, sending: bool) -> Keying:
        assert message.key
        subject = self._subject(message.key, _as_under_the_mac(message))
        if not sending:
            refuse_rereading(self._store, subject, message)
            refuse_other_dialect(self._store, subject, message)
        counted = self.key(message.key), self._freshness(message, subject, sending)
        return Keying((counted,))

    def attach(self, port: Port, on_wrap: Callable[[], None], *, master: bool) -> None:
        """Take part in the sync of the port's bus."""
        bus, sync = port.bus.name, port.bus.sync
        assert sync
        save = partial(self._periods.save, bus)
        clock = self.clocks[bus] = SyncClock(
            sync, self.key(sync.key), self._periods.stored[bus], save, on_wrap
        )

        def follow(can_id: int, data: bytes, flags: int, now: float) -> None:
            try:
                if reason := clock.follow(data):
                    port.reject("sync", reason, (can_id, data, flags))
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
            port.listen(sync.id, follow)

    def close(self) -> None:
        """After an orderly stop the stored values are exact, so the next start skips nothing."""
        periods = self._periods.entries({bus: clock.exact for bus, clock in self.clocks.items()})
        self._store.save(self._singles.exact() | periods)

    def _freshness(self, message: Secured, subject: str, sending: bool) -> Freshness:
        layout = message.layout
        if message.scheme == NONE:
            return NoFreshness()
        if message.scheme == SINGLE:
            return self._singles.open(subject, message, sending=sending)
        if message.scheme == MULTIPLE:
            clock = self.clocks[message.bus]
            return PeriodCounter(clock, clock.sync.counters, layout.freshness_bits, clock.reserve)
        name = f"{subject}/{'sent' if sending else 'received'}/{message.scheme}"
        context = FreshnessContext(
            data_id=layout.data_id,
            full_bits=layout.freshness_full_bits,
            sent_bits=layout.freshness_bits,
            options=message.options,
            clock=self._timers.wall_clock,
            load=lambda: self._store.values.get(name, 0),
            save=lambda value: self._store.save({name: value}),
        )
        return Plugin(load_plugin("secoc.freshness", message.scheme, "profile", [])(context), context)

    def _period_subjects(self, bus: Bus) -> PeriodSubjects:
        assert bus.sync
        held, messages = self._role.static_keys, []
        for message in bus.secured:
            if message.scheme == MULTIPLE and message.key in held:
                messages.append(self._subject(message.key, _as_under_the_mac(message)))
            elif message.scheme == MULTIPLE and bus.sync.master == self._role.name:
                # A master must carry on for others' keys too, of which it knows only the name.
                messages.append(f"@{message.key}/{_as_under_the_mac(message)}")
        return PeriodSubjects(
            self._subject(bus.sync.key, bus.sync.data_id), messages, bus.sync.counters.period_bits
        )

    def _subject(self, key: str, data_id: int) -> str:
        return f"{self._fingerprint(key)}/{data_id}"


def _as_under_the_mac(message: Secured) -> int:
    return int.from_bytes(message.layout.data_id_field)
