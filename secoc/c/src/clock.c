/*
 * How a node learns the time: it asks with a fresh nonce, and trusts nothing but the answer.
 *
 * - It follows the first timekeeper in the list that has answered its latest nonce.
 * - It asks again when syncs stop, and at a bounded rate when it hears of a run that it does not follow.
 * - Each time that it hears of the same such run, it waits longer, so that a slow timekeeper is not swamped.
 * - Every member can make a sync, so one that leaps ahead only makes it ask. If it finds itself ahead of a
 *   beacon, it shows its period to the timekeeper, which ends the run if it never began that period.
 */
#include "session.h"

#define MAX_DOUBLINGS 6U
#define DOUBTS_AT_ONCE 4U
#define NO_STANDING 0xFFU

static bool is_asking(const secoc_time *time)
{
    return secoc_unanswered(time) || (secoc_has_nonce(time) && (time->timers[SECOC_TIME_ANSWER_DUE] != 0U));
}

/* A request that is still unanswered keeps its nonce, and is only repeated sooner. */
void secoc_ask(secoc_time *time, bool waking)
{
    uint32_t *timers = time->timers;
    if (secoc_unanswered(time)) {
        uint32_t spacing_ms =
            secoc_less(timers[SECOC_TIME_ANSWER_DUE], SECOC_ANSWER_SOON_MS - SECOC_REQUEST_RETRY_MS);
        timers[SECOC_TIME_RETRY] = secoc_min(timers[SECOC_TIME_RETRY], spacing_ms);

    } else {
        time->request = (uint8_t)SECOC_REQUEST_WANTED;
        time->waking = waking;
        timers[SECOC_TIME_RETRY] = 0U;
        timers[SECOC_TIME_ANSWER_DUE] = 0U;
        if (secoc_keeps_time(time)) {
            time->keeper->deferred = false;
            secoc_keeper_wait(time);
        }
    }
    secoc_poke(time->node);
}

/* Ask, on a hint that anyone could have sent. */
void secoc_doubt(secoc_time *time)
{
    if (!secoc_unanswered(time)) {
        if (time->timers[SECOC_TIME_DOUBT_DEBT] > ((DOUBTS_AT_ONCE - 1U) * SECOC_DOUBT_COST_MS)) {
            return;
        }
        time->timers[SECOC_TIME_DOUBT_DEBT] += SECOC_DOUBT_COST_MS;
    }
    secoc_ask(time, false);
}

static void send_request(secoc_time *time)
{
    time->timers[SECOC_TIME_ANSWER_DUE] = SECOC_ANSWER_SOON_MS;
    secoc_send_time_bits(time, SECOC_REQUEST_HEAD, time->nonce, 0U);
    secoc_send_time_bits(time, time->waking ? SECOC_WAKING_TAIL : SECOC_REQUEST_TAIL, time->nonce,
                         SECOC_BODY_BITS);
    if (secoc_keeps_time(time)) {
        (void)secoc_keeper_note(time, time->domain->own_place, time->nonce);
    }
}

static void try_request(secoc_time *time)
{
    if ((time->request == (uint8_t)SECOC_REQUEST_WANTED) &&
        secoc_random(time->node, time->nonce, SECOC_NONCE_BYTES)) {
        time->request = (uint8_t)SECOC_REQUEST_SENT;
        time->tries = 0U;
        time->best = NO_STANDING;
        secoc_wipe(time->answers, sizeof time->answers);
        for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
            time->runs[slot].answered = false;
        }
    }
    time->timers[SECOC_TIME_RETRY] =
        secoc_min(SECOC_REQUEST_RETRY_MS << time->tries, SECOC_LONGEST_REQUEST_RETRY_MS);
    time->tries = (uint8_t)secoc_min(time->tries + 1U, MAX_DOUBLINGS);
    if (secoc_has_nonce(time)) {
        send_request(time);
    }
}

