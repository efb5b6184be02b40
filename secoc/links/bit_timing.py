"""The options that make a python-can driver run at the bus's bit rates."""

from typing import Any

import can

from dbc.model import Bus

_FD_CLOCK_HZ, _PCAN_CLASSIC_CLOCK_HZ = 80_000_000, 8_000_000
_SAMPLE_POINT, _DATA_SAMPLE_POINT, _CLASSIC_SAMPLE_POINT = 80, 75, 87.5  # percent


def rate_options(bus: Bus) -> dict[str, Any]:
    """Raises ValueError for rates that the adapter cannot make.

    slcan and PCAN ignore `data_bitrate`, and PCAN runs at 500 kbit/s if its list lacks the rate.
    """
    options: dict[str, Any] = {"bitrate": bus.bitrate}
    if bus.fd:
        options |= {"fd": True, "data_bitrate": bus.data_bitrate}
    if bus.interface not in ("slcan", "pcan") or bus.options.keys() & {"nom_brp", "btr"}:
        return options
    if bus.data_bitrate:
        options["timing"] = can.BitTimingFd.from_sample_point(
            _FD_CLOCK_HZ, bus.bitrate, _SAMPLE_POINT, bus.data_bitrate, _DATA_SAMPLE_POINT
        )
    elif bus.interface == "pcan" and bus.bitrate not in _pcan_rates():
        options["timing"] = can.BitTiming.from_sample_point(
            _PCAN_CLASSIC_CLOCK_HZ, bus.bitrate, _CLASSIC_SAMPLE_POINT
        )
    return options


def _pcan_rates() -> set[int]:
    from can.interfaces.pcan.basic import PCAN_BITRATES

    return set(PCAN_BITRATES)
