"""`loader.epochs(n)`: a loop that names each epoch, from where the run stands."""

from collections.abc import Callable, Iterator

from seekloader.loading.sources.source import Source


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
