/* For every frame in every sound state: ISO-TP stays inside its frame and its buffer, and the state is sound.
 */
#include <assert.h>
#include <stdlib.h>

#include "node.h"

#define CAPACITY 80U

secoc_transfer nondet_transfer(void);
uint8_t nondet_length(void);

void secoc_report(secoc_node *node, secoc_event event, uint32_t subject)
{
}

void secoc_reject(secoc_node *node, const secoc_message *message, secoc_event event)
{
}

bool secoc_send_segment(secoc_node *node, const secoc_channel *ends, uint32_t id, uint32_t used)
{
    return true;
}

static bool is_sound(const secoc_transfer *transfer)
{
    bool early_fits =
        (transfer->early_bytes == 0U) ||
        ((transfer->done + transfer->frame_bytes - 1U + transfer->early_bytes) <= transfer->length);
    return (transfer->state != SECOC_ARRIVING) ||
           ((transfer->done < transfer->length) && (transfer->length <= CAPACITY) &&
            (transfer->frame_bytes >= SECOC_CLASSIC_BYTES) && early_fits);
}

int main(void)
{
    static const secoc_channel channel = {
        .capacity = CAPACITY, .message = SECOC_NO_INDEX, .flow_control = true};
    static const secoc_tables tables = {.channels = &channel};
    uint8_t buffer[CAPACITY];
    secoc_transfer transfer = nondet_transfer();
    secoc_node node = {.tables = &tables, .transfers = &transfer, .buffers = buffer};
    secoc_frame frame = {.length = nondet_length()};
    frame.data = malloc(frame.length);
    __CPROVER_assume((frame.data != NULL) && (frame.length <= SECOC_FD_BYTES) && is_sound(&transfer));
    if (secoc_segments_feed(&node, 0U, &frame)) {
        assert((transfer.length >= 1U) && (transfer.length <= CAPACITY) &&
               (transfer.done == transfer.length));
    }
    assert(is_sound(&transfer));
    return 0;
}
