"""`keys load` and `keys rotate --static`, with ECUs on softcan."""

import shutil
import time
from contextlib import closing

import can
import pytest

from secoc_tools.suppliers.stock_ecu import StockEcu
from tests.garage import drained
from tests.suppliers.mixed import plan_mixed
from tests.suppliers.workbench import Workbench
from tests.support import QUIET, cli, cli_json, frame, until

REQUEST, STATUS = 0x100, 0x101


def echoes(cruise, value):
    def attempt():
        try:
            cruise.send(frame(REQUEST, bytes([value]) + bytes(7)))
        except can.CanOperationError:
            return False
        heard = (cruise.recv(0.02) for _ in range(5))
        return any(each and each.arbitration_id == STATUS and each.data[0] == value for each in heard)

    return until(attempt)


class Awkward(StockEcu):
    """It wants the extended session, is busy at first, and then says "wait" before each answer."""

    is_extended, busy = False, 2

    def _serve(self, request, now):
        if request == b"\x10\x03":
            self.is_extended = True
            self._uds.send(b"\x50\x03\x00\x32\x01\xf4", now)
        elif not self.is_extended:
            self._uds.send(b"\x7f\x31\x7f", now)
        elif self.busy:
            self.busy -= 1
            self._uds.send(b"\x7f\x31\x21", now)
        else:
            self._uds.send(b"\x7f\x31\x78", now)
            self.loop.timers.timer(lambda later: StockEcu._serve(self, request, later)).set(now + 0.05)


class Locked(StockEcu):
    def _serve(self, request, now):
        self._uds.send(b"\x7f\x31\x33", now)


