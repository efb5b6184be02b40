/* Session keys: the keys, the time and the key service. Each group of functions is one file's. */
#ifndef SECOC_INTERNAL_SESSION_H
#define SECOC_INTERNAL_SESSION_H

#include "node.h"

/* After so long with no sync, a run counts as lost. */
SECOC_QUICK uint32_t secoc_silence_ms(const secoc_node *node)
{
    return node->tables->trust_ms - SECOC_HOLD_MS;
}

SECOC_QUICK secoc_time *secoc_time_of(const secoc_node *node, const secoc_message *message)
{
    return &node->times[SECOC_WITH_DOMAINS ? message->shape->clock : 0U];
}

/* keys.c. Those that return a key return NULL if the store lacks it, or it does not unwrap. */
#define SECOC_UNWRAP_COST 14U
#define SECOC_OPEN_COST 17U
#define SECOC_DERIVE_COST 9U

const uint8_t *secoc_unwrap_stored(secoc_node *node, const uint8_t *stored);
const secoc_key *secoc_open_key(secoc_node *node, secoc_key *opened, const uint8_t *stored);
bool secoc_open_ahead(secoc_node *node, secoc_key *opened, const uint8_t *stored);
const secoc_key *secoc_sync_key(secoc_time *time);
bool secoc_begin_pair_mac(secoc_time *time, uint32_t timekeeper, uint32_t speaker);
bool secoc_open_time_keys(secoc_node *node);
void secoc_review_time_keys(secoc_time *time);
void secoc_wipe_traces(secoc_node *node);

/* working_keys.c */
const uint8_t *secoc_message_row(const secoc_node *node, const secoc_message *message);
bool secoc_derive_working_key(secoc_node *node, const secoc_message *message, uint32_t stream,
                              const secoc_run *run, const uint8_t *stored);
void secoc_keep_working_key(const secoc_node *node, secoc_working_key *place, const secoc_run *run);
bool secoc_has_working_key(const secoc_stream *stream, const secoc_run *run, const uint8_t *stored);
void secoc_swap_keys(secoc_stream *stream);
const secoc_working_key *secoc_sending_key(const secoc_time *time, secoc_stream *stream);
bool secoc_lacks_keys(const secoc_node *node, const secoc_message *message, bool sending);
bool secoc_prepare_keys(secoc_node *node, const secoc_message *message, uint32_t turns);
void secoc_keys_poll(secoc_node *node);
void secoc_prepare_anew(secoc_node *node);
void secoc_review_keys(secoc_node *node, bool revoked);

static inline bool secoc_is_preparing(const secoc_node *node)
{
    return node->prepared < node->tables->message_count;
}

/* quick.c. These return false, with nothing changed, for a frame that they leave to the others. */
bool secoc_quick_send(secoc_node *node, uint32_t message, const uint8_t *data, secoc_result *result);
bool secoc_quick_receive(secoc_node *node, const secoc_frame *frame);

/* session_pdus.c */
secoc_result secoc_session_seal(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu,
                                uint8_t *trailer);
bool secoc_session_verify(secoc_node *node, const secoc_arrival *arrival);
secoc_event secoc_session_name(secoc_node *node, const secoc_arrival *arrival);

/* time_frames.c. Those that write a frame fail for want of a key. */
enum {
    SECOC_REQUEST_HEAD = 1,
    SECOC_REQUEST_TAIL,
    SECOC_WAKING_TAIL,
    SECOC_AWAKE,
    SECOC_BEACON_HEAD,
    SECOC_BEACON_TAIL,
    SECOC_RETIRING_TAIL,
    SECOC_ANSWER,
    SECOC_SYNC,
    SECOC_SWITCHED_SYNC
};

#define SECOC_FIRST_FLOOR 2U /* in an answer to a new node: the floor lies so far below the period */
#define SECOC_KIND_BITS 4U
#define SECOC_BODY_BITS 60U

void secoc_mac_add_run(const secoc_time *time, const secoc_moment *run);
bool secoc_beacon_tail(secoc_time *time, const secoc_moment *beacon, uint8_t *frame);
bool secoc_sync_frame(secoc_time *time, const secoc_moment *sync, uint8_t *frame);
bool secoc_answer_frame(secoc_time *time, const secoc_moment *beacon, uint32_t speaker, const uint8_t *nonce,
                        uint8_t *frame);
bool secoc_read_sync(secoc_time *time, secoc_moment *known, const uint8_t *frame);
bool secoc_time_frames_wait(const secoc_time *time);
void secoc_send_time_frame(secoc_time *time, const uint8_t *frame, uint16_t length);
void secoc_send_time_bits(secoc_time *time, uint32_t kind, const uint8_t *bits, uint32_t first_bit);
bool secoc_same_run(const secoc_moment *one, const secoc_moment *other);

/* runs.c */
enum {
    SECOC_NO_REQUEST,
    SECOC_REQUEST_ANSWERED,
    SECOC_REQUEST_SENT,
    SECOC_REQUEST_WANTED /* it has no nonce yet */
};

