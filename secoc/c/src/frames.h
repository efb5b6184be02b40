/* The frame layer: bytes, AES modes, the secured PDU and its freshness. It knows nothing of a node. */
#ifndef SECOC_FRAMES_H
#define SECOC_FRAMES_H

#include "secoc_tables.h"
#include "timings.h"

#define SECOC_WRAPPED_BYTES 24U
#define SECOC_CLASSIC_BYTES 8U
#define SECOC_FD_BYTES 64U

/* For what every frame passes through, and which a compiler would keep apart at -Os. */
#ifdef __GNUC__
#define SECOC_QUICK static inline __attribute__((always_inline))
#else
#define SECOC_QUICK static inline
#endif

SECOC_QUICK uint32_t secoc_min(uint32_t one, uint32_t other)
{
    return (one < other) ? one : other;
}

SECOC_QUICK uint32_t secoc_max(uint32_t one, uint32_t other)
{
    return (one > other) ? one : other;
}

/* The difference, or 0 if it would be negative. */
SECOC_QUICK uint32_t secoc_less(uint32_t number, uint32_t amount)
{
    return number - secoc_min(number, amount);
}

/* Words at any address. Compilers make one access of each where the CPU allows it. */
SECOC_QUICK uint32_t secoc_load_big(const uint8_t *bytes)
{
    return ((uint32_t)bytes[0] << 24U) | ((uint32_t)bytes[1] << 16U) | ((uint32_t)bytes[2] << 8U) | bytes[3];
}

SECOC_QUICK uint32_t secoc_load_little(const uint8_t *bytes)
{
    return ((uint32_t)bytes[3] << 24U) | ((uint32_t)bytes[2] << 16U) | ((uint32_t)bytes[1] << 8U) | bytes[0];
}

SECOC_QUICK void secoc_store_little(uint8_t *bytes, uint32_t word)
{
#if defined(__GNUC__) && (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) && !defined(__CPROVER__)
    (void)__builtin_memcpy(bytes, &word, sizeof word);
#else
    bytes[0] = (uint8_t)word;
    bytes[1] = (uint8_t)(word >> 8U);
    bytes[2] = (uint8_t)(word >> 16U);
    bytes[3] = (uint8_t)(word >> 24U);
#endif
}

SECOC_QUICK void secoc_store_big(uint8_t *bytes, uint32_t word)
{
    secoc_store_little(bytes,
                       (word << 24U) | ((word & 0xFF00U) << 8U) | ((word >> 8U) & 0xFF00U) | (word >> 24U));
}

/* bytes.c. Numbers are big-endian, and bits are counted from the first byte's highest. */
void secoc_copy(uint8_t *to, const uint8_t *from, uint32_t size);
void secoc_copy_bits(uint8_t *to, uint32_t to_bit, const uint8_t *from, uint32_t from_bit, uint32_t bits);
bool secoc_equal(const uint8_t *one, const uint8_t *other, uint32_t size);
uint32_t secoc_read(const uint8_t *bytes, uint32_t size);
void secoc_write(uint8_t *bytes, uint32_t size, uint32_t number);
uint32_t secoc_padded(uint32_t length);
uint64_t secoc_shift_left(uint64_t number, uint32_t bits);
uint64_t secoc_shift_right(uint64_t number, uint32_t bits);

/* crypto.c. A failure of the port sets `failed`, and whoever uses a result must look at that. */
#define SECOC_LOAD_COST 2U /* of a key, in AES blocks */
#define SECOC_INPUT_START 2U

SECOC_QUICK void secoc_add_block(uint32_t *to, const uint32_t *from)
{
    to[0] ^= from[0];
    to[1] ^= from[1];
    to[2] ^= from[2];
    to[3] ^= from[3];
}

/* CMAC's padding, for a whole block. What lies past the last block is not used. */
SECOC_QUICK void secoc_pad(uint8_t *end)
{
    secoc_store_little(end, 0x80U);
    secoc_store_little(&end[4], 0U);
    secoc_store_little(&end[8], 0U);
    secoc_store_little(&end[12], 0U);
}

