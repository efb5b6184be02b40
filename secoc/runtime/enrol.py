"""Enrol a blank ECU over its bus."""

import ssl
from concurrent.futures import Future
from contextlib import ExitStack

from dbc.errors import InputError, SecocError
from dbc.model import Vehicle
from dbc.timings import LONGEST_PATIENCE_S
from keymgmt.enrolment.exchange import Applicant
from keymgmt.storage.folder import open_store
from secoc.core.key_channels import KeyChannels
from secoc.runtime.attachment import Attachment
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox

_RETRY_S = 2.0


def enrol(vehicle: Vehicle, node: str, context: ssl.SSLContext, timeout_s: float) -> None:
    """Returns once the new device key is stored."""
    role = vehicle.role(node)
    if not role.has_session_keys:
        raise InputError(f"{role.name} uses no session keys, so it needs no device key")
    bus = next(bus for bus in role.buses if role.name in bus.key_ids)
    done: Future[None] = Future()
    patience_s = _RETRY_S
    with ExitStack() as cleanup:
        store = cleanup.enter_context(open_store(vehicle, role.name, "provision"))

        def keep(mac: bytes, wrap: bytes) -> None:
            store.keep_device(role.name, mac, wrap)
            store.label("", keyed_at=0)  # it may have been in another vehicle, and is not told this one's id

        applicant = Applicant(context, vehicle.key_service.node or "", keep)
        loop = Loop("enrol")
        cleanup.callback(loop.close)
        attachment = Attachment(loop, bus, Outbox(bus), lambda event: None, patient=False)
        cleanup.callback(attachment.close)
        cleanup.callback(loop.close)

        def start(now: float) -> None:
            nonlocal patience_s
            timer.set(now + patience_s)
            if not channels.sending(role.name, patience_s):
                patience_s = min(2 * patience_s, LONGEST_PATIENCE_S)
                channels.send(role.name, 0, applicant.start())

        def receive(node: str, route: int, message: bytes, now: float) -> bool:
            try:
                if not done.done() and (answer := applicant.receive(message)):
                    timer.cancel()
                    timer.set(now + patience_s)
                    channels.send(node, route, answer)
                elif applicant.done and not done.done():
                    timer.cancel()
                    done.set_result(None)
            except SecocError as error:
                done.set_exception(error)
            return True

        channels = KeyChannels({bus.name: attachment.port}, loop.timers, "node", [role.name], receive)
        timer = loop.timers.timer(start)
        start(loop.timers.clock())
        loop.start()
        try:
            done.result(timeout_s)
        except TimeoutError:
            loop.call(lambda: None).result()  # raises if it is our own thread that has ended
            raise SecocError(f"no answer from the key service on {bus.name}; is it running?") from None
