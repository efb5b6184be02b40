"""The key service's station, for whichever protocol a vehicle speaks."""

from dbc.model import Vehicle
from secoc.core.v1 import service_station as protocol_1
from secoc.core.v2 import service_station as protocol_2

ServiceStation = protocol_1.ServiceStation | protocol_2.ServiceStation


def service_station_for(vehicle: Vehicle) -> type[ServiceStation]:
    return protocol_1.ServiceStation if vehicle.format == 1 else protocol_2.ServiceStation
