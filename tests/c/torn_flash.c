/* A board's flash functions over RAM. In one planned operation only some bits change, and it fails. */
#include "secoc_cortex_m.h"

static uint32_t operations_left;
static uint32_t torn_bits;

/* `operation` counts from 1; 0 plans no cut. */
void plan_cut(uint32_t operation, uint32_t bits)
{
    operations_left = operation;
    torn_bits = bits;
}

static bool is_cut(void)
{
    return (operations_left != 0U) && (--operations_left == 0U);
}

bool secoc_board_erase(const uint32_t *start, uint32_t bytes)
{
    bool cut = is_cut();
    for (uint32_t at = 0U; at < (bytes / sizeof(uint32_t)); at++) {
        ((uint32_t *)(uintptr_t)start)[at] |= cut ? torn_bits : UINT32_MAX;
    }
    return !cut;
}

bool secoc_board_program(const uint32_t *start, const uint32_t *words, uint32_t count)
{
    bool cut = is_cut();
    for (uint32_t at = 0U; at < count; at++) {
        ((uint32_t *)(uintptr_t)start)[at] &= words[at] | (cut ? ~torn_bits : 0U);
    }
    return !cut;
}
