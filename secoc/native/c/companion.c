/*
 * Receive `companion`: the payload in its own frame, and the trailer in a second one, which may come first.
 *
 * A trailer is tried against the last few payloads, newest first, and a match consumes only that one. A
 * failed trailer evicts nothing. In a burst, a controller that sends by id lets many payloads overtake the
 * first trailer, so one of the tries goes to the oldest.
 */
#include "pump.h"

#include <math.h>
#include <string.h>

#define WAIT_S (SECOC_COMPANION_WAIT_MS / 1000.0)
#define OVERDUE_POLL_S 0.01 /* for a half whose other may be in the backlog */

static secoc_pdu pdu_of(const End *end, const Half *payload, const uint8_t *trailer)
{
    return (secoc_pdu){&end->layout,       payload->frame.data,   trailer,
                       payload->frame.len, payload->frame.can_id, end->data_id};
}

static void release(Pump *pump, const End *end, Half *payload)
{
    if (!payload->delivered) {
        payload->delivered = true;
        pump->arrived = payload->arrived;
        deliver_unverified(pump, end, &payload->frame);
    }
}

static void pass_those_before(Pump *pump, const End *end, const Half *matched)
{
    Halves *halves = end->halves;
    for (uint32_t at = 0; at < halves->count && &halves->payloads[at] != matched; at++) {
        halves->payloads[at].passed = true;
        if (end->standing.observe) { /* an older value must not follow a newer one */
            release(pump, end, &halves->payloads[at]);
        }
    }
}

static Outcome try_pair(Pump *pump, End *end, const Half *payload, const uint8_t *trailer)
{
    secoc_pdu pdu = pdu_of(end, payload, trailer);
    double arrived = pump->arrived;
    pump->arrived = payload->arrived;
    Outcome verdict = secoc_pdu_linked(&pdu) ? verify(pump, end, &pdu) : BAD_LINK;
    if (verdict == CARRIED) {
        end->halves->paired = true;
        pass_those_before(pump, end, payload);
        pump->arrived = payload->arrived;
        if (!payload->delivered) {
            route_delivery(pump, end, &payload->frame, &pdu);
        }
    }
    pump->arrived = arrived;
    return verdict;
}

/* Which payload a trailer is tried against in this turn. */
static uint32_t likeliest(const Halves *halves, uint32_t turn)
{
    for (uint32_t at = 0; turn == SECOC_COMPANION_TRIES - 1U && at + SECOC_COMPANION_TRIES < halves->count;
         at++) {
        if (!halves->payloads[at].passed) {
            return at;
        }
    }
    return halves->count - 1U - turn;
}

static void remove_payload(Halves *halves, uint32_t at)
{
    halves->count--;
    memmove(&halves->payloads[at], &halves->payloads[at + 1U], (halves->count - at) * sizeof(Half));
}

static void give_up_oldest(Pump *pump, End *end)
{
    Halves *halves = end->halves;
    if (!halves->payloads[0].counted) {
        reject(pump, end, NO_TRAILER, &halves->payloads[0].frame);
    }
    if (end->standing.observe) {
        halves->paired = false;
        for (uint32_t at = 0; at < halves->count; at++) {
            release(pump, end, &halves->payloads[at]);
        }
    }
    remove_payload(halves, 0);
}

static void drop_early(Pump *pump, End *end)
{
    if (end->halves->has_early) {
        end->halves->has_early = false;
        reject(pump, end, NO_PAYLOAD, &end->halves->early.frame);
    }
}

static void wake_for(Pump *pump, const Half *half)
{
    double due = half->until > pump->now ? half->until : pump->now + OVERDUE_POLL_S;
    if (due < pump->halves_due) {
        pump->halves_due = due;
    }
}

static void receive_payload(Pump *pump, End *end, const Frame *frame, bool may_wait)
{
    Halves *halves = end->halves;
    secoc_pdu pdu;
    if (!split(&pdu, end, frame, 0)) {
        reject(pump, end, BAD_LENGTH, frame);
        if (end->standing.observe) {
            deliver_unverified(pump, end, frame);
        }
        return;
    }
    Half payload = {.frame = {.can_id = frame->can_id, .len = (uint8_t)pdu.length, .flags = frame->flags},
                    .until = pump->now + WAIT_S,
                    .arrived = pump->arrived};
    memcpy(payload.frame.data, pdu.payload, pdu.length);
    if (halves->has_early && try_pair(pump, end, &payload, halves->early.frame.data) == CARRIED) {
        halves->has_early = false;
        return;
    }
    if (halves->has_early && may_wait && backlog_defer(pump, end, frame)) {
        return;
    }
    if (halves->count == COMPANION_PAYLOADS) {
        give_up_oldest(pump, end);
    }
    halves->payloads[halves->count++] = payload;
    wake_for(pump, &payload);
    if (end->standing.observe && !halves->paired) {
        release(pump, end, &halves->payloads[halves->count - 1U]);
    }
}

static void receive_trailer(Pump *pump, End *end, const Frame *frame, bool may_wait)
{
    Halves *halves = end->halves;
    Outcome with_newest = NO_PAYLOAD;
    if (frame->len != end->layout.trailer_bytes && frame->len != secoc_padded(end->layout.trailer_bytes)) {
        reject(pump, end, BAD_LENGTH, frame);
        return;
    }
    for (uint32_t turn = 0; turn < secoc_min(halves->count, SECOC_COMPANION_TRIES); turn++) {
        uint32_t at = likeliest(halves, turn);
        Outcome verdict = try_pair(pump, end, &halves->payloads[at], frame->data);
        if (verdict == CARRIED) {
            remove_payload(halves, at);
            return;
        }
        with_newest = turn == 0 ? verdict : with_newest;
    }
    if (halves->count != 0 && may_wait && backlog_defer(pump, end, frame)) {
        return;
    }
    if (halves->count != 0 && !halves->payloads[halves->count - 1U].counted) {
        Half *suspect = &halves->payloads[halves->count - 1U];
        secoc_pdu pdu = pdu_of(end, suspect, frame->data);
        suspect->counted = true;
        give_up(pump, end, &pdu, with_newest, &suspect->frame);
        if (end->standing.observe) {
            release(pump, end, suspect);
        }
        return;
    }
    drop_early(pump, end);
    halves->early = (Half){.frame = *frame, .until = pump->now + WAIT_S};
    halves->has_early = true;
    wake_for(pump, &halves->early);
}

void companion_receive(Pump *pump, End *end, const Frame *frame, bool may_wait)
{
    if (frame->can_id == end->companion_id) {
        receive_trailer(pump, end, frame, may_wait);
    } else {
        receive_payload(pump, end, frame, may_wait);
    }
}

static void expire(Pump *pump, End *end)
{
    const Halves *halves = end->halves;
    double reached = backlog_reached(pump, end);
    pump->source = end->link;
    pump->arrived = pump->now;
    pump->chain.count = 0;
    while (halves->count != 0 && halves->payloads[0].until <= reached) {
        give_up_oldest(pump, end);
    }
    if (halves->early.until <= reached) {
        drop_early(pump, end);
    }
    if (halves->count != 0) {
        wake_for(pump, &halves->payloads[0]);
    }
    if (halves->has_early) {
        wake_for(pump, &halves->early);
    }
    chain_finish(pump);
}

void companions_expire(Pump *pump)
{
    pump->halves_due = INFINITY;
    for (uint32_t number = 0; number < pump->end_count; number++) {
        if (pump->ends[number].halves != NULL) {
            expire(pump, &pump->ends[number]);
        }
    }
}
