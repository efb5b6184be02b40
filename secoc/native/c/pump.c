/* The pump's life and its thread, which never waits for Python. */
#include "pump.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define READY_LINKS 16
#define SHORTEST_SLICE_NS 100000U

static bool open_descriptors(Pump *pump)
{
    struct epoll_event readable = {EPOLLIN, {.u32 = NONE}};
    pump->poller = epoll_create1(EPOLL_CLOEXEC);
    pump->waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    pump->backlog.bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return pump->backlog.bell >= 0 && epoll_ctl(pump->poller, EPOLL_CTL_ADD, pump->waker, &readable) == 0;
}

/* Returns NULL and sets errno if it fails. */
Pump *pump_new(uint32_t link_count, uint32_t end_count)
{
    Pump *pump = calloc(1, sizeof *pump);
    if (pump == NULL) {
        return NULL;
    }
    pthread_mutex_init(&pump->turnstile, NULL);
    pthread_mutex_init(&pump->lock, NULL);
    pump->halves_due = pump->sleeps_until = INFINITY;
    pump->links = calloc(link_count + 1U, sizeof *pump->links);
    pump->evidence = calloc(end_count + 1U, sizeof *pump->evidence);
    if ((pump->ends = aligned_alloc(CACHE_LINE, (end_count + 1U) * sizeof *pump->ends)) != NULL) {
        memset(pump->ends, 0, (end_count + 1U) * sizeof *pump->ends);
    }
    pump->backlog.capacity = secoc_max(link_count, 1) * BACKLOG_ITEMS;
    pump->backlog.usual.items = malloc(pump->backlog.capacity * sizeof(Item));
    pump->backlog.last.items = malloc(pump->backlog.capacity * sizeof(Item));
    if (open_descriptors(pump) && pump->links != NULL && pump->ends != NULL && pump->evidence != NULL &&
        pump->backlog.usual.items != NULL && pump->backlog.last.items != NULL) {
        pump->link_count = link_count;
        pump->end_count = end_count;
        for (uint32_t link = 0; link < link_count; link++) {
            pump->links[link].socket = -1;
        }
        verifier_begin(pump);
        if (counts_grow(pump, link_count + end_count) && table_make(&pump->table, pump, 0, 0)) {
            return pump;
        }
    }
    int cause = errno;
    pump_free(pump);
    errno = cause;
    return NULL;
}

void pump_free(Pump *pump)
{
    pump_stop(pump);
    for (uint32_t link = 0; link < pump->link_count; link++) {
        free(pump->links[link].outbox.ordinary.frames); /* and with it the other lane */
    }
    for (uint32_t end = 0; end < pump->end_count; end++) {
        free(pump->ends[end].halves);
    }
    close(pump->poller);
    close(pump->waker);
    close(pump->backlog.bell);
    table_free(&pump->table);
    free(pump->backlog.usual.items);
    free(pump->backlog.last.items);
    free(pump->buckets);
    free(pump->rows);
    free(pump->ends);
    free(pump->evidence);
    free(pump->links);
    free(pump);
}

/* A plain mutex would let a saturated pump take it again and again, before Python's thread had woken. */
void pump_lock(Pump *pump)
{
    pthread_mutex_lock(&pump->turnstile);
    pthread_mutex_lock(&pump->lock);
    pthread_mutex_unlock(&pump->turnstile);
}

/* Tell each thread what the work under the lock has left for it. */
void pump_unlock(Pump *pump)
{
    backlog_ring(pump);
    if (pump->running && pump_deadline(pump) < pump->sleeps_until) {
        pump->sleeps_until = -INFINITY;
        eventfd_write(pump->waker, 1);
    }
    pthread_mutex_unlock(&pump->lock);
}

