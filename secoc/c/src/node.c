/* The calls of "secoc.h". */
#include "node.h"

static bool enter(secoc_node *node)
{
    bool was_outside = !node->entered;
    node->entered = true;
    return was_outside;
}

static void leave(secoc_node *node)
{
    if (node->crypto.failed) {
        secoc_report(node, SECOC_EVENT_CRYPTO_FAILED, 0U);
        node->crypto.failed = false;
        node->wait_ms = secoc_min(node->wait_ms, SECOC_FAILURE_RETRY_MS);
    }
    node->entered = false;
}

secoc_result secoc_begin(secoc_node *node, const secoc_port *port)
{
    const secoc_tables *tables = node->tables;
    node->port = port;
    node->crypto.port = port;
    node->now = port->now_ms(port->context);
    secoc_result result = SECOC_OK;
    if (tables->domain_count != 0U) {
        bool has_nonces = (port->random != NULL) || ((port->starts != 0U) && (port->starts != UINT32_MAX));
        result = has_nonces ? secoc_store_open(node) : SECOC_PORT_FAILED;
    }
    node->stopped = result != SECOC_OK;
    node->barred = node->stopped;
    node->speaks_former = SECOC_WITH_MOVED_IDS && (secoc_store_key(node, tables->moves_subject, 0U) == NULL);
    node->hears_former = node->speaks_former;
    for (uint32_t at = 0U; at < tables->domain_count; at++) {
        secoc_time *time = &node->times[at];
        time->node = node;
        time->domain = &tables->domains[at];
        if (!node->stopped) {
            time->holding = true;
            secoc_member_rouse(time);
        }
    }
    return result;
}

static void poll_transfers(secoc_node *node)
{
    for (uint32_t channel = 0U; channel < node->tables->channel_count; channel++) {
        if (SECOC_WITH_ISOTP && (channel >= node->tables->key_channel_count)) {
            secoc_isotp_poll(node, channel);
        }
        secoc_segments_expire(node, channel);
        secoc_segments_pump(node, channel);
    }
}

static void do_what_is_due(secoc_node *node)
{
    bool awake = false;
    secoc_catch_up(node);
    node->wait_ms = SECOC_FOREVER;
    if (SECOC_WITH_MOVED_IDS) {
        secoc_moves_poll(node);
    }
    for (uint32_t at = 0U; !node->stopped && (at < node->tables->domain_count); at++) {
        secoc_member_poll(&node->times[at]);
        awake = awake || node->times[at].awake;
    }
    secoc_messages_poll(node);
    secoc_vitals_poll(node);
    if (SECOC_WITH_JOINING && awake) {
        secoc_agent_poll(node);
    }
    if (SECOC_WITH_SEGMENTS) {
        poll_transfers(node);
    }
    secoc_catch_up(node);
}

uint32_t secoc_poll(secoc_node *node)
{
    if (!enter(node)) {
        return 0U;
    }
    uint32_t elapsed_ms = node->port->now_ms(node->port->context) - node->now;
    if (elapsed_ms >= node->wait_ms) {
        do_what_is_due(node);
        elapsed_ms = 0U;
    }
    leave(node);
    return (node->wait_ms == SECOC_FOREVER) ? SECOC_FOREVER : secoc_less(node->wait_ms, elapsed_ms);
}

/* A frame on an id that belongs to the time, to keys or to flow control. */
static void receive_control(secoc_node *node, const secoc_id *id, const secoc_frame *frame)
{
    secoc_take_time(node);
    if (id->use == (uint8_t)SECOC_ID_TIME) {
        secoc_member_hear(&node->times[id->index], id->speaker, frame);
    } else if (id->use == (uint8_t)SECOC_ID_KEYS) {
        if (SECOC_WITH_JOINING) {
            secoc_agent_receive(node, id->index, frame);
        }
    } else if (SECOC_WITH_ISOTP) {
        secoc_segments_hear_flow(node, id->index, frame);
    } else {
        /* No table has flow control without ISO-TP. */
    }
}

