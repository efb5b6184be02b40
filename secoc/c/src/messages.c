/* Hand each secured message to its carrier, or hold it for up to 250 ms while its domain has no time. */
#include "node.h"

static secoc_result send_now(secoc_node *node, const secoc_message *message, const secoc_frame *payload)
{
    secoc_result result = secoc_frame_send(node, message, payload);
    bool is_plain = message->observe && (result != SECOC_OK) && (result != SECOC_PORT_FAILED);
    if (is_plain) {
        result = secoc_frame_send_plain(node, message, payload);
    }
    if (is_plain && (result == SECOC_OK)) {
        secoc_report_on(node, SECOC_EVENT_SENT_PLAIN, message);
    } else {
        secoc_count_sending(node, message, result);
    }
    return result;
}

/* A message in observe mode waits only while an answer is likely, and never makes way for another. */
static bool has_to_wait(secoc_node *node, const secoc_message *message)
{
    secoc_time *time = secoc_time_of(node, message);
    if (time->hopeful && (node->waiting_count == node->tables->waiting_capacity)) {
        time->hopeful = false;
        secoc_messages_poll(node);
    }
    return time->hopeful || !message->observe;
}

/* A program may also give the whole DBC frame, with padding or with room for an inline trailer. */
static bool find_payload(const secoc_message *message, secoc_frame *frame)
{
    const secoc_layout *layout = &message->layout;
    if ((frame->length >= layout->least_length) && (frame->length <= layout->length)) {
        return true;
    }
    if ((frame->length != message->dbc_length) && (frame->length != secoc_padded(message->dbc_length))) {
        return false;
    }
    if (message->carrier == (uint8_t)SECOC_INLINE) {
        frame->data = &frame->data[layout->header_bytes];
    }
    frame->length = layout->length;
    return true;
}

secoc_result secoc_message_send(secoc_node *node, const secoc_message *message, secoc_frame *payload)
{
    secoc_time *time = secoc_time_of(node, message);
    if (!message->sends) {
        return SECOC_NOT_OURS;
    }
    if (!find_payload(message, payload)) {
        secoc_count_sending(node, message, SECOC_BAD_LENGTH);
        return SECOC_BAD_LENGTH;
    }
    time->offered = true;
    secoc_read_clock(node);
    if (secoc_holds_sending(time)) {
        secoc_take_time(node);
        secoc_member_rouse(time);
    }
    if (SECOC_WITH_ISOTP && (message->carrier == (uint8_t)SECOC_ISOTP)) {
        secoc_take_time(node);
        return secoc_isotp_send(node, message, payload);
    }
    if (secoc_holds_sending(time) && has_to_wait(node, message)) {
        (void)secoc_wait(node, message, SECOC_HELD_TO_SEND, payload);
        return SECOC_OK;
    }
    return send_now(node, message, payload);
}

static void receive_now(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    if (SECOC_WITH_COMPANION && (message->carrier == (uint8_t)SECOC_COMPANION)) {
        secoc_companion_receive(node, message, frame);
    } else {
        secoc_frame_receive(node, message, frame);
    }
}

void secoc_message_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    secoc_time *time = secoc_time_of(node, message);
    secoc_read_clock(node);
    if (time->holding && !time->awake) {
        secoc_take_time(node);
        secoc_member_need(time);
    }
    if (SECOC_WITH_ISOTP && (message->carrier == (uint8_t)SECOC_ISOTP)) {
        secoc_take_time(node);
        secoc_isotp_receive(node, (uint32_t)message->channel + (message->sends ? 1U : 0U), frame);
    } else if (frame->length > SECOC_WAITING_BYTES) {
        secoc_reject(node, message, SECOC_EVENT_BAD_LENGTH);
    } else if (time->holding && has_to_wait(node, message)) {
        (void)secoc_wait(node, message, SECOC_HELD_RECEIVED, frame);
    } else {
        receive_now(node, message, frame);
    }
}

/* If the time is still unknown, it is counted as rejected or as not sent. */
static void release(secoc_node *node, uint32_t place)
{
    secoc_waiting *held = &node->released;
    *held = node->waiting[place];
    secoc_stop_waiting(node, place);
    secoc_frame frame = secoc_waiting_frame(held);
    if (held->kind == (uint8_t)SECOC_HELD_TO_SEND) {
        (void)send_now(node, held->message, &frame);
    } else {
        receive_now(node, held->message, &frame);
    }
}

/* Releasing one entry may add or remove others, so the search begins again after each. */
void secoc_messages_poll(secoc_node *node)
{
    uint32_t place = 0U;
    while (place < node->waiting_count) {
        const secoc_waiting *waiting = &node->waiting[place];
        bool is_held = waiting->kind <= (uint8_t)SECOC_HELD_RECEIVED;
        bool expired = (node->moment - waiting->since) >= SECOC_HOLD_MS;
        secoc_time *time = secoc_time_of(node, waiting->message);
        if (is_held && (expired || !time->holding || (waiting->message->observe && !time->hopeful))) {
            time->hopeful = !time->holding;
            release(node, place);
            place = 0U;
        } else if (expired) {
            secoc_give_up_waiting(node, place);
        } else {
            node->wait_ms = secoc_min(node->wait_ms, (waiting->since + SECOC_HOLD_MS) - node->now);
            place++;
        }
    }
}
