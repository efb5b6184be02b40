"""A vehicle's hosts on its buses, with throw-away keys and traffic whose payloads do not repeat."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from dbc.errors import InputError
from dbc.message import Message, Secured
from dbc.model import SERVICE, Bus, Role, Vehicle
from dbc.planner.traffic import message_stream
from keymgmt.hsm import KEY_BYTES
from keymgmt.hsm.backends import open_hsm
from keymgmt.records import Holdings
from keymgmt.session.issuer import Issuer, start_ledger
from keymgmt.session.needs import Files
from keymgmt.session.static_keys import values_of
from keymgmt.store import KeyStore
from secoc.core.session.service_station import ServiceStation
from secoc_tools.simulation.hosts import Host, NodeHost, ServiceHost
from secoc_tools.simulation.stage import Stage

MakeHost = Callable[[Stage, Role], NodeHost]

_MOST_LOAD = 0.3


class World(Stage):
    def __init__(self, vehicle: Vehicle, seed: int = 0, make_host: MakeHost = NodeHost) -> None:
        super().__init__(_with_sync_masters(vehicle), seed)
        self.make_host = make_host
        self.nodes = {name: make_host(self, role) for name, role in self.vehicle.roles.items()}
        self.service = ServiceHost(self)
        self.twins: list[NodeHost] = []  # earlier runs that are still alive
        self._sent: Counter[str] = Counter()
        self._turns: Counter[str] = Counter()
        self._static_keys: dict[str, bytes] = {}
        for host in self.nodes.values():
            self._give_static_keys(host)
            if host.role.has_session_keys:
                self.give_device_key(host)
        if self.vehicle.domains:
            self._give_session_keys()
            self.load_shes()
        self.quiet = False  # the programs have stopped sending
        self.first_version_kept = True  # nobody has finished an update

    @property
    def hosts(self) -> list[Host]:
        service = [self.service] if self.vehicle.has_key_service else []
        return [*service, *self.nodes.values()]

    def give_device_key(self, host: NodeHost) -> None:
        """The ECU gets it if the service has stored it, even if the service then loses power."""
        mac, wrap, service = self._key(), self._key(), self.service.hardware.keys
        before = service.contents
        try:
            service.keep_device(host.name, mac, wrap)
        finally:
            if service.contents is not before:
                host.hardware.keys.keep_device(host.name, mac, wrap)

    def load_shes(self) -> None:
        """As `keys load` does, for each SHE that lacks a key. Its ECU then starts again."""
        hardware = self.service.hardware
        service = KeyStore(hardware.keys.contents, open_hsm("cryptography"))
        for host in (self.nodes[node] for node in self.vehicle.loadable):
            store = host.hardware.keys
            values = {name: values_of(service, name)[0].hex() for name in host.role.pool_keys}
            if not values.items() <= store.contents.static.items():
                store.contents = structs.replace(store.contents, static=store.contents.static | values)
                if host.machine:
                    host.restart()

    def start(self) -> None:
        for host in self.hosts:
            host.start()

    def edit(self, bus: Bus) -> None:
        """Switch off the nodes that follow the bus's sync, and give them files in which it has changed."""
        self.vehicle = self.vehicle.with_bus(bus)
        self.next_version = self.next_version.with_bus(
            replace(self.next_version.buses[bus.name], sync=bus.sync)
        )
        for host in self.nodes.values():
            if host.role.follows(bus):
                host.restart()
                host.install(updated=host.updated)
                host.hardware.disk_full, host.hardware.cut_in_write = False, 0
                self._give_static_keys(host)

    def update(self, host: Host, *, updated: bool) -> None:
        """Restart an ECU with the next version of the files, or roll it back."""
        host.restart()
        host.install(updated=updated)

    def finish_update(self, *, force: bool) -> None:
        def finish(station: ServiceStation) -> None:
            self.first_version_kept = False
            station.finish_update(force=force)

        self.service.command(finish)

    def sources(self) -> list[Message]:
        """What programs send: secured messages, and plain ones that a route takes."""
        pairs = [pair for route in self.vehicle.routes for pair in route.flows]
        routed = {far for _, far in pairs}.union(*(bus.guarded for bus in self.vehicle.buses.values()))
        messages = dict.fromkeys([*self.vehicle.secured, *(near for near, _ in pairs)])
        return [message for message in messages if message.sender in self.nodes and message not in routed]

    def start_traffic(self, even_cycle_s: float = 0) -> float:
        """At the DBC's cycle times, or all at one, slowed until the bus has room. Returns the slowest."""
        sources, slowest = self.sources(), 0.0
        if not sources:
            raise InputError(f"no secured message of {self.vehicle.path} has a sender; set `sender` on some")
        for name, bus in self.vehicle.buses.items():
            own = [message for message in sources if message.bus == name]
            floor = even_cycle_s and max(
                even_cycle_s,
                sum(each.seconds(bus) / _MOST_LOAD + 2 * each.pauses_s for each in map(message_stream, own)),
            )
            for message in own:
                cycle_s = floor or (message.cycle_ms or 100) / 1000
                slowest = max(slowest, cycle_s)
                self.schedule.at(
                    self.schedule.now + cycle_s * self.schedule.random.random(), self._cycle, message, cycle_s
                )
        return slowest

    def send(self, message: Message) -> None:
        for host in self._next_senders(message):
            host.send(host.own(message), self.next_payload(message))

    def next_payload(self, message: Message) -> bytes:
        if message in self.observer.maps.sources:
            return self.observer.maps.next_payload(message)
        length = message.layout.length if isinstance(message, Secured) else message.length
        offset = message.layout.area_offset if isinstance(message, Secured) else 0
        self._sent[message.label] += 1
        return (bytes(offset) + self._sent[message.label].to_bytes(4, "little")).ljust(length, b"\x5a")[
            :length
        ]

    def _next_senders(self, message: Message) -> list[NodeHost]:
        """Several senders take turns. An earlier run of one sends too."""
        later = self.next_version.buses[message.bus].in_place_of(message) or message
        names = [name for name in dict.fromkeys(message.senders + later.senders) if name in self.nodes]
        if isinstance(message, Secured) and message.key:  # two would repeat each other's counters
            names = [self.vehicle.sender_of(message) or names[0]]
        self._turns[message.label] += 1
        name = names[(self._turns[message.label] - 1) % len(names)]
        hosts = (host for host in (self.nodes[name], *self.twins) if host.name == name)
        return [host for host in hosts if name in host.own(message).senders]

    def _cycle(self, message: Message, cycle_s: float) -> None:
        self.schedule.at(self.schedule.now + cycle_s, self._cycle, message, cycle_s)
        if not self.quiet:
            self.send(message)

    def _give_session_keys(self) -> None:
        store, random = self.service.hardware.keys, self.schedule.random.randbytes
        store.keep_device(SERVICE, self._key(), self._key())
        start_ledger(store, self.service.draw)
        issuer = Issuer(store, Files(self.vehicle), self.service.draw, random)
        issuer.save(issuer.complete()[0])
        for role in self.vehicle.session_roles:
            self.nodes[role.name].hardware.keys.set_holdings(issuer.holdings_for(role.name, Holdings()))

    def _give_static_keys(self, host: NodeHost) -> None:
        for name in sorted(host.role.imported_keys - host.hardware.keys.contents.static.keys()):
            host.hardware.keys.set_static(name, self._static_keys.setdefault(name, self._key()))

    def _key(self) -> bytes:
        return self.schedule.random.randbytes(KEY_BYTES)


def _with_sync_masters(vehicle: Vehicle) -> Vehicle:
    """Where the master is some other maker's ECU, one of our nodes stands in."""
    for bus in vehicle.buses.values():
        followers = [role.name for role in vehicle.roles.values() if role.follows(bus)]
        if bus.sync and not bus.sync.master and followers:
            vehicle = vehicle.with_bus(replace(bus, sync=replace(bus.sync, master=followers[0])))
    return vehicle
