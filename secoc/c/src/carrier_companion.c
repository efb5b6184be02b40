/*
 * Receive `companion`: the payload in its own frame, and the trailer in a second one, which may come first.
 *
 * A trailer is tried against the last few payloads, newest first, and a match consumes only that one. A
 * failed trailer evicts nothing. In a burst, a controller that sends by id lets many payloads overtake the
 * first trailer, so one of the tries goes to the oldest.
 */
#include "node.h"

#define WAITING_PAYLOADS 32U
#define NOWHERE UINT32_MAX

/* The place of the message's newest entry of that kind, before `end`. */
static uint32_t newest(const secoc_node *node, const secoc_message *message, uint32_t kind, uint32_t end)
{
    for (uint32_t place = end; place > 0U; place--) {
        if (secoc_waits_as(node->waiting[place - 1U], message, kind)) {
            return place - 1U;
        }
    }
    return NOWHERE;
}

/* Of the payloads before `end`, the oldest that no later one has passed; failing that, the newest. */
static uint32_t oldest_unpassed(const secoc_node *node, const secoc_message *message, uint32_t end)
{
    uint32_t nearest = newest(node, message, SECOC_LONE_PAYLOAD, end);
    for (uint32_t place = 0U; place < end; place++) {
        if (secoc_waits_as(node->waiting[place], message, SECOC_LONE_PAYLOAD) &&
            !node->waiting[place]->passed) {
            return place;
        }
    }
    return nearest;
}

static void pass_those_before(secoc_node *node, const secoc_message *message, uint32_t end)
{
    for (uint32_t place = 0U; place < end; place++) {
        if (secoc_waits_as(node->waiting[place], message, SECOC_LONE_PAYLOAD)) {
            node->waiting[place]->passed = true;
            secoc_release_unverified(node,
                                     node->waiting[place]); /* an older value must not follow a newer one */
        }
    }
}

/* It has verified. `place` is the payload's on the list, or the list's end if it has just come. */
static void take_pair(secoc_node *node, const secoc_arrival *arrival, uint32_t place, uint8_t flags)
{
    const secoc_message *message = arrival->message;
    secoc_vitals_of(node, message)->paired = true;
    pass_those_before(node, message, place);
    if ((place == node->waiting_count) || !node->waiting[place]->delivered) {
        secoc_frame frame = {arrival->pdu.payload, arrival->pdu.id, (uint16_t)arrival->pdu.length, flags,
                             message->shape->bus};
        secoc_deliver(node, message, &frame);
    }
}

static void limit_payloads(secoc_node *node, const secoc_message *message)
{
    uint32_t place = node->waiting_count;
    for (uint32_t count = 0U; (count < WAITING_PAYLOADS) && (place != NOWHERE); count++) {
        place = newest(node, message, SECOC_LONE_PAYLOAD, place);
    }
    if (place != NOWHERE) {
        secoc_give_up_waiting(node, place);
    }
}

static void receive_payload(secoc_node *node, secoc_arrival *arrival, const secoc_frame *frame)
{
    const secoc_message *message = arrival->message;
    if (!secoc_pdu_split(&arrival->pdu, frame, 0U, 0U)) {
        secoc_reject(node, message, SECOC_EVENT_BAD_LENGTH);
        if (secoc_is_observed(message)) {
            secoc_deliver_unverified(node, message, frame);
        }
        return;
    }
    if (node->waiting_count != 0U) {
        uint32_t early = newest(node, message, SECOC_LONE_TRAILER, node->waiting_count);
        if (early != NOWHERE) {
            arrival->pdu.trailer = node->waiting[early]->data;
            if (secoc_verify(node, arrival)) {
                take_pair(node, arrival, node->waiting_count, frame->flags);
                secoc_stop_waiting(node, early);
                return;
            }
            if (secoc_is_postponed(node)) {
                return;
            }
        }
        limit_payloads(node, message);
    }
    secoc_frame payload = {arrival->pdu.payload, frame->id, (uint16_t)arrival->pdu.length, frame->flags,
                           frame->bus};
    secoc_waiting *waiting = secoc_wait(node, message, SECOC_LONE_PAYLOAD, &payload);
    if (secoc_is_observed(message) && !secoc_vitals_of(node, message)->paired) { /* no trailers are coming */
        secoc_release_unverified(node, waiting);
    }
}

static void take_payload(secoc_arrival *arrival, const secoc_waiting *waiting)
{
    arrival->pdu.payload = waiting->data;
    arrival->pdu.length = waiting->length;
    arrival->pdu.id = waiting->id;
}

static void receive_trailer(secoc_node *node, secoc_arrival *arrival, const secoc_frame *frame)
{
    const secoc_message *message = arrival->message;
    uint32_t size = message->shape->layout.trailer_bytes;
    if ((frame->length != size) && (frame->length != secoc_padded(size))) {
        secoc_reject(node, message, SECOC_EVENT_BAD_LENGTH);
        return;
    }
    arrival->pdu.trailer = frame->data;
    uint32_t latest = newest(node, message, SECOC_LONE_PAYLOAD, node->waiting_count);
    uint32_t place = latest;
    for (uint32_t turn = 1U; (turn <= SECOC_COMPANION_TRIES) && (place != NOWHERE); turn++) {
        take_payload(arrival, node->waiting[place]);
        if (secoc_verify(node, arrival)) {
            take_pair(node, arrival, place, node->waiting[place]->flags);
            secoc_stop_waiting(node, place);
            return;
        }
        if (secoc_is_postponed(node)) {
            return;
        }
        place = (turn == (SECOC_COMPANION_TRIES - 1U)) ? oldest_unpassed(node, message, place)
                                                       : newest(node, message, SECOC_LONE_PAYLOAD, place);
    }
    if ((latest != NOWHERE) && !node->waiting[latest]->counted) {
        secoc_waiting *suspect = node->waiting[latest];
        suspect->counted = true;
        take_payload(arrival, suspect);
        if (secoc_pdu_linked(&arrival->pdu)) {
            secoc_reject_pdu(node, arrival);
        } else {
            secoc_reject(node, message, SECOC_EVENT_BAD_LINK);
        }
        secoc_release_unverified(node, suspect);
        return;
    }
    uint32_t early = newest(node, message, SECOC_LONE_TRAILER, node->waiting_count);
    if (early != NOWHERE) {
        secoc_give_up_waiting(node, early);
    }
    (void)secoc_wait(node, message, SECOC_LONE_TRAILER, frame);
}

void secoc_companion_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    secoc_arrival arrival = {
        {&message->shape->layout, NULL, NULL, 0U, 0U, message->data_id}, message, NULL, SECOC_EVENT_BAD_MAC};
    if (frame->id == message->second) {
        receive_trailer(node, &arrival, frame);
    } else {
        receive_payload(node, &arrival, frame);
    }
}
