/*
 * Count the starts in flash, so that no number comes twice, wherever the power fails.
 *
 * Each start writes one unit of 32 bytes, which suits any flash with ECC. It begins with the number and its
 * complement. Half a write or half an erase changes bits in one direction only, and so leaves no pair that
 * looks whole. When one part is full, the other is erased.
 */
#include "secoc_cortex_m.h"

#define UNIT_WORDS 8U
#define UNIT_BYTES 32U
#define ERASED 0xFFFFFFFFU

/* These two are what a board gets unless it has its own. */
__attribute__((weak)) bool secoc_board_read(const uint32_t *start, uint32_t *words, uint32_t count)
{
    const volatile uint32_t *flash = start;
    for (uint32_t at = 0U; at < count; at++) {
        words[at] = flash[at];
    }
    return true;
}

__attribute__((weak)) bool secoc_board_is_busy(void)
{
    return false;
}

/* Any pair counts, since a unit may hold four of them from ports that wrote 8 bytes at a time. */
static uint32_t number_in(const uint32_t *place)
{
    uint32_t unit[UNIT_WORDS];
    uint32_t highest = 0U;
    bool is_read = secoc_board_read(place, unit, UNIT_WORDS);
    for (uint32_t at = 0U; is_read && (at < UNIT_WORDS); at += 2U) {
        highest = ((unit[at] == ~unit[at + 1U]) && (unit[at] > highest)) ? unit[at] : highest;
    }
    return highest;
}

static bool is_erased(const uint32_t *place)
{
    uint32_t unit[UNIT_WORDS];
    bool erased = secoc_board_read(place, unit, UNIT_WORDS);
    for (uint32_t at = 0U; erased && (at < UNIT_WORDS); at++) {
        erased = unit[at] == ERASED;
    }
    return erased;
}

static bool has_finished(bool has_begun)
{
    while (secoc_board_is_busy()) {
    }
    return has_begun;
}

uint32_t secoc_count_start(const secoc_flash_pair *starts)
{
    uint32_t part_units = starts->part_bytes / UNIT_BYTES;
    uint32_t latest = 0U;
    uint32_t next = 0U;
    for (uint32_t at = 0U; at < (2U * part_units); at++) {
        uint32_t number = number_in(&starts->start[at * UNIT_WORDS]);
        if (number > latest) {
            latest = number;
            next = at + 1U;
        }
    }
    if ((part_units == 0U) || (latest == UINT32_MAX)) {
        return 0U;
    }
    /* A torn unit may look erased, and yet take no write. Then the next one is tried. */
    uint32_t unit[UNIT_WORDS] = {latest + 1U, ~(latest + 1U)};
    bool is_last_try = false;
    for (; !is_last_try; next++) {
        const uint32_t *place = &starts->start[(next % (2U * part_units)) * UNIT_WORDS];
        is_last_try = (next % part_units) == 0U;
        bool is_free =
            is_last_try ? has_finished(secoc_board_erase(place, starts->part_bytes)) : is_erased(place);
        if (is_free && has_finished(secoc_board_program(place, unit, UNIT_WORDS)) &&
            (number_in(place) == unit[0])) {
            return unit[0];
        }
    }
    return 0U;
}
