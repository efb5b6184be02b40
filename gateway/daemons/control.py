"""The daemons' control socket: one line of JSON in, one out, for the owner only."""

import hashlib
import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from dbc.config.schema import File
from dbc.errors import InputError, SecocError
from dbc.files import describe
from dbc.limits import MAX_NAME_CHARS
from dbc.model import Vehicle
from keymgmt.store import SERVICE, store_folder
from secoc.runtime.paths import runtime_folder

MAX_REQUEST_BYTES = 8192
_REQUEST_S = 2.0
_ANSWER_S = 60.0


class Request(msgspec.Struct, forbid_unknown_fields=True):
    command: Literal["status", "rotate", "revoke", "replace", "admit"]
    node: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)] = ""
    folder: File | None = None
    seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 300


class NotRunningError(SecocError):
    pass


def socket_path(vehicle: Vehicle, owner: str) -> Path:
    """Named after the store, whose lock allows one daemon. A socket's path must be short."""
    name = hashlib.sha256(bytes(store_folder(vehicle, owner).resolve())).hexdigest()[:16]
    return runtime_folder() / f"{name}.sock"


def ask(vehicle: Vehicle, owner: str, request: Request) -> Any:
    path = socket_path(vehicle, owner)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_S)
        try:
            connection.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            if owner == SERVICE and not vehicle.groups:
                raise NotRunningError(f"{vehicle.path} uses no session keys, so it has no service") from None
            what = "the key service" if owner == SERVICE else f"a daemon of {owner}"
            raise NotRunningError(
                f"{what} is not running for this user (no socket at {path}); "
                "start `secoc keyserver` or `secoc gateway`"
            ) from None
        try:
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as stream:
                answer = json.loads(stream.readline())
        except (OSError, ValueError) as error:
            raise SecocError(f"{path}: the daemon did not answer: {describe(error)}; see its log") from None
    if "error" in answer:
        raise (InputError if answer["input"] else SecocError)(answer["error"])
    return answer["result"]


def answer(line: bytes, handle: Callable[[Request], Any]) -> bytes:
    reply: dict[str, Any]
    try:
        if len(line) > MAX_REQUEST_BYTES:
            raise InputError(f"a request has {MAX_REQUEST_BYTES} bytes at most")
        try:
            request = msgspec.json.decode(line, type=Request)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise InputError(f"not a request: {error}") from None
        reply = {"result": handle(request)}
    except (SecocError, OSError) as error:
        reply = {"error": str(error), "input": isinstance(error, InputError)}
    return json.dumps(reply).encode() + b"\n"


class ControlServer:
    """Serves one request at a time, and gives each client two seconds."""

    def __init__(self, path: Path, handle: Callable[[Request], Any]) -> None:
        self._path, self._handle = path, handle
        self._listener = socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        self._listener.bind(str(path))
        path.chmod(0o600)  # before anyone can connect
        self._listener.listen(16)
        threading.Thread(target=self._serve, name="secoc-control", daemon=True).start()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _serve(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.05)
                continue
            with connection, suppress(OSError):
                reply = answer(_read_line(connection), self._handle)
                connection.settimeout(_REQUEST_S)
                connection.sendall(reply)


def _read_line(connection: socket.socket) -> bytes:
    line, deadline = b"", time.monotonic() + _REQUEST_S
    while b"\n" not in line and len(line) <= MAX_REQUEST_BYTES:
        connection.settimeout(max(1e-3, deadline - time.monotonic()))
        if not (chunk := connection.recv(MAX_REQUEST_BYTES)):
            break
        line += chunk
    return line
