"""A daemon's status as Prometheus metrics, read only when they are scraped."""

import math
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import Any, get_args
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from dbc.model import SERVICE
from gateway.daemons.forwarder import Forwarder
from gateway.routing.tally import LATENCY_BUCKETS_S
from gateway.status import ForwarderStatus, ServiceStatus
from secoc.core.status import MessageState, TimeStatus

_MESSAGE, _ROUTE = ("bus", "message"), ("from", "to", "action", "message")
_COUNTERS = (  # name, section, field, labels, help; a field that is a table adds the label `reason`
    ("sent", "messages", "sent", _MESSAGE, "PDUs secured and sent"),
    ("not_sent", "messages", "not_sent", _MESSAGE, "PDUs that could not be sent"),
    ("sent_plain", "messages", "sent_plain", _MESSAGE, "Payloads sent without a trailer in observe mode"),
    ("own_id", "messages", "own_id", _MESSAGE, "Frames that another node sent under this node's id"),
    ("verified", "messages", "verified", _MESSAGE, "PDUs verified"),
    ("unverified", "messages", "unverified", _MESSAGE, "PDUs delivered unverified in observe mode"),
    ("rejected", "messages", "rejected", _MESSAGE, "PDUs that failed verification"),
    (
        "other_sources",
        "messages",
        "other_sources",
        _MESSAGE,
        "Frames of a secured PGN from an unlisted address",
    ),
    ("route_forwarded", "routes", "forwarded", _ROUTE, "Frames or PDUs that a route carried"),
    ("route_dropped", "routes", "dropped", _ROUTE, "Frames or PDUs that a route dropped"),
    ("logins", "diagnostics", "logins", ("bus",), "Testers that have logged in"),
    ("logins_refused", "diagnostics", "logins_refused", ("bus",), "Log-ins refused"),
    ("requests_refused", "diagnostics", "requests_refused", ("bus",), "Diagnostic requests refused"),
    ("e2e", "messages", "e2e", _MESSAGE, "Verified PDUs by their E2E result"),
    ("bus_received", "buses", "received", ("bus",), "Frames received"),
    ("bus_error_frames", "buses", "error_frames", ("bus",), "Error frames received"),
    ("bus_overflows", "buses", "overflows", ("bus",), "Frames lost because they were not read in time"),
    ("bus_dropped", "buses", "dropped", ("bus",), "Frames dropped from the transmit queue"),
    ("bus_rejected", "buses", "rejected", ("bus",), "Syncs and key messages rejected"),
)


class StatusMetrics:
    def __init__(self, node: Forwarder | None, service: Callable[[], ServiceStatus | None]) -> None:
        self._node, self._service = node, service

    def collect(self) -> Iterator[Metric]:
        times: dict[str, TimeStatus] = {}
        if service := self._service():
            yield from _service_metrics(service)
            times |= service["time"]
        if self._node:
            yield from _node_metrics(node := self._node.status())
            times |= node["time"]
        yield from _time_metrics(times)


def _service_metrics(service: ServiceStatus) -> Iterator[Metric]:
    for name, text, value in (
        ("pool_keys", "Keys ready in the pool", service["pool"]["keys"]),
        ("entropy_failed", "Failed sources", len(service["entropy"]["failed"])),
        ("key_age_seconds", "Time since the last rotation", service["key_age_s"]),
        ("key_generation", "The active generation", service["generation"]),
        ("nodes_pending", "Nodes without the newest keys", len(service["pending"])),
    ):
        yield GaugeMetricFamily(f"secoc_{name}", text, value)
    yield _nodes("secoc_waited_for", "1 for a node that holds up a change of keys", service["waiting_for"])
    yield _nodes(
        "secoc_cannot_start_alone", "1 for a node that needs the service", service["cannot_start_alone"]
    )
    yield _nodes("secoc_observing", "1 for a node that receives in observe mode", service["observing"])
    yield _counter(
        "secoc_reported_unverified",
        "Frames that a node has reported as failing in observe mode",
        service["unverified"],
        "count",
        ("node", *_MESSAGE),
    )
    yield from _version_metrics(service)
    yield from _report_metrics(service)


def _report_metrics(service: ServiceStatus) -> Iterator[Metric]:
    labels = ["node", "bus", "message", "reason"]
    reported = CounterMetricFamily("secoc_reported", "Bad frames that a node has reported", labels=labels)
    for row in service["reports"]:
        reported.add_metric([row["node"], row["bus"], row["message"], row["reason"]], row["count"])
    yield reported
    yield CounterMetricFamily(
        "secoc_reports_unwritten", "Reports that an output did not take", service["reports_unwritten"]
    )


def _nodes(name: str, text: str, nodes: Iterable[str]) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=["node"])
    for node in nodes:
        gauge.add_metric([node], 1)
    return gauge


