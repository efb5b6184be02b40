"""A simulated ECU that runs the C library. The simulator's faults reach it through its port."""

import math
from collections import Counter
from functools import partial

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from msgspec.structs import replace

from dbc.frames import fault
from dbc.message import Secured
from keymgmt.events import Event
from keymgmt.records import Holdings, StoredKey
from keymgmt.session.derivation import stored_subject_at, subject_code
from keymgmt.session.needs import needs_of
from keymgmt.storage import image
from secoc_tools.firmware.tables import Tables
from secoc_tools.simulation.hosts import NodeHost
from tests.c.binding import FOREVER, CEvent, Handle, Status
from tests.c.build import load
from tests.c.flash import Flash
from tests.c.node import CNode

_FIRST_REJECTION, _LAST_REJECTION = CEvent.REORDERED, CEvent.NO_TIME
_KINDS = {CEvent.BAD_TIME_FRAME: "sync_rejected", CEvent.BAD_KEY_MESSAGE: "key_message_rejected"}
_WRAPS_AFTER_MS = 2500  # so that every test takes the clock past its end


class Agent:
    def __init__(self, host):
        self._host, self._machine = host, host.machine

    @property
    def joined(self):
        return self._machine.has(Status.JOINED)

    @property
    def why_stopped(self):
        return self._machine.stopped

    def receive(self, route, message, now):
        """Returns whether the message was of any use."""
        host, before = self._host, self._machine.count(CEvent.BAD_KEY_MESSAGE)
        for data in segments(message):
            host.run(self._machine.receive, host.buses[route].key_ids[host.name][1], data, 0, route)
        return self._machine.count(CEvent.BAD_KEY_MESSAGE) == before


def segments(message):
    """ISO-TP, in classic frames."""
    if len(message) < 8:
        return [bytes([len(message)]) + message]
    rest = (message[at : at + 7] for at in range(6, len(message), 7))
    first = (0x1000 | len(message)).to_bytes(2) + message[:6]
    return [first, *(bytes([0x20 | number % 16]) + part for number, part in enumerate(rest, 1))]


class Machine(CNode):
    """With what the simulator and the bench ask of a station."""

    @property
    def membership(self):
        return self

    @property
    def ready(self):
        return self.has(Status.READY)

    @property
    def stopped(self):
        return self.has(Status.STOPPED)

    @property
    def agent(self):
        return Agent(self._platform)

    def status(self):
        domain, place = self.tables.role.domains[0], self.call("probe_timekeeper")
        time = {
            "keeping": self.has(Status.KEEPING_TIME),
            "timekeeper": domain.timekeepers[place] if place >= 0 else None,
            "asleep": not self.has(Status.AWAKE),
            "in_step": self.ready and self.has(Status.AWAKE),
        }
        return {"time": {domain.bus: time}, "can_start_alone": not self.count(CEvent.STORE_FAILED)}


