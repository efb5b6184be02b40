"""A station's own decisions: which ids it takes, which keys it uses, and what it does when they fail."""

import pytest

from dbc.config.load import load_vehicle
from dbc.errors import SecocError
from dbc.frames import EXTENDED, REMOTE
from keymgmt.session.time.sleep import SleepOrder
from secoc.core.counters import CounterStore
from secoc.core.keying import NO_KEYS
from secoc.core.port import Port
from secoc.core.station import Station
from secoc.core.timers import Timers
from secoc_tools.simulation.world import World
from tests.ecu import Ecu
from tests.support import STATIC, flipped, message, quiet, write_vehicle

DOOR = STATIC + "messages.Door.data_id = 7\n"
BYSTANDER = message("Other", 0x300, sender="C", receivers="D")


@pytest.fixture
def vehicle(tmp_path):
    return lambda *files, **top: load_vehicle(write_vehicle(tmp_path, *files, **top))


def passed_as_plain(ecu, *ids):
    ecu.hear(*((can_id, b"data", 0) for can_id in ids))
    return ecu.plain


class TestIds:
    @pytest.mark.parametrize("node", "ABC")
    @pytest.mark.parametrize("can_id", [0x100, 0x7FF, EXTENDED | 0x100])
    def test_no_form_of_a_secured_id_is_plain_to_any_node(self, vehicle, node, can_id):
        ecu = Ecu(vehicle(DOOR, message(can_id=can_id) + BYSTANDER), node)
        forms = [can_id ^ bits for bits in (0, REMOTE, EXTENDED, EXTENDED | REMOTE)]
        assert passed_as_plain(ecu, *forms, 0x300) == [0x300]

    def test_the_other_id_length_stays_plain_where_the_dbc_defines_it(self, vehicle):
        b, twin = Ecu(vehicle(DOOR, message() + message("Twin", EXTENDED | 0x100)), "B"), EXTENDED | 0x100
        assert passed_as_plain(b, twin, twin | REMOTE) == [twin, twin | REMOTE]

    def test_the_other_id_length_may_be_the_companion(self, vehicle):
        paired = vehicle(DOOR + 'carrier = "companion"\nmessages.Door.companion_id = 0x80000100')
        assert Ecu(paired, "B").hear(*Ecu(paired, "A").send()) == [b"data"]

    def test_a_monitor_sends_no_flow_control(self, vehicle):
        watched = vehicle(DOOR + 'carrier = "isotp"', top='key_service.monitors = ["W"]')
        monitor = Ecu(watched, "W")
        monitor.hear(*Ecu(watched, "A").send())
        assert monitor.take() == []


def test_observe_mode_can_be_switched_on_and_off(vehicle):
    b = Ecu(vehicle(DOOR), "B")
    forged = flipped(*Ecu(b.vehicle, "A").send(), 63)
    b.station.observe(b.vehicle.secured)
    assert b.hear(forged) == [b"data"]
    b.station.observe(())
    assert b.hear(forged) == []


class Car(World):
    """A sends Door to B under a session key, and Lock to B and C under a static one."""

    def __init__(self, vehicle):
        toml = 'min_mac_bits = 24\nmessages.Door = {}\nmessages.Lock = { key = "k", data_id = 9 }'
        dbc = message() + message("Lock", 0x200, receivers="B,C")
        super().__init__(vehicle(toml, dbc, top='key_service.node = "S"'))
        self.a, self.b, self.c = (self.nodes[name] for name in "ABC")

    def run(self, *starting, seconds=0.3):
        for host in starting:
            host.start()
        self.schedule.run(seconds)

    def say(self, name):
        """Returns B's counts for the message."""
        self.send(self.vehicle.buses["pt"].messages[name])
        self.run(seconds=0.01)
        return next(row for row in self.b.machine.counts() if row["message"] == name)

    def forge(self, can_id):
        self.b.machine.ports["pt"].receive(can_id, bytes(8), 0, self.schedule.now)


