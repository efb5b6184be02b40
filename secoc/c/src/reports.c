/* Count what the node has rejected, until the key service has given a receipt for it. */
#include "session.h"

#define ENTRY_BYTES 10U /* bus | id | reason | count */
#define REASON_OWN_ID 12U
#define REASON_REORDERED 15U
#define REASON_UNVERIFIED 19U
#define NO_BUS 0xFFU

static uint32_t reason_of(secoc_event event)
{
    if (event < SECOC_EVENT_BAD_MAC) {
        return ((uint32_t)event - (uint32_t)SECOC_EVENT_REORDERED) + REASON_REORDERED;
    }
    return ((uint32_t)event - (uint32_t)SECOC_EVENT_BAD_MAC) + 1U;
}

static secoc_tally *place_for(secoc_reports *reports, secoc_tally wanted)
{
    for (uint32_t at = 0U; at < reports->used; at++) {
        secoc_tally *tally = &reports->tallies[at];
        if ((tally->subject == wanted.subject) && (tally->reason == wanted.reason)) {
            return tally;
        }
    }
    return NULL;
}

void secoc_reports_note(secoc_node *node, secoc_event event, uint32_t subject)
{
    static const secoc_tally others = {0U, 0U, 0U, 0U}; /* whatever finds no room */
    secoc_reports *reports = &node->agent->reports;
    secoc_tally wanted = {0U, 0U, (uint16_t)subject, (uint8_t)reason_of(event)};
    /* All messages in observe mode share one entry, so that they leave room for attacks on the others. */
    bool is_observed = (event < SECOC_EVENT_OWN_ID) && secoc_is_observed(&node->tables->messages[subject]);
    if (is_observed) {
        wanted.subject = NO_BUS;
        wanted.reason = REASON_UNVERIFIED;
    }
    if (reports->used == 0U) {
        reports->gathering = true;
        secoc_poke(node);
    }
    uint32_t room = SECOC_REPORT_ENTRIES - ((place_for(reports, others) == NULL) ? 1U : 0U);
    if ((place_for(reports, wanted) == NULL) && (reports->used >= room)) {
        if (is_observed) { /* or it would pass for an attack */
            return;
        }
        wanted = others;
    }
    secoc_tally *tally = place_for(reports, wanted);
    if (tally == NULL) {
        tally = &reports->tallies[reports->used];
        *tally = wanted;
        reports->used++;
    }
    tally->count += (tally->count == UINT32_MAX) ? 0U : 1U;
}

/* Write the body of the report that has no receipt yet, or else of a new one. Returns its size. */
uint32_t secoc_reports_write(secoc_node *node, uint8_t *body)
{
    secoc_reports *reports = &node->agent->reports;
    if (reports->sent == 0U) {
        reports->sent = reports->used;
        reports->sequence++;
        for (uint32_t at = 0U; at < reports->sent; at++) {
            reports->tallies[at].sent = reports->tallies[at].count;
        }
    }
    secoc_write(body, 4U, reports->sequence);
    for (uint32_t at = 0U; at < reports->sent; at++) {
        const secoc_tally *tally = &reports->tallies[at];
        uint8_t *entry = &body[4U + (at * ENTRY_BYTES)];
        bool of_message = (tally->reason != 0U) && (tally->reason != REASON_UNVERIFIED) &&
                          ((tally->reason <= REASON_OWN_ID) || (tally->reason >= REASON_REORDERED));
        entry[0] = of_message ? node->tables->messages[tally->subject].shape->bus : (uint8_t)tally->subject;
        secoc_write(&entry[1], 4U, of_message ? node->tables->messages[tally->subject].id : 0U);
        entry[5] = tally->reason;
        secoc_write(&entry[6], 4U, tally->sent);
    }
    return 4U + (reports->sent * ENTRY_BYTES);
}

void secoc_reports_receipted(secoc_reports *reports)
{
    uint32_t had = reports->used;
    reports->used = 0U;
    reports->sent = 0U;
    for (uint32_t at = 0U; at < had; at++) {
        secoc_tally rest = reports->tallies[at];
        rest.count -= rest.sent;
        rest.sent = 0U;
        if (rest.count != 0U) {
            reports->tallies[reports->used] = rest;
            reports->used++;
        }
    }
}
