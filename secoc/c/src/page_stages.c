/*
 * Check a page, carry it out and answer it, in stages that each fit a poll's budget.
 *
 * A page is carried out once, and in its order. The reply says whether the node has yet to store the change,
 * or to derive the keys that come of it. The service goes on with a rotation only when it has done both.
 */
#include "session.h"
#include "storage.h"

#define REPLY_HEAD_BYTES 5U /* number | flags */
#define DIGEST_BYTES 8U
#define FLAG_UNSTORED 1U
#define FLAG_REFUSED 2U
#define FLAG_OBSERVING 4U
#define FLAG_ENFORCING 8U
#define FLAG_STORING 16U

#define RESUME_COST (SECOC_LOAD_COST + 1U)
#define REPLY_COST (RESUME_COST + 5U)

enum {
    NO_PAGE,
    UNDER_PROOF_KEY,
    UNDER_JOIN_KEY,
    DIGESTING,
    REPLYING
};

static const uint8_t *message_of(const secoc_node *node)
{
    return secoc_buffer_of(node, node->agent->page_channel);
}

static uint32_t signed_bytes(const secoc_node *node)
{
    return node->transfers[node->agent->page_channel].length - SECOC_TAG_BYTES;
}

static secoc_page page_of(const secoc_node *node)
{
    const uint8_t *head = &message_of(node)[SECOC_BODY];
    secoc_page page = {&head[SECOC_PAGE_HEAD_BYTES],
                       signed_bytes(node) - (SECOC_BODY + SECOC_PAGE_HEAD_BYTES),
                       head[SECOC_PAGE_HEAD_BYTES - 1U]};
    return page;
}

static void begin_stage(secoc_agent *agent, uint8_t stage)
{
    agent->stage = stage;
    agent->done = 0U;
    agent->filled = (stage == (uint8_t)DIGESTING) ? 1U : 0U; /* the digest's input begins with a zero */
    secoc_wipe(agent->chained, sizeof agent->chained);
    secoc_wipe(&agent->cursor, sizeof agent->cursor);
}

static void resume_mac(secoc_node *node, const uint8_t *key)
{
    secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, key);
    secoc_copy((uint8_t *)node->crypto.block, (const uint8_t *)node->agent->chained, SECOC_BLOCK_BYTES);
    node->crypto.filled = node->agent->filled;
}

static void pause_mac(const secoc_node *node)
{
    secoc_copy((uint8_t *)node->agent->chained, (const uint8_t *)node->crypto.block, SECOC_BLOCK_BYTES);
    node->agent->filled = node->crypto.filled;
}

static void drop_page(secoc_node *node, bool was_of_use)
{
    node->agent->stage = (uint8_t)NO_PAGE;
    if (!was_of_use) {
        secoc_report(node, SECOC_EVENT_BAD_KEY_MESSAGE,
                     node->tables->channels[node->agent->page_channel].bus);
    }
}

static void take_authentic_page(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    secoc_page page = page_of(node);
    bool answers_proof = agent->stage == (uint8_t)UNDER_PROOF_KEY;
    bool is_welcome = page.order == (uint8_t)SECOC_WELCOME;
    uint32_t number = secoc_load_big(&message_of(node)[SECOC_BODY]);
    uint32_t expected = answers_proof ? 0U : agent->pages;
    /* A STOP is sent once, and perhaps while the service lacks the last reply, so any number will do. */
    if ((page.order == (uint8_t)SECOC_STOP) || ((number == expected) && (is_welcome == answers_proof))) {
        if (!secoc_carry_out(node, &page)) {
            drop_page(node, node->stopped);
            return;
        }
        if (answers_proof) {
            secoc_become_joined(agent);
        }
        agent->pages = number + 1U;
        for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
            if (secoc_unanswered(&node->times[at])) { /* it may have lacked the keys for an answer */
                secoc_ask(&node->times[at], false);
            }
        }
    } else if (answers_proof || ((number + 1U) != expected)) {
        drop_page(node, false);
        return;
    } else {
        /* The service has missed the reply. */
    }
    begin_stage(agent, is_welcome ? (uint8_t)DIGESTING : (uint8_t)REPLYING);
}

