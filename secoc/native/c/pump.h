/*
 * The pump reads frames, verifies, routes and signs them, and writes them, without Python.
 *
 * Python sends down the table, the keys and the periods. Up come counts, and the frames that the pump does
 * not own. One lock guards it all, and the functions here expect their caller to hold it.
 */
#ifndef SECOC_PUMP_H
#define SECOC_PUMP_H

#include <linux/can.h>
#include <pthread.h>

#include "frames.h"
#include "secoc_aes.h"

#define BATCH_FRAMES 64U    /* read or written in one call, so that a flooded bus cannot hold up another */
#define BACKLOG_ITEMS 1024U /* for each link, so that a flooded bus takes no room from another */
#define DEFERRED_ITEMS 256U /* beyond these, a frame that fails is not tried again */
#define CHAIN_VISITS 64U
#define CHAIN_FRAMES 256U
#define COMPANION_PAYLOADS 32U
#define REMEMBERED_PDUS 128U
#define SEGMENT_CAPACITY 2400U /* four transfers of 4,095 bytes */
#define TRANSFER_PATTERNS 4U
#define LATENCY_BUCKETS 10U
#define CACHE_LINE 64U
#define NONE UINT32_MAX
#define FLAG_FD 0x04U

typedef struct canfd_frame Frame; /* a classic frame has no flags */
typedef struct Pump Pump;

/* ---- Counts. Each link, end and route has a row of them, which Python collects and clears. ---- */

typedef enum {
    CARRIED, /* sent, verified, or read from a link */
    UNVERIFIED,
    OVERFLOWS,
    BAD_MAC,
    REPLAY,
    REORDERED,
    LATE,
    BAD_LINK,
    BAD_LENGTH,
    NO_TRAILER,
    NO_PAYLOAD,
    WRONG_FRAME_TYPE,
    NO_KEY,
    NO_SYNC,
    UNAVAILABLE,
    COUNTER_SPENT,
    LINK_DOWN,
    BUS_OFF,
    UNFIT,
    QUEUE_FULL,
    TOO_OLD,
    RATE_LIMIT,
    OTHER_MESSAGE,
    OTHER_DESTINATION,
    OWN_ID,
    RESYNC,
    LATENCY_NS,
    FIRST_BUCKET,
    COLUMNS = FIRST_BUCKET + LATENCY_BUCKETS
} Outcome;

typedef uint64_t Row[COLUMNS];

/* Whom to count a frame for, once its fate is known. Either row may be NONE. */
typedef struct {
    uint32_t route;
    uint32_t sender;
    bool plain; /* its sender is in observe mode, and could not secure it */
} Account;

/* ---- Ends: the sender or the receiver of one message ---- */

typedef struct {
    uint32_t period;
    uint32_t floor;
    double trusted_until;
} Clock;

/* It lives as long as Python's handle to it, whatever becomes of keys and tables. */
typedef struct {
    const Clock *clock;
    secoc_freshness last;
    secoc_freshness before; /* the last one accepted in an earlier period */
    uint32_t gap_period;    /* `secoc.core.freshness.periods.Gap` explains these two */
    uint32_t gap_wraps;
} Counter;

typedef struct {
    secoc_key cmac;
    secoc_aes aes;
    Counter *counter;
} Key;

/* What Python may change about an end. */
typedef struct {
    Key first; /* the likeliest, and usually the only one */
    Key *others;
    uint32_t key_count;
    Outcome lacking;   /* while it has none */
    double unbroken_s; /* once its time is in doubt, the message goes on only with shorter gaps */
    bool observe;
    bool listening; /* what passes by before a node's first keys is not a rejection */
    bool diverted;  /* its frames go to Python, which holds them until the time is known */
} Standing;

/* Half of a companion PDU that waits for the other. */
typedef struct {
    Frame frame;
    double until;
    double arrived;
    bool counted; /* a trailer has failed against it, which was its rejection */
    bool passed;  /* a later payload has found its trailer */
    bool delivered;
} Half;

