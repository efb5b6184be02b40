"""What a vehicle must satisfy beyond the types of its keys."""

from collections.abc import Iterator

from dbc import transport
from dbc.config import diagnosis_rules, route_rules, signal_rules, supplier_rules
from dbc.config.defaults import OF_FORMAT
from dbc.config.ids import lies_within
from dbc.errors import Problem, some, spelled
from dbc.frames import J1939_DESTINATION, J1939_NO_ADDRESS, J1939_PRIORITY, id_text, padded, priority
from dbc.layout import AUTOSAR
from dbc.limits import MIN_CMAC_BITS
from dbc.message import MULTIPLE, NONE, SESSION, SESSION_COUNTERS, SINGLE, Secured
from dbc.model import PLACEHOLDERS, Bus, Vehicle


def problems(vehicle: Vehicle) -> Iterator[Problem]:
    for bus in vehicle.buses.values():
        yield from _bus_problems(bus)
        for message in (each for each in bus.secured if not each.blocked):
            errors = [*_layout_errors(message, bus), *_carrier_errors(message, bus), *_legacy_errors(message)]
            yield from (Problem("error", message.where, f"{message.name}: {text}") for text in errors)
            for text in () if errors else _findings(message, vehicle):
                yield Problem("finding", message.where, f"{message.name}: {text}")
            if not message.forwarded:
                yield from _weaknesses(message)
    yield from _data_id_clashes(vehicle)
    yield from _mixed_data_id_widths(vehicle)
    yield from route_rules.problems(vehicle)
    yield from signal_rules.problems(vehicle)
    yield from diagnosis_rules.problems(vehicle)
    yield from supplier_rules.problems(vehicle)
    yield from _timekeeping(vehicle)
    yield from _placeholders(vehicle)
    yield from _short_macs(vehicle)
    service, where = vehicle.key_service, str(vehicle.path)
    if vehicle.has_key_service and not service.node:
        keys = "session keys" if vehicle.session_messages else "the keys of `autosar` nodes"
        yield Problem("error", where, f"{keys} need a key service; set `node` in [key_service]")
    if (service.pool_low_keys or 0) > (service.pool_high_keys or 1 << 30):
        yield Problem("error", where, "pool_low_keys is above pool_high_keys")
    placed = {service.node, vehicle.gateway.node, *vehicle.roles, *vehicle.legacy_nodes}
    placed.update(name for route in vehicle.routes if route.diagnosis for name in route.diagnosis.ecus)
    for node in (
        node
        for node in vehicle.node_settings
        if not spelled(node, vehicle.legacy_nodes) and node not in placed
    ):
        yield Problem("warning", where, f"[nodes.{node}] is on no bus, so its settings are not used")


def _layout_errors(message: Secured, bus: Bus) -> Iterator[str]:
    layout = message.layout
    if message.key == "":
        yield "its profile needs a static key; name one with `key`"
    if message.has_session_key and not message.sender:
        yield "session keys need its sender, which the DBC does not name; set `sender`"
    if not 1 <= layout.mac_bits <= 128:
        yield f"a MAC has 1 to 128 bits, not {layout.mac_bits}"
    if layout.freshness_bits > layout.freshness_full_bits:
        yield f"it sends {layout.freshness_bits} bits of a {layout.freshness_full_bits}-bit freshness value"
    if message.scheme in (SINGLE, NONE) and (message.scheme == NONE) != (layout.freshness_full_bits == 0):
        yield 'a freshness value of 0 bits goes with profile = "autosar-2", and only with that'
    counters = bus.sync.counters if bus.sync and message.scheme == MULTIPLE else SESSION_COUNTERS
    if message.scheme in (SESSION, MULTIPLE) and layout.freshness_bits < counters.flag_bits:
        yield f"freshness_bits must hold the {counters.flag_bits}-bit flag"
    if message.scheme == MULTIPLE and message.forwarded:
        yield "it cannot be forwarded without its bus's sync; use resign"
    if layout.algorithm.needs_nonce:
        if not message.has_session_key:
            yield f"{layout.algorithm} needs session keys, since a repeated nonce breaks it"
        if layout.mac_bits < (least := layout.algorithm.least_mac_bits) or layout.mac_bits % 8:
            yield f"{layout.algorithm} needs mac_bits of {least} to 128, in whole bytes"
    if layout.algorithm.encrypts and (layout.area_length is not None or layout.area_offset):
        yield "gcm covers the whole payload; remove the secured area"
    if layout.algorithm.encrypts and message.observe:
        yield "observe would deliver ciphertext; use cmac or gmac while migrating"
    if layout.length < 0:
        yield f"its {message.length} bytes cannot hold an inline trailer of {layout.trailer_bytes}"
    elif layout.area_offset + (layout.area_length or 0) > layout.length:
        yield "the secured area reaches past the payload"
    if message.by_pgn and transport.is_transport(message.id):
        yield "all long PGNs share the frames of the transport protocol; secure those PGNs instead"
    if layout.dialect != AUTOSAR and message.has_session_key:
        yield "only a static key takes another maker's data id, freshness or MAC format"
    if layout.data_id >> (8 * max(layout.dialect.data_id_bytes, 2)):
        yield f"data_id {layout.data_id} does not fit 16 bits; with a static key, data_id_bytes can be 4"
    if layout.link_bits and message.carrier != "companion":
        yield "only the companion carrier has a message link"
    if layout.link_bits and layout.link_position + layout.link_bits > 8 * layout.length:
        yield "the message link reaches past the payload"
    if layout.header_bytes and layout.length >> (8 * layout.header_bytes):
        yield f"header_bytes = {layout.header_bytes} cannot count to {layout.length}"


