"""Which keys a vehicle needs, and who holds each. The files decide; in an update, the earlier ones too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dbc.frames import priority
from dbc.model import SERVICE, Role, TimeDomain, Vehicle
from dbc.version import version_of
from keymgmt.records import Grant, Ledger, Version
from keymgmt.session import derivation
from keymgmt.session.messages import NO_AGREEMENT, TIME_AGREEMENT


class Need(NamedTuple):
    """One key that a node holds."""

    subject: str
    source: str  # the service's subject: the same, or for a pair key its time key
    label: str = ""  # of the message
    sends: bool = False
    receives: bool = True
    agreement: bytes = NO_AGREEMENT
    owner: str = ""  # the message's label on its sender's bus

    @property
    def volatile(self) -> bool:
        return derivation.is_volatile_subject(self.subject)


def needs_of(role: Role) -> list[Need]:
    """The most urgent first: without time no message flows, and then they go by CAN priority."""
    ends = [(message, role.name) for message in role.sends]
    ends += [(message, node) for message in role.receives for node in message.senders if node != role.name]
    needs = time_needs(role.name, role.domains)
    for name in sorted(role.pool_keys) if role.domains else ():
        subject = derivation.static_subject(name)
        needs.append(Need(subject, subject, agreement=TIME_AGREEMENT))
    for message, sender in sorted(ends, key=lambda end: priority(end[0].id)):
        if message.has_session_key:
            subject, sends = derivation.message_subject(message, sender), sender == role.name
            agreement = derivation.agreement_digest(message, message.senders)
            owner = f"{message.home}/{message.name}"
            needs.append(Need(subject, subject, message.label, sends, not sends, agreement, owner))
    return _one_for_each_subject(needs)


def time_needs(node: str, domains: Iterable[TimeDomain]) -> list[Need]:
    needs = []
    for domain in domains:
        sync = derivation.sync_subject(domain.bus)
        needs.append(Need(sync, sync, agreement=TIME_AGREEMENT))
        for timekeeper in domain.timekeepers:
            time = derivation.time_subject(domain.bus, timekeeper)
            subject = time if timekeeper == node else derivation.pair_subject(domain.bus, timekeeper)
            needs.append(Need(subject, time, agreement=TIME_AGREEMENT))
    return needs


class Files:
    """What the service's own files ask for."""

    def __init__(self, vehicle: Vehicle) -> None:
        self.vehicle = vehicle
        self.by_node = {role.name: needs_of(role) for role in vehicle.session_roles}
        self.clearances = {
            derivation.clearance_subject(message): sorted(bus.nodes & self.by_node.keys())
            for bus in vehicle.buses.values()
            for message in bus.on_former_ids
        }
        if moves := derivation.moves_subject(vehicle):
            self.clearances[moves] = sorted(self.by_node)
        self.of_service = time_needs(SERVICE, vehicle.domains)
        self.version = Version(version_of(vehicle), _grants(self.by_node), frozenset(self.clearances))


class Needs:
    """Of the whole vehicle, as the service sees it. The `ledger` has taken the files' version."""

    def __init__(self, files: Files, ledger: Ledger) -> None:
        self.files = files
        listed = defaultdict(list, {node: list(needs) for node, needs in files.by_node.items()})
        for node, need in _as_needs(ledger.update.kept if ledger.update else {}):
            listed[node].append(need)
        for subject in sorted(ledger.cleared):
            for node in files.clearances[subject]:
                listed[node].append(Need(subject, subject))
        self.by_node = {node: _one_for_each_subject(needs) for node, needs in listed.items()}
        self.messages = {subject: grant for subject, grant in _grants(self.by_node).items() if grant.label}
        self.holders: dict[str, set[str]] = {need.source: set() for need in files.of_service}
        for node, needs in self.by_node.items():
            for source in (derivation.storage_subject(node), *(need.source for need in needs)):
                self.holders.setdefault(source, set()).add(node)
        for node in files.vehicle.shes:
            for name in files.vehicle.roles[node].pool_keys:
                self.holders.setdefault(derivation.static_subject(name), set()).add(node)
        self.volatile = set(filter(derivation.is_volatile_subject, self.messages))
        self.stored = [subject for subject in self.holders if subject not in self.volatile]


def _one_for_each_subject(needs: Iterable[Need]) -> list[Need]:
    merged: dict[str, Need] = {}
    for need in needs:
        first = merged.setdefault(need.subject, need)
        if first is not need:
            merged[need.subject] = first._replace(
                sends=first.sends or need.sends, receives=first.receives or need.receives
            )
    return list(merged.values())


def _grants(by_node: Mapping[str, list[Need]]) -> dict[str, Grant]:
    holders: dict[str, list[tuple[str, Need]]] = defaultdict(list)
    for node, needs in by_node.items():
        for need in needs:
            holders[need.subject].append((node, need))
    grants = {}
    for subject, held in holders.items():
        at_home = max((need for _, need in held), key=lambda need: need.sends)
        grants[subject] = Grant(
            senders=frozenset(node for node, need in held if need.sends),
            receivers=frozenset(node for node, need in held if need.receives),
            label=at_home.label,
            source="" if at_home.source == subject else at_home.source,
        )
    return grants


def _as_needs(grants: Mapping[str, Grant]) -> Iterator[tuple[str, Need]]:
    for subject, grant in grants.items():
        for node in sorted(grant.senders | grant.receivers):
            sends, receives = node in grant.senders, node in grant.receivers
            yield node, Need(subject, grant.source or subject, grant.label, sends, receives)
