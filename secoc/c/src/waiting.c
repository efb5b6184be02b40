/*
 * One bounded list, oldest first, of the frames and payloads that wait.
 *
 * It has one place more than it may use, in which an entry stays as it is while it is worked on.
 */
#include "node.h"

secoc_frame secoc_waiting_frame(const secoc_waiting *waiting)
{
    secoc_frame frame = {waiting->data, waiting->id, waiting->length, waiting->flags,
                         waiting->message->shape->bus};
    return frame;
}

void secoc_stop_waiting(secoc_node *node, uint32_t place)
{
    secoc_waiting *waiting = node->waiting[place];
    if (secoc_is_held(waiting)) {
        secoc_vitals_of(node, waiting->message)->held--;
    }
    node->waiting_count--;
    for (uint32_t at = place; at < node->waiting_count; at++) {
        node->waiting[at] = node->waiting[at + 1U];
    }
    node->waiting[node->waiting_count] = waiting;
}

/* Into the place that is not used. */
secoc_waiting *secoc_take_out(secoc_node *node, uint32_t place)
{
    secoc_waiting *waiting = node->waiting[place];
    secoc_stop_waiting(node, place);
    node->waiting[node->waiting_count] = node->waiting[node->tables->waiting_capacity];
    node->waiting[node->tables->waiting_capacity] = waiting;
    return waiting;
}

/* Put the held entry that was taken out back, at the list's front. */
void secoc_wait_again(secoc_node *node, secoc_waiting *waiting)
{
    for (uint32_t at = node->tables->waiting_capacity; at > 0U; at--) {
        node->waiting[at] = node->waiting[at - 1U];
    }
    node->waiting[0] = waiting;
    node->waiting_count++;
    secoc_vitals_of(node, waiting->message)->held++;
}

/* In observe mode, a payload is delivered without waiting any longer for its trailer. */
void secoc_release_unverified(secoc_node *node, secoc_waiting *waiting)
{
    if (secoc_is_observed(waiting->message) && !waiting->delivered) {
        secoc_frame frame = secoc_waiting_frame(waiting);
        waiting->delivered = true;
        secoc_deliver_unverified(node, waiting->message, &frame);
    }
}

/* Count it as lost, and take it off the list. */
void secoc_give_up_waiting(secoc_node *node, uint32_t place)
{
    static const secoc_event reasons[] = {SECOC_EVENT_NO_TIME, SECOC_EVENT_NO_TRAILER,
                                          SECOC_EVENT_NO_PAYLOAD}; /* by kind, of those that were received */
    const secoc_waiting *waiting = node->waiting[place];
    const secoc_message *message = waiting->message;
    if (waiting->kind == (uint8_t)SECOC_HELD_TO_SEND) {
        secoc_report(node, SECOC_EVENT_NOT_SENT, secoc_number_of(node, message));
    } else if (secoc_is_single(message) && secoc_is_held(waiting)) {
        secoc_reject(node, message, SECOC_EVENT_UNAVAILABLE);
    } else if (!waiting->counted) {
        secoc_reject(node, message, reasons[waiting->kind - 1U]);
    } else {
        /* A trailer has failed against it, which was its rejection. */
    }
    if (SECOC_WITH_COMPANION && (waiting->kind == (uint8_t)SECOC_LONE_PAYLOAD)) {
        secoc_vitals_of(node, message)->paired = false;
        for (uint32_t at = place; secoc_is_observed(message) && (at < node->waiting_count); at++) {
            if (secoc_waits_as(node->waiting[at], message, SECOC_LONE_PAYLOAD)) {
                secoc_release_unverified(node, node->waiting[at]);
            }
        }
    }
    secoc_stop_waiting(node, place);
}

/* The oldest that was received, since anyone can send those; failing that, the oldest of all. */
uint32_t secoc_least_needed(const secoc_node *node)
{
    for (uint32_t at = 0U; at < node->waiting_count; at++) {
        if (node->waiting[at]->kind != (uint8_t)SECOC_HELD_TO_SEND) {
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
        secoc_give_up_waiting(node, secoc_least_needed(node));
    }
    secoc_waiting *waiting = node->waiting[node->waiting_count];
    node->waiting_count++;
    secoc_poll_within(node, SECOC_HOLD_MS);
    waiting->message = message;
    waiting->id = frame->id;
    waiting->since = node->moment;
    waiting->kind = (uint8_t)kind;
    waiting->flags = frame->flags;
    waiting->length = (uint8_t)frame->length;
    waiting->counted = false;
    waiting->passed = false;
    waiting->delivered = false;
    secoc_copy(waiting->data, frame->data, frame->length);
    if (secoc_is_held(waiting)) {
        secoc_vitals_of(node, message)->held++;
    }
    return waiting;
}
