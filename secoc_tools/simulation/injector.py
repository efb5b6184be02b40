"""Someone on the bus with no keys, who records everything and sends it again in every shape."""

from collections import deque
from functools import partial

from dbc.frames import FD_FLAGS, padded
from dbc.model import Bus
from keymgmt.session import messages
from keymgmt.session.messages import ID_BYTES, Kind
from keymgmt.session.time.frames import TimeKind, kind_of
from secoc.core.key_channels import KeyChannels
from secoc.core.port import ignore
from secoc.core.timers import Timers
from secoc.links.link import Frame
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World

TRICKS = ("replay", "replay_run", "splice", "truncate", "reflect", "alter", "junk")
_RECORDED_FRAMES = 2000
_RUN_FRAMES = 60
_RECORDED_PAGES = 4


class Injector:
    def __init__(self, world: World) -> None:
        self._world, self._random = world, world.schedule.random
        self._timers = Timers(lambda: world.schedule.now)
        self._ids = {name: _ids_of(wire.bus) for name, wire in world.wires.items()}
        self._recorded: dict[str, deque[Frame]] = {
            name: deque(maxlen=_RECORDED_FRAMES) for name in world.wires
        }
        self._key_ids = {
            name: {i for ids in wire.bus.key_ids.values() for i in ids} for name, wire in world.wires.items()
        }
        self._joins: dict[str, list[bytes]] = {}  # each node's latest challenge, and the pages after it
        self._mouths = self._controllers()
        ears = {name: controller.port for name, controller in self._controllers().items()}
        KeyChannels(
            ears, self._timers, "listener", [r.name for r in world.vehicle.session_roles], self._overhear
        )
        for name, wire in world.wires.items():
            for up, _ in wire.bus.key_ids.values():  # reassembling these would only cost time
                ears[name].listen(up, ignore)
            wire.on_frame = partial(self._record, name, set(self._ids[name]))

    def play(self, trick: str) -> None:
        buses = [name for name, frames in self._recorded.items() if frames]
        if not buses:
            return
        random, bus = self._random, self._random.choice(buses)
        recorded = self._recorded[bus]
        at = len(recorded) - 1 - int(len(recorded) * random.random() ** 3)  # mostly the recent past
        can_id, data, flags = recorded[at]
        if trick == "replay_run":
            return self._send(bus, *list(recorded)[at : at + random.randrange(2, _RUN_FRAMES)])
        if trick == "splice":
            other = random.choice([frame[1] for frame in recorded if frame[0] == can_id])
            cut = random.randint(0, len(data))
            data = data[:cut] + other[cut:]
        elif trick == "truncate":
            data = data[: random.randint(0, len(data))]
        elif trick == "reflect":
            bus = random.choice(buses)
            partners = [ids for ids in self._world.wires[bus].bus.key_ids.values() if can_id in ids]
            can_id = sum(partners[0]) - can_id if partners else random.choice(self._ids[bus])
        elif trick == "alter" and data:
            data = (int.from_bytes(data) ^ (1 << random.randrange(8 * len(data)))).to_bytes(len(data))
        elif trick == "junk":
            data = random.randbytes(len(data))
        self._send(bus, (can_id, data, flags))

    def impersonate_service(self, node: str, seconds: float) -> None:
        """Answer the node's join with its previous challenge, and then with the pages that followed."""
        if node not in self._joins:
            return
        challenge, *pages = self._joins[node]
        controllers, schedule = self._controllers(), self._world.schedule
        for controller in controllers.values():
            controller.side = 1

        def answer(node: str, route: int, message: bytes, now: float) -> bool:
            if messages.kind_of(message) == Kind.HELLO:
                echo = message[2:][:ID_BYTES]
                channels.send(node, route, messages.plain(Kind.CHALLENGE, echo + challenge[2:][ID_BYTES:]))
            elif messages.kind_of(message) == Kind.PROOF:
                for page in pages:
                    channels.send(node, route, page)
            return True

        channels = KeyChannels(
            {n: c.port for n, c in controllers.items()}, self._timers, "service", [node], answer
        )
        for controller in controllers.values():
            schedule.at(schedule.now + seconds, controller.remove)

    def impersonate_timekeepers(self, node: str) -> None:
        """Replay the answers that the node's last request got, and all that followed them."""
        for bus, recorded in self._recorded.items():
            ids = [
                can_id
                for (_, speaker), can_id in self._world.wires[bus].bus.time_ids.items()
                if speaker == node
            ]
            frames = [frame for frame in recorded if frame[0] not in self._key_ids[bus]]
            asked = [
                at
                for at, frame in enumerate(frames)
                if frame[0] in ids and kind_of(frame[1]) == TimeKind.REQUEST_HEAD
            ]
            if asked:
                self._send(bus, *frames[asked[-1] :][: 3 * _RUN_FRAMES])

    def _controllers(self) -> dict[str, Controller]:
        controllers = {
            name: Controller(wire, "injector", self._hear, lambda event: None)
            for name, wire in self._world.wires.items()
        }
        for controller in controllers.values():
            controller.hostile = True
        return controllers

    def _hear(self, controller: Controller, frame: Frame, injected: bool) -> None:
        controller.port.receive(*frame, self._world.schedule.now)
        if controller.side:  # only the impostor sends, and so has timers that matter
            self._tick()

    def _tick(self) -> None:
        schedule = self._world.schedule
        self._timers.run(schedule.now)
        if self._timers.next < schedule.now + 0.1:
            schedule.at(self._timers.next, self._tick)

    def _record(self, bus: str, ids: set[int], frame: Frame) -> None:
        if frame[0] in ids:
            self._recorded[bus].append(frame)

    def _overhear(self, node: str, route: int, message: bytes, now: float) -> bool:
        if messages.kind_of(message) == Kind.CHALLENGE:
            self._joins[node] = [message]
        elif messages.kind_of(message) == Kind.PAGE and 0 < len(self._joins.get(node, ())) <= _RECORDED_PAGES:
            self._joins[node].append(message)
        return True

    def _send(self, bus: str, *frames: Frame) -> None:
        """In the order given, which a controller's queue would not keep."""
        mouth, schedule = self._mouths[bus], self._world.schedule
        for number, (can_id, data, _) in enumerate(frames):
            data = data.ljust(padded(len(data)), b"\0")[: 64 if mouth.wire.bus.fd else 8]
            when = schedule.now + number * mouth.port.full_frame_s(can_id)
            schedule.at(when, mouth.transmit, can_id, data, FD_FLAGS if len(data) > 8 else 0)


def _ids_of(bus: Bus) -> list[int]:
    transfers = (frame[0] for message in bus.secured if message.by_transport for frame in message.frames())
    return list(dict.fromkeys((*bus.security_ids, *transfers)))
