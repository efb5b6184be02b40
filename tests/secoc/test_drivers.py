import asyncio
import errno
import json
import sys
import threading
import time
from contextlib import closing

import can
import pytest

import secoc
from dbc.config.load import load_vehicle
from dbc.frames import ERROR
from gateway.daemons.keyserver import KeyServer
from keymgmt.hsm.openssl import OpensslHsm, OpensslKey
from secoc.links.softcan import SoftcanLink
from secoc.runtime.event_log import EventLog
from tests.support import PATIENCE_S, ROOT, STATIC, cli, message, until, write_vehicle

DBC = (
    message(length=4)
    + message("Long", 0x200, 100)
    + message("Open", 0x300, 1)
    + 'BA_ "GenMsgCycleTime" BO_ 256 10;\n'
)


@pytest.fixture
def vehicle(tmp_path):
    cli(
        "provision",
        path := write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1\nmessages.Long.data_id = 2", DBC),
    )
    return path


@pytest.fixture
def service(truck):
    with closing(KeyServer(load_vehicle(truck), lambda event: None)) as server:
        yield server


def secure(path, node, channel="pt", **options):
    return can.Bus(interface="secoc", channel=channel, vehicle=path, node=node, **options)


def frame(can_id=0x100, data=b"data", **options):
    return can.Message(arbitration_id=can_id, data=data, **{"is_extended_id": False} | options)


def run(main):
    return asyncio.run(asyncio.wait_for(main(), PATIENCE_S))


def test_node_sends_signals_and_bytes_and_counts_bad_traffic(vehicle):
    async def main():
        events = asyncio.Queue()
        with can.Bus("pt", "softcan") as wire:
            async with (
                secoc.Node(vehicle, "A") as a,
                secoc.Node(vehicle, "B", on_event=events.put_nowait) as b,
            ):
                await a.send("Door", {"Value": 7})
                await a.send("Long", b"x" * 100)
                await a.send("Open", b"\1")
                got = {(m := await b.receive()).name: m for _ in range(3)}
                assert got["Door"].signals == {"Value": 7}
                assert got["Door"].status == "verified"
                assert got["Door"].id == 0x100
                assert got["Long"].data == b"x" * 100
                assert got["Open"].status == "unsecured"
                wire.send(wire.recv(0))
                wire.send(frame(data=bytes(8)))
                reasons = []
                while len(reasons) < 2:
                    reasons += filter(None, [(await events.get()).reason])
                counted = (await b.status())["messages"][0]
                assert reasons == ["replay", "bad_mac"]
                assert counted["verified"] == 1
                assert counted["rejected"] == {"replay": 1, "bad_mac": 1}
                for node, name, content, cause in (
                    (b, "Door", {}, "sent by A"),
                    (a, "Dor", {}, "did you mean"),
                    (a, "Door", b"x", "4 bytes"),
                ):
                    with pytest.raises(secoc.InputError, match=cause):
                        await node.send(name, content)
        assert [message async for message in b] == []

    run(main)


def test_cyclic_sending_and_the_timeout_callback(vehicle):
    async def main():
        timeouts = asyncio.Queue()
        async with (
            secoc.Node(vehicle, "A") as a,
            secoc.Node(vehicle, "B", on_timeout=timeouts.put_nowait) as b,
        ):
            assert await timeouts.get() == "Door"
            cyclic = a.send_cyclic("Door", {"Value": 1})
            assert [(await b.receive()).signals["Value"] for _ in range(12)] == [1] * 12
            cyclic.update({"Value": 2})
            while (await b.receive()).signals["Value"] != 2:
                pass
            cyclic.stop()
            assert await timeouts.get() == "Door"

    run(main)


def test_opening_names_why_it_cannot_join(truck):
    with pytest.raises(can.CanInitializationError, match="no answer from the key service"):
        secure(truck, "Brake", "chassis", timeout_s=0.05)
    with pytest.raises(can.CanInitializationError, match="not on the bus 'body'"):
        secure(truck, "Brake", "body")


def test_buses_of_one_process_share_a_run_and_other_processes_are_locked_out(truck, service, spawn):
    with secure(truck, "Tester", "chassis") as first, secure(truck, "Tester", "body") as second:
        assert first.protocol == can.CanProtocol.CAN_FD
        assert second.protocol == can.CanProtocol.CAN_20
        assert (
            spawn("dump", truck, "--node", "Tester").expect("another process is running as Tester").wait()
            == 1
        )
    assert (truck.parent / "keys" / "@service" / "audit.log").read_text().count('"joined"') == 1


