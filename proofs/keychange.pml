/* Key change: receivers take the new key, the sender switches, receivers drop the old one.
 *
 * Rules (keymgmt/session/: changes, pages, peers, agent and wallet):
 * - Each step is in the service's store before any node hears of it.
 * - The service switches once every receiver has stored the new key, and ends the change
 *   once the sender has.
 * - A node has one page under way, which lists all the keys that it is to hold. It carries out
 *   only the next page of its join. Its reply says whether it holds anything that it has not stored.
 *
 * Checks, in every state, and so after a power cut at any step:
 * - The sender's stored key is one that every receiver has stored (promise 8).
 * - The same holds for the keys in memory, whichever of the nodes restart.
 *
 * A page or a reply arrives at any later time, any number of times, or never. Taking a page, writing
 * the store and replying are separate steps, and a write may never happen, as on a full disk.
 * A set of keys is a bit mask, and each new key is the next bit.
 */

#define NODES 3  /* the first is the sender */
#define LAST_KEY 4  /* so there are two changes */

#define WELCOME 128  /* a page that stands for the welcome and the list of what the node holds */
#define STORED 1
#define UNSTORED 2

typedef Ledger {
    byte current = 1;
    byte next;
    bool switched
}

typedef Node {
    byte memory = 1;
    byte store = 1;
    bool joined;      /* it has the key of the service's session */
    /* On the bus. */
    byte offered;     /* the page that the node would carry out next */
    byte replies;     /* to the page under way: STORED, UNSTORED or both */
#ifdef OLD_PAGES_COUNT
    byte old_page;
#endif
    /* The service's session. */
    byte page;        /* under way */
    byte inventory;   /* 0 until it is known */
    bool unstored
}

Ledger ledger;
Ledger disk;
Node nodes[NODES];

#define N nodes[n]
#define DUE (n -> ledger.current | ledger.next : (ledger.switched -> ledger.next : ledger.current))
#define HAS_NEXT(n) ((nodes[n].inventory & ledger.next) && !nodes[n].unstored)
#define SURELY(n) (nodes[n].store & nodes[n].memory)

#ifdef SWITCH_AFTER_ONE_RECEIVER
#define MAY_SWITCH (HAS_NEXT(1) || HAS_NEXT(2))
#else
#define MAY_SWITCH (HAS_NEXT(1) && HAS_NEXT(2))
#endif

#ifdef DROP_WITHOUT_SENDER
#define MAY_DROP true
#else
#define MAY_DROP HAS_NEXT(0)
#endif

#ifdef REPLY_BEFORE_STORE
#define FLAG STORED
#else
#define FLAG (N.memory == N.store -> STORED : UNSTORED)
#endif

inline copy(to, from) {
    to.current = from.current;
    to.next = from.next;
    to.switched = from.switched
}

/* A cut just before the write loses the step. One just after it is the step, and then a restart. */
inline commit() {
#ifdef LEDGER_NOT_STORED
    skip
#else
    copy(disk, ledger)
#endif
}

inline end_session(n) {
    nodes[n].joined = false;
    nodes[n].replies = 0;
    nodes[n].page = 0;
    nodes[n].inventory = 0;
    nodes[n].unstored = false
}

inline hear_reply(flag) {
    N.inventory = N.page & ~WELCOME;
    N.unstored = flag == UNSTORED;
    N.page = 0;
    N.replies = 0
}

active proctype world() {
    byte n;

    do
    :: atomic {
        if
        /* The service. */
        :: !ledger.next && ledger.current < LAST_KEY -> ledger.next = 2 * ledger.current; commit()
        :: !ledger.switched && MAY_SWITCH -> ledger.switched = true; commit()
        :: ledger.switched && MAY_DROP ->
            ledger.current = ledger.next; ledger.next = 0; ledger.switched = false; commit()
        :: true ->  /* it restarts, and its pages stay on the bus */
            copy(ledger, disk);
            for (n : 0 .. NODES - 1) { end_session(n) }

        :: select (n : 0 .. NODES - 1);
            if
            /* The service's side of the session with node n. */
            :: end_session(n)  /* it accepts a new proof */
            :: N.inventory && !N.page && (N.inventory != DUE || N.unstored) ->
                N.page = DUE;
                N.offered = (N.joined -> N.page : N.offered)
            :: N.replies & STORED -> hear_reply(STORED)
            :: N.replies & UNSTORED -> hear_reply(UNSTORED)

            /* Node n. */
            :: !N.inventory && !N.page ->  /* it is welcomed, which ends its earlier join */
                N.joined = true; N.offered = 0; N.page = WELCOME | N.memory
            :: N.offered ->
#ifdef OLD_PAGES_COUNT
                N.old_page = (N.old_page -> N.old_page : N.offered);
#endif
                N.memory = N.offered; N.offered = 0
#ifdef OLD_PAGES_COUNT
            :: N.old_page && N.joined -> N.memory = N.old_page
#endif
            :: N.store = N.memory
            :: N.joined && N.page && !N.offered -> N.replies = N.replies | FLAG
            :: N.memory = N.store; N.joined = false; N.offered = 0  /* it restarts */
            fi
        fi;
        n = 0;

        assert(nodes[0].store & nodes[1].store & nodes[2].store);
        assert((nodes[0].store & SURELY(1) & SURELY(2)) && (nodes[0].memory & SURELY(1) & SURELY(2)))
    }
    od
}
