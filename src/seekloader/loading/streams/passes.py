"""One pass over a stream: take each batch, learn whether it is the last, and hand it over."""

import copy
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from seekloader.core.dealing import Layout
from seekloader.loading.engine import Pinner
from seekloader.loading.feed import LastBatch, Share
from seekloader.loading.fetch import epoch_listeners
from seekloader.loading.options import Options
from seekloader.loading.streams.ending import Board, Ending, store_of
from seekloader.loading.streams.lane import Packet, Task
from seekloader.loading.streams.saving import Trail, position_of
from seekloader.loading.streams.turns import Turns
from seekloader.samplers.standalone import SUPERSEDED

if TYPE_CHECKING:
    from seekloader.loading.streams.feed import StreamFeed

_NO_LAYOUT = Layout(1)  # A stream's steps cannot be looked up, so none needs to be on record.
_LONGEST_RUN_OUT = 256


class Pass:
    """After an error it can be advanced again, and goes on from the last batch handed over."""

    def __init__(self, feed: "StreamFeed", options: Options) -> None:
        self._feed, self._options, self._ledger = feed, options, feed.ledger
        self._number: int | None = None
        self._version: int | None = None
        self._epoch: int | None = None
        self._turns: Turns | None = None
        self._filler: Packet | None = None  # what this rank pads with, once its stream has ended
        self._ended = self._opened = False
        self._handed = 0
        self._pin = Pinner() if options.pin_memory else None

    def __iter__(self) -> "Pass":
        return self

    def __len__(self) -> int:
        return self._feed.length()

    def __next__(self) -> Any:
        ledger = self._ledger
        if self._number is None:
            self._begin()
        if not self._ended and ledger.progress.passes != self._number:
            raise RuntimeError(SUPERSEDED)
        try:
            while not self._ended:
                if ledger.progress.version != self._version:
                    self._start_reading()
                elif (packet := self._step()) is not None:
                    return packet.batch
        except BaseException:
            ledger.progress = ledger.progress.interrupted()
            self._feed.interrupted = True
            self.stop_reading()
            raise
        if self._number == ledger.progress.passes:
            ledger.progress = ledger.progress.closed(finished=True)
            self._feed.before_peek = None
        raise StopIteration

    def __del__(self) -> None:
        if self._number == self._ledger.progress.passes:
            self._ledger.progress = self._ledger.progress.closed(finished=False)
        self.stop_reading()

    def stop_reading(self) -> None:
        turns, self._turns, self._version = self._turns, None, None
        if turns is not None:
            turns.close()

    def _begin(self) -> None:
        feed, ledger = self._feed, self._ledger
        self._setup = setup = feed.setup(self._options.num_workers)
        if feed.shard is not False:
            feed.binding.check_launch()
        if not ledger.progress.peeking:
            feed.before_peek = None
            if not feed.interrupted:
                feed.ending = None
        feed.interrupted = False
        ledger.progress = ledger.progress.begun()
        self._ended = not ledger.progress.open
        self._number = ledger.progress.passes
        self._store = None if setup.layout.tail == "exact" else store_of(setup.topology)
        if setup.votes and (unheard := feed.unheard(setup)):
            self._notice("unheard", unheard, keep=False)

    def _start_reading(self) -> None:
        feed, setup, place = self._feed, self._setup, self._ledger.progress.cursor
        if self._epoch is not None and place.epoch > self._epoch:
            self._ended = True
            self.stop_reading()
            return
        if feed.trail is not None and feed.trail.epoch != place.epoch and not feed.before_peek:
            self._check_rewinding(feed.trail)
        trail = feed.trail_at(place, setup.shape)
        if trail is feed.before_peek and feed.trail is not None and feed.trail is not trail:
            self._check_peek(feed.trail)
        lanes, cut = feed.lanes(self._options, self), feed.cut(setup, place.epoch)
        feed.trail, feed.before_peek = trail, trail if self._ledger.progress.peeking else None
        self._epoch, self._filler, self._opened = place.epoch, None, False
        self._join(place.position // setup.stride)
        # However the lanes end, each has had its share of the steps before the cursor, or all.
        steps, count = 0 if trail.position() else place.position // setup.stride, len(trail.marks)
        tasks = [
            Task(cut, mark, (steps - lane + count - 1) // count)
            for lane, mark in enumerate(trail.marks)
        ]
        self._turns = turns = Turns(lanes.run(tasks), trail.marks, self._options.in_order)
        passed = None
        while position_of(turns.marks, setup.shape) < place.position and (packet := turns.take()):
            if passed is None or packet.mark.batches >= passed.mark.batches:
                passed = packet
        if feed.ending is not None and not turns.more():
            self._filler = passed
        self._version = self._ledger.progress.version

    def _join(self, step: int) -> None:
        """Meet the other ranks. After a peek or an error, the meeting so far still stands."""
        feed, setup = self._feed, self._setup
        if not setup.votes or self._store is None:
            feed.ending = None
        elif feed.ending is None or feed.ending.name != self._name():
            shortest = setup.layout.drop_last
            feed.ending = Ending(self._store, setup.topology, self._name(), step, shortest)

    def _name(self) -> str:
        return f"{self._feed.kind.name}/{self._setup.splitter}/{self._epoch}"

    def _step(self) -> Packet | None:
        """Hand over the next batch, or end the pass."""
        feed, setup, turns, place = (
            self._feed,
            self._setup,
            self._turns,
            self._ledger.progress.cursor,
        )
        assert turns is not None and feed.trail is not None
        before = position_of(turns.marks, setup.shape)
        packet = turns.take()
        more = packet is not None and turns.more()
        if self._handed == 1 and self._store is not None and setup.topology.world_size > 1:
            self._compare_ranks(turns)
        if feed.ending is None:
            happens, last = packet is not None, not more
        else:
            happens, last = self._agree(feed.ending, packet, more)
        if not happens:
            self._finish_epoch(turns)
            self._ledger.progress = self._ledger.progress.rolled_over()
            return None
        stop = position_of(turns.marks, setup.shape)
        if packet is None:
            assert self._filler is not None
            packet = copy.deepcopy(self._filler)._replace(padding=len(self._filler.positions))
        elif not more and not last:
            # The marks stay before this batch, so that a resume reads it again to pad with.
            self._filler = copy.deepcopy(packet)
        if self._pin is not None:
            packet = packet._replace(batch=self._pin(packet.batch))
        if packet.mark.batches == 1 or packet.notes:
            self._inspect(packet, turns)
        if setup.shape.streams > 1:
            before, stop = place.position, place.position + setup.stride
        self._describe(packet, before)
        if last:
            self._finish_epoch(turns)
        elif more:
            feed.trail = Trail(place.epoch, setup.shape, tuple(turns.marks))
        self._ledger.progress = self._ledger.progress.handed(stop, last, _NO_LAYOUT)
        feed.ends_epoch = last
        self._handed += 1
        if self._handed > 1:
            feed.before_peek = None
        return packet

    def _agree(self, ending: Ending, packet: Packet | None, more: bool) -> tuple[bool, bool]:
        """Whether the ranks take this step, and whether it is their last."""
        step, first = self._ledger.progress.cursor.position // self._setup.stride, not self._opened
        if first:
            can_step = packet is not None or not (ending.shortest or self._filler is None)
            ending.open((packet is not None) + more, can_step, self._ledger.progress.peeking)
            self._opened = True
        if not ending.takes_place(step, packet is not None):
            return False, True
        return True, not ending.takes_place(step + 1, more, ask=step != ending.base)

    def _describe(self, packet: Packet, start: int) -> None:
        feed, (topology, _, layout, shape, _) = self._feed, self._setup
        first, stride, count = packet.positions.start, packet.positions.step, len(packet.positions)
        if shape.streams > 1:
            blocks = layout.split == "block"
            first = topology.rank * (layout.batch_size if blocks else 1)
            stride = 1 if blocks else shape.streams
        first, place = start + first, self._ledger.progress.cursor
        positions = list(range(first, first + count * stride, stride))
        feed.last_batch = LastBatch(place.epoch, place.step, positions, packet.padding)
        feed.last_share = Share(topology, first, stride, count, packet.padding)

    def _finish_epoch(self, turns: Turns) -> None:
        """Frameworks never exhaust an iterator, so the last hand-over tidies up."""
        assert self._epoch is not None
        if self._is_carried(turns.marks):
            # Another rank ended first. This dataset, too, may do something at the end of a pass.
            with suppress(Exception):
                for _ in range(_LONGEST_RUN_OUT):
                    if turns.take() is None:
                        break
        trail = Trail(self._epoch, self._setup.shape, tuple(turns.marks))
        self._feed.trail, self._ended = trail.followed_by(self._epoch + 1), True
        self.stop_reading()

    def _is_carried(self, marks: Any) -> bool:
        """Whether a dataset that outlives this pass is left in the middle of it."""
        options, kind = self._options, self._feed.kind
        if not kind.carries or (options.num_workers and not options.persistent_workers):
            return False
        return any(m.sequel is None and (kind.stateful or m.origin.remembers) for m in marks)

    def _check_rewinding(self, trail: Trail) -> None:
        kind = self._feed.kind
        if not (trail.position() and kind.stateful and self._is_carried(trail.marks)):
            return
        if not epoch_listeners(self._options.dataset):
            self._notice(
                "rewound",
                f"The last pass over {kind.name} was left early, so its state is put back to the "
                "start of that pass, and the same samples may come again. To go on instead, keep "
                "one iterator, or call loader.load_state_dict(loader.state_dict()) between passes.",
                keep=False,
            )

    def _check_peek(self, trail: Trail) -> None:
        kind = self._feed.kind
        if not kind.stateful and self._is_carried([m for m in trail.marks if m.own is None]):
            self._notice(
                "peek",
                f"Reading changes the attributes of {kind.name}, and it has no state_dict() to "
                "undo a peek with. If they steer its order, samples may now be lost or come in "
                "another order. Peek at a copy of the dataset, or give it a state.",
                keep=False,
            )

    def _inspect(self, packet: Packet, turns: Turns) -> None:
        name, mark = self._feed.kind.name, packet.mark
        if replays := [note for note in packet.notes if "replay" in note]:
            self._feed.noticed.setdefault("replay", replays[0])
        for lane, other in enumerate(turns.marks):
            if lane == packet.lane or not other.batches or mark.opening.blind:
                continue
            # Noise differs by worker, so integers and text that vary are taken at their word.
            if other.opening == mark.opening or (
                mark.telling
                and other.opening[:2] == mark.opening[:2]
                and [p[:2] for p in other.ahead] == [p[:2] for p in mark.ahead]
            ):
                self._notice(
                    "workers",
                    f"Several workers yield the same samples of {name}, so an epoch repeats them. "
                    "Split the data in __iter__ by torch.utils.data.get_worker_info(), or use "
                    "num_workers=1.",
                )

    def _compare_ranks(self, turns: Turns) -> None:
        """Splitting is only right if all ranks start from the same stream."""
        feed, setup = self._feed, self._setup
        assert self._store is not None
        if feed.ending is not None and (signature := feed.kind.signature()) is not None:
            board = feed.ending.board
            if board.first("signature", signature) != signature and feed.shard is not False:
                raise board.fail(ValueError(feed.kind.mismatch))
        elif setup.splitter == "loader":
            mine = repr(tuple(turns.marks[0].opening))
            with suppress(RuntimeError):  # Nobody waits here, so the store's host may have left.
                if Board(self._store, setup.topology, self._name()).first("opening", mine) != mine:
                    self._notice(
                        "ranks",
                        f"{feed.kind.name} does not begin with the same samples on all ranks, "
                        "which shard=True relies on. Unless only noise differs, samples are being "
                        "lost: seed it alike on all ranks, or pass shard=False if it is split.",
                    )

    def _notice(self, key: str, message: str, keep: bool = True) -> None:
        """Warn once for each loader. `keep` lists it among the loader's problems."""
        if keep:
            self._feed.noticed[key] = message
        if key not in self._feed.warned:
            self._feed.warned.add(key)
            warnings.warn(message, stacklevel=2)