def _carrier_errors(message: Secured, bus: Bus) -> Iterator[str]:
    layout = message.layout
    if message.within:
        yield from _misfits(message, bus)
        return
    if message.container and message.carrier not in ("append", "companion"):
        yield 'a container takes carrier = "append" or "companion"'
    if message.by_transport:
        shortest = layout.pdu_bytes - layout.length + min(layout.lengths, default=0)
        if not message.by_pgn:
            yield "the j1939 carrier needs a 29-bit id and a source_address"
        if shortest < transport.MIN_BYTES or layout.pdu_bytes > transport.MAX_BYTES:
            yield f"J1939 takes {transport.MIN_BYTES} to {transport.MAX_BYTES} bytes, trailer included"
        if message.observe:
            yield "observe cannot tell a plain transfer from a secured one; migrate it under a new PGN"
        return
    if message.carrier == "isotp":
        if layout.pdu_bytes > bus.max_pdu_bytes:
            yield f"its PDU of {layout.pdu_bytes} bytes is above max_pdu_bytes ({bus.max_pdu_bytes})"
        if message.observe:
            yield "observe cannot tell a plain frame from an ISO-TP one; migrate it under a new id"
        return
    longest = max(size for _, size, _ in message.frames())
    if longest > (64 if bus.fd else 8):
        advice = "another carrier, or fewer bits" if bus.fd else "another carrier, fewer bits or data_bitrate"
        yield f"{message.carrier} needs a frame of {longest} bytes, too long for this bus; choose {advice}"
    if message.carrier == "inline" and (layout.dynamic or layout.pdu_bytes > message.length):
        yield f"an inline PDU has a fixed length, within the DBC's {message.length} bytes"
    ends_by_itself = message.definition.varies and (message.container or message.carrier == "companion")
    if message.hides_its_length and not ends_by_itself:
        yield "CAN FD padding hides a dynamic length; set header_bytes"


def _misfits(message: Secured, bus: Bus) -> Iterator[str]:
    container, layout = bus.messages[message.within].container, message.layout
    assert container
    room = container.slot_of[message.name].length
    size = message.length if message.carrier == "inline" else layout.pdu_bytes
    if message.carrier not in ("inline", "append"):
        yield f'it lies in {message.within}, so it takes carrier = "inline" or "append"'
    elif layout.pdu_bytes > room or (not container.header_bytes and (size != room or layout.dynamic)):
        advice = f"secure {message.within} as a whole, or make room in the ARXML"
        yield f"with its trailer it has {layout.pdu_bytes} bytes, and its place there {room}; {advice}"


