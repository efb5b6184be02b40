/* `inline` and `append`: the whole PDU in one frame. Sending also serves `companion`, which splits it in two.
 */
#include "messages.h"

/* Write the length header and the payload, which may lie in its place already. Returns where they end. */
uint32_t secoc_pack(const secoc_pdu *pdu, uint8_t *to)
{
    uint32_t start = SECOC_WITH_RARE_LAYOUTS ? pdu->layout->header_bytes : 0U;
    if (SECOC_WITH_RARE_LAYOUTS) {
        secoc_write(to, start, pdu->length);
    }
    secoc_copy(&to[start], pdu->payload, pdu->length);
    return start + pdu->length;
}

SECOC_QUICK uint32_t inline_bytes(const secoc_message *message)
{
    return secoc_goes_by(message, SECOC_INLINE, SECOC_WITH_INLINE) ? message->shape->dbc_length : 0U;
}

static void fill_with_zeros(uint8_t *data, uint32_t start, uint32_t end)
{
    for (uint32_t at = start; at < end; at++) {
        data[at] = 0U;
    }
}

/* Make a frame of `length` bytes of the first `used` of its data. */
static void shape_frame(secoc_frame *frame, const secoc_shape *shape, uint8_t *data, uint32_t used,
                        uint32_t length)
{
    fill_with_zeros(data, used, length);
    frame->data = data;
    frame->length = (uint16_t)length;
    frame->flags = (length > SECOC_CLASSIC_BYTES) ? shape->fd_flags : shape->flags;
    frame->bus = shape->bus;
}

/* Once the payload has gone, its trailer must follow, even if the controller has no room just now. */
static secoc_result send_apart(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu)
{
    const secoc_shape *shape = message->shape;
    secoc_frame frame = {NULL, pdu->id, 0U, 0U, 0U};
    secoc_result result = secoc_seal(node, message, pdu, node->trailer);
    if (result != SECOC_OK) {
        return result;
    }
    uint32_t used = secoc_pack(pdu, node->out);
    shape_frame(&frame, shape, node->out, used, secoc_padded(used));
    if (!secoc_transmit(node, &frame)) {
        secoc_unseal(node, message);
        return SECOC_PORT_FAILED;
    }
    frame.id = message->second;
    shape_frame(&frame, shape, node->trailer, shape->layout.trailer_bytes,
                secoc_padded(shape->layout.trailer_bytes));
    return secoc_transmit_soon(node, &frame) ? SECOC_OK : SECOC_PORT_FAILED;
}

secoc_result secoc_frame_send(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu)
{
    const secoc_shape *shape = message->shape;
    if (secoc_goes_by(message, SECOC_COMPANION, SECOC_WITH_COMPANION)) {
        return send_apart(node, message, pdu);
    }
    uint32_t used = secoc_pack(pdu, node->out);
    secoc_result result = secoc_seal(node, message, pdu, &node->out[used]);
    if (result != SECOC_OK) {
        return result;
    }
    used += shape->layout.trailer_bytes;
    bool varies = SECOC_WITH_RARE_LAYOUTS && shape->layout.dynamic;
    secoc_frame frame;
    frame.id = pdu->id;
    shape_frame(&frame, shape, node->out, used, varies ? secoc_padded(used) : shape->frame_bytes);
    if (!secoc_transmit(node, &frame)) {
        secoc_unseal(node, message);
        return SECOC_PORT_FAILED;
    }
    return SECOC_OK;
}

/* As the DBC draws it. */
secoc_result secoc_frame_send_plain(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu)
{
    secoc_frame frame = {NULL, pdu->id, 0U, 0U, 0U};
    uint32_t used = pdu->length;
    if (message->shape->carrier == (uint8_t)SECOC_INLINE) {
        used = secoc_pack(pdu, node->out);
    } else {
        secoc_copy(node->out, pdu->payload, used);
    }
    shape_frame(&frame, message->shape, node->out, used,
                secoc_padded(secoc_max(used, inline_bytes(message))));
    if (!secoc_transmit(node, &frame)) {
        return SECOC_PORT_FAILED;
    }
    secoc_report(node, SECOC_EVENT_SENT_PLAIN, secoc_number_of(node, message));
    return SECOC_OK;
}

static void refuse_length(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    uint32_t plain = secoc_padded(message->shape->dbc_length);
    secoc_reject(node, message, (frame->length == plain) ? SECOC_EVENT_NO_TRAILER : SECOC_EVENT_BAD_LENGTH);
    if (secoc_is_observed(message) && (frame->length <= plain)) {
        secoc_deliver_unverified(node, message, frame);
    }
}

static bool split(secoc_pdu *pdu, const secoc_message *message, const secoc_frame *frame)
{
    const secoc_layout *layout = &message->shape->layout;
    pdu->layout = layout;
    pdu->data_id = message->data_id;
    if (SECOC_WITH_RARE_LAYOUTS) {
        return secoc_pdu_split(pdu, frame, layout->trailer_bytes, inline_bytes(message));
    }
    if (frame->length != message->shape->frame_bytes) {
        return false;
    }
    pdu->payload = frame->data;
    pdu->length = layout->length;
    pdu->trailer = &frame->data[layout->length];
    pdu->id = frame->id;
    return true;
}

/* Programs get the whole frame of an inline PDU, but bytes past the trailer are not under the MAC. */
static void show_inline(secoc_node *node, const secoc_arrival *arrival, const uint8_t *data,
                        secoc_frame *shown)
{
    const secoc_shape *shape = arrival->message->shape;
    uint32_t used = (uint32_t)shape->layout.header_bytes + shape->layout.length + shape->layout.trailer_bytes;
    secoc_copy(node->out, data, used);
    fill_with_zeros(node->out, used, shape->dbc_length);
    shown->data = node->out;
    shown->length = shape->dbc_length;
}

void secoc_frame_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    secoc_arrival arrival = {{NULL, NULL, NULL, 0U, 0U, 0U}, message, NULL, SECOC_EVENT_BAD_MAC};
    if (!split(&arrival.pdu, message, frame)) {
        refuse_length(node, message, frame);
        return;
    }
    bool is_inline = secoc_goes_by(message, SECOC_INLINE, SECOC_WITH_INLINE);
    secoc_frame shown = *frame;
    shown.data = arrival.pdu.payload;
    shown.length = (uint16_t)arrival.pdu.length;
    if (!is_inline && (message->shape->flags == 0U)) {
        shown.flags = 0U;
    }
    if (secoc_verify(node, &arrival)) {
        if (is_inline) {
            show_inline(node, &arrival, frame->data, &shown);
        }
        secoc_deliver(node, message, &shown);
    } else if (!secoc_is_postponed(node)) {
        secoc_reject_pdu(node, &arrival);
        if (secoc_is_observed(message)) {
            bool whole = is_inline || (frame->length == secoc_padded(message->shape->dbc_length));
            secoc_deliver_unverified(node, message, whole ? frame : &shown);
        }
    } else {
        /* It stays on the waiting list. */
    }
}
