/* Run the table: take a frame along its hops. `gateway/routing/router.py` is the reference. */
#include "pump.h"

#include <string.h>

#define J1939_DESTINATION 0x0000FF00U

/* ---- A bus does not give a node its own frames back, so a chain of routes is followed here. ---- */

static bool visited(const Chain *chain, uint32_t link, uint32_t id)
{
    for (uint32_t at = 0; at < chain->count; at++) {
        if (chain->ids[at] == id && chain->links[at] == link) {
            return true;
        }
    }
    return chain->count == CHAIN_VISITS; /* what cannot be remembered is not allowed */
}

void chain_visit(Pump *pump, uint32_t link, uint32_t id)
{
    Chain *chain = &pump->chain;
    if (!visited(chain, link, id)) {
        chain->ids[chain->count] = id;
        chain->links[chain->count++] = (uint8_t)link;
    }
}

/* Take up what the frame in hand has caused to be sent. That may add more. */
void chain_finish(Pump *pump)
{
    pump->hears_itself = true;
    for (uint32_t at = 0; at < pump->echo_count; at++) {
        route_frame(pump, pump->echoes[at].link, &pump->echoes[at].frame);
    }
    pump->echo_count = 0;
    pump->hears_itself = false;
}

/* Every frame that the gateway sends leaves here. */
Outcome route_out(Pump *pump, uint32_t link, const Frame *frame, Account account)
{
    if (pump->table.buses[link].middle) {
        chain_visit(pump, link, frame->can_id);
        if (pump->echo_count < CHAIN_FRAMES) {
            pump->echoes[pump->echo_count++] = (Echo){link, *frame};
        } else {
            count(pump, link, OVERFLOWS);
        }
    }
    return link_transmit(pump, link, frame, account);
}

/* ---- One hop ---- */

static Outcome drop(Pump *pump, const Hop *hop, Outcome reason)
{
    count(pump, hop->row, reason);
    return reason;
}

static void pad(Frame *frame, uint32_t length)
{
    if (frame->len < length) {
        memset(&frame->data[frame->len], 0, length - frame->len);
        frame->len = (uint8_t)length;
    }
}

static void cut(Frame *frame, uint32_t start, uint32_t end)
{
    uint32_t length = secoc_less(secoc_min(end, frame->len), start);
    memmove(frame->data, &frame->data[start], length);
    frame->len = (uint8_t)length;
}

/* A J1939 frame keeps its priority and destination, which must not make it another message. */
static bool has_own_name(const Pump *pump, const Hop *hop, uint32_t id)
{
    const Entry *there = table_find(&pump->table, hop->target, id);
    if (hop->far_message == NONE) {
        return !there->reserved;
    }
    return there->message == NONE || there->message == hop->far_message;
}

static Outcome relay(Pump *pump, const Hop *hop, Frame *frame)
{
    bool fd = pump->links[hop->target].fd;
    if (frame->len > CAN_MAX_DLEN && !fd) {
        return drop(pump, hop, UNFIT);
    }
    if (frame->flags == 0) {
        frame->flags = frame->len > CAN_MAX_DLEN ? hop->long_flags : hop->far_flags;
    }
    frame->flags = fd ? frame->flags : 0U;
    pad(frame, secoc_padded(frame->len));
    return route_out(pump, hop->target, frame, (Account){hop->row, NONE, false});
}

/* A plain frame may have padding, or room for an inline trailer. A verified payload is never cut to fit. */
static Outcome secure(Pump *pump, const Hop *hop, Frame *frame)
{
    End *end = &pump->ends[hop->subject];
    if (frame->len < end->layout.least_length || frame->len > end->layout.length) {
        bool whole = frame->len == end->dbc_length || frame->len == secoc_padded(end->dbc_length);
        if (!whole || (hop->resigns && hop->pad_to == 0)) {
            count_fate(pump, (Account){hop->row, end->row, false}, BAD_LENGTH, 0);
            return BAD_LENGTH;
        }
        uint32_t start = end->carrier == SECOC_INLINE ? end->layout.header_bytes : 0U;
        cut(frame, start, start + end->layout.length);
    }
    return end_send(pump, end, frame, hop->row);
}

/* Give it the id, length and frame format that the far DBC has for it, and send it. */
static Outcome emit(Pump *pump, const Hop *hop, const Frame *near)
{
    Frame frame = *near;
    frame.can_id = hop->far_id | (near->can_id & hop->kept_bits);
    frame.flags = hop->keeps_flags ? near->flags : hop->far_flags;
    if (hop->checks_name && !has_own_name(pump, hop, frame.can_id)) {
        return drop(pump, hop, OTHER_MESSAGE);
    }
    if (hop->resizes) {
        if (frame.len != hop->lengths[0] && frame.len != hop->lengths[1] && frame.len != hop->lengths[2]) {
            return drop(pump, hop, BAD_LENGTH);
        }
        cut(&frame, hop->payload_start, hop->payload_end);
    }
    pad(&frame, hop->pad_to);
    return hop->kind == HOP_SECURE ? secure(pump, hop, &frame) : relay(pump, hop, &frame);
}

