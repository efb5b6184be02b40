"""What all simulated ECUs share: the time, the buses, the vehicle's files and the observer."""

from dbc.model import Vehicle
from secoc_tools.simulation.observer import Observer
from secoc_tools.simulation.wires import Schedule, Wire


class Stage:
    def __init__(self, vehicle: Vehicle, seed: int) -> None:
        self.vehicle = vehicle
        self.next_version = vehicle  # the files of an updated ECU
        self.schedule = Schedule(seed)
        self.observer = Observer(self.schedule, vehicle.routes, vehicle.key_service.sync_period_ms / 1000)
        self.wires = {name: Wire(self.schedule, bus) for name, bus in vehicle.buses.items()}
        self.restarts = 0
        self.inspect_rejections = True
