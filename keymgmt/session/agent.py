"""A node's side of the key service: it joins in the background, and then does what each page says.

- A page is carried out once, in its order. It is stored before its reply, unless that says otherwise.
- A late answer still counts: a nonce is good until it is answered, and a proof until the next one.
- Once it is authentically superseded or revoked, it stays stopped.
"""

import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Protocol

from dbc.errors import InputError, SecocError, some
from dbc.timings import (
    HELLO_RETRY_S,
    LONGEST_HELLO_RETRY_S,
    LONGEST_PATIENCE_S,
    PROMPT_SPACING_S,
    WELCOME_WAIT_S,
)
from keymgmt.events import Event, Report
from keymgmt.hsm import Key
from keymgmt.session import messages
from keymgmt.session.channels import MAX_REQUEST_BYTES, Channels
from keymgmt.session.derivation import (
    CODE_BYTES,
    data_id_at,
    derive_join_key,
    name_code,
    unknown_message_at,
)
from keymgmt.session.errands import AT_ONCE, Errands
from keymgmt.session.messages import ID_BYTES, NONCE_BYTES, Kind, Order, Reason, ReplyFlags
from keymgmt.session.reports import Reporter
from keymgmt.session.wallet import Wallet
from keymgmt.store import KeyStore

BUFFER_BYTES = MAX_REQUEST_BYTES

_MAX_TRIES = 4  # of the device key on refusals, for one proof

_STOPPED = {
    Reason.REVOKED: "this node is revoked; key it anew with `secoc keys replace` or `secoc enrol`",
    Reason.SUPERSEDED: "another run of this node has joined since; stop that one, then restart this one",
}


class Step(Enum):
    """Of joining. A node that has joined goes on in that session while it joins again."""

    GREETING = auto()  # it repeats its HELLO until a challenge comes
    PROVING = auto()  # it has answered one, and awaits its WELCOME
    RESTING = auto()  # until it is prompted, or its deadline has come
    STOPPED = auto()  # for good


class Owner(Protocol):
    @property
    def version(self) -> str: ...

    @property
    def labels(self) -> Mapping[int, str]:
        """Of the messages in the node's files, by data id."""

    @property
    def observing(self) -> bool: ...

    def converse(self, step: Callable[[], object]) -> object:
        """Take the step as if a message had caused it: not when asleep, and minding that the HSM may fail."""

    def keys_changed(self, now: float) -> None: ...

    def drop_runs(self, now: float) -> None:
        """Of each bus whose time keys are gone."""


@dataclass
class _Join:
    context: bytes
    epoch: bytes
    key: Key
    pages: int = 0  # that it has carried out
    answer: bytes = b""  # to the latest of them
    is_answered: bool = True
    tries: int = 0


