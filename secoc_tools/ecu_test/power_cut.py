"""The test of what an ECU remembers through a power cut."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

from secoc.core.port import Frame
from secoc_tools.ecu_test.forge import Trial
from secoc_tools.ecu_test.own_frames import OwnFrames
from secoc_tools.ecu_test.probes import CannotTellError
from secoc_tools.ecu_test.rig import FailedError, NotApplicableError, Rig

_COMMAND_S = 120.0
_DRIVE_FRAMES = 8
_TRIPS_AHEAD, _RESETS_AHEAD = 2, 9
_REPLAY_S = 1.5  # after the ECU is heard again
_OFF_S = 0.1  # frames of its earlier life may still be under way


@dataclass
class PowerCycle:
    rig: Rig
    own: OwnFrames
    command: str | None
    boot_s: float

    def run(self) -> None:
        """After a power cut it refuses the recorded drive, and recovers."""
        rig = self.rig
        if not self.command:
            raise NotApplicableError("give --power-cycle")
        with rig.holding_sync():
            recording, payload = self._drive()
            forgeries, lure = self._forgeries(payload)
            if rig.masters_sync:  # in case it stores a trip before it has checked the MAC
                ahead = rig.clock.period + (_TRIPS_AHEAD << rig.clock.sync.reset_bits)
                rig.send_raw(rig.forged_sync(ahead), "a forged sync")
            with self.own.excused(repeats=False):
                rig.board.is_muted = True
                try:
                    self._cut(self.command)
                    was_heard = self._replay(recording, forgeries)
                finally:
                    rig.board.is_muted = False
                    if rig.masters_sync:
                        rig.sync(new_trip=True)  # only now may it send again, and so show what it has taken
                if rig.message.layout.freshness_full_bits and rig.probe.has_taken([payload]):
                    raise FailedError("after the power cut it has taken the recorded drive, or a forgery")
                if rig.takes_any([lure]):
                    raise FailedError("it has taken a forged frame as the first after the power cut")
                began = time.monotonic()
                if not rig.recover(rig.timeout_s):
                    raise FailedError(
                        f"it has taken no genuine frame in {rig.timeout_s:g} s after the power cut"
                    )
        if not was_heard and time.monotonic() > began + _REPLAY_S:
            raise CannotTellError("it may have been booting all through the replay; raise --boot-seconds")
        for _ in range(_DRIVE_FRAMES):
            rig.expect_taken(rig.fresh("a genuine frame after the power cut"))
        time.sleep(_REPLAY_S / 2)  # to see its own frames again

    def _drive(self) -> tuple[list[Frame], bytes]:
        """A stock stack stores only the trip, so the drive is one before the latest."""
        rig, bus = self.rig, self.rig.board.bus
        wanted = {
            rig.message.id,
            *rig.message.frame_ids,
            *bus.time_ids.values(),
            *([bus.sync.id] if bus.sync else []),
        }
        recording: list[Frame] = []

        def record(can_id: int, data: bytes, flags: int, now: float) -> None:
            recording.extend([(can_id, data, flags)] if can_id in wanted else [])

        rig.board.on_sent.append(record)
        if rig.masters_sync:
            rig.sync(new_trip=True)
        payload = rig.expect_taken(rig.fresh()).payload
        for _ in range(_DRIVE_FRAMES):
            rig.send(rig.forge.genuine(rig.seal(), rig.again(payload)))
            time.sleep(rig.pace_s)
        rig.on_loop(lambda: rig.board.on_sent.remove(record))
        if rig.masters_sync:
            rig.sync(new_trip=True)
        later = rig.expect_taken(rig.fresh()).payload
        until = time.monotonic() + max(_REPLAY_S, 2 * rig.bench.vehicle.stores.checkpoint_ms / 1000)
        while time.monotonic() < until:  # in which it may store its counters
            rig.send(rig.forge.genuine(rig.seal(), rig.again(later)))
            time.sleep(rig.pace_s)
        return recording, payload

    def _forgeries(self, payload: bytes) -> tuple[list[Frame | Trial], Trial]:
        """Those for the time before its first sync, and one for just after it."""
        rig = self.rig

        def forged(pdu: Trial) -> Trial:
            return rig.forge.with_trailer_bit_changed(pdu, rig.forge.trailer_bits[-1])

        early = forged(rig.forge.genuine(rig.seal(), rig.again(payload)))
        if not rig.masters_sync:
            return [early], early
        shift = rig.clock.sync.reset_bits
        next_trip = ((rig.clock.period >> shift) + 1) << shift
        unannounced = rig.in_period(next_trip + _RESETS_AHEAD, rig.again(payload))
        lure = forged(rig.in_period(next_trip + 1, rig.again(payload)))
        return [early, rig.forged_sync(next_trip + _RESETS_AHEAD), unannounced], lure

    def _cut(self, command: str) -> None:
        """Its output is not captured, since an ECU that it starts would keep the pipe open."""
        try:
            status = subprocess.run(
                command, shell=True, stdin=subprocess.DEVNULL, stdout=2, timeout=_COMMAND_S
            ).returncode
        except subprocess.TimeoutExpired:
            raise CannotTellError(f"the command has not ended in {_COMMAND_S:g} s") from None
        if status:
            raise CannotTellError(f"the command has exited with {status}")
        time.sleep(_OFF_S)

    def _replay(self, recording: list[Frame], forgeries: list[Frame | Trial]) -> bool:
        """Returns whether the ECU was heard meanwhile."""
        rig, heard = self.rig, list[float]()
        (node,) = rig.bench.left_out
        bus = rig.board.bus
        own_ids = {m.id for m in bus.messages.values() if node in m.senders} | set(
            bus.key_ids.get(node, ())[:1]
        )

        def listen(can_id: int, data: bytes, flags: int, now: float) -> None:
            heard.extend([time.monotonic()] if can_id in own_ids and not heard else [])

        rig.board.on_heard.append(listen)
        booted_at, has_begun = time.monotonic() + self.boot_s, False
        while time.monotonic() < (heard[0] if heard else booted_at) + _REPLAY_S:
            with suppress(CannotTellError):  # a count cannot be read while it boots
                if not has_begun:
                    rig.probe.begin()
                has_begun = True
            for each in (*recording, *forgeries):
                if isinstance(each, Trial):
                    rig.send(each)
                else:
                    rig.send_raw(each, "the recorded drive" if each in recording else "a forged sync")
                time.sleep(rig.pace_s)
        return bool(heard)
