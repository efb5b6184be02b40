"""An ECU's HSM and disk, which can fail, and through which its power can be cut at any step."""

from collections.abc import Callable, Mapping
from pathlib import Path

from dbc.errors import SecocError
from keymgmt.hsm import Hsm, HsmError, Key, KeyLostError, Use
from keymgmt.hsm.openssl import OpensslKey
from keymgmt.store import Contents, KeyStore
from secoc.core.counters import CounterStore


class PowerCut(BaseException):
    """No `except Exception` in the product can hold it up."""


class Hardware(Hsm):
    def __init__(self, owner: str, clock: Callable[[], float]) -> None:
        super().__init__({}, Path())
        self.keys = KeyStore(Contents(owner, "simulated"), self, write=self._write_store)
        self.counters = _Counters(self)
        self.clock = clock
        self.hsm_failing = self.disk_full = False
        self.hsm_resets = self.store_writes = 0
        self.steps_to_live = 0  # 0: no cut is planned
        self.cut_in_write = 0  # the steps to live from the next write of its store

    def step(self) -> None:
        if self.steps_to_live:
            self.steps_to_live -= 1
            if not self.steps_to_live:
                raise PowerCut

    def import_key(self, material: bytes, use: Use) -> Key:
        return _Key(self, material, volatile=True)

    def load(self, record: str, use: Use) -> Key:
        return _Key(self, bytes.fromhex(record), volatile=False)

    def write(self) -> None:
        self.step()
        if self.disk_full:
            raise SecocError("the disk is full")

    def _write_store(self, contents: Contents) -> None:
        """The power may go before the new file is in place, or after."""
        if self.cut_in_write:
            self.steps_to_live, self.cut_in_write = self.cut_in_write, 0
        self.write()
        self.keys.contents = contents
        self.store_writes += 1
        self.step()


class _Counters(CounterStore):
    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._hardware = hardware

    def save(self, values: Mapping[str, int]) -> None:
        self._hardware.write()
        super().save(values)
        self._hardware.step()

    def save_soon(self, values: Mapping[str, int]) -> None:
        self.trouble = "the disk is full" if self._hardware.disk_full else None
        if not self.trouble:
            self.save(values)


class _Key(OpensslKey):
    def __init__(self, hardware: Hardware, material: bytes, *, volatile: bool) -> None:
        super().__init__(material)
        self._hardware, self._destroyed = hardware, False
        self._resets = hardware.hsm_resets if volatile else None

    def cmac(self, data: bytes) -> bytes:
        self._use()
        return super().cmac(data)

    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        self._use()
        return super().encrypt(nonce, associated, plaintext)

    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        self._use()
        return super().decrypt(nonce, associated, ciphertext, tag)

    def wrap(self, key: Key) -> bytes:
        assert isinstance(key, _Key)
        self._use()
        key._use()
        return super().wrap(key)

    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        self._use()
        return self._hardware.import_key(super().unwrap(wrapped, use).export(), use)

    def destroy(self) -> None:
        self._destroyed = True

    def _use(self) -> None:
        hardware = self._hardware
        assert not self._destroyed, "a destroyed key was used"
        hardware.step()
        if hardware.hsm_failing:
            raise HsmError("the HSM does not answer")
        if self._resets is not None and self._resets != hardware.hsm_resets:
            raise KeyLostError("the HSM was reset")
