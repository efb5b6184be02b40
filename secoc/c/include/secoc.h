/*
 * secoc: one ECU's secured CAN messages, its time and its keys.
 *
 * `secoc generate` writes this library into a folder, with the tables of one node. A program includes
 * "secoc_node.h" from there, which names the node's messages and includes this file.
 *
 *     static secoc_memory memory;
 *     secoc_node *node = &memory.node;
 *
 *     if (secoc_start(&memory, &port) != SECOC_OK) {
 *         halt();
 *     }
 *     for (;;) {
 *         while (can_read(&frame)) {
 *             if (secoc_receive(node, &frame)) {
 *                 use_plain_frame(&frame);
 *             }
 *         }
 *         if (status_is_due()) {
 *             secoc_send(node, SECOC_MESSAGE_BrakeStatus, status, sizeof status);
 *         }
 *         idle_until_a_frame_or(secoc_poll(node));
 *     }
 *
 * The library has no heap, no global state and no recursion. No call waits, and "secoc_node.h" gives a bound
 * for each. It takes no locks, so this is what may be called from where:
 *
 *   - `secoc_count` and `secoc_message_state` only read one number. Any task or interrupt may call them.
 *   - `secoc_status` may also be called from inside a function of the port.
 *   - All other calls for one node come from one task, and never from an interrupt. From inside a function of
 *     the port they do nothing, so note there what you want to send, and send it afterwards.
 *   - Two nodes share nothing, and may run in two tasks.
 *
 * An interrupt only queues the frames that it has received. The port's functions run in the node's task.
 */
#ifndef SECOC_H
#define SECOC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Frames ---- */

/* Bits of an id, as SocketCAN has them. */
#define SECOC_EXTENDED 0x80000000U
#define SECOC_REMOTE 0x40000000U

/* Bits of a frame's flags, as SocketCAN has them. */
#define SECOC_BIT_RATE_SWITCH 0x01U
#define SECOC_FD 0x04U

/* A frame, or a whole payload that came in several. `data` is valid only during the call. */
typedef struct {
    const uint8_t *data;
    uint32_t id;
    uint16_t length;
    uint8_t flags;
    uint8_t bus; /* a SECOC_BUS_ constant; 0 for a node with one bus */
} secoc_frame;

/*
 * An acceptance filter, which a frame passes if its id equals `id` in the bits of `mask`. SECOC_EXTENDED is
 * in every mask. "secoc_node.h" has those for all that the node receives by its DBC, plain or secured.
 */
typedef struct {
    uint32_t id;
    uint32_t mask;
    uint8_t bus;
} secoc_filter;

/* ---- Results and events ---- */

typedef enum {
    SECOC_OK,
    SECOC_NO_KEY,  /* the store lacks the key, or the node is stopped */
    SECOC_NO_TIME, /* no timekeeper or sync master is heard; or none is any more, and the message has paused
                    */
    SECOC_BAD_LENGTH, /* the message cannot have this length */
    SECOC_NOT_OURS,   /* this node may not send that message or id */
    SECOC_BUSY, /* a transfer is under way, a counter is not stored yet, or the call came from the port */
    SECOC_COUNTER_SPENT, /* until the next period; with a single counter, until a new key */
    SECOC_PORT_FAILED,   /* AES failed, the controller did not take the frame, or the port lacks a part */
    SECOC_NO_STORE,      /* neither bank holds a whole store in a format that this version reads */
    SECOC_WRONG_STORE    /* the store was exported for another node */
} secoc_result;

/* Of a message that the node receives. docs/failures.md tells a program what to do about each. */
typedef enum {
    SECOC_STATE_NEVER,    /* no frame has verified since the start, and none is failing */
    SECOC_STATE_OK,       /* one has verified within its time-out */
    SECOC_STATE_FAILING,  /* frames come, but they do not verify */
    SECOC_STATE_TIMED_OUT /* none has come within its time-out */
} secoc_state;

/*
 * The node counts each event, and tells the port's `report`. A node that joins also reports those from
 * REORDERED to FOREIGN_SYNC to the key service. From BAD_MAC on, their order is part of the protocol.
 */