typedef struct {
    uint32_t count;
    Half early; /* a trailer that no payload was waiting for */
    bool has_early;
    bool paired;                       /* in observe mode, payloads wait only while trailers are coming */
    Half payloads[COMPANION_PAYLOADS]; /* the oldest first */
} Halves;

/* What only a rejection reads. */
typedef struct {
    double failed_at;
    Outcome suspected_of;
    Frame suspect;                    /* the latest that it has refused */
    uint32_t recent[REMEMBERED_PDUS]; /* hashes of those that it has accepted, only to name the reason */
} Evidence;

/* All that a usual frame reads lies here, in three cache lines, apart from its counter and OpenSSL's key. */
typedef struct {
    _Alignas(CACHE_LINE) secoc_layout layout;
    uint16_t data_id;
    uint8_t carrier;
    uint8_t dbc_length;
    uint8_t flags; /* of its frames of up to 8 bytes */
    uint8_t fd_flags;
    uint32_t companion_id;
    uint32_t link;
    uint32_t row;
    uint32_t in_backlog; /* while any of its frames wait there, later ones must too */
    uint32_t accepted;
    double carried_at; /* when it last sealed a PDU, or when the last one that verified had arrived */
    Halves *halves;
    Evidence *evidence;
    Standing standing;
} End;

/* ---- The table ---- */

typedef enum {
    HOP_RELAY,
    HOP_SECURE,
    HOP_PYTHON,
    HOP_PYTHON_LAST,
    HOP_COUNT
} HopKind;

/* `secoc.native.records.PumpHop` explains the fields. */
typedef struct {
    uint8_t kind;
    uint8_t far_flags;
    uint8_t long_flags;
    uint8_t pad_to;
    uint8_t payload_start;
    uint8_t payload_end;
    bool resizes;
    bool resigns;
    bool keeps_flags;
    bool checks_name;
    uint32_t lengths[3];
    uint32_t target;
    uint32_t subject;
    uint32_t row;
    uint32_t value;
    uint32_t mask;
    uint32_t far_id;
    uint32_t kept_bits;
    uint32_t far_message;
    uint32_t destination;
    double rate_hz;
    double burst;
} Hop;

typedef struct {
    uint32_t first;
    uint32_t count;
} Hops;

/* What becomes of a frame once its own hops have had it. */
typedef enum {
    USE_PATTERNS,
    USE_NOTHING,
    USE_PYTHON,
    USE_GUARD, /* J1939: Python sees it before any hop does */
    USE_OWN_ID_IN_PYTHON,
    USE_RECEIVE,
    USE_OWN_ID,
    USE_LOOKALIKE
} Use;

/* `secoc.native.records.PumpEntry` explains the fields. */
typedef struct {
    Hops hops;
    uint32_t end;
    uint32_t message;
    uint32_t companion_id;
    uint8_t use;
    bool reserved;
    bool patient;
    bool segments;
    bool listed; /* or else the table's patterns say whether it carries segments */
} Entry;

typedef enum {
    BY_ID = 1,
    BY_ANY_DESTINATION,
    BY_PGN
} Match;

typedef struct {
    uint64_t key; /* 0 if it is free */
    Entry entry;
} Slot;

typedef struct {
    Hops patterns;
    bool middle; /* routes take up what the gateway itself sends here */
    bool j1939;
} Bus;

typedef struct {
    uint32_t value;
    uint32_t mask;
} Pattern;

typedef struct {
    Hop *hops;
    Hops *exits; /* by end */
    Bus *buses;  /* by link */
    Slot *slots;
    uint32_t slot_mask;
    Pattern transfer_ids[TRANSFER_PATTERNS];
    uint32_t transfer_id_count;
    double latency_limits[LATENCY_BUCKETS];
} Table;

/* A rate limit's state. It is kept by row, and so outlasts a reload. */
typedef struct {
    double owed;
    double at;
} Bucket;

/* The ids that one frame has had on its way through the routes. A pattern takes none of them again. */
typedef struct {
    uint32_t count;
    uint32_t ids[CHAIN_VISITS];
    uint8_t links[CHAIN_VISITS];
} Chain;

