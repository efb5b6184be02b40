"""What the key service says about its keys and its nodes. docs/keys.md explains how to read it."""

from typing import TypedDict

from keymgmt.session.static_keys import StaticStatus


class UpdateStatus(TypedDict):
    earlier: list[str]
    outdated: list[str]
    finishes_in_s: int


class UnverifiedRow(TypedDict):
    """What a node has reported of a message in observe mode. Without a message, it stands for all others."""

    node: str
    bus: str
    message: str
    count: int


class KeyStatus(StaticStatus):
    generation: int
    rotating: bool
    groups: int  # how many message keys there are
    nodes: dict[str, str]
    pending: list[str]
    waiting_for: dict[str, list[str]]
    removed_holders: dict[str, list[str]]
    cannot_start_alone: list[str]
    differences: dict[str, list[str]]
    observing: list[str]
    unverified: list[UnverifiedRow]
    version: str
    versions: dict[str, str]
    update: UpdateStatus | None
