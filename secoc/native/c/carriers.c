/* Send on each carrier, and receive `inline` and `append`. `secoc/core/carriers` is the reference. */
#include "pump.h"

#include <string.h>

#define SHOWN_FLAGS (FLAG_FD | CANFD_BRS | CANFD_ESI)

/* The frame's length, where the DBC may make it longer than the PDU. */
static uint32_t inline_bytes(const End *end)
{
    return end->carrier == SECOC_INLINE ? end->dbc_length : 0U;
}

/* The frame's data is zero past what it holds. */
static Outcome transmit(Pump *pump, const End *end, Frame *frame, uint32_t length, Account account)
{
    frame->len = (uint8_t)secoc_padded(length);
    if (frame->flags == 0 && frame->len > CAN_MAX_DLEN) {
        frame->flags = end->fd_flags;
    }
    return route_out(pump, end->link, frame, account);
}

/* In observe mode, what cannot be secured goes out as the DBC draws it. */
static Outcome send_plain(Pump *pump, const End *end, const Frame *payload, uint32_t route)
{
    uint32_t start = end->carrier == SECOC_INLINE ? end->layout.header_bytes : 0U;
    Frame frame = {.can_id = payload->can_id, .flags = payload->flags};
    secoc_write(frame.data, start, payload->len);
    memcpy(&frame.data[start], payload->data, payload->len);
    return transmit(pump, end, &frame, secoc_max(start + payload->len, inline_bytes(end)),
                    (Account){route, end->row, true});
}

/* The payload must have one of the message's lengths. */
Outcome end_send_now(Pump *pump, End *end, const Frame *payload, uint32_t route)
{
    const secoc_layout *layout = &end->layout;
    secoc_pdu pdu = {layout, payload->data, NULL, payload->len, payload->can_id, end->data_id};
    Account account = {route, end->row, false};
    Frame frame = {.can_id = payload->can_id, .flags = payload->flags};
    Frame companion = {.can_id = end->companion_id, .flags = end->flags};
    uint32_t used = layout->header_bytes + pdu.length;
    bool apart = end->carrier == SECOC_COMPANION;
    Outcome sealed = seal(pump, end, &pdu, apart ? companion.data : &frame.data[used]);
    if (sealed != CARRIED && end->standing.observe) {
        return send_plain(pump, end, payload, route);
    }
    if (sealed != CARRIED) {
        count_fate(pump, account, sealed, 0);
        return sealed;
    }
    secoc_write(frame.data, layout->header_bytes, pdu.length);
    memcpy(&frame.data[layout->header_bytes], pdu.payload, pdu.length);
    if (!apart) {
        return transmit(pump, end, &frame, secoc_max(used + layout->trailer_bytes, inline_bytes(end)),
                        account);
    }
    transmit(pump, end, &frame, used, (Account){NONE, NONE, false});
    return transmit(pump, end, &companion, layout->trailer_bytes, account);
}

/* After a suspend the pump may wake first, and only Python can ask for the time. */
static bool may_have_stood_still(const Pump *pump, const End *end)
{
    return end->standing.key_count != 0 &&
           is_adrift(end, &end->standing.first, pump->now, SECOC_STALL_MS / 1000.0);
}

Outcome end_send(Pump *pump, End *end, const Frame *payload, uint32_t route)
{
    if (!end->standing.diverted && end->in_backlog == 0 && !may_have_stood_still(pump, end)) {
        return end_send_now(pump, end, payload, route);
    }
    Outcome outcome = backlog_put(pump, ITEM_SEND, end_number(pump, end), payload) ? CARRIED : QUEUE_FULL;
    count_fate(pump, (Account){route, NONE, false}, outcome, pump_clock(pump) - pump->arrived);
    return outcome;
}

bool split(secoc_pdu *pdu, const End *end, const Frame *frame, uint32_t trailer_bytes)
{
    secoc_frame whole = {frame->data, frame->can_id, frame->len, frame->flags, 0};
    pdu->layout = &end->layout;
    pdu->data_id = end->data_id;
    return secoc_pdu_split(pdu, &whole, trailer_bytes, inline_bytes(end));
}

void deliver_unverified(Pump *pump, const End *end, const Frame *shown)
{
    count(pump, end->row, UNVERIFIED);
    route_delivery(pump, end, shown, NULL);
}

static void refuse_length(Pump *pump, End *end, const Frame *frame)
{
    uint32_t plain = secoc_padded(end->dbc_length);
    reject(pump, end, frame->len == plain ? NO_TRAILER : BAD_LENGTH, frame);
    if (end->standing.observe && frame->len <= plain) {
        deliver_unverified(pump, end, frame);
    }
}

static void show(Frame *shown, const uint8_t *data, uint32_t length)
{
    memcpy(shown->data, data, length);
    shown->len = (uint8_t)length;
}

static void frame_receive(Pump *pump, End *end, const Frame *frame, bool may_wait)
{
    const secoc_layout *layout = &end->layout;
    secoc_pdu pdu;
    if (!split(&pdu, end, frame, layout->trailer_bytes)) {
        refuse_length(pump, end, frame);
        return;
    }
    bool is_inline = end->carrier == SECOC_INLINE;
    Frame shown = {.can_id = frame->can_id,
                   .flags = is_inline || end->flags != 0 ? frame->flags & SHOWN_FLAGS : 0};
    Outcome verdict = verify(pump, end, &pdu);
    if (verdict == CARRIED) {
        if (is_inline) { /* programs get the whole frame, but bytes past the trailer are not under the MAC */
            show(&shown, frame->data, layout->header_bytes + pdu.length + layout->trailer_bytes);
            shown.len = (uint8_t)secoc_max(shown.len, end->dbc_length);
        } else {
            show(&shown, pdu.payload, pdu.length);
        }
        route_delivery(pump, end, &shown, &pdu);
        return;
    }
    if (may_wait && backlog_defer(pump, end, frame)) {
        return;
    }
    give_up(pump, end, &pdu, verdict, frame);
    if (end->standing.observe) {
        bool whole = is_inline || frame->len == secoc_padded(end->dbc_length);
        show(&shown, whole ? frame->data : pdu.payload, whole ? frame->len : pdu.length);
        deliver_unverified(pump, end, &shown);
    }
}

void end_receive_now(Pump *pump, End *end, const Frame *frame, bool may_wait)
{
    if (end->carrier == SECOC_COMPANION) {
        companion_receive(pump, end, frame, may_wait);
    } else {
        frame_receive(pump, end, frame, may_wait);
    }
}

/* A frame never overtakes those that wait, since it would move the counter past them. */
void end_receive(Pump *pump, End *end, const Frame *frame)
{
    if (!end->standing.diverted && end->in_backlog == 0) {
        end_receive_now(pump, end, frame, true);
    } else if (!backlog_put(pump, ITEM_RECEIVE, end_number(pump, end), frame)) {
        count(pump, end->link, OVERFLOWS);
    }
}
