/*
 * libFuzzer's target: the input is a program of frames, calls, key messages, faults and damage to the store.
 *
 * Its AES encrypts everything to zeros and unwraps anything, so a tag of zeros is always right. That takes
 * the fuzzer past every MAC.
 */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frame_text.h"
#include "secoc_node.h"
#include "storage.h"
#include "store.h" /* `flashed`, the first bank */

#define BANK_BYTES 2048U

enum {
    FRAME,
    ANY_ID,
    SEND,
    SEND_FRAME,
    KEY_MESSAGE,
    WAIT,
    ORDER,
    FAULT,
    DAMAGE,
    TEXT,
    OPERATIONS
};

static secoc_memory memory;
static uint8_t banks[4][BANK_BYTES];
static const uint8_t *input, *input_end;
static uint32_t clock_ms, calls_to_fault;
static unsigned long events[SECOC_EVENTS];
static bool decrypts;

static bool works(void)
{
    return (calls_to_fault == 0U) || (--calls_to_fault != 0U);
}

static bool use_key(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    uint8_t copy[SECOC_BLOCK_BYTES];
    if (value != NULL) {
        memcpy(copy, value, sizeof copy);
    }
    decrypts = decrypt;
    return works();
}

static bool cipher(void *context, uint8_t *block)
{
    memset(block, decrypts ? 0xA6 : 0, SECOC_BLOCK_BYTES);
    return works();
}

static uint32_t now_ms(void *context)
{
    return clock_ms;
}

static void deliver(void *context, uint32_t message, const secoc_frame *frame)
{
    static uint8_t copy[UINT16_MAX];
    assert((message < SECOC_MESSAGES) && (frame->bus < SECOC_BUSES));
    memcpy(copy, frame->data, frame->length);
}

static bool transmit(void *context, const secoc_frame *frame)
{
    assert((frame->length <= 64U) && (frame->length == secoc_padded(frame->length)));
    deliver(context, 0U, frame);
    return works();
}

static bool erase(void *context, uint32_t bank)
{
    memset(banks[bank], 0xFF, BANK_BYTES);
    return works();
}

static bool write_row(void *context, uint32_t bank, uint32_t offset, const uint8_t *row)
{
    assert(((bank > 1U) || (bank == memory.node.saving.banks.spare)) && (offset < BANK_BYTES));
    memcpy(&banks[bank][offset], row, SECOC_ROW_BYTES);
    return works();
}

static bool read_row(void *context, uint32_t bank, uint32_t offset, uint8_t *row)
{
    assert(offset < BANK_BYTES);
    memcpy(row, &banks[bank][offset], SECOC_ROW_BYTES);
    return works();
}

static void report(void *context, secoc_event event, uint32_t subject)
{
    assert((event >= SECOC_EVENT_BAD_TIME_FRAME) || (subject < SECOC_MESSAGES));
    events[event]++;
}

static const secoc_port port = {.use_key = use_key,
                                .cipher = cipher,
                                .now_ms = now_ms,
                                .transmit = transmit,
                                .starts = 1U,
                                .read = read_row,
                                .counter_bytes = BANK_BYTES,
                                .aes_budget = 10000U,
                                .bank_bytes = BANK_BYTES,
                                .erase = erase,
                                .write = write_row,
                                .deliver = deliver,
                                .deliver_unverified = deliver,
                                .report = report};

static uint32_t take(uint32_t bytes)
{
    uint32_t number = 0U;
    for (uint32_t at = 0U; at < bytes; at++) {
        number = (number << 8U) | ((input < input_end) ? *input++ : 0U);
    }
    return number;
}

/* On the heap and of just that size, so that the sanitizer sees any read beyond it. The rest is zeros. */
static uint8_t *take_data(uint32_t length)
{
    uint8_t *data = calloc(length, 1U);
    uint32_t given = take(1U);
    for (uint32_t at = 0U; at < secoc_min(given, length); at++) {
        data[at] = (uint8_t)take(1U);
    }
    return data;
}

static uint32_t count_ids(const secoc_bus *bus)
{
    uint32_t count = 1U;
    for (uint32_t list = 0U; list < SECOC_ID_LISTS; list++) {
        count = secoc_max(count, bus->lists[list].starts[bus->lists[list].mask + 1U]);
    }
    return count;
}

