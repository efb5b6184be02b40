/*
 * Serve time: begin runs, count their periods, and give each node a floor.
 *
 * - A run is fresh randomness, so it is never resumed or continued by another.
 * - A node's first floor in a run lets in all that its window does, since it may be holding frames. Any later
 *   one lies beyond all that it may have used.
 * - A run that it has left without a sync for three periods is over, since others have given it up.
 * - Whoever keeps time carries on. A timekeeper begins a run only when its own request goes unanswered.
 * - Of two that serve, the later in the list yields once the earlier has answered it.
 */
#include "session.h"
#include "storage.h"

#define NEWEST 0U
#define RETIRING 1U
#define LEAST_ANSWERED 4U /* in one poll; more with a budget for it */
#define ANSWER_COST 24U

/* A peer's floor in a run. */
enum {
    NEVER_ANSWERED,
    FOR_ANOTHER_NONCE,
    NEWCOMER,
    REACHED,
    NEXT_PERIOD
};

static uint32_t *period_timer(secoc_keeper *keeper, uint32_t run)
{
    return &keeper->timers[(uint32_t)SECOC_KEEPER_PERIOD + run];
}

static uint32_t *least_period_timer(secoc_keeper *keeper, uint32_t run)
{
    return &keeper->timers[(uint32_t)SECOC_KEEPER_LEAST_PERIOD + run];
}

static bool has_keys(const secoc_time *time)
{
    const secoc_domain *domain = time->domain;
    return (secoc_store_find(time->node, domain->sync_subject) != NULL) &&
           (secoc_store_find(time->node, domain->pair_subjects[domain->own_place]) != NULL);
}

static void send_beacon(secoc_time *time, const secoc_moment *beacon)
{
    uint8_t tail[SECOC_TIME_FRAME_BYTES];
    time->keeper->shown = false;
    if (secoc_beacon_tail(time, beacon, tail)) {
        secoc_send_time_bits(time, SECOC_BEACON_HEAD, beacon->random, 0U);
        secoc_send_time_frame(time, tail, sizeof tail);
    }
}

static void advance(secoc_time *time, uint32_t run, uint32_t periods)
{
    secoc_keeper *keeper = time->keeper;
    uint8_t frame[SECOC_TIME_FRAME_BYTES];
    keeper->served[run].period += periods;
    *period_timer(keeper, run) = time->node->tables->period_ms;
    *least_period_timer(keeper, run) = SECOC_SHORTEST_PERIOD_MS;
    keeper->timers[SECOC_KEEPER_LAPSE] = secoc_silence_ms(time->node);
    for (uint32_t speaker = 0U; speaker < time->domain->speaker_count; speaker++) {
        uint8_t *floor = &keeper->peers[speaker].floors[run];
        *floor = (uint8_t)secoc_min(*floor, REACHED);
    }
    secoc_moment sync = keeper->served[run];
    sync.kind = ((run == RETIRING) || keeper->switched) ? (uint8_t)SECOC_SWITCHED_SYNC : (uint8_t)SECOC_SYNC;
    send_beacon(time, &keeper->served[run]);
    if (secoc_sync_frame(time, &sync, frame)) {
        secoc_send_time_frame(time, frame, sizeof frame);
    }

    /* Its own node needs no frames. */
    secoc_run *held = secoc_find_run(time, &sync);
    secoc_notice_beacon(time, &keeper->served[run]);
    if (held != NULL) {
        secoc_advance_run(time, held, &sync);
    }
}

/* A run that it serves already is served on until the switch. */
static void begin(secoc_time *time)
{
    secoc_keeper *keeper = time->keeper;
    secoc_moment fresh = {{0U}, time->domain->own_place, (uint8_t)SECOC_BEACON_TAIL, 0U};
    if (!secoc_random(time->node, fresh.random, sizeof fresh.random)) {
        keeper->timers[SECOC_KEEPER_PATIENCE] = SECOC_KEEPER_UNABLE_WAIT_MS;
        keeper->timers[SECOC_KEEPER_LIFETIME] = SECOC_KEEPER_UNABLE_WAIT_MS;
        return;
    }
    keeper->served[RETIRING] = keeper->served[NEWEST];
    keeper->served[RETIRING].kind = (uint8_t)SECOC_RETIRING_TAIL;
    keeper->served[NEWEST] = fresh;
    *period_timer(keeper, RETIRING) = *period_timer(keeper, NEWEST);
    *least_period_timer(keeper, RETIRING) = *least_period_timer(keeper, NEWEST);
    for (uint32_t speaker = 0U; speaker < time->domain->speaker_count; speaker++) {
        uint8_t *floors = keeper->peers[speaker].floors;
        floors[RETIRING] = floors[NEWEST];
        floors[NEWEST] = (uint8_t)NEVER_ANSWERED;
    }
    keeper->timers[SECOC_KEEPER_SWITCH] = (keeper->serving != 0U) ? SECOC_HANDOVER_MS : SECOC_TAKEOVER_MS;
    keeper->timers[SECOC_KEEPER_LATEST_SWITCH] = SECOC_LONGEST_TAKEOVER_MS;
    keeper->timers[SECOC_KEEPER_LIFETIME] = time->node->tables->run_ms;
    keeper->serving++;
    keeper->switched = false;
    keeper->paused = false;
    advance(time, NEWEST, 1U);
}

