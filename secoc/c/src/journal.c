/*
 * The counters of static keys in flash. A row has up to five, each as a tag and a value, and a later row
 * counts for more than an earlier one.
 *
 * When a bank is full, every counter is copied to the spare, whose first row is written last. After a write
 * has failed, that bank counts as full, so no row ever follows a blank one.
 */
#include "static_keys.h"

#define ENTRY_BYTES 12U
#define SEQUENCE_TAG 1U /* of a bank's first row */

static uint32_t mark_count(const secoc_node *node)
{
    return SECOC_FORMER_MARKS + node->tables->mark_count;
}

static uint64_t value_in(const uint8_t *entry)
{
    return ((uint64_t)secoc_load_big(&entry[4]) << 32U) | secoc_load_big(&entry[8]);
}

static void write_entry(uint8_t *entry, uint32_t tag, uint64_t value)
{
    secoc_store_big(entry, tag);
    secoc_store_big(&entry[4], (uint32_t)(value >> 32U));
    secoc_store_big(&entry[8], (uint32_t)value);
}

static bool is_whole(const uint8_t *row)
{
    return secoc_crc(0U, row, SECOC_ROW_CRC) == secoc_load_big(&row[SECOC_ROW_CRC]);
}

/* A counter that the tables lack may come back with later firmware. If there are too many, the oldest goes.
 */
static void take_entry(const secoc_node *node, const uint8_t *entry, bool may_lower)
{
    uint32_t tag = secoc_load_big(entry);
    uint64_t value = value_in(entry);
    bool is_known = tag < SECOC_LEAST_TAG;
    for (uint32_t at = 0U; (tag >= SECOC_LEAST_TAG) && (at < mark_count(node)); at++) {
        secoc_mark *mark = &node->marks[at];
        if (mark->tag == tag) {
            mark->stored = (may_lower || (value > mark->stored)) ? value : mark->stored;
            mark->due = false;
            is_known = true;
        }
    }
    if (!is_known) {
        secoc_mark *newest = &node->marks[SECOC_FORMER_MARKS - 1U];
        for (secoc_mark *mark = node->marks; mark != newest; mark++) {
            mark->tag = mark[1].tag;
            mark->stored = mark[1].stored;
        }
        newest->tag = tag;
        newest->stored = value;
    }
}

static void take_row(const secoc_node *node, const uint8_t *row, bool may_lower)
{
    bool counts = is_whole(row);
    for (uint32_t at = 0U; counts && (at < SECOC_ROW_CRC); at += ENTRY_BYTES) {
        take_entry(node, &row[at], may_lower);
    }
}

static bool has_whole_row(secoc_node *node, uint32_t bank, uint32_t offset)
{
    return secoc_flash_read(node, bank, offset, node->flash.seen) && is_whole(node->flash.seen);
}

/* Sequences begin at 2. A bank whose first row has decayed must still count for more than a blank one. */
static uint32_t sequence_of(secoc_node *node, uint32_t bank)
{
    if (has_whole_row(node, bank, 0U)) {
        return secoc_load_big(&node->flash.seen[8]);
    }
    return has_whole_row(node, bank, SECOC_ROW_BYTES) ? 1U : 0U;
}

/* Forget the counters, which are then read again. A copy that is under way is given up. */
void secoc_journal_reopen(secoc_node *node)
{
    secoc_wipe(&node->journal, sizeof node->journal);
    node->journal.banks.state = (uint8_t)SECOC_SPARE_FILLING; /* so that nothing is erased meanwhile */
    if (node->flash.writer == &node->journal.banks) {
        node->flash.writer = NULL;
    }
    secoc_poke(node);
}

static void begin_loading(secoc_node *node)
{
    secoc_journal *journal = &node->journal;
    uint32_t first = sequence_of(node, SECOC_FIRST_COUNTER_BANK);
    uint32_t second = sequence_of(node, SECOC_FIRST_COUNTER_BANK + 1U);
    journal->sequence = secoc_max(secoc_max(first, second), 1U);
    journal->banks.spare = (uint8_t)(SECOC_FIRST_COUNTER_BANK + ((first > second) ? 1U : 0U));
    journal->banks.bytes = node->port->counter_bytes & ~(SECOC_ROW_BYTES - 1U);
    journal->end = ((first | second) != 0U) ? SECOC_ROW_BYTES : journal->banks.bytes;
    secoc_wipe(node->marks, mark_count(node) * sizeof(secoc_mark));
    for (uint32_t at = 0U; at < node->tables->mark_count; at++) {
        const secoc_mark_name *name = &node->tables->mark_names[at];
        uint32_t fingerprint = (name->key != SECOC_NO_STATIC_KEY) ? node->static_keys[name->key].id : 0U;
        secoc_own_mark(node, at)->tag = fingerprint ^ name->salt;
    }
}

