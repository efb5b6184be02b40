// A C++ program on the Linux port. It starts the truck's Engine with the image that it is given.
#include <cstdio>

#include "secoc_linux.h"

static secoc_linux ecu;

int main(int, char **arguments)
{
    ecu.port.deliver = [](void *, uint32_t, const secoc_frame *) {};
    if (const char *trouble = secoc_linux_open(&ecu, arguments[1])) {
        std::puts(trouble);
        return 1;
    }
    while ((secoc_status(&ecu.memory.node) & SECOC_STATUS_READY) == 0U) {
        secoc_linux_run(&ecu, -1, 10);
    }
    std::printf("%s sends %s\n", SECOC_NODE_NAME, secoc_message_names[SECOC_MESSAGE_EngineStatus]);
    secoc_linux_close(&ecu);
}
