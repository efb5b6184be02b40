/* Count what becomes of each frame. Links have the first rows, ends the next, and routes the rest. */
#include "pump.h"

#include <stdlib.h>
#include <string.h>

bool counts_grow(Pump *pump, uint32_t row_count)
{
    uint32_t had = pump->row_count;
    if (row_count <= had) {
        return true;
    }
    Row *rows = realloc(pump->rows, row_count * sizeof *rows);
    if (rows == NULL) {
        return false;
    }
    pump->rows = rows;
    Bucket *buckets = realloc(pump->buckets, row_count * sizeof *buckets);
    if (buckets == NULL) {
        return false;
    }
    pump->buckets = buckets;
    memset(&rows[had], 0, (row_count - had) * sizeof *rows);
    memset(&buckets[had], 0, (row_count - had) * sizeof *buckets);
    pump->row_count = row_count;
    return true;
}

/* Trouble at a link or an end is news, since Python makes events of it. */
void count(Pump *pump, uint32_t row, Outcome outcome)
{
    pump->rows[row][outcome]++;
    if (outcome > UNVERIFIED && row < pump->link_count + pump->end_count) {
        pump->backlog.news = true;
    }
}

void count_fate(Pump *pump, Account account, Outcome outcome, double latency_s)
{
    pump->last_outcome = outcome;
    if (account.sender != NONE) {
        count(pump, account.sender, account.plain && outcome == CARRIED ? UNVERIFIED : outcome);
    }
    if (account.route == NONE) {
        return;
    }
    if (outcome != CARRIED) {
        count(pump, account.route, outcome);
        return;
    }
    uint32_t bucket = 0;
    while (bucket < LATENCY_BUCKETS - 1U && latency_s > pump->table.latency_limits[bucket]) {
        bucket++;
    }
    pump->rows[account.route][FIRST_BUCKET + bucket]++;
    pump->rows[account.route][LATENCY_NS] += latency_s > 0 ? (uint64_t)(1e9 * latency_s + 0.5) : 0U;
}
