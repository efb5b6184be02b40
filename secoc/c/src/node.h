/* The node layer. Each group of functions is one file's, from the lowest upwards. */
#ifndef SECOC_INTERNAL_NODE_H
#define SECOC_INTERNAL_NODE_H

#include "frames.h"

/* port.c */
void secoc_report(secoc_node *node, secoc_event event, uint32_t subject);
void secoc_report_on(secoc_node *node, secoc_event event, const secoc_message *message);
void secoc_deliver(secoc_node *node, const secoc_message *message, const secoc_frame *frame, bool verified);
bool secoc_transmit(secoc_node *node, const secoc_frame *frame);
bool secoc_random(secoc_node *node, uint8_t *to, uint32_t size);
void secoc_count_down(secoc_node *node, uint32_t *timers, uint32_t count, uint32_t elapsed_ms);
void secoc_catch_up(secoc_node *node);

/* Something is due, so the next `secoc_poll` must look. */
static inline void secoc_poke(secoc_node *node)
{
    node->wait_ms = 0U;
}

/* Call it before setting a timer from outside a poll. */
static inline void secoc_take_time(secoc_node *node)
{
    secoc_catch_up(node);
    secoc_poke(node);
}

/* Call it before work on a message. The program may not have polled since the ECU slept. */
static inline void secoc_read_clock(secoc_node *node)
{
    node->moment = node->port->now_ms(node->port->context);
    if (secoc_less(node->moment - node->now, SECOC_STALL_MS) > node->wait_ms) {
        secoc_take_time(node);
    }
}

/* After so long with no sync, a run counts as lost. */
static inline uint32_t secoc_silence_ms(const secoc_node *node)
{
    return (node->tables->period_ms * 16U) / 5U;
}

/* vitals.c */
void secoc_note_verified(secoc_node *node, const secoc_message *message);
void secoc_note_failed(secoc_node *node, const secoc_message *message);
void secoc_vitals_poll(secoc_node *node);

/* store.c and store_change.c. docs/microcontrollers.md gives the format. */
#define SECOC_SEAL_FORMAT 4U
#define SECOC_SEAL_ROWS 6U
#define SECOC_SEAL_SEQUENCE 8U
#define SECOC_SEAL_CHAIN 12U /* the number of revocations, and the head */
#define SECOC_SEAL_STORAGE_KEY 32U
#define SECOC_SEAL_CRC 60U
#define SECOC_CHAIN_BYTES 20U

#define SECOC_DEVICE_MAC_KEY 64U
#define SECOC_DEVICE_WRAP_KEY 80U
#define SECOC_DEVICE_SEED 96U
#define SECOC_DEVICE_NODE 112U
#define SECOC_DEVICE_HAS_KEY 120U

#define SECOC_FIRST_KEY_ROW 2U
#define SECOC_KEYS_IN_ROW 2U
#define SECOC_KEY_ID_BYTES 4U

/* Where a row has a key's id, which the wrapped key follows. */
static inline uint32_t secoc_key_offset(uint32_t which)
{
    return 8U + (which * (SECOC_KEY_ID_BYTES + SECOC_WRAPPED_BYTES));
}

/* What a page asks of the store. Whatever is NULL stays as it is. */
typedef struct {
    const uint8_t *storage_key;
    const uint8_t *chain;
    const uint8_t *entries;
    uint32_t entries_bytes;
    const uint8_t *kept_ids; /* every other key is erased */
    uint32_t kept_bytes;
} secoc_change;

secoc_result secoc_store_open(secoc_node *node);
uint32_t secoc_store_rows(const uint8_t *bank);
uint32_t secoc_store_crc(const uint8_t *seal, const uint8_t *bank);
int32_t secoc_subject_order(const uint8_t *one, const uint8_t *other);
const uint8_t *secoc_store_key(const secoc_node *node, const uint8_t *subject, uint32_t which);
const uint8_t *secoc_store_device_key(const secoc_node *node, uint32_t offset);
bool secoc_entries_are_sound(const uint8_t *entries, uint32_t size);
bool secoc_store_change(secoc_node *node, const secoc_change *change);

