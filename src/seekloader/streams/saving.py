"""A stream's place in the state format, and which layouts it may be taken to."""

from collections.abc import Callable
from typing import Any, NamedTuple

from seekloader.errors import MAX_COUNT, START_OVER, Notices, StateError, damaged
from seekloader.orders.keys import MAX_SEED, MIN_SEED
from seekloader.ranks.topology import Topology
from seekloader.state import format as format_
from seekloader.state.format import Identity, State
from seekloader.state.history import Place
from seekloader.streams.state import (
    StreamShape,
    StreamState,
    read_mark,
    save_mark,
    without_states,
)
from seekloader.streams.traits import StreamTraits

_IDENTITY = Identity("stream", 0, {})
_ANY_LAYOUT = (
    "A state saved between epochs loads on any layout, and so does any state of a "
    f"seekloader.ShardedStream. {START_OVER}"
)
_IDLE_PASSES = 1000  # Peeks and empty passes take no step.


class SavedStream(NamedTuple):
    seed: int | None
    """None if a load is to leave this rank its own."""
    place: Place
    trail: StreamState
    unread: Any = None
    """Before the run's first batch, the dataset's own state, as plain values."""
    pads: bool = False
    """Whether ranks with streams of their own were padded to the longest."""


def as_state(
    saved: SavedStream, own_rank: Topology | None, in_step: bool, name: str, notices: Notices
) -> State:
    """`own_rank` is given if states differ by rank; `in_step`, if their cursors do not."""
    seed, place, trail = saved.seed, saved.place._replace(history=()), saved.trail
    assert seed is not None
    try:
        marks = [save_mark(mark) for mark in trail.marks]
    except TypeError as error:
        if any(mark.origin.stop for mark in trail.marks):
            raise  # Only its state tells where the last pass has left it.
        notices.warn_once("unsaved", f"{name} will be resumed by replay. {error}")
        marks = [save_mark(without_states(mark)) for mark in trail.marks]
    record: dict[str, Any] = {"shape": trail.shape, "marks": marks}
    if saved.unread is not None:
        record["unread"] = saved.unread
    if own_rank is None:
        return State(_IDENTITY, seed, place, record)
    entry: dict[str, Any] = {
        "rank": own_rank.rank,
        "world_size": own_rank.world_size,
        "in_step": in_step,
        "pads": saved.pads,
    }
    entry |= {"seed": seed, "place": place[:3], **record}
    return State(_IDENTITY, seed, place, ranks=(entry,))


def midway_shape(given: Any) -> StreamShape | None:
    """The shape of the readers that saved this state, if it is a stream's and from mid-epoch."""
    if not format_.is_state(given) or (state := format_.decode(given)).identity != _IDENTITY:
        return None
    if not state.place.position:
        return None
    if state.ranks:
        return _read_entry(state.ranks[0]).trail.shape
    return _read_trail(state.extra, state.place).shape


def splitter_of(state: State) -> str | None:
    """Who split the stream of a saved run, where a resume has to do the same."""
    if state.identity != _IDENTITY:
        return None
    shape = _read_entry(state.ranks[0]).trail.shape if state.ranks else None
    if shape is not None and shape.streams > 1:
        return shape.splitter
    return "loader" if state.split and state.place.position else None


