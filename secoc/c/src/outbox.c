/* The protocols' frames that the controller has refused. They are offered again, in order within each id. */
#include "node.h"

bool secoc_is_queued(const secoc_node *node, uint32_t bus, uint32_t id)
{
    for (uint32_t at = 0U; at < node->queued_count; at++) {
        if ((node->outbox[at].frame.id == id) && (node->outbox[at].frame.bus == bus)) {
            return true;
        }
    }
    return false;
}

static bool offer(const secoc_node *node, const secoc_frame *frame)
{
    return !secoc_is_queued(node, frame->bus, frame->id) && secoc_transmit(node, frame);
}

/* The frame may be one that lies further on in the outbox. */
static void keep(secoc_node *node, const secoc_frame *frame, uint32_t since)
{
    secoc_queued *queued = &node->outbox[node->queued_count];
    secoc_copy(queued->data, frame->data, frame->length);
    queued->frame = *frame;
    queued->frame.data = queued->data;
    queued->since = since;
    node->queued_count++;
    secoc_poll_within(node, 1U);
}

/* If it returns false the frame is lost, as it might be on the bus. */
bool secoc_transmit_soon(secoc_node *node, const secoc_frame *frame)
{
    if (offer(node, frame)) {
        return true;
    }
    if (node->crypto.failed || node->bus_off[frame->bus] ||
        (node->queued_count == node->tables->outbox_capacity)) {
        return false;
    }
    keep(node, frame, node->moment);
    return true;
}

void secoc_flush(secoc_node *node)
{
    uint32_t count = node->queued_count;
    node->queued_count = 0U;
    for (uint32_t at = 0U; at < count; at++) {
        const secoc_queued *queued = &node->outbox[at];
        bool is_void = ((node->moment - queued->since) >= SECOC_STALE_MS) || node->bus_off[queued->frame.bus];
        if (!is_void && !offer(node, &queued->frame)) {
            keep(node, &queued->frame, queued->since);
        }
    }
}
