/* Take a table from Python. The old one serves until the new one is whole. */
#include "binding.h"

typedef struct {
    const Pump *pump;
    Table table;
    uint32_t hop_count;
    uint32_t row_count;
} Draft;

static uint32_t end_field(PyObject *record, const char *name, const Pump *pump)
{
    uint32_t end = index_field(record, name, pump->end_count);
    expect(PyErr_Occurred() || pump->ends[end].layout.mac_bits != 0, name);
    return end;
}

static void read_lengths(Hop *hop, PyObject *record)
{
    PyObject *lengths = field(record, "lengths");
    hop->resizes = lengths != NULL && lengths != Py_None;
    if (hop->resizes) {
        PyArg_ParseTuple(lengths, "III", &hop->lengths[0], &hop->lengths[1], &hop->lengths[2]);
    }
    Py_XDECREF(lengths);
    hop->payload_start = length_field(record, "payload_start");
    hop->payload_end = length_field(record, "payload_end");
    hop->pad_to = length_field(record, "pad_to");
}

static Hop read_hop(const Draft *draft, PyObject *record)
{
    const Pump *pump = draft->pump;
    Hop hop = {.kind = (uint8_t)number_field(record, "kind", HOP_COUNT)};
    hop.row = index_field(record, "row", draft->row_count);
    hop.target = optional_field(record, "target", pump->link_count);
    expect(hop.target != NONE || hop.kind >= HOP_PYTHON, "target");
    hop.subject =
        hop.kind == HOP_SECURE ? end_field(record, "subject", pump) : index_field(record, "subject", NONE);
    hop.resigns = flag_field(record, "resigns");
    hop.value = number_field(record, "value", UINT32_MAX);
    hop.mask = number_field(record, "mask", UINT32_MAX);
    hop.destination = optional_field(record, "destination", NONE);
    hop.rate_hz = real_field(record, "rate_hz");
    hop.burst = real_field(record, "burst");
    hop.far_id = number_field(record, "far_id", UINT32_MAX);
    hop.kept_bits = number_field(record, "kept_bits", UINT32_MAX);
    hop.keeps_flags = flag_field(record, "keeps_flags");
    hop.far_flags = (uint8_t)number_field(record, "far_flags", UINT8_MAX);
    hop.long_flags = (uint8_t)number_field(record, "long_flags", UINT8_MAX);
    hop.checks_name = flag_field(record, "checks_name");
    hop.far_message = optional_field(record, "far_message", NONE);
    read_lengths(&hop, record);
    return hop;
}

/* From a `range`, which this takes over. */
static Hops read_hops(const Draft *draft, PyObject *range)
{
    uint32_t stop = number_field(range, "stop", draft->hop_count);
    uint32_t start = number_field(range, "start", stop);
    Py_XDECREF(range);
    return (Hops){start, stop - start};
}

static void read_entry(Draft *draft, PyObject *record)
{
    Entry entry = {.hops = read_hops(draft, field(record, "hops")), .end = NONE};
    entry.use = (uint8_t)number_field(record, "use", USE_LOOKALIKE);
    if (entry.use >= USE_RECEIVE) {
        entry.end = end_field(record, "end", draft->pump);
    }
    entry.message = optional_field(record, "message", NONE);
    entry.companion_id = optional_field(record, "companion_id", NONE);
    entry.reserved = flag_field(record, "reserved");
    entry.patient = flag_field(record, "patient");
    uint32_t link = index_field(record, "link", draft->pump->link_count);
    Match match = number_field(record, "match", BY_PGN);
    entry.segments = flag_field(record, "segments");
    entry.listed = match != BY_PGN;
    uint32_t value = number_field(record, "value", UINT32_MAX);
    if (expect(match >= BY_ID, "match")) {
        table_add(&draft->table, link, match, value, &entry);
    }
}

static void read_parts(Draft *draft, PyObject *hops, PyObject *entries, PyObject *exits, PyObject *buses)
{
    const Pump *pump = draft->pump;
    uint32_t entry_count = size_of(entries);
    draft->hop_count = size_of(hops);
    if (!expect(size_of(exits) == pump->end_count && size_of(buses) == pump->link_count, "table")) {
        return;
    }
    if (!table_make(&draft->table, pump, draft->hop_count, entry_count)) {
        PyErr_NoMemory();
        return;
    }
    for (uint32_t at = 0; at < draft->hop_count; at++) {
        draft->table.hops[at] = read_hop(draft, PyList_GetItem(hops, at));
    }
    for (uint32_t at = 0; at < entry_count; at++) {
        read_entry(draft, PyList_GetItem(entries, at));
    }
    for (uint32_t end = 0; end < pump->end_count; end++) {
        draft->table.exits[end] = read_hops(draft, Py_NewRef(PyList_GetItem(exits, end)));
    }
    for (uint32_t link = 0; link < pump->link_count; link++) {
        draft->table.buses[link].patterns = read_hops(draft, field(PyList_GetItem(buses, link), "patterns"));
        draft->table.buses[link].middle = flag_field(PyList_GetItem(buses, link), "middle");
    }
}

static void read_transfer_ids(Table *table, PyObject *patterns)
{
    if (!expect(size_of(patterns) <= TRANSFER_PATTERNS, "transfer_ids")) {
        return;
    }
    table->transfer_id_count = size_of(patterns);
    for (uint32_t at = 0; at < table->transfer_id_count && !PyErr_Occurred(); at++) {
        Pattern *pattern = &table->transfer_ids[at];
        PyArg_ParseTuple(PyList_GetItem(patterns, at), "II", &pattern->value, &pattern->mask);
    }
}

static void read_latency_limits(Table *table, PyObject *limits)
{
    uint32_t limit_count = secoc_min(size_of(limits), LATENCY_BUCKETS);
    for (uint32_t at = 0; at < limit_count && !PyErr_Occurred(); at++) {
        table->latency_limits[at] = PyFloat_AsDouble(PyList_GetItem(limits, at));
    }
}

PyObject *load(PumpObject *self, PyObject *table)
{
    Pump *pump = self->pump;
    Draft draft = {.pump = pump, .row_count = number_field(table, "row_count", 1U << 20U)};
    PyObject *hops = field(table, "hops"), *entries = field(table, "entries");
    PyObject *exits = field(table, "exits"), *buses = field(table, "buses");
    PyObject *limits = field(table, "latency_limits"), *transfer_ids = field(table, "transfer_ids");
    read_parts(&draft, hops, entries, exits, buses);
    read_latency_limits(&draft.table, limits);
    read_transfer_ids(&draft.table, transfer_ids);
    Py_XDECREF(transfer_ids);
    Py_XDECREF(hops);
    Py_XDECREF(entries);
    Py_XDECREF(exits);
    Py_XDECREF(buses);
    Py_XDECREF(limits);
    if (!PyErr_Occurred()) {
        pump_lock(pump);
        bool has_rows = counts_grow(pump, draft.row_count);
        if (has_rows) {
            Table replaced = pump->table;
            pump->table = draft.table;
            draft.table = replaced;
        }
        pump_unlock(pump);
        if (!has_rows) {
            PyErr_NoMemory();
        }
    }
    table_free(&draft.table);
    return none_unless_failed();
}
