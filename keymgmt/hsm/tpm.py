"""Stored keys inside a TPM 2.0. The key store holds a blob that only this TPM can load.

A TPM that does no AES-CBC for programs seals each key instead, and the key is then used in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dbc.errors import InputError, suggest
from keymgmt.hsm import Key, Use
from keymgmt.hsm.modes import BLOCK_BYTES, ModesKey
from keymgmt.hsm.openssl import OpensslHsm
from keymgmt.hsm.tpm_commands import PERSISTENT_HANDLES, NotInThisTpmError, Tpm

DEFAULT_DEVICE = "/dev/tpmrm0"
SEALED = "sealed:"

_OPTIONS = ("device", "parent")
_WHY_NO_DA = (
    "so a few power cuts would lock this ECU out; make a parent with `tpm2_createprimary -a "
    "'fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|decrypt|noda'`"
)


class TpmHsm(OpensslHsm):
    """A TPM is far too slow for frames, so volatile keys are in memory.

    Each operation connects, loads its key and flushes it, so other programs can use the TPM in between.
    """

    def __init__(self, options: Mapping[str, Any], folder: Path) -> None:
        super().__init__(options, folder)
        if unknown := options.keys() - set(_OPTIONS):
            name = min(unknown)
            raise InputError(f"unknown tpm option {name!r}{suggest(name, _OPTIONS)}")
        self.device = folder / str(options.get("device", DEFAULT_DEVICE))
        self._parent = options.get("parent")
        if self._parent is not None and not (
            isinstance(self._parent, int) and self._parent in PERSISTENT_HANDLES
        ):
            raise InputError("the tpm option `parent` must be a persistent handle, such as 0x81000001")

    def random(self, count: int) -> bytes:
        with Tpm(self.device) as tpm:
            return tpm.random(count)

    def store(self, material: bytes, use: Use) -> str:
        with Tpm(self.device) as tpm:
            if self._parent and not tpm.outlasts_power_cuts(self._parent):
                raise InputError(f"the TPM's key {self._parent:#x} lacks noDA, {_WHY_NO_DA}")
        try:
            with Tpm(self.device) as tpm:
                record = tpm.create_aes(self._parent or tpm.aes_primary(), material).hex()
            self.load(record, use).cmac(b"")  # some TPMs take an AES key, and have no command to use it
        except NotInThisTpmError:
            with Tpm(self.device) as tpm:
                record = SEALED + tpm.seal(self._parent or tpm.ecc_primary(), material).hex()
        return record

    def load(self, record: str, use: Use) -> Key:
        if not record.startswith(SEALED):
            return ModesKey(self, partial(self._loaded, bytes.fromhex(record)))
        with Tpm(self.device) as tpm:
            sealed = tpm.load(self._parent or tpm.ecc_primary(), bytes.fromhex(record.removeprefix(SEALED)))
            return self.import_key(tpm.unseal(sealed), use)

    @contextmanager
    def _loaded(self, blob: bytes) -> Iterator[_TpmAes]:
        with Tpm(self.device) as tpm:
            yield _TpmAes(tpm, tpm.load(self._parent or tpm.aes_primary(), blob))


class _TpmAes(NamedTuple):
    tpm: Tpm
    handle: int

    def encrypt(self, iv: bytes, blocks: bytes) -> bytes:
        return self.tpm.cbc(self.handle, iv, blocks, decrypt=False)

    def decrypt(self, block: bytes) -> bytes:
        return self.tpm.cbc(self.handle, bytes(BLOCK_BYTES), block, decrypt=True)
