"""A node's store as the two banks of flash that a C node reads. docs/microcontrollers.md gives the format."""

import fcntl
import io
import secrets
import struct
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from cryptography.hazmat.primitives.keywrap import aes_key_wrap

from dbc.errors import InputError
from dbc.model import Role
from keymgmt.chain import HEAD_BYTES
from keymgmt.hsm import KEY_BYTES, WRAPPED_BYTES, HsmError
from keymgmt.records import Holdings
from keymgmt.session.derivation import CODE_BYTES, NAME_BYTES, name_code, static_subject, subject_code
from keymgmt.session.keyring import Keyring
from keymgmt.session.needs import needs_of
from keymgmt.storage.marks import MARKS_IN_ROW, marks_of, seed_rows
from keymgmt.store import KeyStore

MAGIC = b"SEKS"
FORMAT = 2  # the newest; an image with no fixed rows has format 1
ROW_BYTES = 64
FIRST_KEY_ROW = 2
COUNTER_BANK_BYTES = 32768  # on Linux, and as `generate` assumes
LINUX_COUNTER_BYTES = 2 * COUNTER_BANK_BYTES + ROW_BYTES  # the odd row shows that a file has them

# Magic, format, rows, sequence, revocations, head, wrapped storage key. The CRC ends the row.
SEAL = struct.Struct(f">4sHHII{HEAD_BYTES}s{WRAPPED_BYTES}s4x")
# The device key's halves, the seed for a chip with no TRNG, the node, whether the device key is there,
# and how many fixed rows follow. Those hold what the key service knows nothing of: imported keys and their
# counters.
DEVICE = struct.Struct(f">{KEY_BYTES}s{KEY_BYTES}s{KEY_BYTES}s{NAME_BYTES}s?xH4x")
SUBJECT = struct.Struct(f">{CODE_BYTES}s2x")
KEY = struct.Struct(f">I{WRAPPED_BYTES}s")

_CLEAR, _WRAPPED = 1, 2
_ERASED = b"\xff"
_LEAST_DEFAULT_BYTES = 4096
_MAX_BANK_BYTES = 4 << 20
_MAX_HEX_BYTES = 6 * _MAX_BANK_BYTES
_ADDRESS_SPACE = 1 << 32


def export(
    store: KeyStore,
    role: Role,
    counters: Mapping[str, int],
    bank_bytes: int | None,
    *,
    with_device_key: bool,
    in_chip: Collection[str] = (),
) -> bytes:
    """With room for every key that the node needs, even if the store has yet to get them.

    The second bank is blank, so that flashing the image also replaces whatever an earlier store left.
    """
    node, holdings = store.contents.owner, store.holdings
    device = device_key(store) if role.has_session_keys and with_device_key else None
    fixed = fixed_rows(store, role, counters, in_chip)
    bank = pack_bank(node, holdings, device, secrets.token_bytes(KEY_BYTES), fixed)
    subjects = max(len(needs_of(role)), len(holdings.keys)) + len(fixed)
    least = (FIRST_KEY_ROW + subjects) * ROW_BYTES
    size = default_bank_bytes(subjects) if bank_bytes is None else bank_bytes
    if size % ROW_BYTES or not least <= size <= _MAX_BANK_BYTES:
        raise InputError(
            f"a bank for {node} has from {least:,} to {_MAX_BANK_BYTES:,} bytes, "
            f"in rows of {ROW_BYTES}; not {size:,}"
        )
    return bank.ljust(2 * size, _ERASED)


def fixed_rows(
    store: KeyStore, role: Role, counters: Mapping[str, int], in_chip: Collection[str] = ()
) -> list[bytes]:
    """A node with a device key has its static keys wrapped under that, since a SHE may hold it."""
    keys, rows = {name: store.static(name) for name in sorted(role.imported_keys)}, []
    for name in (each for each in keys if each not in in_chip):
        try:
            form, value = _CLEAR, keys[name].export()
        except HsmError as error:
            raise InputError(
                f"the key {name!r} cannot leave its HSM ({error}); "
                "load it into the chip, and use --without-key"
            ) from None
        if role.has_session_keys:
            form, value = _WRAPPED, aes_key_wrap(device_key(store)[1], value)
        rows.append(subject_code(static_subject(name)) + bytes([form, 0]) + value)
    holdings = store.holdings
    with closing(
        Keyring(store, role.name, lambda: holdings.storage_key, lambda s: holdings.keys.get(s, ()))
    ) as ring:
        keys |= {name: key for name in role.pool_keys if (key := ring.first(static_subject(name)))}
        return rows + seed_rows(role, keys, counters, holdings.revocations)