typedef enum {
    /* The subject of these is a SECOC_MESSAGE_ constant. */
    SECOC_EVENT_SENT,
    SECOC_EVENT_SENT_PLAIN, /* in observe mode, for want of the time or the key */
    SECOC_EVENT_NOT_SENT,
    SECOC_EVENT_VERIFIED,
    SECOC_EVENT_UNVERIFIED,       /* delivered in observe mode */
    SECOC_EVENT_REORDERED,        /* rejected: authentic and unused, but later frames have overtaken it */
    SECOC_EVENT_RESYNC,           /* rejected: the node has lost its place in the message's counter */
    SECOC_EVENT_BAD_LINK,         /* rejected: a companion whose message link does not fit the payload */
    SECOC_EVENT_UNAVAILABLE,      /* rejected: authentic, but its counter could not be stored */
    SECOC_EVENT_BAD_MAC,          /* rejected: forged, damaged, or too old to recognise */
    SECOC_EVENT_REPLAY,           /* rejected: authentic, but used already */
    SECOC_EVENT_LATE,             /* rejected: authentic and unused, but more than two periods old */
    SECOC_EVENT_BAD_LENGTH,       /* rejected */
    SECOC_EVENT_NO_TRAILER,       /* rejected: a bare payload */
    SECOC_EVENT_NO_PAYLOAD,       /* rejected: a companion frame alone */
    SECOC_EVENT_BAD_TRANSFER,     /* rejected: ISO-TP segments that are incomplete or out of order */
    SECOC_EVENT_WRONG_FRAME_TYPE, /* rejected: a remote frame, the other id length, or a J1939 transfer */
    SECOC_EVENT_OTHER_SOURCE,     /* a secured PGN from an unlisted address, rejected if the files say so */
    SECOC_EVENT_NO_KEY,           /* rejected: the store lacks the key */
    SECOC_EVENT_NO_TIME, /* rejected: there is no timekeeper or sync master, or its syncs have stopped */
    SECOC_EVENT_OWN_ID,  /* another node has sent a message that only this one sends */

    /* The subject of these is a SECOC_BUS_ constant. */
    SECOC_EVENT_BAD_TIME_FRAME,
    SECOC_EVENT_FOREIGN_SYNC, /* another holder of the sync key has announced a later period */
    SECOC_EVENT_BAD_KEY_MESSAGE,
    SECOC_EVENT_TRIPS_SPENT, /* as the master, it has used the last trip under these keys */

    /* The subject of this is the data id of a message on which the service's files differ from the tables. */
    SECOC_EVENT_MISMATCH,

    /* These have no subject. */
    SECOC_EVENT_KEYS_STORED,
    SECOC_EVENT_STORE_FAILED,  /* the flash has failed or is too small; the node tries again each second */
    SECOC_EVENT_CRYPTO_FAILED, /* AES or randomness failed, or the device key does not open the store */
    SECOC_EVENT_STALE_SERVICE, /* the key service lacks a revocation that this node has stored */
    SECOC_EVENT_REVOKED,
    SECOC_EVENT_SUPERSEDED, /* another ECU has joined with this node's device key */

    SECOC_EVENTS
} secoc_event;

/* ---- The port: all that the library needs from the platform ---- */

#define SECOC_BLOCK_BYTES 16U
#define SECOC_ROW_BYTES 64U
#define SECOC_LEAST_AES_BUDGET 18U

typedef enum {
    SECOC_KEY_NONE,        /* wipe whatever is left of earlier keys */
    SECOC_KEY_DEVICE_MAC,  /* only encrypts */
    SECOC_KEY_DEVICE_WRAP, /* only decrypts */
    SECOC_KEY_SESSION      /* any other key: a static one, or one that the library has unwrapped or derived */
} secoc_key_handle;

