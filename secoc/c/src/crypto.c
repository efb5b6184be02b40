/* CMAC (RFC 4493), the KDF (SP 800-108) and key unwrap (RFC 3394), over the port's AES. */
#include "frames.h"

#define LABEL_BYTES 11U /* every label has ten letters, and the KDF's separator ends it */
#define HALF_BYTES 8U
#define UNWRAP_STEPS 12U

static void clear_block(secoc_crypto *crypto)
{
    crypto->block[0] = 0U;
    crypto->block[1] = 0U;
    crypto->block[2] = 0U;
    crypto->block[3] = 0U;
    crypto->filled = 0U;
}

/* Multiply by x in CMAC's field, with no branch on the secret. `to` may be `from`. */
static void doubled(uint32_t *to, const uint32_t *from)
{
    uint32_t carry = ((uint32_t)(*(const uint8_t *)from) >> 7U) * 0x87U;
    for (uint32_t end = SECOC_BLOCK_WORDS; end > 0U; end--) {
        uint32_t word = secoc_load_big((const uint8_t *)&from[end - 1U]);
        secoc_store_big((uint8_t *)&to[end - 1U], (word << 1U) ^ carry);
        carry = word >> 31U;
    }
}

/* The second subkey is made in `room` if the key has only the first. */
static const uint32_t *subkey_for(const secoc_key *key, bool padded, uint32_t *room)
{
    if (padded && (key->kind == (uint8_t)SECOC_FIRST_SUBKEY)) {
        doubled(room, key->subkey);
        return room;
    }
    return key->subkey;
}

void secoc_use_key(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    crypto->spent += SECOC_LOAD_COST;
    if (!crypto->port->use_key(crypto->port->context, handle, value, decrypt)) {
        crypto->failed = true;
    }
}

static uint8_t *cipher(secoc_crypto *crypto)
{
    uint8_t *block = (uint8_t *)crypto->block;
    crypto->spent++;
    if (crypto->failed || !crypto->port->cipher(crypto->port->context, block)) {
        crypto->failed = true;
    }
    return block;
}

/* It leaves the first subkey in `scratch`. */
void secoc_mac_begin(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value)
{
    secoc_use_key(crypto, handle, value, false);
    clear_block(crypto);
    (void)cipher(crypto);
    doubled(crypto->scratch.subkey, crypto->block);
    clear_block(crypto);
    crypto->scratch.kind = (uint8_t)SECOC_FIRST_SUBKEY;
    crypto->key = &crypto->scratch;
}

/* Keep a value with its subkey, which saves one block in each MAC. The key may be `scratch`. */
void secoc_make_key(secoc_crypto *crypto, secoc_key *key, const uint8_t *value, bool padded)
{
    secoc_mac_begin(crypto, SECOC_KEY_SESSION, value);
    secoc_copy((uint8_t *)key->value, value, SECOC_BLOCK_BYTES);
    secoc_copy((uint8_t *)key->subkey, (const uint8_t *)subkey_for(&crypto->scratch, padded, crypto->block),
               SECOC_BLOCK_BYTES);
    key->kind = padded ? (uint8_t)SECOC_SECOND_SUBKEY : (uint8_t)SECOC_FIRST_SUBKEY;
}

/* The CMAC of `size` bytes, at least one, in `input`. It lies in the place of their last block. */
uint8_t *secoc_cmac(secoc_crypto *crypto, const secoc_key *key, uint32_t size)
{
    const secoc_port *port = crypto->port;
    uint32_t *block = &crypto->input[SECOC_INPUT_START];
    uint32_t blocks_before = (size - 1U) / SECOC_BLOCK_BYTES;
    uint32_t *last = &block[blocks_before * SECOC_BLOCK_WORDS];
    crypto->spent += SECOC_LOAD_COST + 1U + blocks_before;
    if (SECOC_WITH_STATIC && (key->kind == (uint8_t)SECOC_IN_CHIP)) {
        if (!port->mac(port->context, key->number, (const uint8_t *)block, size, (uint8_t *)crypto->block)) {
            crypto->failed = true;
        }
        secoc_copy((uint8_t *)last, (const uint8_t *)crypto->block, SECOC_BLOCK_BYTES);
        return (uint8_t *)last;
    }
    secoc_pad(&((uint8_t *)block)[size]);
    if (!secoc_chain(port, key, subkey_for(key, (size % SECOC_BLOCK_BYTES) != 0U, crypto->block), block,
                     last)) {
        crypto->failed = true;
    }
    return (uint8_t *)last;
}

