/* Hand a PDU to its kind of key, and count it as verified or rejected. */
#include "messages.h"

/* The controller has refused the PDU that was sealed last, so its freshness value is still unused. */
void secoc_unseal(const secoc_node *node, const secoc_message *message)
{
    if (secoc_is_static(message)) {
        secoc_static_unseal(node, message);
    } else {
        secoc_stream *stream = &node->streams[message->stream - 1U];
        stream->last[stream->keys[0].run->slot].low -= SECOC_STEP;
    }
}

/* A verified PDU is now counted as used. Any other has changed no counter. */
bool secoc_verify(secoc_node *node, secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    if (!(secoc_is_static(message) ? secoc_static_verify(node, arrival)
                                   : secoc_session_verify(node, arrival))) {
        return false;
    }
    secoc_note_verified(node, message);
    secoc_report(node, SECOC_EVENT_VERIFIED, secoc_number_of(node, message));
    return true;
}

/* Count a PDU that did not verify, and that will not be tried again. */
void secoc_reject_pdu(secoc_node *node, const secoc_arrival *arrival)
{
    const secoc_message *message = arrival->message;
    secoc_reject(node, message,
                 secoc_is_static(message) ? secoc_static_name(node, arrival)
                                          : secoc_session_name(node, arrival));
}

void secoc_reject(secoc_node *node, const secoc_message *message, secoc_event reason)
{
    secoc_note_failed(node, message);
    if (secoc_is_static(message) || secoc_time_of(node, message)->listening) {
        secoc_report(node, reason, secoc_number_of(node, message));
    }
}