def _legacy_errors(message: Secured) -> Iterator[str]:
    layout = message.layout
    is_unchanged = message.carrier == "companion" and not (layout.header_bytes or layout.algorithm.encrypts)
    if message.legacy_receivers and not (is_unchanged or message.within):
        advice = 'use carrier = "companion" with no header and no gcm, or run `secoc plan --from`'
        yield f"the legacy {some(message.legacy_receivers)} would hear a changed frame; {advice}"


def _findings(message: Secured, vehicle: Vehicle) -> Iterator[str]:
    """With these it runs, but it is not what "secured" promises."""
    if message.layout.mac_bits < MIN_CMAC_BITS and not message.forwarded:
        yield f"a MAC of {message.layout.mac_bits} bits is below the floor of {MIN_CMAC_BITS}; raise mac_bits"
    if names := message.overwritten_signals:
        advice = 'use carrier = "companion", or draw the trailer in the DBC as Freshness and Authenticator'
        yield f"its inline trailer overwrites {some(names, 20)}; {advice}"
    wants_address = message.definition.j1939 and OF_FORMAT[vehicle.format].knows_j1939
    if wants_address and not message.by_whole_id and (message.id & 0xFF) >= J1939_NO_ADDRESS:
        yield "the J1939 address that sends it is unknown; set source_address, or plan with --log"


def _short_macs(vehicle: Vehicle) -> Iterator[Problem]:
    for bus in vehicle.buses.values():
        short = [
            m
            for m in bus.secured
            if vehicle.chooses_mac_of(m) and MIN_CMAC_BITS <= m.layout.mac_bits < bus.min_mac_bits
        ]
        if short:
            least, names = min(m.layout.mac_bits for m in short), some([m.name for m in short])
            text = f"on {bus.name}, {len(short)} have a MAC of fewer than {bus.min_mac_bits} bits: {names}"
            advice = f"`secoc plan --from` lengthens them, and min_mac_bits = {least} on the bus accepts them"
            yield Problem("finding", bus.where, f"{text}; {advice}")


def _placeholders(vehicle: Vehicle) -> Iterator[Problem]:
    """No real ECU runs as one, so what it stands for is not sent, not received, or has no time."""
    for bus in (bus for bus in vehicle.buses.values() if bus.is_real):
        for key, node in PLACEHOLDERS.items():
            if names := [m.name for m in bus.secured if node in (*m.senders, *m.receivers)]:
                text = f"on {bus.name}, the placeholder {node} holds the key of {some(names)}"
                yield Problem("finding", bus.where, f"{text}; name real ECUs in each one's `{key}`")
            if any(domain.bus == bus.name and node in domain.timekeepers for domain in vehicle.domains):
                text = f"the placeholder {node} keeps the time of {bus.name}; name real ECUs in `timekeepers`"
                yield Problem("finding", bus.where, text)


def _weaknesses(message: Secured) -> Iterator[Problem]:
    layout = message.layout
    unheard = message.has_session_key and not (message.audience or message.legacy_receivers)
    warnings = {
        "autosar-2 has no replay protection": message.scheme == NONE,
        "in observe mode it is not protected yet": message.observe,
        f"no node receives it; set `receivers` in [buses.{message.bus}.messages.{message.name}]": unheard,
        "bytes outside its secured area can be changed unnoticed": bool(layout.area_offset)
        or layout.area_length not in (None, layout.length),
        "its companion wins arbitration and may arrive first": message.companion_id is not None
        and priority(message.companion_id) < priority(message.id),
    }
    for text in (text for text, applies in warnings.items() if applies):
        yield Problem("warning", message.where, f"{message.name}: {text}")


