"""One tracker, as the publisher sees it: its threads, and the hook on the end of its run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..faults import Notes
from ..trackers.base import Bulletin, Pulse, Tracker
from ..trackers.courier import Courier


class Outlet:
    def __init__(self, tracker: Tracker, notes: Notes, on_end: Callable[["Outlet", bool], None]) -> None:
        self.tracker = tracker
        self.ending = False  # its run is about to end, while another tracker's goes on
        self.bulletins = Courier[Bulletin](tracker, tracker.send, notes)
        self.pulses = Courier[Pulse](tracker, tracker.pulse, notes) if tracker.wants_pulse else None
        self._couriers = [courier for courier in (self.pulses, self.bulletins) if courier]
        self._unhook = tracker.on_end(partial(on_end, self))

    def post(self, bulletin: Bulletin) -> None:
        self.tracker.closing = bulletin.final or self.ending
        self.bulletins.post(replace(bulletin, final=self.tracker.closing))

    def wait(self, deadline: float) -> bool:
        """Whether everything has arrived."""
        return all([courier.wait(deadline) for courier in self._couriers])  # noqa: C419 (wait for each)

    def report_silence(self) -> None:
        self.bulletins.report_silence()

    def stop(self) -> None:
        self._unhook()
        self.tracker.abandoned = True
        for courier in self._couriers:
            courier.stop()
