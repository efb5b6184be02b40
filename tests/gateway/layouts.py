"""Small routed vehicles, whose buses may differ in every way."""

from itertools import count
from typing import NamedTuple

from dbc.config.load import load_vehicle
from tests.support import message

INLINE = 'carrier = "inline"'
COMPANION = 'carrier = "companion"'
ISOTP = 'carrier = "isotp"'
J1939 = "source_address = 0x0B"


class Side(NamedTuple):
    """Door on one bus. Source sends it on the first bus, and On_BUS receives it."""

    keys: str
    secured: bool
    length: int = 4
    can_id: int = 0x100
    fd: bool = False
    dbc: str = ""  # further messages
    sender: str | None = None


def secured(*keys, **options):
    return Side(", ".join(keys), True, **options)


def plain(*keys, **options):
    return Side(", ".join(keys), False, **options)


def route(source, target, action, *keys):
    """It takes Door, unless `keys` select something else."""
    if not any(key.startswith(("id", "messages")) for key in keys):
        keys = (*keys, 'messages = ["Door"]')
    return "\n".join(
        ("[[routes]]", f'from = "{source}"', f'to = "{target}"', f'action = "{action}"', *keys, "")
    )


def routed(folder, sides, *routes, top='gateway.node = "G"', format=3, session=False):
    """The buses are a, b, c and so on."""
    text, data_ids = f'format = {format}\nkey_service.node = "S"\n{top}\n', count(1)
    for bus, side in zip("abcd", sides, strict=False):
        sender = side.sender or ("Source" if bus == "a" else "G")
        (folder / f"{bus}.dbc").write_text(
            message("Door", side.can_id, side.length, sender, f"On_{bus}") + side.dbc
        )
        text += f'[buses.{bus}]\ndbc = "{bus}.dbc"\nmin_mac_bits = 24\n'
        if side.fd:
            text += "data_bitrate = 2_000_000\n"
        if side.secured and not session and "session" not in side.keys:
            text += f'key = "k"\ndata_id = {next(data_ids)}\n'
        keys = ", ".join(filter(None, (side.keys, f"secured = {str(side.secured).lower()}")))
        text += f"messages.Door = {{ {keys} }}\n"
    (folder / "vehicle.toml").write_text(text + "".join(routes))
    return load_vehicle(folder)