def _version_metrics(service: ServiceStatus) -> Iterator[Metric]:
    yield GaugeMetricFamily("secoc_update_open", "Whether an update is unfinished", bool(service["update"]))
    running = GaugeMetricFamily(
        "secoc_files_version", "1 for the files that a node runs", labels=["node", "version"]
    )
    for node, version in {SERVICE: service["version"], **service["versions"]}.items():
        running.add_metric([node, version], 1)
    yield running


def _time_metrics(times: dict[str, TimeStatus]) -> Iterator[Metric]:
    keeper = GaugeMetricFamily(
        "secoc_timekeeper", "1 for the node whose time is followed", labels=["bus", "node"]
    )
    in_step = GaugeMetricFamily("secoc_in_step", "Whether the bus's time is known", labels=["bus"])
    asleep = GaugeMetricFamily("secoc_asleep", "Whether the bus's time rests", labels=["bus"])
    for bus, time in times.items():
        if time["timekeeper"]:
            keeper.add_metric([bus, time["timekeeper"]], 1)
        in_step.add_metric([bus], time["in_step"])
        asleep.add_metric([bus], time["asleep"])
    if times:
        yield from (keeper, in_step, asleep)


def _counter(
    name: str, text: str, rows: Iterable[Mapping[str, Any]], field: str, labels: Sequence[str]
) -> Metric:
    by_reason = field in ("not_sent", "rejected", "dropped", "logins_refused", "requests_refused", "e2e")
    counter = CounterMetricFamily(name, text, labels=[*labels, "reason"] if by_reason else labels)
    for row in rows:
        values = [row[label] for label in labels]
        if by_reason:
            for reason, count in row[field].items():
                counter.add_metric([*values, reason], count)
        else:
            counter.add_metric(values, row[field])
    return counter


def _node_metrics(status: ForwarderStatus) -> Iterator[Metric]:
    buses: list[Mapping[str, Any]] = [
        {**bus, "bus": name, "passive": bus["state"] == "passive"} for name, bus in status["buses"].items()
    ]
    sections: dict[str, Sequence[Mapping[str, Any]]] = {
        "messages": status["messages"],
        "routes": status["routes"],
        "diagnostics": status["diagnostics"],
        "buses": buses,
    }
    for name, section, field, labels, text in _COUNTERS:
        yield _counter(
            f"secoc_{name}", text, (row for row in sections[section] if field in row), field, labels
        )
    yield GaugeMetricFamily("secoc_ready", "Whether the node has its keys", status["ready"])
    yield GaugeMetricFamily(
        "secoc_key_service_failed",
        "Whether the key service that it hosts is down",
        bool(status["service_failure"]),
    )
    states = GaugeMetricFamily("secoc_message_state", "1 for its present state", labels=[*_MESSAGE, "state"])
    for row, state in product((row for row in status["messages"] if "state" in row), get_args(MessageState)):
        states.add_metric([row["bus"], row["message"], state], row["state"] == state)
    yield states
    for name, field, text in (
        ("bus_up", "up", "Whether the link is open, and the controller on the bus"),
        ("bus_error_passive", "passive", "Whether the controller is error-passive"),
        ("bus_no_ack", "no_ack", "Whether frames wait in vain for another node to acknowledge them"),
        ("queue_depth", "queued", "Frames waiting"),
    ):
        gauge = GaugeMetricFamily(f"secoc_{name}", text, labels=["bus"])
        for bus in buses:
            gauge.add_metric([bus["bus"]], bus[field])
        yield gauge
    unprotected = GaugeMetricFamily("secoc_unprotected", "1 for a message in observe mode", labels=_MESSAGE)
    for row in (row for row in status["messages"] if "mode" in row):
        unprotected.add_metric([row["bus"], row["message"]], row["mode"] == "observe")
    yield unprotected
    latency = HistogramMetricFamily(
        "secoc_forwarding_seconds", "From a frame's arrival to handing it on", labels=_ROUTE
    )
    bounds = ["+Inf" if bound == math.inf else str(bound) for bound in LATENCY_BUCKETS_S]
    for route in sections["routes"]:
        buckets = list(zip(bounds, accumulate(route["latency_counts"]), strict=True))
        latency.add_metric([route[label] for label in _ROUTE], buckets, route["latency_sum_s"])
    yield latency


class _Handler(WSGIRequestHandler):
    timeout = 2

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(WSGIServer):
    """One client at a time, so that idle connections cannot use up the gateway's descriptors."""

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def handle_error(self, request: object, client_address: object) -> None:
        pass


def serve_metrics(host: str, port: int, metrics: StatusMetrics) -> Callable[[], None]:
    """Returns the function that stops it."""
    registry = CollectorRegistry()
    registry.register(metrics)
    server = _Server(host, port)
    server.set_app(make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, args=(0.1,), name="secoc-metrics", daemon=True).start()

    def stop() -> None:
        threading.Thread(target=server.shutdown, daemon=True).start()  # it would wait for a slow client
        server.server_close()

    return stop