static inline bool secoc_unanswered(const secoc_time *time)
{
    return time->request >= (uint8_t)SECOC_REQUEST_SENT;
}

static inline bool secoc_has_nonce(const secoc_time *time)
{
    return (time->request == (uint8_t)SECOC_REQUEST_SENT) ||
           (time->request == (uint8_t)SECOC_REQUEST_ANSWERED);
}

secoc_run *secoc_find_run(secoc_time *time, const secoc_moment *moment);
void secoc_take_run(secoc_time *time, const secoc_moment *beacon, uint32_t floor, bool follow);
void secoc_advance_run(secoc_time *time, secoc_run *run, const secoc_moment *sync);
void secoc_expire_runs(secoc_time *time);
void secoc_distrust_runs(secoc_time *time);
void secoc_drop_runs(secoc_time *time);
bool secoc_hears_syncs(const secoc_time *time);
bool secoc_has_begun(const secoc_run *run);

/* clock.c. Of two answers to one request, the one with the lower standing is followed. */
static inline uint8_t secoc_standing(const secoc_moment *beacon)
{
    return (uint8_t)((2U * beacon->timekeeper) + ((beacon->kind == (uint8_t)SECOC_RETIRING_TAIL) ? 1U : 0U));
}

static inline uint32_t secoc_timekeeper_of(uint32_t standing)
{
    return standing / 2U;
}

static inline bool secoc_is_retiring(uint32_t standing)
{
    return (standing % 2U) != 0U;
}

void secoc_ask(secoc_time *time, bool waking);
void secoc_doubt(secoc_time *time);
void secoc_notice_beacon(secoc_time *time, const secoc_moment *beacon);
void secoc_take_answer(secoc_time *time, const secoc_moment *beacon, uint32_t floor);
bool secoc_clock_hear(secoc_time *time, uint32_t timekeeper, const uint8_t *frame);
void secoc_clock_poll(secoc_time *time);

/* timekeeper.c */
static inline bool secoc_keeps_time(const secoc_time *time)
{
    return SECOC_WITH_TIMEKEEPER && (time->keeper != NULL);
}

void secoc_keeper_wait(secoc_time *time);
bool secoc_keeper_note(secoc_time *time, uint32_t speaker, const uint8_t *nonce);
void secoc_keeper_hear(secoc_time *time, uint32_t speaker, const uint8_t *frame);
bool secoc_keeper_overhear(secoc_time *time, const uint8_t *frame);
void secoc_keeper_poll(secoc_time *time);

/* member.c */
void secoc_member_stand_still(secoc_time *time);
void secoc_member_hear(secoc_time *time, uint32_t speaker, const secoc_frame *frame);
void secoc_member_need(secoc_time *time);
void secoc_member_rouse(secoc_time *time);
void secoc_member_poll(secoc_time *time);

/* pages.c, page_stages.c and agent.c */
#define SECOC_ITEM_BYTES 18U /* subject | agreement | key id | key id */
#define SECOC_REPLY_ROOM 72U /* four items of the inventory */

enum {
    SECOC_WELCOME = 1,
    SECOC_LIST,
    SECOC_REVOKE,
    SECOC_KEYS,
    SECOC_DIFFERENCES,
    SECOC_STOP
};

typedef struct {
    const uint8_t *body;
    uint32_t size;
    uint8_t order;
} secoc_page;

bool secoc_carry_out(secoc_node *node, const secoc_page *page);
bool secoc_next_item(const secoc_node *node, secoc_cursor *at, uint8_t *item);
uint32_t secoc_list_items(const secoc_node *node, const secoc_page *page, uint8_t *answer);
bool secoc_stop(secoc_node *node, uint8_t reason);

/* Every key message starts with the version and its kind. */
#define SECOC_BODY 2U
#define SECOC_TAG_BYTES 16U
#define SECOC_PAGE_HEAD_BYTES 9U /* number | generation | order */

enum {
    SECOC_HELLO = 1,
    SECOC_CHALLENGE,
    SECOC_PROOF,
    SECOC_REFUSAL = 5,
    SECOC_PAGE,
    SECOC_REPLY,
    SECOC_PROMPT,
    SECOC_REPORT = 11,
    SECOC_RECEIPT
};

uint8_t *secoc_begin_key_message(const secoc_node *node, uint32_t channel, uint8_t kind);
void secoc_send_sealed(secoc_node *node, uint32_t channel, uint32_t body_bytes);
void secoc_become_joined(secoc_agent *agent);
void secoc_begin_page(secoc_node *node, uint32_t channel);
void secoc_page_poll(secoc_node *node);
void secoc_agent_receive(secoc_node *node, uint32_t channel, const secoc_frame *frame);
void secoc_agent_poll(secoc_node *node);

/* reports.c */
void secoc_reports_note(secoc_node *node, secoc_event event, uint32_t subject);
uint32_t secoc_reports_write(secoc_node *node, uint8_t *body);
void secoc_reports_receipted(secoc_reports *reports);

#endif
