"""A node's reports of what it has rejected, and the service's receipts. docs/protocol.md has the bytes.

- A report is repeated, unchanged, until its receipt comes. What happens meanwhile is counted for the next.
- After each one the node stays quiet for so long that all nodes together take a fixed share of the bus.
"""

import math
import struct
from collections import Counter
from collections.abc import Sequence
from hmac import compare_digest
from typing import NamedTuple

from dbc.frames import segments, worst_case_bits
from dbc.message import blocks
from dbc.model import SERVICE, Bus, Role
from dbc.timings import LEAST_REPORT_SPACING_S, REPORT_GATHER_S
from keymgmt.events import Event
from keymgmt.hsm import Key
from keymgmt.session import messages
from keymgmt.session.messages import TAG_BYTES, Kind

# By their numbers on the wire. A C node's events are in the same order.
REASONS = (
    *("other", "bad_mac", "replay", "late", "bad_length", "no_trailer", "no_payload", "bad_transfer"),
    *("wrong_frame_type", "other_source", "no_key", "no_sync", "own_id", "bad_sync", "foreign_sync"),
    *("reordered", "resync", "bad_link", "unavailable", "unverified"),
    *("logged_in", "logged_out", "login_refused", "request_refused"),  # only a gateway has these
)
MAX_ENTRIES = 7  # which fill a C node's buffer
BUS_SHARE = 0.008

_REASON_OF_KIND = {
    "own_id": "own_id",
    "sync_rejected": "bad_sync",
    "foreign_sync": "foreign_sync",
    **{kind: kind for kind in REASONS[REASONS.index("unverified") :]},
}
_OBSERVED_ENTRIES = 3  # so that messages in observe mode leave room for attacks on the others
_SEQUENCE = struct.Struct(">I")
_ENTRY = struct.Struct(">BIBI")  # bus, id, reason, count
_MOST_COUNT = 0xFFFF_FFFF
_RECEIPT_TAG_BYTES = 5  # so that a receipt is one classic frame


class Subject(NamedTuple):
    bus: int  # its place among the node's buses
    can_id: int  # of the message; 0 for time frames
    reason: int


OTHERS = Subject(0, 0, 0)  # whatever finds no room
OTHERS_OBSERVED = Subject(0xFF, 0, REASONS.index("unverified"))


class Reporter:
    """Call `due_report` at `deadline`."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._counts: Counter[Subject] = Counter()
        self._unreceipted: Counter[Subject] = Counter()
        self._sequence = 0
        self._quiet_until = -math.inf

    @property
    def deadline(self) -> float:
        return self._quiet_until if self._counts else math.inf

    def note(self, subject: Subject, now: float, count: int = 1) -> None:
        if not self._counts:
            self._quiet_until = max(self._quiet_until, now + REPORT_GATHER_S)
        is_observed = subject.reason == OTHERS_OBSERVED.reason
        if is_observed and subject not in self._counts and len(self._counts) >= _OBSERVED_ENTRIES:
            subject = OTHERS_OBSERVED
        if subject not in self._counts and len(self._counts) >= MAX_ENTRIES - (OTHERS not in self._counts):
            if is_observed:  # or it would pass for an attack
                return
            subject = OTHERS
        self._counts[subject] = min(self._counts[subject] + count, _MOST_COUNT)

    def postpone(self, now: float) -> None:
        self._quiet_until = now + REPORT_GATHER_S

    def due_report(self, join_key: Key, now: float) -> bytes:
        if not self._unreceipted:
            self._unreceipted, self._sequence = self._counts.copy(), self._sequence + 1
        self._quiet_until = now + spacing_s(self._role, len(self._unreceipted))
        entries = b"".join(_ENTRY.pack(*subject, count) for subject, count in self._unreceipted.items())
        return messages.seal(join_key, Kind.REPORT, _SEQUENCE.pack(self._sequence) + entries)

    def hear_receipt(self, join_key: Key, message: bytes) -> bool:
        if not compare_digest(message, receipt(join_key, self._sequence)):
            return False
        self._counts -= self._unreceipted
        self._unreceipted = Counter()
        return True


def subject_of(role: Role, event: Event) -> Subject | None:
    """None for an event that is not reported. Key messages are not, since ordinary joins spoil some."""
    reason = event.reason if event.kind == "rejected" else _REASON_OF_KIND.get(event.kind)
    if reason not in REASONS or (event.kind, event.reason) == ("sync_rejected", "resync"):
        return None
    for number, bus in enumerate(role.buses):
        if bus.name == event.bus:
            return Subject(
                number, bus.messages[event.message].id if event.message else 0, REASONS.index(reason)
            )
    return OTHERS


def has_report_length(message: bytes) -> bool:
    entries, rest = divmod(len(message) - _report_bytes(0), _ENTRY.size)
    return 0 < entries <= MAX_ENTRIES and not rest


def read_report(join_key: Key, message: bytes) -> tuple[int, Sequence[tuple[Subject, int]]] | None:
    """Its sequence number and its counts, if it is authentic."""
    body = messages.unseal(join_key, message) if has_report_length(message) else None
    if body is None:
        return None
    rows = _ENTRY.iter_unpack(body[_SEQUENCE.size :])
    return _SEQUENCE.unpack_from(body)[0], [(Subject(*subject), count) for *subject, count in rows]


def receipt(join_key: Key, sequence: int) -> bytes:
    head = messages.plain(Kind.RECEIPT)
    return head + join_key.cmac(head + _SEQUENCE.pack(sequence))[:_RECEIPT_TAG_BYTES]


def spacing_s(role: Role, entries: int) -> float:
    """In whole milliseconds. It may report on any of its buses, so the most crowded one counts."""
    buses = (bus for bus in role.buses if role.name in bus.key_ids)
    busy_s = max(_exchange_s(bus, role.name, entries) * len(bus.key_ids) for bus in buses)
    return max(LEAST_REPORT_SPACING_S, math.ceil(1000 * busy_s / BUS_SHARE) / 1000)


def _exchange_s(bus: Bus, node: str, entries: int) -> float:
    """How long a report takes the bus, with its flow control and its receipt."""
    up, down = bus.key_ids[node]
    sizes = segments(_report_bytes(entries), bus.fd)
    answers = 1 + blocks(len(sizes), bus.key_pacing(SERVICE).block_frames or 1)
    frames = [(up, size) for size in sizes] + [(down, 8)] * answers
    data_bitrate = bus.data_bitrate if bus.brs else None
    return sum(worst_case_bits(*frame, bus.fd).seconds(bus.bitrate, data_bitrate) for frame in frames)


def _report_bytes(entries: int) -> int:
    return 2 + _SEQUENCE.size + entries * _ENTRY.size + TAG_BYTES