static void ask_about_suspect(secoc_time *time)
{
    const secoc_run *run = secoc_find_run(time, &time->suspect);
    bool answered = secoc_has_nonce(time) && (run != NULL) && run->answered;
    if (answered && is_asking(time)) { /* later on, the timekeeper that it follows may have died */
        return;
    }
    if ((time->suspect_ms != 0U) && secoc_has_nonce(time) && !answered) {
        send_request(time); /* a new nonce would void an answer that is only slow */
    } else {
        secoc_doubt(time);
        if (!secoc_unanswered(time)) { /* it has asked too often of late */
            time->suspect_ms = 0U;
            return;
        }
    }
    time->suspect_ms =
        (uint16_t)secoc_min(secoc_max(2U * time->suspect_ms, SECOC_ANSWER_SOON_MS), SECOC_REQUEST_OPEN_MS);
    time->timers[SECOC_TIME_SUSPECT] = time->suspect_ms;
}

/* An authentic beacon, which may well be a replay. */
void secoc_notice_beacon(secoc_time *time, const secoc_moment *beacon)
{
    bool followed = (time->followed != NULL) && secoc_same_run(&time->followed->now, beacon);
    if (followed || (beacon->kind == (uint8_t)SECOC_RETIRING_TAIL)) {
        return;
    }
    if (!secoc_same_run(&time->suspect, beacon)) {
        time->suspect = *beacon;
        time->suspect_ms = 0U;
        time->timers[SECOC_TIME_SUSPECT] = 0U;
    }
    if ((time->timers[SECOC_TIME_SUSPECT] == 0U) && !time->doubting) {
        time->doubting = true;
        /* Just after a request, the beacon may be the start of its answer. */
        time->timers[SECOC_TIME_DOUBT] = is_asking(time) ? SECOC_REQUEST_RETRY_MS : 0U;
        secoc_poke(time->node);
    }
}

/* An authentic answer to the open nonce. */
void secoc_take_answer(secoc_time *time, const secoc_moment *beacon, uint32_t floor)
{
    uint8_t standing = secoc_standing(beacon);
    bool follow = standing <= time->best;
    if (follow) {
        time->best = standing;
    }
    if (secoc_unanswered(time)) {
        time->request = (uint8_t)SECOC_REQUEST_ANSWERED;
        time->timers[SECOC_TIME_RETRY] = 0U;
        time->timers[SECOC_TIME_CLOSE] = SECOC_REQUEST_OPEN_MS;
    }
    secoc_take_run(time, beacon, floor, follow);
}

static void echo_if_ahead(secoc_time *time, const secoc_moment *beacon)
{
    const secoc_run *run = secoc_find_run(time, beacon);
    if ((run != NULL) && run->confirmed && (run->now.period > beacon->period) &&
        (time->timers[SECOC_TIME_ECHO] == 0U)) {
        uint8_t frame[SECOC_TIME_FRAME_BYTES];
        secoc_moment sync = run->now;
        sync.kind = (uint8_t)SECOC_SYNC;
        time->timers[SECOC_TIME_ECHO] = SECOC_ECHO_SPACING_MS;
        if (secoc_sync_frame(time, &sync, frame)) {
            secoc_send_time_frame(time, frame, sizeof frame);
        }
    }
}

static void hear_beacon(secoc_time *time, uint32_t timekeeper, const uint8_t *tail)
{
    secoc_moment *known = &time->beacons[timekeeper];
    secoc_moment beacon = {{0U}, (uint8_t)timekeeper, tail[0] >> SECOC_KIND_BITS, secoc_read(&tail[1], 4U)};
    secoc_copy_bits(beacon.random, 0U, time->heads[timekeeper], SECOC_KIND_BITS, SECOC_BODY_BITS);
    beacon.random[7] |= tail[0] & 0xFU;
    /* One comes before each answer, and anyone could repeat it, so a repeat is worth no AES. */
    if (!secoc_same_run(known, &beacon) || (known->kind != beacon.kind) || (known->period != beacon.period)) {
        uint8_t expected[SECOC_TIME_FRAME_BYTES];
        if (!secoc_beacon_tail(time, &beacon, expected) || !secoc_equal(expected, tail, sizeof expected)) {
            return;
        }
        *known = beacon;
        secoc_wipe(time->answers, sizeof time->answers);
    }
    echo_if_ahead(time, known);
    secoc_notice_beacon(time, known);
}

