"""The C library as a Python object. Its port is whatever object the test supplies."""

import ctypes
from ctypes import byref, c_size_t, string_at
from functools import cache
from operator import sub

from secoc_tools.firmware.bounds import FLASH_READS, bounds
from tests.c.binding import CEvent, CFrame, CPort, Handle, Result, State, Status

_bounds = cache(bounds)


class Disowned(bytes):
    """A right result, with which the port yet reports a failure."""


class CNode:
    """An exception in the port fails that call and every later one, and is raised when the library returns.

    Every call must keep to the bounds that `generate` prints.
    """

    def __init__(self, library, tables, flash, platform, without=(), starts=0):
        self.tables, self.flash, self._platform = tables, flash, platform
        self.library = library
        size = c_size_t.in_dll(self.library, "probe_memory_bytes").value
        self.memory = ctypes.create_string_buffer(b"\xa5" * size, size)
        self._raised, self.changes = None, []
        self.blocks = self.longest_call = 0  # of AES, with two for loading a key
        most = _bounds(tables)
        self._bounds = {"secoc_poll": most.poll, "secoc_receive": most.receive}
        self._bounds |= dict.fromkeys(("secoc_send", "secoc_send_frame"), most.send)
        self.port = CPort(starts=starts, bank_bytes=flash.bank_bytes, counter_bytes=flash.counter_bytes)
        self.port.banks[:] = [ctypes.addressof(bank) for bank in flash.banks]
        for name, kind in CPort._fields_:
            if hasattr(self, f"_{name}") and name not in without:
                setattr(self.port, name, kind(self._guarded(getattr(self, f"_{name}"))))

    def start(self):
        return Result(self.call("secoc_start", byref(self.port)))

    def poll(self):
        return self.call("secoc_poll") & 0xFFFF_FFFF

    def allow_erases(self, allowed):
        self.call("secoc_allow_erases", allowed)

    def receive(self, can_id, data, flags=0, bus=0):
        """Returns whether it is a plain frame."""
        return bool(self._call_with_frame("secoc_receive", can_id, data, flags, bus) & 0xFF)

    def send_frame(self, can_id, data, flags=0, bus=0):
        return Result(self._call_with_frame("secoc_send_frame", can_id, data, flags, bus))

    def send(self, number, data):
        return Result(self.call("secoc_send", number, data, c_size_t(len(data))))

    def sleep(self):
        self.call("secoc_sleep")

    def wake(self):
        self.call("secoc_wake")

    def has(self, status):
        return status in Status(self.call("secoc_status"))

    def message_state(self, number):
        return State(self.call("secoc_message_state", number)).name.lower()

    def count(self, event):
        return self.call("secoc_count", event)

    def state(self):
        state = ctypes.create_string_buffer(len(self.memory))
        return state[: self.call("probe_state", state)]

    def call(self, function, *arguments):
        flash, before = self.flash, (self.blocks, self.flash.reads, self.flash.operations)
        result = getattr(self.library, function)(self.memory, *arguments)
        if self._raised:
            raise self._raised
        if function in self._bounds:
            blocks, reads, operations = map(sub, (self.blocks, flash.reads, flash.operations), before)
            self.longest_call = max(self.longest_call, blocks)
            assert blocks <= self._bounds[function] or self.port.aes_budget, function
            assert (
                (reads <= FLASH_READS and operations <= 1)
                if function == "secoc_poll"
                else reads == operations == 0
            )
        return result

    def _call_with_frame(self, function, can_id, data, flags, bus):
        frame = CFrame(ctypes.cast(data, ctypes.c_void_p), can_id, len(data), flags, bus)
        return self.call(function, byref(frame))

    def _guarded(self, function):
        def call(context, *arguments):
            try:
                return False if self._raised else function(*arguments)
            except BaseException as error:
                self._raised = error
                return False

        return call

    def _use_key(self, handle, value, decrypt):
        self.blocks += 2 * (handle != Handle.NONE)
        return self._platform.use_key(Handle(handle), value and string_at(value, 16), decrypt)

    def _cipher(self, block):
        assert block % 4 == 0
        self.blocks += 1
        return self._fill(block, self._platform.cipher(string_at(block, 16)))

    def _mac(self, key, data, length, tag):
        self.blocks += 2 + -(-length // 16)
        return self._fill(tag, self._platform.mac(self.tables.static.keys[key], string_at(data, length)))

    def _read(self, bank, offset, row):
        value = self.flash.read_row(bank, offset)
        ctypes.memmove(row, value or b"\xff" * 64, 64)
        return value is not None

    def _busy(self):
        return self.flash.busy()

    def _random(self, block):
        return self._fill(block, self._platform.random(16))

    def _fill(self, block, value):
        return value is not None and ctypes.memmove(block, value, 16) and not isinstance(value, Disowned)

    def _now_ms(self):
        return self._platform.now_ms() & 0xFFFF_FFFF

    def _transmit(self, frame):
        return self._platform.transmit(frame[0].bus, *_unpacked(frame[0]))

    def _pending(self, bus, can_id):
        return self._platform.pending(bus, can_id)

    def _erase(self, bank):
        return self._platform.may_write(None) and self.flash.erase(bank)

    def _write(self, bank, offset, row):
        return self._platform.may_write(offset) and self.flash.write(bank, offset, string_at(row, 64))

    def _deliver(self, number, frame):
        self._platform.deliver(self.tables.messages[number], True, *_unpacked(frame[0]))

    def _deliver_unverified(self, number, frame):
        self._platform.deliver(self.tables.messages[number], False, *_unpacked(frame[0]))

    def _state_changed(self, number, state):
        self.changes.append((self.tables.messages[number].name, State(state).name.lower()))

    def _report(self, event, subject):
        self._platform.report(CEvent(event), subject)


def _unpacked(frame):
    return frame.id, string_at(frame.data, frame.length) if frame.length else b"", frame.flags
