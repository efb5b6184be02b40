"""What a station gives to whoever keeps its session keys current."""

from collections.abc import Mapping
from typing import NamedTuple

from dbc.message import Secured
from secoc.core.blockade import Blockade
from secoc.core.carriers.ends import Receiver, Sender
from secoc.core.moves import Moves
from secoc.core.plane import Plane
from secoc.core.port import Port
from secoc.core.timers import Timers


class Ends(NamedTuple):
    senders: Mapping[Secured, Sender]
    receivers: Mapping[Secured, Receiver]
    ports: Mapping[str, Port]
    timers: Timers
    plane: Plane
    blockade: Blockade
    moves: Moves
