/* The calls of "secoc.h" that run the node. traffic.c has those for frames. */
#include "messages.h"

#define DERIVATIONS_A_POLL 4U

static bool lacks_a_part(const secoc_node *node)
{
    const secoc_port *port = node->port;
    bool has_nonces = (port->random != NULL) || ((port->starts != 0U) && (port->starts != UINT32_MAX));
    uint32_t rows = 4U + ((SECOC_FORMER_MARKS + node->tables->mark_count) / SECOC_MARKS_IN_ROW);
    bool has_counters = (port->read != NULL) && ((port->counter_bytes / SECOC_ROW_BYTES) >= rows);
    return (SECOC_WITH_SESSION && !has_nonces) || (SECOC_WITH_COUNTERS && !has_counters);
}

static void begin_times(secoc_node *node)
{
    const secoc_tables *tables = node->tables;
    node->speaks_former = SECOC_WITH_MOVED_IDS && (secoc_store_find(node, tables->moves_subject) == NULL);
    node->hears_former = node->speaks_former;
    for (uint32_t at = 0U; at < tables->domain_count; at++) {
        secoc_time *time = &node->times[at];
        time->node = node;
        time->domain = &tables->domains[at];
        if (!node->stopped) {
            time->holding = true;
            time->holds_sends = true;
            secoc_member_rouse(time);
        }
    }
}

/* From a failure of AES. Whatever was due is tried again later. */
void secoc_recover(secoc_node *node)
{
    secoc_report(node, SECOC_EVENT_CRYPTO_FAILED, 0U);
    node->crypto.failed = false;
    secoc_poll_within(node, SECOC_FAILURE_RETRY_MS);
}

secoc_result secoc_begin(secoc_node *node, const secoc_port *port, secoc_waiting *places)
{
    node->port = port;
    node->crypto.port = port;
    node->now = port->now_ms(port->context);
    node->moment = node->now;
    for (uint32_t at = 0U; SECOC_WITH_WAITING && (at <= node->tables->waiting_capacity); at++) {
        node->waiting[at] = &places[at];
    }
    secoc_result result = lacks_a_part(node) ? SECOC_PORT_FAILED : SECOC_OK;
    bool has_store = SECOC_WITH_STATIC && (port->bank_bytes != 0U);
    if ((result == SECOC_OK) && (SECOC_WITH_SESSION || has_store)) {
        result = secoc_store_open(node);
    }
    node->stopped = result != SECOC_OK;
    if (SECOC_WITH_SESSION) {
        begin_times(node);
    }
    if (SECOC_WITH_STATIC && !node->stopped) {
        node->budget = UINT32_MAX;
        secoc_review_static_keys(node);
        secoc_static_keys_poll(node);
        while (SECOC_WITH_COUNTERS && !node->journal.loaded) {
            (void)secoc_journal_step(node);
        }
    }
    return result;
}

static void poll_transfers(secoc_node *node)
{
    for (uint32_t channel = 0U; channel < node->tables->channel_count; channel++) {
        if (SECOC_WITH_ISOTP && (channel >= node->tables->key_channel_count)) {
            secoc_isotp_poll(node, channel);
        }
        secoc_segments_expire(node, channel);
        secoc_segments_pump(node, channel);
    }
}

static void poll_times(secoc_node *node)
{
    bool awake = false;
    if (SECOC_WITH_MOVED_IDS) {
        secoc_moves_poll(node);
    }
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        secoc_member_poll(&node->times[at]);
        awake = awake || node->times[at].awake;
    }
    if (SECOC_WITH_JOINING && awake) {
        secoc_agent_poll(node);
    }
    if (SECOC_WITH_JOINING) {
        secoc_page_poll(node);
    }
}

static void poll_counters(secoc_node *node)
{
    const secoc_tables *tables = node->tables;
    for (uint32_t at = 0U; SECOC_WITH_MULTIPLE && (at < tables->sync_count); at++) {
        secoc_sync_poll(node, at);
    }
    for (uint32_t at = 0U; SECOC_WITH_SINGLE && (at < tables->message_count); at++) {
        secoc_single_poll(node, &tables->messages[at]);
    }
}

