"""The source for iterable datasets."""

import copy
from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import partial
from typing import Any

from seekloader.core.dealing import Layout, Split, count_steps
from seekloader.core.errors import whole_number
from seekloader.core.history import Place
from seekloader.core.ledger import Entry, Ledger
from seekloader.core.state import encode
from seekloader.loading.iterator import Batches
from seekloader.loading.options import Options
from seekloader.loading.preview import twin_of
from seekloader.loading.ranks.ending import Company, Ending
from seekloader.loading.ranks.store import meeting_of
from seekloader.loading.sources.epochs import announce
from seekloader.loading.sources.iterable import saving
from seekloader.loading.sources.iterable.checks import Checks
from seekloader.loading.sources.iterable.choice import kind_of
from seekloader.loading.sources.iterable.chunks import Cut
from seekloader.loading.sources.iterable.kinds import Setup
from seekloader.loading.sources.iterable.marks import Shape, Trail
from seekloader.loading.sources.iterable.reader import Assignment, StreamReader
from seekloader.loading.sources.iterable.steps import Steps, Trails
from seekloader.loading.sources.iterable.turns import Turns, ask_in_turn
from seekloader.loading.sources.source import UNEVEN_TAIL, Handout, Offer, Source
from seekloader.plain import from_plain, to_plain
from seekloader.samplers.binding import Binding
from seekloader.topology import ALONE, Topology


