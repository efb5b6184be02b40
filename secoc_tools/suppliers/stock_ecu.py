"""A stand-in for a supplier's ECU, for the demo and for trying `keys load`. Its SHE is a file."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from dbc.errors import SecocError
from dbc.model import Vehicle
from keymgmt import she
from keymgmt.events import Report
from keymgmt.hsm import Key
from keymgmt.session.static_keys import in_software
from keymgmt.storage import envelope
from secoc.core.carriers.ends import Deliver
from secoc.core.station import Station
from secoc.core.uds import POSITIVE, ROUTINE_CONTROL, TESTER_PRESENT, Code, IsoTpEnd
from secoc.runtime.attachment import Attachment
from secoc.runtime.counter_file import CounterFile
from secoc.runtime.loop import Loop
from secoc.runtime.outbox import Outbox
from secoc_tools.restbus.programs import Program
from secoc_tools.suppliers.loading import START_ROUTINE
from secoc_tools.suppliers.uds_client import ids_of

_Row = tuple[int, str, int, int]  # a slot, with its key, counter and flags
_UPDATE_BYTES = 64


class StockEcu:
    """It sends its cyclic messages once it has keys. `folder` is its flash, and blank as it is delivered."""

    def __init__(
        self, vehicle: Vehicle, node: str, folder: Path, delivery_key: bytes, deliver: Deliver, report: Report
    ) -> None:
        role, ids, self._chip = vehicle.roles[node], ids_of(vehicle, node), vehicle.shes[node]
        self._flash, counters = folder / "she.json", folder / "counters.json"
        if not self._flash.exists():
            envelope.write(counters, {})
            self._save(
                she.Device(os.urandom(she.UID_BYTES), {she.MASTER_ECU_KEY: she.SlotContent(delivery_key)})
            )
        uid, rows = envelope.read(self._flash, tuple[str, list[_Row]])
        slots = {
            n: she.SlotContent(bytes.fromhex(key), count, she.Flags(flags)) for n, key, count, flags in rows
        }
        self.she = she.Device(bytes.fromhex(uid), slots)
        with ExitStack() as cleanup:
            self.loop = loop = Loop(node)
            ports = {}
            for bus in role.buses:
                attachment = Attachment(loop, bus, Outbox(bus), report, patient=True)
                cleanup.callback(attachment.close)
                ports[bus.name] = attachment.port
            cleanup.callback(loop.close)
            self.station = Station(
                vehicle,
                role,
                ports,
                loop.timers,
                static_key=self._key,
                counters=CounterFile(counters, report),
                deliver=deliver,
                report=report,
            )
            self._uds = IsoTpEnd(port := ports[role.buses[0].name], loop.timers, ids.answer, self._serve)
            port.listen(ids.request, self._uds.hear)
            self.programs = {message.name: Program(self.station, message) for message in role.sends}
            for program in self.programs.values():
                program.start(loop.timers.clock())
            loop.start()
            self.close = cleanup.pop_all().close

    def _save(self, chip: she.Device) -> None:
        rows = [[slot, each.key.hex(), each.counter, int(each.flags)] for slot, each in chip.slots.items()]
        envelope.write(self._flash, [chip.uid.hex(), rows])

    def _key(self, name: str) -> Key | None:
        content = self.she.slots.get(self._chip.slots[name])
        return in_software(content.key) if content and she.Flags.KEY_USAGE in content.flags else None

    def _serve(self, request: bytes, now: float) -> None:
        head = bytes([ROUTINE_CONTROL, START_ROUTINE]) + self._chip.routine.to_bytes(2)
        answer = Code.SERVICE_NOT_SUPPORTED.answer_to(request)
        if request[0] == TESTER_PRESENT:
            answer = bytes([TESTER_PRESENT + POSITIVE, 0])
        elif request.startswith(head) and len(update := request[len(head) :]) == _UPDATE_BYTES:
            answer = Code.CONDITIONS_NOT_CORRECT.answer_to(request)
            with suppress(SecocError):
                answer = bytes([ROUTINE_CONTROL + POSITIVE]) + head[1:] + self._load(update)
        self._uds.send(answer, now)

    def _load(self, update: bytes) -> bytes:
        m4, m5 = self.she.load_key(update[:16], update[16:48], update[48:])
        self._save(self.she)
        self.station.renew_static_keys(
            name for name, slot in self._chip.slots.items() if slot == update[15] >> 4
        )
        return m4 + m5
