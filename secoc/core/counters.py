"""Where static keys' counters outlast a power cut."""

from collections.abc import Mapping


class CounterStore:
    """This one lives in memory, for logs and simulations."""

    def __init__(self, values: Mapping[str, int] | None = None) -> None:
        self.values = dict(values or {})
        self.trouble: str | None = None  # why the latest `save_soon` is not on disk

    def save(self, values: Mapping[str, int]) -> None:
        """Durable when it returns. Raises SecocError if not."""
        self.values |= values

    def note(self, name: str, value: int) -> None:
        """It is stored with the next write."""
        self.values[name] = value

    def save_soon(self, values: Mapping[str, int]) -> None:
        """Does not wait for the disk."""
        self.save(values)
