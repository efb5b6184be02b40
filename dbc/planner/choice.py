"""Choose each message's carrier and tag length: the weakest as strong as the bus allows, then the rest.

The aim is NIST's 64 bits. Bytes that would be CAN FD padding go to the tag for nothing. ISO-TP is
used only where no frame can hold the payload, since it hides the message from every other listener.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from dbc.config.ids import IdSpace
from dbc.errors import some
from dbc.frames import FD_LENGTHS, with_flag
from dbc.message import Message, Secured
from dbc.model import Bus, Vehicle
from dbc.planner.assessment import late
from dbc.planner.traffic import Stream, background, message_stream, streams, total_load_percent

AIM_BITS = 64
_DATA_BITRATES = (2_000_000, 5_000_000, 8_000_000)


class Chooser:
    """`open_names` are the messages whose format is ours to choose."""

    def __init__(self, vehicle: Vehicle, bus: Bus, open_names: Iterable[str], least_bits: int) -> None:
        self._vehicle, self._bus, self._open, self._least_bits = vehicle, bus, set(open_names), least_bits
        taken = bus.security_ids.keys() | {m.id for m in bus.messages.values()}
        self._ids = IdSpace(taken | {with_flag(frame.id) for frame in bus.other_traffic})
        self._options = {m.name: list(self._formats(m)) for m in bus.secured if m.name in self._open}
        self._background = list(background(vehicle, bus))
        self._tiers = sorted({least_bits, *range(AIM_BITS, least_bits, -8)}, reverse=True)
        # On a bus that misses deadlines unsecured, we only keep those that the floor would keep.
        self._excused: set[str] = set()
        if late(bus, streams(vehicle, bus, secured=False)):
            self._excused = set(late(bus, self._traffic(self._at(least_bits))))

    def choose(self) -> tuple[dict[str, Secured], bool]:
        """The formats, and whether they fit. If not, they are the cheapest that the floor allows."""
        stronger = None
        for bits in self._tiers:
            chosen = self._at(bits)
            if self._fits(chosen):
                return self._upgrade(chosen, stronger or chosen), True
            stronger = chosen
        return chosen, False

    def advice(self) -> list[str]:
        """What would make the bus fit."""
        bus, floor = self._bus, self._at(self._least_bits)
        before = streams(self._vehicle, bus, secured=False)
        hints = []
        switching = not bus.fd or any(message.brs for message in bus.messages.values())
        for rate in (rate for rate in _DATA_BITRATES if switching and rate > (bus.data_bitrate or 0)):
            messages = {
                name: replace(m, bus_is_fd=True) if isinstance(m, Secured) else m
                for name, m in bus.messages.items()
            }
            faster = replace(bus, data_bitrate=rate, messages=messages)
            if Chooser(self._vehicle, faster, self._open, self._least_bits).choose()[1]:
                kind = "a faster data phase" if bus.fd else "CAN FD"
                hints.append(f"{bus.name} would fit with {kind}: --fd --data-bitrate {rate}")
                break
        costliest = sorted(floor, key=lambda name: self._plain_load(floor[name]) - self._load(floor[name]))
        count = bisect_left(range(len(costliest) + 1), True, key=lambda n: self._fits(floor, costliest[:n]))
        if count <= len(costliest):
            hints.append(f"{bus.name} would fit with --except for {some(costliest[:count], 30)}")
        elif (load := total_load_percent(bus, before)) > bus.max_load_percent:
            hints.append(
                f"{bus.name} misses its budget unsecured too ({load:.1f}% load); "
                "check --bitrate, or whether the DBC holds several buses"
            )
        return hints or [f"{bus.name} has no room even for the sync; raise --bitrate or --max-load"]

    def _formats(self, message: Secured) -> Iterator[Secured]:
        length, room = message.layout.length, 64 if self._bus.fd else 8
        sizes = [size for size in FD_LENGTHS if size <= room]
        trailers = [("append", size - length) for size in sizes] + [("companion", size) for size in sizes]
        companion_id = None
        if length > room or self._least_bits > 8 * (room - 1):
            mac_bits = max(AIM_BITS, self._least_bits)
            yield replace(
                message, carrier="isotp", layout=replace(message.layout, mac_bits=mac_bits, freshness_bits=16)
            )
            return
        for carrier, size in trailers:
            freshness = 1 if size < 10 else min(8, max(2, size - 16))
            mac_bits = min(128, 8 * (size - freshness))
            if mac_bits >= self._least_bits:
                if carrier == "companion" and companion_id is None:
                    companion_id = message.companion_id or self._ids.after(
                        message.id, message.definition.marked_j1939 or message.by_pgn
                    )
                layout = replace(message.layout, mac_bits=mac_bits, freshness_bits=8 * freshness)
                yield replace(
                    message, carrier=carrier, layout=layout, companion_id=companion_id, flow_control_id=None
                )

    def _at(self, bits: int) -> dict[str, Secured]:
        """For each message the cheapest format with so many bits, or with as many as it can have."""
        chosen = {}
        for name, options in self._options.items():
            wanted = min(bits, max(option.layout.mac_bits for option in options))
            enough = (option for option in options if option.layout.mac_bits >= wanted)
            chosen[name] = min(enough, key=lambda option: message_stream(option).seconds(self._bus))
        return chosen

    def _upgrade(self, chosen: dict[str, Secured], stronger: dict[str, Secured]) -> dict[str, Secured]:
        """As many as fit, the cheapest first. One with no known rate is never taken as free."""
        names = [name for name in chosen if stronger[name] is not chosen[name] and chosen[name].cycle_ms]
        names.sort(key=lambda name: self._load(stronger[name]) - self._load(chosen[name]))

        def upgraded(count: int) -> dict[str, Secured]:
            return chosen | {name: stronger[name] for name in names[:count]}

        return upgraded(
            bisect_left(range(1, len(names) + 1), True, key=lambda n: not self._fits(upgraded(n)))
        )

    def _fits(self, chosen: Mapping[str, Message], left_out: Sequence[str] = ()) -> bool:
        bus, traffic = self._bus, self._traffic(chosen, left_out)
        return (
            total_load_percent(bus, traffic) <= bus.max_load_percent
            and set(late(bus, traffic)) <= self._excused
        )

    def _traffic(self, chosen: Mapping[str, Message], left_out: Sequence[str] = ()) -> list[Stream]:
        plain, messages = set(left_out), {**self._bus.messages, **chosen}
        return [
            message_stream(m, secured=name not in plain) for name, m in messages.items()
        ] + self._background

    def _load(self, message: Message) -> float:
        return message_stream(message).load_percent(self._bus) or 0

    def _plain_load(self, message: Message) -> float:
        return message_stream(message, secured=False).load_percent(self._bus) or 0
