/* Send ISO-TP (ISO 15765-2). It goes out in blocks, paced to the bus, so that no controller's queue fills. */
#include "node.h"

#define PADDING 0xCCU
#define MAX_SHORT_LENGTH 0xFFFU
#define MAX_WAITS 16U
#define MAX_SEPARATION_MS 0x7FU

/*
 * Pad and send the first `used` bytes of the node's `out`. Flow control and key messages may wait in the
 * outbox, or a program that keeps the controller full would shut them out.
 */
bool secoc_send_segment(secoc_node *node, const secoc_channel *ends, uint32_t id, uint32_t used)
{
    uint32_t length = secoc_padded(secoc_max(used, SECOC_CLASSIC_BYTES));
    secoc_frame frame = {node->out, id, (uint16_t)length, ends->flags, ends->bus};
    for (uint32_t at = used; at < length; at++) {
        node->out[at] = PADDING;
    }
    if (ends->sends && (ends->message != SECOC_NO_INDEX)) {
        return secoc_transmit(node, &frame);
    }
    return !(ends->sends && secoc_is_queued(node, ends->bus, id)) && secoc_transmit_soon(node, &frame);
}

/* Write what comes before the next frame's data. Returns its size. */
static uint32_t write_head(uint8_t *frame, const secoc_transfer *transfer, uint32_t room)
{
    uint32_t length = transfer->length;
    if (transfer->done != 0U) {
        frame[0] = (uint8_t)(((uint32_t)SECOC_CONSECUTIVE_FRAME << 4U) | (transfer->sequence & 0xFU));
        return 1U;
    }
    uint32_t size = (length < SECOC_CLASSIC_BYTES) ? 1U : ((length <= MAX_SHORT_LENGTH) ? 2U : 6U);
    secoc_write(frame, size, length);
    if ((size + length) > room) {
        frame[0] |= (uint8_t)((uint32_t)SECOC_FIRST_FRAME << 4U);
    }
    return size;
}

static bool send_next(secoc_node *node, uint32_t channel)
{
    const secoc_channel *ends = &node->tables->channels[channel];
    secoc_transfer *transfer = &node->transfers[channel];
    uint32_t room = (ends->flags != 0U) ? SECOC_FRAME_BYTES : SECOC_CLASSIC_BYTES;
    uint32_t head = write_head(node->out, transfer, room);
    uint32_t size = secoc_min(room - head, (uint32_t)transfer->length - transfer->done);
    secoc_copy(&node->out[head], &secoc_buffer_of(node, channel)[transfer->done], size);
    if (!secoc_send_segment(node, ends, transfer->id, head + size)) {
        return false;
    }
    transfer->done = (uint16_t)(transfer->done + size);
    transfer->sequence++;
    transfer->timers[SECOC_TRANSFER_TIMEOUT] = secoc_timeout_ms(ends);
    if (transfer->done == transfer->length) {
        transfer->state = (uint8_t)SECOC_IDLE;
        transfer->timers[SECOC_TRANSFER_TIMEOUT] = 0U;
    } else if (transfer->block_left != 0U) {
        transfer->block_left--;
        transfer->state =
            (transfer->block_left == 0U) ? (uint8_t)SECOC_AWAITING_FLOW : (uint8_t)SECOC_LEAVING;
    } else {
        /* No receiver limits the block. */
    }
    return true;
}

static void abort_transfer(secoc_node *node, uint32_t channel)
{
    uint32_t message = node->tables->channels[channel].message;
    node->transfers[channel].state = (uint8_t)SECOC_IDLE;
    if (message != SECOC_NO_INDEX) { /* the key protocol itself sends a lost message again */
        secoc_report(node, SECOC_EVENT_NOT_SENT, message);
    }
}

/* In ticks of the clock, the first of which may be nearly over. */
static uint8_t pause_for(uint32_t separation)
{
    bool microseconds = (separation >= 0xF1U) && (separation <= 0xF9U);
    uint32_t wanted_ms = microseconds ? 1U : secoc_min(separation, MAX_SEPARATION_MS);
    return (wanted_ms == 0U) ? 0U : (uint8_t)(wanted_ms + 1U);
}

