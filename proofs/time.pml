/* Time: nonces, floors, periods and runs.
 *
 * Rules (keymgmt/session/time/ and secoc/core/freshness/periods.py):
 * - A run is new whenever a timekeeper begins one. It is never resumed, or continued by another.
 * - A node's first floor in a run is up to two below the period, and any later one is the next.
 *   A retry of its latest nonce gets the same floor again.
 * - A node takes a run only from an answer to its open nonce. A restart voids that nonce,
 *   and so does dropping any run.
 * - A run that is held keeps its floor and its counters, and its period only rises.
 * - A sender waits until its floor has begun. A receiver looks two periods either side of its
 *   clock, never below its floor, and never at or below the last value that it accepted.
 * - A timekeeper that hears a sync for a period which it has not begun serves that run no further.
 * - A node takes no sync that is more than two periods ahead of it.
 *
 * Checks:
 * - No (run, period, counter) is sent twice, or delivered twice.
 * - A sender sends only in a period that has been announced.
 *
 * The model has one node, which is a sender or a receiver. The receiver is offered every PDU of every
 * period that has been announced, which by the second check is all that any sender can have sent.
 * An ECU that is taken over announces periods too. The timekeeper hears that, or misses a leap.
 * That it misses a small step is the known gap.
 * Runs are served side by side in any combination, as by two timekeepers or during a handover.
 * Each frame is recorded, and arrives at any later time, any number of times, or never.
 * Time writes nothing to a store, so a power cut just clears memory.
 */

#ifndef RUNS
#define RUNS 2
#endif
#ifndef PERIODS
#define PERIODS 2
#endif
#define COUNTERS 2
#define LEAP (PERIODS + 3)  /* more than two ahead of any genuine period */

#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define VALUE(period, counter) ((period) * COUNTERS + (counter))

mtype = { NOBODY, OPEN_NONCE, OTHER_NONCE }

typedef Run {
    /* At its timekeeper. */
    bool served;
    byte period;            /* 0 until it begins */
    byte announced;         /* the highest period that a node can have taken from a sync, genuine or not */
    mtype asked = NOBODY;   /* the latest nonce in this node's name */
    byte given;             /* the floor for the open nonce */
    /* On the bus: any one answer to the open nonce. In a run that is held, another is only a sync. */
    byte told_period;
    byte told_floor;
    /* At the node. */
    byte floor;             /* 0 unless it is held */
    byte clock;
    byte last               /* the last value that was sent or accepted */
}

Run runs[RUNS];
bool sender;
byte watched;  /* any one use, which must not happen again. Runs are alike, so it is in the first */

#define R runs[r]

#ifdef KEY_IGNORES_RUN
#define THIS_USE R.last
#else
#define THIS_USE (R.last * RUNS + r)  /* each run has working keys of its own */
#endif

inline new_nonce() {
    for (i : 0 .. RUNS - 1) {
        runs[i].told_period = 0;
        runs[i].told_floor = 0;
        runs[i].given = 0;
        runs[i].asked = (runs[i].asked == NOBODY -> NOBODY : OTHER_NONCE)
    }
}

inline forget(n) {
    runs[n].floor = 0;
    runs[n].clock = 0;
    runs[n].last = 0
}

inline answer() {
    if
    :: R.asked == OPEN_NONCE
    :: R.asked == NOBODY -> R.given = 0
#ifdef LATER_FLOOR_IS_CURRENT
    :: R.asked == OTHER_NONCE -> R.given = R.period
#else
    :: R.asked == OTHER_NONCE -> R.given = R.period + 1
#endif
    fi;
    R.asked = OPEN_NONCE;
    R.told_period = R.period;
    if
    :: R.told_floor = MAX(R.given, R.period)
    :: R.given == 0 -> R.told_floor = MAX(1, R.period - 2)
    fi
}

inline take() {
    R.floor = (R.floor -> R.floor : R.told_floor);
#ifdef ANSWER_RESETS_COUNTERS
    R.last = 0;
#endif
#ifdef FLOOR_IS_TIME
    R.clock = MAX(R.clock, R.told_floor);
#endif
    R.clock = MAX(R.clock, R.told_period)
}

inline use() {
    assert(watched != THIS_USE);
    if
    :: !watched && r == 0 -> watched = THIS_USE
    :: true
    fi
}

#ifdef RECEIVER_IGNORES_FLOOR
#define IN_WINDOW (p + 2 >= R.clock && p <= R.clock + 2)
#else
#define IN_WINDOW (p + 2 >= R.clock && p <= R.clock + 2 && p >= R.floor)
#endif

active proctype world() {
    byte r;
    byte p;
    byte c;
    byte i;

    if
    :: sender = true
    :: sender = false
    fi;

    do
    :: atomic {
        select (r : 0 .. RUNS - 1);
        if
        /* The timekeeper of run r. */
        :: !R.period -> R.served = true; R.period = 1; R.announced = 1
        :: R.served && R.period < PERIODS -> R.period++; R.announced = MAX(R.announced, R.period)
        :: R.served -> answer()
        :: R.served -> R.asked = OTHER_NONCE; R.given = 0  /* a forged or replayed request */
        :: R.served -> R.served = false; R.asked = NOBODY; R.given = 0  /* it restarts, or yields */
#ifdef RUN_IS_RESUMED
        :: R.period -> R.served = true
#endif

        /* The ECU that is taken over. */
        :: R.period ->  /* it forges syncs, and the timekeeper hears one or is gone */
            R.announced = PERIODS;
#ifndef SPOILED_RUN_IS_SERVED
            R.served = false; R.asked = NOBODY; R.given = 0
#endif
#ifdef NODE_TAKES_A_LEAP
        :: R.period -> R.announced = LEAP  /* the timekeeper misses it */
#endif
#ifdef TIMEKEEPER_MISSES_A_STEP
        :: R.period -> R.announced = MAX(R.announced, R.period + 1)
#endif

        /* The node. */
        :: new_nonce()
        :: R.floor ->  /* it drops the run: on silence, before sleep, or to make room */
            forget(r);
#ifndef NONCE_SURVIVES_DROP
            new_nonce()
#endif
        :: true ->  /* it restarts */
            for (i : 0 .. RUNS - 1) { forget(i) }
#ifndef NONCE_SURVIVES_RESTART
            new_nonce()
#endif
        :: sender && R.floor && R.clock >= R.floor && R.last < VALUE(R.clock, COUNTERS - 1) ->
            R.last = MAX(VALUE(R.clock, 0), R.last + 1);
            use();
            assert(R.clock <= R.announced)
        :: R.told_floor -> take()
        :: R.floor ->  /* a sync or a PDU of period p reaches it */
            select (p : 1 .. R.announced);
            select (c : 0 .. COUNTERS - 1);
            if
#ifdef NODE_TAKES_A_LEAP
            :: p > R.clock -> R.clock = p
#else
            :: p > R.clock && p <= R.clock + 2 -> R.clock = p
#endif
            :: !sender && IN_WINDOW && VALUE(p, c) > R.last -> R.last = VALUE(p, c); use()
            :: else
            fi
        fi;
        r = 0; p = 0; c = 0; i = 0
    }
    od
}