def test_notifier_periodic_and_filters(vehicle):
    async def main():
        filters = [{"can_id": 0x100, "can_mask": 0x7FF}]
        with (
            secure(vehicle, "A") as a,
            secure(vehicle, "B", can_filters=filters) as b,
            can.Bus("pt", "softcan") as wire,
        ):
            notifier = can.Notifier(
                b, [reader := can.AsyncBufferedReader()], 0.05, asyncio.get_running_loop()
            )
            a.send(frame(0x300, b"\1"))
            task = a.send_periodic(frame(), 0.002, modifier_callback=lambda m: m.data.reverse())
            received = [await reader.get_message() for _ in range(20)]
            task.stop()
            notifier.stop()
            assert [bytes(m.data) for m in received] == [b"atad", b"data"] * 10
            assert len({bytes(wire.recv(PATIENCE_S).data) for _ in range(21)}) == 21

    run(main)


def test_recv_without_waiting_skips_filtered_frames(vehicle):
    with (
        secure(vehicle, "A") as a,
        secure(vehicle, "B", can_filters=[{"can_id": 0x100, "can_mask": 0x7FF}]) as b,
    ):
        a.send(frame(0x300, b"\1"))
        a.send(frame())
        until(lambda: b.status()["messages"][0]["verified"])
        assert b.recv(0).data == b"data"
        assert b.recv(0) is None


def test_nothing_secured_leaves_unsecured(vehicle):
    with secure(vehicle, "A") as a:
        for wrong, cause in (
            (frame(is_extended_id=True), "is_extended_id"),
            (frame(0x201), "flow control"),
            (frame(0x900), "11 bits"),
            (frame(is_error_frame=True), "error frames"),
        ):
            with pytest.raises(can.CanOperationError, match=cause):
                a.send(wrong)


@pytest.mark.slow
def test_python_cans_logger_and_player(vehicle, tmp_path, spawn):
    (tmp_path / "in.log").write_text("(1.0) pt 100#01020304\n")

    def tool(name, node, *rest):
        options = ("--bus-kwargs", f"vehicle={vehicle}", f"node={node}", "-i", "secoc", "-c", "pt")
        return spawn(*options, *rest, command=(sys.executable, "-u", "-m", f"can.{name}"))

    logger = tool("logger", "B").expect("Connected to SecureBus")
    assert tool("player", "A", tmp_path / "in.log").wait() == 0
    assert logger.expect("01 02 03 04")


@pytest.mark.parametrize("trouble", ["full", "down", "error frames"])
def test_a_cyclic_task_outlives_trouble_on_its_link(vehicle, monkeypatch, trouble):
    with secure(vehicle, "A") as a, secure(vehicle, "B") as b:
        a.send_periodic(frame(), 0.002)
        with monkeypatch.context() as patch, closing(SoftcanLink("pt", False)) as wire:

            def down(*_):
                raise OSError(errno.ENETDOWN, "Network is down")

            if trouble == "error frames":
                wire.write(ERROR | 0x100, bytes(8), 0)
            else:
                patch.setattr(SoftcanLink, "write", down if trouble == "down" else lambda *_: False)
            until(lambda: (status := a.status()["buses"]["pt"])["dropped"] or status["error_frames"])
        while b.recv(0):
            pass
        assert [bytes(b.recv(PATIENCE_S).data) for _ in range(20)] == [b"data"] * 20


def test_any_python_can_interface_even_if_it_is_unplugged(vehicle, monkeypatch):
    vehicle.write_text(vehicle.read_text() + '\ninterface = "virtual"\n')
    with secure(vehicle, "A") as a, can.Bus("pt", "virtual") as wire:
        with monkeypatch.context() as patch:
            patch.setattr(type(wire), "send", lambda *_, **__: 1 / 0)
            with pytest.raises(can.CanOperationError, match="interface is down"):
                a.send(frame())
            until(lambda: a.status()["buses"]["pt"]["dropped"])
        until(lambda: a.status()["buses"]["pt"]["up"])
        a.send(frame())
        assert wire.recv(PATIENCE_S).data[:4] == b"data"
        assert a.status()["buses"]["pt"]["dropped"] == {"link_down": 1}


@pytest.mark.slow
def test_a_slow_device_key_blocks_neither_the_event_loop_nor_a_rotation(truck, monkeypatch):
    threads = []

    class Slow(OpensslKey):
        def cmac(self, data):
            threads.append(threading.current_thread().name)
            time.sleep(0.05)
            return super().cmac(data)

    monkeypatch.setattr(OpensslHsm, "load", lambda self, record, use: Slow(bytes.fromhex(record)))
    truck.write_text(truck.read_text() + '\n[hsm]\nsession_backend = "pycryptodome"\n')

    async def main():
        async with secoc.Node(truck, "Cruise") as cruise, secoc.Node(truck, "Brake") as brake:
            await asyncio.to_thread(until, lambda: {"Brake", "Cruise"}.isdisjoint(server.status()["pending"]))
            joins = len(threads)
            server.rotate()
            await asyncio.to_thread(until, lambda: not server.status()["rotating"])
            await cruise.send("BrakeRequest", {})
            assert (await brake.receive()).status == "verified"
            assert len(threads) == joins
            assert "MainThread" not in threads

    with closing(KeyServer(load_vehicle(truck), lambda event: None)) as server:
        run(main)


