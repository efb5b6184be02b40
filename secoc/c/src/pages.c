/* Do what an authentic page of the key service says, and write the body of the reply. */
#include "session.h"
#include "storage.h"

#define HEAD_BYTES 16U
#define ITEM_IDS 10U
#define REASON_REVOKED 2U
#define REASON_SUPERSEDED 3U

/* The inventory has every subject that the tables name or the store holds, in order. */
bool secoc_next_item(const secoc_node *node, secoc_cursor *at, uint8_t *item)
{
    const secoc_subject *subject = &node->tables->subjects[at->subject];
    uint32_t number = secoc_first_key_row(node) + at->row;
    const uint8_t *row = secoc_store_row(node, number);
    bool named = at->subject < node->tables->subject_count;
    bool held = number < secoc_store_rows(node);
    if (named && held) {
        int32_t order = secoc_subject_order(subject->code, row);
        named = order <= 0;
        held = order >= 0;
    }
    secoc_wipe(item, SECOC_ITEM_BYTES);
    if (named) {
        secoc_copy(item, subject->code, SECOC_SUBJECT_BYTES);
        secoc_copy(&item[SECOC_SUBJECT_BYTES], subject->agreement, sizeof subject->agreement);
        at->subject++;
    }
    if (held) {
        secoc_copy(item, row, SECOC_SUBJECT_BYTES);
        secoc_copy(&item[ITEM_IDS], &row[secoc_key_offset(0U)], SECOC_KEY_ID_BYTES);
        secoc_copy(&item[ITEM_IDS + SECOC_KEY_ID_BYTES], &row[secoc_key_offset(1U)], SECOC_KEY_ID_BYTES);
        at->row++;
    }
    return named || held;
}

/* The answer to LIST. Returns its size. */
uint32_t secoc_list_items(const secoc_node *node, const secoc_page *page, uint8_t *answer)
{
    secoc_cursor at = {0U, 0U};
    uint32_t size = 0U;
    uint32_t skip = secoc_read(page->body, secoc_min(page->size, 4U));
    while ((size < SECOC_REPLY_ROOM) && secoc_next_item(node, &at, &answer[size])) {
        size += (skip == 0U) ? SECOC_ITEM_BYTES : 0U;
        skip = secoc_less(skip, 1U);
    }
    return size;
}

/* A revoked ECU had no say in the time of a bus whose sync key stays. */
static void keep_only(secoc_node *node, const uint8_t *ids, uint32_t size)
{
    secoc_store_keep_only(node, ids, size);
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        if (secoc_store_find(node, node->times[at].domain->sync_subject) == NULL) {
            secoc_drop_runs(&node->times[at]);
        }
    }
    secoc_review_keys(node, true);
}

/* Once it is authentically revoked or superseded, it stays stopped. Returns whether that is the reason. */
bool secoc_stop(secoc_node *node, uint8_t reason)
{
    if ((reason != REASON_REVOKED) && (reason != REASON_SUPERSEDED)) {
        return false;
    }
    node->stopped = true;
    keep_only(node, NULL, 0U);
    secoc_wipe(&node->storage_key, sizeof node->storage_key);
    node->saving.revoked = reason == REASON_REVOKED; /* it must not start alone again */
    node->saving.unsaved = node->saving.revoked && node->saving.unsaved;
    node->timers[SECOC_SAVE_DELAY] = 0U;
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        node->times[at].holding = false;
        node->times[at].awake = false;
    }
    secoc_wipe(node->agent, sizeof *node->agent);
    secoc_report(node, node->saving.revoked ? SECOC_EVENT_REVOKED : SECOC_EVENT_SUPERSEDED, 0U);
    return true;
}

/* wrapped storage key | revocations | head */
static bool welcome(secoc_node *node, const secoc_page *page)
{
    uint8_t *storage_key = &node->store[SECOC_SEAL_STORAGE_KEY];
    if ((page->size != (SECOC_WRAPPED_BYTES + SECOC_CHAIN_BYTES)) ||
        !secoc_equal(&page->body[SECOC_WRAPPED_BYTES], &node->store[SECOC_SEAL_CHAIN], SECOC_CHAIN_BYTES)) {
        return false;
    }
    if (!secoc_equal(page->body, storage_key, SECOC_WRAPPED_BYTES)) {
        /* Every key goes with the old storage key, since it was wrapped under that. */
        secoc_copy(storage_key, page->body, SECOC_WRAPPED_BYTES);
        secoc_wipe(&node->storage_key, sizeof node->storage_key);
        secoc_store_changed(node);
        keep_only(node, NULL, 0U);
    }
    return true;
}

/* the node's head | new revocations | new head | the id of each key to keep */
static bool revoke(secoc_node *node, const secoc_page *page)
{
    uint8_t *chain = &node->store[SECOC_SEAL_CHAIN];
    uint32_t ids_at = HEAD_BYTES + SECOC_CHAIN_BYTES;
    if ((page->size < ids_at) || ((page->size % SECOC_KEY_ID_BYTES) != 0U) ||
        !secoc_equal(page->body, &chain[4], HEAD_BYTES) ||
        (secoc_read(&page->body[HEAD_BYTES], 4U) <= secoc_read(chain, 4U))) {
        return false;
    }
    secoc_copy(chain, &page->body[HEAD_BYTES], SECOC_CHAIN_BYTES);
    secoc_store_changed(node);
    keep_only(node, &page->body[ids_at], page->size - ids_at);
    return true;
}

/* With an empty page the service says that it has no more. A refusal is answered, so that no revocation
 * waits. */
static bool take_keys(secoc_node *node, const secoc_page *page)
{
    if (!secoc_entries_are_sound(page->body, page->size)) {
        return false;
    }
    if (page->size == 0U) {
        node->timers[SECOC_SAVE_DELAY] = 0U;
    } else {
        node->agent->refused = !secoc_store_take(node, page->body, page->size);
        secoc_review_keys(node, false);
    }
    return true;
}

static void report_differences(secoc_node *node, const secoc_page *page)
{
    for (uint32_t end = SECOC_SUBJECT_BYTES; end <= page->size; end += SECOC_SUBJECT_BYTES) {
        secoc_report(node, SECOC_EVENT_MISMATCH, secoc_read(&page->body[end - 2U], 2U));
    }
}

/* Returns whether the page gets a reply. */
bool secoc_carry_out(secoc_node *node, const secoc_page *page)
{
    bool done = false;
    node->agent->refused = false;
    switch (page->order) {
    case SECOC_WELCOME:
        done = welcome(node, page);
        break;
    case SECOC_LIST:
        done = page->size == 4U;
        break;
    case SECOC_REVOKE:
        done = revoke(node, page);
        break;
    case SECOC_KEYS:
        done = take_keys(node, page);
        break;
    case SECOC_DIFFERENCES:
        report_differences(node, page);
        done = true;
        break;
    default:
        if ((page->order == (uint8_t)SECOC_STOP) && (page->size != 0U)) {
            (void)secoc_stop(node, page->body[0]);
        }
        break;
    }
    return done;
}
