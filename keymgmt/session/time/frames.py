"""The time frames, byte by byte. Each fits a classic frame, and begins with four bits that give its kind."""

from enum import IntEnum
from hmac import compare_digest
from typing import NamedTuple

from keymgmt.hsm import Key
from keymgmt.session.derivation import name_code

FRAME_BYTES = 8
NONCE_BYTES = 15
RANDOM_BYTES = 8  # of a run
LAST_PERIOD = 0xFFFF_FFFF
FIRST_FLOOR_BELOW = 2  # how far below the period the floor of a node that is new to a run may lie

_FLOORS = (0, 1, -FIRST_FLOOR_BELOW)  # above the beacon's period, by an answer's four bits
_BODY_BITS = 60
_BODY_MASK = (1 << _BODY_BITS) - 1
_SYNC_PERIOD_MASK = 0xFFF


class TimeKind(IntEnum):
    REQUEST_HEAD = 1
    REQUEST_TAIL = 2
    WAKING_TAIL = 3  # of a request from a node that has just started, or whose program has woken it
    AWAKE = 4
    BEACON_HEAD = 5
    BEACON_TAIL = 6
    RETIRING_TAIL = 7  # of a beacon for a run that is served only until the switch
    ANSWER = 8
    SYNC = 9
    SWITCHED_SYNC = 10  # senders are to use this run


AWAKE = bytes([TimeKind.AWAKE << 4])
BEACON_TAILS = (TimeKind.BEACON_TAIL, TimeKind.RETIRING_TAIL)
SYNCS = (TimeKind.SYNC, TimeKind.SWITCHED_SYNC)


class RunId(NamedTuple):
    bus: str
    timekeeper: str
    random: bytes

    @property
    def code(self) -> bytes:
        """As every MAC and every working key covers it."""
        return name_code(self.bus) + name_code(self.timekeeper) + self.random


class Beacon(NamedTuple):
    run: RunId
    period: int
    retiring: bool

    @property
    def kind(self) -> TimeKind:
        return TimeKind.RETIRING_TAIL if self.retiring else TimeKind.BEACON_TAIL


def kind_of(frame: bytes) -> int | None:
    return frame[0] >> 4 if len(frame) == FRAME_BYTES or frame == AWAKE else None


def is_well_formed(frame: bytes) -> bool:
    return frame == AWAKE or kind_of(frame) in {*TimeKind} - {TimeKind.AWAKE}


def request_frames(nonce: bytes, *, waking: bool) -> tuple[bytes, bytes]:
    head, tail = divmod(int.from_bytes(nonce), 1 << _BODY_BITS)
    return _frame(TimeKind.REQUEST_HEAD, head), _frame(
        TimeKind.WAKING_TAIL if waking else TimeKind.REQUEST_TAIL, tail
    )


def read_request(head: bytes, tail: bytes) -> bytes:
    return ((_body(head) << _BODY_BITS) | _body(tail)).to_bytes(NONCE_BYTES)


def beacon_frames(sync_key: Key, beacon: Beacon) -> tuple[bytes, bytes]:
    """Its short MAC only keeps junk from prompting requests. A beacon is no evidence of the time."""
    head, last_bits = divmod(int.from_bytes(beacon.run.random), 16)
    period = beacon.period.to_bytes(4)
    mac = sync_key.cmac(bytes([beacon.kind]) + beacon.run.code + period)
    return _frame(TimeKind.BEACON_HEAD, head), bytes([(beacon.kind << 4) | last_bits]) + period + mac[:3]


def unchecked_beacon(bus: str, timekeeper: str, head: bytes, tail: bytes) -> Beacon:
    random = ((_body(head) << 4) | (tail[0] & 0xF)).to_bytes(RANDOM_BYTES)
    retiring = kind_of(tail) == TimeKind.RETIRING_TAIL
    return Beacon(RunId(bus, timekeeper, random), int.from_bytes(tail[1:5]), retiring)


def read_beacon(sync_key: Key, bus: str, timekeeper: str, head: bytes, tail: bytes) -> Beacon | None:
    beacon = unchecked_beacon(bus, timekeeper, head, tail)
    return beacon if compare_digest(beacon_frames(sync_key, beacon)[1], tail) else None


def answer_frame(pair_key: Key, beacon: Beacon, floor: int, node: str, nonce: bytes) -> bytes:
    first = bytes([(TimeKind.ANSWER << 4) | _FLOORS.index(floor - beacon.period)])
    told = bytes([beacon.kind]) + beacon.run.code + beacon.period.to_bytes(4)
    return first + pair_key.cmac(first + told + name_code(node) + nonce)[:7]


def read_answer(pair_key: Key, beacon: Beacon, node: str, nonce: bytes, frame: bytes) -> int | None:
    """The floor, if this answers that node's nonce."""
    floor = beacon.period + _FLOORS[(frame[0] & 0xF) % len(_FLOORS)]
    return (
        max(floor, 0) if compare_digest(answer_frame(pair_key, beacon, floor, node, nonce), frame) else None
    )


def sync_frame(sync_key: Key, run: RunId, period: int, *, switched: bool) -> bytes:
    kind = TimeKind.SWITCHED_SYNC if switched else TimeKind.SYNC
    mac = sync_key.cmac(bytes([kind]) + run.code + period.to_bytes(4))
    return ((kind << 12) | (period & _SYNC_PERIOD_MASK)).to_bytes(2) + mac[:6]


def read_sync(sync_key: Key, run: RunId, known_period: int, frame: bytes) -> int | None:
    """The period of an authentic sync that is not behind the known one."""
    period = known_period + ((int.from_bytes(frame[:2]) - known_period) & _SYNC_PERIOD_MASK)
    if period > LAST_PERIOD:
        return None
    expected = sync_frame(sync_key, run, period, switched=kind_of(frame) == TimeKind.SWITCHED_SYNC)
    return period if compare_digest(expected, frame) else None


def _frame(kind: TimeKind, body: int) -> bytes:
    return ((kind << _BODY_BITS) | body).to_bytes(FRAME_BYTES)


def _body(frame: bytes) -> int:
    return int.from_bytes(frame) & _BODY_MASK
