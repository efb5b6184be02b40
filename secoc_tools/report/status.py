"""A node's and the key service's status, for a terminal."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from time import localtime, strftime
from typing import Any

from rich.console import Group

from dbc.errors import some
from dbc.model import SERVICE
from gateway.status import DiagnosticsStatus, ForwarderStatus, ReportRow, ServiceStatus
from secoc.core.status import BusStatus, MessageStatus, TimeStatus
from secoc_tools.report.terminal import Text, counts, table
from secoc_tools.report.units import duration

_NAMES_REPEATED = 8
_REPORTS_SHOWN = 20


def service_status(status: ServiceStatus) -> Group:
    pool, entropy = status["pool"], status["entropy"]
    lines = [
        f"generation {status['generation']}{', rotating' if status['rotating'] else ''}; "
        f"period {status['period']}; {status['groups']} keys, {duration(status['key_age_s'])} old"
    ]
    lines.append(
        f"pool: {pool['keys']} keys (low {pool['low']}, high {pool['high']}) "
        f"from {' + '.join(entropy['sources'])}"
    )
    lines += [f"FAILED: {name}: {why}" for name, why in entropy["failed"].items()]
    lines += _time_lines(status["time"]) + _version_lines(status)
    lines += [f"waiting for {node}: {some(names)}" for node, names in status["waiting_for"].items()]
    lines += [
        f"{node} is removed, but its keys are still in use for: {some(names)}"
        for node, names in status["removed_holders"].items()
    ]
    lines += [
        f"the files of {node} differ in: {some(names)}" for node, names in status["differences"].items()
    ]
    lines += _node_lines(status) + _observer_lines(status)
    if forgeable := status.get("forgeable"):
        lines.append(forgeable_text(forgeable))
    if status["vehicle"]:
        lines.insert(0, f"vehicle {status['vehicle']}")
    return Group(*map(Text, lines), *_reports(status["reports"]))


def forgeable_text(labels: Sequence[str]) -> str:
    advice = "At a standstill, run `secoc keys rotate --static` with every ECU on."
    return f"An ECU that is out can still forge: {', '.join(labels)}. {advice}"


def _node_lines(status: ServiceStatus) -> list[str]:
    by_state: dict[str, list[str]] = {}
    for node, state in status["nodes"].items():
        by_state.setdefault(state, []).append(node)
    lines = [f"{state}: {', '.join(nodes)}" for state, nodes in by_state.items()]
    not_joined = by_state.get("not joined", [])
    for title, nodes in (
        ("pending", status["pending"]),
        ("cannot start alone", status["cannot_start_alone"]),
        ("enrolment open", status["enrolment_open"]),
    ):
        if len(not_joined) > _NAMES_REPEATED and set(not_joined) <= set(nodes):
            nodes = [*(node for node in nodes if node not in not_joined), "all that are not joined"]
        if nodes:
            lines.append(f"{title}: {', '.join(nodes)}")
    return lines


def _observer_lines(status: ServiceStatus) -> list[str]:
    lines = []
    for node in status.get("observing", ()):
        failed = {
            row["message"] or "of others": row["count"] for row in status["unverified"] if row["node"] == node
        }
        details = f" ({counts(failed)})" if failed else ""
        lines.append(f"{node} still observes, and has reported {sum(failed.values()):,} unverified{details}")
    return lines


def _reports(reports: list[ReportRow]) -> list[Any]:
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


def _version_lines(status: ServiceStatus) -> list[str]:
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


def _time_lines(times: Mapping[str, TimeStatus]) -> list[str]:
    lines = []
    for bus, time in times.items():
        keeper = "the key service" if time["timekeeper"] == SERVICE else time["timekeeper"] or "nobody"
        state = "in step" if time["in_step"] else "OUT OF STEP"
        lines.append(f"time of {bus}: kept by {keeper}, {'asleep' if time['asleep'] else state}")
    return lines


def _plane_lines(status: ForwarderStatus) -> Iterator[str]:
    if status["data_plane"] == "python":
        yield f"Data plane: Python, since {status['data_plane_cause']}."
    elif status["data_plane"] == "native":
        yield "Data plane: native."
        names_by_cause = defaultdict(list)
        for row in status["messages"]:
            if row["data_plane_cause"]:
                names_by_cause[row["data_plane_cause"]].append(f"{row['bus']}/{row['message']}")
        for cause, names in names_by_cause.items():
            yield f"  In Python, since {cause}: {some(names)}"


def node_status(status: ForwarderStatus, earlier: ForwarderStatus, seconds: float) -> Group:
    """Rates are over the `seconds` since the `earlier` status."""

    def total(row: MessageStatus) -> int:
        return row.get("verified", 0) + row.get("sent", 0)

    before = {(row["bus"], row["message"]): total(row) for row in earlier["messages"]}
    state = (
        f"generation {status['generation']}, period {status['period']}"
        if status["ready"]
        else status["cause"]
    )
    parts: list[Any] = [Text(f"{status['node']}: {state}", "bold")]
    parts += map(Text, (*_time_lines(status["time"]), *_plane_lines(status)))
    if status["service_failure"]:
        parts.append(Text(f"Its key service is down: {status['service_failure']}", "red"))
    parts += map(Text, map(_diagnostics_line, status.get("diagnostics", ())))
    if status["lacking_keys"]:
        parts.append(Text(f"No key yet: {some(status['lacking_keys'])}", "yellow"))
    if not status["can_start_alone"]:
        parts.append(Text("After a restart it needs the key service.", "yellow"))
    parts += [Text(f"{label} is blocked: {why}", "red") for label, why in status["blocked"].items()]
    if status["not_received"]:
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
    if status["routes"]:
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
    rows = sorted(status["messages"], key=lambda row: -sum(_failures(row).values()))
    messages = (
        (
            row["bus"],
            row["message"],
            Text(row.get("state", ""), "" if row.get("state") == "ok" else "red"),
            f"{(total(row) - before[row['bus'], row['message']]) / seconds:.0f}",
            row.get("verified", ""),
            row.get("sent", ""),
            Text(f"{row.get('unverified') or row.get('sent_plain') or ''}", "yellow"),
            Text(counts(_failures(row)), "red"),
        )
        for row in rows
    )
    return Group(
        *parts,
        Text(),
        table(
            (
                "Bus",
                "Message",
                "State",
                ">Per s",
                ">Verified",
                ">Sent",
                ">Unprotected",
                "Rejected or not sent",
            ),
            messages,
        ),
    )


def _diagnostics_line(row: DiagnosticsStatus) -> str:
    who = f"{row['tester']} is logged in as {row['role']}" if row["tester"] else "nobody is logged in"
    refused = (
        f"; {what} refused: {counts(n)}"
        for what, n in (("log-ins", row["logins_refused"]), ("requests", row["requests_refused"]))
        if n
    )
    return f"On {row['bus']}, {who}; {row['logins']:,} log-ins{''.join(refused)}"


def _bus_state(bus: BusStatus) -> Text:
    state = bus["state"]
    if bus["no_ack"]:
        return Text("no ACK", "red")
    if state == "passive":
        return Text("error-passive", "yellow")
    return Text("up") if state == "active" else Text(state.replace("_", "-"), "red")


def _failures(row: MessageStatus) -> dict[str, int]:
    e2e = {f"E2E {result}": count for result, count in row.get("e2e", {}).items() if result != "ok"}
    return row.get("rejected", row.get("not_sent", {})) | e2e
