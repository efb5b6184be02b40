"""What the service has seen, in its order: runs, and the GMAC and GCM keys that no store holds."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from keymgmt.records import StoredKey
from keymgmt.session.time.frames import RunId

_KEYS_BEFORE = 2  # a run may begin in the middle of a change
_MOST_KEYS = 16


class RunSeen(Struct, frozen=True, tag="run"):
    bus: str
    timekeeper: str
    random: bytes


class KeyMade(Struct, frozen=True, tag="key"):
    """It is never given out again, since a repeated nonce would break it."""

    subject: str
    key: StoredKey


class History:
    def __init__(self, entries: Iterable[RunSeen | KeyMade] = ()) -> None:
        self._places: dict[RunId, int] = {}
        self._keys: dict[str, list[tuple[int, StoredKey]]] = defaultdict(list)
        for place, entry in enumerate(entries):
            if isinstance(entry, RunSeen):
                self._places.setdefault(RunId(entry.bus, entry.timekeeper, entry.random), place)
            else:
                self._keys[entry.subject].append((place, entry.key))

    def came_before(self, run: RunId, other: RunId) -> bool:
        return run in self._places and self._places[run] < self._places.get(other, 0)

    def has_successor(self, run: RunId) -> bool:
        return any(other.bus == run.bus and self.came_before(run, other) for other in self._places)

    def keys_during(self, subject: str, run: RunId) -> list[StoredKey]:
        """The likeliest first. For a run that the service has not seen, those that it made last."""
        keys, began = self._keys[subject], self._places.get(run)
        if began is None:
            return [key for _, key in reversed(keys[-_KEYS_BEFORE:])]
        # Senders go on in a run for a moment after the next has begun.
        later = sorted(place for each, place in self._places.items() if each.bus == run.bus and place > began)
        before = [key for place, key in keys if place < began][-_KEYS_BEFORE:]
        during = [key for place, key in keys if place > began and (len(later) < 2 or place < later[1])]
        return (before + during)[:_MOST_KEYS][::-1]
