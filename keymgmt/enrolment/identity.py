"""What a certificate says of who holds it, in the form in which a revocation bars that device."""

import hashlib
from collections.abc import Iterator

from Crypto.Util import asn1
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from keymgmt.store import Identity

_CURVES = (
    *(ec.SECP224R1, ec.SECP256R1, ec.SECP384R1, ec.SECP521R1, ec.SECP256K1),
    *(ec.BrainpoolP256R1, ec.BrainpoolP384R1, ec.BrainpoolP512R1),
)


def identify(der: bytes) -> Identity:
    """A device is its public key, since it can have any number of certificates for that."""
    certificate = x509.load_der_x509_certificate(der)
    public_key = certificate.public_key().public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    forms = (der, *_other_signatures(der, certificate))
    return Identity(_fingerprint(public_key), frozenset(map(_fingerprint, forms)))


def _other_signatures(der: bytes, certificate: x509.Certificate) -> Iterator[bytes]:
    """Anyone can turn an ECDSA signature (r, s) into (r, n - s), which is as valid.

    The certificate does not name its issuer's curve, so every curve's order n is tried.
    """
    if not isinstance(certificate.signature_algorithm_parameters, ec.ECDSA):
        return
    r, s = utils.decode_dss_signature(certificate.signature)
    signed_part, algorithm, _ = asn1.DerSequence().decode(der)[:]
    for curve in _CURVES:
        signature = utils.encode_dss_signature(r, -s % curve().group_order)
        yield asn1.DerSequence([signed_part, algorithm, asn1.DerBitString(signature)]).encode()


def _fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()
