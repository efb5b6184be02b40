/*
 * The node's side of the key service: it joins in the background, and then takes one page after another.
 *
 * A late answer still counts: a nonce is good until it is answered, and a proof until the next one.
 */
#include "session.h"
#include "storage.h"

#define VERSION 2U
#define ID_BYTES 8U /* of an echo, an epoch, a cookie or a life */
#define STALE_SERVICE 4U

#define MAX_DOUBLINGS 4U
#define RECEIPT_TAG_BYTES 5U
#define MAX_REFUSALS 4U /* that it tries the device key on, for one proof */

/* Each bus has a channel from the service, and the one to it comes next. */
uint8_t *secoc_begin_key_message(const secoc_node *node, uint32_t channel, uint8_t kind)
{
    uint8_t *message = secoc_buffer_of(node, channel + 1U);
    node->transfers[channel + 1U].state = (uint8_t)SECOC_IDLE;
    message[0] = VERSION;
    message[1] = kind;
    return &message[SECOC_BODY];
}

static void transmit_message(secoc_node *node, uint32_t channel, uint32_t body_bytes)
{
    if (!node->crypto.failed) {
        secoc_segments_send(node, channel + 1U, node->tables->channels[channel].id, SECOC_BODY + body_bytes);
    }
}

/* Add a tag, under the key with which a MAC has just been begun. */
void secoc_send_sealed(secoc_node *node, uint32_t channel, uint32_t body_bytes)
{
    uint8_t *message = secoc_buffer_of(node, channel + 1U);
    secoc_mac_add(&node->crypto, message, SECOC_BODY + body_bytes);
    secoc_copy(&message[SECOC_BODY + body_bytes], secoc_mac_end(&node->crypto), SECOC_TAG_BYTES);
    transmit_message(node, channel, body_bytes + SECOC_TAG_BYTES);
}

/* Whether the message ends in the MAC that has been begun, over itself and a context. */
static bool is_sealed(secoc_node *node, const secoc_frame *message, uint32_t context_bytes)
{
    uint32_t signed_bytes = message->length - SECOC_TAG_BYTES;
    secoc_mac_add(&node->crypto, message->data, signed_bytes);
    secoc_mac_add(&node->crypto, node->agent->context, context_bytes);
    return secoc_equal(secoc_mac_end(&node->crypto), &message->data[signed_bytes], SECOC_TAG_BYTES) &&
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
        secoc_copy(secoc_begin_key_message(node, agent->channel, SECOC_HELLO), agent->nonce,
                   sizeof agent->nonce);
        transmit_message(node, agent->channel, sizeof agent->nonce);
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
    uint8_t *body = secoc_begin_key_message(node, channel, SECOC_PROOF);
    secoc_copy(body, agent->context, sizeof agent->context);
    secoc_copy(&body[32], agent->life, ID_BYTES);
    secoc_write(&body[40], 2U, node->tables->channels[channel].capacity);
    secoc_copy(&body[42], &node->store[SECOC_SEAL_CHAIN], SECOC_CHAIN_BYTES);
    secoc_copy(&body[62], node->tables->version, sizeof node->tables->version);
    begin_device_mac(node);
    secoc_send_sealed(node, channel, 66U);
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
    begin_device_mac(node);
    secoc_derive_begin(crypto, "secoc join");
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
    if (message->data[SECOC_BODY] != STALE_SERVICE) {
        return secoc_stop(node, message->data[SECOC_BODY]);
    }
    agent->proved = false; /* so that a prompt may end the wait */
    agent->timers[SECOC_AGENT_HELLO] = SECOC_LONGEST_PATIENCE_MS;
    secoc_report(node, SECOC_EVENT_STALE_SERVICE, 0U);
    return true;
}

void secoc_become_joined(secoc_agent *agent)
{
    secoc_copy(agent->join_key, agent->proof_key, SECOC_BLOCK_BYTES);
    secoc_wipe(agent->proof_key, SECOC_BLOCK_BYTES);
    secoc_copy(agent->epoch, &agent->context[sizeof agent->nonce], ID_BYTES);
    agent->proved = false;
    agent->joined = true;
    rest(agent);
}

static bool hear_receipt(secoc_node *node, const secoc_frame *message)
{
    secoc_agent *agent = node->agent;
    secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, agent->join_key);
    secoc_mac_add(&node->crypto, message->data, SECOC_BODY);
    secoc_mac_add_number(&node->crypto, 4U, agent->reports.sequence);
    if (!secoc_equal(secoc_mac_end(&node->crypto), &message->data[SECOC_BODY], RECEIPT_TAG_BYTES) ||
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
    uint32_t kind = ((size >= SECOC_BODY) && (message->data[0] == VERSION)) ? message->data[1] : 0U;
    if (kind == (uint32_t)SECOC_PROMPT) {
        hear_prompt(node, channel);
        return true;
    }
    if ((kind == (uint32_t)SECOC_CHALLENGE) && (size == (SECOC_BODY + (3U * ID_BYTES)))) {
        return hear_challenge(node, channel, &message->data[SECOC_BODY]);
    }
    if ((kind == (uint32_t)SECOC_RECEIPT) && (size == (SECOC_BODY + RECEIPT_TAG_BYTES))) {
        return node->agent->joined && hear_receipt(node, message);
    }
    if ((kind == (uint32_t)SECOC_REFUSAL) && (size > (SECOC_BODY + SECOC_TAG_BYTES))) {
        return hear_refusal(node, message);
    }
    bool is_page =
        (kind == (uint32_t)SECOC_PAGE) && (size >= (SECOC_BODY + SECOC_PAGE_HEAD_BYTES + SECOC_TAG_BYTES));
    if (is_page) {
        secoc_begin_page(node, channel);
    }
    return is_page;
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
        return;
    }
    if ((secoc_segment_kind(frame) <= (uint32_t)SECOC_FIRST_FRAME) &&
        (channel == node->agent->page_channel)) {
        node->agent->stage = 0U; /* its buffer is wanted; if the page still matters, the service repeats it */
    }
    if (may_speak && secoc_segments_feed(node, channel, frame)) {
        secoc_frame message = {secoc_buffer_of(node, channel), 0U, node->transfers[channel].length, 0U, 0U};
        if (!hear_message(node, channel, &message)) {
            secoc_report(node, SECOC_EVENT_BAD_KEY_MESSAGE, frame->bus);
        }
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
    if ((agent->reports.used == 0U) || (*pause_ms != 0U) || !agent->joined || (agent->stage != 0U)) {
        return;
    }
    *pause_ms = SECOC_REPORT_GATHER_MS;
    uint32_t timeout_ms = secoc_timeout_ms(&node->tables->channels[agent->channel]);
    uint32_t stalled_ms = timeout_ms - node->transfers[agent->channel + 1U].timers[SECOC_TRANSFER_TIMEOUT];
    if (stalled_ms >= SECOC_WELCOME_WAIT_MS) { /* or else another message is on its way */
        uint32_t size =
            secoc_reports_write(node, secoc_begin_key_message(node, agent->channel, SECOC_REPORT));
        *pause_ms = node->tables->report_ms[agent->reports.sent - 1U];
        secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, agent->join_key);
        secoc_send_sealed(node, agent->channel, size);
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
