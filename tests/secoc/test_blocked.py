"""A live node whose files cannot vouch for a message."""

import asyncio
import logging

import can
import pytest

from dbc.config.load import load_vehicle
from secoc import Node
from tests.garage import BRAKE, DBC, REQUEST, STATUS, VOLUME, drained
from tests.support import QUIET, arrives, cli, cli_json, frame, message, until, write_vehicle

HEARD = frame(0x300, b"fine")


def ids_from(bus):
    return {each.arbitration_id for each in drained(bus)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changed", [BRAKE.replace("(1,0)", "(10,0)"), BRAKE.replace(": 4", ": 40")], ids=["scale", "length"]
)
def test_a_changed_message_is_blocked_and_the_others_flow(garage, caplog, changed):
    cruise = garage.start("Cruise", garage.copy("old"))
    garage.dbc.write_text(DBC.replace(BRAKE, changed))
    with caplog.at_level(logging.WARNING, "secoc"):
        brake = garage.start("Brake")
    assert arrives(brake, cruise, HEARD)
    cruise.send(REQUEST)
    assert ids_from(brake) == set()
    assert "plan --from" in brake.status()["blocked"]["pt/BrakeRequest"]
    assert "plan --from" in caplog.text
    with pytest.raises(can.CanOperationError, match="blocked.*plan --from"):
        garage.start("Cruise").send(REQUEST)
    for command in (["generate", "--node", "Brake", "-o", garage.folder / "c"], ["verify", garage.dbc]):
        assert "plan --from" in cli(command[0], garage.vehicle, *command[1:], status=2).stderr


@pytest.mark.parametrize("can_id", [0x400, 0x101], ids=["free id", "a companion's id"])
def test_a_new_message_is_taken_from_nobody(garage, open_bus, can_id):
    garage.dbc.write_text(DBC + message("Park", can_id, sender="Cruise", receivers="Brake"))
    brake, cruise = garage.start("Brake"), garage.start("Cruise")
    assert arrives(cruise, brake, REQUEST)
    open_bus("pt").send(frame(can_id, b"park"))
    assert can_id not in ids_from(brake)
    assert list(brake.status()["blocked"]) == ["pt/Park"]
    garage.plan(garage.dbc.read_text())
    cli("provision", garage.vehicle, status=None)
    assert garage.start("Brake").status()["blocked"] == {}


def test_a_file_that_never_listed_its_plain_messages_keeps_them(tmp_path, open_bus):
    path = write_vehicle(
        tmp_path, "messages.Door = {}", message() + message("Plain", 0x200), 'key_service.node = "S"'
    )
    cli("provision", path)
    with can.Bus("pt", "secoc", vehicle=path, node="B", wait=False) as b:
        assert arrives(open_bus("pt"), b, frame(0x200, b"open"))


