"""The interface between secoc and whatever holds its keys."""

from __future__ import annotations

import enum
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

from dbc.errors import SecocError

KEY_BYTES = 16
WRAPPED_BYTES = 24


class HsmError(SecocError):
    """An operation failed. Nothing is sent or accepted, and it is tried again later."""


class KeyLostError(HsmError):
    """The volatile keys are gone for good, so their owner starts over as after a restart."""


class Use(enum.Flag):
    """What a key is for. A back end may refuse anything else."""

    MAC = enum.auto()
    AEAD = enum.auto()
    WRAP = enum.auto()


POOL_USE = Use.MAC | Use.WRAP  # of the keys that the service makes; it never encrypts


class Key(ABC):
    """A handle to an AES key. Every failure is an HsmError whose text holds no key."""

    @abstractmethod
    def cmac(self, data: bytes) -> bytes:
        """All 16 bytes of AES-CMAC."""

    @abstractmethod
    def encrypt(self, nonce: bytes, associated: bytes, plaintext: bytes) -> bytes:
        """AES-GCM: the ciphertext, then all 16 bytes of tag. With no plaintext this is GMAC."""

    @abstractmethod
    def decrypt(self, nonce: bytes, associated: bytes, ciphertext: bytes, tag: bytes) -> bytes | None:
        """The plaintext, or None if the tag, of 12 to 16 bytes, is wrong."""

    @abstractmethod
    def wrap(self, key: Key) -> bytes:
        """Another key of this back end under AES key wrap (RFC 3394)."""

    @abstractmethod
    def unwrap(self, wrapped: bytes, use: Use, *, exportable: bool = False) -> Key:
        """A volatile key. Hardware keeps it in unless it is `exportable`."""

    def export(self) -> bytes:
        """The key's value, where the back end allows that."""
        raise HsmError("this back end does not give out keys")

    def destroy(self) -> None:  # noqa: B027 - a key in memory needs nothing
        """Release a volatile key. Never raises."""

    @final
    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __reduce__(self) -> str:
        raise TypeError("a key cannot be pickled or copied")


class Hsm(ABC):
    """A back end. Calls may block, and come from two threads where it feeds the key pool.

    `options` is the `options` table of vehicle.toml, whose paths are relative to `folder`. By
    default a stored key is its value in hex in the key store; hardware stores a reference instead.
    """

    def __init__(self, options: Mapping[str, Any], folder: Path) -> None:
        self.options, self.folder = options, folder

    @abstractmethod
    def import_key(self, material: bytes, use: Use) -> Key:
        """A volatile key that other keys of this back end can wrap."""

    def generate(self, use: Use) -> Key | None:
        """As `import_key`, but made inside. None if the back end cannot do that."""
        return None

    def random(self, count: int) -> bytes:
        raise HsmError("this back end has no random number generator of its own; remove `hsm` from `entropy`")

    def store(self, material: bytes, use: Use) -> str:
        """Keep a key across restarts. The text goes into the key store, and back to `load`."""
        return material.hex()

    def store_shared(self, peer: Hsm, use: Use) -> tuple[str, str]:
        """Store one new key here and in `peer`."""
        material = os.urandom(KEY_BYTES)
        return self.store(material, use), peer.store(material, use)

    def load(self, record: str, use: Use) -> Key:
        return self.import_key(bytes.fromhex(record), use)

    def erase(self, record: str) -> None:  # noqa: B027 - the record itself was the key
        """Destroy a stored key."""

    def close(self) -> None:  # noqa: B027 - software holds nothing open
        """Release the device and every volatile key."""
