/* The calls of "secoc.h" that take and send frames. */
#include "messages.h"

/* Or a program that keeps the controller full would shut the protocols' frames out. */
static void begin_traffic(secoc_node *node)
{
    secoc_read_clock(node);
    if (SECOC_WITH_OUTBOX && (node->queued_count != 0U)) {
        secoc_flush(node);
    }
}

static void receive_message(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    begin_traffic(node);
    bool may_wait = secoc_may_wait(node, message);
    if (may_wait && !secoc_is_static(message)) {
        secoc_time *time = secoc_time_of(node, message);
        if (time->holding && !time->awake) {
            secoc_take_time(node);
            secoc_member_need(time);
        }
    }
    if (secoc_goes_by(message, SECOC_ISOTP, SECOC_WITH_ISOTP)) {
        secoc_take_time(node);
        secoc_isotp_receive(node, message, frame);
    } else if (may_wait) {
        secoc_receive_in_turn(node, message, frame);
    } else {
        secoc_receive_now(node, message, frame);
    }
}

/* A frame on an id that belongs to the time, to a sync, to keys or to flow control. */
static void receive_control(secoc_node *node, const secoc_id *id, const secoc_frame *frame)
{
    secoc_take_time(node);
    if (SECOC_WITH_SESSION && (id->use == (uint8_t)SECOC_ID_TIME)) {
        secoc_member_hear(&node->times[id->index], id->speaker, frame);
    }
    if (SECOC_WITH_MULTIPLE && (id->use == (uint8_t)SECOC_ID_STATIC_SYNC)) {
        secoc_sync_hear(node, id->index, frame);
    }
    if (SECOC_WITH_JOINING && (id->use == (uint8_t)SECOC_ID_KEYS)) {
        secoc_agent_receive(node, id->index, frame);
    }
    if (SECOC_WITH_ISOTP && (id->use == (uint8_t)SECOC_ID_FLOW_CONTROL)) {
        secoc_segments_hear_flow(node, id->index, frame);
    }
}

static void reject_at(secoc_node *node, const secoc_id *id, secoc_event reason)
{
    if ((id->index != SECOC_NO_INDEX) && (node->tables->messages[id->index].shape->senders != 0U)) {
        secoc_read_clock(node);
        secoc_reject(node, &node->tables->messages[id->index], reason);
    }
}

static bool is_plain(const secoc_node *node, const secoc_id *id)
{
    return (id->use == (uint8_t)SECOC_ID_PLAIN) ||
           (SECOC_WITH_J1939 && (id->use == (uint8_t)SECOC_ID_OTHER_SOURCE)) ||
           (SECOC_WITH_FORMER_IDS && secoc_is_cleared(node, id));
}

/* Returns whether the frame is plain. */
static bool receive(secoc_node *node, const secoc_frame *frame)
{
    secoc_id id = secoc_look_up(node, frame->bus, frame->id);
    bool is_data = (frame->id & SECOC_REMOTE) == 0U;
    if (SECOC_WITH_J1939 && (id.use == (uint8_t)SECOC_ID_TRANSPORT)) {
        id = secoc_look_up_transfer(node, frame);
        is_data = false;
    }
    if (is_data && (id.use == (uint8_t)SECOC_ID_MESSAGE)) {
        const secoc_message *message = &node->tables->messages[id.index];
        if (message->shape->senders != 0U) {
            receive_message(node, message, frame);
        } else if (message->shape->sends_alone) {
            secoc_report(node, SECOC_EVENT_OWN_ID, id.index);
        } else {
            /* It sends that message by turns with others. */
        }
    } else if ((id.use == (uint8_t)SECOC_ID_MESSAGE) || (id.use == (uint8_t)SECOC_ID_LOOKALIKE)) {
        reject_at(node, &id, SECOC_EVENT_WRONG_FRAME_TYPE);
    } else if (SECOC_WITH_J1939 &&
               ((id.use == (uint8_t)SECOC_ID_OTHER_SOURCE) || (id.use == (uint8_t)SECOC_ID_REFUSED_SOURCE))) {
        reject_at(node, &id, SECOC_EVENT_OTHER_SOURCE);
    } else if (is_data && !node->stopped && (id.use >= (uint8_t)SECOC_ID_FLOW_CONTROL)) {
        receive_control(node, &id, frame);
    } else {
        /* The node has no use for it. */
    }
    return is_plain(node, &id);
}

bool secoc_receive(secoc_node *node, const secoc_frame *frame)
{
    if (SECOC_WITH_QUICK && secoc_quick_receive(node, frame)) {
        return false;
    }
    if ((frame->bus >= node->tables->bus_count) || (frame->length > SECOC_FD_BYTES) || !secoc_enter(node)) {
        return false;
    }
    if (SECOC_WITH_MASTER) {
        secoc_sync_note_traffic(node, frame->bus, false);
    }
    bool plain = receive(node, frame);
    secoc_leave(node);
    return plain;
}