class TestAFormerCompanionsId:
    LAMP = message("Lamp", 0x101, 8, sender="Radio", receivers="Brake")
    ON = frame(0x101, b"lamp: on")

    def test_old_trailers_never_reach_a_program(self, garage):
        old = garage.copy("old")
        assert load_vehicle(old).buses["pt"].messages["BrakeRequest"].companion_id == 0x101
        garage.plan(DBC + self.LAMP, "--except", "Lamp")
        assert "pt/Lamp is blocked until the update is finished" in cli("diff", old, garage.vehicle).stdout
        cli("provision", garage.vehicle)
        garage.start_service()
        brake, radio, cruise = garage.start("Brake"), garage.start("Radio"), garage.start("Cruise", old)
        assert arrives(brake, cruise, HEARD)
        cruise.send(REQUEST)
        assert 0x101 not in ids_from(brake)
        with pytest.raises(can.CanOperationError, match="keys finish"):
            radio.send(self.ON)

        garage.start("Cruise")
        until(lambda: garage.run("finish", status=None).exit_code == 0)
        assert arrives(radio, brake, self.ON)
        garage.settle()
        garage.stop_service()
        assert arrives(garage.start("Radio"), garage.start("Brake"), self.ON)

    def test_a_vehicle_that_never_had_the_earlier_files_does_not_wait(self, garage):
        garage.plan(DBC + self.LAMP, "--except", "Lamp")
        garage.file.write_text(garage.file.read_text() + '[stores]\nfolder = "others"\n')
        cli("provision", garage.vehicle)
        assert arrives(garage.start("Radio"), garage.start("Brake"), self.ON)

    def test_a_later_update_does_not_block_it_again(self, garage):
        garage.plan(DBC + self.LAMP, "--except", "Lamp")
        garage.start_service()
        garage.run("finish", "--force")
        brake, radio = garage.start("Brake"), garage.start("Radio")
        assert arrives(radio, brake, self.ON)
        garage.plan(DBC + self.LAMP + message("Horn", 0x500, sender="Radio", receivers="Brake"))
        garage.run("reload")
        garage.settle()
        assert brake.status()["blocked"] == {}

    def test_diff_finds_one_that_was_moved_by_hand(self, garage):
        old = garage.copy("old")
        garage.plan(DBC + self.LAMP, "--except", "Lamp")
        garage.edit("former_ids = [0x101]", "")
        assert cli_json("diff", old, garage.vehicle)["takes_ids"] == ["pt/Lamp"]

    @pytest.mark.slow
    @pytest.mark.usefixtures("plane")
    def test_a_proxy_follows(self, garage, spawn, open_bus):
        garage.plan(DBC + self.LAMP, "--except", "Lamp")
        garage.start_service()
        proxy = spawn("proxy", garage.vehicle, "--node", "Brake", "--plain", "inner", *QUIET).expect("joined")
        program, wire = open_bus("inner"), open_bus("pt")
        wire.send(self.ON)
        assert ids_from(program) == set()
        garage.run("finish", "--force")
        proxy.expect("unblocked")
        assert arrives(wire, program, self.ON)


def test_a_message_with_no_receiver_is_named_once(garage):
    garage.plan(DBC + message("Orphan", 0x400, sender="Cruise", receivers="Vector__XXX"))
    cli("provision", garage.vehicle)
    events = []

    async def listen():
        async with Node(garage.vehicle, "Brake", on_event=events.append) as brake:
            cruise = garage.start("Cruise")
            await asyncio.to_thread(until, lambda: cruise.status()["ready"])
            for sent in [frame(0x400, b"lost")] * 20 + [REQUEST]:
                cruise.send(sent)
            assert (await brake.receive()).name == "BrakeRequest"
            return await brake.status()

    assert asyncio.run(listen())["not_received"] == ["pt/Orphan"]
    assert [event.message for event in events if event.kind == "not_received"] == ["Orphan"]


@pytest.mark.slow
@pytest.mark.usefixtures("plane")
def test_a_gateway_does_not_carry_what_would_be_misread(tmp_path, spawn, open_bus):
    near = (VOLUME + STATUS).replace("Brake\n", "Gateway\n")
    (tmp_path / "far.dbc").write_text(near.replace("(1,0)", "(2,0)", 1))
    routes = '[buses.far]\ndbc = "far.dbc"\n[[routes]]\nfrom = "pt"\nto = "far"\naction = "pass"\n'
    path = write_vehicle(
        tmp_path, routes + 'messages = ["Volume", "BrakeStatus"]', near, 'gateway.node = "G"', 2
    )
    gateway, wire, far = spawn("gateway", path, *QUIET).expect("started"), open_bus("pt"), open_bus("far")
    wire.send(frame(0x200, b"loud"))
    wire.send(HEARD)
    assert far.recv(5).arbitration_id == 0x300
    assert "would misread" in gateway.err


def test_a_mac_is_never_decoded_as_a_signal(tmp_path):
    dbc = message(length=8) + ' SG_ Torque : 48|16@1+ (1,0) [0|1] "" B\n'
    path = write_vehicle(tmp_path, 'messages.Door = { carrier = "inline" }', dbc, 'key_service.node = "S"', 2)
    door = load_vehicle(path).buses["pt"].messages["Door"]
    assert door.decode(b"\x07" + bytes(7)) == {"Value": 7}
    with pytest.raises(ValueError, match="would overwrite Torque"):
        door.encode({"Torque": 1})
