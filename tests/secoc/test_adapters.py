"""python-can's drivers, and softcan as one of them."""

import os
import pty
import threading
import time
from contextlib import closing
from unittest.mock import Mock

import can
import pytest

from dbc.model import Bus
from secoc.links import open_link
from tests.support import PATIENCE_S, frame, until


def bus(interface, channel="a", bitrate=500_000, data_bitrate=None, **options):
    return Bus("pt", interface, channel, options, bitrate, data_bitrate, {}, frozenset())


def test_an_slcan_adapter_is_told_both_rates():
    adapter, port = pty.openpty()
    with open(adapter, "rb", buffering=0) as adapter, open(port) as port:
        open_link(bus("slcan", os.ttyname(port.fileno()), 250_000, 5_000_000, sleep_after_open=0)).close()
        assert b"S5\rY5\r" in adapter.read(100)


class TestPcan:
    @pytest.fixture
    def library(self, monkeypatch):
        """PEAK's library, under python-can's real driver."""
        library = Mock()
        library.GetValue.return_value = 0, b"4.2"
        library.Read.return_value = library.ReadFD.return_value = 0x20, None, None  # its queue is empty
        library.Initialize.return_value = library.InitializeFD.return_value = (
            library.SetValue.return_value
        ) = 0
        monkeypatch.setattr("can.interfaces.pcan.pcan.PCANBasic", lambda: library)
        monkeypatch.setattr("can.interfaces.pcan.pcan.HAS_EVENTS", False)
        return library

    @pytest.mark.parametrize("bitrate", [500_000, 200_000, 33_333])
    def test_a_classic_rate_is_the_one_asked_for(self, library, bitrate):
        open_link(bus("pcan", "PCAN_USBBUS1", bitrate)).close()
        registers = library.Initialize.call_args[0][1].value
        assert can.BitTiming.from_registers(8_000_000, *divmod(registers, 256)).bitrate == bitrate

    def test_so_are_both_fd_rates(self, library):
        open_link(bus("pcan", "PCAN_USBBUS1", 500_000, 4_000_000)).close()
        pairs = (pair.split("=") for pair in library.InitializeFD.call_args[0][1].decode().split(", "))
        timing = can.BitTimingFd(**{name: int(value) for name, value in pairs})
        assert timing.nom_bitrate == 500_000
        assert timing.data_bitrate == 4_000_000

    def test_a_rate_that_it_cannot_make_is_refused(self, library):
        with pytest.raises(OSError, match="bit timing"):
            open_link(bus("pcan", "PCAN_USBBUS1", 777_000))


def test_a_driver_that_blocks_makes_a_link_full_and_loses_nothing(monkeypatch):
    unblocked = threading.Event()
    with can.Bus("a", "virtual") as wire, closing(open_link(bus("virtual"))) as link:
        send = type(wire).send
        monkeypatch.setattr(
            type(wire), "send", lambda *call, timeout: (unblocked.wait(PATIENCE_S), send(*call))
        )
        taken = [link.write(n, b"", 0) for n in range(20)]
        assert taken == [True] * 16 + [False] * 4
        assert link.pending(15)
        unblocked.set()
        assert [wire.recv(PATIENCE_S).arbitration_id for _ in range(16)] == list(range(16))
        until(lambda: not link.pending(15))


def test_softcan_gives_the_time_of_sending_and_not_of_reading():
    with (
        can.Bus("a", "softcan") as sender,
        can.Bus("a", "softcan") as witness,
        can.Bus("a", "softcan") as sleeper,
    ):
        moments, witnessed = [time.time()], []
        for number in range(3):
            sender.send(frame(number, b""))
            witnessed.append(witness.recv(PATIENCE_S).timestamp)
            moments.append(time.time())
        stamps = [sleeper.recv(PATIENCE_S).timestamp for _ in range(3)]
    assert stamps == witnessed
    assert all(
        before <= stamp <= after for before, stamp, after in zip(moments, stamps, moments[1:], strict=False)
    )
