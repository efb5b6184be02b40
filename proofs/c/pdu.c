/* For every layout and every frame: the payload and the trailer that are found lie inside the frame. */
#include <assert.h>
#include <stdlib.h>

#include "frames.h"

secoc_layout nondet_layout(void);
uint16_t nondet_length(void);

int main(void)
{
    secoc_layout layout = nondet_layout();
    secoc_frame frame = {.length = nondet_length()};
    secoc_pdu pdu = {.layout = &layout};
    secoc_window window;
    __CPROVER_assume((layout.header_bytes <= 4U) && (layout.freshness_bits <= 64U) &&
                     (layout.mac_bits >= 1U));
    __CPROVER_assume((8U * layout.trailer_bytes) >= (layout.freshness_bits + layout.mac_bits));
    frame.data = malloc(frame.length);
    __CPROVER_assume(frame.data != NULL);
    if (secoc_pdu_split(&pdu, &frame, layout.trailer_bytes, nondet_length())) {
        assert((pdu.length >= layout.least_length) && (pdu.length <= layout.length));
        assert(__CPROVER_r_ok(pdu.payload, pdu.length) && __CPROVER_r_ok(pdu.trailer, layout.trailer_bytes));
        __CPROVER_assume(layout.freshness_bits >= 1U);
        secoc_pdu_read_freshness(&pdu, &window);
        assert(window.sent <= window.sent_mask);
    }
    return 0;
}
