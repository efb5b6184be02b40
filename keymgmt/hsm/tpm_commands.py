"""The few TPM 2.0 commands that keys need. Part 3 of the TCG's specification has their layouts."""

from __future__ import annotations

import os
import socket
import struct
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Self

from dbc.files import cannot
from keymgmt.hsm import KEY_BYTES, HsmError

PERSISTENT_HANDLES = range(0x8100_0000, 0x8200_0000)


class _Command(IntEnum):
    CREATE_PRIMARY = 0x131
    CREATE = 0x153
    LOAD = 0x157
    UNSEAL = 0x15E
    FLUSH_CONTEXT = 0x165
    READ_PUBLIC = 0x173
    GET_RANDOM = 0x17B
    ENCRYPT_DECRYPT_2 = 0x193


_HEADER = struct.Struct(">HII")  # tag, size, and the command or response code
_NO_SESSIONS, _SESSIONS = 0x8001, 0x8002
_OWNER = 0x4000_0001
_EMPTY_PASSWORD = struct.pack(">IIHBH", 9, 0x4000_0009, 0, 0, 0)
_AES, _KEYED_HASH, _SHA256, _NULL, _ECC, _SYMCIPHER, _CBC, _CFB = (
    0x06,
    0x08,
    0x0B,
    0x10,
    0x23,
    0x25,
    0x42,
    0x43,
)
_P256 = 3

_FIXED_TPM, _FIXED_PARENT, _MADE_INSIDE, _USER_WITH_AUTH = 1 << 1, 1 << 4, 1 << 5, 1 << 6
_NO_LOCKOUT = 1 << 10  # without it, every power cut counts as a wrong password
_RESTRICTED, _DECRYPT, _ENCRYPT = 1 << 16, 1 << 17, 1 << 18
_ANY_OBJECT = _FIXED_TPM | _FIXED_PARENT | _USER_WITH_AUTH | _NO_LOCKOUT
_PARENT = _ANY_OBJECT | _DECRYPT | _MADE_INSIDE | _RESTRICTED

_RESPONSE_BYTES = 4096
_PATIENCE_S = 30.0
_RETRY_S = 0.02
_TRY_AGAIN = (0x908, 0x90A, 0x922)  # yielded, testing itself, busy
_NAMES_A_PARAMETER, _WITHOUT_PARAMETER = 0x080, 0x0BF
# It objects to the attributes, a value, the key's size, the mode, the type, the cipher or the command.
_LACKING = (0x082, 0x084, 0x087, 0x089, 0x08A, 0x096, 0x120, 0x143)
_CAUSES = {
    0x08B: "it has no key at the handle `parent`",
    0x09F: "another TPM or `parent` made this key, or the TPM was cleared; run `secoc keys replace`",
    0x0A2: "its owner has a password; set the option `parent` to a persistent storage key",
    0x902: "it has no room for a key; use /dev/tpmrm0, which shares it between programs",
    0x921: "it is locked out, as power cuts do to a `parent` without noDA; run `tpm2_dictionarylockout -c`",
}


class NotInThisTpmError(HsmError):
    """It lacks an algorithm or a command."""


