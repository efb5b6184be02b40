/* Read the store into RAM, and find keys in it. A bank counts only if its seal, which is written last, is
 * whole. */
#include "storage.h"

#define MAGIC 0x53454B53U /* "SEKS" */
#define NEWEST_FORMAT 2U

/* Of a message that the tables lack. It is stored only so that the node can be updated or rolled back. */
static bool is_spare_key(const secoc_node *node, const uint8_t *row)
{
    bool is_spare = secoc_load_big(row) == 0U;
    for (uint32_t at = 0U; at < node->tables->message_count; at++) {
        is_spare = is_spare && (node->tables->messages[at].data_id != secoc_read(&row[4], 2U));
    }
    return is_spare;
}

/* If RAM is too small for a whole store, spare keys are left out. Returns whether the bank is whole. */
static bool load(secoc_node *node, uint32_t bank)
{
    uint8_t *seal = node->store;
    uint8_t *row = node->flash.seen;
    bool is_whole = secoc_flash_read(node, bank, 0U, seal) && (secoc_load_big(seal) == MAGIC) &&
                    ((secoc_read(&seal[SECOC_SEAL_FORMAT], 2U) - 1U) < NEWEST_FORMAT);
    uint32_t rows = secoc_store_rows(node);
    uint32_t kept = 1U;
    uint32_t crc = secoc_crc(0U, seal, SECOC_ROW_CRC);
    is_whole = is_whole && (rows <= (node->port->bank_bytes / SECOC_ROW_BYTES));
    for (uint32_t at = 1U; is_whole && (at < rows); at++) {
        is_whole = secoc_flash_read(node, bank, at * SECOC_ROW_BYTES, row);
        crc = secoc_crc(crc, row, SECOC_ROW_BYTES);
        bool is_crowded = (kept + (rows - at)) > node->tables->store_capacity;
        if (!(SECOC_WITH_SESSION && is_crowded && (at > 1U) && is_spare_key(node, row))) {
            is_whole = is_whole && (kept < node->tables->store_capacity);
            secoc_copy(secoc_store_row(node, kept), row, is_whole ? SECOC_ROW_BYTES : 0U);
            kept++;
        }
    }
    secoc_write(&seal[SECOC_SEAL_ROWS], 2U, kept);
    return is_whole && (crc == secoc_load_big(&seal[SECOC_ROW_CRC])) && (secoc_first_key_row(node) <= kept);
}

static uint32_t claimed_sequence(secoc_node *node, uint32_t bank)
{
    bool is_read = secoc_flash_read(node, bank, 0U, node->flash.seen);
    return is_read ? secoc_load_big(&node->flash.seen[SECOC_SEAL_SEQUENCE]) : 0U;
}

/* A blank bank may seem the newer one, and then only costs a read. */
static secoc_result open_newest(secoc_node *node)
{
    if (node->port->bank_bytes < SECOC_ROW_BYTES) {
        return SECOC_NO_STORE;
    }
    uint32_t bank =
        (SECOC_WITH_SESSION && (claimed_sequence(node, 1U) >= claimed_sequence(node, 0U))) ? 1U : 0U;
    if (!load(node, bank)) {
        bank ^= 1U;
        if (!load(node, bank)) {
            return SECOC_NO_STORE;
        }
    }
    node->saving.banks.spare = (uint8_t)(bank ^ 1U);
    node->saving.banks.bytes = node->port->bank_bytes;
    return secoc_equal(&node->store[SECOC_DEVICE_NODE], node->tables->code, SECOC_NAME_BYTES)
               ? SECOC_OK
               : SECOC_WRONG_STORE;
}

secoc_result secoc_store_open(secoc_node *node)
{
    secoc_result result = open_newest(node);
    uint32_t used = (result == SECOC_OK) ? secoc_store_rows(node) : 0U;
    secoc_wipe(secoc_store_row(node, used), (node->tables->store_capacity - used) * SECOC_ROW_BYTES);
    secoc_wipe(node->flash.seen, SECOC_ROW_BYTES);
    return result;
}

/* Below 0, 0 or above 0, as the first sorts before, with or after the other. */
int32_t secoc_subject_order(const uint8_t *one, const uint8_t *other)
{
    uint32_t at = 0U;
    while ((at < (SECOC_SUBJECT_BYTES - 1U)) && (one[at] == other[at])) {
        at++;
    }
    return (int32_t)one[at] - (int32_t)other[at];
}

/* The number of the subject's row, or of the one before which that belongs. */
uint32_t secoc_store_place(const secoc_node *node, const uint8_t *subject)
{
    uint32_t low = secoc_first_key_row(node);
    uint32_t high = secoc_store_rows(node);
    while (low < high) {
        uint32_t middle = (low + high) / 2U;
        if (secoc_subject_order(secoc_store_row(node, middle), subject) < 0) {
            low = middle + 1U;
        } else {
            high = middle;
        }
    }
    return low;
}

/* The subject's row, or NULL if it has no key. */
uint8_t *secoc_store_find(const secoc_node *node, const uint8_t *subject)
{
    uint32_t place = secoc_store_place(node, subject);
    uint8_t *row = secoc_store_row(node, place);
    bool is_found = (place < secoc_store_rows(node)) && (secoc_subject_order(row, subject) == 0);
    return (is_found && (secoc_key_in(row, 0U) != NULL)) ? row : NULL;
}

/* A row's first or second key, as its id and its wrapped value. These two take NULL for a row with none. */
const uint8_t *secoc_key_in(const uint8_t *row, uint32_t which)
{
    bool is_there = (row != NULL) && (secoc_load_big(&row[secoc_key_offset(which)]) != 0U);
    return is_there ? &row[secoc_key_offset(which)] : NULL;
}

const uint8_t *secoc_key_with_id(const uint8_t *row, uint32_t id)
{
    for (uint32_t which = 0U; which < SECOC_KEYS_IN_ROW; which++) {
        const uint8_t *key = secoc_key_in(row, which);
        if ((key != NULL) && (secoc_load_big(key) == id)) {
            return key;
        }
    }
    return NULL;
}

/* One half of the device key; NULL if an HSM holds it. */
const uint8_t *secoc_store_device_key(const secoc_node *node, uint32_t offset)
{
    return (node->store[SECOC_DEVICE_HAS_KEY] != 0U) ? &node->store[offset] : NULL;
}
