"""A stream's place in the state format, and which layouts it may be taken to."""

import pickle
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from seekloader.errors import START_OVER, Notices, StateError
from seekloader.objects.plain import from_plain, to_plain
from seekloader.orders.keys import MAX_SEED, MIN_SEED
from seekloader.ranks.topology import Topology
from seekloader.sources.fingerprints import Fingerprint
from seekloader.state import format as format_
from seekloader.state.format import Identity, State
from seekloader.state.history import Place
from seekloader.streams.state import (
    Carryover,
    DatasetState,
    FullPrint,
    LeftPasses,
    ReaderState,
    RowCursor,
    SizeChange,
    SkippedError,
    Stop,
    StreamShape,
    StreamState,
)
from seekloader.streams.traits import Sharing, StreamTraits
from seekloader.validate import expect, read_int, read_ints, read_list, reading

_IDENTITY = Identity("stream", 0, {})
_ANY_LAYOUT = (
    "A state saved between epochs loads on any layout, and so does any state of a "
    f"seekloader.ShardedStream. {START_OVER}"
)
_IDLE_PASSES = 1000  # Peeks and empty passes take no step.


class SavedStream(NamedTuple):
    """What one rank saves."""

    seed: int | None
    """None if a load is to leave this rank its own."""
    place: Place
    stream: StreamState
    unread: Any = None
    """Before the run's first batch, the dataset's own state, as plain values."""
    pads: bool = False
    """Whether ranks with streams of their own were padded to the longest."""


def as_state(saved: SavedStream, sharing: Sharing, name: str, notices: Notices) -> State:
    seed, place, readers = saved.seed, saved.place._replace(history=()), saved.stream.readers
    assert seed is not None
    try:
        marks = [_plain_reader(reader) for reader in readers]
    except TypeError as error:  # The dataset's own state has no plain form.
        if any(reader.carryover.stop for reader in readers):
            raise  # Only that state tells where the last pass has left it.
        notices.warn_once("unsaved", f"{name} will be resumed by replay. {error}")
        marks = [_plain_reader(reader.without_states()) for reader in readers]
    record: dict[str, Any] = {"shape": saved.stream.shape, "marks": marks}
    if saved.stream.changes:
        record["changes"] = saved.stream.changes
    if place.position and len(readers) == 1 and saved.stream.in_workers is not None:
        record["in_workers"] = saved.stream.in_workers
    seed_epoch = None if saved.stream.in_workers is False else saved.stream.seed_epoch
    if place.position and place.epoch and seed_epoch is not None:
        record["seed_epoch"] = seed_epoch
    if saved.unread is not None:
        record["unread"] = saved.unread
    if not sharing.per_rank:
        return State(_IDENTITY, seed, place, record)
    entry = {
        "rank": sharing.topology.rank,
        "world_size": sharing.topology.world_size,
        "in_step": sharing.in_step,
        "pads": saved.pads,
        "seed": seed,
        "place": place.point,
    }
    return State(_IDENTITY, seed, place, ranks=(entry | record,))


def midway_shape(given: Any) -> StreamShape | None:
    """The shape of the readers that saved this state, if it is a stream's and from mid-epoch."""
    if not format_.is_state(given) or (state := format_.decode(given)).identity != _IDENTITY:
        return None
    return _read_first(state).stream.step_shape if state.place.position else None


def splitter_of(state: State) -> str | None:
    """Who split the stream of a saved run, where a resume has to do the same."""
    if state.identity != _IDENTITY:
        return None
    if (shape := _read_first(state).stream.shape).streams > 1:
        return shape.splitter
    return "loader" if state.split and state.place.position else None


