"""Provision many vehicles from one set of files. Each gets its own keys, and a manifest of fingerprints."""

import hashlib
import multiprocessing
import os
import re
import signal
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET

from dbc.errors import InputError, check_limit, folded
from dbc.files import read_text, write_bytes
from dbc.model import SERVICE, Vehicle
from keymgmt.hsm import Key
from keymgmt.hsm.backends import CHIPS
from keymgmt.session.keyring import Keyring
from keymgmt.storage.folder import folder_name, hsm_settings, make_folder, open_store
from keymgmt.storage.provision import provision, store_owners
from keymgmt.store import KeyStore

MANIFEST_FILE = "manifest.json"
MAX_ID_CHARS = 64
MAX_IDS = 100_000

_MANIFEST_FORMAT = 1
_MAX_FOLDER_NAME_BYTES = 255
_worker_vehicle: Vehicle


_TITLE = re.compile(r"(?i)(vehicle[ _-]?)?(vin|fin|id|serial|chassis)s?([ _-]?(number|no\.?))?|vehicles?")


def clean_id(text: str, where: str) -> str:
    vehicle_id = unicodedata.normalize("NFC", text.strip())
    if not vehicle_id or not vehicle_id.isprintable() or "\ufffd" in vehicle_id:
        raise InputError(f"{where}: an id is printable UTF-8 text, and {vehicle_id[:MAX_ID_CHARS]!r} is not")
    if len(vehicle_id) > MAX_ID_CHARS or len(folder_name(vehicle_id)) > _MAX_FOLDER_NAME_BYTES:
        raise InputError(f"{where}: an id has {MAX_ID_CHARS} letters at most, or 28 that are not ASCII")
    return vehicle_id


def read_ids(path: Path) -> list[str]:
    """One on each line, as a spreadsheet saves one column too."""
    lines = read_text(path, 4 * MAX_ID_CHARS * MAX_IDS).split("\n")
    ids: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(lines, 1):
        cell = _only_cell(line, f"{path}:{number}")
        if cell and (ids or not _TITLE.fullmatch(cell)):
            vehicle_id = clean_id(cell, f"{path}:{number}")
            first, _ = ids.setdefault(folded(vehicle_id), (number, vehicle_id))
            if first != number:
                raise InputError(f"{path}:{number}: {vehicle_id} is on line {first} too; remove one")
            check_limit(path, len(ids), MAX_IDS, "ids")
    return [vehicle_id for _, vehicle_id in ids.values()]


def _only_cell(line: str, where: str) -> str:
    cells = [cell for each in re.split(r"[,;\t]", line) if (cell := each.strip().strip("\"'").strip())]
    if len(cells) > 1:
        raise InputError(f"{where}: this line has {len(cells)} columns; save only the one with the ids")
    return "".join(cells)


def with_stores_in(vehicle: Vehicle, folder: Path) -> Vehicle:
    return replace(
        vehicle, stores=msgspec.structs.replace(vehicle.stores, folder=folder.resolve().as_posix())
    )


def provision_vehicle(vehicle: Vehicle, vehicle_id: str) -> tuple[dict[str, list[str]], dict[str, Any]]:
    """Returns what each store gained, and the vehicle's part of a manifest, which is written beside them."""
    gained = provision(vehicle, vehicle_id)
    fingerprints: dict[str, str] = {}
    for owner in gained:
        with open_store(vehicle, owner, "read") as store:
            fingerprints |= _fingerprints(store)
    entry = {"id": vehicle_id, "fingerprints": dict(sorted(fingerprints.items()))}
    write_manifest(vehicle.resolve(vehicle.stores.folder), [entry])
    return gained, entry


def provision_fleet(
    vehicle: Vehicle, ids: Sequence[str], folder: Path
) -> Iterator[tuple[bool, dict[str, Any]]]:
    """On all cores. For each vehicle, yields whether it gained keys, and its part of the manifest."""
    for owner in store_owners(vehicle):
        if (backend := hsm_settings(vehicle, owner).backend.lower()) in CHIPS:
            raise InputError(
                f"the keys of {owner} go into a {backend} back end, which belongs to one vehicle; "
                "run `secoc provision --id` at each"
            )
    make_folder(folder)
    cores = len(os.sched_getaffinity(0))
    workers = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _start_worker, (vehicle,))
    try:
        yield from workers.map(_work, ((folder / folder_name(each), each) for each in ids))
    finally:
        workers.shutdown(cancel_futures=True)


def write_manifest(folder: Path, entries: Sequence[dict[str, Any]]) -> None:
    manifest = msgspec.json.format(msgspec.json.encode({"format": _MANIFEST_FORMAT, "vehicles": entries}))
    write_bytes(folder / MANIFEST_FILE, manifest + b"\n", 0o600)


def _start_worker(vehicle: Vehicle) -> None:
    global _worker_vehicle
    _worker_vehicle = vehicle
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Or a worker would hold its stores' locks against the next run."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _work(job: tuple[Path, str]) -> tuple[bool, dict[str, Any]]:
    folder, vehicle_id = job
    gained, entry = provision_vehicle(with_stores_in(_worker_vehicle, folder), vehicle_id)
    return any(gained.values()), entry | {"folder": folder.name}


def _fingerprints(store: KeyStore) -> dict[str, str]:
    contents = store.contents
    found = {f"static/{name}": _fingerprint(store.static(name)) for name in contents.static}
    if device := store.device(contents.owner):
        found[f"device/{contents.owner}"] = _fingerprint(device.mac)
    if contents.ledger is not UNSET:
        ledger = contents.ledger
        with closing(Keyring(store, SERVICE, lambda: ledger.storage_key, lambda subject: ())) as keyring:
            for subject, state in ledger.keys.items():
                found[subject] = _fingerprint(keyring.opened(subject, state.keys[0]))
    return found


def _fingerprint(key: Key) -> str:
    return hashlib.sha256(key.cmac(b"secoc fingerprint")).hexdigest()[:16]
