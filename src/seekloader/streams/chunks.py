"""One iterator over a stream, read in chunks and collated a little ahead."""

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import islice, repeat
from operator import attrgetter
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar, cast

from seekloader.objects.plain import has_state
from seekloader.orders.dealing import Layout
from seekloader.ranks.topology import Topology
from seekloader.seeding.rng import where_generators_stand
from seekloader.sources.epochs import Shifts, announce
from seekloader.sources.fingerprints import (
    Fingerprint,
    fingerprint,
    row_fingerprints,
    thin_fingerprint,
    unmasked_fingerprint,
)
from seekloader.streams.attributes import AttributeLog
from seekloader.streams.collating import Collator, deal_rows
from seekloader.streams.hugging_face import NestedStates
from seekloader.streams.state import DatasetState, FullPrint, SkippedError
from seekloader.streams.traits import StreamTraits
from seekloader.workers.options import Options
from seekloader.workers.reader import ReadContext

_ROWS_AHEAD = 4  # Fewer could match by chance, when a resume checks a dataset's own state.
_STATE_BYTES_PER_BATCH = 8192
_LONGEST_GAP = 64
_NUMBERS, _FEW_NUMBERS = frozenset((int, float, bool)), 32
_LOOKS = 3
FULL_PRINTS = 16
"""After so many chunks, fingerprints may be thin. Saved states depend on it."""
_LEAST_THINNED = 16  # rows of a chunk
_ANOTHER_TRY = 1_000_000_007  # added to a seed's place, so that draws that failed do not come again
_CENSUS = range(4, 100_000)  # rows
_FINGERPRINT = attrgetter("fingerprint")
T = TypeVar("T")
make = tuple.__new__
"""Makes a named tuple of all its fields in half the time, for what is made for every batch."""


class ChunkSpec(NamedTuple):
    """How one reader of one rank makes batches of one epoch."""

    seed: int
    epoch: int
    size: int
    """The rows of a chunk."""
    layout: Layout | None
    """How a chunk is made a batch. None if the batches are recut from the rows of chunks."""
    rank: int
    """This rank's place among those that the loader deals the rows to."""
    ranks: Topology
    """The ranks for `StreamTraits.view` to split the data over."""
    draws: int
    """Ranks with the same number here get the same random draws while reading."""
    shifts: Shifts
    compares: bool
    """Whether ranks and workers are held against each other."""
    reader: int = 0
    whole: bool = True
    """Whether fingerprints cover the whole of a row."""
    owned: bool = True
    """Whether the generators of transforms and of `collate_fn` are seeded too."""
    errors: tuple[SkippedError, ...] = ()
    thins: bool = False
    """Whether fingerprints after the first `FULL_PRINTS` are thin, if the rows allow it."""


class Chunk(NamedTuple):
    """The rows that all ranks of the layout take one batch from."""

    number: int
    fingerprint: Fingerprint
    saved: DatasetState | None
    """Taken right after it, if one was."""
    positions: range
    """Where this rank's rows stand in it."""
    padding: int
    batch: Any
    collated: bool


class RawChunk(NamedTuple):
    """A chunk with its rows, before any rank's part is taken and collated."""

    number: int
    fingerprint: Fingerprint
    saved: DatasetState | None
    rows: list[Any]


