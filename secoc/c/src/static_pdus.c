/* Seal and verify under static keys. No freshness value is used before the flash has it. */
#include "static_keys.h"

SECOC_QUICK bool is_multiple(const secoc_message *message)
{
    return SECOC_WITH_MULTIPLE && (message->shape->scheme == (uint8_t)SECOC_MULTIPLE);
}

/* NULL if it is absent, or its counters have not been read. */
const secoc_key *secoc_static_key(const secoc_node *node, uint32_t number)
{
    const secoc_key *key = &node->static_keys[number];
    return ((key->id != 0U) && (!SECOC_WITH_COUNTERS || node->journal.loaded)) ? key : NULL;
}

static const secoc_key *key_of(const secoc_node *node, const secoc_message *message)
{
    return secoc_static_key(node, node->tables->static_rows[message->stream].key);
}

/* The lowest value above `used` that ends in the PDU's bits. It may have wrapped. */
uint64_t secoc_value_after(const secoc_pdu *pdu, uint64_t used)
{
    return used + 1U + ((secoc_sent_bits(pdu) - ((uint32_t)used + 1U)) & secoc_sent_mask(pdu->layout));
}

bool secoc_opens_with(secoc_node *node, const secoc_arrival *arrival, uint64_t value)
{
    secoc_freshness freshness = secoc_halves_of(value);
    return secoc_pdu_opens(&arrival->pdu, &node->crypto, key_of(node, arrival->message), &freshness);
}

secoc_result secoc_static_seal(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu,
                               uint8_t *trailer)
{
    const secoc_key *key = key_of(node, message);
    if (key == NULL) {
        return SECOC_NO_KEY;
    }
    secoc_result result = secoc_is_single(message) ? secoc_single_next(node, message) : SECOC_OK;
    if (is_multiple(message)) {
        result = secoc_periods_next(node, message);
    }
    if (result != SECOC_OK) {
        return result;
    }
    secoc_freshness freshness = secoc_halves_of(secoc_counter_of(node, message)->value);
    secoc_pdu_seal(pdu, &node->crypto, key, &freshness, trailer);
    return node->crypto.failed ? SECOC_PORT_FAILED : SECOC_OK;
}

/* With two bits of the counter sent, four refusals would otherwise lose every receiver until the next sync.
 */
void secoc_static_unseal(const secoc_node *node, const secoc_message *message)
{
    uint32_t step = secoc_is_single(message) ? 1U : 0U;
    if (is_multiple(message)) {
        step = node->tables->syncs[message->shape->clock].flag_mask + 1U;
    }
    secoc_counter_of(node, message)->value -= step;
}

bool secoc_static_verify(secoc_node *node, secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    if (key_of(node, message) == NULL) {
        arrival->verdict = SECOC_EVENT_NO_KEY;
    } else if (secoc_is_single(message)) {
        arrival->verdict = secoc_single_verify(node, arrival);
    } else if (is_multiple(message)) {
        arrival->verdict = secoc_periods_verify(node, arrival, 0U);
    } else {
        arrival->verdict = secoc_opens_with(node, arrival, 0U) ? SECOC_EVENT_VERIFIED : SECOC_EVENT_BAD_MAC;
    }
    return arrival->verdict == SECOC_EVENT_VERIFIED;
}

/* Why a PDU did not verify. Only one between two polls is examined, so that junk costs little. */
secoc_event secoc_static_name(secoc_node *node, const secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    bool has_counter = secoc_is_single(message) || is_multiple(message);
    if ((arrival->verdict != SECOC_EVENT_BAD_MAC) || !has_counter || !node->may_name) {
        return arrival->verdict;
    }
    node->may_name = false;
    if (secoc_is_single(message) && secoc_single_search(node, arrival)) {
        return SECOC_EVENT_RESYNC;
    }
    uint64_t next = secoc_value_after(&arrival->pdu, secoc_counter_of(node, message)->value);
    if (secoc_opens_with(node, arrival, (next - 1U) - secoc_sent_mask(arrival->pdu.layout))) {
        return SECOC_EVENT_REPLAY;
    }
    /* A genuine PDU that has outrun the bits sent counts as used, so that the next one fits. */
    bool may_have_missed = (node->moment - secoc_vitals_of(node, message)->verified_at) >= SECOC_LEAST_GAP_MS;
    for (uint32_t wraps = 1U; is_multiple(message) && may_have_missed && (wraps <= SECOC_SEARCHED_WRAPS);
         wraps++) {
        if (secoc_periods_verify(node, arrival, wraps) != SECOC_EVENT_BAD_MAC) {
            return SECOC_EVENT_RESYNC;
        }
    }
    return SECOC_EVENT_BAD_MAC;
}
