/*
 * The single counter of AUTOSAR profile 1.
 *
 * A sender stores a block of values ahead. A receiver stores ahead by one and a half times the frames of a
 * checkpoint, and its exact counter when the message pauses. Both write again before they get there.
 *
 * When a PDU fails, a receiver searches further ahead. A match delivers nothing and moves nothing. It only
 * adds a second candidate for the next few frames, so a forger who is lucky there still has to guess a whole
 * MAC.
 */
#include "static_keys.h"

#define NEAR_WRAPS 8U /* where a restarted sender is; as many again are tried further off */
#define FARTHEST_WRAPS 0x1000000U
#define LEAD_FRAMES 8U
#define SKIPPED_WRAPS 4U

static secoc_mark *mark_of(const secoc_node *node, const secoc_message *message)
{
    return secoc_own_mark(node, node->tables->static_rows[message->stream].mark);
}

/* A mark has the value as it lies under the MAC, so that an edit of its width makes no old frame fresh. */
static uint32_t alignment_of(const secoc_message *message)
{
    return (64U - message->shape->layout.full_bits) % 8U;
}

static uint64_t stored_value(const secoc_node *node, const secoc_message *message)
{
    return mark_of(node, message)->stored >> alignment_of(message);
}

static uint64_t last_value(const secoc_message *message)
{
    return UINT64_MAX >> (64U - message->shape->layout.full_bits);
}

void secoc_single_restart(const secoc_node *node, const secoc_message *message)
{
    secoc_counter_of(node, message)->value = stored_value(node, message);
}

/* Ask for `ahead` more than `value`. The write is due once the flash has less than `margin` more. */
static void reserve(secoc_node *node, const secoc_message *message, uint64_t value, uint32_t ahead,
                    uint32_t margin)
{
    secoc_mark *mark = mark_of(node, message);
    uint64_t room = last_value(message) - value;
    uint64_t stored = stored_value(node, message);
    uint64_t wanted = value + ((ahead < room) ? ahead : room);
    mark->wanted = ((wanted > stored) ? wanted : stored) << alignment_of(message);
    if ((wanted > stored) && !mark->due && ((stored < value) || ((stored - value) < margin))) {
        mark->due = true;
        secoc_poke(node);
    }
}

/* With no key or no value left it is ready too, to be refused. */
bool secoc_single_is_ready(secoc_node *node, const secoc_message *message)
{
    const secoc_static_row *row = &node->tables->static_rows[message->stream];
    secoc_counter *counter = secoc_counter_of(node, message);
    if (secoc_static_key(node, row->key) == NULL) {
        return true;
    }
    if (!message->shape->sends) {
        counter->blocked = counter->blocked && mark_of(node, message)->due;
        return !counter->blocked;
    }
    reserve(node, message, counter->value, row->block, (row->block / 4U) + 1U);
    return (counter->value < stored_value(node, message)) || (counter->value == last_value(message));
}

secoc_result secoc_single_next(secoc_node *node, const secoc_message *message)
{
    secoc_counter *counter = secoc_counter_of(node, message);
    if (counter->value >= stored_value(node, message)) {
        return (counter->value == last_value(message)) ? SECOC_COUNTER_SPENT : SECOC_BUSY;
    }
    counter->value++;
    return SECOC_OK;
}

static void count_arrival(const secoc_node *node, secoc_counter *counter)
{
    uint32_t checkpoints = (node->moment - counter->counted_since) / node->tables->checkpoint_ms;
    if (checkpoints != 0U) {
        counter->arrivals[1] = (checkpoints == 1U) ? counter->arrivals[0] : 0U;
        counter->arrivals[0] = 0U;
        counter->counted_since = node->moment;
    }
    counter->arrivals[0]++;
}

/* A message that has only just begun is taken to come at its cycle time. */
static uint32_t frames_a_checkpoint(const secoc_node *node, const secoc_message *message)
{
    const secoc_counter *counter = secoc_counter_of(node, message);
    uint32_t counted = secoc_less(secoc_max(counter->arrivals[0], counter->arrivals[1]), 1U);
    return secoc_max(counted + secoc_vitals_of(node, message)->held,
                     node->tables->static_rows[message->stream].block);
}

