/* For every size up to a frame's: copying by words stays inside both places, and misses no byte. */
#include <assert.h>
#include <stdlib.h>

#include "frames.h"

uint8_t nondet_length(void);

int main(void)
{
    uint32_t size = nondet_length();
    uint32_t at = nondet_length();
    __CPROVER_assume(size <= SECOC_FD_BYTES);
    uint8_t *to = malloc(size);
    const uint8_t *from = malloc(size);
    __CPROVER_assume((to != NULL) && (from != NULL));
    secoc_copy(to, from, size);
    assert((at >= size) || (to[at] == from[at]));
    return 0;
}