def test_a_flood_of_events_gives_a_few_lines():
    lines, now = [], [0]
    log = EventLog(lines.append, lambda: now[0])
    for number in range(10_000):
        log.report(secoc.Event("rejected", message=f"M{number % 50}", reason="bad_mac"))
    now[0] = 10
    log.flush()
    assert len(lines) == 31
    assert str(lines[-1]) == "suppressed: rejected: 9970 more"


@pytest.mark.slow
def test_dump_send_and_top(truck, service, spawn):
    dump = spawn("dump", truck, "--node", "Brake", "--json", "-n", 2).expect("Listening")
    cli("send", truck, "--node", "Cruise", "080#E8030100")
    cli("send", truck, "--node", "cruise", "brakerequest", "Deceleration=2", "Mode=Emergency")
    assert dump.wait() == 0
    assert "2 verified, 0 rejected" in dump.err
    signals = [json.loads(line)["signals"] for line in dump.out.splitlines()]
    assert signals == [{"Deceleration": 1, "Mode": "Comfort"}, {"Deceleration": 2, "Mode": "Emergency"}]
    assert (
        "did not take the transfer"
        in cli("send", truck, "--node", "Engine", "ServiceRecord", status=1).stderr
    )


@pytest.mark.slow
def test_static_sync_live_as_master_and_follower_through_a_restart(tmp_path, spawn):
    toml = 'profile = "toyota"\nkey = "k"\nsync = { master = "M", period_ms = 50 }\nmessages.Door = {}'
    cli("provision", path := write_vehicle(tmp_path, toml, message(length=8)))
    spawn("bus").expect("listening")
    with can.Bus("pt", "softcan") as wire, secure(path, "A") as a, secure(path, "B") as b:
        a.send_periodic(frame(), 0.02)
        master = spawn("dump", path, "--node", "M")
        first = wire.recv(PATIENCE_S)
        assert first.arbitration_id == 0xF
        assert first.data.hex()[:9] == "000100001"
        assert b.recv(PATIENCE_S).data[:4] == b"data"
        master.kill()
        spawn("dump", path, "--node", "M")
        until(lambda: (seen := wire.recv(PATIENCE_S)).arbitration_id == 0xF and seen.data[1] == 2)
        wire.send(first)
        wire.send(frame(0xF, b"\xff" * 8))
        until(lambda: b.status()["buses"]["pt"]["rejected"] == {"sync": 2})
        verified = b.status()["messages"][0]["verified"]
        assert until(lambda: b.status()["messages"][0]["verified"] > verified + 5)


@pytest.mark.slow
def test_the_examples(truck, service, spawn):
    brake = spawn(truck.parent, command=(sys.executable, ROOT / "examples" / "brake.py")).expect(
        "no BrakeRequest"
    )
    cruise = spawn(truck.parent, command=(sys.executable, ROOT / "examples" / "cruise.py"))
    assert cruise.wait() == 0
    assert cruise.out == "braking at 7.5 bar\n"
    assert "verified {'Deceleration': 2.5, 'Mode': 'Comfort'}" in brake.out


@pytest.mark.parametrize(
    ("name", "content"),
    [(0x100, b"data"), (frame(), None), ("Door", [1, 2, 3, 4]), ("Door", "data"), ("Door", 4)],
)
def test_what_is_no_name_or_no_content_is_an_input_error(vehicle, name, content):
    async def main():
        async with secoc.Node(vehicle, "A") as node:
            with pytest.raises(secoc.InputError, match="give"):
                await node.send(name, content)
            with pytest.raises(secoc.InputError, match="give"):
                node.send_cyclic(name, content)

    run(main)


def test_own_messages_come_back_if_asked_and_a_wrong_length_is_counted(vehicle):
    with secure(vehicle, "A", receive_own_messages=True) as bus:
        with pytest.raises(can.CanOperationError, match="takes 4 bytes, not 1"):
            bus.send(frame(data=b"!"))
        bus.send(frame())
        echo = bus.recv(PATIENCE_S)
        assert echo.data == b"data"
        assert not echo.is_rx
        assert bus.recv(0) is None
        assert bus.status()["messages"][0]["not_sent"] == {"bad_length": 1}
    with pytest.raises(can.CanInitializationError, match="second bus"):
        can.Bus("pt", "softcan", receive_own_messages=True)
