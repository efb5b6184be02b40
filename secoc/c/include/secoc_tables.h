/* The tables that `secoc generate` writes, and the state of the frame layer. Programs use "secoc.h" alone. */
#ifndef SECOC_TABLES_H
#define SECOC_TABLES_H

#include "secoc_config.h" /* first, since it may give every function a prefix */

#include "secoc.h"

#ifdef __cplusplus
extern "C" {
#endif

#define SECOC_WITH_SEGMENTS (SECOC_WITH_ISOTP || SECOC_WITH_JOINING)
#define SECOC_WITH_COUNTERS (SECOC_WITH_SINGLE || SECOC_WITH_MULTIPLE)
#define SECOC_WITH_WAITING (SECOC_WITH_SESSION || SECOC_WITH_SINGLE || SECOC_WITH_COMPANION)
#define SECOC_WITH_OUTBOX                                                                                    \
    (SECOC_WITH_SESSION || SECOC_WITH_MASTER || SECOC_WITH_COMPANION || SECOC_WITH_ISOTP)

#define SECOC_NO_ID 0xFFFFFFFFU
#define SECOC_NO_INDEX 0xFFFFU
#define SECOC_NO_STATIC_KEY 0xFFU
#define SECOC_TO_THE_END 0xFFFFU
#define SECOC_NAME_BYTES 8U
#define SECOC_SUBJECT_BYTES 6U
#define SECOC_NONCE_BYTES 15U
#define SECOC_TIME_FRAME_BYTES 8U
#define SECOC_TIMEKEEPERS 3U /* two ECUs and the key service */
#define SECOC_RUNS 3U        /* the one that it follows, the one that it sends in, and one more */
#define SECOC_BLOCK_WORDS 4U

/* ---- The tables ---- */

typedef uint8_t secoc_name[SECOC_NAME_BYTES];
typedef uint8_t secoc_code[SECOC_SUBJECT_BYTES];

typedef struct {
    uint16_t least_length; /* of the payload */
    uint16_t length;
    uint16_t area_offset;
    uint16_t area_length; /* or SECOC_TO_THE_END */
    uint16_t link_position;
    uint16_t link_bits;
    uint8_t mac_bits;
    uint8_t freshness_bits; /* that are sent */
    uint8_t full_bits;      /* of the freshness under the MAC */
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

/* How freshness is counted. All but the first are for static keys. */
enum {
    SECOC_SESSION,
    SECOC_NONE,
    SECOC_SINGLE,
    SECOC_MULTIPLE
};

/* What many of a node's messages have in common. */
typedef struct {
    secoc_layout layout;
    uint16_t dbc_length;
    uint8_t carrier;
    uint8_t scheme;
    uint8_t bus;
    uint8_t clock;       /* its domain, or its sync */
    uint8_t senders;     /* from which it receives */
    uint8_t frame_bytes; /* of a whole PDU in one frame, with its padding */
    uint8_t flags;       /* of its frames of up to 8 bytes */
    uint8_t fd_flags;
    uint8_t mac_cost; /* in AES blocks */
    /* For quick.c, which the ids of the messages that it receives lead to. */
    uint8_t quick_bytes; /* of the payload, if it sends this; otherwise 0 */
    uint8_t frame_flags;
    uint8_t last_word;  /* where the MAC input's last block begins */
    uint8_t sent_bytes; /* of the freshness */
    bool sends;
    bool sends_alone;
    bool observe;
} secoc_shape;

typedef struct {
    const secoc_shape *shape;
    uint32_t id;
    uint32_t second; /* its companion's id, or its first channel; one for receiving follows one for sending */
    uint32_t timeout_ms; /* 0 if it has none */
    uint8_t digest[8];
    uint16_t data_id;
    uint16_t stream; /* the first that it receives, which its own comes just before; or its static row */
} secoc_message;

/* Of a message under a static key. */
typedef struct {
    uint32_t block; /* a single counter: how far its sender stores ahead, or its frames in a checkpoint */
    uint16_t mark;  /* of a single counter */
    uint8_t key;
} secoc_static_row;

/* A stored counter is filed under its key's fingerprint and this salt. */
typedef struct {
    uint32_t salt;
    uint8_t key; /* or SECOC_NO_STATIC_KEY */
} secoc_mark_name;

/* The sync of trip and reset counters. Its frame is a PDU with no payload, whose freshness is the period. */
typedef struct {
    secoc_layout layout;
    uint32_t id;
    uint32_t period_ms;
    uint16_t data_id;
    uint16_t reserve_resets;
    uint16_t wrap_window;
    uint16_t first_mark; /* its period is filed under each key that depends on it */
    uint16_t mark_count;
    uint8_t key;
    uint8_t bus;
    uint8_t flags;
    uint8_t reset_bits;
    uint8_t low_bits; /* of a message's freshness: its counter and the flag */
    uint8_t flag_mask;
    bool master;
    bool sleeps; /* the master falls silent with the bus */
} secoc_sync;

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
    SECOC_ID_QUICK,          /* the same, if it is received and its usual frames suit quick.c */
    SECOC_ID_LOOKALIKE,      /* a message, or SECOC_NO_INDEX */
    SECOC_ID_OTHER_SOURCE,   /* the same */
    SECOC_ID_REFUSED_SOURCE, /* the same */
    SECOC_ID_TRANSPORT,      /* J1939's connection management */
    SECOC_ID_FLOW_CONTROL,   /* a channel */
    SECOC_ID_KEYS,           /* a channel */
    SECOC_ID_TIME,           /* a domain */
    SECOC_ID_STATIC_SYNC,    /* a sync */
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

#define SECOC_HASH_FACTOR 0x9E3779B1U

/* A hash table. Bucket n runs from `ids[starts[n]]` to just before `ids[starts[n + 1]]`. */
typedef struct {
    const uint16_t *starts;
    uint32_t mask;
} secoc_id_list;

typedef struct {
    secoc_id_list lists[SECOC_ID_LISTS + 1U]; /* the last has the ids that an update has moved */
    /*
     * NULL, or a bit for each id up to 0x7FF that is not listed and yet not plain: first the 11-bit ids, and
     * then the 29-bit ones. It is a lookalike if a message has the same number, and otherwise foreign.
     */
    const uint8_t *barred;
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
    const secoc_code *static_keys;
    const secoc_static_row *static_rows;
    const secoc_mark_name *mark_names;
    const secoc_sync *syncs;
    uint32_t checkpoint_ms;
    uint32_t period_ms;
    uint32_t trust_ms; /* with no new period for so long, a node is out of step */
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
    uint16_t outbox_capacity;
    uint16_t store_capacity; /* in rows */
    uint16_t static_count;
    uint16_t mark_count;
    uint8_t static_key_count;
    uint8_t sync_count;
    uint8_t domain_count;
    uint8_t bus_count;
    uint8_t key_channel_count;
} secoc_tables;

/* ---- The state of the frame layer ---- */

/* Which of CMAC's two subkeys a key has at hand. The second can be made from the first. */
enum {
    SECOC_NO_SUBKEY, /* the key is absent, or did not unwrap */
    SECOC_FIRST_SUBKEY,
    SECOC_SECOND_SUBKEY, /* enough for inputs that never end with a whole block */
    SECOC_IN_CHIP        /* the port's `mac` has the key */
};

typedef struct {
    uint32_t value[SECOC_BLOCK_WORDS];
    uint32_t subkey[SECOC_BLOCK_WORDS];
    uint32_t id; /* of the stored key that it comes from, or 0; of a static key, its fingerprint */
    uint8_t kind;
    uint8_t number; /* of a static key */
} secoc_key;

typedef struct {
    bool failed;
    const secoc_port *port;
    uint32_t spent; /* AES blocks, with two for each key that is loaded */
    const secoc_key *key;
    uint32_t filled;
    uint32_t block[SECOC_BLOCK_WORDS];
    secoc_key scratch; /* so that no key lies on the stack */
    /* A PDU's MAC input, with two words before it and five behind. Its MAC is computed in place. */
    uint32_t input[((SECOC_MAC_INPUT_BYTES + 3U) / 4U) + 7U];
} secoc_crypto;

/* A freshness value in two words. Under a static key, they are just its high and low half. */
typedef struct {
    uint32_t period; /* 0 before the first */
    uint32_t low;    /* the message counter, and the low two bits of the period */
} secoc_freshness;

void secoc_wipe(void *memory, size_t size);

#ifdef __cplusplus
}
#endif

#endif
