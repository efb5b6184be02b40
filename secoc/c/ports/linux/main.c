/* secoc-node: send the lines of the input, and print what the node delivers. */
#include <ctype.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "frame_text.h"
#include "secoc_linux.h"

#define LINE_BYTES 200000U /* the longest PDU in hex, with a dot between bytes */
#define TIME_PATIENCE_MS 10000U
#define SETTLE_MS 150U /* other nodes have then all taken the time from a new timekeeper */
#define STEP_MS 20
#define REPORT_SPACING_MS 1000U

static const char usage[] =
    "usage: secoc-node IMAGE [[INTERFACE:]CHANNEL...]\n"
    "Run as " SECOC_NODE_NAME ", with the store image that `secoc keys export` has written.\n"
    "Its buses are those of the vehicle's files, or else the channels given in their order, as "
    "socketcan:can0.\n"
    "Each line of the input is sent: ID#DATA or ID##FLAGSDATA, after a channel's name if you like.\n"
    "What the node delivers is printed as `candump -L` does. Rejections go to stderr.\n"
    "It ends when the input does. With an empty input, it listens until it is interrupted.\n";

static const char *const results[] = {
    [SECOC_NO_KEY] = "the store lacks its key; start the key service, or export the store again",
    [SECOC_NO_TIME] = "no timekeeper or sync master is heard; is one running?",
    [SECOC_BAD_LENGTH] = "the message cannot have this length",
    [SECOC_NOT_OURS] = "that id is secured, and this node is not its sender",
    [SECOC_BUSY] = "an earlier transfer is under way, or the counter cannot be stored",
    [SECOC_COUNTER_SPENT] = "the message counter is spent until the next sync or key",
    [SECOC_PORT_FAILED] = "the bus did not take the frame",
};

static const char *const events[SECOC_EVENTS] = {
    [SECOC_EVENT_NOT_SENT] = "not sent",
    [SECOC_EVENT_REORDERED] = "rejected: reordered",
    [SECOC_EVENT_RESYNC] = "rejected: resync",
    [SECOC_EVENT_BAD_LINK] = "rejected: bad_link",
    [SECOC_EVENT_UNAVAILABLE] = "rejected: unavailable",
    [SECOC_EVENT_BAD_MAC] = "rejected: bad_mac",
    [SECOC_EVENT_REPLAY] = "rejected: replay",
    [SECOC_EVENT_LATE] = "rejected: late",
    [SECOC_EVENT_BAD_LENGTH] = "rejected: bad_length",
    [SECOC_EVENT_NO_TRAILER] = "rejected: no_trailer",
    [SECOC_EVENT_NO_PAYLOAD] = "rejected: no_payload",
    [SECOC_EVENT_BAD_TRANSFER] = "rejected: bad_transfer",
    [SECOC_EVENT_WRONG_FRAME_TYPE] = "rejected: wrong_frame_type",
    [SECOC_EVENT_OTHER_SOURCE] = "its PGN came from an address that the files do not list",
    [SECOC_EVENT_NO_KEY] = "rejected: no_key",
    [SECOC_EVENT_NO_TIME] = "rejected: no_sync",
    [SECOC_EVENT_OWN_ID] = "own_id: another node has sent a frame under this id",
    [SECOC_EVENT_BAD_TIME_FRAME] = "a time frame was rejected",
    [SECOC_EVENT_FOREIGN_SYNC] = "another node has announced a later period; beginning a new run",
    [SECOC_EVENT_BAD_KEY_MESSAGE] = "a key message was rejected",
    [SECOC_EVENT_TRIPS_SPENT] = "the trip counter is spent; give the bus newly named keys",
    [SECOC_EVENT_MISMATCH] = "the key service's files differ; generate the node again",
    [SECOC_EVENT_KEYS_STORED] = "a change of keys is stored",
    [SECOC_EVENT_STORE_FAILED] = "cannot write the image, or it is full; new keys last only until a restart",
    [SECOC_EVENT_CRYPTO_FAILED] = "AES failed; was the image exported without its device key?",
    [SECOC_EVENT_STALE_SERVICE] = "the key service lacks a revocation that this node has stored",
    [SECOC_EVENT_REVOKED] = "this node is revoked; key it anew with `secoc keys replace`",
    [SECOC_EVENT_SUPERSEDED] =
        "another run of this node has joined since; stop that one, then restart this one",
};

static secoc_linux ecu;
static volatile sig_atomic_t interrupted;

