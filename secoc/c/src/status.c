/* The calls of "secoc.h" that only read. */
#include "messages.h"

static bool is_sending(const secoc_node *node)
{
    bool sending = false;
    for (uint32_t at = 0U; SECOC_WITH_WAITING && (at < node->waiting_count); at++) {
        sending = sending || (node->waiting[at]->kind == (uint8_t)SECOC_HELD_TO_SEND);
    }
    for (uint32_t at = node->tables->key_channel_count;
         SECOC_WITH_ISOTP && (at < node->tables->channel_count); at++) {
        sending = sending ||
                  (node->tables->channels[at].sends && (node->transfers[at].state != (uint8_t)SECOC_IDLE));
    }
    return sending;
}

static uint32_t with_time(uint32_t status, const secoc_time *time)
{
    bool serves = secoc_keeps_time(time) && (time->keeper->serving != 0U);
    bool in_step =
        time->awake ? ((time->sending != NULL) && secoc_hears_syncs(time)) : (time->followed != NULL);
    return (status & (in_step ? UINT32_MAX : ~SECOC_STATUS_READY)) |
           ((time->awake || (serves && !time->keeper->paused)) ? SECOC_STATUS_AWAKE : 0U) |
           (serves ? SECOC_STATUS_KEEPING_TIME : 0U);
}

static uint32_t of_flash(const secoc_node *node)
{
    bool storing = (SECOC_WITH_JOINING && secoc_store_will_be_saved(node)) ||
                   (SECOC_WITH_COUNTERS && secoc_journal_is_due(node));
    bool wants_erase = (SECOC_WITH_JOINING && (node->saving.banks.state == (uint8_t)SECOC_SPARE_DIRTY)) ||
                       (SECOC_WITH_COUNTERS && (node->journal.banks.state == (uint8_t)SECOC_SPARE_DIRTY));
    return (storing ? SECOC_STATUS_STORING : 0U) | (wants_erase ? SECOC_STATUS_ERASE_WANTED : 0U);
}

uint32_t secoc_status(const secoc_node *node)
{
    uint32_t status = node->stopped ? SECOC_STATUS_STOPPED : SECOC_STATUS_READY;
    for (uint32_t at = 0U; SECOC_WITH_SESSION && (at < node->tables->domain_count); at++) {
        status = with_time(status, &node->times[at]);
    }
    for (uint32_t at = 0U; SECOC_WITH_MULTIPLE && (at < node->tables->sync_count); at++) {
        const secoc_sync_clock *clock = &node->clocks[at];
        status &= secoc_has_period(clock) ? UINT32_MAX : ~SECOC_STATUS_READY;
        status |=
            (SECOC_WITH_MASTER && node->tables->syncs[at].master && !clock->rests) ? SECOC_STATUS_AWAKE : 0U;
    }
    status |= (SECOC_WITH_JOINING && node->agent->joined) ? SECOC_STATUS_JOINED : 0U;
    status |= is_sending(node) ? SECOC_STATUS_SENDING : 0U;
    return status | of_flash(node);
}

secoc_state secoc_message_state(const secoc_node *node, uint32_t message)
{
    return (message < node->tables->message_count) ? (secoc_state)node->vitals[message].state
                                                   : SECOC_STATE_NEVER;
}

uint32_t secoc_count(const secoc_node *node, secoc_event event)
{
    return ((uint32_t)event < (uint32_t)SECOC_EVENTS) ? node->counts[event] : 0U;
}
