/* Seal and verify under session keys: rebuild freshness, check the MAC, and only then commit. */
#include "messages.h"

#define UNBROKEN_PERIODS 3U

/* Its trust lasts a little longer than its silence, so that a takeover costs no frame. */
static bool is_doubted(const secoc_node *node, const secoc_run *run)
{
    return (node->moment - run->heard_at) >= node->tables->trust_ms;
}

/* In a run that is in doubt, a message goes on only as long as it has no gap. */
static bool has_had_a_gap(const secoc_node *node, const secoc_message *message, uint32_t carried_at)
{
    uint32_t unbroken_ms =
        (message->timeout_ms != 0U) ? message->timeout_ms : (UNBROKEN_PERIODS * node->tables->period_ms);
    return (node->moment - carried_at) > unbroken_ms;
}

secoc_result secoc_session_seal(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu,
                                uint8_t *trailer)
{
    const secoc_time *time = secoc_time_of(node, message);
    secoc_stream *stream = &node->streams[message->stream - 1U];
    secoc_vitals *vitals = secoc_vitals_of(node, message);
    if (secoc_sending_key(time, stream) == NULL) {
        bool has_no_time = (time->sending == NULL) || vitals->unprepared;
        return (has_no_time && (secoc_message_row(node, message) != NULL)) ? SECOC_NO_TIME : SECOC_NO_KEY;
    }
    const secoc_run *run = stream->keys[0].run;
    if (is_doubted(node, run) && has_had_a_gap(node, message, vitals->sealed_at)) {
        return SECOC_NO_TIME;
    }
    secoc_freshness *last = &stream->last[run->slot];
    if (!secoc_freshness_next(last, run->now.period)) {
        return SECOC_COUNTER_SPENT;
    }
    vitals->sealed_at = node->moment;
    secoc_pdu_seal(pdu, &node->crypto, &stream->keys[0].key, last, trailer);
    return node->crypto.failed ? SECOC_PORT_FAILED : SECOC_OK;
}

static void open_window(secoc_window *window, const secoc_pdu *pdu, const secoc_stream *stream,
                        const secoc_run *run)
{
    secoc_pdu_read_freshness(pdu, window);
    window->last = stream->last[run->slot];
    window->period = run->now.period;
    window->floor = run->floor;
}

/* It also notes which values it has passed over, only to tell a replay from a frame that was overtaken. */
static void accept(secoc_stream *stream, secoc_freshness *last, const secoc_freshness *value)
{
    uint32_t from = last->low;
    if (value->period != last->period) {
        stream->before = *last;
        from = 0U;
    }
    uint32_t skipped = secoc_min(((value->low - from) / SECOC_STEP) - 1U, SECOC_OVERTAKEN_BY - 1U);
    stream->missed = ((stream->missed << 1U) << skipped) | ((UINT32_C(1) << skipped) - 1U);
    *last = *value;
}

static bool is_open(const secoc_node *node, const secoc_message *message, const secoc_run *run)
{
    return (run != NULL) && run->confirmed &&
           !(is_doubted(node, run) &&
             has_had_a_gap(node, message, secoc_vitals_of(node, message)->verified_at));
}

/* Try one sender with one key. */
static bool try_key(secoc_node *node, const secoc_arrival *arrival, secoc_stream *stream,
                    const secoc_run *run, const secoc_key *key)
{
    secoc_window window;
    secoc_freshness candidates[SECOC_CANDIDATES];
    open_window(&window, &arrival->pdu, stream, run);
    if (SECOC_WITH_ISOTP && (arrival->periods != NULL) && (arrival->periods[run->slot] != 0U)) {
        window.period = arrival->periods[run->slot];
    }
    uint32_t count = secoc_freshness_candidates(&window, candidates);
    for (uint32_t at = 0U; at < count; at++) {
        if (secoc_pdu_opens(&arrival->pdu, &node->crypto, key, &candidates[at])) {
            accept(stream, &stream->last[run->slot], &candidates[at]);
            return true;
        }
    }
    return false;
}

/* After a switch of run, nearly all PDUs are in the new one. */
static bool try_keys_at_hand(secoc_node *node, const secoc_arrival *arrival, secoc_stream *stream)
{
    const secoc_run *sending = secoc_time_of(node, arrival->message)->sending;
    uint32_t first = ((stream->keys[0].run != sending) && (stream->keys[1].run == sending)) ? 1U : 0U;
    for (uint32_t turn = 0U; turn < SECOC_STREAM_KEYS; turn++) {
        const secoc_working_key *working = &stream->keys[turn ^ first];
        if (is_open(node, arrival->message, working->run) &&
            try_key(node, arrival, stream, working->run, &working->key)) {
            if (turn != first) {
                secoc_swap_keys(stream);
            }
            return true;
        }
    }
    return false;
}

