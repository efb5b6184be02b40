"""What the user's real bus is: its bit rates, and whether it is CAN FD."""

from typing import Any

from dbc.config.schema import USUAL_BITRATE, USUAL_DATA_BITRATE
from dbc.database import Database
from dbc.errors import some
from dbc.frames import FD_LENGTHS
from dbc.planner.observed import Observed
from dbc.planner.request import PlanRequest


def wiring(
    name: str, database: Database, observed: Observed, asked: PlanRequest
) -> tuple[dict[str, Any], list[str]]:
    """The bus's keys, and what the user should know of where they come from."""
    keys: dict[str, Any] = {"bitrate": asked.bitrate or database.bitrate or USUAL_BITRATE}
    remarks = []
    if not asked.bitrate:
        source = f"as {database.path.name} says" if database.bitrate else "which is a guess; set --bitrate"
        remarks.append(f"{name} is planned at {keys['bitrate'] / 1000:g} kbit/s, {source}")
    messages = database.messages.values()
    long = [message for message in messages if message.fd and not message.marked_fd]
    said = asked.fd or observed.fd_ids or any(message.marked_fd for message in messages)
    if said or database.marked_fd:
        fd = True
    else:
        # Many DBCs of FD buses mark nothing. Several lengths that are all CAN FD's own are no accident.
        fd = len(long) > 1 and not database.j1939 and all(message.length in FD_LENGTHS for message in long)
        names = some([message.name for message in long])
        if fd:
            remarks.append(f"{name} is taken for CAN FD, since {names} have its frame lengths")
        elif long and not database.j1939:
            remarks.append(f"{name} stays classic CAN, with {names} in segments; if it is CAN FD, give --fd")
    if fd:
        keys["data_bitrate"] = (
            asked.data_bitrate or database.data_bitrate or max(USUAL_DATA_BITRATE, keys["bitrate"])
        )
    if fd and not _switches(database, observed):
        keys["brs"] = False
        remarks.append(f"no frame of {name} switches its bit rate (BRS), so its data goes at the lower one")
    return keys, remarks


def _switches(database: Database, observed: Observed) -> bool:
    if observed.fd_ids:
        return bool(observed.switching_ids)
    messages = [message for message in database.messages.values() if message.fd] or database.messages.values()
    return any(message.brs for message in messages)
