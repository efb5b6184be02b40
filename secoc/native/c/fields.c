/* Read the fields of Python's records by name, within the bounds that the pump relies on. */
#include "binding.h"

bool expect(bool condition, const char *what)
{
    if (!condition && !PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "the pump cannot take this %s", what);
    }
    return !PyErr_Occurred();
}

/* A new reference, or NULL. */
PyObject *field(PyObject *record, const char *name)
{
    return PyErr_Occurred() ? NULL : PyObject_GetAttrString(record, name);
}

/* It takes over the reference. */
static uint32_t as_number(PyObject *value, const char *name, uint64_t limit)
{
    if (value == NULL) {
        return 0;
    }
    unsigned long long number = PyLong_AsUnsignedLongLong(value);
    Py_DECREF(value);
    return expect(number < limit, name) ? (uint32_t)number : 0U;
}

uint32_t number_field(PyObject *record, const char *name, uint32_t most)
{
    return as_number(field(record, name), name, (uint64_t)most + 1U);
}

uint32_t index_field(PyObject *record, const char *name, uint32_t count)
{
    return as_number(field(record, name), name, count);
}

uint32_t optional_field(PyObject *record, const char *name, uint32_t count)
{
    PyObject *value = field(record, name);
    if (value == Py_None) {
        Py_DECREF(value);
        return NONE;
    }
    return as_number(value, name, count);
}

uint8_t length_field(PyObject *record, const char *name)
{
    return (uint8_t)number_field(record, name, CANFD_MAX_DLEN);
}

bool flag_field(PyObject *record, const char *name)
{
    return number_field(record, name, 1) != 0;
}

double real_field(PyObject *record, const char *name)
{
    PyObject *value = field(record, name);
    double real = value != NULL ? PyFloat_AsDouble(value) : 0;
    Py_XDECREF(value);
    return real;
}

uint32_t size_of(PyObject *list)
{
    Py_ssize_t size = PyErr_Occurred() ? 0 : PyList_Size(list);
    return expect(size >= 0 && size < (1 << 23), "list") ? (uint32_t)size : 0U;
}

PyObject *none_unless_failed(void)
{
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