/* Each function is given `context` first. Those that return `bool` return false on failure. */
typedef struct {
    void *context;

    /*
     * AES-128. `use_key` chooses the key for the calls of `cipher` that follow, and `cipher` encrypts or
     * decrypts one aligned block in place. `value` has 16 bytes, and is valid only during the call. For the
     * device key, it is NULL if the store was exported without one: a SHE or an HSM then holds both halves.
     * After a failure, the call that is under way sends and accepts nothing more.
     */
    bool (*use_key)(void *context, secoc_key_handle handle, const uint8_t *value, bool decrypt);
    bool (*cipher)(void *context, uint8_t *block);

    /*
     * Fill one block with bytes that never repeat and that nobody can predict. Protection against replay
     * rests on this. A chip with no TRNG leaves `random` NULL, and sets `starts` to a number that it has
     * raised and stored before each `secoc_start`. The library then derives the bytes from the device key, a
     * seed in the store, that number and a counter. `secoc_start` refuses 0 and UINT32_MAX, which are what
     * cleared RAM and erased flash read as.
     */
    bool (*random)(void *context, uint8_t *block);
    uint32_t starts;

    /* Milliseconds since any moment. It may wrap, and it must keep counting while the ECU sleeps. */
    uint32_t (*now_ms)(void *context);

    /*
     * Queue a frame without waiting, or refuse it. Frames with the same id must leave in the order of the
     * calls. The node offers a refused frame of its protocols again; a refused message is the program's.
     */
    bool (*transmit)(void *context, const secoc_frame *frame);

    /*
     * Flash, in banks that are erased separately. Banks 0 and 1 hold the store, and banks 2 and 3 the
     * counters of static keys. The library writes each row of SECOC_ROW_BYTES once after an erase, and power
     * may fail at any moment. `erase` and `write` either finish before they return, or only begin, if there
     * is a `busy`. `row` stays as it is until then, and the library reads the result back. `banks` says where
     * the store lies in memory, and is used only if there is no `read`.
     */
    const uint8_t *banks[2];
    uint32_t bank_bytes;
    bool (*erase)(void *context, uint32_t bank);
    bool (*write)(void *context, uint32_t bank, uint32_t offset, const uint8_t *row);

    /* A message that was authentic and fresh, as its DBC lays it out. */
    void (*deliver)(void *context, uint32_t message, const secoc_frame *frame);

    /* May be NULL. A message in observe mode that did NOT verify: anyone could have sent it. */
    void (*deliver_unverified)(void *context, uint32_t message, const secoc_frame *frame);

    /* May be NULL. */
    void (*report)(void *context, secoc_event event, uint32_t subject);

    /*
     * May be NULL. Whether a frame with this id still waits in the controller or its queue. ISO-TP then
     * counts a receiver's separation time from when the frame has left, and not from `transmit`.
     */
    bool (*pending)(void *context, uint32_t bus, uint32_t id);

    /* May be NULL. A message's state has changed. It becomes OK just before its frame is delivered. */
    void (*state_changed)(void *context, uint32_t message, secoc_state state);

    /*
     * Copy one row of a bank, or fail if it cannot be read, as after a torn write on flash with ECC. An
     * erased row must read as all ones or all zeros. It may be NULL only if no read of `banks` can fault, and
     * the node has no counters.
     */
    bool (*read)(void *context, uint32_t bank, uint32_t offset, uint8_t *row);

    /* May be NULL. Whether an erase or a write is still under way. Until it is over, no flash is used. */
    bool (*busy)(void *context);

    /* The size of each of banks 2 and 3, if SECOC_WITH_COUNTERS. They are blank when the ECU is new. */
    uint32_t counter_bytes;

    /*
     * May be NULL. All 16 bytes of AES-CMAC under a static key that a SHE or an HSM holds, and the image does
     * not. `key` is a SECOC_STATIC_KEY_ constant. A node with no session keys needs no store at all if every
     * key is held so: leave `bank_bytes` 0.
     */
    bool (*mac)(void *context, uint32_t key, const uint8_t *data, size_t length, uint8_t *tag);

    /*
     * How many AES blocks a poll may spend on work that can wait, such as deriving keys. Loading a key counts
     * as two. Less than SECOC_LEAST_AES_BUDGET means that much. With AES in software, take about 100.
     */
    uint32_t aes_budget;
} secoc_port;

/* ---- The node ---- */

typedef struct secoc_memory secoc_memory; /* all the RAM of one node; "secoc_node.h" gives its size */
typedef struct secoc_node secoc_node;     /* its member `node` */

