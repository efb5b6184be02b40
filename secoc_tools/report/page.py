"""The report as one HTML file that loads nothing. Every text goes through `escape` on its way in."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from dbc.errors import some
from dbc.planner import cpu
from secoc_tools.report.units import bound_mark, cpu_load, duration, has_a_rate, percent, start_time

Cell = str | tuple[str, float | None]  # text, and for a number what it sorts by
Bar = tuple[str, float, float, float, str]  # label, first value, second value, limit, caption

_CHART_ROWS = 10
_ROLE_KEYS = {"services": "", "identifiers": "not narrowed", "routines": "not narrowed", "only_while": ""}
_MESSAGE_COLUMNS = (
    *("Message", "Bus", "Id", "Carrier", "MAC bits", "Cycle ms", "Load before", "Load after"),
    *("Response ms", "Time to forge", "Lost frames ridden out", "Who else could forge it", "Comment"),
)


def render_page(report: dict[str, Any], profiles: Sequence[str] = ()) -> str:
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    title = f"Security budget of {', '.join(report['buses'])}"
    return template.substitute(title=escape(title), body="\n".join(_body(report, profiles)))


def _body(report: dict[str, Any], profiles: Sequence[str]) -> Iterator[str]:
    verdict, style = _verdict(report)
    yield _text(f"{report['secured']} of {report['messages']} messages secured. {verdict}", style)
    for problem in report["problems"]:
        yield _text(problem["text"], "soft" if problem["severity"] == "warning" else "bad")
    yield from map(_text, report.get("advice", []))
    rows = [row | {"bus": name} for name, bus in report["buses"].items() for row in bus["messages"]]
    charts = _load_chart(report) + _response_chart(rows) + _cpu_chart(report, profiles)
    yield f'<div class="charts">{charts}</div>'
    yield "<h2>Messages</h2>"
    yield _text(
        "Click a heading to sort. ≥: a message of higher priority has no known rate. "
        "Time to forge is the mean for guessing at full bus rate.",
        "soft",
    )
    yield _table(_MESSAGE_COLUMNS, map(_message_cells, rows))
    yield from _exposure(report)
    if keyed := {name: node for name, node in report["nodes"].items() if node.get("keys")}:
        yield "<h2>Keys and start-up</h2>"
        yield _table(
            ("ECU", "Stored keys", "Store bytes", "Starts in"),
            (
                [
                    name,
                    _number(node["keys"]),
                    _number(node["store_bytes"]),
                    (start_time(node["start_ms"]), node["start_ms"]),
                ]
                for name, node in keyed.items()
            ),
        )
    yield "<h2>CPU load by processor</h2>"
    names = report["cpu_profiles"]
    yield _table(
        (
            "ECU",
            "Messages with no rate",
            "AURIX HSM offloads",
            *(f"{name} ({origin})" for name, origin in names.items()),
        ),
        (
            [
                name,
                _number(node["unknown_rate"]),
                _share(node["hsm_offload_percent"]),
                *((cpu_load(node, each), node["cpu_percent"][each]) for each in names),
            ]
            for name, node in report["nodes"].items()
        ),
    )
    if report["repairs"]:
        yield "<h2>Repairs made in memory</h2>"
        cells: Iterable[list[Cell]] = (
            [Path(r["file"]).name, _number(r["line"]), r["text"]] for r in report["repairs"]
        )
        yield _table(("File", "Line", "Repair"), cells)


def _exposure(report: dict[str, Any]) -> Iterator[str]:
    sections: dict[tuple[str, ...], list[list[Cell]]] = {
        ("Routes", "From", "To", "Action", "Carries", "Most per second"): [
            [row["from"], row["to"], row["action"], ", ".join(row["carries"]), _number(row["max_rate_hz"])]
            for row in report["routes"]
        ],
        ("Left unprotected", "Message", "Bus", "Why"): [
            [row["message"], row["bus"], row["why"]] for row in report["unprotected"]
        ],
        ("What testers may do", "Role", "Services", "Identifiers to write", "Routines", "Only while"): [
            [name, *(", ".join(role.get(key, [usual])) for key, usual in _ROLE_KEYS.items())]
            for name, role in report["roles"].items()
        ],
    }
    for (title, *columns), rows in sections.items():
        if rows:
            yield f"<h2>{title}</h2>{_table(columns, rows)}"


def _verdict(report: dict[str, Any]) -> tuple[str, str]:
    if not report["ok"]:
        return "It does not pass.", "bad"
    if unknown := [name for name, bus in report["buses"].items() if not bus["load_known"]]:
        return f"The load of {some(unknown)} is unknown, since no message there has a known rate.", "soft"
    if unrated := sum(len(bus["unknown_rate"]) for bus in report["buses"].values()):
        return f"What has a known rate fits, but {unrated} messages have none.", "soft"
    return "Everything fits.", "good"


def _load_chart(report: dict[str, Any]) -> str:
    bars = []
    for name, bus in (item for item in report["buses"].items() if item[1]["load_known"]):
        before, after = bus["load_before_percent"], bus["load_after_percent"]
        caption = f"{bound_mark(bus)}{before:.1f} → {after:.1f}%"
        bars.append((name, before, after, bus["max_load_percent"], caption))
    return _chart("Bus load", "Before (grey) and after, against the budget.", bars, 100)


def _response_chart(rows: list[dict[str, Any]]) -> str:
    bars = []
    for row in (row for row in rows if row["cycle_ms"]):
        before, after = (
            200 if row[key] is None else 100 * row[key] / row["cycle_ms"]
            for key in ("response_before_ms", "response_ms")
        )
        caption = (
            "unbounded"
            if row["response_ms"] is None
            else f"{row['response_ms']:.1f} of {row['cycle_ms']:g} ms"
        )
        bars.append((row["name"], before, after, 100.0, caption))
    bars.sort(key=lambda bar: -bar[2])
    return _chart(
        "Worst-case response time",
        "The tightest, before (grey) and after, against the cycle time.",
        bars,
        110,
    )


def _cpu_chart(report: dict[str, Any], profiles: Sequence[str]) -> str:
    first, second = [*profiles, cpu.AURIX.name, cpu.AURIX_HSM.name][:2]
    loads = (
        (name, node["cpu_percent"][first], node["cpu_percent"][second])
        for name, node in report["nodes"].items()
        if has_a_rate(node)
    )
    bars = sorted(
        ((n, a, b, cpu.BUDGET_PERCENT, f"{a:.2f} / {b:.2f}%") for n, a, b in loads), key=lambda bar: -bar[1]
    )
    origins = report["cpu_profiles"]
    note = (
        f"{first} (grey, {origins[first]}) and {second} ({origins[second]}), against {cpu.BUDGET_PERCENT}%."
    )
    return _chart("CPU load per ECU", note, bars, 1.1 * cpu.BUDGET_PERCENT)


def _chart(title: str, note: str, bars: Sequence[Bar], least_scale: float) -> str:
    bars = bars[:_CHART_ROWS]
    scale = max([least_scale, *(value for bar in bars for value in bar[1:3])]) / 100
    cells = "".join(_bar(bar, scale) for bar in bars)
    note = note if bars else "No message has a known rate."
    return f'<section><h2>{escape(title)}</h2>{_text(note, "soft")}<div class="chart">{cells}</div></section>'


def _bar(bar: Bar, scale: float) -> str:
    label, first, second, limit, caption = bar
    style = "bars over" if second > limit else "bars"
    return (
        f'<span title="{escape(label)}">{escape(label)}</span><span class="{style}">'
        f'<i style="width:{first / scale:.1f}%"></i><i style="width:{second / scale:.1f}%"></i>'
        f'<b style="left:{limit / scale:.1f}%"></b></span><span>{escape(caption)}</span>'
    )


def _message_cells(row: dict[str, Any]) -> list[Cell]:
    response, forgery = row["response_ms"], row.get("forgery_s")
    return [
        *(row["name"], row["bus"], row["id"], row.get("carrier", "not secured")),
        *(_number(row.get("mac_bits")), _number(row["cycle_ms"])),
        *(_share(row["load_before_percent"]), _share(row["load_after_percent"])),
        ("unbounded", 1e12)
        if response is None
        else (f"{'' if row['response_guaranteed'] else '≥ '}{response:.2f}", response),
        (duration(forgery) if forgery else "", forgery),
        _number(row.get("rides_out_frames")),
        ", ".join(row.get("forgers", ["anyone on the bus"])),
        row["comment"],
    ]


def _number(number: float | None) -> Cell:
    return "" if number is None else f"{number:g}", number


def _share(number: float | None) -> Cell:
    return percent(number, 2), number


def _table(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    def cell(content: Cell) -> str:
        if isinstance(content, str):
            return f"<td>{escape(content)}</td>"
        return f'<td data-n="{-1 if content[1] is None else float(content[1])}">{escape(content[0])}</td>'

    head = "".join(f"<th><button>{escape(column)}</button></th>" for column in columns)
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _text(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>'
