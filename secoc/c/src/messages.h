/* A message's way to its carrier and its keys. It is inline, so that a node's build has only its own
 * branches. */
#ifndef SECOC_MESSAGES_H
#define SECOC_MESSAGES_H

#include "session.h"
#include "static_keys.h"

/* Write the trailer under the sender's next freshness value. */
SECOC_QUICK secoc_result secoc_seal(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu,
                                    uint8_t *trailer)
{
    return secoc_is_static(message) ? secoc_static_seal(node, message, pdu, trailer)
                                    : secoc_session_seal(node, message, pdu, trailer);
}

/* In observe mode, what cannot be secured goes plain. It counts only what has gone. */
SECOC_QUICK secoc_result secoc_send_now(secoc_node *node, const secoc_message *message, const secoc_pdu *pdu)
{
    secoc_result result = secoc_frame_send(node, message, pdu);
    if (result == SECOC_OK) {
        secoc_report(node, SECOC_EVENT_SENT, secoc_number_of(node, message));
    } else if (secoc_is_observed(message) && (result != SECOC_PORT_FAILED)) {
        result = secoc_frame_send_plain(node, message, pdu);
    } else {
        /* The caller counts it, or tries again. */
    }
    return result;
}

SECOC_QUICK void secoc_receive_now(secoc_node *node, const secoc_message *message, const secoc_frame *frame)
{
    if (secoc_goes_by(message, SECOC_COMPANION, SECOC_WITH_COMPANION)) {
        secoc_companion_receive(node, message, frame);
    } else {
        secoc_frame_receive(node, message, frame);
    }
}

/* Whether its frames may have to wait for the time, a key, the flash, or earlier ones. */
SECOC_QUICK bool secoc_may_wait(const secoc_node *node, const secoc_message *message)
{
    if (secoc_is_static(message)) {
        return secoc_is_single(message);
    }
    const secoc_vitals *vitals = secoc_vitals_of(node, message);
    return ((uint32_t)vitals->held | (uint32_t)vitals->unprepared |
            (uint32_t)secoc_time_of(node, message)->holding) != 0U;
}

#endif
