/* Change the store in RAM. A change holds at once, and reaches the flash later. */
#include "storage.h"

/* entry = subject | count | count times (key id | length | wrapped key) */
#define ENTRY_HEAD_BYTES (SECOC_SUBJECT_BYTES + 1U)
#define KEY_HEAD_BYTES (SECOC_KEY_ID_BYTES + 1U)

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

static void set_rows(const secoc_node *node, uint32_t rows)
{
    secoc_write(&node->store[SECOC_SEAL_ROWS], 2U, rows);
}

static void add_key(uint8_t *row, const uint8_t *id, const uint8_t *wrapped)
{
    uint8_t *key = &row[secoc_key_offset((secoc_key_in(row, 0U) == NULL) ? 0U : 1U)];
    if (secoc_load_big(id) != 0U) {
        secoc_copy(key, id, SECOC_KEY_ID_BYTES);
        secoc_copy(&key[SECOC_KEY_ID_BYTES], wrapped, SECOC_WRAPPED_BYTES);
    }
}

static void begin_row(uint8_t *row, const uint8_t *subject)
{
    secoc_wipe(row, SECOC_ROW_BYTES);
    secoc_copy(row, subject, SECOC_SUBJECT_BYTES);
}

/* An entry lists all of its subject's keys. It leaves out the value of one that the node holds already. */
static void make_row(uint8_t *row, const uint8_t *entry, const uint8_t *old)
{
    uint32_t at = ENTRY_HEAD_BYTES;
    begin_row(row, entry);
    for (uint32_t left = entry[SECOC_SUBJECT_BYTES]; left > 0U; left--) {
        const uint8_t *id = &entry[at];
        const uint8_t *held = secoc_key_with_id(old, secoc_load_big(id));
        if (id[SECOC_KEY_ID_BYTES] != 0U) {
            add_key(row, id, &id[KEY_HEAD_BYTES]);
        } else if (held != NULL) {
            add_key(row, id, &held[SECOC_KEY_ID_BYTES]);
        } else {
            /* The service is wrong about what it holds. */
        }
        at += KEY_HEAD_BYTES + id[SECOC_KEY_ID_BYTES];
    }
}

static void replace_row(secoc_node *node, uint8_t *old, const uint8_t *row)
{
    if (!secoc_equal(old, row, SECOC_ROW_BYTES)) {
        secoc_copy(old, row, SECOC_ROW_BYTES);
        secoc_store_changed(node);
    }
}

static void drop_empty_rows(const secoc_node *node)
{
    uint32_t rows = secoc_store_rows(node);
    uint32_t kept = secoc_first_key_row(node);
    for (uint32_t at = kept; at < rows; at++) {
        if (secoc_key_in(secoc_store_row(node, at), 0U) != NULL) {
            secoc_copy(secoc_store_row(node, kept), secoc_store_row(node, at),
                       (kept != at) ? SECOC_ROW_BYTES : 0U);
            kept++;
        }
    }
    secoc_wipe(secoc_store_row(node, kept), (rows - kept) * SECOC_ROW_BYTES);
    set_rows(node, kept);
}

static void carry_out_entry(secoc_node *node, const uint8_t *entry)
{
    uint8_t *row = node->flash.seen;
    uint8_t *old = secoc_store_find(node, entry);
    uint32_t rows = secoc_store_rows(node);
    make_row(row, entry, old);
    bool is_empty = secoc_key_in(row, 0U) == NULL;
    if (old != NULL) {
        replace_row(node, old, row);
        if (is_empty) {
            drop_empty_rows(node);
        }
    } else if (!is_empty && (rows < node->tables->store_capacity)) {
        uint32_t place = secoc_store_place(node, entry);
        for (uint32_t at = rows; at > place; at--) {
            secoc_copy(secoc_store_row(node, at), secoc_store_row(node, at - 1U), SECOC_ROW_BYTES);
        }
        set_rows(node, rows + 1U);
        replace_row(node, secoc_store_row(node, place), row);
    } else {
        /* It names a subject that has no key, and is to have none. */
    }
}

/* The entries must be sound. If RAM has no room for them all, it takes none, and returns false. */
bool secoc_store_take(secoc_node *node, const uint8_t *entries, uint32_t size)
{
    uint32_t rows = secoc_store_rows(node);
    for (uint32_t at = 0U; at < size; at = entry_end(entries, at, size)) {
        rows += (entries[at + SECOC_SUBJECT_BYTES] != 0U) ? 1U : 0U;
        rows -= (secoc_store_find(node, &entries[at]) != NULL) ? 1U : 0U;
        if (rows > node->tables->store_capacity) {
            secoc_report(node, SECOC_EVENT_STORE_FAILED, 0U);
            return false;
        }
    }
    for (uint32_t at = 0U; at < size; at = entry_end(entries, at, size)) {
        carry_out_entry(node, &entries[at]);
    }
    return true;
}

/* Erase every key whose id is not listed. */
void secoc_store_keep_only(secoc_node *node, const uint8_t *ids, uint32_t size)
{
    uint8_t *row = node->flash.seen;
    for (uint32_t number = secoc_first_key_row(node); number < secoc_store_rows(node); number++) {
        uint8_t *old = secoc_store_row(node, number);
        begin_row(row, old);
        for (uint32_t which = 0U; which < SECOC_KEYS_IN_ROW; which++) {
            const uint8_t *held = &old[secoc_key_offset(which)];
            uint32_t id = secoc_load_little(held);
            uint32_t at = 0U;
            while ((at < size) && (secoc_load_little(&ids[at]) != id)) {
                at += SECOC_KEY_ID_BYTES;
            }
            if (at < size) {
                add_key(row, held, &held[SECOC_KEY_ID_BYTES]);
            }
        }
        replace_row(node, old, row);
    }
    drop_empty_rows(node);
}
