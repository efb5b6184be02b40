"""What the key service records about its static keys, beside the keys themselves.

A SHE takes a key only at a standstill, so a revocation cannot void these keys. It marks them instead.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

STATIC = "static/"  # begins the subject of such a key


class SheState(Struct, frozen=True, omit_defaults=True):
    """The SHE of one ECU, as the latest load has left it."""

    epoch: int = 0  # names its master key; each replacement of the ECU has a later one
    uid: bytes = b""  # known once its master key is ours
    counters: dict[int, int] = {}  # by slot
    loaded: dict[int, int] = {}  # by slot: the id of the key
    lost_since: int | None = None  # after a restore: the backup's number of revocations


class StaticState(Struct, frozen=True, omit_defaults=True):
    exposed: frozenset[str] = frozenset()  # subjects whose key a revoked ECU may know
    lingering: dict[str, frozenset[str]] = {}  # by node: subjects of which it may still hold such a key
    is_due: bool = False  # a rotation is ordered, and its keys are yet to be made
    shes: dict[str, SheState] = {}

    def exposing(self, subjects: Iterable[str]) -> "StaticState":
        return replace(self, exposed=self.exposed.union(subjects))

    def rotated(self, exposed_at: Mapping[str, frozenset[str]]) -> "StaticState":
        """`exposed_at` has the holders of each subject whose former key others may know."""
        lingering = dict(self.lingering)
        for subject, holders in exposed_at.items():
            lingering |= {node: lingering.get(node, frozenset()) | {subject} for node in holders}
        return replace(self, exposed=frozenset(), lingering=lingering, is_due=False)

    def settling(self, nodes: Iterable[str]) -> "StaticState":
        """These hold only keys that are in use."""
        return replace(self, lingering={n: self.lingering[n] for n in self.lingering.keys() - set(nodes)})

    def with_she(self, node: str, state: SheState) -> "StaticState":
        return replace(self, shes=self.shes | {node: state})

    def she(self, node: str) -> SheState:
        return self.shes.get(node, SheState())

    def replacing(self, node: str, revocations: int) -> "StaticState":
        old = self.she(node)
        new = SheState(max(revocations, old.epoch + 1), lost_since=old.lost_since)
        return self.with_she(node, new).settling([node])

    def restored(self, nodes: Iterable[str], revocations: int) -> "StaticState":
        """Any of these ECUs may have been loaded or replaced since the backup."""
        shes = {}
        for node in {*nodes, *self.shes}:
            old = self.she(node)
            since = revocations if old.lost_since is None else old.lost_since
            shes[node] = SheState(old.epoch, counters=old.counters, lost_since=since)
        return replace(self, shes=shes)
