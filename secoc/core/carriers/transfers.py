"""What the senders of `isotp` and `j1939` share: a payload waits its turn, and may fail much later."""

from abc import abstractmethod

from secoc.core.carriers.ends import Done, Sender, unheeded
from secoc.core.freshness import SendError
from secoc.core.parcels import Parcel

QUEUED_PDUS = 16

_WHY = {
    "queue_full": "earlier transfers are still under way; send less often",
    "no_flow_control": "the receiver did not take the transfer; is it running?",
    "too_old": "it had to wait for earlier transfers, and a newer payload has come",
}


class TransferSender(Sender):
    def carry_now(
        self, can_id: int, payload: bytes, flags: int, now: float, done: Done = unheeded
    ) -> str | None:
        refusals: list[SendError] = []
        drops: list[str] = []

        def make_pdu() -> bytes | None:
            try:
                return self.pdu(payload, can_id)
            except SendError as error:
                refusals.append(error)
                done(error)
                return None

        def on_end(reason: str | None) -> None:
            if reason in ("no_flow_control", "too_old"):
                done(self._refusal(reason, _WHY[reason]))
            elif dropped := self._handed_over(reason, done):
                drops.append(dropped)

        if not self._queue(Parcel(can_id, make_pdu, on_end, now), now):
            raise self._refusal("queue_full", _WHY["queue_full"])
        if refusals:
            raise refusals[0]
        return next(iter(drops), None)

    def pdu(self, payload: bytes, can_id: int) -> bytes:
        sealed = self._seal(payload, can_id, self._clock())
        assert sealed  # a transfer has no observe mode
        return self.codec.header(payload) + b"".join(sealed)

    @abstractmethod
    def _queue(self, parcel: Parcel, now: float) -> bool:
        """False if there is no room."""
