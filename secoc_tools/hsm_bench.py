"""Time a back end's operations."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from dbc.planner.cpu import Profile
from keymgmt.hsm import KEY_BYTES, Hsm, HsmError, Use

SIZES = (16, 32, 64, 128, 256, 512, 1024)
_ROUNDS = 9


def measure(hsm: Hsm, seconds: float) -> list[dict[str, Any]]:
    """For each operation and size, the median and interquartile spread of one call, over `seconds`."""
    return [
        {"operation": name, "bytes": size} | _time(work, size, seconds)
        for name, size, work in _operations(hsm)
    ]


def profile(name: str, rows: list[dict[str, Any]]) -> Profile:
    curves = (
        [(r["bytes"], r["median_us"]) for r in rows if r["operation"] == op] for op in ("cmac", "gmac", "gcm")
    )
    return Profile(name, "measured", *curves)


def _operations(hsm: Hsm) -> Iterator[tuple[str, int, Callable[[], object]]]:
    material, nonce = os.urandom(KEY_BYTES), bytes(12)  # a throw-away key, so the nonce may repeat
    mac, aead, kek = (hsm.import_key(material, use) for use in (Use.MAC, Use.AEAD, Use.WRAP))

    def set_up(use: Use) -> None:
        key = hsm.import_key(material, use)
        if use is Use.MAC:
            key.cmac(b"")
        else:
            key.encrypt(nonce, b"", b"")
        key.destroy()

    yield "cmac set-up", 0, lambda: set_up(Use.MAC)
    yield "gcm set-up", 0, lambda: set_up(Use.AEAD)
    for name in ("cmac", "gmac", "gcm"):
        for data in map(bytes, SIZES):
            calls: dict[str, Any] = {
                "cmac": (mac.cmac, data),
                "gmac": (aead.encrypt, nonce, data, b""),
                "gcm": (aead.encrypt, nonce, b"", data),
            }
            yield name, len(data), partial(*calls[name])
    wrapped = kek.wrap(mac)
    yield "wrap", KEY_BYTES, lambda: kek.wrap(mac)
    yield "unwrap", KEY_BYTES, lambda: kek.unwrap(wrapped, Use.MAC).destroy()
    try:
        hsm.random(32)
        yield "random", 32, lambda: hsm.random(32)
    except HsmError:
        yield "random (kernel)", 32, lambda: os.urandom(32)


def _time(work: Callable[[], object], size: int, seconds: float) -> dict[str, float]:
    def lap(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls

    work()
    calls = max(1, int(seconds / _ROUNDS / lap(3)))
    low, median, high = statistics.quantiles([1e6 * lap(calls) for _ in range(_ROUNDS)])
    return {
        "median_us": round(median, 3),
        "spread_us": round(high - low, 3),
        "mb_per_s": round(size / median, 2),
    }
