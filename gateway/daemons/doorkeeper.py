"""What a gateway with `diagnose` routes needs from its host: certificates, the date, and an audit."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from dbc.errors import InputError
from dbc.model import Vehicle
from gateway.daemons.examiner import CLOCK_FILE, Authority, BackgroundExaminer, Calendar
from gateway.daemons.login_log import LoginLog
from keymgmt.events import Event, Report
from keymgmt.session.reports import REASONS
from keymgmt.storage.folder import store_folder
from secoc.runtime.live_node import LiveNode

Collect = Callable[[Event], bool]  # False if the collector does not run in this process


class Doorkeeper:
    def __init__(self, live: LiveNode, report: Report, collect: Collect) -> None:
        self._live, self._report, self._collect = live, report, collect
        folder = store_folder(live.vehicle, live.role.name)
        self._calendar = Calendar(folder / CLOCK_FILE, report)
        self._examiners: list[BackgroundExaminer] = []
        self._log = LoginLog(folder, live.vehicle_id, self._publish, self._keep_the_date)
        self.report: Report = self._log.take

    def examiner_for(self, vehicle: Vehicle) -> BackgroundExaminer:
        """Raises InputError if its CA is unusable."""
        self._examiners.append(BackgroundExaminer(Authority(vehicle), self._calendar, self._live.loop.soon))
        return self._examiners[-1]

    def close_all_but(self, examiner: BackgroundExaminer | None) -> None:
        for other in (each for each in self._examiners if each is not examiner):
            other.close()
        self._examiners = [examiner] if examiner else []

    def close(self) -> None:
        self.close_all_but(None)
        self._log.close()

    def _keep_the_date(self) -> None:
        with suppress(InputError):  # a log-in is then refused, with the cause
            self._calendar.today(save=False)

    def _publish(self, event: Event) -> None:
        """A collector in another process gets only the counts, over the key channel."""
        self._report(event)
        if event.kind not in REASONS:
            return
        detail, count = ": ".join(filter(None, (event.reason, event.detail))), event.count or 1
        reported = Event(
            "reported", detail, self._live.role.name, event.bus, None, event.kind, event.time, count=count
        )
        if not self._collect(reported) and (membership := self._live.station.membership):
            self._live.loop.call(partial(membership.note, event))
