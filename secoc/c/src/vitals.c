/* Each received message's state. Only a verified frame makes it OK, and forgeries in between do not end that.
 */
#include "node.h"

/* Whether a time-out that began then still runs. If so, a poll is due at its end. */
static bool runs_on(secoc_node *node, const secoc_message *message, uint32_t since)
{
    if (message->timeout_ms == 0U) {
        return true;
    }
    uint32_t left_ms = secoc_less(message->timeout_ms, node->moment - since);
    if (left_ms != 0U) {
        secoc_poll_within(node, left_ms);
    }
    return left_ms != 0U;
}

static void review_state(secoc_node *node, const secoc_message *message)
{
    secoc_vitals *vitals = secoc_vitals_of(node, message);
    vitals->timely = vitals->timely && runs_on(node, message, vitals->verified_at);
    vitals->failing = vitals->failing && runs_on(node, message, vitals->failed_at);
    secoc_state state = vitals->has_verified ? SECOC_STATE_TIMED_OUT : SECOC_STATE_NEVER;
    if (vitals->failing && !(vitals->timely && (message->timeout_ms != 0U))) {
        state = SECOC_STATE_FAILING;
    } else if (vitals->timely) {
        state = SECOC_STATE_OK;
    } else {
        /* Nothing comes at all. */
    }
    if (vitals->state != (uint8_t)state) {
        vitals->state = (uint8_t)state;
        if (node->port->state_changed != NULL) {
            node->port->state_changed(node->port->context, secoc_number_of(node, message), state);
        }
    }
}

void secoc_note_verified(secoc_node *node, const secoc_message *message)
{
    secoc_vitals *vitals = secoc_vitals_of(node, message);
    vitals->verified_at = node->moment;
    vitals->failing = false;
    if (vitals->state != (uint8_t)SECOC_STATE_OK) {
        vitals->timely = true;
        vitals->has_verified = true;
        review_state(node, message);
    }
}

void secoc_note_failed(secoc_node *node, const secoc_message *message)
{
    secoc_vitals *vitals = secoc_vitals_of(node, message);
    vitals->failing = true;
    vitals->failed_at = node->moment;
    review_state(node, message);
}

/* A message that the node does not receive has had no frame, and so stays NEVER. */
void secoc_vitals_poll(secoc_node *node)
{
    for (uint32_t at = 0U; at < node->tables->message_count; at++) {
        review_state(node, &node->tables->messages[at]);
    }
}
