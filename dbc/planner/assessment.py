"""Can the vehicle afford its security, and what does it get? One report for `plan` and `check`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from dbc.errors import Problem, readable, some
from dbc.frames import id_text, priority
from dbc.message import (
    COMPANION_TRIES,
    MAX_PLUGIN_CANDIDATES,
    MULTIPLE,
    NONE,
    SESSION,
    SESSION_COUNTERS,
    SINGLE,
    Secured,
)
from dbc.model import Bus, Vehicle
from dbc.planner import cpu
from dbc.planner.exposure import Forgers, exposure
from dbc.planner.response_time import response_times
from dbc.planner.timekeepers import key_figures
from dbc.planner.traffic import Stream, frame_seconds, message_stream, streams, total_load_percent

_CANDIDATES = {SESSION: 2, MULTIPLE: 2, SINGLE: 1, NONE: 1}  # the most that one frame can draw


def late(bus: Bus, traffic: Sequence[Stream]) -> list[str]:
    return [
        stream.name
        for stream, seconds in zip(traffic, response_times(bus, traffic), strict=True)
        if stream.has_deadline and stream.period_s and seconds > stream.period_s
    ]


def assess(vehicle: Vehicle, measured: Sequence[cpu.Profile] = ()) -> dict[str, Any]:
    profiles, forgers = [*measured, *cpu.PUBLISHED], Forgers(vehicle)
    buses = {name: _bus(vehicle, bus, forgers) for name, bus in vehicle.buses.items()}
    problems = [
        *vehicle.problems,
        *(p for name in buses for p in _budget_problems(vehicle.buses[name], buses[name])),
    ]
    return {
        "vehicle": str(vehicle.path),
        "ok": all(problem.severity == "warning" for problem in problems),
        "messages": sum(len(bus["messages"]) for bus in buses.values()),
        "secured": len(vehicle.secured),
        "repairs": [repair._asdict() for repair in vehicle.repairs],
        "problems": [problem._asdict() for problem in problems],
        "buses": buses,
        **exposure(vehicle),
        "cpu_profiles": {profile.name: profile.origin for profile in profiles},
        "nodes": {
            name: {
                "sends": len(role.sends),
                "receives": len(role.receives),
                "unknown_rate": sum(not m.cycle_ms for m in role.sends + role.receives),
                "cpu_percent": {profile.name: round(profile.load_percent(role), 4) for profile in profiles},
                "hsm_offload_percent": _rounded(
                    cpu.offload_percent(cpu.AURIX.load_percent(role), cpu.AURIX_HSM.load_percent(role))
                ),
            }
            | (key_figures(vehicle, role) if vehicle.domains else {})
            | ({"she_keys": dict(vehicle.shes[name].slots)} if name in vehicle.shes else {})
            for name, role in vehicle.roles.items()
            if role.sends or role.receives or role.domains
        },
    }


def _bus(vehicle: Vehicle, bus: Bus, forgers: Forgers) -> dict[str, Any]:
    before, after = streams(vehicle, bus, secured=False), streams(vehicle, bus)
    times_before, times = response_times(bus, before), response_times(bus, after)
    unrated = [stream for stream in after if not stream.period_s]
    first_unrated = min(
        (priority(frame[0]) for stream in unrated for frame in stream.frames), default=math.inf
    )
    rows = []
    numbers = {message.name: n for n, message in enumerate(m for m in bus.messages.values() if not m.within)}
    for message in bus.messages.values():
        if message.within and not (
            isinstance(message, Secured) or bus.messages[message.within] in bus.guarded
        ):
            continue  # its container's row says all
        number = numbers[message.within or message.name]
        stream = after[number]
        row = {
            "name": message.name,
            "id": id_text(message.id),
            "comment": readable(message.definition.comment),
            "sender": message.sender,
            "senders": list(message.senders),
            "secured": isinstance(message, Secured),
            "frames": len(stream.frames),
            "cycle_ms": message.cycle_ms,
            "load_before_percent": _rounded(before[number].load_percent(bus)),
            "load_after_percent": _rounded(stream.load_percent(bus)),
            "response_before_ms": _rounded(1000 * times_before[number]),
            "response_ms": _rounded(1000 * times[number]),
            "response_guaranteed": max(priority(frame[0]) for frame in stream.frames) < first_unrated,
        }
        if message.within:  # its container's row has the load
            row |= {
                "container": message.within,
                "frames": 0,
                "load_before_percent": 0,
                "load_after_percent": 0,
            }
        rows.append(row | _strength(bus, message, forgers) if isinstance(message, Secured) else row)
    return {
        "timekeepers": [t for d in vehicle.domains if d.bus == bus.name for t in d.timekeepers[:-1]],
        "fd": bus.fd,
        "bitrate": bus.bitrate,
        "data_bitrate": bus.data_bitrate,
        "max_load_percent": bus.max_load_percent,
        "load_before_percent": _rounded(total_load_percent(bus, before)),
        "load_after_percent": _rounded(total_load_percent(bus, after)),
        "load_known": any(message.cycle_ms for message in bus.messages.values()),
        "unknown_rate": [stream.name for stream in unrated],
        "no_timeout": [message.name for message in bus.secured if not message.timeout_ms],
        "legacy": sorted(bus.legacy_nodes),
        "autosar": sorted(bus.nodes & vehicle.shes.keys()),
        "late_before": late(bus, before),
        "late": late(bus, after),
        "messages": rows,
    }


def _strength(bus: Bus, message: Secured, forgers: Forgers) -> dict[str, Any]:
    layout, stream = message.layout, message_stream(bus.messages[message.within or message.name])
    chances, guess_s = _CANDIDATES.get(message.scheme, MAX_PLUGIN_CANDIDATES), stream.seconds(bus)
    if message.carrier == "companion":  # a forger sends only trailers, each tried against several payloads
        chances, guess_s = chances * COMPANION_TRIES, frame_seconds(bus, *stream.frames[-1])
    if message.has_session_key:  # a forgery is tried under each sender's key
        chances *= len(message.senders)
    counters = {SESSION: SESSION_COUNTERS, MULTIPLE: bus.sync.counters if bus.sync else None}.get(
        message.scheme
    )
    counter_bits = layout.freshness_bits - (counters.flag_bits if counters else 0)
    return {
        "carrier": message.carrier,
        "algorithm": layout.algorithm,
        "key": message.key,
        "mac_bits": layout.mac_bits,
        "freshness_bits": layout.freshness_bits,
        "mode": "observe" if message.observe else "enforce",
        "forgery_s": 2**layout.mac_bits / chances * guess_s,
        "rides_out_frames": 2**counter_bits - 1 if counters or message.scheme == SINGLE else None,
        "forgers": forgers.of(message),
    }


def _budget_problems(bus: Bus, figures: dict[str, Any]) -> Iterator[Problem]:
    if (load := figures["load_after_percent"]) > bus.max_load_percent:
        text = f"{bus.name} is loaded to {load:.1f}%, above max_load_percent ({bus.max_load_percent:g})"
        yield Problem("finding", bus.where, text)
    anyway = set(figures["late_before"])
    if names := [name for name in figures["late"] if name not in anyway]:
        text = f"on {bus.name}, {len(names)} can miss their cycle time because of security: {some(names)}"
        if figures["unknown_rate"]:
            text += "; each message with no known rate is taken to delay them once, so set its cycle_ms"
        yield Problem("finding", bus.where, text)
    if names := figures["late_before"]:
        text = f"on {bus.name}, {len(names)} can miss their cycle time even unsecured: {some(names)}"
        yield Problem("warning", bus.where, text)
    if not figures["load_known"]:
        text = f"no message of {bus.name} has a known rate, so its load and its ECUs' CPU load are unknown"
        yield Problem("warning", bus.where, f"{text}; set cycle_ms, or use a --log that has them")
    elif names := figures["unknown_rate"]:
        text = f"the load of {bus.name} leaves out messages with no known rate: {some(names)}"
        yield Problem("warning", bus.where, f"{text}; set cycle_ms, or use a --log that has them")


def _rounded(number: float | None) -> float | None:
    """JSON has no infinity, so an unbounded time is None."""
    return None if number is None or math.isinf(number) else round(number, 4)
