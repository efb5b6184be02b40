/* `isotp`: the PDU in segments. While its message is not ready, a whole payload or PDU waits in its own
 * buffer. */
#include "messages.h"

static void hold(secoc_transfer *transfer)
{
    transfer->state = (uint8_t)SECOC_HELD;
    transfer->timers[SECOC_TRANSFER_TIMEOUT] = SECOC_HOLD_MS;
}

/* Keys are derived in the polls, so that no call adds that to a long MAC. */
static bool is_ready_now(secoc_node *node, const secoc_message *message, bool sending)
{
    node->budget = 0U;
    return secoc_is_ready(node, message, sending);
}

/* Secure and send the payload that lies in the buffer. */
static secoc_result send_buffer(secoc_node *node, const secoc_message *message)
{
    const secoc_layout *layout = &message->shape->layout;
    secoc_transfer *transfer = &node->transfers[message->second];
    uint8_t *payload = &secoc_buffer_of(node, message->second)[layout->header_bytes];
    secoc_pdu pdu = {layout, payload, NULL, transfer->length, transfer->id, message->data_id};
    transfer->state = (uint8_t)SECOC_IDLE;
    secoc_result result = secoc_seal(node, message, &pdu, &payload[pdu.length]);
    if (result == SECOC_OK) {
        secoc_segments_send(node, message->second, pdu.id,
                            layout->header_bytes + pdu.length + layout->trailer_bytes);
        secoc_report(node, SECOC_EVENT_SENT, secoc_number_of(node, message));
    }
    return result;
}

secoc_result secoc_isotp_send(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu)
{
    secoc_transfer *transfer = &node->transfers[message->second];
    if (transfer->state != (uint8_t)SECOC_IDLE) {
        return SECOC_BUSY;
    }
    (void)secoc_pack(pdu, secoc_buffer_of(node, message->second));
    transfer->length = (uint16_t)pdu->length;
    transfer->id = pdu->id;
    if (!is_ready_now(node, message, true)) {
        hold(transfer);
        return SECOC_OK;
    }
    return send_buffer(node, message);
}

static void receive_buffer(secoc_node *node, const secoc_message *message, uint32_t channel, bool may_wait)
{
    const secoc_shape *shape = message->shape;
    secoc_transfer *transfer = &node->transfers[channel];
    secoc_frame frame = {secoc_buffer_of(node, channel), transfer->id, transfer->length, 0U, shape->bus};
    secoc_arrival arrival = {{&shape->layout, NULL, NULL, 0U, 0U, message->data_id},
                             message,
                             transfer->periods,
                             SECOC_EVENT_BAD_MAC};
    transfer->state = (uint8_t)SECOC_IDLE;
    transfer->timers[SECOC_TRANSFER_TIMEOUT] = 0U;
    node->may_postpone = may_wait;
    if (!secoc_pdu_split(&arrival.pdu, &frame, shape->layout.trailer_bytes, 0U)) {
        secoc_reject(node, message, SECOC_EVENT_BAD_LENGTH);
    } else if (secoc_verify(node, &arrival)) {
        frame.data = arrival.pdu.payload;
        frame.length = (uint16_t)arrival.pdu.length;
        frame.flags = (frame.length > SECOC_CLASSIC_BYTES) ? shape->fd_flags : shape->flags;
        secoc_deliver(node, message, &frame);
    } else if (secoc_is_postponed(node)) {
        node->postponed = false;
        hold(transfer);
    } else {
        secoc_reject_pdu(node, &arrival);
    }
}

/* A long transfer may end periods after it was sealed. */
static void pin_periods(const secoc_time *time, secoc_transfer *transfer)
{
    for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
        transfer->periods[slot] = time->runs[slot].confirmed ? time->runs[slot].now.period : 0U;
    }
}

void secoc_isotp_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    uint32_t channel = message->second + (message->shape->sends ? 1U : 0U);
    secoc_transfer *transfer = &node->transfers[channel];
    if (secoc_segment_kind(frame) <= (uint32_t)SECOC_FIRST_FRAME) {
        if (!secoc_is_static(message)) {
            pin_periods(secoc_time_of(node, message), transfer);
        } else if (message->shape->scheme == (uint8_t)SECOC_MULTIPLE) {
            transfer->periods[0] = (uint32_t)node->clocks[message->shape->clock].period;
        } else {
            /* It has no periods. */
        }
    }
    if (secoc_segments_feed(node, channel, frame)) {
        if (is_ready_now(node, message, false)) {
            receive_buffer(node, message, channel, true);
        } else {
            hold(transfer);
        }
    }
}

void secoc_isotp_poll(secoc_node *node, uint32_t channel)
{
    const secoc_channel *ends = &node->tables->channels[channel];
    const secoc_message *message = &node->tables->messages[ends->message];
    const secoc_transfer *transfer = &node->transfers[channel];
    bool may_wait = transfer->timers[SECOC_TRANSFER_TIMEOUT] != 0U;
    if ((transfer->state != (uint8_t)SECOC_HELD) ||
        (may_wait && !secoc_is_ready(node, message, ends->sends))) {
        return;
    }
    if (!ends->sends) {
        receive_buffer(node, message, channel, may_wait);
    } else if (send_buffer(node, message) != SECOC_OK) {
        secoc_report(node, SECOC_EVENT_NOT_SENT, secoc_number_of(node, message));
    } else {
        /* It is on its way. */
    }
}
