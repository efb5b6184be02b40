"""A short record of what a message's signals mean, against which a later DBC can be held.

It is USED:DIGEST in hex: the bits that signals use, and a digest of those signals. So a signal that is
added in unused bits leaves the record true, and any other change to the signals or the length does not.
"""

import hashlib
from collections.abc import Iterable

from dbc.database import Definition, Signal
from dbc.errors import folded
from dbc.message import Message, Secured


def meaning_of(definition: Definition) -> str:
    used = 0
    for signal in definition.signals.values():
        used |= bits_of(signal, definition.length)
    return f"{used.to_bytes(definition.length, 'little').hex()}:{_digest(definition, used)}"


def still_means(definition: Definition, meaning: str) -> bool:
    used, digest = meaning.lower().split(":")
    same_length = len(used) == 2 * definition.length
    return same_length and digest == _digest(definition, int.from_bytes(bytes.fromhex(used), "little"))


def misread_across(near: Message, far: Message) -> list[str]:
    """The far message's signals that a payload of the near one does not carry."""
    near_start, far_start = near.payload_bytes.start, far.payload_bytes.start
    crosses_whole = near.length == far.length and isinstance(near, Secured) != isinstance(far, Secured)
    sent = (each for each in near.definition.signals.values() if each.name not in near.overwritten_signals)
    read = (each for each in far.definition.signals.values() if each.byte_span.start in far.payload_bytes)
    return misread(sent, read, 0 if crosses_whole else 8 * (far_start - near_start))


def misread(sent: Iterable[Signal], read: Iterable[Signal], shift: int = 0) -> list[str]:
    """Those of `read` that `sent` lacks or has in another form. A message with no signals is opaque."""
    known = {folded(signal.name): signal for signal in sent}

    def agrees(signal: Signal) -> bool:
        other = known.get(folded(signal.name))
        return other is not None and _reads_alike(other, signal, shift)

    return [signal.name for signal in read if known and not agrees(signal)]


def _reads_alike(sent: Signal, read: Signal, shift: int) -> bool:
    """A unit or a label that only one side gives is no contradiction."""

    def form(signal: Signal, shift: int) -> object:
        within_a_byte = len(signal.byte_span) == 1  # where both byte orders can name the same bits
        first = signal.start - signal.length + 1 if within_a_byte and signal.big_endian else signal.start
        position = first + shift, signal.length, signal.big_endian and not within_a_byte
        selection = signal.is_selector, folded(signal.selector or ""), sorted(signal.selected_by or ())
        return position, signal.signed, signal.floating, signal.scale, signal.offset, selection

    labels, other_labels = sent.choices or {}, read.choices or {}
    texts = [(sent.unit, read.unit), *((labels[n], other_labels[n]) for n in labels.keys() & other_labels)]
    contradicts = any(one and other and folded(one) != folded(other) for one, other in texts)
    return form(sent, shift) == form(read, 0) and not contradicts


def _digest(definition: Definition, used: int) -> str:
    signals = (each for each in definition.signals.values() if bits_of(each, definition.length) & used)
    return hashlib.sha256("\n".join(sorted(map(_described, signals))).encode()).hexdigest()[:8]


def _described(signal: Signal) -> str:
    """Its range, comment and receivers can change without changing how a value is read."""
    position = signal.start, signal.length, signal.big_endian
    value = signal.signed, signal.floating, float(signal.scale), float(signal.offset), signal.unit
    labels = sorted((signal.choices or {}).items())
    selection = signal.is_selector, signal.selector, sorted(signal.selected_by or ())
    return ascii((signal.name, position, value, labels, selection))


def bits_of(signal: Signal, length: int) -> int:
    """As a mask in the DBC's numbering, without any that lie beyond the message."""
    flip = 7 if signal.big_endian else 0  # it then runs down through each byte
    first = signal.start ^ flip
    return sum(1 << (place ^ flip) for place in range(first, min(first + signal.length, 8 * length)))