static void emit_within_rate(Pump *pump, const Hop *hop, const Frame *frame)
{
    Bucket *bucket = &pump->buckets[hop->row];
    if (bucket->owed > hop->burst) { /* a reload has lowered the rate */
        bucket->owed = hop->burst;
    }
    if (pump->now > bucket->at) {
        double owed = bucket->owed - (pump->now - bucket->at) * hop->rate_hz;
        *bucket = (Bucket){owed > 0 ? owed : 0, pump->now};
    }
    if (bucket->owed > hop->burst - 1) {
        drop(pump, hop, RATE_LIMIT);
    } else if (emit(pump, hop, frame) == CARRIED) {
        bucket->owed += 1;
    }
}

static void leave(Pump *pump, const Hop *hop, const Frame *frame)
{
    if (hop->kind == HOP_COUNT) {
        count(pump, hop->row, CARRIED);
    } else if (hop->kind >= HOP_PYTHON) {
        if (!backlog_put_hop(pump, hop, frame)) {
            drop(pump, hop, QUEUE_FULL);
        }
    } else if (pump->now - pump->arrived > SECOC_STALE_MS / 1000.0) { /* it would look fresh over there */
        drop(pump, hop, TOO_OLD);
    } else if (hop->destination != NONE && (frame->can_id & J1939_DESTINATION) != hop->destination) {
        drop(pump, hop, OTHER_DESTINATION);
    } else if (hop->rate_hz > 0) {
        emit_within_rate(pump, hop, frame);
    } else {
        emit(pump, hop, frame);
    }
}

/* ---- One frame ---- */

static void take_hops(Pump *pump, Hops hops, const Frame *frame)
{
    for (uint32_t at = 0; at < hops.count; at++) {
        leave(pump, &pump->table.hops[hops.first + at], frame);
    }
}

static void take_patterns(Pump *pump, uint32_t link, const Frame *frame)
{
    Hops patterns = pump->table.buses[link].patterns;
    for (uint32_t at = 0; at < patterns.count; at++) {
        const Hop *hop = &pump->table.hops[patterns.first + at];
        if ((frame->can_id & hop->mask) != hop->value) {
            continue;
        }
        if (hop->target == NONE) {
            leave(pump, hop, frame);
        } else if (!visited(&pump->chain, hop->target, frame->can_id)) {
            chain_visit(pump, hop->target, frame->can_id);
            leave(pump, hop, frame);
        }
    }
}

static void hand_to_python(Pump *pump, uint32_t link, const Frame *frame)
{
    if (!backlog_put(pump, ITEM_FRAME, link, frame)) {
        count(pump, link, OVERFLOWS);
    }
}

void route_frame(Pump *pump, uint32_t link, const Frame *frame)
{
    const Entry *entry = table_find(&pump->table, link, frame->can_id);
    if (entry->use != USE_GUARD) {
        take_hops(pump, entry->hops, frame);
    }
    switch (entry->use) {
    case USE_PATTERNS:
        take_patterns(pump, link, frame);
        break;
    case USE_RECEIVE:
        end_receive(pump, &pump->ends[entry->end], frame);
        break;
    case USE_LOOKALIKE:
        reject(pump, &pump->ends[entry->end], WRONG_FRAME_TYPE, frame);
        break;
    case USE_OWN_ID:
        if (!pump->hears_itself) {
            reject(pump, &pump->ends[entry->end], OWN_ID, frame);
        }
        break;
    case USE_OWN_ID_IN_PYTHON:
        if (!pump->hears_itself) {
            hand_to_python(pump, link, frame);
        }
        break;
    case USE_PYTHON:
    case USE_GUARD:
        hand_to_python(pump, link, frame);
        break;
    default:
        break;
    }
}

void route_past_guard(Pump *pump, uint32_t link, const Frame *frame)
{
    take_hops(pump, table_find(&pump->table, link, frame->can_id)->hops, frame);
    take_patterns(pump, link, frame);
}

/* `shown` is the frame as programs see it. `verified` is NULL in observe mode, and then nothing signs it. */
void route_delivery(Pump *pump, const End *end, const Frame *shown, const secoc_pdu *verified)
{
    Hops exits = pump->table.exits[end_number(pump, end)];
    for (uint32_t at = 0; at < exits.count; at++) {
        const Hop *hop = &pump->table.hops[exits.first + at];
        if (!hop->resigns) {
            leave(pump, hop, shown);
        } else if (verified != NULL) {
            Frame payload = {
                .can_id = shown->can_id, .len = (uint8_t)verified->length, .flags = shown->flags};
            memcpy(payload.data, verified->payload, verified->length);
            leave(pump, hop, &payload);
        }
    }
}
