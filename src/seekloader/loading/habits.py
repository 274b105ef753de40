"""Ways to drive a loader that are harmless under torch's and not under ours. They are told of."""

import threading
import time

from seekloader.core.errors import Notices
from seekloader.core.history import Place
from seekloader.core.progress import Progress
from seekloader.loading.options import Options
from seekloader.rng import drawn_from_elsewhere

_LOOKS, _LOOK = 8, 0.005  # seconds
_LONGEST_PAUSE = 0.5


class LoopWatch:
    """One for each loader."""

    def __init__(self, notices: Notices) -> None:
        self.active = True
        """Whether `before_step` has anything left to look for."""
        self._notices, self._builder, self._looks = notices, threading.get_ident(), 0
        self._failed_at: tuple[int, ...] = ()
        self._failures = 0

    def before_step(self, options: Options, progress: Progress) -> None:
        """A fetch in one thread takes the global generators from under a loop in another."""
        thread = threading.get_ident()
        if thread == self._builder or thread == threading.main_thread().ident:
            return
        if not progress.midway or options.num_workers or options.rng is None:
            return
        self._looks += 1
        self.active = self._looks < _LOOKS
        if drawn_from_elsewhere(_LOOK):
            self.active = False
            self._notices.tell(
                "threads",
                "One thread iterates this loader while another draws random numbers. With no "
                "workers, a fetch seeds the global generators and puts them back, so the other "
                "thread's draws repeat and ignore its own seed. Pass num_workers=1, or rng=None.",
            )

    def failed(self, place: Place, error: Exception) -> None:
        """Torch's iterator moves on after an error, and so a loop may just try again."""
        self._failures = self._failures + 1 if place[:3] == self._failed_at else 1
        self._failed_at = place[:3]
        if self._failures > 2:
            # Each try starts new workers, which must not take up the whole machine.
            time.sleep(min(0.05 * self._failures, _LONGEST_PAUSE))
        elif self._failures == 2:
            self._notices.tell(
                "stuck",
                f"Step {place.step} has failed a second time ({type(error).__name__}). The loader "
                "stays before a batch that fails, so trying again does not get past it. Pass "
                "max_errors= to replace unreadable rows, or call loader.skip(samples).",
            )
