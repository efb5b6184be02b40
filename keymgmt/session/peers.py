"""The service's conversation with one node: one page at a time, each repeated until it is acknowledged."""

import math
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from dbc.timings import (
    BUSY_CHANNEL_RETRY_S,
    LONGEST_PAGE_RETRY_S,
    LONGEST_PATIENCE_S,
    PAGE_RETRY_S,
    PROBE_SPACING_S,
)
from keymgmt.hsm import Key
from keymgmt.records import Testimony
from keymgmt.session import messages
from keymgmt.session.channels import Channels
from keymgmt.session.derivation import subject_code
from keymgmt.session.messages import NO_AGREEMENT, Inventory, Kind, Order, Reason, ReplyFlags
from keymgmt.session.needs import Need

_REMEMBERED_RUNS = 16


@dataclass
class Page:
    order: Order
    body: bytes
    generation: int
    on_reply: Callable[[bytes], None]


@dataclass
class Session:
    run: bytes
    key: Key
    buffer_bytes: int
    chain: Testimony
    version: str  # of the node's files
    pages: int = 0  # that are acknowledged
    page: Page | None = None  # that is under way
    inventory: Inventory | None = None  # None until it is known whole
    listed: Inventory = field(default_factory=dict)
    unstored: bool = False  # it cannot store all that it holds
    storing: bool = False  # it can, and has not yet
    refused: bool = False  # the latest page
    generation: int = 0
    told_differences: bool = False

    @property
    def room(self) -> int:
        return self.buffer_bytes - messages.PAGE_OVERHEAD


class Peer:
    def __init__(self, name: str, needs: list[Need], channels: Channels) -> None:
        self.name, self._channels = name, channels
        self.set_needs(needs)
        self.session: Session | None = None
        self.answered = 0  # challenges
        self.epoch = 0  # a node that has joined answers a prompt only if this has changed
        self.superseded: deque[bytes] = deque(maxlen=_REMEMBERED_RUNS)
        self.route = self.tries = 0
        self.send_at = self.hello_after = self.proof_after = -math.inf
        self.reviewed = False  # nothing has changed since it was last found to need nothing
        self.testimony: Testimony | None = None  # if it knows of a revocation that the service does not
        self.observing: bool | None = None  # as it has last said
        self._patience_s, self._probe_after = 1.0, -math.inf

    @property
    def responsive(self) -> bool:
        return self.session is not None and (self.session.page is None or self.tries <= 2)

    @property
    def can_store(self) -> bool:
        return self.responsive and self.session is not None and not self.session.unstored

    @property
    def gone(self) -> bool:
        """Whether it has left a page unanswered for more than seven seconds."""
        return self.session is not None and self.session.page is not None and self.tries > 4

    def set_needs(self, needs: list[Need]) -> None:
        self.needs = {subject_code(need.subject): need for need in needs}

    def disagreements(self) -> set[tuple[bytes, bytes]]:
        """Each subject's code and agreement that only its files have, or only the service's."""
        if self.session is None or self.session.inventory is None:
            return set()
        theirs = {(code, item.agreement) for code, item in self.session.inventory.items()}
        ours = {(code, need.agreement) for code, need in self.needs.items()}
        return {(code, agreement) for code, agreement in theirs ^ ours if agreement != NO_AGREEMENT}

    def send(self, route: int, message: bytes) -> None:
        self._channels.send(self.name, route, message)

    def begin(self, session: Session, route: int) -> None:
        old = self.session
        slow = old is not None and not old.pages
        self._patience_s = min(2 * self._patience_s, LONGEST_PATIENCE_S) if slow else 1.0
        restarted = old is not None and old.run != session.run
        if old and restarted:
            self.superseded.append(old.run)
        try:
            self.end(Reason.SUPERSEDED if restarted else None)
        finally:
            self.session, self.route, self.reviewed = session, route, False

    def end(self, reason: Reason | None) -> None:
        session, self.session = self.session, None
        if session is None:
            return
        self.tries, self.send_at = 0, -math.inf
        try:
            if reason:
                body = messages.PAGE.pack(session.pages, 0, Order.STOP) + bytes([reason])
                self.send(self.route, messages.seal(session.key, Kind.PAGE, body))
        finally:
            session.key.destroy()

    def start_page(self, page: Page, now: float) -> None:
        assert self.session
        self.session.page, self.tries, self.send_at = page, 0, now

    def send_empty_page(self, now: float) -> None:
        assert self.session
        self.start_page(Page(Order.KEYS, b"", self.session.generation, lambda _: None), now)

    def probe(self, now: float) -> None:
        """Send an empty page, which shows whether the life that has the session is still running."""
        session = self.session
        if session and session.page is None and not session.unstored and now >= self._probe_after:
            self._probe_after = now + PROBE_SPACING_S
            self.send_empty_page(now)

    def hear_reply(self, route: int, message: bytes) -> bool:
        session = self.session
        if session is None or session.page is None or len(message) < messages.REPLY_OVERHEAD:
            return False
        body = messages.unseal(session.key, message)
        if body is None:
            return False
        number, flags = messages.REPLY.unpack_from(body)
        if number != session.pages:
            return False
        session.refused = bool(flags & ReplyFlags.REFUSED)
        if not session.refused:
            try:
                session.page.on_reply(body[messages.REPLY.size :])
            except struct.error:
                return False
            session.generation = session.page.generation
        tells_mode = flags & (ReplyFlags.OBSERVING | ReplyFlags.ENFORCING)
        self.observing = bool(flags & ReplyFlags.OBSERVING) if tells_mode else None
        session.pages, session.page = number + 1, None
        session.storing = bool(flags & ReplyFlags.STORING) and not session.refused
        session.unstored = bool(flags & (ReplyFlags.UNSTORED | ReplyFlags.REFUSED)) and not session.storing
        self.route = route
        return True

    def repeat(self, now: float) -> float:
        """Send its page, or ask it to join, if that is due. Returns when to look again."""
        session = self.session
        if now < self.send_at:
            return self.send_at
        first_try = session is not None and not self.tries
        if not first_try and self._channels.sending(
            self.name, self._patience_s if session else LONGEST_PATIENCE_S
        ):
            self.send_at = now + BUSY_CHANNEL_RETRY_S
            return self.send_at
        route = self.route + self.tries // 2 if session else self.tries  # twice on one bus, then its others
        self.send_at = now + min(PAGE_RETRY_S * 2 ** min(self.tries, 8), LONGEST_PAGE_RETRY_S)
        self.tries += 1
        if self.gone and self.tries % 2 == 0:  # the session may be that of a second run, which has since died
            self.epoch += 1
            self.send(route, messages.plain(Kind.PROMPT))
        elif session and session.page:
            head = messages.PAGE.pack(session.pages, session.page.generation, session.page.order)
            self.send(route, messages.seal(session.key, Kind.PAGE, head + session.page.body))
        else:
            self.send(route, messages.plain(Kind.PROMPT))
        return self.send_at