/* The clock of `secoc.runtime.clock`. Without its thread, the pump has the time that it was told. */
double pump_clock(const Pump *pump)
{
    struct timespec now;
    if (!pump->running) {
        return pump->now;
    }
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

double pump_deadline(const Pump *pump)
{
    double deadline = pump->halves_due;
    for (uint32_t number = 0; number < pump->link_count; number++) {
        const Link *link = &pump->links[number];
        if ((outbox_count(&link->outbox) != 0 || link->unsent_bytes != 0) &&
            link->outbox.retry_at < deadline) {
            deadline = link->outbox.retry_at;
        }
    }
    return deadline;
}

static void turn(Pump *pump, const struct epoll_event *ready, int ready_count)
{
    if (pump->now >= pump_deadline(pump)) {
        for (uint32_t link = 0; link < pump->link_count; link++) {
            link_retry(pump, link);
        }
        links_flush(pump);
    }
    for (int at = 0; at < ready_count; at++) {
        eventfd_t ignored;
        if (ready[at].data.u32 == NONE) {
            eventfd_read(pump->waker, &ignored);
        } else {
            link_read(pump, ready[at].data.u32);
            links_flush(pump);
        }
    }
    /* After the reads, since the other half may have come while the thread was held up. */
    if (pump->now >= pump->halves_due) {
        companions_expire(pump);
        links_flush(pump);
    }
}

/* One turn with no thread and no waiting, for a driver that has its own clock. */
void pump_step(Pump *pump, double now)
{
    struct epoll_event ready[READY_LINKS];
    int ready_count = epoll_wait(pump->poller, ready, READY_LINKS, 0);
    pump->now = now;
    turn(pump, ready, ready_count);
}

static int wait_ms(const Pump *pump)
{
    if (isinf(pump->sleeps_until)) {
        return -1;
    }
    double left_s = pump->sleeps_until - pump_clock(pump);
    return left_s > 0 ? (int)(1000 * left_s + 0.999) : 0;
}

/* The kernel's `sched_attr`, which older C libraries lack. */
typedef struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_ns, deadline_ns, period_ns;
} Scheduling;

/*
 * From Linux 6.12 on, a thread with short slices need not wait for the end of another's long one, such as
 * Python's during a key change. It needs no privilege, and older kernels ignore it.
 */
static void ask_for_short_slices(void)
{
    Scheduling scheduling = {0};
    if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0) == 0 &&
        scheduling.policy == SCHED_OTHER) {
        scheduling.slice_ns = SHORTEST_SLICE_NS;
        syscall(SYS_sched_setattr, 0, &scheduling, 0);
    }
}

static void *run(void *context)
{
    Pump *pump = context;
    struct epoll_event ready[READY_LINKS];
    ask_for_short_slices();
    pump_lock(pump);
    while (!pump->stopped) {
        pump->sleeps_until = pump_deadline(pump);
        int timeout_ms = wait_ms(pump);
        pump_unlock(pump);
        int ready_count = epoll_wait(pump->poller, ready, READY_LINKS, timeout_ms);
        pump_lock(pump);
        pump->now = pump_clock(pump);
        turn(pump, ready, ready_count);
    }
    pump_unlock(pump);
    return NULL;
}

/* Returns an errno. */
int pump_start(Pump *pump)
{
    sigset_t all, before;
    if (pump->running || pump->stopped) {
        return EINVAL;
    }
    /* Touch it now, so that the first stall of Python costs no page faults and does not look like a leak. */
    if (pump->backlog.usual.count == 0) {
        memset(pump->backlog.usual.items, 0, pump->backlog.capacity * sizeof(Item));
    }
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pump->running = true;
    int cause = pthread_create(&pump->thread, NULL, run, pump);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (cause != 0) {
        pump->running = false;
        return cause;
    }
    pthread_setname_np(pump->thread, "secoc-pump");
    return 0;
}

/* For good: it lets go of its sockets and wipes its keys. */
void pump_stop(Pump *pump)
{
    pump_lock(pump);
    pump->stopped = true;
    for (uint32_t link = 0; link < pump->link_count; link++) {
        link_detach(pump, link);
    }
    for (uint32_t end = 0; end < pump->end_count; end++) {
        standing_free(&pump->ends[end].standing);
    }
    pump_unlock(pump);
    if (pump->running) {
        eventfd_write(pump->waker, 1);
        pthread_join(pump->thread, NULL);
        pump->running = false;
    }
}
