"""The source for a `ShardedStream`."""

import weakref
from contextlib import suppress
from typing import Any

from seekloader.errors import StateError, whole_number
from seekloader.objects.copies import StandIns, replaced, shallow
from seekloader.orders.mixture import MAX_CHANGES, Shares
from seekloader.ranks.binding import Binding
from seekloader.sharded import saving
from seekloader.sharded.cursor import LaneCursor, LanesAndWeights
from seekloader.sharded.faults import FaultLog
from seekloader.sharded.lane_state import JoinedLanes, LaneState
from seekloader.sharded.mixture import LaneMixture
from seekloader.sharded.passes import ShardedPass
from seekloader.sharded.shards import ranking
from seekloader.sharded.stream import MixedStream, ShardedStream
from seekloader.sources.run import Run, Settings
from seekloader.sources.source import (
    Draft,
    Exclude,
    Facts,
    Move,
    NameEpoch,
    Pass,
    Resize,
    Seek,
    Skip,
    Source,
    SourceInfo,
    no_indices,
)
from seekloader.state.format import State, decode
from seekloader.state.history import Place
from seekloader.state.ledger import Entry, Ledger
from seekloader.workers.options import Options

# One rank's part of a move. It has to read them, and in a mixture to look up each one's source.
_MAX_SKIPPED, _MAX_SKIPPED_IN_MIXTURE = 10**12, 10**8
_LATE_PREVIEW = (
    "preview() begins at the next batch, because the weights that this epoch began with are no "
    "longer on record. To see it from its start, load a checkpoint from there."
)
_LOST_WEIGHTS = (
    f"The weights have changed more than {MAX_CHANGES} times during the open steps, which is more "
    "than a state holds. A resume would mix the oldest of those steps in other weights. Commit "
    "them before saving, or change the weights less often."
)


