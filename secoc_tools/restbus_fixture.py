"""The `restbus` fixture, which pytest finds wherever secoc is installed."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest


@pytest.fixture
def restbus() -> Iterator[Callable[..., Any]]:
    """Call it as `secoc_tools.restbus.Restbus`. The bench runs until the test ends."""
    from secoc_tools.restbus import Restbus

    benches: list[Restbus] = []

    def start(*arguments: Any, **options: Any) -> Restbus:
        benches.append(running.enter_context(Restbus(*arguments, **options)))
        return benches[-1]

    with ExitStack() as running:
        yield start
        for bench in benches:
            bench.check()
