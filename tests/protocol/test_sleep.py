"""Promise 11: when the programs stop sending, so does secoc."""

import pytest


@pytest.mark.parametrize("running", ["TUABC", "STUABC", "SAB", "AB", "S"])
def test_the_bus_is_silent_within_ten_seconds(bench, running):
    b = bench(running)
    b.drive(1, "Door")
    b.wait(10)
    assert b.wait(600) == []


@pytest.mark.parametrize("name", ["Door", "Lock", "Long", "Secret", "Lamp"])
def test_the_first_frame_after_sleep_is_delivered(bench, name):
    b = bench("STUABC")
    b.wait(100)
    assert b.flows(name, seconds=0.3)


def test_it_is_delivered_even_if_the_timekeeper_has_gone_meanwhile(bench):
    b = bench()
    b.wait(100)
    b.stop("T")
    assert b.flows(seconds=0.3)


def test_a_sleeping_node_is_ready_and_has_lost_no_time(bench):
    b = bench()
    b.wait(100)
    assert b.time("A")["asleep"]
    assert b["A"].machine.ready
    assert not b["A"].events["time_lost"]


def test_other_traffic_keeps_nobody_awake(bench):
    b = bench()
    for _ in range(10):
        b.inject([(0x555, b"plain", 0)])
        b.wait(1)
    assert b.wait(5) == []


def test_one_sign_of_life_speaks_for_all_senders(bench):
    b = bench()
    b.drive(10, "Door", "Lock", "Lamp")
    assert 5 <= sum(data == b"\x40" for _, data, _ in b.frames) <= 11


@pytest.mark.parametrize("name", ["Door", "Long"])
@pytest.mark.parametrize("answer_is_held_up", [False, True])
def test_what_was_jammed_before_sleep_is_void_after_it(bench, name, answer_is_held_up):
    b = bench()
    secured = b.wire.bus.messages[name]
    b.send(name)
    b.deafen("B", [secured.id])
    b.send(name, seconds=0.001)
    b.inject([(secured.flow_control_id or 0x555, b"\x30\0\0", 0)])
    jammed = [frame for frame in b.frames if frame[0] == secured.id][-len(secured.frames()[:2]) :]
    b.wait(600)
    b.deafen("B", b.time_ids.values() if answer_is_held_up else [])
    assert not b.inject(jammed[:1])
    b.wait(0.26)
    b.deafen("B", [])
    b.wait(0.45)
    assert b.time("B")["in_step"]
    assert not b.inject(jammed[1:])


def test_a_program_can_keep_the_bus_awake(bench):
    b = bench()
    b["A"].run(b["A"].machine.membership.wake)
    b.wait(30)
    assert not b.time("B")["asleep"]
    assert b.wait(2)


def test_programs_can_silence_it_at_once_and_wake_it_again(bench):
    b = bench()
    b.drive(1, "Door")
    for name in "TUABC":
        b[name].run(b[name].machine.membership.sleep)
    b.wait(0.01)
    assert b.wait(5) == []
    for name in "TAB":
        b[name].run(b[name].machine.membership.wake)
    assert b.flows(seconds=0.3)


@pytest.mark.parametrize("name", ["T", "A"])
def test_the_status_follows_an_order_at_once(bench, name):
    b = bench()
    membership = b[name].machine.membership
    for order, asleep in ((membership.sleep, True), (membership.wake, False)):
        order()
        assert b.time(name)["asleep"] is asleep


@pytest.mark.parametrize("tenths", range(36, 72, 2))
def test_the_first_frame_is_delivered_if_the_bus_fell_asleep_while_its_run_changed(bench, tenths):
    b = bench(top=f"key_service.rotate_after_s = {tenths / 10}")
    b.drive(1, "Door")
    b.wait(100)
    assert b.flows("Lamp", seconds=0.3)
    assert b.flows()


@pytest.mark.python_only
def test_a_node_whose_program_waits_for_it_keeps_asking(bench):
    b = bench("TA")
    b.deafen("T", b.time_ids.values())
    b.stop("A")
    b.start("B", seconds=20)
    b.deafen("T", [])
    assert not b["B"].machine.ready
    b["B"].run(b["B"].machine.membership.keep_asking)
    b.wait(0.2)
    assert b["B"].machine.ready
