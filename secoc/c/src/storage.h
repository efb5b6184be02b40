/* What a node keeps in flash. docs/microcontrollers.md gives the formats. */
#ifndef SECOC_STORAGE_H
#define SECOC_STORAGE_H

#include "node.h"

/* flash.c */
enum {
    SECOC_SPARE_UNCHECKED,
    SECOC_SPARE_ERASED, /* and not yet checked */
    SECOC_SPARE_BLANK,
    SECOC_SPARE_DIRTY,
    SECOC_SPARE_FILLING
};

#define SECOC_ROW_CRC 60U /* where a seal and a row of counters have it */

uint32_t secoc_crc(uint32_t start, const uint8_t *data, uint32_t size);
bool secoc_flash_read(const secoc_node *node, uint32_t bank, uint32_t offset, uint8_t *row);
bool secoc_is_blank(const uint8_t *row);
void secoc_flash_write(secoc_node *node, const secoc_banks *writer, uint32_t bank, uint32_t offset);
void secoc_flash_poll(secoc_node *node);

static inline uint32_t secoc_counting_bank(const secoc_banks *banks)
{
    return (uint32_t)banks->spare ^ 1U;
}

/* The spare now counts, and the other bank is to be erased. */
static inline void secoc_swap_banks(secoc_banks *banks)
{
    banks->spare ^= 1U;
    banks->state = (uint8_t)SECOC_SPARE_DIRTY;
}

/* store.c, store_change.c and store_saving.c. The store lies in RAM as it does in a bank. */
#define SECOC_SEAL_FORMAT 4U
#define SECOC_SEAL_ROWS 6U
#define SECOC_SEAL_SEQUENCE 8U
#define SECOC_SEAL_CHAIN 12U /* the number of revocations, and the head */
#define SECOC_SEAL_STORAGE_KEY 32U
#define SECOC_CHAIN_BYTES 20U

#define SECOC_DEVICE_MAC_KEY 64U
#define SECOC_DEVICE_WRAP_KEY 80U
#define SECOC_DEVICE_SEED 96U
#define SECOC_DEVICE_NODE 112U
#define SECOC_DEVICE_HAS_KEY 120U
#define SECOC_DEVICE_FIXED_ROWS 122U /* which the key service knows nothing of */

#define SECOC_FIRST_FIXED_ROW 2U
#define SECOC_KEYS_IN_ROW 2U
#define SECOC_KEY_ID_BYTES 4U

SECOC_QUICK uint8_t *secoc_store_row(const secoc_node *node, uint32_t number)
{
    return &node->store[number * SECOC_ROW_BYTES];
}

static inline uint32_t secoc_store_rows(const secoc_node *node)
{
    return secoc_read(&node->store[SECOC_SEAL_ROWS], 2U);
}

static inline uint32_t secoc_first_key_row(const secoc_node *node)
{
    return SECOC_FIRST_FIXED_ROW + secoc_read(&node->store[SECOC_DEVICE_FIXED_ROWS], 2U);
}

/* Where a row has a key's id, which the wrapped key follows. */
static inline uint32_t secoc_key_offset(uint32_t which)
{
    return 8U + (which * (SECOC_KEY_ID_BYTES + SECOC_WRAPPED_BYTES));
}

secoc_result secoc_store_open(secoc_node *node);
int32_t secoc_subject_order(const uint8_t *one, const uint8_t *other);
uint32_t secoc_store_place(const secoc_node *node, const uint8_t *subject);
uint8_t *secoc_store_find(const secoc_node *node, const uint8_t *subject);
const uint8_t *secoc_key_in(const uint8_t *row, uint32_t which);
const uint8_t *secoc_key_with_id(const uint8_t *row, uint32_t id);
const uint8_t *secoc_store_device_key(const secoc_node *node, uint32_t offset);
bool secoc_entries_are_sound(const uint8_t *entries, uint32_t size);
bool secoc_store_take(secoc_node *node, const uint8_t *entries, uint32_t size);
void secoc_store_keep_only(secoc_node *node, const uint8_t *ids, uint32_t size);
void secoc_store_changed(secoc_node *node);
bool secoc_store_will_be_saved(const secoc_node *node);
bool secoc_saving_step(secoc_node *node);
void secoc_saving_wrote(secoc_node *node, bool whole);

/* journal.c */
#define SECOC_FIRST_COUNTER_BANK 2U
#define SECOC_MARKS_IN_ROW 5U
#define SECOC_LEAST_TAG 0x80000000U /* a mark has a lower one while its key is absent */

SECOC_QUICK secoc_mark *secoc_own_mark(const secoc_node *node, uint32_t number)
{
    return &node->marks[SECOC_FORMER_MARKS + number];
}

void secoc_journal_reopen(secoc_node *node);
bool secoc_journal_is_due(const secoc_node *node);
bool secoc_journal_step(secoc_node *node);
void secoc_journal_wrote(secoc_node *node, bool whole);

#endif
