"""A revoked device stays out, whatever it does to its certificate."""

import hashlib
import json
import shutil

import pytest
from Crypto.IO import PEM
from Crypto.Util.asn1 import DerBitString, DerSequence
from cryptography.hazmat.primitives.asymmetric import ec, utils

from tests.support import QUIET, cli


def with_the_other_signature(der):
    signed, algorithm, signature = DerSequence().decode(der)[:]
    r, s = utils.decode_dss_signature(DerBitString().decode(signature).value)
    other = utils.encode_dss_signature(r, ec.SECP256R1().group_order - s)
    return DerSequence([signed, algorithm, DerBitString(other)]).encode()


@pytest.mark.slow
@pytest.mark.parametrize("barred_by", ["this version", "version 0.1"])
def test_a_revoked_certificate_is_refused_under_both_of_its_signatures(truck, spawn, barred_by):
    def enrol(status):
        cli("keys", "admit", truck, "Brake")
        files = (
            "--ca",
            folder / "ca.pem",
            "--certificate",
            certificate,
            "--private-key",
            folder / "node-Brake.key",
        )
        return cli("enrol", truck, "--node", "Brake", *files, status=status).stderr

    cli("keys", "dev-ca", truck, "-o", folder := truck.with_name("ca"))
    files = 'ca = "ca/ca.pem"\ncertificate = "ca/service.pem"\nprivate_key = "ca/service.key"\n'
    truck.write_text(f"{truck.read_text()}\n[key_service.enrolment]\n{files}")
    shutil.rmtree(truck.parent / "keys" / "Brake")
    certificate = folder / "node-Brake.pem"
    der = PEM.decode(certificate.read_text())[0]
    if barred_by == "version 0.1":
        store = truck.parent / "keys" / "@service" / "store.json"
        content = json.loads(store.read_text())["content"] | {"barred": [hashlib.sha256(der).hexdigest()]}
        digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
        store.write_text(json.dumps({"format": 1, "content": content, "sha256": digest}))
    spawn("keyserver", truck, *QUIET).expect("service_started")
    if barred_by == "this version":
        enrol(0)
        cli("keys", "revoke", truck, "Brake")
    for form in (der, with_the_other_signature(der)):
        certificate.write_text(PEM.encode(form, "CERTIFICATE"))
        assert "revoked device" in enrol(1)
