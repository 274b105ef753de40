"""`loader.epochs(n)`: a loop that names each epoch, from where the run stands."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from seekloader.loader import saving
from seekloader.sources import resizing
from seekloader.sources.iterator import PassHook
from seekloader.sources.source import NameEpoch, Seek, Source
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo, Ledger


class Loaded(NamedTuple):
    """The latest state that was loaded, for the loop to go back to."""

    place: Place
    state: Any
    appended: bool
    lacking: Mapping[str, int]


class RepeatedPass:
    """Follows a pass that a saved body had made before the one it was in. It moves nothing."""

    def __init__(self, ledger: Ledger, hook: PassHook | None) -> None:
        self._ledger, self._hook, self._steps = ledger, hook, 0

    def hand_over(self, batch: Any, step: BatchInfo) -> Any:
        self._steps += 1
        if self._steps == 2:  # A peek is none of those passes.
            self._ledger.repeat_pass()
        self._ledger.show(step)
        return batch if self._hook is None else self._hook.hand_over(batch, step)

    def close(self) -> None:
        if self._ledger.progress.is_restored:
            self._ledger.show(None)
        if self._hook is not None:
            self._hook.close()


class Epochs:
    """Each `for` has a generator of its own, so that the loader hears when the loop is left.

    It would not if a progress bar, or a variable, held on to the generator itself.
    """

    def __init__(
        self,
        source: Source,
        count: int,
        loaded: Callable[[], Loaded | None],
        name: Callable[[int], None],
    ) -> None:
        self._source, self._count, self._loaded, self._name = source, count, loaded, name
        self._by_hand: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        source, ledger = self._source, self._source.run.ledger
        self._rewind()
        before, epoch = ledger.progress, source.place().epoch
        epoch = before.first_in_loop or epoch
        source.run.binding.settle_seed()
        at_exit = sys.is_finalizing
        try:
            while epoch < self._count:
                ledger.leave_body()
                self._name(epoch)
                ledger.enter_body(epoch)
                yield epoch
                epoch = ledger.progress.next_in_loop()
            if ledger.progress.looping is not None:
                ledger.leave_body()
                source.move(NameEpoch(epoch))
        finally:
            if not at_exit():  # By then, modules have lost their names.
                ledger.end_loop(before)

    def __next__(self) -> int:
        self._by_hand = self._by_hand or iter(self)
        return next(self._by_hand)

    def _rewind(self) -> None:
        """Go back to where the run stands. Passes outside of `epochs` were no part of it."""
        source, ledger, loaded = self._source, self._source.run.ledger, self._loaded()
        ledger.leave_body()
        if ledger.progress.peeking:  # Its iterator may have been kept.
            ledger.end(finished=False)
        progress = ledger.progress
        start, now = progress.start or Place(), progress.place_without_peek
        is_named = now.step == start.step and now.epoch == progress.last_named
        if now.point == start.point or is_named:
            if progress.midway and not progress.peeking:  # An earlier loop was left.
                ledger.jump(now.epoch, now.position)
        elif loaded is not None and loaded.place.point == start.point:
            resizing.follow_batch_sampler(source)
            size = source.run.settings.batch_size  # It may have been set since the load.
            saving.load(source, loaded.state, loaded.appended, loaded.lacking)
            if size != source.run.settings.batch_size:
                resizing.resize(source, size)
        else:
            source.move(Seek(start.epoch, start.position))
            ledger.renumber(start)
