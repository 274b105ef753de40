"""The only pass: it begins, asks its source for each step, and hands the batch over."""

import sys
from collections.abc import Iterator
from typing import Any, Protocol

from seekloader.samplers.standalone import SUPERSEDED
from seekloader.sources.rank_check import RankCheck
from seekloader.sources.source import Offer, Source
from seekloader.state.ledger import Entry, Handout
from seekloader.workers.options import Options


class PassHook(Protocol):
    """Follows one pass, for a framework."""

    def hand_over(self, batch: Any, step: Handout) -> Any:
        """Return what the loop is to get. The ledger does not count this batch yet."""

    def close(self) -> None:
        """The pass has ended or has been dropped. It may be said more than once."""


class Batches(map):  # type: ignore[type-arg]
    """What `iter(loader)` returns. After an error it can be advanced again, as torch's.

    It is a `map` so that the last act of `next` runs in C: see `Ledger.offer`.
    """

    _source: Source

    def __new__(
        cls,
        source: Source,
        options: Options,
        hook: PassHook | None = None,
        ranks: RankCheck | None = None,
    ) -> "Batches":
        batches = super().__new__(cls, list.pop, _Pass(source, options, hook, ranks))
        batches._source = source
        return batches

    def __len__(self) -> int:
        return self._source.length()


class _Pass:
    """Yields each batch on a tray. Nothing happens until the first is asked for."""

    _at_exit = staticmethod(sys.is_finalizing)

    def __init__(
        self, source: Source, options: Options, hook: PassHook | None, ranks: RankCheck | None
    ) -> None:
        self._source, self._options, self._hook = source, options, hook
        self._ledger, self._ranks = source.ledger, ranks
        self._check: RankCheck | None = None  # once this pass has begun
        self._has_failed = False
        self._number: int | None = None  # of the pass
        self._epoch: int | None = None
        self._version: int | None = None  # of the progress that `_steps` were planned for
        self._steps: Iterator[Offer] = iter(())
        self._ended = False
        self._last_tray: list[Any] | None = None

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> list[Any]:
        with self._source.dataset_epochs:
            try:
                tray = self._advance()
            except BaseException as error:
                if self._is_latest():
                    self._interrupt()
                    self._has_failed = isinstance(error, Exception)
                raise
        if tray is None:
            self._close(finished=True)
            if self._check is not None and self._is_latest():
                self._check.finish(self._source)
            raise StopIteration
        return tray

    def __del__(self) -> None:
        if not self._at_exit():  # By then, modules have lost their names.
            self._close(finished=False)

    def _advance(self) -> list[Any] | None:
        source, ledger = self._source, self._ledger
        if ledger.untaken:
            self._interrupt()
        if self._number is None:
            if self._ranks is not None:
                self._ranks.before(source)
            source.begin(self._options)
            self._number, self._ended = ledger.progress.passes, not ledger.progress.open
            if self._ranks is not None and not self._ended:
                self._ranks.begin(source)
                self._check = self._ranks
        if self._ended or self._last_tray == []:
            return None
        progress = ledger.progress
        if progress.passes != self._number:
            raise RuntimeError(SUPERSEDED)
        source.threads.before_step(self._options, progress.midway)
        if self._has_failed:
            self._has_failed = False
            if source.move_on():
                self._ended = True
                return None
        if ledger.progress.version != self._version:
            self._plan()
        if (offer := next(self._steps, None)) is None:
            self._ended = True
            return None
        if ledger.progress.version != self._version:  # Another thread has changed what comes next.
            return self._advance()
        tray, step, readers = offer
        if self._check is not None and not self._check.is_done:
            self._check.step(source, step)
        if self._hook is not None:
            tray[0] = self._hook.hand_over(tray[0], step)
        if step.ends_pass:  # Frameworks never exhaust an iterator, so this is the time to tidy up.
            source.executor.end(in_use=True)
            source.dataset_epochs.end_pass()
        self._last_tray = tray if step.ends_pass else None
        progress = ledger.progress.handed(step.span, step.layout)
        return ledger.offer(tray, Entry(progress, readers, step))

    def _plan(self) -> None:
        """Plan from the cursor on, unless it has moved past this pass's epoch."""
        self._steps = iter(())
        self._source.align()
        epoch = self._ledger.progress.cursor.epoch
        if self._epoch is None or epoch <= self._epoch:
            self._steps = self._source.offers(self._options)
            self._epoch, self._version = epoch, self._ledger.progress.version

    def _interrupt(self) -> None:
        self._ledger.progress = self._ledger.progress.interrupted()
        self._steps = iter(())
        self._source.interrupt()
        if self._check is not None:
            self._check.interrupt(self._source)

    def _close(self, finished: bool) -> None:
        with self._source.dataset_epochs:
            self._end(finished)

    def _end(self, finished: bool) -> None:
        self._steps = iter(())
        if self._is_latest():
            if self._ledger.untaken:
                self._interrupt()
            self._ledger.count_committed_peek()
            self._source.end(finished)
            self._source.dataset_epochs.end_pass()
            self._ledger.progress = self._ledger.progress.closed(finished)
            if self._check is not None:
                self._check.leave(self._source)
        if self._hook is not None:
            self._hook.close()

    def _is_latest(self) -> bool:
        return self._number == self._ledger.progress.passes
