/* For the other proofs: the library's bytes.c, with only as much of `secoc_copy` as bytes.c here has shown.
 */
#include <assert.h>

#define secoc_copy secoc_proved_copy
#include "../../secoc/c/src/bytes.c"
#undef secoc_copy

void secoc_copy(uint8_t *to, const uint8_t *from, uint32_t size)
{
    assert((size == 0U) ||
           ((size <= SECOC_FD_BYTES) && __CPROVER_w_ok(to, size) && __CPROVER_r_ok(from, size)));
    __CPROVER_havoc_slice(to, size);
}
