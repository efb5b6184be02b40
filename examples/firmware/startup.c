/* The vector table, and what must happen before main. */
#include <stdint.h>

extern uint32_t stack_top[], data_source[], data_start[], data_end[], bss_start[], bss_end[];

int main(void);
void reset(void);
void systick_handler(void);

static void halt(void)
{
    for (;;) {
    }
}

void reset(void)
{
    const uint32_t *source = data_source;
    for (uint32_t *word = data_start; word != data_end; word++) {
        *word = *source++;
    }
    for (uint32_t *word = bss_start; word != bss_end; word++) {
        *word = 0U;
    }
    (void)main();
    halt();
}

__attribute__((section(".vectors"), used)) static const struct {
    const uint32_t *stack;
    void (*handlers[15])(void);
} vectors = {stack_top, {reset, halt, halt, [14] = systick_handler}};
