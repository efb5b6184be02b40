/* The frame layer: bytes, AES modes, the secured PDU and its freshness. It knows nothing of a node. */
#ifndef SECOC_FRAMES_H
#define SECOC_FRAMES_H

#include "secoc_tables.h"
#include "timings.h"

#define SECOC_WRAPPED_BYTES 24U
#define SECOC_CLASSIC_BYTES 8U
#define SECOC_FD_BYTES 64U

static inline uint32_t secoc_min(uint32_t one, uint32_t other)
{
    return (one < other) ? one : other;
}

static inline uint32_t secoc_max(uint32_t one, uint32_t other)
{
    return (one > other) ? one : other;
}

/* The difference, or 0 if it would be negative. */
static inline uint32_t secoc_less(uint32_t number, uint32_t amount)
{
    return number - secoc_min(number, amount);
}

/* bytes.c. Numbers are big-endian, and bits are counted from the first byte's highest. */
void secoc_copy(uint8_t *to, const uint8_t *from, uint32_t size);
void secoc_copy_bits(uint8_t *to, uint32_t to_bit, const uint8_t *from, uint32_t from_bit, uint32_t bits);
bool secoc_equal(const volatile uint8_t *one, const volatile uint8_t *other, uint32_t size);
uint32_t secoc_read(const uint8_t *bytes, uint32_t size);
void secoc_write(uint8_t *bytes, uint32_t size, uint32_t number);
uint32_t secoc_padded(uint32_t length);

/* crypto.c. A failure of the port sets `failed`, and whoever uses a result must look at that. */
void secoc_use_key(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value, bool decrypt);
uint8_t *secoc_cipher(secoc_crypto *crypto);
void secoc_mac_begin(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value);
void secoc_mac_begin_with(secoc_crypto *crypto, const secoc_key *key);
void secoc_mac_add(secoc_crypto *crypto, const uint8_t *data, uint32_t size);
void secoc_mac_add_number(secoc_crypto *crypto, uint32_t size, uint32_t number);
const uint8_t *secoc_mac_end(secoc_crypto *crypto);
void secoc_derive_begin(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value,
                        const char *label);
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
} secoc_pdu;

bool secoc_pdu_split(secoc_pdu *pdu, const secoc_frame *frame, uint32_t trailer_bytes, uint32_t frame_bytes);
void secoc_pdu_read_freshness(const secoc_pdu *pdu, secoc_window *window);
void secoc_pdu_seal(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_freshness *freshness,
                    uint8_t *trailer);
bool secoc_pdu_linked(const secoc_pdu *pdu);
bool secoc_pdu_opens(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                     const secoc_freshness *freshness);
bool secoc_pdu_search(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                      const secoc_window *window, secoc_freshness *value);

#define SECOC_COMPANION_TRIES 4U /* against how many payloads a trailer is tried */

#endif
