"""The feed for iterable datasets."""

import weakref
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from seekloader.core.dealing import Layout, Split, count_steps
from seekloader.core.errors import whole_number
from seekloader.core.history import Place
from seekloader.core.ledger import Ledger
from seekloader.loading.feed import LastBatch, Share
from seekloader.loading.options import Options
from seekloader.loading.settings import Settings
from seekloader.loading.streams import saving
from seekloader.loading.streams.ending import Ending, store_of
from seekloader.loading.streams.kinds import Splitter, kind_of
from seekloader.loading.streams.lanes import Lanes, OneLane, WorkerLanes
from seekloader.loading.streams.passes import Pass
from seekloader.loading.streams.reader import Cut
from seekloader.loading.streams.saving import Saved, Shape, Trail
from seekloader.samplers.binding import Binding
from seekloader.topology import ALONE, Topology


class Setup(NamedTuple):
    """How the ranks share the stream, as things stand."""

    topology: Topology
    splitter: Splitter
    layout: Layout
    shape: Shape
    votes: bool
    """Whether the ranks have streams of their own, and are to end together."""

    @property
    def stride(self) -> int:
        """The positions in one full step."""
        return self.shape.rows * self.shape.streams


class StreamFeed:
    def __init__(self, loader: Any, binding: Binding) -> None:
        self.binding, self.ledger, self.kind = binding, Ledger(), kind_of(loader.dataset)
        self.last_batch: LastBatch | None = None
        self.last_share: Share | None = None
        self.ends_epoch = False
        self.trail: Trail | None = None
        self.before_peek: Trail | None = None
        self.ending: Ending | None = None
        self.noticed: dict[str, str] = {}
        """Problems that only showed while reading."""
        self.warned: set[str] = set()
        self.interrupted = False
        self._dataset, self.shard, self._tail = loader.dataset, loader.shard, loader.tail
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._split: Split = "stride"
        self._divided = False
        self._settings = Settings(loader)
        self._lanes: tuple[Options, Lanes] | None = None
        self._running: weakref.ref[Pass] | None = None
        _refuse_replacing(loader.max_errors)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, **dict.fromkeys(("_lanes", "_running", "ending"))}

    @property
    def seed(self) -> int:
        return self.binding.seed

    @property
    def topology(self) -> Topology:
        return self.binding.topology

    @property
    def per_rank(self) -> bool:
        if self.topology.world_size == 1:
            return False
        setup = self.setup()
        return setup.shape.streams > 1 or not self._in_step(setup)

    @property
    def resume(self) -> str:
        """The guarantee that holds. An iterator's state shows only once a pass has begun."""
        marks = self.trail.marks if self.trail else ()
        stateful = self.kind.stateful or any(mark.own for mark in marks)
        usable = stateful and self.kind.inexact is None and "replay" not in self.noticed
        return "stream-state" if usable else "stream-replay"

    def problems(self) -> list[str]:
        found = list(self.noticed.values())
        try:
            setup = self.setup()
        except ValueError as error:
            return [str(error), *found]
        if setup.votes and (unheard := self.unheard(setup)):
            found.append(unheard)
        return list(dict.fromkeys(found))

    def unheard(self, setup: Setup) -> str | None:
        if store_of(setup.topology) is not None:
            return None
        return (
            f"There is no process group for the {setup.topology.world_size} ranks, so they cannot "
            "end an epoch together: each ends with its own stream. Call "
            'torch.distributed.init_process_group() first, or pass tail="exact" to accept that.'
        )

    def supply(self, seed: int | None = None, topology: Topology | None = None) -> None:
        self.binding.supply(None if self.ledger.progress.without_peek.step else seed, topology)

    def deal_in_blocks(self) -> None:
        self._split = "block"

    def divide_batch(self, divided: bool) -> None:
        self._divided = divided

    def setup(self, num_workers: int | None = None) -> Setup:
        topology, size = self.topology, self._batch_size or 1
        ranks = topology.world_size
        splitter = self.kind.splitter(self.shard, topology) if ranks > 1 else "dataset"
        if self._divided and ranks > 1:
            if size % ranks:
                raise ValueError(
                    f"To divide each batch among {ranks} ranks, the loader needs a batch_size "
                    f"that is a multiple of {ranks}. Change it, or stop splitting batches."
                )
            size //= ranks
        dealt, streams = (ranks, 1) if splitter == "loader" else (1, ranks)
        layout = Layout(size, dealt, self._tail, self._drop_last, self._split)
        workers = self._settings.num_workers if num_workers is None else num_workers
        shape = Shape(max(workers, 1), size * dealt, streams, splitter if streams > 1 else "")
        return Setup(topology, splitter, layout, shape, streams > 1 and self._tail != "exact")

    def cut(self, setup: Setup, epoch: int) -> Cut:
        topology, splitter = setup[:2]
        draws = 0 if self.kind.reads_all(splitter, topology.world_size) else topology.rank
        ranks = Topology(topology.rank, topology.world_size) if splitter == "kind" else ALONE
        rank = topology.rank if splitter == "loader" else 0
        return Cut(self.seed, epoch, setup.layout, rank, ranks, draws)

    def trail_at(self, place: Place, shape: Shape) -> Trail:
        """The furthest that the lanes are known to have got on their way to `place`."""
        for trail in (self.trail, self.before_peek):
            if trail and trail.epoch == place.epoch and trail.position() <= place.position:
                return saving.fit(trail, place, shape, self.kind.name)
        if self.trail is None:
            return Trail.blank(place.epoch, shape)
        start = self.trail.at_start(place.epoch)
        return saving.fit(start, Place(place.epoch), shape, self.kind.name)

    def lanes(self, options: Options, user: Pass) -> Lanes:
        """The lanes for a new reading, which ends any other."""
        _refuse_replacing(options.max_errors)
        self._stop_reading()
        self._running = weakref.ref(user)
        if self._lanes is not None and not options.same_as(self._lanes[0]):
            lanes = self._lanes[1]
            if isinstance(lanes, OneLane) and not options.num_workers:
                lanes.lane.options, self._lanes = options, (options, lanes)
            else:
                lanes.close()
                self._lanes = None
        if self._lanes is None:
            make = WorkerLanes if options.num_workers else OneLane
            self._lanes = (options, make(self.kind, options))
        return self._lanes[1]

    def batches(self, options: Options) -> Iterator[Any]:
        return Pass(self, options)

    def place(self) -> Place:
        return self.ledger.progress.shown

    def length(self) -> int:
        return self._count(0)

    def remaining(self) -> int:
        left = self._count(self.place().position)
        return 0 if self.ledger.progress.empty else left

    def state_dict(self) -> dict[str, Any]:
        self._need_order("state_dict()")
        setup, place = self.setup(), self.ledger.progress.place
        shape = self.trail.shape if self.trail and self.trail.position() else setup.shape
        saved = Saved(self.seed, place, self.trail_at(place, shape))
        own_rank = setup.topology if self.per_rank else None
        return saving.encode(saved, own_rank, self._in_step(setup), self.kind.name)

    def load_state_dict(self, state: Any, **lacking: Any) -> None:
        setup = self.setup()
        saved = saving.decode(state, setup.shape, setup.topology, self.kind)
        self.binding.check_seed(saved.seed)
        self.binding.restored_seed = saved.seed
        self.ledger.progress = self.ledger.progress.restored(saved.place)
        self.trail = saved.trail
        self.before_peek = self.ending = self.last_batch = self.last_share = None

    def set_epoch(self, epoch: int) -> None:
        self.ledger.progress = self.ledger.progress.named(whole_number("epoch", epoch))

    def seek(self, epoch: int, position: int) -> None:
        epoch, position = whole_number("epoch", epoch), whole_number("position", position)
        if position and (epoch, position) != self.ledger.progress.origin[:2]:
            self._need_order("seek()")
            self._need_whole_steps("position", position)
        self.ledger.progress = self.ledger.progress.sought(epoch, position)
        self.ledger.progress = self.ledger.progress.replanned()
        self.trail = self.trail and self.trail.at_start(epoch)
        self.before_peek = self.ending = None

    def skip(self, samples: int) -> None:
        self._need_order("skip()")
        if not (samples := whole_number("samples", samples)):
            return
        self._need_whole_steps("samples", samples)
        origin = self.ledger.progress.origin
        self.trail = self.trail_at(origin, self.setup().shape)
        self.ledger.progress = self.ledger.progress.sought(
            origin.epoch, whole_number("position", origin.position + samples)
        )
        self.before_peek = self.ending = None

    def indices_at(self, step: int) -> list[Any]:
        raise TypeError(
            f"{self.kind.name} is a stream, whose samples have no indices. To see a step's batch "
            "again, load a state from before it and read on."
        )

    def share(self) -> Share:
        if self.last_share is None:
            raise RuntimeError("gather() needs a batch. Call it inside the loop over the loader.")
        if self.topology.world_size > 1:
            self._need_order("gather()")
            if not self._in_step(self.setup()):
                raise RuntimeError(
                    'With tail="exact", some ranks may have no batch in a stream\'s last steps, so '
                    'gather() could hang there. Use tail="pad": gather() removes the padding.'
                )
        return self.last_share

    def facts(self) -> dict[str, Any]:
        setup, place = self.setup(), self.ledger.progress.without_peek
        facts: dict[str, Any] = {"batch size": setup.layout.batch_size, "tail": setup.layout[2:]}
        facts["way of splitting"] = setup.splitter
        if self._in_step(setup):
            facts |= {"cursor (epoch, position)": place[:2], "step": place.step}
        if setup.splitter != "dataset":
            facts |= {"seed": self.seed, "number of workers": setup.shape.lanes}
            facts["stream's files and shuffling"] = self.kind.signature()
        if setup.splitter == "loader" and self._in_step(setup):
            facts["samples so far"] = [m.past for m in self.trail_at(place, setup.shape).marks]
        return facts

    def _count(self, position: int) -> int:
        name = self.kind.name
        if not isinstance(self._dataset, Sized):
            raise TypeError(f"The loader has no length, because {name} has no __len__.")
        setup, rows = self.setup(), len(self._dataset)
        if setup.votes or setup.splitter == "kind":
            raise TypeError(
                f"The loader has no length: each rank reads its own {name}, and the epoch ends "
                'when the ranks find that it does. If all are equally long, pass tail="exact".'
            )
        rank = setup.topology.rank if setup.splitter == "loader" else 0
        layout = setup.layout._replace(tail="exact") if self._drop_last else setup.layout
        return count_steps(max(rows - position // setup.shape.streams, 0), layout, rank)

    def _in_step(self, setup: Setup) -> bool:
        return self._tail != "exact" or (setup.shape.streams == 1 and self._drop_last)

    def _stop_reading(self) -> None:
        if self._running is not None and (running := self._running()) is not None:
            running.stop_reading()

    def _need_order(self, what: str) -> None:
        if not self._settings.in_order:
            raise RuntimeError(
                f"{what} needs in_order=True. With in_order=False, the workers' batches come in "
                "an order that cannot be repeated."
            )

    def _need_whole_steps(self, name: str, samples: int) -> None:
        if samples % (stride := self.setup().stride):
            raise ValueError(
                f"A stream moves by whole steps, so {name} must be a multiple of batch_size x "
                f"world_size = {stride}, but got {samples}."
            )


def _refuse_replacing(max_errors: int) -> None:
    if max_errors:
        raise ValueError(
            "max_errors needs a map-style dataset: an iterator that has raised cannot go on. "
            "Catch the error inside the stream's __iter__."
        )