class Agent:
    def __init__(
        self,
        node: str,
        store: KeyStore,
        wallet: Wallet,
        owner: Owner,
        *,
        channels: Channels,
        random: Callable[[int], bytes],
        report: Report,
        reporter: Reporter,
        errands: Errands = AT_ONCE,
    ) -> None:
        device = store.device(node)
        if device is None:
            raise InputError(f"{node} has no device key; run `secoc provision` or `secoc enrol`")
        self._node, self._store, self._device, self._wallet, self._owner = node, store, device, wallet, owner
        self._channels, self._random, self._report = channels, random, report
        self.reporter, self._errands = reporter, errands
        self._run = random(ID_BYTES)
        self._join: _Join | None = None  # that the service has welcomed
        self._attempt: _Join | None = None  # of its latest proof
        self._nonce = b""
        self._route = self._hellos = 0
        self._hello_at = self.deadline = -math.inf
        self._patience_s = WELCOME_WAIT_S
        self.step, self.why_stopped = Step.GREETING, ""
        self.misplaced = ""  # why it takes this for another vehicle
        self.service_heard = self.served = False
        self.differences: list[str] = []

    @property
    def joined(self) -> bool:
        return self._join is not None

    def join_again(self) -> None:
        """The service's idea of what the node holds is out of date, so no further page of it may count."""
        for join in filter(None, (self._join, self._attempt)):
            join.key.destroy()
        self._join = self._attempt = None
        if self.step is not Step.STOPPED:
            self.step, self.deadline = Step.GREETING, -math.inf

    @property
    def next_tick(self) -> float:
        return min(self.deadline, self.reporter.deadline if self._join else math.inf)

    def tick(self, now: float) -> None:
        if self._join and now >= self.reporter.deadline:
            self._send_report(self._join, now)
        if now < self.deadline:
            return
        if self.step is Step.PROVING:
            self._patience_s = min(2 * self._patience_s, LONGEST_PATIENCE_S)
        if self._hellos:
            self._route += 1
        self._hello(now)

    def receive(self, route: int, message: bytes, now: float) -> bool:
        """Returns whether the message was of any use."""
        kind = None if self.step is Step.STOPPED else messages.kind_of(message)
        if kind == Kind.PROMPT:
            self._prompted(route, now)
            return True
        if kind == Kind.CHALLENGE and len(message) == 2 + messages.CHALLENGE.size:
            return self._challenge(route, message[2:], now)
        if kind == Kind.RECEIPT and self._join:
            return self.reporter.hear_receipt(self._join.key, message)
        if kind == Kind.STRANGER and self.step is Step.PROVING:
            return self._stranger(message[2:])
        if kind == Kind.REFUSAL and self._attempt and self._attempt.tries < _MAX_TRIES:
            context = self._attempt.context
            unseal = partial(messages.unseal, self._device.mac, message, context)
            body = self._errands.run((message, context), unseal)
            self._attempt.tries += 1
            return self._refusal(body[0], now) if body else False
        if kind == Kind.PAGE and len(message) >= messages.PAGE_OVERHEAD:
            for join in filter(None, (self._attempt, self._join)):
                if body := messages.unseal(join.key, message):
                    return self._page(join, route, body, now)
            # A restarted node's proof makes the service stop its earlier life, under that life's key.
            _, _, order = messages.PAGE.unpack_from(message, 2)
            return self._attempt is not None and order == Order.STOP
        return False

    def _send_report(self, join: _Join, now: float) -> None:
        self.reporter.postpone(now)  # so that an HSM which fails is not asked again at once
        if not self._channels.sending(self._node, WELCOME_WAIT_S):
            self._channels.send(self._node, self._route, self.reporter.due_report(join.key, now))

    def _prompted(self, route: int, now: float) -> None:
        if self.step is Step.PROVING:
            return
        self._route = route
        if now >= self._hello_at + PROMPT_SPACING_S:
            self._hello(now)
        else:  # there may be no other prompt, if an earlier run of this node answers this one
            self.deadline = min(self.deadline, self._hello_at + PROMPT_SPACING_S)

    def _hello(self, now: float) -> None:
        self._nonce = self._nonce or self._random(NONCE_BYTES)
        self.step, self._hello_at = Step.GREETING, now
        jitter = 0.75 + self._random(1)[0] / 1024
        self.deadline = now + jitter * min(HELLO_RETRY_S * 2 ** min(self._hellos, 8), LONGEST_HELLO_RETRY_S)
        self._hellos += 1
        self._channels.send(self._node, self._route, messages.plain(Kind.HELLO, self._nonce))

    def _challenge(self, route: int, body: bytes, now: float) -> bool:
        echo, epoch, cookie = messages.CHALLENGE.unpack(body)
        if echo != self._nonce[:ID_BYTES]:
            return False
        self.service_heard = True
        if self._join and self._join.epoch == epoch and not self._attempt:
            self._rest()  # the prompt was a replay or a forgery
            return True
        context, holdings = self._nonce + epoch + cookie, self._wallet.holdings
        fields = messages.PROOF.pack(
            context,
            self._run,
            BUFFER_BYTES,
            holdings.revocations,
            holdings.head,
            bytes.fromhex(self._owner.version),
        )
        proof, key = self._errands.run(fields, partial(self._prove, fields, context))
        if self._attempt:
            self._attempt.key.destroy()
        self._attempt, self._nonce = _Join(context, epoch, key), b""
        self.step, self.deadline = Step.PROVING, now + self._patience_s
        self._channels.send(self._node, route, proof)
        return True

    def _prove(self, fields: bytes, context: bytes) -> tuple[bytes, Key]:
        proof = messages.seal(self._device.mac, Kind.PROOF, fields)
        return proof, derive_join_key(self._store.session_hsm, self._device.mac, context)

    def _rest(self) -> None:
        self.step, self._nonce, self._hellos = Step.RESTING, b"", 0
        self.deadline, self._patience_s = math.inf, WELCOME_WAIT_S

    def _stranger(self, vehicle_code: bytes) -> bool:
        """Anyone could have sent it, so it changes nothing but what the node says."""
        ours = self._store.contents.vehicle
        if ours and vehicle_code != name_code(ours) and not self.misplaced:
            self.misplaced = (
                f"its store belongs to the vehicle {ours!r}, and the key service to another vehicle"
            )
            self._report(Event("refused", self.misplaced, reason="other_vehicle"))
        return True

    def _refusal(self, reason: int, now: float) -> bool:
        if reason != Reason.STALE_SERVICE:
            return self._stop(reason, now)
        assert self._attempt
        self._attempt.key.destroy()
        self._attempt, self.step, self.deadline = None, Step.RESTING, now + LONGEST_PATIENCE_S
        text = "the key service lacks a revocation that this node has stored; run `secoc keys recover` there"
        self._report(Event("refused", text, reason="stale_service"))
        return True

    def _page(self, join: _Join, route: int, body: bytes, now: float) -> bool:
        number, generation, order = messages.PAGE.unpack_from(body)
        content = body[messages.PAGE.size :]
        if order == Order.STOP:  # whatever its number, since it is sent once, and a reply may be missing
            return bool(content) and self._stop(content[0], now)
        if number == join.pages and (order == Order.WELCOME) == (number == 0):
            try:
                answer = self._carry_out(join, order, content, now)
            except struct.error:
                return False
            if answer is None:
                return False
            join.pages, join.answer = number + 1, answer
            self.served = generation != 0  # until then, the service has more to say
            if self.served:
                self._wallet.set_generation(generation)
            self._owner.keys_changed(now)
        elif number != join.pages - 1:
            return False
        self._route, join.is_answered, was_storing = route, False, self._wallet.storing
        self._wallet.save(self._stored)
        # The reply waits for the write only until the next page, since a revocation may wait behind it.
        if was_storing or not self._wallet.storing:
            self._reply()
        return True

    def _stored(self, error: SecocError | None) -> None:
        if error:
            self._report(Event("store_failed", f"{error}; after a restart this node needs the key service"))
        self._owner.converse(self._reply)

    def _reply(self) -> None:
        join = self._join
        if join is None or join.is_answered:  # the change itself may have made it join again
            return
        join.is_answered = True
        mode = ReplyFlags.OBSERVING if self._owner.observing else ReplyFlags.ENFORCING
        unstored = ReplyFlags.UNSTORED if self._wallet.unstored else 0
        head = messages.REPLY.pack(join.pages - 1, mode | unstored)
        self._channels.send(self._node, self._route, messages.seal(join.key, Kind.REPLY, head + join.answer))

    def _carry_out(self, join: _Join, order: int, body: bytes, now: float) -> bytes | None:
        """The body of the reply, or None if the page is refused."""
        wallet = self._wallet
        if order == Order.WELCOME:
            return self._welcome(join, body, now)
        if order == Order.LIST:
            (skip,) = messages.LIST.unpack(body)
            room = (BUFFER_BYTES - messages.REPLY_OVERHEAD) // messages.ITEM.size
            return b"".join(messages.pack_items(wallet.inventory())[skip : skip + room])
        if order == Order.REVOKE:
            old_head, revocations, head = messages.REVOKE.unpack_from(body)
            if old_head != wallet.holdings.head or revocations <= wallet.holdings.revocations:
                return None
            wallet.revoke(
                revocations,
                head,
                {key_id for (key_id,) in messages.KEY_ID.iter_unpack(body[messages.REVOKE.size :])},
            )
            self._owner.drop_runs(now)
        elif order == Order.KEYS:
            entries = list(messages.unpack_entries(body))
            wallet.take(entries)
            if any(wrapped for _, keys in entries for _, wrapped in keys):
                self._report(Event("keys_received", f"{len(entries)} subjects"))
        elif order == Order.DIFFERENCES:
            labels = self._owner.labels
            names = (
                labels.get(data_id_at(code)) or unknown_message_at(code)
                for (code,) in struct.iter_unpack(f"{CODE_BYTES}s", body)
            )
            self.differences = list(dict.fromkeys(names))
            self._report(Event("mismatch", f"the service's files differ in {some(self.differences, 20)}"))
        else:
            return None
        return b""

    def _welcome(self, join: _Join, body: bytes, now: float) -> bytes | None:
        storage_key, revocations, head = messages.WELCOME.unpack(body)
        if (revocations, head) != (self._wallet.holdings.revocations, self._wallet.holdings.head):
            return None
        if storage_key != self._wallet.holdings.storage_key:
            unwrap = partial(self._store.unwrap_from, self._device, storage_key)
            self._wallet.replace_storage_key(storage_key, self._errands.run(storage_key, unwrap))
            self._owner.drop_runs(now)
        digest = messages.inventory_digest(join.key, self._wallet.inventory())
        if self._join:
            self._join.key.destroy()
        self._join, self._attempt = join, None
        self.differences, self.misplaced = [], ""
        self._rest()
        self._report(Event("joined", f"{revocations} revocations known"))
        return digest

    def _stop(self, reason: int, now: float) -> bool:
        if reason not in _STOPPED:
            return False
        self.step, self.why_stopped, self.deadline = Step.STOPPED, _STOPPED[Reason(reason)], math.inf
        self.join_again()
        self._wallet.erase_all()
        self._owner.drop_runs(now)
        self._owner.keys_changed(now)
        if reason == Reason.REVOKED:
            self._wallet.save_last()  # so that it does not start alone again
        self._report(Event("stopped", self.why_stopped, reason=Reason(reason).name.lower()))
        return True
