"""A bus under static keys, on which A sends Door to B, and M is the master."""

from tests.support import message

DBC = "BU_: A B M\n" + message("Door", 0x100) + message("Other", 0x110, sender="M", receivers="A")
COUNTED = ["autosar-1", "autosar-3"]


def toml(profile, more="", top=""):
    keys = f'profile = "{profile}", key = "k", data_id = 1, cycle_ms = 10{more and ", "}{more}'
    master = 'sync.master = "M"\n' if profile in ("autosar-3", "toyota") else ""
    return f"{master}{top}\nmessages.Door = {{ {keys} }}\n"


def lost(b, frames, seconds=0.01, settle_s=0.05):
    before = b.world.observer.delivered
    for _ in range(frames):
        b.send(seconds=seconds)
    b.wait(settle_s)
    return frames - (b.world.observer.delivered - before)


def count(b, name, event):
    return b[name].machine.count(event)
