/*
 * A board's flash functions over RAM. In one planned operation only some bits change, and the power then
 * stays off. With ECC, units of 16 bytes are written whole and once, and a torn one faults when it is read.
 */
#include "secoc_cortex_m.h"

static uint32_t operations_left;
static uint32_t torn_bits;
static bool is_off;

#define UNIT_WORDS 4U

enum {
    BLANK,
    WRITTEN,
    FAULTING
};

bool has_ecc;
static uint8_t units[64];

static uint8_t *unit_at(const uint32_t *word)
{
    return &units[((uintptr_t)word / (4U * UNIT_WORDS)) % sizeof units];
}

/* `operation` counts from 1; 0 plans no cut. */
void plan_cut(uint32_t operation, uint32_t bits)
{
    operations_left = operation;
    torn_bits = bits;
    is_off = false;
}

static bool is_cut(void)
{
    is_off = (operations_left != 0U) && (--operations_left == 0U);
    return is_off;
}

bool secoc_board_read(const uint32_t *start, uint32_t *words, uint32_t count)
{
    bool is_read = true;
    for (uint32_t at = 0U; at < count; at++) {
        words[at] = start[at];
        is_read = is_read && !(has_ecc && (*unit_at(&start[at]) == FAULTING));
    }
    return is_read;
}

bool secoc_board_erase(const uint32_t *start, uint32_t bytes)
{
    if (is_off) {
        return false;
    }
    bool cut = is_cut();
    for (uint32_t at = 0U; at < (bytes / sizeof(uint32_t)); at++) {
        ((uint32_t *)(uintptr_t)start)[at] |= cut ? torn_bits : UINT32_MAX;
        *unit_at(&start[at]) = cut ? (uint8_t)((torn_bits % 2U) + WRITTEN) : (uint8_t)BLANK;
    }
    return !cut;
}

bool secoc_board_program(const uint32_t *start, const uint32_t *words, uint32_t count)
{
    if (is_off || (has_ecc && (((count % UNIT_WORDS) != 0U) || (*unit_at(start) != BLANK)))) {
        return false;
    }
    bool cut = is_cut();
    for (uint32_t at = 0U; at < count; at++) {
        *unit_at(&start[at]) = (uint8_t)((cut ? (torn_bits % 2U) : 0U) + WRITTEN);
        ((uint32_t *)(uintptr_t)start)[at] &= words[at] | (cut ? ~torn_bits : 0U);
    }
    return !cut;
}
