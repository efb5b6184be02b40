/* Compiled once for each of two nodes, with NODE as its prefix, and once more for `main`, which has an epoll.
 */
#ifdef NODE
#include <stdio.h>

#include "secoc_linux.h"

#define JOINED(one, other) one##other
#define NAMED(one, other) JOINED(one, other)

static secoc_linux ecu;

static void deliver(void *context, uint32_t message, const secoc_frame *frame)
{
    (void)context, (void)frame;
    printf("%s got %s\n", SECOC_NODE_NAME, secoc_message_names[message]);
    ecu.program = &ecu;
}

int NAMED(open_, NODE)(const char *image)
{
    ecu.port.deliver = deliver;
    ecu.channels[0] = "elsewhere";
    return (secoc_linux_open(&ecu, image) == NULL) ? secoc_linux_descriptor(&ecu) : -1;
}

/* Only the Engine may send its status. Returns whether the node has had a message. */
bool NAMED(run_, NODE)(void)
{
    static const uint8_t payload[8];
    secoc_linux_run(&ecu, -1, 0);
    if ((secoc_status(&ecu.memory.node) & SECOC_STATUS_READY) != 0U) {
        (void)secoc_send(&ecu.memory.node, SECOC_MESSAGE_EngineStatus, payload, sizeof payload);
        secoc_linux_run(&ecu, -1, 0);
    }
    return ecu.program != NULL;
}
#else
#include <stdbool.h>
#include <sys/epoll.h>

int open_engine(const char *image), open_gearbox(const char *image);
bool run_engine(void), run_gearbox(void);

int main(int argc, char **argv)
{
    struct epoll_event event = {.events = EPOLLIN};
    int events = epoll_create1(0);
    if ((argc != 3) || (epoll_ctl(events, EPOLL_CTL_ADD, open_engine(argv[1]), &event) != 0) ||
        (epoll_ctl(events, EPOLL_CTL_ADD, open_gearbox(argv[2]), &event) != 0)) {
        return 1;
    }
    while (epoll_wait(events, &event, 1, -1) == 1) {
        (void)run_engine();
        if (run_gearbox()) {
            return 0;
        }
    }
    return 1;
}
#endif
