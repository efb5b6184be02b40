/* Arm's MPS2 with a Cortex-M4: its UART. It has RAM in place of flash, which is here made to act like it. */
#include "board.h"
#include "secoc_cortex_m.h"

#define UART(offset) (*(volatile uint32_t *)(0x40004000U + (offset)))
#define UART_DATA UART(0x00U)
#define UART_STATE UART(0x04U)
#define UART_CONTROL UART(0x08U)
#define UART_DIVIDER UART(0x10U)
#define UART_TX 1U /* full, in the state; enabled, in the control */
#define UART_RX 2U

const uint32_t board_cpu_hz = 25000000U;

void board_open_serial(void)
{
    UART_DIVIDER = 16U;
    UART_CONTROL = UART_TX | UART_RX;
}

void board_put(char character)
{
    while ((UART_STATE & UART_TX) != 0U) {
    }
    UART_DATA = (uint8_t)character;
}

bool board_get(char *character)
{
    if ((UART_STATE & UART_RX) == 0U) {
        return false;
    }
    *character = (char)UART_DATA;
    return true;
}

bool secoc_board_erase(const uint32_t *start, uint32_t bytes)
{
    volatile uint32_t *flash = (volatile uint32_t *)(uintptr_t)start;
    for (uint32_t at = 0U; at < (bytes / sizeof(uint32_t)); at++) {
        flash[at] = UINT32_MAX;
    }
    return true;
}

bool secoc_board_program(const uint32_t *start, const uint32_t *words, uint32_t count)
{
    volatile uint32_t *flash = (volatile uint32_t *)(uintptr_t)start;
    for (uint32_t at = 0U; at < count; at++) {
        flash[at] &= words[at];
    }
    return true;
}
