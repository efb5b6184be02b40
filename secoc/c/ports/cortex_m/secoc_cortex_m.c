#include "secoc_cortex_m.h"

#include <string.h>

#define SYSTICK ((volatile uint32_t *)0xE000E010U)
#define SYSTICK_CONTROL 0U
#define SYSTICK_RELOAD 1U
#define SYSTICK_CURRENT 2U
#define SYSTICK_INTERRUPTS_ON_THE_CPU_CLOCK 7U

static volatile uint32_t uptime_ms;

void secoc_cortex_m_tick(uint32_t milliseconds)
{
    uptime_ms += milliseconds;
}

static uint32_t now_ms(void *context)
{
    (void)context;
    return uptime_ms;
}

static const uint32_t *place(const secoc_cortex_m *ecu, uint32_t bank, uint32_t offset)
{
    return &ecu->store.start[((bank * ecu->store.part_bytes) + offset) / sizeof(uint32_t)];
}

static bool erase(void *context, uint32_t bank)
{
    const secoc_cortex_m *ecu = context;
    return secoc_board_erase(place(ecu, bank, 0U), ecu->store.part_bytes);
}

static bool write_row(void *context, uint32_t bank, uint32_t offset, const uint8_t *row)
{
    uint32_t words[SECOC_ROW_BYTES / sizeof(uint32_t)];
    (void)memcpy(words, row, sizeof words);
    bool written = secoc_board_program(place(context, bank, offset), words, sizeof words / sizeof words[0]);
    secoc_wipe(words, sizeof words);
    return written;
}

secoc_result secoc_cortex_m_start(secoc_cortex_m *ecu)
{
    secoc_port *port = &ecu->port;
    SYSTICK[SYSTICK_RELOAD] = (ecu->cpu_hz / 1000U) - 1U;
    SYSTICK[SYSTICK_CURRENT] = 0U;
    SYSTICK[SYSTICK_CONTROL] = SYSTICK_INTERRUPTS_ON_THE_CPU_CLOCK;
    port->context = ecu;
    port->use_key = secoc_aes_use_key;
    port->cipher = secoc_aes_cipher;
    port->now_ms = now_ms;
    port->erase = erase;
    port->write = write_row;
    port->banks[0] = (const uint8_t *)place(ecu, 0U, 0U);
    port->banks[1] = (const uint8_t *)place(ecu, 1U, 0U);
    port->starts = (port->random == NULL) ? secoc_count_start(&ecu->starts) : 0U;
    port->bank_bytes = ecu->store.part_bytes;
    return secoc_start(&ecu->memory, port);
}
