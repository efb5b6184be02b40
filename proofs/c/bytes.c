/* For every size up to a frame's: copying by words stays inside both places, and misses no byte. */
#include <assert.h>

#include "frames.h"

/* One size after another, which CBMC solves in seconds where an unknown size takes it minutes. */
int main(void)
{
    for (uint32_t size = 0U; size <= SECOC_FD_BYTES; size++) {
        uint8_t *to = __CPROVER_allocate(size, 0);
        const uint8_t *from = __CPROVER_allocate(size, 0);
        secoc_copy(to, from, size);
        for (uint32_t at = 0U; at < size; at++) {
            assert(to[at] == from[at]);
        }
    }
    return 0;
}
