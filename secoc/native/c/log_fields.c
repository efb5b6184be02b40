/* Numbers, times and channels, as the formats of logs write them. */
#include "logs.h"

#include <stdlib.h>
#include <string.h>

#define MOST_SECOND_DIGITS 11
#define MOST_FRACTION_DIGITS 9
#define LATEST_S 1e10
#define MOST_CHANNELS 100U
#define EXACT_DOUBLES (UINT64_C(1) << 53U)

uint32_t hex_digit(char letter)
{
    static const uint8_t one_more[256] = {
        ['0'] = 1,  ['1'] = 2,  ['2'] = 3,  ['3'] = 4,  ['4'] = 5,  ['5'] = 6,  ['6'] = 7,  ['7'] = 8,
        ['8'] = 9,  ['9'] = 10, ['A'] = 11, ['B'] = 12, ['C'] = 13, ['D'] = 14, ['E'] = 15, ['F'] = 16,
        ['a'] = 11, ['b'] = 12, ['c'] = 13, ['d'] = 14, ['e'] = 15, ['f'] = 16,
    };
    return (uint8_t)(one_more[(uint8_t)letter] - 1U);
}

const char *read_decimal(const char *text, uint64_t *number)
{
    while (*text >= '0' && *text <= '9') {
        *number = 10U * *number + (uint64_t)(*text++ - '0');
    }
    return text;
}

/* Each reader returns where it has stopped, or NULL. This one gives the same double as Python's `float`. */
const char *read_seconds(const char *text, double *seconds)
{
    static const double powers[] = {1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9};
    uint64_t digits = 0;
    const char *point = read_decimal(text, &digits);
    if (point == text || point - text > MOST_SECOND_DIGITS || *point != '.') {
        return NULL;
    }
    bool exact = digits < UINT32_MAX; /* or the fraction's digits could wrap it */
    const char *end = read_decimal(point + 1, &digits);
    if (end - (point + 1) > MOST_FRACTION_DIGITS) {
        return NULL;
    }
    if (exact && digits < EXACT_DOUBLES) {
        *seconds = (double)digits / powers[end - (point + 1)];
        return end;
    }
    char *stop;
    *seconds = strtod(text, &stop);
    return stop == end ? end : NULL;
}

/* To the microsecond, as `records.to_microseconds` rounds. */
bool set_offset(LogLine *line, const LogForm *form, double offset_s)
{
    double seconds = form->began_s + offset_s;
    if (!(seconds >= 0 && seconds < LATEST_S)) {
        return false;
    }
    volatile double microseconds = seconds * 1e6; /* or the compiler may round only once */
    line->timestamp = (double)(int64_t)(microseconds + 0.5) / 1e6;
    return true;
}

/* Vector's channel 1 is can0. */
bool set_channel(LogLine *line, uint64_t number)
{
    if (number == 0 || number > MOST_CHANNELS) {
        return false;
    }
    size_t length = strlen("can");
    memcpy(line->numbered, "can", length);
    if (--number >= 10U) {
        line->numbered[length++] = (char)('0' + number / 10U);
    }
    line->numbered[length++] = (char)('0' + number % 10U);
    line->channel = line->numbered;
    line->channel_length = length;
    return true;
}
