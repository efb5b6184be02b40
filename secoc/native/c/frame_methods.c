/* The pump's methods by which frames and counts pass between it and Python. */
#include "binding.h"

#include <string.h>

/* ---- Frames from Python ---- */

typedef struct {
    unsigned int subject;
    Frame frame;
    double now;
} Call;

static bool read_call(Call *call, PyObject *arguments, uint32_t subject_count)
{
    const char *data;
    Py_ssize_t length;
    *call = (Call){0};
    if (!PyArg_ParseTuple(arguments, "IIy#bd", &call->subject, &call->frame.can_id, &data, &length,
                          &call->frame.flags, &call->now) ||
        !expect(call->subject < subject_count && length <= CANFD_MAX_DLEN, "frame")) {
        return false;
    }
    call->frame.len = (uint8_t)length;
    memcpy(call->frame.data, data, (size_t)length);
    return true;
}

static void set_time(Pump *pump, double now)
{
    if (pump->running) {
        pump->now = pump_clock(pump);
    } else if (now > pump->now) {
        pump->now = now;
    }
}

/* What Python sends for an item goes on with that item's chain. */
static void begin_call(Pump *pump, const Call *call, uint32_t link)
{
    pump_lock(pump);
    const Line *taken = pump->backlog.taken;
    set_time(pump, call->now);
    pump->source = link;
    pump->arrived = call->now;
    pump->chain = taken != NULL ? taken->items[taken->first].chain : (Chain){0};
}

static PyObject *finish_call(Pump *pump)
{
    links_flush(pump);
    Outcome outcome = pump->last_outcome;
    chain_finish(pump);
    links_flush(pump);
    pump_unlock(pump);
    return PyLong_FromLong(outcome);
}

PyObject *transmit(PumpObject *self, PyObject *arguments)
{
    Call call;
    if (!read_call(&call, arguments, self->pump->link_count)) {
        return NULL;
    }
    begin_call(self->pump, &call, call.subject);
    route_out(self->pump, call.subject, &call.frame, (Account){NONE, NONE, false});
    return finish_call(self->pump);
}

PyObject *pass_on(PumpObject *self, PyObject *arguments)
{
    Call call;
    if (!read_call(&call, arguments, self->pump->link_count)) {
        return NULL;
    }
    begin_call(self->pump, &call, call.subject);
    route_past_guard(self->pump, call.subject, &call.frame);
    return finish_call(self->pump);
}

static End *end_called(Call *call, PyObject *arguments, Pump *pump)
{
    bool known = read_call(call, arguments, pump->end_count) &&
                 expect(pump->ends[call->subject].layout.mac_bits != 0, "end");
    return known ? &pump->ends[call->subject] : NULL;
}

PyObject *receive(PumpObject *self, PyObject *arguments)
{
    Call call;
    End *end = end_called(&call, arguments, self->pump);
    if (end == NULL) {
        return NULL;
    }
    begin_call(self->pump, &call, end->link);
    end_receive_now(self->pump, end, &call.frame, false);
    return finish_call(self->pump);
}

PyObject *send_payload(PumpObject *self, PyObject *arguments)
{
    Call call;
    End *end = end_called(&call, arguments, self->pump);
    if (end == NULL ||
        !expect(call.frame.len >= end->layout.least_length && call.frame.len <= end->layout.length,
                "payload")) {
        return NULL;
    }
    begin_call(self->pump, &call, end->link);
    end_send_now(self->pump, end, &call.frame, NONE);
    return finish_call(self->pump);
}

/* ---- Frames and counts for Python ---- */

PyObject *bell(PumpObject *self, PyObject *unused)
{
    (void)unused;
    return PyLong_FromLong(self->pump->backlog.bell);
}

PyObject *take(PumpObject *self, PyObject *arguments)
{
    Item item;
    double now;
    if (!PyArg_ParseTuple(arguments, "d", &now)) {
        return NULL;
    }
    pump_lock(self->pump);
    set_time(self->pump, now);
    bool taken = backlog_take(self->pump, &item);
    pump_unlock(self->pump);
    if (!taken) {
        Py_RETURN_NONE;
    }
    return Py_BuildValue("iIIy#Bd", (int)item.kind, item.subject, item.frame.can_id, item.frame.data,
                         (Py_ssize_t)item.frame.len, item.frame.flags, item.arrived);
}

PyObject *unmute(PumpObject *self, PyObject *unused)
{
    (void)unused;
    pump_lock(self->pump);
    self->pump->backlog.muted = false;
    pump_unlock(self->pump);
    Py_RETURN_NONE;
}

static bool list_counts(PyObject *counts, uint32_t number, const uint64_t *row)
{
    for (uint32_t column = 0; column < COLUMNS; column++) {
        if (row[column] != 0) {
            PyObject *cell = Py_BuildValue("IIK", number, column, (unsigned long long)row[column]);
            int failed = cell == NULL || PyList_Append(counts, cell) != 0;
            Py_XDECREF(cell);
            if (failed) {
                return false;
            }
        }
    }
    return true;
}

/* The pump gets empty rows in exchange, so that it does not wait while these are read. */
PyObject *collect(PumpObject *self, PyObject *unused)
{
    Pump *pump = self->pump;
    (void)unused;
    Row *empty = realloc(self->spare_rows, (pump->row_count + 1U) * sizeof(Row));
    if (empty == NULL) {
        return PyErr_NoMemory();
    }
    memset(empty, 0, pump->row_count * sizeof(Row));
    pump_lock(pump);
    self->spare_rows = pump->rows;
    pump->rows = empty;
    pump_unlock(pump);
    PyObject *counts = PyList_New(0);
    for (uint32_t row = 0; counts != NULL && row < pump->row_count; row++) {
        if (!list_counts(counts, row, self->spare_rows[row])) {
            Py_CLEAR(counts);
        }
    }
    return counts;
}

PyObject *vitals(PumpObject *self, PyObject *arguments)
{
    unsigned int number;
    if (!PyArg_ParseTuple(arguments, "I", &number) || !expect(number < self->pump->end_count, "end")) {
        return NULL;
    }
    pump_lock(self->pump);
    double verified_at = self->pump->ends[number].carried_at,
           failed_at = self->pump->evidence[number].failed_at;
    pump_unlock(self->pump);
    return Py_BuildValue("dd", verified_at, failed_at);
}

PyObject *suspect(PumpObject *self, PyObject *arguments)
{
    unsigned int number, outcome;
    if (!PyArg_ParseTuple(arguments, "II", &number, &outcome) ||
        !expect(number < self->pump->end_count, "end")) {
        return NULL;
    }
    pump_lock(self->pump);
    Frame frame = self->pump->evidence[number].suspect;
    bool fits = self->pump->evidence[number].suspected_of == outcome;
    pump_unlock(self->pump);
    if (!fits) {
        Py_RETURN_NONE;
    }
    return Py_BuildValue("Iy#B", frame.can_id, frame.data, (Py_ssize_t)frame.len, frame.flags);
}
