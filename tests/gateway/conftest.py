from contextlib import ExitStack, closing

import pytest

from tests.gateway.planes import Gateway, NativeGateway


@pytest.fixture
def open_gateway(plane):
    kind = NativeGateway if plane == "native" else Gateway
    with ExitStack() as cleanup:
        yield lambda *arguments: cleanup.enter_context(closing(kind(*arguments)))
