"""Which parts of a payload the trailer depends on."""

import pytest

from dbc.layout import Layout
from secoc.core.pdu import Codec
from tests.rig import key


def test_the_mac_covers_the_secured_area_and_nothing_else():
    codec = Codec(Layout(7, 8, 24, 8, 8, area_offset=2, area_length=3))
    assert codec.mac_input(b"abcdefgh", 1) == b"\0\7cde\1"


def test_a_link_of_no_bits_has_no_position():
    stray, usual = (Codec(Layout(7, 4, 28, 4, link_position=position)) for position in (100, 0))
    assert stray.seal(key(), b"data", 1) == usual.seal(key(), b"data", 1)


@pytest.mark.parametrize("bits", range(1, 25))
def test_the_trailer_begins_with_the_low_bits_of_freshness(bits):
    _, trailer = Codec(Layout(7, 4, 24, bits)).seal(key(), b"data", 0xABCDEF)
    assert f"{int.from_bytes(trailer):0{8 * len(trailer)}b}"[:bits] == f"{0xABCDEF:b}"[-bits:]


def test_a_j1939_destination_follows_the_data_id():
    codec = Codec(Layout(7, 4, 24, 8, 8, addressed=True))
    assert codec.mac_input(b"data", 1, can_id=0x8C00A10B) == b"\0\7\xa1data\1"
