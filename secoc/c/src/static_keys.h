/* Static keys: the keys, their two kinds of counter, and the sync. Each group of functions is one file's. */
#ifndef SECOC_STATIC_KEYS_H
#define SECOC_STATIC_KEYS_H

#include "storage.h"

SECOC_QUICK secoc_counter *secoc_counter_of(const secoc_node *node, const secoc_message *message)
{
    return &node->counters[message->stream];
}

/* static_keys.c */
void secoc_review_static_keys(secoc_node *node);
void secoc_static_keys_poll(secoc_node *node);
void secoc_restart_counters(secoc_node *node);

/* static_pdus.c */
const secoc_key *secoc_static_key(const secoc_node *node, uint32_t number);
bool secoc_opens_with(secoc_node *node, const secoc_arrival *arrival, uint64_t value);
secoc_result secoc_static_seal(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu,
                               uint8_t *trailer);
void secoc_static_unseal(const secoc_node *node, const secoc_message *message);
bool secoc_static_verify(secoc_node *node, secoc_arrival *arrival);
secoc_event secoc_static_name(secoc_node *node, const secoc_arrival *arrival);

uint64_t secoc_value_after(const secoc_pdu *pdu, uint64_t used);

SECOC_QUICK secoc_freshness secoc_halves_of(uint64_t value)
{
    secoc_freshness halves = {(uint32_t)(value >> 32U), (uint32_t)value};
    return halves;
}

/* single_counter.c */
void secoc_single_restart(const secoc_node *node, const secoc_message *message);
bool secoc_single_is_ready(secoc_node *node, const secoc_message *message);
secoc_result secoc_single_next(secoc_node *node, const secoc_message *message);
secoc_event secoc_single_verify(secoc_node *node, const secoc_arrival *arrival);
bool secoc_single_search(secoc_node *node, const secoc_arrival *arrival);
void secoc_single_poll(secoc_node *node, const secoc_message *message);

/* periods.c */
#define SECOC_SEARCHED_WRAPS 4U

secoc_result secoc_periods_next(secoc_node *node, const secoc_message *message);
secoc_event secoc_periods_verify(secoc_node *node, const secoc_arrival *arrival, uint32_t wraps);

/* static_sync.c */
static inline bool secoc_has_period(const secoc_sync_clock *clock)
{
    return (clock->period != 0U) && (clock->period <= clock->limit);
}

void secoc_sync_restart(secoc_node *node, uint32_t number);
void secoc_sync_reserve(secoc_node *node, uint32_t number, uint64_t period);
void secoc_sync_hear(secoc_node *node, uint32_t number, const secoc_frame *frame);
void secoc_sync_note_traffic(secoc_node *node, uint32_t bus, bool own);
void secoc_sync_poll(secoc_node *node, uint32_t number);

#endif
