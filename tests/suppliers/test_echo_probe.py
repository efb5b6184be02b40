"""How the bench learns what an ECU's echo means."""

from contextlib import nullcontext
from itertools import count

import pytest

from dbc.config.load import load_vehicle
from secoc_tools.ecu_test.probes import CannotTellError, EchoProbe
from tests.support import STATIC, message, write_vehicle

PAYLOADS = [bytes([value, 0, 0, 0]) for value in (1, 2, 3)]


@pytest.mark.parametrize(
    ("missed", "rounds", "learns"),
    [((), 2, True), ((4,), 3, True), (range(1, 99), 2, False), (range(0, 99, 3), 6, False)],
    ids=["every frame", "a hiccup", "only the first", "never one of the values"],
)
def test_a_hiccup_costs_another_round_and_a_fault_does_not_pass(tmp_path, missed, rounds, learns):
    dbc = message() + message("Echo", 0x200, sender="B", receivers="A")
    messages = (
        load_vehicle(write_vehicle(tmp_path, STATIC + "messages.Door.data_id = 1", dbc)).buses["pt"].messages
    )
    door, echo = messages["Door"], messages["Echo"]
    probe = EchoProbe(door, door.definition.signals["Value"], echo, echo.definition.signals["Value"])
    lessons = count()

    def teach(payload, shows):
        if next(lessons) not in missed:
            probe.hear(payload)
        return shows()

    with nullcontext() if learns else pytest.raises(CannotTellError, match="does not follow"):
        probe.learn(PAYLOADS, teach)
    assert next(lessons) == rounds * len(PAYLOADS)
