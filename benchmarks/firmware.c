/*
 * Count the instructions of a send and of a verification, in QEMU with -icount.
 *
 * The node is given the frames that it heard in the simulator. Each piece of work is done twice from the same
 * state: first with AES, whose results are kept, and then with those results alone.
 */
#include <string.h>

#include "board.h"
#include "secoc_aes.h"
#include "secoc_node.h"
#include "trace.h" /* the message that it sends, `store`, `time_frames` and `data_frames` */

#define SYSTICK ((volatile uint32_t *)0xE000E010U)
#define INSTRUCTIONS_A_TICK 40U

typedef struct {
    uint32_t words[4];
} block_words;

static secoc_aes aes;
static secoc_memory memory;
static secoc_memory saved;
static block_words results[2U * FRAMES + 8U];
static block_words *result = results;

void systick_handler(void)
{
}

static bool keeping_cipher(void *context, uint8_t *block)
{
    bool done = secoc_aes_cipher(context, block);
    *result++ = *(block_words *)(void *)block;
    return done;
}

static bool repeating_cipher(void *context, uint8_t *block)
{
    *(block_words *)(void *)block = *result++;
    return true;
}

static bool no_key(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt)
{
    return true;
}

static bool same_bytes(void *context, uint8_t *block)
{
    (void)memset(block, 7, SECOC_BLOCK_BYTES);
    return true;
}

static uint32_t no_time(void *context)
{
    return 0U;
}

static bool transmit(void *context, const secoc_frame *frame)
{
    return true;
}

static void deliver(void *context, uint32_t message, const secoc_frame *frame)
{
}

static secoc_port port = {.context = &aes,
                          .use_key = secoc_aes_use_key,
                          .cipher = secoc_aes_cipher,
                          .random = same_bytes,
                          .now_ms = no_time,
                          .transmit = transmit,
                          .banks = {store, &store[sizeof store / 2U]},
                          .bank_bytes = sizeof store / 2U,
                          .deliver = deliver};

static void print(uint32_t number)
{
    for (uint32_t unit = 1000000U; unit != 0U; unit /= 10U) {
        board_put((char)('0' + ((number / unit) % 10U)));
    }
    board_put(' ');
}

static void send(uint32_t number)
{
    (void)secoc_send(&memory.node, SENT_MESSAGE, store, SENT_BYTES);
}

static void receive(uint32_t number)
{
    for (uint32_t at = 0U; at < FRAMES_A_PDU; at++) {
        (void)secoc_receive(&memory.node, &data_frames[(FRAMES_A_PDU * number) + at]);
    }
}

static void poll(uint32_t number)
{
    (void)secoc_poll(&memory.node);
}

static uint32_t instructions_of(void (*work)(uint32_t))
{
    uint32_t start = SYSTICK[2];
    result = results;
    for (uint32_t number = 1U; number < FRAMES; number++) {
        work(number);
    }
    return (((start - SYSTICK[2]) & 0xFFFFFFU) * INSTRUCTIONS_A_TICK) / (FRAMES - 1U);
}

/* It prints the instructions with AES and without, and how often the work has succeeded. */
static void measure(void (*work)(uint32_t), secoc_event success)
{
    port.use_key = secoc_aes_use_key;
    port.cipher = secoc_aes_cipher;
    work(0U);
    saved = memory;
    port.cipher = keeping_cipher;
    print(instructions_of(work));
    memory = saved;
    port.use_key = no_key;
    port.cipher = repeating_cipher;
    print(instructions_of(work));
    print(secoc_count(&memory.node, success));
}

static void do_what_is_due(void)
{
    while (secoc_poll(&memory.node) == 0U) {
    }
}

int main(void)
{
    board_open_serial();
    SYSTICK[1] = 0xFFFFFFU;
    SYSTICK[0] = 5U;
    (void)secoc_start(&memory, &port);
    for (size_t at = 0U; at < (sizeof time_frames / sizeof time_frames[0]); at++) {
        do_what_is_due();
        (void)secoc_receive(&memory.node, &time_frames[at]);
    }
    do_what_is_due();
    measure(send, SECOC_EVENT_SENT);
    measure(receive, SECOC_EVENT_VERIFIED);
    measure(poll, SECOC_EVENT_VERIFIED);
    *(volatile uint32_t *)0xE000ED0CU = 0x05FA0004U; /* a reset, at which QEMU ends */
    return 0;
}
