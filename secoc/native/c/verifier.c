/* The one place that seals a PDU, and the one that accepts: rebuild freshness, check the MAC, then commit. */
#include "pump.h"

#include <stdlib.h>

/* Each key keeps its own AES schedule, which `use` has chosen already. */
static bool keep_schedule(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    (void)context, (void)handle, (void)value, (void)decrypt;
    return true;
}

void verifier_begin(Pump *pump)
{
    pump->port = (secoc_port){.use_key = keep_schedule, .cipher = secoc_aes_cipher};
    pump->crypto.port = &pump->port;
}

static secoc_crypto *use(Pump *pump, Key *key)
{
    pump->port.context = &key->aes;
    pump->crypto.failed = false;
    return &pump->crypto;
}

/* It needs no lock. The key starts as zeros. */
bool key_open(Key *key, const uint8_t *value, const secoc_layout *layout, Counter *counter)
{
    secoc_port port = {.context = &key->aes, .use_key = secoc_aes_use_key, .cipher = secoc_aes_cipher};
    secoc_crypto crypto = {.port = &port};
    secoc_make_key(&crypto, &key->cmac, value, secoc_is_padded(layout));
    bool opened = !crypto.failed;
    key->counter = counter;
    secoc_wipe(&crypto, sizeof crypto);
    return opened;
}

void standing_free(Standing *standing)
{
    for (uint32_t at = 0; at < standing->key_count; at++) {
        secoc_aes_use_key(&key_at(standing, at)->aes, SECOC_KEY_NONE, NULL, false);
        secoc_wipe(key_at(standing, at), sizeof(Key));
    }
    free(standing->others);
    standing->others = NULL;
    standing->key_count = 0;
}

/* Whether the key's time is in doubt, and the message has had a longer gap. */
bool is_adrift(const End *end, const Key *key, double at, double unbroken_s)
{
    return at - end->carried_at > unbroken_s && at >= key->counter->clock->trusted_until;
}

/* Write the trailer under the sender's next freshness value. */
Outcome seal(Pump *pump, End *end, const secoc_pdu *pdu, uint8_t *trailer)
{
    if (end->standing.key_count == 0) {
        return end->standing.lacking;
    }
    Key *key = key_at(&end->standing, 0);
    if (is_adrift(end, key, pump->now, end->standing.unbroken_s)) { /* no receiver would deliver it */
        return NO_SYNC;
    }
    if (!secoc_freshness_next(&key->counter->last, key->counter->clock->period)) {
        return COUNTER_SPENT;
    }
    secoc_crypto *crypto = use(pump, key);
    secoc_pdu_seal(pdu, crypto, &key->cmac, &key->counter->last, trailer);
    end->carried_at = pump->now;
    return crypto->failed ? UNAVAILABLE : CARRIED;
}

static secoc_window window_of(const Counter *counter, const secoc_pdu *pdu)
{
    secoc_window window = {counter->last, counter->clock->period, counter->clock->floor, 0, 0};
    secoc_pdu_read_freshness(pdu, &window);
    return window;
}

/* FNV-1a. A collision could only give a rejection the wrong name. */
static uint32_t fingerprint(const secoc_pdu *pdu)
{
    uint32_t hash = 2166136261U;
    for (uint32_t at = 0; at < pdu->length; at++) {
        hash = (hash ^ pdu->payload[at]) * 16777619U;
    }
    for (uint32_t at = 0; at < pdu->layout->trailer_bytes; at++) {
        hash = (hash ^ pdu->trailer[at]) * 16777619U;
    }
    return hash | 1U;
}

static void use_up(Counter *counter, secoc_freshness value)
{
    if (value.period != counter->last.period) {
        counter->before = counter->last;
    }
    counter->last = value;
}

static void accept(Pump *pump, End *end, const secoc_pdu *pdu)
{
    count(pump, end->row, CARRIED);
    end->carried_at = pump->arrived;
    end->evidence->recent[end->accepted++ % REMEMBERED_PDUS] = fingerprint(pdu);
}

/* In a recording that begins in the middle of a period, try higher values that end in the same bits. */
static bool opens_after_gap(Pump *pump, Key *key, const secoc_pdu *pdu, uint32_t sent_mask,
                            secoc_freshness *value)
{
    const Counter *counter = key->counter;
    if (counter->last.low != 0 || value->period > counter->gap_period) {
        return false;
    }
    for (uint32_t wraps = 0; wraps < counter->gap_wraps; wraps++) {
        value->low += sent_mask + 1U;
        if (secoc_pdu_opens(pdu, use(pump, key), &key->cmac, value)) {
            return true;
        }
    }
    return false;
}

