"""A fit with our loaders: places them at each epoch's start, and resumes from a checkpoint.

Lightning works out where it stopped by comparing counters, and gets several cases wrong. Here its
counters are set from the checkpoint's record instead, to one of two plain states: at an epoch's
start, or inside one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from seekloader import DataLoader, Driver, StateError
from seekloader.integrations.common import Loader, refuse_manual_commits, way_out
from seekloader.integrations.lightning import adoption
from seekloader.integrations.lightning.adoption import (
    adopt,
    concerns_us,
    framework_seed,
    nth_seed,
    ranks_can_talk,
    samplers_of,
    seed_of,
    verify,
)
from seekloader.integrations.lightning.epoch import FitEpoch, set_counters
from seekloader.integrations.lightning.loaders import FitPasses, TrainLoaders
from seekloader.integrations.lightning.padding import PausableMetrics
from seekloader.integrations.lightning.record import WAY_OUT, FitRecord, SavedFit
from seekloader.integrations.patching import Patches
from seekloader.objects.recognise import is_a


class FitCall:
    def __init__(self, trainer: Any, patches: Patches) -> None:
        self.pending: SavedFit | None = None
        """From a checkpoint, until the loaders have been built and restored."""
        self.epoch: FitEpoch | None = None
        self._trainer, self._loop, self._patches = trainer, trainer.fit_loop, patches
        self._seen = self._attached = False
        self._passes, self._on_loaders = FitPasses(self._loop), Patches()
        self._met: list[Loader] = []  # in this build of the loaders
        self._count = 0  # of those, and of other loaders with a native sampler
        self._copies: list[tuple[Loader, Loader]] = []
        self._seeds: list[int] = []  # of the loaders that were last trained on
        self._metrics = PausableMetrics(trainer, self._loop.epoch_loop._results, patches)
        patches.around(self._loop, "setup_data", self._setup_data)
        patches.around(self._loop, "reset", self._begin)

    def meet(self, loader: Any, split: bool) -> Any:
        """Lightning is setting up a train loader that is ours, or has a native sampler."""
        self._seen, strategy = True, self._trainer.strategy
        if not self._count:
            self.close()  # Those that are being replaced may go.
        number, self._count = self._count, self._count + 1
        if not isinstance(loader, DataLoader):
            adopt(loader, strategy, split, self._seed_for(number, framework_seed()))
            # Lightning sets the epoch after workers have pulled indices, and on no batch sampler.
            epoch = self._loop.epoch_progress.current.processed
            for sampler in samplers_of(loader):
                sampler.set_epoch(epoch if self.pending is None else self.pending.record.next_epoch)
            return loader
        refuse_manual_commits(loader, "Lightning's Trainer")
        if any(_share_a_place(loader, each) for each in self._met):
            first, loader = loader, _copy_of(loader, self._seed_for(number, loader.seed))
            self._copies.append((first, loader))
        else:
            adopt(loader, strategy, split, self._seed_for(number, framework_seed()))
        Driver(loader).bind(pad_streams=True)
        self._met.append(loader)
        self._on_loaders.on_pass(loader, self._passes)
        self._on_loaders.fix_batch_size(loader, "between epochs")
        if self.pending is not None:
            self._loop._combined_loader_states_to_load = []
        return loader

    def close(self) -> None:
        self._on_loaders.undo()
        self._met = []

    def saved(self) -> SavedFit | None:
        if self.pending is not None:
            # The resume has not happened yet, or has failed: hand on what was loaded.
            return self.pending if self._seen or self.pending.origin != "stock" else None
        return None if self.epoch is None else self.epoch.saved()

    def catch_up(self) -> None:
        """The program's first loader may have been built inside a `setup_data` that had begun."""
        if self._count:
            self._loop.setup_data()

    def begin_step(self) -> None:
        if self.epoch is not None:
            self.epoch.begin_step()
            self.share()

    def share(self) -> None:
        """Collective, where states differ by rank and an exception would be checkpointed."""
        if self.epoch is None or not self.epoch.loaders.per_rank:
            return
        wanted = any(map(_saves_on_exception, self._trainer.callbacks))
        if wanted and ranks_can_talk(self._trainer.strategy):
            self.epoch.share()

    def _seed_for(self, number: int, seed: int | None) -> int | None:
        """A loader that is built anew keeps the seed in its place, which checkpoints hold."""
        if number < len(self._seeds):
            return self._seeds[number]
        seed = self._seeds[0] if self._seeds else seed
        return None if seed is None else nth_seed(seed, number)

    def _begin(self, lightnings_reset: Callable[[], None]) -> None:
        self.catch_up()
        lightnings_reset()

    def _setup_data(self, lightnings: Callable[[], None]) -> None:
        """Lightning calls this before the fit and before each epoch. So may any hook."""
        if self.pending is not None:
            if not self._loop.is_resuming:  # Lightning has yet to load its counters.
                self._build(lightnings)
                return
            self._resume(lightnings, self.pending)
            self.pending = None
        loaders, last = self._build(lightnings), self.epoch
        number = self._loop.epoch_progress.current.processed
        if loaders is None:
            self.epoch = None
        elif last is None or last.loaders is not loaders or last.number != number:
            self._passes.put_back()
            follows = last is not None and last.number == number - 1
            loaders.begin(number, last.loaders if last and follows else None)
            loop = self._loop.epoch_loop
            counts = (loop.batch_progress.total.ready, loop._batches_that_stepped)
            self._enter(loaders, FitRecord("before", number, 0, *counts))

    def _build(self, lightnings: Callable[[], None]) -> TrainLoaders | None:
        self._passes.held, self._count = True, 0
        try:
            lightnings()
        finally:
            self._passes.held, self._count = False, 0
        combined = self._loop._combined_loader
        self._copies = [pair for pair in self._copies if pair[1] in self._met]
        if self.epoch is not None and self.epoch.loaders.combined is combined:
            return self.epoch.loaders
        if combined is None or not any(isinstance(each, DataLoader) for each in combined.flattened):
            return None
        adoption.require(self._loop, adoption.OF_FIT_DATA)
        if not hasattr(self._loop._data_fetcher, "iterator_wrapper"):  # which never reads ahead
            adoption.require(self._loop, ["_data_fetcher.batches"])
        return TrainLoaders(combined, self._passes)

    def _enter(self, loaders: TrainLoaders, record: FitRecord) -> None:
        if not self._attached:
            self._attached = True
            self._patches.around(self._loop.epoch_loop, "reset", self._reset)
            self._patches.around(self._loop.epoch_loop, "on_run_start", self._start)
            self._patches.around(self._loop.epoch_loop, "advance", self._advance)
        known = self.epoch is not None and self.epoch.loaders is loaders
        if not known:
            for loader in loaders.ours:
                verify(loader, self._trainer.strategy)
            self._seeds = [
                seed_of(each) for each in loaders.combined.flattened if concerns_us(each)
            ]
        if any(loader.topology.world_size > 1 for loader in loaders.ours):
            self._metrics.attach()
        built = self._loop._last_train_dl_reload_epoch
        record = record._replace(built=built if isinstance(built, int) else None)
        self.epoch = FitEpoch(self._trainer, loaders, record, self._metrics)
        self.share()

    def _reset(self, lightnings: Callable[[], None]) -> None:
        """A resumed epoch keeps its counts of optimizer and scheduler steps."""
        loop = self._loop.epoch_loop
        counters = (loop.automatic_optimization.optim_progress, loop.scheduler_progress)
        kept = [each.state_dict() for each in counters]
        lightnings()
        if self.epoch is not None and self.epoch.resumed:
            for counter, state in zip(counters, kept, strict=True):
                counter.load_state_dict(state)
                counter.reset_on_restart()

    def _start(self, lightnings: Callable[[Any], None], fetcher: Any) -> None:
        if self.epoch is None:
            return lightnings(fetcher)
        self.epoch.start(lightnings, fetcher)
        return self.share()

    def _advance(self, lightnings: Callable[[Any], None], fetcher: Any) -> None:
        for first, second in self._copies:
            rows = np.setdiff1d(Driver(first).info.excluded, Driver(second).info.excluded)
            if len(rows):
                second.exclude(rows.tolist())
        return self.epoch.advance(lightnings, fetcher) if self.epoch else lightnings(fetcher)

    def _resume(self, lightnings: Callable[[], None], saved: SavedFit) -> None:
        record, self.epoch = saved.record, None
        self._passes.put_back()
        loaders = self._build_as_saved(lightnings, record)
        if loaders is None:
            self._check_without_loaders(saved)
            return
        if saved.origin == "ours":
            placed = self._restore(loaders, saved)
        else:
            placed = self._take_over(loaders, saved)
        if not placed:
            record = FitRecord("before", record.next_epoch, 0, record.total, record.logged)
        self._set_progress(record)
        if placed:
            if record.stage in ("before", "inside"):
                loaders.go_on()
            self._enter(loaders, record)

    def _build_as_saved(
        self, lightnings: Callable[[], None], record: FitRecord
    ) -> TrainLoaders | None:
        """Loaders that are reloaded may depend on the epoch that they were asked for in."""
        loop, epochs = self._loop, self._loop.epoch_progress.current
        if record.built is None or not self._trainer.reload_dataloaders_every_n_epochs:
            return self._build(lightnings)
        if loop._last_train_dl_reload_epoch != record.built:
            loop._combined_loader = None
        before = epochs.state_dict()
        set_counters(epochs, record.built)
        try:
            return self._build(lightnings)
        finally:
            epochs.load_state_dict(before)

    def _restore(self, loaders: TrainLoaders, saved: SavedFit) -> bool:
        record, every = saved.record, self._trainer.reload_dataloaders_every_n_epochs
        try:
            with way_out(WAY_OUT):
                loaders.restore(saved.states, record.first_epochs)
                if record.stage == "inside":
                    loaders.keep_count(saved.states, record.batch)
        except StateError:
            if record.stage == "after" and 0 < every <= record.epoch + 1 - (record.built or 0):
                return False  # These loaders were about to be replaced.
            raise
        return True

    def _take_over(self, loaders: TrainLoaders, saved: SavedFit) -> bool:
        """From a run with other loaders. Of their states, torchdata's can be opened."""
        if not saved.stock_mid_epoch:
            return False
        if not saved.states:
            raise StateError(
                "This checkpoint was saved in mid-epoch by a loader that kept no place, so which "
                f"samples are left is unknown. Resume from the end of an epoch. {WAY_OUT}"
            )
        first_epochs = (saved.record.epoch,) * len(loaders.ours)
        record = saved.record._replace(first_epochs=first_epochs)
        return self._restore(loaders, saved._replace(record=record))

    def _check_without_loaders(self, saved: SavedFit) -> None:
        record, trains = saved.record, self._loop._combined_loader is not None
        if saved.origin == "ours" and trains and record.stage == "inside" and record.batch:
            raise StateError(
                "This checkpoint holds the place of a seekloader.DataLoader in mid-epoch, but this "
                "run does not train on one, so samples would be repeated and lost. Pass the "
                f"loader of the saved run, or resume from an epoch's end. {WAY_OUT}"
            )
        if self._seen and saved.stock_mid_epoch and not saved.states:
            raise StateError(
                "This checkpoint was saved in mid-epoch, but the loader that Lightning reads has "
                "no state_dict, so samples would be repeated and lost. Pass a "
                f"seekloader.DataLoader, unwrapped, or resume from an epoch's end. {WAY_OUT}"
            )

    def _set_progress(self, record: FitRecord) -> None:
        loop, inside = self._loop, record.stage in ("inside", "over")
        for epochs in (loop.epoch_progress.current, loop.epoch_progress.total):
            set_counters(epochs, record.epoch + (record.stage == "after"))
            epochs.ready = epochs.started = epochs.ready + inside
        batches = loop.epoch_loop.batch_progress
        set_counters(batches.total, record.total)
        set_counters(batches.current, record.batch if inside else 0)
        batches.is_last_batch = False
        loop.epoch_loop._batches_that_stepped = record.logged
        # The epoch loop starts afresh, and Epoch.start moves it to its batch.
        loop.epoch_loop.restarting, loop._restarting = False, inside


def _share_a_place(one: Loader, other: Loader) -> bool:
    return one is other or any(a is b for a in samplers_of(one) for b in samplers_of(other))


def _copy_of(loader: Loader, seed: Any) -> Loader:
    """Torch's loader can run two passes at once. Ours has one place, so it takes two loaders."""
    try:
        return Driver(loader).clone(seed)
    except Exception as error:
        raise RuntimeError(
            "One loader is given twice for training. The second needs a place of its own, and its "
            f"sampler or stream cannot be copied ({error}). Build two loaders."
        ) from error


def _saves_on_exception(callback: Any) -> bool:
    return is_a(callback, "OnExceptionCheckpoint") or getattr(callback, "save_on_exception", False)
