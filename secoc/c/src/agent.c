/*
 * The node's side of the key service: it joins in the background, and then takes one page after another.
 *
 * - A page is carried out once, in its order, and stored before it is acknowledged.
 * - A late answer still counts: a nonce is good until it is answered, and a proof until the next one.
 */
#include "node.h"

#define VERSION 2U
#define BODY 2U /* every message starts with the version and its kind */
#define TAG_BYTES 16U
#define ID_BYTES 8U         /* of an echo, an epoch, a cookie or a life */
#define PAGE_HEAD_BYTES 9U  /* number | generation | order */
#define REPLY_HEAD_BYTES 5U /* number | flags */
#define FLAG_REFUSED 2U
#define FLAG_OBSERVING 4U
#define FLAG_ENFORCING 8U
#define STALE_SERVICE 4U

#define MAX_DOUBLINGS 4U
#define RECEIPT_TAG_BYTES 5U
#define MAX_REFUSALS 4U /* that it tries the device key on, for one proof */

enum {
    HELLO = 1,
    CHALLENGE,
    PROOF,
    REFUSAL = 5,
    PAGE,
    REPLY,
    PROMPT,
    REPORT = 11,
    RECEIPT
};

/* Each bus has a channel from the service, and the one to it comes next. */
static uint8_t *begin_message(const secoc_node *node, uint32_t channel, uint8_t kind)
{
    uint8_t *message = secoc_buffer_of(node, channel + 1U);
    node->transfers[channel + 1U].state = (uint8_t)SECOC_IDLE;
    message[0] = VERSION;
    message[1] = kind;
    return &message[BODY];
}

static void send_message(secoc_node *node, uint32_t channel, uint32_t body_bytes)
{
    if (!node->crypto.failed) {
        secoc_segments_send(node, channel + 1U, node->tables->channels[channel].id, BODY + body_bytes);
    }
}

/* Add a tag, under the key with which a MAC has just been begun. */
static void send_sealed(secoc_node *node, uint32_t channel, uint32_t body_bytes)
{
    uint8_t *message = secoc_buffer_of(node, channel + 1U);
    secoc_mac_add(&node->crypto, message, BODY + body_bytes);
    secoc_copy(&message[BODY + body_bytes], secoc_mac_end(&node->crypto), TAG_BYTES);
    send_message(node, channel, body_bytes + TAG_BYTES);
}

/* Whether the message ends in the MAC that has been begun, over itself and a context. */
static bool is_sealed(secoc_node *node, const secoc_frame *message, uint32_t context_bytes)
{
    uint32_t signed_bytes = message->length - TAG_BYTES;
    secoc_mac_add(&node->crypto, message->data, signed_bytes);
    secoc_mac_add(&node->crypto, node->agent->context, context_bytes);
    return secoc_equal(secoc_mac_end(&node->crypto), &message->data[signed_bytes], TAG_BYTES) &&
           !node->crypto.failed;
}

static void begin_device_mac(secoc_node *node)
{
    secoc_mac_begin(&node->crypto, SECOC_KEY_DEVICE_MAC, secoc_store_device_key(node, SECOC_DEVICE_MAC_KEY));
}

static bool awaits_welcome(const secoc_agent *agent)
{
    return agent->proved && !agent->has_nonce;
}

static void say_hello(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    uint32_t wait_ms = secoc_min(SECOC_HELLO_RETRY_MS << agent->hellos, SECOC_LONGEST_HELLO_RETRY_MS);
    if (!agent->has_life) {
        agent->has_life = secoc_random(node, agent->life, ID_BYTES);
    }
    if (agent->has_life && !agent->has_nonce) {
        agent->has_nonce = secoc_random(node, agent->nonce, sizeof agent->nonce);
    }
    uint32_t jitter = agent->nonce[agent->hellos]; /* up to a quarter less, so that nodes spread out */
    agent->timers[SECOC_AGENT_HELLO] = wait_ms - ((wait_ms * jitter) / 1024U);
    agent->timers[SECOC_AGENT_PROMPT] = SECOC_PROMPT_SPACING_MS;
    agent->hellos = (uint8_t)secoc_min(agent->hellos + 1U, MAX_DOUBLINGS);
    agent->resting = false;
    if (agent->has_nonce) {
        secoc_copy(begin_message(node, agent->channel, HELLO), agent->nonce, sizeof agent->nonce);
        send_message(node, agent->channel, sizeof agent->nonce);
    }
}

static void rest(secoc_agent *agent)
{
    agent->has_nonce = false;
    agent->resting = true;
    agent->hellos = 0U;
    agent->slow_welcomes = 0U;
    agent->timers[SECOC_AGENT_HELLO] = 0U;
}

static void hear_prompt(secoc_node *node, uint32_t channel)
{
    secoc_agent *agent = node->agent;
    uint32_t spacing_ms = agent->timers[SECOC_AGENT_PROMPT];
    if (awaits_welcome(agent)) {
        return;
    }
    agent->channel = (uint8_t)channel;
    if (spacing_ms == 0U) {
        say_hello(node);
    } else { /* there may be no other prompt, if an earlier life of this node answers this one */
        uint32_t *hello_ms = &agent->timers[SECOC_AGENT_HELLO];
        *hello_ms = agent->resting ? spacing_ms : secoc_min(*hello_ms, spacing_ms);
        agent->resting = false;
    }
}

