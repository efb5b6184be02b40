"""Examine testers' certificates and proofs, on a thread of their own so that no route waits for that."""

import json
import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, ExtensionOID, NameOID

from dbc.errors import InputError, SecocError, printable, spelled
from dbc.files import read_text, write_bytes
from dbc.model import Vehicle
from gateway.routing.login import Claim, Tester
from gateway.routing.passage import Refusal
from keymgmt.events import Event, Report
from keymgmt.storage.folder import make_folder
from secoc.core.uds import Code
from secoc.runtime import clock

CLOCK_FILE = "clock.json"

_CHALLENGE_BYTES = 32
_MAX_CERTIFICATE_BYTES = 8192
_MAX_CA_BYTES = 1 << 20
_SAVE_EVERY_S = 600
_UNDERSTOOD = {ExtensionOID.BASIC_CONSTRAINTS, ExtensionOID.KEY_USAGE, ExtensionOID.EXTENDED_KEY_USAGE}
_UNREADABLE = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


class Calendar:
    """The date, which runs on whatever the system's clock does, and is stored so that it never goes back."""

    def __init__(self, path: Path, report: Report) -> None:
        self._path, self._report, self._lock = path, report, threading.Lock()
        self._saved = 0.0
        self._floor: float | None = None  # at the start of `clock.now`

    def today(self, *, save: bool = True) -> datetime:
        """Raises InputError if the stored date cannot be read."""
        with self._lock:
            if self._floor is None:
                self._floor = self._stored() - clock.now()
            self._floor = max(self._floor, time.time() - clock.now())
            now = self._floor + clock.now()
            if save or now > self._saved + _SAVE_EVERY_S:
                self._save(now)
        return datetime.fromtimestamp(now, UTC)

    def _stored(self) -> float:
        if not os.path.exists(self._path):
            return 0.0
        try:
            return datetime.fromisoformat(json.loads(read_text(self._path, 1000))["latest"]).timestamp()
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{self._path} is damaged; set the clock, and remove the file") from None

    def _save(self, now: float) -> None:
        self._saved = now
        try:
            make_folder(self._path.parent)
            write_bytes(
                self._path, json.dumps({"latest": datetime.fromtimestamp(now, UTC).isoformat()}).encode()
            )
        except SecocError as error:  # a full disk must not lock the workshop out, which could mend it
            self._report(Event("store_failed", str(error)))


class Authority:
    """The CA of [diagnostics], and what it has barred. Raises InputError if its file is unusable."""

    def __init__(self, vehicle: Vehicle) -> None:
        settings = vehicle.diagnostics
        self._roles: Collection[str] = settings.roles.keys()
        self._barred = {int(serial.replace(":", "").replace(" ", ""), 16) for serial in settings.barred}
        self._issuers = []
        if settings.ca:
            text = read_text(path := vehicle.resolve(settings.ca), _MAX_CA_BYTES, if_binary="give it as PEM")
            try:
                self._issuers = x509.load_pem_x509_certificates(text.encode())
            except (ValueError, x509.InvalidVersion):
                raise InputError(f"{path}: holds no certificate in PEM; name the CA's") from None
            for issuer in self._issuers:
                if flaw := _flaw_of_issuer(issuer):
                    raise InputError(
                        f"{path}: {printable(issuer.subject.rfc4514_string())} {flaw}; remove it"
                    )

    def verdict(self, claim: Claim, today: datetime) -> Tester | Refusal:
        try:
            if len(claim.certificate) > _MAX_CERTIFICATE_BYTES:
                raise ValueError
            certificate = x509.load_der_x509_certificate(claim.certificate)
            issuer = self._issuer_of(certificate, today)
            return issuer if isinstance(issuer, Refusal) else self._verdict(certificate, issuer, claim, today)
        except _UNREADABLE:
            return Refusal(Code.CERTIFICATE_FORMAT, "bad_certificate", "it is no certificate in DER")

    def _issuer_of(self, certificate: x509.Certificate, today: datetime) -> x509.Certificate | Refusal:
        named = [issuer for issuer in self._issuers if issuer.subject == certificate.issuer]
        for issuer in sorted(
            named, key=lambda each: not _is_in_date(each, today)
        ):  # it may have been renewed
            try:
                certificate.verify_directly_issued_by(issuer)
            except (InvalidSignature, ValueError, TypeError):
                continue
            return issuer
        code = Code.CERTIFICATE_SIGNATURE if named else Code.CERTIFICATE_CHAIN
        return Refusal(code, "unknown_issuer", "the CA has not signed the certificate")

    def _verdict(
        self, certificate: x509.Certificate, issuer: x509.Certificate, claim: Claim, today: datetime
    ) -> Tester | Refusal:
        names, units = (
            [str(each.value) for each in certificate.subject.get_attributes_for_oid(oid)]
            for oid in (NameOID.COMMON_NAME, NameOID.ORGANIZATIONAL_UNIT_NAME)
        )
        roles = set(filter(None, (spelled(unit, self._roles) for unit in units)))
        name = printable(" ".join(names).replace("\n", " "))[:100] or "a tester"
        tester, key = (
            Tester(name, min(roles, default="no role"), f"{certificate.serial_number:X}"),
            certificate.public_key(),
        )

        def refusal(code: Code, reason: str, text: str) -> Refusal:
            return Refusal(code, reason, f"{tester}: {text}")

        if not self._barred.isdisjoint((certificate.serial_number, issuer.serial_number)):
            return refusal(Code.CERTIFICATE_BARRED, "barred", "the certificate or its CA is barred")
        if not (_is_in_date(certificate, today) and _is_in_date(issuer, today)):
            return refusal(
                Code.CERTIFICATE_PERIOD, "out_of_date", f"it or its CA is not valid on {today:%Y-%m-%d}"
            )
        if not _is_for_clients(certificate):
            return refusal(Code.CERTIFICATE_TYPE, "bad_certificate", "it is not a client's, with clientAuth")
        if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
            return refusal(Code.CERTIFICATE_CONTENT, "bad_certificate", "its key is not on P-256")
        if not _is_understood(certificate):
            return refusal(
                Code.CERTIFICATE_CONTENT, "bad_certificate", "it has an unknown critical extension"
            )
        if len(roles) != 1:
            return refusal(Code.CERTIFICATE_SCOPE, "no_role", "its organisational unit must name one role")
        try:
            if claim.challenge:
                key.verify(claim.proof, claim.challenge, ec.ECDSA(hashes.SHA256()))
        except InvalidSignature:
            return refusal(Code.BAD_PROOF, "bad_proof", "it has not signed the challenge")
        return tester


