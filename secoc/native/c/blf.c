/* Read a data frame's object in an unpacked block of Vector's BLF. python-can is the reference. */
#include "logs.h"

#include <string.h>

#define MOST_PADDING 4
#define LONGEST_OBJECT 1000U
#define LEAST_HEAD_BYTES 32U
#define TEN_MICROSECONDS 1U
#define REQUEST 2U
#define EXTENDED_BIT 0x80000000U

enum {
    CAN_MESSAGE = 1,
    CAN_MESSAGE2 = 86,
    CAN_FD_MESSAGE = 100,
    CAN_FD_MESSAGE_64 = 101
};

/* What the bodies of those say, each in its own place. */
typedef struct {
    uint32_t channel;
    uint32_t length;
    uint32_t data_at;
    uint32_t data_until;
    uint32_t way;
    uint32_t fd_bits; /* from the lowest: FD, switched and passive */
    bool is_sent;
    bool is_remote;
} Body;

static uint64_t little(const uint8_t *bytes, uint32_t count)
{
    uint64_t number = 0;
    while (count != 0) {
        number = (number << 8U) | bytes[--count];
    }
    return number;
}

static bool read_body(Body *body, uint64_t kind, const uint8_t *bytes, uint32_t size, uint32_t head_bytes)
{
    bool is_classic = kind == CAN_MESSAGE || kind == CAN_MESSAGE2;
    if ((is_classic && size >= 16U) || (kind == CAN_FD_MESSAGE && size >= 84U)) {
        *body = (Body){.channel = (uint32_t)little(bytes, 2),
                       .length = is_classic ? secoc_min(bytes[3], CAN_MAX_DLEN) : bytes[14],
                       .data_at = is_classic ? 8U : 20U,
                       .data_until = size,
                       .way = bytes[2],
                       .fd_bits = is_classic ? 0U : bytes[13],
                       .is_sent = (bytes[2] & 0x01U) != 0,
                       .is_remote = (bytes[2] & 0x80U) != 0};
        return true;
    }
    if (kind == CAN_FD_MESSAGE_64 && size >= 40U) {
        *body =
            (Body){.channel = bytes[0],
                   .length = bytes[2],
                   .data_at = 40U,
                   .data_until = bytes[35] != 0 ? secoc_min(secoc_less(bytes[35], head_bytes), size) : size,
                   .way = bytes[34],
                   .fd_bits = bytes[13] >> 4U,
                   .is_sent = bytes[34] != 0,
                   .is_remote = (bytes[12] & 0x10U) != 0};
        return true;
    }
    return false;
}

static bool read_frame(Frame *frame, const Body *body, const uint8_t *bytes)
{
    uint32_t id = (uint32_t)little(&bytes[4], 4);
    bool is_data = !body->is_remote && (body->way & 0x0FU) != REQUEST;
    if (!is_data || body->length > CANFD_MAX_DLEN || body->data_at + body->length > body->data_until) {
        return false;
    }
    frame->can_id = (id & CAN_EFF_MASK) | ((id & EXTENDED_BIT) != 0 ? CAN_EFF_FLAG : 0U);
    frame->flags = (uint8_t)((body->fd_bits & 1U) != 0 ? FLAG_FD | ((body->fd_bits >> 1U) & 3U) : 0U);
    frame->len = (uint8_t)body->length;
    memcpy(frame->data, &bytes[body->data_at], body->length);
    return frame_fits(frame);
}

const char *blf_read(const char *text, const char *end, const LogForm *form, LogLine *line)
{
    for (int skipped = 0; skipped < MOST_PADDING && text != end && *text == 0; skipped++) {
        text++;
    }
    const uint8_t *object = (const uint8_t *)text;
    if ((size_t)(end - text) < LEAST_HEAD_BYTES || memcmp(text, "LOBJ", 4) != 0) {
        return NULL;
    }
    uint32_t head_bytes = (uint32_t)little(&object[4], 2), size = (uint32_t)little(&object[8], 4);
    uint64_t version = little(&object[6], 2);
    bool is_usual = (version == 1U && head_bytes == LEAST_HEAD_BYTES) || (version == 2U && head_bytes == 40U);
    if (!is_usual || size < head_bytes || size > LONGEST_OBJECT || size > (size_t)(end - text)) {
        return NULL;
    }
    Body body;
    if (!read_body(&body, little(&object[12], 4), &object[head_bytes], size - head_bytes, head_bytes) ||
        !read_frame(&line->frame, &body, &object[head_bytes]) || !set_channel(line, body.channel)) {
        return NULL;
    }
    line->direction = body.is_sent ? 'T' : 0;
    double ticks = (double)(int64_t)little(&object[24], 8);
    return set_offset(line, form, ticks / (little(&object[16], 4) == TEN_MICROSECONDS ? 1e5 : 1e9))
               ? text + size
               : NULL;
}
