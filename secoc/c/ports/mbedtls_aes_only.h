/* The MBEDTLS_CONFIG_FILE for a build that takes only AES from Mbed TLS, with its tables in flash. */
#define MBEDTLS_AES_C
#define MBEDTLS_AES_ROM_TABLES
#define MBEDTLS_AES_FEWER_TABLES
