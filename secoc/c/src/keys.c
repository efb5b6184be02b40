/* Open stored keys. One that does not unwrap is reported once, and then counts as absent. */
#include "session.h"
#include "storage.h"

static const secoc_key *if_usable(const secoc_key *key)
{
    return (key->kind != (uint8_t)SECOC_NO_SUBKEY) ? key : NULL;
}

/* After a failure of AES it stays unopened, and is tried again. */
static void note_opened(secoc_node *node, secoc_key *key, uint32_t id, bool unwrapped)
{
    if (!unwrapped || node->crypto.failed) {
        secoc_wipe(key, sizeof *key);
    }
    if (!node->crypto.failed) {
        key->id = id;
        if (!unwrapped) {
            secoc_report(node, SECOC_EVENT_CRYPTO_FAILED, 0U);
        }
    }
}

static void open_storage_key(secoc_node *node)
{
    secoc_key *key = &node->storage_key;
    const uint8_t *value = secoc_unwrap(&node->crypto, SECOC_KEY_DEVICE_WRAP,
                                        secoc_store_device_key(node, SECOC_DEVICE_WRAP_KEY),
                                        &node->store[SECOC_SEAL_STORAGE_KEY]);
    if (value != NULL) {
        secoc_copy((uint8_t *)key->value, value, SECOC_BLOCK_BYTES);
        key->kind = (uint8_t)SECOC_FIRST_SUBKEY;
    }
    note_opened(node, key, 1U, value != NULL);
}

/* `stored` is an id and a wrapped key. The value is valid until the next use of AES. */
const uint8_t *secoc_unwrap_stored(secoc_node *node, const uint8_t *stored)
{
    if (node->storage_key.id == 0U) {
        open_storage_key(node);
    }
    if (if_usable(&node->storage_key) == NULL) {
        return NULL;
    }
    return secoc_unwrap(&node->crypto, SECOC_KEY_SESSION, (const uint8_t *)node->storage_key.value,
                        &stored[SECOC_KEY_ID_BYTES]);
}

/* `opened` keeps it for the next time. No MAC under such a key ends with a whole block. */
const secoc_key *secoc_open_key(secoc_node *node, secoc_key *opened, const uint8_t *stored)
{
    if (stored == NULL) {
        return NULL;
    }
    uint32_t id = secoc_load_big(stored);
    if (opened->id != id) {
        const uint8_t *value = secoc_unwrap_stored(node, stored);
        if (value != NULL) {
            secoc_make_key(&node->crypto, opened, value, true);
        }
        note_opened(node, opened, id, value != NULL);
    }
    return if_usable(opened);
}

/* Within the budget. Returns whether nothing is left to do. */
bool secoc_open_ahead(secoc_node *node, secoc_key *opened, const uint8_t *stored)
{
    if ((stored == NULL) || (opened->id == secoc_load_big(stored))) {
        return true;
    }
    if ((node->storage_key.id == 0U) && secoc_can_afford(node, SECOC_UNWRAP_COST)) {
        open_storage_key(node);
    }
    if (!secoc_can_afford(node, SECOC_OPEN_COST)) {
        return false;
    }
    (void)secoc_open_key(node, opened, stored);
    return !node->crypto.failed;
}

/* Number 0 is the sync key, and the others are for each timekeeper. */
static const uint8_t *stored_time_key(const secoc_time *time, uint32_t number)
{
    const secoc_domain *domain = time->domain;
    const uint8_t *subject = (number == 0U) ? domain->sync_subject : domain->pair_subjects[number - 1U];
    return secoc_key_in(secoc_store_find(time->node, subject), 0U);
}

const secoc_key *secoc_sync_key(secoc_time *time)
{
    return secoc_open_key(time->node, &time->keys[0], stored_time_key(time, 0U));
}

/* A node stores its own pair key, and a timekeeper derives anyone's from its time key. */
bool secoc_begin_pair_mac(secoc_time *time, uint32_t timekeeper, uint32_t speaker)
{
    secoc_crypto *crypto = &time->node->crypto;
    const secoc_key *key =
        secoc_open_key(time->node, &time->keys[1U + timekeeper], stored_time_key(time, 1U + timekeeper));
    if (key == NULL) {
        return false;
    }
    secoc_mac_begin_with(crypto, key);
    if (SECOC_WITH_TIMEKEEPER && (timekeeper == time->domain->own_place)) {
        secoc_derive_begin(crypto, "secoc pair");
        secoc_mac_add(crypto, time->domain->speakers[speaker], SECOC_NAME_BYTES);
        secoc_mac_begin(crypto, SECOC_KEY_SESSION, secoc_derive_end(crypto));
    }
    return true;
}

/* Within the budget. Returns whether all are open. */
bool secoc_open_time_keys(secoc_node *node)
{
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        secoc_time *time = &node->times[at];
        for (uint32_t number = 0U; number <= time->domain->timekeeper_count; number++) {
            if (!secoc_open_ahead(node, &time->keys[number], stored_time_key(time, number))) {
                return false;
            }
        }
    }
    return true;
}

/* Wipe those that the store no longer has, with all that rests on them. */
void secoc_review_time_keys(secoc_time *time)
{
    for (uint32_t number = 0U; number <= time->domain->timekeeper_count; number++) {
        const uint8_t *stored = stored_time_key(time, number);
        if ((stored == NULL) || (time->keys[number].id != secoc_load_big(stored))) {
            secoc_wipe(&time->keys[number], sizeof(secoc_key));
            secoc_wipe(time->answers, sizeof time->answers);
        }
    }
}

/* What is left of a key where it was last used, here and in the port. */
void secoc_wipe_traces(secoc_node *node)
{
    secoc_crypto *crypto = &node->crypto;
    secoc_wipe(crypto->block, sizeof crypto->block);
    secoc_wipe(crypto->input, sizeof crypto->block);
    secoc_wipe(&crypto->scratch, sizeof crypto->scratch);
    if (!node->port->use_key(node->port->context, SECOC_KEY_NONE, NULL, false)) {
        crypto->failed = true;
    }
}
