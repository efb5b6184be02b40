/*
 * Read a line exactly as `candump -L` writes it: (SECONDS.FRACTION) CHANNEL ID#DATA or ID##FLAGSDATA.
 *
 * Any other line is left to Python, which reads many more forms and explains what it cannot read.
 */
#include "pump.h"

#include <stdlib.h>
#include <string.h>

#define NO_DIGIT 0xFFU
#define MOST_SECOND_DIGITS 11
#define MOST_FRACTION_DIGITS 9
#define EXACT_DOUBLES (UINT64_C(1) << 53U)

/* The line ends in a line feed, which is no digit, so no reader below runs past it. */
static uint32_t hex_digit(char letter)
{
    static const uint8_t one_more[256] = {
        ['0'] = 1,  ['1'] = 2,  ['2'] = 3,  ['3'] = 4,  ['4'] = 5,  ['5'] = 6,  ['6'] = 7,  ['7'] = 8,
        ['8'] = 9,  ['9'] = 10, ['A'] = 11, ['B'] = 12, ['C'] = 13, ['D'] = 14, ['E'] = 15, ['F'] = 16,
        ['a'] = 11, ['b'] = 12, ['c'] = 13, ['d'] = 14, ['e'] = 15, ['f'] = 16,
    };
    return (uint8_t)(one_more[(uint8_t)letter] - 1U);
}

static const char *read_decimal(const char *text, uint64_t *number)
{
    while (*text >= '0' && *text <= '9') {
        *number = 10U * *number + (uint64_t)(*text++ - '0');
    }
    return text;
}

/* Each reader returns where it has stopped, or NULL. This one gives the same double as Python's `float`. */
static const char *read_time(const char *text, double *timestamp)
{
    static const double powers[] = {1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9};
    uint64_t digits = 0;
    const char *point = read_decimal(text, &digits);
    if (point == text || point - text > MOST_SECOND_DIGITS || *point != '.') {
        return NULL;
    }
    bool exact = digits < UINT32_MAX; /* or the fraction's digits could wrap it */
    const char *end = read_decimal(point + 1, &digits);
    if (end - (point + 1) > MOST_FRACTION_DIGITS || *end != ')') {
        return NULL;
    }
    if (exact && digits < EXACT_DOUBLES) {
        *timestamp = (double)digits / powers[end - (point + 1)];
        return end + 1;
    }
    char *stop;
    *timestamp = strtod(text, &stop);
    return stop == end ? end + 1 : NULL;
}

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

/* Returns where the next line begins, or NULL. */
const char *candump_read(const char *text, const char *end, LogLine *line)
{
    const char *feed = memchr(text, '\n', (size_t)(end - text));
    if (feed == NULL || *text != '(') {
        return NULL;
    }
    text = read_time(text + 1, &line->timestamp);
    if (text == NULL || *text != ' ') {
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
