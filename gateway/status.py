"""What a daemon says about itself, to `top`, `keys status` and the metrics."""

from typing import TypedDict

from secoc.core.session.service_station import StationStatus
from secoc.core.status import BusStatus, NodeStatus

RouteStatus = TypedDict(
    "RouteStatus",
    {
        "from": str,
        "to": str,
        "action": str,
        "message": str,
        "forwarded": int,
        "dropped": dict[str, int],
        "latency_counts": list[int],
        "latency_sum_s": float,
    },
)


class PoolStatus(TypedDict):
    keys: int
    low: int
    high: int


class EntropyStatus(TypedDict):
    sources: list[str]
    failed: dict[str, str]


class ServerStatus(StationStatus):
    vehicle: str
    pool: PoolStatus
    entropy: EntropyStatus
    enrolment_open: list[str]
    buses: dict[str, BusStatus]


class ReportRow(TypedDict):
    node: str
    bus: str
    message: str
    reason: str
    count: int
    time: float


class CollectorStatus(TypedDict):
    reports: list[ReportRow]
    reports_unwritten: int


class ServiceStatus(ServerStatus, CollectorStatus):
    pass


class DiagnosticsStatus(TypedDict):
    bus: str  # the tester's
    tester: str | None
    role: str | None
    logins: int
    logins_refused: dict[str, int]
    requests_refused: dict[str, int]


class ForwarderStatus(NodeStatus):
    diagnostics: list[DiagnosticsStatus]
    data_plane: str
    data_plane_cause: str
    routes: list[RouteStatus]
    service_failure: str  # why the key service that it hosts is down, if it is
