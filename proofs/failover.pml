/* Failover: two timekeepers and an ordinary node. Any of the three may be a sender or a receiver.
 *
 * Rules (keymgmt/session/time/: member, clock, runs and timekeeper):
 * - A node asks when its run falls silent, and on the beacon of a run that it does not follow.
 * - It holds every run in which it is answered, and follows the best answer to its latest nonce:
 *   that of the earlier timekeeper, and then that of the run which is not retiring.
 * - A timekeeper begins a run when its own request goes unanswered, and to replace its own run.
 *   The later one yields once the earlier has answered it.
 * - A node sends in its old run until a sync of the followed one says to switch.
 * - A run that is not followed is dropped when it falls silent, and that voids the nonce.
 *
 * The model has three acts.
 * 1. Faults. Each frame arrives at any later time, any number of times, or never. Any timer fires at
 *    any time, and anyone restarts. So both timekeepers may serve at once.
 * 2. The faults stop, though one timekeeper may stay off. Check: after ROUNDS rounds, one run is served,
 *    and every live node follows it and sends in it. In a round, each node acts once, in any order,
 *    and then the syncs go out. No timeout is shorter than a request and its answers.
 * 3. The timekeeper replaces its run. Check: at every step, everyone accepts the run that anyone sends
 *    in, and all end up in the new run.
 *
 * Floors and counters are left out. time.pml checks them, with runs served side by side as they are here.
 * A run is one bit, and a set of runs is a bit mask.
 */

#define NODES 3  /* the first two are the timekeepers, in the order of the list */
#ifndef RUNS
#define RUNS 2  /* that begin during the faults */
#endif
#ifndef ROUNDS
#define ROUNDS 2
#endif

#define UNANSWERED 4  /* worse than any standing */
#define STANDING(keeper, retiring) (2 * (keeper) + (retiring))

typedef Node {
    bool off;
    byte held;
    byte followed;
    byte sending;
    byte best = UNANSWERED;
    /* If it is a timekeeper. */
    byte serves;
    byte retires;           /* the old run, during a handover */
    /* On the bus: the runs in which its open nonce was answered. */
    byte answers;
    byte retiring_answers
}

Node nodes[NODES];
byte begun;         /* how many runs */
byte of_second;     /* the runs of the later timekeeper */
byte switched;      /* the runs for which a sync has said to switch */

#define N nodes[n]
#define KEEPER(one) (((one) & of_second) != 0)
#define ANNOUNCED (nodes[0].serves | nodes[1].serves)
#define RETIRING (nodes[0].retires | nodes[1].retires)
#define SERVED (ANNOUNCED | RETIRING)
#define ALL(test) ((nodes[0].off || test(0)) && (nodes[1].off || test(1)) && test(2))
#define SENT_IN (nodes[0].sending | nodes[1].sending | nodes[2].sending)
#define ACCEPTS_ALL(n) (nodes[n].sending && !(SENT_IN & ~nodes[n].held))
#define SETTLED(n) (nodes[n].followed == SERVED && nodes[n].sending == SERVED)

#ifdef NO_ASKING_ON_SILENCE
#define SILENT (!N.followed)
#else
#define SILENT (!(N.followed & SERVED))
#endif

#ifdef NO_ASKING_ON_BEACON
#define DOUBTS false
#else
#define DOUBTS (ANNOUNCED & ~N.followed)
#endif

#ifdef NO_TAKE_OVER
#define MAY_BEGIN (n == 0)
#else
#define MAY_BEGIN (n < 2)
#endif

inline new_nonce() {
    N.best = UNANSWERED;
    N.answers = 0;
    N.retiring_answers = 0
}

inline restart() {
    N.held = 0; N.followed = 0; N.sending = 0; N.serves = 0; N.retires = 0;
    new_nonce()
}

