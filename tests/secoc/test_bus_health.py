"""What a node and a gateway make of a controller's troubles. The test plays the driver."""

import threading
from contextlib import closing

import can
import pytest

from dbc.config.load import load_vehicle
from dbc.frames import ERROR
from gateway.daemons.forwarder import Forwarder, gateway_routes
from secoc.links.link import Reading
from secoc.links.softcan import SoftcanLink
from tests.support import PATIENCE_S, STATIC, arrives, cli, frame, message, until, write_vehicle

BUS_OFF, RESTARTED = (ERROR | 0x40, bytes(8), 0), (ERROR | 0x100, bytes(8), 0)
PASSIVE, ACTIVE, OVERRUN = ((ERROR | 0x04, bytes([0, bits]) + bytes(6), 0) for bits in (0x20, 0x40, 0x01))
WELL = Reading("active", 500_000, 0, False)


@pytest.fixture
def driver(monkeypatch):
    """Gives every link a driver, which says what the test last told it to."""

    def say(**reading):
        monkeypatch.setattr(SoftcanLink, "first_reading", WELL._replace(**reading))

    monkeypatch.setattr(SoftcanLink, "ask_driver", lambda link: link.first_reading)
    monkeypatch.setattr("secoc.runtime.connection._DRIVER_POLL_S", 0.005)
    return say


