/*
 * The secured PDU, bit for bit. It keeps no state.
 *
 * PDU       = [length header] | payload | low bits of freshness | high bits of MAC | [link]
 * MAC input = data id | [J1939 destination] | secured area of the payload | full freshness
 */
#include "frames.h"

#define FRESHNESS_BYTES 8U

/*
 * Find the payload and the trailer, counted from the front, since CAN FD pads at the back. `frame_bytes` is
 * the frame's length where the DBC makes it longer than the PDU.
 */
bool secoc_pdu_split(secoc_pdu *pdu, const secoc_frame *frame, uint32_t trailer_bytes, uint32_t frame_bytes)
{
    const secoc_layout *layout = pdu->layout;
    uint32_t start = layout->header_bytes;
    uint32_t length = layout->length;
    if (frame->length < (start + trailer_bytes)) {
        return false;
    }
    if (start != 0U) {
        length = secoc_read(frame->data, start);
    } else if (layout->dynamic) {
        length = frame->length - trailer_bytes;
    } else {
        /* Its length is fixed. */
    }
    if ((length < layout->least_length) || (length > layout->length)) {
        return false;
    }
    uint32_t whole = secoc_max(start + length + trailer_bytes, frame_bytes);
    if ((frame->length != whole) && (frame->length != secoc_padded(whole))) {
        return false;
    }
    pdu->payload = &frame->data[start];
    pdu->trailer = &frame->data[start + length];
    pdu->length = length;
    pdu->id = frame->id;
    return true;
}

/* Only the low 32 bits are read here. Any above them are compared with the rest of the trailer. */
void secoc_pdu_read_freshness(const secoc_pdu *pdu, secoc_window *window)
{
    uint32_t bits = pdu->layout->freshness_bits;
    uint32_t sent = secoc_read(pdu->trailer, bits / 8U);
    uint32_t odd_bits = bits % 8U;
    sent = (sent << odd_bits) | ((uint32_t)pdu->trailer[bits / 8U] >> (8U - odd_bits));
    window->sent = sent;
    window->sent_mask = UINT32_MAX >> secoc_less(32U, bits);
}

/* Write the trailer, under the key with which a MAC has just been begun. Its spare bits are left alone. */
void secoc_pdu_seal(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_freshness *freshness,
                    uint8_t *trailer)
{
    const secoc_layout *layout = pdu->layout;
    uint8_t before[3] = {(uint8_t)(layout->data_id >> 8U), (uint8_t)layout->data_id,
                         (uint8_t)(pdu->id >> 8U)};
    uint8_t full[FRESHNESS_BYTES];
    uint32_t area =
        (layout->area_length != SECOC_TO_THE_END) ? layout->area_length : (pdu->length - layout->area_offset);
    uint32_t sent_bits = layout->freshness_bits;
    secoc_write(full, 4U, freshness->period);
    secoc_write(&full[4], 4U, freshness->low);
    secoc_mac_add(crypto, before, layout->addressed ? 3U : 2U);
    secoc_mac_add(crypto, &pdu->payload[layout->area_offset], area);
    secoc_mac_add(crypto, full, FRESHNESS_BYTES);
    secoc_copy_bits(trailer, 0U, full, (8U * FRESHNESS_BYTES) - sent_bits, sent_bits);
    secoc_copy_bits(trailer, sent_bits, secoc_mac_end(crypto), 0U, layout->mac_bits);
    if (layout->link_bits != 0U) {
        secoc_copy_bits(trailer, sent_bits + layout->mac_bits, pdu->payload, layout->link_position,
                        layout->link_bits);
    }
}

/* Whether the trailer is right for this key and this freshness value. */
bool secoc_pdu_opens(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                     const secoc_freshness *freshness)
{
    uint8_t expected[SECOC_TRAILER_BYTES];
    uint32_t size = pdu->layout->trailer_bytes;
    secoc_copy(expected, pdu->trailer, size);
    secoc_mac_begin_with(crypto, key);
    secoc_pdu_seal(pdu, crypto, freshness, expected);
    return secoc_equal(expected, pdu->trailer, size) && !crypto->failed;
}