static void check_tag(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    secoc_crypto *crypto = &node->crypto;
    bool under_proof_key = agent->stage == (uint8_t)UNDER_PROOF_KEY;
    if (under_proof_key || agent->joined) {
        resume_mac(node, under_proof_key ? agent->proof_key : agent->join_key);
        uint32_t blocks = secoc_min((node->budget - crypto->spent) - 1U, UINT16_MAX);
        uint32_t size = secoc_min(signed_bytes(node) - agent->done, blocks * SECOC_BLOCK_BYTES);
        secoc_mac_add(crypto, &message_of(node)[agent->done], size);
        agent->done += size;
        if (agent->done < signed_bytes(node)) {
            pause_mac(node);
            return;
        }
        if (secoc_equal(secoc_mac_end(crypto), &message_of(node)[agent->done], SECOC_TAG_BYTES) &&
            !crypto->failed) {
            take_authentic_page(node);
            return;
        }
    }
    if (under_proof_key) {
        begin_stage(agent, (uint8_t)UNDER_JOIN_KEY);
    } else { /* a restarted node's proof makes the service stop its earlier life, under that life's key */
        drop_page(node, agent->proved && (page_of(node).order == (uint8_t)SECOC_STOP));
    }
}

/* It leaves the digest of the inventory in `chained`. */
static void digest_items(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    uint8_t item[SECOC_ITEM_BYTES];
    resume_mac(node, agent->join_key);
    while ((node->crypto.spent + 2U) <= node->budget) {
        if (!secoc_next_item(node, &agent->cursor, item)) {
            (void)secoc_mac_end(&node->crypto);
            agent->stage = (uint8_t)REPLYING;
            break;
        }
        secoc_mac_add(&node->crypto, item, sizeof item);
    }
    pause_mac(node);
}

static uint8_t flags_of(const secoc_node *node)
{
    bool is_storing = node->saving.unsaved ? secoc_store_will_be_saved(node) : secoc_is_preparing(node);
    return (uint8_t)(((node->saving.unsaved || is_storing) ? FLAG_UNSTORED : 0U) |
                     (is_storing ? FLAG_STORING : 0U) | (node->agent->refused ? FLAG_REFUSED : 0U) |
                     (SECOC_OBSERVING ? FLAG_OBSERVING : FLAG_ENFORCING));
}

static void reply(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    secoc_page page = page_of(node);
    uint8_t *body = secoc_begin_key_message(node, agent->page_channel, SECOC_REPLY);
    uint32_t size = 0U;
    secoc_copy(body, &message_of(node)[SECOC_BODY], 4U);
    body[4] = flags_of(node);
    if (page.order == (uint8_t)SECOC_WELCOME) {
        size = DIGEST_BYTES;
        secoc_copy(&body[REPLY_HEAD_BYTES], (const uint8_t *)agent->chained, size);
    }
    if (page.order == (uint8_t)SECOC_LIST) {
        size = secoc_list_items(node, &page, &body[REPLY_HEAD_BYTES]);
    }
    agent->channel = agent->page_channel;
    agent->stage = (uint8_t)NO_PAGE;
    secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, agent->join_key);
    secoc_send_sealed(node, agent->channel, REPLY_HEAD_BYTES + size);
}

/* A short page is done with at once, since another may follow before the next poll. */
void secoc_begin_page(secoc_node *node, uint32_t channel)
{
    secoc_agent *agent = node->agent;
    agent->page_channel = (uint8_t)channel;
    begin_stage(agent, agent->proved ? (uint8_t)UNDER_PROOF_KEY : (uint8_t)UNDER_JOIN_KEY);
    secoc_begin_budget(node);
    secoc_page_poll(node);
}

/* If AES fails, the page is given up. The service sends it again. */
void secoc_page_poll(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    while ((agent->stage != (uint8_t)NO_PAGE) &&
           secoc_can_afford(node, (agent->stage == (uint8_t)REPLYING) ? REPLY_COST : (RESUME_COST + 2U))) {
        if (agent->stage == (uint8_t)REPLYING) {
            reply(node);
        } else if (agent->stage == (uint8_t)DIGESTING) {
            digest_items(node);
        } else {
            check_tag(node);
        }
    }
    if (node->crypto.failed && (agent->stage != (uint8_t)NO_PAGE)) {
        drop_page(node, false);
    }
}