class ChunkIterator:
    """It reads a few chunks ahead: to know which is the last, and for a resume to check."""

    def __init__(
        self,
        traits: StreamTraits,
        options: Options,
        spec: ChunkSpec,
        context: ReadContext,
        in_worker: bool,
        left: DatasetState | None = None,
    ) -> None:
        """The dataset is first put where an earlier pass has `left` it."""
        self.traits, self.options, self.spec = traits, options, spec
        self.ahead: deque[Chunk] = deque()
        self.count = 0
        """Chunks read."""
        self.ended = False
        self.error: Exception | None = None
        """It is raised in its turn, after the chunks before it."""
        self.error_place = SkippedError(0, False)
        """Where that error came."""
        self.nested = NestedStates()
        self.latest: DatasetState | None = None
        """The last one from before the iterator ran out."""
        self.trouble: str | None = None
        """Why no snapshots are being taken of a dataset that offers them."""
        self.watching = False
        """Whether the next read is to set `drawn`."""
        self.drawn: int | None = None
        """Where that read left the global generators, if it drew from them."""
        self.drew = False
        """Whether making the iterator, or its first read, drew from the seeded generators."""
        self.head: list[Fingerprint] = []
        """Each of the first few rows that were read ahead."""
        self.rows: list[Fingerprint] | None = None
        """If it is set to a list, all rows of a stream that `drew` are noted there."""
        self.log: AttributeLog | None = None
        """If it is set, it is told of each read."""
        self._errors, self._offset = deque(spec.errors), 0
        self._size = spec.size
        self.depth = -(-_ROWS_AHEAD // self._size)
        """How many chunks it reads ahead."""
        is_bounded = spec.layout is not None and not in_worker
        self.recent: deque[RawChunk] = deque(maxlen=self.depth if is_bounded else None)
        """The chunks that the loop may not have had yet, to be recut if the batch size changes."""
        self.unmasked: deque[tuple[int, Fingerprint]] = deque(maxlen=self.depth + 1)
        """Recent chunks' numbers and fingerprints, as an earlier release may have saved them."""
        self.full_print: FullPrint | None = None
        self._thins = spec.thins
        self.first_saved: DatasetState | None = None
        """From before the first chunk, if that is where it has begun."""
        name = f"stream {spec.draws} {spec.reader}"
        seeder = partial(options.seeder, spec.seed, spec.epoch, owned=spec.owned)
        self._batch_seeder, self._sample_seeder = seeder(name), seeder(f"{name} sample")
        collate_seeder = seeder(f"{name} collate {spec.rank}")
        self.collator = Collator(
            options, context, in_worker, collate_seeder, self._batch_seeder, spec.owned
        )
        self._holders: tuple[Any, Any] = (None, None)
        self._due: int | None = None
        self._looks = 0
        self._iterator: Any = None

        if left is not None:
            own, iterator = self._states(left)
            if own is not None or isinstance(options.dataset, Iterator):
                cast(Any, options.dataset).load_state_dict(iterator if own is None else own)
        announce(options, spec.seed, spec.epoch, spec.shifts)
        self.view = traits.view(options.dataset, spec.ranks, spec.seed, spec.epoch)

    @property
    def stateful(self) -> bool:
        """Whether the dataset itself, not only its iterator, has a state to go by."""
        return not self.traits.inexact and has_state(self.view)

    def start(self, snapshot: DatasetState | None = None) -> "ChunkIterator":
        """Make the iterator. States are loaded in torchdata's order."""
        dataset_state, iterator_state = self._states(snapshot) if snapshot else (None, None)
        if dataset_state is not None:
            self.view.load_state_dict(dataset_state)
        elif iterator_state is not None and isinstance(self.view, Iterator):
            # It is its own iterator, whose state is due after __iter__. Some look for it in there.
            with suppress(Exception):
                self.view.load_state_dict(copy.deepcopy(iterator_state))  # type: ignore[attr-defined]
        if self.options.rng is not None:
            self._batch_seeder.seed(0)
        iterator = self._noting_draws(iter, self.view)
        # islice would call iter() on it again, which starts some datasets over.
        plain = isinstance(iterator, GeneratorType)
        self._iterator = iterator if plain else map(next, repeat(iterator))
        if self.options.transform is not None:
            self._iterator = map(partial(_transformed, self.options.transform), self._iterator)
        if iterator_state is not None:
            iterator.load_state_dict(iterator_state)
        if not self.traits.inexact:
            self._holders = (
                self.view if has_state(self.view) and iterator is not self.view else None,
                iterator if has_state(iterator) else None,
            )
        if any(holder is not None for holder in self._holders):
            self.count = snapshot.at if snapshot else 0
            self.latest = snapshot
            if snapshot is None:
                self.first_saved = self.snapshot()
            # A generator has not run yet, so what its state_dict() needs may be missing so far.
            self._due, self.trouble = self.count + 1, None
        return self

    def _states(self, snapshot: DatasetState) -> Any:
        states = pickle.loads(snapshot.pickled)
        return states if self.traits.repeatable else self.nested.watch(states, snapshot.pickled)

    def close(self) -> None:
        """Let a generator's `finally` run now, not when the dataset is in use again."""
        if self._iterator is not None:
            self.traits.forget_loaded(self.view)
        self.nested.release()
        if self.log is not None:
            self.log.stop()
        self._iterator, self._holders = None, (None, None)
        self.ahead.clear()
        self.recent.clear()

    def read_into(self, chunks: int, rows: int) -> None:
        """Read some `rows` with the draws that they have after so many `chunks`, and stop."""
        self.count, self._size = chunks, rows
        self._read()

    def pass_over(self, rows: int) -> None:
        deque(islice(self._iterator, rows), maxlen=0)

    def fingerprints_ahead(self) -> tuple[Fingerprint, ...]:
        return tuple(map(_FINGERPRINT, self.ahead))

    def as_unmasked(self, *chunks: Chunk) -> tuple[Fingerprint, ...]:
        """The fingerprints of recent chunks, if packs had ignored their documents' masks."""
        known = dict(self.unmasked)
        return tuple(known.get(chunk.number, chunk.fingerprint) for chunk in chunks)

    def front(self) -> Fingerprint:
        """One fingerprint for all the chunks that have been read ahead."""
        return reduce(Fingerprint.then, self.fingerprints_ahead(), Fingerprint())

    def census(self) -> int | None:
        """At the end: a number for the set of all `rows`, if they can be told from each other."""
        rows = self.rows or []
        for found in (frozenset(row.discrete for row in rows), frozenset(rows)):
            if len(found) == len(rows) and len(rows) in _CENSUS:
                return hash(found)
        return None

    def move_on(self) -> None:
        """Go on after `error`, without the rows that were read for its batch."""
        self.count, self.error = self.error_place.after, None
        self._offset += _ANOTHER_TRY
        if self.recent and self.recent[-1].number > self.count:
            self.recent.pop()

    def read(self) -> list[Any]:
        """The next chunk's rows, or none. It passes over what the saved run has moved on from."""
        while self._errors and self._errors[0].after <= self.count:
            (after, collating), rows = self._errors.popleft(), None
            if after == self.count:
                with suppress(Exception):
                    rows = self._read()
            self._offset += _ANOTHER_TRY
            if rows is not None:
                if not collating:
                    return rows  # The error has not come again.
                self.count = after
        return self._read()

    def _read(self) -> list[Any]:
        if self.ended:
            return []
        size, rng = self._size, self.options.rng
        if rng == "sample":
            rows: list[Any] = []
            while len(rows) < size:
                self._sample_seeder.seed(self._offset + self.count * self.spec.size + len(rows))
                if not (row := self._take(1)):
                    break
                rows += row
        else:
            if rng is not None:
                self._batch_seeder.seed(self._offset + self.count + 1)
            before = where_generators_stand() if self.watching else None
            rows = list(islice(self._iterator, size)) if self.count else self._take(size)
            if self.watching:
                self.drawn = None if (after := where_generators_stand()) == before else after
                self.watching = False
        self.ended = len(rows) < size
        if rows:
            self.count += 1
        if self.log is not None:
            self.log.note(self.count)
        if self.rows is not None:
            self.rows += [fingerprint([row]) for row in rows]
            if not self.drew or len(self.rows) >= _CENSUS.stop:
                self.rows = None
        return rows

    def _take(self, count: int) -> list[Any]:
        rows = islice(self._iterator, count)
        return list(rows) if self.count else self._noting_draws(list, rows)

    def _noting_draws(self, function: Callable[[Any], T], argument: Any) -> T:
        if self.drew or self.options.rng is None or self._looks >= _LOOKS:
            return function(argument)
        self._looks += 1
        before, result = where_generators_stand(), function(argument)
        self.drew = where_generators_stand() != before
        return result

    def fill(self, unwanted: int = 0) -> "ChunkIterator":
        """Read a few rows ahead. The chunks up to number `unwanted` are not collated."""
        count = self.count
        try:
            while len(self.ahead) < self.depth and self.error is None:
                if not (rows := self.read() if self._errors else self._read()):
                    break
                if chunk := self._chunk(rows, self.count > unwanted):
                    self.ahead.append(chunk)
                count = self.count
        except Exception as error:
            self.error, self.error_place = error, SkippedError(count, self.count > count)
        return self

    def pop(self, unwanted: int) -> Chunk:
        """The next chunk, after reading on."""
        chunk = self.ahead.popleft()
        self.fill(unwanted)
        return chunk

    def _chunk(self, rows: list[Any], wanted: bool) -> Chunk | None:
        layout, count, collator, snapshot = self.spec.layout, self.count, self.collator, None
        if len(self.head) < _ROWS_AHEAD:
            self.head += row_fingerprints(rows[: _ROWS_AHEAD - len(self.head)])
        found = self._fingerprint(rows, count)  # before collate_fn, which may change the rows
        if earlier := unmasked_fingerprint(rows, self.spec.whole):
            self.unmasked.append((count, earlier))
        if count == FULL_PRINTS:
            is_worth_it = len(rows) >= _LEAST_THINNED and thin_fingerprint(rows) is not None
            self._thins = self.spec.thins and is_worth_it
            self.full_print = FullPrint(count, found) if self._thins else None
        if wanted and self._due is not None and count >= self._due and not self.ended:
            snapshot = self.snapshot()
        if wanted and (keep := collator.copy if layout is None else collator.keep_rows):
            self.recent.append(make(RawChunk, (count, found, snapshot, keep(rows))))
        if layout is None:
            return Chunk(count, found, None, range(0), 0, None, False)
        own, positions, padding, shared = rows, range(len(rows)), 0, layout.world_size > 1
        if shared or self.ended:
            if (rank_slice := deal_rows(rows, layout, self.spec.rank)) is None:
                return None
            own, positions, padding = rank_slice
        if not wanted:
            return Chunk(count, found, None, positions, padding, own, False)
        reseed = shared or self.options.rng == "sample"
        if collator.has_probed:
            batch = collator.collate(own, self._offset + count, reseed)
        else:
            batch = collator.probe(rows, own, self._offset + count, reseed)
            if collator.keep_rows is None:
                self.recent.clear()
        return make(Chunk, (count, found, snapshot, positions, padding, batch, True))

    def _fingerprint(self, rows: list[Any], number: int) -> Fingerprint:
        thin = thin_fingerprint(rows) if self._thins and number > FULL_PRINTS else None
        return thin or fingerprint(rows, self.spec.whole)

    def full_print_of(self, number: int, known: Fingerprint) -> FullPrint | None:
        """That of a chunk that was read ahead, if its rows are at hand. Any thread may ask."""
        found = (c.rows for c in self.recent.copy() if (c.number, c.fingerprint) == (number, known))
        rows = next(found, None)
        return None if rows is None else FullPrint(number, fingerprint(rows, self.spec.whole))

    def collate(self, rows: list[Any], number: int) -> Any:
        """For a chunk that was passed over, and has turned out to be the last."""
        return self.collator.collate(rows, self._offset + number, reseed=True)

    # Once the batch size has changed.

    def stop_collating(self, chunks: int) -> bool:
        """Go on by `read_raw`. False if the rows after these `chunks` are not at hand as read."""
        self.forget(chunks)
        if (self.recent[0].number if self.recent else self.count + 1) != chunks + 1:
            return False
        if self.spec.layout is not None:
            if any(self._fingerprint(c.rows, c.number) != c.fingerprint for c in self.recent):
                return False  # The dataset has written later rows into the same memory.
            self.recent = deque(c._replace(rows=self.collator.copy(c.rows)) for c in self.recent)
            self.spec = self.spec._replace(layout=None)
            if self.error_place.collating:
                self.error = None
        self.ahead.clear()
        return True

    def read_raw(self) -> RawChunk | None:
        """The next chunk, unless the stream has ended or raised."""
        try:
            if self.error is None and (rows := self.read()):
                self._chunk(rows, True)
                return self.recent[-1]
        except Exception as error:
            self.error, self.error_place = error, SkippedError(self.count, False)
        return None

    def forget(self, chunks: int) -> None:
        """The loop has had all the rows of so many."""
        while self.recent and self.recent[0].number <= chunks:
            self.recent.popleft()
        if self.log is not None:
            self.log.needed = chunks

    # The dataset's own state.

    def snapshot(self) -> DatasetState | None:
        dataset, iterator = self._holders
        try:
            state = None if dataset is None else dataset.state_dict()
            if (
                iterator is None
                and type(state) is dict
                and len(state) <= _FEW_NUMBERS
                and _NUMBERS.issuperset(map(type, state.values()))
            ):
                self._due, self.latest = (
                    self.count + 1,
                    make(DatasetState, (self.count, state.copy())),
                )
                return self.latest
            states = pickle.dumps((state, None if iterator is None else iterator.state_dict()))
        except Exception as error:
            self._due, self.latest = None, None
            self.trouble = f"Its state_dict() could not be copied ({error!r})"
            return None
        # Copying a large state for every batch would cost more than reading a few again on resume.
        self._due = self.count + min(1 + len(states) // _STATE_BYTES_PER_BATCH, _LONGEST_GAP)
        self.latest = make(DatasetState, (self.count, states))
        return self.latest


def _transformed(transform: Callable[[Any], Any], row: Any) -> Any:
    try:
        return transform(row)
    except StopIteration as error:  # It would be taken for the stream's end.
        raise RuntimeError("transform raised StopIteration") from error
