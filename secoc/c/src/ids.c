/* What an id is for. */
#include "storage.h"

#define J1939_PRIORITY 0x1C000000U
#define J1939_DESTINATION 0x0000FF00U
#define J1939_SOURCE 0x000000FFU
#define J1939_FIRST_BROADCAST 240U /* from this PDU format on, the destination's byte is part of the PGN */
#define J1939_PGN_BITS 0x3FFFFU
#define J1939_RTS 0x10U
#define J1939_EXTENDED_RTS 0x14U
#define J1939_BAM 0x20U

#define HIGHEST_SHORT_ID 0x7FFU

static const secoc_id plain = {0U, 0U, (uint8_t)SECOC_ID_PLAIN, 0U};
static const secoc_id foreign = {0U, 0U, (uint8_t)SECOC_ID_FOREIGN, 0U};

static const secoc_id *search(const secoc_node *node, uint32_t bus, uint32_t list, uint32_t id)
{
    return secoc_find_id(node->tables->ids, &node->tables->buses[bus].lists[list], id);
}

static bool has_destination(uint32_t id)
{
    return ((id >> 16U) & 0xFFU) < J1939_FIRST_BROADCAST;
}

/* NULL unless an update has moved the id, and it still serves. */
const secoc_id *secoc_look_up_moved(const secoc_node *node, uint32_t bus, uint32_t id)
{
    return (SECOC_WITH_MOVED_IDS && node->hears_former) ? search(node, bus, SECOC_ID_LISTS, id) : NULL;
}

/* With the clearance it speaks on its new ids. Others may get theirs later, so it listens a little longer. */
void secoc_moves_poll(secoc_node *node)
{
    if (node->speaks_former && (secoc_store_find(node, node->tables->moves_subject) != NULL)) {
        node->speaks_former = false;
        node->timers[SECOC_MOVE_GRACE] = SECOC_MOVE_GRACE_MS;
    }
    node->hears_former = node->speaks_former || (node->timers[SECOC_MOVE_GRACE] != 0U);
}

/* Until an update is finished, ECUs with the earlier files may send trailers or keys under a former id. */
bool secoc_is_cleared(const secoc_node *node, const secoc_id *id)
{
    uint8_t subject[SECOC_SUBJECT_BYTES];
    secoc_write(subject, 2U, id->index);
    secoc_write(&subject[2], 4U, id->id);
    return (id->use == (uint8_t)SECOC_ID_FORMER) && (secoc_store_find(node, subject) != NULL);
}

static bool is_barred(const uint8_t *barred, uint32_t id)
{
    uint32_t number = id & ~SECOC_EXTENDED;
    uint32_t bit = (id == number) ? number : (number + HIGHEST_SHORT_ID + 1U);
    return (barred != NULL) && (number <= HIGHEST_SHORT_ID) &&
           ((((uint32_t)barred[bit / 8U] >> (bit % 8U)) & 1U) != 0U);
}

static uint8_t use_of(const secoc_id *id)
{
    return (SECOC_WITH_QUICK && (id->use == (uint8_t)SECOC_ID_QUICK)) ? (uint8_t)SECOC_ID_MESSAGE : id->use;
}

/* A remote frame's id is for whatever its data frame's is. */
secoc_id secoc_look_up(const secoc_node *node, uint32_t bus, uint32_t id)
{
    uint32_t rest = id & ~SECOC_REMOTE;
    const secoc_id *found = SECOC_WITH_MOVED_IDS ? secoc_look_up_moved(node, bus, rest) : NULL;
    if (found == NULL) {
        found = search(node, bus, 0U, rest);
    }
    if ((found == NULL) && is_barred(node->tables->buses[bus].barred, rest)) {
        secoc_id lookalike = {0U, 0U, (uint8_t)SECOC_ID_LOOKALIKE, 0U};
        found = search(node, bus, 0U, rest ^ SECOC_EXTENDED);
        if ((found == NULL) || (use_of(found) != (uint8_t)SECOC_ID_MESSAGE)) {
            return foreign;
        }
        lookalike.index = found->index;
        return lookalike;
    }
    for (uint32_t list = 1U; SECOC_WITH_J1939 && (found == NULL) && (list < SECOC_ID_LISTS); list++) {
        const uint32_t left_out[] = {J1939_PRIORITY, has_destination(id) ? J1939_DESTINATION : 0U,
                                     J1939_SOURCE};
        rest &= ~left_out[list - 1U];
        found = search(node, bus, list, rest);
    }
    secoc_id result = (found != NULL) ? *found : plain;
    result.use = use_of(&result);
    return result;
}

/*
 * What a J1939 connection frame is for. One that announces a secured PGN must not reach the program, whose
 * own stack would put it together with no check.
 */
secoc_id secoc_look_up_transfer(const secoc_node *node, const secoc_frame *frame)
{
    const uint8_t *data = frame->data;
    if (frame->length < SECOC_CLASSIC_BYTES) {
        return foreign;
    }
    if ((data[0] != J1939_RTS) && (data[0] != J1939_BAM) && (data[0] != J1939_EXTENDED_RTS)) {
        return plain;
    }
    uint32_t pgn = (((uint32_t)data[7] << 16U) | ((uint32_t)data[6] << 8U) | data[5]) & J1939_PGN_BITS;
    uint32_t id = SECOC_EXTENDED | (pgn << 8U) | (frame->id & J1939_SOURCE);
    if (has_destination(id)) {
        id = (id & ~J1939_DESTINATION) | (frame->id & J1939_DESTINATION);
    }
    return secoc_look_up(node, frame->bus, id);
}
