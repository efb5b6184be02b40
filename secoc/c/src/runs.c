/*
 * The runs that the node holds in one domain: which it follows, which it sends in, and when it drops one.
 *
 * - A run is taken only from an answer to the node's own nonce, which gives its floor.
 * - A run that is held keeps its floor and its counters, and its period only rises.
 * - Dropping any run voids the nonce, or a recorded answer could bring that run back without its counters.
 */
#include "session.h"

static uint32_t *silence_of(secoc_time *time, const secoc_run *run)
{
    return &time->timers[(uint32_t)SECOC_TIME_SILENCE + run->slot];
}

/* It now has 3.2 periods in which to hear of the run again. */
static void renew(secoc_time *time, const secoc_run *run)
{
    if (run != NULL) {
        *silence_of(time, run) = secoc_silence_ms(time->node);
    }
}

bool secoc_has_begun(const secoc_run *run)
{
    return (run != NULL) && run->confirmed && (run->now.period >= run->floor);
}

static void choose_sending(secoc_time *time)
{
    if ((time->sending == NULL) && secoc_has_begun(time->followed)) {
        time->sending = time->followed;
        secoc_prepare_anew(time->node);
    }
}

/* A transfer that began earlier is then judged by the periods at its end. */
static void unpin_transfers(secoc_node *node)
{
    for (uint32_t at = 0U; SECOC_WITH_ISOTP && (at < node->tables->channel_count); at++) {
        secoc_wipe(node->transfers[at].periods, sizeof node->transfers[at].periods);
    }
}

static void forget_in_stream(secoc_stream *stream, const secoc_run *run)
{
    stream->last[run->slot].period = 0U;
    stream->last[run->slot].low = 0U;
    if (stream->keys[0].run == run) {
        secoc_swap_keys(stream);
    }
    for (uint32_t at = 0U; at < SECOC_STREAM_KEYS; at++) {
        if (stream->keys[at].run == run) {
            secoc_wipe(&stream->keys[at], sizeof(secoc_working_key));
        }
    }
}

static void drop(secoc_time *time, secoc_run *run)
{
    secoc_node *node = time->node;
    if (!run->held) {
        return;
    }
    for (uint32_t at = 0U; at < node->tables->message_count; at++) {
        const secoc_message *message = &node->tables->messages[at];
        bool is_in_it = !secoc_is_static(message) && (secoc_time_of(node, message) == time);
        uint32_t end = is_in_it ? ((uint32_t)message->stream + message->shape->senders) : 0U;
        for (uint32_t number = message->stream - (message->shape->sends ? 1U : 0U); number < end; number++) {
            forget_in_stream(&node->streams[number], run);
        }
    }
    secoc_wipe(run, sizeof *run);
    if (time->sending == run) {
        time->sending = NULL;
    }
    if (time->followed == run) {
        time->followed = NULL;
    }
    time->request = secoc_unanswered(time) ? (uint8_t)SECOC_REQUEST_WANTED : (uint8_t)SECOC_NO_REQUEST;
    unpin_transfers(node);
    secoc_wipe_traces(node);
    secoc_prepare_anew(node);
}

secoc_run *secoc_find_run(secoc_time *time, const secoc_moment *moment)
{
    for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
        if (time->runs[slot].held && secoc_same_run(&time->runs[slot].now, moment)) {
            return &time->runs[slot];
        }
    }
    return NULL;
}

/* A free slot if there is one. Otherwise one of the three is neither followed nor sent in. */
static uint8_t slot_to_use(const secoc_time *time)
{
    uint8_t spare = 0U;
    for (uint8_t slot = 0U; slot < SECOC_RUNS; slot++) {
        const secoc_run *run = &time->runs[slot];
        if (!run->held) {
            return slot;
        }
        if ((run != time->followed) && (run != time->sending)) {
            spare = slot;
        }
    }
    return spare;
}

void secoc_take_run(secoc_time *time, const secoc_moment *beacon, uint32_t floor, bool follow)
{
    secoc_run *run = secoc_find_run(time, beacon);
    if (run == NULL) {
        uint8_t slot = slot_to_use(time);
        run = &time->runs[slot];
        drop(time, run);
        run->now = *beacon;
        run->floor = floor;
        run->slot = slot;
        run->held = true;
    }
    if (!run->confirmed || (follow && (time->followed != run))) {
        secoc_prepare_anew(time->node);
    }
    run->now.period = secoc_max(run->now.period, beacon->period);
    run->heard_at = time->node->now;
    run->confirmed = true;
    run->answered = true;
    renew(time, run);
    if (follow) {
        renew(time, time->followed);
        time->followed = run;
    }
    choose_sending(time);
}

void secoc_advance_run(secoc_time *time, secoc_run *run, const secoc_moment *sync)
{
    if (sync->period > run->now.period) {
        run->now.period = sync->period;
        run->heard_at = time->node->now;
        renew(time, run);
    }
    bool switches = (sync->kind == (uint8_t)SECOC_SWITCHED_SYNC) && (run == time->followed);
    if (switches && secoc_has_begun(run) && (time->sending != run)) {
        renew(time, time->sending);
        time->sending = run;
        secoc_prepare_anew(time->node);
    }
    choose_sending(time);
}

void secoc_expire_runs(secoc_time *time)
{
    for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
        secoc_run *run = &time->runs[slot];
        if ((run != time->followed) && (*silence_of(time, run) == 0U)) {
            drop(time, run);
        }
    }
    choose_sending(time);
}

/* The node sleeps, and will not know for how long. It keeps only the followed run's counters. */
void secoc_distrust_runs(secoc_time *time)
{
    time->request = (uint8_t)SECOC_NO_REQUEST;
    time->sending = NULL;
    for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
        time->runs[slot].confirmed = false;
        if (&time->runs[slot] != time->followed) {
            drop(time, &time->runs[slot]);
        }
    }
    unpin_transfers(time->node);
}

/* As after a revocation. */
void secoc_drop_runs(secoc_time *time)
{
    time->request = (uint8_t)SECOC_NO_REQUEST;
    for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
        drop(time, &time->runs[slot]);
    }
    secoc_wipe(time->beacons, sizeof time->beacons);
    if (secoc_keeps_time(time)) {
        time->keeper->serving = 0U;
    }
}

/* Whether the run that it follows is confirmed, and still has syncs. */
bool secoc_hears_syncs(const secoc_time *time)
{
    const secoc_run *run = time->followed;
    return (run != NULL) && run->confirmed && (time->timers[(uint32_t)SECOC_TIME_SILENCE + run->slot] != 0U);
}