/* Begin a MAC of many parts. */
void secoc_mac_begin_with(secoc_crypto *crypto, const secoc_key *key)
{
    crypto->key = key;
    clear_block(crypto);
    secoc_use_key(crypto, SECOC_KEY_SESSION, (const uint8_t *)key->value, false);
}

void secoc_mac_add(secoc_crypto *crypto, const uint8_t *data, uint32_t size)
{
    uint8_t *block = (uint8_t *)crypto->block;
    const uint8_t *from = data;
    uint32_t left = size;
    while (left != 0U) {
        if (crypto->filled == SECOC_BLOCK_BYTES) {
            (void)cipher(crypto);
            crypto->filled = 0U;
        }
        uint8_t *to = &block[crypto->filled];
        uint32_t step = secoc_min(left, SECOC_BLOCK_BYTES - crypto->filled);
        const uint8_t *stop = &from[step];
        crypto->filled += step;
        left -= step;
        do {
            *to ^= *from;
            to++;
            from++;
        } while (from != stop);
    }
}

void secoc_mac_add_number(secoc_crypto *crypto, uint32_t size, uint32_t number)
{
    uint8_t bytes[4];
    secoc_write(bytes, size, number);
    secoc_mac_add(crypto, bytes, size);
}

const uint8_t *secoc_mac_end(secoc_crypto *crypto)
{
    bool padded = crypto->filled < SECOC_BLOCK_BYTES;
    if (padded) {
        ((uint8_t *)crypto->block)[crypto->filled] ^= 0x80U;
    }
    secoc_add_block(crypto->block, subkey_for(crypto->key, padded, crypto->input));
    return cipher(crypto);
}

/* Under the key with which a MAC has just been begun. Add the context with `secoc_mac_add` before the end. */
void secoc_derive_begin(secoc_crypto *crypto, const char *label)
{
    secoc_mac_add_number(crypto, 4U, 1U);
    secoc_mac_add(crypto, (const uint8_t *)label, LABEL_BYTES);
}

/* It leaves the new key in `scratch`. */
const uint8_t *secoc_derive_end(secoc_crypto *crypto)
{
    uint8_t *key = (uint8_t *)crypto->scratch.value;
    secoc_mac_add_number(crypto, 4U, 8U * SECOC_BLOCK_BYTES);
    secoc_copy(key, secoc_mac_end(crypto), SECOC_BLOCK_BYTES);
    return key;
}

/* It leaves the key in `scratch`. Returns NULL if the wrapping is wrong, or AES has failed. */
const uint8_t *secoc_unwrap(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value,
                            const uint8_t *wrapped)
{
    static const uint8_t check[HALF_BYTES] = {0xA6U, 0xA6U, 0xA6U, 0xA6U, 0xA6U, 0xA6U, 0xA6U, 0xA6U};
    uint8_t *block = (uint8_t *)crypto->block;
    uint8_t *key = (uint8_t *)crypto->scratch.value;
    secoc_use_key(crypto, handle, value, true);
    secoc_copy(block, wrapped, HALF_BYTES);
    secoc_copy(key, &wrapped[HALF_BYTES], SECOC_BLOCK_BYTES);
    for (uint8_t step = UNWRAP_STEPS; step > 0U; step--) {
        uint8_t *half = ((step % 2U) == 0U) ? &key[HALF_BYTES] : key;
        block[HALF_BYTES - 1U] ^= step;
        secoc_copy(&block[HALF_BYTES], half, HALF_BYTES);
        (void)cipher(crypto);
        secoc_copy(half, &block[HALF_BYTES], HALF_BYTES);
    }
    return (secoc_equal(block, check, HALF_BYTES) && !crypto->failed) ? key : NULL;
}
