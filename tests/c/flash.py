"""NOR flash for a C node's store, and a reader of the store that follows docs/microcontrollers.md."""

import ctypes
import zlib

from keymgmt.storage.image import FIRST_KEY_ROW, KEY, MAGIC, ROW_BYTES, SEAL, SUBJECT
from secoc_tools.simulation.hardware import PowerCut


class Flash:
    """A write only clears bits. A power cut leaves any of the bits that it was changing unchanged."""

    def __init__(self, random, bank_bytes=4096):
        self.bank_bytes, self._random = bank_bytes, random
        self.banks = [ctypes.create_string_buffer(b"\xff" * bank_bytes, bank_bytes) for _ in range(2)]
        self.operations = 0
        self.cut_at = self.fail_at = self.lie_at = None  # the number of an operation

    def load(self, bank):
        self.banks[0].raw, self.banks[1].raw = bank.ljust(self.bank_bytes, b"\xff"), b"\xff" * self.bank_bytes

    def erase(self, bank):
        return self._change(bank, 0, b"\xff" * self.bank_bytes)

    def write(self, bank, offset, row):
        assert offset % ROW_BYTES == 0
        assert self.banks[bank][offset : offset + ROW_BYTES] == b"\xff" * ROW_BYTES
        return self._change(bank, offset, row)

    def _change(self, bank, offset, new):
        self.operations += 1
        place = slice(offset, offset + len(new))
        if self.operations == self.cut_at:
            old, mask = int.from_bytes(self.banks[bank][place]), self._random.getrandbits(8 * len(new))
            mask = self._random.choice((mask, mask, 0, -1))
            self.banks[bank][place] = (old & ~mask | int.from_bytes(new) & mask).to_bytes(len(new))
            raise PowerCut
        if self.operations not in (self.fail_at, self.lie_at):
            self.banks[bank][place] = new
        return self.operations != self.fail_at

    def read(self):
        """The newest whole bank: its storage key, revocations, head, and each subject code's keys."""
        whole = [bank for bank in (each.raw for each in self.banks) if _is_whole(bank)]
        bank = max(whole, key=lambda bank: SEAL.unpack_from(bank)[3])
        _, _, rows, _, revocations, head, storage_key = SEAL.unpack_from(bank)
        keys = {}
        for start in range(FIRST_KEY_ROW * ROW_BYTES, rows * ROW_BYTES, ROW_BYTES):
            listed = KEY.iter_unpack(bank[start + SUBJECT.size : start + ROW_BYTES])
            keys[SUBJECT.unpack_from(bank, start)[0]] = [key for key in listed if key[0]]
        assert list(keys) == sorted(keys)
        return storage_key, revocations, head, keys


def _is_whole(bank):
    magic, _, rows, *_ = SEAL.unpack_from(bank)
    crc = zlib.crc32(bank[: SEAL.size] + bank[ROW_BYTES : rows * ROW_BYTES])
    return magic == MAGIC and crc.to_bytes(4) == bank[SEAL.size : ROW_BYTES]