static void resume(secoc_time *time)
{
    secoc_keeper *keeper = time->keeper;
    if (!keeper->paused) {
        return;
    }
    keeper->paused = false;
    if (keeper->serving >
        1U) { /* each node has kept one of the two, and would be a period late in the other */
        keeper->serving = 0U;
        begin(time);
    } else if (*least_period_timer(keeper, NEWEST) == 0U) {
        advance(time, NEWEST, SECOC_WAKE_PERIODS);
    } else {
        /* It has hardly slept. */
    }
}

/* Each new nonce brings the next period forward, so that the asker soon finds every counter at its start. */
static void give_floor(secoc_keeper *keeper, uint32_t run, uint8_t *floor)
{
    uint32_t *timers = keeper->timers;
    if (*floor >= (uint8_t)NEWCOMER) { /* a retry */
        return;
    }
    if ((*floor == (uint8_t)NEVER_ANSWERED) && (keeper->serving == 1U) && !keeper->switched) {
        uint32_t wanted_ms = secoc_max(timers[SECOC_KEEPER_SWITCH], SECOC_STRAGGLER_MS);
        timers[SECOC_KEEPER_SWITCH] = secoc_min(wanted_ms, timers[SECOC_KEEPER_LATEST_SWITCH]);
    }
    *floor = (*floor == (uint8_t)NEVER_ANSWERED) ? (uint8_t)NEWCOMER : (uint8_t)NEXT_PERIOD;
    *period_timer(keeper, run) = *least_period_timer(keeper, run);
}

static void send_answer(secoc_time *time, const secoc_moment *beacon, uint32_t speaker, uint32_t floor_bits)
{
    uint8_t frame[SECOC_TIME_FRAME_BYTES];
    frame[0] = (uint8_t)(((uint32_t)SECOC_ANSWER << SECOC_KIND_BITS) | floor_bits);
    if (secoc_answer_frame(time, beacon, speaker, time->keeper->peers[speaker].nonce, frame)) {
        secoc_send_time_frame(time, frame, sizeof frame);
    }
}

/* A few of those who wait, each in its turn. None is chosen while the controller is behind. */
static void choose_peers(secoc_time *time)
{
    secoc_keeper *keeper = time->keeper;
    uint32_t count = time->domain->speaker_count;
    uint32_t left =
        secoc_time_frames_wait(time) ? 0U : secoc_max(LEAST_ANSWERED, time->node->budget / ANSWER_COST);
    uint32_t first = keeper->turn;
    for (uint32_t at = 0U; (at < count) && (left != 0U); at++) {
        uint32_t speaker = (first + at) % count;
        if (keeper->peers[speaker].waiting) {
            keeper->peers[speaker].chosen = true;
            keeper->turn = (uint8_t)(speaker + 1U);
            left--;
        }
    }
    keeper->peers[time->domain->own_place].chosen = keeper->peers[time->domain->own_place].waiting;
}