static void use_frame(uint32_t operation)
{
    const secoc_tables *tables = memory.node.tables;
    secoc_frame frame = {.bus = (uint8_t)(take(1U) % SECOC_BUSES)};
    uint32_t listed = take(1U) % count_ids(&tables->buses[frame.bus]);
    frame.id = tables->ids[listed].id ^ ((operation == ANY_ID) ? take(4U) : 0U);
    frame.length = (uint16_t)take(1U);
    uint8_t *data = take_data(frame.length);
    frame.data = data;
    if (operation == SEND) {
        (void)secoc_send(&memory.node, listed % (SECOC_MESSAGES + 1U), data, frame.length);
    } else if (operation == SEND_FRAME) {
        (void)secoc_send_frame(&memory.node, &frame);
    } else {
        (void)secoc_receive(&memory.node, &frame);
    }
    free(data);
}

static void receive_key_message(void)
{
    uint32_t length = 8U + take(1U);
    uint8_t *message = take_data(length + 7U);
    uint8_t data[8] = {(uint8_t)(0x10U | (length >> 8U)), (uint8_t)length};
    secoc_frame frame = {data, 0U, sizeof data, 0U, 0U};
    for (const secoc_id *id = memory.node.tables->ids; frame.id == 0U; id++) {
        frame.id = (id->use == SECOC_ID_KEYS) ? id->id : 0U;
    }
    memcpy(&data[2], message, 6U);
    (void)secoc_receive(&memory.node, &frame);
    for (uint32_t at = 6U; at < length; at += 7U) {
        data[0] = (uint8_t)(0x20U | (((at + 1U) / 7U) & 0xFU));
        memcpy(&data[1], &message[at], 7U);
        (void)secoc_receive(&memory.node, &frame);
    }
    free(message);
}

/* With a CRC that fits, and a restart. */
static void damage_store(void)
{
    uint32_t number = take(1U) % 4U;
    uint8_t *bank = banks[number];
    uint32_t offset = take(2U) % BANK_BYTES;
    uint8_t *row = &bank[(number > 1U) ? (offset - (offset % SECOC_ROW_BYTES)) : 0U];
    bank[offset] = (uint8_t)take(1U);
    uint32_t later_rows = (number > 1U) ? 0U : (secoc_read(&bank[SECOC_SEAL_ROWS], 2U) - 1U);
    if (later_rows < (BANK_BYTES / SECOC_ROW_BYTES)) {
        uint32_t crc = secoc_crc(0U, row, SECOC_ROW_CRC);
        secoc_write(&row[SECOC_ROW_CRC], 4U,
                    secoc_crc(crc, &bank[SECOC_ROW_BYTES], later_rows * SECOC_ROW_BYTES));
    }
    (void)secoc_start(&memory, &port);
}

static void parse_text(void)
{
    static uint8_t data[FRAME_TEXT_MAX_BYTES];
    uint32_t length = take(1U);
    uint8_t *text = take_data(length + 1U);
    secoc_frame frame;
    text[length] = 0U;
    if (frame_text_parse((const char *)text, &frame, data) == NULL) {
        assert(frame.length <= length);
    }
    free(text);
}

static void tell_how_far_it_came(void)
{
    printf("verified %lu stored %lu revoked %lu\n", events[SECOC_EVENT_VERIFIED],
           events[SECOC_EVENT_KEYS_STORED], events[SECOC_EVENT_REVOKED]);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    return atexit(tell_how_far_it_came);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    input = data;
    input_end = &data[size];
    clock_ms = UINT32_MAX - 1000U;
    calls_to_fault = 0U;
    memset(banks, 0xFF, sizeof banks);
    memcpy(banks[0], flashed, sizeof flashed);
    (void)secoc_start(&memory, &port);
    while (input < input_end) {
        for (uint32_t polls = 0U; (polls < 40U) && (secoc_poll(&memory.node) == 0U); polls++) {
        }
        uint32_t operation = take(1U) % OPERATIONS;
        if (operation <= SEND_FRAME) {
            use_frame(operation);
        } else if (operation == KEY_MESSAGE) {
            receive_key_message();
        } else if (operation == WAIT) {
            clock_ms += 1U << (take(1U) % 23U);
        } else if (operation == ORDER) {
            uint32_t order = take(1U);
            (((order % 2U) != 0U) ? secoc_wake : secoc_sleep)(&memory.node);
            secoc_allow_erases(&memory.node, order < 128U);
            secoc_note_controller(&memory.node, 0U, (secoc_controller)((order / 2U) % 3U));
        } else if (operation == FAULT) {
            calls_to_fault = take(1U);
        } else if (operation == DAMAGE) {
            damage_store();
        } else {
            parse_text();
        }
        (void)secoc_status(&memory.node);
    }
    return 0;
}
