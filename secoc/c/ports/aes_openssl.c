#include "secoc_aes.h"

static bool make_schedule(secoc_aes *aes)
{
    aes->schedule = EVP_CIPHER_CTX_new();
    if ((aes->schedule != NULL) &&
        (EVP_CipherInit_ex(aes->schedule, EVP_aes_128_ecb(), NULL, NULL, NULL, 1) == 1)) {
        return true;
    }
    EVP_CIPHER_CTX_free(aes->schedule);
    aes->schedule = NULL;
    return false;
}

bool secoc_aes_use_key(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    secoc_aes *aes = context;
    aes->has_key = false;
    if (handle == SECOC_KEY_NONE) {
        EVP_CIPHER_CTX_free(aes->schedule); /* which wipes it */
        aes->schedule = NULL;
        return true;
    }
    aes->has_key = (value != NULL) && ((aes->schedule != NULL) || make_schedule(aes)) &&
                   (EVP_CipherInit_ex(aes->schedule, NULL, NULL, value, NULL, decrypt ? 0 : 1) == 1) &&
                   (EVP_CIPHER_CTX_set_padding(aes->schedule, 0) == 1);
    return aes->has_key;
}

bool secoc_aes_cipher(void *context, uint8_t *block)
{
    secoc_aes *aes = context;
    int size = 0;
    return aes->has_key &&
           (EVP_CipherUpdate(aes->schedule, block, &size, block, (int)SECOC_BLOCK_BYTES) == 1) &&
           (size == (int)SECOC_BLOCK_BYTES);
}