/* ---- Links ---- */

typedef struct {
    Frame frame;
    double until;
    uint64_t order;
    uint32_t rank;
} Queued;

/* Sorted, so that the next to go is the last. */
typedef struct {
    Queued *frames;
    uint32_t count;
} Lane;

/* `secoc.runtime.outbox` is the reference. */
typedef struct {
    Lane ordinary;
    Lane segments;
    uint32_t capacity; /* of the first */
    uint64_t order;
    double max_age_s;
    double segment_left_at;
    double retry_at;
} Outbox;

typedef struct {
    int socket; /* -1 while the link is down; Python opens and closes it */
    int lost;   /* the errno that Python has yet to hear of */
    bool softcan;
    bool fd;
    bool bus_off;
    bool has_driver; /* which Python asks, so a frame that arrives proves nothing */
    uint32_t in_backlog;
    double hub_time; /* softcan: when the frames that follow came */
    Outbox outbox;
    uint64_t offered; /* frames, since the start */
    uint32_t batched;
    Account accounts[BATCH_FRAMES];
    double arrived[BATCH_FRAMES];
    Frame batch[BATCH_FRAMES];
    Frame unread; /* softcan is a stream, which may cut a frame in two */
    Frame unsent;
    size_t unread_bytes;
    size_t unsent_bytes;
} Link;

/* ---- The backlog: what waits for Python, in the order of its arrival ---- */

typedef enum {
    ITEM_FRAME,   /* on a link */
    ITEM_HOP,     /* for one of Python's hops */
    ITEM_RECEIVE, /* for an end */
    ITEM_SEND,    /* the same */
    ITEM_NEWS,    /* something was rejected or dropped */
    ITEM_LOST     /* a link */
} ItemKind;

typedef struct {
    ItemKind kind;
    uint32_t subject;
    uint32_t source; /* the link whose share it takes */
    double arrived;
    Frame frame;
    Chain chain;
} Item;

typedef struct {
    Item *items;
    uint32_t first;
    uint32_t count;
} Line;

typedef struct {
    Line usual;
    Line last;         /* for when no other waits */
    Line *taken;       /* Python is at work on its first item, unless this is NULL */
    uint32_t capacity; /* of each line */
    uint32_t frames;   /* any of which may bring a new period or new keys */
    bool news;
    bool muted;
    bool ringing;
    int bell; /* readable while Python has something to take */
} Backlog;

typedef struct {
    uint32_t link;
    Frame frame;
} Echo;

struct Pump {
    pthread_mutex_t turnstile;
    pthread_mutex_t lock;
    pthread_t thread;
    bool running;
    bool stopped;
    int poller;
    int waker;
    double now;
    double arrived;  /* of the frame in hand */
    uint32_t source; /* and its link */
    double sleeps_until;
    double halves_due;
    Link *links;
    End *ends;
    Evidence *evidence; /* by end */
    Row *rows;
    Bucket *buckets;
    uint32_t link_count;
    uint32_t end_count;
    uint32_t row_count;
    Outcome last_outcome;
    secoc_port port;
    secoc_crypto crypto;
    Table table;
    Backlog backlog;
    Chain chain;
    bool hears_itself;
    uint32_t echo_count;
    Echo echoes[CHAIN_FRAMES];
};

/* pump.c. The first six take the lock themselves, or need none. */
Pump *pump_new(uint32_t link_count, uint32_t end_count);
int pump_start(Pump *pump);
void pump_stop(Pump *pump);
void pump_free(Pump *pump);
void pump_lock(Pump *pump);
void pump_unlock(Pump *pump);
double pump_clock(const Pump *pump);
double pump_deadline(const Pump *pump);
void pump_step(Pump *pump, double now);

/* counts.c */
bool counts_grow(Pump *pump, uint32_t row_count);
void count(Pump *pump, uint32_t row, Outcome outcome);
void count_fate(Pump *pump, Account account, Outcome outcome, double latency_s);

