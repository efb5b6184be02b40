/* What tests need to see of a C node, beyond "secoc.h". */
#include <string.h>

#include "secoc_node.h"

const size_t probe_memory_bytes = sizeof(secoc_memory);

/* Its counters and its runs, which no rejected frame may change. Returns how many bytes they are. */
size_t probe_state(const secoc_node *node, uint8_t *state)
{
    size_t size = 0U;
    for (uint32_t at = 0U; at < node->tables->stream_count; at++) {
        (void)memcpy(&state[size], node->streams[at].last, sizeof node->streams[at].last);
        size += sizeof node->streams[at].last;
    }
    for (uint32_t at = 0U; at < node->tables->domain_count; at++) {
        (void)memcpy(&state[size], node->times[at].runs, sizeof node->times[at].runs);
        size += sizeof node->times[at].runs;
    }
    for (uint32_t at = 0U; at < node->tables->static_count; at++) {
        (void)memcpy(&state[size], &node->counters[at].value, sizeof node->counters[at].value);
        size += sizeof node->counters[at].value;
    }
    return size;
}

/* The place of the timekeeper that it follows in its first domain, or -1. */
int probe_timekeeper(const secoc_node *node)
{
    const secoc_run *run = node->times[0].followed;
    return (run != NULL) ? run->now.timekeeper : -1;
}

int probe_free_rows(const secoc_node *node)
{
    return (int)node->tables->store_capacity - ((node->store[6] << 8) | node->store[7]);
}

/* As if each message had been sent and received so often in this period. */
void probe_set_counters(secoc_node *node, uint32_t counter)
{
    for (uint32_t at = 0U; at < node->tables->stream_count; at++) {
        secoc_freshness *last = &node->streams[at].last[node->times[0].sending->slot];
        last->low = (counter << 2U) | (last->low & 3U);
    }
}

/* As if everything that it has to report had happened so often. */
void probe_set_tallies(secoc_node *node, uint32_t count)
{
    for (uint32_t at = 0U; at < node->agent->reports.used; at++) {
        node->agent->reports.tallies[at].count = count;
    }
}