class ShardedSource(Source):
    """The ledger's readers are `LanesAndWeights`."""

    def __init__(self, stream: ShardedStream, settings: Settings, run: Run | None = None) -> None:
        """`run` is that of a loader whose dataset `stream` has been made from."""
        if type(stream).__iter__ not in (ShardedStream.__iter__, MixedStream.__iter__):
            raise TypeError(
                f"{type(stream).__name__} has an __iter__ of its own, which the loader would "
                "never call: it reads a ShardedStream shard by shard. Do that work in read or in "
                "transform."
            )
        binding = Binding(type(stream).__name__, split=True)
        self.run, self.stream = run or Run(stream, settings, Ledger(), binding), stream
        if run is None:
            self.offer_seed()
        self._cursor = LaneCursor(self.run, stream)
        self._resumes_apart = False  # from a state that leaves open where other ranks stand
        self._gathered: dict[str, Any] | None = None  # It is read only once it is needed.
        self._claim_stream()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_gathered": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._claim_stream(if_free=True)  # The copy that `preview` reads must not take it.

    def offer_seed(self) -> None:
        """A Hugging Face stream's own seed makes a run repeat, so none need be drawn."""
        if (binding := self.run.binding).supplied_seed is None:
            binding.supplied_seed = self.stream._sources[0].seed

    def describe(self) -> SourceInfo:
        layout, problems = None, [*filter(None, [self._cursor.silence_notice()])]
        try:
            layout = self._cursor.layout()
        except ValueError as error:
            problems = [str(error)]
        is_mixed = isinstance(self.stream, MixedStream)
        return SourceInfo(
            "shards",
            problems,
            layout,
            splits=True,
            per_rank=self.run.topology.world_size > 1,
            follows_seed=is_mixed or self.stream.shuffle or self._cursor.read_draws,
            is_uneven=layout is not None and layout.tail == "exact",
        )

    def identity(self) -> Facts:
        place = self.run.ledger.progress.place_without_peek
        lanes, layout = self._cursor.lanes_at(place), self._cursor.layout()
        params = saving.identity_of(self.stream, lanes.arrangement).params
        names = params.pop("names"), [source.details for source in self.stream._sources]
        facts: Facts = {"list of shards": [params.pop("shards"), *names]}
        if layout.tail != "exact":
            facts |= {"cursor (epoch, position)": (place.epoch, place.position), "step": place.step}
        else:
            facts["place (whether a state was loaded)"] = self.run.binding.restored_seed is not None
        # A loaded state's lanes and windows win, so its place is compared first.
        facts |= {"number of lanes": lanes.front.lanes, "stream": params}
        facts |= {"seed": self.run.binding.seed, "batch size": layout.batch_size}
        facts |= {"tail": (layout.tail, layout.drop_last)}
        if self.stream.endless:  # Its epochs begin wherever the ones before were left.
            facts["place in the stream (first epoch, turn)"] = lanes.origin, lanes.front.total
        if isinstance(self.stream, MixedStream):
            facts |= {"weights": self.shares(), "samples of each source": self._consumed(place)}
        return facts

    def begin(self, options: Options) -> Pass:
        self._claim_stream(if_free=True)
        running = ShardedPass(self, self._cursor, options)
        # After such a resume, each rank has been held against its own state, and may have other
        # passes left.
        stands_alone = self._resumes_apart and self.run.tail == "exact"
        if self.run.compares_ranks and self.run.ledger.progress.open and not stands_alone:
            facts = self.identity() | {"order of sources": ranking(self.stream._sources)}
            running.shared_facts = {name: value for name, value in facts.items() if name != "step"}
        return running

    def count(self, whole: bool) -> int:
        reason = "is endless" if self.stream.endless else "is not counted until it has been read"
        raise TypeError(f"The loader has no length, because its ShardedStream {reason}.")

    def shared_with_copy(self, options: Options) -> StandIns:
        stand_ins, place = shallow(self.stream), self.place()  # The copy claims its own stream.
        readers = self._cursor.readers_at(place)
        if readers.weights is not None and readers.lanes is not None:
            lanes = self._cursor.lanes_at(place, readers)
            if lanes.offset < readers.weights.mixture.known_from:
                self.run.ledger.notices.warn_once("late preview", _LATE_PREVIEW)
                stand_ins |= replaced(readers.lanes, lanes._replace(offset=lanes.front.total))
        return stand_ins

    # Moves.

    def move(self, move: Move) -> None:
        match move:
            case NameEpoch(epoch):
                self._name_epoch(whole_number("epoch", epoch))
            case Seek(epoch, position):
                self._seek(Place(whole_number("epoch", epoch), whole_number("position", position)))
            case Skip(samples):
                self._skip(whole_number("samples", samples))
            case Resize(batch_size):
                self._check_resize(batch_size)
            case Exclude():
                raise no_indices()

    def _name_epoch(self, epoch: int) -> None:
        place = self.run.ledger.progress.named(epoch).place
        if self._cursor.readers_at(place).lanes is not None:
            self._cursor.lanes_at(place)  # It raises if there is no way back there.
        self.run.ledger.name_epoch(epoch)

    def _seek(self, place: Place) -> None:
        origin = self.run.ledger.progress.place_to_move_from
        self._limit_move(place.position - (origin.position if origin.epoch == place.epoch else 0))
        before, weights = self._cursor.readers_at(origin)
        if self.stream.endless and before is not None and place.epoch > before.epoch:
            before = before.in_epoch(place.epoch, as_before=True)
        lanes = self._cursor.lanes_at(place, LanesAndWeights(before, weights))
        if not (self.stream.endless or place.position):  # Other ranks may have been further on.
            lanes = lanes.at_start()
        self._cursor.rewinds += 1
        # This is the way past a shard that has changed, so what was seen of it is forgotten.
        readers = LanesAndWeights(before and lanes.unchecked(), weights)
        self._cursor.joined = self._gathered = None
        self.run.ledger.jump(place.epoch, place.position, readers=readers)

    def _skip(self, samples: int) -> None:
        if not samples:
            return
        self._limit_move(samples)
        cursor, origin = self._cursor, self.run.ledger.progress.place_to_move_from
        place = Place(origin.epoch, whole_number("position", origin.position + samples))
        before, weights = cursor.readers_at(origin)
        lanes = cursor.lanes_at(origin)
        if weights is not None:  # Weights that have been set hold for what is skipped.
            weights = cursor.settled(weights, lanes, origin.step)
        lanes = cursor.lanes_at(place, LanesAndWeights(lanes, weights))
        if weights is not None:
            cursor.answer(weights)
        cursor.rewinds += origin != self.run.ledger.progress.cursor  # A peek is undone.
        readers = LanesAndWeights(before and lanes, weights)
        self.run.ledger.jump(place.epoch, place.position, readers=readers)

    def _check_resize(self, batch_size: int) -> None:
        """A place is a count of samples in each lane, so steps of any size go on from it."""
        cursor, place = self._cursor, self.place()
        before, weights = cursor.readers_at(place)
        if before is None:
            return
        if (lanes := cursor.lanes_at(place)).lead:
            raise RuntimeError(
                'batch_size cannot be changed now: with tail="exact" this rank has had no batch in '
                "some steps, so it is at another place than the ranks that share its lanes. Change "
                "it between epochs."
            )
        layout = cursor.layout()._replace(batch_size=self.run.rank_batch_size(batch_size))
        if (own := cursor.dealer(lanes, layout).own_lanes) != lanes.own:
            # It raises if a mixture's counts in the lanes that this rank gains cannot be found.
            mixture, seed = weights and weights.mixture, self.run.binding.seed
            lanes.taken_over(own, self.stream.endless, mixture, seed, self._joined())

    def _limit_move(self, samples: int) -> None:
        """A stream that ends needs no limit: a move stops at the end of its epoch."""
        most = _MAX_SKIPPED_IN_MIXTURE if isinstance(self.stream, MixedStream) else _MAX_SKIPPED
        if self.stream.endless and samples > most * self.run.topology.world_size:
            raise ValueError(
                f"This stream can move on by at most {most} samples for each rank at a time, since "
                f"it goes through all of them, and {samples} were asked for. To go on from a far "
                "place, load a state that was saved there."
            )

    # The state.

    def save(self) -> Draft:
        return Draft(self.run.ledger.entry._replace(latest=None), ShardedSource._state_of)

    def _state_of(self, entry: Entry) -> State:
        """The state at `entry`, which may be an earlier one, with all weights set since."""
        cursor, place = self._cursor, entry.progress.place
        lanes, weights = cursor.lanes_at(place, cursor.or_blank(entry.readers_at(place))), None
        consumed = []
        if isinstance(self.stream, MixedStream):
            mixture, _ = self._next_mixture(self.run.ledger.progress.place)
            if lanes.front.total < mixture.known_from:
                raise RuntimeError(_LOST_WEIGHTS)
            weights = mixture.saved(lanes.offset, lanes.front.total)
            if lanes.counts is not None and not lanes.counts.is_whole:
                consumed = mixture.consumed(self.run.binding.seed, lanes.counts, lanes.front.total)
        dealer, cursor.saved_front = cursor.dealer(lanes), lanes.front
        own = saving.own_part(lanes, place, dealer, consumed) | cursor.faults.saved(place.epoch)
        if cursor.may_have_breaks(lanes):
            own["breaks"] = True
        if apart := saving.stands_apart(lanes, dealer):
            own |= saving.own_place(lanes, place, dealer, cursor.or_blank(entry.readers).lanes)
        extra = saving.shared_part(lanes, apart, weights, self.stream)
        extra |= {"consumed": consumed} if consumed else {}
        identity, binding = saving.identity_of(self.stream, lanes.arrangement), self.run.binding
        return binding.stamp(State(identity, binding.seed, place, extra, None, (own,)))

    def restore(self, saved: State, appended: bool) -> None:
        stream, cursor, checks = self.stream, self._cursor, self.run.settings.checks
        ledger, ranks = self.run.ledger, self.run.topology
        saving.check_stream(saved, stream, appended)
        saving.check_in_step(saved)
        place, found = self._read(saved)
        lanes, dealer, turn = found.lanes, cursor.dealer(found.lanes), found.lanes.front.total
        entries = [entry for entry in saved.ranks if entry["origin"] == lanes.origin]
        # On fewer ranks, each takes over the errors of several.
        own = [entry for entry in entries if entry["rank"] % ranks.world_size == ranks.rank]
        faults = FaultLog(place.epoch, own)

        # One rank's state may be helped out by one that was loaded or gathered earlier in its run.
        joined = None if saving.is_whole(saved) else self._joined()
        if joined is None or not joined.is_of(lanes, saved.seed):
            joined = found
        weights = running = cursor.or_blank(ledger.entry.readers).weights
        if weights is not None and found.mixture and isinstance(stream, MixedStream):
            has_run = ledger.progress.place_without_peek.step > 0
            weights = weights.restored(
                found.mixture, stream._calls, stream._answered, turn, has_run
            )
        mixture = None if weights is None else weights.mixture
        if (
            joined is not found
            and running
            and mixture
            and running.mixture.has_past_of(mixture, turn)
        ):
            mixture = running.mixture  # A loader keeps more of the past than a state.
        lanes = lanes.taken_over(dealer.own_lanes, stream.endless, mixture, saved.seed, joined)
        if notice := saving.replay_notice(saved, lanes, dealer, checks, joined):
            ledger.notices.warn_once("replay", notice)

        if weights is not None and weights.calls:
            cursor.answer(weights)
        cursor.joined, self._gathered, cursor.interrupted_at = joined, None, None
        self.run.binding.restore_seed(saved.seed)
        cursor.faults, self._resumes_apart = faults, saving.is_partial(saved)
        cursor.broken_in = lanes.origin if any(e.get("breaks") for e in entries) else None
        cursor.rewinds += 1
        ledger.restore(place, LanesAndWeights(lanes, weights))
        self._claim_stream()

    def note_gathered(self, state: dict[str, Any]) -> None:
        """If a rank dies, the others take its lanes over from there, not from the run's start."""
        self._gathered = dict(state)

    def _joined(self) -> JoinedLanes | None:
        if self._gathered is not None:
            saved, self._gathered = decode(self._gathered), None
            with suppress(StateError):  # Its ranks were out of step.
                self._cursor.joined = self._read(saved)[1]
        return self._cursor.joined

    def _read(self, saved: State) -> tuple[Place, JoinedLanes]:
        """The place and the lanes of a state that fits this stream."""
        stream, ranks, settings = self.stream, self.run.topology, self.run.settings
        dealer = stream._dealer(saving.arrangement_of(saved), self._cursor.layout(), ranks.rank)
        place, lanes = saving.read_lanes(saved, dealer, settings.checks)
        front, latest = lanes.front, self._cursor.saved_front
        if front.partial is not None and latest is not None and latest.uneven is not None:
            front = front.completed(dict(enumerate(latest.counts().tolist())))
            lanes = lanes._replace(front=front).with_anchors(lanes.anchors.items())
        mixture = None
        if isinstance(stream, MixedStream):
            mixture = LaneMixture.restored(saved.extra.get("weights"), len(lanes.appends))
        lanes = saving.grown(saved, lanes, stream, settings.checks)
        lanes = saving.with_new_sources(lanes, stream, ranks.world_size, settings.num_workers)
        return place, JoinedLanes(lanes, mixture, saved.seed, saving.is_whole(saved))

    # The members of a mixture.

    def shares(self) -> Shares:
        mixture, lanes = self._next_mixture(self.run.ledger.progress.place_to_move_from)
        return mixture.shares_at(lanes.front.total)

    def consumed(self) -> list[int]:
        return self._consumed(self.run.ledger.progress.place_to_move_from)

    def _consumed(self, place: Place) -> list[int]:
        mixture, lanes = self._next_mixture(place)
        assert lanes.counts is not None
        return mixture.consumed(self.run.binding.seed, lanes.counts, lanes.front.total)

    def _next_mixture(self, place: Place) -> tuple[LaneMixture, LaneState]:
        """The mixture if the next batch came from `place`, and the lanes there."""
        readers = self._cursor.readers_at(place)
        assert readers.weights is not None
        lanes = self._cursor.lanes_at(place, readers)
        return self._cursor.settled(readers.weights, lanes, place.step).mixture, lanes

    def _claim_stream(self, if_free: bool = False) -> None:
        """A mixture's `weights` and `consumed` are those of the loader last built or loaded."""
        stream = self.stream
        if isinstance(stream, MixedStream) and not (
            if_free and stream._reader and stream._reader()
        ):
            stream._reader = weakref.ref(self)
