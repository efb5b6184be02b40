"""The vehicle model and its planner. No keys, no bus. Internal: nothing here is public API."""

__all__: list[str] = []
