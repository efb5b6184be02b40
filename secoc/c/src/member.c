/*
 * The node's part in one domain: its clock, its timekeeper if it has one, and its sleep.
 *
 * Senders say about once a second that they are awake, and one such frame speaks for all of them. A
 * timekeeper stays up a second longer than a node, so that nobody sends in a period that it has already given
 * up.
 */
#include "session.h"

#define AWAKE_BYTE ((uint32_t)SECOC_AWAKE << SECOC_KIND_BITS)

/* This node needs the time, though it may be too far away to hear the senders. */
void secoc_member_need(secoc_time *time)
{
    time->timers[SECOC_TIME_NODE_RESTS] = SECOC_QUIET_MS;
    time->timers[SECOC_TIME_KEEPER_RESTS] = secoc_max(time->timers[SECOC_TIME_KEEPER_RESTS], SECOC_QUIET_MS);
}

static void hear_awake(secoc_time *time)
{
    time->timers[SECOC_TIME_ANNOUNCE] = SECOC_ANNOUNCE_MS;
    time->timers[SECOC_TIME_NODE_RESTS] = SECOC_QUIET_MS;
    time->timers[SECOC_TIME_KEEPER_RESTS] = SECOC_KEEPER_QUIET_MS;
}

/* The node has started or has something to send, so the whole bus must wake. */
void secoc_member_rouse(secoc_time *time)
{
    if (time->order == (uint8_t)SECOC_STAY_ASLEEP) {
        time->order = (uint8_t)SECOC_BY_TIMER;
    }
    if (!time->awake) {
        hear_awake(time);
        secoc_ask(time, true);
    }
}

/* As in a sleep of the ECU. It holds its messages until it has asked for the time. */
void secoc_member_stand_still(secoc_time *time)
{
    if (time->awake && !time->holding && secoc_hears_syncs(time)) {
        time->stood_still = true;
        time->holding = true;
    }
}

static void hear_request_tail(secoc_time *time, uint32_t speaker, const uint8_t *tail)
{
    uint16_t fingerprint = (uint16_t)secoc_read(&tail[1], 2U);
    bool repeated = time->tails[speaker] == fingerprint;
    time->tails[speaker] = fingerprint;
    /* Retries do not count, or two nodes that nobody answers would keep each other awake. */
    if (!repeated && ((tail[0] >> SECOC_KIND_BITS) == (uint8_t)SECOC_WAKING_TAIL)) {
        hear_awake(time);
    }
    /* A timekeeper has come up, and will remember this when it begins. */
    if (!repeated && (speaker < time->domain->timekeeper_count) && secoc_unanswered(time)) {
        secoc_ask(time, false);
    }
}

/* Returns whether the frame was of any use. */
static bool hear(secoc_time *time, uint32_t speaker, const secoc_frame *frame)
{
    if ((frame->length == 1U) && (frame->data[0] == AWAKE_BYTE)) {
        hear_awake(time);
        return true;
    }
    if (frame->length != SECOC_TIME_FRAME_BYTES) {
        return false;
    }
    uint32_t kind = (uint32_t)frame->data[0] >> SECOC_KIND_BITS;
    if (secoc_keeps_time(time) && (kind >= (uint32_t)SECOC_SYNC) &&
        secoc_keeper_overhear(time, frame->data)) {
        return true;
    }
    if (speaker == time->domain->own_place) {
        return true;
    }
    if ((kind < (uint32_t)SECOC_REQUEST_HEAD) || (kind > (uint32_t)SECOC_WAKING_TAIL)) {
        return (speaker < time->domain->timekeeper_count) && secoc_clock_hear(time, speaker, frame->data);
    }
    if (kind != (uint32_t)SECOC_REQUEST_HEAD) {
        hear_request_tail(time, speaker, frame->data);
    }
    if (secoc_keeps_time(time)) {
        secoc_keeper_hear(time, speaker, frame->data);
    }
    return true;
}

void secoc_member_hear(secoc_time *time, uint32_t speaker, const secoc_frame *frame)
{
    if (!hear(time, speaker, frame) && time->awake) {
        secoc_report(time->node, SECOC_EVENT_BAD_TIME_FRAME, frame->bus);
    }
}

/* Look at the traffic since the last review. */
static void review(secoc_time *time)
{
    static const uint8_t awake = (uint8_t)AWAKE_BYTE;
    bool sends = time->offered || (time->order == (uint8_t)SECOC_STAY_AWAKE);
    if (time->verified) {
        secoc_member_need(time);
    }
    if (sends && (time->timers[SECOC_TIME_ANNOUNCE] == 0U)) {
        hear_awake(time);
        secoc_send_time_frame(time, &awake, 1U);
    }
    time->offered = false;
    time->verified = false;
    time->timers[SECOC_TIME_REVIEW] = time->domain->review_ms;
}

static void fall_asleep(secoc_time *time)
{
    secoc_distrust_runs(time);
    time->doubting = false;
    time->holding = true;
    time->holds_sends = true;
}

void secoc_member_poll(secoc_time *time)
{
    const uint32_t *timers = time->timers;
    bool was_awake = time->awake;
    bool may_be_awake = time->order != (uint8_t)SECOC_STAY_ASLEEP;
    if (was_awake && may_be_awake &&
        ((timers[SECOC_TIME_REVIEW] == 0U) || (timers[SECOC_TIME_NODE_RESTS] == 0U))) {
        review(time);
    }
    time->awake =
        (time->order == (uint8_t)SECOC_STAY_AWAKE) || (may_be_awake && (timers[SECOC_TIME_NODE_RESTS] != 0U));
    if (time->stood_still) {
        time->stood_still = false;
        time->timers[SECOC_TIME_UNSURE] = SECOC_HOLD_MS;
        secoc_ask(time, true);
    }
    if (time->awake) {
        time->timers[SECOC_TIME_REVIEW] = secoc_max(timers[SECOC_TIME_REVIEW], 1U);
        secoc_clock_poll(time);
    } else if (was_awake || secoc_unanswered(time)) {
        fall_asleep(time);
    } else {
        /* It sleeps on. */
    }
    if (secoc_keeps_time(time)) {
        secoc_keeper_poll(time);
    }
    /* If it was answered in a retiring run, the answer in the next one is on its way. */
    bool half_answered = (time->request == (uint8_t)SECOC_REQUEST_ANSWERED) && secoc_is_retiring(time->best);
    bool unsure =
        (timers[SECOC_TIME_UNSURE] != 0U) && (secoc_unanswered(time) || (time->sending != time->followed));
    if ((time->sending != NULL) && !half_answered && !unsure) {
        if (!time->listening) {
            time->timers[SECOC_TIME_SETTLING] = SECOC_SETTLING_MS;
        }
        time->holding = false;
        time->holds_sends = true;
        time->listening = true;
        time->hopeful = true;
    }
}
