#include "secoc_linux.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define LINK_RETRY_MS 100U
#define READ_BATCH 256U
#define MAX_IMAGE_BYTES (8L << 20)

static bool draw_random(void *context, uint8_t *block)
{
    (void)context;
    return getrandom(block, SECOC_BLOCK_BYTES, 0U) == (ssize_t)SECOC_BLOCK_BYTES;
}

/* This clock goes on while the system is suspended. */
static uint32_t now_ms(void *context)
{
    struct timespec now = {0};
    (void)context;
    (void)clock_gettime(CLOCK_BOOTTIME, &now);
    return ((uint32_t)now.tv_sec * 1000U) + (uint32_t)(now.tv_nsec / 1000000L);
}

static bool transmit(void *context, const secoc_frame *frame)
{
    secoc_linux *ecu = context;
    return secoc_link_write(&ecu->links[frame->bus], frame);
}

static bool pending(void *context, uint32_t bus, uint32_t id)
{
    const secoc_linux *ecu = context;
    return secoc_link_pending(&ecu->links[bus], id);
}

static bool put_row(const secoc_linux *ecu, uint32_t bank, uint32_t offset, const uint8_t *row)
{
    off_t place = ((off_t)bank * (off_t)ecu->port.bank_bytes) + (off_t)offset;
    return pwrite(ecu->image, row, SECOC_ROW_BYTES, place) == (ssize_t)SECOC_ROW_BYTES;
}

static bool erase(void *context, uint32_t bank)
{
    const secoc_linux *ecu = context;
    uint8_t blank[SECOC_ROW_BYTES];
    (void)memset(blank, 0xFF, sizeof blank);
    for (uint32_t offset = 0U; offset < ecu->port.bank_bytes; offset += SECOC_ROW_BYTES) {
        if (!put_row(ecu, bank, offset, blank)) {
            return false;
        }
    }
    return fdatasync(ecu->image) == 0;
}

/* A bank's first row is written last, and its CRC covers the others, so one flush does for them all. */
static bool write_row(void *context, uint32_t bank, uint32_t offset, const uint8_t *row)
{
    const secoc_linux *ecu = context;
    return put_row(ecu, bank, offset, row) && ((offset != 0U) || (fdatasync(ecu->image) == 0));
}

static const char *map_image(secoc_linux *ecu, const char *path)
{
    struct stat status;
    ecu->image = open(path, O_RDWR | O_CLOEXEC);
    if ((ecu->image < 0) &&
        ((errno == EACCES) || (errno == EROFS))) { /* it runs, but can store no new keys */
        ecu->image = open(path, O_RDONLY | O_CLOEXEC);
    }
    if ((ecu->image < 0) || (fstat(ecu->image, &status) != 0)) {
        return strerror(errno);
    }
    if (flock(ecu->image, LOCK_EX | LOCK_NB) != 0) {
        return "another program runs this node; stop that one first";
    }
    if ((status.st_size == 0) || (status.st_size > MAX_IMAGE_BYTES) ||
        ((status.st_size % (2 * SECOC_ROW_BYTES)) != 0)) {
        return "this is no raw store image; write one with `secoc keys export`, to a name that does not end "
               "in .hex";
    }
    const uint8_t *banks = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, ecu->image, 0);
    if (banks == MAP_FAILED) {
        return strerror(errno);
    }
    ecu->port.bank_bytes = (uint32_t)(status.st_size / 2);
    ecu->port.banks[0] = banks;
    ecu->port.banks[1] = &banks[ecu->port.bank_bytes];
    return NULL;
}

static void note_link(secoc_linux *ecu, uint32_t bus, int error)
{
    if (((error != 0) != (ecu->link_errors[bus] != 0)) && (ecu->report_link != NULL)) {
        ecu->report_link(ecu, bus, error);
    }
    ecu->link_errors[bus] = error;
}

static void open_links(secoc_linux *ecu)
{
    ecu->links_tried_at = now_ms(ecu);
    for (uint32_t bus = 0U; bus < SECOC_BUSES; bus++) {
        if (ecu->links[bus].socket < 0) {
            bool opened =
                secoc_link_open(&ecu->links[bus], secoc_bus_interfaces[bus], secoc_bus_channels[bus]);
            note_link(ecu, bus, opened ? 0 : errno);
        }
    }
}

