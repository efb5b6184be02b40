"""File static keys' counters so that no edit of the vehicle's files makes an old frame fresh again.

A recorded frame is tied to its key's value and its data id, and to nothing else. So a counter is
filed as KEY/DATA_ID/WHAT, where KEY is a fingerprint, whatever the message's name, bus or sync.
"""

from collections.abc import Mapping
from typing import NamedTuple

from dbc.errors import InputError
from dbc.layout import AUTOSAR
from dbc.message import NONE, Secured
from secoc.core.counters import CounterStore

# Alignment and byte order. A counter file names each by its place here.
_FRESHNESS_FORMS = (("left", "big"), ("right", "big"), ("left", "little"), ("right", "little"))


def refuse_rereading(store: CounterStore, subject: str, message: Secured) -> None:
    """A MAC does not show where the payload ends and the freshness begins, or which scheme made that.

    So under another scheme or another split of as many bytes, a recorded frame could read as a new one.
    """
    layout = message.layout
    freshness_bytes = (layout.freshness_full_bits + 7) // 8
    longest = layout.area_bytes + freshness_bytes
    shortest = freshness_bytes if layout.dynamic else longest
    prefix, reading = f"{subject}/read_as/", f"{message.scheme} {freshness_bytes}"
    for name in store.values:
        if name.startswith(prefix) and message.scheme != NONE:
            earlier, least, most = name.removeprefix(prefix).split("/")
            if earlier != reading and shortest <= int(most) and int(least) <= longest:
                raise InputError(
                    f"{message.where}: {message.name} has run under this key and data_id with another "
                    "profile or freshness length, so old frames could pass; change its data_id or its key"
                )
    store.note(f"{prefix}{reading}/{shortest}/{longest}", 1)


def refuse_other_dialect(store: CounterStore, subject: str, message: Secured) -> None:
    """Until a frame has been accepted under a key, an integrator may try one dialect after another."""
    dialect, key = message.layout.dialect, _key_of(subject)
    form = _FRESHNESS_FORMS.index((dialect.freshness_align, dialect.freshness_byte_order))
    settings = {
        key: ("data_id_bytes", dialect.data_id_bytes, AUTOSAR.data_id_bytes),
        subject: ("form", form, 0),
    }
    for scope, (setting, value, usual) in settings.items():
        if store.values.get(f"{scope}/{setting}", usual) == value:
            continue
        counters = (
            name for name in store.values if name.startswith(f"{scope}/") and name.endswith("/received")
        )
        if any(store.values[name] for name in counters):
            raise InputError(
                f"{message.where}: {message.name} has run under this key with another data id width or "
                "freshness format, so old frames could pass; change its key"
            )
        store.note(f"{scope}/{setting}", value)


class PeriodSubjects(NamedTuple):
    """What one bus's period protects, each as KEY/DATA_ID."""

    sync: str
    messages: list[str]
    bits: int  # of the period
    is_keyed: bool = True  # or else the node has yet to get the sync's key, and files nothing


class Periods:
    """How far each bus's multiple-counter period has got.

    It is filed under the sync and under every message, and the highest of them counts. So it starts
    afresh only when every key, or every data id, is new.
    """

    def __init__(self, store: CounterStore, buses: Mapping[str, PeriodSubjects]) -> None:
        self._store, self._buses = store, buses
        self.stored = {bus: self._load(subjects) for bus, subjects in buses.items()}

    def save(self, bus: str, period: int) -> None:
        self._store.save(self.entries(self.stored | {bus: period}))
        self.stored[bus] = period

    def entries(self, periods: Mapping[str, int]) -> dict[str, int]:
        entries: dict[str, int] = {}
        for bus, subjects in self._buses.items():
            for subject in (subjects.sync, *subjects.messages) if subjects.is_keyed else ():
                entries |= {f"{subject}/period": periods[bus], f"{subject}/period_bits": subjects.bits}
        return entries

    def _load(self, subjects: PeriodSubjects) -> int:
        periods = []
        for subject in (subjects.sync, *subjects.messages, *self._former_syncs(subjects)):
            period = self._store.values.get(f"{subject}/period", 0)
            bits = self._store.values.get(f"{subject}/period_bits", subjects.bits)
            # Under the MAC a period is left-aligned, so a change of widths keeps its leading bits.
            periods.append((((period + 1) << subjects.bits) - 1) >> bits)
        return max(periods)

    def _former_syncs(self, subjects: PeriodSubjects) -> list[str]:
        """Version 0.1 filed a period under its sync alone. Find that after the sync has been edited."""
        names = self._store.values
        if f"{subjects.sync}/period" in names or any(name.endswith("/period_bits") for name in names):
            return []
        filed = {name.removesuffix("/period") for name in names if name.endswith("/period")}
        unclaimed = filed - {each.sync for each in self._buses.values()}
        keys = {_key_of(subject) for subject in (subjects.sync, *subjects.messages)}
        if len(keys) > 1:  # the sync has a key of its own, which may have been replaced
            return list(unclaimed)
        return [subject for subject in unclaimed if _key_of(subject) in keys]


def _key_of(subject: str) -> str:
    return subject.rpartition("/")[0]
