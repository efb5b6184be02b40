"""Links carry frames between a driver and a bus."""

from collections.abc import Collection

from dbc.model import Bus
from secoc.links.link import Link


def open_link(bus: Bus, only: Collection[int] | None = None) -> Link:
    """Raises OSError while the interface is unusable. A link may let through more ids than `only`."""
    if bus.interface == "socketcan":
        from secoc.links.socketcan import SocketcanLink

        return SocketcanLink(bus.channel, bus.fd, only)
    if bus.interface == "softcan":
        from secoc.links.softcan import SoftcanLink

        return SoftcanLink(bus.channel, bus.fd, only)
    from secoc.links.python_can import PythonCanLink

    return PythonCanLink(bus)
