"""Mistakes in how the stand-in verifies a message."""

import time
from functools import reduce
from operator import xor

from tests.suppliers.stand_in_stack import Stack, unpack


class NoMacCheck(Stack):
    def same(self, expected, mac):
        return True


class MacFirstWordOnly(Stack):
    def same(self, expected, mac):
        return expected[:4] == mac[:4]


class MacOneBitIgnored(Stack):
    def same(self, expected, mac):
        return int.from_bytes(expected) | 1 << 19 == int.from_bytes(mac) | 1 << 19


class MacComparedAsString(Stack):
    """strncmp stops at the first zero byte."""

    def same(self, expected, mac):
        return expected.split(b"\0")[0] == mac.split(b"\0")[0]


class MacLengthByStrlen(Stack):
    """memcmp, for as many bytes as come before a zero in what was received."""

    def same(self, expected, mac):
        return expected.startswith(mac.split(b"\0")[0])


class MacDifferencesCancel(Stack):
    """A constant-time loop with ^= where |= belongs."""

    def same(self, expected, mac):
        return reduce(xor, expected + mac) == 0


class MacEitherHalf(Stack):
    """Two words, with || where && belongs."""

    def same(self, expected, mac):
        return expected[:4] == mac[:4] or expected[4:] == mac[4:]


class MacOfOnesPasses(Stack):
    """A developer's bypass that was left in."""

    def same(self, expected, mac):
        return mac in (expected, b"\xff" * len(mac))


class UnusedByteIgnored(Stack):
    """Also tries the payload as its signals would pack it."""

    def authentic(self, data, mac):
        return super().authentic(data, mac) or super().authentic(data[:5] + b"\0" + data[6:], mac)


class SamePayloadNotVerified(Stack):
    """Saves the work if nothing has changed, so anyone can keep a stale value alive."""

    def on_pdu(self, payload, trailer):
        return super().on_pdu(payload, trailer) or (payload == self.payload and self.take(payload))


class AnyKey(Stack):
    def authentic(self, data, mac):
        return any(self.mac(self.rx, data, self.key(name)) == mac for name in self.slots)


class EmptySlotKey(Stack):
    """Falls back on a spare slot, which holds zeros."""

    def authentic(self, data, mac):
        return super().authentic(data, mac) or self.mac(self.rx, data, bytes(16)) == mac


class AnyOwnDataId(Stack):
    def authentic(self, data, mac):
        return any(self.mac(self.rx, data, data_id=of.data_id) == mac for of in (self.rx, self.tx))


class NoFreshnessCheck(Stack):
    def candidates(self, low, flag):
        for period in self.periods(flag):
            top = self.last[1] + self.window
            yield from ((period, counter) for counter in range(low, top + 1, self.window)[-3:])
        yield from super().candidates(low, flag)


class EqualCounter(Stack):
    def candidates(self, low, flag):
        yield from super().candidates(low, flag)
        if (self.last[1] % self.window, self.last[0] % self.flags) == (low, flag):
            yield self.last


