"""Ways round the guard of a `diagnose` route that must stay shut."""

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from dbc.config.load import load_vehicle
from dbc.frames import FD_FLAGS
from gateway.daemons.examiner import Authority
from gateway.routing.login import Claim
from gateway.routing.passage import opening_of
from tests.gateway.diagnosed import CHASSIS, ROLES, TODAY, certificate, name_of, write_diagnosed
from tests.support import cli

CA = [x509.BasicConstraints(True, 0)]


def from_wifi(w, data, can_id=0x7E0):
    w.gateway.hear((can_id, data, 0), bus="wifi")
    w.settle()
    return [data[:4] for _, data, _ in w.gateway.take("wifi")]


def test_another_bus_cannot_finish_a_request_nor_read_its_answer(with_wifi):
    w = with_wifi
    w.log_in("coder")
    from_wifi(w, b"\x10\x0d\x22aaaaa")
    w.raw(b"\x10\x0d\x2e\xf1\x90VIN")
    from_wifi(w, b"\x21EVILEVI")
    assert w.brake.got == []
    w.raw(b"\x211234567")
    assert w.brake.got == [b"\x2e\xf1\x90VIN1234567"]
    assert from_wifi(w, b"\2\x3e\0") == from_wifi(w, b"\2\x3e\0", 0x7DF) == [b"\3\x7f\x3e\x21"]
    w.brake.send(b"\x6e\xf1\x90")
    w.settle()
    assert (w.tester.got, w.gateway.take("wifi")) == ([b"\x6e\xf1\x90"], [])
    w.wait(6)
    assert (from_wifi(w, b"\2\x3e\0"), w.brake.got[-1]) == ([], b"\x3e\0")


def test_a_transfer_that_is_cut_anew_is_judged_again(shop):
    w = shop(tester_fd=True)
    w.drive()
    w.log_in()
    w.gateway.hear((0x7E0, b"\0\x14\x31\1\2\3" + bytes(18), FD_FLAGS), bus="obd")
    assert len(w.gateway.take("chassis")) == 1
    w.drive(30)
    w.gateway.hear((0x7E8, b"\x30\0\0", 0), bus="chassis")
    w.wait(0.01)
    assert (w.on_chassis, w.tester.got) == ([], [b"\x7f\x31\x22"])


def test_a_request_cannot_be_parked_behind_others(w):
    w.gateway.station.ports["chassis"].backlog = lambda can_id: 100
    w.reload()
    w.drive()
    w.log_in()
    assert w.ask(b"\x11\x01") == 0x21


def test_a_long_request_is_not_the_default_session(w):
    assert (w.ask(b"\x10\x01" + bytes(4094)), w.on_chassis) == (0x34, [])
    assert opening_of(b"\x10\x00\x11\x01\x00\x00\x22\x00") is None


@pytest.mark.parametrize("ids", ["[]", "[0x7DE]"])
def test_the_usual_functional_id_is_guarded_whatever_the_route_carries(tmp_path, ids):
    route = f'functional_ids = {ids}\n[[routes]]\nfrom = "obd"\nto = "chassis"\naction = "pass"\nid = 0x7DF'
    assert "round the guard" in cli("check", write_diagnosed(tmp_path, more=route), status=1).output


def test_a_pgn_that_is_passed_cannot_be_addressed_to_a_guarded_ecu(tmp_path):
    route = '[[routes]]\nfrom = "obd"\nto = "chassis"\naction = "pass"\nmessages = ["ToDoor"]'
    path, door = write_diagnosed(tmp_path, 29, more=route), f"BO_ {0x98DA11F2} ToDoor: 8 Dongle\n"
    (tmp_path / "obd.dbc").write_text(f'{door}BA_DEF_ "ProtocolType" STRING;\nBA_ "ProtocolType" "J1939";\n')
    (tmp_path / "chassis.dbc").write_text(CHASSIS.replace("BA_ ", door.replace("Dongle", "G") + "BA_ ", 1))
    assert "round the guard" in cli("check", path, status=1).output


def test_the_state_cannot_come_from_a_copy_that_the_gateway_sends(tmp_path):
    route = '[[routes]]\nfrom = "chassis"\nto = "obd"\naction = "forward"\nmessages = ["Wheels"]'
    path = write_diagnosed(tmp_path, more=route, roles=ROLES.replace("chassis/Wheels", "obd/Wheels"))
    (tmp_path / "obd.dbc").write_text(CHASSIS.replace("Sensor", "G").replace("Brake", "Dongle"))
    assert "read it where it comes from" in cli("check", path, status=1).output


def authority(folder, *issuers):
    path, pem = write_diagnosed(folder), serialization.Encoding.PEM
    text = b"".join(x509.load_der_x509_certificate(each).public_bytes(pem) for each in issuers)
    (folder / "ca.pem").write_bytes(text)
    return Authority(load_vehicle(path))


@pytest.mark.parametrize(
    "extensions",
    [
        [],
        [x509.BasicConstraints(False, None)],
        [*CA, x509.NameConstraints(None, [x509.DirectoryName(name_of("x"))])],
    ],
)
def test_an_issuer_must_be_a_ca_with_no_limits(tmp_path, extensions):
    with pytest.raises(ValueError, match="remove it"):
        authority(tmp_path, certificate(name="CA", extensions=extensions))


def test_a_ca_can_be_barred_or_renewed(tmp_path):
    claim, old = Claim(certificate("workshop")), certificate(name="CA", days=(-9, -1), extensions=CA)
    barred, new = certificate(name="CA", serial=0xBAD, extensions=CA), certificate(name="CA", extensions=CA)
    assert authority(tmp_path, barred).verdict(claim, TODAY).code == 0x57
    assert authority(tmp_path, old, new).verdict(claim, TODAY).role == "workshop"
