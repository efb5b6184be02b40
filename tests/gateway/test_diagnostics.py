"""The `diagnose` route and the log-in, on both data planes."""

import datetime
import random

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from dbc.frames import FD_FLAGS, with_flag
from gateway.daemons import examiner
from tests.gateway.diagnosed import FD, TODAY, Workshop, certificate, field, key_of, proof_of, write_diagnosed
from tests.gateway.hostile import hostile_frames, is_open
from tests.support import cli, cli_json

RESET, DOWNLOAD = b"\x11\x01", b"\x36\x01" + bytes(range(250)) * 4
CLIENT = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])


class TestWithNoLogin:
    def test_only_reading_crosses(self, w):
        crossed = {service for service in range(256) if w.ask(bytes([service, 2])) is True}
        assert crossed == {1, 2, 3, 5, 6, 7, 9, 0x0A, 0x19, 0x22, 0x3E}
        sessions = [b"\x10\x01", b"\x10\x81", b"\x10\x02", b"\x10\x03", b"\x10", b"\x10\x01\x02"]
        assert list(map(w.ask, sessions)) == [True, True, 0x34, 0x34, 0x34, 0x34]

    @pytest.mark.slow
    @pytest.mark.parametrize("bits", [11, 29])
    @pytest.mark.parametrize(("tester_fd", "ecu_fd"), [(0, 0), (0, 1), (1, 0), (1, 1)])
    def test_long_transfers_cross_both_ways_or_not_at_all(self, shop, bits, tester_fd, ecu_fd):
        w = shop(bits, bool(tester_fd), bool(ecu_fd))
        for length in (2, 7, 8, 30, 62, 63, 500, 5000):
            w.on_chassis.clear()
            assert w.ask(b"\x36" + bytes(length - 1)) == 0x34
            assert w.on_chassis == []
            assert w.ask(b"\x22" + bytes(length - 1)) is True
            w.brake.send(answer := b"\x62" + random.Random(length).randbytes(length))
            w.settle()
            assert w.tester.got == [answer]

    def test_a_classic_tester_on_an_fd_bus_gets_classic_frames(self, tmp_path, open_gateway):
        w = Workshop(write_diagnosed(tmp_path, obd=FD), open_gateway)
        w.log_in()
        assert w.ask(b"\x27" + bytes(20)) == 0x34
        assert {flags for _, _, flags in w.on_obd} == {0}

    @pytest.mark.parametrize("bits", [11, 29])
    def test_functional_requests(self, shop, bits):
        w = shop(bits)
        w.raw(b"\2\1\0", b"\2\x28\x03", b"\x10\x09\x22abcde", b"\x21abc", can_id=w.functional_id)
        assert w.on_chassis == [(with_flag(w.functional_id), b"\2\1\0", 0)]
        assert w.tester.got == [b"\x7f\x28\x34"]

    def test_answers_cross_only_from_the_ecus_side(self, w):
        w.raw(b"\2\x51\1", can_id=0x7E8)
        w.gateway.hear(
            (0x7E0, b"\2\x22\1", 0), (0x7DF, b"\2\1\0", 0), (0x710, b"\2\x29\x08", 0), bus="chassis"
        )
        w.settle()
        assert (w.on_chassis, w.on_obd) == ([], [])

    def test_a_refused_transfer_cannot_finish_an_allowed_one(self, w):
        w.raw(b"\x10\x0a\x22abcde", b"\x10\x0a\x2eabcde", b"\x21wxyz...", b"\x21wxyz...", b"\x30\0\0")
        assert [data for _, data, _ in w.on_chassis] == [b"\x10\x0a\x22abcde"]

    @pytest.mark.slow
    @pytest.mark.parametrize("fd", [False, True])
    @pytest.mark.parametrize("seed", range(4))
    def test_no_hostile_sequence_gets_a_forbidden_request_through(self, shop, seed, fd):
        w = shop(tester_fd=fd or seed == 0, ecu_fd=fd)
        for data in hostile_frames(random.Random(seed), 1500, fd or seed == 0):
            w.raw(data)
        assert len(w.brake.got) > 30
        assert all(map(is_open, w.brake.got))

    def test_refusals_are_counted_and_name_only_the_service(self, w):
        w.ask(b"\x2e\xf1\x90secret key")
        assert [str(event) for event in w.audit] == [
            "request_refused obd: no_login: service 0x2E to Brake: nobody is logged in"
        ]
        assert w.gateway.router.works.status(0)[0]["requests_refused"] == {"no_login": 1}


