"""How a PDU travels in frames. Each carrier's file has its sending end and its receiving end."""

from secoc.core.carriers.companion import CompanionReceiver, CompanionSender
from secoc.core.carriers.ends import Deliver, Receiver, Sender, VerifyingReceiver
from secoc.core.carriers.frame import ContainerReceiver, FrameReceiver, FrameSender
from secoc.core.carriers.isotp import SegmentedReceiver, SegmentedSender, SegmentListener
from secoc.core.carriers.transport import TransportReceiver, TransportSender
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.verifier import Verifier

SENDERS: dict[str, type[Sender]] = {
    "inline": FrameSender,
    "append": FrameSender,
    "companion": CompanionSender,
    "isotp": SegmentedSender,
    "j1939": TransportSender,
}


def make_receiver(
    verifier: Verifier, port: Port, timers: Timers, deliver: Deliver, *, passive: bool
) -> Receiver:
    segmented = SegmentListener if passive else SegmentedReceiver
    kinds: dict[str, type[VerifyingReceiver]] = {
        "companion": CompanionReceiver,
        "isotp": segmented,
        "j1939": TransportReceiver,
    }
    message = verifier.message
    if message.container and message.hides_its_length:
        kinds["append"] = ContainerReceiver
    return kinds.get(message.carrier, FrameReceiver)(verifier, port, timers, deliver)