@pytest.fixture
def vehicle(tmp_path):
    cli("provision", path := write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1"))
    return path


@pytest.fixture
def wire():
    with closing(SoftcanLink("pt", False)) as link:
        yield link


def secure(path, node, channel="pt", **options):
    return can.Bus(interface="secoc", channel=channel, vehicle=path, node=node, **options)


def bus_of(node):
    return node.status()["buses"]["pt"]


def test_at_bus_off_frames_are_refused_and_counted_until_the_restart(vehicle, wire):
    with secure(vehicle, "A") as a:
        wire.write(*BUS_OFF)
        until(lambda: a.state == can.BusState.ERROR)
        for _ in range(20):
            with pytest.raises(can.CanOperationError, match="off the bus"):
                a.send(frame(0x100, b"data"))
        assert bus_of(a)["dropped"] == {"bus_off": 20}
        assert a.status()["messages"][0]["sent"] == 0
        wire.write(*RESTARTED)
        until(lambda: a.state == can.BusState.ACTIVE)
        a.send(frame(0x100, b"data"))


def test_error_passive_is_an_event_and_stops_nothing(vehicle, wire, caplog):
    with secure(vehicle, "A") as a, secure(vehicle, "B") as b:
        wire.write(*PASSIVE)
        until(lambda: a.state == can.BusState.PASSIVE)
        assert bus_of(a)["up"]
        assert arrives(a, b, frame(0x100, b"data"))
        wire.write(*ACTIVE)
        until(lambda: a.state == can.BusState.ACTIVE)
    assert "error_passive pt" in caplog.text


def test_an_overrun_is_a_loss_and_no_error_frame(vehicle, wire):
    with secure(vehicle, "A") as a:
        wire.write(*OVERRUN)
        until(lambda: bus_of(a)["overflows"] == 1)
        assert bus_of(a)["error_frames"] == 0


def test_a_node_that_starts_at_bus_off_believes_only_its_driver(vehicle, wire, driver):
    driver(state="bus_off")
    with secure(vehicle, "A") as a:
        wire.write(0x555, b"", 0)  # another program of this host
        assert a.recv(PATIENCE_S)
        assert (bus_of(a)["up"], bus_of(a)["state"]) == (False, "bus_off")
        driver()
        until(lambda: bus_of(a)["up"])


def test_frames_that_stand_still_mean_no_ack_until_one_leaves(vehicle, driver):
    driver(waiting=True)
    with secure(vehicle, "A") as a:
        until(lambda: bus_of(a)["no_ack"])
        driver(sent_frames=1)
        until(lambda: not bus_of(a)["no_ack"])


@pytest.mark.parametrize(
    ("reading", "cause"),
    [
        ({"waiting": True}, "no other node acknowledges"),
        ({"state": "bus_off"}, "off the bus"),
        ({"bitrate": 125_000}, "runs at 125000 bit/s"),
    ],
)
def test_a_join_that_fails_names_the_bus_and_not_the_service(truck, driver, reading, cause):
    driver(**reading)
    with secure(truck, "Radar", "chassis", wait=False) as radar:
        assert "key service" not in until(lambda: cause in (text := radar.status()["cause"]) and text)


def test_so_does_one_that_overruns_spoil(truck):
    with (
        secure(truck, "Radar", "chassis", wait=False) as radar,
        closing(SoftcanLink("chassis", False)) as wire,
    ):
        wire.write(*OVERRUN)
        assert "device key" not in until(lambda: "overrun" in (text := radar.status()["cause"]) and text)


@pytest.mark.usefixtures("plane")
@pytest.mark.parametrize("has_driver", [False, True])
@pytest.mark.slow
def test_a_gateway_counts_what_it_cannot_send_at_bus_off(truck, driver, has_driver):
    if has_driver:
        driver()
    events = []
    with (
        closing(Forwarder(load_vehicle(truck), gateway_routes, events.append)) as gateway,
        can.Bus("body", "softcan") as tester,
        can.Bus("powertrain", "softcan") as engine,
        closing(SoftcanLink("powertrain", False)) as wire,
    ):

        def request_route():
            return next(row for row in gateway.status()["routes"] if row["to"] == "powertrain")

        driver(state="bus_off") if has_driver else wire.write(*BUS_OFF)
        until(lambda: not gateway.status()["buses"]["powertrain"]["up"])
        for _ in range(20):
            tester.send(frame(0x7E0, b"lost"))
        until(lambda: request_route()["dropped"] == {"bus_off": 20})
        assert request_route()["forwarded"] == 0
        driver() if has_driver else wire.write(0x555, b"", 0)
        assert arrives(tester, engine, frame(0x7E0, b"back"))
        assert gateway.status()["buses"]["powertrain"]["up"]
    assert {"bus_off", "bus_active"} <= {event.kind for event in events}


class TestBlockingSend:
    @pytest.fixture
    def jam(self, monkeypatch):
        """While it is set, no link takes a frame."""
        jam, write = threading.Event(), SoftcanLink.write
        monkeypatch.setattr(
            SoftcanLink, "write", lambda link, *f: (not jam.is_set() or f[0] & ERROR) and write(link, *f)
        )
        return jam

    def start_sending(self, bus):
        outcome = []

        def send():
            try:
                outcome.append(bus.send(frame(0x100, b"data")))
            except can.CanOperationError as error:
                outcome.append(error)

        threading.Thread(target=send).start()
        until(lambda: bus_of(bus)["queued"])
        return outcome

    @pytest.mark.parametrize("length", [4, 8], ids=["one frame", "companion"])
    def test_with_no_timeout_it_outwaits_the_queues_limit_of_age(self, tmp_path, jam, length):
        cli(
            "provision",
            path := write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1", message(length=length)),
        )
        with secure(path, "A") as a, secure(path, "B") as b:
            jam.set()
            outcome = []
            threading.Thread(target=lambda: outcome.append(a.send(frame(0x100, bytes(length))))).start()
            until(lambda: bus_of(a)["queued"])
            with pytest.raises(can.CanOperationError, match="did not take it in time"):
                a.send(frame(0x051, b"later"), timeout=0)
            assert bus_of(a)["dropped"] == {"too_old": 1}
            assert outcome == []
            jam.clear()
            assert b.recv(PATIENCE_S).arbitration_id == 0x100
            assert until(lambda: outcome) == [None]

    def test_it_raises_at_bus_off(self, vehicle, jam, wire):
        with secure(vehicle, "A") as a:
            jam.set()
            outcome = self.start_sending(a)
            wire.write(*BUS_OFF)
            assert "off the bus" in str(until(lambda: outcome))

    def test_it_raises_at_shutdown(self, vehicle, jam):
        with secure(vehicle, "A") as a:
            jam.set()
            outcome = self.start_sending(a)
        assert isinstance(until(lambda: outcome)[0], can.CanOperationError)
