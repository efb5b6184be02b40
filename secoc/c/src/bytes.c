/* Bytes, bits and numbers, with no C library and on any byte order. */
#include "frames.h"

/* The writes are volatile, so that no compiler leaves a key in place. */
void secoc_wipe(void *memory, size_t size)
{
    volatile uint8_t *bytes = memory;
    for (size_t at = 0U; at < size; at++) {
        bytes[at] = 0U;
    }
}

void secoc_copy(uint8_t *to, const uint8_t *from, uint32_t size)
{
    if (size != 0U) { /* at -Os, a loop that tests at its end is quicker */
        uint32_t at = 0U;
        do {
            to[at] = from[at];
            at++;
        } while (at != size);
    }
}

/* The bits around the target keep their values. It is small, and not quick. */
void secoc_copy_bits(uint8_t *to, uint32_t to_bit, const uint8_t *from, uint32_t from_bit, uint32_t bits)
{
    for (uint32_t at = 0U; at < bits; at++) {
        uint32_t source = from_bit + at;
        uint32_t target = to_bit + at;
        uint32_t mask = 0x80U >> (target % 8U);
        uint32_t bit = ((uint32_t)from[source / 8U] << (source % 8U)) >> (target % 8U);
        to[target / 8U] = (uint8_t)((to[target / 8U] & ~mask) | (bit & mask));
    }
}

/* It takes the same time wherever they differ, since no compiler may skip a volatile read. */
bool secoc_equal(const volatile uint8_t *one, const volatile uint8_t *other, uint32_t size)
{
    uint32_t difference = 0U;
    for (uint32_t at = 0U; at < size; at++) {
        difference |= (uint32_t)one[at] ^ other[at];
    }
    return difference == 0U;
}

uint32_t secoc_read(const uint8_t *bytes, uint32_t size)
{
    uint32_t number = 0U;
    for (uint32_t at = 0U; at < size; at++) {
        number = (number << 8U) | bytes[at];
    }
    return number;
}

void secoc_write(uint8_t *bytes, uint32_t size, uint32_t number)
{
    uint32_t rest = number;
    for (uint32_t end = size; end > 0U; end--) {
        bytes[end - 1U] = (uint8_t)rest;
        rest >>= 8U;
    }
}

/* The shortest frame that holds so many bytes. CAN FD has 0 to 8, 12, 16, 20, 24, 32, 48 and 64. */
uint32_t secoc_padded(uint32_t length)
{
    if ((length <= SECOC_CLASSIC_BYTES) || (length > SECOC_FD_BYTES)) {
        return length;
    }
    uint32_t spare = (length <= 24U) ? 3U : 15U;
    return (length + spare) & ~spare;
}
