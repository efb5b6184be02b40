/* Read and write a batch of frames in one call, on SocketCAN or softcan. Nothing here blocks. */
#include "pump.h"

#include <endian.h>
#include <errno.h>
#include <linux/can/error.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <time.h>

#define RETRY_S 0.001 /* the kernel gives no sign when ENOBUFS is over */
#define HUB_OVERFLOW (CAN_ERR_FLAG | 0x08000000U)
#define HUB_TIMESTAMP (CAN_ERR_FLAG | 0x04000000U)
#define STATES 0x7CU /* in the controller's byte of an error frame: warning, passive and active */
#define NEVER_WAIT (MSG_DONTWAIT | MSG_NOSIGNAL)

/* Whether a real bus could carry it. */
bool frame_fits(const Frame *frame)
{
    if ((frame->can_id & (CAN_EFF_FLAG | CAN_ERR_FLAG)) == 0 &&
        (frame->can_id & CAN_EFF_MASK) > CAN_SFF_MASK) {
        return false;
    }
    if ((frame->flags & FLAG_FD) == 0) {
        return frame->len <= CAN_MAX_DLEN;
    }
    return (frame->can_id & CAN_RTR_FLAG) == 0 && frame->len <= CANFD_MAX_DLEN &&
           secoc_padded(frame->len) == frame->len;
}

/* Returns an errno. */
int link_attach(Pump *pump, uint32_t number, int socket, bool softcan)
{
    Link *link = &pump->links[number];
    struct epoll_event readable = {EPOLLIN, {.u32 = number}};
    if (pump->stopped || link->socket >= 0 || link->outbox.ordinary.frames == NULL) {
        return EINVAL;
    }
    if (epoll_ctl(pump->poller, EPOLL_CTL_ADD, socket, &readable) != 0) {
        return errno;
    }
    link->socket = socket;
    link->softcan = softcan;
    link->bus_off = link->has_driver = false;
    link->lost = 0;
    return 0;
}

void link_detach(Pump *pump, uint32_t number)
{
    Link *link = &pump->links[number];
    if (link->socket >= 0) {
        epoll_ctl(pump->poller, EPOLL_CTL_DEL, link->socket, NULL);
        outbox_clear(pump, number, LINK_DOWN);
    }
    link->socket = -1;
    link->unread_bytes = link->unsent_bytes = 0;
}

/* At bus-off the kernel takes frames and throws them away, so they are dropped here, and counted. */
void link_set_bus_off(Pump *pump, uint32_t number, bool bus_off)
{
    pump->links[number].bus_off = bus_off;
    if (bus_off) {
        outbox_clear(pump, number, BUS_OFF);
    }
}

static void lose(Pump *pump, uint32_t number, int cause)
{
    link_detach(pump, number);
    pump->links[number].lost = cause;
}

/* ---- Reading. Each function returns how many frames it has read, or -1 with errno set. ---- */

static int read_socketcan(const Link *link, Frame *frames, double *times)
{
    struct iovec parts[BATCH_FRAMES];
    struct mmsghdr headers[BATCH_FRAMES];
    _Alignas(struct cmsghdr) char stamps[BATCH_FRAMES][CMSG_SPACE(2 * sizeof(long))];
    for (uint32_t at = 0; at < BATCH_FRAMES; at++) {
        parts[at] = (struct iovec){&frames[at], CANFD_MTU};
        headers[at].msg_hdr = (struct msghdr){.msg_iov = &parts[at],
                                              .msg_iovlen = 1,
                                              .msg_control = stamps[at],
                                              .msg_controllen = sizeof stamps[at]};
    }
    int read = recvmmsg(link->socket, headers, BATCH_FRAMES, MSG_DONTWAIT, NULL);
    for (int at = 0; at < read; at++) {
        frames[at].flags = headers[at].msg_len == CANFD_MTU ? (uint8_t)(frames[at].flags | FLAG_FD) : 0U;
        if (headers[at].msg_hdr.msg_controllen != 0) {
            long stamp[2]; /* seconds and microseconds, in the old form of SO_TIMESTAMP that the link has set
                            */
            memcpy(stamp, &stamps[at][CMSG_LEN(0)], sizeof stamp);
            times[at] = (double)stamp[0] + 1e-6 * (double)stamp[1];
        }
    }
    return read;
}

