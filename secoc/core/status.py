"""What a node says about itself. docs/python.md explains each key, and JSON has the same ones."""

from typing import Literal, NotRequired, TypedDict

MessageState = Literal["never", "ok", "failing", "timed_out"]


class MessageStatus(TypedDict):
    bus: str
    message: str
    # At a sender
    sent: NotRequired[int]
    not_sent: NotRequired[dict[str, int]]
    sent_plain: NotRequired[int]  # in observe mode
    own_id: NotRequired[int]
    # At a receiver
    state: NotRequired[MessageState]
    mode: NotRequired[Literal["enforce", "observe"]]
    verified: NotRequired[int]
    unverified: NotRequired[int]
    rejected: NotRequired[dict[str, int]]
    other_sources: NotRequired[int]
    e2e: NotRequired[dict[str, int]]
    # In a daemon
    data_plane: NotRequired[str]
    data_plane_cause: NotRequired[str]


class BusStatus(TypedDict):
    up: bool
    state: str
    no_ack: bool
    received: int
    error_frames: int
    overflows: int
    queued: int
    dropped: dict[str, int]
    rejected: dict[str, int]


class TimeStatus(TypedDict):
    timekeeper: str | None
    keeping: bool
    in_step: bool
    asleep: bool
    period: int
    run_age_s: float


class MembershipStatus(TypedDict):
    generation: int
    period: int
    time: dict[str, TimeStatus]
    joined: bool
    version: str
    can_start_alone: bool
    lacking_keys: list[str]
    differences: list[str]


class NodeStatus(MembershipStatus):
    node: str
    vehicle: str
    ready: bool
    cause: str
    buses: dict[str, BusStatus]
    messages: list[MessageStatus]
    blocked: dict[str, str]
    not_received: list[str]
    unprotected: list[str]


class ProgramStatus(NodeStatus):
    unread_dropped: int


def without_session_keys() -> MembershipStatus:
    return MembershipStatus(
        generation=0,
        period=0,
        time={},
        joined=False,
        version="",
        can_start_alone=True,
        lacking_keys=[],
        differences=[],
    )
