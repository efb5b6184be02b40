from contextlib import ExitStack

import can
import pytest


@pytest.fixture
def open_bus(spawn):
    """A raw softcan bus, or with a vehicle and a node a secured one."""
    spawn("bus").expect("listening")
    with ExitStack() as stack:

        def open_one(channel, vehicle=None, node=None):
            options = (
                {"interface": "secoc", "vehicle": vehicle, "node": node} if node else {"interface": "softcan"}
            )
            return stack.enter_context(can.Bus(channel=channel, **options))

        yield open_one
