/* Take ends, keys and periods from Python. All is prepared first, and the lock is held only for a swap. */
#include "binding.h"

#include <math.h>

static void free_clock(PyObject *capsule)
{
    free(PyCapsule_GetPointer(capsule, CLOCK_CAPSULE));
}

static void free_counter(PyObject *capsule)
{
    free(PyCapsule_GetPointer(capsule, COUNTER_CAPSULE));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static PyObject *zeros_in_capsule(size_t size, const char *name, PyCapsule_Destructor release)
{
    void *memory = calloc(1, size);
    PyObject *capsule = memory != NULL ? PyCapsule_New(memory, name, release) : PyErr_NoMemory();
    if (capsule == NULL) {
        free(memory);
    }
    return capsule;
}

PyObject *new_clock(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return zeros_in_capsule(sizeof(Clock), CLOCK_CAPSULE, free_clock);
}

PyObject *new_counter(PyObject *module, PyObject *arguments)
{
    PyObject *clock;
    unsigned int gap_period, gap_wraps;
    (void)module;
    if (!PyArg_ParseTuple(arguments, "OII", &clock, &gap_period, &gap_wraps)) {
        return NULL;
    }
    const Clock *time = PyCapsule_GetPointer(clock, CLOCK_CAPSULE);
    PyObject *capsule =
        time != NULL ? zeros_in_capsule(sizeof(Counter), COUNTER_CAPSULE, free_counter) : NULL;
    if (capsule != NULL) {
        Counter *counter = PyCapsule_GetPointer(capsule, COUNTER_CAPSULE);
        *counter = (Counter){.clock = time, .gap_period = gap_period, .gap_wraps = gap_wraps};
        PyCapsule_SetContext(capsule, Py_NewRef(clock));
    }
    return capsule;
}

static secoc_layout read_layout(PyObject *shape)
{
    secoc_layout layout = {.full_bits = 64};
    layout.length = length_field(shape, "length");
    layout.least_length = (uint16_t)number_field(shape, "least_length", layout.length);
    layout.area_offset = (uint16_t)number_field(shape, "area_offset", layout.least_length);
    layout.area_length =
        (uint16_t)optional_field(shape, "area_length", 1U + layout.least_length - layout.area_offset);
    layout.link_bits = (uint16_t)number_field(shape, "link_bits", 8U * layout.least_length);
    layout.link_position = (uint16_t)number_field(shape, "link_position", UINT16_MAX);
    layout.mac_bits = (uint8_t)number_field(shape, "mac_bits", 128);
    layout.freshness_bits = (uint8_t)number_field(shape, "freshness_bits", 64);
    layout.header_bytes = (uint8_t)number_field(shape, "header_bytes", 4);
    layout.dynamic = flag_field(shape, "dynamic");
    layout.addressed = flag_field(shape, "addressed");
    uint32_t trailer_bytes = (7U + layout.freshness_bits + layout.mac_bits + layout.link_bits) / 8U;
    layout.trailer_bytes = (uint8_t)trailer_bytes;
    expect(layout.mac_bits != 0 && layout.freshness_bits >= 2 && trailer_bytes <= SECOC_TRAILER_BYTES,
           "trailer");
    expect(layout.link_bits == 0 || layout.link_position + layout.link_bits <= 8 * layout.least_length,
           "link");
    return layout;
}

PyObject *describe_end(PumpObject *self, PyObject *arguments)
{
    Pump *pump = self->pump;
    unsigned int number;
    PyObject *shape;
    if (!PyArg_ParseTuple(arguments, "IO", &number, &shape) ||
        !expect(number < pump->end_count && pump->ends[number].layout.mac_bits == 0, "end")) {
        return NULL;
    }
    End end = {.layout = read_layout(shape), .row = pump->link_count + number, .standing.lacking = NO_KEY};
    end.data_id = (uint16_t)number_field(shape, "data_id", UINT16_MAX);
    end.evidence = &pump->evidence[number];
    end.carried_at = end.evidence->failed_at = -INFINITY;
    end.link = index_field(shape, "link", pump->link_count);
    end.carrier = (uint8_t)number_field(shape, "carrier", SECOC_COMPANION);
    end.companion_id = optional_field(shape, "companion_id", NONE);
    end.dbc_length = length_field(shape, "dbc_length");
    end.flags = (uint8_t)number_field(shape, "flags", UINT8_MAX);
    end.fd_flags = (uint8_t)number_field(shape, "fd_flags", UINT8_MAX);
    bool apart = end.carrier == SECOC_COMPANION;
    uint32_t longest = end.layout.header_bytes + end.layout.length + (apart ? 0U : end.layout.trailer_bytes);
    if (!expect(longest <= CANFD_MAX_DLEN, "PDU")) {
        return NULL;
    }
    if (apart && (end.halves = calloc(1, sizeof *end.halves)) == NULL) {
        return PyErr_NoMemory();
    }
    pump_lock(pump);
    pump->ends[number] = end;
    pump_unlock(pump);
    Py_RETURN_NONE;
}

typedef struct {
    uint32_t end;
    Standing standing;
    PyObject *counters;
} Change;

static void read_keys(Change *change, PyObject *values, const End *ends)
{
    Standing *standing = &change->standing;
    uint32_t key_count = size_of(values);
    if (!expect(PyErr_Occurred() || PyTuple_Size(change->counters) == key_count, "number of counters")) {
        return;
    }
    if (key_count > 1U && (standing->others = calloc(key_count - 1U, sizeof(Key))) == NULL) {
        PyErr_NoMemory();
        return;
    }
    standing->key_count = key_count;
    for (uint32_t at = 0; at < key_count && !PyErr_Occurred(); at++) {
        PyObject *value = PyList_GetItem(values, at);
        Counter *counter = PyCapsule_GetPointer(PyTuple_GetItem(change->counters, at), COUNTER_CAPSULE);
        if (counter != NULL && expect(PyBytes_Size(value) == SECOC_BLOCK_BYTES, "key") &&
            !key_open(key_at(standing, at), (const uint8_t *)PyBytes_AsString(value),
                      &ends[change->end].layout, counter)) {
            PyErr_SetString(PyExc_RuntimeError, "OpenSSL refuses an AES key");
        }
    }
}

static void read_change(Change *change, PyObject *record, const Pump *pump)
{
    change->end = index_field(record, "end", pump->end_count);
    expect(PyErr_Occurred() || pump->ends[change->end].layout.mac_bits != 0, "end");
    change->standing.lacking = number_field(record, "lacking", UNAVAILABLE);
    expect(change->standing.lacking >= NO_KEY, "reason");
    change->standing.unbroken_s = real_field(record, "unbroken_s");
    change->standing.observe = flag_field(record, "observe");
    change->standing.listening = flag_field(record, "listening");
    change->standing.diverted = flag_field(record, "diverted");
    change->counters = field(record, "counters");
    PyObject *values = field(record, "keys");
    read_keys(change, values, pump->ends);
    Py_XDECREF(values);
}

typedef struct {
    Clock *clock;
    Clock time;
} Tick;

static void read_tick(Tick *tick, PyObject *record)
{
    PyObject *capsule;
    if (!PyErr_Occurred() && PyArg_ParseTuple(record, "OIId", &capsule, &tick->time.period, &tick->time.floor,
                                              &tick->time.trusted_until)) {
        tick->clock = PyCapsule_GetPointer(capsule, CLOCK_CAPSULE);
    }
}

/* Afterwards each change holds what it has replaced. */
static void swap_in(PumpObject *self, const Tick *ticks, uint32_t tick_count, Change *changes,
                    uint32_t change_count)
{
    Pump *pump = self->pump;
    pump_lock(pump);
    for (uint32_t at = 0; at < tick_count; at++) {
        *ticks[at].clock = ticks[at].time;
    }
    for (uint32_t at = 0; at < change_count && !pump->stopped; at++) {
        Standing replaced = pump->ends[changes[at].end].standing;
        pump->ends[changes[at].end].standing = changes[at].standing;
        changes[at].standing = replaced;
        secoc_wipe(&replaced, sizeof replaced);
    }
    pump_unlock(pump);
    for (uint32_t at = 0; at < change_count; at++) {
        PyList_SetItem(self->counters, changes[at].end, Py_NewRef(changes[at].counters));
    }
}

PyObject *update(PumpObject *self, PyObject *arguments)
{
    PyObject *times, *standings;
    if (!PyArg_ParseTuple(arguments, "OO", &times, &standings)) {
        return NULL;
    }
    uint32_t tick_count = size_of(times), change_count = size_of(standings);
    Tick *ticks = calloc(tick_count + 1U, sizeof *ticks);
    Change *changes = calloc(change_count + 1U, sizeof *changes);
    if (ticks == NULL || changes == NULL) {
        tick_count = change_count = 0;
        PyErr_NoMemory();
    }
    for (uint32_t at = 0; at < tick_count; at++) {
        read_tick(&ticks[at], PyList_GetItem(times, at));
    }
    for (uint32_t at = 0; at < change_count; at++) {
        read_change(&changes[at], PyList_GetItem(standings, at), self->pump);
    }
    if (!PyErr_Occurred()) {
        swap_in(self, ticks, tick_count, changes, change_count);
    }
    for (uint32_t at = 0; at < change_count; at++) {
        standing_free(&changes[at].standing);
        Py_XDECREF(changes[at].counters);
    }
    free(ticks);
    free(changes);
    return none_unless_failed();
}