/* CMAC in place over blocks that are padded already. The MAC is left in the last. */
SECOC_QUICK bool secoc_chain(const secoc_port *port, const secoc_key *key, const uint32_t *subkey,
                             uint32_t *first, uint32_t *last)
{
    uint32_t *block = first;
    secoc_add_block(last, subkey);
    if (port->use_key(port->context, SECOC_KEY_SESSION, (const uint8_t *)key->value, false)) {
        while (port->cipher(port->context, (uint8_t *)block)) {
            if (block == last) {
                return true;
            }
            secoc_add_block(&block[SECOC_BLOCK_WORDS], block);
            block = &block[SECOC_BLOCK_WORDS];
        }
    }
    return false;
}

void secoc_use_key(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value, bool decrypt);
void secoc_make_key(secoc_crypto *crypto, secoc_key *key, const uint8_t *value, bool padded);
uint8_t *secoc_cmac(secoc_crypto *crypto, const secoc_key *key, uint32_t size);
void secoc_mac_begin(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value);
void secoc_mac_begin_with(secoc_crypto *crypto, const secoc_key *key);
void secoc_mac_add(secoc_crypto *crypto, const uint8_t *data, uint32_t size);
void secoc_mac_add_number(secoc_crypto *crypto, uint32_t size, uint32_t number);
const uint8_t *secoc_mac_end(secoc_crypto *crypto);
void secoc_derive_begin(secoc_crypto *crypto, const char *label);
const uint8_t *secoc_derive_end(secoc_crypto *crypto);
const uint8_t *secoc_unwrap(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value,
                            const uint8_t *wrapped);

/* freshness.c */
#define SECOC_CANDIDATES 2U
#define SECOC_STEP 4U          /* of a freshness value, whose low two bits repeat the period's */
#define SECOC_OVERTAKEN_BY 32U /* frames; one that comes later still is not told from a forgery */

/* What a receiver knows as a PDU comes in. */
typedef struct {
    secoc_freshness last; /* that it has accepted */
    uint32_t period;
    uint32_t floor;
    uint32_t sent; /* the low bits that the PDU carries */
    uint32_t sent_mask;
} secoc_window;

bool secoc_freshness_next(secoc_freshness *last, uint32_t period);
uint32_t secoc_freshness_candidates(const secoc_window *window, secoc_freshness *candidates);
uint32_t secoc_freshness_late(const secoc_window *window, secoc_freshness *values);
bool secoc_freshness_overtaken(const secoc_window *window, secoc_freshness before, secoc_freshness *value);

/* pdu.c */
typedef struct {
    const secoc_layout *layout;
    const uint8_t *payload;
    const uint8_t *trailer;
    uint32_t length; /* of the payload */
    uint32_t id;
    uint32_t data_id;
} secoc_pdu;

/* Whether its MAC input always leaves the last block short. */
static inline bool secoc_is_padded(const secoc_layout *layout)
{
    uint32_t area = secoc_min(layout->area_length, (uint32_t)layout->length - layout->area_offset);
    uint32_t size = (layout->addressed ? 3U : 2U) + area + ((layout->full_bits + 7U) / 8U);
    return !layout->dynamic && ((size % SECOC_BLOCK_BYTES) != 0U);
}

uint32_t secoc_sent_bits(const secoc_pdu *pdu);
uint32_t secoc_sent_mask(const secoc_layout *layout);
bool secoc_pdu_split(secoc_pdu *pdu, const secoc_frame *frame, uint32_t trailer_bytes, uint32_t frame_bytes);
void secoc_pdu_read_freshness(const secoc_pdu *pdu, secoc_window *window);
void secoc_pdu_seal(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                    const secoc_freshness *freshness, uint8_t *trailer);
bool secoc_pdu_linked(const secoc_pdu *pdu);
bool secoc_pdu_opens(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                     const secoc_freshness *freshness);
bool secoc_pdu_search(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                      const secoc_window *window, secoc_freshness *value);

#define SECOC_COMPANION_TRIES 4U /* against how many payloads a trailer is tried */

#endif
