"""How key messages travel between a node and the service."""

from collections.abc import Callable
from typing import Protocol

MAX_REQUEST_BYTES = 4095
MAX_ANSWER_BYTES = 1 << 20

ENROL = bytes([1, 10])  # its version and type
Enrol = Callable[[str, bytes, float], bytes | None]  # node, message, now; the answer


def is_enrolment(message: bytes) -> bool:
    return message.startswith(ENROL)


class Channels(Protocol):
    """Carries whole messages. A route picks one of the node's buses, modulo their number."""

    def send(self, node: str, route: int, message: bytes) -> None: ...

    def sending(self, node: str, patience_s: float) -> bool:
        """Whether a message of ours is under way, and has not stalled for longer than `patience_s`.

        What is arriving does not count, since anyone on the bus can begin a transfer.
        """
