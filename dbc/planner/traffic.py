"""What goes over a bus and how often, before and after securing it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dbc.frames import BIT_RATE_SWITCH, J1939_EVERYONE, segments, with_flag, worst_case_bits
from dbc.message import Message, Secured, blocks
from dbc.model import Bus, Vehicle
from dbc.pacing import UNPACED, separation_s
from dbc.timings import SEGMENT_POLL_S
from dbc.transport import BAM_GAP_S, ends_of, is_transport

SYNC_BYTES = 8


class Stream(NamedTuple):
    name: str
    frames: tuple[tuple[int, int, int], ...]  # id, length, flags
    period_s: float | None
    segmented: bool = False
    has_deadline: bool = True
    pauses_s: float = 0  # that its protocol demands between its frames

    def seconds(self, bus: Bus) -> float:
        return sum(frame_seconds(bus, *frame) for frame in self.frames)

    def load_percent(self, bus: Bus) -> float | None:
        return self.period_s and load_percent(self.seconds(bus), self.period_s)


def frame_seconds(bus: Bus, can_id: int, length: int, flags: int) -> float:
    data_bitrate = bus.data_bitrate if flags & BIT_RATE_SWITCH else None
    return worst_case_bits(can_id, length, bool(flags)).seconds(bus.bitrate, data_bitrate)


def load_percent(busy_s: float, period_s: float) -> float:
    return 100 * busy_s / period_s


def total_load_percent(bus: Bus, streams: Iterable[Stream]) -> float:
    """Of the streams whose rate is known."""
    return sum(stream.load_percent(bus) or 0 for stream in streams)


def message_stream(message: Message, *, secured: bool = True) -> Stream:
    frames = message.frames() if secured else Message.frames(message)
    segmented = message.segmented if secured and isinstance(message, Secured) else len(frames) > 1
    announced = len(frames) > 1 and is_transport(frames[0][0]) and ends_of(message.id)[1] == J1939_EVERYONE
    pauses_s = BAM_GAP_S * (len(frames) - 1) if announced else 0
    if secured and isinstance(message, Secured) and message.pacing != UNPACED:
        pauses_s = _pacing_s(message)
    return Stream(
        message.name,
        tuple(frames),
        message.cycle_ms and message.cycle_ms / 1000 / _frames_per_cycle(message),
        segmented,
        pauses_s=pauses_s,
    )


def streams(vehicle: Vehicle, bus: Bus, *, secured: bool = True) -> list[Stream]:
    framed = (message for message in bus.messages.values() if not message.within)
    return [
        *(message_stream(each, secured=secured) for each in framed),
        *background(vehicle, bus, secured=secured),
    ]


def _frames_per_cycle(message: Message) -> float:
    """A container's cycle is that of its fastest PDU, and its other PDUs may take frames too."""
    container, drawn_ms = message.container, message.definition.cycle_ms
    if container and drawn_ms and message.cycle_ms == drawn_ms:
        return max(container.frames_per_s * drawn_ms / 1000, 1)
    return 1


def background(vehicle: Vehicle, bus: Bus, *, secured: bool = True) -> Iterator[Stream]:
    """Frames that the DBC does not know, syncs and time frames."""
    for frame in bus.other_traffic:
        frames = ((with_flag(frame.id), frame.length_bytes, _flags(bus, frame.fd or frame.length_bytes > 8)),)
        yield Stream(
            f"id {frame.id:#x}", frames, frame.cycle_ms and frame.cycle_ms / 1000, has_deadline=False
        )
    if not secured:
        return
    if (sync := bus.sync) and not any(m.id == sync.id and m.cycle_ms for m in bus.messages.values()):
        yield Stream(
            "static sync", ((sync.id, sync.length, _flags(bus, sync.length > 8)),), sync.period_ms / 1000
        )
    yield from _time_streams(vehicle, bus)


def _pacing_s(message: Secured) -> float:
    """What a small receiver adds: a pause after each segment, and a wait after each block."""
    count = len(segments(message.layout.pdu_bytes, message.bus_is_fd))
    pause_s = separation_s(message.pacing.stmin)
    pauses_s = max(count - 2, 0) * (pause_s + SEGMENT_POLL_S) if pause_s else 0
    return pauses_s + blocks(count, message.block_frames) * SEGMENT_POLL_S


def _time_streams(vehicle: Vehicle, bus: Bus) -> Iterator[Stream]:
    """Each period has a beacon of two frames and a sync, and each second a sign that senders are awake."""
    for domain in vehicle.domains:
        can_id = bus.time_ids.get((domain.bus, domain.timekeepers[0]))
        if can_id is not None:
            period_s = vehicle.key_service.sync_period_ms / 1000
            yield Stream(f"time of {domain.bus}", ((can_id, SYNC_BYTES, 0),) * 3, period_s)
        if can_id is not None and domain.bus == bus.name:
            yield Stream("awake", ((can_id, 1, 0),), 1, has_deadline=False)


def _flags(bus: Bus, fd: bool) -> int:
    return bus.fd_flags if fd else 0
