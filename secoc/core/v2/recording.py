"""Put a recording's follower on the buses."""

from functools import partial

from dbc.model import Vehicle
from keymgmt.session.v2.follower import Follower
from keymgmt.store import KeyStore
from secoc.core.key_channels import KeyChannels
from secoc.core.membership import Ends
from secoc.core.port import Port


def follow_recording(vehicle: Vehicle, store: KeyStore, ends: Ends) -> None:
    def hand_out(home: str) -> None:
        for message, receiver in ends.receivers.items():
            if message.group and message.home == home:
                receiver.verifier.keys = [
                    (
                        key,
                        run.counters.setdefault((message, sender), ends.plane.session_counter(run, message)),
                    )
                    for sender in message.senders
                    for key, run in follower.keys_for(message, sender)
                ]

    def hear(
        port: Port, home: str, timekeeper: str, can_id: int, data: bytes, flags: int, now: float
    ) -> None:
        # A relayed sync comes a second time, and may by then be behind.
        if not follower.hear_time(home, timekeeper, data) and home == port.bus.name:
            port.reject("sync", "bad_mac")

    follower = Follower(vehicle, store, hand_out)
    nodes = [role.name for role in vehicle.session_roles]
    KeyChannels(
        ends.ports,
        ends.timers,
        "listener",
        nodes,
        lambda node, _, message, now: follower.hear_message(node, message),
    )
    timekeepers = {
        (domain.bus, timekeeper) for domain in vehicle.domains for timekeeper in domain.timekeepers
    }
    for port in ends.ports.values():
        for speaker, can_id in port.bus.time_ids.items():
            if speaker in timekeepers:
                port.listen(can_id, partial(hear, port, *speaker))
