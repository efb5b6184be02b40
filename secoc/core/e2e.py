"""End-to-end protection: an alive counter and a CRC inside the payload, which guard against faults.

It goes on before the MAC and is checked after it. docs/e2e.md has the layouts and the plug-in's interface.
"""

from binascii import crc_hqx
from collections import Counter
from typing import Any, Protocol

from crccheck.crc import Crc8Autosar, Crc8GsmA, Crc32Autosar

from dbc.config.schema import E2eTable
from dbc.e2e import area_of, header_bits, nibbles_of
from dbc.errors import InputError
from dbc.message import Message
from keymgmt.plugins import load_plugin


class E2eProfile(Protocol):
    """A plug-in is called with the message's CAN id and its `options`, and gives one of these."""

    counter_values: int

    def protect(self, data: bytes, counter: int) -> bytes:
        """With this counter and the right sum, whatever was in their places."""

    def counter(self, data: bytes) -> int: ...


class _Profile1:
    """And 11, which has fewer ways to use the data id."""

    counter_values = 15

    def __init__(self, settings: E2eTable) -> None:
        self._at, self._mode = settings.offset_bytes, settings.data_id_mode
        self._high, self._low = divmod(settings.data_id or 0, 0x100)
        self._counter_bit, self._data_id_bit = nibbles_of(settings)

    def protect(self, data: bytes, counter: int) -> bytes:
        frame, at, low, high = bytearray(data), self._at, self._low, self._high
        _set_nibble(frame, self._counter_bit, counter)
        if self._mode == "nibble":
            _set_nibble(frame, self._data_id_bit, high)
        data_id = {
            "both": [low, high],
            "nibble": [low, 0],
            "low": [low],
            "alternating": [(low, high)[counter % 2]],
        }
        frame[at] = Crc8GsmA.calc(bytes(data_id[self._mode]) + frame[:at] + frame[at + 1 :])
        return bytes(frame)

    def counter(self, data: bytes) -> int:
        return (data[self._counter_bit // 8] >> self._counter_bit % 8) & 0xF


class _Profile2:
    """And 22, which may lie anywhere."""

    counter_values = 16

    def __init__(self, settings: E2eTable) -> None:
        self._at, self._data_ids = settings.offset_bytes, settings.data_ids

    def protect(self, data: bytes, counter: int) -> bytes:
        frame, at = bytearray(data), self._at
        _set_nibble(frame, 8 * (at + 1), counter)
        frame[at] = Crc8Autosar.calc(frame[:at] + frame[at + 1 :] + bytes([self._data_ids[counter]]))
        return bytes(frame)

    def counter(self, data: bytes) -> int:
        return data[self._at + 1] & 0xF


class _Profile4:
    counter_values = 0x10000

    def __init__(self, settings: E2eTable) -> None:
        self._at, self._data_id = settings.offset_bytes, (settings.data_id or 0).to_bytes(4)

    def protect(self, data: bytes, counter: int) -> bytes:
        head = data[: self._at] + len(data).to_bytes(2) + counter.to_bytes(2) + self._data_id
        tail = data[self._at + 12 :]
        return head + int(Crc32Autosar.calc(head + tail)).to_bytes(4) + tail

    def counter(self, data: bytes) -> int:
        return int.from_bytes(data[self._at + 2 : self._at + 4])


class _Profile5:
    counter_values = 0x100

    def __init__(self, settings: E2eTable) -> None:
        self._at, self._data_id = settings.offset_bytes, (settings.data_id or 0).to_bytes(2, "little")

    def protect(self, data: bytes, counter: int) -> bytes:
        head, tail = data[: self._at], bytes([counter]) + data[self._at + 3 :]
        return head + crc_hqx(head + tail + self._data_id, 0xFFFF).to_bytes(2, "little") + tail

    def counter(self, data: bytes) -> int:
        return data[self._at + 2]


_PROFILES: dict[int, Any] = {
    1: _Profile1,
    2: _Profile2,
    4: _Profile4,
    5: _Profile5,
    11: _Profile1,
    22: _Profile2,
}


def _set_nibble(frame: bytearray, bit: int, value: int) -> None:
    at, shift = divmod(bit, 8)
    frame[at] = (frame[at] & ~(0xF << shift)) | (value << shift)


class _E2eEnd:
    def __init__(self, message: Message) -> None:
        assert message.e2e
        self._message, self._settings = message, message.e2e
        self._least_bytes = max(area_of(message.e2e, 0).stop, -(-header_bits(message.e2e).bit_length() // 8))
        if isinstance(name := message.e2e.profile, str):
            plugin = load_plugin("secoc.e2e", name, "E2E profile", list(map(str, _PROFILES)))
            self._profile: E2eProfile = plugin(message.id, message.e2e.options)
        else:
            self._profile = _PROFILES[name](message.e2e)


class E2eSender(_E2eEnd):
    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self._next = 1 if self._settings.profile in (2, 22) else 0  # these two count before they send

    def protect(self, data: bytes) -> bytes:
        """`data` is as programs see it, so it may have room for an inline trailer."""
        payload = self._message.payload_bytes
        area = area_of(self._settings, len(payload))
        start, end = payload.start + area.start, payload.start + area.stop
        protected = self._profile.protect(data[start:end], self._next)
        if len(protected) != len(area):
            raise InputError(f"the E2E plug-in has changed the length of {self._message.name}; correct it")
        self._next = (self._next + 1) % self._profile.counter_values
        return data[:start] + protected + data[end:]


class E2eReceiver(_E2eEnd):
    """`results` counts `ok`, `some_lost`, `bad_crc`, `repeated` and `wrong_sequence`."""

    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self.results: Counter[str] = Counter()
        self._last: int | None = None

    def accepts(self, payload: bytes) -> bool:
        result = self._result(payload[: len(self._message.payload_bytes)])
        self.results[result] += 1
        return result in ("ok", "some_lost")

    def _result(self, payload: bytes) -> str:
        profile, area = self._profile, area_of(self._settings, len(payload))
        data = payload[area.start : area.stop]
        try:
            counter = profile.counter(data) if len(payload) >= self._least_bytes else -1
            if not 0 <= counter < profile.counter_values or profile.protect(data, counter) != data:
                return "bad_crc"
        except LookupError:  # a plug-in that has not thought of short frames
            return "bad_crc"
        last, self._last = self._last, counter
        step = 1 if last is None else (counter - last) % profile.counter_values
        if step > self._settings.max_counter_step:
            return "wrong_sequence"
        return {0: "repeated", 1: "ok"}.get(step, "some_lost")
