/* Open stored keys and derive the others, each only when it is first needed. */
#include "node.h"

static const uint8_t *open_key(secoc_node *node, const uint8_t *subject, uint32_t which)
{
    const uint8_t *wrapped = secoc_store_key(node, subject, which);
    if (wrapped == NULL) {
        return NULL;
    }
    if (!node->has_storage_key) {
        const uint8_t *device = secoc_store_device_key(node, SECOC_DEVICE_WRAP_KEY);
        const uint8_t *key =
            secoc_unwrap(&node->crypto, SECOC_KEY_DEVICE_WRAP, device, &node->store[SECOC_SEAL_STORAGE_KEY]);
        secoc_copy(node->storage_key, key, SECOC_BLOCK_BYTES);
        node->has_storage_key = !node->crypto.failed;
    }
    return secoc_unwrap(&node->crypto, SECOC_KEY_SESSION, node->storage_key, wrapped);
}

const uint8_t *secoc_sync_key(secoc_time *time)
{
    if (!time->has_sync_key) {
        const uint8_t *key = open_key(time->node, time->domain->sync_subject, 0U);
        if (key == NULL) {
            return NULL;
        }
        secoc_copy(time->sync_key, key, SECOC_BLOCK_BYTES);
        time->has_sync_key = !time->node->crypto.failed;
    }
    return time->sync_key;
}

/* A node stores its own, and a timekeeper derives anyone's from its time key. */
const uint8_t *secoc_pair_key(secoc_time *time, uint32_t timekeeper, uint32_t speaker)
{
    const secoc_domain *domain = time->domain;
    secoc_crypto *crypto = &time->node->crypto;
    const uint8_t *key = open_key(time->node, domain->pair_subjects[timekeeper], 0U);
    if (!SECOC_WITH_TIMEKEEPER || (key == NULL) || (timekeeper != domain->own_place)) {
        return key;
    }
    secoc_derive_begin(crypto, SECOC_KEY_SESSION, key, "secoc pair");
    secoc_mac_add(crypto, domain->speakers[speaker], SECOC_NAME_BYTES);
    return secoc_derive_end(crypto);
}

static void message_subject(const secoc_message *message, uint8_t *subject)
{
    secoc_write(subject, SECOC_SUBJECT_BYTES, message->layout.data_id);
}

bool secoc_has_message_key(const secoc_node *node, const secoc_message *message)
{
    uint8_t subject[SECOC_SUBJECT_BYTES];
    message_subject(message, subject);
    return secoc_store_key(node, subject, 0U) != NULL;
}

/* A stream that has no key yet keeps this one. */
const secoc_key *secoc_derive_working_key(secoc_node *node, const secoc_message *message, uint32_t stream,
                                          uint32_t choice)
{
    secoc_crypto *crypto = &node->crypto;
    const secoc_time *time = secoc_time_of(node, message);
    uint8_t subject[SECOC_SUBJECT_BYTES];
    message_subject(message, subject);
    const uint8_t *base = open_key(node, subject, (choice - 1U) % SECOC_KEYS_IN_ROW);
    if (base == NULL) {
        return NULL;
    }
    secoc_derive_begin(crypto, SECOC_KEY_SESSION, base, "secoc work");
    secoc_mac_add_run(time, &time->runs[secoc_slot_of(choice)].now);
    secoc_mac_add(crypto, node->tables->names[node->tables->senders[stream]], SECOC_NAME_BYTES);
    secoc_mac_add(crypto, message->digest, sizeof message->digest);
    secoc_mac_begin(crypto, SECOC_KEY_SESSION, secoc_derive_end(crypto)); /* for its subkeys */
    if (node->streams[stream].key_choice == 0U) {
        secoc_keep_working_key(node, stream, choice);
    }
    return &crypto->scratch;
}

/* Make the key that has just been derived the stream's own. */
void secoc_keep_working_key(secoc_node *node, uint32_t stream, uint32_t choice)
{
    secoc_stream *state = &node->streams[stream];
    if (!node->crypto.failed) {
        secoc_copy((uint8_t *)&state->key, (const uint8_t *)&node->crypto.scratch, sizeof state->key);
        state->key_choice = (uint8_t)choice;
    }
}

/* Wipe every key that is in the clear. Those that are still wanted are opened again from the store. */
void secoc_forget_keys(secoc_node *node)
{
    for (uint32_t at = 0U; at < node->tables->stream_count; at++) {
        node->streams[at].key_choice = 0U;
        secoc_wipe(&node->streams[at].key, sizeof(secoc_key));
    }
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        node->times[at].has_sync_key = false;
        secoc_wipe(node->times[at].sync_key, SECOC_BLOCK_BYTES);
    }
    node->has_storage_key = false;
    secoc_wipe(node->storage_key, SECOC_BLOCK_BYTES);
    secoc_wipe(node->crypto.block, SECOC_BLOCK_BYTES);
    secoc_wipe(&node->crypto.scratch, sizeof(secoc_key));
    secoc_use_key(&node->crypto, SECOC_KEY_NONE, NULL, false);
}
