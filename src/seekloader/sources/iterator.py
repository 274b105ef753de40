"""The only iterator: it begins a pass, asks for each step, and hands the batch over."""

import sys
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Protocol

from torch._C._autograd import _profiler_enabled
from torch.profiler import record_function

from seekloader.samplers.standalone import SUPERSEDED
from seekloader.sources.rank_check import RankCheck
from seekloader.sources.resizing import follow_batch_sampler
from seekloader.sources.source import Offer, Pass, Source
from seekloader.state.ledger import BatchInfo
from seekloader.workers.device import DeviceCopier
from seekloader.workers.options import Options

# Profilers' tools know a loader's time by these names of torch's.
_SPANS = (
    "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__",
    "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
)


class PassHook(Protocol):
    """Follows one pass, for a framework."""

    def hand_over(self, batch: Any, step: BatchInfo) -> Any:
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
        batches = super().__new__(cls, list.pop, _Stepper(source, options, hook, ranks))
        batches._source = source
        return batches

    def __len__(self) -> int:
        follow_batch_sampler(self._source)
        return self._source.count(whole=True)


class _Stepper:
    """Yields each batch in a list of its own. Nothing happens until the first is asked for."""

    _at_exit = staticmethod(sys.is_finalizing)

    def __init__(
        self, source: Source, options: Options, hook: PassHook | None, ranks: RankCheck | None
    ) -> None:
        self._source, self._options, self._hook, self._ranks = source, options, hook, ranks
        self._run, self._ledger = source.run, source.run.ledger
        self._pass: Pass | None = None
        self._check: RankCheck | None = None  # once this pass has begun
        self._number: int | None = None  # of the pass
        self._epoch: int | None = None
        self._version: int | None = None  # of the progress that `_steps` were planned for
        self._steps: Iterator[Offer] = iter(())
        self._has_failed = self._has_ended = self._is_restarted = False
        self._last_holder: list[Any] | None = None
        self._returned_at: float | None = None
        self._copier = None if options.device is None else DeviceCopier(options.device)

    def __iter__(self) -> "_Stepper":
        return self

    def __next__(self) -> list[Any]:
        timings, asked_at = self._options.timings, perf_counter()
        try:
            if _profiler_enabled():
                with record_function(_SPANS[self._options.num_workers > 0]):
                    holder = self._next()
            else:
                holder = self._next()
            timings.batches += 1
            return holder
        finally:
            returned_at, self._returned_at = self._returned_at, perf_counter()
            timings.wait += self._returned_at - asked_at
            if returned_at is None:
                timings.passes += 1
                timings.first_wait += self._returned_at - asked_at
            else:
                timings.step += asked_at - returned_at

    def _next(self) -> list[Any]:
        with self._run.dataset_epochs:
            try:
                holder = self._advance()
            except BaseException as error:
                if self._is_latest():
                    self.interrupt()
                    self._has_failed = isinstance(error, Exception)
                raise
        if holder is None:
            self._close(finished=True)
            if self._check is not None and self._is_latest():
                assert self._pass is not None
                self._check.finish(self._run, self._pass)
            raise StopIteration
        return holder

    def __del__(self) -> None:
        if not self._at_exit():  # By then, modules have lost their names.
            self._close(finished=False)

    def _advance(self) -> list[Any] | None:
        run, ledger = self._run, self._ledger
        if ledger.untaken:  # It may be an earlier iterator that has offered that batch.
            (run.iterator() or self).interrupt()
        follow_batch_sampler(self._source)
        running = self._begin() if self._number is None else self._pass
        if self._has_ended or self._last_holder == []:
            return None
        progress = ledger.progress
        if progress.passes != self._number:
            raise RuntimeError(SUPERSEDED)
        assert running is not None
        run.threads.before_step(self._options, progress.midway)
        if self._has_failed:
            self._has_failed = False
            if running.skip_failed():
                self._has_ended = True
                return None
        if ledger.progress.version != self._version:
            self._plan(running)
        if (offer := next(self._steps, None)) is None:
            self._has_ended = True
            return None
        if ledger.progress.version != self._version:  # Another thread has changed what comes next.
            return self._advance()
        holder, info = offer.holder, offer.info
        if self._check is not None and not self._check.is_done:
            self._check.step(self._source, running, info)
        if self._copier is not None:
            holder[0] = self._copier.deliver(holder[0])
            self._copier.prefetch(None if info.ends_pass else run.executor.next_batch())
        if self._hook is not None:
            holder[0] = self._hook.hand_over(holder[0], info)
        if info.ends_pass:  # Frameworks never exhaust an iterator, so this is the time to tidy up.
            run.executor.end(in_use=True)
            run.dataset_epochs.end_pass()
        self._last_holder = holder if info.ends_pass else None
        return ledger.offer(holder, info, offer.readers)

    def _begin(self) -> Pass:
        if self._ranks is not None:
            self._ranks.before(self._run)
        self._pass = self._source.begin(self._options)
        self._run.note_iterator(self)
        if self._is_restarted:
            self._ledger.count_as_continued()
        progress = self._ledger.progress
        self._number, self._has_ended = progress.passes, not progress.open
        if self._ranks is not None and not self._has_ended:
            self._ranks.begin(self._source)
            self._check = self._ranks
        return self._pass

    def _plan(self, running: Pass) -> None:
        """Plan from the cursor on, unless it has moved past this pass's epoch."""
        self._steps = iter(())
        running.align()
        if self._check is not None:
            self._check.replanned()
        epoch = self._ledger.progress.cursor.epoch
        if self._epoch is None or epoch <= self._epoch:
            self._steps = running.steps()
            self._epoch, self._version = epoch, self._ledger.progress.version

    def restart(self) -> None:
        """A place has been restored on other ranks. If it is in this epoch, go on in a new pass."""
        self._check, progress = None, self._ledger.progress
        if self._pass is None or not (progress.open and self._is_latest()):
            return
        self._steps = iter(())
        self._pass.close(finished=False)
        self._ledger.end(finished=False)
        self._pass = self._version = self._last_holder = None
        self._has_failed, self._is_restarted = False, True
        self._has_ended = self._epoch is not None and progress.cursor.epoch > self._epoch
        if not self._has_ended:
            self._number = None

    def interrupt(self) -> None:
        """Drop what was planned and read ahead. The next step is planned anew."""
        self._ledger.interrupt()
        self._steps = iter(())
        if self._pass is not None:
            self._pass.interrupt()
        if self._check is not None:
            self._check.interrupt(self._run)

    def _close(self, finished: bool) -> None:
        if self._copier is not None:
            self._copier.drop()
        with self._run.dataset_epochs:
            self._steps = iter(())
            if self._pass is not None and self._is_latest():
                if self._ledger.untaken:
                    self.interrupt()
                self._ledger.count_committed_peek()
                self._pass.close(finished)
                self._run.dataset_epochs.end_pass()
                self._ledger.end(finished)
                if self._check is not None:
                    self._check.leave(self._run)
            elif self._is_restarted and self._is_latest():  # No step was left for the new ranks.
                self._ledger.end(finished)
            if self._hook is not None:
                self._hook.close()

    def _is_latest(self) -> bool:
        return self._number == self._ledger.progress.passes
