/*
 * The sync of trip and reset counters, as follower or master.
 *
 * How far the period may get is in flash before it is used, so after a restart no earlier sync is followed.
 * The one way back is the trip counter's wrap, where that is configured, and only once for each key. In a
 * mark, the top bit says that it has wrapped, and the period follows it with ones behind, so that its width
 * may change.
 */
#include "static_keys.h"

#define WRAPPED (UINT64_C(1) << 63U)

static uint32_t unused_bits(const secoc_sync *sync)
{
    return 63U - sync->layout.full_bits;
}

static uint64_t last_reset(const secoc_sync *sync)
{
    return secoc_shift_left(1U, sync->reset_bits) - 1U;
}

/* Of those of its marks whose keys the node has. */
static uint64_t stored_mark(const secoc_node *node, const secoc_sync *sync, bool highest)
{
    uint64_t found = highest ? 0U : UINT64_MAX;
    for (uint32_t at = 0U; at < sync->mark_count; at++) {
        const secoc_mark *mark = secoc_own_mark(node, sync->first_mark + at);
        if ((mark->tag >= SECOC_LEAST_TAG) && ((mark->stored > found) == highest)) {
            found = mark->stored;
        }
    }
    return found;
}

void secoc_sync_restart(secoc_node *node, uint32_t number)
{
    const secoc_sync *sync = &node->tables->syncs[number];
    secoc_sync_clock *clock = &node->clocks[number];
    uint64_t stored = stored_mark(node, sync, true);
    clock->wrapped = stored >= WRAPPED;
    clock->floor = secoc_shift_right(stored & ~WRAPPED, unused_bits(sync)) + 1U;
    clock->period = 0U;
    clock->limit = 0U;
}

static void store_up_to(secoc_node *node, uint32_t number, uint64_t period)
{
    const secoc_sync *sync = &node->tables->syncs[number];
    uint64_t wanted = (secoc_shift_left(period + 1U, unused_bits(sync)) - 1U) |
                      (node->clocks[number].wrapped ? WRAPPED : 0U);
    for (uint32_t at = 0U; at < sync->mark_count; at++) {
        secoc_mark *mark = secoc_own_mark(node, sync->first_mark + at);
        if ((mark->tag >= SECOC_LEAST_TAG) && (wanted > mark->stored) && !mark->due) {
            mark->wanted = wanted;
            mark->due = true;
            secoc_poke(node);
        }
    }
}

/* The period after this one must be stored before its sync comes. */
void secoc_sync_reserve(secoc_node *node, uint32_t number, uint64_t period)
{
    const secoc_sync *sync = &node->tables->syncs[number];
    if (period >= node->clocks[number].limit) {
        uint64_t ahead = period + sync->reserve_resets;
        uint64_t end = period | last_reset(sync);
        store_up_to(node, number, (ahead < end) ? ahead : end);
    }
}

/* Returns whether this period follows a wrap of the trip counter, after which all begins anew. */
static bool takes_wrap(secoc_node *node, uint32_t number, uint64_t latest, uint64_t period)
{
    const secoc_tables *tables = node->tables;
    const secoc_sync *sync = &tables->syncs[number];
    secoc_sync_clock *clock = &node->clocks[number];
    uint64_t trips = UINT64_C(1) << (sync->layout.full_bits - sync->reset_bits);
    if (clock->wrapped || (((latest >> sync->reset_bits) + sync->wrap_window) < trips) ||
        (((period >> sync->reset_bits) - 1U) >= sync->wrap_window)) {
        return false;
    }
    clock->wrapped = true;
    clock->floor = period;
    clock->limit = 0U;
    for (uint32_t at = 0U; at < tables->message_count; at++) {
        const secoc_shape *shape = tables->messages[at].shape;
        if ((shape->scheme == (uint8_t)SECOC_MULTIPLE) && (shape->clock == number)) {
            secoc_counter_of(node, &tables->messages[at])->value = 0U;
        }
    }
    return true;
}

/* Returns false for a sync that has no reason to be of no use. */
static bool follow(secoc_node *node, uint32_t number, const secoc_frame *frame)
{
    const secoc_sync *sync = &node->tables->syncs[number];
    secoc_sync_clock *clock = &node->clocks[number];
    const secoc_key *key = secoc_static_key(node, sync->key);
    secoc_pdu pdu = {&sync->layout, frame->data, frame->data, 0U, 0U, sync->data_id};
    if ((key == NULL) || (frame->length < sync->layout.trailer_bytes)) {
        return key == NULL;
    }
    uint64_t period = 0U;
    for (uint32_t bit = 0U; bit < sync->layout.full_bits; bit++) {
        period = (period << 1U) | (((uint32_t)frame->data[bit / 8U] >> (7U - (bit % 8U))) & 1U);
    }
    secoc_freshness freshness = secoc_halves_of(period);
    if (!secoc_pdu_opens(&pdu, &node->crypto, key, &freshness)) {
        return false;
    }
    uint64_t latest = (clock->period != 0U) ? clock->period : (clock->floor - 1U);
    if ((period > latest) || (SECOC_WITH_WRAP && takes_wrap(node, number, latest, period))) {
        clock->period = period;
        secoc_sync_reserve(node, number, period);
        return true;
    }
    /* After a power cut it is ahead of its master. */
    return (latest - period) <= ((clock->period == 0U) ? sync->reserve_resets : 0U);
}

