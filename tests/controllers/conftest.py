import os

import pytest

from tests.conftest import missing
from tests.controllers.hardware import Slcan, interrupts_on_cpu, pace, shell


@pytest.fixture(autouse=True, scope="session")
def guest():
    if not os.environ.get("SECOC_IN_GUEST"):
        missing("a guest of its own, since it changes the whole system; run `make test-controllers`")


@pytest.fixture
def controllers():
    """can0 and can1 share one bus, and can2 and can3 another."""
    shell("modprobe kvaser_pci")
    for name in ("can0", "can1", "can2", "can3"):
        shell(f"ip link set dev {name} down")
        shell(f"ip link set dev {name} type can bitrate 500000 restart-ms 100")
        shell(f"ip link set dev {name} txqueuelen 16 up")
        shell(f"tc qdisc delete dev {name} root || true")  # or an earlier test's open plug would stay
        pace(name)
        interrupts_on_cpu(name, 0)  # QEMU's bus takes no time, so a receiver on another CPU would overrun


@pytest.fixture
def slcan():
    adapter = Slcan()
    yield adapter
    adapter.close()