class TestSessionKeys:
    @pytest.fixture
    def cold(self, vehicle):
        return Car(vehicle)

    @pytest.fixture
    def car(self, cold):
        cold.run(*cold.hosts)
        return cold

    def test_a_node_is_ready_once_it_has_joined(self, cold):
        cold.run(cold.b)
        assert not cold.b.machine.ready
        cold.run(cold.service)
        assert cold.b.machine.ready

    def test_a_node_of_static_keys_alone_is_ready_at_once(self, cold):
        cold.c.start()
        assert cold.c.machine.ready

    def test_only_a_node_that_has_joined_is_busy_while_a_key_message_is_under_way(self, cold):
        cold.run(cold.b, seconds=0.01)
        assert not cold.b.machine.busy
        cold.run(cold.service, seconds=0)
        busy = [cold.run(seconds=0.0005) or cold.b.machine.busy for _ in range(2000)]
        assert any(busy)
        assert not busy[-1]

    def test_before_the_join_only_static_messages_count_as_rejected(self, cold):
        cold.run(cold.b, seconds=0)
        cold.forge(0x100)
        cold.forge(0x200)
        cold.run()
        assert [row["rejected"] for row in cold.b.machine.counts()] == [{}, {"bad_mac": 1}]

    def test_after_the_join_a_forgery_counts(self, car):
        car.forge(0x100)
        assert car.say("Door")["rejected"] == {"bad_mac": 1}

    @pytest.mark.parametrize("name", ["Door", "Lock"])
    def test_both_kinds_of_key_serve_side_by_side(self, car, name):
        assert car.say(name)["verified"] == 1

    def test_a_key_that_stays_keeps_its_counter_when_others_arrive(self, car):
        frames = []
        car.wires["pt"].on_frame = frames.append
        car.say("Door")
        car.service.command(lambda service: service.rotate())
        car.run()
        car.b.machine.ports["pt"].receive(*next(f for f in frames if f[0] == 0x100), car.schedule.now)
        assert car.say("Door")["rejected"] == {"replay": 1}

    def test_a_revoked_sender_has_no_key(self, car):
        car.service.hardware.keys.revoke("A")
        car.service.command(lambda service: service.expel("A"))
        car.run()
        car.say("Door")
        assert car.a.machine.counts()[0]["not_sent"] == {"no_key": 1}

    def test_a_node_whose_hsm_lost_its_keys_joins_again(self, car):
        car.a.hardware.hsm_resets += 1
        assert car.say("Door")["verified"] == 0
        car.run()
        assert car.say("Door")["verified"] == 1

    def test_a_passing_failure_of_the_hsm_costs_no_keys(self, car):
        car.a.hardware.hsm_failing = True
        car.say("Door")
        car.a.hardware.hsm_failing = False
        assert car.say("Door")["verified"] == 1
        assert car.a.events["hsm_failed"] == 1


def test_a_wrap_of_the_trip_leaves_the_keys_of_other_schemes_alone(vehicle):
    a = Ecu(vehicle(DOOR), "A")
    keying = a.sender().keying
    a.station._restart_counters("pt")
    assert a.sender().keying is keying


def test_a_station_with_only_static_keys_takes_every_order(tmp_path):
    ecu = Ecu(load_vehicle(write_vehicle(tmp_path, f"{STATIC}messages.Door.data_id = 1")), "B")
    ecu.station.obey(SleepOrder.ASLEEP)
    ecu.station.resume(0)
    ecu.ports["pt"].on_gap(0)
    assert ecu.hear((0x100, bytes(8), 0)) == []
    assert ecu.counts()["rejected"] == {"resync": 1}


def test_a_station_with_no_store_has_no_key_and_says_so(tmp_path):
    vehicle = load_vehicle(write_vehicle(tmp_path, f"{STATIC}messages.Door.data_id = 1"))
    ports = {"pt": Port(vehicle.buses["pt"], quiet, quiet)}
    options = {"static_key": None, "counters": CounterStore(), "deliver": quiet, "report": quiet}
    station = Station(vehicle, vehicle.role("A"), ports, Timers(float), **options)
    with pytest.raises(SecocError, match="has no store"):
        station.static.key("k")


