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

/* The low 32 bits of the freshness that is sent. Any above them are compared with the rest of the trailer. */
uint32_t secoc_sent_bits(const secoc_pdu *pdu)
{
    uint32_t bits = pdu->layout->freshness_bits;
    uint32_t odd_bits = bits % 8U;
    return (secoc_read(pdu->trailer, bits / 8U) << odd_bits) |
           ((uint32_t)pdu->trailer[bits / 8U] >> (8U - odd_bits));
}

uint32_t secoc_sent_mask(const secoc_layout *layout)
{
    return (layout->freshness_bits < 32U) ? ~(UINT32_MAX << layout->freshness_bits) : UINT32_MAX;
}

void secoc_pdu_read_freshness(const secoc_pdu *pdu, secoc_window *window)
{
    window->sent = secoc_sent_bits(pdu);
    window->sent_mask = secoc_sent_mask(pdu->layout);
}

/* Returns the size of the MAC input, which it writes. */
static uint32_t write_input(const secoc_pdu *pdu, const secoc_freshness *freshness, uint8_t *input)
{
    const secoc_layout *layout = pdu->layout;
    const uint8_t *area = pdu->payload;
    uint32_t area_bytes = pdu->length;
    uint32_t size = (SECOC_WITH_J1939 && layout->addressed) ? 3U : 2U;
    secoc_freshness aligned = *freshness;
    secoc_store_big(input, (pdu->data_id << 16U) | (SECOC_WITH_J1939 ? (pdu->id & 0xFF00U) : 0U));
    if (SECOC_WITH_RARE_LAYOUTS) {
        area = &area[layout->area_offset];
        area_bytes = secoc_min(layout->area_length, area_bytes - layout->area_offset);
    }
    secoc_copy(&input[size], area, area_bytes);
    size += area_bytes;
    if (SECOC_WITH_STATIC) {
        uint64_t value = (((uint64_t)aligned.period << 32U) | aligned.low)
                         << ((64U - layout->full_bits) % 64U);
        aligned.period = (uint32_t)(value >> 32U);
        aligned.low = (uint32_t)value;
    }
    secoc_store_big(&input[size], aligned.period);
    secoc_store_big(&input[size + 4U], aligned.low);
    return size + (SECOC_WITH_STATIC ? ((layout->full_bits + 7U) / 8U) : FRESHNESS_BYTES);
}

/*
 * The low bits of the freshness and the high bits of the MAC, with more of the MAC behind them. The freshness
 * is written just before the MAC, so that with whole bytes nothing has to move.
 */
static uint8_t *make_trailer(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                             const secoc_freshness *freshness)
{
    uint32_t size = write_input(pdu, freshness, (uint8_t *)&crypto->input[SECOC_INPUT_START]);
    uint8_t *full = &secoc_cmac(crypto, key, size)[-(int32_t)FRESHNESS_BYTES];
    uint32_t unsent = (8U * FRESHNESS_BYTES) - pdu->layout->freshness_bits;
    uint8_t *trailer = &full[unsent / 8U];
    uint32_t shift = unsent % 8U;
    secoc_store_big(full, freshness->period);
    secoc_store_big(&full[4], freshness->low);
    if (SECOC_WITH_ODD_BITS && (shift != 0U)) {
        uint32_t bits = (uint32_t)pdu->layout->freshness_bits + pdu->layout->mac_bits;
        for (uint32_t at = 0U; (8U * at) < bits; at += 4U) {
            uint32_t next = (uint32_t)trailer[at + 4U] >> (8U - shift);
            secoc_store_big(&trailer[at], (secoc_load_big(&trailer[at]) << shift) | next);
        }
    }
    return trailer;
}

/* Of the bytes that hold the freshness and the MAC. A link may follow. */
SECOC_QUICK uint32_t tag_bytes(const secoc_layout *layout)
{
    return SECOC_WITH_RARE_LAYOUTS ? (((uint32_t)layout->freshness_bits + layout->mac_bits + 7U) / 8U)
                                   : layout->trailer_bytes;
}

/* The bits of the last of those bytes that are past the MAC. */
SECOC_QUICK uint32_t spare_bits(const secoc_layout *layout)
{
    return 0x7FU >> (((uint32_t)layout->freshness_bits + layout->mac_bits + 7U) % 8U);
}

/* Write the whole trailer. Its spare bits are zeros. */
void secoc_pdu_seal(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                    const secoc_freshness *freshness, uint8_t *trailer)
{
    const secoc_layout *layout = pdu->layout;
    uint32_t size = tag_bytes(layout);
    secoc_copy(trailer, make_trailer(pdu, crypto, key, freshness), size);
    if (SECOC_WITH_RARE_LAYOUTS) {
        trailer[size - 1U] &= (uint8_t)~spare_bits(layout);
    }
    if (SECOC_WITH_RARE_LAYOUTS && (layout->link_bits != 0U)) {
        secoc_wipe(&trailer[size], layout->trailer_bytes - size);
        secoc_copy_bits(trailer, (uint32_t)layout->freshness_bits + layout->mac_bits, pdu->payload,
                        layout->link_position, layout->link_bits);
    }
}

static uint32_t bit_of(const uint8_t *bytes, uint32_t bit)
{
    return ((uint32_t)bytes[bit / 8U] >> (7U - (bit % 8U))) & 1U;
}

/* Whether a companion's message link fits the payload. With no link, every payload fits. */
bool secoc_pdu_linked(const secoc_pdu *pdu)
{
    const secoc_layout *layout = pdu->layout;
    uint32_t start = (uint32_t)layout->freshness_bits + layout->mac_bits;
    for (uint32_t at = 0U; SECOC_WITH_RARE_LAYOUTS && (at < layout->link_bits); at++) {
        if (bit_of(pdu->trailer, start + at) != bit_of(pdu->payload, layout->link_position + at)) {
            return false;
        }
    }
    return true;
}

/* Whether the trailer is right for this key and this freshness value. */
bool secoc_pdu_opens(const secoc_pdu *pdu, secoc_crypto *crypto, const secoc_key *key,
                     const secoc_freshness *freshness)
{
    uint8_t *expected = make_trailer(pdu, crypto, key, freshness);
    uint32_t size = tag_bytes(pdu->layout);
    if (SECOC_WITH_RARE_LAYOUTS) {
        uint32_t spare = spare_bits(pdu->layout);
        expected[size - 1U] = (uint8_t)((expected[size - 1U] & ~spare) | (pdu->trailer[size - 1U] & spare));
    }
    bool is_linked = !SECOC_WITH_RARE_LAYOUTS || secoc_pdu_linked(pdu);
    return secoc_equal(expected, pdu->trailer, size) && is_linked && !crypto->failed;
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
