"""A node's side of the key protocol.

- It joins at its start, after three silent periods, and when a service run that it does not know
  prompts it. Until a grant arrives it carries on with the keys that it has.
- A late answer still counts: a nonce is good until it is answered, and a proof until the next one.
  Each join that times out doubles the wait for the next, so a starved CPU gets there too.
- Nothing unauthenticated costs more than one HELLO and one PROOF every half second.
- Once it is authentically superseded or revoked, it drops its keys and stays stopped.
"""

import math
from collections.abc import Callable
from functools import partial

from dbc.errors import InputError, some
from dbc.model import Role
from keymgmt.events import Event, Report
from keymgmt.hsm import WRAPPED_BYTES, HsmError, Key, Use
from keymgmt.session.channels import MAX_BACKOFF_S, MAX_PATIENCE_S, Channels
from keymgmt.session.errands import AT_ONCE, Errands
from keymgmt.session.v1 import protocol
from keymgmt.session.v1.keyring import Keyring
from keymgmt.session.v1.protocol import ID_BYTES, LINK_BYTES, NONCE_BYTES, Kind, Reason, State
from keymgmt.store import KeyStore, Pair

_FIRST_WAIT_S = 0.15
_GRANT_WAIT_S = 1.0
_PROMPT_SPACING_S = 0.5
_MAX_TRIES = 4  # of the device key on answers, in one attempt

_STOPPED = {
    Reason.REVOKED: "this node is revoked; key it anew with `secoc keys replace` or `secoc enrol`",
    Reason.SUPERSEDED: "another run of this node has joined since; stop that one, then restart this one",
}


def open_grant(store: KeyStore, device: Pair, body: bytes, groups: int) -> tuple[Pair, State] | None:
    """The link keys and the state in an authentic GRANT."""
    state = protocol.unpack_state(body[LINK_BYTES:], groups)
    if state is None:
        return None
    wrap: Key = store.unwrap_from(device, body[:WRAPPED_BYTES])
    try:
        return Pair(wrap.unwrap(body[WRAPPED_BYTES:LINK_BYTES], Use.MAC), wrap), state
    except HsmError:
        wrap.destroy()
        raise