inline take(one, retiring) {
    N.held = N.held | one;
    if
    :: one && STANDING(KEEPER(one), retiring) <= N.best ->
        N.best = STANDING(KEEPER(one), retiring);
        N.followed = one
    :: else
    fi;
#ifdef SWITCH_AT_ONCE
    N.sending = N.followed;
#endif
    N.sending = (N.sending -> N.sending : N.followed);
#ifndef NO_YIELDING
    if
    :: n == 1 && N.best < STANDING(1, 0) -> N.serves = 0; N.retires = 0
    :: else
    fi
#endif
}

inline take_answers_of(keeper) {
    take(nodes[keeper].retires, 1);
    take(nodes[keeper].serves, 0)
}

inline begin() {
    N.retires = N.serves;
    N.serves = 1 << begun;
    of_second = of_second | (n -> N.serves : 0);
    begun++
}

inline switch_over() {
    switched = switched | N.serves;
    N.retires = 0
}

inline hear_sync(among) {
    N.sending = (N.followed & switched & among -> N.followed : N.sending)
}

inline drop(these) {
    N.held = N.held & ~(these);
    N.sending = (N.sending & N.held -> N.sending : N.followed);
    new_nonce()
}

/* What node n does in a round without faults. The two timekeepers' answers come in either order. */
inline act() {
    if
    :: !N.off && (SILENT || DOUBTS) ->
        new_nonce();
        if
        :: take_answers_of(0); take_answers_of(1)
        :: take_answers_of(1); take_answers_of(0)
        fi;
        if
        :: MAY_BEGIN && N.best == UNANSWERED -> begin(); take(N.serves, 0)
        :: else
        fi;
        new_nonce()
    :: else
    fi
}

inline round(gapless) {
    waiting = (1 << NODES) - 1;
    do
    :: waiting ->
        atomic {
            if
            :: waiting & 1 -> n = 0
            :: waiting & 2 -> n = 1
            :: waiting & 4 -> n = 2
            fi;
            waiting = waiting & ~(1 << n);
            act();
            n = 0;
            assert(!gapless || ALL(ACCEPTS_ALL))
        }
    :: else -> break
    od;
    atomic {
        for (n : 0 .. 1) { switch_over() }
        for (n : 0 .. NODES - 1) {
            hear_sync(SERVED);
            assert(!gapless || ALL(ACCEPTS_ALL))
        }
        for (n : 0 .. NODES - 1) { drop(~(SERVED | N.followed)) }
        n = 0
    }
}

active proctype world() {
    byte n;
    byte one;
    byte waiting;
    byte rounds;

    /* 1. Faults. */
    do
    :: atomic {
        select (n : 0 .. NODES - 1);
        if
        :: restart()
        :: new_nonce()
        :: n < 2 && begun < RUNS && !N.serves && N.best == UNANSWERED -> begin()
        :: n < 2 && begun < RUNS && (N.serves & switched) -> begin()
        :: n < 2 -> switch_over()
        :: N.answers = N.answers | nodes[0].serves; N.retiring_answers = N.retiring_answers | nodes[0].retires
        :: N.answers = N.answers | nodes[1].serves; N.retiring_answers = N.retiring_answers | nodes[1].retires
        :: hear_sync(N.held)
        :: select (one : 0 .. RUNS - 1);
            one = 1 << one;
            if
            :: N.answers & one -> take(one, 0)
            :: N.retiring_answers & one -> take(one, 1)
            :: N.held & ~N.followed & one -> drop(one)
            :: else
            fi
        fi;
        n = 0; one = 0
    }
    :: break
    od;

    /* 2. The faults stop. What was recorded is not played again. */
    atomic {
        for (n : 0 .. NODES - 1) { new_nonce() }
        if
        :: n = 0; restart(); N.off = true
        :: n = 1; restart(); N.off = true
        :: true
        fi;
        n = 0
    }
    for (rounds : 1 .. ROUNDS) { round(false) }
    assert(SERVED && ALL(SETTLED));

    /* 3. A handover. */
    atomic { n = KEEPER(SERVED); begin() }
    round(true);
    assert(ALL(SETTLED))
}
