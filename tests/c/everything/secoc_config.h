/* Every part of the library, for the checkers. */
#ifndef SECOC_CONFIG_H
#define SECOC_CONFIG_H

#define SECOC_WITH_SESSION true
#define SECOC_WITH_QUICK true
#define SECOC_WITH_DOMAINS true
#define SECOC_WITH_JOINING true
#define SECOC_WITH_TIMEKEEPER true
#define SECOC_WITH_STATIC true
#define SECOC_WITH_SINGLE true
#define SECOC_WITH_MULTIPLE true
#define SECOC_WITH_MASTER true
#define SECOC_WITH_WRAP true
#define SECOC_WITH_INLINE true
#define SECOC_WITH_ISOTP true
#define SECOC_WITH_COMPANION true
#define SECOC_WITH_RARE_LAYOUTS true
#define SECOC_WITH_ODD_BITS true
#define SECOC_WITH_OBSERVE true
#define SECOC_WITH_J1939 true
#define SECOC_WITH_FORMER_IDS true
#define SECOC_WITH_MOVED_IDS true
#define SECOC_OBSERVING true

#define SECOC_FRAME_BYTES 64U
#define SECOC_WAITING_BYTES 48U
#define SECOC_MAC_INPUT_BYTES 75U

#endif
