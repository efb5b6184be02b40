"""One logged-in PKCS#11 session per token and process, reopened when a lost token returns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import pkcs11
from pkcs11 import exceptions

from keymgmt.hsm import HsmError, KeyLostError
from keymgmt.hsm.pkcs11_abilities import Abilities

T = TypeVar("T")

_RETRY_S = 0.2
_BAD_PIN = (exceptions.PinIncorrect, exceptions.PinInvalid, exceptions.PinLenRange, exceptions.PinLocked)
_GONE = (
    exceptions.DeviceError,
    exceptions.DeviceRemoved,
    exceptions.KeyHandleInvalid,
    exceptions.ObjectHandleInvalid,
    exceptions.SessionClosed,
    exceptions.SessionHandleInvalid,
    exceptions.TokenNotPresent,
    exceptions.UnwrappingKeyHandleInvalid,
    exceptions.UserNotLoggedIn,
    exceptions.WrappingKeyHandleInvalid,
)


class Token:
    """A login belongs to the process, so everyone in it who uses a token shares one of these.

    A module need not be thread-safe, so its tokens share a lock.
    """

    abilities: Abilities
    _locks: ClassVar[dict[str, threading.RLock]] = {}
    _open: ClassVar[dict[tuple[str, str], Token]] = {}

    def __init__(self, module: str, label: str, pin: str) -> None:
        self.module, self.label, self._pin = module, label, pin
        self.lock = self._lock_of(module)
        self.session: Any = None
        self._users = 0
        self._retry_at = 0.0
        self._failure = ""
        self._lost = False

    @classmethod
    def acquire(cls, module: str, label: str, pin: str) -> Token:
        with cls._lock_of(module):
            token = cls._open.get((module, label)) or cls(module, label, pin)
            token.call("opening", lambda session: None)
            token._users += 1
            return cls._open.setdefault((module, label), token)

    @classmethod
    def _lock_of(cls, module: str) -> threading.RLock:
        return cls._locks.setdefault(module, threading.RLock())

    @property
    def login(self) -> tuple[str, str, str]:
        """The arguments of `acquire`, the PIN among them."""
        return self.module, self.label, self._pin

    def release(self) -> None:
        with self.lock:
            self._users -= 1
            if not self._users:
                del self._open[self.module, self.label]
                self._drop()

    def call(self, what: str, work: Callable[[Any], T]) -> T:
        with self.lock:
            session = self.session or self._connect()
            try:
                return work(session)
            except _GONE as error:
                self._drop()
                self._lost = True
                raise KeyLostError(
                    f"token {self.label!r} is lost ({_name(error)} while {what}); plug it in again"
                ) from None
            except exceptions.MechanismInvalid:
                raise HsmError(
                    f"token {self.label!r} lacks the mechanism for {what}; enable it, or set session_backend"
                ) from None
            except exceptions.PKCS11Error as error:
                raise HsmError(
                    f"token {self.label!r} answered {_name(error)} while {what}; see its maker's manual"
                ) from None

    def _connect(self) -> Any:
        if time.monotonic() < self._retry_at:
            raise HsmError(self._failure)
        try:
            self.session = self._log_in()
        except HsmError as error:
            self._failure = str(error)
            self._retry_at = max(self._retry_at, time.monotonic() + _RETRY_S)
            raise
        return self.session

    def _log_in(self) -> Any:
        try:
            library = pkcs11.lib(self.module)
        except (RuntimeError, OSError) as error:
            raise HsmError(f"cannot load the PKCS#11 module {self.module}: {error}; check `module`") from None
        try:
            if self._lost:  # many modules look for tokens only as they start, which voids every handle
                for other in list(self._open.values()):
                    if other.module == self.module:
                        other._drop()
                library.reinitialize()
            token = library.get_token(token_label=self.label)
            self.abilities = Abilities.of(token.slot)
            try:
                session = token.open(rw=True, user_pin=self._pin)
            except exceptions.UserAlreadyLoggedIn:  # the program that we are part of has
                session = token.open(rw=True)
        except exceptions.NoSuchToken:
            text = f"token {self.label!r} is not present in {self.module}; plug it in, or correct `token`"
            raise HsmError(text) from None
        except _BAD_PIN as error:
            self._retry_at = float("inf")  # more tries would lock the token
            raise HsmError(f"token {self.label!r} refused the PIN ({_name(error)}); correct it") from None
        except exceptions.PKCS11Error as error:
            raise HsmError(
                f"token {self.label!r} answered {_name(error)} at login; see its maker's manual"
            ) from None
        self._lost = False
        return session

    def _drop(self) -> None:
        session, self.session = self.session, None
        try:
            if session:
                session.close()
        except exceptions.PKCS11Error:
            self._lost = True


def _name(error: Exception) -> str:
    return str(error) if type(error) is exceptions.PKCS11Error else type(error).__name__
