"""The messages that a node neither sends nor delivers, because its files cannot vouch for them."""

from collections.abc import Callable, Iterator, Mapping

from dbc.message import Message, Secured
from dbc.model import Role
from keymgmt.events import Event, Report
from keymgmt.session.derivation import clearance_subject

_AWAITS_FINISH = (
    "ECUs with earlier files may still send secoc's own frames under its id; run `secoc keys finish`"
)
_AWAITS_EDIT = (
    "ECUs with earlier files may still send secoc's own frames under its id; "
    "once none is left, remove the id from `former_ids`, `former_key_ids` or `former_time_ids`"
)


class Blockade(Mapping[Message, str]):
    """Each with the reason. `on_change` is called when a review has changed which they are."""

    def __init__(self, role: Role, report: Report, on_change: Callable[[], None]) -> None:
        self._report, self._on_change = report, on_change
        self.reasons: dict[Message, str] = {}
        own = {*role.sends, *role.receives}
        for message in (each for bus in role.buses for each in bus.messages.values() if each.blocked):
            if message in own or not isinstance(message, Secured):
                self.block(message, message.blocked)
        self._waiting = [each for bus in role.buses for each in bus.on_former_ids if not each.blocked]
        self._moving_in = [each for bus in role.buses for each in bus.on_moved_ids if not each.blocked]
        if role.name and not role.has_session_keys:  # it never hears from the key service
            for message in (*self._waiting, *self._moving_in):
                self.block(message, _AWAITS_EDIT)

    def __getitem__(self, message: Message) -> str:
        return self.reasons[message]

    def __iter__(self) -> Iterator[Message]:
        return iter(self.reasons)

    def __len__(self) -> int:
        return len(self.reasons)

    def block(self, message: Message, why: str) -> None:
        self.reasons[message] = why
        self._report(Event("blocked", why, bus=message.bus, message=message.name))

    def review(self, held: Callable[[str], object]) -> None:
        """Call it when the node's keys have changed. The service clears a former id with a key of its own."""
        changed = [each for each in self._waiting if bool(held(clearance_subject(each))) == (each in self)]
        for message in changed:
            if message in self:
                self._unblock(message)
            else:
                self.block(message, _AWAITS_FINISH)
        if changed:
            self._on_change()

    def follow_moves(self, *, serving: bool) -> None:
        """Whether the ids that an update has moved still serve secoc."""
        for message in self._moving_in:
            if serving and message not in self:
                self.block(message, _AWAITS_FINISH)
            elif not serving and self.get(message) == _AWAITS_FINISH:
                self._unblock(message)
        self._on_change()

    def _unblock(self, message: Message) -> None:
        del self.reasons[message]
        self._report(Event("unblocked", bus=message.bus, message=message.name))
