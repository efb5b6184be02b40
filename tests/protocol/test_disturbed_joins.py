"""Joins and rotations in simulated time, beside junk and on a starved CPU."""

import pytest

from dbc.config.load import SAMPLE_TRUCK, load_vehicle
from secoc_tools.simulation.wires import Controller
from secoc_tools.simulation.world import World
from tests.support import cli, cli_json

FIRST_FRAME = bytes.fromhex("1fff000000000000")


def truck_with_junk(node, direction, every_s):
    """Someone begins an ISO-TP transfer on one of the node's key ids, again and again."""
    world = World(load_vehicle(SAMPLE_TRUCK))
    wire = world.wires["body"]
    intruder = Controller(wire, "intruder", None, None)

    def begin_a_transfer():
        intruder.transmit(wire.bus.key_ids[node][direction], FIRST_FRAME, 0)
        world.schedule.at(world.schedule.now + every_s, begin_a_transfer)

    begin_a_transfer()
    return world


@pytest.mark.slow
@pytest.mark.parametrize("direction", [0, 1], ids=["to the service", "to the node"])
@pytest.mark.parametrize("every_s", [0.5, 0.031])
def test_first_frames_delay_no_join_and_no_rotation(direction, every_s):
    world = truck_with_junk("Doors", direction, every_s)
    world.start()
    world.schedule.run(0.7)
    assert world.nodes["Doors"].machine.ready
    world.schedule.run(0.8)
    world.start_traffic(0.1)
    world.service.command(lambda service: service.rotate())
    world.schedule.run(0.7)
    assert world.service.machine.service.pending() == []
    world.schedule.run(3)
    assert world.nodes["Doors"].events["rejected"] == 0


def test_first_frames_do_not_hold_up_the_retry_of_a_lost_grant():
    world = truck_with_junk("Doors", 1, 0.5)
    world.start()
    world.schedule.run(0.09)
    controller = world.nodes["Doors"].controllers["body"]
    controller.loss = 1
    world.schedule.run(0.3)
    controller.heal()
    world.schedule.run(1.3)
    assert world.nodes["Doors"].machine.ready


def starve(world, host, every_s):
    """The host gets the CPU for 10 ms in each `every_s`, and its frames wait meanwhile."""
    run, waiting = host.run, []

    def run_or_wait(*work):
        if world.schedule.now % every_s < 0.01:
            run(*work)
        else:
            waiting.append(work)

    def catch_up():
        while waiting:
            work, *arguments = waiting.pop(0)
            if arguments and isinstance(arguments[-1], float):
                arguments[-1] = world.schedule.now
            run(work, *arguments)
        host.wake()
        world.schedule.at(world.schedule.now + every_s, catch_up)

    host.run = run_or_wait
    world.schedule.at(0.001, catch_up)


@pytest.mark.parametrize("every_s", [0.7, 1.5, 4])
@pytest.mark.parametrize("who", ["node", "service", "both"])
def test_a_join_fits_on_a_starved_cpu(who, every_s):
    world = World(load_vehicle(SAMPLE_TRUCK))
    node = world.nodes["Steering"]
    if who != "service":
        starve(world, node, every_s)
    if who != "node":
        starve(world, world.service, 1.1 * every_s)
    world.service.start()
    node.start()
    while not node.machine.ready:
        assert world.schedule.now < 80 * every_s
        world.schedule.run(0.1)
    assert world.service.events["joined"] <= 5


@pytest.mark.slow
def test_the_hyundai_recovers_from_the_default_faults(corpus, tmp_path):
    cli("plan", corpus / "dbc" / "hyundai_2015_ccan.dbc", "-o", tmp_path)
    assert cli_json("simulate", tmp_path)["violations"] == []