static bool opens_with(secoc_node *node, const secoc_arrival *arrival, uint64_t value)
{
    const secoc_message *message = arrival->message;
    return (value > secoc_counter_of(node, message)->value) && (value <= last_value(message)) &&
           secoc_opens_with(node, arrival, value);
}

secoc_event secoc_single_verify(secoc_node *node, const secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    secoc_counter *counter = secoc_counter_of(node, message);
    uint64_t value = secoc_value_after(&arrival->pdu, counter->value);
    if (!opens_with(node, arrival, value)) {
        value = secoc_value_after(&arrival->pdu, counter->lead);
        if ((counter->lead_frames == 0U) || !opens_with(node, arrival, value)) {
            return SECOC_EVENT_BAD_MAC;
        }
    }
    uint32_t frames = frames_a_checkpoint(node, message);
    reserve(node, message, value, frames + (frames / 2U), frames / 2U);
    if (value > stored_value(node, message)) {
        counter->blocked = true;
        node->postponed = node->may_postpone;
        return SECOC_EVENT_UNAVAILABLE;
    }
    count_arrival(node, counter);
    counter->value = value;
    counter->moved = true;
    counter->lead_frames = 0U;
    counter->reach = 0U;
    secoc_poll_within(node, 2U * node->tables->checkpoint_ms);
    return SECOC_EVENT_VERIFIED;
}

/* For a PDU that has failed. Returns whether it is genuine, but far ahead, or behind after a power cut. */
bool secoc_single_search(secoc_node *node, const secoc_arrival *arrival)
{
    secoc_counter *counter = secoc_counter_of(node, arrival->message);
    uint64_t step = (uint64_t)secoc_sent_mask(arrival->pdu.layout) + 1U;
    uint64_t nearest = secoc_value_after(&arrival->pdu, counter->value);
    counter->lead_frames = (uint8_t)secoc_less(counter->lead_frames, 1U);
    for (uint32_t wraps = 1U; !counter->moved && (wraps <= SKIPPED_WRAPS); wraps++) {
        if (secoc_opens_with(node, arrival, nearest - (wraps * step))) {
            return true;
        }
    }
    /* Each pass reaches twice as far as the one before, since the sender moves on meanwhile. */
    counter->sweep += NEAR_WRAPS;
    if (counter->sweep >= counter->reach) {
        counter->reach = secoc_max((2U * counter->reach) % (2U * FARTHEST_WRAPS), 8U * NEAR_WRAPS);
        counter->sweep = NEAR_WRAPS;
    }
    for (uint32_t turn = 0U; turn < (2U * NEAR_WRAPS); turn++) {
        uint32_t wraps = 1U + ((turn < NEAR_WRAPS) ? turn : ((counter->sweep + turn) - NEAR_WRAPS));
        if (opens_with(node, arrival, nearest + (wraps * step))) {
            counter->lead = nearest + (wraps * step);
            counter->lead_frames = LEAD_FRAMES;
            return true;
        }
    }
    return false;
}

/* When a received message has paused, store its exact counter, so that a power cut then costs no frame. */
void secoc_single_poll(secoc_node *node, const secoc_message *message)
{
    if (!secoc_is_single(message) || message->shape->sends) {
        return;
    }
    const secoc_counter *counter = secoc_counter_of(node, message);
    secoc_mark *mark = mark_of(node, message);
    uint32_t left_ms = secoc_less(2U * node->tables->checkpoint_ms,
                                  node->moment - secoc_vitals_of(node, message)->verified_at);
    if (mark->due || counter->blocked || (counter->value == stored_value(node, message))) {
        return;
    }
    if (left_ms == 0U) {
        mark->wanted = counter->value << alignment_of(message);
        mark->due = true;
    }
    secoc_poll_within(node, left_ms);
}
