"""The tests of what an ECU does with a static sync. Each one's docstring is its title."""

import time
from functools import partial

from secoc.core.freshness.static_sync import SyncClock
from secoc_tools.ecu_test.forge import Trial, flipped
from secoc_tools.ecu_test.rig import FailedError, Rig

_AHEAD = 8  # periods; a receiver looks two either side of its own


def follows_syncs(rig: Rig) -> None:
    """It follows syncs through a rollover of the reset flag, into a new trip, and where some are lost."""
    flags = 1 << rig.clock.sync.flag_bits
    with rig.holding_sync():
        for number in range(2 * flags + 2):
            is_trip = number == flags + 1
            rig.sync(new_trip=is_trip)
            rig.expect_taken(rig.fresh(f"the first frame of a new {'trip' if is_trip else 'period'}"))
        for _ in range(_AHEAD):
            rig.lose_sync()
        rig.sync()
        rig.expect_taken(rig.fresh(f"a frame after {_AHEAD} lost syncs and one that came"))
        if flags > 2 and not rig.message.e2e:
            overtaken = rig.fresh("a frame that the next sync has overtaken")
            rig.sync()
            rig.expect_taken(overtaken)
            rig.lose_sync()
            rig.expect_taken(rig.fresh("a frame whose sync was lost"))
        rig.sync()


def refuses_forgeries_after_a_sync(rig: Rig) -> None:
    """It refuses a forged frame as the first of a period or a trip."""
    rig.clock  # noqa: B018 - it does not apply without one
    with rig.holding_sync():
        for new_trip in (False, True):
            rig.sync(new_trip=new_trip)
            forged = rig.forge.with_trailer_bit_changed(rig.fresh(), rig.forge.trailer_bits[-1])
            rig.expect_refused([forged._replace(what="a forged frame just after a sync")])


def refuses_earlier_periods(rig: Rig) -> None:
    """It refuses a frame of an earlier period, once it has taken one of a later."""
    rig.clock  # noqa: B018
    with rig.holding_sync():
        for new_trip in (False, True):
            seals = [rig.seal(lost) for lost in (0, 2)]
            rig.sync(new_trip=new_trip)
            rig.expect_taken(rig.fresh())
            payload = rig.payload()
            rig.expect_refused(
                [rig.forge.genuine(each, payload, "a frame of an earlier period") for each in seals]
            )


def refuses_forged_syncs(rig: Rig) -> None:
    """It refuses a forged sync."""
    clock, sync = rig.clock, rig.clock.sync
    first_mac_bit = sync.counters.period_bits
    with rig.holding_sync():
        for leap in (_AHEAD, 1 << sync.reset_bits):
            period = clock.period + leap
            right = rig.on_loop(lambda: clock.frame(period))  # noqa: B023
            spare = 8 * sync.length - first_mac_bit
            counters = (int.from_bytes(right) >> spare << spare).to_bytes(sync.length)
            forged = (
                [flipped(right, first_mac_bit + bit) for bit in range(sync.mac_bits)]
                if leap == _AHEAD
                else []
            )
            others = (SyncClock(sync, key, 0, print, print) for key in rig.other_keys(sync.key).values())
            under_other_keys = [rig.on_loop(partial(other.frame, period)) for other in others]
            for data in (*forged, flipped(right, first_mac_bit), counters, *under_other_keys):
                rig.send_raw(rig.sync_frame(data), "a forged sync")
                time.sleep(rig.pace_s)
            for data in (right[: (first_mac_bit + 7) // 8], right.rstrip(b"\0")[:-1][:7]):
                if not right.startswith(data.ljust(sync.length, b"\0")):
                    rig.send_raw((sync.id, data[:8], 0), "a short sync")
                    time.sleep(rig.pace_s)
            try:
                _expect_unmoved(rig, "a forged or short sync", [rig.in_period(period, rig.payload())])
            finally:  # past whatever it may have followed
                rig.sync(new_trip=True)
                rig.sync(new_trip=True)


def refuses_old_syncs(rig: Rig) -> None:
    """It refuses an old sync, of this trip or of an earlier one."""
    clock = rig.clock
    with rig.holding_sync():
        for new_trip in (False, True):
            rig.sync()
            recorded = rig.expect_taken(rig.fresh())
            period, unsent = clock.period, rig.seal()
            for number in range(1 if new_trip else _AHEAD // 2):
                rig.sync(new_trip=new_trip and not number)
            rig.expect_taken(rig.fresh())
            if not rig.probe.shows(recorded.payload, rig.shown):
                rig.expect_taken(rig.fresh())
            for _ in range(2):
                rig.send_raw(rig.sync_frame(rig.on_loop(lambda: clock.frame(period))), "an old sync")  # noqa: B023
                time.sleep(2 * rig.pace_s)
            _expect_unmoved(rig, "an old sync", [recorded, rig.forge.genuine(unsent, recorded.payload)])


def refuses_repeated_syncs(rig: Rig) -> None:
    """A repeated sync does not make used frames fresh again."""
    clock = rig.clock
    with rig.holding_sync():
        rig.sync()
        recorded = rig.expect_taken(rig.fresh())._replace(what="a replay after a repeated sync")
        rig.expect_taken(rig.fresh())
        rig.send_raw(rig.sync_frame(rig.on_loop(lambda: clock.frame(clock.period))), "the same sync again")
        time.sleep(2 * rig.pace_s)
        rig.expect_refused([recorded])


def _expect_unmoved(rig: Rig, what: str, in_its_period: list[Trial]) -> None:
    if rig.takes_any([pdu._replace(what=f"a frame in the period of {what}") for pdu in in_its_period]):
        raise FailedError(f"it has followed {what}, and has taken a frame of that period")
    if not rig.takes(rig.fresh()):
        raise FailedError(f"it has followed {what}, since it has then refused a genuine frame")


CHECKS = (
    follows_syncs,
    refuses_forgeries_after_a_sync,
    refuses_earlier_periods,
    refuses_repeated_syncs,
    refuses_old_syncs,
    refuses_forged_syncs,
)
