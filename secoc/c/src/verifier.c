/* The one place that seals a PDU, and the one that accepts: rebuild freshness, check the MAC, then commit. */
#include "node.h"

#define UNBROKEN_PERIODS 3U

/* Its trust lasts a little longer than its silence, so that a takeover costs no frame. */
static bool is_doubted(const secoc_node *node, const secoc_run *run)
{
    return (node->moment - run->heard_at) >= (secoc_silence_ms(node) + SECOC_HOLD_MS);
}

/* In a run that is in doubt, a message goes on only as long as it has no gap. */
static bool is_adrift(const secoc_node *node, const secoc_message *message, const secoc_run *run,
                      uint32_t stream)
{
    if (!is_doubted(node, run)) {
        return false;
    }
    uint32_t unbroken_ms =
        (message->timeout_ms != 0U) ? message->timeout_ms : (UNBROKEN_PERIODS * node->tables->period_ms);
    return (node->moment - node->streams[stream].carried_at) > unbroken_ms;
}

/* Write the trailer under the sender's next freshness value. */
secoc_result secoc_seal(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu,
                        uint8_t *trailer)
{
    const secoc_run *run = secoc_time_of(node, message)->sending;
    uint32_t number = message->stream - 1U;
    if ((run == NULL) || is_adrift(node, message, run, number)) {
        return secoc_has_message_key(node, message) ? SECOC_NO_TIME : SECOC_NO_KEY;
    }
    secoc_stream *stream = &node->streams[number];
    uint32_t choice = secoc_key_choice(run->slot, 0U);
    if (stream->key_choice != choice) {
        if (secoc_derive_working_key(node, message, number, choice) == NULL) {
            return SECOC_NO_KEY;
        }
        secoc_keep_working_key(node, number, choice);
    }
    if (!secoc_freshness_next(&stream->last[run->slot], run->now.period)) {
        return SECOC_COUNTER_SPENT;
    }
    stream->carried_at = node->moment;
    secoc_mac_begin_with(&node->crypto, &stream->key);
    secoc_pdu_seal(pdu, &node->crypto, &stream->last[run->slot], trailer);
    return node->crypto.failed ? SECOC_PORT_FAILED : SECOC_OK;
}

static void open_window(secoc_window *window, const secoc_stream *stream, const secoc_run *run)
{
    window->last = stream->last[run->slot];
    window->period = run->now.period;
    window->floor = run->floor;
}

/* It also notes which values it has passed over, only to tell a replay from a frame that was overtaken. */
static void accept(secoc_stream *stream, secoc_freshness *last, secoc_freshness value)
{
    uint32_t from = last->low;
    if (value.period != last->period) {
        stream->before = *last;
        from = 0U;
    }
    uint32_t skipped = secoc_min(((value.low - from) / SECOC_STEP) - 1U, SECOC_OVERTAKEN_BY - 1U);
    stream->missed = ((stream->missed << 1U) << skipped) | ((UINT32_C(1) << skipped) - 1U);
    *last = value;
}

/* Try one sender with one key. */
static bool try_key(secoc_node *node, const secoc_arrival *arrival, uint32_t number, uint32_t choice)
{
    secoc_stream *stream = &node->streams[number];
    const secoc_run *run = &secoc_time_of(node, arrival->message)->runs[secoc_slot_of(choice)];
    if (!run->confirmed || is_adrift(node, arrival->message, run, arrival->message->stream)) {
        return false;
    }
    secoc_window window;
    secoc_freshness candidates[SECOC_CANDIDATES];
    secoc_pdu_read_freshness(&arrival->pdu, &window);
    open_window(&window, stream, run);
    if (SECOC_WITH_ISOTP && (arrival->periods != NULL) && (arrival->periods[run->slot] != 0U)) {
        window.period = arrival->periods[run->slot];
    }
    uint32_t count = secoc_freshness_candidates(&window, candidates);
    const secoc_key *key = &stream->key;
    if ((count != 0U) && (stream->key_choice != choice)) {
        key = secoc_derive_working_key(node, arrival->message, number, choice);
    }
    for (uint32_t at = 0U; (key != NULL) && (at < count); at++) {
        if (secoc_pdu_opens(&arrival->pdu, &node->crypto, key, &candidates[at])) {
            accept(stream, &stream->last[run->slot], candidates[at]);
            if (key != &stream->key) {
                secoc_keep_working_key(node, number, choice);
            }
            return true;
        }
    }
    return false;
}

/* A PDU does not name its sender, its run or its key. Nearly always it has those of an earlier one. */
static bool try_all_keys(secoc_node *node, const secoc_arrival *arrival)
{
    uint32_t first = arrival->message->stream;
    uint32_t end = first + arrival->message->senders;
    for (uint32_t number = first; number < end; number++) {
        uint32_t kept = node->streams[number].key_choice;
        if ((kept != 0U) && try_key(node, arrival, number, kept)) {
            return true;
        }
    }
    for (uint32_t number = first; number < end; number++) {
        uint32_t kept = node->streams[number].key_choice;
        for (uint32_t choice = 1U; choice <= SECOC_KEY_CHOICES; choice++) {
            if ((choice != kept) && try_key(node, arrival, number, choice)) {
                return true;
            }
        }
    }
    return false;
}

