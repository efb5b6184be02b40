/* One bus on SocketCAN or on the softcan hub. */
#ifndef SECOC_LINK_H
#define SECOC_LINK_H

#include <linux/can.h>

#include "secoc.h"

#ifdef __cplusplus
extern "C" {
#endif

#define SECOC_LINK_PENDING_IDS 64U

typedef struct {
    int socket; /* -1 while it is closed */
    bool is_softcan;
    secoc_controller controller; /* by the latest error frame; an overrun stays until its reader resets it */
    uint32_t dropped;            /* frames, by the kernel's count for this socket */
    size_t filled;               /* of `incoming`, since a stream may cut a frame in two */
    struct canfd_frame incoming;
    bool pending[SECOC_LINK_PENDING_IDS]; /* by the id's low bits: the kernel has not said that it has left */
} secoc_link;

/* These return false with `errno` set. A link that has failed for good is closed. */
bool secoc_link_open(secoc_link *link, const char *interface, const char *channel);
bool secoc_link_write(secoc_link *link, const secoc_frame *frame);

bool secoc_link_pending(const secoc_link *link, uint32_t id);

/* It does not wait. The frame's data lies in the link until the next read. */
bool secoc_link_read(secoc_link *link, secoc_frame *frame);

void secoc_link_close(secoc_link *link);

#ifdef __cplusplus
}
#endif

#endif