void secoc_sync_hear(secoc_node *node, uint32_t number, const secoc_frame *frame)
{
    bool is_master = SECOC_WITH_MASTER && node->tables->syncs[number].master;
    if (!is_master && !follow(node, number, frame)) {
        secoc_report(node, SECOC_EVENT_BAD_TIME_FRAME, frame->bus);
    }
}

/* A master that sleeps with its bus is woken by any frame, and one that was ordered to sleep only by its own.
 */
void secoc_sync_note_traffic(secoc_node *node, uint32_t bus, bool own)
{
    for (uint32_t at = 0U; at < node->tables->sync_count; at++) {
        secoc_sync_clock *clock = &node->clocks[at];
        if ((node->tables->syncs[at].bus == bus) && (own || (clock->order != (uint8_t)SECOC_STAY_ASLEEP))) {
            clock->order =
                (clock->order == (uint8_t)SECOC_STAY_ASLEEP) ? (uint8_t)SECOC_BY_TIMER : clock->order;
            clock->heard = true;
            if (clock->rests) {
                secoc_poke(node);
            }
        }
    }
}

static bool may_announce(const secoc_sync *sync, secoc_sync_clock *clock)
{
    if (clock->heard || (clock->period == 0U)) {
        clock->timers[SECOC_SYNC_QUIET] = SECOC_QUIET_MS;
    }
    clock->heard = false;
    bool is_quiet = sync->sleeps && (clock->timers[SECOC_SYNC_QUIET] == 0U);
    clock->rests = (clock->order == (uint8_t)SECOC_STAY_ASLEEP) ||
                   (is_quiet && (clock->order == (uint8_t)SECOC_BY_TIMER));
    return !clock->rests && (clock->timers[SECOC_SYNC_ANNOUNCE] == 0U);
}

/* A start begins a new trip, and so does a spent reset counter. After the last trip it falls silent. */
static void announce(secoc_node *node, uint32_t number, const secoc_key *key)
{
    const secoc_sync *sync = &node->tables->syncs[number];
    secoc_sync_clock *clock = &node->clocks[number];
    uint64_t latest = (clock->period != 0U) ? clock->period : ((clock->floor - 1U) | last_reset(sync));
    uint64_t period = latest + (((latest & last_reset(sync)) == last_reset(sync)) ? 2U : 1U);
    if ((period >> sync->layout.full_bits) != 0U) {
        clock->timers[SECOC_SYNC_ANNOUNCE] = sync->period_ms;
        secoc_report(node, SECOC_EVENT_TRIPS_SPENT, sync->bus);
    } else if (period > clock->limit) {
        store_up_to(node, number, period | last_reset(sync));
    } else {
        uint32_t length = secoc_padded(sync->layout.trailer_bytes);
        secoc_pdu pdu = {&sync->layout, node->out, NULL, 0U, 0U, sync->data_id};
        secoc_frame frame = {node->out, sync->id, (uint16_t)length, sync->flags, sync->bus};
        secoc_freshness freshness = secoc_halves_of(period);
        secoc_wipe(node->out, length);
        secoc_pdu_seal(&pdu, &node->crypto, key, &freshness, node->out);
        clock->period = secoc_transmit_soon(node, &frame) ? period : clock->period;
        clock->timers[SECOC_SYNC_ANNOUNCE] =
            (clock->period == period) ? sync->period_ms : SECOC_FAILURE_RETRY_MS;
    }
}

void secoc_sync_poll(secoc_node *node, uint32_t number)
{
    const secoc_sync *sync = &node->tables->syncs[number];
    secoc_sync_clock *clock = &node->clocks[number];
    const secoc_key *key = secoc_static_key(node, sync->key);
    uint64_t stored = stored_mark(node, sync, false);
    if (key == NULL) {
        return;
    }
    clock->limit = ((stored >= WRAPPED) == clock->wrapped)
                       ? secoc_shift_right(stored & ~WRAPPED, unused_bits(sync))
                       : 0U;
    if (SECOC_WITH_MASTER && sync->master && may_announce(sync, clock)) {
        announce(node, number, key);
    }
}
