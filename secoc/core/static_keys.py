"""One node's static keys: which freshness each message uses, its syncs, and what is stored."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import cache, partial

from dbc.errors import SecocError
from dbc.message import MULTIPLE, NONE, SINGLE, Secured
from dbc.model import Bus, Role
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from keymgmt.plugins import load_plugin
from keymgmt.session.time.sleep import SleepOrder
from keymgmt.store import static_fingerprint
from secoc.core.counters import CounterStore
from secoc.core.freshness import Freshness, FreshnessContext, NoFreshness, Plugin
from secoc.core.freshness.periods import PeriodCounter
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.keying import NO_KEYS, Keying
from secoc.core.port import Port
from secoc.core.single_counters import SingleCounters
from secoc.core.stored_counters import (
    Periods,
    PeriodSubjects,
    refuse_other_dialect,
    refuse_rereading,
)
from secoc.core.sync_master import SyncMaster
from secoc.core.timers import Timers


class StaticKeys:
    """`key` gives None for one that the key service has yet to send."""

    def __init__(
        self,
        role: Role,
        key: Callable[[str], Key | None],
        store: CounterStore,
        timers: Timers,
        *,
        checkpoint_s: float,
        report: Report,
    ) -> None:
        self.clocks: dict[str, SyncClock] = {}
        self._role, self._store, self._timers, self._report = role, store, timers, report
        self._open = key
        self._keys: dict[str, Key | None] = {}
        self._fingerprint = cache(static_fingerprint)
        self._singles = SingleCounters(store, timers, checkpoint_s)
        self._counters: dict[tuple[str, Secured, bool], Freshness] = {}  # they outlast a key's handle
        self._on_restart: dict[str, Callable[[], None]] = {}
        self.masters: dict[str, SyncMaster] = {}
        self._periods = self._read_periods()

    def key(self, name: str) -> Key | None:
        if name not in self._keys:
            self._keys[name] = self._open(name)
        return self._keys[name]

    def renew(self, keys: Mapping[str, Key | None], revocations: int) -> set[str]:
        """Returns the names of those that have changed, whose messages must take them."""
        changed = {name: key for name, key in keys.items() if key is not self._keys.get(name)}
        buses = [bus for bus in self._role.buses if bus.name in self._on_restart and _uses(bus, changed)]
        if buses:
            with suppress(SecocError):  # what was reserved before still holds
                self._store.save(self._exact_periods([bus.name for bus in buses]))
        self._keys |= changed
        if buses:
            self._periods = self._read_periods()
        for bus in buses:
            self._start_clock(bus, revocations)
            self._on_restart[bus.name]()
        return set(changed)

    def keying(self, message: Secured, *, sending: bool) -> Keying:
        assert message.key
        if (key := self.key(message.key)) is None or (
            message.scheme == MULTIPLE and message.bus not in self.clocks
        ):
            return NO_KEYS
        subject = self._subject(key, _as_under_the_mac(message))
        if not sending:
            refuse_rereading(self._store, subject, message)
            refuse_other_dialect(self._store, subject, message)
        if message.scheme == MULTIPLE or (subject, message, sending) not in self._counters:
            self._counters[subject, message, sending] = self._freshness(message, subject, sending)
        return Keying(((key, self._counters[subject, message, sending]),))

    def attach(self, port: Port, on_restart: Callable[[], None], *, master: bool) -> None:
        """Take part in the sync of the port's bus. `on_restart` is called when its counters begin anew."""
        bus, sync = port.bus.name, port.bus.sync
        assert sync
        self._on_restart[bus] = on_restart

        def follow(can_id: int, data: bytes, flags: int, now: float) -> None:
            try:
                if (clock := self.clocks.get(bus)) and (reason := clock.follow(data)):
                    port.reject("sync", reason, (can_id, data, flags))
            except SecocError as error:
                self._report(Event("sync_failed", str(error), bus=bus))

        if master:
            self.masters[bus] = SyncMaster(port, self._timers, partial(self.clocks.get, bus), self._report)
        else:
            port.listen(sync.id, follow)
        self._start_clock(port.bus, 0)

    def obey(self, order: SleepOrder) -> None:
        for master in self.masters.values():
            master.obey(order)

    def close(self) -> None:
        """After an orderly stop the stored values are exact, so the next start skips nothing."""
        self._store.save(self._singles.exact() | self._exact_periods(self.clocks))

    def _exact_periods(self, buses: Container[str]) -> dict[str, int]:
        exact = {bus: clock.exact for bus, clock in self.clocks.items() if bus in buses}
        return self._periods.entries(self._periods.stored | exact)

    def _start_clock(self, bus: Bus, revocations: int) -> None:
        assert bus.sync
        self.clocks.pop(bus.name, None)
        if (key := self.key(bus.sync.key)) is None:
            return
        stored = self._periods.stored[bus.name]
        if bus.name in self.masters:
            stored = max(stored, bus.sync.period_after(revocations))
            self.masters[bus.name].begin()

        def save(period: int) -> None:
            self._periods.save(bus.name, period)

        self.clocks[bus.name] = SyncClock(bus.sync, key, stored, save, self._on_restart[bus.name])

    def _read_periods(self) -> Periods:
        buses = (bus for bus in self._role.buses if self._role.follows(bus))
        return Periods(self._store, {bus.name: self._period_subjects(bus) for bus in buses})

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
        role, sync, messages = self._role, bus.sync, []
        held = role.static_keys
        for message in (each for each in bus.secured if each.scheme == MULTIPLE):
            assert message.key
            if key := self.key(message.key) if message.key in held else None:
                messages.append(self._subject(key, _as_under_the_mac(message)))
            # A master must carry on for keys that it does not hold, and for the next value of a pool key.
            if sync.master == role.name and (key is None or message.key in role.all_pool_keys):
                messages.append(f"@{message.key}/{_as_under_the_mac(message)}")
        by_name, key = f"@{sync.key}/0", self.key(sync.key)
        if sync.master == role.name and sync.key in role.all_pool_keys:
            messages.append(by_name)
        own = self._subject(key, sync.data_id) if key else by_name
        return PeriodSubjects(own, messages, sync.counters.period_bits, is_keyed=key is not None)

    def _subject(self, key: Key, data_id: int) -> str:
        return f"{self._fingerprint(key)}/{data_id}"


def _uses(bus: Bus, names: Container[str]) -> bool:
    assert bus.sync
    return bus.sync.key in names or any(m.key in names and m.scheme == MULTIPLE for m in bus.secured)


def _as_under_the_mac(message: Secured) -> int:
    return int.from_bytes(message.layout.data_id_field)
