/* The sample truck's Engine: it keeps the bus's time, and reports the torque that the gearbox has asked for.
 */
#include "board.h"
#include "secoc_cortex_m.h"
#include "serial_can.h"

#define STATUS_CYCLE_MS 100U
#define BANK_BYTES 4096U
#define SECTOR_BYTES 1024U

extern const uint32_t store_start[], starts_start[]; /* from memory.ld */

static secoc_cortex_m ecu;
static uint8_t status[SECOC_LENGTH_EngineStatus];

void systick_handler(void)
{
    secoc_cortex_m_tick(1U);
}

static void deliver(void *context, uint32_t message, const secoc_frame *frame)
{
    (void)context;
    if (message == SECOC_MESSAGE_TorqueRequest) {
        status[2] = frame->data[0];
        status[3] = frame->data[1];
    }
    serial_can_print("verified ", secoc_message_names[message]);
}

static void report(void *context, secoc_event event, uint32_t subject)
{
    (void)context;
    if ((event >= SECOC_EVENT_REORDERED) && (event <= SECOC_EVENT_NO_TIME)) {
        serial_can_print("rejected ", secoc_message_names[subject]);
    }
    if (event == SECOC_EVENT_KEYS_STORED) {
        serial_can_print("stored ", "a change of keys");
    }
}

static void tell_of_changes(uint32_t now)
{
    static uint32_t before;
    if ((now & ~before & SECOC_STATUS_KEEPING_TIME) != 0U) {
        serial_can_print("keeping ", "time");
    }
    if ((now & ~before & SECOC_STATUS_JOINED) != 0U) {
        serial_can_print("joined ", "the key service");
    }
    before = now;
}

int main(void)
{
    secoc_node *node = &ecu.memory.node;
    uint32_t sent_at = 0U;
    board_open_serial();
    ecu.cpu_hz = board_cpu_hz;
    ecu.store = (secoc_flash_pair){store_start, BANK_BYTES};
    ecu.starts = (secoc_flash_pair){starts_start, SECTOR_BYTES};
    ecu.port.transmit = serial_can_write;
    ecu.port.deliver = deliver;
    ecu.port.report = report;
    if (secoc_cortex_m_start(&ecu) != SECOC_OK) {
        serial_can_print("cannot start: ", "is this the Engine's store?");
        return 1;
    }
    for (;;) {
        secoc_frame frame;
        bool heard = serial_can_read(&frame);
        uint32_t now = ecu.port.now_ms(&ecu);
        if (heard) {
            (void)secoc_receive(node, &frame);
        }
        if ((now - sent_at) >= STATUS_CYCLE_MS) {
            (void)secoc_send(node, SECOC_MESSAGE_EngineStatus, status, sizeof status);
            sent_at = now;
        }
        (void)secoc_poll(node);
        tell_of_changes(secoc_status(node));
        if (!heard) {
            __asm__ volatile("wfi"); /* until the next tick */
        }
    }
}
