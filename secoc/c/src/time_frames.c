/* The time frames, byte by byte. A receiver makes the frame that it expects, and compares. */
#include "session.h"

#define SYNC_PERIOD_MASK 0xFFFU

void secoc_mac_add_run(const secoc_time *time, const secoc_moment *run)
{
    secoc_crypto *crypto = &time->node->crypto;
    secoc_mac_add(crypto, time->domain->code, SECOC_NAME_BYTES);
    secoc_mac_add(crypto, time->domain->speakers[run->timekeeper], SECOC_NAME_BYTES);
    secoc_mac_add(crypto, run->random, sizeof run->random);
}

static void add_moment(const secoc_time *time, const secoc_moment *moment)
{
    secoc_mac_add(&time->node->crypto, &moment->kind, 1U);
    secoc_mac_add_run(time, moment);
    secoc_mac_add_number(&time->node->crypto, 4U, moment->period);
}

/* Fill the frame from `start` on with the MAC. */
static bool finish(secoc_crypto *crypto, uint8_t *frame, uint32_t start)
{
    secoc_copy(&frame[start], secoc_mac_end(crypto), SECOC_TIME_FRAME_BYTES - start);
    return !crypto->failed;
}

static bool sign(secoc_time *time, const secoc_moment *moment, uint8_t *frame, uint32_t start)
{
    const secoc_key *key = secoc_sync_key(time);
    if (key == NULL) {
        return false;
    }
    secoc_mac_begin_with(&time->node->crypto, key);
    add_moment(time, moment);
    return finish(&time->node->crypto, frame, start);
}

bool secoc_beacon_tail(secoc_time *time, const secoc_moment *beacon, uint8_t *frame)
{
    frame[0] = (uint8_t)(((uint32_t)beacon->kind << SECOC_KIND_BITS) | (beacon->random[7] & 0xFU));
    secoc_write(&frame[1], 4U, beacon->period);
    return sign(time, beacon, frame, 5U);
}

bool secoc_sync_frame(secoc_time *time, const secoc_moment *sync, uint8_t *frame)
{
    secoc_write(frame, 2U, ((uint32_t)sync->kind << 12U) | (sync->period & SYNC_PERIOD_MASK));
    return sign(time, sync, frame, 2U);
}

/* The caller has set the frame's first byte, which says whether the floor is the next period. */
bool secoc_answer_frame(secoc_time *time, const secoc_moment *beacon, uint32_t speaker, const uint8_t *nonce,
                        uint8_t *frame)
{
    secoc_crypto *crypto = &time->node->crypto;
    if (!secoc_begin_pair_mac(time, beacon->timekeeper, speaker)) {
        return false;
    }
    secoc_mac_add(crypto, frame, 1U);
    add_moment(time, beacon);
    secoc_mac_add(crypto, time->domain->speakers[speaker], SECOC_NAME_BYTES);
    secoc_mac_add(crypto, nonce, SECOC_NONCE_BYTES);
    return finish(crypto, frame, 1U);
}

/* Move a copy of what is known of a run on to this sync. Returns whether the sync is authentic. */
bool secoc_read_sync(secoc_time *time, secoc_moment *known, const uint8_t *frame)
{
    uint8_t expected[SECOC_TIME_FRAME_BYTES];
    uint32_t ahead = (secoc_read(frame, 2U) - known->period) & SYNC_PERIOD_MASK;
    known->period += ahead;
    known->kind = frame[0] >> SECOC_KIND_BITS;
    return (known->period >= ahead) && secoc_sync_frame(time, known, expected) &&
           secoc_equal(expected, frame, sizeof expected);
}

static uint32_t own_id(const secoc_time *time)
{
    return (SECOC_WITH_MOVED_IDS && time->node->speaks_former) ? time->domain->former_id
                                                               : time->domain->own_id;
}

/* Whether the controller has yet to take some. */
bool secoc_time_frames_wait(const secoc_time *time)
{
    return secoc_is_queued(time->node, time->domain->bus, own_id(time));
}

void secoc_send_time_frame(secoc_time *time, const uint8_t *frame, uint16_t length)
{
    secoc_frame whole = {frame, own_id(time), length, 0U, time->domain->bus};
    (void)secoc_transmit_soon(time->node, &whole);
}

/* A frame of a kind and 60 bits. */
void secoc_send_time_bits(secoc_time *time, uint32_t kind, const uint8_t *bits, uint32_t first_bit)
{
    uint8_t *frame = time->node->out;
    frame[0] = (uint8_t)(kind << SECOC_KIND_BITS);
    secoc_copy_bits(frame, SECOC_KIND_BITS, bits, first_bit, SECOC_BODY_BITS);
    secoc_send_time_frame(time, frame, SECOC_TIME_FRAME_BYTES);
}

bool secoc_same_run(const secoc_moment *one, const secoc_moment *other)
{
    return (one->timekeeper == other->timekeeper) &&
           secoc_equal(one->random, other->random, sizeof one->random);
}
