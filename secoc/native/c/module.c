/* The module `secoc.native._pump`. Its methods hold the GIL, which the pump's thread never needs. */
#include "binding.h"

#include <errno.h>
#include <openssl/crypto.h>

PyObject *none_unless(int cause)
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
    {"vitals", (PyCFunction)vitals, METH_VARARGS, NULL},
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
