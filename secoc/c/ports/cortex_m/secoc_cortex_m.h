/*
 * The port for a bare-metal Cortex-M: time from SysTick, AES from Mbed TLS, and the store in on-chip flash.
 *
 * Flash and CAN controllers differ from chip to chip, so the board supplies the two functions below, and the
 * program sets `port.transmit`. Compile it with SECOC_MBEDTLS.
 */
#ifndef SECOC_CORTEX_M_H
#define SECOC_CORTEX_M_H

#include "secoc_aes.h"
#include "secoc_node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Both return when the flash has finished, and false if it has failed. Erased flash reads as ones. */
bool secoc_board_erase(const uint32_t *start, uint32_t bytes);
bool secoc_board_program(const uint32_t *start, const uint32_t *words, uint32_t count);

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
    void *program; /* yours */
} secoc_cortex_m;

/* Start SysTick and the node. It fails with SECOC_PORT_FAILED if this start cannot be counted. */
secoc_result secoc_cortex_m_start(secoc_cortex_m *ecu);

/* Call it from SysTick's handler with 1. SysTick stops in deep sleep, so call it again with the time slept.
 */
void secoc_cortex_m_tick(uint32_t milliseconds);

/* Raise the number in flash, and return it. Returns 0 if the flash has failed. */
uint32_t secoc_count_start(const secoc_flash_pair *starts);

#ifdef __cplusplus
}
#endif

#endif
