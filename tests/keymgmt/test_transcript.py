import hashlib
import re

from Crypto.Cipher import AES
from Crypto.Hash import CMAC

from tests.support import ROOT
from tests.transcript import transcript

BLOCK = re.search(r"```transcript\n(.*?)\n```", (ROOT / "docs" / "protocol-1.md").read_text(), re.S)[1]


def cmac(byte, data):
    return CMAC.new(bytes([byte]) * 16, data, ciphermod=AES).digest()


def unwrap(byte, data):
    return set(AES.new(bytes([byte]) * 16, AES.MODE_KW).unseal(data))


def test_the_code_makes_the_documented_transcript():
    assert transcript() == BLOCK


def test_the_transcript_follows_from_the_documented_rules_alone():
    (_, listing), *rows = re.findall(r"^(\w+) +(.*(?:\n .*)*)", BLOCK, re.M)
    _, hello, challenge, proof, sync, grant, ack, _, first, keys, _, switch, second = (
        bytes.fromhex(r[1]) for r in rows
    )
    fields = hashlib.sha256(b"append cmac 1 0 128 0 0 33 2 0 0 40 8 0 0 0 2").hexdigest()
    assert listing == f"chassis/Stop {fields[:8]}"
    context = hello[2:] + challenge[10:]
    assert proof[2:-16] == context + b"\xa7" * 8 + hashlib.sha256(f"{listing}\n".encode()).digest()[:8]
    assert proof[-16:] == cmac(0xD1, proof[:-16])
    assert grant[-16:] == cmac(0xD1, grant[:-16] + context)
    assert ack[-16:] == cmac(0x30, ack[:-16])
    assert keys[-16:] == cmac(0x30, keys[:-16])
    wrapped = [grant[26:50], grant[74:98], grant[105:129], keys[26:50]]
    assert [unwrap(0xD2, grant[2:26]), *(unwrap(0x40, each) for each in wrapped)] == [
        {0x40},
        {0x30},
        {0x10},
        {0x20},
        {0x50},
    ]
    for frame, data, key, generation, period in ((sync, first, 0x20, 1, 2), (switch, second, 0x50, 2, 3)):
        assert (
            frame
            == bytes([generation << 4, period])
            + cmac(0x10, b"\1\0" + generation.to_bytes(4) + period.to_bytes(4))[:6]
        )
        freshness = (period << 32 | 1 << 2 | period & 3).to_bytes(8)
        assert data == b"\xe8\x03" + freshness[-1:] + cmac(key, b"\0\x21\xe8\x03" + freshness)[:5]