/* A program may also give the whole DBC frame, with padding or with room for an inline trailer. */
static bool find_payload(const secoc_message *message, secoc_pdu *pdu)
{
    const secoc_shape *shape = message->shape;
    if ((pdu->length >= shape->layout.least_length) && (pdu->length <= shape->layout.length)) {
        return true;
    }
    if ((pdu->length != shape->dbc_length) && (pdu->length != secoc_padded(shape->dbc_length))) {
        return false;
    }
    if (secoc_goes_by(message, SECOC_INLINE, SECOC_WITH_INLINE)) {
        pdu->payload = &pdu->payload[shape->layout.header_bytes];
    }
    pdu->length = shape->layout.length;
    return true;
}

static secoc_result send_payload(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu)
{
    begin_traffic(node);
    bool may_wait = secoc_may_wait(node, message);
    if (SECOC_WITH_MASTER) {
        secoc_sync_note_traffic(node, message->shape->bus, true);
    }
    if (!secoc_is_static(message)) {
        secoc_time *time = secoc_time_of(node, message);
        time->offered = true;
        if (may_wait && time->holding && time->holds_sends) {
            secoc_take_time(node);
            secoc_member_rouse(time);
        }
    }
    if (secoc_goes_by(message, SECOC_ISOTP, SECOC_WITH_ISOTP)) {
        secoc_take_time(node);
        return secoc_isotp_send(node, message, pdu);
    }
    return may_wait ? secoc_send_in_turn(node, message, pdu) : secoc_send_now(node, message, pdu);
}

/* The PDU has the payload, its length and the id. */
static secoc_result send_message(secoc_node *node, const secoc_message *message, secoc_pdu *pdu)
{
    const secoc_shape *shape = message->shape;
    if (!shape->sends) {
        return SECOC_NOT_OURS;
    }
    if (!secoc_enter(node)) {
        return SECOC_BUSY;
    }
    pdu->layout = &shape->layout;
    pdu->data_id = message->data_id;
    secoc_result result = find_payload(message, pdu) ? send_payload(node, message, pdu) : SECOC_BAD_LENGTH;
    if (result != SECOC_OK) {
        secoc_report(node, SECOC_EVENT_NOT_SENT, secoc_number_of(node, message));
    }
    secoc_leave(node);
    return result;
}

secoc_result secoc_send(secoc_node *node, uint32_t message, const uint8_t *data, size_t length)
{
    if (message >= node->tables->message_count) {
        return SECOC_NOT_OURS;
    }
    const secoc_message *entry = &node->tables->messages[message];
    secoc_result result = SECOC_OK;
    if (SECOC_WITH_QUICK && (length == entry->shape->quick_bytes) && (length != 0U) &&
        secoc_quick_send(node, message, data, &result)) {
        return result;
    }
    if (SECOC_WITH_MOVED_IDS && (secoc_look_up_moved(node, entry->shape->bus, entry->id) != NULL)) {
        return SECOC_NOT_OURS;
    }
    secoc_pdu pdu;
    pdu.payload = data;
    pdu.length = (uint32_t)length;
    pdu.id = entry->id;
    return (pdu.length == length) ? send_message(node, entry, &pdu) : SECOC_BAD_LENGTH;
}

static secoc_result send_plain(secoc_node *node, const secoc_frame *frame)
{
    if ((frame->length > SECOC_FD_BYTES) || (frame->length != secoc_padded(frame->length))) {
        return SECOC_BAD_LENGTH;
    }
    if (!secoc_enter(node)) {
        return SECOC_BUSY;
    }
    begin_traffic(node);
    bool sent = secoc_transmit(node, frame);
    secoc_leave(node);
    return sent ? SECOC_OK : SECOC_PORT_FAILED;
}

secoc_result secoc_send_frame(secoc_node *node, const secoc_frame *frame)
{
    if (frame->bus >= node->tables->bus_count) {
        return SECOC_NOT_OURS;
    }
    secoc_id id = secoc_look_up(node, frame->bus, frame->id);
    if (SECOC_WITH_J1939 && (id.use == (uint8_t)SECOC_ID_TRANSPORT)) {
        id = secoc_look_up_transfer(node, frame);
    } else if ((id.use == (uint8_t)SECOC_ID_MESSAGE) && ((frame->id & SECOC_REMOTE) == 0U)) {
        const secoc_message *message = &node->tables->messages[id.index];
        secoc_pdu pdu = {NULL, frame->data, NULL, frame->length, frame->id, 0U};
        bool is_trailer =
            secoc_goes_by(message, SECOC_COMPANION, SECOC_WITH_COMPANION) && (frame->id == message->second);
        return is_trailer ? SECOC_NOT_OURS : send_message(node, message, &pdu);
    } else {
        /* It goes out as it is, or not at all. */
    }
    return is_plain(node, &id) ? send_plain(node, frame) : SECOC_NOT_OURS;
}
