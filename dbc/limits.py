"""Limits on what users bring. docs/configuration.md states them."""

from dbc.algorithms import Algorithm

MAX_DATABASE_BYTES = 16 << 20
MAX_ARXML_BYTES = 64 << 20  # in all the files of a bus
MAX_ARXML_TAGS = 3_000_000
MAX_ARXML_DEPTH = 200
MAX_TOML_BYTES = 4 << 20
MAX_TOML_MARKS = 500_000  # of = . [ and {, each of which can cost a table
MAX_SECRET_BYTES = 4096
MAX_STORE_BYTES = 64 << 20
MAX_LOG_LINE_CHARS = 140_000  # the longest PDU, in hex
MAX_LOG_BLOCK_BYTES = 16 << 20  # Vector's tools write 128 KiB
MAX_BUSES = 64
MAX_MESSAGES = 10_000  # per bus
MAX_SIGNALS = 200_000  # in a vehicle
MAX_STATEMENTS = 500_000  # per DBC
MAX_VEHICLE_MESSAGES = 20_000
MAX_VEHICLE_PAYLOAD_BYTES = 2_000_000  # of one of each message
MAX_ROUTES = 1000
MAX_MAPPED_SIGNALS = 1000  # of one route
MAX_REPAIRS = 50_000
MAX_NODES = 250
MAX_SENDERS = 8  # of one message
MAX_NAME_CHARS = 200
MAX_PDU_BYTES = 65_535
MAX_NESTING = 16

MIN_BITRATE, MAX_BITRATE = 5_000, 20_000_000
MIN_CMAC_BITS = Algorithm.CMAC.least_mac_bits
SAFE_MAC_BITS = 56  # guessing at full bus rate then takes tens of thousands of years