def _is_in_date(certificate: x509.Certificate, today: datetime) -> bool:
    return certificate.not_valid_before_utc <= today <= certificate.not_valid_after_utc


def _is_understood(certificate: x509.Certificate) -> bool:
    return all(each.oid in _UNDERSTOOD for each in certificate.extensions if each.critical)


def _flaw_of_issuer(issuer: x509.Certificate) -> str:
    try:
        values = [extension.value for extension in issuer.extensions]
    except _UNREADABLE:
        return "has extensions that cannot be read"
    is_ca = any(isinstance(each, x509.BasicConstraints) and each.ca for each in values)
    if not is_ca or any(isinstance(each, x509.KeyUsage) and not each.key_cert_sign for each in values):
        return "may not sign certificates"
    if not _is_understood(issuer) or any(isinstance(each, x509.NameConstraints) for each in values):
        return "has limits, such as name constraints, that the gateway cannot enforce"
    return ""


def _is_for_clients(certificate: x509.Certificate) -> bool:
    values = [extension.value for extension in certificate.extensions]
    return (
        any(
            isinstance(each, x509.ExtendedKeyUsage) and ExtendedKeyUsageOID.CLIENT_AUTH in each
            for each in values
        )
        and not any(isinstance(each, x509.BasicConstraints) and each.ca for each in values)
        and not any(isinstance(each, x509.KeyUsage) and not each.digital_signature for each in values)
    )


class BackgroundExaminer:
    """Each bus has one claim under way at most. `soon` runs work on the router's thread."""

    def __init__(
        self, authority: Authority, calendar: Calendar, soon: Callable[[Callable[[], None]], None]
    ) -> None:
        self._authority, self._calendar, self._soon = authority, calendar, soon
        self._worker = ThreadPoolExecutor(1, "secoc-examiner")

    def challenge(self) -> bytes:
        return os.urandom(_CHALLENGE_BYTES)

    def examine(self, claim: Claim, then: Callable[[Tester | Refusal], None]) -> None:
        def work() -> None:
            verdict: Tester | Refusal = Refusal(
                Code.GENERAL_REJECT, "unavailable", "it could not be examined"
            )
            try:
                verdict = self._authority.verdict(claim, self._calendar.today())
            except InputError as error:
                verdict = Refusal(Code.CERTIFICATE_PERIOD, "unavailable", str(error))
            finally:
                self._soon(lambda: then(verdict))

        self._worker.submit(work)

    def close(self) -> None:
        self._worker.shutdown(wait=False)