/* context | life | buffer | revocations | head | version */
static void send_proof(secoc_node *node, uint32_t channel)
{
    const secoc_agent *agent = node->agent;
    uint8_t *body = begin_message(node, channel, PROOF);
    secoc_copy(body, agent->context, sizeof agent->context);
    secoc_copy(&body[32], agent->life, ID_BYTES);
    secoc_write(&body[40], 2U, node->tables->channels[channel].capacity);
    secoc_copy(&body[42], &node->store[SECOC_SEAL_CHAIN], SECOC_CHAIN_BYTES);
    secoc_copy(&body[62], node->tables->version, sizeof node->tables->version);
    begin_device_mac(node);
    send_sealed(node, channel, 66U);
}

/* the nonce's start | epoch | cookie */
static bool hear_challenge(secoc_node *node, uint32_t channel, const uint8_t *body)
{
    secoc_agent *agent = node->agent;
    secoc_crypto *crypto = &node->crypto;
    if (!agent->has_nonce || !secoc_equal(body, agent->nonce, ID_BYTES)) {
        return false;
    }
    if (agent->joined && !agent->proved && secoc_equal(&body[ID_BYTES], agent->epoch, ID_BYTES)) {
        rest(agent); /* the prompt was a replay or a forgery */
        return true;
    }
    secoc_copy(agent->context, agent->nonce, sizeof agent->nonce);
    secoc_copy(&agent->context[sizeof agent->nonce], &body[ID_BYTES], 2U * ID_BYTES);
    secoc_derive_begin(crypto, SECOC_KEY_DEVICE_MAC, secoc_store_device_key(node, SECOC_DEVICE_MAC_KEY),
                       "secoc join");
    secoc_mac_add(crypto, agent->context, sizeof agent->context);
    secoc_copy(agent->proof_key, secoc_derive_end(crypto), SECOC_BLOCK_BYTES);
    agent->proved = !crypto->failed;
    agent->has_nonce = false;
    agent->refusals = 0U;
    agent->timers[SECOC_AGENT_HELLO] = SECOC_WELCOME_WAIT_MS << agent->slow_welcomes;
    send_proof(node, channel);
    return true;
}

static bool hear_refusal(secoc_node *node, const secoc_frame *message)
{
    secoc_agent *agent = node->agent;
    if (!agent->proved || (agent->refusals == MAX_REFUSALS)) {
        return false;
    }
    agent->refusals++;
    begin_device_mac(node);
    if (!is_sealed(node, message, sizeof agent->context)) {
        return false;
    }
    if (message->data[BODY] != STALE_SERVICE) {
        return secoc_stop(node, message->data[BODY]);
    }
    agent->proved = false; /* so that a prompt may end the wait */
    agent->timers[SECOC_AGENT_HELLO] = SECOC_LONGEST_PATIENCE_MS;
    secoc_report(node, SECOC_EVENT_STALE_SERVICE, 0U);
    return true;
}

static bool is_sealed_by(secoc_node *node, const secoc_frame *message, const uint8_t *key)
{
    secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, key);
    return is_sealed(node, message, 0U);
}

static void become_joined(secoc_agent *agent)
{
    secoc_copy(agent->join_key, agent->proof_key, SECOC_BLOCK_BYTES);
    secoc_wipe(agent->proof_key, SECOC_BLOCK_BYTES);
    secoc_copy(agent->epoch, &agent->context[sizeof agent->nonce], ID_BYTES);
    agent->proved = false;
    agent->joined = true;
    rest(agent);
}

static bool hear_page(secoc_node *node, uint32_t channel, const secoc_frame *message)
{
    secoc_agent *agent = node->agent;
    const uint8_t *head = &message->data[BODY];
    secoc_page page = {&head[PAGE_HEAD_BYTES], message->length - (BODY + PAGE_HEAD_BYTES + TAG_BYTES),
                       head[8]};
    uint32_t number = secoc_read(head, 4U);
    bool answers_proof = agent->proved && is_sealed_by(node, message, agent->proof_key);
    if (!answers_proof && !(agent->joined && is_sealed_by(node, message, agent->join_key))) {
        /* A restarted node's proof makes the service stop its earlier life, under that life's key. */
        return agent->proved && (page.order == (uint8_t)SECOC_STOP);
    }
    uint32_t expected = answers_proof ? 0U : agent->pages;
    if ((number == expected) && ((page.order == (uint8_t)SECOC_WELCOME) == answers_proof)) {
        if (!secoc_carry_out(node, &page)) {
            return node->stopped;
        }
        if (answers_proof) {
            become_joined(agent);
        }
        agent->pages = number + 1U;
        for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
            if (secoc_unanswered(&node->times[at])) { /* it may have lacked the keys for an answer */
                secoc_ask(&node->times[at], false);
            }
        }
    } else if (answers_proof || ((number + 1U) != expected)) {
        return false;
    } else {
        /* The service has missed the reply. */
    }
    agent->channel = (uint8_t)channel;
    uint8_t *body = begin_message(node, channel, REPLY);
    secoc_write(body, 4U, number);
    body[4] = (agent->refused ? FLAG_REFUSED : 0U) | (SECOC_OBSERVING ? FLAG_OBSERVING : FLAG_ENFORCING);
    uint32_t size = REPLY_HEAD_BYTES + secoc_answer_page(node, &page, &body[REPLY_HEAD_BYTES]);
    secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, agent->join_key);
    send_sealed(node, channel, size);
    return true;
}