/* A verified PDU is now counted as used. Any other has changed nothing. */
Outcome verify(Pump *pump, End *end, const secoc_pdu *pdu)
{
    for (uint32_t number = 0; number < end->standing.key_count; number++) {
        Key *key = key_at(&end->standing, number);
        secoc_window window = window_of(key->counter, pdu);
        secoc_freshness candidates[SECOC_CANDIDATES];
        /* Someone may have held it back, along with the syncs. */
        bool doubted = is_adrift(end, key, pump->arrived, end->standing.unbroken_s);
        uint32_t candidate_count = doubted ? 0U : secoc_freshness_candidates(&window, candidates);
        for (uint32_t at = 0; at < candidate_count; at++) {
            if (secoc_pdu_opens(pdu, use(pump, key), &key->cmac, &candidates[at]) ||
                opens_after_gap(pump, key, pdu, window.sent_mask, &candidates[at])) {
                use_up(key->counter, candidates[at]);
                accept(pump, end, pdu);
                return CARRIED;
            }
            if (pump->crypto.failed) {
                return UNAVAILABLE;
            }
        }
    }
    return end->standing.key_count == 0 ? end->standing.lacking : BAD_MAC;
}

static bool was_accepted(const End *end, const secoc_pdu *pdu)
{
    uint32_t wanted = fingerprint(pdu);
    bool found = false;
    for (uint32_t at = 0; at < REMEMBERED_PDUS; at++) {
        found |= end->evidence->recent[at] == wanted;
    }
    return found;
}

static bool was_overtaken(Pump *pump, End *end, const secoc_pdu *pdu)
{
    for (uint32_t number = 0; number < end->standing.key_count; number++) {
        Key *key = key_at(&end->standing, number);
        secoc_window window = window_of(key->counter, pdu);
        secoc_freshness value;
        if (secoc_freshness_overtaken(&window, key->counter->before, &value) &&
            secoc_pdu_opens(pdu, use(pump, key), &key->cmac, &value)) {
            return true;
        }
    }
    return false;
}

static bool is_late(Pump *pump, End *end, const secoc_pdu *pdu)
{
    for (uint32_t number = 0; number < end->standing.key_count; number++) {
        Key *key = key_at(&end->standing, number);
        secoc_window window = window_of(key->counter, pdu);
        secoc_freshness values[SECOC_CANDIDATES];
        for (uint32_t left = secoc_freshness_late(&window, values); left != 0; left--) {
            if (secoc_pdu_opens(pdu, use(pump, key), &key->cmac, &values[left - 1U])) {
                return true;
            }
        }
    }
    return false;
}

/* A genuine PDU that has outrun the bits sent counts as used, so that the next one fits. */
static bool finds_place(Pump *pump, End *end, const secoc_pdu *pdu)
{
    bool may_have_missed = pump->now >= end->carried_at + SECOC_LEAST_GAP_MS / 1000.0;
    for (uint32_t number = 0; may_have_missed && number < end->standing.key_count; number++) {
        Key *key = key_at(&end->standing, number);
        secoc_window window = window_of(key->counter, pdu);
        secoc_freshness value;
        if (secoc_pdu_search(pdu, use(pump, key), &key->cmac, &window, &value)) {
            use_up(key->counter, value);
            return true;
        }
    }
    return false;
}

/* Count the rejection of a PDU that will not be tried again. */
void give_up(Pump *pump, End *end, const secoc_pdu *pdu, Outcome verdict, const Frame *frame)
{
    if (verdict == BAD_MAC && was_accepted(end, pdu)) {
        verdict = REPLAY;
    } else if (verdict == BAD_MAC && pump->arrived >= end->standing.first.counter->clock->trusted_until) {
        verdict = NO_SYNC;
    } else if (verdict == BAD_MAC && was_overtaken(pump, end, pdu)) {
        verdict = REORDERED;
    } else if (verdict == BAD_MAC && is_late(pump, end, pdu)) {
        verdict = LATE;
    } else if (verdict == BAD_MAC && finds_place(pump, end, pdu)) {
        verdict = RESYNC;
    }
    reject(pump, end, verdict, frame);
}

void reject(Pump *pump, End *end, Outcome reason, const Frame *frame)
{
    end->evidence->failed_at = pump->now;
    if (end->standing.listening) {
        end->evidence->suspect = *frame;
        end->evidence->suspected_of = reason;
        count(pump, end->row, reason);
    }
}
