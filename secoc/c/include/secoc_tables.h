/* The tables that `secoc generate` writes, and the state that it sizes. Programs use "secoc.h" alone. */
#ifndef SECOC_TABLES_H
#define SECOC_TABLES_H

#include "secoc.h"
#include "secoc_config.h"

#ifdef __cplusplus
extern "C" {
#endif

#define SECOC_WITH_SEGMENTS (SECOC_WITH_ISOTP || SECOC_WITH_JOINING)

#define SECOC_NO_ID 0xFFFFFFFFU
#define SECOC_NO_INDEX 0xFFFFU
#define SECOC_TO_THE_END 0xFFFFU
#define SECOC_NAME_BYTES 8U
#define SECOC_SUBJECT_BYTES 6U
#define SECOC_NONCE_BYTES 15U
#define SECOC_TIME_FRAME_BYTES 8U
#define SECOC_TIMEKEEPERS 3U /* two ECUs and the key service */
#define SECOC_RUNS 3U        /* the one that it follows, the one that it sends in, and one more */
#define SECOC_BLOCK_WORDS 4U

/* ---- Constant tables ---- */

typedef uint8_t secoc_name[SECOC_NAME_BYTES];

typedef struct {
    uint16_t data_id;
    uint16_t least_length; /* of the payload */
    uint16_t length;
    uint16_t area_offset;
    uint16_t area_length; /* or SECOC_TO_THE_END */
    uint16_t link_position;
    uint16_t link_bits;
    uint8_t mac_bits;
    uint8_t freshness_bits;
    uint8_t header_bytes;
    uint8_t trailer_bytes;
    bool dynamic;
    bool addressed; /* the J1939 destination is under the MAC */
} secoc_layout;

enum {
    SECOC_INLINE,
    SECOC_APPEND,
    SECOC_COMPANION,
    SECOC_ISOTP
};

typedef struct {
    secoc_layout layout;
    uint32_t id;
    uint32_t companion_id;
    uint32_t timeout_ms; /* 0 if it has none */
    uint8_t digest[8];
    uint16_t number;
    uint16_t dbc_length;
    uint16_t stream;  /* the first of those that it receives; the one that it sends comes just before */
    uint16_t channel; /* for segments; if it both sends and receives, the next one is for receiving */
    uint8_t senders;  /* from which it receives */
    uint8_t carrier;
    uint8_t bus;
    uint8_t domain;
    uint8_t flags; /* of its frames of up to 8 bytes */
    uint8_t fd_flags;
    bool sends;
    bool sends_alone;
    bool observe;
} secoc_message;

/* All who share one bus's time. Speakers are numbered with the timekeepers first, in their order. */
typedef struct {
    const secoc_name *speakers;
    uint32_t own_id;
    uint32_t former_id; /* on which it speaks until an update that has moved its own is finished */
    secoc_name code;
    uint8_t sync_subject[SECOC_SUBJECT_BYTES];
    uint8_t pair_subjects[SECOC_TIMEKEEPERS][SECOC_SUBJECT_BYTES]; /* in its own place, its time key */
    uint16_t review_ms;
    uint8_t speaker_count;
    uint8_t timekeeper_count;
    uint8_t own_place;
    uint8_t bus;
} secoc_domain;

/* One direction of ISO-TP. Each bus's key channel is two of these: from the service, and then to it. */
typedef struct {
    uint32_t id;     /* on which this end sends segments or flow control */
    uint32_t buffer; /* an offset */
    uint16_t capacity;
    uint16_t message;     /* SECOC_NO_INDEX for key messages */
    uint16_t burst_ms;    /* how long the bus takes for a block of frames */
    uint8_t block_frames; /* these two are the receiving end's flow control */
    uint8_t separation;
    uint8_t bus;
    uint8_t flags;
    bool sends;
    bool flow_control;
} secoc_channel;

/* What an id is for, and what its `index` then numbers. */
enum {
    SECOC_ID_PLAIN,
    SECOC_ID_FOREIGN,        /* secured, and none of this node's business */
    SECOC_ID_MESSAGE,        /* a message, whose own id or companion id this is */
    SECOC_ID_LOOKALIKE,      /* a message, or SECOC_NO_INDEX */
    SECOC_ID_OTHER_SOURCE,   /* the same */
    SECOC_ID_REFUSED_SOURCE, /* the same */
    SECOC_ID_TRANSPORT,      /* J1939's connection management */
    SECOC_ID_FLOW_CONTROL,   /* a channel */
    SECOC_ID_KEYS,           /* a channel */
    SECOC_ID_TIME,           /* a domain */
    SECOC_ID_FORMER          /* plain once the store has the key whose subject is the index and the id */
};

typedef struct {
    uint32_t id;
    uint16_t index;
    uint8_t use;
    uint8_t speaker;
} secoc_id;

#define SECOC_REPORT_ENTRIES 7U

/* An id is looked up as it is. J1939 then leaves out its priority, its destination and its source in turn. */
#define SECOC_ID_LISTS 4U

/*
 * Sorted list n of a bus runs from `ids[starts[n]]` to just before `ids[starts[n + 1]]`. One more list has
 * the ids that an update has moved, and comes first until that is finished.
 */
typedef struct {
    uint16_t starts[SECOC_ID_LISTS + 2U];
} secoc_bus;

typedef struct {
    uint8_t code[SECOC_SUBJECT_BYTES];
    uint8_t agreement[4];
} secoc_subject;

typedef struct {
    const secoc_message *messages;
    const secoc_name *names;
    const uint8_t *senders; /* which name each stream's sender has */
    const secoc_domain *domains;
    const secoc_channel *channels; /* those for keys come first */
    const secoc_bus *buses;
    const secoc_id *ids;
    const secoc_subject *subjects; /* sorted */
    uint32_t period_ms;
    uint32_t run_ms;
    uint32_t report_ms[SECOC_REPORT_ENTRIES]; /* the pause after a report of 1 entry, of 2, and so on */
    secoc_name code;
    uint8_t version[4];
    uint8_t moves_subject[SECOC_SUBJECT_BYTES]; /* of the key that ends the use of moved ids */
    uint16_t message_count;
    uint16_t stream_count;
    uint16_t channel_count;
    uint16_t subject_count;
    uint16_t waiting_capacity;
    uint8_t domain_count;
    uint8_t bus_count;
    uint8_t key_channel_count;
} secoc_tables;

/* ---- State. A timer holds the milliseconds that are left, and rests at 0. ---- */

typedef struct {
    uint32_t value[SECOC_BLOCK_WORDS];
    uint32_t subkeys[2]
                    [SECOC_BLOCK_WORDS]; /* CMAC's, for a last block that is whole and one that is padded */
} secoc_key;

typedef struct {
    const secoc_port *port;
    const secoc_key *key;
    uint32_t block[SECOC_BLOCK_WORDS];
    uint32_t filled;
    bool failed;
    secoc_key scratch; /* so that no key lies on the stack */
} secoc_crypto;

typedef struct {
    uint32_t period; /* 0 before the first */
    uint32_t low;    /* the message counter, and the low two bits of the period */
} secoc_freshness;

typedef struct {
    uint32_t failed_at;
    uint8_t state;
    bool has_verified;
    bool timely;
    bool failing;
} secoc_vitals;

/* One message from one sender. */
typedef struct {
    secoc_freshness last[SECOC_RUNS];
    secoc_freshness before; /* the last one accepted in an earlier period */
    uint32_t missed;     /* of the 32 values behind the last, those that never came; the nearest is bit 0 */
    uint32_t carried_at; /* when a PDU was last sealed or verified */
    secoc_vitals vitals; /* for both, a message that is received uses its first stream */
    uint8_t key_choice;  /* which run and stored key `key` comes from; 0 if it is empty */
    bool paired;         /* observe mode: companion frames are coming */
    secoc_key key;
} secoc_stream;

/* A period of a run, as one kind of time frame tells it. */
typedef struct {
    uint8_t random[8];
    uint8_t timekeeper;
    uint8_t kind; /* 0 if there is none */
    uint32_t period;
} secoc_moment;

typedef struct {
    secoc_moment now;
    uint32_t floor;
    uint32_t heard_at; /* its latest answer or new period */
    uint8_t slot;
    bool held;
    bool confirmed; /* an answer has come since the node last slept */
    bool answered;  /* to the open request */
} secoc_run;

/* What a timekeeper knows of one node. */
typedef struct {
    uint8_t nonce[SECOC_NONCE_BYTES];
    uint8_t head[SECOC_TIME_FRAME_BYTES];
    uint8_t floors[2]; /* in each served run */
    bool waiting;
} secoc_peer;

enum {
    SECOC_KEEPER_PERIOD, /* one for each served run */
    SECOC_KEEPER_LEAST_PERIOD = 2,
    SECOC_KEEPER_SWITCH = 4,
    SECOC_KEEPER_LATEST_SWITCH,
    SECOC_KEEPER_LAPSE,
    SECOC_KEEPER_LIFETIME,
    SECOC_KEEPER_PATIENCE,
    SECOC_KEEPER_LAG,
    SECOC_KEEPER_REMEMBERED,
    SECOC_KEEPER_TIMERS
};

typedef struct {
    uint8_t serving; /* how many runs */
    bool switched;
    bool paused;
    bool deferred; /* its patience has begun anew for an earlier timekeeper */
    bool asked;    /* a peer is waiting */
    secoc_peer *peers;
    uint32_t asked_at;
    uint32_t lag_ms;
    uint32_t timers[SECOC_KEEPER_TIMERS];
    secoc_moment served[2]; /* the newest, and during a handover the one that retires */
} secoc_keeper;

enum {
    SECOC_TIME_SILENCE, /* one for each run */
    SECOC_TIME_RETRY = SECOC_RUNS,
    SECOC_TIME_ANSWER_DUE,
    SECOC_TIME_CLOSE,
    SECOC_TIME_DOUBT,
    SECOC_TIME_DOUBT_DEBT,
    SECOC_TIME_SUSPECT,
    SECOC_TIME_ECHO,
    SECOC_TIME_UNSURE,
    SECOC_TIME_SETTLING,
    SECOC_TIME_REVIEW,
    SECOC_TIME_ANNOUNCE,
    SECOC_TIME_NODE_RESTS,
    SECOC_TIME_KEEPER_RESTS,
    SECOC_TIME_TIMERS
};

/* The node's part in one domain. */
typedef struct {
    uint8_t request;
    uint8_t tries;
    uint8_t best; /* the standing of the answer that it follows; the lowest wins */
    uint8_t order;
    bool waking;
    bool doubting;
    bool awake;
    bool has_slept;
    bool stood_still;
    bool hopeful; /* it has had the time, and has not since waited for it in vain */
    bool holding;   /* frames wait for the time */
    bool listening; /* what passes by before a node first has the time is not a rejection */
    bool offered;
    bool verified;
    bool has_sync_key;
    uint16_t suspect_ms;
    secoc_node *node;
    const secoc_domain *domain;
    secoc_keeper *keeper; /* NULL unless it is a timekeeper */
    uint16_t *tails;      /* a fingerprint of each speaker's latest request */
    secoc_run *followed;
    secoc_run *sending;
    uint32_t timers[SECOC_TIME_TIMERS];
    secoc_run runs[SECOC_RUNS];
    secoc_moment suspect; /* a run that it has heard of and does not follow */
    secoc_moment beacons[SECOC_TIMEKEEPERS];
    uint8_t heads[SECOC_TIMEKEEPERS][SECOC_TIME_FRAME_BYTES];
    uint8_t nonce[SECOC_NONCE_BYTES];
    uint8_t sync_key[SECOC_BLOCK_BYTES];
} secoc_time;

enum {
    SECOC_TRANSFER_PAUSE,
    SECOC_TRANSFER_TIMEOUT,
    SECOC_TRANSFER_TIMERS
};

typedef struct {
    uint8_t state;
    uint8_t sequence;
    uint8_t block_left;
    uint8_t pause_ms;
    uint8_t waits;
    uint8_t frame_bytes; /* of a first frame that has arrived */
    uint8_t early_bytes; /* of a frame that has overtaken the one that is due */
    bool leaving;        /* the pause starts when the latest frame has left */
    uint16_t length;
    uint16_t done;
    uint32_t id;
    uint32_t timers[SECOC_TRANSFER_TIMERS];
    uint32_t periods[SECOC_RUNS]; /* of each run at the first frame; 0 if it had none */
} secoc_transfer;

/* A frame or a payload that waits for the time, or for its other half. */
typedef struct {
    const secoc_message *message;
    uint32_t id;
    uint32_t since;
    uint8_t kind;
    uint8_t flags;
    uint8_t length;
    bool counted;
    bool passed; /* a later payload has found its trailer */
    bool delivered;
    uint8_t data[SECOC_WAITING_BYTES];
} secoc_waiting;

enum {
    SECOC_AGENT_HELLO,
    SECOC_AGENT_PROMPT,
    SECOC_AGENT_REPORT,
    SECOC_AGENT_TIMERS
};

typedef struct {
    uint32_t count;
    uint32_t sent; /* of that count, in the report that has no receipt yet */
    uint16_t subject;
    uint8_t reason;
} secoc_tally;

typedef struct {
    secoc_tally tallies[SECOC_REPORT_ENTRIES];
    uint32_t sequence;
    uint8_t used;
    uint8_t sent;   /* how many of them are in that report */
    bool gathering; /* the first event has just come, and more may follow */
} secoc_reports;

typedef struct {
    bool has_life;
    bool has_nonce;
    bool proved; /* it has sent a proof that has not been welcomed yet */
    bool joined;
    bool resting;
    bool refused; /* it could not store the keys of the latest page */
    uint8_t hellos;
    uint8_t slow_welcomes;
    uint8_t refusals;
    uint8_t channel;
    uint32_t pages; /* that it has carried out in this join */
    uint32_t timers[SECOC_AGENT_TIMERS];
    uint8_t life[8];
    uint8_t nonce[SECOC_BLOCK_BYTES];
    uint8_t context[32];
    uint8_t proof_key[SECOC_BLOCK_BYTES];
    uint8_t join_key[SECOC_BLOCK_BYTES];
    uint8_t epoch[8];
    uint8_t row[SECOC_ROW_BYTES]; /* on its way to the store */
    secoc_reports reports;
} secoc_agent;

struct secoc_node {
    bool entered;
    bool stopped;
    bool barred; /* a revocation could not be stored, so no stored key may be used */
    bool has_storage_key;
    bool speaks_former; /* these two end when an update that has moved ids is finished */
    bool hears_former;
    uint16_t waiting_count;
    const secoc_tables *tables;
    const secoc_port *port;
    secoc_stream *streams;
    secoc_time *times;
    secoc_waiting *waiting;
    secoc_transfer *transfers;
    uint8_t *buffers;
    secoc_agent *agent;
    const uint8_t *store;
    uint32_t now;     /* from which the timers count */
    uint32_t moment;  /* of the call that is under way */
    uint32_t wait_ms; /* from `now` until something is due */
    uint32_t move_grace_ms;
    secoc_crypto crypto;
    uint64_t draws;
    uint8_t storage_key[SECOC_BLOCK_BYTES];
    uint8_t out[SECOC_FRAME_BYTES];
    secoc_waiting released;
    uint32_t counts[SECOC_EVENTS];
};

void secoc_wipe(void *memory, size_t size);

/* Start a node whose memory is zero, apart from the pointers to its tables and to its parts. */
secoc_result secoc_begin(secoc_node *node, const secoc_port *port);

#ifdef __cplusplus
}
#endif

#endif