/* What cannot wait comes first, and the rest shares what is left of the budget. */
static void do_what_is_due(secoc_node *node)
{
    secoc_catch_up(node);
    node->wait_ms = SECOC_FOREVER;
    secoc_begin_budget(node);
    if (SECOC_WITH_OUTBOX) {
        secoc_flush(node);
    }
    if (SECOC_WITH_SESSION && !node->stopped) {
        poll_times(node);
    }
    if (SECOC_WITH_JOINING || SECOC_WITH_COUNTERS) {
        secoc_flash_poll(node);
    }
    if (SECOC_WITH_COUNTERS && node->journal.loaded) {
        poll_counters(node);
    }
    if (SECOC_WITH_WAITING) {
        secoc_messages_poll(node);
    }
    if (SECOC_WITH_SESSION) {
        secoc_keys_poll(node);
    }
    secoc_vitals_poll(node);
    if (SECOC_WITH_SEGMENTS) {
        poll_transfers(node);
    }
    if (SECOC_WITH_STATIC) {
        secoc_static_keys_poll(node);
    }
    secoc_catch_up(node);
}

uint32_t secoc_poll(secoc_node *node)
{
    if (!secoc_enter(node)) {
        return 0U;
    }
    node->derivations_left = DERIVATIONS_A_POLL;
    node->may_name = true;
    uint32_t elapsed_ms = node->port->now_ms(node->port->context) - node->now;
    if (elapsed_ms >= node->wait_ms) {
        do_what_is_due(node);
        elapsed_ms = 0U;
    }
    node->credit = 0U;
    secoc_leave(node);
    return (node->wait_ms == SECOC_FOREVER) ? SECOC_FOREVER : secoc_less(node->wait_ms, elapsed_ms);
}

static void give_order(secoc_node *node, uint8_t order)
{
    if (node->stopped || !secoc_enter(node)) {
        return;
    }
    secoc_take_time(node);
    for (uint32_t at = 0U; SECOC_WITH_SESSION && (at < node->tables->domain_count); at++) {
        secoc_time *time = &node->times[at];
        time->order = order;
        if (order == (uint8_t)SECOC_STAY_AWAKE) {
            secoc_member_rouse(time);
        }
        secoc_member_poll(time);
    }
    for (uint32_t at = 0U; SECOC_WITH_MASTER && (at < node->tables->sync_count); at++) {
        node->clocks[at].order = order;
    }
    secoc_leave(node);
}

void secoc_sleep(secoc_node *node)
{
    give_order(node, (uint8_t)SECOC_STAY_ASLEEP);
}

void secoc_wake(secoc_node *node)
{
    give_order(node, (uint8_t)SECOC_STAY_AWAKE);
}

void secoc_allow_erases(secoc_node *node, bool allowed)
{
    if (!node->entered && (node->flash.erases_forbidden == allowed)) {
        node->flash.erases_forbidden = !allowed;
        secoc_poke(node);
    }
}

void secoc_note_controller(secoc_node *node, uint32_t bus, secoc_controller state)
{
    if ((bus >= node->tables->bus_count) || !secoc_enter(node)) {
        return;
    }
    bool is_back = node->bus_off[bus] && (state != SECOC_CONTROLLER_BUS_OFF);
    node->bus_off[bus] = state == SECOC_CONTROLLER_BUS_OFF;
    for (uint32_t at = 0U; SECOC_WITH_SESSION && (at < node->tables->domain_count); at++) {
        secoc_time *time = &node->times[at];
        if ((time->domain->bus == bus) && time->awake && (is_back || (state == SECOC_CONTROLLER_OVERRUN))) {
            secoc_take_time(node);
            secoc_doubt(time);
        }
    }
    secoc_leave(node);
}
