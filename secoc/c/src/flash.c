/*
 * Work on the flash in steps, one operation at a time, and never wait for it.
 *
 * The store and the counters each have two banks. One counts, and the other is erased as soon as that is
 * allowed. A bank is erased only if it has been read and found not to be blank.
 */
#include "storage.h"

#define READS_A_POLL 16U

/* CRC-32 as in zlib, four bits at a time. */
uint32_t secoc_crc(uint32_t start, const uint8_t *data, uint32_t size)
{
    static const uint32_t table[16] = {0x00000000U, 0x1DB71064U, 0x3B6E20C8U, 0x26D930ACU,
                                       0x76DC4190U, 0x6B6B51F4U, 0x4DB26158U, 0x5005713CU,
                                       0xEDB88320U, 0xF00F9344U, 0xD6D6A3E8U, 0xCB61B38CU,
                                       0x9B64C2B0U, 0x86D3D2D4U, 0xA00AE278U, 0xBDBDF21CU};
    uint32_t crc = ~start;
    for (uint32_t at = 0U; at < size; at++) {
        crc ^= data[at];
        crc = (crc >> 4U) ^ table[crc & 0xFU];
        crc = (crc >> 4U) ^ table[crc & 0xFU];
    }
    return ~crc;
}

bool secoc_flash_read(const secoc_node *node, uint32_t bank, uint32_t offset, uint8_t *row)
{
    const secoc_port *port = node->port;
    if (SECOC_WITH_COUNTERS || (port->read != NULL)) {
        return port->read(port->context, bank, offset, row);
    }
    secoc_copy(row, &port->banks[bank][offset], SECOC_ROW_BYTES);
    return true;
}

/* Flash erases to ones or to zeros. */
bool secoc_is_blank(const uint8_t *row)
{
    return secoc_equal(row, &row[1], SECOC_ROW_BYTES - 1U);
}

/* A row that a power cut has torn may look blank and yet take no write, so one failure is no reason to pause.
 */
static void note_failure(secoc_node *node)
{
    node->timers[SECOC_FLASH_PAUSE] = node->flash.has_failed ? SECOC_FLASH_RETRY_MS : 0U;
    node->flash.has_failed = true;
    secoc_report(node, SECOC_EVENT_STORE_FAILED, 0U);
}

/* Of `flash.row`. Its writer is told when the row has been read back. */
void secoc_flash_write(secoc_node *node, const secoc_banks *writer, uint32_t bank, uint32_t offset)
{
    secoc_flash *flash = &node->flash;
    flash->writer = writer;
    flash->bank = (uint8_t)bank;
    flash->offset = offset;
    flash->refused = !node->port->write(node->port->context, bank, offset, flash->row);
    flash->has_begun = true;
}

static void finish_write(secoc_node *node)
{
    secoc_flash *flash = &node->flash;
    bool is_the_store = SECOC_WITH_JOINING && (flash->writer == &node->saving.banks);
    bool whole = !flash->refused && secoc_flash_read(node, flash->bank, flash->offset, flash->seen) &&
                 secoc_equal(flash->seen, flash->row, SECOC_ROW_BYTES);
    flash->writer = NULL;
    if (!whole) {
        note_failure(node);
    } else if (flash->offset == 0U) { /* a new bank counts */
        flash->has_failed = false;
    } else {
        /* The next row may yet fail. */
    }
    if (is_the_store) {
        secoc_saving_wrote(node, whole);
    }
    if (SECOC_WITH_COUNTERS && !is_the_store) {
        secoc_journal_wrote(node, whole);
    }
}

/* Returns whether it has done anything. */
static bool tend_spare(secoc_node *node, secoc_banks *banks)
{
    secoc_flash *flash = &node->flash;
    bool was_erased = banks->state == (uint8_t)SECOC_SPARE_ERASED;
    bool is_sound;
    if ((banks->state == (uint8_t)SECOC_SPARE_DIRTY) && !flash->erases_forbidden) {
        banks->state = (uint8_t)SECOC_SPARE_ERASED;
        banks->checked = 0U;
        flash->has_begun = true;
        was_erased = true;
        is_sound = node->port->erase(node->port->context, banks->spare);
    } else if (banks->state > (uint8_t)SECOC_SPARE_ERASED) {
        return false;
    } else if ((banks->checked + SECOC_ROW_BYTES) > banks->bytes) {
        banks->state = (uint8_t)SECOC_SPARE_BLANK;
        return true;
    } else {
        is_sound =
            secoc_flash_read(node, banks->spare, banks->checked, flash->seen) && secoc_is_blank(flash->seen);
        banks->checked += SECOC_ROW_BYTES;
    }
    if (!is_sound) {
        banks->state = (uint8_t)SECOC_SPARE_DIRTY;
        if (was_erased) {
            note_failure(node);
        }
    }
    return true;
}

/* Counters come first, since traffic depends on them. Returns whether it has done anything. */
static bool take_step(secoc_node *node)
{
    if (node->flash.writer != NULL) {
        finish_write(node);
        return true;
    }
    return (node->timers[SECOC_FLASH_PAUSE] == 0U) && !(node->stopped && !node->saving.revoked) &&
           ((SECOC_WITH_COUNTERS && (secoc_journal_step(node) || tend_spare(node, &node->journal.banks))) ||
            (SECOC_WITH_JOINING && (secoc_saving_step(node) || tend_spare(node, &node->saving.banks))));
}

/* It begins one write or erase at most. */
void secoc_flash_poll(secoc_node *node)
{
    const secoc_port *port = node->port;
    secoc_flash *flash = &node->flash;
    if (flash->has_begun && (port->busy != NULL) && port->busy(port->context)) {
        secoc_poll_within(node, 1U);
        return;
    }
    flash->has_begun = false;
    for (uint32_t step = 0U; (step < READS_A_POLL) && !flash->has_begun; step++) {
        if (!take_step(node)) {
            return;
        }
    }
    secoc_poke(node);
}