static void hear_answer(secoc_time *time, const secoc_moment *beacon, const uint8_t *frame)
{
    uint32_t bits = secoc_min(frame[0] & 0xFU, SECOC_FIRST_FLOOR);
    uint8_t *expected = time->answers[bits];
    if (!secoc_has_nonce(time) || (beacon->kind == 0U) || (beacon->period == UINT32_MAX)) {
        return;
    }
    if (time->answerer != beacon->timekeeper) {
        time->answerer = beacon->timekeeper;
        secoc_wipe(time->answers, sizeof time->answers);
    }
    if (expected[0] == 0U) {
        expected[0] = (uint8_t)(((uint32_t)SECOC_ANSWER << SECOC_KIND_BITS) | bits);
        if (!secoc_answer_frame(time, beacon, time->domain->own_place, time->nonce, expected)) {
            expected[0] = 0U;
            return;
        }
    }
    if (secoc_equal(expected, frame, SECOC_TIME_FRAME_BYTES)) {
        secoc_take_answer(time, beacon,
                          (bits == SECOC_FIRST_FLOOR) ? secoc_less(beacon->period, bits)
                                                      : (beacon->period + bits));
    }
}

static bool hear_sync(secoc_time *time, uint32_t timekeeper, const uint8_t *frame)
{
    for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
        secoc_run *run = &time->runs[slot];
        secoc_moment sync = run->now;
        if (run->held && (sync.timekeeper == timekeeper) && secoc_read_sync(time, &sync, frame)) {
            if ((sync.period - run->now.period) <= SECOC_SYNC_REACH_PERIODS) {
                secoc_advance_run(time, run, &sync);
            } else if (run->confirmed) {
                secoc_doubt(time);
            } else {
                /* It asks anyway when it wakes. */
            }
            return true;
        }
    }
    return is_asking(time) || time->doubting;
}

/* Take a frame from a timekeeper's id. Returns false for one that has no reason to be of no use. */
bool secoc_clock_hear(secoc_time *time, uint32_t timekeeper, const uint8_t *frame)
{
    bool useful = true;
    switch (frame[0] >> SECOC_KIND_BITS) {
    case SECOC_BEACON_HEAD:
        secoc_copy(time->heads[timekeeper], frame, SECOC_TIME_FRAME_BYTES);
        break;
    case SECOC_BEACON_TAIL:
    case SECOC_RETIRING_TAIL:
        hear_beacon(time, timekeeper, frame);
        break;
    case SECOC_ANSWER:
        hear_answer(time, &time->beacons[timekeeper], frame);
        break;
    case SECOC_SYNC:
    case SECOC_SWITCHED_SYNC:
        useful = hear_sync(time, timekeeper, frame);
        break;
    default:
        useful = false;
        break;
    }
    return useful;
}

void secoc_clock_poll(secoc_time *time)
{
    if ((time->request == (uint8_t)SECOC_REQUEST_ANSWERED) && (time->timers[SECOC_TIME_CLOSE] == 0U)) {
        time->request = (uint8_t)SECOC_NO_REQUEST;
    }
    secoc_expire_runs(time);
    if (time->doubting && (time->timers[SECOC_TIME_DOUBT] == 0U)) {
        time->doubting = false;
        ask_about_suspect(time);
    }
    if (!secoc_unanswered(time) && !secoc_hears_syncs(time)) {
        secoc_ask(time, false);
    }
    bool is_on_its_way = secoc_has_nonce(time) && secoc_time_frames_wait(time);
    if (secoc_unanswered(time) && (time->timers[SECOC_TIME_RETRY] == 0U) && !is_on_its_way) {
        try_request(time);
    }
}
