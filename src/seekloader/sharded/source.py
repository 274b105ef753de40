"""The source for a `ShardedStream`."""

import copy
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from seekloader.errors import StateError, whole_number
from seekloader.orders.dealing import Layout, Step, Tail
from seekloader.orders.keys import derive_key
from seekloader.orders.mixture import MAX_CHANGES, Shares
from seekloader.ranks.binding import Binding
from seekloader.ranks.store import board_of
from seekloader.sharded import identity, saving, teams
from seekloader.sharded.batches import Batcher
from seekloader.sharded.boards import PassBoard
from seekloader.sharded.budget import Budget
from seekloader.sharded.horizons import Horizons
from seekloader.sharded.lane import Anchor, Fault
from seekloader.sharded.lane_mixture import LaneMixture
from seekloader.sharded.lanes import Dealer, default_lanes
from seekloader.sharded.reader import LaneReader
from seekloader.sharded.reader import Run as ReaderRun
from seekloader.sharded.reading import Reading
from seekloader.sharded.requests import Requests
from seekloader.sharded.steps import Steps
from seekloader.sharded.stream import MixedStream, ShardedStream
from seekloader.sharded.weights import Weights
from seekloader.sources.committing import recorded
from seekloader.sources.run import Run, Settings
from seekloader.sources.source import (
    Draft,
    Exclude,
    Facts,
    Move,
    NameEpoch,
    Offer,
    Pass,
    Seek,
    Skip,
    Source,
    SourceInfo,
    no_indices,
)
from seekloader.state.format import SHARDED, State, decode
from seekloader.state.history import Place
from seekloader.state.joining import check_one_run, merge
from seekloader.state.ledger import BatchInfo, Entry, Ledger
from seekloader.workers.options import Options

_LATE_PREVIEW = (
    "preview() begins at the next batch, because the weights that this epoch began with are no "
    "longer on record. To see it from its start, load a checkpoint from there."
)
_LOST_WEIGHTS = (
    f"The weights have changed more than {MAX_CHANGES} times during the open steps, which is more "
    "than a state holds. A resume would mix the oldest of those steps in other weights. Commit "
    "them before saving, or change the weights less often."
)


class _Standing(NamedTuple):
    """What a look at one batch changes beside the cursor."""

    readers: Reading | None
    weights: Weights | None


