"""Refuse an output that would take the place of a store, a vehicle's file or the command's own input."""

import re
from collections.abc import Iterator
from pathlib import Path

import click

from dbc.errors import InputError
from dbc.files import keep_out_of_git
from dbc.model import SERVICE, Vehicle
from keymgmt.storage.folder import COUNTER_FILE, STORE_FILE, hsm_settings

BACKUP, DATABASE, DRIVE_KEYS, IMAGE = "a backup", "a DBC", "a file of drive keys", "a store image"

ARXML = "an ARXML file"

_OUTPUT_OPTIONS = ("output", "html", "junit")
_INPUTS = "secoc.inputs"
_HEAD_BYTES = 4096
# What any vehicle's files begin with
_KINDS = {
    BACKUP: re.compile(rb'\{\s*"format": \d+,\s*"salt"'),
    DRIVE_KEYS: re.compile(rb'\{\s*"format": \d+,\s*"content": \{\s*"runs"'),
    "a key store's file": re.compile(rb'\{\s*"format": ?\d+,\s*"(content|entry)"'),
    IMAGE: re.compile(rb"SEKS|(:\w+\s+)?:\w{8}53454B53"),
    "a private key": re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY"),
}
_KIND_OF_SUFFIX = {".dbc": DATABASE, ".arxml": ARXML, ".toml": "a vehicle's file"}


def check_output(path: Path, vehicle: Vehicle | None, *, may_replace: str = "") -> str | None:
    """Returns the kind of the file that is there, if that is the one which it `may_replace`."""
    if str(path) == "-":
        return None
    if (path.resolve().parent / STORE_FILE).exists():
        raise InputError(f"{path}: this is in the folder of a key store; name another place")
    if not path.is_file():
        return None
    for other, what in _files_in_use(vehicle):
        if other.is_file() and path.samefile(other):
            raise InputError(f"{path}: the output would replace {what}; name another file")
    kind = _kind_of(path.resolve())
    if kind not in (None, may_replace):
        raise InputError(
            f"{path}: the output would replace {kind}; name another file, or remove this one first"
        )
    return kind


def note_input(path: Path) -> None:
    """For a file that is only a part of an argument."""
    click.get_current_context().meta.setdefault(_INPUTS, []).append(path)


def hide_secret(path: Path, vehicle: Vehicle) -> None:
    """Keep one file out of git, where it is likely to be added along with others."""
    path = path.resolve()
    in_a_repository = any((folder / ".git").exists() for folder in path.parents)
    if path.is_file() and (in_a_repository or path.is_relative_to(vehicle.path.resolve().parent)):
        keep_out_of_git(path.parent, ["/" + re.sub(r"([^\w.-])", r"\\\1", path.name)])


def _kind_of(path: Path) -> str | None:
    if path.name in (STORE_FILE, COUNTER_FILE):
        return "a key store's file"
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(b"\xff"):  # a C node has erased the first bank, and has its store in the second
            file.seek(path.stat().st_size // 2)
            head = file.read(_HEAD_BYTES)
    kinds = (kind for kind, pattern in _KINDS.items() if pattern.match(head))
    return next(kinds, _KIND_OF_SUFFIX.get(path.suffix.lower()) if head else None)


def _files_in_use(vehicle: Vehicle | None) -> Iterator[tuple[Path, str]]:
    context = click.get_current_context()
    arguments = [value for name, value in context.params.items() if name not in _OUTPUT_OPTIONS]
    for value in (*arguments, context.meta.get(_INPUTS, ())):
        for each in value if isinstance(value, tuple | list) else [value]:
            if isinstance(each, Path):
                yield each, "the input"
    if vehicle is None:
        return
    yield vehicle.path, "the vehicle's file"
    sources = (file for bus in vehicle.buses.values() for file in bus.files)
    yield from ((file, "a source DBC, which is never rewritten") for file in sources)
    settings = [hsm_settings(vehicle, owner) for owner in (SERVICE, *vehicle.roles)]
    names = [name for each in settings for name in (each.passphrase_file, *each.options.values())]
    if enrolment := vehicle.key_service.enrolment:
        names += [enrolment.ca, enrolment.certificate, enrolment.private_key]
    names += [vehicle.collector.json, vehicle.collector.idsm]
    yield from (
        (vehicle.resolve(name), "a file that the vehicle names") for name in names if isinstance(name, str)
    )
