/*
 * What waits for Python, in the order of its arrival.
 *
 * The pump runs ahead of Python, which may not have read the latest time frame yet. So a PDU that fails
 * while Python is behind takes its place in the line, and gets its verdict when Python has caught up.
 *
 * Diagnostics come hundreds of segments at a time, and are judged by the vehicle's latest state. So they wait
 * in a line of their own, which comes last.
 */
#include "pump.h"

#include <sys/eventfd.h>

static bool is_for_end(const Item *item)
{
    return item->kind == ITEM_RECEIVE || item->kind == ITEM_SEND;
}

/* Returns false if there is no room. */
static bool put(Pump *pump, Line *line, ItemKind kind, uint32_t subject, const Frame *frame)
{
    Backlog *backlog = &pump->backlog;
    if (pump->links[pump->source].in_backlog == BACKLOG_ITEMS) {
        return false;
    }
    Item *item = &line->items[(line->first + line->count++) % backlog->capacity];
    *item = (Item){kind, subject, pump->source, pump->arrived, *frame, pump->chain};
    pump->links[pump->source].in_backlog++;
    backlog->frames += kind == ITEM_FRAME;
    if (is_for_end(item)) {
        pump->ends[subject].in_backlog++;
    }
    return true;
}

bool backlog_put(Pump *pump, ItemKind kind, uint32_t subject, const Frame *frame)
{
    return put(pump, &pump->backlog.usual, kind, subject, frame);
}

bool backlog_put_hop(Pump *pump, const Hop *hop, const Frame *frame)
{
    Line *line = hop->kind == HOP_PYTHON_LAST ? &pump->backlog.last : &pump->backlog.usual;
    return put(pump, line, ITEM_HOP, hop->subject, frame);
}

/* Whether a frame that has failed will be tried again. */
bool backlog_defer(Pump *pump, End *end, const Frame *frame)
{
    return pump->backlog.frames != 0 && pump->links[pump->source].in_backlog < DEFERRED_ITEMS &&
           backlog_put(pump, ITEM_RECEIVE, end_number(pump, end), frame);
}

static void remove_first(Pump *pump, Line *line)
{
    Backlog *backlog = &pump->backlog;
    const Item *item = &line->items[line->first];
    pump->links[item->source].in_backlog--;
    backlog->frames -= item->kind == ITEM_FRAME;
    if (is_for_end(item)) {
        pump->ends[item->subject].in_backlog--;
    }
    line->count--;
    line->first = line->count == 0 ? 0U : (line->first + 1U) % backlog->capacity;
    backlog->taken = NULL;
}

static void move_last_to_front(Line *line, uint32_t capacity)
{
    line->first = (line->first + capacity - 1U) % capacity;
    line->items[line->first] = line->items[(line->first + line->count) % capacity];
}

/* What the frame leaves for Python takes its place, and does not queue a second time. */
static void resume(Pump *pump, const Item *item)
{
    End *end = &pump->ends[item->subject];
    Line *line = &pump->backlog.usual;
    uint32_t behind = line->count;
    pump->source = item->source;
    pump->arrived = item->arrived;
    pump->chain = item->chain;
    if (item->kind == ITEM_RECEIVE) {
        end_receive_now(pump, end, &item->frame, false);
    } else {
        end_send_now(pump, end, &item->frame, NONE);
    }
    chain_finish(pump);
    for (uint32_t added = line->count - behind; added != 0; added--) {
        move_last_to_front(line, pump->backlog.capacity);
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
    Line *line = &backlog->usual;
    if (backlog->taken != NULL) {
        remove_first(pump, backlog->taken);
    }
    while (line->count != 0) {
        *item = line->items[line->first];
        if (!is_for_end(item) || pump->ends[item->subject].standing.diverted) {
            break;
        }
        remove_first(pump, line);
        resume(pump, item);
    }
    links_flush(pump);
    if (take_flagged(pump, item)) {
        return true;
    }
    line = line->count != 0 ? line : &backlog->last;
    if (line->count != 0) {
        *item = line->items[line->first];
        backlog->taken = line;
    }
    return backlog->taken != NULL;
}

/* The first item, which is then finished with, if it is for one of Python's hops. */
bool backlog_take_hop(Pump *pump, Item *item)
{
    Line *line = &pump->backlog.usual;
    if (line->count == 0 || line->items[line->first].kind != ITEM_HOP) {
        return false;
    }
    *item = line->items[line->first];
    remove_first(pump, line);
    return true;
}

/* The time up to which all frames of this end have been dealt with. */
double backlog_reached(const Pump *pump, const End *end)
{
    const Line *line = &pump->backlog.usual;
    return end->in_backlog == 0 ? pump->now : line->items[line->first].arrived;
}

bool backlog_wants_python(const Pump *pump)
{
    const Backlog *backlog = &pump->backlog;
    return backlog->usual.count + backlog->last.count != 0 || (backlog->news && !backlog->muted) ||
           lost_link(pump) != NONE;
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
