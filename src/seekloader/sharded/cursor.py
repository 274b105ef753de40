"""What a loader knows of its sharded stream from one pass to the next."""

from contextlib import suppress
from typing import Any, NamedTuple

from seekloader.orders.dealing import Layout, Tail
from seekloader.orders.keys import derive_key
from seekloader.ranks.store import shared_keys
from seekloader.sharded import lane_state
from seekloader.sharded.faults import FaultLog
from seekloader.sharded.front import Front
from seekloader.sharded.lane_state import JoinedLanes, LaneState
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.mixture import LaneMixture, WeightSchedule
from seekloader.sharded.pass_store import PassStore
from seekloader.sharded.reader import LaneReader
from seekloader.sharded.saving import identity_of
from seekloader.sharded.stream import MixedStream, ShardedStream
from seekloader.sources.run import Run
from seekloader.state.history import Place


class LanesAndWeights(NamedTuple):
    """A sharded stream's `Entry.readers`."""

    lanes: LaneState | None
    """None until a first batch or a loaded state fixes them: a framework may yet name the ranks."""
    weights: WeightSchedule | None
    """None unless it is a mixture."""


class LaneCursor:
    """Finds the lanes for a place of the ledger, and keeps what the passes of one loader share."""

    def __init__(self, run: Run, stream: ShardedStream) -> None:
        self.run, self.stream = run, stream
        self.reader, self.faults = LaneReader(stream), FaultLog()
        self.rewinds = 0
        """After one, samples that the loop has had may be asked for again."""
        self.read_draws = False
        """Whether `read` has drawn from the global generators, which the seed sets."""
        self.broken_in: int | None = None
        """The `origin` in which a rank is known to have cut a shard short."""
        self._unbroken_in: int | None = None  # the one in which none had, when last asked
        self.interrupted_at: tuple[int, int, int] | None = None
        self.shuffles: dict[int, int] = {}
        """For a stream that has an epoch of its own: what that was in each of the loader's."""
        self.joined: JoinedLanes | None = None
        """Those of the state that was last loaded or gathered."""
        self.saved_front: Front | None = None
        """That of the latest state, which may hold only a part of it. A live change loads that."""
        self._store: tuple[object, PassStore] | None = None  # with the order that it is of

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "reader": LaneReader(self.stream), "_store": None, "joined": None}

    def readers_at(self, place: Place) -> LanesAndWeights:
        return self.or_blank(self.run.ledger.entry.readers_at(place))

    def or_blank(self, readers: LanesAndWeights | None) -> LanesAndWeights:
        if readers is None and isinstance(self.stream, MixedStream):
            return LanesAndWeights(None, WeightSchedule(LaneMixture(self.stream._calls.built)))
        return readers or LanesAndWeights(None, None)

    def lanes_at(self, place: Place, readers: LanesAndWeights | None = None) -> LaneState:
        """Those of `readers`, or else of the ledger, moved toward `place`."""
        stream, (lanes, weights) = self.stream, readers or self.readers_at(place)
        if lanes is None:
            arrangement = stream._arrange(
                self.run.topology.world_size, self.run.settings.num_workers
            )
            is_wide = not stream.endless and arrangement.lanes > lane_state.FEW_LANES
            dealer = stream._dealer(arrangement, self.layout(), self.run.topology.rank)
            lanes = LaneState.blank(
                arrangement, dealer.start(is_wide), place.epoch, mixed=weights is not None
            )
        mixture, seed = None if weights is None else weights.mixture, self.run.binding.seed
        if (own := self.dealer(lanes).own_lanes) != lanes.own:
            lanes = lanes.taken_over(own, stream.endless, mixture, seed, self.joined)
        return lanes.toward(place, stream.endless, mixture, seed)

    def settled(self, weights: WeightSchedule, lanes: LaneState, step: int) -> WeightSchedule:
        """A mixture's weights if its next batch begins at `lanes`."""
        assert isinstance(self.stream, MixedStream) and lanes.counts is not None
        calls, seed = self.stream._calls, self.run.binding.seed
        return weights.settled(calls, seed, lanes.counts, lanes.front.total, step)

    def answer(self, weights: WeightSchedule) -> None:
        """The calls of `set_weights` that `weights` has taken in no longer wait for a load."""
        assert isinstance(self.stream, MixedStream)
        self.stream._answered = weights.calls

    def layout(self) -> Layout:
        settings, ranks = self.run.settings, self.run.topology.world_size
        if settings.shard is False and ranks > 1:
            raise ValueError(
                "The loader always splits a ShardedStream. Give every rank the same shards, and "
                "leave shard=False out. For every rank to get all samples, pass "
                "topology=Topology(0, 1)."
            )
        if settings.split == "stride":
            raise ValueError(
                'A ShardedStream is split by lanes, and not by stride. Leave split="stride" out.'
            )
        size = self.run.rank_batch_size(settings.batch_size or 1)
        tail: Tail = "pad" if self.stream.endless else self.run.tail
        return Layout(size, ranks, tail, settings.drop_last, "block")

    def dealer(self, lanes: LaneState, layout: Layout | None = None) -> LaneDealer:
        rank = self.run.topology.rank
        return self.stream._dealer(lanes.arrangement, layout or self.layout(), rank)

    def shuffled_as(self, lanes: LaneState) -> int:
        """The epoch whose shuffle they have."""
        return self.shuffles.get(lanes.origin, lanes.origin)

    # The other ranks.

    def silence_notice(self) -> str | None:
        """The warning for ranks that would have to tell each other how long their lanes are."""
        ranks = self.run.topology
        if self.stream.endless or self.run.tail == "exact" or ranks.world_size == 1:
            return None
        if shared_keys(ranks) is not None:
            return None
        return (
            f"There is no process group for the {ranks.world_size} ranks, so each reads all shards "
            "to find out when the epoch ends. Call torch.distributed.init_process_group() first, "
            'or pass tail="exact" to let each rank end with its own shards.'
        )

    def store_for(self, dealer: LaneDealer, lanes: LaneState) -> PassStore | None:
        """That of this pass, if ranks may read the same shards and can talk."""
        sources = enumerate(lanes.appends)
        orders = (self.stream._order(n, 0, 0, lanes.arrangement, appends) for n, appends in sources)
        shares = dealer.shares_lanes or any(order.is_cut for order in orders)
        keeps_to_own = not shares and (self.stream.endless or dealer.apart)
        alone = keeps_to_own or self.run.is_copy or self.run.topology.world_size == 1
        order = self._name(lanes), dealer.lanes, str(lanes.appends)
        self.interrupted_at = None
        if self._store is None or self._store[0] != order:
            self.leave_store()
            if alone or (keys := shared_keys(self.run.topology)) is None:
                return None
            name = derive_key(*order, lanes.front.total)
            self._store = order, PassStore(self.run.topology, keys, name)
        return self._store[1]

    def leave_store(self) -> None:
        """After an error, one rank may begin again where it was while the others run on."""
        if self._store is not None and self.interrupted_at != self.run.ledger.progress.cursor.point:
            self._store[1].leave()
            self._store = None

    def note_break(self, lanes: LaneState) -> None:
        """This rank has passed over the rest of a shard, so a replay may find other samples."""
        if self.broken_in != lanes.origin:
            self.broken_in = lanes.origin
            if not self.run.is_copy:
                self._count_breaks(lanes, 1)

    def may_have_breaks(self, lanes: LaneState) -> bool:
        """Whether any rank may have passed over the rest of a shard on the way to `lanes`."""
        if self.broken_in == lanes.origin:
            return True
        options, ranks = self.reader.options, self.run.topology.world_size
        if not (options and options.max_errors and lanes.front.total and ranks > 1):
            return False
        self.ask_for_breaks(lanes)
        return self.broken_in == lanes.origin or self._unbroken_in != lanes.origin

    def ask_for_breaks(self, lanes: LaneState) -> None:
        """At each step too, since the store may be gone when survivors need to know."""
        if self.broken_in != lanes.origin and not self.run.is_copy:
            if count := self._count_breaks(lanes):
                self.broken_in = lanes.origin
            elif count is not None:
                self._unbroken_in = lanes.origin

    def _count_breaks(self, lanes: LaneState, more: int = 0) -> int | None:
        """The ranks that have cut a shard short. None if they cannot be asked."""
        ranks = self.run.topology
        with suppress(RuntimeError):  # The process that served the store has ended.
            if ranks.world_size > 1 and (keys := shared_keys(ranks)) is not None:
                return keys.add(f"breaks/{self._name(lanes):x}", more)
        return None

    def _name(self, lanes: LaneState) -> int:
        traits = [source.traits.portable for source in self.stream._sources]
        identity = str(identity_of(self.stream, lanes.arrangement))
        return derive_key(
            self.run.binding.seed, lanes.origin, self.shuffled_as(lanes), identity, *traits
        )
