/*
 * Hold a message's frames for up to 250 ms, while it lacks the time, a derived key or a stored counter.
 *
 * A frame that is held has cost no AES, and that credit goes into deriving its key. Once its message is
 * ready, each new frame releases an older one, and the polls work off the rest. So no task costs much more
 * than usual.
 */
#include "messages.h"

#define NOWHERE UINT32_MAX
#define SENDS_AT_ONCE 4U

/* A message in observe mode waits only while an answer is likely. */
static bool waits_for_time(const secoc_node *node, const secoc_message *message, bool sending)
{
    if (secoc_is_static(message)) {
        return false;
    }
    const secoc_time *time = secoc_time_of(node, message);
    return time->holding && (!sending || time->holds_sends) && (time->hopeful || !secoc_is_observed(message));
}

/* It derives the keys that are lacking, if the budget allows. */
bool secoc_is_ready(secoc_node *node, const secoc_message *message, bool sending)
{
    if (secoc_is_static(message)) {
        return !secoc_is_single(message) || secoc_single_is_ready(node, message);
    }
    return !waits_for_time(node, message, sending) &&
           (!secoc_lacks_keys(node, message, sending) || secoc_prepare_keys(node, message, 1U));
}

static bool gets_ready_on_credit(secoc_node *node, const secoc_message *message, bool sending)
{
    node->crypto.spent = 0U;
    node->budget = node->credit;
    bool is_ready = secoc_is_ready(node, message, sending);
    node->credit = secoc_less(node->credit, node->crypto.spent);
    if (!is_ready) {
        node->credit = secoc_min(node->credit + message->shape->mac_cost, SECOC_LEAST_AES_BUDGET);
    }
    return is_ready;
}

static uint32_t oldest_held(const secoc_node *node, const secoc_message *message, uint32_t kind, uint32_t id)
{
    for (uint32_t place = 0U; place < node->waiting_count; place++) {
        const secoc_waiting *waiting = node->waiting[place];
        if (secoc_waits_as(waiting, message, kind) && ((id == SECOC_NO_ID) || (waiting->id == id))) {
            return place;
        }
    }
    return NOWHERE;
}

/* Returns false if the controller or the flash makes it wait on. If it may not, it is counted as lost. */
static bool release(secoc_node *node, uint32_t place, bool may_wait)
{
    secoc_waiting *held = secoc_take_out(node, place);
    const secoc_message *message = held->message;
    bool waits = false;
    if (held->kind == (uint8_t)SECOC_HELD_TO_SEND) {
        secoc_pdu pdu = {&message->shape->layout, held->data, NULL, held->length, held->id, message->data_id};
        secoc_result result = secoc_send_now(node, message, &pdu);
        waits = may_wait && (result == SECOC_PORT_FAILED);
        if ((result != SECOC_OK) && !waits) {
            secoc_report(node, SECOC_EVENT_NOT_SENT, secoc_number_of(node, message));
        }
    } else {
        secoc_frame frame = secoc_waiting_frame(held);
        node->may_postpone = may_wait;
        secoc_receive_now(node, message, &frame);
        waits = secoc_is_postponed(node);
        node->postponed = false;
    }
    if (waits) {
        secoc_wait_again(node, held);
    }
    return !waits;
}

/* A frame can wait no longer, and its message is not ready. */
static void lose_hope(secoc_node *node, const secoc_message *message, bool sending)
{
    if (waits_for_time(node, message, sending)) {
        secoc_time *time = secoc_time_of(node, message);
        time->hopeful = false;
        time->holds_sends = time->listening || (time->holds_sends && !sending);
        secoc_poke(node);
    }
}

/* A frame in observe mode is never pushed out. It goes on its way instead. */
static void make_room(secoc_node *node)
{
    while (SECOC_WITH_OBSERVE && (node->waiting_count == node->tables->waiting_capacity)) {
        uint32_t place = secoc_least_needed(node);
        if (!secoc_is_held(node->waiting[place]) || !node->waiting[place]->message->shape->observe) {
            return;
        }
        lose_hope(node, node->waiting[place]->message, false);
        (void)release(node, place, false);
    }
}

