"""Send what programs hand over, once or each period, and refuse what must not leave."""

import math
from collections.abc import Callable

from dbc.errors import InputError
from dbc.frames import ERROR, EXTENDED, ID_MASK, fault, id_text, padded
from dbc.message import Message, Secured
from keymgmt.events import Event, Report
from secoc.core.carriers.ends import Done, not_taken, unheeded
from secoc.core.freshness import SendError
from secoc.core.port import Frame
from secoc.core.station import Station
from secoc.runtime import clock
from secoc.runtime.attachment import Attachment
from secoc.runtime.connection import Connection
from secoc.runtime.loop import Finish, Loop


def send_frame(
    station: Station, connection: Connection, frame: Frame, member: Message | None, done: Done = unheeded
) -> None:
    """Secure a frame that has a secured id, and send any other as it is. Call it on the loop's thread.

    With `member`, the frame's data is only that PDU of the container which has its id.
    """
    can_id, data, flags = frame
    bus = connection.port.bus
    if can_id & ERROR:
        raise InputError("only a controller sends error frames")
    connection.check_room(can_id)
    message = bus.message_at(can_id)
    if message:
        check_unblocked(station, message)
    if message and (member or message in bus.guarded):
        return station.containers.send(member or message, data, clock.now(), done)
    segmented = isinstance(message, Secured) and message.segmented
    if flags and not (bus.fd or segmented):
        raise InputError(f"{bus.name} is no CAN FD bus; send a classic frame, or set data_bitrate")
    if message and (flags or (isinstance(message, Secured) and message.fd)):
        flags = message.fd_flags  # as it was planned; python-can leaves the bit rate switch off by default
    if isinstance(message, Secured):
        if message not in station.senders:
            raise not_its_sender(message, station.role.name)
        station.senders[message].send(can_id, data, flags, clock.now(), done)
        return
    if use := bus.security_use(can_id):
        raise InputError(f"id {id_text(can_id)} belongs to {use}; send on another")
    if can_id in connection.port.lent:
        raise InputError(f"id {id_text(can_id)} serves secoc until the update is finished; send on another")
    if message is None and isinstance(twin := bus.message_at(can_id ^ EXTENDED), Secured):
        raise InputError(
            f"{twin.name} has the id {id_text(twin.id)}, not {id_text(can_id)}; check is_extended_id"
        )
    if flags:
        data = data.ljust(padded(len(data)), b"\0")
    if why := fault(can_id, len(data), flags):
        raise InputError(why)
    if (can_id & ~ID_MASK) == EXTENDED and (guard := station.guards.get(bus.name)):
        guard.check_own(can_id, data, clock.now())
    dropped = connection.port.transmit(can_id, data, flags)
    done(not_taken(id_text(can_id), dropped) if dropped else None)


def send_and_follow(
    station: Station,
    attachment: Attachment,
    frame: Frame,
    member: Message | None,
    finish: Finish,
    *,
    patience_s: float,
) -> None:
    """`finish` is called once the interface has taken all its frames, or with the reason why not."""
    mark = attachment.outbox.mark()

    def on_end(dropped_as: str | None) -> None:
        finish(not_taken(id_text(frame[0]), dropped_as) if dropped_as else None)

    def done(error: SendError | None) -> None:
        if error:
            finish(error)
        else:
            attachment.follow(mark, on_end, patience_s)

    send_frame(station, attachment, frame, member, done)


def check_unblocked(station: Station, message: Message) -> None:
    if station.blockade and message in station.blockade:
        raise SendError("blocked", f"{message.name} is blocked: {station.blockade[message]}")


def not_its_sender(message: Secured, node: str) -> InputError:
    senders = " or ".join(message.senders) or "nobody"
    return InputError(f"{message.name} is sent by {senders}, not by {node}; check its `sender`")


def repeat(loop: Loop, period_s: float, work: Callable[[], bool], report: Report) -> None:
    """Call `work` on the loop's thread, now and each period, until it returns False.

    Missed slots are skipped, and an error costs one slot.
    """
    start = clock.now()

    def fire(now: float) -> None:
        again = True
        try:
            again = work()
        except SendError:
            pass  # reported and counted where it arose
        except Exception as error:
            report(Event("cyclic_failed", str(error)))
        if again:
            slots_passed = math.floor((now - start) / period_s + 1e-6)
            timer.set(start + (slots_passed + 1) * period_s)

    timer = loop.timers.timer(fire)
    loop.call(lambda: timer.set(start))
