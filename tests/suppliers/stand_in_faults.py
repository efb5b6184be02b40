"""Mistakes in the stand-in's sender and sync handling, and the table of all its faults."""

from tests.suppliers import stand_in_receiver_faults  # noqa: F401
from tests.suppliers.stand_in_stack import Stack


class SyncUnauthenticated(Stack):
    def sync_authentic(self, data, mac):
        return True


class SyncMacFirstByteOnly(Stack):
    def sync_authentic(self, data, mac):
        return self.mac(self.sync, data)[0] == mac[0]


class SyncMacMiddleByteIgnored(Stack):
    def sync_authentic(self, data, mac):
        right = self.mac(self.sync, data)
        return right[:1] + right[2:] == mac[:1] + mac[2:]


class SyncUnderAnyKey(Stack):
    def sync_authentic(self, data, mac):
        return any(self.mac(self.sync, data, self.key(name)) == mac for name in self.slots)


class SyncShort(Stack):
    """Compares as much of the MAC as has come."""

    def on_sync(self, data):
        size = (self.sync.trip_bits + self.sync.reset_bits) // 8
        right = data[:size] + self.mac(self.sync, data[:size])
        return super().on_sync(data + right[len(data) :] if len(data) >= size else data)


class FirstSyncUnauthenticated(Stack):
    def sync_authentic(self, data, mac):
        return self.period is None or super().sync_authentic(data, mac)


class NewTripUnauthenticated(Stack):
    def sync_authentic(self, data, mac):
        later = self.trip(int.from_bytes(data)) > self.memory.get("trip", 0)
        return later or super().sync_authentic(data, mac)


class TripStoredBeforeVerifying(Stack):
    """One forged sync then keeps it from starting ever again."""

    def sync_authentic(self, data, mac):
        if self.period is not None and (trip := self.trip(int.from_bytes(data))) > self.memory["trip"]:
            self.memory["trip"] = trip
        return super().sync_authentic(data, mac)

    def enter(self, period):
        if self.period is None:
            super().enter(period)
        else:
            self.store(max(self.trip(period), self.memory["trip"]))
            self.period, self.sent = period, 0


class OldSync(Stack):
    def sync_fresh(self, period):
        return super().sync_fresh(period) if self.period is None else period != self.period


class OldSyncOfThisTrip(Stack):
    def sync_fresh(self, period):
        return period != self.period and self.trip(period) >= self.memory.get("trip", 0)


class RepeatedSyncResetsReceiver(Stack):
    def sync_fresh(self, period):
        if period == self.period:
            self.last = (period, 0)
        return super().sync_fresh(period)


class RepeatedSyncResetsSender(Stack):
    def sync_fresh(self, period):
        if period == self.period:
            self.sent = 0
        return super().sync_fresh(period)


class NewTripNeedsHigherReset(Stack):
    def sync_fresh(self, period):
        resets = 1 << self.sync.reset_bits
        return super().sync_fresh(period) and (self.period is None or period % resets > self.period % resets)


class MissedSyncsLockUp(Stack):
    """Takes a sync of this trip only if it is at most two ahead."""

    def sync_fresh(self, period):
        far = (
            self.period is not None
            and self.trip(period) == self.trip(self.period)
            and period > self.period + 2
        )
        return not far and super().sync_fresh(period)


class TripForgotten(Stack):
    def __init__(self, tables, she):
        she.memory.pop("trip", None)
        super().__init__(tables, she)


class TripStoredOnlyAtStart(Stack):
    def store(self, trip):
        if self.period is None:
            super().store(trip)
        else:
            self.memory.update(trip=trip)  # reaches RAM alone


class KeysForgotten(Stack):
    def __init__(self, tables, she):
        if "trip" in she.memory:
            she.memory.clear()
        super().__init__(tables, she)


class SendsBeforeSync(Stack):
    """Starts from the stored trip, with a reset counter of 1."""

    def next_frames(self, payload):
        if self.period is None and "trip" in self.memory:
            self.sent += 1
            return self.secure(payload, self.memory["trip"] << self.sync.reset_bits | 1, self.sent)
        return super().next_frames(payload)


class OwnCounterRepeats(Stack):
    """A race between two tasks, now and then."""

    calls = 0

    def next_frames(self, payload):
        self.calls += 1
        if self.calls % 100 == 0 and self.sent:
            self.sent -= 1
        return super().next_frames(payload)


class OwnCounterWraps(Stack):
    """Keeps only the bits that it sends."""

    def secure(self, payload, period, counter):
        return super().secure(payload, period, counter % self.window)


class OwnMacSometimesWrong(Stack):
    calls = 0

    def mac(self, of, data, key=None, data_id=None):
        self.calls += of is self.tx
        return super().mac(of, data + b"\0" * (of is self.tx and self.calls % 200 == 0), key, data_id)


class OwnTrailerSometimesMissing(Stack):
    def secure(self, payload, period, counter):
        frames = super().secure(payload, period, counter)
        return frames if counter % 20 else [(frames[0][0], payload)]


FAULTS = {fault.__name__: fault for fault in Stack.__subclasses__()}
