"""Find the signals that an inline PDU's header and trailer overwrite."""

import re

from dbc.database import Definition, Signal, words_of
from dbc.layout import Layout

_MAC_WORDS = re.compile(r"auth(info|enticator|entication)?|[ac]?mac|signature|tag")
_FRESHNESS_WORDS = re.compile(r"fresh(ness)?|t?fv|counter|cnt|ctr|reset")
_TRAILER_WORDS = re.compile(r"secoc|scp|trailer")
_HEADER_WORDS = re.compile(r"header|length|len")


def overwritten(definition: Definition, layout: Layout) -> list[str]:
    """Those outside the payload, unless the DBC draws them as what is really there."""
    payload = range(8 * layout.header_bytes, 8 * (layout.header_bytes + layout.length))
    freshness = range(payload.stop, payload.stop + layout.freshness_bits)
    fields = {
        _HEADER_WORDS: range(payload.start),
        _FRESHNESS_WORDS: freshness,
        _MAC_WORDS: range(freshness.stop, 8 * layout.pdu_bytes),
        _TRAILER_WORDS: range(payload.stop, 8 * layout.pdu_bytes),
    }

    def is_a_field(signal: Signal) -> bool:
        words = {*words_of(signal.name), *signal.name.lower().split("_")}  # SecOC is one word
        names = (pattern for pattern in fields if any(map(pattern.fullmatch, words)))
        return any(_lies_in(signal, fields[pattern]) for pattern in names)

    in_frame = (each for each in definition.signals.values() if each.byte_span.start < definition.length)
    return [signal.name for signal in in_frame if not (_lies_in(signal, payload) or is_a_field(signal))]


def _lies_in(signal: Signal, field: range) -> bool:
    """`field` counts bits as they are sent, from the top of the first byte."""
    if signal.big_endian:
        first = signal.start ^ 7
        return first in field and first + signal.length - 1 in field
    return all(bit ^ 7 in field for bit in range(signal.start, signal.start + signal.length))
