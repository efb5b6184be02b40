/* `isotp`: the PDU in segments. While the time is unknown, a whole payload or PDU waits in its own buffer. */
#include "node.h"

static void await_time(secoc_transfer *transfer)
{
    transfer->state = (uint8_t)SECOC_AWAITING_TIME;
    transfer->timers[SECOC_TRANSFER_TIMEOUT] = SECOC_HOLD_MS;
}

/* Secure and send the payload that lies in the buffer. */
static secoc_result send_buffer(secoc_node *node, const secoc_message *message)
{
    const secoc_layout *layout = &message->layout;
    secoc_transfer *transfer = &node->transfers[message->channel];
    uint8_t *payload = &secoc_buffer_of(node, message->channel)[layout->header_bytes];
    uint8_t *trailer = &payload[transfer->length];
    secoc_pdu pdu = {layout, payload, NULL, transfer->length, transfer->id};
    transfer->state = (uint8_t)SECOC_IDLE;
    secoc_wipe(trailer, layout->trailer_bytes);
    secoc_result result = secoc_seal(node, message, &pdu, trailer);
    if (result == SECOC_OK) {
        secoc_segments_send(node, message->channel, pdu.id,
                            layout->header_bytes + pdu.length + layout->trailer_bytes);
    }
    secoc_count_sending(node, message, result);
    return result;
}

secoc_result secoc_isotp_send(secoc_node *node, const secoc_message *message, const secoc_frame *payload)
{
    secoc_transfer *transfer = &node->transfers[message->channel];
    if (transfer->state != (uint8_t)SECOC_IDLE) {
        secoc_count_sending(node, message, SECOC_BUSY);
        return SECOC_BUSY;
    }
    (void)secoc_pack(&message->layout, payload->data, payload->length,
                     secoc_buffer_of(node, message->channel));
    transfer->length = payload->length;
    transfer->id = payload->id;
    if (secoc_holds_sending(secoc_time_of(node, message))) {
        await_time(transfer);
        return SECOC_OK;
    }
    return send_buffer(node, message);
}

static void receive_buffer(secoc_node *node, const secoc_message *message, uint32_t channel)
{
    secoc_transfer *transfer = &node->transfers[channel];
    secoc_frame frame = {secoc_buffer_of(node, channel), transfer->id, transfer->length, 0U, message->bus};
    secoc_arrival arrival = {{&message->layout, NULL, NULL, 0U, 0U}, message, transfer->periods};
    transfer->state = (uint8_t)SECOC_IDLE;
    transfer->timers[SECOC_TRANSFER_TIMEOUT] = 0U;
    if (!secoc_pdu_split(&arrival.pdu, &frame, message->layout.trailer_bytes, 0U)) {
        secoc_reject(node, message, SECOC_EVENT_BAD_LENGTH);
    } else if (secoc_verify(node, &arrival)) {
        frame.data = arrival.pdu.payload;
        frame.length = (uint16_t)arrival.pdu.length;
        frame.flags = (frame.length > SECOC_CLASSIC_BYTES) ? message->fd_flags : message->flags;
        secoc_deliver(node, message, &frame, true);
    } else {
        secoc_reject_pdu(node, &arrival);
    }
}

static const secoc_message *message_of(const secoc_node *node, uint32_t channel)
{
    return &node->tables->messages[node->tables->channels[channel].message];
}

void secoc_isotp_receive(secoc_node *node, uint32_t channel, const secoc_frame *frame)
{
    const secoc_message *message = message_of(node, channel);
    const secoc_time *time = secoc_time_of(node, message);
    secoc_transfer *transfer = &node->transfers[channel];
    /* A long transfer may end periods after it was sealed. */
    if (secoc_segment_kind(frame) <= (uint32_t)SECOC_FIRST_FRAME) {
        for (uint32_t slot = 0U; slot < SECOC_RUNS; slot++) {
            transfer->periods[slot] = time->runs[slot].confirmed ? time->runs[slot].now.period : 0U;
        }
    }
    if (secoc_segments_feed(node, channel, frame)) {
        if (time->holding) {
            await_time(transfer);
        } else {
            receive_buffer(node, message, channel);
        }
    }
}

void secoc_isotp_poll(secoc_node *node, uint32_t channel)
{
    const secoc_message *message = message_of(node, channel);
    const secoc_transfer *transfer = &node->transfers[channel];
    bool may_wait = secoc_time_of(node, message)->holding && (transfer->timers[SECOC_TRANSFER_TIMEOUT] != 0U);
    if ((transfer->state != (uint8_t)SECOC_AWAITING_TIME) || may_wait) {
        return;
    }
    if (node->tables->channels[channel].sends) {
        (void)send_buffer(node, message);
    } else {
        receive_buffer(node, message, channel);
    }
}
