/* The RAM for session keys and their time. A timer holds the milliseconds that are left, and rests at 0. */
#ifndef SECOC_SESSION_H
#define SECOC_SESSION_H

#include "secoc_tables.h"

#ifdef __cplusplus
extern "C" {
#endif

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

typedef struct {
    secoc_key key;
    const secoc_run *run; /* NULL if it is empty */
} secoc_working_key;

#define SECOC_STREAM_KEYS 2U /* the one in use, and the next: of a new run, or of a rotation */

/* One message from one sender. */
typedef struct {
    secoc_working_key keys[SECOC_STREAM_KEYS]; /* the likelier first */
    secoc_freshness last[SECOC_RUNS];
    secoc_freshness before; /* the last one accepted in an earlier period */
    uint32_t missed; /* of the 32 values behind the last, those that never came; the nearest is bit 0 */
} secoc_stream;

/* What a timekeeper knows of one node. */
typedef struct {
    uint8_t nonce[SECOC_NONCE_BYTES];
    uint8_t head[SECOC_TIME_FRAME_BYTES];
    uint8_t floors[2]; /* in each served run */
    bool waiting;
    bool chosen; /* to be answered in this poll */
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
    bool shown;    /* all who wait have heard the newest run's beacon, and no other since */
    uint8_t turn;  /* the peer that is chosen first */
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

#define SECOC_FLOOR_KINDS 3U

/* The node's part in one domain. */
typedef struct {
    bool holding; /* frames wait for the time */
    bool offered;
    bool verified;
    uint8_t request;
    uint8_t tries;
    uint8_t best; /* the standing of the answer that it follows; the lowest wins */
    uint8_t order;
    bool waking;
    bool doubting;
    bool awake;
    bool holds_sends; /* unless it has never had the time, and one has waited in vain */
    bool stood_still;
    bool hopeful;     /* it has had the time, and has not since waited for it in vain */
    bool listening;   /* what passes by before a node first has the time is not a rejection */
    uint8_t answerer; /* the timekeeper that `answers` are for */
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
    /* The answers that it expects, so that those for other nodes cost no AES. An unknown one begins with 0.
     */
    uint8_t answers[SECOC_FLOOR_KINDS][SECOC_TIME_FRAME_BYTES];
    secoc_key keys[1U + SECOC_TIMEKEEPERS]; /* the sync key, and one for each timekeeper */
} secoc_time;

#ifdef __cplusplus
}
#endif

#endif