static int read_softcan(Link *link, Frame *frames)
{
    size_t size = link->unread_bytes;
    memcpy(frames, &link->unread, size);
    ssize_t got = recv(link->socket, (char *)frames + size, BATCH_FRAMES * CANFD_MTU - size, MSG_DONTWAIT);
    if (got <= 0) {
        errno = got == 0 ? ECONNRESET : errno;
        return -1;
    }
    size += (size_t)got;
    size_t whole = size / CANFD_MTU;
    link->unread_bytes = size % CANFD_MTU;
    memcpy(&link->unread, &frames[whole], link->unread_bytes);
    for (size_t at = 0; at < whole; at++) {
        frames[at].can_id = le32toh(frames[at].can_id);
        frames[at].flags = (frames[at].flags & FLAG_FD) != 0 ? frames[at].flags : 0U;
    }
    return (int)whole;
}

static void take_error_frame(Pump *pump, uint32_t number, const Frame *frame)
{
    bool names_state =
        (frame->can_id & CAN_ERR_CRTL) != 0 && frame->len > 1 && (frame->data[1] & STATES) != 0;
    if (names_state || (frame->can_id & (CAN_ERR_BUSOFF | CAN_ERR_RESTARTED)) != 0) {
        link_set_bus_off(pump, number, (frame->can_id & CAN_ERR_BUSOFF) != 0);
    }
    if (!backlog_put(pump, ITEM_FRAME, number, frame)) {
        count(pump, number, OVERFLOWS);
    }
}

/* `timestamp` and `wall_time` count as CLOCK_REALTIME does. The first is 0 if it is not known. */
static void take_in(Pump *pump, uint32_t number, const Frame *frame, double timestamp, double wall_time)
{
    Link *link = &pump->links[number];
    if (link->softcan && frame->can_id == HUB_TIMESTAMP) {
        link->hub_time = 1e-9 * (4294967296.0 * secoc_read(frame->data, 4) + secoc_read(&frame->data[4], 4));
        return;
    }
    if (link->softcan && frame->can_id == HUB_OVERFLOW) {
        pump->rows[number][OVERFLOWS] += secoc_read(&frame->data[4], 4);
        pump->backlog.news = true;
        return;
    }
    if (frame->len > CANFD_MAX_DLEN || (frame->flags != 0 && !link->fd)) {
        return;
    }
    count(pump, number, CARRIED);
    pump->source = number;
    pump->arrived = pump->now - (timestamp > 0 && timestamp < wall_time ? wall_time - timestamp : 0);
    pump->chain.count = 0;
    if ((frame->can_id & CAN_ERR_FLAG) != 0) {
        take_error_frame(pump, number, frame);
        return;
    }
    link->bus_off = link->bus_off && link->has_driver;
    chain_visit(pump, number, frame->can_id);
    route_frame(pump, number, frame);
    chain_finish(pump);
}

void link_read(Pump *pump, uint32_t number)
{
    Link *link = &pump->links[number];
    Frame frames[BATCH_FRAMES];
    double times[BATCH_FRAMES] = {0};
    struct timespec wall;
    if (link->socket < 0) {
        return;
    }
    int read = link->softcan ? read_softcan(link, frames) : read_socketcan(link, frames, times);
    if (read < 0 && errno != EAGAIN && errno != EINTR) {
        lose(pump, number, errno);
    }
    clock_gettime(CLOCK_REALTIME, &wall);
    double wall_time = (double)wall.tv_sec + 1e-9 * (double)wall.tv_nsec;
    for (int at = 0; at < read; at++) {
        take_in(pump, number, &frames[at], link->softcan ? link->hub_time : times[at], wall_time);
    }
}

/* ---- Writing. Each function returns how many frames it has written, or -1 with errno set. ---- */

static int write_socketcan(const Link *link, const Frame *frames, uint32_t count)
{
    struct iovec parts[BATCH_FRAMES];
    struct mmsghdr headers[BATCH_FRAMES];
    for (uint32_t at = 0; at < count; at++) {
        parts[at] =
            (struct iovec){(void *)(uintptr_t)&frames[at], frames[at].flags != 0 ? CANFD_MTU : CAN_MTU};
        headers[at].msg_hdr = (struct msghdr){.msg_iov = &parts[at], .msg_iovlen = 1};
    }
    return sendmmsg(link->socket, headers, count, NEVER_WAIT);
}

/* Whether the rest of a frame that was cut in two has gone out. */
static bool finish_unsent(Link *link)
{
    while (link->unsent_bytes != 0) {
        const char *rest = (const char *)&link->unsent + CANFD_MTU - link->unsent_bytes;
        ssize_t sent = send(link->socket, rest, link->unsent_bytes, NEVER_WAIT);
        if (sent < 0) {
            return false;
        }
        link->unsent_bytes -= (size_t)sent;
    }
    return true;
}

