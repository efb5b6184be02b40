/* The BBC micro:bit's nRF51, a Cortex-M0: its UART and its flash controller. The real chip has no SysTick. */
#include "board.h"
#include "secoc_cortex_m.h"

#define UART(offset) (*(volatile uint32_t *)(0x40002000U + (offset)))
#define UART_START_RX UART(0x000U)
#define UART_START_TX UART(0x008U)
#define UART_RX_READY UART(0x108U)
#define UART_TX_READY UART(0x11CU)
#define UART_ENABLE UART(0x500U)
#define UART_RXD UART(0x518U)
#define UART_TXD UART(0x51CU)

#define NVMC(offset) (*(volatile uint32_t *)(0x4001E000U + (offset)))
#define NVMC_READY NVMC(0x400U)
#define NVMC_CONFIG NVMC(0x504U)
#define NVMC_ERASE_PAGE NVMC(0x508U)
#define NVMC_READS 0U
#define NVMC_WRITES 1U
#define NVMC_ERASES 2U
#define PAGE_BYTES 1024U

const uint32_t board_cpu_hz = 16000000U;

void board_open_serial(void)
{
    UART_ENABLE = 4U;
    UART_START_RX = 1U;
    UART_START_TX = 1U;
}

void board_put(char character)
{
    UART_TX_READY = 0U;
    UART_TXD = (uint8_t)character;
    while (UART_TX_READY == 0U) {
    }
}

bool board_get(char *character)
{
    if (UART_RX_READY == 0U) {
        return false;
    }
    UART_RX_READY = 0U;
    *character = (char)UART_RXD;
    return true;
}

static void wait_for_flash(void)
{
    while (NVMC_READY == 0U) {
    }
}

bool secoc_board_erase(const uint32_t *start, uint32_t bytes)
{
    NVMC_CONFIG = NVMC_ERASES;
    for (uint32_t done = 0U; done < bytes; done += PAGE_BYTES) {
        NVMC_ERASE_PAGE = (uintptr_t)start + done;
        wait_for_flash();
    }
    NVMC_CONFIG = NVMC_READS;
    return true;
}

bool secoc_board_program(const uint32_t *start, const uint32_t *words, uint32_t count)
{
    volatile uint32_t *flash = (volatile uint32_t *)(uintptr_t)start;
    NVMC_CONFIG = NVMC_WRITES;
    for (uint32_t at = 0U; at < count; at++) {
        flash[at] = words[at];
        wait_for_flash();
    }
    NVMC_CONFIG = NVMC_READS;
    return true;
}