/* keys.c. What these return is NULL if the store lacks it, and valid until the next use of AES. */
const uint8_t *secoc_sync_key(secoc_time *time);
const uint8_t *secoc_pair_key(secoc_time *time, uint32_t timekeeper, uint32_t speaker);
bool secoc_has_message_key(const secoc_node *node, const secoc_message *message);
const secoc_key *secoc_derive_working_key(secoc_node *node, const secoc_message *message, uint32_t stream,
                                          uint32_t choice);
void secoc_keep_working_key(secoc_node *node, uint32_t stream, uint32_t choice);
void secoc_forget_keys(secoc_node *node);

/* A working key is chosen by a run, and by which of its message's stored keys it comes from. */
#define SECOC_KEY_CHOICES (SECOC_RUNS * SECOC_KEYS_IN_ROW)

static inline uint32_t secoc_key_choice(uint32_t slot, uint32_t which)
{
    return 1U + (slot * SECOC_KEYS_IN_ROW) + which;
}

static inline uint32_t secoc_slot_of(uint32_t choice)
{
    return (choice - 1U) / SECOC_KEYS_IN_ROW;
}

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

#define SECOC_FIRST_FLOOR 2U /* in an answer: the floor lies so far below the period, since the node is new */
#define SECOC_KIND_BITS 4U
#define SECOC_BODY_BITS 60U

void secoc_mac_add_run(const secoc_time *time, const secoc_moment *run);
bool secoc_beacon_tail(secoc_time *time, const secoc_moment *beacon, uint8_t *frame);
bool secoc_sync_frame(secoc_time *time, const secoc_moment *sync, uint8_t *frame);
bool secoc_answer_frame(secoc_time *time, const secoc_moment *beacon, uint32_t speaker, const uint8_t *nonce,
                        uint8_t *frame);
bool secoc_read_sync(secoc_time *time, secoc_moment *known, const uint8_t *frame);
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
enum {
    SECOC_BY_TIMER,
    SECOC_STAY_AWAKE,
    SECOC_STAY_ASLEEP
};

/* Before its first time, a node refuses to send instead, so that its program knows. */
static inline bool secoc_holds_sending(const secoc_time *time)
{
    return time->holding && time->has_slept;
}

void secoc_member_hear(secoc_time *time, uint32_t speaker, const secoc_frame *frame);
void secoc_member_need(secoc_time *time);
void secoc_member_rouse(secoc_time *time);
void secoc_member_poll(secoc_time *time);

/* verifier.c */
typedef struct {
    secoc_pdu pdu;
    const secoc_message *message;
    const uint32_t *periods; /* of each run at the first segment, or NULL */
} secoc_arrival;

static inline secoc_time *secoc_time_of(const secoc_node *node, const secoc_message *message)
{
    return &node->times[message->domain];
}

secoc_result secoc_seal(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu,
                        uint8_t *trailer);
bool secoc_verify(secoc_node *node, const secoc_arrival *arrival);
void secoc_reject_pdu(secoc_node *node, const secoc_arrival *arrival);
void secoc_count_sending(secoc_node *node, const secoc_message *message, secoc_result result);
void secoc_reject(secoc_node *node, const secoc_message *message, secoc_event reason);

/* waiting.c */
enum {
    SECOC_HELD_TO_SEND,
    SECOC_HELD_RECEIVED,
    SECOC_LONE_PAYLOAD,
    SECOC_LONE_TRAILER
};

static inline bool secoc_waits_as(const secoc_waiting *waiting, const secoc_message *message, uint32_t kind)
{
    return (waiting->message == message) && (waiting->kind == kind);
}

secoc_waiting *secoc_wait(secoc_node *node, const secoc_message *message, uint32_t kind,
                          const secoc_frame *frame);
secoc_frame secoc_waiting_frame(const secoc_waiting *waiting);
void secoc_stop_waiting(secoc_node *node, uint32_t place);
void secoc_give_up_waiting(secoc_node *node, uint32_t place);
void secoc_release_unverified(secoc_node *node, secoc_waiting *waiting);

