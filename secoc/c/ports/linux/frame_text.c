#include "frame_text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define HEX_DIGITS "0123456789abcdefABCDEF"
#define MAX_STANDARD_ID 0x7FFU
#define MAX_EXTENDED_ID 0x1FFFFFFFU

static uint8_t digit_value(char digit)
{
    const char text[] = {digit, '\0'};
    return (uint8_t)strtoul(text, NULL, 16);
}

static bool is_digit(char character)
{
    return isxdigit((unsigned char)character) != 0;
}

static const char *parse_data(const char *text, secoc_frame *frame, uint8_t *data)
{
    const char *at = text;
    while (*at != '\0') {
        if ((*at == '.') || (*at == ' ')) {
            at++;
        } else if (!is_digit(at[0]) || !is_digit(at[1])) {
            return "the data must be hex, in whole bytes";
        } else if (frame->length == FRAME_TEXT_MAX_BYTES) {
            return "the data is longer than the limit of 65,535 bytes";
        } else {
            data[frame->length] = (uint8_t)((digit_value(at[0]) << 4U) | digit_value(at[1]));
            frame->length++;
            at = &at[2];
        }
    }
    return NULL;
}

const char *frame_text_parse(const char *text, secoc_frame *frame, uint8_t *data)
{
    size_t digits = strspn(text, HEX_DIGITS);
    if (((digits != 3U) && (digits != 8U)) || (text[digits] != '#')) {
        return "a frame is ID#DATA or ID##FLAGSDATA, with 3 or 8 hex digits of id";
    }
    uint32_t id = (uint32_t)strtoul(text, NULL, 16);
    if (id > ((digits == 3U) ? MAX_STANDARD_ID : MAX_EXTENDED_ID)) {
        return "an id of 3 digits has 11 bits, and one of 8 digits has 29";
    }
    const char *rest = &text[digits + 1U];
    *frame = (secoc_frame){.data = data, .id = (digits == 8U) ? (id | SECOC_EXTENDED) : id};
    if ((toupper((unsigned char)rest[0]) == 'R') && (strspn(&rest[1], "012345678") == strlen(&rest[1])) &&
        (strlen(rest) <= 2U)) {
        frame->id |= SECOC_REMOTE;
        frame->length = digit_value(rest[1]);
        (void)memset(data, 0, frame->length);
        return NULL;
    }
    if ((rest[0] == '#') && is_digit(rest[1])) {
        frame->flags = (uint8_t)(digit_value(rest[1]) | SECOC_FD);
        rest = &rest[2];
    }
    return parse_data(rest, frame, data);
}

void frame_text_print(const char *channel, const secoc_frame *frame)
{
    struct timespec now = {0};
    (void)clock_gettime(CLOCK_REALTIME, &now);
    (void)printf("(%010lld.%06ld) %s %0*X#", (long long)now.tv_sec, now.tv_nsec / 1000L, channel,
                 ((frame->id & SECOC_EXTENDED) != 0U) ? 8 : 3, frame->id & MAX_EXTENDED_ID);
    if ((frame->id & SECOC_REMOTE) != 0U) {
        (void)printf("R%.0u\n", frame->length);
        return;
    }
    if ((frame->flags & SECOC_FD) != 0U) {
        (void)printf("#%X", frame->flags & ~SECOC_FD);
    }
    for (uint32_t at = 0U; at < frame->length; at++) {
        (void)printf("%02X", frame->data[at]);
    }
    (void)putchar('\n');
}