static void reject_at(secoc_node *node, const secoc_id *id, secoc_event reason)
{
    if ((id->index != SECOC_NO_INDEX) && (node->tables->messages[id->index].senders != 0U)) {
        secoc_read_clock(node);
        secoc_reject(node, &node->tables->messages[id->index], reason);
    }
}

/* Until an update is finished, ECUs with the earlier files may send trailers or keys under a former id. */
static bool is_cleared(const secoc_node *node, const secoc_id *id)
{
    uint8_t subject[SECOC_SUBJECT_BYTES];
    if (!SECOC_WITH_FORMER_IDS || (id->use != (uint8_t)SECOC_ID_FORMER) || (node->store == NULL)) {
        return false;
    }
    secoc_write(subject, 2U, id->index);
    secoc_write(&subject[2], 4U, id->id);
    return secoc_store_key(node, subject, 0U) != NULL;
}

static bool receive(secoc_node *node, const secoc_frame *frame)
{
    const secoc_id *id = secoc_look_up(node, frame->bus, frame->id);
    bool is_data = (frame->id & SECOC_REMOTE) == 0U;
    if (SECOC_WITH_J1939 && (id->use == (uint8_t)SECOC_ID_TRANSPORT)) {
        id = secoc_look_up_transfer(node, frame);
        is_data = false;
    }
    bool is_plain = false;
    switch (id->use) {
    case SECOC_ID_MESSAGE:
        if (is_data && (node->tables->messages[id->index].senders != 0U)) {
            secoc_message_receive(node, &node->tables->messages[id->index], frame);
        } else if (is_data && node->tables->messages[id->index].sends_alone) {
            secoc_report(node, SECOC_EVENT_OWN_ID, id->index);
        } else {
            reject_at(node, id, SECOC_EVENT_WRONG_FRAME_TYPE);
        }
        break;
    case SECOC_ID_LOOKALIKE:
        reject_at(node, id, SECOC_EVENT_WRONG_FRAME_TYPE);
        break;
    case SECOC_ID_OTHER_SOURCE:
    case SECOC_ID_REFUSED_SOURCE:
        reject_at(node, id, SECOC_EVENT_OTHER_SOURCE);
        is_plain = id->use == (uint8_t)SECOC_ID_OTHER_SOURCE;
        break;
    case SECOC_ID_TIME:
    case SECOC_ID_KEYS:
    case SECOC_ID_FLOW_CONTROL:
        if (is_data && !node->stopped) {
            receive_control(node, id, frame);
        }
        break;
    default:
        is_plain = (id->use == (uint8_t)SECOC_ID_PLAIN) || is_cleared(node, id);
        break;
    }
    return is_plain;
}

bool secoc_receive(secoc_node *node, const secoc_frame *frame)
{
    if ((frame->bus >= node->tables->bus_count) || (frame->length > SECOC_FD_BYTES) || !enter(node)) {
        return false;
    }
    bool is_plain = receive(node, frame);
    leave(node);
    return is_plain;
}

secoc_result secoc_send(secoc_node *node, uint32_t message, const uint8_t *data, size_t length)
{
    if (message >= node->tables->message_count) {
        return SECOC_NOT_OURS;
    }
    const secoc_message *entry = &node->tables->messages[message];
    if (SECOC_WITH_MOVED_IDS && (secoc_look_up_moved(node, entry->bus, entry->id) != NULL)) {
        return SECOC_NOT_OURS;
    }
    if (length > UINT16_MAX) {
        return SECOC_BAD_LENGTH;
    }
    if (!enter(node)) {
        return SECOC_BUSY;
    }
    secoc_frame payload = {data, entry->id, (uint16_t)length, 0U, entry->bus};
    secoc_result result = secoc_message_send(node, entry, &payload);
    leave(node);
    return result;
}