static struct {
    char text[LINE_BYTES + 1U];
    size_t filled;
    unsigned long lines;
    bool ended;
    bool failed;
} input;

static uint32_t now_ms(void)
{
    return ecu.port.now_ms(&ecu);
}

static bool has_status(uint32_t bit)
{
    return (secoc_status(&ecu.memory.node) & bit) != 0U;
}

static bool is_running(void)
{
    return (interrupted == 0) && !has_status(SECOC_STATUS_STOPPED);
}

static void interrupt(int number)
{
    (void)number;
    interrupted = 1;
}

static void print_plain(void *context, const secoc_frame *frame)
{
    (void)context;
    frame_text_print(ecu.channels[frame->bus], frame);
}

static void print_message(void *context, uint32_t message, const secoc_frame *frame)
{
    (void)message;
    print_plain(context, frame);
}

/* Each kind of event is told once a second at most, so that a flood of frames is no flood of lines. */
static void report(void *context, secoc_event event, uint32_t subject)
{
    static uint32_t told_at[SECOC_EVENTS];
    uint32_t count = secoc_count(&ecu.memory.node, event);
    const char *about = SECOC_NODE_NAME;
    (void)context;
    if ((events[event] == NULL) || ((count > 1U) && ((now_ms() - told_at[event]) < REPORT_SPACING_MS))) {
        return;
    }
    told_at[event] = now_ms();
    if (event < SECOC_EVENT_BAD_TIME_FRAME) {
        about = secoc_message_names[subject];
    } else if (event < SECOC_EVENT_MISMATCH) {
        about = ecu.channels[subject];
    }
    (void)fprintf(stderr, "secoc-node: %s: %s (%u so far)\n", about, events[event], count);
}

static void report_link(void *context, uint32_t bus, int error)
{
    const char *advice =
        (strcmp(ecu.interfaces[bus], "softcan") == 0) ? "start `secoc bus`" : "run `secoc doctor`";
    (void)context;
    if (error == 0) {
        (void)fprintf(stderr, "secoc-node: %s is up\n", ecu.channels[bus]);
    } else {
        (void)fprintf(stderr, "secoc-node: waiting for %s on %s: %s; %s\n", ecu.channels[bus],
                      ecu.interfaces[bus], strerror(error), advice);
    }
}

static void run_for(uint32_t milliseconds)
{
    uint32_t start = now_ms();
    while (is_running() && ((now_ms() - start) < milliseconds)) {
        (void)secoc_linux_run(&ecu, -1, STEP_MS);
    }
}

static void wait_for_the_time(void)
{
    uint32_t start = now_ms();
    while (is_running() && !has_status(SECOC_STATUS_READY) && ((now_ms() - start) < TIME_PATIENCE_MS)) {
        (void)secoc_linux_run(&ecu, -1, STEP_MS);
    }
    run_for(has_status(SECOC_STATUS_KEEPING_TIME) ? SETTLE_MS : 0U);
    (void)fprintf(stderr, "secoc-node: listening as %s%s\n", SECOC_NODE_NAME,
                  has_status(SECOC_STATUS_READY) ? "" : ", but no timekeeper or sync master is heard");
}

static void finish_sending(void)
{
    while (is_running() && has_status(SECOC_STATUS_SENDING)) {
        (void)secoc_linux_run(&ecu, -1, STEP_MS);
    }
}

/* The bus on which the node sends a message with that id, or else its first. */
static uint8_t bus_for(uint32_t id)
{
    const secoc_tables *tables = ecu.memory.node.tables;
    for (uint32_t at = 0U; at < tables->message_count; at++) {
        if (tables->messages[at].shape->sends && (tables->messages[at].id == id)) {
            return tables->messages[at].shape->bus;
        }
    }
    return 0U;
}

/* Move past a channel's name. Returns its bus, or SECOC_BUSES if the line names none. */
static uint8_t read_channel(const char **line)
{
    for (uint8_t bus = 0U; bus < SECOC_BUSES; bus++) {
        size_t length = strlen(ecu.channels[bus]);
        if ((strncmp(*line, ecu.channels[bus], length) == 0) &&
            (isblank((unsigned char)(*line)[length]) != 0)) {
            *line = &(*line)[length + strspn(&(*line)[length], " \t")];
            return bus;
        }
    }
    return SECOC_BUSES;
}

