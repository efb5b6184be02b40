"""Real daemons, with the pump on its own thread."""

import signal
from contextlib import ExitStack, closing
from functools import partial
from threading import Event

import can
import pytest
from rich.console import Console

from gateway.daemons.forwarder import Forwarder, gateway_routes
from secoc.native.choice import SWITCH
from secoc_tools.report.status import node_status
from tests.gateway.layouts import ISOTP, plain, route, routed, secured
from tests.soak.nodes import started
from tests.support import PATIENCE_S, arrives, cli, cli_json, frame, quiet, until

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture
def path(tmp_path):
    sides, top = [secured(fd=True), secured(can_id=0x140, fd=True)], 'gateway.node = "G"'
    routed(tmp_path, sides, route("a", "b", "resign"), top=top, session=True)
    cli("provision", tmp_path)
    return tmp_path / "vehicle.toml"


def drained(bus):
    return list(iter(lambda: bus.recv(0.05), None))


@pytest.mark.slow
def test_no_counter_is_reused_across_a_reload_a_rotation_and_a_change_of_plane(path, open_bus, spawn):
    spawn("keyserver", path, "--metrics", "off").expect("started")
    near, far = open_bus("a"), open_bus("b")
    source, sink, recorded = open_bus("a", path, "Source"), open_bus("b", path, "On_b"), []

    def drive():
        """The payload is always the same, so a counter that is used twice would give the same frame."""
        drained(sink)
        for _ in range(3):
            assert arrives(source, sink, frame(0x100, b"same"), 0x140)
        recorded.extend(heard for heard in drained(near) if heard.arbitration_id == 0x100)
        drained(sink)
        for heard in recorded:
            near.send(heard)
        source.send(frame(0x100, b"last"))
        assert sink.recv(5).data == b"last"

    for plane in ("native", "python", "native"):
        gateway = spawn("gateway", path, "--metrics", "off", env={SWITCH: plane}).expect("started")
        drive()
        gateway.popen.send_signal(signal.SIGHUP)
        gateway.expect("reloaded")
        drive()
        cli("keys", "rotate", path, "--force")  # On_a is off
        drive()
        assert cli_json("top", path)["data_plane"] == plane
        gateway.kill()
    sent = [bytes(heard.data) for heard in drained(far) if heard.arbitration_id == 0x140]
    assert len(sent) == len(set(sent)) >= 36


@pytest.mark.slow
@pytest.mark.usefixtures("plane")
def test_a_gateway_outlasts_the_loss_of_its_links(path, spawn):
    hub = spawn("bus").expect("listening")
    spawn("keyserver", path, "--metrics", "off").expect("started")
    gateway = spawn("gateway", path, "--metrics", "off").expect("started")
    with (
        can.Bus(interface="secoc", vehicle=path, node="Source") as source,
        can.Bus(interface="secoc", vehicle=path, node="On_b") as sink,
    ):
        assert arrives(source, sink, frame(0x100, b"1111"), 0x140)
        hub.kill()
        gateway.expect("link_down", 2).expect("link_up", 2)
        until(lambda: all(link["up"] for link in source.status()["buses"].values()))
        assert arrives(source, sink, frame(0x100, b"2222"), 0x140)


@pytest.mark.slow
def test_top_says_which_plane_carries_each_message(tmp_path, open_bus, spawn):
    routed(tmp_path, [secured(), secured(ISOTP)], route("a", "b", "resign"), session=True)
    cli("provision", tmp_path)
    spawn("gateway", tmp_path, "--metrics", "off").expect("started")
    status = cli_json("top", tmp_path)
    assert {row["bus"]: row["data_plane"] for row in status["messages"]} == {"a": "native", "b": "python"}
    with (console := Console(width=200)).capture() as shown:
        console.print(node_status(status, status, 1))
    assert "In Python, since its carrier is isotp: b/Door" in shown.get()


@pytest.fixture
def forwarder(native, open_bus):
    """In this process, so that a test can stop its loop at a chosen step while the pump runs on."""
    with ExitStack() as cleanup:
        yield lambda vehicle: cleanup.enter_context(closing(Forwarder(vehicle, gateway_routes, quiet)))


def crossed(far):
    return [bytes(heard.data[:4]) for heard in drained(far) if heard.arbitration_id == 0x140]


@pytest.mark.slow
@pytest.mark.parametrize("revoked", ["Source", "G"])
def test_a_revocation_holds_while_the_store_is_being_written(tmp_path, open_bus, spawn, forwarder, revoked):
    sides = [secured(), secured(can_id=0x140)]
    vehicle = routed(tmp_path, sides, route("a", "b", "resign"), format=2, session=True)
    cli("provision", tmp_path)
    spawn("keyserver", tmp_path, "--metrics", "off").expect("started")
    membership = forwarder(vehicle).live.station.membership
    near, far, writing, written = open_bus("a"), open_bus("b"), Event(), Event()
    with closing(started(vehicle, "Source")) as source:
        source.wait_until_ready(PATIENCE_S)
        until(lambda: membership.ready)
        (sender,) = source.station.senders.values()

        def sealed(payload):
            ((key, counter),) = sender.keying.keys
            return frame(0x100, b"".join(sender.codec.seal(key, payload, counter.next())))

        until(lambda: near.send(source.loop.call(partial(sealed, b"good")).result()) or crossed(far))
        kept = source.loop.call(partial(sealed, b"evil")).result()

    def slow_save(then=None):
        if membership.stopped or membership.wallet.holdings.revocations:
            writing.set()
            written.wait(PATIENCE_S)

    membership.wallet.save = membership.wallet.save_last = slow_save
    spawn("keys", "revoke", tmp_path, revoked)
    assert writing.wait(PATIENCE_S)
    near.send(kept)
    got = crossed(far)
    written.set()
    assert b"evil" not in got


def test_no_forgery_slips_through_a_reload_that_adds_a_route_and_enforces(tmp_path, open_bus, forwarder):
    def write(mode, *routes):
        sides = [secured(f'mode = "{mode}"'), plain(can_id=0x140), plain()]
        return routed(tmp_path, sides, route("a", "c", "strip"), *routes, session=True)

    vehicle, near, far = write("observe"), open_bus("a"), open_bus("b")
    cli("provision", tmp_path)
    gateway = forwarder(vehicle)
    plane = gateway.live.station.plane
    collect = plane.collect

    def forge_and_collect():
        """The router collects just after the pump has taken the new table."""
        near.send(frame(0x100, b"evil"))
        got.extend(crossed(far))
        tries.append(collect())

    got, tries, plane.collect = [], [], forge_and_collect
    write("enforce", route("a", "b", "strip"))
    gateway.reload()
    plane.collect = collect
    assert tries
    assert got == []


def test_the_pump_stops_with_the_loop_that_would_hear_of_a_revocation(tmp_path, open_bus, forwarder):
    near, far = open_bus("a"), open_bus("b")
    gateway = forwarder(routed(tmp_path, [plain(), plain(can_id=0x140)], route("a", "b", "pass")))
    assert arrives(near, far, frame(0x100, b"live"), 0x140)
    gateway.loop.close()
    near.send(frame(0x100, b"late"))
    assert b"late" not in crossed(far)
