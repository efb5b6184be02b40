"""The keys of vehicle.toml, with their types, ranges and defaults."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from dbc.limits import (
    MAX_BITRATE,
    MAX_BUSES,
    MAX_MAPPED_SIGNALS,
    MAX_MESSAGES,
    MAX_NAME_CHARS,
    MAX_NODES,
    MAX_PDU_BYTES,
    MAX_ROUTES,
    MAX_SENDERS,
    MIN_BITRATE,
    MIN_CMAC_BITS,
    SAFE_MAC_BITS,
)

FORMAT = 3  # the newest
MAX_TIMEKEEPERS = 2
MAX_ID_RANGES = 64
MAX_FILES = 1000  # of one ARXML model
USUAL_MAX_LOAD_PERCENT = 70
USUAL_SHE_ROUTINE = 0xF000  # no standard has one; from here on, the numbers are the supplier's
USUAL_BITRATE, USUAL_DATA_BITRATE = 500_000, 2_000_000

Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS, pattern=r"\A[^\x00-\x1f\x7f-\x9f]+\Z")]
Nodes = Annotated[tuple[Name, ...], Meta(max_length=MAX_NODES)]
File = Annotated[str, Meta(max_length=4096, pattern=r"\A[^\x00]+\Z")]
CanId = Annotated[int, Meta(ge=0, le=0x9FFF_FFFF)]
DataId = Annotated[int, Meta(ge=0, le=0xFFFF)]
Address = Annotated[int, Meta(ge=0, le=253)]
Length = Annotated[int, Meta(ge=0, le=MAX_PDU_BYTES)]
Width = Annotated[int, Meta(ge=0, le=512)]
CounterWidth = Annotated[int, Meta(ge=1, le=48)]
MacWidth = Annotated[int, Meta(ge=1, le=128)]
Bitrate = Annotated[int, Meta(ge=MIN_BITRATE, le=MAX_BITRATE)]
Duration = Annotated[float, Meta(ge=0.01, le=1e9)]
Count = Annotated[int, Meta(ge=1, le=100_000)]
Byte = Annotated[int, Meta(ge=0, le=0xFF)]
Nibble = Annotated[int, Meta(ge=0, le=8 * MAX_PDU_BYTES, multiple_of=4)]
Identifiers = Annotated[tuple[DataId, ...], Meta(max_length=MAX_MESSAGES)]
SignalName = Annotated[str, Meta(max_length=3 * MAX_NAME_CHARS + 2)]
Serial = Annotated[str, Meta(pattern=r"\A(0[xX])?[0-9a-fA-F][0-9a-fA-F: ]{0,79}\Z")]
# In a union with a name, a tuple of fixed size crashes msgspec 0.23.
Ends = Annotated[tuple[float, ...], Meta(min_length=2, max_length=2)]
Stack = Literal["secoc", "autosar", "legacy"]
SheSlot = Annotated[int, Meta(ge=4, le=13)]


class MessageKeys(Struct, frozen=True, kw_only=True):
    secured: bool | None = None
    data_id: Annotated[int, Meta(ge=0, le=0xFFFF_FFFF)] | None = None
    sender: Name | None = None
    senders: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_SENDERS)] | None = None
    receivers: Nodes | None = None
    carrier: Literal["inline", "append", "companion", "isotp", "j1939"] | None = None
    algorithm: Literal["cmac", "gmac", "gcm"] | None = None
    mode: Literal["enforce", "observe"] | None = None
    profile: Name | None = None
    profile_options: dict[str, Any] | None = None
    key: Name | None = None
    mac_bits: MacWidth | None = None
    freshness_bits: Width | None = None
    freshness_full_bits: Width | None = None
    companion_id: CanId | None = None
    flow_control_id: CanId | None = None
    length_bytes: Length | None = None
    dynamic_length: bool | None = None
    header_bytes: Annotated[int, Meta(ge=0, le=4)] | None = None
    area_offset_bytes: Length | None = None
    area_length_bytes: Length | None = None
    link_position_bits: Width | None = None
    link_bits: Width | None = None
    source_address: Address | None = None
    match: Literal["pgn", "id"] | None = None
    other_sources: Literal["deliver", "refuse"] | None = None
    fd: bool | None = None
    brs: bool | None = None
    data_id_bytes: Literal[0, 1, 2, 4] | None = None
    data_id_byte_order: Literal["big", "little"] | None = None
    freshness_align: Literal["left", "right"] | None = None
    freshness_byte_order: Literal["big", "little"] | None = None
    mac_truncation: Literal["high", "low"] | None = None
    reserve_frames: Count | None = None
    cycle_ms: Duration | None = None
    timeout_ms: Duration | None = None


class E2eTable(Struct, frozen=True, kw_only=True, omit_defaults=True):
    profile: Literal[1, 2, 4, 5, 11, 22] | Name
    data_id: Annotated[int, Meta(ge=0, le=0xFFFF_FFFF)] | None = None
    data_ids: Annotated[tuple[Byte, ...], Meta(max_length=16)] = ()
    data_id_mode: Literal["both", "alternating", "low", "nibble"] = "both"
    offset_bytes: Length = 0
    counter_offset_bits: Nibble | None = None
    data_id_offset_bits: Nibble | None = None
    area_offset_bytes: Length = 0
    area_length_bytes: Length | None = None
    max_counter_step: Count = 3
    options: dict[str, Any] = {}


class MessageTable(MessageKeys, frozen=True, kw_only=True):
    e2e: E2eTable | None = None
    meaning: Annotated[str, Meta(pattern=r"\A(?:[0-9a-fA-F]{2})*:[0-9a-fA-F]{8}\Z")] | None = None


class SyncTable(Struct, frozen=True, kw_only=True):
    id: CanId | None = None
    data_id: DataId | None = None
    key: Name | None = None
    master: Name | None = None
    period_ms: Annotated[float, Meta(ge=10, le=3_600_000)] | None = None
    trip_bits: CounterWidth | None = None
    reset_bits: CounterWidth | None = None
    counter_bits: CounterWidth | None = None
    flag_bits: Annotated[int, Meta(ge=0, le=8)] | None = None
    mac_bits: MacWidth | None = None
    trip_wrap_window: Annotated[int, Meta(ge=0, le=1024)] | None = None
    reserve_resets: Annotated[int, Meta(ge=0, le=1024)] | None = None
    sleeps: bool | None = None


class OtherTraffic(Struct, frozen=True, kw_only=True):
    """Frames on the bus that its DBC does not know."""

    id: CanId
    length_bytes: Annotated[int, Meta(ge=0, le=64)] = 8
    cycle_ms: Duration | None = None
    fd: bool = False


class BusTable(MessageKeys, frozen=True, kw_only=True):
    dbc: File | Annotated[tuple[File, ...], Meta(min_length=1, max_length=MAX_FILES)]
    cluster: Name | None = None
    interface: Name = "softcan"
    channel: Name | int | None = None
    options: dict[str, Any] = {}
    encoding: Name | None = None
    bitrate: Bitrate | None = None
    data_bitrate: Bitrate | None = None
    max_load_percent: Annotated[float, Meta(gt=0, le=100)] = USUAL_MAX_LOAD_PERCENT
    min_mac_bits: Annotated[int, Meta(ge=MIN_CMAC_BITS, le=128)] = SAFE_MAC_BITS
    max_pdu_bytes: Length = 4095
    id_ranges: Annotated[tuple[tuple[CanId, CanId], ...], Meta(max_length=MAX_ID_RANGES)] = ()
    former_ids: Annotated[tuple[CanId, ...], Meta(max_length=MAX_MESSAGES)] = ()
    former_key_ids: dict[Name, tuple[CanId, CanId]] = {}
    former_time_ids: dict[str, CanId] = {}
    key_sync_id: CanId | None = None
    key_ids: dict[Name, tuple[CanId, CanId]] = {}
    timekeepers: Annotated[tuple[Name, ...], Meta(max_length=MAX_TIMEKEEPERS)] = ()
    time_ids: dict[str, CanId] = {}
    addresses: Annotated[dict[Name, Address], Meta(max_length=MAX_NODES)] = {}
    sync: SyncTable = SyncTable()
    other_traffic: Annotated[list[OtherTraffic], Meta(max_length=MAX_MESSAGES)] = []
    diagnostic_ids: Annotated[tuple[CanId, ...], Meta(max_length=MAX_MESSAGES)] = ()
    plain: Annotated[tuple[Name, ...], Meta(max_length=MAX_MESSAGES)] = ()
    messages: Annotated[dict[Name, MessageTable], Meta(max_length=MAX_MESSAGES)] = {}


class SignalTable(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: SignalName = field(name="from")
    substitute: float | Name | None = None
    values: dict[Name, float | Name] = {}
    range: Ends | None = None


class RouteTable(Struct, frozen=True, kw_only=True):
    source: Name = field(name="from")
    target: Name = field(name="to")
    action: Literal["resign", "forward", "strip", "sign", "pass", "map", "diagnose"]
    messages: Annotated[tuple[Name, ...], Meta(max_length=MAX_MESSAGES)] = ()
    far_names: Annotated[dict[Name, Name], Meta(max_length=MAX_MESSAGES)] = {}
    far_ids: Annotated[dict[Name, CanId], Meta(max_length=MAX_MESSAGES)] = {}
    id: CanId | None = None
    mask: CanId | None = None
    max_rate_hz: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    accept_weak_source: bool | None = None
    message: Name | None = None
    signals: Annotated[dict[Name, SignalName | float | SignalTable], Meta(max_length=MAX_MAPPED_SIGNALS)] = {}
    on_change: bool | None = None
    nodes: Nodes = ()
    functional_ids: Annotated[tuple[CanId, ...], Meta(max_length=8)] | None = None


class RoleTable(Struct, frozen=True, kw_only=True):
    services: Annotated[tuple[Byte, ...], Meta(max_length=256)] = ()
    identifiers: Identifiers | None = None
    routines: Identifiers | None = None
    only_while: Annotated[dict[SignalName, float | Name | Ends], Meta(max_length=16)] = {}


class DiagnosticsTable(Struct, frozen=True, kw_only=True):
    ca: File | None = None
    barred: Annotated[tuple[Serial, ...], Meta(max_length=MAX_MESSAGES)] = ()
    roles: Annotated[dict[Name, RoleTable], Meta(max_length=64)] = {}


class HsmTable(Struct, frozen=True, kw_only=True):
    backend: Name = "cryptography"
    session_backend: Name | None = None
    passphrase_file: File | None = None
    passphrase_credential: Name | None = None
    options: dict[str, Any] = {}


class NodeTable(Struct, frozen=True, kw_only=True):
    stack: Stack = "secoc"
    hsm: HsmTable | None = None
    fitted: bool = True
    uds_ids: tuple[CanId, CanId] | None = None
    she_routine: DataId = USUAL_SHE_ROUTINE
    she_slots: Annotated[tuple[SheSlot, ...], Meta(max_length=10)] = tuple(range(4, 14))
    she_keys: Annotated[dict[Name, SheSlot], Meta(max_length=MAX_MESSAGES)] = {}
    isotp_block_frames: Annotated[int, Meta(ge=1, le=255)] | None = None
    isotp_separation_ms: Annotated[float, Meta(ge=0, le=127)] = 0


class EnrolmentTable(Struct, frozen=True, kw_only=True):
    ca: File
    certificate: File
    private_key: File


class KeyServiceTable(Struct, frozen=True, kw_only=True):
    node: Name | None = None
    monitors: Nodes = ()
    static_keys: Annotated[tuple[Name, ...], Meta(max_length=MAX_MESSAGES)] = ()
    sync_period_ms: Annotated[float, Meta(ge=100, le=60_000)] = 1000
    rotate_after_s: Annotated[float, Meta(ge=1, le=1e9)] = 3600
    finish_update_after_s: Annotated[float, Meta(ge=1, le=1e9)] = 86_400
    entropy: Annotated[tuple[File, ...], Meta(min_length=1, max_length=8)] = ("kernel",)
    entropy_bits_per_byte: Annotated[float, Meta(ge=0.5, le=8)] = 4
    entropy_stall_s: Duration = 5
    on_entropy_failure: Literal["stop", "continue"] = "stop"
    pool_low_keys: Count | None = None
    pool_high_keys: Count | None = None
    hsm: HsmTable | None = None
    enrolment: EnrolmentTable | None = None


class GatewayTable(Struct, frozen=True, kw_only=True):
    node: Name | None = None
    queue_frames: Annotated[int, Meta(ge=1, le=65_536)] = 256
    max_age_ms: Duration = 100


class CollectorTable(Struct, frozen=True, kw_only=True):
    json: File | None = None
    idsm: File | None = None
    syslog_socket: File = "/dev/log"


class StoresTable(Struct, frozen=True, kw_only=True):
    folder: File = "keys"
    checkpoint_ms: Annotated[float, Meta(ge=100, le=3_600_000)] = 1000


class Document(Struct, frozen=True, kw_only=True):
    format: int
    buses: Annotated[dict[Name, BusTable], Meta(min_length=1, max_length=MAX_BUSES)]
    retired_data_ids: tuple[Annotated[int, Meta(ge=0, le=0xFFFF_FFFF)], ...] = ()
    routes: Annotated[list[RouteTable], Meta(max_length=MAX_ROUTES)] = []
    key_service: KeyServiceTable = KeyServiceTable()
    gateway: GatewayTable = GatewayTable()
    diagnostics: DiagnosticsTable = DiagnosticsTable()
    stores: StoresTable = StoresTable()
    collector: CollectorTable = CollectorTable()
    hsm: HsmTable = HsmTable()
    nodes: Annotated[dict[Name, NodeTable], Meta(max_length=MAX_NODES)] = {}


def given(table: Struct, kind: type[Struct]) -> dict[str, Any]:
    """The keys of `kind` that the file sets in `table`."""
    return {key: value for key in kind.__struct_fields__ if (value := getattr(table, key)) is not None}
