"""A native sampler's own passes, for use alone or inside another library's loader."""

import sys
import weakref
from collections.abc import Iterator
from operator import length_hint
from typing import Any, NamedTuple

from seekloader.objects.recognise import calls_from, is_a, owners
from seekloader.orders.dealing import Layout, SampleQueue, Step, deal, next_step
from seekloader.ranks.handshake import Handshake
from seekloader.samplers.tracker import Tracker

_FIRST_RUN, _LONGEST_RUN = 64, 16384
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


def runs(queue: SampleQueue, layout: Layout, rank: int) -> Iterator[Stretch]:
    """This rank's items. Many steps of one index are dealt as one large step."""
    position, size = queue.start, _FIRST_RUN if layout.batch_size else 0
    while step := next_step(queue, position, wide := layout._replace(batch_size=size)):
        rank_slice = deal(queue.epoch_at(position), step, wide, rank)
        assert rank_slice is not None  # Samplers always pad.
        yield Stretch(rank_slice.indices if size else [rank_slice.indices], queue, *step[:3])
        position, size = step.stop, min(2 * size, _LONGEST_RUN)


class Walk:
    """One pass. Items leave through list iterators, at C speed, and are counted when asked."""

    _at_exit = staticmethod(sys.is_finalizing)

    def __init__(self, tracker: Tracker, layout: Layout, rank: int, puller: Puller) -> None:
        self._tracker, self._layout, self._rank, self._puller = tracker, layout, rank, puller
        self._out: tuple[Stretch, Iterator[Any]] | None = None
        self._ended = False
        self.handshake: Handshake | None = None
        """That of this pass, or until it has one, of the pass before."""

    @property
    def received(self) -> bool:
        """Whether the training loop is known to have received every index that was pulled."""
        iterator = self._puller.iterator and self._puller.iterator()
        if iterator is None:
            return self._ended
        return self._ended and getattr(iterator, "_rcvd_idx", 0) >= getattr(
            iterator, "_send_idx", 1
        )

    def settle(self) -> None:
        """Count what has been taken of the current run, and take the rest of it back."""
        if self._out is None:
            return
        (run, iterator), self._out = self._out, None
        left = length_hint(iterator)
        taken = len(run.items) - left
        run.items.clear()
        if taken:
            stop = run.start + taken * self._layout.world_size if left else run.stop
            self._ended = run.last and not left
            ledger, step = self._tracker.ledger, Step(run.start, stop, self._ended)
            ledger.advance(run.queue.as_move(step), self._layout, taken)

    def runs(self) -> Iterator[Iterator[Any]]:
        tracker, ledger = self._tracker, self._tracker.ledger
        was_shared, was_left = tracker.binding.drawn.is_shared, ledger.progress.midway
        tracker.binding.begin_pass()
        if not tracker.begin(self._puller.peek):
            self._ended = True
            return
        number = ledger.progress.passes
        binding, handshake = tracker.binding, None
        try:
            binding.need_ranks()
            tracker.leave_spent_epoch(self._layout)
            if tracker.sampling.follows_seed():
                binding.need_one_seed()
                handshake = self._sign(was_left)
            first_epoch = ledger.progress.cursor.epoch
            while not self._ended and ledger.progress.cursor.epoch <= first_epoch:
                if ledger.progress.passes != number:
                    raise RuntimeError(SUPERSEDED)
                for items in self._until_disturbed():
                    yield items
                    self.settle()
                    if self._ended or not ledger.progress.peeking:
                        binding.drawn.keep()
                        if handshake is not None:
                            handshake.confirm()
        finally:
            if not self._at_exit():  # By then, modules have lost their names.
                self._close(number, handshake, was_shared)

    def _close(self, number: int, handshake: Handshake | None, was_shared: bool) -> None:
        self.settle()
        if (ledger := self._tracker.ledger).progress.passes != number:
            return
        ledger.end(finished=self._ended)
        if ledger.progress.peeking and handshake is not None:
            handshake.withdraw()
        if ledger.progress.peeking and not was_shared:
            self._tracker.binding.drawn.release(looked=True)

    def _sign(self, was_left: bool) -> Handshake | None:
        """Ranks that shuffle make sure that it is one order. Like torch's, it may run alone."""
        if self._layout.world_size == 1:
            return None
        tracker, seed, before = self._tracker, self._tracker.binding.seed, self.handshake
        progress = tracker.ledger.progress
        facts: dict[str, Any] = {"order": tracker.sampling.identity(), "seed": seed}
        facts["cursor (epoch, position)"] = progress.cursor[:2]
        self.handshake = Handshake(tracker.topology, facts, seed, required=False)
        self.handshake.sign()
        if before is not None and not progress.announced:
            self.handshake.follow(before)
            if was_left:
                before.withdraw()
        return self.handshake

    def _until_disturbed(self) -> Iterator[Iterator[Any]]:
        ledger = self._tracker.ledger
        for run in runs(self._tracker.queue(ledger.progress.cursor), self._layout, self._rank):
            self._out = (run, iter(run.items))
            yield self._out[1]
            if self._out is None:  # Somebody has asked for the place, and may have moved it.
                return
            self.settle()
        if not self._ended:
            self._ended = True
            ledger.roll_over()
