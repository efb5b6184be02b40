"""The daemons' control socket: one line of JSON in, one out, for the owner only."""

import hashlib
import json
import logging
import os
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from dbc.config.load import load_vehicle, vehicle_file
from dbc.config.schema import File
from dbc.errors import InputError, SecocError, folded
from dbc.files import describe
from dbc.limits import MAX_NAME_CHARS
from dbc.model import SERVICE, Vehicle
from keymgmt.static_state import SheState
from keymgmt.storage.folder import store_folder
from secoc.runtime.paths import runtime_folder

GATEWAY = "@gateway"  # stands for its node's name, where the file that gives that is broken
MAX_REQUEST_BYTES = 8192
_REQUEST_S = 2.0
_ANSWER_S = 60.0


class Request(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    command: Literal[
        "status", "rotate", "revoke", "replace", "admit", "reload", "finish", "recover", "loaded"
    ]
    node: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)] = ""
    folder: File | None = None
    seconds: Annotated[float, msgspec.Meta(gt=0, le=86_400)] = 300
    force: bool = False
    static: bool = False
    she: SheState = SheState()
    nodes: tuple[Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)], ...] = ()


class NotRunningError(SecocError):
    pass


class BrokenFile(NamedTuple):
    """A vehicle.toml that does not load. Daemons that were started before it broke still answer."""

    path: Path
    error: InputError


def load_or_note(path: Path) -> Vehicle | BrokenFile:
    try:
        return load_vehicle(path)
    except InputError as error:
        return BrokenFile(vehicle_file(path), error)


def socket_path(vehicle: Vehicle, owner: str) -> Path:
    """Named after the store, whose lock allows one daemon."""
    return _named(bytes(store_folder(vehicle, owner).resolve()))


def alias_path(file: Path, owner: str) -> Path:
    """A link to a daemon's socket, which can be found without reading the file."""
    return _named(bytes(file.resolve()) + b"\0" + folded(owner).encode(errors="replace"))


def _named(subject: bytes) -> Path:
    """A socket's path must be short."""
    return runtime_folder() / f"{hashlib.sha256(subject).hexdigest()[:16]}.sock"


def ask(vehicle: Vehicle | BrokenFile, owner: str, request: Request, descriptors: Sequence[int] = ()) -> Any:
    """The daemon's answer. Raises NotRunningError if there is none, or a broken file's own error."""
    path = alias_path(vehicle.path, owner) if isinstance(vehicle, BrokenFile) else socket_path(vehicle, owner)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_S)
        try:
            connection.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            raise _absence(vehicle, owner, path) from None
        try:
            line = msgspec.json.encode(request) + b"\n"
            sent = socket.send_fds(connection, [line], descriptors) if descriptors else 0
            if line[sent:]:
                connection.sendall(line[sent:])
            with connection.makefile("rb") as stream:
                answer = json.loads(stream.readline())
        except (OSError, ValueError) as error:
            raise SecocError(f"{path}: the daemon did not answer: {describe(error)}; see its log") from None
    if "error" in answer:
        raise (InputError if answer["input"] else SecocError)(answer["error"])
    return answer["result"]


def _absence(vehicle: Vehicle | BrokenFile, owner: str, path: Path) -> SecocError:
    if isinstance(vehicle, BrokenFile):
        return vehicle.error
    if owner == SERVICE and not vehicle.has_key_service:
        return NotRunningError(f"{vehicle.path} uses no session keys, so it has no service")
    what = "the key service" if owner == SERVICE else f"a daemon of {owner}"
    return NotRunningError(
        f"{what} is not running for this user (no socket at {path}); "
        "start `secoc keyserver` or `secoc gateway`"
    )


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
    except Exception:  # the operator must still be able to revoke
        logging.getLogger("secoc").exception("a command has failed")
        reply = {"error": "the daemon could not do that; see its log", "input": False}
    return json.dumps(reply).encode() + b"\n"


class ControlServer(socketserver.UnixStreamServer):
    """Serves one request at a time, and gives each client two seconds.

    `handle` is also given the folder that the client has sent open, if any. So a daemon can write where
    its caller means, even if it has a /tmp of its own.
    """

    def __init__(
        self, path: Path, aliases: Sequence[Path], handle: Callable[[Request, Path | None], Any]
    ) -> None:
        self._paths, self._handle = (path, *aliases), handle
        self._unlink()
        super().__init__(str(path), socketserver.BaseRequestHandler)
        for alias in aliases:
            alias.symlink_to(path.name)
        threading.Thread(target=self._serve, name="secoc-control", daemon=True).start()

    def close(self) -> None:
        self._unlink()
        threading.Thread(target=self.shutdown, daemon=True).start()  # it would wait for a slow client

    def server_activate(self) -> None:
        self._paths[0].chmod(0o600)  # before anyone can connect
        self.socket.listen(16)

    def finish_request(self, request: Any, client_address: object) -> None:
        with suppress(OSError), ExitStack() as descriptors:
            line, folder = _read_request(request, descriptors)
            reply = answer(line, lambda asked: self._handle(asked, folder))
            request.settimeout(_REQUEST_S)
            request.sendall(reply)

    def _unlink(self) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)

    def _serve(self) -> None:
        with self:
            self.serve_forever()


def _read_request(connection: socket.socket, cleanup: ExitStack) -> tuple[bytes, Path | None]:
    line, folder, deadline = b"", None, time.monotonic() + _REQUEST_S
    while b"\n" not in line and len(line) <= MAX_REQUEST_BYTES:
        connection.settimeout(max(1e-3, deadline - time.monotonic()))
        chunk, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 0 if folder else 1)
        for descriptor in descriptors:
            cleanup.callback(os.close, descriptor)
            folder = Path(f"/proc/self/fd/{descriptor}")
        if not chunk:
            break
        line += chunk
    return line, folder