/*
 * Read the store and the counters; it writes nothing. The first `secoc_poll` then asks for the time. `port`
 * must outlive the node. After a failure the node still tells plain frames from secured ones, but of the
 * secured messages only those in observe mode flow.
 */
secoc_result secoc_start(secoc_memory *memory, const secoc_port *port);

#define SECOC_FOREVER 0xFFFFFFFFU

/*
 * Do what is due. Call it after the functions below, and again within the milliseconds that it returns.
 * Calling it once from a task that runs every 10 ms or sooner does both. It returns at once when nothing is
 * due. If it returns 0 it has more to do, and a task that has time left may call it again.
 */
uint32_t secoc_poll(secoc_node *node);

/*
 * Give the node every frame that passes `secoc_filters`, but not its own. It returns true for a plain
 * frame, which security has no use for and which the program may use as it is. Secured messages come out
 * through the port's `deliver`, and nowhere else.
 */
bool secoc_receive(secoc_node *node, const secoc_frame *frame);

/*
 * Secure and send a message. `data` is its payload, or its whole DBC frame with room for an inline trailer.
 * A node that has just started or sleeps holds the message for up to 250 ms, until it has the time and the
 * key. A newer value takes the place of one that is held. Each is then reported as SENT or NOT_SENT. In
 * observe mode, what cannot be secured goes plain.
 */
secoc_result secoc_send(secoc_node *node, uint32_t message, const uint8_t *data, size_t length);

/*
 * Send by id: a secured message as `secoc_send` does, and a plain frame as it is. This is also how to choose
 * the priority and the destination of a J1939 message.
 */
secoc_result secoc_send_frame(secoc_node *node, const secoc_frame *frame);

/*
 * A node sleeps by itself 4 s after the bus's last secured traffic, and wakes when traffic returns. A program
 * that does network management overrides that. After `secoc_sleep` the node is silent until the program sends
 * or calls `secoc_wake`. After `secoc_wake` it keeps the bus awake until `secoc_sleep`.
 */
void secoc_sleep(secoc_node *node);
void secoc_wake(secoc_node *node);

/*
 * An erase can take seconds, in which many chips cannot read their flash. While erases are forbidden, the
 * node uses the space that is erased already. After that, new keys stay in RAM, and messages under static
 * keys stop.
 */
void secoc_allow_erases(secoc_node *node, bool allowed);

typedef enum {
    SECOC_CONTROLLER_ACTIVE, /* also error-passive, in which it still sends and receives */
    SECOC_CONTROLLER_BUS_OFF,
    SECOC_CONTROLLER_OVERRUN /* it is active, but has lost frames that it had received */
} secoc_controller;

/* Tell the node of each change. At bus-off it sends nothing. After a loss of frames, it asks for the time. */
void secoc_note_controller(secoc_node *node, uint32_t bus, secoc_controller state);

#define SECOC_STATUS_READY 0x01U        /* it has the time of every bus whose messages it uses */
#define SECOC_STATUS_AWAKE 0x02U        /* it still sends time frames, so the ECU should stay up */
#define SECOC_STATUS_KEEPING_TIME 0x04U /* it is the timekeeper that serves */
#define SECOC_STATUS_JOINED 0x08U       /* the key service has welcomed it since its start */
#define SECOC_STATUS_STOPPED 0x10U      /* it has no store, or was revoked or superseded */
#define SECOC_STATUS_SENDING 0x20U      /* a message is held, or its transfer is under way */
#define SECOC_STATUS_STORING 0x40U /* keys or counters are on their way to the flash; poll on if you can */
#define SECOC_STATUS_ERASE_WANTED 0x80U /* a bank waits to be erased */

uint32_t secoc_status(const secoc_node *node);

/* As of the latest frame or poll. It is NEVER for a message that the node does not receive. */
secoc_state secoc_message_state(const secoc_node *node, uint32_t message);

/* How often an event has happened since the start. Counts wrap. */
uint32_t secoc_count(const secoc_node *node, secoc_event event);

#ifdef __cplusplus
}
#endif

#endif