class TestRoles:
    def test_a_role_allows_its_services_only(self, w):
        w.log_in()
        assert [w.ask(each) for each in (RESET, DOWNLOAD, b"\x28\3\1", b"\x22\1\2")] == [
            True,
            True,
            0x34,
            True,
        ]

    def test_identifiers_and_routines_narrow_it(self, w):
        w.log_in("Coder")
        allowed = [b"\x2e\xf1\x90" + bytes(17), b"\x31\x01\x02\x03", b"\x31\x83\x02\x03x"]
        refused = [
            b"\x2e\xf1\x91x",
            b"\x2e\xf1",
            b"\x2f\xf1\x90\3",
            b"\x31\x01\x02\x04",
            b"\x31\x01\x02",
            RESET,
        ]
        assert list(map(w.ask, allowed + refused)) == [True] * 3 + [0x34] * 6
        w.on_chassis.clear()
        w.raw(
            b"\x02\x2e\xf1\x90....", b"\x10\x00\x00\x00\x10\x00\x2e\xf1"
        )  # in the padding, and not yet sent
        assert w.on_chassis == []

    def test_the_state_must_be_verified_fresh_and_right_at_each_request(self, shop):
        w = shop()
        w.log_in()
        assert w.ask(RESET) == 0x22
        w.drive(0)
        assert w.ask(RESET) is True
        w.drive(0.01)
        w.gateway.hear((0x100, bytes(4), 0), (0x100, bytes(8), 0), (0x101, bytes(8), 0), bus="chassis")
        assert (w.ask(RESET), w.ask(b"\x22\1\2")) == (0x22, True)
        w.drive(0)
        w.wait(0.101)
        assert w.ask(RESET) == 0x22

    def test_a_transfer_cannot_be_held_open_into_a_drive(self, w):
        w.log_in()
        w.raw(b"\x10\x08\x31\1\2\3ab")
        w.drive(30)
        w.raw(b"\x21cd.....")
        assert (w.brake.got, w.tester.got) == ([], [b"\x7f\x31\x22"])

    def test_a_state_may_be_a_label_or_a_range(self, shop):
        demands = '{ "chassis/Wheels.Speed" = [0, 3], "Chassis/wheels.gear" = "park" }'
        w = shop(
            roles=f'[diagnostics]\nca = "ca.pem"\nroles.workshop = {{ services = [0x11], only_while = {demands} }}'
        )
        w.log_in()
        for speed, gear, result in ((3, 0, True), (3.01, 0, 0x22), (0, 1, 0x22)):
            w.drive(speed, gear)
            assert w.ask(RESET) == result


