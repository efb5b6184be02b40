"""A node with session keys: its wallet, its agent, and the time of each bus whose messages it uses."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

from dbc.errors import SecocError, some
from dbc.model import Role, TimeDomain, Vehicle
from dbc.timings import FAILURE_RETRY_S, KEYS_WAIT_S, SERVICE_WAIT_S, SETTLING_S
from dbc.version import version_of
from keymgmt.events import Event, Report
from keymgmt.session.agent import Agent, Step
from keymgmt.session.derivation import moves_subject, sync_subject
from keymgmt.session.disk import Disk
from keymgmt.session.errands import Errands
from keymgmt.session.needs import needs_of
from keymgmt.session.reports import Reporter, subject_of
from keymgmt.session.time.frames import RunId
from keymgmt.session.wallet import Wallet
from keymgmt.static_state import STATIC
from keymgmt.store import KeyStore
from secoc.core.key_channels import KeyChannels
from secoc.core.session.bus_time import BusTime
from secoc.core.session.ends import Ends
from secoc.core.session.working_keys import WorkingKeys
from secoc.core.status import MembershipStatus

_REMEMBERED_RUNS = 256


def _unlabelled(subject: str) -> str:
    return f"the static key {subject.removeprefix(STATIC)}" if subject.startswith(STATIC) else "the time"


class _Domain(NamedTuple):
    time: BusTime
    messages: WorkingKeys


class Membership:
    def __init__(
        self,
        vehicle: Vehicle,
        role: Role,
        store: KeyStore,
        ends: Ends,
        *,
        random: Callable[[int], bytes],
        report: Report,
        on_failure: Callable[[SecocError], None],
        errands: Errands,
        disk: Disk,
        on_keys: Callable[[], None],
    ) -> None:
        self._on_keys = on_keys
        self._vehicle, self._role, self._node, self._ends = vehicle, role, role.name, ends
        self._random, self._report, self._on_failure = random, report, on_failure
        self._started_at = self._progress_at = ends.timers.clock()  # the second moves when its keys change
        self._known_at: dict[str, float] = {}  # when it first had each bus's time
        self.wallet = Wallet(store, role.name, needs_of(role), disk)
        self._channels = KeyChannels(ends.ports, ends.timers, "node", [role.name], self._receive)
        self.agent = Agent(
            role.name,
            store,
            self.wallet,
            self,
            channels=self._channels,
            random=random,
            report=report,
            reporter=Reporter(role),
            errands=errands,
        )
        self._moves_subject = moves_subject(vehicle)
        if self._moves_subject and not self.wallet.held(self._moves_subject):
            ends.moves.begin()
        self._was_observing = self.observing
        self._dropped: set[RunId] = set()
        self._failure = ""
        self.domains = {domain.bus: self._take_part(domain) for domain in role.domains}
        self._timer = ends.timers.timer(self._tick)
        self._retry = ends.timers.timer(self._try_again)
        self._timer.set(self._progress_at)
        for domain in self.domains.values():
            domain.messages.hand_out(domain.time.runs)
            domain.messages.hold(sending=False)
        ends.blockade.review(self.wallet.held)

    @cached_property
    def version(self) -> str:
        return version_of(self._vehicle)

    @property
    def labels(self) -> dict[int, str]:
        return {message.layout.data_id: message.label for message in self._vehicle.session_messages}

    @property
    def observing(self) -> bool:
        return any(receiver.verifier.observe for receiver in self._ends.receivers.values())

    @property
    def ready(self) -> bool:
        """A message that lacks its key is blocked alone, or an update could shut the whole node out."""
        return self.working and all(domain.time.in_step for domain in self.domains.values())

    def is_settled(self, *, wary: bool = False) -> bool:
        """Whether a program that is opening should stop waiting. A `wary` one waits for the service too."""
        now, agent = self._ends.timers.clock(), self.agent
        if not (self.working and any(domain.time.in_step for domain in self.domains.values())):
            return False
        if now < max(self._known_at.values(), default=math.inf) + SETTLING_S:
            return False
        # No change of keys waits for a node that is not fitted, and a forced one waits for nobody.
        maybe_outdated = not agent.served and (wary or not self._vehicle.fitted(self._node))
        is_joining = agent.service_heard and not agent.served and now < self._started_at + 2 * SERVICE_WAIT_S
        expected = {need.label for need in self.wallet.lacking()}.difference(agent.differences)
        if self.ready and not (maybe_outdated or is_joining or expected):
            return True
        wait_s = KEYS_WAIT_S if agent.service_heard or not self.ready else SERVICE_WAIT_S
        return now >= self._progress_at + wait_s

    @property
    def cause(self) -> str:
        """Why it is not ready."""
        if not self.working:
            return self.agent.why_stopped or self._failure
        if self.agent.misplaced and not self.ready:
            return self.agent.misplaced
        if any(not need.label for need in self.wallet.lacking()):
            lacking = self._lacking(volatile=False)
            return f"it lacks the keys of {some(lacking)}; run `secoc provision`, or start the key service"
        for bus, domain in self.domains.items():
            if not domain.time.in_step:
                ecus = "".join(f"{name}, " for name in domain.time.domain.timekeepers[:-1])
                return (
                    f"no answer from the key service or a timekeeper of {bus}; start {ecus}"
                    "`secoc keyserver` or `secoc gateway`. After a revocation, only the service will do"
                )
        return ""

    @property
    def working(self) -> bool:
        """If it is not ready either, the cause is only that no answer has come."""
        return not (self._failure or self.stopped)

    @property
    def stopped(self) -> bool:
        """Whether it is revoked or superseded."""
        return self.agent.step is Step.STOPPED

    @property
    def busy(self) -> bool:
        """Whether closing now would leave others waiting."""
        if any(domain.messages.waiting or domain.time.taking_over for domain in self.domains.values()):
            return True
        return self.agent.joined and (self.wallet.storing or self._channels.sending(self._node))

    def status(self) -> MembershipStatus:
        times = {bus: domain.time.status() for bus, domain in self.domains.items()}
        return {
            "generation": self.wallet.holdings.generation,
            "period": max(time["period"] for time in times.values()),
            "time": times,
            "joined": self.agent.joined,
            "version": self.version,
            "can_start_alone": not (self.wallet.unstored or self._lacking(volatile=False)),
            "lacking_keys": self._lacking(volatile=False) + self._lacking(volatile=True),
            "differences": self.agent.differences,
        }

    def note(self, event: Event) -> None:
        if subject := subject_of(self._role, event):
            self.agent.reporter.note(subject, self._ends.timers.clock(), event.count or 1)
            self._timer.set(self.agent.next_tick)

    def start_over(self) -> None:
        """Counters are not in the HSM, so only the handles have to be made again."""
        self._failure = self._failure or "the HSM has lost its keys"
        self.wallet.keyring.close()
        for domain in self.domains.values():
            domain.messages.take_back()
        self.agent.join_again()
        self._retry.set(self._ends.timers.clock())

    def restate_modes(self) -> None:
        """The service learns of them as the node joins."""
        if self.observing != self._was_observing:
            self._was_observing = self.observing
            self.agent.join_again()
            self._timer.set(self.agent.next_tick)

    def doubt(self, bus: str, now: float) -> None:
        """It has missed frames on that bus."""
        for domain in self.domains.values():
            if domain.time.domain.members[self._node] == bus:
                domain.time.doubt(now)

    def resume(self, now: float) -> None:
        for domain in self.domains.values():
            if domain.time.resume(now):
                domain.messages.hold(sending=True)

    def keep_asking(self) -> None:
        """A program is waiting for it to be ready, so it must not fall asleep over that."""
        for domain in self.domains.values():
            domain.time.keep_asking()

    def sleep(self) -> None:
        for domain in self.domains.values():
            domain.time.sleep()

    def wake(self) -> None:
        for domain in self.domains.values():
            domain.time.wake()

    def converse(self, step: Callable[[], object]) -> object:
        """Returns the result of the agent's step, or None if it was not taken or has failed."""
        if all(domain.time.ordered_asleep for domain in self.domains.values()):
            return None
        try:
            return step()
        except SecocError as error:
            self._on_failure(error)
            return None
        finally:
            self._timer.set(self.agent.next_tick)

    def keys_changed(self, now: float) -> None:
        self._progress_at = now
        for bus, domain in self.domains.items():
            domain.time.take_new_keys(now, stopped=self.stopped)
            self._hand_out(bus, now)
        try:
            self._on_keys()
        except SecocError as error:
            self._fail(error, now)
        self._ends.blockade.review(self.wallet.held)
        if self._moves_subject and self.wallet.held(self._moves_subject):
            self._ends.moves.clear()
        self._ends.plane.commit()  # before the store is written, which may take long

    def drop_runs(self, now: float) -> None:
        """A revoked ECU had no say in the time of a bus whose sync key stays."""
        for bus, domain in self.domains.items():
            if not self.wallet.held(sync_subject(bus)):
                domain.time.start_afresh(now)

    def _take_part(self, domain: TimeDomain) -> _Domain:
        messages = WorkingKeys(
            self._node,
            domain.bus,
            self._ends,
            self.wallet.keyring,
            period_s=self._vehicle.key_service.sync_period_ms / 1000,
            on_held=partial(self._held, domain.bus),
        )
        time = BusTime(
            self._vehicle,
            domain,
            self._node,
            self.wallet.keyring,
            self._ends.ports[domain.members[self._node]],
            self._ends.timers,
            moves=self._ends.moves,
            random=self._random,
            report=self._report,
            on_failure=self._on_failure,
            on_change=partial(self._hand_out, domain.bus),
            on_dropped=partial(self._forget, domain.bus),
            traffic=messages.traffic,
        )
        return _Domain(time, messages)

    def _lacking(self, *, volatile: bool) -> list[str]:
        needs = (need for need in self.wallet.lacking() if need.volatile == volatile)
        return list(dict.fromkeys(need.label or _unlabelled(need.subject) for need in needs))

    def _hand_out(self, bus: str, now: float) -> None:
        domain = self.domains[bus]
        runs, awake = domain.time.runs, domain.time.awake
        if not self._dropped.isdisjoint(runs.held):
            self._renew_volatile_keys()
        try:
            domain.messages.hand_out(runs)
        except SecocError as error:
            self._fail(error, now)
        if not awake and not self.stopped:
            domain.messages.hold(sending=True)
        elif self.stopped or domain.time.is_known:
            if bus not in self._known_at:
                self._known_at[bus] = now
                domain.messages.lose_place(now, SETTLING_S)
            domain.messages.release(now)
            domain.messages.listen()
        if awake:
            self._timer.set(self.agent.next_tick)

    def _fail(self, error: SecocError, now: float) -> None:
        self._failure = str(error)
        self._retry.set(now + FAILURE_RETRY_S)
        self._on_failure(error)

    def _try_again(self, now: float) -> None:
        self._failure = ""
        self.keys_changed(now)

    def _forget(self, bus: str, runs: list[RunId]) -> None:
        self.domains[bus].messages.take_back()
        self.domains[bus].time.hand_out_again()
        self.wallet.keyring.forget_runs([run.code for run in runs])
        self._dropped.update(runs)
        if len(self._dropped) > _REMEMBERED_RUNS:
            self._renew_volatile_keys()

    def _renew_volatile_keys(self) -> None:
        """A timekeeper that brought a run back could make a sender count again under the same working key."""
        self._dropped.clear()
        if self.wallet.erase_volatile_sending_keys():
            self.agent.join_again()
            for domain in self.domains.values():
                domain.messages.take_back()
                domain.time.hand_out_again()

    def _held(self, bus: str, to_send: bool, now: float) -> None:
        time = self.domains[bus].time
        (time.need_to_send if to_send else time.need_to_receive)(now)

    def _receive(self, node: str, route: int, message: bytes, now: float) -> bool:
        return self.converse(partial(self.agent.receive, route, message, now)) is not False

    def _tick(self, now: float) -> None:
        if any(domain.time.awake for domain in self.domains.values()):
            try:
                self.agent.tick(now)
            except SecocError as error:
                self._on_failure(error)
            self._timer.set(self.agent.next_tick)
