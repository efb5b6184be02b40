"""Keys made ahead in the background, so that a slow generator never holds up a rotation."""

import threading
from collections import deque

from keymgmt.entropy.sources import Conditioner
from keymgmt.events import Event, Report
from keymgmt.hsm import POOL_USE, Hsm, HsmError, Key

_RETRY_S = 0.5


class KeyPool:
    """Refills to `high` whenever it falls below `low`. Each key is handed out once."""

    def __init__(
        self,
        hsm: Hsm,
        conditioner: Conditioner,
        low: int,
        high: int,
        report: Report,
        *,
        stop_on_failure: bool,
    ) -> None:
        self.low, self.high = low, high
        self._hsm, self._conditioner, self._report = hsm, conditioner, report
        self._stop_on_failure = stop_on_failure
        self._keys: deque[Key] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._made_inside = False
        self._thread = threading.Thread(target=self._refill, name="secoc-pool", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def sources(self) -> list[str]:
        return ["key generation inside the HSM"] if self._made_inside else self._conditioner.in_use

    @property
    def failures(self) -> dict[str, str]:
        return self._conditioner.failures

    @property
    def stopped(self) -> bool:
        return self._stop_on_failure and bool(self.failures)

    def take(self, count: int) -> list[Key] | None:
        """All of them or none. Never waits for a source."""
        with self._changed:
            self._changed.notify_all()
            if len(self._keys) < count or self.stopped:
                return None
            return [self._keys.popleft() for _ in range(count)]

    def discard(self) -> None:
        with self._changed:
            while self._keys:
                self._keys.pop().destroy()
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self.discard()
        self._thread.join(timeout=1)  # it may be waiting for a stalled source
        self._conditioner.close()

    def _refill(self) -> None:
        while not (self._closed or self.stopped):
            try:
                key = self._make()
            except HsmError as error:
                self._report(Event("hsm_failed", str(error)))
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, _RETRY_S)
                continue
            with self._changed:
                self._keys.append(key)
                self._changed.notify_all()
                if len(self._keys) >= self.high:
                    self._changed.wait_for(lambda: len(self._keys) < self.low or self._closed)
        self.discard()

    def _make(self) -> Key:
        key = self._hsm.generate(POOL_USE)
        self._made_inside = key is not None
        return key or self._hsm.import_key(self._conditioner.material(), POOL_USE)
