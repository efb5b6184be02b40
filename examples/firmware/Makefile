# The sample truck's Engine, for a board that QEMU emulates. docs/microcontrollers.md walks through it.
#
#   make NODE=DIR MBEDTLS=DIR BOARD=microbit    a Cortex-M0
#   make NODE=DIR MBEDTLS=DIR BOARD=mps2-an386  a Cortex-M4
#
# NODE is what `secoc generate --node Engine` has written, and MBEDTLS is the source of Mbed TLS.

BOARD ?= microbit
OUTPUT ?= $(BOARD).elf
CPU_microbit := cortex-m0
CPU_mps2-an386 := cortex-m4

SOURCES := engine.c serial_can.c startup.c $(BOARD).c $(NODE)/secoc_node.c $(NODE)/ports/aes_mbedtls.c \
    $(wildcard $(NODE)/src/*.c $(NODE)/ports/cortex_m/*.c)
AES := $(MBEDTLS)/library/aes.c $(MBEDTLS)/library/platform_util.c
INCLUDES := -I$(NODE) -I$(NODE)/include -I$(NODE)/ports -I$(NODE)/ports/cortex_m -isystem $(MBEDTLS)/include

$(OUTPUT): $(SOURCES) board.h serial_can.h memory.ld
	arm-none-eabi-gcc -mcpu=$(CPU_$(BOARD)) -mthumb -Os -std=c99 -Wall -Wextra $(CFLAGS) $(INCLUDES) \
	    -DSECOC_MBEDTLS '-DMBEDTLS_CONFIG_FILE="mbedtls_aes_only.h"' \
	    -ffunction-sections -fdata-sections -Wl,--gc-sections --specs=nano.specs -nostartfiles -T memory.ld \
	    $(SOURCES) $(AES) -o $@
