"""Bound how long an update stays open. With no clock to trust, the service counts how long it has run."""

import math

from msgspec.structs import replace

from dbc.timings import UPDATE_STEP_S
from keymgmt.session.issuer import Issuer


class Countdown:
    def __init__(self, issuer: Issuer, limit_s: float, now: float) -> None:
        self._issuer, self._limit_s = issuer, limit_s
        self._schedule(now)

    @property
    def left_s(self) -> float:
        update = self._issuer.update
        return max(self._limit_s - update.age_s, 0) if update else math.inf

    def has_run_out(self, now: float) -> bool:
        if now < self.deadline:
            return False
        if update := self._issuer.update:
            self._issuer.save(
                {}, update=replace(update, age_s=update.age_s + min(UPDATE_STEP_S, self.left_s))
            )
        self._schedule(now)
        return self.left_s == 0

    def _schedule(self, now: float) -> None:
        self.deadline = now + min(UPDATE_STEP_S, self.left_s) if self._issuer.update else math.inf
