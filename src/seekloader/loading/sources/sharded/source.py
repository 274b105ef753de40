"""The source for a `ShardedStream`."""

import copy
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from seekloader.core.dealing import Layout, Step, Tail
from seekloader.core.errors import StateError, whole_number
from seekloader.core.history import Place
from seekloader.core.keys import derive_key
from seekloader.core.lane_mixture import LaneMixture
from seekloader.core.lanes import SHARDED, Dealer, default_lanes
from seekloader.core.ledger import Entry, Ledger
from seekloader.core.mixture import MAX_CHANGES, Shares
from seekloader.core.state import State, check_one_run, decode, encode, merge
from seekloader.data.sharded import MixedStream, ShardedStream
from seekloader.loading.options import Options
from seekloader.loading.ranks.store import Board, Meeting, meeting_of
from seekloader.loading.sources.sharded import identity, saving, teams
from seekloader.loading.sources.sharded.batches import Batcher, Budget
from seekloader.loading.sources.sharded.horizons import Horizons
from seekloader.loading.sources.sharded.lane import Anchor
from seekloader.loading.sources.sharded.reader import LaneReader, Run
from seekloader.loading.sources.sharded.reading import Reading
from seekloader.loading.sources.sharded.requests import Requests
from seekloader.loading.sources.sharded.steps import Steps
from seekloader.loading.sources.sharded.weights import Weights
from seekloader.loading.sources.source import UNEVEN_TAIL, Handout, Offer, Source
from seekloader.samplers.binding import Binding
from seekloader.topology import Topology

_LONG_PADDING = 16  # steps
_LATE_PREVIEW = (
    "preview() begins at the next batch, because the weights that this epoch began with are no "
    "longer on record. To see it from its start, load a checkpoint from there."
)
_LOST_WEIGHTS = (
    f"The weights have changed more than {MAX_CHANGES} times during the open steps, which is more "
    "than a state holds. A resume would mix the oldest of those steps in other weights. Commit "
    "sooner, or change the weights less often."
)


