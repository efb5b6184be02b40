"""Entropy sources, the health tests of SP 800-90B section 4.4, and conditioning."""

from __future__ import annotations

import hashlib
import math
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path

from dbc.errors import SecocError
from dbc.files import describe
from keymgmt.events import Event, Report
from keymgmt.hsm import KEY_BYTES, Hsm
from keymgmt.plugins import load_plugin

KERNEL = "kernel getrandom (a software generator)"

_STARTUP_SAMPLES = 1024
_WINDOW = 512
_FALSE_ALARM_BITS = 40  # one false alarm in 2^40 samples, the rarest that the standard recommends
_SURPLUS_BITS = 64  # SP 800-90C: so much more entropy goes in than key comes out
_READ_BYTES = 32  # a secure element's usual answer, so that a slow one is not taken for stalled


class EntropySource(ABC):
    """Raw output of a generator. secoc tests it and mixes it with the kernel's."""

    @abstractmethod
    def read(self, count: int) -> bytes:
        """From 1 to `count` bytes. It may block; any exception marks the source as failed."""


class _Reader(EntropySource):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def read(self, count: int) -> bytes:
        return self._read(count)


class _Device(EntropySource):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def read(self, count: int) -> bytes:
        if self._descriptor is None:  # here, since opening may block too
            self._descriptor = os.open(self._path, os.O_RDONLY)
        return os.read(self._descriptor, count)

    def __del__(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def open_sources(names: tuple[str, ...], hsm: Hsm, folder: Path) -> dict[str, EntropySource]:
    """The kernel is not among them: it is always mixed in."""
    sources: dict[str, EntropySource] = {}
    for name in names:
        if "/" in name:
            sources[name] = _Device(folder / name)
        elif name.lower() == "hsm":
            sources["the HSM's generator"] = _Reader(hsm.random)
        elif name.lower() != "kernel":
            sources[name] = load_plugin("secoc.entropy", name, "entropy source", ["kernel", "hsm"])()
    return sources


class HealthTests:
    """The repetition count and adaptive proportion tests, on bytes."""

    def __init__(self, bits_per_byte: float) -> None:
        self.repetition_cutoff = 1 + math.ceil(_FALSE_ALARM_BITS / bits_per_byte)
        self.proportion_cutoff = proportion_cutoff(bits_per_byte, _FALSE_ALARM_BITS)
        self._last, self._repeats = -1, 0
        self._first, self._matches, self._seen = -1, 0, 0

    def check(self, samples: bytes) -> None:
        for sample in samples:
            self._repeats = self._repeats + 1 if sample == self._last else 1
            self._last = sample
            if self._seen % _WINDOW == 0:
                self._first, self._matches = sample, 0
            self._seen += 1
            self._matches += sample == self._first
            if self._repeats >= self.repetition_cutoff:
                raise SecocError("it is stuck (repetition count test)")
            if self._matches >= self.proportion_cutoff:
                raise SecocError("it is biased (adaptive proportion test)")


def proportion_cutoff(bits_per_byte: float, false_alarm_bits: int) -> int:
    """The least count that a healthy window reaches with no more than the false-alarm chance."""
    chance, tail = 2**-bits_per_byte, 0.0
    count = _WINDOW + 1
    while tail <= 2**-false_alarm_bits:
        count -= 1
        tail += math.comb(_WINDOW, count) * chance**count * (1 - chance) ** (_WINDOW - count)
    return count + 1


class Conditioner:
    """Makes key material from the kernel and every healthy source. A failed source stays out."""

    def __init__(
        self, sources: Mapping[str, EntropySource], bits_per_byte: float, stall_s: float, report: Report
    ) -> None:
        self.failures: dict[str, str] = {}
        self._feeds = {name: _Feed(source, bits_per_byte) for name, source in sources.items()}
        self._wanted = math.ceil((8 * KEY_BYTES + _SURPLUS_BITS) / bits_per_byte)
        self._stall_s, self._report = stall_s, report

    @property
    def in_use(self) -> list[str]:
        return [*(name for name in self._feeds if name not in self.failures), KERNEL]

    def material(self) -> bytes:
        digest = hashlib.sha256()
        for name, feed in self._feeds.items():
            if name not in self.failures:
                try:
                    digest.update(feed.take(self._wanted, self._stall_s))
                except SecocError as error:
                    self.failures = self.failures | {name: str(error)}
                    self._report(Event("entropy_failed", f"{name}: {error}"))
        digest.update(os.urandom(32))
        return digest.digest()[:KEY_BYTES]

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.requests.put(0)


class _Feed:
    """Reads on a thread of its own, since a read that blocks cannot be called off."""

    def __init__(self, source: EntropySource, bits_per_byte: float) -> None:
        self.requests: queue.SimpleQueue[int] = queue.SimpleQueue()  # one at a time
        self._answers: queue.SimpleQueue[bytes | str] = queue.SimpleQueue()
        self._tests = HealthTests(bits_per_byte)
        self._discard = _STARTUP_SAMPLES
        threading.Thread(target=self._serve, args=(source,), name="secoc-entropy", daemon=True).start()

    def take(self, count: int, stall_s: float) -> bytes:
        samples, wanted = b"", self._discard + count
        while len(samples) < wanted:
            self.requests.put(min(_READ_BYTES, wanted - len(samples)))
            try:
                answer = self._answers.get(timeout=stall_s)
            except queue.Empty:
                raise SecocError(f"it stalled for {stall_s:g} s") from None
            if isinstance(answer, str):
                raise SecocError(answer)
            self._tests.check(answer)
            samples += answer
        self._discard = 0
        return samples[-count:]

    def _serve(self, source: EntropySource) -> None:
        while count := self.requests.get():
            try:
                self._answers.put(source.read(count) or "it ran dry")
            except Exception as error:
                self._answers.put(describe(error))
