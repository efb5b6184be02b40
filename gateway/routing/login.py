"""The gateway's own UDS server on one bus, at which a tester logs in with service 0x29."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from gateway.routing.passage import Refusal
from keymgmt.events import Event, Report
from secoc.core.port import Port
from secoc.core.timers import Timers
from secoc.core.uds import AUTHENTICATION, NO_ANSWER_WANTED, POSITIVE, TESTER_PRESENT, Code, IsoTpEnd

SILENCE_S, LONGEST_S = 5.0, 30 * 60.0
_CHALLENGE_S = 30.0  # a tester may have to ask a server or a card for its signature
_ATTEMPTS, _ATTEMPT_SPACING_S = 3, 2.0
_PROMPT_S, _WAIT_S = 0.03, 2.0  # within UDS's usual 50 ms to answer, and 5 s after a "wait"
_LOG_OUT, _CERTIFICATE, _PROOF, _CONFIGURATION = 0x00, 0x01, 0x03, 0x08
_LOGGED_OUT, _PROOF_NEEDED, _LOGGED_IN, _BY_CERTIFICATES = 0x10, 0x11, 0x12, 0x02
_NOTHING = bytes(2)  # a field of no bytes


class Tester(NamedTuple):
    name: str
    role: str
    serial: str

    def __str__(self) -> str:
        return f"{self.name} as {self.role}, serial {self.serial}"


class Claim(NamedTuple):
    certificate: bytes
    challenge: bytes = b""  # with none, only the certificate is examined
    proof: bytes = b""


class Examiner(Protocol):
    def challenge(self) -> bytes: ...

    def examine(self, claim: Claim, then: Callable[[Tester | Refusal], None]) -> None:
        """It calls `then` on the caller's thread, and may do so later."""