class ShardedSource(Source):
    """The ledger holds a `Reading` once the lanes are fixed, by a first batch or a loaded state."""

    resume = "shards"

    def __init__(self, loader: Any) -> None:
        super().__init__(Ledger(), Binding(), loader)
        self.stream: ShardedStream = loader.dataset
        if type(self.stream).__iter__ not in (ShardedStream.__iter__, MixedStream.__iter__):
            raise TypeError(
                f"{type(self.stream).__name__} has an __iter__ of its own, which the loader would "
                "never call: it reads a ShardedStream shard by shard. Do that work in read or in "
                "transform."
            )
        self._shard = loader.shard
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._weights = Weights(self.stream) if isinstance(self.stream, MixedStream) else None
        self._budget, self._reader = Budget(self.ledger.notices), LaneReader(self.stream)
        self._before_peek: dict[int, Reading | None] = {}  # by its step, if the pass may be one
        self._jumps = 0  # After one, samples that the loop has had may be asked for again.
        self._running: weakref.ref[Steps] | None = None
        self._boards: dict[Meeting, Board] = {}
        self._claim_stream()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": LaneReader(self.stream), "_running": None, "_boards": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._claim_stream(if_free=True)  # The copy that `preview` reads must not take it.

    def shared_with_twin(self, options: Options) -> dict[int, Any]:
        shared: dict[int, Any] = {id(self.stream): copy.copy(self.stream)}  # for the twin to claim
        if self._weights is not None and (readers := self.ledger.entry.readers) is not None:
            reading = self.reading_at(self.place(), readers)
            if reading.offset < self._weights.mixture.known_from:
                self.ledger.notices.tell("late preview", _LATE_PREVIEW)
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

    def dealer(self, lanes: int) -> Dealer:
        rank, ranks = self.topology.rank, self.topology.world_size
        if self._shard is False and ranks > 1:
            raise ValueError(
                "The loader always splits a ShardedStream. Give every rank the same shards, and "
                "leave shard=False out. For every rank to get all samples, pass "
                "topology=Topology(0, 1)."
            )
        if self.split == "stride":
            raise ValueError(
                'A ShardedStream is split by lanes, and not by stride. Leave split="stride" out.'
            )
        size = self.rank_batch_size(self._batch_size or 1)
        shards = len(self.stream._sources[0].shards)
        tail: Tail = "pad" if self.stream.endless else self._tail
        return Dealer(lanes, Layout(size, ranks, tail, self._drop_last, "block"), rank, shards)

    def reading_at(self, place: Place, readers: Reading | None) -> Reading:
        """`readers` are those of the ledger, which may have been through a peek that is undone."""
        return self._moved(self._before_peek.get(place.step, readers), place)

    def _moved(self, readers: Reading | None, place: Place) -> Reading:
        stream, mixture = self.stream, None if self._weights is None else self._weights.mixture
        if readers is None:
            shards = max(len(source.shards) for source in stream._sources)
            layout = self.topology.world_size, self.num_workers
            lanes = stream.lanes or default_lanes(shards, *layout)
            readers = Reading.blank(place.epoch, lanes, len(stream._sources), mixture is not None)
        return readers.toward(place, stream.endless, mixture, self.binding.seed)

    # A pass.

    def begin(self, options: Options) -> None:
        self._claim_stream(if_free=True)
        if unheard := self._unheard():
            self.ledger.notices.tell("unheard", unheard)
        super().begin(_for_readers(options))

    def steps(self, options: Options) -> Iterator[Offer]:
        (progress, readers, _), seed = self.ledger.entry[:3], self.binding.seed
        place, readers = progress.cursor, self._before_peek.get(progress.cursor.step, readers)
        self.ledger.entry = self.ledger.entry._replace(readers=readers)
        self._before_peek = {place.step: readers} if progress.peeking else {}
        reading = self.reading_at(place, readers)
        dealer = self.dealer(reading.front.lanes)
        settings = options.max_errors, options.rng is not None, (progress.passes, self._jumps)
        run = Run(seed, reading.origin, dealer.lanes, reading.growth, *settings)
        self._reader.options = options
        self._reader.start(run)  # This copy names a dead worker's shards.
        seeds = (seed, 0 if options.persistent_workers else place.epoch, dealer.rank)
        requests = Requests(self.executor, _for_readers(options), self._reader, seeds, run)
        horizons = None if self.stream.endless else self._horizons(dealer, reading)
        steps = Steps(reading, dealer, requests, horizons, self._mixture_from, seed)
        self._running = weakref.ref(steps)
        seeder = options.seeder(seed, reading.origin, f"collate {dealer.rank}")
        batcher = Batcher(self.stream, options, dealer.layout, seeder)
        return self._offers(steps, batcher, dealer, options.max_errors)

    def _offers(
        self, steps: Steps, batcher: Batcher, dealer: Dealer, max_errors: int
    ) -> Iterator[Offer]:
        ledger, layout, (epoch, start) = self.ledger, dealer.layout, self.ledger.progress.cursor[:2]
        try:
            padded, found = 0, steps.pass_over(start)
            after = steps.reading
            for taken in steps if found else ():
                step, before, after = ledger.progress.cursor.step, after, taken.after
                self._budget.spend(taken.faults, ledger.progress.cursor, dealer, max_errors)
                batch, turns = batcher.batch(taken, step)
                if dealer.drifts:
                    after = after.handed(before, taken.turns, gains=taken.last or not turns)
                if turns:
                    padded = 0 if taken.turns else padded + 1
                    if padded == _LONG_PADDING:
                        ledger.notices.tell("long padding", _long_padding(dealer.rank))
                    positions = [max(turn - after.offset, -1) for turn in turns]
                    padding = len(turns) - len(taken.turns)
                    span = Step(start, after.position, taken.last)
                    handout = Handout(
                        epoch, step, positions, padding, positions, span, layout, taken.last
                    )
                    tray, start = [batch], after.position
                    del batch, taken
                    yield tray, handout, after
                    self._before_peek = {}  # The loop wants a second batch.
                elif taken.last:  # The other ranks take this step.
                    progress = ledger.progress.handed(Step(start, after.position, True), layout)
                    ledger.entry = ledger.entry._replace(progress=progress, readers=after)
                    return
            self._budget.spend(steps.faults, ledger.progress.cursor, dealer, max_errors)
            progress = ledger.progress.rolled_over()
            ledger.entry = ledger.entry._replace(progress=progress, readers=steps.reading)
        finally:
            if self._running is not None and self._running() is steps:
                steps.close()

    def interrupt(self) -> None:
        self._jumps += 1
        self._reader.close()
        super().interrupt()

    def end(self, finished: bool) -> None:
        self._reader.close()
        super().end(finished)

    def _mixture_from(self, reading: Reading) -> LaneMixture | None:
        if self._weights is None:
            return None
        step = self.ledger.progress.cursor.step
        return self._weights.settle(self.binding.seed, reading.front.total, step)

    def _horizons(self, dealer: Dealer, reading: Reading) -> Horizons:
        alone = self.is_twin or self.topology.world_size == 1
        meeting = None if alone else meeting_of(self.topology)
        name = derive_key(self.binding.seed, reading.epoch, dealer.lanes, str(reading.growth))
        board = None if meeting is None else partial(self._board, meeting)
        return Horizons(dealer, reading.front, board, str(name))

    def _board(self, meeting: Meeting) -> Board | None:
        """One for all passes, so that a peek on one rank leaves the ranks' boards in line."""
        if meeting not in self._boards and meeting.poll():
            # Lengths from another stream's board would be wrong. Not meeting only costs time.
            source = self.stream._sources[0]
            name = derive_key(source.summary, source.traits.portable)
            self._boards[meeting] = meeting.board(f"lanes {name}")
        return self._boards.get(meeting)

    def _unheard(self) -> str | None:
        ranks = self.topology
        if self.stream.endless or self._tail == "exact" or ranks.world_size == 1:
            return None
        if meeting_of(ranks) is not None:
            return None
        return (
            f"There is no process group for the {ranks.world_size} ranks, so each reads all shards "
            "to find out when the epoch ends. Call torch.distributed.init_process_group() first, "
            'or pass tail="exact" to let each rank end with its own shards.'
        )

    # The state.

    def state_dict(self) -> dict[str, Any]:
        return self.state_of(self.ledger.entry)

    def keep(self) -> Entry:
        return self.ledger.entry._replace(latest=None)

    def state_of(self, entry: Entry) -> dict[str, Any]:
        """The state at `entry`, which may be an earlier one, with all weights set since."""
        place, seed = entry.progress.place, self.binding.seed
        reading, weights = self.reading_at(place, entry.readers), None
        if self._weights is not None:
            mixture = self._next_mixture(self.ledger.progress.place)[0]
            if reading.front.total < mixture.known_from:
                self.ledger.notices.tell("lost weights", _LOST_WEIGHTS)
            weights = mixture.saved(reading.offset, reading.front.total)
        dealer = self.dealer(reading.front.lanes)
        own = saving.own_part(reading, place, dealer)
        if apart := dealer.apart or dealer.drifts:
            own |= teams.team_part(reading, place, dealer, entry.readers)
        extra = saving.shared_part(reading, apart, weights, self.stream)
        state = State(identity.of(self.stream), seed, place, extra, None, (own,))
        return encode(self.binding.stamp(state))

    def load_state_dict(self, state: Any, appended: bool = False, **lacking: Any) -> None:
        saved, stream = decode(state), self.stream
        sizes, notices = identity.saved_sizes(saved, stream, appended), self.ledger.notices
        dealer = self.dealer(saving.lanes_of(saved))
        place, weights = saved.place, self._weights
        if saved.extra.get("apart"):
            place, reading = teams.restore(saved, dealer)
        else:
            reading = saving.restore(saved, len(sizes), stream.endless, weights is not None)
        reading = saving.grown(reading, stream, sizes)
        if problem := teams.out_of_step(saved):
            notices.tell("out of step", problem)
        if notice := saving.replay_notice(saved, reading, dealer):
            notices.tell("replay", notice)
        if weights is not None:
            turn = reading.front.total
            weights = weights.restored(saved.extra.get("weights"), len(sizes), turn, notices)
        self.binding.restore_seed(saved.seed)
        self._weights = weights
        self._before_peek, self._jumps = {}, self._jumps + 1
        self.ledger.restore(place, reading)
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

    @property
    def per_rank(self) -> bool:
        return self.topology.world_size > 1

    def facts(self) -> dict[str, Any]:
        place = self.ledger.progress.without_peek
        reading = self.reading_at(place, self.ledger.entry.readers)
        layout = self.dealer(reading.front.lanes).layout
        params = identity.of(self.stream).params
        facts: dict[str, Any] = {"list of shards": [params.pop("shards"), params.pop("names")]}
        facts |= {"stream": params, "number of lanes": reading.front.lanes}
        facts |= {"seed": self.binding.seed, "batch size": layout.batch_size, "tail": layout[2:]}
        if layout.tail != "exact":
            facts |= {"cursor (epoch, position)": place[:2], "step": place.step}
        if self.stream.endless:  # Its epochs begin wherever the ones before were left.
            facts["place in the stream (first epoch, turn)"] = reading.origin, reading.front.total
        return facts if self._weights is None else facts | {"weights": self.shares()}

    def follows_seed(self) -> bool:
        return self._weights is not None or bool(self.stream.shuffle)

    def shared_facts(self) -> dict[str, Any] | None:
        harmless = ("step",) if self.follows_seed() else ("step", "seed")
        facts = self.facts() | {"order of sources": identity.ranking(self.stream)}
        return {name: value for name, value in facts.items() if name not in harmless}

    def problems(self) -> list[str]:
        try:
            self.dealer(1)
        except ValueError as error:
            return [str(error)]
        return [unheard] if (unheard := self._unheard()) else []

    # The members of the loader, and of a mixture.

    def shares(self) -> Shares:
        mixture, turn = self._next_mixture(self.ledger.progress.origin)
        return mixture.shares_at(turn)

    def consumed(self) -> list[int]:
        counts = self.reading_at(self.ledger.progress.origin, self.ledger.entry.readers).counts
        assert counts is not None
        return [int(count) for count in counts.sum(axis=1)]

    def _next_mixture(self, place: Place) -> tuple[LaneMixture, int]:
        assert self._weights is not None
        turn = self.reading_at(place, self.ledger.entry.readers).front.total
        return self._weights.at(self.binding.seed, turn, place.step), turn

    def length(self) -> int:
        reason = "is endless" if self.stream.endless else "is not counted until it has been read"
        raise TypeError(f"The loader has no length, because its ShardedStream {reason}.")

    def remaining(self) -> int:
        return self.length()

    def set_epoch(self, epoch: int) -> None:
        progress = self.ledger.progress.named(whole_number("epoch", epoch))
        if (readers := self.ledger.entry.readers) is not None:
            self.reading_at(progress.place, readers)  # It raises if there is no way back there.
        self.ledger.progress = progress

    def seek(self, epoch: int, position: int) -> None:
        place = Place(whole_number("epoch", epoch), whole_number("position", position))
        readers = self._before_peek.get(self.ledger.progress.origin.step, self.ledger.entry.readers)
        if self.stream.endless and readers is not None and place.epoch > readers.epoch:
            readers = readers.in_epoch(place.epoch, as_before=True)
        reading = self._moved(readers, place)
        # This is the way past a shard that has changed, so what was seen of it is forgotten.
        unchecked = {key: Anchor(*anchor[:2]) for key, anchor in reading.anchors.items()}
        self._jumps += 1
        self._jump(place, reading._replace(anchors=unchecked))

    def skip(self, samples: int) -> None:
        if samples := whole_number("samples", samples):
            origin = self.ledger.progress.origin
            self._jumps += origin != self.ledger.progress.cursor  # A peek is undone.
            place = Place(origin.epoch, whole_number("position", origin.position + samples))
            reading = self.reading_at(origin, self.ledger.entry.readers)
            self._mixture_from(reading)  # Weights that have been set hold for what is skipped.
            self._jump(place, self._moved(reading, place))

    def _jump(self, place: Place, reading: Reading) -> None:
        entry = self.ledger.entry
        fixed = self._before_peek.get(entry.progress.origin.step, entry.readers) is not None
        self._before_peek = {}
        progress = entry.progress.sought(place.epoch, place.position).replanned()
        # Before the first batch the lanes stay open to choice: a framework may yet name the ranks.
        self.ledger.entry = entry._replace(progress=progress, readers=reading if fixed else None)

    def indices_at(self, step: int) -> list[Any]:
        raise TypeError(
            "A ShardedStream's samples have no indices. To see a step's batch again, load a state "
            "from before it and call loader.skip() up to it."
        )

    def gathering(self, latest: Handout) -> Topology:
        if self.topology.world_size > 1 and latest.layout.tail == "exact":
            raise RuntimeError(UNEVEN_TAIL)
        return self.topology


def _for_readers(options: Options) -> Options:
    """They give parts of batches, which are put together in order and pinned afterwards."""
    return replace(options, pin_memory=False, in_order=True)


def _long_padding(rank: int) -> str:
    return (
        f"Rank {rank} has read all its shards, and repeats its last batch until the others have. "
        "loader.last_batch.padding marks the repeats. To avoid them, pass drop_last=True or "
        "endless=True, or use more and smaller shards."
    )