class TestLogin:
    @pytest.mark.parametrize(
        ("der", "code"),
        [
            (lambda: certificate("workshop", days=(-5, -2)), 0x50),
            (lambda: certificate("workshop", days=(2, 5)), 0x50),
            (lambda: certificate("workshop", signer="Mallory"), 0x51),
            (lambda: certificate("workshop", issuer="garage"), 0x52),
            (lambda: certificate("workshop", extensions=[]), 0x53),
            (lambda: certificate("workshop", extensions=[CLIENT, x509.BasicConstraints(True, 0)]), 0x53),
            (lambda: certificate("workshop")[:-1], 0x54),
            (lambda: b"", 0x54),
            (lambda: certificate("workshop", key=key_of("big", ec.SECP384R1)), 0x55),
            (lambda: certificate("workshop", extensions=[CLIENT, x509.OCSPNoCheck()]), 0x55),
            (lambda: certificate(), 0x56),
            (lambda: certificate("owner"), 0x56),
            (lambda: certificate("workshop", "coder"), 0x56),
            (lambda: certificate("workshop", serial=0xBAD), 0x57),
        ],
    )
    def test_a_bad_certificate_gets_its_code_and_no_challenge(self, w, der, code):
        assert w.offer(der()) == bytes([0x7F, 0x29, code])
        assert w.prove(proof_of(b"")) == b"\x7f\x29\x24"
        assert w.ask(RESET) == 0x34

    def test_a_challenge_serves_one_proof_and_a_recorded_one_is_of_no_use(self, w):
        der = certificate("workshop")
        proof = proof_of(w.offer(der)[5:37])
        assert w.prove(proof)[0] == 0x69
        assert w.say(b"\x29\x00") == b"\x69\x00\x10"
        assert w.prove(proof) == b"\x7f\x29\x24"
        challenge = w.offer(der)[5:37]
        assert [w.prove(each)[2] for each in (proof, proof_of(challenge))] == [0x58, 0x24]
        assert w.prove(proof_of(w.offer(der)[5:37], "Mallory"))[2] == 0x58
        assert w.ask(RESET) == 0x34

    def test_a_challenge_goes_stale(self, w):
        proof = proof_of(w.offer(certificate("workshop"))[5:37])
        w.wait(31)
        assert w.prove(proof)[2] == 0x24

    def test_attempts_are_limited_and_hammering_does_not_extend_the_wait(self, w):
        assert [w.offer(b"junk")[2] for _ in range(5)] == [0x54] * 3 + [0x37] * 2
        for _ in range(19):
            w.wait(0.1)
            assert w.offer(b"junk")[2] == 0x37
        w.wait(0.11)
        for _ in range(5):
            w.log_in()

    def test_it_ends_after_five_seconds_of_silence(self, w):
        w.log_in("coder")
        for keep in (
            lambda: w.say(b"\x3e\x80"),
            lambda: w.raw(b"\2\x3e\x80", can_id=0x7DF),
            lambda: w.ask(b"\x22ab"),
        ):
            w.wait(4.9)
            keep()
        w.wait(4.9)
        w.raw(b"\x21stray", b"\xff")
        w.gateway.hear((0x7E8, b"\3\x7f\x31\x78", 0), bus="chassis")
        w.wait(0.2)
        assert "it fell silent" in w.audit[-1].detail
        assert w.ask(b"\x31\1\2\3") == 0x34

    def test_an_ecu_that_has_the_tester_wait_keeps_it(self, w):
        w.log_in("coder")
        w.ask(b"\x31\1\2\3")
        for answer in [b"\x7f\x31\x78"] * 3 + [b"\x71\1\2\3"]:
            w.wait(4)
            w.brake.send(answer)
            w.settle()
        assert w.ask(b"\x31\1\2\3") is True

    def test_it_ends_after_half_an_hour_and_with_a_reload(self, w):
        w.log_in("coder")
        for _ in range(449):
            w.wait(4)
            w.say(b"\x3e\x80")
        assert w.ask(b"\x31\1\2\3") is True
        w.wait(4)
        assert w.ask(b"\x31\1\2\3") == 0x34
        w.log_in("coder")
        w.reload()
        assert w.ask(b"\x31\1\2\3") == 0x34
        assert w.gateway.router.works.status(w.gateway.now)[0]["logins"] == 2

    def test_a_verdict_from_before_a_reload_logs_nobody_in(self, w):
        challenge, examine, held = w.offer(certificate("coder"))[5:37], w.examiner.examine, []
        w.examiner.examine = lambda *task: held.append(task)
        w.prove(proof_of(challenge))
        w.wait(0.04)
        assert w.login.got == [b"\x7f\x29\x78"]
        assert w.offer(b"junk") == b"\x7f\x29\x21"
        w.reload()
        examine(*held[0])
        assert w.ask(b"\x31\1\2\3") == 0x34

    def test_it_holds_for_one_bus(self, with_wifi):
        w = with_wifi
        w.log_in()
        w.gateway.hear((0x7E0, b"\2\x11\1", 0), bus="wifi")
        w.settle()
        assert (w.on_chassis, w.gateway.take("wifi")[0][1][:4]) == ([], b"\3\x7f\x11\x34")

    def test_other_requests_to_the_gateway(self, w):
        requests = [
            b"\x29\x08",
            b"\x3e\x00",
            b"\x29\x02",
            b"\x11\1",
            b"\x29",
            b"\x29\0\0",
            b"\x29\1\0" + field(b"x"),
            b"\x29\3",
        ]
        answers = ["690802", "7e00", "7f2912", "7f1111", "7f2913", "7f2913", "7f2913", "7f2913"]
        assert [w.say(each).hex() for each in requests] == answers


