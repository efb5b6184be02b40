/* What an id is for. */
#include "node.h"

#define J1939_PRIORITY 0x1C000000U
#define J1939_DESTINATION 0x0000FF00U
#define J1939_SOURCE 0x000000FFU
#define J1939_FIRST_BROADCAST 240U /* from this PDU format on, the destination's byte is part of the PGN */
#define J1939_PGN_BITS 0x3FFFFU
#define J1939_RTS 0x10U
#define J1939_EXTENDED_RTS 0x14U
#define J1939_BAM 0x20U

static const secoc_id plain = {0U, 0U, (uint8_t)SECOC_ID_PLAIN, 0U};

static const secoc_id *search(const secoc_id *ids, const uint16_t *bounds, uint32_t id)
{
    uint32_t low = bounds[0];
    uint32_t high = bounds[1];
    while (low < high) {
        uint32_t middle = (low + high) / 2U;
        if (ids[middle].id == id) {
            return &ids[middle];
        }
        if (ids[middle].id < id) {
            low = middle + 1U;
        } else {
            high = middle;
        }
    }
    return NULL;
}

static bool has_destination(uint32_t id)
{
    return ((id >> 16U) & 0xFFU) < J1939_FIRST_BROADCAST;
}

/* NULL unless an update has moved the id, and it still serves. */
const secoc_id *secoc_look_up_moved(const secoc_node *node, uint32_t bus, uint32_t id)
{
    const uint16_t *bounds = &node->tables->buses[bus].starts[SECOC_ID_LISTS];
    return (SECOC_WITH_MOVED_IDS && node->hears_former) ? search(node->tables->ids, bounds, id) : NULL;
}

/* With the clearance it speaks on its new ids. Others may get theirs later, so it listens a little longer. */
void secoc_moves_poll(secoc_node *node)
{
    if (node->speaks_former && (secoc_store_key(node, node->tables->moves_subject, 0U) != NULL)) {
        node->speaks_former = false;
        node->move_grace_ms = SECOC_MOVE_GRACE_MS;
    }
    node->hears_former = node->speaks_former || (node->move_grace_ms != 0U);
}

/* A remote frame's id is for whatever its data frame's is. */
const secoc_id *secoc_look_up(const secoc_node *node, uint32_t bus, uint32_t id)
{
    const secoc_tables *tables = node->tables;
    const uint16_t *starts = tables->buses[bus].starts;
    uint32_t rest = id & ~SECOC_REMOTE;
    const secoc_id *found = secoc_look_up_moved(node, bus, rest);
    if (found == NULL) {
        found = search(tables->ids, starts, rest);
    }
    for (uint32_t list = 1U; SECOC_WITH_J1939 && (found == NULL) && (list < SECOC_ID_LISTS); list++) {
        const uint32_t left_out[] = {J1939_PRIORITY, has_destination(id) ? J1939_DESTINATION : 0U,
                                     J1939_SOURCE};
        rest &= ~left_out[list - 1U];
        found = search(tables->ids, &starts[list], rest);
    }
    return (found != NULL) ? found : &plain;
}

/*
 * What a J1939 connection frame is for. One that announces a secured PGN must not reach the program, whose
 * own stack would put it together with no check.
 */
const secoc_id *secoc_look_up_transfer(const secoc_node *node, const secoc_frame *frame)
{
    static const secoc_id unreadable = {0U, 0U, (uint8_t)SECOC_ID_FOREIGN, 0U};
    const uint8_t *data = frame->data;
    if (frame->length < SECOC_CLASSIC_BYTES) {
        return &unreadable;
    }
    if ((data[0] != J1939_RTS) && (data[0] != J1939_BAM) && (data[0] != J1939_EXTENDED_RTS)) {
        return &plain;
    }
    uint32_t pgn = (((uint32_t)data[7] << 16U) | ((uint32_t)data[6] << 8U) | data[5]) & J1939_PGN_BITS;
    uint32_t id = SECOC_EXTENDED | (pgn << 8U) | (frame->id & J1939_SOURCE);
    if (has_destination(id)) {
        id = (id & ~J1939_DESTINATION) | (frame->id & J1939_DESTINATION);
    }
    return secoc_look_up(node, frame->bus, id);
}
