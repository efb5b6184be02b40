"""Enrolment between a registrar and an applicant that hand each other whole messages."""

import datetime
import hashlib
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from dbc.errors import InputError, SecocError
from keymgmt.enrolment import exchange
from keymgmt.enrolment.development_ca import make_certificates
from keymgmt.enrolment.exchange import Applicant, Registrar, tls_context
from keymgmt.enrolment.identity import identify
from keymgmt.session.channels import ENROL
from keymgmt.session.messages import Kind, plain
from keymgmt.store import Contents, KeyStore
from tests.keymgmt.counting_hsm import Hsm
from tests.keymgmt.test_barred_devices import with_the_other_signature

START, MORE, CLOSED = (ENROL + bytes([step]) for step in range(3))
DER, PEM = serialization.Encoding.DER, serialization.Encoding.PEM


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ca")
    make_certificates(folder, "S", "AB")
    make_certificates(folder / "foreign", "S", "A")
    for stem in ("service", "node-A"):
        (folder / f"expired-{stem}.pem").write_bytes(reissued(folder, stem, year=2001).public_bytes(PEM))
        (folder / f"expired-{stem}.key").write_bytes((folder / f"{stem}.key").read_bytes())
    return folder


def certificate(ca, stem="node-A"):
    return x509.load_pem_x509_certificate((ca / f"{stem}.pem").read_bytes())


def reissued(ca, stem="node-A", year=2100, signer=None, public_key=None):
    """Another certificate for the same key, which expires in `year`."""
    old, start, end = certificate(ca, stem), datetime.datetime(2000, 1, 1), datetime.datetime(year, 1, 1)
    builder = x509.CertificateBuilder(old.issuer, old.subject, public_key or old.public_key(), 1, start, end)
    signer = signer or serialization.load_pem_private_key((ca / "ca.key").read_bytes(), None)
    return builder.sign(signer, hashes.SHA256() if isinstance(signer, ec.EllipticCurvePrivateKey) else None)


def context(ca, stem, service=False):
    return tls_context(ca / "ca.pem", ca / f"{stem}.pem", ca / f"{stem}.key", service=service)


class Office:
    """The window for A is open until the time 100."""

    def __init__(self, ca, stem="service"):
        self.ca, self.now, self.events, self.installed = ca, 0.0, [], []
        self.store = KeyStore(Contents("S", ""), Hsm())
        self.registrar = Registrar(
            lambda: context(ca, stem, True), self.store.keep_device, self.events.append
        )
        self.registrar.open("A", 100)

    def applicant(self, stem="node-A", service="S"):
        return Applicant(context(self.ca, stem), service, lambda *keys: self.installed.append(keys))

    def answer(self, message):
        return self.registrar.receive("A", message, self.now)

    def enrol(self, applicant=None):
        """Returns the messages of both sides."""
        applicant, self.now = applicant or self.applicant(), self.now + 1
        messages = [applicant.start()]
        while messages[-1]:
            messages.append(self.answer(messages[-1]))
            messages.append(applicant.receive(messages[-1]))
        return messages[:-1]

    @property
    def reasons(self):
        return [event.reason for event in self.events]


@pytest.fixture
def office(ca):
    return Office(ca)


