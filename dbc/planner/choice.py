"""Choose each message's carrier and tag length: the weakest as strong as the bus allows, then the rest.

The aim is NIST's 64 bits. Bytes that would be CAN FD padding go to the tag for nothing. ISO-TP is
used only where no frame can hold the payload, since it hides the message from every other listener.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from dbc.config.ids import IdSpace, NoFreeIdError
from dbc.frames import FD_LENGTHS, with_flag
from dbc.message import SESSION, Message, Secured
from dbc.model import PLACEHOLDERS, Bus, Vehicle
from dbc.planner.assessment import late
from dbc.planner.traffic import Stream, background, message_stream, streams, total_load_percent

AIM_BITS = 64
_TOP_BITRATE = 1_000_000  # of the arbitration phase
_DATA_BITRATES = (2_000_000, 5_000_000, 8_000_000)
_MOST_PRUNED = 100  # each takes an analysis of the whole bus


class Chooser:
    """`open_names` are the messages whose format is ours to choose."""

    def __init__(self, vehicle: Vehicle, bus: Bus, open_names: Iterable[str]) -> None:
        self._bus, self._least_bits = bus, bus.min_mac_bits
        names = set(open_names)
        messages = [message for message in bus.secured if message.name in names]
        taken = {
            *bus.security_ids,
            *bus.former_ids,
            *bus.reserved_ids,
            *(m.id for m in bus.messages.values()),
        }
        taken |= {with_flag(frame.id) for frame in bus.other_traffic}
        self._ids = IdSpace(taken - {message.flow_control_id for message in messages}, ranges=bus.id_ranges)
        self._options = {message.name: list(self._formats(message)) for message in messages}
        self._budget = _Budget(vehicle, bus)
        self._tiers = sorted({self._least_bits, *range(AIM_BITS, self._least_bits, -8)}, reverse=True)

    def choose(self) -> tuple[dict[str, Secured], bool]:
        """The formats, and whether they fit. If not, they are the cheapest that the floor allows."""
        stronger = None
        for bits in self._tiers:
            chosen = self._at(bits)
            if self._budget.fits(chosen):
                return self._upgrade(chosen, stronger or chosen), True
            stronger = chosen
        return chosen, False

    def _formats(self, message: Secured) -> Iterator[Secured]:
        length, room = message.layout.length, 64 if self._bus.fd else 8
        sizes = [size for size in FD_LENGTHS if size <= room]
        trailers = [("append", size - length) for size in sizes] + [("companion", size) for size in sizes]
        companion_id = None
        if message.legacy_receivers or self._may_have_legacy_receivers(message):
            trailers = [(carrier, size) for carrier, size in trailers if carrier == "companion"]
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
                    companion_id = message.companion_id or self._likely_companion_id(message)
                layout = replace(message.layout, mac_bits=mac_bits, freshness_bits=8 * freshness)
                yield replace(
                    message,
                    carrier=carrier,
                    layout=layout,
                    companion_id=companion_id if carrier == "companion" else None,
                    flow_control_id=None,
                )

    def _may_have_legacy_receivers(self, message: Secured) -> bool:
        return bool(self._bus.legacy_nodes) and PLACEHOLDERS["receivers"] in message.receivers

    def _likely_companion_id(self, message: Secured) -> int:
        """The loader gives out the real ones, and only to the messages that turn out to need one."""
        try:
            return self._ids.after(message.id, message.definition.marked_j1939 or message.by_pgn)
        except NoFreeIdError:
            return self._bus.id_ranges[-1][-1] if self._bus.id_ranges else message.id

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
        names.sort(key=lambda name: _load(self._bus, stronger[name]) - _load(self._bus, chosen[name]))

        def upgraded(count: int) -> dict[str, Secured]:
            return chosen | {name: stronger[name] for name in names[:count]}

        counts = range(1, len(names) + 1)
        return upgraded(bisect_left(counts, True, key=lambda count: not self._budget.fits(upgraded(count))))


class _Budget:
    """A bus fits if its load is within its limit, and security makes no message late."""

    def __init__(self, vehicle: Vehicle, bus: Bus) -> None:
        self._bus, self._background = bus, list(background(vehicle, bus))
        self._late_anyway = set(late(bus, streams(vehicle, bus, secured=False)))

    def fits(self, chosen: Mapping[str, Message], left_out: Collection[str] = ()) -> bool:
        bus, plain = self._bus, set(left_out)
        messages = {**bus.messages, **chosen}.items()
        traffic: list[Stream] = [
            message_stream(each, secured=name not in plain) for name, each in messages if not each.within
        ]
        traffic += self._background
        within_limit = total_load_percent(bus, traffic) <= bus.max_load_percent
        return within_limit and self._late_anyway.issuperset(late(bus, traffic))


def is_ours_to_format(message: Secured) -> bool:
    """Whether it is one of the plain kind that `plan` lays out, and no other maker has a say in it."""
    layout = message.layout
    is_unusual = layout.dynamic or layout.header_bytes or layout.link_bits or layout.algorithm.needs_nonce
    is_fixed = bool(message.within) or (
        message.scheme != SESSION and (message.carrier == "inline" or message.definition.is_marked)
    )
    return not (is_unusual or is_fixed or message.forwarded or message.by_transport)


def advice(vehicle: Vehicle) -> list[str]:
    """What would make each bus fit that does not."""
    unfit = (bus for bus in vehicle.buses.values() if not _Budget(vehicle, bus).fits({}))
    return [hint for bus in unfit for hint in _hints(vehicle, bus)]


def _hints(vehicle: Vehicle, bus: Bus) -> list[str]:
    hints = []
    if rate := _fitting_data_bitrate(vehicle, bus):
        kind = "a faster data phase" if bus.fd else "CAN FD"
        hints.append(f"{bus.name} would fit with {kind}: --fd --data-bitrate {rate}")
    elif bus.bitrate < _TOP_BITRATE:
        faster = replace(bus, bitrate=_TOP_BITRATE)
        if _fits(vehicle, faster):
            hints.append(f"{bus.name} would fit at a higher bit rate: --bitrate {_TOP_BITRATE}")
        elif rate := _fitting_data_bitrate(vehicle, faster):
            options = f"--bitrate {_TOP_BITRATE} --fd --data-bitrate {rate}"
            hints.append(f"{bus.name} would fit at higher bit rates: {options}")
    if names := _to_leave_out(vehicle, bus):
        hints.append(f"{bus.name} would fit with --except for {', '.join(names)}")
    elif (load := total_load_percent(bus, streams(vehicle, bus, secured=False))) > bus.max_load_percent:
        hints.append(
            f"{bus.name} misses its budget unsecured too ({load:.1f}% load); "
            "check --bitrate, or whether the DBC holds several buses"
        )
    return hints or [f"{bus.name} has no room even for the sync; raise --bitrate or --max-load"]


def _fitting_data_bitrate(vehicle: Vehicle, bus: Bus) -> int | None:
    if bus.fd and not any(message.brs for message in bus.messages.values()):
        return None
    messages = {
        name: replace(each, bus_is_fd=True) if isinstance(each, Secured) else each
        for name, each in bus.messages.items()
    }
    rates = (rate for rate in _DATA_BITRATES if rate > (bus.data_bitrate or 0))
    return next((r for r in rates if _fits(vehicle, replace(bus, data_bitrate=r, messages=messages))), None)


def _fits(vehicle: Vehicle, bus: Bus) -> bool:
    names = [message.name for message in bus.secured if is_ours_to_format(message)]
    return Chooser(vehicle, bus, names).choose()[1]


def _to_leave_out(vehicle: Vehicle, bus: Bus) -> list[str]:
    """The costliest, less those that turn out to make no difference."""
    budget = _Budget(vehicle, bus)
    by_cost = sorted(bus.secured, key=lambda each: _load(bus, each, secured=False) - _load(bus, each))
    names = [message.name for message in by_cost]
    count = bisect_left(range(len(names) + 1), True, key=lambda count: budget.fits({}, names[:count]))
    if count >= len(names):
        return []
    needed = names[:count]
    for name in reversed(needed[-_MOST_PRUNED:]):
        if budget.fits({}, without := [other for other in needed if other != name]):
            needed = without
    return needed


def _load(bus: Bus, message: Message, *, secured: bool = True) -> float:
    return message_stream(message, secured=secured).load_percent(bus) or 0
