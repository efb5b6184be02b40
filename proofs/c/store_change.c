/* For every list of keys of up to 64 bytes: checking it stays inside it, and so does using a sound one. */
#include <assert.h>
#include <stdlib.h>

#include "storage.h"

uint8_t nondet_length(void);

int main(void)
{
    uint32_t size = nondet_length();
    const uint8_t *entries = malloc(size);
    __CPROVER_assume((entries != NULL) && (size <= 64U));
    if (secoc_entries_are_sound(entries, size) && (size != 0U)) {
        uint32_t at = SECOC_SUBJECT_BYTES + 1U;
        assert(entries[SECOC_SUBJECT_BYTES] <= SECOC_KEYS_IN_ROW);
        for (uint32_t left = entries[SECOC_SUBJECT_BYTES]; left > 0U; left--) {
            uint32_t length = entries[at + SECOC_KEY_ID_BYTES];
            at += SECOC_KEY_ID_BYTES + 1U + length;
            assert(((length == 0U) || (length == SECOC_WRAPPED_BYTES)) && (at <= size));
        }
    }
    return 0;
}
