"""What the tests of a clock, a timekeeper and a member share. T and U keep time, and A and B only ask."""

from dbc.model import TimeDomain
from keymgmt.session.time import frames
from keymgmt.session.time.frames import Beacon, RunId, TimeKind
from tests.rig import key

DOMAIN = TimeDomain("pt", ("T", "U", "S"), dict.fromkeys("ABSTU", "pt"))
SYNC_KEY, PAIR_KEY = key(b"s" * 16), key(b"p" * 16)
INSTANT = 1e-6


class TimeKeys:
    """A keyring that may lack either kind of key."""

    sync, pair = SYNC_KEY, PAIR_KEY

    def held(self, subject):
        return self.first(subject)

    def first(self, subject):
        return self.sync if subject.startswith("sync/") else self.pair

    def pair_key(self, bus, timekeeper, node):
        return self.pair


def run_of(timekeeper, number=0):
    return RunId("pt", timekeeper, bytes([number]) * 8)


def beacon(run, period=5, retiring=False):
    return frames.beacon_frames(SYNC_KEY, Beacon(run, period, retiring))


def answer(run, node, nonce, period=5, retiring=False):
    told = frames.answer_frame(PAIR_KEY, Beacon(run, period, retiring), period, node, nonce)
    return (*beacon(run, period, retiring), told)


def sync(run, period, switched=False):
    return frames.sync_frame(SYNC_KEY, run, period, switched=switched)


def kinds(sent):
    """Takes the frames out of the list."""
    names = [TimeKind(frames.kind_of(frame)).name for frame in sent]
    sent.clear()
    return " ".join(names).replace("BEACON_HEAD ", "").replace("REQUEST_HEAD ", "").replace("_TAIL", "")
