"""One training epoch: keeps Lightning's batch count true, and knows what a checkpoint must save."""

from collections.abc import Callable
from contextlib import ExitStack
from math import inf
from typing import Any, NamedTuple

from seekloader import Driver
from seekloader.integrations.common import of_all_ranks
from seekloader.integrations.lightning.loaders import TrainLoaders, limited
from seekloader.integrations.lightning.padding import PausableMetrics, is_padding
from seekloader.integrations.lightning.record import FitRecord, FitStage, SavedFit
from seekloader.loader.driver import BatchInfo


class _Mark(NamedTuple):
    """A point between two batches, with no gradient waiting for the optimizer."""

    batch: int
    total: int
    logged: int
    states: list[Any]


class _BatchStart(NamedTuple):
    """The counters as they stood before the latest batch."""

    index: int  # type: ignore[assignment]
    total: int
    logged: int
    global_step: int
    after: Callable[[], list[Any]] | None
    """The states after this batch, if Lightning reads one batch ahead."""


def set_counters(tracker: Any, count: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), count))


class FitEpoch:
    def __init__(
        self, trainer: Any, loaders: TrainLoaders, record: FitRecord, metrics: PausableMetrics
    ) -> None:
        self.loaders, self.number = loaders, record.epoch
        self._drivers = [Driver(loader) for loader in loaders.ours]
        self.validated = record.validated
        self.resumed = record.stage in ("inside", "over")
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop
        self._progress = self._loop.batch_progress
        self._stage, self._built = record.stage, record.built
        self._safe = _Mark(record.batch, record.total, record.logged, [])
        self._batch: _BatchStart | None = None
        self._running = False
        self._metrics, self._step = metrics, ExitStack()
        self._read_ahead: list[tuple[Driver, BatchInfo | None]] = []
        self._newest: list[tuple[Driver, BatchInfo | None]] = []  # while those are shown
        self._shared: dict[int, list[Any]] = {}
        self.measure()

    def measure(self) -> None:
        """Lightning takes the loaders' lengths once. Bring all that it derived up to date."""
        trainer, loaders = self._trainer, self.loaders
        loaders.measure()
        limits = [limited(length, trainer.limit_train_batches) for length in loaders.lengths]
        if limits != loaders.combined.limits:
            loaders.combined.limits = limits
            batches = trainer.fit_loop.max_batches = loaders.join(limits)
            by_fraction = trainer.val_check_batch and isinstance(trainer.val_check_interval, float)
            if by_fraction and batches != inf:
                trainer.val_check_batch = max(int(batches * trainer.val_check_interval), 1)

    def start(self, lightnings_start: Callable[[Any], None], fetcher: Any) -> None:
        """Stands around the epoch loop's `on_run_start`."""
        over, combined = self._stage == "over", self.loaders.combined
        self.loaders.settle(self._stage)
        self._stage = "over" if over else "inside"
        self._safe = self._safe._replace(states=self.loaders.states())
        self._running = True
        self.measure()
        batch = self._safe.batch
        taken = self.loaders.taken(batch)

        self._progress.reset_on_run()
        iterator = combined._iterator
        lightnings_start(fetcher)
        if combined._iterator is iterator and not over:
            iter(fetcher)  # Lightning would go on with one made before the loaders were placed.
        self.loaders.mark_cycled()
        set_counters(self._progress.current, batch)
        fetcher.fetched += batch
        if fetcher.length is not None:
            fetcher.length = self._trainer.num_training_batches
            fetcher.done = False

        if over or not self._align(fetcher, batch, taken):
            self._end(fetcher, trained_last=over)
        if not self.validated and self._loop._should_check_val_fx(fetcher):
            self._loop.on_advance_end(fetcher)
            self._loop._batches_that_stepped = self._safe.logged
        self.validated = True

    def advance(self, lightnings_advance: Callable[[Any], None], fetcher: Any) -> None:
        """Stands around the epoch loop's `advance`, which fetches a batch and trains on it."""
        if self._counts():
            self._safe = self._here()
        self._batch = None
        # The loop may have called exclude(), skip() or seek().
        if self.loaders.follow_exclusions(fetcher.fetched):
            self.measure()
            if fetcher.length is not None:
                fetcher.length = self._trainer.num_training_batches
        if len(self.loaders.lengths) == 1:
            counted = fetcher.fetched
            if not self._align(fetcher, counted, self.loaders.taken(counted)):
                self._end(fetcher, trained_last=False)
                self._loop._batches_that_stepped -= 1  # Lightning is about to count a batch.
                return
        after, self._read_ahead = None, []
        if getattr(fetcher, "batches", None):
            self.loaders.check_read_ahead()
            after = self.loaders.bookmark()
            self._read_ahead = [(driver, driver.info.batch) for driver in self._drivers]
        counters = (self._progress.current.ready, self._progress.total.ready)
        logged = self._loop._batches_that_stepped
        self._batch = _BatchStart(*counters, logged, self._trainer.global_step, after)
        self.validated = False
        try:
            lightnings_advance(fetcher)
        except StopIteration:
            self._stage, self.validated = "over", True
            raise
        finally:
            self._step.close()
            self._newest = []
            for driver in self._drivers:
                driver.mark_trained()

    def begin_step(self) -> None:
        """The batch has been fetched, and so may the next one have been."""
        loaders = self.loaders
        for driver, step in self._read_ahead:
            self._newest.append((driver, driver.info.batch))
            self._step.enter_context(driver.override(batch=step))
        steps = (driver.info.batch for driver in self._drivers)
        if all(map(is_padding, steps)) and len(loaders.ours) == len(loaders.combined.flattened):
            self._metrics.pause()
            self._step.callback(self._metrics.resume)

    def share(self) -> None:
        """Collective: exchange the states that a checkpoint on exception may need next.

        By then the other ranks are stuck in some other collective, or dead.
        """
        safe = self._safe
        mark = self._here() if self._batch else safe._replace(states=self.saved().states)
        kept = {safe.total: self._shared[safe.total]} if safe.total in self._shared else {}
        self._shared = {**kept, mark.total: of_all_ranks(mark.states, mark.total)}

    def shared(self, saved: SavedFit) -> list[Any] | None:
        return self._shared.get(saved.record.total)

    def saved(self) -> SavedFit:
        """The place that the model's weights stand for."""
        stage: FitStage = self._stage
        validated = self.validated
        if not self._running:
            mark = self._safe._replace(states=self.loaders.states())
        elif stage == "over" or self._trained_last():
            stage = "over"
            mark = self._here() if self._processed() else self._safe
            mark = mark._replace(states=self.loaders.states())
        elif self._counts():
            mark = self._here()
            if self._batch and self._batch.after:
                self.loaders.check_bookmarked()
        else:
            mark, validated = self._safe, validated if self._batch is None else True
        if (
            stage == "over"
            and self._trainer.fit_loop.epoch_progress.current.processed > self.number
        ):
            stage = "after"
        place = (stage, self.number, mark.batch, mark.total, mark.logged)
        return SavedFit(
            FitRecord(*place, validated, self._built, self.loaders.first_epochs), mark.states
        )

    def _align(self, fetcher: Any, counted: int, taken: int) -> bool:
        """Move Lightning's count to `taken`, and say whether the epoch has batches left."""
        if taken != counted:
            fetcher.fetched = taken
            # A step that takes `dataloader_iter` may read several batches, and counts as one.
            whole_steps = hasattr(fetcher, "iterator_wrapper")
            steps = self._progress.current.ready
            set_counters(self._progress.current, min(steps, taken) if whole_steps else taken)
        return bool(taken < self._trainer.num_training_batches)

    def _end(self, fetcher: Any, trained_last: bool) -> None:
        """Leave the loop as its last batch would have."""
        if (batches := self._trainer.num_training_batches) != inf:
            set_counters(self._progress.current, batches)
        self._stage = "over"
        self._progress.is_last_batch = fetcher.done = True
        if not trained_last:
            self.validated = False
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def _processed(self) -> bool:
        return self._batch is not None and self._progress.total.processed > self._batch.total

    def _counts(self) -> bool:
        """Whether the latest batch is in the weights."""
        if self._batch is None:
            return False
        if self._trainer.global_step > self._batch.global_step:
            return True
        return self._processed() and not self._trainer.lightning_module.automatic_optimization

    def _trained_last(self) -> bool:
        progress = self._progress
        last = progress.current.ready == self._trainer.num_training_batches
        return self._processed() and (last or progress.is_last_batch)

    def _here(self) -> _Mark:
        """The point after the latest batch."""
        batch = self._batch
        assert batch is not None
        after = None if self._progress.is_last_batch else batch.after
        with ExitStack() as stack:
            for driver, step in self._newest:  # Changes take effect after the batch read ahead.
                stack.enter_context(driver.override(batch=step))
            states = self.loaders.states() if after is None else after()
        return _Mark(batch.index + 1, batch.total + 1, batch.logged + 1, states)
