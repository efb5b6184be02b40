#include "secoc_linux.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define LINK_RETRY_MS 100U
#define READ_BATCH 256U
#define MAX_IMAGE_BYTES (8L << 20)
#define COUNTER_BYTES 32768L
#define AES_BUDGET 2000U
#define STORING_PATIENCE_MS 10000U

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

/* The banks of counters lie behind those of the store. */
static off_t place_of(const secoc_linux *ecu, uint32_t bank, uint32_t offset)
{
    off_t store_bytes = (off_t)ecu->port.bank_bytes;
    off_t start = (bank < 2U) ? (bank * store_bytes) : ((2 * store_bytes) + ((bank - 2U) * COUNTER_BYTES));
    return start + offset;
}

static bool put_row(const secoc_linux *ecu, uint32_t bank, uint32_t offset, const uint8_t *row)
{
    return pwrite(ecu->image, row, SECOC_ROW_BYTES, place_of(ecu, bank, offset)) == (ssize_t)SECOC_ROW_BYTES;
}

/* The node reads back each write, and so learns here of a flush that has failed. */
static bool read_row(void *context, uint32_t bank, uint32_t offset, uint8_t *row)
{
    secoc_linux *ecu = context;
    bool is_on_disk = !ecu->flush_failed;
    ecu->flush_failed = false;
    return (pread(ecu->image, row, SECOC_ROW_BYTES, place_of(ecu, bank, offset)) ==
            (ssize_t)SECOC_ROW_BYTES) &&
           is_on_disk;
}

static bool begin_flush(secoc_linux *ecu)
{
    ecu->flush = (struct aiocb){.aio_fildes = ecu->image, .aio_sigevent.sigev_notify = SIGEV_NONE};
    ecu->is_flushing = aio_fsync(O_DSYNC, &ecu->flush) == 0;
    return ecu->is_flushing;
}

static bool is_busy(void *context)
{
    secoc_linux *ecu = context;
    if (ecu->is_flushing && (aio_error(&ecu->flush) != EINPROGRESS)) {
        ecu->flush_failed = aio_return(&ecu->flush) != 0;
        ecu->is_flushing = false;
    }
    return ecu->is_flushing;
}

static bool erase(void *context, uint32_t bank)
{
    secoc_linux *ecu = context;
    uint8_t blank[SECOC_ROW_BYTES];
    uint32_t size = (bank < 2U) ? ecu->port.bank_bytes : ecu->port.counter_bytes;
    (void)memset(blank, 0xFF, sizeof blank);
    for (uint32_t offset = 0U; offset < size; offset += SECOC_ROW_BYTES) {
        if (!put_row(ecu, bank, offset, blank)) {
            return false;
        }
    }
    return begin_flush(ecu);
}

/* A store's first row is written last, and its CRC covers the others, so one flush does for them all. */
static bool write_row(void *context, uint32_t bank, uint32_t offset, const uint8_t *row)
{
    secoc_linux *ecu = context;
    return put_row(ecu, bank, offset, row) && (((bank < 2U) && (offset != 0U)) || begin_flush(ecu));
}

/* A node with counters adds room for them at its first start, and one odd row, which shows that it has. */
static const char *open_image(secoc_linux *ecu, const char *path)
{
    struct stat status;
    ecu->image = open(path, O_RDWR | O_CLOEXEC);
    if ((ecu->image < 0) && !SECOC_WITH_COUNTERS &&
        ((errno == EACCES) || (errno == EROFS))) { /* it runs, but can store no new keys */
        ecu->image = open(path, O_RDONLY | O_CLOEXEC);
    }
    if ((ecu->image < 0) || (fstat(ecu->image, &status) != 0)) {
        return strerror(errno);
    }
    if (flock(ecu->image, LOCK_EX | LOCK_NB) != 0) {
        return "another program runs this node; stop that one first";
    }
    off_t added = (2 * COUNTER_BYTES) + SECOC_ROW_BYTES;
    off_t store_bytes = status.st_size - (((status.st_size % (2 * SECOC_ROW_BYTES)) != 0) ? added : 0);
    if ((store_bytes <= 0) || (store_bytes > MAX_IMAGE_BYTES) ||
        ((store_bytes % (2 * SECOC_ROW_BYTES)) != 0)) {
        return "this is no raw store image; write one with `secoc keys export`, to a name that does not end "
               "in .hex";
    }
    ecu->port.bank_bytes = (uint32_t)(store_bytes / 2);
    ecu->port.counter_bytes = (uint32_t)COUNTER_BYTES;
    return NULL;
}

static bool make_room_for_counters(const secoc_linux *ecu)
{
    off_t end = place_of(ecu, 4U, SECOC_ROW_BYTES);
    return !SECOC_WITH_COUNTERS || ((ftruncate(ecu->image, end) == 0) && (fsync(ecu->image) == 0));
}

