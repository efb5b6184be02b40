/*
 * The port for Linux: SocketCAN or softcan, the kernel's randomness, and a store image in a file.
 *
 *     static secoc_linux ecu;
 *     ecu.port.deliver = on_message;
 *     const char *trouble = secoc_linux_open(&ecu, "brake.img");
 *     while (trouble == NULL) {
 *         secoc_linux_run(&ecu, -1, 10);
 *         secoc_send(&ecu.memory.node, SECOC_MESSAGE_BrakeStatus, status, sizeof status);
 *     }
 */
#ifndef SECOC_LINUX_H
#define SECOC_LINUX_H

#include <aio.h>

#include "link.h"
#include "secoc_aes.h"
#include "secoc_node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* It starts as zeros. It is also the context that every callback is given. */
typedef struct {
    secoc_aes aes;
    secoc_port port; /* set `deliver`, and if you like `deliver_unverified` and `report` */
    secoc_memory memory;
    void (*deliver_plain)(void *context, const secoc_frame *frame); /* may be NULL */
    void (*report_link)(void *context, uint32_t bus, int error);    /* may be NULL; 0 when it is back */
    void *program;                                                  /* yours */
    secoc_link links[SECOC_BUSES];
    const char *interfaces[SECOC_BUSES]; /* "socketcan" or "softcan"; NULL for what the vehicle's files say */
    const char *channels[SECOC_BUSES];   /* the same for the channel */
    int link_errors[SECOC_BUSES];
    uint32_t links_tried_at;
    int image;
    int events; /* an epoll of the links and the alarm */
    int alarm;
    struct aiocb flush;
    bool is_flushing;
    bool flush_failed;
} secoc_linux;

/* Start the node. Returns NULL, or why it cannot run. A bus that is not there yet is opened when it comes. */
const char *secoc_linux_open(secoc_linux *ecu, const char *image_path);

/*
 * Wait until frames have come, `descriptor` can be read, or `timeout_ms` have passed, and do the node's work.
 * Either may be -1. Returns whether `descriptor` can be read.
 */
bool secoc_linux_run(secoc_linux *ecu, int descriptor, int timeout_ms);

/*
 * For a program with its own epoll or poll: a descriptor that can be read whenever the node has work. Then
 * call `secoc_linux_run(ecu, -1, 0)`, which does not wait. Also call that after any other call to the node.
 */
int secoc_linux_descriptor(const secoc_linux *ecu);

/* Finish storing, close the buses and the image, and wipe the keys. */
void secoc_linux_close(secoc_linux *ecu);

#ifdef __cplusplus
}
#endif

#endif
