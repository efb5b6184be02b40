/* Every part of the library, for the checkers. */
#ifndef SECOC_CONFIG_H
#define SECOC_CONFIG_H

#define SECOC_WITH_JOINING true
#define SECOC_WITH_TIMEKEEPER true
#define SECOC_WITH_ISOTP true
#define SECOC_WITH_COMPANION true
#define SECOC_WITH_J1939 true
#define SECOC_WITH_FORMER_IDS true
#define SECOC_WITH_MOVED_IDS true
#define SECOC_OBSERVING true

#define SECOC_FRAME_BYTES 64U
#define SECOC_WAITING_BYTES 48U
#define SECOC_TRAILER_BYTES 24U

#endif
