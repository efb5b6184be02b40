/* Do what an authentic page of the key service says, and write the body of the reply. */
#include "node.h"

#define HEAD_BYTES 16U
#define ITEM_BYTES 18U /* subject | agreement | key id | key id */
#define ITEM_IDS 10U
#define DIGEST_BYTES 8U
#define REASON_REVOKED 2U
#define REASON_SUPERSEDED 3U

/* How far a list of the inventory has got, in the tables' subjects and in the store's rows. */
typedef struct {
    uint32_t subject;
    uint32_t row;
} cursor;

/* The inventory has every subject that the tables name or the store holds, in order. */
static bool next_item(const secoc_node *node, cursor *at, uint8_t *item)
{
    const secoc_subject *subject = &node->tables->subjects[at->subject];
    const uint8_t *row = &node->store[at->row * SECOC_ROW_BYTES];
    bool named = at->subject < node->tables->subject_count;
    bool held = at->row < secoc_store_rows(node->store);
    if (named && held) {
        int32_t order = secoc_subject_order(subject->code, row);
        named = order <= 0;
        held = order >= 0;
    }
    secoc_wipe(item, ITEM_BYTES);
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

/* Returns the size of the reply's body. It changes nothing, so a repeated page gets the same again. */
uint32_t secoc_answer_page(secoc_node *node, const secoc_page *page, uint8_t *answer)
{
    cursor at = {0U, SECOC_FIRST_KEY_ROW};
    uint32_t size = 0U;
    if (page->order == (uint8_t)SECOC_WELCOME) {
        secoc_mac_begin(&node->crypto, SECOC_KEY_SESSION, node->agent->join_key);
        secoc_mac_add_number(&node->crypto, 1U, 0U);
        while (next_item(node, &at, answer)) {
            secoc_mac_add(&node->crypto, answer, ITEM_BYTES);
        }
        size = DIGEST_BYTES;
        secoc_copy(answer, secoc_mac_end(&node->crypto), size);
    }
    if (page->order == (uint8_t)SECOC_LIST) {
        uint32_t skip = secoc_read(page->body, secoc_min(page->size, 4U));
        while ((size < SECOC_REPLY_ROOM) && next_item(node, &at, &answer[size])) {
            size += (skip == 0U) ? ITEM_BYTES : 0U;
            skip = secoc_less(skip, 1U);
        }
    }
    return size;
}

static void drop_all_runs(secoc_node *node)
{
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        secoc_drop_runs(&node->times[at]);
    }
    secoc_forget_keys(node);
}

/* Once it is authentically revoked or superseded, it stays stopped. Returns whether that is the reason. */
bool secoc_stop(secoc_node *node, uint8_t reason)
{
    if ((reason != REASON_REVOKED) && (reason != REASON_SUPERSEDED)) {
        return false;
    }
    if (reason == REASON_REVOKED) { /* so that it does not start alone again */
        secoc_change erase_all = {NULL, NULL, NULL, 0U, node->store, 0U};
        (void)secoc_store_change(node, &erase_all);
    }
    node->stopped = true;
    node->barred = true;
    drop_all_runs(node);
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        node->times[at].holding = false;
        node->times[at].awake = false;
    }
    secoc_wipe(node->agent, sizeof *node->agent);
    secoc_report(node, (reason == REASON_REVOKED) ? SECOC_EVENT_REVOKED : SECOC_EVENT_SUPERSEDED, 0U);
    return true;
}

/* wrapped storage key | revocations | head */
static bool welcome(secoc_node *node, const secoc_page *page)
{
    if ((page->size != (SECOC_WRAPPED_BYTES + SECOC_CHAIN_BYTES)) ||
        !secoc_equal(&page->body[SECOC_WRAPPED_BYTES], &node->store[SECOC_SEAL_CHAIN], SECOC_CHAIN_BYTES)) {
        return false;
    }
    if (secoc_equal(page->body, &node->store[SECOC_SEAL_STORAGE_KEY], SECOC_WRAPPED_BYTES)) {
        return true;
    }
    /* Every key goes with the old storage key, since it was wrapped under that. */
    secoc_change change = {page->body, NULL, NULL, 0U, page->body, 0U};
    drop_all_runs(node);
    return secoc_store_change(node, &change);
}

/* A revoked ECU had no say in the time of a bus whose sync key stays. */
static void drop_exposed_runs(secoc_node *node)
{
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        if (secoc_store_key(node, node->times[at].domain->sync_subject, 0U) == NULL) {
            secoc_drop_runs(&node->times[at]);
        }
    }
    secoc_forget_keys(node);
}

/* the node's head | new revocations | new head | the id of each key to keep */
static bool revoke(secoc_node *node, const secoc_page *page)
{
    const uint8_t *chain = &node->store[SECOC_SEAL_CHAIN];
    uint32_t ids_at = HEAD_BYTES + SECOC_CHAIN_BYTES;
    if ((page->size < ids_at) || ((page->size % SECOC_KEY_ID_BYTES) != 0U) ||
        !secoc_equal(page->body, &chain[4], HEAD_BYTES) ||
        (secoc_read(&page->body[HEAD_BYTES], 4U) <= secoc_read(chain, 4U))) {
        return false;
    }
    secoc_change change = {NULL, &page->body[HEAD_BYTES], NULL, 0U, &page->body[ids_at], page->size - ids_at};
    node->barred = !secoc_store_change(node, &change);
    drop_exposed_runs(node);
    return !node->barred;
}

static bool take_keys(secoc_node *node, const secoc_page *page)
{
    secoc_change change = {NULL, NULL, page->body, page->size, NULL, 0U};
    if (!secoc_entries_are_sound(page->body, page->size)) {
        return false;
    }
    node->agent->refused =
        !secoc_store_change(node, &change); /* it still replies, so that no revocation waits */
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