class StateFitter(NamedTuple):
    """Takes what was saved to readers of `shape`, or raises StateError if that cannot be exact."""

    shape: StreamShape
    kind: StreamTraits
    notices: Notices
    checks: bool

    def state(
        self, state: State, topology: Topology, own_seed: Callable[[], int | None]
    ) -> SavedStream:
        """This rank's place. `own_seed` gives this rank's, unless all ranks have the saved one."""
        format_.check_identity(state.identity, _IDENTITY)
        if not state.ranks:
            trail = _read_trail(state.extra, state.place)
            saved = SavedStream(state.seed, state.place, trail, state.extra.get("unread"))
            saved = saved._replace(trail=self.trail(saved.trail, saved.place))
            return saved if own_seed() is None else saved._replace(seed=None)
        entries = {entry["rank"]: _read_entry(entry) for entry in state.ranks}
        first, then = state.ranks[0], state.ranks[0]["world_size"]
        if then == topology.world_size and topology.rank in entries:
            saved = entries[topology.rank]
            return saved._replace(trail=self.trail(saved.trail, saved.place))
        saved, midway = entries[first["rank"]], any(e.place.position for e in entries.values())
        has_begun = midway or saved.place.step > 0
        if then != topology.world_size:
            if midway or len({entry.place.epoch for entry in entries.values()}) > 1:
                raise _other_world(then, topology.world_size)
            for each in entries.values():
                trail = self._without_inheritance(each.trail)
        else:
            self.trail(saved.trail, saved.place)
            trail = StreamState.blank(saved.place.epoch, self.shape)
        # Of a stream whose rows are dealt, the first rank takes every step.
        speaks_for_all = saved.trail.shape.streams == 1 and 0 in entries and not midway
        if has_begun and not (first.get("in_step") or len(entries) == then or speaks_for_all):
            why = 'With tail="exact", ranks need not have taken the same steps'
            raise _other_rank(first["rank"], topology.rank, why)
        seeds = {entry.seed for entry in entries.values()}
        is_alike = (len(entries) == then and len(seeds) == 1) or own_seed() in (None, saved.seed)
        if has_begun and then == topology.world_size:
            self._check_other_rank(saved, first["rank"], topology.rank, is_alike)
        return saved._replace(seed=saved.seed if is_alike else None, trail=trail, unread=None)

    def trail(self, trail: StreamState, place: Place) -> StreamState:
        """`trail` for readers of this shape. Those that are in mid-epoch keep their number."""
        then, shape = trail.shape, self.shape
        if place.position:
            shape = shape._replace(readers=then.readers)
        if then == shape:
            return trail
        if not place.position:
            if (then.readers, then.streams, then.splitter) == (shape.readers, *shape[2:]):
                return trail._replace(shape=shape)
            return self._without_inheritance(trail)
        if then.streams != shape.streams:
            raise _other_world(then.streams, shape.streams)
        if then.splitter != shape.splitter:
            difference = "another `shard` argument, or a dataset that was split in another way"
        elif then.streams == 1:
            difference = f"batch_size x world_size = {then.rows}, which here is {shape.rows}"
        else:
            difference = f"batch_size={then.rows}, which here is {shape.rows}"
        raise StateError(
            f"This place in the middle of a stream was reached with {difference}. Finish the epoch "
            f"with the same setting. {_ANY_LAYOUT}"
        )

    def _without_inheritance(self, trail: StreamState) -> StreamState:
        if trail.inherits and self.checks:
            raise StateError(
                f"{self.kind.name} ended the last pass in another state than it began in, which "
                "cannot be taken to other ranks or workers, so samples could come again. Keep the "
                "world size and num_workers of that pass. If each epoch may start from the dataset "
                "as it was built, pass checks=False."
            )
        return StreamState.blank(trail.epoch, self.shape)

    def _check_other_rank(
        self, saved: SavedStream, theirs: int, rank: int, same_seed: bool
    ) -> None:
        """Whether another rank's entry will do: this rank can then replay as many steps.

        That rank holds its own replay against the state, which shows that this stream repeats.
        """
        kind, marks, midway = self.kind, saved.trail.marks, saved.place.position > 0
        remembers = saved.trail.inherits or any(m.origin.remembers and m.origin.laps for m in marks)
        stateful = midway and (kind.stateful or any(mark.own is not None for mark in marks))
        if remembers or (stateful and not kind.repeatable):
            raise _other_rank(theirs, rank, f"{kind.name} has a state of its own on each rank")
        if not same_seed:
            raise _other_rank(theirs, rank, "This rank has another seed than that one had")
        if any(mark.failures for mark in marks):
            raise _other_rank(theirs, rank, "The loop had moved on from errors in this epoch")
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


def _read_entry(entry: dict[str, Any]) -> SavedStream:
    seed, place = entry.get("seed"), entry.get("place")
    if type(seed) is not int or not MIN_SEED <= seed <= MAX_SEED or not _counts(place, 3, 0):
        raise damaged(f"the place of rank {entry['rank']} cannot be read")
    found = Place(*entry["place"])
    trail = _read_trail(entry, found)
    return SavedStream(seed, found, trail, entry.get("unread"), bool(entry.get("pads")))


def _read_trail(record: Any, place: Place) -> StreamState:
    shape, marks = (record.get(k) if isinstance(record, dict) else None for k in ("shape", "marks"))
    if not (
        isinstance(shape, list)
        and len(shape) == 4
        and _counts(shape[:3], 3, 1)
        and isinstance(marks, list)
        and len(marks) == shape[0]
    ):
        raise damaged("its record of the stream cannot be read")
    trail = StreamState(place.epoch, StreamShape(*shape), tuple(map(read_mark, marks)))
    if trail.position() > place.position:
        raise damaged(f"position {place.position} is before its record of the stream")
    if any(mark.origin.laps > place.step + place.epoch + _IDLE_PASSES for mark in trail.marks):
        raise damaged(f"it counts more passes than {place.step} steps can have taken")
    return trail


def _counts(values: Any, length: int, low: int) -> bool:
    return (
        isinstance(values, list)
        and len(values) == length
        and all(type(value) is int and low <= value <= MAX_COUNT for value in values)
    )