class TestSuccess:
    def test_both_sides_store_the_same_key(self, office):
        office.enrol()
        assert office.installed == [tuple(key.export() for key in office.store.device("A"))]

    def test_each_half_of_each_key_is_new(self, office):
        office.enrol()
        office.enrol()
        assert len({half for keys in office.installed for half in keys}) == 4

    def test_it_takes_two_messages_each_way(self, office):
        assert [message[:3] for message in office.enrol()] == [START, MORE, MORE, MORE]

    def test_the_key_is_not_on_the_wire(self, office):
        wire = b"".join(office.enrol())
        assert not any(half in wire for half in office.installed[0])

    def test_the_last_answer_is_one_record_with_no_ticket(self, office):
        header, verdict_and_key, content_type, tag = 5, 33, 1, 16
        assert len(office.enrol()[-1][3:]) == header + verdict_and_key + content_type + tag

    def test_no_bus_time_goes_on_padding_for_middleboxes(self, office):
        change_cipher_spec = b"\x14\x03\x03\x00\x01\x01"
        assert change_cipher_spec not in b"".join(office.enrol())

    def test_a_repeated_answer_installs_nothing_more(self, office):
        applicant = office.applicant()
        assert applicant.receive(office.enrol(applicant)[-1]) is None
        assert applicant.done
        assert len(office.installed) == 1

    def test_a_repeated_last_request_makes_no_second_key(self, office):
        assert office.answer(office.enrol()[2]) is None

    def test_an_answer_may_come_in_parts(self, office):
        applicant = office.applicant()
        answer = office.answer(applicant.start())
        assert applicant.receive(answer[:50]) is None
        applicant.receive(office.answer(applicant.receive(MORE + answer[50:])))
        assert applicant.done

    def test_other_key_messages_do_not_disturb_it(self, office):
        applicant = office.applicant()
        applicant.start()
        assert applicant.receive(plain(Kind.CHALLENGE, b"\2" * 24)) is None

    def test_a_blank_ecu_does_not_check_the_date(self, ca):
        office = Office(ca, "expired-service")
        office.enrol()
        assert office.installed


class TestRefusal:
    @pytest.mark.parametrize(
        ("stem", "error", "reason", "detail"),
        [
            ("node-B", "names another node", "wrong_certificate", "the certificate names ['B']"),
            ("foreign/node-A", "enrolment failed", "bad_certificate", "certificate"),
            ("expired-node-A", "certificate expired", "bad_certificate", "certificate has expired"),
            ("service", "enrolment failed", "bad_certificate", "purpose"),
        ],
    )
    def test_a_wrong_certificate_gets_no_key(self, office, stem, error, reason, detail):
        with pytest.raises(SecocError, match=error):
            office.enrol(office.applicant(stem))
        assert office.store.device("A") is None
        assert office.reasons == [reason]
        assert detail in office.events[0].detail

    def test_no_certificate_gets_no_key(self, office):
        anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        anonymous.check_hostname = False
        anonymous.set_ecdh_curve("prime256v1")
        anonymous.load_verify_locations(office.ca / "ca.pem")
        with pytest.raises(SecocError, match="certificate required"):
            office.enrol(Applicant(anonymous, "S", None))
        assert office.store.device("A") is None

    def test_tls_1_2_gets_no_key(self, office):
        older = context(office.ca, "node-A")
        older.minimum_version = older.maximum_version = ssl.TLSVersion.TLSv1_2
        with pytest.raises(SecocError, match="protocol version"):
            office.enrol(Applicant(older, "S", None))

    def test_another_curve_than_p_256_gets_no_key(self, office):
        other = context(office.ca, "node-A")
        other.set_ecdh_curve("secp384r1")
        with pytest.raises(SecocError, match="handshake failure"):
            office.enrol(Applicant(other, "S", None))

    def test_a_revoked_device_gets_no_key(self, office):
        office.enrol()
        office.store.revoke("A")
        with pytest.raises(SecocError, match="revoked device"):
            office.enrol()
        assert office.store.contents.revoked == {"A"}

    def test_a_certificate_that_cannot_be_fingerprinted_gets_no_key(self, office, monkeypatch):
        monkeypatch.setattr(exchange, "identify", lambda der: identify(der + b"\0"))
        with pytest.raises(SecocError):
            office.enrol()
        assert office.events[0].detail == "its certificate is not in strict DER"

    def test_a_key_that_the_service_cannot_store_is_not_sent(self, office, monkeypatch):
        def full(*_):
            raise SecocError("the disk is full")

        monkeypatch.setattr(office.store.hsm, "store", full)
        with pytest.raises(SecocError, match="disk is full"):
            office.enrol()
        assert office.answer(MORE) is None

    def test_the_ecu_refuses_a_service_of_another_name(self, office):
        with pytest.raises(SecocError, match=r"names \['S'\], not T"):
            office.enrol(office.applicant(service="T"))
        assert office.store.device("A") is None

    @pytest.mark.parametrize("stem", ["foreign/service", "node-B"])
    def test_the_ecu_refuses_a_service_that_its_ca_has_not_made_one(self, ca, stem):
        office = Office(ca, stem)
        with pytest.raises(SecocError, match="check both certificates' CA"):
            office.enrol()

    @pytest.mark.parametrize("answer", [b"\0" * 32, b"\1" + bytes(32)])
    def test_the_ecu_stores_only_a_whole_key_that_is_granted(self, office, monkeypatch, answer):
        monkeypatch.setattr(Registrar, "_verdict", lambda *_: answer)
        with pytest.raises(SecocError):
            office.enrol()
        assert office.installed == []

    def test_files_that_do_not_load_are_named(self, ca):
        with pytest.raises(InputError, match="cannot load .*node-B.key"):
            tls_context(ca / "ca.pem", ca / "node-A.pem", ca / "node-B.key", service=False)


