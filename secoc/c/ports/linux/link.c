#include "link.h"

#include <endian.h>
#include <errno.h>
#include <linux/can/error.h>
#include <linux/can/raw.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define PATIENCE_S 10
#define GREETING_BYTES 1400U /* a name of 200 characters, each of which may be escaped */

static bool fail(secoc_link *link)
{
    int cause = errno;
    if (link->socket >= 0) {
        (void)close(link->socket);
    }
    link->socket = -1;
    errno = cause;
    return false;
}

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    return ((value != NULL) && (value[0] != '\0')) ? value : NULL;
}

/* Where the Python programs put the hub. Others must not be able to write to its folder. */
static bool find_hub(struct sockaddr_un *address)
{
    const char *hub = setting("SECOC_SOFTCAN");
    const char *runtime = setting("SECOC_RUNTIME_DIR");
    const char *temporary = setting("TMPDIR");
    char folder[sizeof address->sun_path];
    struct stat status;
    if (runtime != NULL) {
        (void)snprintf(folder, sizeof folder, "%s", runtime);
    } else {
        (void)snprintf(folder, sizeof folder, "%s/secoc-%u", (temporary != NULL) ? temporary : "/tmp",
                       getuid());
    }
    if ((hub == NULL) && (stat(folder, &status) == 0) &&
        ((status.st_uid != getuid()) || ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0U))) {
        errno = EACCES;
        return false;
    }
    int length = (hub != NULL)
                     ? snprintf(address->sun_path, sizeof address->sun_path, "%s", hub)
                     : snprintf(address->sun_path, sizeof address->sun_path, "%s/softcan.sock", folder);
    errno = ENAMETOOLONG;
    return (size_t)length < sizeof address->sun_path;
}

/* One line of JSON names the channel, and the hub answers with one byte. */
static bool greet_hub(int hub, const char *channel)
{
    char greeting[GREETING_BYTES];
    size_t used = (size_t)snprintf(greeting, sizeof greeting, "{\"channel\":\"");
    for (const char *at = channel; (*at != '\0') && (used < (sizeof greeting - 16U)); at++) {
        unsigned char byte = (unsigned char)*at;
        if ((byte < 0x20U) || (byte == '"') || (byte == '\\')) {
            used += (size_t)snprintf(&greeting[used], sizeof greeting - used, "\\u%04x", byte);
        } else {
            greeting[used] = *at;
            used++;
        }
    }
    used += (size_t)snprintf(&greeting[used], sizeof greeting - used, "\"}\n");
    errno = ECONNRESET;
    return (send(hub, greeting, used, MSG_NOSIGNAL) == (ssize_t)used) && (recv(hub, greeting, 1U, 0) == 1);
}

static bool open_softcan(secoc_link *link, const char *channel)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    struct timeval patience = {.tv_sec = PATIENCE_S};
    link->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return (link->socket >= 0) && find_hub(&address) &&
           (setsockopt(link->socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0) &&
           (setsockopt(link->socket, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) == 0) &&
           (connect(link->socket, (const struct sockaddr *)&address, sizeof address) == 0) &&
           greet_hub(link->socket, channel);
}

static bool open_socketcan(secoc_link *link, const char *channel)
{
    struct sockaddr_can address = {.can_family = AF_CAN, .can_ifindex = (int)if_nametoindex(channel)};
    int on = 1;
    can_err_mask_t errors = CAN_ERR_BUSOFF | CAN_ERR_RESTARTED | CAN_ERR_CRTL;
    if (address.can_ifindex == 0) {
        return false;
    }
    link->socket = socket(PF_CAN, SOCK_RAW | SOCK_CLOEXEC, CAN_RAW);
    return (link->socket >= 0) &&
           (setsockopt(link->socket, SOL_CAN_RAW, CAN_RAW_FD_FRAMES, &on, sizeof on) == 0) &&
           (setsockopt(link->socket, SOL_CAN_RAW, CAN_RAW_RECV_OWN_MSGS, &on, sizeof on) == 0) &&
           (setsockopt(link->socket, SOL_CAN_RAW, CAN_RAW_ERR_FILTER, &errors, sizeof errors) == 0) &&
           (setsockopt(link->socket, SOL_SOCKET, SO_RXQ_OVFL, &on, sizeof on) == 0) &&
           (bind(link->socket, (const struct sockaddr *)&address, sizeof address) == 0);
}

bool secoc_link_open(secoc_link *link, const char *interface, const char *channel)
{
    link->socket = -1;
    link->filled = 0U;
    link->dropped = 0U;
    link->controller = SECOC_CONTROLLER_ACTIVE;
    (void)memset(link->pending, 0, sizeof link->pending);
    link->is_softcan = strcmp(interface, "softcan") == 0;
    if (!link->is_softcan && (strcmp(interface, "socketcan") != 0)) {
        errno = EPROTONOSUPPORT;
        return false;
    }
    return (link->is_softcan ? open_softcan(link, channel) : open_socketcan(link, channel)) || fail(link);
}

