"""A native sampler's own passes, for use alone or inside another library's loader."""

import sys
import weakref
from collections.abc import Iterator
from operator import length_hint
from typing import Any, NamedTuple

from seekloader.objects.recognise import calls_from, is_a, owners
from seekloader.orders.dealing import Layout, SampleQueue, Step, deal, next_step
from seekloader.ranks.handshake import Agreement
from seekloader.samplers.traversal import Traversal

_FIRST_STRETCH, _LONGEST_STRETCH = 64, 16384
_BATCHERS = ("BatchSampler", "_BatchSamplerIterator")
_PULLING_MODULES = (
    *("torch.utils.data.dataloader", "torch.utils.data.sampler"),
    *("torchdata.stateful_dataloader.stateful_dataloader", "torchdata.stateful_dataloader.sampler"),
)

SUPERSEDED = (
    "This iterator cannot go on, because a later pass over the same loader or sampler has begun, "
    "and the two would share one cursor. Build a second loader for the other pass."
)


class Puller(NamedTuple):
    """What is known of the loader that iterates a sampler."""

    is_loader: bool = False
    reads_ahead: bool = False
    """It pulls indices ahead of training, and does not make up for that when saving."""
    peek: int = 1
    """How many items it pulls to hand over one batch."""
    iterator: "weakref.ref[Any] | None" = None


def identify_puller() -> Puller:
    """Torch's and torchdata's loaders tell a sampler nothing, so their running calls must."""
    callers = owners(calls_from(*_PULLING_MODULES))
    loop = next((each for each in callers if is_a(each, "_BaseDataLoaderIter")), None)
    batchers: list[Any] = [*callers, getattr(loop, "_index_sampler", None)]
    sizes = (each.batch_size for each in batchers if is_a(each, *_BATCHERS))
    batch_size = next(sizes, None) or 1
    if loop is None:
        return Puller(peek=batch_size)
    ahead = getattr(loop, "_num_workers", 0) * getattr(loop, "_prefetch_factor", 0)
    reads_ahead = is_a(loop, "_MultiProcessingDataLoaderIter")
    return Puller(True, reads_ahead, batch_size * (1 + ahead), weakref.ref(loop))


class Stretch(NamedTuple):
    """The items of several steps in a row, one item a step."""

    items: list[Any]
    queue: SampleQueue
    start: int
    stop: int
    last: bool


def stretches(queue: SampleQueue, layout: Layout, rank: int) -> Iterator[Stretch]:
    """This rank's items. Many steps of one index are dealt as one large step."""
    position, size = queue.start, _FIRST_STRETCH if layout.batch_size else 0
    while step := next_step(queue, position, wide := layout._replace(batch_size=size)):
        rank_slice = deal(queue.epoch_at(position), step, wide, rank)
        assert rank_slice is not None  # Samplers always pad.
        items = rank_slice.indices if size else [rank_slice.indices]
        yield Stretch(items, queue, step.start, step.stop, step.last)
        position, size = step.stop, min(2 * size, _LONGEST_STRETCH)


class SamplerPass:
    """One pass. Items leave through list iterators, at C speed, and are counted when asked."""

    _at_exit = staticmethod(sys.is_finalizing)

    def __init__(
        self, traversal: Traversal, agreement: Agreement, layout: Layout, rank: int, puller: Puller
    ) -> None:
        self._traversal, self._agreement, self._puller = traversal, agreement, puller
        self._layout, self._rank = layout, rank
        self._out: tuple[Stretch, Iterator[Any]] | None = None
        self._ended = False

    @property
    def is_ahead(self) -> bool:
        """Whether indices may have been pulled that the training loop has yet to receive."""
        iterator = self._puller.iterator and self._puller.iterator()
        waits = iterator is not None and (
            getattr(iterator, "_rcvd_idx", 0) < getattr(iterator, "_send_idx", 1)
        )
        return self._puller.reads_ahead and (waits or not self._ended)

    def forget_puller(self) -> None:
        """A state has been loaded, so what was pulled before no longer counts."""
        self._puller = Puller()

    def settle(self) -> None:
        """Count what has been taken of the current stretch, and take the rest of it back."""
        if self._out is None:
            return
        (stretch, iterator), self._out = self._out, None
        left = length_hint(iterator)
        taken = len(stretch.items) - left
        stretch.items.clear()
        if taken:
            stop = stretch.start + taken * self._layout.world_size if left else stretch.stop
            self._ended = stretch.last and not left
            ledger, step = self._traversal.ledger, Step(stretch.start, stop, self._ended)
            ledger.advance(stretch.queue.as_move(step), self._layout, taken)

    def stretches(self) -> Iterator[Iterator[Any]]:
        traversal, ledger, binding = (
            self._traversal,
            self._traversal.ledger,
            self._traversal.binding,
        )
        was_left = ledger.progress.midway
        self._agreement.begin(binding)
        if not traversal.begin(self._puller.peek):
            self._ended = True
            return
        number = ledger.progress.passes
        try:
            binding.need_ranks()
            traversal.leave_spent_epoch(self._layout)
            self._sign(was_left)
            first_epoch = ledger.progress.cursor.epoch
            while not self._ended and ledger.progress.cursor.epoch <= first_epoch:
                if ledger.progress.passes != number:
                    raise RuntimeError(SUPERSEDED)
                yield from self._until_disturbed(number)
        finally:
            if not self._at_exit():  # By then, modules have lost their names.
                self._close(number)

    def _close(self, number: int) -> None:
        self.settle()
        if (ledger := self._traversal.ledger).progress.passes == number:
            ledger.end(finished=self._ended)
            if ledger.progress.peeking:
                self._agreement.end_look(self._traversal.binding)

    def _sign(self, was_left: bool) -> None:
        """Ranks that shuffle make sure that it is one order. Like torch's, it may run alone."""
        binding, sampling = self._traversal.binding, self._traversal.sampling
        progress = self._traversal.ledger.progress
        facts: dict[str, Any] | None = None
        if sampling.follows_seed():
            binding.need_one_seed()
            if self._layout.world_size > 1:
                facts = {"order": sampling.identity(), "seed": binding.seed}
                facts["cursor (epoch, position)"] = progress.cursor.epoch, progress.cursor.position
        if was_left and not progress.announced:
            self._agreement.withdraw()  # To leave that pass has moved this rank's epoch.
        self._agreement.sign(binding, facts, required=False, announced=progress.announced)

    def _until_disturbed(self, number: int) -> Iterator[Iterator[Any]]:
        ledger, binding = self._traversal.ledger, self._traversal.binding
        queue = self._traversal.queue(ledger.progress.cursor)
        for stretch in stretches(queue, self._layout, self._rank):
            self._out = (stretch, iter(stretch.items))
            yield self._out[1]
            is_disturbed = self._out is None  # Somebody has asked for the place, and may move it.
            self.settle()
            if ledger.progress.passes == number and (self._ended or not ledger.progress.peeking):
                self._agreement.go_on(binding)
                self._agreement.confirm(binding)
            if is_disturbed or ledger.progress.passes != number:
                return
        if not self._ended:
            self._ended = True
            ledger.roll_over()
