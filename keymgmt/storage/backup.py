"""Back up the key service's store, and put a backup in the place of a store that is lost."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from dbc.errors import InputError, SecocError
from dbc.files import read_text
from dbc.limits import MAX_STORE_BYTES
from dbc.model import SERVICE, Vehicle
from keymgmt.records import Testimony
from keymgmt.static_state import STATIC
from keymgmt.storage import envelope
from keymgmt.storage.folder import (
    STORE_FILE,
    has_store,
    open_store,
    reads_stores_of,
    store_folder,
    stores_at_hand,
)
from keymgmt.storage.recovery import Recovery, recover
from keymgmt.store import Contents, check_same_vehicle

DAMAGED_SUFFIX = ".damaged"


class _Backup(msgspec.Struct):
    backup_of: Contents


class Restored(NamedTuple):
    taken: bool  # or else the store that was there is at least as new, and has stayed
    vehicle_id: str
    revocations: int
    recovery: Recovery


def back_up(vehicle: Vehicle, path: Path, passphrase: str) -> Contents:
    """A store is replaced in one step, so this also gives a whole one while the service runs."""
    with open_store(vehicle, SERVICE, "read") as store:
        if path.is_file() and path.stat().st_size:
            _check_replaceable(path, passphrase, store.contents)
        envelope.write_file(path, envelope.encode(_Backup(store.contents), passphrase, store.contents.format))
        return store.contents


def restore(vehicle: Vehicle, path: Path, passphrase: str, named: Collection[str]) -> Restored:
    """A store that is no older than the backup stays as it is, so that no revocation is undone.

    No session, sync or time key of the backup is used again: it may have been retired since, and the
    backup does not know who has been given it.
    """
    backup = _read(path, passphrase)
    for node, store in stores_at_hand(vehicle):
        check_same_vehicle(backup.vehicle, store.contents.vehicle, f"{path}: the store of {node}")
    present = _present(vehicle)
    if present:
        check_same_vehicle(backup.vehicle, present.vehicle, f"{path}: the service's present store")
        if not _share_a_key(present, backup):
            raise InputError(
                f"{path}: it shares no key with {store_folder(vehicle, SERVICE)}, so it is another "
                "vehicle's; if you are sure, move that folder away"
            )
        if _has_all_of(present, backup):
            return Restored(False, present.vehicle, present.revocations, Recovery([], []))
    with open_store(vehicle, SERVICE, "provision") as store:
        if not reads_stores_of(store.contents.backend, backup.backend):
            raise InputError(f"{path}: made for the back end {backup.backend}, not {store.contents.backend}")
        # It is written once, so that a power cut cannot leave the backup without what the other stores know.
        draft = store.in_memory()
        draft.set_contents(_as_restored(backup, present))
        if backup.ledger is not UNSET and vehicle.pool_keys:
            draft.set_static_state(draft.ledger.static.restored(vehicle.loadable, len(backup.ledger.chain)))
        recovery = recover(vehicle, draft, _testimony_of(present), named)
        if backup.ledger is not UNSET and not all(each.startswith(STATIC) for each in draft.ledger.keys):
            draft.adopt((), (), all_named=False)
        store.set_contents(draft.contents)
        return Restored(True, backup.vehicle, backup.revocations, recovery)


def _read(path: Path, passphrase: str) -> Contents:
    try:
        backup, encrypted = envelope.decode(path, read_text(path, MAX_STORE_BYTES), _Backup, passphrase)
    except envelope.DamagedError:
        raise InputError(f"{path}: not a backup, or damaged; give a file from `secoc keys backup`") from None
    if not encrypted or backup.backup_of.owner != SERVICE:
        raise InputError(f"{path}: not a backup; give a file from `secoc keys backup`")
    return backup.backup_of


def _check_replaceable(path: Path, passphrase: str, contents: Contents) -> None:
    """Only an earlier backup of the same store has nothing that the new one lacks."""
    try:
        earlier = _read(path, passphrase)
    except InputError:
        raise InputError(f"{path}: this is no backup under this passphrase; name another file") from None
    if not (_share_a_key(contents, earlier) and _has_all_of(contents, earlier)):
        raise InputError(
            f"{path}: this backup is another vehicle's, or newer than the store; name another file"
        )


def _share_a_key(one: Contents, other: Contents) -> bool:
    return not set(one.devices.values()).isdisjoint(other.devices.values())


def _has_all_of(present: Contents, backup: Contents) -> bool:
    """The present store may itself have come from an older backup, and have grown another way since."""
    covers = all(
        present.ledger is not UNSET and present.ledger.covers(t) for t in _testimony_of(backup).values()
    )
    return covers and backup.devices.keys() <= present.devices.keys() and _age(present) >= _age(backup)


def _present(vehicle: Vehicle) -> Contents | None:
    """A store that is damaged is put aside."""
    if not has_store(vehicle, SERVICE):
        return None
    with suppress(envelope.DamagedError), open_store(vehicle, SERVICE, "read") as store:
        return store.contents
    path = store_folder(vehicle, SERVICE) / STORE_FILE
    try:
        os.replace(path, path.with_name(STORE_FILE + DAMAGED_SUFFIX))
    except OSError as error:
        raise SecocError(f"{path}: it is damaged, and cannot be moved away: {error.strerror}") from None
    return None


def _testimony_of(present: Contents | None) -> dict[str, Testimony]:
    """It may have come from an older backup, and have revocations of its own since."""
    if present is None or present.ledger is UNSET:
        return {}
    revocations = len(present.ledger.chain)
    return {SERVICE: Testimony(revocations, present.ledger.head(revocations))}


def _age(contents: Contents) -> tuple[int, int]:
    return contents.revocations, 0 if contents.ledger is UNSET else contents.ledger.generation


def _as_restored(backup: Contents, present: Contents | None) -> Contents:
    """What only the store that it replaces has is kept."""
    if backup.ledger is UNSET:
        return backup
    ledger = replace(backup.ledger, due=frozenset(), restored_at=len(backup.ledger.chain), all_named=False)
    if present is None or present.ledger is UNSET:
        return replace(backup, ledger=ledger)
    return replace(
        backup,
        ledger=replace(ledger, owners=present.ledger.all_owners | ledger.all_owners),
        devices=present.devices | backup.devices,
        revoked=backup.revoked | (present.revoked - backup.devices.keys()),
    )