class LateFrames(Stack):
    """Has a window for frames out of order, as IPsec does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.seen = set()

    def candidates(self, low, flag):
        yield from super().candidates(low, flag)
        late = (self.last[0], self.last[1] - (self.last[1] - low) % self.window)
        if late not in self.seen:
            yield late

    def take(self, payload):
        self.seen.add(self.last)
        self.last = max(self.seen)
        return super().take(payload)


class EarlierPeriod(Stack):
    def candidates(self, low, flag):
        yield from super().candidates(low, flag)
        yield from ((period, low) for period in self.periods(flag) if period < self.last[0])


class OnlyTheLatestPeriod(Stack):
    """Loses the frames that cross a sync, and all frames after a lost sync."""

    def periods(self, flag):
        return [self.period] if self.period % self.flags == flag else []


class NoRollover(Stack):
    def candidates(self, low, flag):
        return (value for value in super().candidates(low, flag) if value[1] < self.window)


class SmallWindow(Stack):
    def candidates(self, low, flag):
        period, last = self.last
        return (v for v in super().candidates(low, flag) if v[0] != period or v[1] - last <= 16)


class WindowOneShort(Stack):
    def candidates(self, low, flag):
        period, last = self.last
        return (v for v in super().candidates(low, flag) if v != (period, last + self.window))


class CounterOfOneByte(Stack):
    """Fine for the first rollovers, until a period has more than 255 frames."""

    def candidates(self, low, flag):
        return ((period, counter % 256) for period, counter in super().candidates(low, flag))


class FreshnessStoredFirst(Stack):
    def on_pdu(self, payload, trailer):
        if super().on_pdu(payload, trailer):
            return True
        if self.period is not None:
            bits = unpack(trailer, self.rx.freshness_bits)[0]
            self.last = next(self.candidates(*divmod(bits, self.flags)), self.last)
        return False


class Failures:
    """Counts the failures in a row."""

    failures = 0

    def on_pdu(self, payload, trailer):
        good = super().on_pdu(payload, trailer)
        self.failures = 0 if good else self.failures + 1
        return good


class LocksUpAfterJunk(Failures, Stack):
    def authentic(self, data, mac):
        return self.failures < 100 and super().authentic(data, mac)


class OpensAfterJunk(Failures, Stack):
    def authentic(self, data, mac):
        return self.failures >= 100 or super().authentic(data, mac)


class OpensAfter255Failures(Failures, Stack):
    def authentic(self, data, mac):
        return self.failures >= 255 or super().authentic(data, mac)


class ForgetsCounterAfterJunk(Failures, Stack):
    """Takes many failures for a loss of step, and starts the period again."""

    def candidates(self, low, flag):
        yield from super().candidates(low, flag)
        if self.failures >= 100:
            yield from ((period, low) for period in self.periods(flag))


class Silence:
    heard = None

    def silent(self):
        return self.heard is not None and time.monotonic() - self.heard > 0.5

    def on_pdu(self, payload, trailer):
        good = super().on_pdu(payload, trailer)
        if good or not self.silent():
            self.heard = time.monotonic()
        return good


class OpensAfterSilence(Silence, Stack):
    def authentic(self, data, mac):
        return self.silent() or super().authentic(data, mac)


class ForgetsCounterAfterSilence(Silence, Stack):
    def candidates(self, low, flag):
        yield from super().candidates(low, flag)
        if self.silent():
            yield from ((period, low) for period in self.periods(flag))


class OpenUntilSync(Stack):
    def on_pdu(self, payload, trailer):
        return self.take(payload) if self.period is None else super().on_pdu(payload, trailer)


class OpenUntilFirstFrame(Stack):
    def authentic(self, data, mac):
        return not self.taken or super().authentic(data, mac)


class OpenForFirstOfPeriod(Stack):
    def authentic(self, data, mac):
        return 0 <= self.last[0] < self.period or super().authentic(data, mac)


class ShortTrailer(Stack):
    """Compares as much of the MAC as has come."""

    missing = 0

    def whole(self, data, frame):
        if frame is not self.rx.frames[-1]:
            return super().whole(data, frame)
        self.missing = max(0, frame["length_bytes"] - len(data))
        return data + bytes(self.missing)

    def same(self, expected, mac):
        return self.missing < len(mac) and expected.startswith(mac[: len(mac) - self.missing])


class ShortPayload(Stack):
    """Fills a short payload up with zeros."""

    def whole(self, data, frame):
        filled = data.ljust(frame["length_bytes"], b"\0")
        return filled if frame is self.rx.frames[0] else super().whole(data, frame)


class EmptyTrailer(Stack):
    """Takes a frame with no trailer at all for an unsecured one."""

    def on_frame(self, can_id, data):
        alone = self.rx.carrier != "companion"
        if can_id == self.rx.frames[-1]["id"] and len(data) == self.rx.payload_bytes * alone:
            return self.take(data if alone else self.waiting)
        return super().on_frame(can_id, data)


class PayloadWithoutTrailer(Stack):
    """Passes a payload on when the next one pushes it out."""

    def on_payload(self, payload):
        if self.waiting is not None:
            self.take(self.waiting)
        return super().on_payload(payload)

    def on_trailer(self, trailer):
        good, self.waiting = super().on_trailer(trailer), None
        return good


class PayloadSwapped(Stack):
    """Verifies the first payload since the last trailer, and passes on the latest."""

    first = None

    def on_payload(self, payload):
        self.first = self.first or payload
        return super().on_payload(payload)

    def on_trailer(self, trailer):
        first, self.first = self.first, None
        return first is not None and self.on_pdu(first, trailer)

    def take(self, payload):
        return super().take(self.waiting)
