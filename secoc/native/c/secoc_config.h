/* The pump uses the C library's frame layer alone, so only the sizes matter. */
#ifndef SECOC_CONFIG_H
#define SECOC_CONFIG_H

#define SECOC_WITH_JOINING false
#define SECOC_WITH_TIMEKEEPER false
#define SECOC_WITH_ISOTP false
#define SECOC_WITH_COMPANION true
#define SECOC_WITH_J1939 true
#define SECOC_WITH_FORMER_IDS false
#define SECOC_WITH_MOVED_IDS false

#define SECOC_FRAME_BYTES 64U
#define SECOC_WAITING_BYTES 64U
#define SECOC_TRAILER_BYTES 64U

#endif
