"""The key service. Nodes need it only when their keys change, and for GMAC and GCM keys at each start."""

import math
from collections.abc import Callable
from contextlib import suppress

from dbc.errors import InputError, SecocError, some
from dbc.model import SERVICE, Vehicle
from dbc.timings import STORE_RETRY_S, STORING_POLL_S
from keymgmt.events import Event, Report
from keymgmt.hsm import HsmError
from keymgmt.records import Testimony
from keymgmt.session import messages
from keymgmt.session.admission import Admission
from keymgmt.session.changes import Changes
from keymgmt.session.channels import Channels
from keymgmt.session.countdown import Countdown
from keymgmt.session.derivation import moves_subject
from keymgmt.session.issuer import Draw, Issuer
from keymgmt.session.messages import Kind, Order, Reason
from keymgmt.session.needs import Files
from keymgmt.session.pages import Pages
from keymgmt.session.peers import Peer
from keymgmt.session.report_desk import ReportDesk
from keymgmt.session.reports import has_report_length
from keymgmt.session.static_keys import static_status
from keymgmt.session.status import KeyStatus, UpdateStatus
from keymgmt.store import KeyStore


class Service:
    """Call `tick` at `deadline`. While the vehicle sleeps, it only answers."""

    def __init__(
        self,
        vehicle: Vehicle,
        store: KeyStore,
        *,
        draw: Draw,
        channels: Channels,
        random: Callable[[int], bytes],
        report: Report,
        now: float,
    ) -> None:
        self._store, self._report = store, report
        self.issuer = Issuer(store, Files(vehicle), draw, random)
        self.peers = {node: Peer(node, each, channels) for node, each in self.issuer.needs.by_node.items()}
        self._in_files = self.issuer.needs.files.by_node.keys()  # the other peers are in earlier ones only
        self._reachable = {node for bus in vehicle.buses.values() for node in bus.key_ids}
        self._fitted = set(filter(vehicle.fitted, self.peers))
        self._observers = {name for name, role in vehicle.roles.items() if role.observes_any}
        self._moves = moves_subject(vehicle)
        self.changes = Changes(self.issuer, self.peers, self._fitted, report, now)
        self._admission = Admission(store, random, report)
        self._desk = ReportDesk(vehicle, report)
        self._pages = Pages(self.issuer, self.changes, report)
        self._countdown = Countdown(self.issuer, vehicle.key_service.finish_update_after_s, now)
        self._rotation_begun = False
        self.deadline = now
        if store.ledger.version not in (None, version := self.issuer.needs.files.version):
            report(Event("update_opened", f"version {version.id}; earlier keys stay until it is finished"))

    @property
    def rotating(self) -> bool:
        return self.changes.rotating

    def rotate(self, *, force: bool = False, static: bool = False) -> None:
        self.changes.rotate_static() if static else self.changes.rotate(force=force)
        self._report(Event("rotation_started", f"generation {self._store.ledger.generation}"))
        self._rotation_begun = True
        self._review_all()

    def finish_update(self, *, force: bool = False) -> None:
        """Take away what only earlier files gave. Unless it is forced, no ECU may still depend on that."""
        if self.issuer.update is None:
            raise InputError("no update is open: the key service has had no other files since the last one")
        if not force and (outdated := self._outdated()):
            text = f"these have not joined with the new files: {some(outdated, 20)}"
            raise SecocError(f"{text}; update and start them, or use --force")
        self.issuer.finish_update()
        for node, peer in self.peers.items():
            peer.set_needs(self.issuer.needs.by_node.get(node, []))
        self.changes.leave_removed_holders()
        self.changes.complete = False  # clearances are now due
        self._report(Event("update_finished", f"version {self.issuer.needs.files.version.id}"))
        self._review_all()

    def expel(self, node: str) -> None:
        """Void all that the node held. The store has already recorded that."""
        self.changes.expel(node)
        self.issuer.keyring.tidy()
        self._review_all()
        if peer := self.peers.get(node):  # unless it has been taken out of the files
            peer.answered += 1
            peer.superseded.clear()
            with suppress(HsmError):  # it need not know that it is out
                peer.end(Reason.REVOKED)

    def receive(self, node: str, route: int, message: bytes, now: float) -> bool:
        """Returns whether the message was of any use."""
        peer, kind = self.peers.get(node), messages.kind_of(message)
        if peer is None:
            return False
        if kind == Kind.HELLO:
            return self._admission.challenge(peer, route, message[2:], now)
        if kind == Kind.REPORT:
            return self._take_report(peer, route, message, now)
        if kind == Kind.PROOF:
            used = self._admission.examine(peer, route, message, now)
        else:
            used = kind == Kind.REPLY and peer.hear_reply(route, message)
        if used:
            self.deadline = self.changes.deadline = now
        return used

    def tick(self, now: float, *, awake: bool) -> None:
        try:
            if awake and self._countdown.has_run_out(now):
                self.finish_update(force=True)
            if now >= self.changes.deadline and self.changes.step(now):
                self._review_all()
        finally:  # a revocation goes out even if no new key can be made or stored
            deadlines = [self._converse(peer, now, awake=awake) for peer in self.peers.values()]
        self._clear_stale()
        if self._rotation_begun and not self.rotating:
            self._rotation_begun = False
            waiting = ", ".join(self.changes.waiting_for())
            rest = f"; some messages wait for {waiting}" if waiting else ""
            self._report(Event("rotated", f"generation {self._store.ledger.generation}{rest}"))
        self.deadline = min(
            self.changes.deadline, self._countdown.deadline if awake else math.inf, *deadlines
        )

    def testimonies(self) -> dict[str, Testimony]:
        """Of the nodes that know of a revocation which the service does not."""
        return {node: peer.testimony for node, peer in self.peers.items() if peer.testimony}

    def pending(self) -> list[str]:
        """The nodes that have yet to acknowledge all that they should hold."""
        expected = (node for node in self._in_files if node in self._fitted or self.peers[node].session)
        return [
            n
            for n in expected
            if n not in self._store.contents.revoked and not self._up_to_date(self.peers[n])
        ]

    def status(self) -> KeyStatus:
        pending, revoked = self.pending(), self._store.contents.revoked
        unstored = {node for node, peer in self.peers.items() if peer.session and peer.session.unstored}
        differences = {node: self._pages.differences(peer) for node, peer in self.peers.items()}
        removed = sorted(self._store.contents.devices.keys() - self._in_files - revoked - {SERVICE})
        states = {node: self._state_of(self.peers[node], node in pending) for node in self._in_files}
        static = static_status(
            vehicle := self.issuer.needs.files.vehicle, self._store.contents, self._store.ledger
        )
        for node in (each for each, she in vehicle.shes.items() if she.slots):
            unloaded = "not loaded" if vehicle.fitted(node) else "not fitted"
            is_loaded = node not in static["unloaded"] and self._store.ledger.static.she(node).loaded
            states[node] = "revoked" if node in revoked else "loaded" if is_loaded else unloaded
        return {
            **static,
            "generation": self._store.ledger.generation,
            "rotating": self.rotating,
            "groups": len(self.issuer.needs.messages),
            "nodes": states | dict.fromkeys(removed, "not in the files, but not revoked"),
            "pending": pending,
            "waiting_for": self.changes.waiting_for(),
            "removed_holders": self.changes.removed_holders(),
            "cannot_start_alone": sorted(
                (unstored | (self._store.ledger.stale & self._fitted & self._in_files)) - revoked
            ),
            "differences": {node: self._pages.names(codes) for node, codes in differences.items() if codes},
            "observing": self._observing(),
            "unverified": self._desk.unverified(),
            "version": self.issuer.needs.files.version.id,
            "versions": {node: peer.session.version for node, peer in self.peers.items() if peer.session},
            "update": self._update_status(),
        }

    def _observing(self) -> list[str]:
        """What a node says counts for more than the service's files, since its own may differ."""
        said = {node: peer.observing for node, peer in self.peers.items() if peer.observing is not None}
        return sorted(node for node in {*said, *self._observers} if said.get(node, True))

    def _update_status(self) -> UpdateStatus | None:
        if update := self.issuer.update:
            left_s = round(self._countdown.left_s)
            return UpdateStatus(earlier=list(update.earlier), outdated=self._outdated(), finishes_in_s=left_s)
        return None

    def close(self) -> None:
        """Destroy every handle. The service can go on, and nodes then join again."""
        self.issuer.keyring.close()
        for peer in self.peers.values():
            peer.epoch += 1
            peer.end(None)

    def _take_report(self, peer: Peer, route: int, message: bytes, now: float) -> bool:
        if self._desk.receive(peer, route, message, now):
            return True
        if has_report_length(message):  # the session may be that of a clone, and the node left with old keys
            peer.probe(now)
            self.deadline = now
        return False

    def _outdated(self) -> list[str]:
        """The ECUs that may still depend on what only earlier files gave."""
        version = self.issuer.needs.files.version.id
        is_moving = bool(self._moves) and self._moves not in self.issuer.cleared

        def outdated(peer: Peer) -> bool:
            if peer.session is None or peer.session.inventory is None:
                return peer.name in self._fitted and peer.name not in self._store.contents.revoked
            return bool(peer.disagreements()) or (is_moving and peer.session.version != version)

        return [node for node in self._in_files if outdated(self.peers[node])]

    def _state_of(self, peer: Peer, pending: bool) -> str:
        contents = self._store.contents
        if peer.name in contents.revoked:
            return "revoked"
        if peer.name not in contents.devices:
            return "no device key"
        if peer.testimony:
            return "knows of more revocations than the service"
        if peer.session is None:
            return "not joined" if peer.name in self._fitted else "not fitted"
        return "behind" if pending else "joined"

    def _converse(self, peer: Peer, now: float, *, awake: bool) -> float:
        """Returns when to look at the node again."""
        session, contents = peer.session, self._store.contents
        if session is None:
            expected = (
                peer.name in self._reachable
                and peer.name in contents.devices
                and peer.name not in contents.revoked
            )
            return peer.repeat(now) if awake and expected and not peer.testimony else math.inf
        if session.page is None and not peer.reviewed:
            page = self._pages.next_for(peer, session)
            if page and not (session.refused and page.order == Order.KEYS):
                peer.start_page(page, now)
            else:
                peer.reviewed = True
                peer.send_at = now + (STORING_POLL_S if session.storing else STORE_RETRY_S)
        if session.page is None and (session.storing or (session.unstored and awake)):
            if now < peer.send_at:
                return peer.send_at
            peer.reviewed = False
            peer.send_empty_page(now)
        # A forced rotation must find out that a node is off, even if the bus falls asleep over that.
        insists = awake or not peer.tries or (self.changes.forcing and not peer.gone)
        return peer.repeat(now) if session.page and insists else math.inf

    def _up_to_date(self, peer: Peer) -> bool:
        session = peer.session
        return bool(
            session
            and peer.reviewed
            and session.page is None
            and not (session.unstored or session.storing)
            and self.changes.complete
        )

    def _clear_stale(self) -> None:
        stale, static = self._store.ledger.stale, self._store.ledger.static
        if mended := {node for node in stale if node in self.peers and self._up_to_date(self.peers[node])}:
            self.issuer.save({}, stale=stale - mended, static=static.settling(mended))

    def _review_all(self) -> None:
        self.deadline = -math.inf
        for peer in self.peers.values():
            peer.reviewed = False
