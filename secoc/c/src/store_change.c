/*
 * Change the store so that a power cut leaves either all of the change or none of it.
 *
 * The other bank is erased and filled with the old rows merged with the change. Its seal is written last, and
 * only then is the old bank erased. A change that changes nothing wears no flash.
 */
#include "node.h"

/* entry = subject | count | count times (key id | length | wrapped key) */
#define ENTRY_HEAD_BYTES (SECOC_SUBJECT_BYTES + 1U)
#define KEY_HEAD_BYTES (SECOC_KEY_ID_BYTES + 1U)

typedef struct {
    const secoc_change *change;
    const uint8_t *subject; /* of the latest row */
    uint32_t old_rows;      /* how many have been read */
    bool differs;
} merge;

/* Where the entry at `start` ends. That is past `size` if the entry is not sound. */
static uint32_t entry_end(const uint8_t *entries, uint32_t start, uint32_t size)
{
    uint32_t at = start + ENTRY_HEAD_BYTES;
    if ((at > size) || (entries[at - 1U] > SECOC_KEYS_IN_ROW)) {
        return UINT32_MAX;
    }
    for (uint32_t left = entries[at - 1U]; left > 0U; left--) {
        at += KEY_HEAD_BYTES;
        if ((at > size) || ((entries[at - 1U] != 0U) && (entries[at - 1U] != SECOC_WRAPPED_BYTES))) {
            return UINT32_MAX;
        }
        at += entries[at - 1U];
    }
    return at;
}

bool secoc_entries_are_sound(const uint8_t *entries, uint32_t size)
{
    uint32_t at = 0U;
    while (at < size) {
        at = entry_end(entries, at, size);
    }
    return at == size;
}

/* The entry with the least subject above the latest row's. */
static const uint8_t *next_entry(const merge *state)
{
    const uint8_t *entries = state->change->entries;
    uint32_t size = state->change->entries_bytes;
    const uint8_t *least = NULL;
    for (uint32_t at = 0U; at < size; at = entry_end(entries, at, size)) {
        bool is_above = (state->subject == NULL) || (secoc_subject_order(&entries[at], state->subject) > 0);
        if (is_above && ((least == NULL) || (secoc_subject_order(&entries[at], least) <= 0))) {
            least = &entries[at];
        }
    }
    return least;
}

static void add_key(uint8_t *row, const uint8_t *id, const uint8_t *wrapped)
{
    uint32_t which = (secoc_read(&row[secoc_key_offset(0U)], SECOC_KEY_ID_BYTES) == 0U) ? 0U : 1U;
    uint8_t *key = &row[secoc_key_offset(which)];
    if (secoc_read(id, SECOC_KEY_ID_BYTES) != 0U) {
        secoc_copy(key, id, SECOC_KEY_ID_BYTES);
        secoc_copy(&key[SECOC_KEY_ID_BYTES], wrapped, SECOC_WRAPPED_BYTES);
    }
}

/* An entry lists all of its subject's keys. It leaves out the value of one that the node holds already. */
static void add_listed_keys(uint8_t *row, const uint8_t *entry, const uint8_t *old)
{
    uint32_t at = ENTRY_HEAD_BYTES;
    for (uint32_t left = entry[SECOC_SUBJECT_BYTES]; left > 0U; left--) {
        const uint8_t *id = &entry[at];
        const uint8_t *wrapped = (id[SECOC_KEY_ID_BYTES] != 0U) ? &id[KEY_HEAD_BYTES] : NULL;
        for (uint32_t which = 0U; (wrapped == NULL) && (old != NULL) && (which < SECOC_KEYS_IN_ROW);
             which++) {
            const uint8_t *held = &old[secoc_key_offset(which)];
            wrapped = secoc_equal(held, id, SECOC_KEY_ID_BYTES) ? &held[SECOC_KEY_ID_BYTES] : NULL;
        }
        if (wrapped != NULL) {
            add_key(row, id, wrapped);
        }
        at += KEY_HEAD_BYTES + id[SECOC_KEY_ID_BYTES];
    }
}

static void add_kept_keys(uint8_t *row, const uint8_t *old, const secoc_change *change)
{
    for (uint32_t which = 0U; which < SECOC_KEYS_IN_ROW; which++) {
        const uint8_t *held = &old[secoc_key_offset(which)];
        bool kept = change->kept_ids == NULL;
        for (uint32_t at = 0U; !kept && (at < change->kept_bytes); at += SECOC_KEY_ID_BYTES) {
            kept = secoc_equal(&change->kept_ids[at], held, SECOC_KEY_ID_BYTES);
        }
        if (kept) {
            add_key(row, held, &held[SECOC_KEY_ID_BYTES]);
        }
    }
}

