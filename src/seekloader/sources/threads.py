"""Refusing the two ways in which a thread that takes batches for the loop spoils a run."""

import threading
from typing import Any

from seekloader.seeding.rng import where_generators_stand
from seekloader.workers.options import Options


class ThreadCheck:
    """Notes which thread takes a loader's batches. A copy starts afresh."""

    def __init__(self) -> None:
        self._builder, self._main = threading.get_ident(), threading.main_thread().ident
        self._taker: int | None = None  # of the latest batch, unless that was the main thread
        self._generators: int | None = None
        self.any_may_save = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadCheck, (), {"any_may_save": self.any_may_save}

    def before_step(self, options: Options, midway: bool) -> None:
        """A fetch in one thread takes the global generators from under a loop in another."""
        if (thread := threading.get_ident()) == self._main:
            self._taker = None
            return
        self._taker = thread
        borrows = not options.num_workers and options.rng is not None and options.may_draw
        if thread == self._builder or not borrows:
            return
        if not midway:  # A pass's first step may draw the seed.
            self._generators = None
        elif self._generators is None:
            self._generators = where_generators_stand()
        elif self._generators != where_generators_stand():
            raise RuntimeError(
                "This loader is iterated in another thread than the one that built it, and the "
                "program draws random numbers meanwhile. With no workers, a fetch seeds the global "
                "generators and puts them back, so another thread's draws would repeat. Pass "
                "num_workers=1 or rng=None. If one thread does both, build the loader in it."
            )

    def before_saving(self) -> None:
        if self._taker not in (None, threading.get_ident()) and not self.any_may_save:
            raise RuntimeError(
                "Another thread takes this loader's batches, so a state saved here would count "
                "those that it holds ahead of training, and a resume would lose them. Pass "
                "auto_commit=False, and call loader.commit() once a batch is trained on. If that "
                "thread is the one that trains, save there, or pass checks=False."
            )
