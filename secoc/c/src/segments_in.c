/* Reassemble ISO-TP (ISO 15765-2), with normal addressing and one transfer at a time. */
#include "node.h"

static void count_spoiled(secoc_node *node, uint32_t channel)
{
    const secoc_channel *ends = &node->tables->channels[channel];
    if (ends->message == SECOC_NO_INDEX) {
        secoc_report(node, SECOC_EVENT_BAD_KEY_MESSAGE, ends->bus);
    } else {
        secoc_reject(node, &node->tables->messages[ends->message], SECOC_EVENT_BAD_TRANSFER);
    }
}

static void spoil(secoc_node *node, uint32_t channel)
{
    secoc_transfer *transfer = &node->transfers[channel];
    if (transfer->state == (uint8_t)SECOC_ARRIVING) {
        transfer->state = (uint8_t)SECOC_IDLE;
    }
    if (transfer->timers[SECOC_TRANSFER_PAUSE] == 0U) {
        transfer->timers[SECOC_TRANSFER_PAUSE] = SECOC_ISOTP_TIMEOUT_MS;
        count_spoiled(node, channel);
    }
}

static void send_flow_control(secoc_node *node, uint32_t channel, uint32_t status)
{
    const secoc_channel *ends = &node->tables->channels[channel];
    node->transfers[channel].block_left = ends->block_frames;
    if (ends->flow_control) {
        node->out[0] = (uint8_t)(((uint32_t)SECOC_FLOW_CONTROL << 4U) | status);
        node->out[1] = ends->block_frames;
        node->out[2] = ends->separation;
        (void)secoc_send_segment(node, ends, ends->id, 3U);
    }
}

/* Begin a transfer with a single frame or a first frame. Returns where its data starts, or 0 if it is bad. */
static uint32_t start(secoc_node *node, uint32_t channel, const secoc_frame *frame)
{
    secoc_transfer *transfer = &node->transfers[channel];
    bool single = secoc_segment_kind(frame) == (uint32_t)SECOC_SINGLE_FRAME;
    uint32_t head = single ? 1U : 2U;
    if (frame->length < (single ? 2U : SECOC_CLASSIC_BYTES)) {
        return 0U;
    }
    uint32_t length = secoc_read(frame->data, head) & 0xFFFU;
    if (length == 0U) { /* the length follows, in one byte or in four */
        length = secoc_read(&frame->data[head], single ? 1U : 4U);
        head = single ? 2U : 6U;
    }
    bool fits_frame = length <= (frame->length - head);
    if ((length == 0U) || (single != fits_frame)) {
        return 0U;
    }
    if (length > node->tables->channels[channel].capacity) {
        if (!single) {
            send_flow_control(node, channel, SECOC_FLOW_OVERFLOW);
        }
        return 0U;
    }
    if (transfer->state == (uint8_t)SECOC_ARRIVING) {
        count_spoiled(node, channel);
    }
    transfer->state = (uint8_t)SECOC_ARRIVING;
    transfer->id = frame->id;
    transfer->length = (uint16_t)length;
    transfer->done = 0U;
    transfer->sequence = 0U;
    transfer->early_bytes = 0U;
    transfer->block_left = 1U;
    transfer->frame_bytes = (uint8_t)frame->length;
    return head;
}

/* Some drivers swap two frames now and then. In a key message, one that is one early is put in its place. */
static bool keep_early(secoc_node *node, uint32_t channel, const secoc_frame *frame)
{
    secoc_transfer *transfer = &node->transfers[channel];
    uint32_t place = (uint32_t)transfer->done + transfer->frame_bytes - 1U;
    bool is_early = ((frame->data[0] & 0xFU) == ((transfer->sequence + 1U) & 0xFU)) &&
                    (node->tables->channels[channel].message == SECOC_NO_INDEX) &&
                    (transfer->early_bytes == 0U) && (transfer->block_left > 1U) &&
                    (place < transfer->length);
    if (is_early) {
        transfer->early_bytes = (uint8_t)secoc_min(frame->length - 1U, transfer->length - place);
        secoc_copy(&secoc_buffer_of(node, channel)[place], &frame->data[1], transfer->early_bytes);
    }
    return is_early;
}

/* Returns whether the frame completes a PDU, which then lies in the channel's buffer. */
bool secoc_segments_feed(secoc_node *node, uint32_t channel, const secoc_frame *frame)
{
    secoc_transfer *transfer = &node->transfers[channel];
    uint32_t kind = secoc_segment_kind(frame);
    uint32_t head = 0U;
    if ((kind == (uint32_t)SECOC_SINGLE_FRAME) && (frame->length > SECOC_CLASSIC_BYTES) &&
        (frame->data[0] != 0U)) {
        count_spoiled(node, channel); /* a long frame gives its length in the second byte */
        return false;
    }
    if (kind <= (uint32_t)SECOC_FIRST_FRAME) {
        transfer->timers[SECOC_TRANSFER_PAUSE] = 0U;
        head = start(node, channel, frame);
    } else if ((kind == (uint32_t)SECOC_CONSECUTIVE_FRAME) && (transfer->state == (uint8_t)SECOC_ARRIVING)) {
        if (keep_early(node, channel, frame)) {
            return false;
        }
        head = ((frame->data[0] & 0xFU) == (transfer->sequence & 0xFU)) ? 1U : 0U;
    } else {
        /* It belongs to no transfer. */
    }
    if (head == 0U) {
        spoil(node, channel);
        return false;
    }
    uint32_t left = (uint32_t)transfer->length - transfer->done;
    uint32_t size = secoc_min(frame->length - head, left);
    if (((size < left) || (transfer->early_bytes != 0U)) &&
        (frame->length != transfer->frame_bytes)) { /* only the last may have another length */
        count_spoiled(node, channel);
        return false;
    }
    secoc_copy(&secoc_buffer_of(node, channel)[transfer->done], &frame->data[head], size);
    transfer->done = (uint16_t)(transfer->done + size + transfer->early_bytes);
    if (transfer->early_bytes != 0U) {
        transfer->early_bytes = 0U;
        transfer->sequence++;
        transfer->block_left--;
    }
    if (transfer->done == transfer->length) {
        transfer->state = (uint8_t)SECOC_IDLE;
        transfer->timers[SECOC_TRANSFER_TIMEOUT] = 0U;
        return true;
    }

    transfer->timers[SECOC_TRANSFER_TIMEOUT] = secoc_timeout_ms(&node->tables->channels[channel]);
    transfer->sequence++;
    transfer->block_left--;
    if (transfer->block_left == 0U) {
        send_flow_control(node, channel, SECOC_FLOW_CONTINUE);
    }
    return false;
}

void secoc_segments_expire(secoc_node *node, uint32_t channel)
{
    const secoc_transfer *transfer = &node->transfers[channel];
    if ((transfer->state == (uint8_t)SECOC_ARRIVING) && (transfer->timers[SECOC_TRANSFER_TIMEOUT] == 0U)) {
        spoil(node, channel);
    }
}
