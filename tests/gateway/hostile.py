"""ISO-TP frames as an attacker would send them: nearly right, and mixed up."""

from dbc.frames import FD_LENGTHS

_READING, _FORBIDDEN = b"\x22\x19\x3e\x01\x09", b"\x11\x2e\x31\x34\x36\x28\x04\x10"


def is_open(request):
    """Written out from the manual, and not taken from the guard."""
    return request[0] in b"\x19\x22\x3e\1\2\3\5\6\7\x09\x0a" or request in (b"\x10\x01", b"\x10\x81")


def hostile_frames(random, count, fd):
    def service():
        return bytes([random.choice(random.choice((_READING, _FORBIDDEN)))])

    sequence = 1
    for _ in range(count):
        length = random.choice((0, 1, 2, 6, 7, 8, 9, 13, 14, 20, 62, 63, 70, 4095))
        body = b"".join(
            service() if random.random() < 0.7 else bytes([random.randrange(4)]) for _ in range(64)
        )
        heads = [
            bytes([random.randrange(16)]),
            bytes([0, length % 256]),
            (0x1000 | length).to_bytes(2),
            b"\x10\0" + random.choice((length, 4096)).to_bytes(4),
            *[bytes([0x20 | sequence % 16])] * 5,
            bytes([0x20 | random.randrange(16)]),
            bytes([random.randrange(0x30, 0x100)]),
        ]
        head = random.choice(heads)
        sequence = 1 if head[0] >> 4 == 1 else sequence + (head[0] >> 4 == 2 and random.random() < 0.9)
        sizes = FD_LENGTHS if fd else range(9)
        yield (head + body)[: random.choice((8, 8, 8, sizes[-1], random.choice(sizes)))]
