"""Figures in the unit that a person would choose."""

from typing import Any

_UNITS = (("years", 365.25 * 86_400), ("days", 86_400), ("hours", 3600), ("minutes", 60))


def duration(seconds: float) -> str:
    name, size = next(((name, size) for name, size in _UNITS if seconds >= 2 * size), ("seconds", 1))
    number = seconds / size
    return f"{number:,.0f} {name}" if 10 <= number < 1e6 else f"{number:.2g} {name}"


def percent(number: float | None, digits: int = 1) -> str:
    return "unknown" if number is None else f"{number:.{digits}f}%"


def bound_mark(figures: dict[str, Any]) -> str:
    """A load is only a lower bound if it leaves out messages with no known rate."""
    return "≥ " if figures["unknown_rate"] else ""


def start_time(milliseconds: float | None) -> str:
    return "needs the service" if milliseconds is None else f"{milliseconds:.0f} ms"


def has_a_rate(node: dict[str, Any]) -> bool:
    return bool(node["unknown_rate"] < node["sends"] + node["receives"] or not node["unknown_rate"])


def cpu_load(node: dict[str, Any], profile: str) -> str:
    if not has_a_rate(node):
        return percent(None)
    return bound_mark(node) + percent(node["cpu_percent"][profile], 2)