class StateFitter(NamedTuple):
    """Takes what was saved to this sharing, or raises StateError if that cannot be exact."""

    sharing: Sharing
    traits: StreamTraits
    notices: Notices
    checks: bool

    def load(
        self, state: State, ranks: Topology, own_seed: Callable[[], int | None]
    ) -> SavedStream:
        """This rank's place. `own_seed` gives this rank's, unless all ranks have the saved one."""
        format_.check_identity(state.identity, _IDENTITY)
        if not state.ranks:
            saved = _read_first(state)
            saved = saved._replace(stream=self.fit(saved.stream, saved.place))
            return saved if own_seed() is None else saved._replace(seed=None)
        entries = {entry["rank"]: _read_entry(entry) for entry in state.ranks}
        first, then = state.ranks[0], state.ranks[0]["world_size"]
        if then == ranks.world_size and ranks.rank in entries:
            saved = entries[ranks.rank]
            return saved._replace(stream=self.fit(saved.stream, saved.place))
        saved, midway = entries[first["rank"]], any(e.place.position for e in entries.values())
        has_begun = midway or saved.place.step > 0
        if then != ranks.world_size:
            if midway and saved.stream.shape.streams == 1:
                return self._dealt_anew([*entries.values()], then)
            if midway or len({entry.place.epoch for entry in entries.values()}) > 1:
                raise _other_world(then, ranks.world_size)
            for each in entries.values():
                stream = self._without_inheritance(each.stream)
        else:
            stream = self.fit(saved.stream, saved.place)
            stream = stream._replace(readers=(ReaderState(),) * len(stream.readers))
        # Of a stream whose rows are dealt, the first rank takes every step.
        speaks_for_all = saved.stream.shape.streams == 1 and 0 in entries and not midway
        if has_begun and not (first.get("in_step") or len(entries) == then or speaks_for_all):
            why = 'With tail="exact", ranks need not have taken the same steps'
            raise _other_rank(first["rank"], ranks.rank, why)
        seeds = {entry.seed for entry in entries.values()}
        is_alike = (len(entries) == then and len(seeds) == 1) or own_seed() in (None, saved.seed)
        if has_begun and then == ranks.world_size:
            self._check_other_rank(saved, first["rank"], ranks.rank, is_alike)
        return saved._replace(seed=saved.seed if is_alike else None, stream=stream, unread=None)

    def fit(self, stream: StreamState, place: Place) -> StreamState:
        """`stream` for readers of this shape. Those that are in mid-epoch keep their number."""
        then, shape = stream.step_shape, self.sharing.shape
        if place.position:
            shape = shape._replace(readers=then.readers)
        if then == shape:
            return stream
        if then._replace(rows=shape.rows) != shape and not place.position:
            return self._without_inheritance(stream)
        if then.streams != shape.streams:
            raise _other_world(then.streams, shape.streams)
        if then.splitter != shape.splitter:
            raise StateError(
                "This place in the middle of a stream was reached with another `shard` argument, "
                "or a dataset that was split in another way. Finish the epoch with the same "
                f"setting. {_ANY_LAYOUT}"
            )
        if place.position and (why := self.sharing.why_size_is_fixed(then.readers)):
            raise StateError(
                f"This place in the middle of a stream was reached with batch_size x world_size = "
                f"{then.rows}, which here is {shape.rows}. {why} {_ANY_LAYOUT}"
            )
        return stream.resized(place.position, shape.rows)

    def _dealt_anew(self, entries: list[SavedStream], then: int) -> SavedStream:
        """With tail="exact", ranks save apart though they read one stream. They may be in step."""
        places = {(each.place.epoch, each.place.position) for each in entries}
        rows = {tuple((r.row_cursor, r.errors) for r in each.stream.readers) for each in entries}
        if len(entries) < then or len(places) > 1 or len(rows) > 1:
            raise StateError(
                f'This state was saved in mid-epoch on {then} ranks with tail="exact", and does '
                "not show them all at one place. Finish the epoch on as many, or save "
                f"loader.gather_state() after the same step on all. {_ANY_LAYOUT}"
            )
        saved = max(entries, key=lambda each: each.place.step)  # Some may have missed a last step.
        return saved._replace(stream=self.fit(saved.stream, saved.place))

    def _without_inheritance(self, stream: StreamState) -> StreamState:
        if stream.inherits and self.checks:
            raise StateError(
                f"{self.traits.name} ended the last pass in another state than it began in, which "
                "cannot be taken to other ranks or workers, so samples could come again. Keep the "
                "world size and num_workers of that pass. If each epoch may start from the dataset "
                "as it was built, pass checks=False."
            )
        return StreamState.blank(stream.epoch, self.sharing.shape)

    def _check_other_rank(self, saved: SavedStream, theirs: int, rank: int, is_alike: bool) -> None:
        """Whether another rank's entry will do: this rank can then replay as many steps.

        That rank holds its own replay against the state, which shows that this stream repeats.
        """
        traits, stream, midway = self.traits, saved.stream, saved.place.position > 0
        carryovers = (reader.carryover for reader in stream.readers)
        remembers = stream.inherits or any(each.remembers and each.passes for each in carryovers)
        stateful = midway and (traits.stateful or stream.has_saved)
        if remembers or (stateful and not traits.repeatable):
            raise _other_rank(theirs, rank, f"{traits.name} has a state of its own on each rank")
        if not is_alike:
            raise _other_rank(theirs, rank, "This rank has another seed than that one had")
        if any(reader.errors for reader in stream.readers):
            raise _other_rank(theirs, rank, "The loop had moved on from errors in this epoch")
        if stream.changes:
            raise _other_rank(theirs, rank, "The batch size had been changed in this epoch")
        if midway:
            self.notices.warn_once(
                "replay",
                f"This state holds the place of rank {theirs} but not of rank {rank}, which will "
                "replay as many steps. That takes longer the later the place. Save each rank's own "
                "state, or loader.gather_state().",
            )


