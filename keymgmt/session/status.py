"""What the key service says about its keys and its nodes. docs/keys.md explains how to read it."""

from typing import TypedDict


class UpdateStatus(TypedDict):
    earlier: list[str]
    outdated: list[str]
    finishes_in_s: int


class KeyStatus(TypedDict):
    generation: int
    rotating: bool
    groups: int  # how many message keys there are
    nodes: dict[str, str]
    pending: list[str]
    waiting_for: dict[str, list[str]]
    removed_holders: dict[str, list[str]]
    cannot_start_alone: list[str]
    differences: dict[str, list[str]]
    version: str
    versions: dict[str, str]
    update: UpdateStatus | None