class Tpm:
    """A connection to the kernel's device, or to an emulator's socket. Closing it flushes what it loaded."""

    def __init__(self, device: Path) -> None:
        self._device = device
        self._loaded: list[int] = []
        try:
            self._descriptor = _connect(device) if device.is_socket() else os.open(device, os.O_RDWR)
        except OSError as error:
            raise HsmError(f"TPM: {cannot('open', device, error)}") from None
        if device.is_file():
            os.close(self._descriptor)
            raise HsmError(f"TPM: {device} is an ordinary file; correct the option `device`")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for handle in self._loaded:
            with suppress(HsmError):
                self._run(_Command.FLUSH_CONTEXT, None, handle.to_bytes(4))
        os.close(self._descriptor)

    def aes_primary(self) -> int:
        """The same key each time, from the owner's seed. An AES one is quick to make."""
        template = _template(b"", _SYMCIPHER, _PARENT, _aes(_CFB) + _sized(b""))
        return self._keep(self._run(_Command.CREATE_PRIMARY, _OWNER, template))

    def ecc_primary(self) -> int:
        """The kind of parent that every TPM has."""
        details = _aes(_CFB) + struct.pack(">HHH", _NULL, _P256, _NULL) + 2 * _sized(b"")
        return self._keep(self._run(_Command.CREATE_PRIMARY, _OWNER, _template(b"", _ECC, _PARENT, details)))

    def outlasts_power_cuts(self, key: int) -> bool:
        public, _ = _split(self._run(_Command.READ_PUBLIC, None, key.to_bytes(4)))
        return bool(int.from_bytes(public[4:8]) & _NO_LOCKOUT)

    def create_aes(self, parent: int, material: bytes) -> bytes:
        attributes = _ANY_OBJECT | _DECRYPT | _ENCRYPT
        return self._create(parent, _template(material, _SYMCIPHER, attributes, _aes(_CBC) + _sized(b"")))

    def seal(self, parent: int, material: bytes) -> bytes:
        return self._create(
            parent, _template(material, _KEYED_HASH, _ANY_OBJECT, _NULL.to_bytes(2) + _sized(b""))
        )

    def unseal(self, sealed: int) -> bytes:
        material, _ = _split(self._run(_Command.UNSEAL, sealed, b"")[4:])
        return material

    def _create(self, parent: int, template: bytes) -> bytes:
        """The object's private and public part, as `load` takes them."""
        answer = self._run(_Command.CREATE, parent, template)
        private, rest = _split(answer[4:])
        public, _ = _split(rest)
        return _sized(private) + _sized(public)

    def load(self, parent: int, blob: bytes) -> int:
        return self._keep(self._run(_Command.LOAD, parent, blob))

    def cbc(self, key: int, iv: bytes, blocks: bytes, *, decrypt: bool) -> bytes:
        parameters = _sized(blocks) + struct.pack(">?H", decrypt, _CBC) + _sized(iv)
        result, _ = _split(self._run(_Command.ENCRYPT_DECRYPT_2, key, parameters)[4:])
        if len(result) != len(blocks):
            raise HsmError(f"TPM {self._device}: its answer is damaged")
        return result

    def random(self, count: int) -> bytes:
        drawn = b""
        while len(drawn) < count:
            more, _ = _split(self._run(_Command.GET_RANDOM, None, KEY_BYTES.to_bytes(2)))
            if not more:
                raise HsmError(f"TPM {self._device}: it gives no random bytes")
            drawn += more
        return drawn[:count]

    def _keep(self, answer: bytes) -> int:
        self._loaded.append(int.from_bytes(answer[:4]))
        return self._loaded[-1]

    def _run(self, command: _Command, handle: int | None, parameters: bytes) -> bytes:
        """The answer after its header. A command with a handle has the parameters' size in four bytes."""
        tag, body = _NO_SESSIONS, parameters
        if handle is not None:
            tag, body = _SESSIONS, handle.to_bytes(4) + _EMPTY_PASSWORD + parameters
        request = _HEADER.pack(tag, _HEADER.size + len(body), command) + body
        deadline = time.monotonic() + _PATIENCE_S
        code, answer = self._exchange(request)
        while code in _TRY_AGAIN and time.monotonic() < deadline:
            time.sleep(_RETRY_S)
            code, answer = self._exchange(request)
        if code:
            code &= 0xFFFF  # the kernel marks its own answers above that
            bare = code & _WITHOUT_PARAMETER if code & _NAMES_A_PARAMETER else code
            cause = _CAUSES.get(bare) or f"`tpm2_rc_decode {code:#x}` says why"
            raise (NotInThisTpmError if bare in _LACKING else HsmError)(
                f"TPM {self._device} refused {command.name}: {cause}"
            )
        return answer

    def _exchange(self, request: bytes) -> tuple[int, bytes]:
        try:
            os.write(self._descriptor, request)
            response = os.read(self._descriptor, _RESPONSE_BYTES)
        except OSError as error:
            raise HsmError(f"TPM: {cannot('use', self._device, error)}") from None
        if len(response) < _HEADER.size or _HEADER.unpack_from(response)[1] != len(response):
            raise HsmError(f"TPM {self._device}: its answer is damaged")
        return _HEADER.unpack_from(response)[2], response[_HEADER.size :]


def _connect(path: Path) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(_PATIENCE_S), 0))
        connection.connect(str(path))
        return connection.detach()


def _aes(mode: int) -> bytes:
    return struct.pack(">HHH", _AES, 8 * KEY_BYTES, mode)


def _template(material: bytes, kind: int, attributes: int, details: bytes) -> bytes:
    no_password = no_policy = no_outside_info = _sized(b"")
    no_pcrs = bytes(4)
    public = struct.pack(">HHI", kind, _SHA256, attributes) + no_policy + details
    return _sized(no_password + _sized(material)) + _sized(public) + no_outside_info + no_pcrs


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def _split(data: bytes) -> tuple[bytes, bytes]:
    """The first sized field, and what follows it."""
    end = 2 + int.from_bytes(data[:2])
    return data[2:end], data[end:]