class Forgetful(StockEcu):
    """Its first answer is lost."""

    has_lost = False

    def _serve(self, request, now):
        if self.has_lost:
            return super()._serve(request, now)
        self.has_lost = bool(self._load(request[4:]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [StockEcu, Awkward, pytest.param(Forgetful, marks=pytest.mark.slow)])
def test_a_loaded_ecu_talks_to_a_secoc_node_with_no_key_service(workbench, kind):
    workbench.fit(kind=kind)
    assert "slot  4" in workbench.first_load().output
    assert echoes(workbench.start("Cruise"), 7)


def test_a_refusal_says_what_to_do(workbench):
    workbench.fit(kind=Locked)
    assert "0x33, security access denied; unlock it" in workbench.first_load(status=1).stderr


@pytest.mark.slow
def test_an_ecu_that_is_off_is_named(workbench):
    assert "Brake: it does not answer on 7E8" in workbench.first_load(status=1).stderr.replace("0x", "")


@pytest.mark.parametrize(
    ("node", "text"), [("Cruise", "secoc provision"), ("Brakes", "did you mean 'Brake'")]
)
def test_only_a_stock_ecu_is_loaded(workbench, node, text):
    assert text in workbench.keys("load", node, status=2).stderr


@pytest.fixture
def running(workbench):
    workbench.start_service()
    workbench.fit()
    assert workbench.status()["unloaded"] == ["Brake"]
    workbench.first_load()
    workbench.cruise = workbench.start("Cruise")
    workbench.start("Dash")
    assert echoes(workbench.cruise, 1)
    until(lambda: not workbench.status()["pending"])
    return workbench


@pytest.mark.slow
def test_a_rotation_changes_every_key_and_the_log_across_it_verifies(running, open_bus):
    wire, ecu = open_bus("pt"), running.fit()
    before = {slot: content.key for slot, content in ecu.she.slots.items()}
    assert echoes(running.cruise, 2)
    began = time.time()
    assert "2 messages now pause for about" in running.keys("rotate", "--static").stderr
    ended = time.time()
    assert echoes(running.cruise, 3)
    assert [slot for slot, content in ecu.she.slots.items() if content.key == before[slot]] == [1]
    running.close()
    frames, drive, clear = drained(wire), running.folder / "drive.log", running.folder / "clear.log"
    with can.Logger(drive) as log:
        for each in frames:
            each.channel = "pt"
            log(each)
    result = cli_json("verify", running.path, drive, "-o", clear, status=None)
    with can.LogReader(clear) as log:
        verified = {(each.arbitration_id, each.data[0]) for each in log}
    assert {(REQUEST, 2), (STATUS, 2), (REQUEST, 3), (STATUS, 3)} <= verified
    # The ECUs change keys one after the other, and the Brake goes on sending meanwhile.
    meanwhile = sum(each.arbitration_id == STATUS and began < each.timestamp < ended for each in frames)
    assert result["reasons"].get("bad_mac", 0) <= meanwhile
    assert "replay" not in result["reasons"]


@pytest.mark.slow
def test_a_rotation_does_not_begin_while_an_ecu_is_off(running):
    running.stop("Brake")
    assert "nothing has changed" in running.keys("rotate", "--static", status=1).stderr
    running.fit()
    assert echoes(running.cruise, 2)


@pytest.mark.slow
def test_an_ecu_that_a_forced_rotation_has_left_behind_is_loaded_later(running):
    running.stop("Brake")
    assert (
        "Brake still has the earlier keys" in running.keys("rotate", "--static", "--force", status=1).output
    )
    assert running.status()["unloaded"] == ["Brake"]
    running.fit()
    running.keys("load", "Brake")
    assert echoes(running.cruise, 2)


def test_revoking_names_what_can_be_forged_until_the_rotation(running):
    exposed = ["pt/Request", "pt/Status", "the sync of pt"]
    assert cli_json("keys", "revoke", running.path, "Brake", status=1)["forgeable"] == exposed
    assert running.status()["forgeable"] == exposed
    assert "pt/Request" in running.keys("status", status=None).output
    running.keys("rotate", "--static")
    assert running.status()["forgeable"] == []


def test_revoking_a_node_with_session_keys_alone_exits_with_0(running):
    running.keys("revoke", "Dash")
    assert running.status()["forgeable"] == []


@pytest.mark.slow
def test_a_replaced_stock_ecu_is_not_heard_after_the_rotation(running):
    assert "can still forge: pt/Request" in running.keys("replace", "Brake").output
    running.fit(flash="second")
    running.first_load()
    running.keys("rotate", "--static")
    assert echoes(running.cruise, 2)
    running.fit(flash="first")
    drained(running.cruise, 0.02)
    assert STATUS not in [each.arbitration_id for each in drained(running.cruise, 0.3)]


@pytest.mark.slow
def test_a_replaced_sync_master_goes_on_beyond_the_old_ones_trips(running):
    for value in (2, 3):  # each start is a trip
        assert echoes(running.start("Cruise"), value)
    running.stop("Cruise")
    shutil.rmtree(running.folder / "keys" / "Cruise")
    running.keys("replace", "Cruise")
    cruise = running.start("Cruise")
    assert echoes(cruise, 4)
    until(lambda: not running.status()["pending"])
    running.keys("rotate", "--static")
    assert echoes(cruise, 5)


@pytest.mark.slow
def test_keyserver_sends_the_sync_where_every_ecu_is_a_suppliers(tmp_path, open_bus, spawn):
    path = plan_mixed(tmp_path, "--stack", "Cruise=autosar", "--stack", "Dash=legacy")
    with closing(Workbench(path)) as workbench:
        for node in ("Brake", "Cruise"):
            workbench.fit(node)
            workbench.first_load(node)
        spawn("keyserver", path, *QUIET)
        assert until(lambda: "Request" in workbench.taken["Brake"] and "Status" in workbench.taken["Cruise"])


def test_a_stock_ecu_has_no_image(workbench):
    assert "keys load" in workbench.keys("export", "Brake", "-o", workbench.folder / "x", status=2).stderr


@pytest.mark.slow
def test_the_service_may_keep_its_keys_in_a_token(tmp_path, open_bus, token):
    path = plan_mixed(tmp_path)
    settings = "".join(f'{key} = "{value}"\n' for key, value in token("service").items())
    path.write_text(
        f'{path.read_text()}\n[key_service.hsm]\nbackend = "pkcs11"\n[key_service.hsm.options]\n{settings}'
    )
    cli("check", path)
    with closing(Workbench(path)) as workbench:
        workbench.fit()
        workbench.first_load()
        assert echoes(workbench.start("Cruise"), 7)
