"""Good and bad frames of a node's messages under the static test keys, and the updates that load those."""

from collections.abc import Iterator
from typing import Any

from dbc.frames import frame_text, padded
from dbc.message import MULTIPLE, NONE, SINGLE, Secured
from dbc.model import Bus, Role, She, Vehicle
from keymgmt import she
from keymgmt.session.static_keys import in_software
from secoc.core.freshness import Freshness, NoFreshness
from secoc.core.freshness.periods import NO_PERIOD, PeriodCounter
from secoc.core.freshness.single_counter import SingleCounter
from secoc.core.freshness.static_sync import SyncClock
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc_tools.ecu_test.forge import Forge, Seal, Trial, flipped
from secoc_tools.suppliers.description import known_master_key
from secoc_tools.suppliers.known_keys import known_key, known_static_key

Step = dict[str, Any]

_UID = bytes(14) + b"\1"
_MOST_LOST = 0xFFFF


def static_vectors(vehicle: Vehicle, role: Role) -> dict[str, Any]:
    messages = (m for m in (*role.sends, *role.receives) if m.scheme in (MULTIPLE, SINGLE, NONE))
    return {
        "messages": [
            {"name": m.name, "bus": m.bus, "steps": list(_Story(vehicle.buses[m.bus], m).steps())}
            for m in messages
        ]
    }


def she_vectors(chip: She) -> list[Step]:
    """From a master key of zeros."""
    master = known_master_key()
    loads = [(she.MASTER_ECU_KEY, bytes(16), she.SlotContent(master, 1))]
    for name, slot in chip.slots.items():
        loads.append((slot, master, she.SlotContent(known_static_key(name), 1, she.Flags.KEY_USAGE)))
    steps = []
    for slot, auth_key, content in loads:
        update = she.update(_UID, slot, she.MASTER_ECU_KEY, auth_key, content)
        step = {
            "uid": _UID.hex(),
            "slot": slot,
            "auth_key": auth_key.hex(),
            "key": content.key.hex(),
            "counter": 1,
            "flags": [flag.name for flag in content.flags],
        }
        steps.append(step | {name: value.hex() for name, value in update._asdict().items()})
    return steps


class _Story:
    """What a receiver that has just been keyed is given in turn, and must make of it."""

    def __init__(self, bus: Bus, message: Secured) -> None:
        assert message.key
        self._bus, self._message, self._key = bus, message, in_software(known_static_key(message.key))
        self._frames: list[str] = []
        unsent = Port(bus, lambda *frame: None, lambda event: None)
        self._forge = Forge(
            message, unsent, Timers(float), lambda *frame: self._frames.append(frame_text(*frame))
        )
        self._turn, layout = 0, message.layout
        self._clock: SyncClock | None = None
        self._counter: Freshness = NoFreshness()
        self._window = 1 << layout.freshness_bits
        if message.scheme == MULTIPLE and (sync := bus.sync):
            self._clock = SyncClock(
                sync, in_software(known_static_key(sync.key)), 0, lambda _: None, lambda: None
            )
            self._counter = PeriodCounter(self._clock, sync.counters, layout.freshness_bits)
            self._window = min(self._window >> sync.flag_bits, 1 << (sync.counter_bits - 2))
        elif message.scheme == SINGLE:
            self._counter = SingleCounter(0, layout.freshness_full_bits, layout.freshness_bits, lambda: None)

    def steps(self) -> Iterator[Step]:
        forge, clock = self._forge, self._clock
        if clock:
            yield self._sync("the first sync", first_sync := clock.advance(), accept=True)
        yield (first := self._genuine("the first frame"))
        overtaken = self._genuine("a frame that a later one has overtaken")
        yield self._genuine("a frame after a lost one")
        if self._message.scheme != NONE:
            yield first | {"what": "a replay", "accept": False}
            yield overtaken | {"accept": False}
        seal, payload = Seal(self._key, self._counter.next()), self._payload()
        right = forge.genuine(seal, payload)
        wrong = [
            *(forge.with_payload_bit_changed(right, bit) for bit in forge.payload_bits[-1:]),
            *(forge.with_trailer_bit_changed(right, forge.trailer_bits[at]) for at in (0, -1)),
            forge.genuine(seal._replace(key=in_software(known_key("wrong"))), payload, "a wrong key"),
            *list(forge.under_other_data_ids(seal, payload, []))[:1],
            *list(forge.cut_short(right))[-1:],
        ]
        for pdu in wrong:  # each with a payload of its own, since a companion's halves may wait
            yield self._step(pdu, accept=False)
        yield self._genuine("a frame after those")
        for _ in range(min(self._window - 1, _MOST_LOST)):
            self._counter.next()
        yield self._genuine("a frame after the longest loss, whose counter has rolled over")
        if clock:
            crossing = self._genuine("a frame that the sync has overtaken")
            yield self._sync("the next sync", clock.advance(), accept=True)
            yield crossing
            yield self._genuine("the first frame of that period")
            yield self._sync("an old sync", first_sync, accept=False)
            forged = flipped(clock.frame(clock.period + 8), clock.sync.counters.period_bits)
            yield self._sync("a forged sync", forged, accept=False)
            yield self._genuine("a frame after those")
            clock.advance()
            yield self._genuine("a frame whose sync was lost")
            clock.period = NO_PERIOD
            yield self._sync("the first sync of a new trip", clock.advance(), accept=True)
            yield self._genuine("the first frame of that trip")

    def _payload(self) -> bytes:
        self._turn += 1
        return bytes((16 * self._turn + at) % 256 for at in range(self._message.layout.length))

    def _genuine(self, what: str) -> Step:
        seal, payload = Seal(self._key, self._counter.next()), self._payload()
        data = self._forge.codec.mac_input(payload, seal.freshness, self._message.id)
        parts = {
            "freshness": seal.freshness.to_bytes((self._message.layout.freshness_full_bits + 7) // 8).hex(),
            "mac_input": data.hex(),
            "cmac": self._key.cmac(data).hex(),
        }
        return self._step(self._forge.genuine(seal, payload, what), accept=True) | parts

    def _step(self, pdu: Trial, *, accept: bool) -> Step:
        if not (self._message.within or self._message.segmented):
            self._forge.send(pdu)
        frames, self._frames = self._frames, []
        trailer = pdu.trailer if frames else pdu.trailer[: pdu.cut_to]
        return {
            "what": pdu.what,
            "accept": accept,
            "frames": frames,
            "payload": pdu.payload.hex(),
            "trailer": trailer.hex(),
        }

    def _sync(self, what: str, data: bytes, *, accept: bool) -> Step:
        assert self._bus.sync
        frame = self._bus.sync.id, data.ljust(padded(len(data)), b"\0"), self._bus.fd_flags * (len(data) > 8)
        return {"what": what, "accept": accept, "sync": True, "frames": [frame_text(*frame)]}