static const char *send_text(const char *line)
{
    static uint8_t data[FRAME_TEXT_MAX_BYTES];
    secoc_frame frame;
    const char *text = line;
    uint8_t bus = read_channel(&text);
    const char *trouble = frame_text_parse(text, &frame, data);
    if (trouble != NULL) {
        return trouble;
    }
    frame.bus = (bus < SECOC_BUSES) ? bus : bus_for(frame.id);
    secoc_result result = secoc_send_frame(&ecu.memory.node, &frame);
    finish_sending();
    return results[result];
}

static void send_line(char *line)
{
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    size_t end = strlen(line);
    size_t start =
        (strncmp(line, byte_order_mark, strlen(byte_order_mark)) == 0) ? strlen(byte_order_mark) : 0U;
    while ((end > start) && (isspace((unsigned char)line[end - 1U]) != 0)) {
        end--;
    }
    line[end] = '\0';
    start += strspn(&line[start], " \t");
    input.lines++;
    const char *trouble = (start < end) ? send_text(&line[start]) : NULL;
    if (trouble != NULL) {
        (void)fprintf(stderr, "secoc-node: line %lu: %s\n", input.lines, trouble);
        input.failed = true;
    }
}

static void read_input(void)
{
    ssize_t size = read(STDIN_FILENO, &input.text[input.filled], LINE_BYTES - input.filled);
    size_t start = 0U;
    if ((size < 0) && ((errno == EINTR) || (errno == EAGAIN))) {
        return;
    }
    input.ended = size <= 0;
    input.filled += input.ended ? 0U : (size_t)size;
    if (input.ended && (input.filled != 0U)) { /* the last line has no end */
        input.text[input.filled] = '\n';
        input.filled++;
    }
    for (size_t at = 0U; is_running() && (at < input.filled); at++) {
        if (input.text[at] == '\n') {
            input.text[at] = '\0';
            send_line(&input.text[start]);
            start = at + 1U;
        }
    }
    input.filled -= start;
    (void)memmove(input.text, &input.text[start], input.filled);
    if (input.filled == LINE_BYTES) {
        (void)fprintf(stderr, "secoc-node: line %lu: longer than the limit of %u bytes\n", input.lines + 1U,
                      LINE_BYTES);
        input.ended = true;
        input.failed = true;
    }
}

static void choose_channel(uint32_t bus, char *text)
{
    char *colon = strchr(text, ':');
    ecu.channels[bus] = (colon != NULL) ? &colon[1] : text;
    if (colon != NULL) {
        *colon = '\0';
        ecu.interfaces[bus] = text;
    }
}

int main(int argc, char **argv)
{
    bool wants_help = (argc == 2) && ((strcmp(argv[1], "-h") == 0) || (strcmp(argv[1], "--help") == 0));
    if ((argc < 2) || (argc > (int)(2U + SECOC_BUSES)) || wants_help) {
        (void)fputs(usage, wants_help ? stdout : stderr);
        return wants_help ? 0 : 2;
    }
    for (int at = 2; at < argc; at++) {
        choose_channel((uint32_t)at - 2U, argv[at]);
    }
    struct sigaction action = {.sa_handler = interrupt};
    (void)sigaction(SIGINT, &action, NULL);
    (void)sigaction(SIGTERM, &action, NULL);
    (void)setvbuf(stdout, NULL, _IOLBF, 0U);
    ecu.port.deliver = print_message;
    ecu.port.deliver_unverified = print_message;
    ecu.port.report = report;
    ecu.deliver_plain = print_plain;
    ecu.report_link = report_link;
    const char *trouble = secoc_linux_open(&ecu, argv[1]);
    if (trouble != NULL) {
        (void)fprintf(stderr, "secoc-node: %s: %s\n", argv[1], trouble);
        secoc_linux_close(&ecu);
        return 2;
    }
    wait_for_the_time();
    while (is_running() && !(input.ended && ((input.lines != 0U) || input.failed))) {
        if (secoc_linux_run(&ecu, input.ended ? -1 : STDIN_FILENO, (int)REPORT_SPACING_MS)) {
            read_input();
        }
    }
    run_for(SETTLE_MS); /* a receiver that has just woken may yet need the time from this node */
    bool failed = input.failed || has_status(SECOC_STATUS_STOPPED) ||
                  (secoc_count(&ecu.memory.node, SECOC_EVENT_NOT_SENT) != 0U);
    secoc_linux_close(&ecu);
    return failed ? 1 : 0;
}