/* Answer those who are chosen, under one beacon. */
static void answer_in(secoc_time *time, uint32_t run)
{
    secoc_keeper *keeper = time->keeper;
    const secoc_moment *beacon = &keeper->served[run];
    bool someone_ahead = false;
    bool is_shown = keeper->shown && (keeper->serving == 1U);
    for (uint32_t speaker = 0U; speaker < time->domain->speaker_count; speaker++) {
        secoc_peer *peer = &keeper->peers[speaker];
        if (peer->waiting) {
            give_floor(keeper, run, &peer->floors[run]);
            someone_ahead = someone_ahead || (peer->floors[run] == (uint8_t)NEXT_PERIOD);
        }
    }
    if (someone_ahead && (*period_timer(keeper, run) == 0U)) {
        advance(time, run, 1U);
        is_shown = false;
    }
    for (uint32_t speaker = 0U; speaker < time->domain->speaker_count; speaker++) {
        const secoc_peer *peer = &keeper->peers[speaker];
        uint32_t ahead = (peer->floors[run] == (uint8_t)NEXT_PERIOD) ? 1U : 0U;
        if (peer->chosen && (speaker != time->domain->own_place)) {
            if (!is_shown) {
                send_beacon(time, beacon);
                is_shown = true;
                keeper->shown = run == NEWEST;
            }
            if ((peer->floors[run] == (uint8_t)NEWCOMER) && (beacon->period > 1U)) {
                send_answer(time, beacon, speaker, SECOC_FIRST_FLOOR);
            }
            send_answer(time, beacon, speaker, ahead); /* a node of version 0.2 can read only this one */
        } else if (peer->chosen && secoc_has_nonce(time)) {
            secoc_take_answer(time, beacon, beacon->period + ahead);
        } else {
            /* It has not asked, or its nonce is void. */
        }
    }
}

static void forget_requests(secoc_time *time, bool all)
{
    time->keeper->asked = false;
    for (uint32_t speaker = 0U; speaker < time->domain->speaker_count; speaker++) {
        secoc_peer *peer = &time->keeper->peers[speaker];
        peer->waiting = peer->waiting && !(all || peer->chosen);
        peer->chosen = false;
        time->keeper->asked = time->keeper->asked || peer->waiting;
    }
}

static void count_periods(secoc_time *time)
{
    secoc_keeper *keeper = time->keeper;
    if (!keeper->switched && (keeper->timers[SECOC_KEEPER_SWITCH] == 0U)) {
        keeper->serving = 1U;
        keeper->switched = true;
        advance(time, NEWEST, 1U);
    }
    if (keeper->switched && (keeper->timers[SECOC_KEEPER_LIFETIME] == 0U)) {
        begin(time);
    }
    for (uint32_t left = keeper->serving; left > 0U; left--) {
        if (*period_timer(keeper, left - 1U) == 0U) {
            advance(time, left - 1U, 1U);
        }
    }
}

static void serve(secoc_time *time)
{
    secoc_keeper *keeper = time->keeper;
    bool ordered_asleep = time->order == (uint8_t)SECOC_STAY_ASLEEP;
    bool rests = ordered_asleep ||
                 ((time->order == (uint8_t)SECOC_BY_TIMER) && (time->timers[SECOC_TIME_KEEPER_RESTS] == 0U));
    bool answers = !rests || (keeper->asked && !ordered_asleep);
    if (answers) {
        resume(time);
        choose_peers(time);
        for (uint32_t left = keeper->serving; left > 0U; left--) {
            answer_in(time, left - 1U);
        }
    }
    forget_requests(time, !answers);
    if (keeper->asked) {
        keeper->timers[SECOC_KEEPER_REMEMBERED] = SECOC_REQUEST_REMEMBERED_MS;
        secoc_poll_within(time->node, secoc_time_frames_wait(time) ? 1U : 0U);
    }
    if (rests) {
        keeper->paused = true;
    } else if (keeper->serving != 0U) {
        count_periods(time);
    } else {
        /* It has had no randomness for a fresh run. */
    }
}

/* Begin to wait for an answer to its own request. */
void secoc_keeper_wait(secoc_time *time)
{
    secoc_keeper *keeper = time->keeper;
    uint32_t lag_ms = (keeper->timers[SECOC_KEEPER_LAG] != 0U) ? keeper->lag_ms : 0U;
    keeper->asked_at = time->node->now;
    keeper->timers[SECOC_KEEPER_PATIENCE] =
        SECOC_KEEPER_PATIENCE_MS + (time->domain->own_place * SECOC_KEEPER_PATIENCE_STEP_MS) + lag_ms;
}

