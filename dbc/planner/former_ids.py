"""Keep track of the ids that security gives up, under which ECUs with earlier files go on sending."""

from dbc.config import schema
from dbc.frames import with_flag
from dbc.message import Message, Secured
from dbc.model import Bus


def given_up(written: schema.BusTable | None, before: Bus | None, after: Bus) -> set[int]:
    """`before` may be missing, or read with a DBC that has changed since, so the file's own ids count too."""
    ids = {*before.security_ids, *before.moved_ids} if before else set()
    for message in before.secured if before else ():
        if _stays_readable(message, after.messages.get(message.name)):
            ids -= set(message.ids)
    if written:
        second_ids = (each for m in written.messages.values() for each in (m.companion_id, m.flow_control_id))
        key_ids = (each for pair in written.key_ids.values() for each in pair)
        numbers = written.key_sync_id, *second_ids, *key_ids, *written.time_ids.values()
        ids |= {with_flag(number) for number in numbers if number is not None}
    return ids - after.security_ids.keys() - after.moved_ids


def _stays_readable(before: Secured, after: Message | None) -> bool:
    """Whether its secured frames begin with the payload that its plain ones have."""
    in_the_clear = not before.layout.algorithm.encrypts and not (
        before.segmented or before.layout.header_bytes
    )
    return in_the_clear and after is not None and after.id == before.id
