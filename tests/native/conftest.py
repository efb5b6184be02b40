from contextlib import ExitStack, closing

import pytest

from tests.gateway.layouts import routed
from tests.gateway.planes import NativeGateway


@pytest.fixture
def pumped(native, tmp_path):
    """A gateway on the native plane, under session keys."""
    with ExitStack() as cleanup:

        def open_one(*layout, **options):
            vehicle = routed(tmp_path, *layout, session=True, **options)
            return cleanup.enter_context(closing(NativeGateway(vehicle)))

        yield open_one
