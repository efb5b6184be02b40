/* The pump uses the C library's frame layer alone, with every layout that session keys can have. */
#ifndef SECOC_CONFIG_H
#define SECOC_CONFIG_H

#define SECOC_WITH_STATIC false
#define SECOC_WITH_J1939 true
#define SECOC_WITH_RARE_LAYOUTS true
#define SECOC_WITH_ODD_BITS true

#define SECOC_MAC_INPUT_BYTES 75U
#define SECOC_TRAILER_BYTES 64U

#endif
