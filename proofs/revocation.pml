/* Revocation: one honest node, the service and its backup, and an ECU X that is also a timekeeper.
 *
 * Rules (keymgmt/records.py, and keymgmt/session/: admission, pages, agent and wallet):
 * - In one write, the service voids every key that the revoked ECU has held, and adds a link to its
 *   chain. The link covers the link before, the voided keys and the ECU's name. New keys come later.
 * - The service admits a node only if its own chain extends the one in the node's proof. The code
 *   checks that on both sides, and ADMITS stands for both.
 * - A node takes a welcome only if it names the chain that the node has now.
 * - A node that is behind is sent the revocation before any key. It then keeps only the keys that
 *   the service vouches for, drops every run, and stores all that in one write.
 * - A restore voids every key of the backup. The code adds a link too, which the checks do not need.
 * - A node carries out only the next page of its join.
 *
 * Checks:
 * - A node that has recorded X's revocation holds no key that X knows, and no run that X timed.
 *   Its store holds no such key either, and never loses the record.
 * - A node is never joined to a service that lacks a revocation which the node has.
 *
 * Proofs, welcomes and pages arrive at any later time, or never. Either side restarts at any step, and
 * the node's write may never happen. A second ECU, Y, can be revoked too, so that chains can fork.
 * A set of keys is a bit mask, and each new key is the next bit.
 *
 * The files can add X to the message and remove it again, so a backup may not know who holds its keys.
 */

#ifndef KEYS_MADE
#define KEYS_MADE 5  /* seven at most */
#endif
#define LAST_KEY (1 << (KEYS_MADE - 1))

/* A chain is a number with one digit for each link. An ideal hash is as good as its input. */
#define X 128
#define Y 256
#define BASE 512
#define FULL(chain) ((chain) >= BASE)  /* so there are two revocations in a chain */
#define LENGTH(chain) (FULL(chain) -> 2 : (chain) > 0)
#define REVOKES(chain, ecu) (((chain) | (chain) / BASE) & (ecu))
#define EXTENDS(chain, start) (!(start) || (chain) == (start) || (chain) / BASE == (start))

#ifdef NO_CHAIN_CHECK
#define ADMITS true
#elif defined(CHAIN_IS_ONLY_COUNTED)
#define ADMITS (LENGTH(ledger.chain) >= LENGTH(claimed))
#else
#define ADMITS EXTENDS(ledger.chain, claimed)
#endif

#ifdef WELCOME_UNCHECKED
#define WELCOME_FITS true
#else
#define WELCOME_FITS (claimed == memory.chain)
#endif

mtype = { NONE, PROVED, ADMITTED, ORPHANED, REVOKE, KEYS }

typedef Ledger {
    byte time = 1;      /* the sync, time and pair keys, which X and Y both have a part in */
    byte message = 2;   /* the key of a message that Y does not hold */
    bool x_holds;       /* X may have been given that key */
    int chain
}

typedef Holdings {
    byte keys = 3;
    int chain
}

Ledger ledger;
Ledger backup;
bool x_listed;          /* the files name X as a holder of the message */
byte newest = 2;
byte x_knows = 1;

Holdings memory;
Holdings store;
bool x_run;             /* the node holds a run that X timed */

mtype attempt = NONE;   /* the node's latest proof. ORPHANED: its welcome has outlived the session */
int claimed;            /* the chain in that proof */
bool joined;            /* the node has the key of the service's session */
int acknowledged;       /* the node's chain, as that session has it */

mtype order = NONE;     /* of the page that the node would carry out next */
Holdings page;
#ifdef OLD_PAGES_COUNT
byte old_page;
#endif

#define VALID (ledger.time | ledger.message)
#define X_SERVED (!REVOKES(ledger.chain, X))
#define COMPLETE (ledger.time && ledger.message && (ledger.x_holds || !x_listed || !X_SERVED))

inline copy_ledger(to, from) {
    to.time = from.time;
    to.message = from.message;
    to.x_holds = from.x_holds;
    to.chain = from.chain
}

inline new_key(key, for_x) {
    newest = 2 * newest;
    key = newest;
    x_knows = x_knows | (for_x -> newest : 0)
}

