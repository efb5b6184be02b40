/* Frames that wait for the bus: few, the most urgent first, and never stale. */
#include "pump.h"

#include <string.h>

#define PATIENT_S 1.0 /* frames of the key channels may wait as long as ISO-TP lets them */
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

uint32_t outbox_backlog(const Outbox *outbox, uint32_t id)
{
    uint32_t waiting = 0;
    for (uint32_t at = 0; at < outbox->count; at++) {
        waiting += outbox->frames[at].frame.can_id == id;
    }
    return waiting;
}

static bool drop_stale(Pump *pump, uint32_t link)
{
    Outbox *outbox = &pump->links[link].outbox;
    uint32_t had = outbox->count;
    outbox->count = 0;
    for (uint32_t at = 0; at < had; at++) {
        if (outbox->frames[at].until < pump->now) {
            count(pump, link, TOO_OLD);
        } else {
            outbox->frames[outbox->count++] = outbox->frames[at];
        }
    }
    return outbox->count < had;
}

/* Of one id the oldest goes, since newer values matter more. */
static void drop_least_urgent(Pump *pump, uint32_t link)
{
    Outbox *outbox = &pump->links[link].outbox;
    uint32_t at = 0;
    while (at + 1U < outbox->count && outbox->frames[at + 1U].rank == outbox->frames[0].rank) {
        at++;
    }
    outbox->count--;
    memmove(&outbox->frames[at], &outbox->frames[at + 1U], (outbox->count - at) * sizeof(Queued));
    count(pump, link, QUEUE_FULL);
}

void outbox_put(Pump *pump, uint32_t link, const Frame *frame)
{
    Outbox *outbox = &pump->links[link].outbox;
    const Entry *entry = table_find(&pump->table, link, frame->can_id);
    uint32_t rank = priority(frame->can_id);
    /* A payload never overtakes earlier trailers, since a receiver keeps only a few payloads waiting. */
    if (entry->companion_id != NONE && outbox_backlog(outbox, entry->companion_id) != 0) {
        rank = priority(entry->companion_id);
    }
    uint32_t at = 0;
    while (at < outbox->count && outbox->frames[at].rank > rank) {
        at++;
    }
    memmove(&outbox->frames[at + 1U], &outbox->frames[at], (outbox->count - at) * sizeof(Queued));
    outbox->frames[at] = (Queued){*frame, pump->now + (entry->patient ? PATIENT_S : outbox->max_age_s), rank};
    outbox->count++;
    if (outbox->count > outbox->capacity && !drop_stale(pump, link)) {
        drop_least_urgent(pump, link);
    }
}

/* The next to go, or NULL. */
const Frame *outbox_peek(Pump *pump, uint32_t link)
{
    Outbox *outbox = &pump->links[link].outbox;
    while (outbox->count != 0 && outbox->frames[outbox->count - 1U].until < pump->now) {
        outbox->count--;
        count(pump, link, TOO_OLD);
    }
    return outbox->count != 0 ? &outbox->frames[outbox->count - 1U].frame : NULL;
}
