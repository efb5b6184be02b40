/* For every window and every PDU: nothing is accepted twice, and the sender's next value is always found. */
#include <assert.h>

#include "frames.h"

secoc_window nondet_window(void);
secoc_freshness nondet_freshness(void);
uint32_t nondet_number(void);

static uint64_t value_of(secoc_freshness freshness)
{
    return ((uint64_t)freshness.period << 32U) | freshness.low;
}

int main(void)
{
    secoc_window window = nondet_window();
    secoc_freshness candidates[SECOC_CANDIDATES];
    __CPROVER_assume((window.sent_mask >= 7U) && ((window.sent_mask & (window.sent_mask + 1U)) == 0U));
    __CPROVER_assume(window.sent <= window.sent_mask);
    uint32_t count = secoc_freshness_candidates(&window, candidates);
    for (uint32_t at = 0U; at < count; at++) {
        int64_t ahead = (int64_t)candidates[at].period - window.period;
        assert(value_of(candidates[at]) > value_of(window.last));
        assert((candidates[at].period >= window.floor) && (ahead >= -2) && (ahead <= 2));
        assert((candidates[at].low & window.sent_mask) == window.sent);
    }

    secoc_freshness next = window.last;
    uint32_t period = nondet_number();
    __CPROVER_assume((next.low & 3U) == (next.period & 3U));
    if (secoc_freshness_next(&next, period)) {
        int64_t ahead = (int64_t)next.period - window.period;
        assert(value_of(next) > value_of(window.last));
        if ((window.sent == (next.low & window.sent_mask)) && (next.period >= window.floor) &&
            (ahead >= -2) && (ahead <= 2)) {
            assert(((count > 0U) && (value_of(candidates[0]) == value_of(next))) ||
                   ((count > 1U) && (value_of(candidates[1]) == value_of(next))));
        }
    }
    return 0;
}
