/* The node layer, whatever its keys. Each group of functions is one file's, from the lowest upwards. */
#ifndef SECOC_INTERNAL_NODE_H
#define SECOC_INTERNAL_NODE_H

#include "frames.h"
#include "secoc_state.h"

/* What the program has ordered. */
enum {
    SECOC_BY_TIMER,
    SECOC_STAY_AWAKE,
    SECOC_STAY_ASLEEP
};

SECOC_QUICK bool secoc_is_static(const secoc_message *message)
{
    return SECOC_WITH_STATIC && (!SECOC_WITH_SESSION || (message->shape->scheme != (uint8_t)SECOC_SESSION));
}

SECOC_QUICK bool secoc_is_single(const secoc_message *message)
{
    return SECOC_WITH_SINGLE && (message->shape->scheme == (uint8_t)SECOC_SINGLE);
}

SECOC_QUICK bool secoc_is_observed(const secoc_message *message)
{
    return SECOC_WITH_OBSERVE && message->shape->observe;
}

SECOC_QUICK bool secoc_goes_by(const secoc_message *message, uint32_t carrier, bool is_built_in)
{
    return is_built_in && (message->shape->carrier == carrier);
}

SECOC_QUICK uint32_t secoc_number_of(const secoc_node *node, const secoc_message *message)
{
    return (uint32_t)(message - node->tables->messages);
}

static inline secoc_vitals *secoc_vitals_of(const secoc_node *node, const secoc_message *message)
{
    return &node->vitals[secoc_number_of(node, message)];
}

/* node.c. A call that comes from inside the port cannot enter. */
void secoc_recover(secoc_node *node);

SECOC_QUICK bool secoc_enter(secoc_node *node)
{
    if (node->entered) {
        return false;
    }
    node->entered = true;
    return true;
}

SECOC_QUICK void secoc_leave(secoc_node *node)
{
    if (node->crypto.failed) {
        secoc_recover(node);
    }
    node->entered = false;
}

/* port.c */
void secoc_report(secoc_node *node, secoc_event event, uint32_t subject);
void secoc_deliver_unverified(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
bool secoc_random(secoc_node *node, uint8_t *to, uint32_t size);
bool secoc_can_afford(secoc_node *node, uint32_t blocks);
void secoc_poll_within(secoc_node *node, uint32_t milliseconds);
void secoc_catch_up(secoc_node *node);
void secoc_read_clock(secoc_node *node);
bool secoc_transmit(const secoc_node *node, const secoc_frame *frame);

SECOC_QUICK void secoc_deliver(const secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    node->port->deliver(node->port->context, secoc_number_of(node, message), frame);
}

/* Something is due, so the next `secoc_poll` must look. */
SECOC_QUICK void secoc_poke(secoc_node *node)
{
    node->wait_ms = 0U;
}

static inline void secoc_begin_budget(secoc_node *node)
{
    node->crypto.spent = 0U;
    node->budget = secoc_max(node->port->aes_budget, SECOC_LEAST_AES_BUDGET);
}

/* Call it before setting a timer from outside a poll. */
static inline void secoc_take_time(secoc_node *node)
{
    secoc_catch_up(node);
    secoc_poke(node);
}

/* The program may not have polled since the ECU slept. */
SECOC_QUICK bool secoc_has_stood_still(const secoc_node *node, uint32_t now)
{
    uint32_t elapsed_ms = now - node->now;
    return SECOC_WITH_SESSION && (elapsed_ms > SECOC_STALL_MS) &&
           ((elapsed_ms - SECOC_STALL_MS) > node->wait_ms);
}

/* outbox.c */
bool secoc_is_queued(const secoc_node *node, uint32_t bus, uint32_t id);
bool secoc_transmit_soon(secoc_node *node, const secoc_frame *frame);
void secoc_flush(secoc_node *node);

/* vitals.c */
void secoc_note_verified(secoc_node *node, const secoc_message *message);
void secoc_note_failed(secoc_node *node, const secoc_message *message);
void secoc_vitals_poll(secoc_node *node);

/* verifier.c */
typedef struct {
    secoc_pdu pdu;
    const secoc_message *message;
    const uint32_t *periods; /* of each run at the first segment, or NULL */
    secoc_event verdict;     /* under a static key, why it did not verify */
} secoc_arrival;

void secoc_unseal(const secoc_node *node, const secoc_message *message);
bool secoc_verify(secoc_node *node, secoc_arrival *arrival);
void secoc_reject_pdu(secoc_node *node, const secoc_arrival *arrival);
void secoc_reject(secoc_node *node, const secoc_message *message, secoc_event reason);

/* After a PDU has not verified: whether it is genuine, and will be tried again once its counter is stored. */
SECOC_QUICK bool secoc_is_postponed(const secoc_node *node)
{
    return SECOC_WITH_SINGLE && node->postponed;
}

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

static inline bool secoc_is_held(const secoc_waiting *waiting)
{
    return waiting->kind <= (uint8_t)SECOC_HELD_RECEIVED;
}

secoc_waiting *secoc_wait(secoc_node *node, const secoc_message *message, uint32_t kind,
                          const secoc_frame *frame);
secoc_frame secoc_waiting_frame(const secoc_waiting *waiting);
uint32_t secoc_least_needed(const secoc_node *node);
void secoc_stop_waiting(secoc_node *node, uint32_t place);
secoc_waiting *secoc_take_out(secoc_node *node, uint32_t place);
void secoc_wait_again(secoc_node *node, secoc_waiting *waiting);
void secoc_give_up_waiting(secoc_node *node, uint32_t place);
void secoc_release_unverified(secoc_node *node, secoc_waiting *waiting);

/* carrier_frame.c, carrier_companion.c and carrier_isotp.c */
uint32_t secoc_pack(const secoc_pdu *pdu, uint8_t *to);
secoc_result secoc_frame_send(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu);
secoc_result secoc_frame_send_plain(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu);
void secoc_frame_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
void secoc_companion_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
secoc_result secoc_isotp_send(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu);
void secoc_isotp_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
void secoc_isotp_poll(secoc_node *node, uint32_t channel);

/* segments_in.c and segments_out.c */
enum {
    SECOC_IDLE,
    SECOC_ARRIVING,
    SECOC_LEAVING,
    SECOC_AWAITING_FLOW,
    SECOC_HELD /* the buffer holds a whole PDU or payload */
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

/* ids.c */
const secoc_id *secoc_look_up_moved(const secoc_node *node, uint32_t bus, uint32_t id);
secoc_id secoc_look_up(const secoc_node *node, uint32_t bus, uint32_t id);
secoc_id secoc_look_up_transfer(const secoc_node *node, const secoc_frame *frame);
bool secoc_is_cleared(const secoc_node *node, const secoc_id *id);
void secoc_moves_poll(secoc_node *node);

SECOC_QUICK const secoc_id *secoc_find_id(const secoc_id *ids, const secoc_id_list *list, uint32_t id)
{
    const uint16_t *bucket = &list->starts[((id * SECOC_HASH_FACTOR) >> 16U) & list->mask];
    const secoc_id *end = &ids[bucket[1]];
    for (const secoc_id *entry = &ids[bucket[0]]; entry != end; entry++) {
        if (entry->id == id) {
            return entry;
        }
    }
    return NULL;
}

/* messages.c */
bool secoc_is_ready(secoc_node *node, const secoc_message *message, bool sending);
secoc_result secoc_send_in_turn(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu);
void secoc_receive_in_turn(secoc_node *node, const secoc_message *message, const secoc_frame *frame);
void secoc_messages_poll(secoc_node *node);

#endif
