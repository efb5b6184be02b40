"""What Python and the pump tell each other. `c/pump.h` has the same numbers, and reads fields by name."""

from enum import IntEnum, auto
from typing import NamedTuple


class Outcome(IntEnum):
    """What has become of a frame. These are also the first columns of each row of counts."""

    CARRIED = 0  # sent, verified, or read from a link
    UNVERIFIED = auto()  # delivered or sent so, in observe mode
    OVERFLOWS = auto()
    BAD_MAC = auto()
    REPLAY = auto()
    REORDERED = auto()
    LATE = auto()
    BAD_LINK = auto()
    BAD_LENGTH = auto()
    NO_TRAILER = auto()
    NO_PAYLOAD = auto()
    WRONG_FRAME_TYPE = auto()
    NO_KEY = auto()
    NO_SYNC = auto()
    UNAVAILABLE = auto()
    COUNTER_SPENT = auto()
    LINK_DOWN = auto()
    BUS_OFF = auto()
    UNFIT = auto()
    QUEUE_FULL = auto()
    TOO_OLD = auto()
    RATE_LIMIT = auto()
    OTHER_MESSAGE = auto()
    OTHER_DESTINATION = auto()
    OWN_ID = auto()
    RESYNC = auto()

    @property
    def reason(self) -> str:
        return self.name.lower()


LATENCY_NS = len(Outcome)  # the column that sums a route's latencies
FIRST_BUCKET = LATENCY_NS + 1  # and those that count them


class BacklogItem(IntEnum):
    """What the pump hands to Python."""

    FRAME = 0  # on a link
    HOP = auto()  # data for one of Python's hops
    RECEIVE = auto()  # a frame for an end that is diverted
    SEND = auto()  # a payload for one
    NEWS = auto()  # something was rejected or dropped
    LOST = auto()  # a link, with the errno in place of an id


class Shape(NamedTuple):
    """What never changes about an end."""

    link: int
    carrier: int
    companion_id: int | None
    dbc_length: int
    flags: int
    fd_flags: int
    data_id: int
    length: int
    least_length: int
    area_offset: int
    area_length: int | None
    link_bits: int
    link_position: int
    mac_bits: int
    freshness_bits: int
    header_bytes: int
    dynamic: bool
    addressed: bool


class Standing:
    """What may change about an end. It holds keys, and so is no tuple, which would print them."""

    def __init__(
        self, end: int, lacking: Outcome, unbroken_s: float, *, observe: bool, listening: bool, diverted: bool
    ) -> None:
        self.end, self.lacking, self.unbroken_s = end, lacking, unbroken_s
        self.observe, self.listening, self.diverted = observe, listening, diverted
        self.keys: list[bytes] = []
        self.counters: tuple[object, ...] = ()  # one for each key


class HopKind(IntEnum):
    RELAY = 0  # to the link `target`, as it is
    SECURE = auto()  # through the end `subject`
    PYTHON = auto()  # to the handler `subject`
    PYTHON_LAST = auto()  # the same, once nothing else waits for Python
    COUNT = auto()


class PumpHop(NamedTuple):
    """One way out. Most fields mean what they do in `gateway.routing.table.Hop`."""

    kind: HopKind
    row: int
    target: int | None = None
    subject: int = 0
    resigns: bool = False  # it takes only a verified payload
    value: int = 0  # a pattern takes the ids that have this value under the mask
    mask: int = 0
    destination: int | None = None
    rate_hz: float = 0.0
    burst: float = 0.0
    far_id: int = 0
    kept_bits: int = 0
    keeps_flags: bool = False
    far_flags: int = 0
    long_flags: int = 0  # for a frame that is too long for classic CAN and has none
    checks_name: bool = False  # the new id must be `far_message`'s, or for a pattern not `reserved`
    far_message: int | None = None
    lengths: tuple[int, ...] | None = None
    payload_start: int = 0
    payload_end: int = 0
    pad_to: int = 0


class Match(IntEnum):
    ID = 1
    ANY_DESTINATION = auto()
    PGN = auto()


class PumpUse(IntEnum):
    """What becomes of a frame once its own hops have had it."""

    PATTERNS = 0
    NOTHING = auto()
    PYTHON = auto()
    GUARD = auto()  # J1939: Python sees it before any hop does
    OWN_ID_IN_PYTHON = auto()
    RECEIVE = auto()
    OWN_ID = auto()
    LOOKALIKE = auto()


class PumpEntry(NamedTuple):
    """What an id on one link is for."""

    link: int
    match: Match
    value: int
    use: PumpUse
    hops: range = range(0)
    end: int | None = None
    message: int | None = None  # any number that only this message of the bus has
    reserved: bool = False  # no pattern may send under it
    patient: bool = False  # it may wait in the queue as long as ISO-TP lets it
    segments: bool = False  # of transfers
    companion_id: int | None = None


class PumpBus(NamedTuple):
    patterns: range
    middle: bool = False


class PumpTable(NamedTuple):
    """Each range selects from `hops`."""

    row_count: int
    hops: list[PumpHop]
    entries: list[PumpEntry]
    exits: list[range]  # by end
    buses: list[PumpBus]  # by link
    latency_limits: list[float]
    transfer_ids: list[tuple[int, int]]  # a value and a mask, for the ids that have no entry
