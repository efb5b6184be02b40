"""The code that decides to accept, to count and to grant, with the tests that must guard each file.

`make coverage` and `make mutate` both work on this list.

    python -m tools.mutation.targets sources|tests
"""

import sys


def tests_in(package, *topics):
    return [f"tests/{package}/test_{topic}.py" for topic in topics]


def each_of(folder, names, tests):
    return {f"{folder}/{name}.py": tests for name in names.split()}


CONTAINERS = tests_in("secoc", "containers", "container_parts") + tests_in("dbc", "container")
CARRIERS = (
    tests_in("secoc", "carriers", "senders", "station", "ends_in_time")
    + tests_in("protocol", "gaps")
    + CONTAINERS
)
SUPPLIED = tests_in("protocol", "static_rotation") + tests_in("suppliers", "she_loading")
STATIC = (
    tests_in("secoc", "stored_counters", "edited_counters", "single_counter", "static_sync", "other_makers")
    + tests_in("secoc", "renewed_keys")
    + SUPPLIED
)
FOLDERS = tests_in("keymgmt", "folders", "provision") + SUPPLIED
ROUTING = tests_in("gateway", "hops", "table", "maps", "diagnostics")
BYTES = tests_in("protocol", "bytes")
TIME = tests_in("protocol", "runs", "clock", "timekeeper", "member")
TIME_ON_THE_BENCH = tests_in("protocol", "time", "sleep")
KEYS = tests_in("protocol", "wallet", "agent", "issuer", "peers", "service")
KEYS_ON_THE_BENCH = tests_in("protocol", "joins", "changes", "updates", "senders", "moved_ids") + SUPPLIED
MEMBERSHIP = tests_in(
    "protocol",
    "membership",
    "joins",
    "time",
    "sleep",
    "pacing",
    "reports",
    "gaps",
    "moved_ids",
    "static_rotation",
)
TARGETS = {
    "secoc/core/pdu.py": tests_in("secoc", "pdu", "pdu_parts", "other_makers"),
    "secoc/core/freshness/periods.py": tests_in("secoc", "periods", "other_makers"),
    "secoc/core/freshness/static_sync.py": tests_in("secoc", "static_sync"),
    **each_of("secoc/core", "freshness/single_counter single_counters static_keys stored_counters", STATIC),
    "secoc/core/verifier.py": STATIC + CARRIERS + tests_in("protocol", "pacing"),
    **each_of(
        "secoc/core",
        "station reception ids blockade",
        [
            *tests_in("secoc", "station", "recordings", "j1939", "blockade"),
            *tests_in("protocol", "membership", "reports", "moved_ids"),
            *tests_in("native", "pump"),
            *STATIC,
            *CARRIERS,
            *ROUTING,
        ],
    ),
    **each_of("secoc/core/carriers", "ends frame companion isotp", CARRIERS),
    "secoc/core/key_channels.py": tests_in("secoc", "key_transfers"),
    "dbc/container.py": CONTAINERS,
    "secoc/core/containers.py": CARRIERS,
    **each_of("secoc/core/session", "membership working_keys bus_time", MEMBERSHIP),
    **each_of("gateway/routing", "router table", ROUTING),
    "dbc/config/route_rules.py": tests_in("dbc", "route_rules") + tests_in("gateway", "table"),
    **each_of("dbc", "config/addresses trailer_signals planner/former_ids", tests_in("dbc", "safe_defaults")),
    "keymgmt/store.py": tests_in("keymgmt", "key_store") + FOLDERS,
    **each_of("keymgmt/storage", "folder provision static_keys", FOLDERS),
    **each_of("keymgmt/enrolment", "exchange identity", tests_in("keymgmt", "enrolment")),
    **each_of("keymgmt/session", "derivation messages time/frames", BYTES + KEYS + SUPPLIED),
    **each_of("keymgmt/session/time", "runs clock timekeeper member sleep", TIME + TIME_ON_THE_BENCH),
    **each_of(
        "keymgmt/session",
        "agent wallet disk keyring needs admission service peers pages issuer changes owners countdown",
        KEYS + KEYS_ON_THE_BENCH,
    ),
}

if __name__ == "__main__":
    print(
        *(TARGETS if sys.argv[1] == "sources" else sorted({t for tests in TARGETS.values() for t in tests}))
    )
