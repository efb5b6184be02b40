"""Lay out the messages of an update that are new, have outgrown their carrier, or whose MAC is too short."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from dbc.config.document import Place
from dbc.config.drafts import Draft
from dbc.message import Secured
from dbc.model import Vehicle
from dbc.planner.choice import Chooser, is_ours_to_format
from dbc.planner.plan import UNCHOSEN
from dbc.planner.revision import Revision
from dbc.planner.written import format_keys


class Formats:
    def __init__(self, file: Revision) -> None:
        self._file = file
        self._open: dict[str, list[str]] = defaultdict(list)

    def open(self, bus: str, name: str) -> None:
        """Leave its carrier and lengths to `choose`."""
        self._open[bus].append(name)

    def reopen(self, rewired: Container[str]) -> None:
        """Those whose MAC is too short for their bus, and all that we have laid out on a `rewired` one."""
        vehicle = self._file.build()
        for message in (each for each in vehicle.secured if not each.forwarded):
            at, least_bits = (
                ("buses", message.bus, "messages", message.name),
                _least_mac_bits(vehicle, message),
            )
            is_short = vehicle.chooses_mac_of(message) and message.layout.mac_bits < least_bits
            if is_short:
                self._file.note(f"lengthened to a MAC of {least_bits} bits or more", [message.label])
            if is_short and message.carrier == "inline":  # its DBC leaves no more room
                self._file.editor.set((*at, "carrier"), "companion")
            chosen_by_us = (
                is_ours_to_format(message) and least_bits == vehicle.buses[message.bus].min_mac_bits
            )
            is_rewired = message.bus in rewired and message.carrier != "inline" and self._has_our_format(at)
            if chosen_by_us and (is_short or is_rewired):
                self._open[message.bus].append(message.name)
            elif is_short:
                self._lengthen(at, message, least_bits)

    def reopen_if_outgrown(self, draft: Draft) -> None:
        fd = self._file.document().buses[draft.bus].data_bitrate is not None
        carrier, layout = draft.wire_format(fd, 0, None)
        needed = {"append": layout.pdu_bytes, "companion": layout.header_bytes + layout.length}
        if needed.get(carrier, 0) <= (64 if fd else 8):
            return
        if "companion_id" in draft.own:
            self._file.editor.remove((*draft.at, "companion_id"))
        if not layout.algorithm.needs_nonce and not draft.on_j1939:
            self._file.set_all(draft.at, UNCHOSEN)
            self._open[draft.bus].append(draft.definition.name)
        else:
            self._file.set_all(
                draft.at,
                {"carrier": "j1939", "freshness_bits": 16} if draft.on_j1939 else {"carrier": "isotp"},
            )

    def choose(self) -> None:
        vehicle = self._file.build()
        for bus, names in self._open.items():
            chosen, _ = Chooser(vehicle, vehicle.buses[bus], names).choose()
            for message in chosen.values():
                at = "buses", bus, "messages", message.name
                self._file.set_all(at, format_keys(message))
                for key, carrier in (("companion_id", "companion"), ("flow_control_id", "isotp")):
                    if message.carrier != carrier and self._file.editor.get((*at, key)) is not None:
                        self._file.editor.remove((*at, key))

    def _has_our_format(self, at: Place) -> bool:
        """`plan` writes these keys into each message that it lays out."""
        return all(self._file.editor.get((*at, key)) is not None for key in UNCHOSEN)

    def _lengthen(self, at: Place, message: Secured, least_bits: int) -> None:
        """For a layout that is the user's own: the first carrier that has room."""
        layout, room = (
            replace(message.layout, mac_bits=least_bits + -least_bits % 8),
            64 if message.bus_is_fd else 8,
        )
        fits_a_companion = max(layout.trailer_bytes, layout.header_bytes + layout.length) <= room
        carrier = "companion" if fits_a_companion else "j1939" if message.by_pgn else "isotp"
        if message.segmented or (message.carrier == "append" and layout.pdu_bytes <= room):
            carrier = message.carrier
        self._file.set_all(at, format_keys(replace(message, carrier=carrier, layout=layout)))


def _least_mac_bits(vehicle: Vehicle, message: Secured) -> int:
    """A forwarded message can be guessed at on each bus that it reaches."""
    reached = (
        far.bus
        for route in vehicle.routes
        if route.action == "forward"
        for _, far in route.pairs
        if isinstance(far, Secured) and far.layout == message.layout
    )
    return max(vehicle.buses[bus].min_mac_bits for bus in (message.bus, *reached))
