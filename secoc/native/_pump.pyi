from secoc.native.records import PumpTable, Shape, Standing

# A hop's subject, the id, data and flags, and the line's timestamp, channel and direction
_Delivery = tuple[int, int, bytes, int, float, str, str]

def new_clock() -> object: ...
def new_counter(clock: object, gap_period: int, gap_wraps: int, /) -> object: ...
def aes_library() -> str: ...

class Pump:
    """Whatever takes a frame returns an Outcome. `now` counts only until `start`."""

    def __init__(self, link_count: int, end_count: int, /) -> None: ...
    def describe_link(self, link: int, fd: bool, queue_frames: int, max_age_s: float, /) -> None: ...
    def describe_end(self, end: int, shape: Shape, /) -> None: ...
    def load(self, table: PumpTable, /) -> None: ...
    def update(self, times: list[tuple[object, int, int, float]], standings: list[Standing], /) -> None:
        """All at once. A time is a clock, its period, its floor, and until when it is trusted."""

    def attach(self, link: int, descriptor: int, softcan: bool, /) -> None: ...
    def detach(self, link: int, /) -> None: ...
    def link_state(self, link: int, /) -> tuple[int, bool, int]:
        """How many frames are queued, whether the controller is off the bus, and how many were ever sent."""

    def set_bus_off(self, link: int, bus_off: bool, /) -> None:
        """What the driver says. From then on, a frame that arrives no longer ends bus-off."""

    def waiting(self, link: int, can_id: int, /) -> int: ...
    def start(self) -> None: ...
    def stop(self) -> None:
        """For good: it lets go of its links and wipes its keys."""

    def step(self, now: float, /) -> None:
        """One turn, in place of `start`."""

    def deadline(self) -> float: ...
    def bell(self) -> int:
        """A descriptor that is readable while there is something to take."""

    def take(self, now: float, /) -> tuple[int, int, int, bytes, int, float] | None:
        """An Item, its subject, the id, data and flags, and when it arrived. The last item is then done."""

    def unmute(self) -> None:
        """After one item of news, there is no other until this is called."""

    def collect(self) -> list[tuple[int, int, int]]:
        """The row, column and number of each count since the last call."""

    def vitals(self, end: int, /) -> tuple[float, float]:
        """When its latest verified frame arrived, and when the latest one failed."""

    def suspect(self, end: int, outcome: int, /) -> tuple[int, bytes, int] | None: ...
    def transmit(self, link: int, can_id: int, data: bytes, flags: int, now: float, /) -> int: ...
    def pass_on(self, link: int, can_id: int, data: bytes, flags: int, now: float, /) -> int:
        """Route a frame that the J1939 guard has let through."""

    def receive(self, end: int, can_id: int, data: bytes, flags: int, now: float, /) -> int: ...
    def send(self, end: int, can_id: int, payload: bytes, flags: int, now: float, /) -> int: ...
    def scan(
        self,
        chunk: bytes,
        offset: int,
        form: tuple[int, float, bool],
        channels: list[tuple[str, int]],
        now: float,
        timestamp: float,
        due: float,
        longest_gap_s: float,
        deliveries: list[_Delivery],
        /,
    ) -> tuple[int, int, float, float, str | None, str]:
        """Run whole records of a log, until one needs Python or the time `due` has come.

        Returns the new offset, the number of lines, `now`, and the last timestamp, channel and direction.
        """
