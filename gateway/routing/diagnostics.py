"""The guard of the `diagnose` routes: which requests may cross, and for whom."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from dbc.message import Message
from dbc.routes import Diagnosis, Route, TesterRole
from dbc.services import OPEN_SERVICES
from gateway.routing.login import Desk, Examiner, Tester
from gateway.routing.passage import Opening, Passage, Refusal, opening_of, relay
from gateway.routing.signals import Feed, Gauge
from gateway.routing.tally import Emit
from gateway.status import DiagnosticsStatus
from keymgmt.events import Event, Report
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.uds import NEGATIVE, NO_ANSWER_WANTED, ROUTINE_CONTROL, SESSION_CONTROL, Code

_DEFAULT_SESSION = 0x01
_BY_IDENTIFIER = (0x2E, 0x2F)
_FEW_FRAMES = 8

# By an ECU's name: who has last asked it. An ECU has one buffer and one answer id for all testers.
Askers = dict[str, "Doorway"]


def is_open(request: Opening) -> bool:
    head = request.head
    if head[0] == SESSION_CONTROL:
        return request.length == 2 and (head[1] & ~NO_ANSWER_WANTED) == _DEFAULT_SESSION
    return head[0] in OPEN_SERVICES


def allows(role: TesterRole, head: bytes) -> bool:
    service = head[0]
    if service in _BY_IDENTIFIER and role.identifiers is not None:
        return service in role.services and len(head) >= 3 and int.from_bytes(head[1:3]) in role.identifiers
    if service == ROUTINE_CONTROL and role.routines is not None:
        return len(head) >= 4 and int.from_bytes(head[2:4]) in role.routines
    return service in role.services


class Doorway:
    """One tester's bus, with all the routes from it. `ways` is by the far bus, and a frame's bus and id."""

    def __init__(
        self,
        routes: Sequence[Route],
        ports: Mapping[str, Port],
        timers: Timers,
        examiner: Examiner | None,
        report: Report,
        askers: Askers,
    ) -> None:
        diagnosis, bus = routes[0].diagnosis, routes[0].source
        assert diagnosis
        self._bus, self._ports, self._report, self._roles = bus, ports, report, diagnosis.roles
        self._gauges = {each.source.label: Gauge(each.source) for each in diagnosis.conditions}
        self._refused: Counter[str] = Counter()
        self._awaited: dict[str, int] = {}  # by ECU: the service that a logged-in tester has asked for
        self._askers = askers
        self._passages: dict[str, Passage] = {}  # by ECU
        self._backlogs: dict[str, Callable[[], int]] = {}
        self._feeds = Feed.for_each_message(self._gauges.values())
        self.ways: dict[tuple[str, str, int], Emit] = {}
        self._desk = None
        if diagnosis.login_ids and examiner:
            self._desk = Desk(ports[bus], timers, diagnosis.login_ids.answer, examiner, report)
            self.ways[bus, bus, diagnosis.login_ids.request] = self._to_desk
        for route in routes:
            assert route.diagnosis
            self._add(route.target, route.diagnosis, timers)

    def take_state(self, message: Message, can_id: int, payload: bytes, flags: int, arrived: float) -> None:
        if feed := self._feeds.get(message):  # the pump may still have had one for earlier roles
            feed.take(payload, arrived, is_bare=True)

    def count_on_from(self, earlier: "Doorway") -> None:
        self._refused = earlier._refused
        if self._desk and earlier._desk:
            self._desk.logins, self._desk.refused = earlier._desk.logins, earlier._desk.refused

    def close(self, why: str) -> None:
        if self._desk:
            self._desk.close(why)
        for passage in self._passages.values():
            passage.abandon()

    def status(self, now: float) -> DiagnosticsStatus:
        desk, tester = self._desk, self._tester_at(now)
        return DiagnosticsStatus(
            bus=self._bus,
            tester=tester.name if tester else None,
            role=tester.role if tester else None,
            logins=desk.logins if desk else 0,
            logins_refused=dict(desk.refused) if desk else {},
            requests_refused=dict(self._refused),
        )

    def _add(self, target: str, diagnosis: Diagnosis, timers: Timers) -> None:
        near, far = self._ports[self._bus], self._ports[target]
        for name, ids in diagnosis.ecus.items():
            self._backlogs[name] = partial(far.backlog, ids.request) if far.backlog else int
            self._passages[name] = passage = Passage(
                (near, ids.answer),
                (far, ids.request),
                timers,
                partial(self._judge, [name]),
                partial(self._note_refusal, name),
            )
            self.ways[target, self._bus, ids.request] = partial(self._from_tester, passage)
            self.ways[target, target, ids.answer] = partial(self._from_ecu, name, passage)
        for can_id, names in diagnosis.functional_ids.items():
            self.ways[target, self._bus, can_id] = partial(self._to_all, far, names)

    def _to_desk(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        assert self._desk
        self._desk.end.hear(can_id, data, flags, now)

    def _from_tester(self, passage: Passage, can_id: int, data: bytes, flags: int, now: float) -> str | None:
        dropped = passage.from_tester(can_id, data, flags, now)
        if self._desk and dropped not in ("malformed", "stray"):
            self._desk.keep_alive(now)
        return dropped

    def _from_ecu(
        self, ecu: str, passage: Passage, can_id: int, data: bytes, flags: int, now: float
    ) -> str | None:
        """A tester is not silent while an ECU has it wait, as it does for an erase."""
        if self._askers.get(ecu, self) is not self:
            return "stray"
        if self._desk and ecu in self._awaited and (opening := opening_of(data)):
            self._desk.keep_alive(now)
            if opening.head != bytes([NEGATIVE, self._awaited[ecu], Code.WAIT]):
                del self._awaited[ecu]
        return passage.from_ecu(can_id, data, flags, now)

    def _to_all(
        self, far: Port, ecus: Sequence[str], can_id: int, data: bytes, flags: int, now: float
    ) -> str | None:
        opening = opening_of(data)
        if not (opening and opening.is_whole):
            return "malformed"
        if self._desk:
            self._desk.keep_alive(now)
        if (refusal := self._judge(ecus, opening, True, now)) is None:
            return relay(far, can_id, data, flags)
        self._note_refusal("", opening.head, refusal)
        for passage in (self._passages[ecu] for ecu in ecus):
            passage.tester_end.follow_format(flags)
            passage.tester_end.send(refusal.code.answer_to(opening.head), now)
        return refusal.reason

    def _judge(self, ecus: Sequence[str], request: Opening, begins: bool, now: float) -> Refusal | None:
        """A request that may cross takes its ECUs over from any other bus."""
        rivals = {ecu: other for ecu in ecus if (other := self._askers.get(ecu, self)) is not self}
        if rival := next((other for other in rivals.values() if other._tester_at(now)), None):
            return Refusal(Code.BUSY, "busy", f"a tester on {rival._bus} is at work there")
        if not is_open(request):
            if refusal := self._judge_privileged(request.head, now):
                return refusal
            if begins and any(self._backlogs[ecu]() > _FEW_FRAMES for ecu in ecus):
                return Refusal(Code.BUSY, "busy", "it would leave long after it was judged")
            self._awaited |= dict.fromkeys(ecus, request.head[0])
        for ecu, other in rivals.items():
            other._passages[ecu].abandon()
        self._askers |= dict.fromkeys(ecus, self)
        return None

    def _tester_at(self, now: float) -> Tester | None:
        return self._desk.tester_at(now) if self._desk else None

    def _judge_privileged(self, head: bytes, now: float) -> Refusal | None:
        if not (tester := self._tester_at(now)):
            return Refusal(Code.AUTHENTICATION_REQUIRED, "no_login", "nobody is logged in")
        role = self._roles[tester.role]
        if not allows(role, head):
            return Refusal(Code.AUTHENTICATION_REQUIRED, "not_in_role", f"{tester} may not do that")
        for source, wanted, text in role.only_while:
            raw = self._gauges[source.label].at(now)
            if raw is None or not wanted.holds(raw):
                known = (
                    "is not so" if raw is not None else "is unknown, for want of a fresh and verified frame"
                )
                return Refusal(
                    Code.CONDITIONS_NOT_CORRECT, "vehicle_state", f"only while {text}, which {known}"
                )
        return None

    def _note_refusal(self, ecu: str, head: bytes, refusal: Refusal) -> None:
        """Only the service is logged, since what follows it may be a key."""
        self._refused[refusal.reason] += 1
        text = f"service 0x{head[0]:02X} to {ecu or 'all ECUs'}: {refusal.detail}"
        self._report(Event("request_refused", text, bus=self._bus, reason=refusal.reason))
