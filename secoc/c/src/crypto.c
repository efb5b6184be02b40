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

/* Multiply by x in CMAC's field, with no branch on the secret. */
static void doubled(uint8_t *to, const uint8_t *from)
{
    uint32_t carry = ((uint32_t)from[0] >> 7U) * 0x87U;
    for (uint32_t end = SECOC_BLOCK_BYTES; end > 0U; end--) {
        uint32_t byte = from[end - 1U];
        to[end - 1U] = (uint8_t)((byte << 1U) ^ carry);
        carry = byte >> 7U;
    }
}

void secoc_use_key(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    if (!crypto->port->use_key(crypto->port->context, handle, value, decrypt)) {
        crypto->failed = true;
    }
}

uint8_t *secoc_cipher(secoc_crypto *crypto)
{
    uint8_t *block = (uint8_t *)crypto->block;
    if (crypto->failed || !crypto->port->cipher(crypto->port->context, block)) {
        crypto->failed = true;
    }
    return block;
}

/* It leaves the subkeys in `scratch`. */
void secoc_mac_begin(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value)
{
    uint8_t *whole = (uint8_t *)crypto->scratch.subkeys[0];
    secoc_use_key(crypto, handle, value, false);
    clear_block(crypto);
    doubled(whole, secoc_cipher(crypto));
    doubled((uint8_t *)crypto->scratch.subkeys[1], whole);
    clear_block(crypto);
    crypto->key = &crypto->scratch;
}

/* With a key whose subkeys are known, which saves one block. */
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
            (void)secoc_cipher(crypto);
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
    const uint32_t *subkey = crypto->key->subkeys[0];
    if (crypto->filled < SECOC_BLOCK_BYTES) {
        ((uint8_t *)crypto->block)[crypto->filled] ^= 0x80U;
        subkey = crypto->key->subkeys[1];
    }
    crypto->block[0] ^= subkey[0];
    crypto->block[1] ^= subkey[1];
    crypto->block[2] ^= subkey[2];
    crypto->block[3] ^= subkey[3];
    return secoc_cipher(crypto);
}

/* Add the context with `secoc_mac_add` before the end. */
void secoc_derive_begin(secoc_crypto *crypto, secoc_key_handle handle, const uint8_t *value,
                        const char *label)
{
    secoc_mac_begin(crypto, handle, value);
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

/* It leaves the key in `scratch`. A wrong wrapping counts as a failure. */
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
        (void)secoc_cipher(crypto);
        secoc_copy(half, &block[HALF_BYTES], HALF_BYTES);
    }
    if (!secoc_equal(block, check, HALF_BYTES)) {
        crypto->failed = true;
    }
    return key;
}
