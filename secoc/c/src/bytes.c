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
    for (uint32_t at = 0U; at < size; at++) {
        to[at] = from[at];
    }
}

/* The bits around the target keep their values. */
void secoc_copy_bits(uint8_t *to, uint32_t to_bit, const uint8_t *from, uint32_t from_bit, uint32_t bits)
{
    uint32_t done = 0U;
    while (done < bits) {
        const uint8_t *source = &from[(from_bit + done) / 8U];
        uint8_t *target = &to[(to_bit + done) / 8U];
        uint32_t source_skip = (from_bit + done) % 8U;
        uint32_t target_skip = (to_bit + done) % 8U;
        uint32_t step = secoc_min(8U - target_skip, bits - done);
        uint32_t value = (uint32_t)source[0] << source_skip;
        if ((source_skip + step) > 8U) {
            value |= (uint32_t)source[1] >> (8U - source_skip);
        }
        uint32_t mask = ((0xFF00U >> step) & 0xFFU) >> target_skip;
        *target = (uint8_t)((*target & ~mask) | ((value >> target_skip) & mask));
        done += step;
    }
}

/* It takes the same time wherever they differ. */
bool secoc_equal(const uint8_t *one, const uint8_t *other, uint32_t size)
{
    volatile uint32_t difference = 0U;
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
