/*
 * Session freshness: period 32 bits | message counter 30 bits | low 2 bits of the period.
 *
 * A receiver looks up to two periods either side of its own, never below its floor, and never at or below the
 * last value that it accepted.
 */
#include "frames.h"

#define FLAG_MASK 3U
#define REACH 2U

/* Count on. It fails at the counter's end, until the next period. */
bool secoc_freshness_next(secoc_freshness *last, uint32_t period)
{
    if (period > last->period) {
        last->period = period;
        last->low = period & FLAG_MASK;
    }
    if (last->low > (UINT32_MAX - SECOC_STEP)) {
        return false;
    }
    last->low += SECOC_STEP;
    return true;
}

/* The first period within reach that ends in the bits sent. It may have wrapped below 0. */
static uint32_t earliest_period(const secoc_window *window)
{
    uint32_t from = window->period - REACH;
    return from + ((window->sent - from) & FLAG_MASK);
}

/* For each period that fits, its lowest unused value that ends in the bits sent. Returns how many. */
uint32_t secoc_freshness_candidates(const secoc_window *window, secoc_freshness *candidates)
{
    uint32_t lowest = secoc_max(window->floor, window->last.period);
    uint32_t period = earliest_period(window);
    uint32_t count = 0U;
    for (uint32_t turn = 0U; turn < SECOC_CANDIDATES; turn++) {
        uint32_t distance = (period > window->period) ? (period - window->period) : (window->period - period);
        uint32_t low = window->sent;
        bool unused = true;
        if (period == window->last.period) {
            uint32_t next = window->last.low + 1U;
            low = next + ((window->sent - next) & window->sent_mask);
            unused = low > window->last.low;
        }
        if ((distance <= REACH) && (period >= lowest) && unused) {
            candidates[count].period = period;
            candidates[count].low = low;
            count++;
        }
        period += SECOC_STEP;
    }
    return count;
}

/*
 * Find a value just behind the last one accepted, in its period or at the end of the one before. `before` is
 * the last one accepted in an earlier period.
 */
bool secoc_freshness_overtaken(const secoc_window *window, secoc_freshness before, secoc_freshness *value)
{
    secoc_freshness last = window->last;
    uint32_t behind = (last.low - window->sent) & window->sent_mask;
    if ((behind % SECOC_STEP) == 0U) {
        value->period = last.period;
        value->low = last.low - behind;
        return (behind != 0U) && (behind <= secoc_min(last.low, SECOC_OVERTAKEN_BY * SECOC_STEP));
    }
    value->period = last.period - 1U;
    uint32_t unused = (before.period == value->period) ? (before.low + 1U) : 0U;
    value->low = unused + ((window->sent - unused) & window->sent_mask);
    return (last.period > window->floor) && ((last.low / SECOC_STEP) <= SECOC_OVERTAKEN_BY);
}

/* Unused values from before the window: the first after the last one accepted, and the latest. Returns how
 * many. */
uint32_t secoc_freshness_late(const secoc_window *window, secoc_freshness *values)
{
    uint32_t lowest = secoc_max(window->floor, window->last.period);
    uint32_t skipped = (window->sent - lowest) & FLAG_MASK;
    if ((window->period <= lowest) || ((window->period - lowest) <= (skipped + REACH))) {
        return 0U;
    }
    values[0].period = lowest + skipped;
    values[0].low = window->sent;
    if (values[0].period == window->last.period) {
        uint32_t next = window->last.low + 1U;
        values[0].low = next + ((window->sent - next) & window->sent_mask);
    }
    values[1].period = earliest_period(window) - SECOC_STEP;
    values[1].low = window->sent;
    return (values[1].period > values[0].period) ? 2U : 1U;
}
