#include "secoc_aes.h"

#define KEY_BITS 128U

/* The key is volatile, and may only encrypt or only decrypt single blocks. */
static bool import_key(secoc_aes *aes, const uint8_t *value)
{
    psa_key_attributes_t attributes = psa_key_attributes_init();
    psa_set_key_type(&attributes, PSA_KEY_TYPE_AES);
    psa_set_key_bits(&attributes, KEY_BITS);
    psa_set_key_algorithm(&attributes, PSA_ALG_ECB_NO_PADDING);
    psa_set_key_usage_flags(&attributes, aes->decrypts ? PSA_KEY_USAGE_DECRYPT : PSA_KEY_USAGE_ENCRYPT);
    if ((psa_crypto_init() != PSA_SUCCESS) ||
        (psa_import_key(&attributes, value, SECOC_BLOCK_BYTES, &aes->key) != PSA_SUCCESS)) {
        return false;
    }
    psa_status_t status = aes->decrypts
                              ? psa_cipher_decrypt_setup(&aes->schedule, aes->key, PSA_ALG_ECB_NO_PADDING)
                              : psa_cipher_encrypt_setup(&aes->schedule, aes->key, PSA_ALG_ECB_NO_PADDING);
    return status == PSA_SUCCESS;
}

bool secoc_aes_use_key(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    secoc_aes *aes = context;
    (void)psa_cipher_abort(&aes->schedule);
    (void)psa_destroy_key(aes->key);
    aes->key = PSA_KEY_ID_NULL;
    aes->decrypts = decrypt;
    aes->has_key = (value != NULL) && import_key(aes, value);
    return aes->has_key || (handle == SECOC_KEY_NONE);
}

bool secoc_aes_cipher(void *context, uint8_t *block)
{
    secoc_aes *aes = context;
    size_t size = 0U;
    return aes->has_key &&
           (psa_cipher_update(&aes->schedule, block, SECOC_BLOCK_BYTES, block, SECOC_BLOCK_BYTES, &size) ==
            PSA_SUCCESS) &&
           (size == SECOC_BLOCK_BYTES);
}
