/*
 * Count the starts in flash, so that no number comes twice, wherever the power fails.
 *
 * Each start adds a record: the number and its complement. Half a write or half an erase changes bits in one
 * direction only, and so leaves no record that looks whole. When one part is full, the other is erased.
 */
#include "secoc_cortex_m.h"

#define RECORD_WORDS 2U
#define ERASED 0xFFFFFFFFU

static bool is_whole(const volatile uint32_t *record)
{
    return record[0] == ~record[1];
}

static bool is_erased(const uint32_t *record)
{
    return (record[0] == ERASED) && (record[1] == ERASED);
}

uint32_t secoc_count_start(const secoc_flash_pair *starts)
{
    const uint32_t *words = starts->start;
    uint32_t part_words = starts->part_bytes / (uint32_t)sizeof(uint32_t);
    uint32_t latest = 0U;
    uint32_t next = 0U;
    for (uint32_t at = 0U; at < (2U * part_words); at += RECORD_WORDS) {
        if (is_whole(&words[at]) && (words[at] > latest)) {
            latest = words[at];
            next = at + RECORD_WORDS;
        }
    }
    if ((part_words == 0U) || (latest == UINT32_MAX)) {
        return 0U;
    }
    while (((next % part_words) != 0U) && !is_erased(&words[next])) {
        next += RECORD_WORDS;
    }
    next %= 2U * part_words;
    if (((next % part_words) == 0U) && !secoc_board_erase(&words[next], starts->part_bytes)) {
        return 0U;
    }
    uint32_t record[RECORD_WORDS] = {latest + 1U, ~(latest + 1U)};
    const volatile uint32_t *stored = &words[next];
    bool written = secoc_board_program(&words[next], record, RECORD_WORDS);
    return (written && is_whole(stored) && (stored[0] == record[0])) ? record[0] : 0U;
}
