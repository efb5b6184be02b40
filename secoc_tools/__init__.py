"""Log tools, the simulator, reports and the command line. Internal: nothing here is public API."""

__all__: list[str] = []
