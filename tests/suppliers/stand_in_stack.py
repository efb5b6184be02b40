"""The stand-in's SecOC, as a kit's SPECIFICATION.md has it. Each step is a method, for a fault to replace."""

import hmac
from types import SimpleNamespace

from tests.suppliers.stand_in_she import cmac


def pack(*fields):
    """Pairs of value and width, from the highest bit on, filled up with zeros."""
    number = width = 0
    for value, bits in fields:
        number, width = number << bits | value % (1 << bits), width + bits
    return (number << -width % 8).to_bytes((width + 7) // 8)


def unpack(data, *widths):
    number, left = int.from_bytes(data), 8 * len(data)
    return [number >> (left := left - bits) & (1 << bits) - 1 for bits in widths]


class Stack:
    """Receives one message and sends one. `tables` is the kit's secoc.json."""

    def __init__(self, tables, she, receives="Request", sends="Status"):
        messages = {message["name"]: SimpleNamespace(**message) for message in tables["messages"]}
        self.rx, self.tx = messages[receives], messages[sends]
        self.sync = SimpleNamespace(**tables["buses"][0]["sync"])
        self.slots = {key["name"]: key["slot"] for key in tables["keys"]}
        self.she, self.memory = she, she.memory
        self.flags = 1 << self.sync.flag_bits
        self.window = 1 << self.rx.freshness_bits - self.sync.flag_bits
        self.period = None
        self.sent = 0
        self.last = (-1, 0)
        self.waiting = None
        self.payload, self.taken = None, 0

    def key(self, name):
        return self.she.mac_key(self.slots[name])

    def mac(self, of, data, key=None, data_id=None):
        data_id = of.data_id if data_id is None else data_id
        whole = cmac(key or self.key(of.key), data_id.to_bytes(2) + data)
        return pack((int.from_bytes(whole) >> 128 - of.mac_bits, of.mac_bits))

    def freshness(self, period, counter):
        sync = self.sync
        return pack(
            (period, sync.trip_bits + sync.reset_bits), (counter, sync.counter_bits), (period, sync.flag_bits)
        )

    def trip(self, period):
        return period >> self.sync.reset_bits

    def on_frame(self, can_id, data):
        """True if the frame brought a sync or a payload that counts."""
        if not all(map(self.key, self.slots)):
            return False
        if can_id == self.sync.id:
            return self.on_sync(data)
        frame = next((frame for frame in self.rx.frames if frame["id"] == can_id), None)
        if frame is None or (data := self.whole(data, frame)) is None:
            return False
        size = self.rx.payload_bytes
        if self.rx.carrier != "companion":
            return self.on_pdu(data[:size], data[size:])
        return self.on_payload(data[:size]) if frame is self.rx.frames[0] else self.on_trailer(data)

    def whole(self, data, frame):
        return data if len(data) >= frame["length_bytes"] else None

    def on_payload(self, payload):
        self.waiting = payload
        return False

    def on_trailer(self, trailer):
        return self.waiting is not None and self.on_pdu(self.waiting, trailer)

    def on_pdu(self, payload, trailer):
        if self.period is None:
            return False
        bits, mac = unpack(trailer, self.rx.freshness_bits, self.rx.mac_bits)
        for value in self.candidates(*divmod(bits, self.flags)):
            if self.authentic(payload + self.freshness(*value), pack((mac, self.rx.mac_bits))):
                self.last = value
                return self.take(payload)
        return False

    def periods(self, flag):
        near = (self.period + d for d in (0, -1, 1, -2, 2))
        return [period for period in near if period >= 0 and period % self.flags == flag]

    def candidates(self, low, flag):
        last_period, last = self.last
        for period in self.periods(flag):
            if period == last_period:
                yield period, last + 1 + (low - last - 1) % self.window
            elif period > last_period:
                yield period, low

    def authentic(self, data, mac):
        return self.same(self.mac(self.rx, data), mac)

    def same(self, expected, mac):
        return hmac.compare_digest(expected, mac)

    def take(self, payload):
        self.payload = payload
        self.taken += 1
        return True

    def on_sync(self, data):
        if len(data) < self.sync.length_bytes:
            return False
        bits = self.sync.trip_bits + self.sync.reset_bits
        period, mac = unpack(data, bits, self.sync.mac_bits)
        good = self.sync_authentic(pack((period, bits)), pack((mac, self.sync.mac_bits)))
        if good := good and self.sync_fresh(period):
            self.enter(period)
        return good

    def sync_authentic(self, data, mac):
        return hmac.compare_digest(self.mac(self.sync, data), mac)

    def sync_fresh(self, period):
        return (
            self.trip(period) >= self.memory.get("trip", 0) if self.period is None else period > self.period
        )

    def enter(self, period):
        if self.trip(period) != self.memory.get("trip"):
            self.store(self.trip(period))
        self.period, self.sent = period, 0

    def store(self, trip):
        self.memory["trip"] = trip

    def next_frames(self, payload):
        if self.period is None or self.sent + 1 >> self.sync.counter_bits:
            return []
        self.sent += 1
        return self.secure(payload, self.period, self.sent)

    def secure(self, payload, period, counter):
        """Pairs of id and data."""
        tx = self.tx
        mac = unpack(self.mac(tx, payload + self.freshness(period, counter)), tx.mac_bits)[0]
        trailer = pack((counter * self.flags + period % self.flags, tx.freshness_bits), (mac, tx.mac_bits))
        parts = [payload, trailer] if tx.carrier == "companion" else [payload + trailer]
        return [
            (frame["id"], part.ljust(frame["length_bytes"], b"\0"))
            for frame, part in zip(tx.frames, parts, strict=True)
        ]