def _other_rank(theirs: int, rank: int, why: str) -> StateError:
    return StateError(
        f"This state holds the place of rank {theirs}, but not of rank {rank}. {why}. Save "
        "loader.state_dict() on every rank and give each its own back, or save "
        f"loader.gather_state(). {START_OVER}"
    )


def _other_world(then: int, now: int) -> StateError:
    return StateError(
        f"This state was saved in mid-epoch with the stream in {then} part(s), one for each rank, "
        f"and here it is in {now}. Finish the epoch with the world size and the `shard` argument "
        "of the saved run, and load the state once the process group or framework is set up. "
        + _ANY_LAYOUT
    )


# The saved form.


def _plain_reader(reader: ReaderState) -> dict[str, Any]:
    plain = {
        "origin": _plain_carryover(reader.carryover),
        "batches": reader.chunks,
        "opening": reader.opening,
        "past": reader.past,
        "ahead": reader.ahead,
        "own": _plain_dataset_state(reader.saved),
        "sequel": reader.next_carryover and _plain_carryover(reader.next_carryover),
        "sampled": reader.sampled,
        "unseeded": reader.unseeded,
        "failures": reader.errors,
    }
    optional = {"cursor": reader.cursor, "full": reader.full_print}
    return plain | {name: value for name, value in optional.items() if value is not None}


def _plain_carryover(carryover: Carryover) -> list[Any]:
    saved, *others, stop, left = carryover
    runs = [(first, passes, _plain_stop(each)) for first, passes, each in left]
    return [_plain_dataset_state(saved), *others, _plain_stop(stop), runs]


def _plain_stop(stop: Stop | None) -> Any:
    return 0 if stop is None else stop if stop.extra or stop.size else stop.chunks


def _plain_dataset_state(state: DatasetState | None) -> Any:
    return state and [state.at, *map(to_plain, pickle.loads(state.pickled))]


def _read_first(state: State) -> SavedStream:
    if state.ranks:
        return _read_entry(state.ranks[0])
    stream = _read_stream(state.extra, state.place)
    return SavedStream(state.seed, state.place, stream, state.extra.get("unread"))


