"""Give a blank ECU its device key through mutual TLS 1.3, carried in ENROL messages.

The service stores the new key before it sends it, and the window stays open until the ECU has
joined with it. So after a power cut at any step, enrolment is simply run again.
"""

import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm

from dbc.errors import InputError, SecocError
from dbc.files import describe
from keymgmt.enrolment.identity import identify
from keymgmt.events import Event, Report
from keymgmt.hsm import KEY_BYTES
from keymgmt.session.channels import ENROL, is_enrolment
from keymgmt.store import BarredError, Identity

_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME
_MAX_HANDSHAKE_BYTES = 16_384
_START_SPACING_S = 0.2  # each start costs a signature


class _Step(IntEnum):
    START = 0
    MORE = 1
    CLOSED = 2


def tls_context(ca: Path, certificate: Path, private_key: Path, *, service: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if service else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_ecdh_curve("prime256v1")
    context.check_hostname = False  # node names are no host names; `_Tls.peer` is compared instead
    context.verify_mode = ssl.CERT_REQUIRED
    context.options &= ~ssl.OP_ENABLE_MIDDLEBOX_COMPAT
    if service:
        context.num_tickets = 0
    else:
        context.verify_flags |= _NO_CHECK_TIME  # a blank ECU has no idea of the date
    try:
        context.load_verify_locations(ca)
        context.load_cert_chain(certificate, private_key, password=lambda: b"")
    except OSError as error:
        raise InputError(
            f"cannot load {ca}, {certificate} and {private_key}: {describe(error)}; "
            "each must be PEM, and the key unencrypted"
        ) from None
    return context


class _Tls:
    def __init__(self, context: ssl.SSLContext, *, service: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._received = 0
        self.stream = context.wrap_bio(self._incoming, self._outgoing, server_side=service)

    def feed(self, records: bytes) -> bool:
        """Returns whether the handshake is complete."""
        self._received += len(records)
        if self._received > _MAX_HANDSHAKE_BYTES:
            raise ssl.SSLError("the handshake is too long")
        self._incoming.write(records)
        with suppress(ssl.SSLWantReadError):
            self.stream.do_handshake()
            return True
        return False

    @property
    def peer(self) -> list[str]:
        certificate: Any = self.stream.getpeercert()
        return [value for part in certificate["subject"] for key, value in part if key == "commonName"]

    def message(self, step: _Step = _Step.MORE) -> bytes:
        return ENROL + bytes([step]) + self._outgoing.read()


@dataclass
class _Window:
    until: float
    tls: _Tls | None = None
    start_after: float = 0
    keyed: str = ""  # the public key of the device that has been given a key


class Registrar:
    """The service's side. `install` stores the key and revokes the device that had the name before."""

    def __init__(
        self,
        context: Callable[[], ssl.SSLContext],
        install: Callable[[str, bytes, bytes, Identity], None],
        report: Report,
    ) -> None:
        self._make_context, self._install, self._report = context, install, report
        self._windows: dict[str, _Window] = {}

    def open(self, node: str, until: float) -> None:
        self._context = self._make_context()
        self._windows[node] = _Window(until)

    def close(self, node: str, *, only_if_keyed: bool = False) -> None:
        if node in self._windows and (self._windows[node].keyed or not only_if_keyed):
            del self._windows[node]

    def open_for(self, now: float) -> list[str]:
        return [node for node, window in self._windows.items() if now < window.until]

    def receive(self, node: str, message: bytes, now: float) -> bytes | None:
        window, start = self._windows.get(node), message[2:3] == bytes([_Step.START])
        if window is None or now >= window.until:
            self._report(Event("refused", "enrolment is not open for it", node, reason="enrolment_closed"))
            return ENROL + bytes([_Step.CLOSED])
        if start and now >= window.start_after:
            window.tls, window.start_after = _Tls(self._context, service=True), now + _START_SPACING_S
        elif start or window.tls is None:
            return None
        tls = window.tls
        try:
            if not tls.feed(message[3:]):
                return tls.message()
            window.tls = None
            tls.stream.write(self._verdict(node, window, tls))
        except ssl.SSLError as error:
            window.tls = None
            self._report(Event("refused", _explain(error), node, reason="bad_certificate"))
        return tls.message()

    def _verdict(self, node: str, window: _Window, tls: _Tls) -> bytes:
        mac, wrap = os.urandom(KEY_BYTES), os.urandom(KEY_BYTES)
        try:
            if tls.peer != [node]:
                raise BarredError(f"the certificate names {tls.peer}")
            identity = _identity(tls)
            if window.keyed not in ("", identity.public_key):
                raise BarredError("another device has just enrolled as this node")
            self._install(node, mac, wrap, identity)
        except BarredError as error:
            self._report(Event("refused", str(error), node, reason="wrong_certificate"))
            return b"\1"
        window.keyed = identity.public_key
        return b"\0" + mac + wrap


class Applicant:
    """The ECU's side. `install` stores the key. Raises SecocError when it is refused."""

    def __init__(
        self, context: ssl.SSLContext, service: str, install: Callable[[bytes, bytes], None]
    ) -> None:
        self._context, self._service, self._install = context, service, install
        self.done = False

    def start(self) -> bytes:
        self._tls = _Tls(self._context, service=False)
        self._tls.feed(b"")
        return self._tls.message(_Step.START)

    def receive(self, message: bytes) -> bytes | None:
        if not is_enrolment(message) or self.done:
            return None
        if message[2:3] == bytes([_Step.CLOSED]):
            raise SecocError("enrolment is not open for this node; run `secoc keys admit` at the service")
        try:
            if not self._tls.feed(message[3:]):
                return None
            if self._tls.peer != [self._service]:
                raise SecocError(
                    f"the service's certificate names {self._tls.peer}, not {self._service}; reissue it"
                )
            answer = self._tls.stream.read(1 + 2 * KEY_BYTES)
        except ssl.SSLWantReadError:
            return self._tls.message()
        except ssl.SSLError as error:
            raise SecocError(f"enrolment failed: {_explain(error)}; check both certificates' CA") from None
        if len(answer) != 1 + 2 * KEY_BYTES or answer[0]:
            raise SecocError(
                "the certificate names another node or a revoked device, or another device came first; "
                "see the service's audit log"
            )
        self._install(answer[1 : 1 + KEY_BYTES], answer[1 + KEY_BYTES :])
        self.done = True
        return None


def _identity(tls: _Tls) -> Identity:
    try:
        return identify(tls.stream.getpeercert(binary_form=True) or b"")
    except (ValueError, UnsupportedAlgorithm):  # OpenSSL accepts looser encodings than these libraries do
        raise BarredError("its certificate is not in strict DER") from None


def _explain(error: ssl.SSLError) -> str:
    text = getattr(error, "verify_message", None) or getattr(error, "reason", None) or str(error)
    return text.lower().replace("_", " ")
