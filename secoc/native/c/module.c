/* The module `secoc.native._pump`. Its methods hold the GIL, which the pump's thread never needs. */
#include "binding.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <string.h>

#define MOST_QUEUED_FRAMES 65536U

static PyObject *none_unless(int cause)
{
    errno = cause;
    return cause != 0 ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    unsigned int link_count, end_count;
    (void)keywords;
    if (!PyArg_ParseTuple(arguments, "II", &link_count, &end_count) ||
        !expect(link_count <= UINT8_MAX && end_count <= UINT16_MAX, "size")) {
        return NULL;
    }
    PumpObject *self = (PumpObject *)PyType_GenericAlloc(type, 0);
    if (self == NULL) {
        return NULL;
    }
    self->counters = PyList_New(end_count);
    if (self->counters != NULL && (self->pump = pump_new(link_count, end_count)) == NULL) {
        PyErr_SetFromErrno(PyExc_OSError);
    }
    if (self->pump == NULL) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void destroy(PumpObject *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    if (self->pump != NULL) {
        pump_free(self->pump);
    }
    Py_XDECREF(self->counters);
    free(self->spare_rows);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *start(PumpObject *self, PyObject *unused)
{
    (void)unused;
    return none_unless(pump_start(self->pump));
}

static PyObject *stop(PumpObject *self, PyObject *unused)
{
    (void)unused;
    pump_stop(self->pump);
    Py_RETURN_NONE;
}

static PyObject *step(PumpObject *self, PyObject *arguments)
{
    double now;
    if (!PyArg_ParseTuple(arguments, "d", &now) || !expect(!self->pump->running, "step")) {
        return NULL;
    }
    pump_step(self->pump, now);
    Py_RETURN_NONE;
}

static PyObject *deadline(PumpObject *self, PyObject *unused)
{
    (void)unused;
    pump_lock(self->pump);
    double due = pump_deadline(self->pump);
    pump_unlock(self->pump);
    return PyFloat_FromDouble(due);
}

/* ---- Links ---- */

static bool is_link(const PumpObject *self, unsigned int link)
{
    return expect(link < self->pump->link_count, "link");
}

static PyObject *describe_link(PumpObject *self, PyObject *arguments)
{
    unsigned int number, capacity;
    int fd;
    double max_age_s;
    if (!PyArg_ParseTuple(arguments, "IpId", &number, &fd, &capacity, &max_age_s) || !is_link(self, number) ||
        !expect(self->pump->links[number].outbox.ordinary.frames == NULL && capacity <= MOST_QUEUED_FRAMES,
                "outbox")) {
        return NULL;
    }
    Queued *frames = calloc(capacity + 1U + SEGMENT_CAPACITY, sizeof *frames);
    if (frames == NULL) {
        return PyErr_NoMemory();
    }
    pump_lock(self->pump);
    self->pump->links[number].fd = fd != 0;
    self->pump->links[number].outbox = (Outbox){.ordinary.frames = frames,
                                                .segments.frames = &frames[capacity + 1U],
                                                .capacity = capacity,
                                                .max_age_s = max_age_s,
                                                .segment_left_at = -INFINITY};
    pump_unlock(self->pump);
    Py_RETURN_NONE;
}

static PyObject *attach(PumpObject *self, PyObject *arguments)
{
    unsigned int link;
    int socket, softcan;
    if (!PyArg_ParseTuple(arguments, "Iip", &link, &socket, &softcan) || !is_link(self, link)) {
        return NULL;
    }
    pump_lock(self->pump);
    int cause = link_attach(self->pump, link, socket, softcan != 0);
    pump_unlock(self->pump);
    return none_unless(cause);
}

static PyObject *detach(PumpObject *self, PyObject *arguments)
{
    unsigned int link;
    if (!PyArg_ParseTuple(arguments, "I", &link) || !is_link(self, link)) {
        return NULL;
    }
    pump_lock(self->pump);
    link_detach(self->pump, link);
    pump_unlock(self->pump);
    Py_RETURN_NONE;
}

static PyObject *link_state(PumpObject *self, PyObject *arguments)
{
    unsigned int number;
    if (!PyArg_ParseTuple(arguments, "I", &number) || !is_link(self, number)) {
        return NULL;
    }
    const Link *link = &self->pump->links[number];
    pump_lock(self->pump);
    uint32_t queued = outbox_count(&link->outbox) + (link->unsent_bytes != 0);
    bool bus_off = link->bus_off;
    pump_unlock(self->pump);
    return Py_BuildValue("IO", queued, bus_off ? Py_True : Py_False);
}

static PyObject *set_bus_off(PumpObject *self, PyObject *arguments)
{
    unsigned int number;
    int bus_off;
    if (!PyArg_ParseTuple(arguments, "Ip", &number, &bus_off) || !is_link(self, number)) {
        return NULL;
    }
    pump_lock(self->pump);
    self->pump->links[number].has_driver = true;
    link_set_bus_off(self->pump, number, bus_off != 0);
    pump_unlock(self->pump);
    Py_RETURN_NONE;
}

static PyObject *waiting(PumpObject *self, PyObject *arguments)
{
    unsigned int link, id;
    if (!PyArg_ParseTuple(arguments, "II", &link, &id) || !is_link(self, link)) {
        return NULL;
    }
    pump_lock(self->pump);
    uint32_t frames = outbox_backlog(&self->pump->links[link].outbox, id);
    pump_unlock(self->pump);
    return PyLong_FromUnsignedLong(frames);
}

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
    const Backlog *backlog = &pump->backlog;
    pump_lock(pump);
    set_time(pump, call->now);
    pump->source = link;
    pump->arrived = call->now;
    pump->chain = backlog->taken ? backlog->items[backlog->first].chain : (Chain){0};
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

static PyObject *transmit(PumpObject *self, PyObject *arguments)
{
    Call call;
    if (!read_call(&call, arguments, self->pump->link_count)) {
        return NULL;
    }
    begin_call(self->pump, &call, call.subject);
    route_out(self->pump, call.subject, &call.frame, (Account){NONE, NONE});
    return finish_call(self->pump);
}

static PyObject *pass_on(PumpObject *self, PyObject *arguments)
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

static PyObject *receive(PumpObject *self, PyObject *arguments)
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

static PyObject *send_payload(PumpObject *self, PyObject *arguments)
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

static PyObject *bell(PumpObject *self, PyObject *unused)
{
    (void)unused;
    return PyLong_FromLong(self->pump->backlog.bell);
}

static PyObject *take(PumpObject *self, PyObject *arguments)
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

static PyObject *unmute(PumpObject *self, PyObject *unused)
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
static PyObject *collect(PumpObject *self, PyObject *unused)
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

static PyObject *suspect(PumpObject *self, PyObject *arguments)
{
    unsigned int number, outcome;
    if (!PyArg_ParseTuple(arguments, "II", &number, &outcome) ||
        !expect(number < self->pump->end_count, "end")) {
        return NULL;
    }
    pump_lock(self->pump);
    Frame frame = self->pump->ends[number].suspect;
    bool fits = self->pump->ends[number].suspected_of == outcome;
    pump_unlock(self->pump);
    if (!fits) {
        Py_RETURN_NONE;
    }
    return Py_BuildValue("Iy#B", frame.can_id, frame.data, (Py_ssize_t)frame.len, frame.flags);
}

static PyObject *aes_library(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return PyUnicode_FromString(OpenSSL_version(OPENSSL_VERSION));
}

static PyMethodDef methods[] = {
    {"start", (PyCFunction)start, METH_NOARGS, NULL},
    {"stop", (PyCFunction)stop, METH_NOARGS, NULL},
    {"step", (PyCFunction)step, METH_VARARGS, NULL},
    {"deadline", (PyCFunction)deadline, METH_NOARGS, NULL},
    {"describe_link", (PyCFunction)describe_link, METH_VARARGS, NULL},
    {"describe_end", (PyCFunction)describe_end, METH_VARARGS, NULL},
    {"load", (PyCFunction)load, METH_O, NULL},
    {"update", (PyCFunction)update, METH_VARARGS, NULL},
    {"attach", (PyCFunction)attach, METH_VARARGS, NULL},
    {"detach", (PyCFunction)detach, METH_VARARGS, NULL},
    {"link_state", (PyCFunction)link_state, METH_VARARGS, NULL},
    {"set_bus_off", (PyCFunction)set_bus_off, METH_VARARGS, NULL},
    {"waiting", (PyCFunction)waiting, METH_VARARGS, NULL},
    {"transmit", (PyCFunction)transmit, METH_VARARGS, NULL},
    {"pass_on", (PyCFunction)pass_on, METH_VARARGS, NULL},
    {"receive", (PyCFunction)receive, METH_VARARGS, NULL},
    {"send", (PyCFunction)send_payload, METH_VARARGS, NULL},
    {"scan", (PyCFunction)scan, METH_VARARGS, NULL},
    {"bell", (PyCFunction)bell, METH_NOARGS, NULL},
    {"take", (PyCFunction)take, METH_VARARGS, NULL},
    {"unmute", (PyCFunction)unmute, METH_NOARGS, NULL},
    {"suspect", (PyCFunction)suspect, METH_VARARGS, NULL},
    {"collect", (PyCFunction)collect, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMethodDef functions[] = {
    {"new_clock", new_clock, METH_NOARGS, NULL},
    {"new_counter", new_counter, METH_VARARGS, NULL},
    {"aes_library", aes_library, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__pump(void);

PyMODINIT_FUNC PyInit__pump(void)
{
    static PyType_Slot slots[] = {
        {Py_tp_new, create}, {Py_tp_dealloc, destroy}, {Py_tp_methods, methods}, {0, NULL}};
    static PyType_Spec spec = {"secoc.native._pump.Pump", sizeof(PumpObject), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_pump", .m_size = -1,
                                     .m_methods = functions};
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module != NULL ? PyType_FromSpec(&spec) : NULL;
    if (type == NULL || PyModule_AddObjectRef(module, "Pump", type) != 0) {
        Py_CLEAR(module);
    }
    Py_XDECREF(type);
    return module;
}
