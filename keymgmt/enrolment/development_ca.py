"""A certificate authority for trying enrolment and log-ins. A factory uses its own."""

import datetime
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dbc.errors import InputError
from dbc.files import keep_out_of_git, write_bytes

_PEM = serialization.Encoding.PEM
_DAYS = 3650
_MAX_NAME_BYTES = 64


def make_certificates(
    folder: Path, service: str | None, nodes: Iterable[str], testers: Iterable[tuple[str, str]] = ()
) -> list[Path]:
    """ca.pem, service.pem, node-NAME.pem and tester-NAME.pem, each with a .key. Those that exist are kept.

    Each tester is a name and a role.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    keep_out_of_git(folder, ["*.key"])
    made = _issue(folder / "ca.pem", "secoc development CA", None, None)
    try:
        key = serialization.load_pem_private_key((folder / "ca.key").read_bytes(), None)
        issuer = x509.load_pem_x509_certificate((folder / "ca.pem").read_bytes()).subject
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{folder}: its ca.pem and ca.key are not a development CA; name a new folder")
    if service:
        made += _issue(folder / "service.pem", service, (issuer, key), ExtendedKeyUsageOID.SERVER_AUTH)
    for name, role in testers:
        path = folder / f"tester-{quote(name, safe='')}.pem"
        if path.exists() and role not in _units_in(path):
            raise InputError(f"{path} is there already, with another role; remove it, or name another tester")
        made += _issue(path, name, (issuer, key), ExtendedKeyUsageOID.CLIENT_AUTH, role)
    for node in nodes:
        path = folder / f"node-{quote(node, safe='')}.pem"
        made += _issue(path, node, (issuer, key), ExtendedKeyUsageOID.CLIENT_AUTH)
    return made


def _units_in(path: Path) -> list[object]:
    try:
        subject = x509.load_pem_x509_certificate(path.read_bytes()).subject
    except ValueError:
        return []
    return [each.value for each in subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)]


def _issue(
    path: Path,
    name: str,
    authority: tuple[x509.Name, ec.EllipticCurvePrivateKey] | None,
    purpose: x509.ObjectIdentifier | None,
    role: str = "",
) -> list[Path]:
    if path.exists():
        return []
    if path.with_suffix(".key").exists() and path.name == "ca.pem":
        raise InputError(f"{path.parent} has a ca.key but no ca.pem; restore that, or name a new folder")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise InputError(
            f"a certificate cannot name {name}: it is longer than {_MAX_NAME_BYTES} bytes; rename it"
        )
    key = ec.generate_private_key(ec.SECP256R1())
    units = [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role)] if role else []
    subject = x509.Name([*units, x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = authority or (subject, key)
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        start,
        start + datetime.timedelta(_DAYS),
    ).add_extension(
        x509.BasicConstraints(ca=not authority, path_length=None if authority else 0), critical=True
    )
    if purpose:
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=True)
    secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_bytes(path.with_suffix(".key"), secret, mode=0o600)
    write_bytes(path, builder.sign(signer, hashes.SHA256()).public_bytes(_PEM))
    return [path]
