"""Routes, and the daemons with their control socket and metrics. Internal: nothing here is public API."""

__all__: list[str] = []
