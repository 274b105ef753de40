"""The source for iterable datasets."""

from collections.abc import Sized
from contextlib import suppress
from fractions import Fraction
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe

from seekloader.errors import StateError, whole_number
from seekloader.objects.copies import StandIns, as_is
from seekloader.objects.plain import from_plain, to_plain
from seekloader.orders.dealing import Layout, count_steps
from seekloader.ranks.binding import Binding
from seekloader.ranks.store import shared_keys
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
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.state.ledger import Ledger
from seekloader.streams import saving
from seekloader.streams.ending import EndRule
from seekloader.streams.hugging_face import hugging_face_traits
from seekloader.streams.scheduling import StreamReaders
from seekloader.streams.state import StreamShape, StreamState
from seekloader.streams.stream_pass import StreamPass
from seekloader.streams.traits import PipeTraits, Sharing, Splitter, StreamTraits
from seekloader.workers.options import Options


class StreamSource(Source):
    """Its readers in the ledger are a `StreamState`, or None before anything has been read."""

    def __init__(self, dataset: Any, settings: Settings) -> None:
        _refuse_replacing(settings.max_errors)
        self.run = Run(dataset, settings, Ledger(), Binding())
        self.traits = _traits_of(dataset)
        self._dataset, self._readers = dataset, StreamReaders(self.run, self.traits)
        self._saved_splitter: str | None = None  # A loaded run goes on split as it was,
        self._was_padded = False  # and padded if it was.
        self._unread: Any = None  # the dataset's own state before the first pass
        self._is_split()
        self.run.binding.given_split = settings.shard
        self.run.binding.drawn.kind = type(dataset).__name__

    # How the ranks share the stream.

    @property
    def is_plain(self) -> bool:
        """Whether nothing is known of how this kind of stream splits itself."""
        return type(self.traits) is StreamTraits

    def _is_split(self) -> bool | None:
        """A stream may settle the question itself, once it is known that there are ranks."""
        binding, traits = self.run.binding, self.traits
        if (traits.is_split or traits.always_splits) and binding.is_undecided:
            binding.supplied_split = True
        if traits.always_splits and binding.is_split is False and binding.topology.world_size > 1:
            binding.given_split = True
        return binding.is_split

    def _splitter(self) -> Splitter:
        run = self.run
        if run.topology.world_size == 1 or not self._is_split():
            return "dataset"
        return self.traits.splitter(run.topology, self.was_split_by_kind)

    @property
    def was_split_by_kind(self) -> bool:
        """Whether the ranks of a loaded run each read their own `view` of the stream."""
        return self._saved_splitter == "kind"

    def forget_saved_split(self) -> None:
        self._saved_splitter = None

    def _sharing(self) -> Sharing:
        run, settings = self.run, self.run.settings
        size, splitter = run.rank_batch_size(settings.batch_size or 1), self._splitter()
        ranks = run.topology.world_size
        dealt, streams = (ranks, 1) if splitter == "loader" else (1, ranks)
        layout = Layout(size, dealt, run.tail, settings.drop_last, settings.split or "stride")
        readers = max(settings.num_workers, 1)
        shape = StreamShape(readers, size * dealt, streams, splitter if streams > 1 else "")
        rule: EndRule | None = None
        if streams > 1 and run.tail != "exact" and not run.binding.is_undecided:
            rule = "shortest" if settings.drop_last else "longest" if self._pads else "equal"
        return Sharing(run.topology, splitter, layout, shape, rule)

    @property
    def _pads(self) -> bool:
        asked = self.run.settings.tail == "pad" or self.run.settings.pads_streams
        return (asked or self._was_padded) and self.run.tail != "exact"

    # What it knows without reading.

    def describe(self) -> SourceInfo:
        problems = [self._unrepeatable()] if self.traits.unrepeatable else []
        try:
            sharing = self._sharing()
        except ValueError as error:
            problems.insert(0, str(error))
            return SourceInfo(self._guarantee(), problems, None, False, True, False, "a stream")
        ranks = sharing.topology.world_size
        reads_all = (
            ranks > 1 and self._is_split() and self.traits.reads_all(sharing.splitter, ranks)
        )
        return SourceInfo(
            self._guarantee(),
            [*problems, *filter(None, [_lacks_group(sharing)])],
            sharing.layout,
            splits=sharing.splitter != "dataset",
            per_rank=sharing.per_rank,
            follows_seed=bool(reads_all and (self.traits.shuffles or self._readers.has_drawn)),
            ambiguous="a stream",
            is_uneven=not sharing.in_step,
        )

    def _guarantee(self) -> str:
        """An iterator's own state shows only once a pass has begun."""
        stream: StreamState | None = self.run.ledger.entry.readers
        stateful = self.traits.stateful or (stream is not None and stream.has_saved)
        usable = not self.traits.inexact and "replay" not in self.run.ledger.notices.told
        return "stream-state" if stateful and usable else "stream-replay"

    def _unrepeatable(self) -> str:
        return (
            f"{self.traits.name} cannot be resumed in mid-epoch, since a second run gives its "
            f"samples in another order. {self.traits.unrepeatable}"
        )

    def identity(self) -> Facts:
        entry, sharing = self.run.ledger.entry, self._sharing()
        place = entry.progress.place_without_peek
        facts = self._layout_facts(sharing)
        if sharing.in_step:
            facts |= {"cursor (epoch, position)": (place.epoch, place.position), "step": place.step}
        if sharing.splitter != "dataset":
            facts["seed"] = self.run.binding.seed
        if sharing.splitter == "loader" and sharing.in_step:
            readers = self._readers.stream_at(entry, place, sharing).readers
            facts["samples so far"] = [reader.past for reader in readers]
        return facts

    def _pass_facts(self, sharing: Sharing) -> Facts | None:
        place = self.run.ledger.progress.cursor
        if place.position and not sharing.in_step:
            return None  # Some ranks may be past this epoch.
        facts = self._layout_facts(sharing)
        facts["cursor (epoch, position)"] = place.epoch, place.position
        # Whether the seed matters mostly shows in the first samples.
        if sharing.splitter != "dataset" and self.traits.shuffles:
            facts["seed"] = self.run.binding.seed
        return facts | {"stream's files and shuffling": self.traits.signature()}

    def _layout_facts(self, sharing: Sharing) -> Facts:
        layout = sharing.layout
        facts: Facts = {
            "batch size": layout.batch_size,
            "tail": (layout.tail, layout.drop_last, layout.split),
            "way of splitting": sharing.splitter,
        }
        if sharing.splitter != "dataset":
            facts["number of workers"] = sharing.shape.readers
            facts["stream's files and shuffling"] = self.traits.signature()
        return facts

    def count(self, whole: bool) -> int:
        name, sharing = self.traits.name, self._sharing()
        if not isinstance(self._dataset, Sized):
            raise TypeError(f"The loader has no length, because {name} has no __len__.")
        rows = len(self._dataset)
        if (sharing.rule and self._pads) or sharing.splitter == "kind":
            raise TypeError(
                f"The loader has no length: each rank reads its own {name}, and the epoch ends "
                'when the ranks find that it does. If all are equally long, pass tail="exact".'
            )
        if not whole:
            done = self.place().position // sharing.shape.streams
            rows = 0 if self.run.ledger.progress.empty else max(rows - done, 0)
        layout = (
            sharing.layout._replace(tail="exact") if sharing.layout.drop_last else sharing.layout
        )
        return count_steps(rows, layout, sharing.dealt_rank)

    # Passes.

    def begin(self, options: Options) -> Pass:
        _refuse_replacing(options.max_errors)
        run, sharing = self.run, self._sharing()
        self._keep_integers()
        if not run.ledger.progress.passes:
            self._unread = self._own_state()
        if not self._readers.agreements.is_interrupted:
            self._readers.agreements.leave()
        self._readers.agreements.is_interrupted, self._readers.persists = (
            False,
            options.persistent_workers,
        )
        if problem := _lacks_group(sharing):
            run.ledger.notices.warn_once("no group", problem)
        run.executor.begin(options)
        run.ledger.begin()
        compares = run.compares_ranks and run.ledger.progress.open
        facts = self._pass_facts(sharing) if compares else None
        return StreamPass(self, self._readers, options, sharing, facts)

    # Side passes.

    def shared_with_copy(self, options: Options) -> StandIns:
        """Without workers, a second iterator needs a dataset of its own."""
        if options.num_workers and self._readers.own is None:
            return as_is(options.dataset)
        return self.traits.stand_ins(self._dataset)

    def _keep_integers(self) -> None:
        """A stream with no state may keep its place in attributes. A copy must not start there."""
        if self.traits.stateful or not self.traits.carries:
            return
        attributes = getattr(self._dataset, "__dict__", {})
        if not self.run.is_copy:
            held = {**vars(type(self._dataset)), **attributes}.items()
            self._readers.integers = {
                n: value for n, value in held if type(value) is int and n[:2] != "__"
            }
        elif self._readers.own is not None and self._readers.integers:
            attributes.update(self._readers.integers)

    # Moves.

    def move(self, move: Move) -> None:
        match move:
            case NameEpoch(epoch):
                self.run.ledger.name_epoch(epoch)
            case Seek(epoch, position):
                self._seek(whole_number("epoch", epoch), whole_number("position", position))
            case Skip(samples):
                self._skip(whole_number("samples", samples))
            case Exclude():
                raise no_indices()
            case Resize():
                self._prepare_resize()

    def _prepare_resize(self) -> None:
        """The next plan finds that the size differs from the readers', and notes the change."""
        if not (place := self.place()).position:
            return
        entry, sharing = self.run.ledger.entry, self._sharing()
        stream = self._readers.stream_at(entry, place, sharing)
        if why := sharing.why_size_is_fixed(len(stream.readers)):
            raise ValueError(f"The batch size cannot change in mid-epoch. {why}")
        if self.traits.unrepeatable:
            raise ValueError(
                "The batch size cannot change in mid-epoch, as the rows that were read ahead may "
                f"have to be read again. {self._unrepeatable()}"
            )
        if entry.readers is None:  # A seek has led here, in steps of the old size.
            self.run.ledger.note(stream)

    def _seek(self, epoch: int, position: int) -> None:
        entry = self.run.ledger.entry
        origin = entry.progress.place_to_move_from
        stream: StreamState | None = entry.readers_at(origin)
        if position and stream is not None and origin.epoch == epoch == stream.epoch:
            known = (
                self._readers.stream_at(entry, origin, self._sharing())
                if origin.position
                else stream
            )
            if known.changes:
                return self._seek_in_resized(known, origin, position)
        if position and (epoch, position) != (origin.epoch, origin.position):
            self._need_whole_steps("seek()", "position", position)
        if stream is not None and stream.epoch == epoch:
            stream = stream.rewound()
        elif stream is not None:
            stream = self._readers.after(stream, epoch) if epoch else None
        if (
            stream is not None
            and position
            and (rows := self._sharing().shape.rows) != stream.shape.rows
        ):
            stream = stream.resized(0, rows)
        return self._jump(epoch, position, stream)

    def _seek_in_resized(self, stream: StreamState, origin: Place, position: int) -> None:
        """Its past steps cannot be counted again, as their sizes are not kept."""
        if position < origin.position:
            raise ValueError(
                f"The batch size has changed in epoch {origin.epoch}, so seek() cannot find an "
                f"earlier step of it. Load a state from there, or call loader.seek({origin.epoch})."
            )
        self._need_whole_steps("seek()", "the distance", position - origin.position)
        self._jump(origin.epoch, position, stream.unchecked())

    def _skip(self, samples: int) -> None:
        self._need_whole_steps("skip()", "samples", samples)
        if samples:
            entry = self.run.ledger.entry
            origin = entry.progress.place_to_move_from
            position = whole_number("position", origin.position + samples)
            self._jump(
                origin.epoch, position, self._readers.stream_at(entry, origin, self._sharing())
            )

    def _jump(self, epoch: int, position: int, stream: StreamState | None) -> None:
        self.run.ledger.jump(epoch, position, readers=stream)
        self._readers.agreements.leave()

    def _need_whole_steps(self, what: str, name: str, samples: int) -> None:
        self.run.need_order(what)
        if samples and samples % (stride := self._sharing().shape.stride):
            raise ValueError(
                f"A stream moves by whole steps, so {name} must be a multiple of batch_size x "
                f"world_size = {stride}, but got {samples}."
            )

    # Saving.

    def save(self) -> Draft:
        run = self.run
        run.need_order("state_dict()")
        entry, sharing = run.ledger.entry, self._sharing()
        place = entry.progress.place
        if (known := entry.readers_at(place)) and known.position:
            sharing = sharing._replace(shape=known.step_shape)
        stream = self._readers.stream_at(entry, place, sharing)
        if (reader := self._readers.own) is not None:
            stream = stream._replace(readers=tuple(map(reader.with_full_print, stream.readers)))
        saved = saving.SavedStream(run.binding.seed, place, stream, pads=self._pads)
        if not place.step:
            unread = None if entry.progress.passes else self._own_state()
            # Another thread may have begun to read meanwhile.
            saved = saved._replace(unread=self._unread if run.ledger.progress.passes else unread)
        state = saving.as_state(saved, sharing, self.traits.name, run.ledger.notices)
        finish = StreamSource._resumable if self.traits.unrepeatable else None
        return Draft(run.binding.stamp(state), finish)

    def _resumable(self, state: State) -> State:
        """A state that could not be resumed is refused only now, as it is about to be saved."""
        if self.run.settings.checks and state.place.position:
            raise StateError(f"{self._unrepeatable()} Or save between epochs only.")
        return state

    def saved_batch_ratio(self, state: Any) -> Fraction | None:
        """What `batch_size` must be multiplied by to keep the global batch of a mid-epoch state.

        None if it is no such state, or if no batch size would do.
        """
        then, now = saving.midway_shape(state), self._sharing()
        if then is None or then.streams != now.shape.streams or then.rows % now.layout.world_size:
            return None
        return Fraction(then.rows, now.shape.rows)

    def restore(self, state: State, appended: bool) -> None:
        run, binding = self.run, self.run.binding
        before, self._saved_splitter = self._saved_splitter, saving.splitter_of(state)
        was_drawn = binding.drawn.value is not None
        try:
            fitter = self._readers.fitter(self._sharing())
            saved = fitter.load(state, run.topology, partial(self._own_seed, state))
        except BaseException:
            self._saved_splitter = before
            if not was_drawn:
                binding.drawn.discard()
            raise
        if saved.unread is not None and self._own_state() != saved.unread:
            self._dataset.load_state_dict(from_plain(saved.unread))
            self._readers.own, self._unread = None, saved.unread
            run.executor.stop()
        if saved.seed is not None:
            binding.restore_seed(saved.seed, binding.has_own_seed and not state.draws_by_rank)
        self._readers.agreements.leave()
        self._was_padded = saved.pads
        run.ledger.restore(saved.place, saved.stream)

    def _own_seed(self, state: State) -> int | None:
        """This rank's, if the ranks may each have their own."""
        binding = self.run.binding
        if binding.is_split or self.run.topology.world_size == 1:
            return None
        return binding.given_seed if state.draws_by_rank else binding.seed

    def _own_state(self) -> Any:
        """That of this process's copy of the dataset, which may have been moved by hand."""
        with suppress(Exception):  # It may need a running iterator.
            return to_plain(self._dataset.state_dict()) if self.traits.carries else None


def _traits_of(dataset: Any) -> StreamTraits:
    if isinstance(dataset, IterDataPipe):
        return PipeTraits(dataset)
    return hugging_face_traits(dataset) or StreamTraits(dataset)


def _lacks_group(sharing: Sharing) -> str | None:
    if sharing.rule in (None, "equal") or shared_keys(sharing.topology) is not None:
        return None
    return (
        f"There is no process group for the {sharing.topology.world_size} ranks, so they cannot "
        "end an epoch together: each ends with its own stream. Call "
        'torch.distributed.init_process_group() first, or pass tail="exact" to accept that.'
    )


def _refuse_replacing(max_errors: int) -> None:
    if max_errors:
        raise ValueError(
            "max_errors needs a map-style dataset or a seekloader.ShardedStream, whose samples can "
            "be replaced. Catch the error inside the stream's __iter__."
        )