class Agent:
    def __init__(
        self,
        role: Role,
        store: KeyStore,
        keyring: Keyring,
        period_s: float,
        channels: Channels,
        random: Callable[[int], bytes],
        report: Report,
        *,
        errands: Errands = AT_ONCE,
    ) -> None:
        self._errands = errands
        device = store.device(role.name)
        if device is None:
            raise InputError(f"{role.name} has no device key; run `secoc provision` or `secoc enrol`")
        self._role, self._groups, self._store, self._device = role, role.groups, store, device
        self._keyring, self._channels, self._random, self._report = keyring, channels, random, report
        self._digest = protocol.configuration_digest(role)
        self._silence_s = (protocol.SILENT_PERIODS + 0.2) * period_s
        self._link: Pair | None = None
        self._route = 0
        self._hello_at = -math.inf
        self.stopped = False
        self.start_over()

    def start_over(self) -> None:
        """Begin a new run, which trusts nothing that an earlier one held."""
        self._forget()
        self._run = self._random(ID_BYTES)
        self._needs_grant, self._prompted = True, False
        self._attempts = self._tries = 0
        self._patience_s = _GRANT_WAIT_S
        self._nonce = self._context = b""
        self.cause = "no answer from the key service; is `secoc keyserver` or `secoc gateway` running?"
        self.refused = False
        self.deadline = math.inf if self.stopped else -math.inf
        self._heard_at, self._awaits_first_sync = -math.inf, False

    def tick(self, now: float) -> None:
        if now < self.deadline:
            return
        if not (self._needs_grant or self._prompted):
            self._needs_grant = True
            self._report(Event("service_silent", "no valid sync for three periods; joining again"))
        if self._awaits_grant or self._awaits_first_sync:
            self._patience_s = min(2 * self._patience_s, MAX_PATIENCE_S)
        self._awaits_first_sync = False
        if self._attempts:
            self._route += 1
        self._hello(now)

    def receive(self, route: int, message: bytes, now: float) -> bool:
        """Returns whether the message was of any use."""
        kind = None if self.stopped else protocol.kind_of(message)
        if kind == Kind.PROMPT:
            return self._prompt(route, now)
        if kind == Kind.CHALLENGE:
            return self._challenge(route, message[2:], now)
        if kind in (Kind.GRANT, Kind.REFUSAL) and self._context and self._tries < _MAX_TRIES:
            answer = partial(self._open_answer, message, self._context)
            body, grant = self._errands.run((message, self._context), answer)
            self._tries += 1
            if grant:
                return self._grant(route, *grant, now)
            if body and kind == Kind.REFUSAL:
                return self._refusal(body, now)
        elif kind in (Kind.KEYS, Kind.STOP) and self._link:
            body = protocol.unseal(self._link.mac, message)
            if body:
                return self._keys(route, body) if kind == Kind.KEYS else self._stop(body[0])
        return False

    def sync(self, frame: bytes, now: float) -> bool:
        found = self._keyring.follow(frame)
        if found is None:
            return False
        run, (generation, forward) = self._keyring.runs[-1], found
        self.in_step = True
        if forward and generation <= run.issued:
            self._heard_at = now
            if not (self._needs_grant or self._prompted):
                self._patience_s, self._awaits_first_sync = _GRANT_WAIT_S, False
                self.deadline = now + self._silence_s
        return True

    @property
    def _awaits_grant(self) -> bool:
        """Whether its last message was a proof."""
        return bool(self._context) and not self._nonce

    def _hello(self, now: float) -> None:
        self._nonce = self._nonce or self._random(NONCE_BYTES)
        self._hello_at = now
        self._wait(_FIRST_WAIT_S, now)
        self._attempts += 1
        self._channels.send(self._role.name, self._route, protocol.plain(Kind.HELLO, self._nonce))

    def _wait(self, least_s: float, now: float) -> None:
        jitter = 0.75 + self._random(1)[0] / 1024
        backoff = min(_FIRST_WAIT_S * 2 ** min(self._attempts, 8), MAX_BACKOFF_S)
        self.deadline = now + max(least_s, backoff * jitter)

    def _prompt(self, route: int, now: float) -> bool:
        if self._awaits_grant or now < self._hello_at + _PROMPT_SPACING_S:
            return False
        self._prompted, self._route = True, route
        self._hello(now)
        return True

    def _challenge(self, route: int, body: bytes, now: float) -> bool:
        if len(body) != protocol.CHALLENGE.size:
            return False
        echo, run_id, cookie = protocol.CHALLENGE.unpack(body)
        if echo != self._nonce[:ID_BYTES] or not self._keyring.accepts(run_id):
            return False
        run = self._keyring.newest
        if not self._needs_grant and run and run.id == run_id:  # the prompt was a replay or a forgery
            self._rest()
            return True
        context = self._nonce + run_id + cookie
        seal = partial(protocol.seal, self._device.mac, Kind.PROOF, context + self._run + self._digest)
        proof = self._errands.run(context, seal)
        self._context, self._nonce, self._tries = context, b"", 0
        self._wait(self._patience_s, now)
        self.cause = (
            "the key service answers but grants nothing; frames are being lost, it is another vehicle's, "
            "its device key for this node differs, or its pool is empty (see `secoc keys status`)"
        )
        self._channels.send(self._role.name, route, proof)
        return True

    def _open_answer(self, message: bytes, context: bytes) -> tuple[bytes | None, tuple[Pair, State] | None]:
        """Its body if it is authentic, and what it grants."""
        body = protocol.unseal(self._device.mac, message, context)
        if body and protocol.kind_of(message) == Kind.GRANT:
            return body, open_grant(self._store, self._device, body, len(self._groups))
        return body, None

    def _grant(self, route: int, link: Pair, state: State, now: float) -> bool:
        try:
            self._keyring.apply(self._context[NONCE_BYTES:-ID_BYTES], state, self._groups, link.wrap)
        except HsmError:
            link.destroy()
            raise
        if self._link:
            self._link.destroy()
        self._link, self._route = link, route
        self._heard_at, self._awaits_first_sync = now, True
        self._needs_grant = self.refused = False
        self._rest()
        self._report(Event("joined", f"generation {state.issued}, period {state.period}"))
        self._acknowledge(link, route)
        return True

    def _rest(self) -> None:
        self._nonce = self._context = b""
        self._attempts, self._prompted = 0, False
        extra_s = self._patience_s - _GRANT_WAIT_S
        self.deadline = self._heard_at + self._silence_s + extra_s

    def _keys(self, route: int, body: bytes) -> bool:
        state = protocol.unpack_state(body, len(self._groups))
        if state is None:
            return False
        assert self._link
        run = self._keyring.runs[-1]
        news = state.issued > run.issued
        self._keyring.apply(run.id, state, self._groups, self._link.wrap)
        if news:
            self._report(Event("keys_received", f"generation {state.issued}"))
        self._acknowledge(self._link, route)
        return True

    def _acknowledge(self, link: Pair, route: int) -> None:
        body = protocol.ACK.pack(self._keyring.runs[-1].issued, self._keyring.holding_over)
        self._channels.send(self._role.name, route, protocol.seal(link.mac, Kind.ACK, body))

    def _refusal(self, body: bytes, now: float) -> bool:
        if body[0] != Reason.MISMATCH:
            return self._stop(body[0])
        theirs = set(body[1:].decode(errors="replace").splitlines())
        ours = set(protocol.listing_text(self._role).decode().splitlines())
        names = sorted({line.rpartition(" ")[0] for line in ours ^ theirs})
        self.cause = (
            f"the service's configuration differs in {some(names, 20)}; "
            "give both the same vehicle.toml and DBCs, and restart them"
        )
        self.refused, self._patience_s = True, _GRANT_WAIT_S
        self._nonce = self._context = b""
        self.deadline = now + MAX_BACKOFF_S
        self._report(Event("refused", self.cause, reason="mismatch"))
        return True

    def _stop(self, reason: int) -> bool:
        if reason not in _STOPPED:
            return False
        self._forget()
        self.stopped, self.deadline, self.cause = True, math.inf, _STOPPED[Reason(reason)]
        self._report(Event("stopped", self.cause, reason=Reason(reason).name.lower()))
        return True

    def _forget(self) -> None:
        if self._link:
            self._link.destroy()
        self._link = None
        self.in_step = False  # whether a sync has confirmed the granted period
        self._keyring.clear()
