"""Whatever two layouts `check` lets a route join, a payload arrives whole."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbc.config.load import load_vehicle
from dbc.errors import VehicleError
from dbc.frames import padded
from dbc.message import Secured
from secoc_tools.simulation.world import World
from tests.gateway.door_routes import routed_vehicle

CARRIERS = ("inline", "append", "companion", "isotp")
SHAPES = (
    "",
    "header_bytes = 1",
    "header_bytes = 2, dynamic_length = false",
    "dynamic_length = true",
    "dynamic_length = true, header_bytes = 1, area_length_bytes = 2",
    "length_bytes = 3",
    'algorithm = "gcm", mac_bits = 96',
)
LAYOUTS = [(carrier, shape) for carrier in CARRIERS for shape in SHAPES]


def side(layout, length):
    """The DBC's length, and the settings."""
    if layout is None:
        return length, None
    carrier, shape = layout
    tag = "" if "mac_bits" in shape else "mac_bits = 24"
    return length, ", ".join(filter(None, (f'carrier = "{carrier}", freshness_bits = 8', tag, shape)))


def accepted(action, near, far):
    with tempfile.TemporaryDirectory() as folder:
        try:
            vehicle = load_vehicle(routed_vehicle(Path(folder), {"a": near, "b": far}, ("a", "b", action)))
        except VehicleError:
            return None
    return vehicle if all(problem.severity == "warning" for problem in vehicle.problems) else None


def assert_every_payload_arrives(vehicle):
    ((near, far),) = vehicle.routes[0].pairs
    world, arrived = World(vehicle), []
    world.start()
    world.schedule.run(0.3)
    if isinstance(far, Secured):
        world.nodes["On_b"].machine.receivers[far].deliver = lambda _, payload, *rest: arrived.append(payload)
    else:
        world.wires["b"].on_frame = lambda frame: arrived.append(frame[1]) if frame[0] == far.id else None
    for length in near.layout.lengths if isinstance(near, Secured) else [near.length]:
        payload = bytes(range(0xA0, 0xA0 + length))
        world.nodes["Source"].send(
            near, payload if isinstance(near, Secured) else payload.ljust(padded(length), b"\0")
        )
        world.schedule.run(0.02)
        data = arrived.pop()
        if not isinstance(
            far, Secured
        ):  # a plain frame is padded, and where the DBCs agree keeps its inline form
            start = near.layout.header_bytes if near.carrier == "inline" and near.length == far.length else 0
            data = data[start : start + length]
        assert data == payload


@pytest.mark.slow
def test_resign_between_every_pair_of_layouts():
    joined = set()
    for near in LAYOUTS:
        for far in LAYOUTS:
            lengths = [3 + overhead(layout) for layout in (near, far)]
            for near_length, far_length in {tuple(lengths), (max(lengths),) * 2}:
                if vehicle := accepted("resign", side(near, near_length), side(far, far_length)):
                    assert_every_payload_arrives(vehicle)
                    joined.add((near[0], far[0]))
    assert len(joined) == len(CARRIERS) ** 2


def overhead(layout):
    """What an inline PDU adds to the DBC's length."""
    if layout is None or layout[0] != "inline":
        return 0
    header = 2 if "header_bytes = 2" in layout[1] else int("header_bytes" in layout[1])
    return header + (13 if "gcm" in layout[1] else 4)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from(["resign", "forward", "strip", "sign"]),
    st.sampled_from(LAYOUTS),
    st.sampled_from(LAYOUTS),
    st.sampled_from([3, 4, 8, 13, 20]),
    st.booleans(),
)
def test_any_action_at_any_length(action, near, far, payload_bytes, same_dbc_length):
    near, far = None if action == "sign" else near, {"strip": None, "forward": near}.get(action, far)
    lengths = [payload_bytes + overhead(layout) for layout in (near, far)]
    near_length, far_length = [max(lengths)] * 2 if same_dbc_length else lengths
    if vehicle := accepted(action, side(near, near_length), side(far, far_length)):
        assert_every_payload_arrives(vehicle)