/* A verified PDU is now counted as used. Any other has changed no counter. */
bool secoc_verify(secoc_node *node, const secoc_arrival *arrival)
{
    if (!try_all_keys(node, arrival)) {
        return false;
    }
    secoc_time_of(node, arrival->message)->verified = true;
    secoc_note_verified(node, arrival->message);
    secoc_report_on(node, SECOC_EVENT_VERIFIED, arrival->message);
    return true;
}

/* The latest value that ends in the bits sent, and that the stream has passed. Returns whether it never came.
 */
static bool find_passed(const secoc_window *window, const secoc_stream *stream, secoc_freshness *value)
{
    secoc_freshness from = window->last;
    uint32_t places = 0U;
    value->period = from.period - ((from.period - window->sent) % SECOC_STEP);
    value->low = window->sent;
    if (value->period != from.period) {
        places = from.low / SECOC_STEP;
        from = stream->before;
    }
    if (value->period != from.period) {
        return value->period > from.period; /* nothing at all came in that period */
    }
    uint32_t behind = (from.low - window->sent) & window->sent_mask;
    uint32_t bit = (places + (behind / SECOC_STEP)) - 1U;
    value->low = from.low - behind;
    return (behind > from.low) || ((bit < SECOC_OVERTAKEN_BY) && (((stream->missed >> bit) & 1U) != 0U));
}

static secoc_event name_in_stream(secoc_node *node, const secoc_arrival *arrival, secoc_stream *stream)
{
    const secoc_pdu *pdu = &arrival->pdu;
    const secoc_run *run = &secoc_time_of(node, arrival->message)->runs[secoc_slot_of(stream->key_choice)];
    secoc_window window;
    secoc_freshness values[SECOC_CANDIDATES];
    secoc_pdu_read_freshness(pdu, &window);
    open_window(&window, stream, run);
    if (!find_passed(&window, stream, values) && secoc_pdu_opens(pdu, &node->crypto, &stream->key, values)) {
        return SECOC_EVENT_REPLAY;
    }
    if (is_doubted(node, run)) {
        return SECOC_EVENT_NO_TIME;
    }
    if (secoc_freshness_overtaken(&window, stream->before, values) &&
        secoc_pdu_opens(pdu, &node->crypto, &stream->key, values)) {
        return SECOC_EVENT_REORDERED;
    }
    for (uint32_t left = secoc_freshness_late(&window, values); left != 0U; left--) {
        if (secoc_pdu_opens(pdu, &node->crypto, &stream->key, &values[left - 1U])) {
            return SECOC_EVENT_LATE;
        }
    }
    /* A genuine PDU that has outrun the bits sent counts as used, so that the next one fits. */
    bool may_have_missed =
        (node->moment - node->streams[arrival->message->stream].carried_at) >= SECOC_LEAST_GAP_MS;
    if (may_have_missed && secoc_pdu_search(pdu, &node->crypto, &stream->key, &window, values)) {
        accept(stream, &stream->last[run->slot], values[0]);
        return SECOC_EVENT_RESYNC;
    }
    return SECOC_EVENT_BAD_MAC;
}

/* Only with the keys that it has at hand, so that junk costs little. */
static secoc_event name_failure(secoc_node *node, const secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    secoc_event name = SECOC_EVENT_BAD_MAC;
    for (uint32_t sender = 0U; (sender < message->senders) && (name == SECOC_EVENT_BAD_MAC); sender++) {
        secoc_stream *stream = &node->streams[message->stream + sender];
        if (stream->key_choice != 0U) {
            name = name_in_stream(node, arrival, stream);
        }
    }
    return name;
}

/* Count a PDU that did not verify, and that will not be tried again. */
void secoc_reject_pdu(secoc_node *node, const secoc_arrival *arrival)
{
    const secoc_time *time = secoc_time_of(node, arrival->message);
    const secoc_run *run = time->followed;
    secoc_event reason = SECOC_EVENT_NO_KEY;
    if (secoc_has_message_key(node, arrival->message)) {
        reason = SECOC_EVENT_NO_TIME;
        if ((run != NULL) && run->confirmed) {
            reason = name_failure(node, arrival);
        }
    }
    if (reason == SECOC_EVENT_BAD_MAC) {
        bool is_settling = (time->timers[SECOC_TIME_SETTLING] != 0U) &&
                           !node->streams[arrival->message->stream].vitals.has_verified;
        reason = is_settling ? SECOC_EVENT_RESYNC : reason;
        reason = is_doubted(node, run) ? SECOC_EVENT_NO_TIME : reason;
    }
    secoc_reject(node, arrival->message, reason);
}

void secoc_reject(secoc_node *node, const secoc_message *message, secoc_event reason)
{
    secoc_note_failed(node, message);
    if (secoc_time_of(node, message)->listening) {
        secoc_report_on(node, reason, message);
    }
}

void secoc_count_sending(secoc_node *node, const secoc_message *message, secoc_result result)
{
    secoc_report_on(node, (result == SECOC_OK) ? SECOC_EVENT_SENT : SECOC_EVENT_NOT_SENT, message);
}
