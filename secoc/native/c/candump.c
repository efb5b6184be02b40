/* Read a line exactly as `candump -L` writes it: (SECONDS.FRACTION) CHANNEL ID#DATA or ID##FLAGSDATA. */
#include "logs.h"

#include <string.h>

static const char *read_id(const char *text, uint32_t *id)
{
    const char *end = text;
    *id = 0;
    while (hex_digit(*end) != NO_DIGIT) {
        *id = (*id << 4U) | hex_digit(*end++);
    }
    if ((end - text != 3 && end - text != 8) || *id > CAN_EFF_MASK || *end != '#') {
        return NULL;
    }
    *id |= end - text == 8 ? CAN_EFF_FLAG : 0U;
    return end + 1;
}

static const char *read_frame(const char *text, Frame *frame)
{
    text = read_id(text, &frame->can_id);
    if (text == NULL) {
        return NULL;
    }
    frame->flags = 0;
    if (text[0] == '#' && hex_digit(text[1]) != NO_DIGIT) {
        frame->flags = (uint8_t)(hex_digit(text[1]) | FLAG_FD);
        text += 2;
    }
    uint32_t length = 0;
    while (length < CANFD_MAX_DLEN && hex_digit(text[0]) != NO_DIGIT && hex_digit(text[1]) != NO_DIGIT) {
        frame->data[length++] = (uint8_t)((hex_digit(text[0]) << 4U) | hex_digit(text[1]));
        text += 2;
    }
    frame->len = (uint8_t)length;
    return frame_fits(frame) ? text : NULL;
}

const char *candump_read(const char *text, const char *end, const LogForm *form, LogLine *line)
{
    (void)form;
    const char *feed = memchr(text, '\n', (size_t)(end - text));
    if (feed == NULL || *text != '(') {
        return NULL;
    }
    text = read_seconds(text + 1, &line->timestamp);
    if (text == NULL || *text++ != ')' || *text != ' ') {
        return NULL;
    }
    while (*text == ' ') { /* candump aligns the channels to the right */
        text++;
    }
    line->channel = text;
    while (*text > ' ') {
        text++;
    }
    line->channel_length = (size_t)(text - line->channel);
    text = *text == ' ' ? read_frame(text + 1, &line->frame) : NULL;
    if (text == NULL) {
        return NULL;
    }
    line->direction = 0;
    if (text[0] == ' ' && (text[1] == 'R' || text[1] == 'T')) {
        line->direction = text[1];
        text += 2;
    }
    return text == feed || (*text == '\r' && text + 1 == feed) ? feed + 1 : NULL;
}
