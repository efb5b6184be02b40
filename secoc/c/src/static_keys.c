/*
 * Find each static key: in the image, among the keys from the service, or in a SHE.
 *
 * Counters are filed under a key's fingerprint, so they outlast new firmware, and a new key starts afresh.
 * When a key changes, all counters are read again as after a restart.
 */
#include "messages.h"

/* Of a key's row among the image's fixed ones. */
#define FORM 6U
#define VALUE 8U
#define CLEAR 1U
#define WRAPPED 2U /* under the device key */

static const uint8_t *fixed_row(const secoc_node *node, const uint8_t *subject)
{
    for (uint32_t at = SECOC_FIRST_FIXED_ROW; at < secoc_first_key_row(node); at++) {
        if (secoc_equal(secoc_store_row(node, at), subject, SECOC_SUBJECT_BYTES)) {
            return secoc_store_row(node, at);
        }
    }
    return NULL;
}

/* NULL if the store does not have it. */
static const uint8_t *value_of(secoc_node *node, const uint8_t *subject)
{
    const uint8_t *row = fixed_row(node, subject);
    if (row == NULL) {
        const uint8_t *stored = SECOC_WITH_SESSION ? secoc_key_in(secoc_store_find(node, subject), 0U) : NULL;
        return (stored != NULL) ? secoc_unwrap_stored(node, stored) : NULL;
    }
    if (SECOC_WITH_SESSION && (row[FORM] == WRAPPED)) {
        return secoc_unwrap(&node->crypto, SECOC_KEY_DEVICE_WRAP,
                            secoc_store_device_key(node, SECOC_DEVICE_WRAP_KEY), &row[VALUE]);
    }
    return (row[FORM] == CLEAR) ? &row[VALUE] : NULL;
}

/* The fingerprint is from the CMAC of one zero, which is no PDU's input. Returns whether AES has worked. */
static bool open_key(secoc_node *node, uint32_t number)
{
    secoc_crypto *crypto = &node->crypto;
    secoc_key *key = &node->static_keys[number];
    uint32_t before = key->id;
    const uint8_t *value = value_of(node, node->tables->static_keys[number]);
    secoc_wipe(key, sizeof *key);
    key->number = (uint8_t)number;
    if (value != NULL) {
        secoc_make_key(crypto, key, value, false);
    } else {
        key->kind = (node->port->mac != NULL) ? (uint8_t)SECOC_IN_CHIP : (uint8_t)SECOC_NO_SUBKEY;
    }
    if (key->kind != (uint8_t)SECOC_NO_SUBKEY) {
        crypto->input[SECOC_INPUT_START] = 0U;
        key->id = secoc_load_big(secoc_cmac(crypto, key, 1U)) | SECOC_LEAST_TAG;
    }
    bool has_worked = !crypto->failed;
    if (!has_worked) {
        secoc_wipe(key, sizeof *key);
        secoc_recover(node);
    }
    if (SECOC_WITH_COUNTERS && (key->id != before)) {
        secoc_journal_reopen(node);
    }
    return has_worked;
}

/* The node has started, or its store has changed. */
void secoc_review_static_keys(secoc_node *node)
{
    node->static_keys_opened = 0U;
    node->static_keys_due = true;
    if (SECOC_WITH_JOINING && node->stopped) {
        secoc_wipe(node->static_keys, node->tables->static_key_count * sizeof(secoc_key));
    }
}

/* One key that AES fails on, such as an empty slot of a SHE, does not keep the others from use. */
void secoc_static_keys_poll(secoc_node *node)
{
    while (!node->stopped && (node->static_keys_opened < node->tables->static_key_count)) {
        uint32_t number = node->static_keys_opened;
        if (node->static_keys_due || (node->static_keys[number].id == 0U)) {
            if ((node->crypto.spent != 0U) && !secoc_can_afford(node, SECOC_LEAST_AES_BUDGET)) {
                return;
            }
            node->static_key_failed = !open_key(node, number) || node->static_key_failed;
        }
        node->static_keys_opened++;
    }
    if (node->static_keys_due) {
        node->static_keys_due = false;
        secoc_poke(node);
    }
    if (node->static_key_failed) {
        node->static_key_failed = false;
        node->static_keys_opened = 0U;
    }
}

/* The counters have been read. */
void secoc_restart_counters(secoc_node *node)
{
    const secoc_tables *tables = node->tables;
    secoc_wipe(node->counters, tables->static_count * sizeof(secoc_counter));
    for (uint32_t at = 0U; SECOC_WITH_SINGLE && (at < tables->message_count); at++) {
        if (secoc_is_single(&tables->messages[at])) {
            secoc_single_restart(node, &tables->messages[at]);
        }
    }
    for (uint32_t at = 0U; SECOC_WITH_MULTIPLE && (at < tables->sync_count); at++) {
        secoc_sync_restart(node, at);
    }
}
