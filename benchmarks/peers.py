"""Honest loops of the kind that a user would write: python -m benchmarks.peers NAME ARGUMENT..."""

import socket
import sys

KEY = bytes(16)


def asyncio_copy(hub_path):
    """Bytes from one softcan socket to another."""
    import asyncio

    async def copy():
        ends = []
        for channel in ("near", "far"):
            ends.append(end := socket.socket(socket.AF_UNIX))
            end.connect(hub_path)
            end.sendall(b'{"channel": "%s"}\n' % channel.encode())
            end.recv(1)
        asyncio.get_running_loop().add_reader(ends[0], lambda: ends[1].send(ends[0].recv(4608)))
        print("ready", flush=True)
        await asyncio.Event().wait()

    asyncio.run(copy())


def python_can(secure=""):
    """vcan0 to vcan1: plain, or with a PyCryptodome CMAC to verify and another to sign."""
    import can
    from Crypto.Cipher import AES
    from Crypto.Hash import CMAC

    near, far = (can.Bus(channel, "socketcan", fd=True) for channel in ("vcan0", "vcan1"))
    print("ready", flush=True)
    for message in near:
        if secure:  # the load is under keys that this loop lacks, so it forwards whatever the verdict
            payload = bytes(message.data[:8])
            CMAC.new(KEY, b"\0\1" + payload + bytes(8), ciphermod=AES).digest()
            tag = CMAC.new(KEY, b"\0\2" + payload + bytes(8), ciphermod=AES).digest()
            message = can.Message(
                arbitration_id=message.arbitration_id,
                is_extended_id=False,
                is_fd=True,
                data=payload + b"\0\0" + tag[:6],
            )
        far.send(message)


def log_reader(path):
    import can
    from Crypto.Cipher import AES
    from Crypto.Hash import CMAC

    for message in can.LogReader(path):
        CMAC.new(KEY, bytes(message.data), ciphermod=AES).digest()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
