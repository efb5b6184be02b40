/* One bounded list, oldest first, of the frames and payloads that wait for the time or for their other half.
 */
#include "node.h"

secoc_frame secoc_waiting_frame(const secoc_waiting *waiting)
{
    secoc_frame frame = {waiting->data, waiting->id, waiting->length, waiting->flags, waiting->message->bus};
    return frame;
}

void secoc_stop_waiting(secoc_node *node, uint32_t place)
{
    node->waiting_count--;
    for (uint32_t at = place; at < node->waiting_count; at++) {
        node->waiting[at] = node->waiting[at + 1U];
    }
}

/* In observe mode, a payload is delivered without waiting any longer for its trailer. */
void secoc_release_unverified(secoc_node *node, secoc_waiting *waiting)
{
    if (waiting->message->observe && !waiting->delivered) {
        secoc_frame frame = secoc_waiting_frame(waiting);
        waiting->delivered = true;
        secoc_deliver(node, waiting->message, &frame, false);
    }
}

/* Count it as lost, and take it off the list. */
void secoc_give_up_waiting(secoc_node *node, uint32_t place)
{
    static const secoc_event reasons[] = {SECOC_EVENT_NO_TIME, SECOC_EVENT_NO_TRAILER,
                                          SECOC_EVENT_NO_PAYLOAD}; /* by kind, of those that were received */
    secoc_waiting *waiting = &node->waiting[place];
    const secoc_message *message = waiting->message;
    if (waiting->kind == (uint8_t)SECOC_HELD_TO_SEND) {
        secoc_count_sending(node, message, SECOC_BUSY);
    } else if (!waiting->counted) {
        secoc_reject(node, message, reasons[waiting->kind - 1U]);
    } else {
        /* A trailer has failed against it, which was its rejection. */
    }
    if (SECOC_WITH_COMPANION && (waiting->kind == (uint8_t)SECOC_LONE_PAYLOAD)) {
        node->streams[message->stream].paired = false;
        for (uint32_t at = place; message->observe && (at < node->waiting_count); at++) {
            if (secoc_waits_as(&node->waiting[at], message, SECOC_LONE_PAYLOAD)) {
                secoc_release_unverified(node, &node->waiting[at]);
            }
        }
    }
    secoc_stop_waiting(node, place);
}

/* The oldest that was received, since anyone can send those; failing that, the oldest of all. */
static uint32_t least_needed(const secoc_node *node)
{
    for (uint32_t at = 0U; at < node->waiting_count; at++) {
        if (node->waiting[at].kind != (uint8_t)SECOC_HELD_TO_SEND) {
            return at;
        }
    }
    return 0U;
}

/* The frame must fit SECOC_WAITING_BYTES. */
secoc_waiting *secoc_wait(secoc_node *node, const secoc_message *message, uint32_t kind,
                          const secoc_frame *frame)
{
    if (node->waiting_count == node->tables->waiting_capacity) {
        secoc_give_up_waiting(node, least_needed(node));
    }
    secoc_waiting *waiting = &node->waiting[node->waiting_count];
    uint32_t now = node->moment;
    node->waiting_count++;
    node->wait_ms = secoc_min(node->wait_ms, (now - node->now) + SECOC_HOLD_MS);
    waiting->message = message;
    waiting->id = frame->id;
    waiting->since = now;
    waiting->kind = (uint8_t)kind;
    waiting->flags = frame->flags;
    waiting->length = (uint8_t)frame->length;
    waiting->counted = false;
    waiting->passed = false;
    waiting->delivered = false;
    secoc_copy(waiting->data, frame->data, frame->length);
    return waiting;
}
