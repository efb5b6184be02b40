/* Frames that wait for the bus: few, the most urgent first, and never stale. */
#include "pump.h"

#include <string.h>

#define PATIENT_S 1.0 /* ISO-TP's time-out between two frames */
#define EXTENSION_BITS 18U

/* Lower wins arbitration: the 11 base bits first, then standard before extended. */
static uint32_t priority(uint32_t id)
{
    if ((id & CAN_EFF_FLAG) == 0) {
        return (id & CAN_SFF_MASK) << (EXTENSION_BITS + 1U);
    }
    uint32_t base = (id & CAN_EFF_MASK) >> EXTENSION_BITS;
    uint32_t extension = id & ((1U << EXTENSION_BITS) - 1U);
    return (base << (EXTENSION_BITS + 1U)) | (1U << EXTENSION_BITS) | extension;
}

uint32_t outbox_count(const Outbox *outbox)
{
    return outbox->ordinary.count + outbox->segments.count;
}

static uint32_t lane_backlog(const Lane *lane, uint32_t id)
{
    uint32_t waiting = 0;
    for (uint32_t at = 0; at < lane->count; at++) {
        waiting += lane->frames[at].frame.can_id == id;
    }
    return waiting;
}

uint32_t outbox_backlog(const Outbox *outbox, uint32_t id)
{
    return lane_backlog(&outbox->ordinary, id) + lane_backlog(&outbox->segments, id);
}

static bool drop_stale(Pump *pump, uint32_t link)
{
    Lane *lane = &pump->links[link].outbox.ordinary;
    uint32_t had = lane->count;
    lane->count = 0;
    for (uint32_t at = 0; at < had; at++) {
        if (lane->frames[at].until < pump->now) {
            count(pump, link, TOO_OLD);
        } else {
            lane->frames[lane->count++] = lane->frames[at];
        }
    }
    return lane->count < had;
}

/* Of one id the oldest goes, since newer values matter more. */
static void drop_least_urgent(Pump *pump, uint32_t link)
{
    Lane *lane = &pump->links[link].outbox.ordinary;
    uint32_t at = 0;
    while (at + 1U < lane->count && lane->frames[at + 1U].rank == lane->frames[0].rank) {
        at++;
    }
    lane->count--;
    memmove(&lane->frames[at], &lane->frames[at + 1U], (lane->count - at) * sizeof(Queued));
    count(pump, link, QUEUE_FULL);
}

static void insert(Lane *lane, Queued queued)
{
    uint32_t at = 0;
    while (at < lane->count && lane->frames[at].rank > queued.rank) {
        at++;
    }
    memmove(&lane->frames[at + 1U], &lane->frames[at], (lane->count - at) * sizeof(Queued));
    lane->frames[at] = queued;
    lane->count++;
}

void outbox_put(Pump *pump, uint32_t link, const Frame *frame)
{
    Outbox *outbox = &pump->links[link].outbox;
    const Entry *entry = table_find(&pump->table, link, frame->can_id);
    Queued queued = {*frame, pump->now + PATIENT_S, outbox->order++, priority(frame->can_id)};
    if (table_has_segments(&pump->table, entry, frame->can_id)) {
        if (outbox->segments.count < SEGMENT_CAPACITY) {
            insert(&outbox->segments, queued);
        } else {
            count(pump, link, QUEUE_FULL);
        }
        return;
    }
    /* A payload never overtakes earlier trailers, since a receiver keeps only a few payloads waiting. */
    if (entry->companion_id != NONE && lane_backlog(&outbox->ordinary, entry->companion_id) != 0) {
        queued.rank = priority(entry->companion_id);
    }
    if (!entry->patient) {
        queued.until = pump->now + outbox->max_age_s;
    }
    insert(&outbox->ordinary, queued);
    if (outbox->ordinary.count > outbox->capacity && !drop_stale(pump, link)) {
        drop_least_urgent(pump, link);
    }
}

static const Queued *first_of(const Lane *lane)
{
    return lane->count != 0 ? &lane->frames[lane->count - 1U] : NULL;
}

static Lane *next_lane(Outbox *outbox)
{
    const Queued *frame = first_of(&outbox->ordinary), *segment = first_of(&outbox->segments);
    if (frame == NULL || segment == NULL) {
        return frame != NULL ? &outbox->ordinary : &outbox->segments;
    }
    bool segment_first =
        segment->rank == frame->rank ? segment->order < frame->order : segment->rank < frame->rank;
    return segment_first ? &outbox->segments : &outbox->ordinary;
}

static void expire(Pump *pump, uint32_t link, Lane *lane)
{
    while (lane->count != 0 && first_of(lane)->until < pump->now) {
        lane->count--;
        count(pump, link, TOO_OLD);
    }
}

/* The next to go, or NULL. Segments wait for as long as others keep leaving. */
const Frame *outbox_peek(Pump *pump, uint32_t link)
{
    Outbox *outbox = &pump->links[link].outbox;
    expire(pump, link, &outbox->ordinary);
    if (outbox->segment_left_at + PATIENT_S < pump->now) {
        expire(pump, link, &outbox->segments);
    }
    const Queued *next = first_of(next_lane(outbox));
    return next != NULL ? &next->frame : NULL;
}

/* The frame that `outbox_peek` gave has left. */
void outbox_pop(Pump *pump, uint32_t link)
{
    Outbox *outbox = &pump->links[link].outbox;
    Lane *lane = next_lane(outbox);
    if (lane == &outbox->segments) {
        outbox->segment_left_at = pump->now;
    }
    lane->count--;
}

void outbox_clear(Pump *pump, uint32_t link, Outcome dropped_as)
{
    Outbox *outbox = &pump->links[link].outbox;
    pump->rows[link][dropped_as] += outbox_count(outbox);
    outbox->ordinary.count = outbox->segments.count = 0;
}
