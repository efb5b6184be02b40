/*
 * The multiple-counter scheme under a static key: period | message counter | low bits of the period.
 *
 * A receiver looks up to two periods either side of the sync's, never below its floor, and never at or below
 * the last value that it accepted.
 */
#include "static_keys.h"

#define OFFSETS 5U

secoc_result secoc_periods_next(secoc_node *node, const secoc_message *message)
{
    const secoc_sync *sync = &node->tables->syncs[message->shape->clock];
    const secoc_sync_clock *clock = &node->clocks[message->shape->clock];
    secoc_counter *counter = secoc_counter_of(node, message);
    if (!secoc_has_period(clock)) {
        return SECOC_NO_TIME;
    }
    uint64_t first =
        secoc_shift_left(clock->period, sync->low_bits) | ((uint32_t)clock->period & sync->flag_mask);
    uint64_t next = ((counter->value > first) ? counter->value : first) + sync->flag_mask + 1U;
    if (secoc_shift_right(next, sync->low_bits) != clock->period) {
        return SECOC_COUNTER_SPENT;
    }
    counter->value = next;
    return SECOC_OK;
}

/* For each period that fits the flag, try its lowest unused value that ends in the bits sent, so many wraps
 * on. */
secoc_event secoc_periods_verify(secoc_node *node, const secoc_arrival *arrival, uint32_t wraps)
{
    static const int8_t offsets[OFFSETS] = {0, -1, 1, -2, 2};
    uint32_t number = arrival->message->shape->clock;
    const secoc_sync *sync = &node->tables->syncs[number];
    const secoc_sync_clock *clock = &node->clocks[number];
    secoc_counter *counter = secoc_counter_of(node, arrival->message);
    uint64_t latest = clock->period;
    if (latest == 0U) {
        return SECOC_EVENT_NO_TIME;
    }
    if (SECOC_WITH_ISOTP && (arrival->periods != NULL) && (arrival->periods[0] != 0U)) {
        latest -= (uint32_t)latest - arrival->periods[0];
    }
    for (uint32_t at = 0U; at < OFFSETS; at++) {
        uint64_t period = latest + (uint64_t)(int64_t)offsets[at];
        if ((((uint32_t)period ^ secoc_sent_bits(&arrival->pdu)) & sync->flag_mask) == 0U) {
            uint64_t used = secoc_shift_left(period, sync->low_bits) - 1U;
            uint64_t value =
                secoc_value_after(&arrival->pdu, (counter->value > used) ? counter->value : used);
            value += wraps * ((uint64_t)secoc_sent_mask(arrival->pdu.layout) + 1U);
            bool is_open = (period >= clock->floor) &&
                           (secoc_shift_right(period, sync->layout.full_bits) == 0U) &&
                           (secoc_shift_right(value, sync->low_bits) == period);
            if (is_open && secoc_opens_with(node, arrival, value)) {
                secoc_sync_reserve(node, number, period);
                if (period > clock->limit) {
                    return SECOC_EVENT_UNAVAILABLE;
                }
                counter->value = value;
                return SECOC_EVENT_VERIFIED;
            }
        }
    }
    return SECOC_EVENT_BAD_MAC;
}