static secoc_result send_frame(secoc_node *node, const secoc_frame *frame)
{
    const secoc_id *id = secoc_look_up(node, frame->bus, frame->id);
    if (SECOC_WITH_J1939 && (id->use == (uint8_t)SECOC_ID_TRANSPORT)) {
        id = secoc_look_up_transfer(node, frame);
    } else if ((id->use == (uint8_t)SECOC_ID_MESSAGE) && ((frame->id & SECOC_REMOTE) == 0U)) {
        const secoc_message *message = &node->tables->messages[id->index];
        secoc_frame payload = *frame;
        return (frame->id == message->companion_id) ? SECOC_NOT_OURS
                                                    : secoc_message_send(node, message, &payload);
    } else {
        /* It goes out as it is, or not at all. */
    }
    if ((id->use != (uint8_t)SECOC_ID_PLAIN) && (id->use != (uint8_t)SECOC_ID_OTHER_SOURCE) &&
        !is_cleared(node, id)) {
        return SECOC_NOT_OURS;
    }
    if ((frame->length > SECOC_FD_BYTES) || (frame->length != secoc_padded(frame->length))) {
        return SECOC_BAD_LENGTH;
    }
    return secoc_transmit(node, frame) ? SECOC_OK : SECOC_PORT_FAILED;
}

secoc_result secoc_send_frame(secoc_node *node, const secoc_frame *frame)
{
    if (frame->bus >= node->tables->bus_count) {
        return SECOC_NOT_OURS;
    }
    if (!enter(node)) {
        return SECOC_BUSY;
    }
    secoc_result result = send_frame(node, frame);
    leave(node);
    return result;
}

static void give_order(secoc_node *node, uint8_t order)
{
    if (node->stopped || !enter(node)) {
        return;
    }
    secoc_take_time(node);
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        secoc_time *time = &node->times[at];
        time->order = order;
        if (order == (uint8_t)SECOC_STAY_AWAKE) {
            secoc_member_rouse(time);
        }
        secoc_member_poll(time);
    }
    leave(node);
}

void secoc_sleep(secoc_node *node)
{
    give_order(node, (uint8_t)SECOC_STAY_ASLEEP);
}

void secoc_wake(secoc_node *node)
{
    give_order(node, (uint8_t)SECOC_STAY_AWAKE);
}

static bool is_sending(const secoc_node *node)
{
    bool sending = false;
    for (uint32_t at = 0U; at < node->waiting_count; at++) {
        sending = sending || (node->waiting[at].kind == (uint8_t)SECOC_HELD_TO_SEND);
    }
    for (uint32_t at = node->tables->key_channel_count;
         SECOC_WITH_ISOTP && (at < node->tables->channel_count); at++) {
        sending = sending ||
                  (node->tables->channels[at].sends && (node->transfers[at].state != (uint8_t)SECOC_IDLE));
    }
    return sending;
}

uint32_t secoc_status(const secoc_node *node)
{
    uint32_t status = node->stopped ? SECOC_STATUS_STOPPED : SECOC_STATUS_READY;
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        const secoc_time *time = &node->times[at];
        bool serves = secoc_keeps_time(time) && (time->keeper->serving != 0U);
        bool in_step =
            time->awake ? ((time->sending != NULL) && secoc_hears_syncs(time)) : (time->followed != NULL);
        status &= in_step ? UINT32_MAX : ~SECOC_STATUS_READY;
        status |= (time->awake || (serves && !time->keeper->paused)) ? SECOC_STATUS_AWAKE : 0U;
        status |= serves ? SECOC_STATUS_KEEPING_TIME : 0U;
    }
    status |= (SECOC_WITH_JOINING && node->agent->joined) ? SECOC_STATUS_JOINED : 0U;
    status |= is_sending(node) ? SECOC_STATUS_SENDING : 0U;
    return status;
}

secoc_state secoc_message_state(const secoc_node *node, uint32_t message)
{
    const secoc_tables *tables = node->tables;
    bool is_received = (message < tables->message_count) && (tables->messages[message].senders != 0U);
    return is_received ? (secoc_state)node->streams[tables->messages[message].stream].vitals.state
                       : SECOC_STATE_NEVER;
}

uint32_t secoc_count(const secoc_node *node, secoc_event event)
{
    return ((uint32_t)event < (uint32_t)SECOC_EVENTS) ? node->counts[event] : 0U;
}
