"""Every timing of the key protocol and the carriers. docs/protocol.md says what they add up to.

The C node has the same ones, in the header that `tools/write_timings.py` makes from this file.
"""

# Asking for the time
REQUEST_RETRY_S = 0.02  # at first; it then doubles
LONGEST_REQUEST_RETRY_S = 1.0
ANSWER_SOON_S = 0.25  # an answer seldom takes longer
REQUEST_OPEN_S = 4.0  # after its first answer, for those of slower timekeepers
DOUBT_COST_S = 0.5  # of a request on a hint that anyone could have sent
ECHO_SPACING_S = 0.5
SILENT_PERIODS = 3.2  # with no sync, after which a run counts as lost
SYNC_REACH_PERIODS = 2  # how far a sync may leap, which allows for one that is lost
HOLD_S = 0.25  # how long a frame waits for the time

# Losing the time, or the place in a message's counter
UNBROKEN_PERIODS = 3  # out of step, a message with no time-out goes on if its gaps are shorter
STALL_S = 0.25  # a node that is so late has stood still, and asks for the time
SETTLING_S = 0.15  # after its start, senders may still be in a run or period that it cannot accept
LEAST_GAP_S = 0.032  # in less, no message outruns the counter bits that it sends

# Keeping the time
KEEPER_PATIENCE_S = 0.03  # of the first timekeeper with its own request
KEEPER_PATIENCE_STEP_S = 0.015  # more for each later one
KEEPER_UNABLE_WAIT_S = 0.5  # without keys or randomness
LONGEST_KEEPER_LAG_S = 3.0  # after it has yielded, it gives an earlier timekeeper more time
KEEPER_LAG_FOR_S = 60.0
REQUEST_REMEMBERED_S = 0.1  # how long a request waits for a run to begin
SHORTEST_PERIOD_S = 0.1
HANDOVER_S = 2.0  # from a run that is still served
TAKEOVER_S = 0.05  # from one that is not
LONGEST_TAKEOVER_S = 0.12
STRAGGLER_S = 0.025  # a takeover waits so long after each node that has asked
WAKE_PERIODS = 3  # beyond a receiver's window, so that a frame which was jammed before sleep is void

# Sleep
QUIET_S = 4.0
KEEPER_QUIET_S = 5.0
ANNOUNCE_S = 1.0
TRAFFIC_POLL_S = 0.5
TRAFFIC_POLL_STAGGER_S = 0.001  # or nodes that woke together would all say at once that they are awake

# Joining, at a node
HELLO_RETRY_S = 0.15  # at first; it then doubles
LONGEST_HELLO_RETRY_S = 2.0
WELCOME_WAIT_S = 1.0
LONGEST_PATIENCE_S = 16.0  # with a peer that answers, but slowly
PROMPT_SPACING_S = 0.5
SERVICE_WAIT_S = 0.3  # how long an opening program waits to hear of a service, if it may have keys for it
KEYS_WAIT_S = 3.0  # and then for those keys
MOVE_GRACE_S = 2.0  # by when every running node has the clearance that this one has
REPORT_GATHER_S = 0.1
LEAST_REPORT_SPACING_S = 1.0

# At the key service
CHALLENGE_SPACING_S = 0.02  # to one node
BAD_PROOF_PENALTY_S = 0.1  # each one costs an operation of the device key
PAGE_RETRY_S = 0.5  # at first; it then doubles
LONGEST_PAGE_RETRY_S = 4.0
BUSY_CHANNEL_RETRY_S = 0.1
PROBE_SPACING_S = 10.0
STORE_RETRY_S = 4.0  # how often a node that could not store its keys is made to try again
STORING_POLL_S = 0.1  # how often a node that is still storing them is asked
JOINING_S = 5.0  # after the service's start, by when every running node has joined
VOLATILE_WAIT_S = 2.0  # at each step in the change of a key that is never stored
OLD_KEY_GRACE_S = 1.0  # for what the sender had queued under the old key
UPDATE_STEP_S = 300.0  # each is a write of the store; a shorter drive does not count

# Carriers and key channels
COMPANION_WAIT_S = HOLD_S  # a C node keeps both kinds of frame in one queue
ISOTP_TIMEOUT_S = 1.0  # N_Bs and N_Cr
ISOTP_PROBE_S = 0.1  # N_Bs, once the receiver has let a transfer time out
STALE_S = 1.0  # what has waited so long is not routed, and gives way to a newer payload
SEGMENT_POLL_S = 0.001  # how often a sender looks whether its last block has left
KEY_TRANSFER_STALLED_S = 0.05
KEY_TRANSFER_TIMEOUT_S = 30.0  # far above ISO-TP's, for a starved CPU; a new message does not wait for it

# A C node
SAVE_DELAY_S = 5.0  # it stores a change after so long, if the service never says that it has no more
FLASH_RETRY_S = 1.0
RELEASE_PAUSE_S = 0.002  # between a few held sends and the next few

FAILURE_RETRY_S = 0.1  # after the HSM, the disk or the pool has failed
