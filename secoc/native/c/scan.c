/* Run the records of a log through a pump that has no thread, for as long as Python is not needed. */
#include "binding.h"
#include "logs.h"

#include <string.h>

#define MOST_CHANNELS 64U

typedef struct {
    PyObject *name;
    const char *text;
    Py_ssize_t length;
    unsigned int link;
} Channel;

typedef struct {
    Channel channels[MOST_CHANNELS];
    uint32_t channel_count;
    double timestamp;
    double longest_gap_s;
    const Channel *channel; /* of the latest line */
    char direction[2];
} Playback;

static void read_channels(Playback *playback, PyObject *channels, const Pump *pump)
{
    playback->channel_count = secoc_min(size_of(channels), MOST_CHANNELS);
    for (uint32_t at = 0; at < playback->channel_count && !PyErr_Occurred(); at++) {
        Channel *channel = &playback->channels[at];
        if (PyArg_ParseTuple(PyList_GetItem(channels, at), "UI", &channel->name, &channel->link) &&
            expect(channel->link < pump->link_count, "link")) {
            channel->text = PyUnicode_AsUTF8AndSize(channel->name, &channel->length);
        }
    }
}

static const Channel *channel_of(const Playback *playback, const LogLine *line)
{
    for (uint32_t at = 0; at < playback->channel_count; at++) {
        const Channel *channel = &playback->channels[at];
        if ((size_t)channel->length == line->channel_length &&
            memcmp(channel->text, line->channel, line->channel_length) == 0) {
            return channel;
        }
    }
    return NULL;
}

/* Time stands still where the log jumps back, and a long gap is sleep. */
static double step_to(const Playback *playback, double timestamp)
{
    double step = timestamp - playback->timestamp;
    return step < 0 ? 0 : (step > playback->longest_gap_s ? playback->longest_gap_s : step);
}

/* Move what the line has given to Python's hops into the list, with the line's time. */
static bool gather(Pump *pump, const Playback *playback, PyObject *deliveries)
{
    Item item;
    while (backlog_take_hop(pump, &item)) {
        PyObject *delivery = Py_BuildValue("IIy#BdOs", item.subject, item.frame.can_id, item.frame.data,
                                           (Py_ssize_t)item.frame.len, item.frame.flags, playback->timestamp,
                                           playback->channel->name, playback->direction);
        int failed = delivery == NULL || PyList_Append(deliveries, delivery) != 0;
        Py_XDECREF(delivery);
        if (failed) {
            return false;
        }
    }
    return true;
}

PyObject *scan(PumpObject *self, PyObject *arguments)
{
    Pump *pump = self->pump;
    Playback playback = {0};
    const char *chunk;
    Py_ssize_t size, offset, lines = 0;
    PyObject *channels, *deliveries;
    static LogReader *const readers[] = {candump_read, asc_read, blf_read};
    LogForm form;
    unsigned int kind;
    int has_hex_names;
    double now, due;
    if (!PyArg_ParseTuple(arguments, "y#n(Idp)OddddO!", &chunk, &size, &offset, &kind, &form.began_s,
                          &has_hex_names, &channels, &now, &playback.timestamp, &due, &playback.longest_gap_s,
                          &PyList_Type, &deliveries)) {
        return NULL;
    }
    read_channels(&playback, channels, pump);
    form.has_hex_names = has_hex_names != 0;
    if (!expect(!pump->running && offset >= 0 && offset <= size && kind < sizeof readers / sizeof *readers,
                "log")) {
        return NULL;
    }
    const char *text = &chunk[offset];
    while (!backlog_wants_python(pump)) {
        LogLine line;
        const char *next = readers[kind](text, &chunk[size], &form, &line);
        const Channel *channel = next != NULL ? channel_of(&playback, &line) : NULL;
        double then = channel != NULL ? now + step_to(&playback, line.timestamp) : now;
        if (channel == NULL || then >= due || then >= pump->halves_due) {
            break;
        }
        pump->source = channel->link;
        now = pump->now = pump->arrived = then;
        playback.timestamp = line.timestamp;
        playback.channel = channel;
        playback.direction[0] = line.direction;
        route_frame(pump, channel->link, &line.frame);
        if (!gather(pump, &playback, deliveries)) {
            return NULL;
        }
        text = next;
        lines++;
    }
    return Py_BuildValue("nnddOs", (Py_ssize_t)(text - chunk), lines, now, playback.timestamp,
                         lines != 0 ? playback.channel->name : Py_None, playback.direction);
}