/* A full queue loses the frame, and leaves the link open. */
bool secoc_link_write(secoc_link *link, const secoc_frame *frame)
{
    uint32_t id = link->is_softcan ? htole32(frame->id) : frame->id;
    struct canfd_frame raw = {.can_id = id, .len = (uint8_t)frame->length, .flags = frame->flags};
    size_t size = (link->is_softcan || ((frame->flags & SECOC_FD) != 0U)) ? CANFD_MTU : CAN_MTU;
    if (link->socket < 0) {
        errno = ENETDOWN;
        return false;
    }
    (void)memcpy(raw.data, frame->data, frame->length);
    /* The hub is a stream, in which a frame must not be left half written. It reads at once. */
    if (send(link->socket, &raw, size, MSG_NOSIGNAL | (link->is_softcan ? 0 : MSG_DONTWAIT)) ==
        (ssize_t)size) {
        link->pending[frame->id % SECOC_LINK_PENDING_IDS] = !link->is_softcan;
        return true;
    }
    return link->is_softcan && fail(link);
}

bool secoc_link_pending(const secoc_link *link, uint32_t id)
{
    return link->pending[id % SECOC_LINK_PENDING_IDS];
}

/* Not every driver says that it has restarted, but any frame shows that. */
static secoc_controller controller_by(const secoc_link *link, uint32_t id)
{
    const uint8_t *data = link->incoming.data;
    if ((id & CAN_ERR_FLAG) == 0U) {
        return (link->controller == SECOC_CONTROLLER_BUS_OFF) ? SECOC_CONTROLLER_OVERRUN : link->controller;
    }
    if ((id & CAN_ERR_BUSOFF) != 0U) {
        return SECOC_CONTROLLER_BUS_OFF;
    }
    bool has_lost = ((id & CAN_ERR_CRTL) != 0U) && ((data[1] & CAN_ERR_CRTL_RX_OVERFLOW) != 0U);
    return (has_lost || ((id & CAN_ERR_RESTARTED) != 0U)) ? SECOC_CONTROLLER_OVERRUN : link->controller;
}

static void note_drops(secoc_link *link, struct msghdr *header)
{
    const struct cmsghdr *control = CMSG_FIRSTHDR(header);
    uint32_t dropped = link->dropped;
    if ((control != NULL) && (control->cmsg_type == SO_RXQ_OVFL)) {
        (void)memcpy(&dropped, CMSG_DATA(control), sizeof dropped);
    }
    link->controller = (dropped != link->dropped) ? SECOC_CONTROLLER_OVERRUN : link->controller;
    link->dropped = dropped;
}

bool secoc_link_read(secoc_link *link, secoc_frame *frame)
{
    struct canfd_frame *raw = &link->incoming;
    while (link->socket >= 0) {
        struct iovec room = {&((uint8_t *)raw)[link->filled], CANFD_MTU - link->filled};
        struct cmsghdr controls[2];
        struct msghdr header = {
            .msg_iov = &room, .msg_iovlen = 1U, .msg_control = controls, .msg_controllen = sizeof controls};
        ssize_t size = recvmsg(link->socket, &header, MSG_DONTWAIT);
        if ((size < 0) && ((errno == EAGAIN) || (errno == EINTR))) {
            return false;
        }
        if (size <= 0) {
            errno = (size == 0) ? ECONNRESET : errno;
            return fail(link);
        }
        link->filled = link->is_softcan ? ((link->filled + (size_t)size) % CANFD_MTU) : 0U;
        uint32_t id = link->is_softcan ? le32toh(raw->can_id) : raw->can_id;
        if (!link->is_softcan) {
            note_drops(link, &header);
            link->controller = controller_by(link, id);
        }
        if ((header.msg_flags & MSG_CONFIRM) != 0) { /* our own, which is now on the bus */
            link->pending[id % SECOC_LINK_PENDING_IDS] = false;
            continue;
        }
        if ((link->filled == 0U) && ((id & CAN_ERR_FLAG) == 0U) && (raw->len <= CANFD_MAX_DLEN)) {
            bool is_fd = link->is_softcan ? ((raw->flags & SECOC_FD) != 0U) : ((size_t)size == CANFD_MTU);
            frame->data = raw->data;
            frame->id = id;
            frame->length = raw->len;
            frame->flags = is_fd ? (uint8_t)(raw->flags | SECOC_FD) : 0U;
            return true;
        }
    }
    return false;
}

/* It waits until the hub has passed on what was sent. */
void secoc_link_close(secoc_link *link)
{
    if ((link->socket >= 0) && link->is_softcan && (shutdown(link->socket, SHUT_WR) == 0)) {
        while (recv(link->socket, &link->incoming, sizeof link->incoming, 0) > 0) {
        }
    }
    (void)fail(link);
}