secoc_result secoc_send_in_turn(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu)
{
    uint32_t since = node->moment;
    uint32_t place = oldest_held(node, message, SECOC_HELD_TO_SEND, pdu->id);
    bool is_ready = gets_ready_on_credit(node, message, true);
    if (secoc_is_observed(message)) {
        while (is_ready && (place != NOWHERE)) {
            (void)release(node, place, false);
            place = oldest_held(node, message, SECOC_HELD_TO_SEND, pdu->id);
        }
    } else if (place != NOWHERE) {
        since = node->waiting[place]->since;
        secoc_give_up_waiting(node, place);
    } else {
        /* It takes no other's place. */
    }
    if (is_ready) {
        return secoc_send_now(node, message, pdu);
    }
    secoc_frame payload = {pdu->payload, pdu->id, (uint16_t)pdu->length, 0U, 0U};
    make_room(node);
    secoc_wait(node, message, SECOC_HELD_TO_SEND, &payload)->since = since;
    return SECOC_OK;
}

void secoc_receive_in_turn(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    if (frame->length > SECOC_WAITING_BYTES) {
        secoc_reject(node, message, SECOC_EVENT_BAD_LENGTH);
        return;
    }
    make_room(node);
    (void)secoc_wait(node, message, SECOC_HELD_RECEIVED, frame);
    if (gets_ready_on_credit(node, message, false)) {
        (void)release(node, oldest_held(node, message, SECOC_HELD_RECEIVED, SECOC_NO_ID), true);
    }
}

/* Returns whether it has left its place. `sent` counts the sends of this poll, which leave a few at a time.
 */
static bool review_held(secoc_node *node, uint32_t place, uint32_t *sent)
{
    const secoc_waiting *held = node->waiting[place];
    const secoc_message *message = held->message;
    uint32_t age_ms = node->moment - held->since;
    bool sending = held->kind == (uint8_t)SECOC_HELD_TO_SEND;
    if (sending && (age_ms >= SECOC_STALE_MS)) {
        secoc_give_up_waiting(node, place);
        return true;
    }
    bool is_ready = secoc_is_ready(node, message, sending);
    if (!is_ready && (age_ms < SECOC_HOLD_MS)) {
        secoc_poll_within(node, SECOC_HOLD_MS - age_ms);
        return false;
    }
    if ((sending && (node->timers[SECOC_RELEASE_PAUSE] != 0U)) ||
        !secoc_can_afford(node, message->shape->mac_cost)) {
        return false;
    }
    if (!is_ready) {
        lose_hope(node, message, sending);
    }
    bool has_left = release(node, place, is_ready);
    *sent += (sending && is_ready) ? 1U : 0U;
    if (sending && (!has_left || (*sent == SENDS_AT_ONCE))) {
        node->timers[SECOC_RELEASE_PAUSE] = SECOC_RELEASE_PAUSE_MS;
    }
    return has_left;
}

/* Releasing one entry may add or remove others, so the search begins again after each. */
void secoc_messages_poll(secoc_node *node)
{
    uint32_t place = 0U;
    uint32_t sent = 0U;
    while (place < node->waiting_count) {
        const secoc_waiting *waiting = node->waiting[place];
        uint32_t age_ms = node->moment - waiting->since;
        if (secoc_is_held(waiting)) {
            place = review_held(node, place, &sent) ? 0U : (place + 1U);
        } else if (age_ms >= SECOC_HOLD_MS) {
            secoc_give_up_waiting(node, place);
        } else {
            secoc_poll_within(node, SECOC_HOLD_MS - age_ms);
            place++;
        }
    }
    if (sent != 0U) {
        node->timers[SECOC_RELEASE_PAUSE] = SECOC_RELEASE_PAUSE_MS;
    }
}
