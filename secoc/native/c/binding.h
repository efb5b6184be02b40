/* What the files that speak with Python share. `_pump.pyi` describes each method. */
#ifndef SECOC_BINDING_H
#define SECOC_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED /* which has no stable ABI; importing the pump there turns the GIL on */
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>

#include "pump.h"

#define CLOCK_CAPSULE "secoc.clock"
#define COUNTER_CAPSULE "secoc.counter"

typedef struct {
    PyObject ob_base;
    Pump *pump;
    PyObject *counters; /* by end, those that its keys point to */
    Row *spare_rows;
} PumpObject;

/* fields.c. After a failure these do nothing, so a caller checks `PyErr_Occurred` once, at its end. */
bool expect(bool condition, const char *what);
PyObject *field(PyObject *record, const char *name);
uint32_t number_field(PyObject *record, const char *name, uint32_t most);
uint32_t index_field(PyObject *record, const char *name, uint32_t count);
uint32_t optional_field(PyObject *record, const char *name, uint32_t count);
uint8_t length_field(PyObject *record, const char *name);
bool flag_field(PyObject *record, const char *name);
double real_field(PyObject *record, const char *name);
uint32_t size_of(PyObject *list);
PyObject *none_unless_failed(void);

/* module.c. None, or an OSError if `cause` is an errno. */
PyObject *none_unless(int cause);

/* link_methods.c */
PyObject *describe_link(PumpObject *self, PyObject *arguments);
PyObject *attach(PumpObject *self, PyObject *arguments);
PyObject *detach(PumpObject *self, PyObject *arguments);
PyObject *link_state(PumpObject *self, PyObject *arguments);
PyObject *set_bus_off(PumpObject *self, PyObject *arguments);
PyObject *waiting(PumpObject *self, PyObject *arguments);

/* frame_methods.c */
PyObject *transmit(PumpObject *self, PyObject *arguments);
PyObject *pass_on(PumpObject *self, PyObject *arguments);
PyObject *receive(PumpObject *self, PyObject *arguments);
PyObject *send_payload(PumpObject *self, PyObject *arguments);
PyObject *bell(PumpObject *self, PyObject *unused);
PyObject *take(PumpObject *self, PyObject *arguments);
PyObject *unmute(PumpObject *self, PyObject *unused);
PyObject *collect(PumpObject *self, PyObject *unused);
PyObject *vitals(PumpObject *self, PyObject *arguments);
PyObject *suspect(PumpObject *self, PyObject *arguments);

/* load_ends.c */
PyObject *new_clock(PyObject *module, PyObject *unused);
PyObject *new_counter(PyObject *module, PyObject *arguments);
PyObject *describe_end(PumpObject *self, PyObject *arguments);
PyObject *update(PumpObject *self, PyObject *arguments);

/* load_table.c */
PyObject *load(PumpObject *self, PyObject *table);

/* scan.c */
PyObject *scan(PumpObject *self, PyObject *arguments);

#endif
