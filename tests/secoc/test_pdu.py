import json

import pytest
from Crypto.Cipher import AES
from Crypto.Hash import CMAC
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given
from hypothesis import strategies as st

from dbc.algorithms import Algorithm
from dbc.layout import Layout
from secoc.core.pdu import Codec
from tests.rig import key
from tests.support import KEY


def opened(codec, secret, payload, trailer, freshness):
    sent, _ = codec.read_trailer(trailer)
    fits = sent == freshness % (1 << codec.layout.freshness_bits) and codec.linked(payload, trailer)
    return codec.open(secret, payload, trailer, freshness) if fits else None


def test_published_check_value():
    codec, payload = Codec(Layout(0x21, 8, 24, 8)), bytes.fromhex("e8030000000000ff")
    assert codec.seal(key(bytes(range(1, 17))), payload, 0x100000405) == (payload, bytes.fromhex("05498330"))


def test_odd_freshness_is_left_aligned():
    assert Codec(Layout(1, 0, 24, 2, 10)).mac_input(b"", 0b0011010110).hex() == "00013580"


@pytest.mark.parametrize("name", ["cantools-secoc.json", "easyxmen-secoc.json"])
def test_other_stacks_vectors_made_and_verified(corpus, name):
    rows = json.loads((corpus / "vectors" / name).read_text())["vectors"]
    assert len(rows) >= 45
    for row in rows:
        payload, freshness, secret = (
            bytes.fromhex(row["payload"]),
            int(row["freshness"], 16),
            key(bytes.fromhex(row["key"])),
        )
        codec = Codec(
            Layout(
                *(row["data_id"], len(payload), row["mac_tx_bits"], row["fv_tx_bits"], row["fv_bits"]),
                header_bytes=row.get("header_bytes", 0),
                area_offset=row.get("area_offset", 0),
                area_length=row.get("area_length"),
                link_position=row.get("link_pos", 0),
                link_bits=row.get("link_bits", 0),
            )
        )
        theirs = bytes.fromhex(row.get("secured_pdu") or row["authentic_pdu"] + row["crypto_pdu"])
        assert codec.mac_input(payload, freshness).hex() == row["data_to_auth"]
        assert codec.header(payload) + b"".join(codec.seal(secret, payload, freshness)) == theirs
        assert opened(codec, secret, *codec.split(theirs, codec.trailer_bytes), freshness) == payload


@given(
    st.integers(24, 128),
    st.integers(0, 64),
    st.integers(0, 16),
    st.integers(0, 2**64 - 1),
    st.binary(min_size=3, max_size=9),
)
def test_every_bit_but_the_spare_ones_matters(mac_bits, sent_bits, link_bits, freshness, payload):
    codec, secret = (
        Codec(Layout(7, len(payload), mac_bits, sent_bits, link_position=3, link_bits=link_bits)),
        key(),
    )
    pdu = b"".join(codec.seal(secret, payload, freshness))
    used = 8 * len(payload) + sent_bits + mac_bits + link_bits
    assert len(pdu) == -(-used // 8)
    assert int.from_bytes(pdu) % (1 << 8 * len(pdu) - used) == 0
    for bit in range(8 * len(pdu)):
        changed = (int.from_bytes(pdu) ^ 1 << 8 * len(pdu) - 1 - bit).to_bytes(len(pdu))
        result = opened(codec, secret, *codec.split(changed, codec.trailer_bytes), freshness)
        assert result == (None if bit < used else payload)


def test_link_copies_payload_bits_from_the_most_significant():
    _, trailer = Codec(Layout(1, 3, 24, 4, link_position=4, link_bits=12)).seal(key(), b"\xab\xcd\xef", 0)
    assert trailer.hex().endswith("bcd")


@pytest.mark.parametrize("bits", [96, 128])
def test_gmac_and_gcm_use_the_documented_nonce(bits):
    nonce, payload = bytes.fromhex("0021" + "0000000100000005" + "0000"), b"secret!"
    gmac, gcm = (Codec(Layout(0x21, 7, bits, 8, algorithm=Algorithm(name))) for name in ("gmac", "gcm"))
    tag = AESGCM(KEY).encrypt(nonce, b"", nonce[:2] + payload + nonce[2:10])
    sealed = AESGCM(KEY).encrypt(nonce, payload, b"")
    assert gmac.seal(key(), payload, 0x100000005) == (payload, b"\5" + tag[: bits // 8])
    assert gcm.seal(key(), payload, 0x100000005) == (sealed[:7], b"\5" + sealed[7 : 7 + bits // 8])
    for codec in (gmac, gcm):
        parts = codec.seal(key(), payload, 0x100000005)
        assert opened(codec, key(), *parts, 0x100000005) == payload
        assert opened(codec, key(), *parts, 0x200000005) is None


def test_split_takes_only_the_exact_or_padded_length():
    codec = Codec(Layout(1, 9, 24, 8))
    assert [n for n in range(70) if codec.split(bytes(n), 4)] == [13, 16]
    assert [n for n in range(70) if codec.split(bytes(n), 4, frame_bytes=18)] == [18, 20]
    assert codec.split(bytes(range(16)), 4) == (bytes(range(9)), bytes(range(9, 13)))


def test_dynamic_lengths():
    by_total = Codec(Layout(1, 4, 24, 8, dynamic=True))
    assert [n for n in range(12) if by_total.split(bytes(n), 4)] == [4, 5, 6, 7, 8]
    by_header = Codec(Layout(1, 20, 24, 8, header_bytes=1, dynamic=True))
    assert by_header.split(b"\5hello1234..", 4) == (b"hello", b"1234")
    assert by_header.split(b"\x15" + bytes(25), 4) is None


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"area_offset": 2, "area_length": 3}, 5),
        ({"area_offset": 2}, 2),
        ({"link_position": 9, "link_bits": 8}, 3),
        ({"link_bits": 16}, 2),
    ],
)
def test_a_dynamic_payload_must_hold_its_area_and_link(options, least):
    assert Codec(Layout(1, 8, 24, 8, dynamic=True, **options)).lengths == range(least, 9)


@pytest.mark.parametrize(
    ("full_bits", "sent_bits"), [(0, 0), (8, 0), (8, 8), (10, 8), (64, 4), (64, 16), (64, 64)]
)
@pytest.mark.parametrize(("mac_bits", "offset"), [(24, 0), (28, 0), (128, 0), (24, 1)])
def test_trailers_equal_strings_of_bits(full_bits, sent_bits, mac_bits, offset):
    def as_bytes(bits):
        return bytes(int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8))

    full = f"{0xF1E2D3C4B5A69788:b}"[:full_bits]
    mac = CMAC.new(KEY, b"\0\7" + b"data"[offset:] + as_bytes(full), ciphermod=AES).digest()
    trailer = as_bytes(full[full_bits - sent_bits :] + f"{int.from_bytes(mac):0128b}"[:mac_bits])
    codec, freshness = (
        Codec(Layout(7, 4, mac_bits, sent_bits, full_bits, area_offset=offset)),
        int("0" + full, 2),
    )
    assert codec.seal(key(), b"data", freshness) == (b"data", trailer)
    assert opened(codec, key(), b"data", trailer, freshness) == b"data"
