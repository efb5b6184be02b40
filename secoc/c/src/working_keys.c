/*
 * Derive each stream's working keys ahead of use, a few in each poll.
 *
 * A stream has room for two: the one in use, and the one that it is likeliest to need next. A sender goes on
 * under its old key and in its old run until the new one is derived, since its receivers still have both.
 */
#include "messages.h"

#define MESSAGES_A_POLL 24U /* that are looked at, even if they need no AES */
#define TURNS 2U

typedef struct {
    const secoc_run *run;
    const uint8_t *stored;
} wish;

const uint8_t *secoc_message_row(const secoc_node *node, const secoc_message *message)
{
    uint8_t subject[SECOC_SUBJECT_BYTES] = {0U};
    secoc_store_big(&subject[2], message->data_id);
    return secoc_store_find(node, subject);
}

/* It leaves the key in `scratch`. Returns false if the stored key does not unwrap, or AES has failed. */
bool secoc_derive_working_key(secoc_node *node, const secoc_message *message, uint32_t stream,
                              const secoc_run *run, const uint8_t *stored)
{
    secoc_crypto *crypto = &node->crypto;
    const secoc_key *base = secoc_open_key(node, &node->base_keys[secoc_number_of(node, message)], stored);
    if (base == NULL) {
        return false;
    }
    secoc_mac_begin_with(crypto, base);
    secoc_derive_begin(crypto, "secoc work");
    secoc_mac_add_run(secoc_time_of(node, message), &run->now);
    secoc_mac_add(crypto, node->tables->names[node->tables->senders[stream]], SECOC_NAME_BYTES);
    secoc_mac_add(crypto, message->digest, sizeof message->digest);
    secoc_make_key(crypto, &crypto->scratch, secoc_derive_end(crypto),
                   secoc_is_padded(&message->shape->layout));
    crypto->scratch.id = base->id;
    return !crypto->failed;
}

/* The key that has just been derived. */
void secoc_keep_working_key(const secoc_node *node, secoc_working_key *place, const secoc_run *run)
{
    secoc_copy((uint8_t *)&place->key, (const uint8_t *)&node->crypto.scratch, sizeof place->key);
    place->run = run;
}

static bool is_key_for(const secoc_working_key *working, const secoc_run *run, const uint8_t *stored)
{
    return (working->run == run) && (working->key.id == secoc_load_big(stored));
}

bool secoc_has_working_key(const secoc_stream *stream, const secoc_run *run, const uint8_t *stored)
{
    return is_key_for(&stream->keys[0], run, stored) || is_key_for(&stream->keys[1], run, stored);
}

/* Byte by byte, so that no key lies on the stack. */
void secoc_swap_keys(secoc_stream *stream)
{
    uint8_t *first = (uint8_t *)&stream->keys[0];
    uint8_t *second = (uint8_t *)&stream->keys[1];
    for (uint32_t at = 0U; at < sizeof(secoc_working_key); at++) {
        uint8_t byte = first[at];
        first[at] = second[at];
        second[at] = byte;
    }
}

/* NULL if the stream has none that it may send under. Otherwise it is now the stream's first. */
const secoc_working_key *secoc_sending_key(const secoc_time *time, secoc_stream *stream)
{
    if (time->sending == NULL) {
        return NULL;
    }
    if ((stream->keys[0].run != time->sending) && (stream->keys[1].run == time->sending)) {
        secoc_swap_keys(stream);
    }
    return secoc_has_begun(stream->keys[0].run) ? &stream->keys[0] : NULL;
}

/* Whether its frames must wait for a key that is about to be derived. */
bool secoc_lacks_keys(const secoc_node *node, const secoc_message *message, bool sending)
{
    const secoc_time *time = secoc_time_of(node, message);
    const secoc_vitals *vitals = secoc_vitals_of(node, message);
    if (!vitals->unprepared || (time->sending == NULL)) {
        return false;
    }
    if (sending) {
        return secoc_sending_key(time, &node->streams[message->stream - 1U]) == NULL;
    }
    uint32_t first = vitals->has_verified ? vitals->latest : 0U;
    uint32_t end = first + (vitals->has_verified ? 1U : (uint32_t)message->shape->senders);
    bool lacks = false;
    for (uint32_t sender = first; sender < end; sender++) {
        const secoc_working_key *keys = node->streams[message->stream + sender].keys;
        lacks = lacks || ((keys[0].run != time->sending) && (keys[1].run != time->sending));
    }
    return lacks;
}

/* A receiver's second key serves a run that is coming, or else a rotation, or else a run that is going. */
static void find_wishes(const secoc_time *time, const secoc_stream *stream, const uint8_t *row, bool sending,
                        wish *wishes)
{
    const secoc_run *followed =
        ((time->followed != NULL) && time->followed->confirmed) ? time->followed : NULL;
    const uint8_t *first = secoc_key_in(row, 0U);
    const uint8_t *second = sending ? NULL : secoc_key_in(row, 1U);
    bool prefers_second = (second != NULL) && (stream->keys[0].key.id == secoc_load_big(second));
    wishes[0].run = (time->sending != NULL) ? time->sending : followed;
    wishes[0].stored = prefers_second ? second : first;
    wishes[1].run = (followed != wishes[0].run) ? followed : NULL;
    wishes[1].stored = wishes[0].stored;
    if ((wishes[1].run == NULL) && (second != NULL)) {
        wishes[1].run = wishes[0].run;
        wishes[1].stored = prefers_second ? first : second;
    }
}

