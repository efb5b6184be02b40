import pytest

from tests.keymgmt.network import Network


@pytest.fixture
def cold(tmp_path):
    return Network(tmp_path)


@pytest.fixture
def net(cold):
    return cold.start(*"ABC").run(0.25)
