"""A short record of what a message's signals mean, against which a later DBC can be held.

It is USED:DIGEST in hex: the bits that signals use, and a digest of those signals. So a signal that is
added in unused bits leaves the record true, and any other change to the signals or the length does not.
"""

import hashlib

from dbc.database import Definition, Signal


def meaning_of(definition: Definition) -> str:
    used = 0
    for signal in definition.signals.values():
        used |= _bits(signal, definition.length)
    return f"{used.to_bytes(definition.length, 'little').hex()}:{_digest(definition, used)}"


def still_means(definition: Definition, meaning: str) -> bool:
    used, digest = meaning.lower().split(":")
    same_length = len(used) == 2 * definition.length
    return same_length and digest == _digest(definition, int.from_bytes(bytes.fromhex(used), "little"))


def _digest(definition: Definition, used: int) -> str:
    signals = (each for each in definition.signals.values() if _bits(each, definition.length) & used)
    return hashlib.sha256("\n".join(sorted(map(_described, signals))).encode()).hexdigest()[:8]


def _described(signal: Signal) -> str:
    """Its range, comment and receivers can change without changing how a value is read."""
    position = signal.start, signal.length, signal.big_endian
    value = signal.signed, signal.floating, float(signal.scale), float(signal.offset), signal.unit
    labels = sorted((signal.choices or {}).items())
    selection = signal.is_selector, signal.selector, sorted(signal.selected_by or ())
    return ascii((signal.name, position, value, labels, selection))


def _bits(signal: Signal, length: int) -> int:
    """As a mask in the DBC's numbering, without any that lie beyond the message."""
    flip = 7 if signal.big_endian else 0  # it then runs down through each byte
    first = signal.start ^ flip
    return sum(1 << (place ^ flip) for place in range(first, min(first + signal.length, 8 * length)))
