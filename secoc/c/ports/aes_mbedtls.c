#include "secoc_aes.h"

#define KEY_BITS 128U

bool secoc_aes_use_key(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    secoc_aes *aes = context;
    aes->has_key = false;
    if (handle == SECOC_KEY_NONE) {
        mbedtls_aes_free(&aes->schedule); /* which wipes it */
        mbedtls_aes_init(&aes->schedule);
        return true;
    }
    if (value != NULL) {
        int error = decrypt ? mbedtls_aes_setkey_dec(&aes->schedule, value, KEY_BITS)
                            : mbedtls_aes_setkey_enc(&aes->schedule, value, KEY_BITS);
        aes->has_key = error == 0;
        aes->decrypts = decrypt;
    }
    return aes->has_key;
}

bool secoc_aes_cipher(void *context, uint8_t *block)
{
    secoc_aes *aes = context;
    int mode = aes->decrypts ? MBEDTLS_AES_DECRYPT : MBEDTLS_AES_ENCRYPT;
    return aes->has_key && (mbedtls_aes_crypt_ecb(&aes->schedule, mode, block, block) == 0);
}
