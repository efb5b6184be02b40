"""What the key service knows of one node, and when it next writes to it."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from dbc.message import Group
from dbc.model import Role
from keymgmt.session.channels import MAX_PATIENCE_S, Channels
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.protocol import MIN_PERIOD_S, Kind, Reason
from keymgmt.store import Pair

_FIRST_RETRY_S = 0.5
_MAX_RETRY_S = 4.0
_FIRST_PATIENCE_S = 1.0
_REMEMBERED_RUNS = 16


@dataclass
class Session:
    run: bytes
    link: Pair
    not_before: dict[Group, int]  # keys that an earlier run may have sent under are withheld
    context: bytes | None  # set while the grant waits for its sync
    acknowledged: int = 0
    holding_over: bool = True
    late: bool = False  # it missed a switch-over, so the next one does not wait for it


class Peer:
    def __init__(self, role: Role, channels: Channels) -> None:
        self.role, self.groups, self._channels = role, role.groups, channels
        self.digest = protocol.configuration_digest(role)
        self.session: Session | None = None
        self.answered = 0  # challenges
        self.superseded: deque[bytes] = deque(maxlen=_REMEMBERED_RUNS)
        self.route = self.tries = 0
        self.push_at = self.hello_after = self.proof_after = -math.inf
        self._patience_s = _FIRST_PATIENCE_S  # with a transfer that the node is slow to take

    def send(self, route: int, message: bytes) -> None:
        self._channels.send(self.role.name, route, message)

    def begin(self, session: Session) -> None:
        old, self.session = self.session, session
        if old and old.run != session.run:
            self.superseded.append(old.run)
        if old and not old.acknowledged:  # the last grant did not get through in time
            self._patience_s = min(2 * self._patience_s, MAX_PATIENCE_S)
        else:
            self._patience_s = _FIRST_PATIENCE_S

    def dismiss(self, session: Session, route: int, reason: Reason | None) -> None:
        try:
            if reason:
                self.send(route, protocol.seal(session.link.mac, Kind.STOP, bytes([reason])))
        finally:
            session.link.destroy()

    def prompt(self, now: float) -> float:
        """Ask it to join, if that is due. Returns when to look again."""
        if self._take_turn(MAX_PATIENCE_S, now):  # a prompt must not cut off the challenge to a slow node
            self.send(self.tries, protocol.plain(Kind.PROMPT))
        return self.push_at

    def push(self, make_message: Callable[[], bytes], now: float) -> float:
        """Send it keys, if that is due. Returns when to look again."""
        route = self.route + self.tries // 2  # a second try on the same bus, then its other buses
        if self._take_turn(self._patience_s, now):
            self.send(route, make_message())
        return self.push_at

    def _take_turn(self, patience_s: float, now: float) -> bool:
        if now < self.push_at:
            return False
        if self._channels.sending(self.role.name, patience_s):
            self.push_at = now + MIN_PERIOD_S
            return False
        self.push_at = now + min(_FIRST_RETRY_S * 2 ** min(self.tries, 8), _MAX_RETRY_S)
        self.tries += 1
        return True