class TestWindow:
    def test_it_is_for_one_node(self, office):
        assert office.registrar.receive("B", office.applicant("node-B").start(), 0) == CLOSED
        assert office.reasons == ["enrolment_closed"]

    def test_it_ends_on_time(self, office):
        assert [office.registrar.open_for(now) for now in (99.9, 100)] == [["A"], []]
        office.now = 99
        with pytest.raises(SecocError, match="enrolment is not open"):
            office.enrol()

    def test_closing_it_ends_a_handshake(self, office):
        applicant = office.applicant()
        last = applicant.receive(office.answer(applicant.start()))
        office.registrar.close("A")
        assert office.answer(last) == CLOSED

    def test_closing_another_nodes_leaves_it_open(self, office):
        office.registrar.close("B")
        assert office.registrar.open_for(0) == ["A"]

    def test_a_join_closes_it_only_once_a_key_has_been_given(self, office):
        office.registrar.close("A", only_if_keyed=True)
        office.enrol()
        office.registrar.close("A", only_if_keyed=True)
        assert office.registrar.open_for(0) == []

    def test_starts_are_spaced(self, office):
        start = office.applicant().start()
        answered = [office.registrar.receive("A", start, now) is not None for now in (0, 0.199, 0.2)]
        assert answered == [True, False, True]

    def test_what_follows_no_start_is_ignored(self, office):
        assert office.answer(MORE + b"junk") is None

    def test_junk_ends_a_handshake_and_is_reported_once(self, office):
        office.answer(START + b"no TLS at all")
        assert office.answer(MORE + b"no TLS at all") is None
        assert office.reasons == ["bad_certificate"]

    def test_a_handshake_is_bounded(self, office):
        record_header = b"\x16\x03\x01\x40\x00"
        office.answer(START + record_header + bytes(16_379))
        assert office.events == []
        office.answer(MORE + b"\0")
        assert "the handshake is too long" in office.events[0].detail


class TestIdentity:
    def test_every_certificate_for_a_key_has_one_identity(self, ca):
        first, second = (identify(each.public_bytes(DER)) for each in (certificate(ca), reissued(ca)))
        assert first.public_key == second.public_key

    def test_two_devices_share_no_fingerprint(self, ca):
        a, b = (identify(certificate(ca, stem).public_bytes(DER)) for stem in ("node-A", "node-B"))
        assert not a.fingerprints & b.fingerprints

    def test_a_certificate_is_known_under_both_of_its_signatures(self, ca):
        der = certificate(ca).public_bytes(DER)
        both = {hashlib.sha256(form).hexdigest() for form in (der, with_the_other_signature(der))}
        assert both <= identify(der).certificates

    def test_a_signature_that_is_not_ecdsa_has_one_form(self, ca):
        der = reissued(ca, signer=ed25519.Ed25519PrivateKey.generate()).public_bytes(DER)
        assert identify(der).certificates == {hashlib.sha256(der).hexdigest()}


def test_once_a_device_has_its_key_no_other_can_take_its_place_in_that_window(office, ca):
    private_key = ec.generate_private_key(ec.SECP256R1())
    (ca / "rival.pem").write_bytes(reissued(ca, public_key=private_key.public_key()).public_bytes(PEM))
    (ca / "rival.key").write_bytes(
        private_key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    office.enrol()
    with pytest.raises(SecocError, match="another device came first"):
        office.enrol(office.applicant("rival"))
    assert office.installed == [tuple(key.export() for key in office.store.device("A"))]