def most_fixed_rows(role: Role) -> int:
    return len(role.imported_keys) + -(-len(marks_of(role)) // MARKS_IN_ROW)


def default_bank_bytes(subjects: int) -> int:
    """A power of two with room for twice the keys, since an update keeps the old ones for a time."""
    wanted = (FIRST_KEY_ROW + 2 * subjects) * ROW_BYTES
    return max(_LEAST_DEFAULT_BYTES, 1 << (wanted - 1).bit_length())


def device_key(store: KeyStore) -> tuple[bytes, bytes]:
    """The MAC half and the wrap half."""
    node = store.contents.owner
    device = store.device(node)
    if device is None:
        raise InputError(f"{node} has no device key; run `secoc provision`")
    try:
        return device.mac.export(), device.wrap.export()
    except HsmError as error:
        raise InputError(
            f"the device key of {node} cannot leave its HSM ({error}); "
            f"give the node a software back end under [nodes.NAME.hsm], and run `secoc keys replace`"
        ) from None


def pack_bank(
    node: str,
    holdings: Holdings,
    device: tuple[bytes, bytes] | None,
    seed: bytes,
    fixed: Sequence[bytes] = (),
) -> bytes:
    key_rows = [
        SUBJECT.pack(subject_code(subject)) + b"".join(KEY.pack(key.id, key.wrapped) for key in keys)
        for subject, keys in holdings.keys.items()
        if keys
    ]
    mac, wrap = device or (b"", b"")
    rows = [
        DEVICE.pack(mac, wrap, seed, name_code(node), device is not None, len(fixed)),
        *fixed,
        *sorted(key_rows),
    ]
    body = b"".join(row.ljust(ROW_BYTES, b"\0") for row in rows)
    seal = SEAL.pack(
        MAGIC,
        FORMAT if fixed else 1,
        1 + len(rows),
        0,
        holdings.revocations,
        holdings.head,
        holdings.storage_key,
    )
    return seal + zlib.crc32(seal + body).to_bytes(4) + body


def check_replaceable(path: Path, node: str, revocations: int) -> bytes:
    """Only an image as `export` wrote it has nothing that a new one would lose.

    Returns the counters that a node on Linux has put behind its banks, which the new image must keep.
    """
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"{path}: a C node is running on this image; name another file") from None
        banks = file.read(_MAX_HEX_BYTES)
    if banks.startswith(b":"):
        banks = _from_intel_hex(banks)
    has_counters = len(banks) > LINUX_COUNTER_BYTES and len(banks) // ROW_BYTES % 2
    end = len(banks) - (LINUX_COUNTER_BYTES if has_counters else 0)
    banks, counters = banks[:end], banks[end:]
    first, second = banks[: len(banks) // 2].ljust(2 * ROW_BYTES), banks[len(banks) // 2 :]
    magic, _, _, sequence, recorded, _, _ = SEAL.unpack_from(first)
    if magic != MAGIC or sequence or second.strip(_ERASED) or recorded > revocations:
        raise InputError(
            f"{path}: a C node has stored keys or revocations in this image, which a new one would erase; "
            "keep it, or remove it if its ECU has been replaced"
        )
    if DEVICE.unpack_from(first, ROW_BYTES)[3] != name_code(node):
        raise InputError(f"{path}: this is the image of another node; name another file")
    return counters


def _from_intel_hex(text: bytes) -> bytes:
    from intelhex import IntelHex, IntelHexError

    try:
        return bytes(IntelHex(io.StringIO(text.decode("latin-1"))).tobinstr())
    except IntelHexError:
        return b""


def as_intel_hex(image: bytes, address: int) -> bytes:
    from intelhex import IntelHex

    if not 0 <= address <= _ADDRESS_SPACE - len(image):
        raise InputError(f"an image of {len(image):,} bytes at {address:#x} does not fit 32-bit addresses")
    records, text = IntelHex(), io.StringIO()
    records.frombytes(image, address)
    records.write_hex_file(text)
    return text.getvalue().encode()