static bool hear_receipt(secoc_node *node, const secoc_frame *message)
{
    secoc_agent *agent = node->agent;
    secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, agent->join_key);
    secoc_mac_add(&node->crypto, message->data, BODY);
    secoc_mac_add_number(&node->crypto, 4U, agent->reports.sequence);
    if (!secoc_equal(secoc_mac_end(&node->crypto), &message->data[BODY], RECEIPT_TAG_BYTES) ||
        node->crypto.failed) {
        return false;
    }
    secoc_reports_receipted(&agent->reports);
    return true;
}

/* Returns whether the message was of any use. */
static bool hear_message(secoc_node *node, uint32_t channel, const secoc_frame *message)
{
    uint32_t size = message->length;
    uint32_t kind = ((size >= BODY) && (message->data[0] == VERSION)) ? message->data[1] : 0U;
    if (kind == (uint32_t)PROMPT) {
        hear_prompt(node, channel);
        return true;
    }
    if ((kind == (uint32_t)CHALLENGE) && (size == (BODY + (3U * ID_BYTES)))) {
        return hear_challenge(node, channel, &message->data[BODY]);
    }
    if ((kind == (uint32_t)RECEIPT) && (size == (BODY + RECEIPT_TAG_BYTES))) {
        return node->agent->joined && hear_receipt(node, message);
    }
    if ((kind == (uint32_t)REFUSAL) && (size > (BODY + TAG_BYTES))) {
        return hear_refusal(node, message);
    }
    return (kind == (uint32_t)PAGE) && (size >= (BODY + PAGE_HEAD_BYTES + TAG_BYTES)) &&
           hear_page(node, channel, message);
}

/* A frame on a channel from the service. */
void secoc_agent_receive(secoc_node *node, uint32_t channel, const secoc_frame *frame)
{
    bool may_speak = false;
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        may_speak = may_speak || (node->times[at].order != (uint8_t)SECOC_STAY_ASLEEP);
    }
    if (secoc_segment_kind(frame) == (uint32_t)SECOC_FLOW_CONTROL) {
        secoc_segments_hear_flow(node, channel + 1U, frame);
    } else if (may_speak && secoc_segments_feed(node, channel, frame)) {
        secoc_frame message = {secoc_buffer_of(node, channel), 0U, node->transfers[channel].length, 0U, 0U};
        if (!hear_message(node, channel, &message)) {
            secoc_report(node, SECOC_EVENT_BAD_KEY_MESSAGE, frame->bus);
        }
    } else {
        /* No message is whole yet. */
    }
}

static void poll_reports(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    uint32_t *pause_ms = &agent->timers[SECOC_AGENT_REPORT];
    if (agent->reports.gathering) {
        agent->reports.gathering = false;
        *pause_ms = secoc_max(*pause_ms, SECOC_REPORT_GATHER_MS);
    }
    if ((agent->reports.used == 0U) || (*pause_ms != 0U) || !agent->joined) {
        return;
    }
    *pause_ms = SECOC_REPORT_GATHER_MS;
    uint32_t timeout_ms = secoc_timeout_ms(&node->tables->channels[agent->channel]);
    uint32_t stalled_ms = timeout_ms - node->transfers[agent->channel + 1U].timers[SECOC_TRANSFER_TIMEOUT];
    if (stalled_ms >= SECOC_WELCOME_WAIT_MS) { /* or else another message is on its way */
        uint32_t size = secoc_reports_write(node, begin_message(node, agent->channel, REPORT));
        *pause_ms = node->tables->report_ms[agent->reports.sent - 1U];
        secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, agent->join_key);
        send_sealed(node, agent->channel, size);
    }
}

/* Call it while any domain is awake. */
void secoc_agent_poll(secoc_node *node)
{
    secoc_agent *agent = node->agent;
    poll_reports(node);
    if (agent->resting || (agent->timers[SECOC_AGENT_HELLO] != 0U)) {
        return;
    }
    if (awaits_welcome(agent)) {
        agent->slow_welcomes = (uint8_t)secoc_min(agent->slow_welcomes + 1U, MAX_DOUBLINGS);
    }
    if (agent->hellos != 0U) { /* a retry takes the node's next bus */
        agent->channel = (uint8_t)(agent->channel + 2U);
        agent->channel = (agent->channel < node->tables->key_channel_count) ? agent->channel : 0U;
    }
    say_hello(node);
}
