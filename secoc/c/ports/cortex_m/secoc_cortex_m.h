/*
 * The port for a bare-metal Cortex-M: time from SysTick, AES from Mbed TLS, and the store in on-chip flash.
 *
 * Flash and CAN controllers differ from chip to chip, so the board supplies the functions below, and the
 * program sets `port.transmit`. Compile it with SECOC_MBEDTLS or SECOC_PSA.
 */
#ifndef SECOC_CORTEX_M_H
#define SECOC_CORTEX_M_H

#include "secoc_aes.h"
#include "secoc_node.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * These return false if the flash has failed. Erased flash reads as ones. Words are written 8 or 16 at a
 * time, each only once after an erase, and stay as they are until the write is over.
 */
bool secoc_board_erase(const uint32_t *start, uint32_t bytes);
bool secoc_board_program(const uint32_t *start, const uint32_t *words, uint32_t count);

/* A board whose flash has ECC must supply this, catch the fault that a torn word raises, and return false. */
bool secoc_board_read(const uint32_t *start, uint32_t *words, uint32_t count);

/* A board that supplies this only begins its erases and writes, and so never holds up the node's task. */
bool secoc_board_is_busy(void);

/* Two equal parts of flash, one after the other, each made of whole sectors. */
typedef struct {
    const uint32_t *start;
    uint32_t part_bytes;
} secoc_flash_pair;

/* It starts as zeros. It is also the context that every callback is given. */
typedef struct {
    secoc_aes aes;
    secoc_port port; /* set `transmit` and `deliver`, and `random` if the chip has a TRNG */
    secoc_memory memory;
    secoc_flash_pair store;  /* where the image of `secoc keys export` lies */
    secoc_flash_pair starts; /* only with no TRNG: where the starts are counted; erased at the factory */
    uint32_t cpu_hz;
    void *program;             /* yours */
    secoc_flash_pair counters; /* only with SECOC_WITH_COUNTERS; erased at the factory */
    uint32_t row[SECOC_ROW_BYTES / sizeof(uint32_t)];
} secoc_cortex_m;

/* Start SysTick and the node. It fails with SECOC_PORT_FAILED if this start cannot be counted. */
secoc_result secoc_cortex_m_start(secoc_cortex_m *ecu);

/* Call it from SysTick's handler with 1. SysTick stops in deep sleep, so call it again with the time slept.
 */
void secoc_cortex_m_tick(uint32_t milliseconds);

/* Raise the number in flash, and return it, or 0 if the flash has failed. It waits, and may erase a part. */
uint32_t secoc_count_start(const secoc_flash_pair *starts);

#ifdef __cplusplus
}
#endif

#endif