class CHost(NodeHost):
    """It is flashed anew whenever the simulator has changed its store."""

    def __init__(self, stage, role, *, has_trng=True, has_she=False, joining=True, plant=None, aes_budget=0):
        super().__init__(stage, role)
        self.flash = Flash(stage.schedule.random, image.default_bank_bytes(len(needs_of(role))))
        self.has_trng, self.has_she, self.joining = has_trng, has_she, joining
        unused = {"random": has_trng, "mac": has_she, "read": role.static_keys, "busy": False}
        self.without = {name for name, is_there in unused.items() if not is_there}  # of the port's functions
        self.keys_used, self.plain, self.aes_budget = set(), [], aes_budget
        self.takes_frames, self._plant, self._sends = True, plant, Counter()
        self._flashed = self._aes = self._tables = None
        self.starts, self._hsm_resets, self._kept_time = 0, 0, False

    def run(self, work, *arguments):
        super().run(self._work_and_poll, work, arguments)

    @property
    def blocks(self):
        return self.machine.blocks if self.machine else 0

    def stop(self):
        self.flash.power_off()
        if self.machine and self._flashed is self.hardware.keys.contents:
            self._read_flash()
        super().stop()

    def send(self, message, data):
        self.run(self._send, message, data)

    def _send(self, message, data):
        observer, bus = self.stage.observer, [bus.name for bus in self.buses].index(message.bus)
        observer.offered(message, data)
        if isinstance(message, Secured):
            observer.sealed(message, None, data, 0, self.revoked_in)
        self._sends[message] += 1
        if message in self._tables.messages and self._sends[message] % 3:  # both calls get their turns
            self.result = self.machine.send(self._tables.messages.index(message), data)
        else:
            self.result = self.machine.send_frame(message.id, data, message.flags, bus)

    def _boot(self, ports):
        if self._flashed is not self.hardware.keys.contents:
            self._write_flash()
        if not (self._tables and self._tables.vehicle is self.files and self._tables.role is self.role):
            self._tables = Tables(self.files, self.role, joining=self.joining)
        self.starts += 1
        self._alarm = self._timers.timer(lambda now: None)  # it polls after whatever wakes it
        for number, port in enumerate(ports.values()):
            port.fallback = partial(self._receive, number)
        machine = Machine(
            load(self._tables, self._plant), self._tables, self.flash, self, self.without, self.starts
        )
        machine.port.aes_budget = self.aes_budget
        self.result = machine.start()
        return machine

    def _receive(self, bus, can_id, data, flags, now):
        if self.machine.receive(can_id, data, flags, bus):
            self.plain.append((can_id, data, flags))
            if isinstance(message := self.buses[bus].message_at(can_id), Secured):
                self.stage.observer.violated(5, f"{self.name} took {message.name} as a plain frame")

    def _work_and_poll(self, work, arguments):
        work(*arguments)
        for _ in range(1000):
            if wait_ms := self.machine.poll():
                break
        assert wait_ms, "it always has something to do"
        self._note_status(self.machine.has(Status.KEEPING_TIME))
        now_ms = math.floor(1000 * self.stage.schedule.now + 1e-6)
        self._alarm.set(math.inf if wait_ms == FOREVER else (now_ms + wait_ms) / 1000)

    def _note_status(self, keeps_time):
        self.events["keeping_time"] += keeps_time and not self._kept_time
        self._kept_time = keeps_time

    def _state(self):
        return self.machine.state(), self.flash.operations

    def _device_key(self):
        return [bytes.fromhex(half) for half in self.hardware.keys.contents.devices[self.name]]

    def _write_flash(self):
        store, seed = self.hardware.keys, self.stage.schedule.random.randbytes(16)
        device = self._device_key() if self.role.has_session_keys else None
        self._she = device if self.has_she else None
        in_chip = sorted(self.role.static_keys)[:1] if self.has_she else ()
        fixed = image.fixed_rows(store, self.role, self.hardware.counters.values, in_chip)
        self.flash.load(
            image.pack_bank(self.name, store.holdings, None if self._she else device, seed, fixed)
        )
        self._flashed = store.contents

    def _read_flash(self):
        storage_key, revocations, head, rows = self.flash.read()
        subjects = {subject_code(need.subject): need.subject for need in needs_of(self.role)}
        keys = {
            subjects.get(code) or stored_subject_at(code): tuple(StoredKey(*key) for key in row)
            for code, row in rows.items()
        }
        holdings = Holdings(storage_key, keys, revocations, head)
        if self._flashed is self.hardware.keys.contents:
            self._flashed = self.hardware.keys.contents = replace(self._flashed, holdings=holdings)

    # The port.

    def use_key(self, handle, value, decrypt):
        self._aes = None
        if handle == Handle.NONE:
            return True
        self.hardware.step()
        if self.hardware.hsm_resets != self._hsm_resets:  # the port loses one call
            self._hsm_resets = self.hardware.hsm_resets
            return False
        if handle != Handle.SESSION:
            assert decrypt == (handle == Handle.DEVICE_WRAP)
            assert (value is None) == self.has_she
            value = value or self._she[decrypt]
        self.keys_used.add(value)
        cipher = Cipher(algorithms.AES(value), modes.ECB())
        self._aes = cipher.decryptor() if decrypt else cipher.encryptor()
        return not self.hardware.hsm_failing

    def cipher(self, block):
        return None if self.hardware.hsm_failing else self._aes.update(block)

    def mac(self, name, data):
        return None if self.hardware.hsm_failing else self.hardware.keys.static(name).cmac(data)

    def now_ms(self):
        return math.floor(1000 * self.stage.schedule.now + 1e-6) - _WRAPS_AFTER_MS

    def transmit(self, bus, can_id, data, flags):
        assert fault(can_id, len(data), flags) is None
        if self.takes_frames:
            self._transmit(self.controllers[self.buses[bus].name], can_id, data, flags)
        return self.takes_frames

    def pending(self, bus, can_id):
        return self.controllers[self.buses[bus].name].port.departures.pending(can_id)

    def may_write(self, offset):
        """The simulator's cut comes in one of the change's first steps, or in the erase after its seal."""
        hardware, flash = self.hardware, self.flash
        if hardware.cut_in_write == 1:
            flash.cut_at, hardware.cut_in_write = (
                flash.operations + self.stage.schedule.random.randint(1, 4),
                0,
            )
        elif hardware.cut_in_write and offset == 0:
            flash.cut_at, hardware.cut_in_write = flash.operations + 2, 0
        hardware.step()
        return not hardware.disk_full

    def deliver(self, message, verified, can_id, data, flags):
        observer, layout = self.stage.observer, message.layout
        payload = data[layout.header_bytes :][: layout.length] if message.carrier == "inline" else data
        observer.received(self.name, self.ledger, message, payload if verified else None)
        if verified and message.has_session_key:
            observer.timely(self.name, message, payload)
            observer.believed(self.name, self._flashed.holdings.revocations, message, payload)

    def report(self, event, subject):
        if event == CEvent.KEYS_STORED:
            self.hardware.store_writes += 1
            self._read_flash()
        if _FIRST_REJECTION <= event <= _LAST_REJECTION:
            message = self._tables.messages[subject]
            self._report(Event("rejected", bus=message.bus, message=message.name, reason=event.name.lower()))
        elif event not in (CEvent.SENT, CEvent.SENT_PLAIN, CEvent.VERIFIED):
            self._report(Event(_KINDS.get(event, event.name.lower())))
