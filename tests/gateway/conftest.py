from contextlib import ExitStack, closing

import pytest

from tests.gateway.diagnosed import FD, Workshop, write_diagnosed
from tests.gateway.planes import Gateway, NativeGateway


@pytest.fixture
def open_gateway(plane):
    kind = NativeGateway if plane == "native" else Gateway
    with ExitStack() as cleanup:
        yield lambda *arguments: cleanup.enter_context(closing(kind(*arguments)))


@pytest.fixture
def shop(tmp_path, open_gateway):
    def make(bits=11, tester_fd=False, ecu_fd=False, **files):
        path = write_diagnosed(tmp_path, bits, FD * tester_fd, FD * ecu_fd, **files)
        return Workshop(path, open_gateway, bits, tester_fd, ecu_fd)

    return make


@pytest.fixture
def w(shop):
    made = shop()
    made.drive()
    return made


@pytest.fixture
def with_wifi(shop, tmp_path):
    (tmp_path / "wifi.dbc").write_text("BO_ 1 Hello: 1 Modem\n")
    route = '[[routes]]\nfrom = "wifi"\nto = "chassis"\naction = "diagnose"\nnodes = ["Brake"]'
    made = shop(more=f'{route}\n[buses.wifi]\ndbc = "wifi.dbc"')
    made.drive()
    return made