static bool watch(const secoc_linux *ecu, int descriptor)
{
    struct epoll_event event = {.events = EPOLLIN};
    return epoll_ctl(ecu->events, EPOLL_CTL_ADD, descriptor, &event) == 0;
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
        secoc_link *link = &ecu->links[bus];
        if (link->socket < 0) {
            bool opened =
                secoc_link_open(link, ecu->interfaces[bus], ecu->channels[bus]) && watch(ecu, link->socket);
            note_link(ecu, bus, opened ? 0 : errno);
        }
    }
}

/* Poll the node, and set the alarm for when that is next due. */
static void poll_node(secoc_linux *ecu)
{
    uint32_t wait_ms = secoc_poll(&ecu->memory.node);
    for (uint32_t bus = 0U; bus < SECOC_BUSES; bus++) {
        if ((ecu->links[bus].socket < 0) && (wait_ms > LINK_RETRY_MS)) {
            wait_ms = LINK_RETRY_MS;
        }
    }
    struct itimerspec due = {.it_value = {wait_ms / 1000U, 1L + ((long)(wait_ms % 1000U) * 1000000L)}};
    (void)timerfd_settime(ecu->alarm, 0, &due, NULL);
}

static void fill_in(secoc_port *port)
{
    port->use_key = secoc_aes_use_key;
    port->cipher = secoc_aes_cipher;
    port->random = draw_random;
    port->now_ms = now_ms;
    port->transmit = transmit;
    port->pending = pending;
    port->erase = erase;
    port->write = write_row;
    port->read = read_row;
    port->busy = is_busy;
    port->aes_budget = AES_BUDGET;
}

const char *secoc_linux_open(secoc_linux *ecu, const char *image_path)
{
    ecu->port.context = ecu;
    fill_in(&ecu->port);
    for (uint32_t bus = 0U; bus < SECOC_BUSES; bus++) {
        ecu->links[bus].socket = -1;
        ecu->interfaces[bus] =
            (ecu->interfaces[bus] != NULL) ? ecu->interfaces[bus] : secoc_bus_interfaces[bus];
        ecu->channels[bus] = (ecu->channels[bus] != NULL) ? ecu->channels[bus] : secoc_bus_channels[bus];
    }
    ecu->events = epoll_create1(EPOLL_CLOEXEC);
    ecu->alarm = timerfd_create(CLOCK_BOOTTIME, TFD_CLOEXEC | TFD_NONBLOCK);
    const char *trouble = open_image(ecu, image_path);
    secoc_result result = secoc_start(&ecu->memory, &ecu->port);
    if (result == SECOC_WRONG_STORE) {
        return "this is another node's store; export the one of " SECOC_NODE_NAME;
    }
    if ((trouble != NULL) && (SECOC_WITH_SESSION || SECOC_WITH_STATIC)) {
        return trouble;
    }
    if (result != SECOC_OK) {
        return "this is no store image, or it is damaged; run `secoc keys export`";
    }
    if (!make_room_for_counters(ecu) || !watch(ecu, ecu->alarm)) {
        return strerror(errno);
    }
    open_links(ecu);
    poll_node(ecu);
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
    secoc_note_controller(&ecu->memory.node, bus, link->controller);
    if (link->controller == SECOC_CONTROLLER_OVERRUN) {
        link->controller = SECOC_CONTROLLER_ACTIVE;
    }
    if (link->socket < 0) {
        note_link(ecu, bus, ENETDOWN);
    }
}

int secoc_linux_descriptor(const secoc_linux *ecu)
{
    return ecu->events;
}

bool secoc_linux_run(secoc_linux *ecu, int descriptor, int timeout_ms)
{
    struct pollfd watched[] = {{.fd = ecu->events, .events = POLLIN}, {.fd = descriptor, .events = POLLIN}};
    poll_node(ecu);
    (void)poll(watched, 2U, timeout_ms);
    for (uint8_t bus = 0U; bus < SECOC_BUSES; bus++) {
        read_link(ecu, bus);
    }
    if ((now_ms(ecu) - ecu->links_tried_at) >= LINK_RETRY_MS) {
        open_links(ecu);
    }
    poll_node(ecu);
    return watched[1].revents != 0;
}

static void close_if_open(int descriptor)
{
    if (descriptor >= 0) {
        (void)close(descriptor);
    }
}

void secoc_linux_close(secoc_linux *ecu)
{
    uint32_t began = now_ms(ecu);
    while (((secoc_status(&ecu->memory.node) & SECOC_STATUS_STORING) != 0U) &&
           ((now_ms(ecu) - began) < STORING_PATIENCE_MS)) {
        (void)secoc_linux_run(ecu, -1, 1);
    }
    while (is_busy(ecu)) {
        (void)poll(NULL, 0U, 1);
    }
    for (uint32_t bus = 0U; bus < SECOC_BUSES; bus++) {
        secoc_link_close(&ecu->links[bus]);
    }
    close_if_open(ecu->image);
    close_if_open(ecu->events);
    close_if_open(ecu->alarm);
    (void)secoc_aes_use_key(&ecu->aes, SECOC_KEY_NONE, NULL, false);
    secoc_wipe(&ecu->memory, sizeof ecu->memory);
}