class Desk:
    """`tester` is who is logged in on its bus."""

    def __init__(
        self, port: Port, timers: Timers, answer_id: int, examiner: Examiner, report: Report
    ) -> None:
        self._bus, self._clock, self._examiner, self._report = port.bus.name, timers.clock, examiner, report
        self.end = IsoTpEnd(port, timers, answer_id, self._serve)
        self.tester: Tester | None = None
        self.logins = 0
        self.refused: Counter[str] = Counter()
        self._since = self._heard_at = self._challenged_at = self._rested_at = -math.inf
        self._challenged: Claim | None = None
        self._is_examining = self._is_closed = False
        self._expiry, self._reminder = timers.timer(self._expire), timers.timer(self._say_wait)

    def tester_at(self, now: float) -> Tester | None:
        """It does not wait for its timer, which a busy thread may run late."""
        silent_at, too_long_at = self._heard_at + SILENCE_S, self._since + LONGEST_S
        if now >= min(silent_at, too_long_at):
            self.log_out("it fell silent" if silent_at < too_long_at else "its time is up")
        elif self.tester:
            self._expiry.set(min(silent_at, too_long_at))
        return self.tester

    def _expire(self, now: float) -> None:
        self.tester_at(now)

    def keep_alive(self, now: float) -> None:
        if self.tester_at(now):
            self._heard_at = now

    def log_out(self, why: str) -> None:
        tester, self.tester = self.tester, None
        if tester:
            self._report(Event("logged_out", f"{tester}: {why}", bus=self._bus))

    def close(self, why: str) -> None:
        """A verdict that is still to come was reached under the earlier rules, and is of no use."""
        self._is_closed = True
        self._reminder.cancel()
        self.log_out(why)

    def _serve(self, request: bytes, now: float) -> None:
        self.keep_alive(now)
        if not self._is_closed and (answer := self._answer(request, now)):
            self.end.stop_sending()
            self.end.send(answer, now)

    def _answer(self, request: bytes, now: float) -> bytes | None:
        if request[0] not in (AUTHENTICATION, TESTER_PRESENT):
            return Code.SERVICE_NOT_SUPPORTED.answer_to(request)
        if len(request) < 2:
            return Code.WRONG_LENGTH.answer_to(request)
        step = request[0], request[1] & ~NO_ANSWER_WANTED
        if step in ((AUTHENTICATION, _CERTIFICATE), (AUTHENTICATION, _PROOF)):
            take = self._take_certificate if step[1] == _CERTIFICATE else self._take_proof
            code = Code.BUSY if self._is_examining else take(request, now)
            return code.answer_to(request) if code else None
        results = {
            (AUTHENTICATION, _LOG_OUT): [_LOGGED_OUT],
            (AUTHENTICATION, _CONFIGURATION): [_BY_CERTIFICATES],
            (TESTER_PRESENT, 0): [],
        }
        if step not in results:
            return Code.SUB_FUNCTION_NOT_SUPPORTED.answer_to(request)
        if len(request) > 2:
            return Code.WRONG_LENGTH.answer_to(request)
        if step == (AUTHENTICATION, _LOG_OUT):
            self._challenged = None
            self.log_out("it logged out")
        return None if request[1] & NO_ANSWER_WANTED else bytes([step[0] + POSITIVE, step[1], *results[step]])

    def _take_certificate(self, request: bytes, now: float) -> Code | None:
        if (certificate := _first_of_two_fields(request[3:])) is None:
            return Code.WRONG_LENGTH
        if self._rested_at - now > (_ATTEMPTS - 1) * _ATTEMPT_SPACING_S:
            return self._refuse(Refusal(Code.TOO_SOON, "too_soon", "there have been too many attempts"))
        self._rested_at, self._challenged = max(self._rested_at, now) + _ATTEMPT_SPACING_S, None
        return self._examine(Claim(certificate), now)

    def _take_proof(self, request: bytes, now: float) -> Code | None:
        if (proof := _first_of_two_fields(request[2:])) is None:
            return Code.WRONG_LENGTH
        claim, self._challenged = self._challenged, None
        if claim is None or now > self._challenged_at + _CHALLENGE_S:
            return self._refuse(Refusal(Code.WRONG_SEQUENCE, "no_challenge", "no challenge is open"))
        return self._examine(claim._replace(proof=proof), now)

    def _examine(self, claim: Claim, now: float) -> Code | None:
        self._is_examining = True
        self._reminder.set(now + _PROMPT_S)
        self._examiner.examine(claim, partial(self._conclude, claim))
        return None

    def _say_wait(self, now: float) -> None:
        self.end.send(Code.WAIT.answer_to(bytes([AUTHENTICATION])), now)
        self._reminder.set(now + _WAIT_S)

    def _conclude(self, claim: Claim, verdict: Tester | Refusal) -> None:
        if self._is_closed:
            return
        now, head = self._clock(), bytes([AUTHENTICATION + POSITIVE])
        self._is_examining = False
        self._reminder.cancel()
        if isinstance(verdict, Refusal):
            answer = self._refuse(verdict).answer_to(bytes([AUTHENTICATION]))
        elif not claim.challenge:
            challenge = self._examiner.challenge()
            self._challenged, self._challenged_at = claim._replace(challenge=challenge), now
            answer = (
                head
                + bytes([_CERTIFICATE, _PROOF_NEEDED])
                + len(challenge).to_bytes(2)
                + challenge
                + _NOTHING
            )
        else:
            self._log_in(verdict, now)
            answer = head + bytes([_PROOF, _LOGGED_IN]) + _NOTHING
        self.end.send(answer, now)

    def _log_in(self, tester: Tester, now: float) -> None:
        self.log_out("another log-in took its place")
        self.tester, self._since, self._heard_at = tester, now, now
        self._rested_at -= _ATTEMPT_SPACING_S  # only failures count
        self.logins += 1
        self._expiry.set(now + SILENCE_S)
        self._report(Event("logged_in", str(tester), bus=self._bus))

    def _refuse(self, refusal: Refusal) -> Code:
        self.refused[refusal.reason] += 1
        self._report(Event("login_refused", refusal.detail, bus=self._bus, reason=refusal.reason))
        return refusal.code


def _first_of_two_fields(data: bytes) -> bytes | None:
    """Each has a length of 16 bits before it. The second serves options that we do not have."""
    end = 2 + int.from_bytes(data[:2])
    is_whole = len(data) >= end + 2 and len(data) == end + 2 + int.from_bytes(data[end : end + 2])
    return data[2:end] if is_whole else None