/* carrier_frame.c, carrier_companion.c and carrier_isotp.c. A payload to send is given as a frame. */
uint32_t secoc_pack(const secoc_layout *layout, const uint8_t *payload, uint32_t length, uint8_t *pdu);
secoc_result secoc_frame_send(secoc_node *node, const secoc_message *message, const secoc_frame *payload);
secoc_result secoc_frame_send_plain(secoc_node *node, const secoc_message *message,
                                    const secoc_frame *payload);
void secoc_frame_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
void secoc_companion_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
secoc_result secoc_isotp_send(secoc_node *node, const secoc_message *message, const secoc_frame *payload);
void secoc_isotp_receive(secoc_node *node, uint32_t channel, const secoc_frame *frame);
void secoc_isotp_poll(secoc_node *node, uint32_t channel);

/* segments_in.c and segments_out.c */
enum {
    SECOC_IDLE,
    SECOC_ARRIVING,
    SECOC_LEAVING,
    SECOC_AWAITING_FLOW,
    SECOC_AWAITING_TIME /* the buffer holds a whole PDU or payload */
};

enum {
    SECOC_SINGLE_FRAME,
    SECOC_FIRST_FRAME,
    SECOC_CONSECUTIVE_FRAME,
    SECOC_FLOW_CONTROL
};

enum {
    SECOC_FLOW_CONTINUE,
    SECOC_FLOW_WAIT,
    SECOC_FLOW_OVERFLOW
};

#define SECOC_BLOCK_FRAMES 8U

static inline uint32_t secoc_segment_kind(const secoc_frame *frame)
{
    return (frame->length != 0U) ? ((uint32_t)frame->data[0] >> 4U) : UINT32_MAX;
}

static inline uint8_t *secoc_buffer_of(const secoc_node *node, uint32_t channel)
{
    return &node->buffers[node->tables->channels[channel].buffer];
}

/* A key message is given far more than ISO-TP's second, since the service's CPU may be starved. */
static inline uint32_t secoc_timeout_ms(const secoc_channel *channel)
{
    return (channel->message == SECOC_NO_INDEX) ? SECOC_KEY_TRANSFER_TIMEOUT_MS : SECOC_ISOTP_TIMEOUT_MS;
}

bool secoc_send_segment(secoc_node *node, const secoc_channel *ends, uint32_t id, uint32_t used);
bool secoc_segments_feed(secoc_node *node, uint32_t channel, const secoc_frame *frame);
void secoc_segments_expire(secoc_node *node, uint32_t channel);
void secoc_segments_send(secoc_node *node, uint32_t channel, uint32_t id, uint32_t length);
void secoc_segments_hear_flow(secoc_node *node, uint32_t channel, const secoc_frame *frame);
void secoc_segments_pump(secoc_node *node, uint32_t channel);

/* pages.c and agent.c */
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
uint32_t secoc_answer_page(secoc_node *node, const secoc_page *page, uint8_t *answer);
bool secoc_stop(secoc_node *node, uint8_t reason);
void secoc_agent_receive(secoc_node *node, uint32_t channel, const secoc_frame *frame);
void secoc_agent_poll(secoc_node *node);

/* reports.c */
void secoc_reports_note(secoc_node *node, secoc_event event, uint32_t subject);
uint32_t secoc_reports_write(secoc_node *node, uint8_t *body);
void secoc_reports_receipted(secoc_reports *reports);

/* ids.c */
const secoc_id *secoc_look_up_moved(const secoc_node *node, uint32_t bus, uint32_t id);
const secoc_id *secoc_look_up(const secoc_node *node, uint32_t bus, uint32_t id);
const secoc_id *secoc_look_up_transfer(const secoc_node *node, const secoc_frame *frame);
void secoc_moves_poll(secoc_node *node);

/* messages.c */
secoc_result secoc_message_send(secoc_node *node, const secoc_message *message, secoc_frame *payload);
void secoc_message_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
void secoc_messages_poll(secoc_node *node);

#endif
