/* Find what an id is for. Python has worked out every entry, and a table never changes once it is loaded. */
#include "pump.h"

#include <stdlib.h>

#define J1939_PRIORITY 0x1C000000U
#define J1939_DESTINATION 0x0000FF00U
#define J1939_FIRST_BROADCAST 240U
#define GOLDEN_RATIO 0x9E3779B97F4A7C15U

static const Entry unlisted = {.end = NONE, .message = NONE, .companion_id = NONE, .use = USE_PATTERNS};

/* At most half of the slots are ever used, so a search ends soon, whatever id an attacker sends. */
bool table_make(Table *table, const Pump *pump, uint32_t hop_count, uint32_t entry_count)
{
    uint32_t slot_count = 2;
    while (slot_count < 2U * entry_count) {
        slot_count *= 2U;
    }
    table->slot_mask = slot_count - 1U;
    table->slots = calloc(slot_count, sizeof *table->slots);
    table->hops = calloc(hop_count + 1U, sizeof *table->hops);
    table->exits = calloc(pump->end_count + 1U, sizeof *table->exits);
    table->buses = calloc(pump->link_count + 1U, sizeof *table->buses);
    return table->slots != NULL && table->hops != NULL && table->exits != NULL && table->buses != NULL;
}

void table_free(Table *table)
{
    free(table->slots);
    free(table->hops);
    free(table->exits);
    free(table->buses);
}

static uint64_t key_of(uint32_t link, Match match, uint32_t value)
{
    return ((uint64_t)link << 40U) | ((uint64_t)match << 32U) | value;
}

/* The slot that has this key, or else a free one. */
static Slot *slot_for(const Table *table, uint64_t key)
{
    uint32_t at = (uint32_t)((key * GOLDEN_RATIO) >> 40U) & table->slot_mask;
    while (table->slots[at].key != 0 && table->slots[at].key != key) {
        at = (at + 1U) & table->slot_mask;
    }
    return &table->slots[at];
}

void table_add(Table *table, uint32_t link, Match match, uint32_t value, const Entry *entry)
{
    uint64_t key = key_of(link, match, value);
    *slot_for(table, key) = (Slot){key, *entry};
    table->buses[link].j1939 |= match != BY_ID;
}

static uint32_t pgn_of(uint32_t id)
{
    uint32_t format = (id >> 16U) & 0xFFU;
    uint32_t free_bits = format < J1939_FIRST_BROADCAST ? J1939_PRIORITY | J1939_DESTINATION : J1939_PRIORITY;
    return (id & CAN_EFF_MASK & ~free_bits) >> 8U;
}

const Entry *table_find(const Table *table, uint32_t link, uint32_t id)
{
    const Slot *slot = slot_for(table, key_of(link, BY_ID, id));
    if (slot->key == 0 && table->buses[link].j1939) {
        slot = slot_for(table, key_of(link, BY_ANY_DESTINATION, id & ~J1939_DESTINATION));
        if (slot->key == 0 && (id & ~CAN_EFF_MASK) == CAN_EFF_FLAG) {
            slot = slot_for(table, key_of(link, BY_PGN, pgn_of(id)));
        }
    }
    return slot->key != 0 ? &slot->entry : &unlisted;
}

/* Whether frames of this id belong to transfers. */
bool table_has_segments(const Table *table, const Entry *entry, uint32_t id)
{
    bool matches = false;
    for (uint32_t at = 0; at < table->transfer_id_count; at++) {
        matches |= (id & table->transfer_ids[at].mask) == table->transfer_ids[at].value;
    }
    return entry->listed ? entry->segments : matches;
}
