"""`loader.epochs(n)`: a loop that names each epoch, from where the run stands."""

from collections.abc import Callable, Iterator
from typing import Any

from seekloader.sources.iterator import PassHook
from seekloader.sources.source import Source
from seekloader.state.ledger import Handout, Ledger


class RepeatedPass:
    """Follows a pass that a saved body had made before the one it was in. It moves nothing."""

    def __init__(self, ledger: Ledger, hook: PassHook | None) -> None:
        self._ledger, self._hook, self._steps = ledger, hook, 0

    def hand_over(self, batch: Any, step: Handout) -> Any:
        ledger, self._steps = self._ledger, self._steps + 1
        if self._steps == 2:  # A look is none of those passes.
            ledger.progress = ledger.progress.repeated()
        ledger.entry = ledger.entry._replace(latest=step)  # for `last_batch` and `gather`
        return batch if self._hook is None else self._hook.hand_over(batch, step)

    def close(self) -> None:
        if self._ledger.progress.is_restored:
            self._ledger.entry = self._ledger.entry._replace(latest=None)
        if self._hook is not None:
            self._hook.close()


class Epochs:
    """Each `for` has a generator of its own, so that the loader hears when the loop is left.

    It would not if a progress bar, or a variable, held on to the generator itself.
    """

    def __init__(
        self, source: Source, count: int, rewind: Callable[[], None], name: Callable[[int], None]
    ) -> None:
        self._source, self._count, self._rewind, self._name = source, count, rewind, name
        self._by_hand: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        source, ledger = self._source, self._source.ledger
        self._rewind()
        before, epoch = ledger.progress, source.place().epoch
        epoch = before.first_in_loop or epoch
        source.binding.settle_seed()
        try:
            while epoch < self._count:
                ledger.progress = ledger.progress.out_of_loop()
                self._name(epoch)
                ledger.progress = ledger.progress.in_loop(epoch)
                yield epoch
                epoch = ledger.progress.next_in_loop()
            if ledger.progress.looping is not None:
                ledger.progress = ledger.progress.out_of_loop()
                source.set_epoch(epoch)
        finally:
            now = ledger.progress
            if (now.passes, now.start) == (before.passes, before.start):  # They were only listed.
                now = now.back_at(before)
            ledger.progress = now.after_loop()

    def __next__(self) -> int:
        self._by_hand = self._by_hand or iter(self)
        return next(self._by_hand)
