"""The source for iterable datasets."""

import copy
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import Any

from seekloader.errors import StateError, whole_number
from seekloader.objects.plain import from_plain, to_plain
from seekloader.orders.dealing import Layout, count_steps
from seekloader.ranks.binding import Binding
from seekloader.ranks.handshake import ROWS
from seekloader.ranks.store import board_of
from seekloader.ranks.topology import ALONE, Topology
from seekloader.sources.committing import recorded
from seekloader.sources.epochs import announce
from seekloader.sources.iterator import Batches
from seekloader.sources.preview import copy_source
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
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.state.ledger import Ledger
from seekloader.streams import saving
from seekloader.streams.checks import Checks
from seekloader.streams.choice import traits_of
from seekloader.streams.chunks import ChunkSpec
from seekloader.streams.ending import EndAgreement, EndRule
from seekloader.streams.reader import ReaderTask, StreamReader
from seekloader.streams.state import ReaderState, StreamShape, StreamState
from seekloader.streams.stream_pass import Padding, Steps, Trails
from seekloader.streams.traits import Sharing, Splitter, StreamTraits
from seekloader.streams.turns import Reports, RoundRobin, ask_in_turn
from seekloader.workers.options import Options


class StreamSource(Source, Pass):
    def __init__(self, dataset: Any, settings: Settings) -> None:
        self.run = Run(dataset, settings, Ledger(), Binding())
        self.run.ledger.note(Trails())
        self.kind = traits_of(dataset)
        self._dataset, self._persistent = dataset, settings.persistent_workers
        self._asks_rows, self._has_tail = settings.split is not None, settings.tail is not None
        self._saved_splitter: str | None = None  # A loaded run goes on split as it was,
        self._was_padded = False  # and padded if it was.
        self._ending: EndAgreement | None = None
        self._ending_epoch, self._was_alone = 0, False
        self._reports = Reports()
        self._retried: tuple[int, int] | None = None  # the pass and step of the latest error
        self._interrupted = False
        self._unread: Any = None  # the dataset's own state before the first pass
        self._own_reader: StreamReader | None = None  # of this process's copy of the dataset
        self._counters: dict[str, int] | None = None  # its integers as the open pass began
        _refuse_replacing(settings.max_errors)
        self._is_split()
        self.run.binding.given_split = settings.shard
        self.run.binding.drawn.kind = type(dataset).__name__

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_options": None, "_ending": None}

    def shared_with_copy(self, options: Options) -> dict[int, Any]:
        """Without workers, a second iterator needs a dataset of its own."""
        if options.num_workers and self._own_reader is None:
            return {id(options.dataset): options.dataset}
        return {id(self._dataset): copy.copy(self._dataset)} if self.kind.repeatable else {}

    def _follows_seed(self) -> bool:
        ranks = self.run.topology.world_size
        if ranks == 1 or not self._is_split():
            return False
        reads_all = self.kind.reads_all(self._splitter(), ranks)
        return reads_all and (self.kind.shuffles or self._reports.drew)

    @property
    def is_plain(self) -> bool:
        """Whether nothing is known of how this kind of stream splits itself."""
        return type(self.kind) is StreamTraits

    def saved_batch_ratio(self, state: Any) -> Fraction | None:
        """What `batch_size` must be multiplied by to take a state from mid-epoch.

        None if it is no such state, or if no batch size would do.
        """
        then, now = saving.midway_shape(state), self.setup()
        if then is None or then.streams != now.shape.streams or then.rows % now.layout.world_size:
            return None
        return Fraction(then.rows, now.shape.rows)

    def _is_split(self) -> bool | None:
        """A stream may settle the question itself, once it is known that there are ranks."""
        binding, kind = self.run.binding, self.kind
        if (kind.is_split or kind.always_splits) and binding.is_undecided:
            binding.supplied_split = True
        if kind.always_splits and binding.is_split is False and binding.topology.world_size > 1:
            binding.given_split = True
        return binding.is_split

    def _splitter(self) -> Splitter:
        if self.run.topology.world_size == 1 or not self._is_split():
            return "dataset"
        # Files differ in length, so they are shared out only if the script says how to end.
        by_files = self._saved_splitter == "kind" if self._saved_splitter else self._has_tail
        is_sure = bool(self.run.binding.given_split or self.run.binding.restored_split)
        return self.kind.splitter(self.run.topology, self._asks_rows or not by_files, is_sure)

    def setup(self) -> Sharing:
        topology, size = (
            self.run.topology,
            self.run.rank_batch_size(self.run.settings.batch_size or 1),
        )
        ranks, splitter = topology.world_size, self._splitter()
        dealt, streams = (ranks, 1) if splitter == "loader" else (1, ranks)
        layout = Layout(
            size,
            dealt,
            self.run.tail,
            self.run.settings.drop_last,
            self.run.settings.split or "stride",
        )
        readers = max(self.run.settings.num_workers, 1)
        shape = StreamShape(readers, size * dealt, streams, splitter if streams > 1 else "")
        rule: EndRule | None = None
        if streams > 1 and self.run.tail != "exact" and not self.run.binding.is_undecided:
            rule = (
                "shortest" if self.run.settings.drop_last else "longest" if self._pads else "equal"
            )
        return Sharing(topology, splitter, layout, shape, rule)

    @property
    def _pads(self) -> bool:
        asked = self.run.settings.tail == "pad" or self.run.settings.pads_streams
        return (asked or self._was_padded) and self.run.tail != "exact"

    def begin(self, options: Options) -> Pass:
        _refuse_replacing(options.max_errors)
        self._setup = self.setup()
        self._keep_counters()
        if not self.run.ledger.progress.passes:
            self._unread = self._own_state()
        self._note(self._trails.at(self.run.ledger.progress.place_without_peek))
        if not self._interrupted:  # After an error, what the ranks have agreed so far still stands.
            self._leave()
        self._interrupted, self._persistent = False, options.persistent_workers
        if unheard := self._unheard(self._setup):
            self.run.ledger.notices.warn_once("unheard", unheard)
        self.run.executor.begin(options)
        self.run.ledger.begin()
        self._options = options
        compares = self.run.compares_ranks and self.run.ledger.progress.open
        self._facts = self._shared_facts() if compares else None
        return self

    def _keep_counters(self) -> None:
        """A stream with no state may keep its place in attributes. A twin must not start there."""
        if self.kind.stateful or not self.kind.carries:
            return
        attributes = getattr(self._dataset, "__dict__", {})
        if not self.run.is_copy:
            held = {**vars(type(self._dataset)), **attributes}.items()
            self._counters = {n: value for n, value in held if type(value) is int and n[:2] != "__"}
        elif self._own_reader is not None and self._counters:
            attributes.update(self._counters)

    def steps(self) -> Iterator[Offer]:
        options, progress, trails = self._options, self.run.ledger.progress, self._trails
        place, trail = progress.cursor, self._trail_at(trails, progress.cursor, self._setup)
        setup = self._setup._replace(shape=trail.shape)
        self._note(trail, trail if progress.peeking else None)
        self._meet(setup, place)
        turns = self._read(options, setup, trail, place)
        self._reports = turns.reports
        checks = Checks(self.run.ledger.notices, self.kind.name, options, self.run.settings.checks)
        again = Padding(partial(self._rows_again, options, place.epoch), self._warn_of_padding)
        steps = Steps(self.run.ledger, setup, turns, self._ending, checks, again, self._remembers)
        return recorded(self, iter(steps))

    def _outlives(self, readers: int) -> bool:
        """Whether what a pass leaves in the dataset is there for the next."""
        return self.kind.carries and (
            self._persistent or not (self.run.settings.num_workers or readers > 1)
        )

    def _remembers(self, marks: Sequence[ReaderState]) -> bool:
        midway = (m.sequel is None and (self.kind.stateful or m.origin.remembers) for m in marks)
        return self._outlives(len(marks)) and any(midway)

    def _warn_of_padding(self) -> None:
        if not self._has_tail:
            self.run.ledger.notices.warn_once(
                "padding",
                f"The stream of rank {self.run.topology.rank} ran out more than a step before the "
                "longest, so it is padded with its own rows in turn, which last_batch.padding "
                "counts. Give the ranks equal parts, pass drop_last=True to end with the shortest, "
                'or pass tail="pad" to accept this.',
            )

    def _rows_again(self, options: Options, epoch: int, size: int) -> Iterator[tuple[Any, range]]:
        """This rank's rows over and over, in batches of `size`."""
        rows = True
        while rows:
            twin: Any
            try:
                twin, own = copy_source(self, options)
            except RuntimeError:  # It holds a file or a lock, which the run's pass is done with.
                twin, own = copy_source(self, options, copy.copy(options.dataset))
            twin.run.settings.batch_size, twin.run.settings.divides_batch, rows = size, False, False
            twin.move(Seek(epoch, 0))
            for batch in Batches(twin, own):
                rows = True
                yield batch, range(len(twin.run.ledger.entry.latest.positions))

    def interrupt(self) -> None:
        self._interrupted = True
        self.run.executor.stop()
        self.close(finished=False)

    def skip_failed(self) -> bool:
        """As with torch's iterator: the rows read for the failed batch are dropped."""
        self._interrupted, progress = False, self.run.ledger.progress
        (failed, self._reports), trail = (self._reports.failed, Reports()), self._trails.latest
        if failed is not None and trail is not None:
            marks, (reader, failure) = list(trail.marks), failed
            marks[reader] = marks[reader]._replace(failures=(*marks[reader].failures, failure))
            self._note(trail._replace(marks=tuple(marks)))
            self._retried = None
            return False
        # No row is to blame. One more try may help, and then the pass ends where it stands.
        again, self._retried = self._retried, (progress.passes, progress.cursor.step)
        if again != self._retried:
            return False
        if trail is not None and any(mark.failures for mark in trail.marks):
            # New workers could not be brought back here, and a new pass would fare no better.
            self.run.ledger.roll_over()
            self._note(trail.followed_by(trail.epoch + 1))
        return True

    def close(self, finished: bool) -> None:
        if finished:
            self._counters = None
            self._note(self._trails.latest)
        if self._own_reader is not None:
            self._own_reader.close()
        if not self._interrupted:
            self._leave()
        elif self._ending is not None:
            self._ending.withdraw()
        self.run.executor.end()

    def _meet(self, setup: Sharing, place: Place) -> None:
        if self._ending is not None and self._ending_epoch != place.epoch:
            self._leave()
        if self._ending or self.run.is_copy or not setup.rule or board_of(setup.topology) is None:
            return
        # The name keeps other loaders apart. Ranks whose data depends on it must find each other
        # though they differ in batch size, or one has run the loader alone and moved its epoch.
        name = {"equal": f"{place.epoch}/{setup.layout.batch_size}", "longest": f"{place.epoch}"}
        self._ending_epoch, base = place.epoch, place.position // setup.stride
        title = f"{self.kind.name}/{name.get(setup.rule)}"
        self._ending = EndAgreement(setup.topology, title, base, setup.rule, self._was_alone)

    def _leave(self) -> None:
        ending, self._ending = self._ending, None
        if ending is not None:
            ending.leave()
            self._was_alone = ending.is_alone

    def _read(
        self, options: Options, setup: Sharing, trail: StreamState, place: Place
    ) -> RoundRobin:
        """Start the readers. As many finish an epoch as began it, whatever `num_workers`."""
        topology, splitter, count = setup.topology, setup.splitter, len(trail.marks)
        reads_all = self.kind.reads_all(splitter, topology.world_size)
        draws = 0 if reads_all else self.run.binding.noise_rank
        ranks = Topology(topology.rank, topology.world_size) if splitter == "kind" else ALONE
        rank = topology.rank if splitter == "loader" else 0
        shifts = self.run.dataset_epochs.shifts(place.epoch)
        spec = ChunkSpec(
            self.run.binding.seed,
            place.epoch,
            setup.layout,
            rank,
            ranks,
            draws,
            shifts,
            self.run.settings.checks,
        )
        # However the readers end, each has had its share of the steps before the cursor, or all.
        steps = 0 if trail.position() else place.position // setup.stride
        states = [
            ReaderTask(spec, number, mark, (steps - number + count - 1) // count)
            for number, mark in enumerate(trail.marks)
        ]
        self.run.executor.end()
        in_workers = options.num_workers > 0 or count > 1
        reader = StreamReader(self.kind, options, in_workers)
        if in_workers:
            if self._own_reader is not None:
                self._own_reader.rewind()
                self._own_reader = None
            # This copy hears first. If it shares its epoch with the workers, they must not race.
            announce(options, spec.seed, spec.epoch, shifts)
        else:
            reader = self._own_reader = self._own_reader or reader
            reader.options = options
        running = [number for number, mark in enumerate(trail.marks) if mark.sequel is None]
        plan = ask_in_turn(running, None if options.in_order else self.run.executor.load)
        seeds = (spec.seed, 0 if options.persistent_workers else spec.epoch, draws)
        results = self.run.executor.run(options, reader, plan, seeds, states)
        return RoundRobin(results, trail.marks, running, options.in_order)

    @property
    def _trails(self) -> Trails:
        trails: Trails = self.run.ledger.entry.readers
        return trails

    def _note(self, latest: StreamState | None, before_peek: StreamState | None = None) -> None:
        ledger = self.run.ledger
        ledger.note(Trails(latest, before_peek, ledger.progress.cursor.step))

    def _fit(self, setup: Sharing) -> saving.StateFitter:
        return saving.StateFitter(
            setup.shape, self.kind, self.run.ledger.notices, self.run.settings.checks
        )

    def _trail_at(self, trails: Trails, place: Place, setup: Sharing) -> StreamState:
        """The furthest that the readers are known to have got on their way to `place`."""
        if (trail := trails.at(place)) is None:
            return StreamState.blank(place.epoch, setup.shape)
        if trail.epoch == place.epoch and trail.position() <= place.position:
            return self._fit(setup).trail(trail, place)
        return self._fit(setup).trail(self._after(trail, place.epoch), Place(place.epoch))

    def _after(self, trail: StreamState, epoch: int) -> StreamState:
        """The start of the pass that follows."""
        # The state of an iterator is gone with it.
        has_place = self.kind.stateful or not any(mark.own for mark in trail.marks)
        return trail.followed_by(epoch, has_place and self._outlives(len(trail.marks)))

    def _resumable(self, state: State) -> State:
        """A state that could not be resumed is refused only now, as it is about to be saved."""
        if self.kind.unrepeatable and self.run.settings.checks and state.place.position:
            raise StateError(f"{self._unrepeatable()} Or save between epochs only.")
        return state

    def save(self) -> Draft:
        self.run.need_order("state_dict()")
        entry, setup = self.run.ledger.entry, self.setup()
        progress, trails = entry.progress, entry.readers
        if (known := trails.at(progress.place)) and known.position():
            setup = setup._replace(shape=known.shape)
        trail = self._trail_at(trails, progress.place, setup)
        saved = saving.SavedStream(self.run.binding.seed, progress.place, trail, pads=self._pads)
        if not progress.place.step:
            unread = None if progress.passes else self._own_state()
            # Another thread may have begun to read meanwhile.
            saved = saved._replace(
                unread=self._unread if self.run.ledger.progress.passes else unread
            )
        own_rank = setup.topology if self._per_rank(setup) else None
        state = saving.as_state(
            saved, own_rank, setup.in_step, self.kind.name, self.run.ledger.notices
        )
        state = self.run.binding.stamp(state)
        if self.kind.unrepeatable:
            return Draft(state, StreamSource._resumable)
        return Draft(state)

    def restore(self, state: State, appended: bool) -> None:
        before, self._saved_splitter = self._saved_splitter, saving.splitter_of(state)
        was_drawn = self.run.binding.drawn.value is not None
        try:
            setup = self.setup()
            saved = self._fit(setup).state(state, setup.topology, partial(self._own_seed, state))
        except BaseException:
            self._saved_splitter = before
            if not was_drawn:
                self.run.binding.drawn.discard()
            raise
        if saved.unread is not None and self._own_state() != saved.unread:
            self._dataset.load_state_dict(from_plain(saved.unread))
            self._own_reader, self._unread = None, saved.unread
            self.run.executor.stop()
        if saved.seed is not None:
            own = self.run.binding.has_own_seed and not state.draws_by_rank
            self.run.binding.restore_seed(saved.seed, own)
        self._leave()
        self._was_padded = saved.pads
        self.run.ledger.restore(saved.place, Trails(saved.trail))

    def _own_seed(self, state: State) -> int | None:
        """This rank's, if the ranks may each have their own."""
        binding = self.run.binding
        if binding.is_split or self.run.topology.world_size == 1:
            return None
        return binding.given_seed if state.draws_by_rank else binding.seed

    def _own_state(self) -> Any:
        """That of this process's copy of the dataset, which may have been moved by hand."""
        with suppress(Exception):  # It may need a running iterator.
            return to_plain(self._dataset.state_dict()) if self.kind.carries else None

    def _per_rank(self, setup: Sharing) -> bool:
        return setup.topology.world_size > 1 and (setup.shape.streams > 1 or not setup.in_step)

    def identity(self) -> Facts:
        setup, place = self.setup(), self.run.ledger.progress.place_without_peek
        facts: dict[str, Any] = {"batch size": setup.layout.batch_size, "tail": setup.layout[2:]}
        facts["way of splitting"] = setup.splitter
        if setup.in_step:
            facts |= {"cursor (epoch, position)": place[:2], "step": place.step}
        if setup.splitter != "dataset":
            facts |= {"seed": self.run.binding.seed, "number of workers": setup.shape.readers}
            facts["stream's files and shuffling"] = self.kind.signature()
        if setup.splitter == "loader" and setup.in_step:
            marks = self._trail_at(self._trails, place, setup).marks
            facts["samples so far"] = [mark.past for mark in marks]
        return facts

    def _shared_facts(self) -> dict[str, Any] | None:
        setup, place = self._setup, self.run.ledger.progress.cursor
        if place.position and not setup.in_step:
            return None  # Some ranks may be past this epoch.
        # Whether the seed matters mostly shows in the first samples.
        harmless = ("step", "samples so far", *(() if self.kind.shuffles else ("seed",)))
        facts = {name: value for name, value in self.identity().items() if name not in harmless}
        facts["cursor (epoch, position)"] = place[:2]
        return facts | {"stream's files and shuffling": self.kind.signature()}

    def facts(self) -> Facts | None:
        return None if self._facts is None else self._facts | self._first_step_facts()

    def _first_step_facts(self) -> Facts:
        if isinstance(name := getattr(self._dataset, "fingerprint", None), str):
            return {ROWS: name}
        is_start = self.run.settings.in_order and not self.run.ledger.progress.cursor.position
        return {ROWS: self._reports.sample} if is_start else {}

    def _resume(self) -> str:
        """The guarantee that holds. An iterator's state shows only once a pass has begun."""
        marks = self._trails.latest.marks if self._trails.latest else ()
        stateful = self.kind.stateful or any(mark.own for mark in marks)
        usable = self.kind.inexact is None and "replay" not in self.run.ledger.notices.told
        return "stream-state" if stateful and usable else "stream-replay"

    def describe(self) -> SourceInfo:
        problems = [self._unrepeatable()] if self.kind.unrepeatable else []
        try:
            setup = self.setup()
        except ValueError as error:
            problems.insert(0, str(error))
            return SourceInfo(self._resume(), problems, None, False, True, False, "a stream")
        return SourceInfo(
            self._resume(),
            [*problems, *filter(None, [self._unheard(setup)])],
            setup.layout,
            splits=setup.splitter != "dataset",
            per_rank=self._per_rank(setup),
            follows_seed=self._follows_seed(),
            ambiguous="a stream",
            is_uneven=not setup.in_step,
        )

    def _unrepeatable(self) -> str:
        return (
            f"{self.kind.name} cannot be resumed in mid-epoch, since a second run gives its "
            f"samples in another order. {self.kind.unrepeatable}"
        )

    def _unheard(self, setup: Sharing) -> str | None:
        if setup.rule in (None, "equal") or board_of(setup.topology) is not None:
            return None
        return (
            f"There is no process group for the {setup.topology.world_size} ranks, so they cannot "
            "end an epoch together: each ends with its own stream. Call "
            'torch.distributed.init_process_group() first, or pass tail="exact" to accept that.'
        )

    def count(self, whole: bool) -> int:
        steps = self._count(0 if whole else self.place().position)
        return steps if whole or not self.run.ledger.progress.empty else 0

    def _count(self, position: int) -> int:
        name = self.kind.name
        if not isinstance(self._dataset, Sized):
            raise TypeError(f"The loader has no length, because {name} has no __len__.")
        setup, rows = self.setup(), len(self._dataset)
        if (setup.rule and self._pads) or setup.splitter == "kind":
            raise TypeError(
                f"The loader has no length: each rank reads its own {name}, and the epoch ends "
                'when the ranks find that it does. If all are equally long, pass tail="exact".'
            )
        rank = setup.topology.rank if setup.splitter == "loader" else 0
        layout = (
            setup.layout._replace(tail="exact") if self.run.settings.drop_last else setup.layout
        )
        return count_steps(max(rows - position // setup.shape.streams, 0), layout, rank)

    def move(self, move: Move) -> None:
        match move:
            case NameEpoch(epoch):
                self.run.ledger.name_epoch(epoch)
            case Seek(epoch, position):
                self._seek(epoch, position)
            case Skip(samples):
                self._skip(samples)
            case Exclude():
                raise no_indices()

    def _seek(self, epoch: int, position: int) -> None:
        epoch, position = whole_number("epoch", epoch), whole_number("position", position)
        if position and (epoch, position) != self.run.ledger.progress.place_to_move_from[:2]:
            self._need_whole_steps("seek()", "position", position)
        if (trail := self._trails.at(self.run.ledger.progress.place_to_move_from)) is None:
            pass
        elif trail.epoch == epoch:
            trail = trail.rewound()
        else:
            trail = self._after(trail, epoch) if epoch else None
        self._jump(epoch, position, trail)

    def _skip(self, samples: int) -> None:
        self._need_whole_steps("skip()", "samples", samples := whole_number("samples", samples))
        if samples:
            origin = self.run.ledger.progress.place_to_move_from
            position = whole_number("position", origin.position + samples)
            self._jump(origin.epoch, position, self._trail_at(self._trails, origin, self.setup()))

    def _jump(self, epoch: int, position: int, trail: StreamState | None) -> None:
        self.run.ledger.jump(epoch, position, readers=Trails(trail))
        self._leave()

    def _need_whole_steps(self, what: str, name: str, samples: int) -> None:
        self.run.need_order(what)
        if samples and samples % (stride := self.setup().stride):
            raise ValueError(
                f"A stream moves by whole steps, so {name} must be a multiple of batch_size x "
                f"world_size = {stride}, but got {samples}."
            )


def _refuse_replacing(max_errors: int) -> None:
    if max_errors:
        raise ValueError(
            "max_errors needs a map-style dataset or a seekloader.ShardedStream, whose samples can "
            "be replaced. Catch the error inside the stream's __iter__."
        )
