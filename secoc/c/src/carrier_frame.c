/* `inline` and `append`: the whole PDU in one frame. Sending also serves `companion`, which splits it in two.
 */
#include "node.h"

/* Write the length header and the payload, which may lie in its place already. Returns where they end. */
uint32_t secoc_pack(const secoc_layout *layout, const uint8_t *payload, uint32_t length, uint8_t *pdu)
{
    secoc_write(pdu, layout->header_bytes, length);
    secoc_copy(&pdu[layout->header_bytes], payload, length);
    return layout->header_bytes + length;
}

static uint32_t inline_bytes(const secoc_message *message)
{
    return (message->carrier == (uint8_t)SECOC_INLINE) ? message->dbc_length : 0U;
}

static void fill_with_zeros(uint8_t *data, uint32_t start, uint32_t end)
{
    for (uint32_t at = start; at < end; at++) {
        data[at] = 0U;
    }
}

/* Send the first `used` bytes of the node's `out`, in a frame of `least` bytes or more. */
static bool transmit(secoc_node *node, const secoc_message *message, uint32_t id, uint32_t used,
                     uint32_t least)
{
    uint32_t length = secoc_padded(secoc_max(used, least));
    uint8_t flags = (length > SECOC_CLASSIC_BYTES) ? message->fd_flags : message->flags;
    secoc_frame frame = {node->out, id, (uint16_t)length, flags, message->bus};
    fill_with_zeros(node->out, used, length);
    return secoc_transmit(node, &frame);
}

secoc_result secoc_frame_send(secoc_node *node, const secoc_message *message, const secoc_frame *payload)
{
    const secoc_layout *layout = &message->layout;
    secoc_pdu pdu = {layout, payload->data, NULL, payload->length, payload->id};
    uint8_t trailer[SECOC_TRAILER_BYTES] = {0U};
    secoc_result result = secoc_seal(node, message, &pdu, trailer);
    if (result != SECOC_OK) {
        return result;
    }
    uint32_t used = secoc_pack(layout, payload->data, payload->length, node->out);
    uint32_t id = payload->id;
    if (SECOC_WITH_COMPANION && (message->carrier == (uint8_t)SECOC_COMPANION)) {
        if (!transmit(node, message, id, used, 0U)) {
            return SECOC_PORT_FAILED;
        }
        used = 0U;
        id = message->companion_id;
    }
    secoc_copy(&node->out[used], trailer, layout->trailer_bytes);
    used += layout->trailer_bytes;
    return transmit(node, message, id, used, inline_bytes(message)) ? SECOC_OK : SECOC_PORT_FAILED;
}

/* As the DBC draws it. */
secoc_result secoc_frame_send_plain(secoc_node *node, const secoc_message *message,
                                    const secoc_frame *payload)
{
    uint32_t used = payload->length;
    if (message->carrier == (uint8_t)SECOC_INLINE) {
        used = secoc_pack(&message->layout, payload->data, payload->length, node->out);
    } else {
        secoc_copy(node->out, payload->data, payload->length);
    }
    return transmit(node, message, payload->id, used, inline_bytes(message)) ? SECOC_OK : SECOC_PORT_FAILED;
}

static void refuse_length(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    uint32_t plain = secoc_padded(message->dbc_length);
    secoc_reject(node, message, (frame->length == plain) ? SECOC_EVENT_NO_TRAILER : SECOC_EVENT_BAD_LENGTH);
    if (message->observe && (frame->length <= plain)) {
        secoc_deliver(node, message, frame, false);
    }
}

void secoc_frame_receive(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    const secoc_layout *layout = &message->layout;
    secoc_arrival arrival = {{layout, NULL, NULL, 0U, 0U}, message, NULL};
    if (!secoc_pdu_split(&arrival.pdu, frame, layout->trailer_bytes, inline_bytes(message))) {
        refuse_length(node, message, frame);
        return;
    }
    bool is_inline = message->carrier == (uint8_t)SECOC_INLINE;
    secoc_frame shown = {arrival.pdu.payload, frame->id, (uint16_t)arrival.pdu.length, 0U, frame->bus};
    if (is_inline || (message->flags != 0U)) {
        shown.flags = frame->flags;
    }
    if (secoc_verify(node, &arrival)) {
        if (is_inline) { /* programs get the whole frame, but bytes past the trailer are not under the MAC */
            uint32_t used = layout->header_bytes + arrival.pdu.length + layout->trailer_bytes;
            shown.data = node->out;
            shown.length = (uint16_t)secoc_max(used, message->dbc_length);
            secoc_copy(node->out, frame->data, used);
            fill_with_zeros(node->out, used, shown.length);
        }
        secoc_deliver(node, message, &shown, true);
        return;
    }
    secoc_reject_pdu(node, &arrival);
    if (message->observe) {
        bool whole = is_inline || (frame->length == secoc_padded(message->dbc_length));
        secoc_deliver(node, message, whole ? frame : &shown, false);
    }
}
