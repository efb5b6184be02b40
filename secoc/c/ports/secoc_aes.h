/*
 * AES for a port's `use_key` and `cipher`. It is OpenSSL's; with SECOC_MBEDTLS that of Mbed TLS 2 or 3; and
 * with SECOC_PSA that of the PSA Crypto API, as in Mbed TLS 4. Compile the aes_ file of the same name.
 */
#ifndef SECOC_AES_H
#define SECOC_AES_H

#include "secoc.h"

#ifdef SECOC_MBEDTLS
#include <mbedtls/aes.h>
#elif defined(SECOC_PSA)
#include <psa/crypto.h>
#else
#include <openssl/evp.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* It starts as zeros. */
typedef struct {
#ifdef SECOC_MBEDTLS
    mbedtls_aes_context schedule;
    bool decrypts;
#elif defined(SECOC_PSA)
    psa_cipher_operation_t schedule;
    psa_key_id_t key;
    bool decrypts;
#else
    EVP_CIPHER_CTX *schedule;
#endif
    bool has_key;
} secoc_aes;

/* The context is a `secoc_aes`, or a struct that begins with one. SECOC_KEY_NONE releases all that it holds.
 */
bool secoc_aes_use_key(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt);
bool secoc_aes_cipher(void *context, uint8_t *block);

#ifdef __cplusplus
}
#endif

#endif
