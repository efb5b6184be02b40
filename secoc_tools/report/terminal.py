"""Reports for a terminal. Names come from users' files, so no cell is ever read as markup."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from time import localtime, strftime
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text as RichText

from dbc.errors import printable, some
from dbc.model import SERVICE
from dbc.planner import cpu
from secoc_tools.report.units import bound_mark, cpu_load, duration, percent, start_time

_BUSIEST_NODES = 5
_NAMES_REPEATED = 8
_REPORTS_SHOWN = 20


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
    buses = table(
        ("Bus", "Format", ">Secured", "Carriers", "MAC bits", ">Load before", ">after", ">Late", ">No rate"),
        (_bus_row(name, bus) for name, bus in report["buses"].items()),
    )
    parts: list[Any] = [
        Text(f"{report['secured']:,} of {report['messages']:,} messages secured\n", "bold"),
        buses,
    ]
    secured = [row for bus in report["buses"].values() for row in bus["messages"] if row["secured"]]
    if secured:
        weakest = min(secured, key=lambda row: row["forgery_s"])
        time = duration(weakest["forgery_s"])
        parts.append(
            Text(f"\nWeakest: {weakest['name']}, forged in {time} on average by guessing at full bus rate")
        )
    shown = list(profiles) or [cpu.AURIX.name, cpu.AURIX_HSM.name]
    nodes = sorted(report["nodes"].items(), key=lambda item: -item[1]["cpu_percent"][shown[0]])[
        :_BUSIEST_NODES
    ]
    if nodes and nodes[0][1]["cpu_percent"][shown[0]]:
        columns = ("Busiest ECUs, CPU", *(f">{name} ({report['cpu_profiles'][name]})" for name in shown))
        rows = ((name, *(cpu_load(node, each) for each in shown)) for name, node in nodes)
        parts += [Text(), table(columns, rows)]
    keyed = sorted(
        (item for item in report["nodes"].items() if item[1].get("keys")), key=lambda item: -item[1]["keys"]
    )
    if keyed:
        key_rows = (
            (name, node["keys"], f"{node['store_bytes']:,}", start_time(node["start_ms"]))
            for name, node in keyed[:_BUSIEST_NODES]
        )
        parts += [Text(), table(("ECUs with the most keys", ">Keys", ">Store bytes", ">Starts in"), key_rows)]
    return Group(*parts)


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


def service_status(status: dict[str, Any]) -> Group:
    pool, entropy = status["pool"], status["entropy"]
    lines = ["waiting for the first keys"]
    if status["serving"]:
        lines = [
            f"generation {status['generation']}{', rotating' if status['rotating'] else ''}; "
            f"period {status['period']}; {status['groups']} keys, {duration(status['key_age_s'])} old"
        ]
    lines.append(
        f"pool: {pool['keys']} keys (low {pool['low']}, high {pool['high']}) "
        f"from {' + '.join(entropy['sources'])}"
    )
    lines += [f"FAILED: {name}: {why}" for name, why in entropy["failed"].items()]
    lines += _time_lines(status) + _version_lines(status)
    lines += [f"waiting for {node}: {some(names)}" for node, names in status.get("waiting_for", {}).items()]
    lines += [
        f"{node} is removed, but its keys are still in use for: {some(names)}"
        for node, names in status.get("removed_holders", {}).items()
    ]
    lines += [
        f"the files of {node} differ in: {some(names)}"
        for node, names in status.get("differences", {}).items()
    ]
    lines += _node_lines(status)
    if status.get("vehicle"):
        lines.insert(0, f"vehicle {status['vehicle']}")
    return Group(*map(Text, lines), *_reports(status.get("reports", [])))


def _node_lines(status: dict[str, Any]) -> list[str]:
    by_state: dict[str, list[str]] = {}
    for node, state in status.get("nodes", {}).items():
        by_state.setdefault(state, []).append(node)
    lines = [f"{state}: {', '.join(nodes)}" for state, nodes in by_state.items()]
    not_joined = by_state.get("not joined", [])
    for title, nodes in (
        ("pending", status.get("pending", [])),
        ("cannot start alone", status.get("cannot_start_alone", [])),
        ("enrolment open", status["enrolment_open"]),
    ):
        if len(not_joined) > _NAMES_REPEATED and set(not_joined) <= set(nodes):
            nodes = [*(node for node in nodes if node not in not_joined), "all that are not joined"]
        if nodes:
            lines.append(f"{title}: {', '.join(nodes)}")
    return lines


def _reports(reports: list[dict[str, Any]]) -> list[Any]:
    """The latest first."""
    latest = sorted(reports, key=lambda row: -row["time"])
    rows = (
        (
            row["node"],
            row["bus"],
            row["message"],
            Text(row["reason"], "red"),
            row["count"],
            strftime("%H:%M:%S", localtime(row["time"])),
        )
        for row in latest[:_REPORTS_SHOWN]
    )
    parts = [Text(), table(("Reported by", "Bus", "Message", "Reason", ">Frames", "Latest"), rows)]
    if len(latest) > _REPORTS_SHOWN:
        parts.append(Text(f"and {len(latest) - _REPORTS_SHOWN} earlier ones, which --json has"))
    return parts if reports else []


def _version_lines(status: dict[str, Any]) -> list[str]:
    if "version" not in status:
        return []
    running = {status["version"]: ["the key service"]}
    for node, version in status["versions"].items():
        running.setdefault(version, []).append(node)
    lines = [f"version {version}: {', '.join(nodes)}" for version, nodes in running.items()]
    if update := status["update"]:
        step = (
            f"waiting for {some(update['outdated'])}"
            if update["outdated"]
            else "ready for `secoc keys finish`"
        )
        lines.append(
            f"update from {some(update['earlier'])}: {step}; "
            f"it finishes by itself in {duration(update['finishes_in_s'])}"
        )
    return lines


def _time_lines(status: dict[str, Any]) -> list[str]:
    lines = []
    for bus, time in status.get("time", {}).items():
        keeper = {None: "nobody", SERVICE: "the key service"}.get(time["timekeeper"], time["timekeeper"])
        state = "in step" if time["in_step"] else "OUT OF STEP"
        lines.append(f"time of {bus}: kept by {keeper}, {'asleep' if time['asleep'] else state}")
    return lines


def _plane_lines(status: dict[str, Any]) -> Iterator[str]:
    """A daemon of the first release does not say."""
    if status.get("data_plane") == "python":
        yield f"Data plane: Python, since {status['data_plane_cause']}."
    elif status.get("data_plane") == "native":
        yield "Data plane: native."
        names_by_cause = defaultdict(list)
        for row in status["messages"]:
            if row["data_plane_cause"]:
                names_by_cause[row["data_plane_cause"]].append(f"{row['bus']}/{row['message']}")
        for cause, names in names_by_cause.items():
            yield f"  In Python, since {cause}: {some(names)}"


def node_status(status: dict[str, Any], earlier: dict[str, Any] | None, seconds: float) -> Group:
    """Rates are over the `seconds` since the `earlier` status."""

    def total(row: dict[str, Any]) -> int:
        return int(row.get("verified", 0) + row.get("sent", 0))

    before = {(row["bus"], row["message"]): total(row) for row in (earlier or status)["messages"]}
    state = (
        f"generation {status['generation']}, period {status['period']}"
        if status["ready"]
        else status["cause"]
    )
    parts: list[Any] = [Text(f"{status['node']}: {state}", "bold")]
    parts += map(Text, (*_time_lines(status), *_plane_lines(status)))
    if status.get("lacking_keys"):
        parts.append(Text(f"No key yet: {some(status['lacking_keys'])}", "yellow"))
    if not status.get("can_start_alone", True):
        parts.append(Text("After a restart it needs the key service.", "yellow"))
    parts += [Text(f"{label} is blocked: {why}", "red") for label, why in status.get("blocked", {}).items()]
    if status.get("not_received"):
        parts.append(Text(f"Heard, but given to no real ECU: {some(status['not_received'])}", "yellow"))
    if status["unprotected"]:
        parts.append(Text(f"Not protected yet (observe): {', '.join(status['unprotected'])}", "yellow"))
    buses = (
        (
            name,
            _bus_state(bus),
            bus["received"],
            bus["queued"],
            bus["overflows"],
            counts(bus["dropped"]),
        )
        for name, bus in status["buses"].items()
    )
    parts += [Text(), table(("Bus", "Link", ">Received", ">Queued", ">Overflows", "Dropped"), buses)]
    if status.get("routes"):
        routes = (
            (
                f"{r['from']} > {r['to']}",
                r["action"],
                r["message"],
                r["forwarded"],
                f"{1e6 * r['latency_sum_s'] / max(1, r['forwarded']):.0f} us",
                counts(r["dropped"]),
            )
            for r in status["routes"]
        )
        parts += [Text(), table(("Route", "Action", "Message", ">Carried", ">Latency", "Dropped"), routes)]
    rows = sorted(status["messages"], key=lambda row: -sum(row.get("rejected", row.get("not_sent")).values()))
    messages = (
        (
            row["bus"],
            row["message"],
            f"{(total(row) - before[row['bus'], row['message']]) / seconds:.0f}",
            row.get("verified", ""),
            row.get("sent", ""),
            Text(counts(row.get("rejected", row.get("not_sent"))), "red"),
        )
        for row in rows
    )
    return Group(
        *parts,
        Text(),
        table(("Bus", "Message", ">Per s", ">Verified", ">Sent", "Rejected or not sent"), messages),
    )


def _bus_state(bus: dict[str, Any]) -> Text:
    state = bus.get("state", "active" if bus["up"] else "down")  # a daemon of version 0.1 gives none
    if bus.get("no_ack"):
        return Text("no ACK", "red")
    if state == "passive":
        return Text("error-passive", "yellow")
    return Text("up") if state == "active" else Text(state.replace("_", "-"), "red")
