#include "serial_can.h"

#include <string.h>

#include "board.h"

#define ID_BYTES 4U
#define TEXT_ID 0xFFFFFFFFU

static void put_head(uint32_t id, size_t length)
{
    board_put((char)(ID_BYTES + length));
    for (uint32_t shift = 8U * ID_BYTES; shift > 0U; shift -= 8U) {
        board_put((char)(id >> (shift - 8U)));
    }
}

static void put_bytes(const void *bytes, size_t length)
{
    for (size_t at = 0U; at < length; at++) {
        board_put(((const char *)bytes)[at]);
    }
}

static uint8_t next_byte(void)
{
    char character;
    while (!board_get(&character)) {
    }
    return (uint8_t)character;
}

bool serial_can_write(void *context, const secoc_frame *frame)
{
    (void)context;
    put_head(frame->id, frame->length);
    put_bytes(frame->data, frame->length);
    return true;
}

bool serial_can_read(secoc_frame *frame)
{
    static uint8_t data[UINT8_MAX];
    char length;
    if (!board_get(&length)) {
        return false;
    }
    *frame = (secoc_frame){.data = data, .length = (uint8_t)((uint8_t)length - ID_BYTES)};
    for (uint32_t at = 0U; at < ID_BYTES; at++) {
        frame->id = (frame->id << 8U) | next_byte();
    }
    for (uint32_t at = 0U; at < frame->length; at++) {
        data[at] = next_byte();
    }
    return true;
}

void serial_can_print(const char *what, const char *about)
{
    put_head(TEXT_ID, strlen(what) + strlen(about));
    put_bytes(what, strlen(what));
    put_bytes(about, strlen(about));
}