class IterableSource(Source):
    def __init__(self, loader: Any, split: Split | None) -> None:
        super().__init__(Ledger(), Binding(), loader)
        self.ledger.entry = Entry(self.ledger.progress, Trails())
        self.kind = kind_of(loader.dataset)
        self._dataset = loader.dataset
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._by_rows = split is not None
        self._ending: Ending | None = None
        self._company = Company(self.ledger.notices)
        self._interrupted = False
        self._unread: Any = None  # the dataset's own state before the first pass
        self._own_reader: StreamReader | None = None  # of this process's copy of the dataset
        self._counters: dict[str, int] | None = None  # its integers as the open pass began
        _refuse_replacing(loader.max_errors)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ending": None}

    def shared_with_twin(self, options: Options) -> dict[int, Any]:
        """Without workers, a second iterator needs a dataset of its own."""
        if options.num_workers and self._own_reader is None:
            return super().shared_with_twin(options)
        return {id(self._dataset): copy.copy(self._dataset)} if self.kind.repeatable else {}

    @property
    def _shard(self) -> bool | None:
        """None if the ranks are to share the data, and the kind of stream is to say how."""
        binding = self.binding
        if binding.given_split is not None or not binding.is_split:
            return bool(binding.is_split)
        return True if binding.restored_split else None

    def follows_seed(self) -> bool:
        return False

    def ambiguous(self) -> str:
        return "a stream"

    def setup(self) -> Setup:
        topology, size = self.topology, self.rank_batch_size(self._batch_size or 1)
        ranks = topology.world_size
        splitter = (
            self.kind.splitter(self._shard, topology, self._by_rows) if ranks > 1 else "dataset"
        )
        dealt, streams = (ranks, 1) if splitter == "loader" else (1, ranks)
        layout = Layout(size, dealt, self._tail, self._drop_last, self.split or "stride")
        readers = max(self.num_workers, 1)
        shape = Shape(readers, size * dealt, streams, splitter if streams > 1 else "")
        return Setup(topology, splitter, layout, shape, streams > 1 and self._tail != "exact")

    def begin(self, options: Options) -> None:
        _refuse_replacing(options.max_errors)
        self._setup = self.setup()
        self._keep_counters()
        if not self.ledger.progress.passes:
            self._unread = self._own_state()
        if not self.ledger.progress.peeking:
            self._note(self._trails.latest)
            # After a peek or an error, what the ranks have agreed so far still stands.
            self._ending = self._ending if self._interrupted else None
        self._interrupted = False
        if unheard := self._unheard(self._setup):
            self.ledger.notices.tell("unheard", unheard)
        super().begin(options)

    def _keep_counters(self) -> None:
        """A stream with no state may keep its place in attributes. A twin must not start there."""
        if self.kind.stateful or not self.kind.carries:
            return
        attributes = getattr(self._dataset, "__dict__", {})
        if not self.is_twin:
            held = {**vars(type(self._dataset)), **attributes}.items()
            self._counters = {n: value for n, value in held if type(value) is int and n[:2] != "__"}
        elif self._own_reader is not None and self._counters:
            attributes.update(self._counters)

    def steps(self, options: Options) -> Iterator[Offer]:
        progress, (latest, before_peek), _ = self.ledger.entry
        place, trail = progress.cursor, self._trail_at(self._trails, progress.cursor, self._setup)
        setup = self._setup._replace(shape=trail.shape)
        checks = Checks(self.ledger.notices, self.kind, setup, options, self._shard, self.is_twin)
        if latest is not None and latest.epoch != place.epoch and not before_peek:
            checks.rewinding(latest)
        if latest is not None and trail is before_peek and trail is not latest:
            checks.undoing_peek(latest)
        self._note(trail, trail if progress.peeking else None)
        self._meet(setup, place)
        turns = self._read(options, setup, trail, place)
        again = partial(self._rows_again, options, place.epoch)
        return iter(Steps(self.ledger, setup, turns, self._ending, checks, again))

    def _rows_again(self, options: Options, epoch: int, size: int) -> Iterator[tuple[Any, range]]:
        """This rank's rows over and over, in batches of `size`."""
        rows = True
        while rows:
            twin: Any
            try:
                twin, own = twin_of(self, options)
            except RuntimeError:  # It holds a file or a lock, which the run's pass is done with.
                twin, own = twin_of(self, options, copy.copy(options.dataset))
            twin._batch_size, twin.divides_batch, rows = size, False, False
            twin.seek(epoch, 0)
            for batch in Batches(twin, own):
                rows = True
                yield batch, range(len(twin.ledger.entry.latest.positions))

    def interrupt(self) -> None:
        self._interrupted = True
        super().interrupt()
        self.end(finished=False)

    def end(self, finished: bool) -> None:
        if finished:
            self._counters = None
            self._note(self._trails.latest)
        if self._own_reader is not None:
            self._own_reader.close()
        if self._ending is not None:
            self._ending.pause()
        super().end(finished)

    def _meet(self, setup: Setup, place: Place) -> None:
        name = f"{self.kind.name}/{setup.splitter}/{place.epoch}"
        if self.is_twin or not setup.votes or (meeting := meeting_of(setup.topology)) is None:
            self._ending = None
        elif self._ending is None or self._ending.name != name:
            base = place.position // setup.stride
            self._ending = Ending(meeting, name, base, self._drop_last, self._company)
        if self._ending is not None:
            self._ending.attend()

    def _read(self, options: Options, setup: Setup, trail: Trail, place: Place) -> Turns:
        """Start the readers. As many finish an epoch as began it, whatever `num_workers`."""
        topology, splitter, count = setup.topology, setup.splitter, len(trail.marks)
        reads_all = self.kind.reads_all(splitter, topology.world_size)
        draws = 0 if reads_all else self.binding.noise_rank
        ranks = Topology(topology.rank, topology.world_size) if splitter == "kind" else ALONE
        rank = topology.rank if splitter == "loader" else 0
        shifts = self.dataset_epochs.shifts(place.epoch)
        cut = Cut(self.binding.seed, place.epoch, setup.layout, rank, ranks, draws, shifts)
        # However the readers end, each has had its share of the steps before the cursor, or all.
        steps = 0 if trail.position() else place.position // setup.stride
        states = [
            Assignment(cut, number, mark, (steps - number + count - 1) // count)
            for number, mark in enumerate(trail.marks)
        ]
        self.executor.end()
        in_workers = options.num_workers > 0 or count > 1
        reader = StreamReader(self.kind, options, in_workers)
        if in_workers:
            if self._own_reader is not None:
                self._own_reader.rewind()
                self._own_reader = None
            # This copy hears first. If it shares its epoch with the workers, they must not race.
            announce(options, cut.seed, cut.epoch, shifts)
        else:
            reader = self._own_reader = self._own_reader or reader
            reader.options = options
        running = [number for number, mark in enumerate(trail.marks) if mark.sequel is None]
        plan = ask_in_turn(running, None if options.in_order else self.executor.load)
        seeds = (cut.seed, 0 if options.persistent_workers else cut.epoch, draws)
        results = self.executor.run(options, reader, plan, seeds, states)
        return Turns(results, trail.marks, running, options.in_order)

    @property
    def _trails(self) -> Trails:
        trails: Trails = self.ledger.entry.readers
        return trails

    def _note(self, latest: Trail | None, before_peek: Trail | None = None) -> None:
        self.ledger.entry = self.ledger.entry._replace(readers=Trails(latest, before_peek))

    def _trail_at(self, trails: Trails, place: Place, setup: Setup) -> Trail:
        """The furthest that the readers are known to have got on their way to `place`."""
        fit = saving.Fit(setup.shape, self.kind, self.ledger.notices)
        for trail in trails:
            if trail and trail.epoch == place.epoch and trail.position() <= place.position:
                return fit.trail(trail, place)
        if trails.latest is None:
            return Trail.blank(place.epoch, setup.shape)
        return fit.trail(trails.latest.at_start(place.epoch), Place(place.epoch))

    def state_dict(self) -> dict[str, Any]:
        self.need_order("state_dict()")
        (progress, trails, _), setup = self.ledger.entry, self.setup()
        if trails.latest and trails.latest.position():
            setup = setup._replace(shape=trails.latest.shape)
        trail = self._trail_at(trails, progress.place, setup)
        if self.kind.unrepeatable and progress.place.position:
            self.ledger.notices.tell("unrepeatable", self._unrepeatable())
        saved = saving.Saved(self.binding.seed, progress.place, trail)
        if not progress.place.step:
            unread = None if progress.passes else self._own_state()
            # Another thread may have begun to read meanwhile.
            saved = saved._replace(unread=self._unread if self.ledger.progress.passes else unread)
        own_rank = setup.topology if self.per_rank else None
        state = saving.as_state(saved, own_rank, setup.in_step, self.kind.name, self.ledger.notices)
        return encode(self.binding.stamp(state))

    def load_state_dict(self, state: Any, **lacking: Any) -> None:
        setup = self.setup()
        saved = saving.Fit(setup.shape, self.kind, self.ledger.notices).state(state, setup.topology)
        if saved.unread is not None and self._own_state() != saved.unread:
            self._dataset.load_state_dict(from_plain(saved.unread))
            self._own_reader, self._unread = None, saved.unread
            self.executor.stop()
        self.binding.restore_seed(saved.seed)
        self._ending = None
        self.ledger.restore(saved.place, Trails(saved.trail))

    def _own_state(self) -> Any:
        """That of this process's copy of the dataset, which may have been moved by hand."""
        with suppress(Exception):  # It may need a running iterator.
            return to_plain(self._dataset.state_dict()) if self.kind.carries else None

    @property
    def per_rank(self) -> bool:
        if self.topology.world_size == 1:
            return False
        setup = self.setup()
        return setup.shape.streams > 1 or not setup.in_step

    def facts(self) -> dict[str, Any]:
        setup, place = self.setup(), self.ledger.progress.without_peek
        facts: dict[str, Any] = {"batch size": setup.layout.batch_size, "tail": setup.layout[2:]}
        facts["way of splitting"] = setup.splitter
        if setup.in_step:
            facts |= {"cursor (epoch, position)": place[:2], "step": place.step}
        if setup.splitter != "dataset":
            facts |= {"seed": self.binding.seed, "number of workers": setup.shape.readers}
            facts["stream's files and shuffling"] = self.kind.signature()
        if setup.splitter == "loader" and setup.in_step:
            marks = self._trail_at(self._trails, place, setup).marks
            facts["samples so far"] = [mark.past for mark in marks]
        return facts

    def shared_facts(self) -> dict[str, Any] | None:
        if self._setup.splitter == "dataset" or self._setup.votes:  # `Ending` meets the others.
            return None
        # Whether the seed matters shows in the first samples, which `Checks` compares.
        harmless = ("seed", "step", "samples so far")
        return {name: value for name, value in self.facts().items() if name not in harmless}

    @property
    def resume(self) -> str:
        """The guarantee that holds. An iterator's state shows only once a pass has begun."""
        marks = self._trails.latest.marks if self._trails.latest else ()
        stateful = self.kind.stateful or any(mark.own for mark in marks)
        usable = self.kind.inexact is None and "replay" not in self.ledger.notices.told
        return "stream-state" if stateful and usable else "stream-replay"

    def problems(self) -> list[str]:
        found = [self._unrepeatable()] if self.kind.unrepeatable else []
        try:
            unheard = self._unheard(self.setup())
        except ValueError as error:
            return [str(error), *found]
        return [*found, unheard] if unheard else found

    def _unrepeatable(self) -> str:
        return (
            f"{self.kind.name} cannot be resumed in mid-epoch, since a second run gives its "
            f"samples in another order. {self.kind.unrepeatable}"
        )

    def _unheard(self, setup: Setup) -> str | None:
        if not setup.votes or meeting_of(setup.topology) is not None:
            return None
        return (
            f"There is no process group for the {setup.topology.world_size} ranks, so they cannot "
            "end an epoch together: each ends with its own stream. Call "
            'torch.distributed.init_process_group() first, or pass tail="exact" to accept that.'
        )

    def length(self) -> int:
        return self._count(0)

    def remaining(self) -> int:
        left = self._count(self.place().position)
        return 0 if self.ledger.progress.empty else left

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

    def set_epoch(self, epoch: int) -> None:
        self.ledger.progress = self.ledger.progress.named(whole_number("epoch", epoch))

    def seek(self, epoch: int, position: int) -> None:
        epoch, position = whole_number("epoch", epoch), whole_number("position", position)
        if position and (epoch, position) != self.ledger.progress.origin[:2]:
            self._need_whole_steps("seek()", "position", position)
        latest = self._trails.latest
        self._jump(epoch, position, latest and latest.at_start(epoch))

    def skip(self, samples: int) -> None:
        self._need_whole_steps("skip()", "samples", samples := whole_number("samples", samples))
        if samples:
            origin = self.ledger.progress.origin
            position = whole_number("position", origin.position + samples)
            self._jump(origin.epoch, position, self._trail_at(self._trails, origin, self.setup()))

    def _jump(self, epoch: int, position: int, trail: Trail | None) -> None:
        progress, _, latest = self.ledger.entry
        self.ledger.entry = Entry(
            progress.sought(epoch, position).replanned(), Trails(trail), latest
        )
        self._ending = None

    def _need_whole_steps(self, what: str, name: str, samples: int) -> None:
        self.need_order(what)
        if samples and samples % (stride := self.setup().stride):
            raise ValueError(
                f"A stream moves by whole steps, so {name} must be a multiple of batch_size x "
                f"world_size = {stride}, but got {samples}."
            )

    def indices_at(self, step: int) -> list[Any]:
        raise TypeError(
            f"{self.kind.name} is a stream, whose samples have no indices. To see a step's batch "
            "again, load a state from before it and read on."
        )

    def gathering(self, latest: Handout) -> Topology:
        if self.topology.world_size > 1:
            self.need_order("gather()")
            if not self.setup().in_step:
                raise RuntimeError(UNEVEN_TAIL)
        return self.topology


def _refuse_replacing(max_errors: int) -> None:
    if max_errors:
        raise ValueError(
            "max_errors needs a map-style dataset or a seekloader.ShardedStream: an iterator that "
            "has raised cannot go on. Catch the error inside the stream's __iter__."
        )
