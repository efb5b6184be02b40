/* The node's side of the port, its budget of AES, and the timers that run on the port's clock. */
#include "messages.h"

/* Other addresses that send a secured PGN are expected. */
static bool is_for_the_service(secoc_event event)
{
    return (event >= SECOC_EVENT_REORDERED) && (event <= SECOC_EVENT_FOREIGN_SYNC) &&
           (event != SECOC_EVENT_OTHER_SOURCE);
}

void secoc_report(secoc_node *node, secoc_event event, uint32_t subject)
{
    node->counts[event]++;
    if (SECOC_WITH_JOINING && is_for_the_service(event)) {
        secoc_reports_note(node, event, subject);
    }
    if (node->port->report != NULL) {
        node->port->report(node->port->context, event, subject);
    }
}

/* A program with no `deliver_unverified` takes nothing that is not verified. */
void secoc_deliver_unverified(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    const secoc_port *port = node->port;
    if (port->deliver_unverified != NULL) {
        secoc_report(node, SECOC_EVENT_UNVERIFIED, secoc_number_of(node, message));
        port->deliver_unverified(port->context, secoc_number_of(node, message), frame);
    }
}

/* After AES has failed, a frame could hold a half-made MAC or a key, so none leaves. */
bool secoc_transmit(const secoc_node *node, const secoc_frame *frame)
{
    return !node->crypto.failed && !node->bus_off[frame->bus] &&
           node->port->transmit(node->port->context, frame);
}

/* Call it before work on a message. */
void secoc_read_clock(secoc_node *node)
{
    node->moment = node->port->now_ms(node->port->context);
    if (secoc_has_stood_still(node, node->moment)) {
        secoc_take_time(node);
    }
}

/* Up to one block. */
bool secoc_random(secoc_node *node, uint8_t *to, uint32_t size)
{
    secoc_crypto *crypto = &node->crypto;
    uint8_t *block = (uint8_t *)crypto->block;
    if (node->port->random == NULL) {
        node->draws++;
        secoc_mac_begin(crypto, SECOC_KEY_DEVICE_MAC, secoc_store_device_key(node, SECOC_DEVICE_MAC_KEY));
        secoc_derive_begin(crypto, "secoc rand");
        secoc_mac_add(crypto, &node->store[SECOC_DEVICE_SEED], SECOC_BLOCK_BYTES);
        secoc_mac_add_number(crypto, 4U, node->port->starts);
        secoc_mac_add_number(crypto, 4U, (uint32_t)(node->draws >> 32U));
        secoc_mac_add_number(crypto, 4U, (uint32_t)node->draws);
        (void)secoc_derive_end(crypto);
    } else if (!node->port->random(node->port->context, block)) {
        secoc_report(node, SECOC_EVENT_CRYPTO_FAILED, 0U);
        return false;
    } else {
        /* The port has filled the block. */
    }
    secoc_copy(to, block, size);
    return !crypto->failed;
}

/* Ask before work that can wait. What does not fit the budget is due in the next poll. */
bool secoc_can_afford(secoc_node *node, uint32_t blocks)
{
    if (node->crypto.failed) {
        return false;
    }
    bool fits = (node->crypto.spent + blocks) <= node->budget;
    if (!fits) {
        secoc_poke(node);
    }
    return fits;
}

/* From the moment of the call that is under way. */
void secoc_poll_within(secoc_node *node, uint32_t milliseconds)
{
    node->wait_ms = secoc_min(node->wait_ms, (node->moment - node->now) + milliseconds);
}

/* It also makes sure of a poll when the first of these timers runs out. */
static void count_down(secoc_node *node, uint32_t *timers, uint32_t count, uint32_t elapsed_ms)
{
    for (uint32_t at = 0U; at < count; at++) {
        if (timers[at] != 0U) {
            timers[at] = secoc_less(timers[at], elapsed_ms);
            node->wait_ms = secoc_min(node->wait_ms, timers[at]);
        }
    }
}

static void count_down_time(secoc_node *node, secoc_time *time, uint32_t elapsed_ms)
{
    if (elapsed_ms > (time->timers[SECOC_TIME_REVIEW] + SECOC_STALL_MS)) {
        secoc_member_stand_still(time);
    }
    count_down(node, time->timers, SECOC_TIME_TIMERS, elapsed_ms);
    if (secoc_keeps_time(time)) {
        count_down(node, time->keeper->timers, SECOC_KEEPER_TIMERS, elapsed_ms);
    }
}

/* Bring every timer up to the present. Call it before setting one. */
void secoc_catch_up(secoc_node *node)
{
    uint32_t now = node->port->now_ms(node->port->context);
    uint32_t elapsed_ms = now - node->now;
    node->now = now;
    node->moment = now;
    if (node->wait_ms != SECOC_FOREVER) {
        node->wait_ms = secoc_less(node->wait_ms, elapsed_ms);
    }
    count_down(node, node->timers, SECOC_NODE_TIMERS, elapsed_ms);
    for (uint32_t at = 0U; SECOC_WITH_SESSION && (at < node->tables->domain_count); at++) {
        count_down_time(node, &node->times[at], elapsed_ms);
    }
    for (uint32_t at = 0U; SECOC_WITH_MASTER && (at < node->tables->sync_count); at++) {
        count_down(node, node->clocks[at].timers, SECOC_SYNC_TIMERS, elapsed_ms);
    }
    for (uint32_t at = 0U; SECOC_WITH_SEGMENTS && (at < node->tables->channel_count); at++) {
        count_down(node, node->transfers[at].timers, SECOC_TRANSFER_TIMERS, elapsed_ms);
    }
    if (SECOC_WITH_JOINING) {
        count_down(node, node->agent->timers, SECOC_AGENT_TIMERS, elapsed_ms);
    }
}
