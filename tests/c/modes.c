/* CMAC, key unwrap and the KDF as single calls. Each returns whether it has written 16 bytes. */
#include "frames.h"
#include "secoc_aes.h"

static secoc_aes aes;
static const secoc_port port = {.context = &aes, .use_key = secoc_aes_use_key, .cipher = secoc_aes_cipher};

int cmac(const uint8_t *key, const uint8_t *data, uint32_t size, uint8_t *result)
{
    secoc_crypto crypto = {.port = &port};
    secoc_mac_begin(&crypto, SECOC_KEY_SESSION, key);
    secoc_mac_add(&crypto, data, size / 3U);
    secoc_mac_add(&crypto, &data[size / 3U], size - (size / 3U));
    secoc_copy(result, secoc_mac_end(&crypto), SECOC_BLOCK_BYTES);
    return !crypto.failed;
}

/* As of a PDU, which is never empty. */
int pdu_cmac(const uint8_t *key, const uint8_t *data, uint32_t size, uint8_t *result)
{
    secoc_crypto crypto = {.port = &port};
    secoc_key made;
    secoc_make_key(&crypto, &made, key, size == 40U);
    secoc_copy((uint8_t *)&crypto.input[SECOC_INPUT_START], data, size);
    secoc_copy(result, secoc_cmac(&crypto, &made, size), SECOC_BLOCK_BYTES);
    return !crypto.failed;
}

int unwrap(const uint8_t *key, const uint8_t *data, uint32_t size, uint8_t *result)
{
    secoc_crypto crypto = {.port = &port};
    const uint8_t *value = secoc_unwrap(&crypto, SECOC_KEY_SESSION, key, data);
    secoc_copy(result, value, (value != NULL) ? SECOC_BLOCK_BYTES : 0U);
    return (size == SECOC_WRAPPED_BYTES) && (value != NULL);
}

int derive(const uint8_t *key, const uint8_t *data, uint32_t size, uint8_t *result)
{
    secoc_crypto crypto = {.port = &port};
    secoc_mac_begin(&crypto, SECOC_KEY_SESSION, key);
    secoc_derive_begin(&crypto, "secoc work");
    secoc_mac_add(&crypto, data, size);
    secoc_copy(result, secoc_derive_end(&crypto), SECOC_BLOCK_BYTES);
    return !crypto.failed;
}
