"""An update that moves key channels and time ids, and a revocation that concerns only one bus."""

import pytest

from dbc.config.load import load_vehicle
from secoc_tools.simulation.world import World
from tests.protocol.bench import Bench
from tests.support import cli, cli_json, message

DBC = (
    "BU_: A B T\n"
    + message("Door", 0x100, sender="A", receivers="B")
    + "".join(message(f"Lamp{n}", 0x140 + 2 * n, sender="T", receivers="B") for n in range(2))
)


def plan(folder, dbc, name, *options):
    (folder / f"{name}.dbc").write_text(dbc)
    cli("plan", f"pt={folder / f'{name}.dbc'}", "-o", folder / name, *options)
    return load_vehicle(folder / name)


class Update(Bench):
    """Its next version has a new message, Horn, on the id that `take` picks."""

    def __init__(self, folder, core, take, *options):
        self._first = plan(folder, DBC, "pt")
        self.taken = take(self._first.buses["pt"])
        later = DBC + message("Horn", self.taken, sender="A", receivers="B")
        self.next = plan(folder, later, "next", "--from", folder / "pt", *options)
        super().__init__(folder, "STAB", make_host=core)
        self.world.next_version = self.next

    def files(self, *_):
        return self._first

    def update(self, name):
        self.world.update(self[name], updated=True)
        self.wait(3)

    def horn_sounds(self):
        horn, before = self.next.buses["pt"].messages["Horn"], self.world.observer.delivered
        if horn in getattr(self["A"].machine, "blockade", ()):
            return False
        for _ in range(2):
            self["A"].send(horn, b"toot")
        self.wait(0.1)
        return self.world.observer.delivered > before


TAKEN = {
    "timekeeper": lambda bus: bus.time_ids["pt", "T"],
    "node": lambda bus: bus.time_ids["pt", "B"],
    "service": lambda bus: bus.key_sync_id,
    "to the service": lambda bus: bus.key_ids["B"][0],
    "from the service": lambda bus: bus.key_ids["B"][1],
}


@pytest.mark.parametrize("order", ["STAB", "SBAT"])
@pytest.mark.parametrize("taken", TAKEN)
def test_the_old_id_serves_until_the_update_is_finished(tmp_path, core, taken, order):
    b = Update(tmp_path, core, TAKEN[taken])
    for name in order:
        b.update(name)
        b.restart("B", seconds=3)
        assert (b.drive(1, "Door", "Lamp0"), set(b.status("S")["nodes"].values())) == (0, {"joined"})
        assert set(b.status("S")["update"]["outdated"]) == set(order[order.index(name) + 1 :])
    assert not b.horn_sounds()
    b.world.finish_update(force=False)
    assert b.drive(3, "Door", "Lamp0") == 0
    assert b.horn_sounds()
    start = len(b.frames)
    b.restart("STAB", seconds=3)
    b.rotate()
    assert b.drive(3, "Door", "Lamp0") == 0
    assert (b.taken in [can_id for can_id, *_ in b.frames[start:]], b.status("S")["pending"]) == (False, [])
    assert b.world.observer.violations == []


def test_frames_in_quick_succession_are_blocked_too(tmp_path, core):
    b = Update(tmp_path, core, TAKEN["node"], "--bitrate", 500_000, "--fd", "--data-bitrate", 2_000_000)
    for name in "STAB":
        b.update(name)
    assert all(b.flows(seconds=0.002) for _ in range(5)) and not b.horn_sounds()
    b.world.finish_update(force=False)
    assert b.drive(10, "Door") == 0
    assert all(b.flows(seconds=0.002) for _ in range(5)) and b.horn_sounds()


@pytest.mark.python_only
def test_diff_says_so(tmp_path, core):
    Update(tmp_path, core, TAKEN["timekeeper"], "--except", "Horn")
    result = cli_json("diff", tmp_path / "pt", tmp_path / "next")
    assert (result["blocked"], result["moved"], result["down"]) == (
        ["pt/Horn"],
        ["the time id of T on pt"],
        [],
    )
    assert result["order"][0] == "KeyService"
    file = tmp_path / "next" / "vehicle.toml"
    file.write_text("".join(line for line in file.read_text().splitlines(True) if "former_time" not in line))
    assert "warning: the time id of T on pt moves" in cli("diff", tmp_path / "pt", file).stdout


@pytest.mark.parametrize("timekeepers", ["[]", '["C"]'], ids=["the service", "an ECU"])
def test_a_revocation_costs_another_bus_no_frame(tmp_path, core, timekeepers):
    (tmp_path / "a.dbc").write_text(message("Door", sender="A", receivers="B"))
    (tmp_path / "b.dbc").write_text(message("Lamp", sender="C", receivers="D"))
    (tmp_path / "vehicle.toml").write_text(
        'format = 3\nkey_service.node = "S"\n[buses.a]\ndbc = "a.dbc"\nmessages.Door = {}\n'
        f'[buses.b]\ndbc = "b.dbc"\nmessages.Lamp = {{}}\ntimekeepers = {timekeepers}\n'
    )
    world = World(load_vehicle(tmp_path), make_host=core)
    world.start()
    world.schedule.run(2)
    world.service.hardware.keys.revoke("B")
    world.service.command(lambda station: station.expel("B"))
    for _ in range(100):
        world.send(world.vehicle.buses["b"].messages["Lamp"])
        world.schedule.run(0.01)
    assert (world.observer.delivered, world.nodes["D"].hardware.keys.holdings.revocations) == (100, 1)
