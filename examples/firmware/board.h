/* What the example needs of a board, beside the two flash functions of "secoc_cortex_m.h". */
#ifndef BOARD_H
#define BOARD_H

#include <stdbool.h>
#include <stdint.h>

extern const uint32_t board_cpu_hz;

void board_open_serial(void);
void board_put(char character);
bool board_get(char *character); /* it does not wait */

#endif
