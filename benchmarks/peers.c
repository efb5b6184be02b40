/*
 * The benchmarks' helpers that must be faster than what they measure.
 *
 *   peers load NEAR FAR FILE   sends FILE's CAN FD frames on NEAR, and prints how many a second reach FAR
 *   peers copy HUB             copies bytes from softcan's channel `near` to `far`
 */
#define _GNU_SOURCE
#include <err.h>
#include <linux/can/raw.h>
#include <net/if.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

#define WINDOW 128 /* frames in flight, so that no forwarder is idle and no buffer overflows */
#define BATCH 32
#define MOST_FRAMES 100000

static struct canfd_frame frames[MOST_FRAMES];

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static int open_can(const char *interface, int listens)
{
    const int on = 1;
    const struct can_filter data = {0x100, CAN_SFF_MASK};
    const struct timeval patience = {10, 0};
    struct sockaddr_can address = {.can_family = AF_CAN, .can_ifindex = (int)if_nametoindex(interface)};
    int end = socket(AF_CAN, SOCK_RAW, CAN_RAW);
    if (setsockopt(end, SOL_CAN_RAW, CAN_RAW_FD_FRAMES, &on, sizeof on) != 0 ||
        setsockopt(end, SOL_CAN_RAW, CAN_RAW_FILTER, &data, listens ? sizeof data : 0) != 0 ||
        setsockopt(end, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) != 0 ||
        bind(end, (struct sockaddr *)&address, sizeof address) != 0) {
        err(1, "%s", interface);
    }
    return end;
}

static int move(int end, struct canfd_frame *first, int count, int sending)
{
    struct iovec parts[BATCH];
    struct mmsghdr headers[BATCH];
    unsigned int size = count < BATCH ? (unsigned int)count : BATCH;
    for (unsigned int at = 0; at < size; at++) {
        parts[at] = (struct iovec){&first[at], CANFD_MTU};
        headers[at].msg_hdr = (struct msghdr){.msg_iov = &parts[at], .msg_iovlen = 1};
    }
    int moved =
        sending ? sendmmsg(end, headers, size, 0) : recvmmsg(end, headers, size, MSG_WAITFORONE, NULL);
    if (moved < 0) {
        err(1, sending ? "cannot send" : "frames were lost");
    }
    return moved;
}

static void load(const char *near_name, const char *far_name, const char *path)
{
    struct canfd_frame arrivals[BATCH];
    FILE *file = fopen(path, "rb");
    if (file == NULL) {
        err(1, "%s", path);
    }
    int count = (int)fread(frames, CANFD_MTU, MOST_FRAMES, file), sent = 0, arrived = 0;
    fclose(file);
    int near = open_can(near_name, 0), far = open_can(far_name, 1);
    double began = seconds();
    while (arrived < count) {
        if (sent < count && sent - arrived <= WINDOW - BATCH) {
            sent += move(near, &frames[sent], count - sent, 1);
        } else {
            arrived += move(far, arrivals, BATCH, 0);
        }
    }
    printf("%f\n", count / (seconds() - began));
}

static int open_softcan(const char *hub, const char *greeting)
{
    char answer;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", hub);
    int end = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(end, (struct sockaddr *)&address, sizeof address) != 0 ||
        send(end, greeting, strlen(greeting), 0) < 0 || recv(end, &answer, 1, 0) != 1) {
        err(1, "%s", hub);
    }
    return end;
}

/* It waits in `poll`, as whatever serves more than one bus must. */
static void copy(const char *hub)
{
    struct pollfd near = {open_softcan(hub, "{\"channel\": \"near\"}\n"), POLLIN, 0};
    int far = open_softcan(hub, "{\"channel\": \"far\"}\n");
    puts("ready");
    fflush(stdout);
    while (poll(&near, 1, -1) == 1) {
        ssize_t size = recv(near.fd, frames, 64 * CANFD_MTU, 0);
        if (size <= 0 || send(far, frames, (size_t)size, 0) != size) {
            return;
        }
    }
}

int main(int count, char **arguments)
{
    if (count == 5 && strcmp(arguments[1], "load") == 0) {
        load(arguments[2], arguments[3], arguments[4]);
    } else if (count == 3 && strcmp(arguments[1], "copy") == 0) {
        copy(arguments[2]);
    } else {
        errx(2, "usage: peers load NEAR FAR FILE, or peers copy HUB");
    }
    return 0;
}
