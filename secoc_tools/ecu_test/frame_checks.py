"""The tests of what an ECU does with one message's frames. Each one's docstring is its title."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from dbc.message import MULTIPLE, SESSION, SESSION_COUNTERS, SINGLE
from secoc_tools.ecu_test.forge import Seal, Trial, flipped
from secoc_tools.ecu_test.probes import CannotTellError
from secoc_tools.ecu_test.rig import FailedError, NotApplicableError, Rig

_GENUINE_FRAMES, _JUNK_FRAMES, _JUNK_PACE_S = 20, 300, 0.002
_MOST_LOST = 0xFFFF
_JUMPS = 5
_BITS_AT_ONCE, _NAMED_BITS = 32, 4
_SEARCHED_MACS = 500
_SILENCE_S = 1.2


def takes_genuine_frames(rig: Rig) -> None:
    """It takes genuine frames."""
    for _ in range(_GENUINE_FRAMES):
        rig.expect_taken(rig.fresh())


def takes_a_rollover(rig: Rig) -> None:
    """It takes genuine frames across a rollover of the counter's bits that are sent."""
    window = _window(rig)
    if window > _MOST_LOST + 1:
        raise NotApplicableError("the counter's bits that are sent cannot roll over in a test")
    passes_a_byte = window >= 32 and _counter_values(rig) > 1024
    with rig.holding_sync():
        for _ in range(max(2, passes_a_byte * (256 // window + 1))):  # by halves, to just short of it
            short_by = (-_counter(rig, rig.seal()) - 4) % window
            for lost in (short_by // 2, short_by - short_by // 2):
                _expect_after_loss(rig, max(lost - 2, 0), "a frame before a rollover")
            for _ in range(10):
                rig.expect_taken(rig.fresh("a frame at a rollover"))


def takes_the_longest_loss(rig: Rig) -> None:
    """It takes a genuine frame after the longest loss that the freshness allows."""
    lost = min(_window(rig) - 1, _MOST_LOST)
    room = _counter_values(rig) // (lost + 1) - 1
    with rig.holding_sync():
        if rig.masters_sync:
            rig.sync()
        for _ in range(max(1, min(_JUMPS, room))):
            _expect_after_loss(rig, lost if room else lost // 2, f"a frame after {lost:,} lost ones")


def takes_frames_after_junk(rig: Rig) -> None:
    """It refuses a flood of junk, and takes the next genuine frame."""
    with rig.holding_sync():
        if rig.masters_sync:
            rig.sync()
        pdu = rig.expect_taken(rig.fresh())
        rig.expect_taken(rig.fresh())
        payload, size = rig.payload(), len(pdu.trailer)
        # With a short MAC, so many tries could hit it.
        junk = [
            Trial("junk", payload, os.urandom(size))
            for _ in range(min(_JUNK_FRAMES, 1 << rig.message.layout.mac_bits >> 16))
        ]
        if rig.takes_any(junk, _JUNK_PACE_S):
            raise FailedError(f"it has taken one of {len(junk)} frames with a random trailer")
        time.sleep(_JUNK_FRAMES * _JUNK_PACE_S / 4)
        if rig.message.layout.freshness_full_bits and rig.takes_any([pdu._replace(what="a replay")]):
            raise FailedError("it has taken a replay after junk")
        rig.expect_taken(rig.fresh("a genuine frame after junk"))


def refuses_changed_payloads(rig: Rig) -> None:
    """It refuses a change in each bit of the payload."""

    def changed(seal: Seal, bits: Iterable[int]) -> list[Trial]:
        pdus, usual = [], rig.payload()
        for bit in bits:
            visible = (p for p in (usual, rig.shown) if rig.probe.shows(flipped(p, bit), rig.shown))
            if payload := next(visible, None):  # or else it selects other signals
                pdus.append(rig.forge.with_payload_bit_changed(rig.forge.genuine(seal, payload), bit))
        return pdus

    if not rig.forge.payload_bits:
        raise NotApplicableError("the message has no payload")
    # A change that makes one genuine payload of another goes alone, or it could meet that one's companion.
    alone = [
        bit for bit in rig.forge.payload_bits if any(flipped(p, bit) in rig.palette for p in rig.palette)
    ]
    _refuse_each(rig, [bit for bit in rig.forge.payload_bits if bit not in alone], changed)
    for bit in alone:
        _refuse_each(rig, [bit], changed)


def refuses_changed_trailers(rig: Rig) -> None:
    """It refuses a change in each bit of the trailer."""

    def changed(seal: Seal, bits: Iterable[int]) -> list[Trial]:
        genuine = rig.forge.genuine(seal, rig.payload())
        return [rig.forge.with_trailer_bit_changed(genuine, bit) for bit in bits]

    _refuse_each(rig, rig.forge.trailer_bits, changed)
    with rig.holding_sync():
        if pairs := list(rig.forge.with_changes_that_cancel(rig.fresh())):
            rig.expect_refused(pairs)
        if pdu := _with_zero_in_mac(rig):  # at which a comparison of strings would stop
            behind = rig.forge.with_trailer_bit_changed(pdu, rig.forge.trailer_bits[-1])
            rig.expect_refused([behind._replace(what="a change behind a zero byte of the MAC")])


def _with_zero_in_mac(rig: Rig) -> Trial | None:
    if rig.message.scheme not in (SESSION, MULTIPLE, SINGLE) or _counter_values(rig) <= 1024:
        return None
    for number in range(1, _SEARCHED_MACS):
        if rig.forge.has_zero_in_mac(pdu := rig.fresh()):
            return pdu
        if number % max(1, _window(rig) // 2) == 0:
            rig.expect_taken(pdu)
    return None


def refuses_replays(rig: Rig) -> None:
    """It refuses a replay."""
    rig.need_freshness()
    with rig.holding_sync():
        latest = rig.expect_taken(rig.fresh())._replace(what="a replay of the latest frame")
        if rig.probe.shows(latest.payload, rig.shown):
            rig.expect_refused([latest])
        for later in (1, 5):
            recorded = rig.expect_taken(rig.fresh())._replace(what="a replay")
            for _ in count():
                rig.expect_taken(rig.fresh())
                if (later := later - 1) <= 0 and rig.probe.shows(recorded.payload, rig.shown):
                    break
            rig.expect_refused([recorded] * 3)


def refuses_a_used_counter(rig: Rig) -> None:
    """It refuses a second frame with the latest freshness value."""
    rig.need_freshness()
    if rig.message.e2e:
        raise NotApplicableError("with E2E, the bench cannot know which frame the ECU has taken last")
    with rig.holding_sync():
        seal = rig.seal()
        rig.expect_taken(rig.forge.genuine(seal, rig.payload()))
        rig.expect_refused(
            [rig.forge.genuine(seal, rig.payload(), "a frame with the latest freshness value again")]
        )


def refuses_older_frames(rig: Rig) -> None:
    """It refuses a frame that a later one has overtaken."""
    rig.need_freshness()
    with rig.holding_sync():
        for behind in (1, 3):
            seals = [rig.seal() for _ in range(min(behind, _window(rig) - 1))]
            rig.expect_taken(rig.fresh())
            payload = rig.payload()
            rig.expect_refused([rig.forge.genuine(each, payload, "an older frame") for each in seals])


def refuses_wrong_keys(rig: Rig) -> None:
    """It refuses a wrong key."""
    keys = list(rig.other_keys(rig.message.key).items())

    def wrong(seal: Seal, numbers: Iterable[int]) -> list[Trial]:
        payload, chosen = rig.payload(), (keys[number] for number in numbers)
        return [
            rig.forge.genuine(seal._replace(key=key), payload, f"a MAC under {what}") for what, key in chosen
        ]

    _refuse_each(rig, range(len(keys)), wrong)


def refuses_wrong_data_ids(rig: Rig) -> None:
    """It refuses a wrong data id."""
    others = [each.layout.data_id for each in rig.board.bus.secured if each.key == rig.message.key]
    with rig.holding_sync():
        if not (pdus := list(rig.forge.under_other_data_ids(rig.seal(), rig.payload(), others[:8]))):
            raise NotApplicableError("the message's MAC has no data id")
        rig.expect_refused(pdus)


def refuses_short_frames(rig: Rig) -> None:
    """It refuses a short frame."""
    with rig.holding_sync():
        if pdus := list(rig.forge.with_short_payload(rig.fresh())):
            rig.expect_refused(pdus)
        if not (pdus := list(rig.forge.cut_short(rig.fresh()))):
            raise NotApplicableError("CAN FD has no length between the payload's and the PDU's")
        rig.expect_refused(pdus)


def refuses_missing_trailers(rig: Rig) -> None:
    """It refuses a missing trailer."""
    with rig.holding_sync():
        if not rig.probe.shows(rig.shown, rig.shown):  # or its rightful payload would show too
            unchanged = rig.forge.genuine(rig.seal(), rig.again(rig.shown))
            if slipped := list(rig.forge.with_payload_slipped_in(unchanged, rig.fresh())):
                rig.expect_refused(slipped)
        bare, *blank = rig.forge.without_trailer(rig.fresh())
        if rig.takes_any([bare] * 3) or rig.takes_any([bare], 10 * rig.pace_s):  # it may wait for the trailer
            raise FailedError(f"it has taken {bare.what}")
        rig.expect_refused(blank)


def refuses_forgeries_after_silence(rig: Rig) -> None:
    """After a silence it refuses a forged frame and a replay, and takes a genuine one."""
    recorded = rig.expect_taken(rig.fresh())._replace(what="a replay after a silence")
    rig.expect_taken(rig.fresh())
    time.sleep(max(_SILENCE_S, 2 * (rig.message.timeout_ms or 0) / 1000))
    rig.probe.note_rest()
    last_bit = rig.forge.trailer_bits[-1]
    forged = rig.forge.with_trailer_bit_changed(rig.fresh(), last_bit)._replace(
        what="a forged frame after a silence"
    )
    rig.expect_refused([forged, recorded] if rig.message.layout.freshness_full_bits else [forged])


def _refuse_each(
    rig: Rig, bits: Sequence[int], changed: Callable[[Seal, Iterable[int]], list[Trial]]
) -> None:
    """Many at once, and then one by one if any of them was taken."""
    for start in range(0, len(bits), _BITS_AT_ONCE):
        some_bits = bits[start : start + _BITS_AT_ONCE]
        with rig.holding_sync():
            pdus = changed(rig.seal(), some_bits)
            if not rig.takes_any(pdus):
                if pdus:
                    rig.confirm(pdus)
                continue
        taken = []
        for bit in some_bits:
            if not rig.recover(rig.timeout_s):
                break
            if (pdus := changed(rig.seal(), [bit])) and rig.takes_any(pdus):
                taken.append(pdus[0].what)
            if len(taken) == _NAMED_BITS:
                break
        raise FailedError(f"it has taken {'; '.join(taken) or 'one of these, but none when it came alone'}")


def _expect_after_loss(rig: Rig, lost: int, what: str) -> None:
    """The loss counts from a frame of the same period, so it tries again where a new one has begun."""
    for _ in range(4):
        before = rig.seal()
        rig.expect_taken(rig.forge.genuine(before, rig.payload()))
        after = rig.seal(max(0, lost - 2 * bool(rig.message.e2e)))
        taken = rig.takes(rig.forge.genuine(after, rig.payload(), what))
        if taken or (
            _counter(rig, after) > _counter(rig, before) >= 0 and _period(rig, after) == _period(rig, before)
        ):
            if not taken:
                raise FailedError(f"it has refused {what}")
            return
        rig.recover(rig.timeout_s)
    raise CannotTellError("a new period has begun in each try")


def _widths(rig: Rig) -> tuple[int, int]:
    """The bits of the message counter, and of the flag behind it."""
    message, sync = rig.message, rig.board.bus.sync
    if message.scheme == SINGLE:
        return message.layout.freshness_full_bits, 0
    if message.scheme not in (SESSION, MULTIPLE):
        raise NotApplicableError(f"{message.name} has no counter")
    counters = sync.counters if sync and message.scheme == MULTIPLE else SESSION_COUNTERS
    return counters.counter_bits, counters.flag_bits


def _window(rig: Rig) -> int:
    counter_bits, flag_bits = _widths(rig)
    return 1 << max(0, min(counter_bits, rig.message.layout.freshness_bits - flag_bits))


def _counter_values(rig: Rig) -> int:
    return 1 << _widths(rig)[0]


def _counter(rig: Rig, seal: Seal) -> int:
    return (seal.freshness >> _widths(rig)[1]) % _counter_values(rig)


def _period(rig: Rig, seal: Seal) -> int:
    return seal.freshness >> sum(_widths(rig))


CHECKS = (
    takes_genuine_frames,
    takes_a_rollover,
    takes_the_longest_loss,
    takes_frames_after_junk,
    refuses_forgeries_after_silence,
    refuses_changed_payloads,
    refuses_changed_trailers,
    refuses_replays,
    refuses_a_used_counter,
    refuses_older_frames,
    refuses_wrong_keys,
    refuses_wrong_data_ids,
    refuses_short_frames,
    refuses_missing_trailers,
)