def _read_entry(entry: dict[str, Any]) -> SavedStream:
    whose = f"of rank {entry['rank']}"
    seed = read_int(f"the seed {whose}", entry.get("seed"), MIN_SEED, MAX_SEED)
    epoch, position, step = read_ints(f"the place {whose}", entry.get("place"), length=3)
    stream = _read_stream(entry, place := Place(epoch, position, step))
    return SavedStream(seed, place, stream, entry.get("unread"), bool(entry.get("pads")))


@reading("its record of the stream")
def _read_stream(record: Any, place: Place) -> StreamState:
    *counts, splitter = record["shape"]
    count, rows, streams = read_ints("the stream's shape", counts, 1)
    readers = tuple(map(_read_reader, read_list("the stream's readers", record["marks"], count)))
    changes = tuple(SizeChange(*map(_count, each)) for each in record.get("changes", ()))
    positions = [0, *(change.position for change in changes), place.position + 1]
    is_ordered = all(one < other for one, other in pairwise(positions))
    expect(is_ordered and all(c.rows for c in changes), "its batch sizes are out of order")
    expect(changes or not any(each.cursor for each in readers), "it lacks its batch size")
    shape, in_workers = StreamShape(count, rows, streams, splitter), record.get("in_workers")
    seed_epoch = _count(record["seed_epoch"]) if "seed_epoch" in record else None
    stream = StreamState(place.epoch, shape, readers, changes, in_workers, seed_epoch)
    expect(
        stream.position <= place.position,
        f"position {place.position} is before its record of the stream",
    )
    expect(
        all(each.carryover.passes <= place.step + place.epoch + _IDLE_PASSES for each in readers),
        f"it counts more passes than {place.step} steps can have taken",
    )
    return stream


def _read_reader(plain: Any) -> ReaderState:
    reader = ReaderState(
        _read_carryover(plain["origin"]),
        _count(plain["batches"]),
        _read_fingerprint(plain["opening"]),
        _read_fingerprint(plain["past"]),
        tuple(map(_read_fingerprint, plain["ahead"])),
        _read_dataset_state(plain["own"]),
        None if plain["sequel"] is None else _read_carryover(plain["sequel"]),
        bool(plain["sampled"]),
        bool(plain["unseeded"]),
        tuple(SkippedError(_count(after), bool(kind)) for after, kind in plain["failures"]),
        RowCursor(*map(_count, plain["cursor"])) if "cursor" in plain else None,
        _read_full_print(plain["full"]) if "full" in plain else None,
    )
    saved_at = reader.saved.at if reader.saved else 0
    cursor = reader.row_cursor
    is_sound = saved_at <= reader.chunks <= reader.past.rows <= cursor.used
    expect(is_sound and cursor.batches <= cursor.rows <= cursor.used, "its counts do not add up")
    return reader


def _read_carryover(plain: Any) -> Carryover:
    saved, passes, drained, remembers, opening, stop, left = plain
    expect(saved is not None or not stop, "it lacks the state in which a pass was left")
    return Carryover(
        _read_dataset_state(saved),
        _count(passes),
        bool(drained),
        bool(remembers),
        _read_fingerprint(opening),
        None if stop == 0 else _read_stop(stop),
        tuple(LeftPasses(_count(first), _count(n), _read_stop(each)) for first, n, each in left),
    )


def _read_stop(plain: Any) -> Stop:
    return Stop(*map(_count, plain if isinstance(plain, list | tuple) else [plain]))


def _read_dataset_state(plain: Any) -> DatasetState | None:
    if plain is None:
        return None
    at, dataset, iterator = plain
    return DatasetState(_count(at), pickle.dumps((from_plain(dataset), from_plain(iterator))))


def _read_full_print(plain: Any) -> FullPrint:
    number, found = plain
    return FullPrint(_count(number), _read_fingerprint(found))


def _read_fingerprint(plain: Any) -> Fingerprint:
    return Fingerprint(*read_ints("a fingerprint", plain, length=3))


def _count(plain: Any) -> int:
    return read_int("a count in its record of the stream", plain)