def _bus_problems(bus: Bus) -> Iterator[Problem]:
    plain = [
        m for m in bus.messages.values() if not (isinstance(m, Secured) or m.blocked or m in bus.guarded)
    ]
    # A DBC drawn for SecOC defines the sync and the companions as messages of its own.
    drawn = {m.companion_id for m in bus.secured if m.definition.security or m.key} | {
        bus.sync and bus.sync.id
    }
    owners = [(can_id, m.name) for m in plain if m.id not in drawn for can_id in m.ids]
    users: dict[int, str] = {}
    for can_id, user in (*owners, *bus.security_uses()):
        if can_id in users:
            text = f"id {id_text(can_id)} on {bus.name} is both {users[can_id]} and {user}; change one"
            yield Problem("error", bus.where, text)
        users[can_id] = user
    ours = {*bus.security_ids} - {can_id for message in bus.secured for can_id in message.ids}
    for can_id in sorted(ours & bus.moved_ids):
        text = f"id {id_text(can_id)} on {bus.name} is both a former id and {bus.security_ids[can_id]}"
        yield Problem("error", bus.where, f"{text}; change one")
    if strays := [id_text(each) for each in sorted(bus.own_ids) if not lies_within(each, bus.id_ranges)]:
        text = f"on {bus.name}, these ids of secoc lie outside id_ranges: {some(strays)}"
        yield Problem("finding", bus.where, f"{text}; `secoc plan --from` moves them")
    if strays := [id_text(each) for each in sorted(bus.own_ids & bus.reserved_ids)]:
        text = f"on {bus.name}, these ids of secoc lie in the range of network management: {some(strays)}"
        yield Problem("finding", bus.where, f"{text}; `secoc plan --from` moves them")
    addressed = {m.id & ~m.free_bits: m for m in bus.secured if m.free_bits & J1939_DESTINATION}
    for message in plain:
        if secured := addressed.get(message.id & ~(J1939_PRIORITY | J1939_DESTINATION)):
            text = (
                f"{message.name} has the PGN and source of {secured.name}, but stays unsecured; list it too"
            )
            yield Problem("warning", message.where, text)
    if bus.interface == "udp_multicast":
        yield Problem("warning", bus.where, "udp_multicast sends every frame to the local network")
    if bus.sync and padded(bus.sync.length) > (64 if bus.fd else 8):
        yield Problem("error", bus.where, f"a sync of {bus.sync.length} bytes does not fit a frame")
    if bus.sync and 2 * bus.sync.trip_wrap_window >= 1 << bus.sync.trip_bits:
        yield Problem("error", bus.where, "trip_wrap_window spans the whole trip counter; narrow it")
    if bus.sync and bus.sync.mac_bits < MIN_CMAC_BITS:
        yield Problem("finding", bus.where, f"the sync's MAC is below the floor of {MIN_CMAC_BITS} bits")


def _timekeeping(vehicle: Vehicle) -> Iterator[Problem]:
    for domain in vehicle.domains:
        where, timekeepers = vehicle.buses[domain.bus].where, domain.timekeepers[:-1]
        if not any(map(vehicle.fitted, timekeepers)):
            text = f"{domain.bus} has no fitted timekeeper, so it starts only with the key service"
            yield Problem("warning", where, f"{text}; name one or two ECUs in `timekeepers`")


def _data_id_clashes(vehicle: Vehicle) -> Iterator[Problem]:
    users: dict[tuple[object, int], str] = {}
    for bus in vehicle.buses.values():
        name = f"the sync of {bus.name}"
        if bus.sync and (other := users.setdefault((bus.sync.key, bus.sync.data_id), name)) != name:
            text = f"{name} has the key and data_id of {other}, so each could be replayed as the other"
            yield Problem("error", bus.where, f"{text}; change one")
    for message in vehicle.secured:
        # In format 1, each set of holders had a session key and data ids of its own.
        if not (message.forwarded or (message.has_session_key and vehicle.needs_upgrade)):
            name, data_id = f"{message.name} on {message.bus}", int.from_bytes(message.layout.data_id_field)
            if (other := users.setdefault((message.key, data_id), name)) != name:
                shared = "like" if message.has_session_key else "under the same key as"
                text = f"{name} has data_id {data_id} {shared} {other}; change one"
                if not message.layout.data_id_field:
                    text = f"{name} has no data id, so it could pass for {other}; give it a key of its own"
                yield Problem("error", message.where, text)


def _mixed_data_id_widths(vehicle: Vehicle) -> Iterator[Problem]:
    """Otherwise the start of one message's payload could stand for the rest of another's data id."""
    widths = {bus.sync.key: 2 for bus in vehicle.buses.values() if bus.sync}
    for message in vehicle.secured:
        width = message.layout.dialect.data_id_bytes
        if message.key and widths.setdefault(message.key, width) != width:
            text = f"{message.name} shares its key with data ids of another width; give it a key of its own"
            yield Problem("error", message.where, text)
