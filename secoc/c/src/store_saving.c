/*
 * Copy the store from RAM to the spare bank, a row in each step, so that a power cut leaves all of a change
 * or none of it. The seal is written last, and only then does that bank count.
 *
 * It begins when the key service has nothing more to say, so that many pages cost one write.
 */
#include "storage.h"

/* A copy that is under way is now out of date. */
void secoc_store_changed(secoc_node *node)
{
    secoc_saving *saving = &node->saving;
    saving->unsaved = true;
    node->timers[SECOC_SAVE_DELAY] = SECOC_SAVE_DELAY_MS;
    if (saving->banks.state == (uint8_t)SECOC_SPARE_FILLING) {
        saving->banks.state = (uint8_t)SECOC_SPARE_DIRTY;
    }
}

static bool fits_a_bank(const secoc_node *node)
{
    return secoc_store_rows(node) <= (node->saving.banks.bytes / SECOC_ROW_BYTES);
}

/* Whether there is a change that only needs time. */
bool secoc_store_will_be_saved(const secoc_node *node)
{
    const secoc_saving *saving = &node->saving;
    bool lacks_room = (saving->banks.state == (uint8_t)SECOC_SPARE_DIRTY) && node->flash.erases_forbidden;
    return saving->unsaved && !saving->failing && !lacks_room && fits_a_bank(node) &&
           (node->timers[SECOC_FLASH_PAUSE] == 0U);
}

static void begin_copy(secoc_node *node)
{
    secoc_saving *saving = &node->saving;
    uint8_t *sequence = &node->store[SECOC_SEAL_SEQUENCE];
    secoc_store_big(sequence, secoc_load_big(sequence) + 1U);
    saving->crc = secoc_crc(0U, node->store, SECOC_ROW_CRC);
    saving->written = 1U;
    saving->banks.state = (uint8_t)SECOC_SPARE_FILLING;
}

/* Returns whether it has done anything. */
bool secoc_saving_step(secoc_node *node)
{
    secoc_saving *saving = &node->saving;
    uint8_t *row = node->flash.row;
    if (saving->unsaved && (saving->banks.state == (uint8_t)SECOC_SPARE_BLANK) &&
        (node->timers[SECOC_SAVE_DELAY] == 0U)) {
        if (!fits_a_bank(node)) {
            if (!saving->failing) {
                secoc_report(node, SECOC_EVENT_STORE_FAILED, 0U);
            }
            saving->failing = true;
            return false;
        }
        begin_copy(node);
    }
    if (saving->banks.state != (uint8_t)SECOC_SPARE_FILLING) {
        return false;
    }
    uint32_t number = saving->written % secoc_store_rows(node);
    secoc_copy(row, secoc_store_row(node, number), SECOC_ROW_BYTES);
    if (number != 0U) {
        saving->crc = secoc_crc(saving->crc, row, SECOC_ROW_BYTES);
    } else {
        secoc_store_big(&row[SECOC_ROW_CRC], saving->crc);
    }
    saving->written++;
    secoc_flash_write(node, &saving->banks, saving->banks.spare, number * SECOC_ROW_BYTES);
    return true;
}

void secoc_saving_wrote(secoc_node *node, bool whole)
{
    secoc_saving *saving = &node->saving;
    secoc_wipe(node->flash.row, SECOC_ROW_BYTES);
    secoc_wipe(node->flash.seen, SECOC_ROW_BYTES);
    if (!whole) {
        saving->banks.state = (uint8_t)SECOC_SPARE_DIRTY;
        saving->failing = true;
    } else if ((saving->banks.state == (uint8_t)SECOC_SPARE_FILLING) && (node->flash.offset == 0U)) {
        secoc_swap_banks(&saving->banks);
        saving->unsaved = false;
        saving->failing = false;
        secoc_report(node, SECOC_EVENT_KEYS_STORED, 0U);
    } else {
        /* More rows follow, or the copy is out of date. */
    }
}
