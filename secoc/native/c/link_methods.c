/* The pump's methods that set up its links and ask about them. */
#include "binding.h"

#define MOST_QUEUED_FRAMES 65536U

static bool is_link(const PumpObject *self, unsigned int link)
{
    return expect(link < self->pump->link_count, "link");
}

PyObject *describe_link(PumpObject *self, PyObject *arguments)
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

PyObject *attach(PumpObject *self, PyObject *arguments)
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

PyObject *detach(PumpObject *self, PyObject *arguments)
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

PyObject *link_state(PumpObject *self, PyObject *arguments)
{
    unsigned int number;
    if (!PyArg_ParseTuple(arguments, "I", &number) || !is_link(self, number)) {
        return NULL;
    }
    const Link *link = &self->pump->links[number];
    pump_lock(self->pump);
    uint32_t queued = outbox_count(&link->outbox) + (link->unsent_bytes != 0);
    bool bus_off = link->bus_off;
    unsigned long long offered = link->offered;
    pump_unlock(self->pump);
    return Py_BuildValue("IOK", queued, bus_off ? Py_True : Py_False, offered);
}

PyObject *set_bus_off(PumpObject *self, PyObject *arguments)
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

PyObject *waiting(PumpObject *self, PyObject *arguments)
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