/* Make the next row that has a key. Returns false at the end. */
static bool next_row(const secoc_node *node, merge *state, uint8_t *row)
{
    bool filled = false;
    while (!filled) {
        const uint8_t *entry = next_entry(state);
        const uint8_t *old = &node->store[state->old_rows * SECOC_ROW_BYTES];
        if ((state->old_rows == secoc_store_rows(node->store)) ||
            ((entry != NULL) && (secoc_subject_order(entry, old) < 0))) {
            old = NULL;
        }
        state->subject = (old != NULL) ? old : entry;
        if (state->subject == NULL) {
            return false;
        }
        secoc_wipe(row, SECOC_ROW_BYTES);
        secoc_copy(row, state->subject, SECOC_SUBJECT_BYTES);
        if ((entry != NULL) && (secoc_subject_order(entry, row) == 0)) {
            add_listed_keys(row, entry, old);
        } else {
            add_kept_keys(row, state->subject, state->change);
        }
        filled = secoc_read(&row[secoc_key_offset(0U)], SECOC_KEY_ID_BYTES) != 0U;
        if (old != NULL) {
            state->old_rows++;
        }
        if ((old != NULL) ? !secoc_equal(row, old, SECOC_ROW_BYTES) : filled) {
            state->differs = true;
        }
    }
    return true;
}

static bool write_row(const secoc_node *node, uint32_t bank, uint32_t number)
{
    const secoc_port *port = node->port;
    uint32_t offset = number * SECOC_ROW_BYTES;
    return port->write(port->context, bank, offset, node->agent->row) &&
           secoc_equal(&port->banks[bank][offset], node->agent->row, SECOC_ROW_BYTES);
}

static bool write_bank(const secoc_node *node, const secoc_change *change, uint32_t bank)
{
    uint8_t *row = node->agent->row;
    merge state = {change, NULL, SECOC_FIRST_KEY_ROW, false};
    uint32_t rows = SECOC_FIRST_KEY_ROW;
    secoc_copy(row, &node->store[SECOC_ROW_BYTES], SECOC_ROW_BYTES);
    if (!node->port->erase(node->port->context, bank) || !write_row(node, bank, 1U)) {
        return false;
    }
    while (next_row(node, &state, row)) {
        if (!write_row(node, bank, rows)) {
            return false;
        }
        rows++;
    }
    secoc_copy(row, node->store, SECOC_ROW_BYTES);
    secoc_write(&row[SECOC_SEAL_ROWS], 2U, rows);
    secoc_write(&row[SECOC_SEAL_SEQUENCE], 4U, secoc_read(&row[SECOC_SEAL_SEQUENCE], 4U) + 1U);
    if (change->chain != NULL) {
        secoc_copy(&row[SECOC_SEAL_CHAIN], change->chain, SECOC_CHAIN_BYTES);
    }
    if (change->storage_key != NULL) {
        secoc_copy(&row[SECOC_SEAL_STORAGE_KEY], change->storage_key, SECOC_WRAPPED_BYTES);
    }
    secoc_write(&row[SECOC_SEAL_CRC], 4U, secoc_store_crc(row, node->port->banks[bank]));
    return write_row(node, bank, 0U);
}

/* Returns whether the store now holds the change. Its entries must be sound. */
bool secoc_store_change(secoc_node *node, const secoc_change *change)
{
    const secoc_port *port = node->port;
    uint32_t bank = (node->store == port->banks[0]) ? 1U : 0U;
    merge trial = {change, NULL, SECOC_FIRST_KEY_ROW,
                   (change->chain != NULL) || (change->storage_key != NULL)};
    uint32_t rows = SECOC_FIRST_KEY_ROW;
    while (next_row(node, &trial, node->agent->row)) {
        rows++;
    }
    if (!trial.differs) {
        return true;
    }
    bool fits = rows <= secoc_min(port->bank_bytes / SECOC_ROW_BYTES, UINT16_MAX);
    bool stored = fits && write_bank(node, change, bank);
    secoc_wipe(node->agent->row, SECOC_ROW_BYTES);
    if (stored) {
        node->store = port->banks[bank];
        secoc_forget_keys(node);
        secoc_report(node, SECOC_EVENT_KEYS_STORED, 0U);
    }
    if (!stored || !port->erase(port->context, 1U - bank)) {
        secoc_report(node, SECOC_EVENT_STORE_FAILED, 0U);
    }
    return stored;
}
