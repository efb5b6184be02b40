"""NOR flash for a C node's store and counters, and a reader of the store that follows the manual."""

import ctypes
import zlib

from keymgmt.storage.image import DEVICE, FIRST_KEY_ROW, KEY, MAGIC, ROW_BYTES, SEAL, SUBJECT
from secoc_tools.simulation.hardware import PowerCut

BLANK_ROW = b"\xff" * ROW_BYTES


class Flash:
    """A write only clears bits. A power cut leaves any of the bits that it was changing unchanged.

    With `ecc`, a torn row may fault when it is read, and takes no write even if it looks blank. With a
    `clock`, each operation takes its time, in which nothing else may touch the flash.
    """

    def __init__(
        self, random, bank_bytes=4096, counter_bytes=1024, *, ecc=False, clock=None, erase_s=0, write_s=0
    ):
        self.bank_bytes, self.counter_bytes, self._random = bank_bytes, counter_bytes, random
        self.all_banks = [
            ctypes.create_string_buffer(b"\xff" * size, size)
            for size in (bank_bytes,) * 2 + (counter_bytes,) * 2
        ]
        self.banks = self.all_banks[:2]
        self.ecc, self.clock, self.erase_s, self.write_s = ecc, clock, erase_s, write_s
        self.torn, self.faulting = set(), set()  # rows, as bank and offset
        self.operations = self.reads = 0
        self.log = []  # each write's bank and offset, and each erase's bank and None
        self.cut_at = self.fail_at = self.lie_at = None  # the number of an operation
        self._under_way = None

    def load(self, bank):
        for number, content in enumerate((bank.ljust(self.bank_bytes, b"\xff"), b"\xff" * self.bank_bytes)):
            self._finish(number, 0, content)

    def busy(self):
        if self._under_way and self.clock() >= self._under_way[0]:
            self._finish(*self._under_way[1:])
            self._under_way = None
        return self._under_way is not None

    def power_off(self):
        if self.busy():
            self._tear(*self._under_way[1:])
            self._under_way = None

    def read_row(self, bank, offset):
        """None if it faults."""
        assert (
            not self._under_way
            and offset % ROW_BYTES == 0
            and offset + ROW_BYTES <= len(self.all_banks[bank])
        )
        self.reads += 1
        return None if (bank, offset) in self.faulting else self.all_banks[bank][offset : offset + ROW_BYTES]

    def erase(self, bank):
        self.log.append((bank, None))
        return self._change(bank, 0, b"\xff" * len(self.all_banks[bank]), self.erase_s)

    def write(self, bank, offset, row):
        assert offset % ROW_BYTES == 0
        assert self.all_banks[bank][offset : offset + ROW_BYTES] == BLANK_ROW
        self.log.append((bank, offset))
        if (bank, offset) in self.torn:
            self.faulting.add((bank, offset))
            return True
        return self._change(bank, offset, row, self.write_s)

    def _change(self, bank, offset, new, seconds):
        assert not self._under_way
        self.operations += 1
        if self.operations == self.cut_at:
            self._tear(bank, offset, new)
            raise PowerCut
        if self.operations in (self.fail_at, self.lie_at):
            return self.operations != self.fail_at
        if self.clock:
            self._under_way = self.clock() + seconds, bank, offset, new
        else:
            self._finish(bank, offset, new)
        return True

    def _finish(self, bank, offset, new):
        self.all_banks[bank][offset : offset + len(new)] = new
        rows = {(bank, at) for at in range(offset, offset + len(new), ROW_BYTES)}
        self.torn, self.faulting = self.torn - rows, self.faulting - rows

    def _tear(self, bank, offset, new):
        place = slice(offset, offset + len(new))
        old, mask = int.from_bytes(self.all_banks[bank][place]), self._random.getrandbits(8 * len(new))
        mask = self._random.choice((mask, mask, 0, -1))
        self.all_banks[bank][place] = (old & ~mask | int.from_bytes(new) & mask).to_bytes(len(new))
        if self.ecc:
            rows = [(bank, at) for at in range(offset, offset + len(new), ROW_BYTES)]
            self.torn.update(rows)
            self.faulting.update(row for row in rows if self._random.random() < 0.6)

    def read(self):
        """The newest whole bank: its storage key, revocations, head, and each subject code's keys."""
        whole = [bank.raw for number, bank in enumerate(self.banks) if self._is_whole(number)]
        bank = max(whole, key=lambda bank: SEAL.unpack_from(bank)[3])
        _, _, rows, _, revocations, head, storage_key = SEAL.unpack_from(bank)
        first, keys = FIRST_KEY_ROW + DEVICE.unpack_from(bank, ROW_BYTES)[-1], {}
        for start in range(first * ROW_BYTES, rows * ROW_BYTES, ROW_BYTES):
            listed = KEY.iter_unpack(bank[start + SUBJECT.size : start + ROW_BYTES])
            keys[SUBJECT.unpack_from(bank, start)[0]] = [key for key in listed if key[0]]
        assert list(keys) == sorted(keys)
        return storage_key, revocations, head, keys

    def _is_whole(self, number):
        bank = self.banks[number].raw
        magic, _, rows, *_ = SEAL.unpack_from(bank)
        crc = zlib.crc32(bank[: SEAL.size] + bank[ROW_BYTES : rows * ROW_BYTES])
        faults = any(each == number and offset < rows * ROW_BYTES for each, offset in self.faulting)
        return magic == MAGIC and crc.to_bytes(4) == bank[SEAL.size : ROW_BYTES] and not faults
