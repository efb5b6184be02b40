/*
 * What waits for Python, in the order of its arrival.
 *
 * The pump runs ahead of Python, which may not have read the latest time frame yet. So a PDU that fails
 * while Python is behind takes its place in the line, and gets its verdict when Python has caught up.
 */
#include "pump.h"

#include <sys/eventfd.h>

static bool is_for_end(const Item *item)
{
    return item->kind == ITEM_RECEIVE || item->kind == ITEM_SEND;
}

/* Returns false if there is no room. */
bool backlog_put(Pump *pump, ItemKind kind, uint32_t subject, const Frame *frame)
{
    Backlog *backlog = &pump->backlog;
    if (pump->links[pump->source].in_backlog == BACKLOG_ITEMS) {
        return false;
    }
    Item *item = &backlog->items[(backlog->first + backlog->count++) % backlog->capacity];
    *item = (Item){kind, subject, pump->source, pump->arrived, *frame, pump->chain};
    pump->links[pump->source].in_backlog++;
    backlog->frames += kind == ITEM_FRAME;
    if (is_for_end(item)) {
        pump->ends[subject].in_backlog++;
    }
    return true;
}

/* Whether a frame that has failed will be tried again. */
bool backlog_defer(Pump *pump, End *end, const Frame *frame)
{
    return pump->backlog.frames != 0 && pump->links[pump->source].in_backlog < DEFERRED_ITEMS &&
           backlog_put(pump, ITEM_RECEIVE, end_number(pump, end), frame);
}

static void remove_first(Pump *pump)
{
    Backlog *backlog = &pump->backlog;
    const Item *item = &backlog->items[backlog->first];
    pump->links[item->source].in_backlog--;
    backlog->frames -= item->kind == ITEM_FRAME;
    if (is_for_end(item)) {
        pump->ends[item->subject].in_backlog--;
    }
    backlog->count--;
    backlog->first = backlog->count == 0 ? 0U : (backlog->first + 1U) % backlog->capacity;
    backlog->taken = false;
}

static void move_last_to_front(Backlog *backlog)
{
    backlog->first = (backlog->first + backlog->capacity - 1U) % backlog->capacity;
    backlog->items[backlog->first] = backlog->items[(backlog->first + backlog->count) % backlog->capacity];
}

/* What the frame leaves for Python takes its place, or a signal would be older than the requests after it. */
static void resume(Pump *pump, const Item *item)
{
    End *end = &pump->ends[item->subject];
    uint32_t behind = pump->backlog.count;
    pump->source = item->source;
    pump->arrived = item->arrived;
    pump->chain = item->chain;
    if (item->kind == ITEM_RECEIVE) {
        end_receive_now(pump, end, &item->frame, false);
    } else {
        end_send_now(pump, end, &item->frame, NONE);
    }
    chain_finish(pump);
    for (uint32_t added = pump->backlog.count - behind; added != 0; added--) {
        move_last_to_front(&pump->backlog);
    }
}

static uint32_t lost_link(const Pump *pump)
{
    for (uint32_t link = 0; link < pump->link_count; link++) {
        if (pump->links[link].lost != 0) {
            return link;
        }
    }
    return NONE;
}

/* These are flags and not items, so that a full backlog cannot lose them. */
static bool take_flagged(Pump *pump, Item *item)
{
    Backlog *backlog = &pump->backlog;
    uint32_t link = lost_link(pump);
    if (link != NONE) {
        *item = (Item){.kind = ITEM_LOST, .subject = link, .frame.can_id = (uint32_t)pump->links[link].lost};
        pump->links[link].lost = 0;
        return true;
    }
    if (backlog->news && !backlog->muted) {
        *item = (Item){.kind = ITEM_NEWS};
        backlog->news = false;
        backlog->muted = true;
        return true;
    }
    return false;
}

/* Python has finished with the last item. Give it the next, if there is one. */
bool backlog_take(Pump *pump, Item *item)
{
    Backlog *backlog = &pump->backlog;
    if (backlog->taken) {
        remove_first(pump);
    }
    while (backlog->count != 0) {
        *item = backlog->items[backlog->first];
        if (!is_for_end(item) || pump->ends[item->subject].standing.diverted) {
            break;
        }
        remove_first(pump);
        resume(pump, item);
    }
    links_flush(pump);
    if (take_flagged(pump, item)) {
        return true;
    }
    backlog->taken = backlog->count != 0;
    return backlog->taken;
}

/* The first item, which is then finished with, if it is for one of Python's hops. */
bool backlog_take_hop(Pump *pump, Item *item)
{
    const Backlog *backlog = &pump->backlog;
    if (backlog->count == 0 || backlog->items[backlog->first].kind != ITEM_HOP) {
        return false;
    }
    *item = backlog->items[backlog->first];
    remove_first(pump);
    return true;
}

/* The time up to which all frames of this end have been dealt with. */
double backlog_reached(const Pump *pump, const End *end)
{
    return end->in_backlog == 0 ? pump->now : pump->backlog.items[pump->backlog.first].arrived;
}

bool backlog_wants_python(const Pump *pump)
{
    const Backlog *backlog = &pump->backlog;
    return backlog->count != 0 || (backlog->news && !backlog->muted) || lost_link(pump) != NONE;
}

/* Make the bell readable exactly while Python has something to take. */
void backlog_ring(Pump *pump)
{
    Backlog *backlog = &pump->backlog;
    bool wanted = backlog_wants_python(pump);
    eventfd_t ignored;
    if (!pump->running || wanted == backlog->ringing) {
        return;
    }
    if (wanted) {
        eventfd_write(backlog->bell, 1);
    } else {
        eventfd_read(backlog->bell, &ignored);
    }
    backlog->ringing = wanted;
}