/* There are more than two only when a rotation meets a change of run, or there are three runs. */
static bool try_other_keys(secoc_node *node, const secoc_arrival *arrival, uint32_t number)
{
    const secoc_message *message = arrival->message;
    secoc_stream *stream = &node->streams[number];
    for (uint32_t choice = 0U; (node->derivations_left != 0U) && (choice < (SECOC_RUNS * SECOC_KEYS_IN_ROW));
         choice++) {
        const secoc_run *run = &secoc_time_of(node, message)->runs[choice / SECOC_KEYS_IN_ROW];
        const uint8_t *stored = is_open(node, message, run) ? secoc_key_in(secoc_message_row(node, message),
                                                                           choice % SECOC_KEYS_IN_ROW)
                                                            : NULL;
        if ((stored != NULL) && !secoc_has_working_key(stream, run, stored)) {
            node->derivations_left--;
            if (secoc_derive_working_key(node, message, number, run, stored) &&
                try_key(node, arrival, stream, run, &node->crypto.scratch)) {
                secoc_keep_working_key(node, &stream->keys[1], run);
                secoc_swap_keys(stream);
                return true;
            }
        }
    }
    return false;
}

/* A PDU does not name its sender, its run or its key. The latest sender is tried first. */
bool secoc_session_verify(secoc_node *node, const secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    secoc_vitals *vitals = secoc_vitals_of(node, message);
    uint32_t senders = message->shape->senders;
    for (uint32_t turn = 0U; turn < (2U * senders); turn++) {
        uint32_t sender = (vitals->latest + turn) % senders;
        uint32_t number = message->stream + sender;
        if ((turn < senders) ? try_keys_at_hand(node, arrival, &node->streams[number])
                             : try_other_keys(node, arrival, number)) {
            vitals->latest = (uint8_t)sender;
            secoc_time_of(node, message)->verified = true;
            return true;
        }
    }
    return false;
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
    const secoc_run *run = stream->keys[0].run;
    const secoc_key *key = &stream->keys[0].key;
    secoc_window window;
    secoc_freshness values[SECOC_CANDIDATES];
    open_window(&window, pdu, stream, run);
    if (!find_passed(&window, stream, values) && secoc_pdu_opens(pdu, &node->crypto, key, values)) {
        return SECOC_EVENT_REPLAY;
    }
    if (is_doubted(node, run)) {
        return SECOC_EVENT_NO_TIME;
    }
    if (secoc_freshness_overtaken(&window, stream->before, values) &&
        secoc_pdu_opens(pdu, &node->crypto, key, values)) {
        return SECOC_EVENT_REORDERED;
    }
    for (uint32_t left = secoc_freshness_late(&window, values); left != 0U; left--) {
        if (secoc_pdu_opens(pdu, &node->crypto, key, &values[left - 1U])) {
            return SECOC_EVENT_LATE;
        }
    }
    /* A genuine PDU that has outrun the bits sent counts as used, so that the next one fits. */
    bool may_have_missed =
        (node->moment - secoc_vitals_of(node, arrival->message)->verified_at) >= SECOC_LEAST_GAP_MS;
    if (may_have_missed && secoc_pdu_search(pdu, &node->crypto, key, &window, values)) {
        accept(stream, &stream->last[run->slot], values);
        return SECOC_EVENT_RESYNC;
    }
    return SECOC_EVENT_BAD_MAC;
}

/* Why a PDU did not verify. Only one between two polls is examined, so that junk costs little. */
secoc_event secoc_session_name(secoc_node *node, const secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    const secoc_vitals *vitals = secoc_vitals_of(node, message);
    const secoc_time *time = secoc_time_of(node, message);
    if (secoc_message_row(node, message) == NULL) {
        return SECOC_EVENT_NO_KEY;
    }
    if ((time->followed == NULL) || !time->followed->confirmed) {
        return SECOC_EVENT_NO_TIME;
    }
    if (vitals->unprepared) {
        return SECOC_EVENT_RESYNC;
    }
    secoc_event name = SECOC_EVENT_BAD_MAC;
    uint32_t senders = node->may_name ? message->shape->senders : 0U;
    node->may_name = false;
    for (uint32_t sender = 0U; (sender < senders) && (name == SECOC_EVENT_BAD_MAC); sender++) {
        secoc_stream *stream = &node->streams[message->stream + sender];
        if (stream->keys[0].run != NULL) {
            name = name_in_stream(node, arrival, stream);
        }
    }
    if (name == SECOC_EVENT_BAD_MAC) {
        bool is_settling = (time->timers[SECOC_TIME_SETTLING] != 0U) && !vitals->has_verified;
        name = is_settling ? SECOC_EVENT_RESYNC : name;
        name = is_doubted(node, time->followed) ? SECOC_EVENT_NO_TIME : name;
    }
    return name;
}