static int write_softcan(Link *link, const Frame *frames, uint32_t count)
{
    Frame records[BATCH_FRAMES];
    if (!finish_unsent(link)) {
        return -1;
    }
    for (uint32_t at = 0; at < count; at++) {
        records[at] = frames[at];
        records[at].can_id = htole32(frames[at].can_id);
    }
    ssize_t sent = send(link->socket, records, count * CANFD_MTU, NEVER_WAIT);
    if (sent < 0) {
        return -1;
    }
    size_t whole = (size_t)sent / CANFD_MTU, cut = (size_t)sent % CANFD_MTU;
    if (cut != 0) {
        link->unsent = records[whole++];
        link->unsent_bytes = CANFD_MTU - cut;
    }
    return (int)whole;
}

static Outcome refusal(Pump *pump, uint32_t number, int cause)
{
    if (cause == EAGAIN || cause == ENOBUFS || cause == EINTR) {
        return QUEUE_FULL;
    }
    if (cause == EINVAL && !pump->links[number].softcan) { /* the interface takes no CAN FD frames */
        return UNFIT;
    }
    lose(pump, number, cause);
    return LINK_DOWN;
}

/* Write as many as the link takes. If it takes none, `why` says why it has refused the first. */
static uint32_t write_some(Pump *pump, uint32_t number, const Frame *frames, uint32_t count, Outcome *why)
{
    Link *link = &pump->links[number];
    if (link->socket < 0) {
        *why = LINK_DOWN;
        return 0;
    }
    int written = link->softcan ? write_softcan(link, frames, count) : write_socketcan(link, frames, count);
    *why = written < 0 ? refusal(pump, number, errno) : CARRIED;
    link->outbox.retry_at = pump->now + RETRY_S;
    return written < 0 ? 0U : (uint32_t)written;
}

/* A frame that has to wait in the outbox counts as carried. */
static void flush(Pump *pump, uint32_t number)
{
    Link *link = &pump->links[number];
    uint32_t done = 0;
    while (done < link->batched) {
        Outcome outcome = QUEUE_FULL;
        uint32_t settled = 0;
        if (link->bus_off) {
            outcome = BUS_OFF;
        } else if (outbox_count(&link->outbox) == 0) {
            settled = write_some(pump, number, &link->batch[done], link->batched - done, &outcome);
        }
        if (outcome == QUEUE_FULL) {
            outbox_put(pump, number, &link->batch[done]);
            outcome = CARRIED;
        } else if (outcome != CARRIED) {
            count(pump, number, outcome);
        }
        double now = pump_clock(pump);
        for (uint32_t end = done + secoc_max(settled, 1); done < end; done++) {
            count_fate(pump, link->accounts[done], outcome, now - link->arrived[done]);
        }
    }
    link->batched = 0;
}

void links_flush(Pump *pump)
{
    for (uint32_t number = 0; number < pump->link_count; number++) {
        flush(pump, number);
    }
}

static Outcome obstacle(const Link *link, const Frame *frame)
{
    if (link->socket < 0) {
        return LINK_DOWN;
    }
    if (link->bus_off) {
        return BUS_OFF;
    }
    return frame_fits(frame) && (frame->flags == 0 || link->fd) ? CARRIED : UNFIT;
}

/* Add a frame to the batch, or say why it is dropped at once. Either way its fate will be counted. */
Outcome link_transmit(Pump *pump, uint32_t number, const Frame *frame, Account account)
{
    Link *link = &pump->links[number];
    Outcome dropped = obstacle(link, frame);
    link->offered++;
    if (dropped != CARRIED) {
        count(pump, number, dropped);
        count_fate(pump, account, dropped, 0);
        return dropped;
    }
    if (link->batched == BATCH_FRAMES) {
        flush(pump, number);
    }
    Frame *place = &link->batch[link->batched];
    *place = (Frame){.can_id = frame->can_id, .len = frame->len, .flags = frame->flags};
    memcpy(place->data, frame->data, frame->len); /* and nothing that lies behind it */
    link->accounts[link->batched] = account;
    link->arrived[link->batched++] = pump->arrived;
    return CARRIED;
}

void link_retry(Pump *pump, uint32_t number)
{
    Link *link = &pump->links[number];
    Outcome outcome = CARRIED;
    if (pump->now < link->outbox.retry_at) {
        return;
    }
    link->outbox.retry_at = pump->now + RETRY_S;
    if (!finish_unsent(link)) {
        outcome = refusal(pump, number, errno);
    }
    while (outcome == CARRIED || outcome == UNFIT) {
        const Frame *next = outbox_peek(pump, number);
        if (next == NULL) {
            return;
        }
        write_some(pump, number, next, 1, &outcome);
        if (outcome == UNFIT) {
            count(pump, number, UNFIT);
        }
        if (outcome == CARRIED || outcome == UNFIT) {
            outbox_pop(pump, number);
        }
    }
}
