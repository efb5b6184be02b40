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
 * The library has no heap, no global state and no recursion, and every loop is bounded by the tables or by
 * the length of its input. It takes no locks: make all calls for one node from one task, and none from an
 * interrupt or from inside a function of the port.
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

/* ---- Results and events ---- */

typedef enum {
    SECOC_OK,
    SECOC_NO_KEY,     /* the store lacks the key, or the node is stopped */
    SECOC_NO_TIME,    /* no timekeeper has answered yet, or none does any more and the message has paused */
    SECOC_BAD_LENGTH, /* the message cannot have this length */
    SECOC_NOT_OURS,   /* this node may not send that message or id */
    SECOC_BUSY,       /* the message's last transfer is under way, or the call came from inside the port */
    SECOC_COUNTER_SPENT, /* 2^30 PDUs of this message have been sent in this period */
    SECOC_PORT_FAILED,   /* AES failed, the controller did not take the frame, or the port has no nonces */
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
    SECOC_EVENT_NO_TIME,          /* rejected: no timekeeper has answered, or its syncs have stopped */
    SECOC_EVENT_OWN_ID,           /* another node has sent a message that only this one sends */

    /* The subject of these is a SECOC_BUS_ constant. */
    SECOC_EVENT_BAD_TIME_FRAME,
    SECOC_EVENT_FOREIGN_SYNC, /* another holder of the sync key has announced a later period */
    SECOC_EVENT_BAD_KEY_MESSAGE,

    /* The subject of this is the data id of a message on which the service's files differ from the tables. */
    SECOC_EVENT_MISMATCH,

    /* These have no subject. */
    SECOC_EVENT_KEYS_STORED,
    SECOC_EVENT_STORE_FAILED,  /* the flash failed or is full; the node keeps its earlier keys */
    SECOC_EVENT_CRYPTO_FAILED, /* AES or randomness failed, or the device key does not open the store */
    SECOC_EVENT_STALE_SERVICE, /* the key service lacks a revocation that this node has stored */
    SECOC_EVENT_REVOKED,
    SECOC_EVENT_SUPERSEDED, /* another ECU has joined with this node's device key */

    SECOC_EVENTS
} secoc_event;

/* ---- The port: all that the library needs from the platform ---- */

#define SECOC_BLOCK_BYTES 16U
#define SECOC_ROW_BYTES 64U

typedef enum {
    SECOC_KEY_NONE,        /* wipe whatever is left of earlier keys */
    SECOC_KEY_DEVICE_MAC,  /* only encrypts */
    SECOC_KEY_DEVICE_WRAP, /* only decrypts */
    SECOC_KEY_SESSION      /* any key that the library has unwrapped or derived */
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

    /* Queue a frame without waiting. Frames with the same id must leave in the order of the calls. */
    bool (*transmit)(void *context, const secoc_frame *frame);

    /*
     * The store: two banks of flash that can be read as memory and erased separately. The library writes
     * each row of SECOC_ROW_BYTES once after an erase, and power may fail at any moment. Both functions
     * return when the flash has finished. A node built without joining never calls them.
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
} secoc_port;

/* ---- The node ---- */

typedef struct secoc_memory secoc_memory; /* all the RAM of one node; "secoc_node.h" gives its size */
typedef struct secoc_node secoc_node;     /* its member `node` */

/*
 * Open the store. The first `secoc_poll` then asks for the time. `port` must outlive the node. After a
 * failure the node still tells plain frames from secured ones, but of the secured messages only those in
 * observe mode flow.
 */
secoc_result secoc_start(secoc_memory *memory, const secoc_port *port);

#define SECOC_FOREVER 0xFFFFFFFFU

/*
 * Do what is due. Call it after the functions below, and again within the milliseconds that it returns.
 * Calling it from a task that runs every 1 to 5 ms does both. It returns at once when nothing is due.
 */
uint32_t secoc_poll(secoc_node *node);

/*
 * Give the node every data frame and remote frame from the bus, but not its own. It returns true for a plain
 * frame, which security has no use for and which the program may use as it is. Secured messages come out
 * through the port's `deliver`, and nowhere else.
 */
bool secoc_receive(secoc_node *node, const secoc_frame *frame);

/*
 * Secure and send a message. `data` is its payload, or its whole DBC frame with room for an inline trailer.
 * A sleeping node wakes the bus, and holds the message for up to 250 ms until it has the time again. Its end
 * is then reported as SENT or NOT_SENT. In observe mode, what cannot be secured goes
 * plain.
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

#define SECOC_STATUS_READY 0x01U        /* it has the time of every bus whose messages it uses */
#define SECOC_STATUS_AWAKE 0x02U        /* it still sends time frames, so the ECU should stay up */
#define SECOC_STATUS_KEEPING_TIME 0x04U /* it is the timekeeper that serves */
#define SECOC_STATUS_JOINED 0x08U       /* the key service has welcomed it since its start */
#define SECOC_STATUS_STOPPED 0x10U      /* it has no store, or was revoked or superseded */
#define SECOC_STATUS_SENDING 0x20U      /* a message is held, or its transfer is under way */

uint32_t secoc_status(const secoc_node *node);

/* As of the latest frame or poll. It is NEVER for a message that the node does not receive. */
secoc_state secoc_message_state(const secoc_node *node, uint32_t message);

/* How often an event has happened since the start. Counts wrap. */
uint32_t secoc_count(const secoc_node *node, secoc_event event);

#ifdef __cplusplus
}
#endif

#endif
