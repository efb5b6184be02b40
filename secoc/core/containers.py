"""Where the PDUs of a container meet its frames.

Each PDU has a port of its own, so that its ends and routes are those of any other message.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial

from dbc.container import Piece, Slot
from dbc.errors import InputError
from dbc.frames import padded
from dbc.message import Message, Secured
from secoc.core.carriers.ends import Deliver, Done, Sender, not_taken, unheeded
from secoc.core.freshness import SendError
from secoc.core.port import Port, Verdict
from secoc.core.timers import Timers
from secoc.core.verifier import Verified

Leave = Callable[[int, bytes, int, float, Done], object]  # as a sender's `send`


class Packer:
    """It collects PDUs until one may wait no longer, or the next has no room. None replaces another."""

    def __init__(self, message: Message, port: Port, timers: Timers) -> None:
        assert message.container
        self._message, self._container, self._port = message, message.container, port
        self._clock, self._timer = timers.clock, timers.timer(self.flush)
        self._pieces: list[Piece] = []
        self._waiting: list[Done] = []
        self._due = math.inf
        self._lasting: dict[int, bytes] = {}  # by place, where no update bit could say that it is empty
        self.leave: Leave = self._transmit

    @property
    def busy(self) -> bool:
        return bool(self._pieces)

    def put(self, slot: Slot, can_id: int, pdu: bytes, flags: int) -> str | None:
        container, now = self._container, self._clock()
        if container.header_bytes:
            if len(pdu) > slot.length:
                return "bad_length"
            is_full = container.size_of([*self._pieces, (slot.place, pdu)]) > container.length
        else:
            if len(pdu) != slot.length:
                return "bad_length"
            is_full = any(place == slot.place for place, _ in self._pieces)
        if is_full:
            self.flush(now)
        self._pieces.append((slot.place, pdu))
        has_enough = container.threshold is not None and container.size_of(self._pieces) > container.threshold
        self._due = min(self._due, now if has_enough else now + slot.wait_ms / 1000)
        self._timer.set(self._due)
        return None

    def after_leaving(self, done: Done) -> Done:
        """For the end of a PDU, which is otherwise done once it is collected."""
        return lambda error: self._waiting.append(done) if self._pieces and not error else done(error)

    def flush(self, now: float) -> None:
        pieces, waiting, container = self._pieces, self._waiting, self._container
        self._pieces, self._waiting, self._due = [], [], math.inf
        self._timer.cancel()
        if not pieces:
            return
        if not container.header_bytes:
            self._lasting |= {at: pdu for at, pdu in pieces if container.slot_at[at].update_bit is None}
            pieces = [*self._lasting.items(), *pieces]

        def tell(error: SendError | None) -> None:
            for done in waiting:
                done(error)

        try:
            self.leave(self._message.id, container.join(pieces), self._message.flags, now, tell)
        except SendError as error:
            tell(error)

    def _transmit(self, can_id: int, data: bytes, flags: int, now: float, done: Done = unheeded) -> None:
        dropped = self._port.transmit(can_id, data.ljust(padded(len(data)), b"\0"), flags)
        done(not_taken(self._message.name, dropped) if dropped else None)


class Unpacker:
    """It gives each PDU to its port, and passes on a frame with only those that a program may use."""

    def __init__(self, message: Message, port: Port, timers: Timers, deliver: Deliver) -> None:
        assert message.container
        self._message, self._container, self._port = message, message.container, port
        self._clock, self._deliver = timers.clock, deliver
        self._is_guarded = message in port.bus.guarded
        self.members = {member.name: member for member in port.bus.containers[message]}
        self.ports: dict[str, Port] = {}
        self.is_ours: Callable[[Message], bool] = lambda message: False  # whether the node verifies it
        self._verdict: Verdict = "unsecured"  # of the frame in hand
        self._kept: list[tuple[Piece, Verdict]] | None = None
        self._latest: dict[int, tuple[bytes, bytes, float]] = {}  # by place: as it came, as it was delivered

    def hear(self, can_id: int, data: bytes, flags: int, now: float) -> None:
        """A frame of a container that is not secured as a whole."""
        self._unpack(data, flags, "unsecured", now - self._port.lag_s)
        if not self._is_guarded:
            self._port.fallback(can_id, data, flags, now)

    def open(
        self, message: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, arrived: float
    ) -> None:
        """The delivery of one that is."""
        if not self._is_guarded:
            self._deliver(message, payload, can_id, data, flags, arrived)
        self._unpack(bytes(data), flags, "unverified" if payload is None else "verified", arrived)

    def take_plain(self, member: Message, can_id: int, data: bytes, flags: int, now: float) -> None:
        arrived = now - self.ports[member.name].lag_s
        self._port.on_unpacked(member, data, flags, self._verdict, arrived)
        self._keep(member, data, flags, self._verdict, arrived)

    def take_secured(
        self, member: Secured, payload: Verified | None, can_id: int, data: bytes, flags: int, arrived: float
    ) -> None:
        self._deliver(member, payload, can_id, data, flags, arrived)
        self._keep(member, bytes(data), flags, "unverified" if payload is None else "verified", arrived)

    def _unpack(self, data: bytes, flags: int, verdict: Verdict, arrived: float) -> None:
        container, now = self._container, self._clock()
        pieces, is_whole = container.split(data), container.is_whole(data)
        repeated = self._repeated(pieces)
        self._verdict, self._kept = verdict, []
        for place, pdu in pieces:
            if (slot := container.slot_at.get(place)) is None:
                self._kept.append(((place, pdu), verdict))
                continue
            member, port = self.members[slot.name], self.ports[slot.name]
            if place in repeated:
                _, delivered, at = self._latest.get(place, (b"", b"", -math.inf))
                if pdu == self._latest.get(place, (None,))[0] and 1000 * (arrived - at) < (
                    member.timeout_ms or 0
                ):
                    self._kept.append(((place, delivered), "verified"))
            elif isinstance(member, Secured) or is_whole or len(pdu) >= slot.length:
                count, port.hears_itself = len(self._kept), self._port.hears_itself
                port.replay(port.receive, (member.id, pdu, flags), arrived, now)
                if isinstance(member, Secured) and self._kept[count:] and self._kept[-1][1] == "verified":
                    self._latest[place] = pdu, self._kept[-1][0][1], arrived
        kept, self._kept = self._kept, None
        self._pass_on(kept, flags, arrived)

    def _repeated(self, pieces: list[Piece]) -> set[int]:
        """With no update bits, a frame for one PDU has the others as they were, or as never set."""
        container, bus = self._container, self._port.bus
        if container.header_bytes:
            return set()
        old = {
            place
            for place, pdu in pieces
            if container.slot_at[place].update_bit is None
            and isinstance(bus.messages[container.slot_at[place].name], Secured)
            and pdu in (self._latest.get(place, (None,))[0], bytes([container.fill]) * len(pdu))
        }
        return old if len(old) < len(pieces) else set()

    def _keep(self, member: Message, data: bytes, flags: int, verdict: Verdict, arrived: float) -> None:
        kept = (self._container.slot_of[member.name].place, data), verdict
        if self._kept is None:  # it has waited for the time
            self._pass_on([kept], flags, arrived)
        else:
            self._kept.append(kept)

    def _pass_on(self, kept: list[tuple[Piece, Verdict]], flags: int, arrived: float) -> None:
        if not (self._is_guarded and kept):
            return
        container, places = self._container, {place for (place, _), _ in kept}
        for slot in () if container.header_bytes else container.slots:
            could_be_misread = slot.update_bit is None and slot.place not in places
            if could_be_misread and self.is_ours(self.members[slot.name]):
                return
        verdicts = {verdict for _, verdict in kept}
        weakest: Verdict = next(each for each in _WEAKEST_FIRST if each in verdicts)
        data = container.join(piece for piece, _ in kept)
        self._port.on_unpacked(self._message, data.ljust(padded(len(data)), b"\0"), flags, weakest, arrived)


_WEAKEST_FIRST: tuple[Verdict, ...] = ("unverified", "unsecured", "verified")


class Containers:
    """Those of all of a node's buses."""

    def __init__(self, ports: dict[str, Port], timers: Timers, deliver: Deliver) -> None:
        self._deliver = deliver
        self._senders: Mapping[Secured, Sender] = {}
        self.packers: dict[Message, Packer] = {}
        self.unpackers: dict[Message, Unpacker] = {}
        self.ports: dict[Message, Port] = {}  # of each PDU
        for port in ports.values():
            for message, members in port.bus.containers.items():
                assert message.container
                packer = self.packers[message] = Packer(message, port, timers)
                unpacker = self.unpackers[message] = Unpacker(message, port, timers, deliver)
                for member in members:
                    transmit = partial(packer.put, message.container.slot_of[member.name])
                    own = self.ports[member] = unpacker.ports[member.name] = Port(
                        port.bus, transmit, port.report
                    )
                    if not (isinstance(member, Secured) or member.blocked):
                        own.listen(member.id, partial(unpacker.take_plain, member))

    @property
    def busy(self) -> bool:
        return any(packer.busy for packer in self.packers.values())

    def delivery_of(self, message: Secured) -> Deliver:
        if message.within:
            return self.unpackers[self._container_of(message)].take_secured
        return self.unpackers[message].open if message.container else self._deliver

    def connect(self, senders: Mapping[Secured, Sender], received: Collection[Message]) -> None:
        self._senders = senders
        for message, sender in senders.items():
            if message.container:
                self.packers[message].leave = sender.send
            elif message.within and len(message.senders) == 1 and message not in received:
                self.ports[message].listen(message.id, sender.hear_own_id)
        for container, unpacker in self.unpackers.items():
            unpacker.is_ours = received.__contains__
            if container.blocked or (isinstance(container, Secured) and container not in senders):
                self.packers[container].leave = partial(_refuse, container)

    def send(self, message: Message, data: bytes, now: float, done: Done = unheeded) -> None:
        """A PDU of a container, or a whole frame of one that holds secured PDUs, which leaves at once."""
        container = self._container_of(message) if message.within else message
        packer, known = self.packers[container], self.unpackers[container].members
        pieces = [(message.name, data)] if message.within else _pieces_in(message, data)
        members = [known[name] for name, _ in pieces]
        for each in (container, *members):
            if each.blocked:
                raise SendError("blocked", f"{each.name} is blocked: {each.blocked}")
            if isinstance(each, Secured) and each not in self._senders:
                raise InputError(
                    f"{each.name} is sent by {' or '.join(each.senders) or 'nobody'}; check its `sender`"
                )
        one_done = packer.after_leaving(_all_of(len(pieces), done))
        for member, (_, pdu) in zip(members, pieces, strict=True):
            if isinstance(member, Secured):
                self._senders[member].send(member.id, pdu, container.flags, now, one_done)
            elif self.ports[member].transmit(member.id, pdu, container.flags):
                raise InputError(f"{member.name} takes {member.length} bytes, not {len(pdu)}")
            else:
                one_done(None)
        if not message.within:
            packer.flush(now)

    def _container_of(self, member: Message) -> Message:
        return self.ports[member].bus.messages[member.within]


def _refuse(message: Message, *_: object) -> None:
    raise SendError("no_key", f"{message.name} is not this node's to send")


def _pieces_in(message: Message, data: bytes) -> list[tuple[str, bytes]]:
    """The name and the bytes of each PDU in a frame that a program has given for a container."""
    assert message.container
    container = message.container
    pieces = container.split(data)
    if unknown := [place for place, _ in pieces if place not in container.slot_at]:
        raise InputError(f"{message.name} holds no PDU with the header id {unknown[0]:#x}")
    if not (pieces and container.is_whole(data)):
        raise InputError(f"this frame of {message.name} has no PDU, or ends in the middle of one")
    return [(container.slot_at[place].name, pdu) for place, pdu in pieces]


def _all_of(count: int, done: Done) -> Done:
    """Tells `done` once, when so many have ended well or the first has not."""
    left = count

    def one_done(error: SendError | None) -> None:
        nonlocal left
        left -= 1
        if left == 0 or (error and left > 0):
            left = -1
            done(error)

    return one_done
