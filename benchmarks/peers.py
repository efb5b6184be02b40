"""Honest loops of the kind that a user would write: python -m benchmarks.peers NAME ARGUMENT..."""

import socket
import sys
import time

KEY = bytes(16)


def softcan(hub_path, greeting):
    end = socket.socket(socket.AF_UNIX)
    end.connect(hub_path)
    end.sendall(greeting + b"\n")
    end.recv(1)
    return end


def asyncio_copy(hub_path):
    """Bytes from one softcan socket to another."""
    import asyncio

    async def copy():
        near, far = softcan(hub_path, b'{"channel": "near"}'), softcan(hub_path, b'{"channel": "far"}')
        asyncio.get_running_loop().add_reader(near, lambda: far.send(near.recv(4608)))
        print("ready", flush=True)
        await asyncio.Event().wait()

    asyncio.run(copy())


def stopwatch(hub_path, frames):
    """Not a peer: prints when each frame has reached the far bus."""
    far, times = softcan(hub_path, b'{"channel": "far", "only": [256]}'), []
    print("ready", flush=True)
    while len(times) < int(frames):
        far.recv(72, socket.MSG_WAITALL)
        times.append(time.monotonic())
    print(*times)


def python_can(source, target, mode):
    """A forwarder: plain, or with a PyCryptodome CMAC to verify and another to sign."""
    import can
    from Crypto.Cipher import AES
    from Crypto.Hash import CMAC

    near, far = (can.Bus(channel, "socketcan", fd=True) for channel in (source, target))
    secure = mode == "secure"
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


def only_read(path):
    import can

    for _ in can.LogReader(path):
        pass


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
