#include "secoc_cortex_m.h"

#include <string.h>

#define SYSTICK ((volatile uint32_t *)0xE000E010U)
#define SYSTICK_CONTROL 0U
#define SYSTICK_RELOAD 1U
#define SYSTICK_CURRENT 2U
#define SYSTICK_INTERRUPTS_ON_THE_CPU_CLOCK 7U

#define ROW_WORDS (SECOC_ROW_BYTES / (uint32_t)sizeof(uint32_t))
#define SOFTWARE_AES_BUDGET 64U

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

static const secoc_flash_pair *pair_of(const secoc_cortex_m *ecu, uint32_t bank)
{
    return (bank < 2U) ? &ecu->store : &ecu->counters;
}

static const uint32_t *place(const secoc_cortex_m *ecu, uint32_t bank, uint32_t offset)
{
    const secoc_flash_pair *pair = pair_of(ecu, bank);
    return &pair->start[(((bank % 2U) * pair->part_bytes) + offset) / sizeof(uint32_t)];
}

static bool erase(void *context, uint32_t bank)
{
    const secoc_cortex_m *ecu = context;
    return secoc_board_erase(place(ecu, bank, 0U), pair_of(ecu, bank)->part_bytes);
}

static bool write_row(void *context, uint32_t bank, uint32_t offset, const uint8_t *row)
{
    secoc_cortex_m *ecu = context;
    (void)memcpy(ecu->row, row, sizeof ecu->row);
    return secoc_board_program(place(ecu, bank, offset), ecu->row, ROW_WORDS);
}

/* Each write is read back, so this also wipes what was written. */
static bool read_row(void *context, uint32_t bank, uint32_t offset, uint8_t *row)
{
    secoc_cortex_m *ecu = context;
    bool is_read = secoc_board_read(place(ecu, bank, offset), ecu->row, ROW_WORDS);
    (void)memcpy(row, ecu->row, sizeof ecu->row);
    (void)memset(ecu->row, 0, sizeof ecu->row);
    return is_read;
}

static bool is_busy(void *context)
{
    (void)context;
    return secoc_board_is_busy();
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
    port->read = read_row;
    port->busy = is_busy;
    port->counter_bytes = ecu->counters.part_bytes;
    port->aes_budget = (port->aes_budget != 0U) ? port->aes_budget : SOFTWARE_AES_BUDGET;
    port->starts = (SECOC_WITH_SESSION && (port->random == NULL)) ? secoc_count_start(&ecu->starts) : 0U;
    port->bank_bytes = ecu->store.part_bytes;
    return secoc_start(&ecu->memory, port);
}
