# `make` builds secoc-node, which runs this node on Linux. Its AES is OpenSSL's, from the package libssl-dev.
# `make MBEDTLS=DIR` takes AES from Mbed TLS's source instead, which suits a cross compiler.
# `make PSA=1` takes it from the PSA Crypto API of an installed Mbed TLS.
# `make libsecoc.a CC=... AR=... CFLAGS=...` builds the library and the tables alone, for any target.
# `make install PREFIX=DIR` installs the library with its Linux port, for pkg-config.

CFLAGS ?= -O2 -Wall -Wextra
PREFIX ?= /usr/local
override CFLAGS += -std=c99 -ffunction-sections -fdata-sections
override CPPFLAGS += -I. -Iinclude
override LDFLAGS += -Wl,--gc-sections
ifneq ($(findstring linux,$(shell $(CC) -dumpmachine)),)
override CFLAGS += -fPIC
endif

NAME := secoc$(shell sed -n 's/^.define SECOC_PREFIX /_/p' secoc_config.h)
VERSION := $(shell sed -n 's/^.define SECOC_VERSION "\(.*\)"/\1/p' secoc_node.h)
HEADERS := $(wildcard *.h include/*.h src/*.h ports/*.h ports/linux/*.h)
PUBLIC := $(wildcard *.h include/*.h) ports/secoc_aes.h ports/linux/link.h ports/linux/secoc_linux.h
LIBRARY := $(patsubst %.c,objects/%.o,secoc_node.c $(sort $(wildcard src/*.c)))
PORT := ports/linux/link.c ports/linux/secoc_linux.c
PROGRAM := ports/linux/frame_text.c ports/linux/main.c

ifdef MBEDTLS
AES := ports/aes_mbedtls.c $(MBEDTLS)/library/aes.c $(MBEDTLS)/library/platform_util.c
AES_FLAGS := -DSECOC_MBEDTLS -I$(MBEDTLS)/include '-DMBEDTLS_CONFIG_FILE="mbedtls_aes_only.h"'
AES_LIBS ?= $(if $(filter install,$(MAKECMDGOALS)),$(error install takes OpenSSL or PSA=1))
else ifdef PSA
AES := ports/aes_psa.c
AES_FLAGS := -DSECOC_PSA
AES_LIBS ?= -lmbedcrypto
else
AES := ports/aes_openssl.c
AES_LIBS ?= -lcrypto
endif
PORT_FLAGS := -D_GNU_SOURCE -Iports $(AES_FLAGS)

secoc-node: $(PROGRAM) $(PORT) $(AES) libsecoc.a $(HEADERS)
	$(CC) $(CPPFLAGS) $(PORT_FLAGS) $(CFLAGS) $(LDFLAGS) $(PROGRAM) $(PORT) $(AES) libsecoc.a $(AES_LIBS) -lrt $(LDLIBS) -o $@

libsecoc.a: $(LIBRARY)
	rm -f $@
	$(AR) rcs $@ $^

objects/%.o: %.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(CFLAGS) -ffreestanding -c $< -o $@

objects/ports/%.o: ports/%.c $(HEADERS)
	@mkdir -p $(@D)
	$(CC) $(CPPFLAGS) $(PORT_FLAGS) $(CFLAGS) -c $< -o $@

.PHONY: install clean
install: $(LIBRARY) $(patsubst %.c,objects/%.o,$(PORT) $(filter ports/%,$(AES)))
	install -d '$(DESTDIR)$(PREFIX)/lib/pkgconfig' '$(DESTDIR)$(PREFIX)/include/$(NAME)'
	install -m 644 $(PUBLIC) '$(DESTDIR)$(PREFIX)/include/$(NAME)'
	rm -f '$(DESTDIR)$(PREFIX)/lib/lib$(NAME).a'
	$(AR) rcs '$(DESTDIR)$(PREFIX)/lib/lib$(NAME).a' $^
	sed -e 's|@CMAKE_INSTALL_PREFIX@|$(PREFIX)|; s|@name@|$(NAME)|; s|@version@|$(VERSION)|' \
	    -e 's|@libraries@|-l$(NAME) $(AES_LIBS)|; s|@options@|$(filter -DSECOC_%,$(AES_FLAGS))|' \
	    secoc.pc.in >'$(DESTDIR)$(PREFIX)/lib/pkgconfig/$(NAME).pc'

clean:
	rm -rf objects libsecoc.a secoc-node