/* Note a request, for the next poll to answer. Returns whether it repeats that node's latest nonce. */
bool secoc_keeper_note(secoc_time *time, uint32_t speaker, const uint8_t *nonce)
{
    secoc_keeper *keeper = time->keeper;
    secoc_peer *peer = &keeper->peers[speaker];
    bool repeated = secoc_equal(peer->nonce, nonce, SECOC_NONCE_BYTES);
    if (!repeated) {
        secoc_copy(peer->nonce, nonce, SECOC_NONCE_BYTES);
        peer->floors[NEWEST] = (uint8_t)secoc_min(peer->floors[NEWEST], FOR_ANOTHER_NONCE);
        peer->floors[RETIRING] = (uint8_t)secoc_min(peer->floors[RETIRING], FOR_ANOTHER_NONCE);
    }
    peer->waiting = true;
    keeper->asked = true;
    keeper->shown = false;
    keeper->timers[SECOC_KEEPER_REMEMBERED] = SECOC_REQUEST_REMEMBERED_MS;
    return repeated;
}

/* The head or the tail of another node's request. */
void secoc_keeper_hear(secoc_time *time, uint32_t speaker, const uint8_t *frame)
{
    secoc_keeper *keeper = time->keeper;
    uint8_t *head = keeper->peers[speaker].head;
    uint8_t nonce[SECOC_NONCE_BYTES] = {0U};
    if ((frame[0] >> SECOC_KIND_BITS) == (uint8_t)SECOC_REQUEST_HEAD) {
        secoc_copy(head, frame, SECOC_TIME_FRAME_BYTES);
        return;
    }
    secoc_copy_bits(nonce, 0U, head, SECOC_KIND_BITS, SECOC_BODY_BITS);
    secoc_copy_bits(nonce, SECOC_BODY_BITS, frame, SECOC_KIND_BITS, SECOC_BODY_BITS);
    bool repeated = secoc_keeper_note(time, speaker, nonce);
    if ((keeper->serving != 0U) || !time->awake) {
        return;
    }
    if (repeated) { /* whoever serves may be deaf */
        secoc_doubt(time);
    } else if ((speaker < time->domain->own_place) && secoc_unanswered(time) && !keeper->deferred) {
        keeper->deferred = true; /* only once, since anyone could have sent that */
        secoc_keeper_wait(time);
    } else {
        /* Another timekeeper will answer. */
    }
}

/*
 * Returns whether a sync names a period that it has not begun, which a holder of the sync key has made up.
 * Nodes may then have used periods beyond any floor that it could give, so it serves that run no further.
 */
bool secoc_keeper_overhear(secoc_time *time, const uint8_t *frame)
{
    secoc_keeper *keeper = time->keeper;
    for (uint32_t run = 0U; run < keeper->serving; run++) {
        secoc_moment sync = keeper->served[run];
        if (secoc_read_sync(time, &sync, frame) && (sync.period > keeper->served[run].period)) {
            keeper->serving = 0U;
            begin(time);
            secoc_report(time->node, SECOC_EVENT_FOREIGN_SYNC, time->domain->bus);
            return true;
        }
    }
    if (time->node->crypto.failed) { /* it cannot tell */
        keeper->serving = 0U;
    }
    return false;
}

void secoc_keeper_poll(secoc_time *time)
{
    secoc_keeper *keeper = time->keeper;
    bool earlier_answered = (time->request == (uint8_t)SECOC_REQUEST_ANSWERED) &&
                            (secoc_timekeeper_of(time->best) < time->domain->own_place);
    if ((keeper->serving != 0U) && earlier_answered) { /* the other may only have been slow */
        keeper->serving = 0U;
        keeper->lag_ms = 2U * secoc_min(time->node->now - keeper->asked_at, SECOC_LONGEST_KEEPER_LAG_MS / 2U);
        keeper->timers[SECOC_KEEPER_LAG] = SECOC_KEEPER_LAG_FOR_MS;
    }
    if (!keeper->paused && (keeper->timers[SECOC_KEEPER_LAPSE] == 0U)) {
        keeper->serving = 0U;
    }
    if (keeper->timers[SECOC_KEEPER_REMEMBERED] == 0U) {
        forget_requests(time, true);
    }
    bool is_due =
        (keeper->serving == 0U) && secoc_unanswered(time) && (keeper->timers[SECOC_KEEPER_PATIENCE] == 0U);
    if (!has_keys(time)) {
        keeper->serving = 0U;
        if (is_due) {
            keeper->timers[SECOC_KEEPER_PATIENCE] = SECOC_KEEPER_UNABLE_WAIT_MS;
        }
    } else if (is_due) {
        keeper->peers[time->domain->own_place].waiting = true;
        begin(time);
    } else {
        /* It serves already, or has no reason to. */
    }
    if (keeper->serving != 0U) {
        serve(time);
    }
}
