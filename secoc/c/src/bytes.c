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

/* By words, of which the last may overlap the one before. The two places are apart, or the same. */
void secoc_copy(uint8_t *to, const uint8_t *from, uint32_t size)
{
    uint32_t left = size;
    if (size < 4U) {
        while (left != 0U) {
            left--;
            to[left] = from[left];
        }
        return;
    }
    while (left > 4U) {
        left -= 4U;
        secoc_store_little(&to[left], secoc_load_little(&from[left]));
    }
    secoc_store_little(to, secoc_load_little(from));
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

/* It takes the same time wherever they differ, since no compiler may skip a volatile write. */
bool secoc_equal(const uint8_t *one, const uint8_t *other, uint32_t size)
{
    volatile uint32_t difference = 0U;
    uint32_t left = size;
    while (left >= 4U) {
        left -= 4U;
        difference |= secoc_load_little(&one[left]) ^ secoc_load_little(&other[left]);
    }
    while (left != 0U) {
        left--;
        difference |= (uint32_t)one[left] ^ other[left];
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

/* On a 32-bit CPU, a call is shorter than the shift itself. */
uint64_t secoc_shift_left(uint64_t number, uint32_t bits)
{
    return number << bits;
}

uint64_t secoc_shift_right(uint64_t number, uint32_t bits)
{
    return number >> bits;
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