def test_a_clock_that_is_set_back_revives_no_certificate(tmp_path, monkeypatch):
    path, now = tmp_path / "store" / "clock.json", TODAY.timestamp()
    running = examiner.Calendar(path, print)
    running.today()
    monkeypatch.setattr(examiner.time, "time", lambda: now - 86_400 * 400)
    for calendar in (running, examiner.Calendar(path, print)):
        assert TODAY <= calendar.today() < TODAY + datetime.timedelta(hours=1)
    path.write_text("{")
    with pytest.raises(ValueError, match="damaged"):
        examiner.Calendar(path, print).today()


@pytest.mark.parametrize(
    ("bits", "ends", "selection", "fits"),
    [
        (11, "obd chassis", "id = 0x7E0", False),
        (11, "obd chassis", "id = 0x700\nmask = 0x700", False),
        (11, "obd chassis", "id = 0x7DF", False),
        (11, "obd chassis", 'messages = ["Lamp"]\nfar_ids.Lamp = 0x7E0', False),
        (11, "chassis obd", "id = 0x7E8", False),
        (11, "chassis obd", "id = 0x710", False),
        (11, "obd chassis", "id = 0x7E1", True),
        (29, "obd chassis", "id = 0x1CDA10F2", False),
        (29, "obd chassis", "id = 0x18DBFFF1", False),
        (29, "obd chassis", "id = 0x18DA11F1", True),
    ],
)
def test_no_route_may_go_round_the_guard(tmp_path, bits, ends, selection, fits):
    route = '[[routes]]\nfrom = "{}"\nto = "{}"\naction = "pass"\n'.format(*ends.split()) + selection
    result = cli("check", write_diagnosed(tmp_path, bits, more=route), status=int(not fits))
    assert ("round the guard" in result.output) != fits


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("nodes.Brake.uds_ids", "#", "the diagnostic ids of Brake are unknown"),
        ("nodes.G.uds_ids", "#", "logs in at the gateway's own ids"),
        ('ca = "ca.pem"', "", "needs certificates"),
        ("[1808, 1816]", "[2016, 1816]", "serves both"),
        ("[2016, 2024]", "[256, 2024]", "is Wheels on chassis"),
        ("messages.Wheels.mac_bits = 56", "", "anyone could forge"),
        ("mac_bits = 56", 'mode = "observe"', "anyone could forge"),
        ("Wheels.Speed", "Wheels.Sped", "did you mean 'Speed'"),
        ("chassis/Wheels", "Wheels", "BUS/MESSAGE.SIGNAL"),
        ('Speed" = 0', 'Speed" = -1', "does not fit"),
        ("[0x2E, 0x31]", "[0x2E]", "`routines` narrows 0x31"),
        ('nodes = ["Brake"]', 'nodes = ["Brake"]\nmax_rate_hz = 5', "takes no `max_rate_hz`"),
        ('from = "obd"\nto = "chassis"', 'from = "chassis"\nto = "obd"', "Brake is on chassis"),
        ("0B:AD", "stolen.pem", "written in hex"),
    ],
)
def test_check_names_what_is_wrong(tmp_path, old, new, text):
    path = write_diagnosed(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    assert text in cli("check", path, status=1).output


def test_the_report_has_routes_gaps_and_roles(tmp_path):
    path = write_diagnosed(tmp_path)
    report = cli_json("check", path)
    assert report["routes"][0]["carries"] == ["Brake (7E0/7E8)", "all ECUs (7DF)"]
    assert report["unprotected"] == [{"bus": "obd", "message": "Lamp", "why": "the files leave it plain"}]
    assert report["roles"]["coder"]["routines"] == ["0203"]
    cli("check", path, "--html", tmp_path / "report.html")
    assert "chassis/Wheels.Speed is 0" in (tmp_path / "report.html").read_text()


def test_the_frames_keep_their_format(shop):
    w = shop(tester_fd=True, ecu_fd=True)
    w.ask(b"\x22" + bytes(20))
    assert [(len(data), flags) for _, data, flags in w.on_chassis] == [(24, FD_FLAGS)]
