"""The clock of every live node. The pump and the C node's Linux port read the same one."""

import time
from functools import partial

# Unlike `time.monotonic`, it goes on while the machine is suspended, as the bus's time does.
now = partial(time.clock_gettime, time.CLOCK_BOOTTIME)


def wall_time_of(moment: float) -> float:
    return time.time() - (now() - moment)