/* Returns whether nothing is left to do for that wish. */
static bool grant(secoc_node *node, const secoc_message *message, uint32_t number, const wish *wishes,
                  uint32_t turn)
{
    secoc_stream *stream = &node->streams[number];
    const wish *wanted = &wishes[turn];
    const wish *other = &wishes[1U - turn];
    if ((wanted->run == NULL) || secoc_has_working_key(stream, wanted->run, wanted->stored)) {
        return true;
    }
    if (!secoc_open_ahead(node, &node->base_keys[secoc_number_of(node, message)], wanted->stored) ||
        !secoc_can_afford(node, SECOC_DERIVE_COST)) {
        return false;
    }
    if (secoc_derive_working_key(node, message, number, wanted->run, wanted->stored)) {
        bool keeps_second = (other->run != NULL) && is_key_for(&stream->keys[1], other->run, other->stored);
        secoc_keep_working_key(node, &stream->keys[(keeps_second || (stream->keys[0].run == NULL)) ? 0U : 1U],
                               wanted->run);
    }
    return !node->crypto.failed;
}

/* Once a sender has the key that it is to use, it has no use for the one before. */
static void retire_sending_key(secoc_node *node, secoc_stream *stream, const wish *wanted)
{
    if ((wanted->run != NULL) && is_key_for(&stream->keys[1], wanted->run, wanted->stored)) {
        secoc_swap_keys(stream);
        secoc_wipe(&stream->keys[1], sizeof(secoc_working_key));
        secoc_wipe_traces(node);
    }
}

/* Within the budget. One turn gives each stream the key that it needs now. Returns whether that is done. */
bool secoc_prepare_keys(secoc_node *node, const secoc_message *message, uint32_t turns)
{
    const secoc_time *time = secoc_time_of(node, message);
    const uint8_t *row = secoc_message_row(node, message);
    uint32_t first = message->stream - (message->shape->sends ? 1U : 0U);
    uint32_t end = (uint32_t)message->stream + message->shape->senders;
    for (uint32_t turn = 0U; (row != NULL) && (turn < turns); turn++) {
        for (uint32_t number = first; number < end; number++) {
            wish wishes[TURNS];
            bool sending = number < message->stream;
            find_wishes(time, &node->streams[number], row, sending, wishes);
            if (!grant(node, message, number, wishes, turn)) {
                return false;
            }
            if (sending) {
                retire_sending_key(node, &node->streams[number], wishes);
            }
        }
    }
    secoc_key *base =
        &node->base_keys[secoc_number_of(node, message)]; /* it is opened now, so that a new run costs less */
    return (turns < TURNS) || (base->id != 0U) || secoc_open_ahead(node, base, secoc_key_in(row, 0U));
}

void secoc_keys_poll(secoc_node *node)
{
    if (!secoc_is_preparing(node) || !secoc_open_time_keys(node)) {
        return;
    }
    uint32_t last = (uint32_t)node->prepared + MESSAGES_A_POLL;
    while (secoc_is_preparing(node)) {
        const secoc_message *message = &node->tables->messages[node->prepared];
        if (node->prepared == last) {
            secoc_poke(node);
            return;
        }
        if (!secoc_is_static(message) && !secoc_prepare_keys(node, message, TURNS)) {
            return;
        }
        secoc_vitals_of(node, message)->unprepared = false;
        node->prepared++;
    }
}

/* A run or a stored key has come or gone. */
void secoc_prepare_anew(secoc_node *node)
{
    for (uint32_t at = 0U; at < node->tables->message_count; at++) {
        node->vitals[at].unprepared = true;
    }
    node->prepared = 0U;
    secoc_poke(node);
}

static void review_message(const secoc_node *node, const secoc_message *message, bool revoked)
{
    const uint8_t *row = secoc_message_row(node, message);
    secoc_key *base = &node->base_keys[secoc_number_of(node, message)];
    uint32_t end = (uint32_t)message->stream + message->shape->senders;
    if (secoc_key_with_id(row, base->id) == NULL) {
        secoc_wipe(base, sizeof *base);
    }
    for (uint32_t number = message->stream - (message->shape->sends ? 1U : 0U); number < end; number++) {
        secoc_stream *stream = &node->streams[number];
        for (uint32_t at = SECOC_STREAM_KEYS; at > 0U; at--) {
            secoc_working_key *working = &stream->keys[at - 1U];
            bool retires = (number < message->stream) && (at == 1U) && (row != NULL) && !revoked;
            if ((working->run != NULL) && !retires && (secoc_key_with_id(row, working->key.id) == NULL)) {
                secoc_wipe(working, sizeof *working);
            }
        }
        if (stream->keys[0].run == NULL) {
            secoc_swap_keys(stream);
        }
    }
}

/* Wipe every key in the clear that comes from one which the store no longer has. */
void secoc_review_keys(secoc_node *node, bool revoked)
{
    for (uint32_t at = 0U; at < node->tables->message_count; at++) {
        if (!secoc_is_static(&node->tables->messages[at])) {
            review_message(node, &node->tables->messages[at], revoked);
        }
    }
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        secoc_review_time_keys(&node->times[at]);
    }
    if (SECOC_WITH_STATIC) {
        secoc_review_static_keys(node);
    }
    secoc_wipe_traces(node);
    secoc_prepare_anew(node);
}