def test_a_message_for_which_the_files_name_no_real_receiver_is_reported_once(tmp_path):
    dbc = message(receivers="UnknownReceiver") + message("Other", 0x110, receivers="B")
    ecu = Ecu(load_vehicle(write_vehicle(tmp_path, "secured = true", dbc, 'key_service.node = "S"')), "B")
    assert ecu.hear(*[(0x100, bytes(8), 0)] * 2) == []
    assert [event.message for event in ecu.events if event.kind == "not_received"] == ["Door"]


def test_e2e_is_filled_in_and_counted(tmp_path):
    toml = f"{STATIC}messages.Door = {{ data_id = 1, e2e = {{ profile = 5, data_id = 7 }} }}"
    sender, receiver = (Ecu(load_vehicle(write_vehicle(tmp_path, toml)), name) for name in "AB")
    for _ in range(2):
        receiver.hear(*sender.send(sender.station.with_e2e(sender.sender().message, bytes(4))))
    receiver.hear(*sender.send(bytes(4)))
    assert receiver.counts()["e2e"] == {"ok": 2, "bad_crc": 1}


@pytest.mark.parametrize(("carrier", "plain"), [("append", b"abcd"), ("inline", b"abcd" + bytes(4))])
def test_an_observed_message_with_no_key_goes_as_the_dbc_draws_it(tmp_path, carrier, plain):
    toml = f'{STATIC}messages.Door = {{ data_id = 1, mode = "observe", carrier = "{carrier}" }}'
    ecu = Ecu(load_vehicle(write_vehicle(tmp_path, toml, message(length=len(plain)))), "A")
    ecu.sender().rekey(NO_KEYS)
    assert ecu.send(b"abcd") == [(0x100, plain, 0)]
    ecu.drops[0x100] = "bus_off"
    assert ecu.send(b"abcd") == []
    assert (ecu.counts()["sent_plain"], ecu.counts()["not_sent"]) == (1, {"bus_off": 1})


def test_a_key_that_is_opened_again_keeps_its_counter(tmp_path):
    ecu = Ecu(load_vehicle(write_vehicle(tmp_path, f"{STATIC}messages.Door.data_id = 1")), "A")
    first = ecu.send()
    ecu.station.renew_static_keys(["k"])
    assert [frames[0][1][4] for frames in (first, ecu.send())] == [1, 2]


def test_a_gap_on_one_bus_excuses_no_forgery_on_another(tmp_path):
    toml = (
        f'{STATIC}messages.Door.data_id = 1\n[buses.body]\ndbc = "pt.dbc"\n{STATIC}messages.Door.data_id = 2'
    )
    ecu = Ecu(load_vehicle(write_vehicle(tmp_path, toml)), "B")
    ecu.ports["body"].on_gap(0)
    ecu.hear((0x100, bytes(8), 0), bus="pt")
    assert ecu.counts()["rejected"] == {"bad_mac": 1}


def test_a_sender_with_no_key_sends_plain_only_while_it_observes(vehicle):
    a, told = Ecu(vehicle(DOOR), "A"), []
    a.sender().rekey(NO_KEYS)
    a.station.observe(a.vehicle.secured)
    a.sender().send(0x100, b"data", 0, 0, told.append)
    assert (a.take(), told) == ([(0x100, b"data", 0)], [None])
    a.station.observe(())
    with pytest.raises(SecocError, match="lacks its key"):
        a.send()


def test_an_inline_pdu_for_a_container_keeps_its_spare_bytes(vehicle):
    a = Ecu(vehicle(DOOR + 'carrier = "inline"\nmessages.Door.length_bytes = 2', message(length=8)), "A")
    pdu = a.sender().sealed_pdu(b"on", 0)
    assert (pdu[:3], pdu[6:]) == (b"on\1", b"\0\0")
