"""What securing a PDU costs a processor: published figures, or a host measured by `secoc bench`."""

import math
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from dbc.errors import InputError
from dbc.files import read_text
from dbc.layout import Layout
from dbc.limits import MAX_TOML_BYTES
from dbc.model import Role

PROFILE_FORMAT = 1
BUDGET_PERCENT = 5  # a truck maker's, in Folkemark and Rydberg's study

Curve = Annotated[list[tuple[int, Annotated[float, msgspec.Meta(ge=0)]]], msgspec.Meta(min_length=2)]


class Profile(msgspec.Struct, frozen=True):
    """Each curve gives microseconds of CPU for one operation, by bytes of input."""

    name: str
    origin: Literal["published", "measured"]
    cmac: Curve
    gmac: Curve
    gcm: Curve

    def microseconds(self, algorithm: str, length: int) -> float:
        curve = sorted(getattr(self, algorithm))
        length = max(16 * math.ceil(length / 16), curve[0][0])
        at = next((n for n in range(1, len(curve)) if curve[n][0] >= length), len(curve) - 1)
        (x0, y0), (x1, y1) = curve[at - 1], curve[at]
        return float(y0 + (y1 - y0) * (length - x0) / max(1, x1 - x0))

    def load_percent(self, role: Role) -> float:
        """Of the messages whose rate is known."""
        return sum(
            self.microseconds(m.layout.algorithm, _input_bytes(m.layout)) / (10 * m.cycle_ms)
            for m in role.sends + role.receives
            if m.cycle_ms
        )


class _Saved(msgspec.Struct):
    format: int
    profiles: list[Profile] = []


def read_profiles(path: Path) -> list[Profile]:
    try:
        saved = msgspec.json.decode(read_text(path, MAX_TOML_BYTES), type=_Saved)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a profile from `secoc bench -o`: {error}") from None
    if saved.format != PROFILE_FORMAT:
        raise InputError(
            f"{path}: has format {saved.format}, and this secoc reads {PROFILE_FORMAT}; upgrade secoc"
        )
    return saved.profiles


def offload_percent(software: float, with_hsm: float) -> float | None:
    return 100 * (1 - with_hsm / software) if software else None


def _input_bytes(layout: Layout) -> int:
    if layout.algorithm.encrypts:
        return layout.length
    return 2 + layout.area_bytes + (layout.freshness_full_bits + 7) // 8


def _curve(*microseconds: float, operations: int = 1) -> Curve:
    return [(16 << n, total / operations) for n, total in enumerate(microseconds)]


def _uniform(name: str, curve: Curve) -> Profile:
    return Profile(name, "published", curve, curve, curve)


# Folkemark and Rydberg (Chalmers, 2021), on a TC299. They timed encrypting and decrypting together,
# and CBC, which is the nearest to CMAC.
_AURIX_GCM = _curve(202, 250, 342, 526, 899, 1640, 3130, operations=2)
AURIX = Profile(
    "AURIX TC299, software",
    "published",
    _curve(7.11, 13.1, 25.8, 48.5, 95.5, 189, 376),
    _AURIX_GCM,
    _AURIX_GCM,
)
AURIX_HSM = _uniform(
    "AURIX TC299, with its HSM", _curve(51.8, 53.5, 56.7, 63.6, 77.0, 103, 157, operations=2)
)
# Murvay, Matei, Solomon and Groza: MHz, and cycles a byte of software AES-128
_CORES = {
    "S08": (40, 2689),
    "S12": (80, 1496),
    "RL78": (32, 1064),
    "MPC5606B": (64, 1278),
    "TC1797": (180, 502),
    "RH850 G3K": (80, 963),
    "RH850 G3M": (320, 631),
}
# Noseda and Rüst (ZHAW): milliseconds for SHA-256 of 32 bytes, their nearest to a MAC
_CHIPS = {"Renesas SCE9": 0.08, "OPTIGA Trust M": 39.2, "NXP SE050": 21.4}

PUBLISHED = [
    AURIX,
    AURIX_HSM,
    *(_uniform(name, _curve(16 * cycles / mhz, 32 * cycles / mhz)) for name, (mhz, cycles) in _CORES.items()),
    *(_uniform(name, _curve(1000 * ms, 1000 * ms)) for name, ms in _CHIPS.items()),
]