inline revoke(ecu) {
    if
    :: ecu == X && ledger.x_holds ->
        ledger.chain = ledger.chain * BASE + (ecu | ledger.time | ledger.message);
        ledger.message = 0;
        ledger.x_holds = false
    :: else -> ledger.chain = ledger.chain * BASE + (ecu | ledger.time)
    fi;
#ifndef TIME_KEYS_STAY
    ledger.time = 0
#endif
}

inline end_session() {
    joined = false;
    acknowledged = 0
}

inline restart_service() {
    end_session();
    attempt = (attempt == ADMITTED || attempt == ORPHANED -> ORPHANED : NONE);
    claimed = (attempt == NONE -> 0 : claimed)
}

inline offer(new_order, new_keys, new_chain) {
    order = new_order;
    page.keys = new_keys;
    page.chain = new_chain
}

active proctype world() {
    if
    :: x_listed = true; ledger.x_holds = true; backup.x_holds = true; x_knows = 3
    :: true
    fi;
    offer(NONE, 0, 0);

    do
    :: atomic {
        if
        /* The operator. */
        :: !FULL(ledger.chain) && !REVOKES(ledger.chain, X) -> revoke(X)
        :: !FULL(ledger.chain) && !REVOKES(ledger.chain, Y) -> revoke(Y)
        :: copy_ledger(backup, ledger)
        :: copy_ledger(ledger, backup);
#ifndef BACKUP_KEYS_STAY
            ledger.time = 0; ledger.message = 0; ledger.x_holds = false;
#endif
            restart_service()
        :: x_listed = !x_listed; restart_service()

        /* The service. A rotation is one step here; keychange.pml has its parts. */
        :: !ledger.time && newest < LAST_KEY -> new_key(ledger.time, X_SERVED)
        :: newest < LAST_KEY ->
            ledger.x_holds = x_listed && X_SERVED;
            new_key(ledger.message, ledger.x_holds)
        :: ledger.message && x_listed && X_SERVED ->
            ledger.x_holds = true;
            x_knows = x_knows | ledger.message
        :: restart_service()
        :: attempt == PROVED && ADMITS -> end_session(); attempt = ADMITTED
        :: joined && order == NONE && COMPLETE ->
            if
            :: LENGTH(acknowledged) < LENGTH(ledger.chain) ->
                offer(REVOKE, memory.keys & VALID, ledger.chain);
                acknowledged = ledger.chain
            :: else -> offer(KEYS, VALID, 0)
            fi

        /* The node. */
        :: attempt = PROVED; claimed = memory.chain
        :: (attempt == ADMITTED || attempt == ORPHANED) && WELCOME_FITS ->
            joined = attempt == ADMITTED;
            acknowledged = (joined -> claimed : 0);
            attempt = NONE; claimed = 0;
            offer(NONE, 0, 0)
        :: order == REVOKE ->
            memory.chain = page.chain;
            memory.keys = memory.keys & page.keys;
#ifndef RUNS_STAY
            x_run = false;
#endif
            offer(NONE, 0, 0)
        :: order == KEYS ->
#ifdef OLD_PAGES_COUNT
            old_page = (old_page -> old_page : page.keys);
#endif
            memory.keys = page.keys;
            offer(NONE, 0, 0)
#ifdef OLD_PAGES_COUNT
        :: old_page && joined -> memory.keys = old_page
#endif
        :: store.keys = memory.keys; store.chain = memory.chain
#ifdef TWO_WRITES
        :: store.chain = memory.chain
#endif
        :: true ->  /* it restarts */
            memory.keys = store.keys; memory.chain = store.chain; x_run = false;
            end_session(); attempt = NONE; claimed = 0;
            offer(NONE, 0, 0)

        /* X answers the node's request for the time. */
        :: memory.keys & x_knows -> x_run = true
        fi;

        assert(!REVOKES(memory.chain, X) || !((memory.keys & x_knows) || x_run));
        assert(!REVOKES(store.chain, X) || (REVOKES(memory.chain, X) && !(store.keys & x_knows)));
        assert(!joined || EXTENDS(ledger.chain, memory.chain))
    }
    od
}