/* link.c */
int link_attach(Pump *pump, uint32_t link, int socket, bool softcan);
void link_detach(Pump *pump, uint32_t link);
void link_set_bus_off(Pump *pump, uint32_t link, bool bus_off);
void link_read(Pump *pump, uint32_t link);
Outcome link_transmit(Pump *pump, uint32_t link, const Frame *frame, Account account);
void link_retry(Pump *pump, uint32_t link);
void links_flush(Pump *pump);
bool frame_fits(const Frame *frame);

/* outbox.c */
void outbox_put(Pump *pump, uint32_t link, const Frame *frame);
const Frame *outbox_peek(Pump *pump, uint32_t link);
void outbox_pop(Pump *pump, uint32_t link);
void outbox_clear(Pump *pump, uint32_t link, Outcome dropped_as);
uint32_t outbox_count(const Outbox *outbox);
uint32_t outbox_backlog(const Outbox *outbox, uint32_t id);

/* table.c */
bool table_make(Table *table, const Pump *pump, uint32_t hop_count, uint32_t entry_count);
void table_add(Table *table, uint32_t link, Match match, uint32_t value, const Entry *entry);
const Entry *table_find(const Table *table, uint32_t link, uint32_t id);
bool table_has_segments(const Table *table, const Entry *entry, uint32_t id);
void table_free(Table *table);

/* router.c */
void route_frame(Pump *pump, uint32_t link, const Frame *frame);
void route_past_guard(Pump *pump, uint32_t link, const Frame *frame);
void route_delivery(Pump *pump, const End *end, const Frame *shown, const secoc_pdu *verified);
Outcome route_out(Pump *pump, uint32_t link, const Frame *frame, Account account);
void chain_visit(Pump *pump, uint32_t link, uint32_t id);
void chain_finish(Pump *pump);

/* verifier.c */
void verifier_begin(Pump *pump);
bool key_open(Key *key, const uint8_t *value, const secoc_layout *layout, Counter *counter);
void standing_free(Standing *standing);
bool is_adrift(const End *end, const Key *key, double at, double unbroken_s);
Outcome seal(Pump *pump, End *end, const secoc_pdu *pdu, uint8_t *trailer);
Outcome verify(Pump *pump, End *end, const secoc_pdu *pdu);
void give_up(Pump *pump, End *end, const secoc_pdu *pdu, Outcome verdict, const Frame *frame);
void reject(Pump *pump, End *end, Outcome reason, const Frame *frame);

/* carriers.c and companion.c */
Outcome end_send(Pump *pump, End *end, const Frame *payload, uint32_t route);
Outcome end_send_now(Pump *pump, End *end, const Frame *payload, uint32_t route);
void end_receive(Pump *pump, End *end, const Frame *frame);
void end_receive_now(Pump *pump, End *end, const Frame *frame, bool may_wait);
void deliver_unverified(Pump *pump, const End *end, const Frame *shown);
bool split(secoc_pdu *pdu, const End *end, const Frame *frame, uint32_t trailer_bytes);
void companion_receive(Pump *pump, End *end, const Frame *frame, bool may_wait);
void companions_expire(Pump *pump);

/* backlog.c */
bool backlog_put(Pump *pump, ItemKind kind, uint32_t subject, const Frame *frame);
bool backlog_put_hop(Pump *pump, const Hop *hop, const Frame *frame);
bool backlog_defer(Pump *pump, End *end, const Frame *frame);
bool backlog_take(Pump *pump, Item *item);
bool backlog_take_hop(Pump *pump, Item *item);
double backlog_reached(const Pump *pump, const End *end);
bool backlog_wants_python(const Pump *pump);
void backlog_ring(Pump *pump);

static inline Key *key_at(Standing *standing, uint32_t number)
{
    return number == 0 ? &standing->first : &standing->others[number - 1U];
}

static inline uint32_t end_number(const Pump *pump, const End *end)
{
    return (uint32_t)(end - pump->ends);
}

#endif
