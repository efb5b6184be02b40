/* The RAM of a node, which `secoc generate` sizes. A timer holds the milliseconds that are left, and rests at
 * 0. */
#ifndef SECOC_STATE_H
#define SECOC_STATE_H

#include "secoc_session.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Of one message. */
typedef struct {
    uint16_t held;   /* how many of its frames wait for their turn */
    bool unprepared; /* its keys may not all be derived */
    uint8_t latest;  /* the sender that was last verified */
    uint8_t state;
    bool has_verified;
    bool timely;
    bool failing;
    bool paired; /* observe mode: companion frames are coming */
    uint32_t verified_at;
    uint32_t failed_at;
    uint32_t sealed_at;
} secoc_vitals;

/* The freshness of one message under a static key. All but `value` serve a single counter. */
typedef struct {
    uint64_t value; /* the last one sent or accepted */
    uint64_t lead;  /* where a search has found the sender */
    uint32_t sweep; /* how far the search has got, of its reach, in wraps of the bits sent */
    uint32_t reach;
    uint32_t counted_since;
    uint32_t arrivals[2]; /* in this checkpoint, and in the one before */
    uint8_t lead_frames;
    bool moved;   /* since the counters were read */
    bool blocked; /* a PDU waits for its value to be stored */
} secoc_counter;

/* A counter in flash. No value above `stored` is used. */
typedef struct {
    uint64_t stored;
    uint64_t wanted;
    uint32_t tag;
    bool due; /* others are written only along with one that is */
} secoc_mark;

#define SECOC_FORMER_MARKS 16U /* that earlier firmware or earlier keys have left; they come first */

enum {
    SECOC_SYNC_ANNOUNCE,
    SECOC_SYNC_QUIET,
    SECOC_SYNC_TIMERS
};

/* A period is trip | reset. */
typedef struct {
    uint64_t period; /* 0 before the first sync */
    uint64_t floor;
    uint64_t limit; /* the last that is stored */
    uint32_t timers[SECOC_SYNC_TIMERS];
    uint8_t order;
    bool wrapped;
    bool heard; /* a master: traffic, since the last poll */
    bool rests;
} secoc_sync_clock;

/* Two banks of flash, of which one counts and the other is kept erased. */
typedef struct {
    uint32_t bytes;
    uint32_t checked; /* so much of the spare is blank */
    uint8_t spare;    /* its number */
    uint8_t state;    /* of the spare */
} secoc_banks;

typedef struct {
    secoc_banks banks;
    uint32_t sequence;
    uint32_t end;    /* of the rows in the bank that counts */
    uint32_t copied; /* how many marks have gone to the spare, */
    uint32_t offset; /* and where the next row goes there */
    bool loaded;
} secoc_journal;

/* How the store in RAM gets to the flash. */
typedef struct {
    secoc_banks banks;
    uint32_t written; /* rows */
    uint32_t crc;
    bool unsaved;
    bool failing; /* the latest copy has failed, or did not fit */
    bool revoked; /* the node has stopped, and yet erases its keys */
} secoc_saving;

typedef struct {
    const secoc_banks *writer; /* whose row is being written, or NULL */
    uint32_t offset;
    uint8_t bank;
    bool has_begun; /* a write or an erase that may not be over */
    bool refused;   /* the port has not taken that write */
    bool has_failed;
    bool erases_forbidden;
    uint8_t row[SECOC_ROW_BYTES];
    uint8_t seen[SECOC_ROW_BYTES];
} secoc_flash;

/* A frame of the protocols that the controller has refused. */
typedef struct {
    secoc_frame frame;
    uint32_t since;
    uint8_t data[SECOC_FRAME_BYTES];
} secoc_queued;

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

/* A frame or a payload that waits for the time, a key or the flash, or for its other half. */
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

/* How far a list of the inventory has got, in the tables' subjects and in the store's rows. */
typedef struct {
    uint16_t subject;
    uint16_t row;
} secoc_cursor;

typedef struct {
    bool has_life;
    bool has_nonce;
    bool proved; /* it has sent a proof that has not been welcomed yet */
    bool joined;
    bool resting;
    bool refused;  /* it had no room for the keys of the latest page */
    uint8_t stage; /* of the page that lies in the buffer of `page_channel` */
    uint8_t page_channel;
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
    /* A long MAC takes several polls. This is how far it has got. */
    uint32_t chained[SECOC_BLOCK_WORDS];
    uint32_t filled;
    uint32_t done;
    secoc_cursor cursor;
    secoc_reports reports;
} secoc_agent;

enum {
    SECOC_FLASH_PAUSE, /* after a failure */
    SECOC_SAVE_DELAY,
    SECOC_RELEASE_PAUSE,
    SECOC_MOVE_GRACE,
    SECOC_NODE_TIMERS
};

struct secoc_node {
    bool entered;
    bool stopped;
    bool speaks_former; /* these two end when an update that has moved ids is finished */
    bool hears_former;
    bool may_postpone;    /* the PDU that is being verified can wait for its counter to be stored, */
    bool postponed;       /* and does */
    bool static_keys_due; /* some have not been looked for since the store changed */
    /* What PDUs that fail may still cost before the next poll, beyond the keys that are at hand. */
    uint8_t derivations_left;
    bool may_name;
    bool static_key_failed;
    uint16_t waiting_count;
    uint16_t queued_count;
    uint16_t prepared; /* how many messages have been looked at since their keys or runs changed */
    uint8_t static_keys_opened;
    const secoc_tables *tables;
    const secoc_port *port;
    secoc_vitals *vitals;
    secoc_stream *streams;
    secoc_time *times;
    uint32_t now;     /* from which the timers count */
    uint32_t moment;  /* of the call that is under way */
    uint32_t wait_ms; /* from `now` until something is due */
    bool *bus_off;
    secoc_key *base_keys;
    secoc_key *static_keys;
    secoc_counter *counters;
    secoc_mark *marks;
    secoc_sync_clock *clocks;
    secoc_waiting **waiting; /* the oldest first, and then the free ones */
    secoc_queued *outbox;
    secoc_transfer *transfers;
    uint8_t *buffers;
    secoc_agent *agent;
    uint8_t *store;
    uint32_t budget; /* of AES blocks, for work that can wait */
    uint32_t credit; /* the blocks that held frames have not used since the last poll */
    uint32_t timers[SECOC_NODE_TIMERS];
    uint32_t counts[SECOC_EVENTS];
    uint8_t out[SECOC_FRAME_BYTES + 4U];
    uint8_t trailer[SECOC_WITH_COMPANION ? SECOC_FRAME_BYTES : 1U];
    secoc_crypto crypto;
    secoc_flash flash;
    secoc_saving saving;
    secoc_journal journal;
    secoc_key storage_key;
    uint64_t draws;
};

/* Start a node whose memory is zero, apart from the pointers to its tables and to its parts. */
secoc_result secoc_begin(secoc_node *node, const secoc_port *port, secoc_waiting *places);

#ifdef __cplusplus
}
#endif

#endif
