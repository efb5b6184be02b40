"""A plan's report for a terminal. Names come from users' files, so no cell is ever read as markup."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text as RichText

from dbc.errors import printable, some
from secoc_tools.report.units import bound_mark, cpu_load, duration, percent

_BUSIEST_NODES = _CAUSES = 5


class Text(RichText):
    def __init__(self, text: str = "", style: str = "") -> None:
        super().__init__(printable(text), style)


def console(*, stderr: bool = False) -> Console:
    terminal = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 200  # a pipe gets whole lines
    return terminal


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A column whose name starts with `>` is aligned to the right."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        result.add_column(
            Text(column.lstrip(">")), justify="right" if column[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return result


def counts(by_name: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in by_name.items())


def summary(report: dict[str, Any], profiles: Sequence[str]) -> Group:
    """The CPU's load is shown only for the `profiles` that are asked for. The page has all."""
    buses = table(
        ("Bus", "Format", ">Secured", "Carriers", "MAC bits", ">Load before", ">after", ">Late", ">No rate"),
        (_bus_row(name, bus) for name, bus in report["buses"].items()),
    )
    parts: list[Any] = [buses]
    secured = [row for bus in report["buses"].values() for row in bus["messages"] if row["secured"]]
    if secured:
        weakest = min(secured, key=lambda row: row["forgery_s"])
        time = duration(weakest["forgery_s"])
        parts.append(
            Text(f"\nWeakest: {weakest['name']}, forged in {time} on average by guessing at full bus rate")
        )
    for name, bus in report["buses"].items():
        if names := bus["no_timeout"]:
            parts.append(
                Text(
                    f"On {name}, {len(names)} never time out, for want of a cycle time or timeout_ms: "
                    + some(names, 8)
                )
            )
    parts += _exposure(report)
    if profiles:
        nodes = sorted(report["nodes"].items(), key=lambda item: -item[1]["cpu_percent"][profiles[0]])
        columns = ("Busiest ECUs, CPU", *(f">{name} ({report['cpu_profiles'][name]})" for name in profiles))
        rows = ((name, *(cpu_load(node, each) for each in profiles)) for name, node in nodes[:_BUSIEST_NODES])
        parts += [Text(), table(columns, rows)]
    return Group(*parts)


def _exposure(report: dict[str, Any]) -> Iterator[Text | Table]:
    by_cause = defaultdict(list)
    for row in report["unprotected"]:
        by_cause[row["why"]].append(row["message"])
    for why, names in list(by_cause.items())[:_CAUSES]:
        yield Text(f"Not protected where {why} ({len(names)}): {some(names)}")
    if len(by_cause) > _CAUSES:
        yield Text("The HTML report has the other unprotected messages.")
    if report["routes"]:
        routes = ((f"{r['from']} > {r['to']}", r["action"], some(r["carries"])) for r in report["routes"])
        yield from (Text(), table(("Route", "Action", "Carries"), routes))
    for name, role in report["roles"].items():
        lists = (
            f"{key.replace('_', ' ')} {', '.join(each) or 'none'}"
            for key, each in role.items()
            if each or key != "only_while"
        )
        yield Text(f"Diagnostics for {name}: {'; '.join(lists)}")


def _bus_row(name: str, bus: dict[str, Any]) -> tuple[object, ...]:
    secured = [row for row in bus["messages"] if row["secured"]]
    bits = sorted({row["mac_bits"] for row in secured})
    return (
        name,
        f"{bus['bitrate'] / 1e3:g}k" + (f"/{bus['data_bitrate'] / 1e6:g}M FD" if bus["fd"] else ""),
        f"{len(secured)}/{len(bus['messages'])}",
        counts(Counter(row["carrier"] for row in secured)),
        "-".join(map(str, sorted({*bits[:1], *bits[-1:]}))),
        *_loads(bus),
        len(bus["late"]),
        len(bus["unknown_rate"]),
    )


def _loads(bus: dict[str, Any]) -> tuple[str, str | Text]:
    """Before and after. Only a load that is known in full is green."""
    if not bus["load_known"]:
        return "unknown", "unknown"
    mark = bound_mark(bus)
    colour = "" if mark else "green"
    if bus["load_after_percent"] > bus["max_load_percent"]:
        colour = "red"
    return mark + percent(bus["load_before_percent"]), Text(mark + percent(bus["load_after_percent"]), colour)


def verdict_line(verdict: str, title: str, text: str) -> Text:
    colour = {"passed": "green", "failed": "red"}.get(verdict, "dim")
    line = Text(f"{verdict:8}{title}" + (f"\n        {text}" if text else ""))
    line.stylize(colour, 0, 8)
    return line