class ShardedSource(Source, Pass):
    """The ledger holds a `Reading` once the lanes are fixed, by a first batch or a loaded state."""

    def __init__(self, stream: ShardedStream, settings: Settings) -> None:
        self.run, self.stream = Run(stream, settings, Ledger(), Binding()), stream
        self.run.binding.given_split = True
        self.run.binding.drawn.kind = type(stream).__name__
        if type(self.stream).__iter__ not in (ShardedStream.__iter__, MixedStream.__iter__):
            raise TypeError(
                f"{type(self.stream).__name__} has an __iter__ of its own, which the loader would "
                "never call: it reads a ShardedStream shard by shard. Do that work in read or in "
                "transform."
            )
        self._weights = Weights(self.stream) if isinstance(self.stream, MixedStream) else None
        self._budget, self._reader = Budget(), LaneReader(self.stream)
        self._before_peek: dict[int, _Standing] = {}  # by its step, if the pass may be one
        self._opening: Reading | None = None  # where an endless stream's epoch began
        self._jumps = 0  # After one, samples that the loop has had may be asked for again.
        self._running: weakref.ref[Steps] | None = None
        self._board: tuple[Any, PassBoard] | None = None  # with the order that it is of
        self._interrupted_at: tuple[int, ...] | None = None
        self._uncollated: list[tuple[int, int]] = []  # failed steps, by epoch and their end
        self._dropped: set[tuple[int, int]] = set()  # those of them that the loop has moved past
        self._broken_in: int | None = None  # the `origin` in which a rank has cut a shard short
        self._read_draws = False  # from the global generators, which the seed sets
        self._resumes_apart = False  # from a state that leaves open where other ranks stand
        self._claim_stream()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_options": None,
            "_reader": LaneReader(self.stream),
            "_running": None,
            "_board": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._claim_stream(if_free=True)  # The copy that `preview` reads must not take it.

    def shared_with_copy(self, options: Options) -> dict[int, Any]:
        shared: dict[int, Any] = {id(self.stream): copy.copy(self.stream)}  # for the twin to claim
        if self._weights is not None and (readers := self.run.ledger.entry.readers) is not None:
            reading = self.reading_at(self.place(), readers)
            if reading.offset < self._weights.mixture.known_from:
                self.run.ledger.notices.warn_once("late preview", _LATE_PREVIEW)
                shared[id(readers)] = reading._replace(offset=reading.front.total)
                shared[id(self._before_peek)] = {}
        return shared

    def _claim_stream(self, if_free: bool = False) -> None:
        """A mixture's `weights` and `consumed` are those of the loader last built or loaded."""
        stream = self.stream
        if isinstance(stream, MixedStream) and not (
            if_free and stream._reader and stream._reader()
        ):
            stream._reader = weakref.ref(self)

    def dealer(self, reading: Reading) -> Dealer:
        rank, ranks = self.run.topology.rank, self.run.topology.world_size
        if self.run.settings.shard is False and ranks > 1:
            raise ValueError(
                "The loader always splits a ShardedStream. Give every rank the same shards, and "
                "leave shard=False out. For every rank to get all samples, pass "
                "topology=Topology(0, 1)."
            )
        if self.run.settings.split == "stride":
            raise ValueError(
                'A ShardedStream is split by lanes, and not by stride. Leave split="stride" out.'
            )
        size = self.run.rank_batch_size(self.run.settings.batch_size or 1)
        shards = len(self.stream._sources[0].shards) if reading.pads_apart else 0
        tail: Tail = "pad" if self.stream.endless else self.run.tail
        layout = Layout(size, ranks, tail, self.run.settings.drop_last, "block")
        return Dealer(reading.front.lanes, layout, rank, shards)

    def reading_at(self, place: Place, readers: Reading | None) -> Reading:
        """`readers` are those of the ledger, which may have been through a peek that is undone."""
        return self._moved(self._standing(place, readers), place)

    def _standing(self, place: Place, readers: Reading | None) -> _Standing:
        return self._before_peek.get(place.step) or _Standing(readers, self._weights)

    def _moved(self, standing: _Standing, place: Place) -> Reading:
        stream, (readers, weights) = self.stream, standing
        mixture = None if weights is None else weights.mixture
        if readers is None:
            shards = max(len(source.shards) for source in stream._sources)
            layout = self.run.topology.world_size, self.run.settings.num_workers
            lanes = stream.lanes or default_lanes(shards, *layout)
            readers = Reading.blank(place.epoch, lanes, len(stream._sources), mixture is not None)
        return readers.toward(place, stream.endless, mixture, self.run.binding.seed)

    # A pass.

    def begin(self, options: Options) -> Pass:
        self._claim_stream(if_free=True)
        if unheard := self._unheard():
            self.run.ledger.notices.warn_once("unheard", unheard)
        self._forget_failures()
        self._leave_board()
        self.run.executor.begin(_for_readers(options))
        self.run.ledger.begin()
        self._options = options
        compares = self.run.compares_ranks and self.run.ledger.progress.open
        self._facts = self._shared_facts() if compares else None
        return self

    def steps(self) -> Iterator[Offer]:
        options = self._options
        progress, seed = self.run.ledger.progress, self.run.binding.seed
        place = progress.cursor
        readers, self._weights = self._standing(place, self.run.ledger.entry.readers)
        before = _Standing(readers, copy.copy(self._weights))
        self._before_peek = {place.step: before} if progress.peeking else {}
        self.run.ledger.note(readers)
        reading = self.reading_at(place, readers)
        if self.stream.endless and not place.position:
            reading = self._at_opening(reading, readers if progress.looping is not None else None)
        dealer = self.dealer(reading)
        limit = self._budget.limit(place.epoch, options.max_errors)
        settings = limit, options.rng is not None, (progress.passes, self._jumps)
        run = ReaderRun(seed, reading.origin, dealer.lanes, reading.growth, *settings)
        self._reader.options = options
        self._reader.start(run)  # This copy names a dead worker's shards.
        seeds = (seed, 0 if options.persistent_workers else place.epoch, dealer.rank)
        requests = Requests(self.run.executor, _for_readers(options), self._reader, seeds, run)
        board = self._board_for(dealer, reading)
        horizons = None if self.stream.endless else Horizons(dealer, reading.front, board)
        spend = partial(self._spend, reading.origin, options.max_errors)
        steps = Steps(reading, dealer, requests, horizons, board, self._mixture_from, spend, seed)
        self._running = weakref.ref(steps)
        seeder = options.seeder(seed, reading.origin, f"collate {dealer.rank}")
        batcher = Batcher(self.stream, options, dealer.layout, seeder)
        return recorded(self, self._offers(steps, batcher, dealer))

    def _at_opening(self, reading: Reading, earlier: Reading | None) -> Reading:
        """For a pass from the start of an endless stream's epoch, which may not be its first."""
        if (opening := self._opening) is not None and opening[:4] == reading[:4]:
            reading = reading._replace(anchors={**opening.anchors, **reading.anchors})
        self._opening = reading
        if earlier is None or earlier.epoch != reading.epoch:
            return reading
        return reading._replace(reached=max(earlier.reached, earlier.front.total))

    def _offers(self, steps: Steps, batcher: Batcher, dealer: Dealer) -> Iterator[Offer]:
        ledger, layout, (epoch, start) = (
            self.run.ledger,
            dealer.layout,
            self.run.ledger.progress.cursor[:2],
        )
        try:
            found = steps.pass_over(start)
            after = steps.reading
            for taken in steps if found else ():
                step, before, after = ledger.progress.cursor.step, after, taken.after
                self._read_draws |= steps.draws
                batch, turns = None, list[int]()
                if (epoch, after.position) not in self._dropped:
                    try:
                        batch, turns = batcher.batch(taken, step)
                    except Exception:
                        self._uncollated = [(epoch, after.position)]
                        raise
                if dealer.drifts:
                    after = after.handed(before, taken.turns, gains=taken.last or not turns)
                if turns:
                    positions = [max(turn - after.offset, -1) for turn in turns]
                    padding = len(turns) - len(taken.turns)
                    span = Step(start, after.position, taken.last)
                    handout = BatchInfo(
                        epoch, step, positions, padding, positions, span, layout, taken.last
                    )
                    holder, start = [batch], after.position
                    del batch, taken
                    self._forget_failures()
                    yield Offer(holder, handout, after)
                    self._before_peek = {}  # The loop wants a second batch.
                elif taken.last:  # The other ranks take this step.
                    ledger.advance(Step(start, after.position, True), layout, readers=after)
                    return
            ledger.roll_over(steps.reading)
        finally:
            if self._running is not None and self._running() is steps:
                steps.close()

    def _spend(self, origin: int, max_errors: int, faults: list[Fault]) -> None:
        self._budget.spend(faults, self.run.ledger.progress.cursor, max_errors)
        if self._broken_in != origin and any(fault.shortens for fault in faults):
            self._broken_in = origin
            if not self.run.is_copy:
                self._count_breaks(origin, 1)

    def _count_breaks(self, origin: int, more: int = 0) -> int | None:
        """The ranks that have cut a shard short. None if they cannot be asked."""
        with suppress(RuntimeError):  # The process that served the store has ended.
            if (
                self.run.topology.world_size > 1
                and (board := board_of(self.run.topology)) is not None
            ):
                return board.add(f"breaks/{self._name(origin):x}", more)
        return None

    def interrupt(self) -> None:
        self._jumps += 1
        self._interrupted_at = self.run.ledger.progress.cursor[:3]
        self._reader.close()
        self.run.executor.stop()

    def skip_failed(self) -> bool:
        """What has failed is passed over as under `max_errors`, which keeps the ranks in step."""
        if self._uncollated:  # Nothing tells which of its samples is to blame.
            self._dropped.add(self._uncollated.pop())
        elif (options := self._reader.options) is not None:
            self._budget.allow_one_more(self.run.ledger.progress.cursor.epoch, options.max_errors)
        return False

    def _forget_failures(self) -> None:
        self._budget.handed()
        self._uncollated.clear()
        self._dropped.clear()

    def close(self, finished: bool) -> None:
        self._forget_failures()
        self._leave_board()
        self._reader.close()
        self.run.executor.end()

    def _mixture_from(self, reading: Reading) -> LaneMixture | None:
        if self._weights is None:
            return None
        step, turn = self.run.ledger.progress.cursor.step, reading.front.total
        return self._weights.settle(self.run.binding.seed, turn, step, bool(self._before_peek))

    def _board_for(self, dealer: Dealer, reading: Reading) -> PassBoard | None:
        """That of this pass, if ranks may read each other's lanes and can talk."""
        keeps_to_own = not dealer.shares_lanes and (self.stream.endless or dealer.apart)
        alone = keeps_to_own or self.run.is_copy or self.run.topology.world_size == 1
        order = reading.origin, dealer.lanes, str(reading.growth), self.run.binding.seed
        if self._board is None or self._board[0] != order:
            self._interrupted_at = None
            self._leave_board()
            if alone or (board := board_of(self.run.topology)) is None:
                return None
            name = derive_key(self._name(reading.origin), *order[1:3], reading.front.total)
            self._board = order, PassBoard(self.run.topology, board, name)
        self._interrupted_at = None
        return self._board[1]

    def _leave_board(self) -> None:
        """After an error, one rank may begin again where it was while the others run on."""
        if self._board is not None and self._interrupted_at != self.run.ledger.progress.cursor[:3]:
            self._board[1].leave()
            self._board = None

    def _name(self, origin: int) -> int:
        traits = [source.traits.portable for source in self.stream._sources]
        return derive_key(self.run.binding.seed, origin, str(identity.of(self.stream)), *traits)

    def _unheard(self) -> str | None:
        ranks = self.run.topology
        if self.stream.endless or self.run.tail == "exact" or ranks.world_size == 1:
            return None
        if board_of(ranks) is not None:
            return None
        return (
            f"There is no process group for the {ranks.world_size} ranks, so each reads all shards "
            "to find out when the epoch ends. Call torch.distributed.init_process_group() first, "
            'or pass tail="exact" to let each rank end with its own shards.'
        )

    # The state.

    def save(self) -> Draft:
        return Draft(self.run.ledger.entry._replace(latest=None), ShardedSource._state_of)

    def _state_of(self, entry: Entry) -> State:
        """The state at `entry`, which may be an earlier one, with all weights set since."""
        place, seed = entry.progress.place, self.run.binding.seed
        reading, weights = self.reading_at(place, entry.readers), None
        if self._weights is not None:
            mixture = self._next_mixture(self.run.ledger.progress.place)[0]
            if reading.front.total < mixture.known_from:
                raise RuntimeError(_LOST_WEIGHTS)
            weights = mixture.saved(reading.offset, reading.front.total)
        dealer = self.dealer(reading)
        own = saving.own_part(reading, place, dealer) | self._budget.saved(place.epoch)
        if self._may_have_breaks(reading):
            own["breaks"] = True
        if apart := dealer.apart or dealer.drifts:
            own |= teams.team_part(reading, place, dealer, entry.readers)
        extra = saving.shared_part(reading, apart, weights, self.stream)
        state = State(identity.of(self.stream), seed, place, extra, None, (own,))
        return self.run.binding.stamp(state)

    def _may_have_breaks(self, reading: Reading) -> bool:
        """Whether any rank may have passed over the rest of a shard on the way to `reading`."""
        options = self._reader.options
        if self._broken_in == reading.origin:
            return True
        if not (
            options
            and options.max_errors
            and reading.front.total
            and self.run.topology.world_size > 1
        ):
            return False
        return self._count_breaks(reading.origin) != 0

    def restore(self, saved: State, appended: bool) -> None:
        stream = self.stream
        place = saved.place
        sizes, weights = identity.saved_sizes(saved, stream, appended), self._weights
        dealer = self.dealer(Reading.blank(0, saving.lanes_of(saved), 1, False))
        if saved.extra.get("apart"):
            place, reading = teams.restore(saved, dealer, self.run.settings.checks)
        else:
            reading = saving.restore(saved, len(sizes), stream.endless, weights is not None)
        if self.run.settings.checks and sizes[0] < len(stream._sources[0].shards):
            teams.need_whole_to_grow(saved, reading)
        reading = saving.grown(reading, stream, sizes)
        if problem := teams.out_of_step(saved):
            raise StateError(problem)
        entries = [entry for entry in saved.ranks if entry["origin"] == reading.origin]
        budget = Budget.restored(place.epoch, entries, dealer.rank, dealer.layout.world_size)
        if notice := saving.replay_notice(saved, reading, dealer, self.run.settings.checks):
            self.run.ledger.notices.warn_once("replay", notice)
        if weights is not None:
            turn, has_run = (
                reading.front.total,
                self.run.ledger.progress.place_without_peek.step > 0,
            )
            weights = weights.restored(saved.extra.get("weights"), len(sizes), turn, has_run)
        self.run.binding.restore_seed(saved.seed)
        self._weights, self._budget, self._resumes_apart = weights, budget, teams.is_partial(saved)
        self._broken_in = reading.origin if any(e.get("breaks") for e in entries) else None
        self._before_peek, self._opening, self._jumps = {}, None, self._jumps + 1
        self.run.ledger.restore(place, reading)
        self._claim_stream()

    def join(self, states: Sequence[Any], loading: bool) -> dict[str, Any]:
        found = [decode(state) for state in states]
        check_one_run(found)
        # What counts is the tail that they were saved with, which may not be this loader's.
        apart = all((state.extra or {}).get("apart") for state in found)
        joined = merge(states) if apart else super().join(states, loading)
        if found[0].identity.kind == SHARDED and (problem := teams.out_of_step(decode(joined))):
            raise StateError(problem)
        return joined

    def identity(self) -> Facts:
        place = self.run.ledger.progress.place_without_peek
        reading = self.reading_at(place, self.run.ledger.entry.readers)
        layout = self.dealer(reading).layout
        params = identity.of(self.stream).params
        names = params.pop("names"), [source.details for source in self.stream._sources]
        facts: dict[str, Any] = {"list of shards": [params.pop("shards"), *names]}
        facts |= {"stream": params, "number of lanes": reading.front.lanes}
        facts |= {
            "seed": self.run.binding.seed,
            "batch size": layout.batch_size,
            "tail": layout[2:],
        }
        if layout.tail != "exact":
            facts |= {"cursor (epoch, position)": place[:2], "step": place.step}
        else:
            facts["place (whether a state was loaded)"] = self.run.binding.restored_seed is not None
        if self.stream.endless:  # Its epochs begin wherever the ones before were left.
            facts["place in the stream (first epoch, turn)"] = reading.origin, reading.front.total
        if reading.counts is not None:
            facts |= {"weights": self.shares(), "samples of each source": reading.consumed}
        return facts

    def facts(self) -> Facts | None:
        return self._facts

    def _shared_facts(self) -> dict[str, Any] | None:
        # Each rank has been held against its own state, and may have other passes left.
        if self._resumes_apart and self.run.tail == "exact":
            return None
        facts = self.identity() | {"order of sources": identity.ranking(self.stream)}
        return {name: value for name, value in facts.items() if name != "step"}

    def describe(self) -> SourceInfo:
        layout, problems = None, [*filter(None, [self._unheard()])]
        try:
            layout = self.dealer(Reading.blank(0, 1, 1, False)).layout
        except ValueError as error:
            problems = [str(error)]
        return SourceInfo(
            "shards",
            problems,
            layout,
            splits=True,
            per_rank=self.run.topology.world_size > 1,
            follows_seed=self._weights is not None or self.stream.shuffle or self._read_draws,
            is_uneven=layout is not None and layout.tail == "exact",
        )

    # The members of the loader, and of a mixture.

    def shares(self) -> Shares:
        mixture, turn = self._next_mixture(self.run.ledger.progress.place_to_move_from)
        return mixture.shares_at(turn)

    def consumed(self) -> list[int]:
        return self.reading_at(
            self.run.ledger.progress.place_to_move_from, self.run.ledger.entry.readers
        ).consumed

    def _next_mixture(self, place: Place) -> tuple[LaneMixture, int]:
        standing = self._standing(place, self.run.ledger.entry.readers)
        assert standing.weights is not None
        turn = self._moved(standing, place).front.total
        return standing.weights.at(self.run.binding.seed, turn, place.step), turn

    def count(self, whole: bool) -> int:
        reason = "is endless" if self.stream.endless else "is not counted until it has been read"
        raise TypeError(f"The loader has no length, because its ShardedStream {reason}.")

    def move(self, move: Move) -> None:
        match move:
            case NameEpoch(epoch):
                self._name_epoch(epoch)
            case Seek(epoch, position):
                self._seek(epoch, position)
            case Skip(samples):
                self._skip(samples)
            case Exclude():
                raise no_indices()

    def _name_epoch(self, epoch: int) -> None:
        ledger = self.run.ledger
        if (readers := ledger.entry.readers) is not None:
            place = ledger.progress.named(whole_number("epoch", epoch)).place
            self.reading_at(place, readers)  # It raises if there is no way back there.
        ledger.name_epoch(epoch)

    def _seek(self, epoch: int, position: int) -> None:
        place = Place(whole_number("epoch", epoch), whole_number("position", position))
        readers, weights = self._standing(
            self.run.ledger.progress.place_to_move_from, self.run.ledger.entry.readers
        )
        if self.stream.endless and readers is not None and place.epoch > readers.epoch:
            readers = readers.in_epoch(place.epoch, as_before=True)
        reading = self._moved(_Standing(readers, weights), place)
        if not (self.stream.endless or place.position):  # Other ranks may have been further on.
            reading = reading.at_start()
        # This is the way past a shard that has changed, so what was seen of it is forgotten.
        unchecked = {key: Anchor(*anchor[:2]) for key, anchor in reading.anchors.items()}
        self._jumps += 1
        self._jump(place, _Standing(reading._replace(anchors=unchecked, reached=0), weights))

    def _skip(self, samples: int) -> None:
        if samples := whole_number("samples", samples):
            origin = self.run.ledger.progress.place_to_move_from
            self._jumps += origin != self.run.ledger.progress.cursor  # A peek is undone.
            place = Place(origin.epoch, whole_number("position", origin.position + samples))
            standing = self._standing(origin, self.run.ledger.entry.readers)
            reading, weights = self._moved(standing, origin), standing.weights
            if weights is not None:  # Weights that have been set hold for what is skipped.
                weights.settle(self.run.binding.seed, reading.front.total, origin.step, False)
            self._jump(place, _Standing(self._moved(_Standing(reading, weights), place), weights))

    def _jump(self, place: Place, to: _Standing) -> None:
        entry = self.run.ledger.entry
        fixed = self._standing(entry.progress.place_to_move_from, entry.readers).readers is not None
        self._before_peek, self._opening, self._weights = {}, None, to.weights
        # Before the first batch the lanes stay open to choice: a framework may yet name the ranks.
        self.run.ledger.jump(place.epoch, place.position, readers=to.readers if fixed else None)


def _for_readers(options: Options) -> Options:
    """They give parts of batches, which are put together in order and pinned afterwards."""
    return replace(options, pin_memory=False, in_order=True)
