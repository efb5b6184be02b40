"""Share static keys between messages until they fit each SHE's slots, with as few new forgers as may be.

Whoever holds a key can forge every message under it. So messages with the same ends share one for nothing,
and each further merge is the one that lets the fewest ECUs forge a message for each slot that it frees.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations

from dbc.config.drafts import Draft

_CANDIDATES = 80  # of one ECU's groups, the smallest are tried in pairs


@dataclass(eq=False)
class KeyGroup:
    bus: str
    holders: frozenset[str]
    name: str = ""  # if the file gives one
    drafts: list[Draft] = field(default_factory=list)

    def forgeries_with(self, other: "KeyGroup") -> int:
        """How many more pairs of an ECU and a message that it could forge the two would have together."""
        ours, theirs = other.holders - self.holders, self.holders - other.holders
        return len(ours) * len(self.drafts) + len(theirs) * len(other.drafts)


def grouped(drafts: Iterable[Draft], room: Mapping[str, int]) -> list[KeyGroup]:
    """`room` is the number of keys that each ECU with a SHE can take. Named keys stay apart."""
    groups = _by_name_or_ends(drafts)
    given_up: set[str] = set()
    while True:
        held = {node: [group for group in groups if node in group.holders] for node in room}
        excess = {node: len(held[node]) - room[node] for node in room.keys() - given_up}
        crowded = {node for node, count in excess.items() if count > 0}
        if not crowded:
            return groups
        node = max(sorted(crowded), key=excess.__getitem__)
        smallest = sorted(held[node], key=lambda group: (len(group.drafts), len(group.holders)))
        pairs = [pair for pair in combinations(smallest[:_CANDIDATES], 2) if _may_merge(*pair)]
        if not pairs:  # the rules say so
            given_up.add(node)
            continue
        costs = [a.forgeries_with(b) / len(crowded & a.holders & b.holders) for a, b in pairs]
        kept, merged = pairs[costs.index(min(costs))]
        kept.holders, kept.name = kept.holders | merged.holders, kept.name or merged.name
        kept.drafts += merged.drafts
        groups.remove(merged)


def _by_name_or_ends(drafts: Iterable[Draft]) -> list[KeyGroup]:
    named: dict[str, KeyGroup] = {}
    unnamed = []
    for draft in drafts:
        ends = frozenset((*draft.senders, *draft.receivers))
        if name := draft.keys.get("key"):
            group = named.setdefault(name, KeyGroup(draft.bus, ends, name))
            group.holders |= ends
            group.drafts.append(draft)
        else:
            unnamed.append((draft, ends))
    groups = list(named.values())
    by_ends = {(group.bus, group.holders): group for group in groups if _is_open(group)}
    for draft, ends in unnamed:
        if (draft.bus, ends) not in by_ends:
            groups.append(by_ends.setdefault((draft.bus, ends), KeyGroup(draft.bus, ends)))
        by_ends[draft.bus, ends].drafts.append(draft)
    return groups


def _is_open(group: KeyGroup) -> bool:
    """An imported key takes no further message."""
    return all(draft.is_pooled for draft in group.drafts)


def _may_merge(one: KeyGroup, other: KeyGroup) -> bool:
    return one.bus == other.bus and not (one.name and other.name) and _is_open(one) and _is_open(other)
