"""Which keys a vehicle needs, and who holds each. The files alone decide that."""

from collections.abc import Iterable
from typing import NamedTuple

from dbc.frames import priority
from dbc.model import SERVICE, Role, Secured, TimeDomain, Vehicle
from keymgmt.session.v2 import derivation
from keymgmt.session.v2.messages import NO_AGREEMENT


class Need(NamedTuple):
    """One key that a node holds."""

    subject: str
    source: str  # the service's subject: the same, or for a pair key its time key
    message: Secured | None = None
    sends: bool = False

    @property
    def volatile(self) -> bool:
        return self.message is not None and derivation.is_volatile(self.message)

    @property
    def agreement(self) -> bytes:
        return derivation.agreement_digest(self.message) if self.message else NO_AGREEMENT


def needs_of(role: Role) -> list[Need]:
    """The most urgent first: without time no message flows, and then they go by CAN priority."""
    messages = [(message, True) for message in role.sends if message.group]
    messages += [(message, False) for message in role.receives if message.group]
    needs = time_needs(role.name, role.domains)
    for message, sends in sorted(messages, key=lambda each: priority(each[0].id)):
        subject = derivation.message_subject(message)
        needs.append(Need(subject, subject, message, sends))
    return needs


def time_needs(node: str, domains: Iterable[TimeDomain]) -> list[Need]:
    needs = []
    for domain in domains:
        sync = derivation.sync_subject(domain.bus)
        needs.append(Need(sync, sync))
        for timekeeper in domain.timekeepers:
            time = derivation.time_subject(domain.bus, timekeeper)
            needs.append(
                Need(time if timekeeper == node else derivation.pair_subject(domain.bus, timekeeper), time)
            )
    return needs


class Needs:
    """Of the whole vehicle, as the service sees it."""

    def __init__(self, vehicle: Vehicle) -> None:
        self.by_node = {role.name: needs_of(role) for role in vehicle.session_roles}
        self.messages = {derivation.message_subject(message): message for message in vehicle.session_messages}
        self.holders: dict[str, set[str]] = {
            need.source: set() for need in time_needs(SERVICE, vehicle.domains)
        }
        for node, needs in self.by_node.items():
            for source in (derivation.storage_subject(node), *(need.source for need in needs)):
                self.holders.setdefault(source, set()).add(node)
        self.volatile = {
            subject for subject, message in self.messages.items() if derivation.is_volatile(message)
        }
        self.stored = [subject for subject in self.holders if subject not in self.volatile]
