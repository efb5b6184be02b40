"""A data id names one message for as long as the stores last, so that no key ever serves another.

The service and each node record whose key they hold, and no edit of the files moves it.
"""

from collections.abc import Container, Mapping

from dbc.errors import InputError, folded
from dbc.message import Secured
from dbc.model import Vehicle
from keymgmt.session.derivation import is_volatile, message_subject, owner_code

BY_CODE = "#"  # marks an owner that a node knows only by the code that came with its key


def usurpation(message: Secured, owners: Mapping[str, str], buses: Container[str]) -> str:
    """Why the message may not use the key that its data id names, if it may not. A bus may be renamed."""
    owner = None if is_volatile(message) else owners.get(message_subject(message, ""))
    if owner is None:
        return ""
    bus, *_ = owner.rsplit("/", message.name.count("/") + 1)
    if folded(owner) == folded(f"{bus}/{message.name}") and (bus == message.home or bus not in buses):
        return ""
    data_id = message.layout.data_id
    if owner == BY_CODE + owner_code(f"{message.home}/{message.name}", data_id).hex():
        return ""
    whose = "another message" if owner.startswith(BY_CODE) else owner
    return f"its data_id {data_id} names the key of {whose}; give it the data_id that it had, or a new one"


def check_owners(vehicle: Vehicle, owners: Mapping[str, str]) -> None:
    errors = [
        f"{message.where}: {message.name}: {why}"
        for message in vehicle.session_messages
        if (why := usurpation(message, owners, vehicle.buses))
    ]
    if errors:
        advice = "`secoc plan --fresh` gives every message a data id that these stores have never had"
        raise InputError("\n".join([*errors[:20], advice]))
