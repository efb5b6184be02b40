# `make` builds secoc-node, which runs this node on Linux. Its AES is OpenSSL's, from the package libssl-dev.
# `make MBEDTLS=DIR` takes AES from Mbed TLS's source instead, which suits a cross compiler.
# `make libsecoc.a CC=... AR=... CFLAGS=...` builds the library and the tables alone, for any target.

CFLAGS ?= -O2 -Wall -Wextra
override CFLAGS += -std=c99 -ffunction-sections -fdata-sections
override CPPFLAGS += -I. -Iinclude
override LDFLAGS += -Wl,--gc-sections

HEADERS := $(wildcard *.h include/*.h src/*.h ports/*.h ports/linux/*.h)
LIBRARY := $(patsubst %.c,objects/%.o,secoc_node.c $(sort $(wildcard src/*.c)))
PROGRAM := $(sort $(wildcard ports/linux/*.c))

ifdef MBEDTLS
AES := ports/aes_mbedtls.c $(MBEDTLS)/library/aes.c $(MBEDTLS)/library/platform_util.c
AES_FLAGS := -DSECOC_MBEDTLS -I$(MBEDTLS)/include '-DMBEDTLS_CONFIG_FILE="mbedtls_aes_only.h"'
else
AES := ports/aes_openssl.c
override LDLIBS += -lcrypto
endif

secoc-node: $(PROGRAM) $(AES) libsecoc.a $(HEADERS)
	$(CC) $(CPPFLAGS) -D_GNU_SOURCE -Iports $(AES_FLAGS) $(CFLAGS) $(LDFLAGS) $(PROGRAM) $(AES) libsecoc.a $(LDLIBS) -o $@

libsecoc.a: $(LIBRARY)
	rm -f $@
	$(AR) rcs $@ $^

objects/%.o: %.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -ffreestanding -c $< -o $@

.PHONY: clean
clean:
	rm -rf objects libsecoc.a secoc-node
