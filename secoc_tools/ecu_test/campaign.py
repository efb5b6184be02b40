"""Run every test on one ECU, and keep what each has found."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from dbc.message import Secured
from secoc_tools.ecu_test import frame_checks, sync_checks
from secoc_tools.ecu_test.own_frames import OwnFrames
from secoc_tools.ecu_test.power_cut import PowerCycle
from secoc_tools.ecu_test.probes import CannotTellError, EchoProbe
from secoc_tools.ecu_test.rig import FailedError, NotApplicableError, Noted, Rig

TESTS = len(frame_checks.CHECKS) + len(sync_checks.CHECKS) + 3

_RECOVERY_S = 3.0


class Result(NamedTuple):
    name: str
    title: str
    verdict: Literal["passed", "failed", "skipped"]
    text: str
    seconds: float
    lines: list[Noted]


class Campaign:
    def __init__(self, rig: Rig, own: OwnFrames, power_cycle: str | None, boot_s: float) -> None:
        self._rig, self._own, self._power_cut = rig, own, PowerCycle(rig, own, power_cycle, boot_s)
        self._can_cut = power_cycle is not None
        self._blind = ""  # why the ECU's verdicts cannot be seen
        self._last_result_at = time.monotonic()  # so the first test's time includes learning the echo
        rig.on_sync.append(own.note_extra_sync)
        if isinstance(rig.probe, EchoProbe):
            self._listen_for(rig.probe)

    def results(self) -> Iterator[Result]:
        rig, own = self._rig, self._own
        try:
            rig.learn()
        except CannotTellError as error:
            self._blind = str(error)
        own.attend()
        time.sleep(1.0 if self._blind else 0)  # for its own frames
        for check in (*frame_checks.CHECKS, *sync_checks.CHECKS):
            yield self._run(check.__name__, check, partial(self._on_message, partial(check, rig)))
        cut = self._power_cut.run
        yield self._run(
            "survives_a_power_cut", PowerCycle.run, partial(self._on_message, cut) if self._can_cut else cut
        )
        rig.lines.clear()
        for name, judge in (
            ("own_frames_verify", own.verify),
            ("own_counters_never_repeat", own.never_repeat),
        ):
            for each in list(own.examples):
                if each.is_repeat == (judge == own.never_repeat):
                    rig.note("ECU", each.frame, each.what, each.at)
            yield self._run(name, judge, judge)

    def _on_message(self, check: Callable[[], None]) -> None:
        if self._blind:
            raise CannotTellError(self._blind)
        try:
            check()
        except (FailedError, CannotTellError):
            self._recover()
            raise

    def _recover(self) -> None:
        """So that one fault fails one test."""
        rig, lines = self._rig, list(self._rig.lines)
        with self._own.excused():
            if rig.masters_sync:
                rig.sync(new_trip=True)
            if not rig.recover(_RECOVERY_S):
                self._blind = "since an earlier test it takes no genuine frame"
        rig.lines.clear()
        rig.lines.extend(lines)

    def _run(self, name: str, titled: object, check: Callable[[], str | None]) -> Result:
        verdict: Literal["passed", "failed", "skipped"]
        try:
            verdict, text = "passed", check() or ""
        except NotApplicableError as error:
            verdict, text = "skipped", str(error)
        except CannotTellError as error:
            verdict, text = "failed", f"cannot tell: {error}"
        except FailedError as error:
            verdict, text = "failed", str(error)
        lines = self._rig.on_loop(lambda: [self._rig.lines.popleft() for _ in range(len(self._rig.lines))])
        began, self._last_result_at = self._last_result_at, time.monotonic()
        return Result(name, titled.__doc__ or name, verdict, text, self._last_result_at - began, lines)

    def _listen_for(self, probe: EchoProbe) -> None:
        """Verified or not: an ECU that has been misled sends under the wrong counters."""
        rig, out = self._rig, probe.out
        secured = out if isinstance(out, Secured) else None
        is_in_clear = not (
            out.within or (secured and (secured.segmented or secured.layout.algorithm.encrypts))
        )
        start = secured.layout.header_bytes if secured and secured.carrier != "inline" else 0

        def hear(can_id: int, data: bytes, flags: int, now: float) -> None:
            if rig.bench.boards[out.bus].bus.message_at(can_id) is out and probe.hear(data[start:]):
                rig.note("ECU", (can_id, data, flags), "its echo has changed")

        if is_in_clear:
            rig.bench.boards[out.bus].on_heard.append(hear)
        else:
            rig.bench.on_delivery.append(lambda message, data: probe.hear(data) if message == out else None)