/* An image may bring counters along, in rows like these, from the time when the node ran elsewhere. */
static void finish_loading(secoc_node *node)
{
    for (uint32_t at = SECOC_FIRST_FIXED_ROW; at < secoc_first_key_row(node); at++) {
        take_row(node, secoc_store_row(node, at), false);
    }
    node->journal.banks.state = (uint8_t)SECOC_SPARE_UNCHECKED;
    node->journal.loaded = true;
    secoc_restart_counters(node);
}

static void load_row(secoc_node *node)
{
    secoc_journal *journal = &node->journal;
    uint8_t *row = node->flash.seen;
    if (journal->end == 0U) {
        begin_loading(node);
    }
    bool is_at_end = journal->end == journal->banks.bytes;
    if (!is_at_end && secoc_flash_read(node, secoc_counting_bank(&journal->banks), journal->end, row)) {
        is_at_end = secoc_is_blank(row);
        take_row(node, row, true);
    }
    if (is_at_end) {
        finish_loading(node);
    } else {
        journal->end += SECOC_ROW_BYTES;
    }
}

bool secoc_journal_is_due(const secoc_node *node)
{
    bool is_due = false;
    for (uint32_t at = SECOC_FORMER_MARKS; at < mark_count(node); at++) {
        is_due = is_due || node->marks[at].due;
    }
    return is_due;
}

/* Those that are due come first. Others that would soon be due fill the row. */
static void fill_with_changes(secoc_node *node)
{
    uint32_t used = 0U;
    for (uint32_t turn = 0U; turn < 2U; turn++) {
        for (uint32_t at = SECOC_FORMER_MARKS; (at < mark_count(node)) && (used < SECOC_ROW_CRC); at++) {
            secoc_mark *mark = &node->marks[at];
            if ((turn == 0U) ? mark->due
                             : (SECOC_WITH_SINGLE && !mark->due && (mark->wanted > mark->stored))) {
                write_entry(&node->flash.row[used], mark->tag, mark->wanted);
                mark->stored = (mark->wanted < mark->stored) ? mark->wanted : mark->stored;
                used += ENTRY_BYTES;
            }
        }
    }
}

/* Returns the place of the row in the spare. */
static uint32_t fill_with_copies(secoc_node *node)
{
    secoc_journal *journal = &node->journal;
    uint32_t used = 0U;
    while ((journal->copied < mark_count(node)) && (used < SECOC_ROW_CRC)) {
        const secoc_mark *mark = &node->marks[journal->copied];
        if (mark->stored != 0U) {
            write_entry(&node->flash.row[used], mark->tag, mark->stored);
            used += ENTRY_BYTES;
        }
        journal->copied++;
    }
    if (used == 0U) {
        write_entry(node->flash.row, SEQUENCE_TAG, (uint64_t)journal->sequence + 1U);
        return 0U;
    }
    journal->offset += SECOC_ROW_BYTES;
    return journal->offset;
}

/* Returns whether it has done anything. */
bool secoc_journal_step(secoc_node *node)
{
    secoc_journal *journal = &node->journal;
    uint8_t *row = node->flash.row;
    if (!journal->loaded) {
        if (!node->static_keys_due) {
            load_row(node);
        }
        return !node->static_keys_due;
    }
    bool is_full = journal->end == journal->banks.bytes;
    if (!secoc_journal_is_due(node)) {
        return false;
    }
    if (is_full && (journal->banks.state == (uint8_t)SECOC_SPARE_BLANK)) {
        journal->banks.state = (uint8_t)SECOC_SPARE_FILLING;
        journal->copied = 0U;
        journal->offset = 0U;
    }
    uint32_t bank = journal->banks.spare;
    uint32_t offset = journal->end;
    secoc_wipe(row, SECOC_ROW_BYTES);
    if (!is_full) {
        bank = secoc_counting_bank(&journal->banks);
        fill_with_changes(node);
    } else if (journal->banks.state == (uint8_t)SECOC_SPARE_FILLING) {
        offset = fill_with_copies(node);
    } else {
        return false;
    }
    secoc_store_big(&row[SECOC_ROW_CRC], secoc_crc(0U, row, SECOC_ROW_CRC));
    secoc_flash_write(node, &journal->banks, bank, offset);
    return true;
}

void secoc_journal_wrote(secoc_node *node, bool whole)
{
    secoc_journal *journal = &node->journal;
    if (journal->banks.state == (uint8_t)SECOC_SPARE_FILLING) {
        if (!whole) {
            journal->banks.state = (uint8_t)SECOC_SPARE_DIRTY;
        } else if (node->flash.offset == 0U) {
            secoc_swap_banks(&journal->banks);
            journal->banks.state = (uint8_t)SECOC_SPARE_UNCHECKED; /* on a new ECU it is blank */
            journal->banks.checked = 0U;
            journal->sequence++;
            journal->end = journal->offset + SECOC_ROW_BYTES;
        } else {
            /* More rows follow. */
        }
    } else if (whole) {
        journal->end += SECOC_ROW_BYTES;
        take_row(node, node->flash.row, true);
    } else {
        journal->end = journal->banks.bytes;
    }
}