const char *secoc_linux_open(secoc_linux *ecu, const char *image_path)
{
    secoc_port *port = &ecu->port;
    port->context = ecu;
    port->use_key = secoc_aes_use_key;
    port->cipher = secoc_aes_cipher;
    port->random = draw_random;
    port->now_ms = now_ms;
    port->transmit = transmit;
    port->pending = pending;
    port->erase = erase;
    port->write = write_row;
    for (uint32_t bus = 0U; bus < SECOC_BUSES; bus++) {
        ecu->links[bus].socket = -1;
    }
    const char *trouble = map_image(ecu, image_path);
    secoc_result result = secoc_start(&ecu->memory, port);
    if (result == SECOC_WRONG_STORE) {
        return "this is another node's store; export the one of " SECOC_NODE_NAME;
    }
    if (result != SECOC_OK) {
        return (trouble != NULL) ? trouble
                                 : "this is no store image, or it is damaged; run `secoc keys export`";
    }
    if (port->bank_bytes != 0U) {
        (void)madvise((void *)(uintptr_t)port->banks[0], 2U * (size_t)port->bank_bytes, MADV_DONTDUMP);
    }
    open_links(ecu);
    return NULL;
}

static void read_link(secoc_linux *ecu, uint8_t bus)
{
    secoc_link *link = &ecu->links[bus];
    secoc_frame frame = {.bus = bus};
    for (uint32_t count = 0U; (count < READ_BATCH) && secoc_link_read(link, &frame); count++) {
        if (secoc_receive(&ecu->memory.node, &frame) && (ecu->deliver_plain != NULL)) {
            ecu->deliver_plain(ecu, &frame);
        }
        (void)secoc_poll(&ecu->memory.node);
    }
    if (link->socket < 0) {
        note_link(ecu, bus, ENETDOWN);
    }
}

bool secoc_linux_run(secoc_linux *ecu, int descriptor, int timeout_ms)
{
    struct pollfd watched[SECOC_BUSES + 1U];
    uint32_t wait_ms = secoc_poll(&ecu->memory.node);
    for (uint32_t bus = 0U; bus < SECOC_BUSES; bus++) {
        watched[bus] = (struct pollfd){.fd = ecu->links[bus].socket, .events = POLLIN};
        if ((ecu->links[bus].socket < 0) && (wait_ms > LINK_RETRY_MS)) {
            wait_ms = LINK_RETRY_MS;
        }
    }
    watched[SECOC_BUSES] = (struct pollfd){.fd = descriptor, .events = POLLIN};
    if ((timeout_ms >= 0) && (wait_ms > (uint32_t)timeout_ms)) {
        wait_ms = (uint32_t)timeout_ms;
    }
    (void)poll(watched, SECOC_BUSES + 1U, (wait_ms > (uint32_t)INT_MAX) ? INT_MAX : (int)wait_ms);
    for (uint8_t bus = 0U; bus < SECOC_BUSES; bus++) {
        read_link(ecu, bus);
    }
    if ((now_ms(ecu) - ecu->links_tried_at) >= LINK_RETRY_MS) {
        open_links(ecu);
    }
    (void)secoc_poll(&ecu->memory.node);
    return watched[SECOC_BUSES].revents != 0;
}

void secoc_linux_close(secoc_linux *ecu)
{
    for (uint32_t bus = 0U; bus < SECOC_BUSES; bus++) {
        secoc_link_close(&ecu->links[bus]);
    }
    if (ecu->port.bank_bytes != 0U) {
        (void)munmap((void *)(uintptr_t)ecu->port.banks[0], 2U * (size_t)ecu->port.bank_bytes);
    }
    if (ecu->image >= 0) {
        (void)close(ecu->image);
    }
    (void)secoc_aes_use_key(&ecu->aes, SECOC_KEY_NONE, NULL, false);
    secoc_wipe(&ecu->memory, sizeof ecu->memory);
}
