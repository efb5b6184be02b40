/*
 * The short way for the usual frame: an appended trailer of whole bytes under session
 * keys, with the next counter in the present period, while nothing waits. `generate` has worked out where
 * each part of such a PDU lies. Any other frame, and one whose MAC is wrong, is left untouched for traffic.c.
 */
#include "messages.h"

SECOC_QUICK void report_success(secoc_node *node, secoc_event event, uint32_t message)
{
    const secoc_port *port = node->port;
    node->counts[event]++;
    if (port->report != NULL) {
        port->report(port->context, event, message);
    }
}

/* The stream's last freshness value, if one more step in it is all that is needed. */
SECOC_QUICK secoc_freshness *usual_freshness(secoc_node *node, const secoc_vitals *vitals,
                                             const secoc_time *time, secoc_stream *stream, uint32_t now)
{
    const secoc_run *run = stream->keys[0].run;
    uint32_t busy = (uint32_t)node->entered | node->queued_count | vitals->held | (uint32_t)time->holding;
    if ((busy != 0U) || (run != time->sending) || (run == NULL) ||
        (SECOC_WITH_MOVED_IDS && node->hears_former) || ((now - run->heard_at) >= node->tables->trust_ms) ||
        secoc_has_stood_still(node, now)) {
        return NULL;
    }
    secoc_freshness *last = &stream->last[run->slot];
    return ((last->period == run->now.period) && (last->low <= (UINT32_MAX - SECOC_STEP))) ? last : NULL;
}

/* Returns the trailer, or NULL if AES has failed. `copy`, unless it is NULL, gets the payload too. */
SECOC_QUICK const uint8_t *next_trailer(secoc_node *node, const secoc_message *message, const secoc_key *key,
                                        const secoc_freshness *last, const uint8_t *payload, uint8_t *copy)
{
    const secoc_shape *shape = message->shape;
    uint32_t *input = &node->crypto.input[SECOC_INPUT_START];
    uint8_t *area = &((uint8_t *)input)[2];
    uint32_t at = shape->layout.length;
    uint8_t *end = &area[at];
    secoc_store_big((uint8_t *)input, (uint32_t)message->data_id << 16U);
    secoc_store_big(end, last->period);
    secoc_store_big(&end[4], last->low + SECOC_STEP);
    secoc_pad(&end[8]);
    do {
        at = secoc_less(at, 4U);
        uint32_t word = secoc_load_little(&payload[at]);
        secoc_store_little(&area[at], word);
        if (copy != NULL) {
            secoc_store_little(&copy[at], word);
        }
    } while (at != 0U);
    uint32_t *mac = &input[shape->last_word];
    if (!secoc_chain(node->port, key, key->subkey, input, mac)) {
        return NULL;
    }
    secoc_store_big((uint8_t *)&mac[-1], last->low + SECOC_STEP);
    return &((const uint8_t *)&mac[-1])[4U - shape->sent_bytes];
}

bool secoc_quick_send(secoc_node *node, uint32_t message, const uint8_t *data, secoc_result *result)
{
    const secoc_port *port = node->port;
    uint32_t now = port->now_ms(port->context);
    const secoc_message *entry = &node->tables->messages[message];
    const secoc_shape *shape = entry->shape;
    secoc_vitals *vitals = &node->vitals[message];
    secoc_time *time = secoc_time_of(node, entry);
    secoc_stream *stream = &node->streams[entry->stream - 1U];
    secoc_freshness *last = usual_freshness(node, vitals, time, stream, now);
    if ((last == NULL) || node->bus_off[shape->bus]) {
        return false;
    }
    node->entered = true;
    time->offered = true;
    vitals->sealed_at = now;
    secoc_frame frame = {node->out, entry->id, shape->frame_bytes, shape->frame_flags, shape->bus};
    const uint8_t *trailer = next_trailer(node, entry, &stream->keys[0].key, last, data, node->out);
    if (trailer != NULL) {
        uint8_t *to = &node->out[shape->quick_bytes];
        uint32_t at = shape->layout.trailer_bytes;
        secoc_store_little(&to[at], 0U);
        do {
            at = secoc_less(at, 4U);
            secoc_store_little(&to[at], secoc_load_little(&trailer[at]));
        } while (at != 0U);
        if (port->transmit(port->context, &frame)) {
            last->low += SECOC_STEP;
            report_success(node, SECOC_EVENT_SENT, message);
            node->entered = false;
            return true;
        }
    }
    node->moment = now;
    node->crypto.failed = trailer == NULL;
    secoc_report(node, SECOC_EVENT_NOT_SENT, message);
    secoc_leave(node);
    *result = SECOC_PORT_FAILED;
    return true;
}

SECOC_QUICK const secoc_id *id_of(const secoc_tables *tables, const secoc_frame *frame)
{
    return (frame->bus < tables->bus_count)
               ? secoc_find_id(tables->ids, tables->buses[frame->bus].lists, frame->id)
               : NULL;
}

/* It takes the same time wherever they differ. */
SECOC_QUICK bool is_same_trailer(const uint8_t *expected, const uint8_t *trailer, uint32_t size)
{
    volatile uint32_t difference = 0U;
    uint32_t at = size;
    do {
        at = secoc_less(at, 4U);
        difference |= secoc_load_little(&expected[at]) ^ secoc_load_little(&trailer[at]);
    } while (at != 0U);
    return difference == 0U;
}

bool secoc_quick_receive(secoc_node *node, const secoc_frame *frame)
{
    const secoc_id *id = id_of(node->tables, frame);
    if ((id == NULL) || (id->use != (uint8_t)SECOC_ID_QUICK)) {
        return false;
    }
    const secoc_port *port = node->port;
    uint32_t now = port->now_ms(port->context);
    const secoc_message *message = &node->tables->messages[id->index];
    const secoc_shape *shape = message->shape;
    if (frame->length != shape->frame_bytes) {
        return false;
    }
    secoc_vitals *vitals = &node->vitals[id->index];
    secoc_time *time = secoc_time_of(node, message);
    secoc_stream *stream = &node->streams[message->stream + vitals->latest];
    secoc_freshness *last = usual_freshness(node, vitals, time, stream, now);
    const uint8_t *trailer = &frame->data[shape->layout.length];
    if ((last == NULL) || (vitals->state != (uint8_t)SECOC_STATE_OK) ||
        (trailer[shape->sent_bytes - 1U] != (uint8_t)(last->low + SECOC_STEP))) {
        return false;
    }
    node->entered = true;
    const uint8_t *expected = next_trailer(node, message, &stream->keys[0].key, last, frame->data, NULL);
    if ((expected == NULL) || !is_same_trailer(expected, trailer, shape->layout.trailer_bytes)) {
        node->entered = false;
        node->crypto.failed = expected == NULL;
        return false;
    }
    last->low += SECOC_STEP;
    stream->missed <<= 1U;
    time->verified = true;
    vitals->verified_at = now;
    vitals->failing = false;
    report_success(node, SECOC_EVENT_VERIFIED, id->index);
    secoc_frame shown = {frame->data, frame->id, shape->layout.length,
                         (shape->flags != 0U) ? frame->flags : 0U, frame->bus};
    port->deliver(port->context, id->index, &shown);
    node->entered = false;
    return true;
}
