/*
 * The secured PDU, bit for bit. It keeps no state.
 *
 * PDU       = [length header] | payload | low bits of freshness | high bits of MAC | [link]
 * MAC input = data id | [J1939 destination] | secured area of the payload | full freshness
 */
#include "frames.h"

#define SEARCHED_WRAPS 4U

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

static void write_word(uint8_t *bytes, uint32_t word)
{
    bytes[0] = (uint8_t)(word >> 24U);
    bytes[1] = (uint8_t)(word >> 16U);
    bytes[2] = (uint8_t)(word >> 8U);
    bytes[3] = (uint8_t)word;
}

/* Write the low bits of the freshness and the high bits of the MAC. The last byte keeps its spare bits. */
static void write_truncated(const secoc_layout *layout, const uint8_t *freshness, const uint8_t *mac,
                            uint8_t *trailer)
{
    uint32_t odd_bits = layout->freshness_bits % 8U;
    uint32_t sent_bytes = layout->freshness_bits / 8U;
    uint32_t bits = (uint32_t)layout->freshness_bits + layout->mac_bits;
    uint32_t last = (bits - 1U) / 8U;
    uint32_t spare = 0x7FU >> ((bits - 1U) % 8U);
    uint32_t kept = trailer[last] & spare;
    uint32_t pending = (odd_bits != 0U) ? freshness[(FRESHNESS_BYTES - 1U) - sent_bytes] : 0U;
    uint32_t at = 0U;
    while (at < sent_bytes) {
        pending = (pending << 8U) | freshness[(FRESHNESS_BYTES - sent_bytes) + at];
        trailer[at] = (uint8_t)(pending >> odd_bits);
        at++;
    }
    while (at <= last) {
        pending = (pending << 8U) | mac[(at - sent_bytes) % SECOC_BLOCK_BYTES];
        trailer[at] = (uint8_t)(pending >> odd_bits);
        at++;
    }
    trailer[last] = (uint8_t)((trailer[last] & ~spare) | kept);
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
    write_word(full, freshness->period);
    write_word(&full[4], freshness->low);
    secoc_mac_add(crypto, before, layout->addressed ? 3U : 2U);
    secoc_mac_add(crypto, &pdu->payload[layout->area_offset], area);
    secoc_mac_add(crypto, full, FRESHNESS_BYTES);
    write_truncated(layout, full, secoc_mac_end(crypto), trailer);
    if (layout->link_bits != 0U) {
        secoc_copy_bits(trailer, (uint32_t)layout->freshness_bits + layout->mac_bits, pdu->payload,
                        layout->link_position, layout->link_bits);
    }
}

/* Whether a companion's message link fits the payload. With no link, every payload fits. */
bool secoc_pdu_linked(const secoc_pdu *pdu)
{
    const secoc_layout *layout = pdu->layout;
    uint8_t fitting[SECOC_TRAILER_BYTES];
    secoc_copy(fitting, pdu->trailer, layout->trailer_bytes);
    secoc_copy_bits(fitting, (uint32_t)layout->freshness_bits + layout->mac_bits, pdu->payload,
                    layout->link_position, layout->link_bits);
    return secoc_equal(fitting, pdu->trailer, layout->trailer_bytes);
}

/* Whether the trailer is right for this key and this freshness value. */
bool secoc_pdu_opens(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                     const secoc_freshness *freshness)
{
    uint8_t expected[SECOC_TRAILER_BYTES] = {0U};
    uint32_t size = pdu->layout->trailer_bytes;
    expected[size - 1U] = pdu->trailer[size - 1U]; /* for its spare bits */
    secoc_mac_begin_with(crypto, key);
    secoc_pdu_seal(pdu, crypto, freshness, expected);
    return secoc_equal(expected, pdu->trailer, size) && !crypto->failed;
}

/* Find a value that has outrun the bits sent, as after lost frames. A forger has more chances here. */
bool secoc_pdu_search(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                      const secoc_window *window, secoc_freshness *value)
{
    secoc_freshness nearest[SECOC_CANDIDATES];
    uint32_t count = secoc_freshness_candidates(window, nearest);
    for (uint32_t at = 0U; at < count; at++) {
        *value = nearest[at];
        for (uint32_t wraps = 0U; (wraps < SEARCHED_WRAPS) && (value->low < ~window->sent_mask); wraps++) {
            value->low += window->sent_mask + 1U;
            if (secoc_pdu_opens(pdu, crypto, key, value)) {
                return true;
            }
        }
    }
    return false;
}
