"""A C node on a model of a real chip.

It runs in a 10 ms task, which empties a receive queue behind the generated filters, sends, and polls once. Its
three mailboxes leave by id. Its flash has ECC, is slow, and tears. Its AES may be an HSM's, whose time counts.
"""

import math
from collections import deque

from dbc.errors import InputError
from secoc_tools.firmware.drivers import filters, receive_queue_frames, transmit_queue_frames
from secoc_tools.firmware.tables import Tables
from secoc_tools.simulation.hosts import NodeHost
from tests.c.binding import Controller, Status
from tests.c.flash import Flash
from tests.c.host import CHost

TASK_S = 0.01
HSM_BLOCK_S = 50e-6  # and twice that to load a key
MAILBOXES = 3


class ChipHost(CHost):
    """With no `transmit_queue`, its driver refuses a second frame of an id that is pending."""

    def __init__(
        self, stage, role, *, erase_s=0.02, block_s=0.0, transmit_queue=True, receive_queue=None, **options
    ):
        super().__init__(stage, role, **options)
        sizes = self.flash.bank_bytes, self.flash.counter_bytes
        self.flash = Flash(
            stage.schedule.random, *sizes, ecc=True, clock=self._now, erase_s=erase_s, write_s=0.0003
        )
        self.without -= {"read", "busy"}
        self.block_s, self.mailboxes = block_s, MAILBOXES
        self._has_queue, self._receive_queue = transmit_queue, receive_queue
        self.task_blocks, self.overruns = [], 0
        self._task_began = 0

    def send(self, message, data):
        if self.machine and not self.asleep:
            self._to_send.append((message, data))

    def now_ms(self):
        return super().now_ms() + math.floor(1000 * self.block_s * (self.blocks - self._task_began))

    def transmit(self, bus, can_id, data, flags):
        controller = self.controllers[self.buses[bus].name]
        if self._has_queue:
            has_room = len(controller.outbox) < self._transmit_queues[bus]
        else:
            has_room = len(controller.loaded) < MAILBOXES and all(
                each[0] != can_id for each in controller.loaded
            )
        return has_room and super().transmit(bus, can_id, data, flags)

    def _now(self):
        return self.stage.schedule.now

    def _boot(self, ports):
        machine, tables = super()._boot(ports), self._tables
        for controller in self.controllers.values():
            controller.one_of_an_id = True
        self._filters = [filters(tables, bus) for bus in self.buses]
        self._transmit_queues = [transmit_queue_frames(tables, bus) for bus in self.buses]
        self._depth = self._receive_queue or sum(
            receive_queue_frames(tables, bus, passing)
            for bus, passing in zip(self.buses, self._filters, strict=True)
        )
        self._arrived, self._to_send, self._states = deque(), deque(), {}
        self._alarm = self._timers.timer(self._task)
        self._alarm.set(self._now() + TASK_S * self.stage.schedule.random.random())
        return machine

    def _work_and_poll(self, work, arguments):
        work(*arguments)

    def _receive(self, bus, can_id, data, flags, now):
        if not any(each.passes(can_id) for each in self._filters[bus]):
            return
        if len(self._arrived) < self._depth:
            self._arrived.append((bus, can_id, data, flags, now))
        else:
            self.overruns += 1
            self._states[bus] = Controller.OVERRUN

    def _task(self, now):
        self._task_began = self.blocks
        self._tell_of_controllers()
        while self._arrived:
            super()._receive(*self._arrived.popleft())
        while self._to_send:
            self._send(*self._to_send.popleft())
        self.machine.poll()
        self._note_status(self.machine.has(Status.KEEPING_TIME))
        self.task_blocks.append(self.blocks - self._task_began)
        self._task_began = self.blocks
        self._alarm.set(now + max(TASK_S, self.block_s * self.task_blocks[-1]))

    def _tell_of_controllers(self):
        for number, bus in enumerate(self.buses):
            state = Controller.BUS_OFF if self.controllers[bus.name].off else Controller.ACTIVE
            was = self._states.get(number, Controller.ACTIVE)
            if was == Controller.OVERRUN:
                self.machine.call("secoc_note_controller", number, was)
            if state != was:
                self.machine.call("secoc_note_controller", number, state)
            self._states[number] = state


def some_in_c(random, share, plant=None):
    """For a World: about this share of the nodes that can be in C are, on chips of every kind."""
    chosen = {}

    def make_host(stage, role):
        if role.name not in chosen:
            chosen[role.name] = [random.random() < chance for chance in (share, 0.5, 0.5, 0.5)]
        in_c, has_trng, has_she, on_a_chip = chosen[role.name]
        try:
            Tables(stage.vehicle, role)
        except InputError:
            in_c = False
        if (
            not (in_c and (role.has_session_keys or role.static_keys))
            or role.name == stage.vehicle.gateway.node
        ):
            return NodeHost(stage, role)
        return (ChipHost if on_a_chip else CHost)(
            stage, role, has_trng=has_trng, has_she=has_she, plant=plant
        )

    return make_host