static bool is_pending(const secoc_node *node, uint32_t channel)
{
    const secoc_port *port = node->port;
    uint32_t bus = node->tables->channels[channel].bus;
    uint32_t id = node->transfers[channel].id;
    return secoc_is_queued(node, bus, id) ||
           ((port->pending != NULL) && port->pending(port->context, bus, id));
}

void secoc_segments_pump(secoc_node *node, uint32_t channel)
{
    secoc_transfer *transfer = &node->transfers[channel];
    uint32_t *pause_ms = &transfer->timers[SECOC_TRANSFER_PAUSE];
    uint32_t frames = 0U;
    bool under_way =
        (transfer->state == (uint8_t)SECOC_LEAVING) || (transfer->state == (uint8_t)SECOC_AWAITING_FLOW);
    if (under_way && (transfer->timers[SECOC_TRANSFER_TIMEOUT] == 0U)) {
        abort_transfer(node, channel);
    }
    while ((transfer->state == (uint8_t)SECOC_LEAVING) && (*pause_ms == 0U)) {
        frames++;
        if (transfer->leaving) {
            transfer->leaving = is_pending(node, channel);
            *pause_ms = transfer->leaving ? 1U : transfer->pause_ms;
        } else if (!send_next(node, channel)) {
            *pause_ms = 1U;
        } else if (transfer->pause_ms != 0U) {
            transfer->leaving = true;
        } else if (frames == SECOC_BLOCK_FRAMES) {
            *pause_ms = node->tables->channels[channel].burst_ms;
        } else {
            /* The burst goes on. */
        }
    }
}

/* Send what lies in the channel's buffer, in place of anything earlier. */
void secoc_segments_send(secoc_node *node, uint32_t channel, uint32_t id, uint32_t length)
{
    const secoc_channel *ends = &node->tables->channels[channel];
    secoc_transfer *transfer = &node->transfers[channel];
    secoc_wipe(transfer, sizeof *transfer);
    transfer->state = (uint8_t)SECOC_LEAVING;
    transfer->id = id;
    transfer->length = (uint16_t)length;
    transfer->block_left = ends->flow_control ? 1U : 0U;
    transfer->pause_ms = ends->flow_control ? 0U : pause_for(ends->separation);
    transfer->timers[SECOC_TRANSFER_TIMEOUT] = secoc_timeout_ms(ends);
    secoc_segments_pump(node, channel);
}

void secoc_segments_hear_flow(secoc_node *node, uint32_t channel, const secoc_frame *frame)
{
    const secoc_channel *ends = &node->tables->channels[channel];
    secoc_transfer *transfer = &node->transfers[channel];
    if ((frame->length < 3U) || (secoc_segment_kind(frame) != (uint32_t)SECOC_FLOW_CONTROL)) {
        return;
    }
    uint32_t status = frame->data[0] & 0xFU;
    uint32_t pause_ms = secoc_max(pause_for(frame->data[2]), pause_for(ends->separation));
    if (transfer->state != (uint8_t)SECOC_AWAITING_FLOW) {
        if (status ==
            (uint32_t)SECOC_FLOW_CONTINUE) { /* so that a forged one which came first holds nothing up */
            transfer->pause_ms = (uint8_t)secoc_min(transfer->pause_ms, pause_ms);
        }
        return;
    }
    transfer->timers[SECOC_TRANSFER_TIMEOUT] = secoc_timeout_ms(ends);
    if (status == (uint32_t)SECOC_FLOW_CONTINUE) {
        transfer->state = (uint8_t)SECOC_LEAVING;
        transfer->block_left = frame->data[1];
        transfer->pause_ms = (uint8_t)pause_ms;
        transfer->waits = 0U;
        secoc_segments_pump(node, channel);
    } else if ((status == (uint32_t)SECOC_FLOW_WAIT) && (transfer->waits < MAX_WAITS)) {
        transfer->waits++;
    } else {
        abort_transfer(node, channel);
    }
}
