"""A stream's place in the state format, and which layouts it may be taken to."""

from typing import Any, NamedTuple

from seekloader.core import state as format_
from seekloader.core.errors import MAX_COUNT, Notices, StateError
from seekloader.core.history import Place
from seekloader.core.keys import MAX_SEED, MIN_SEED
from seekloader.core.state import START_OVER, Identity, State, damaged
from seekloader.loading.sources.iterable.kinds import Kind
from seekloader.loading.sources.iterable.marks import (
    Shape,
    Trail,
    read_mark,
    save_mark,
    without_states,
)
from seekloader.samplers.foreign.torchdata.reading import is_torchdata_state
from seekloader.topology import Topology

_IDENTITY = Identity("stream", 0, {})
_ANY_LAYOUT = (
    "A state saved between epochs loads on any layout, and so does any state of a "
    f"seekloader.ShardedStream. {START_OVER}"
)
_IDLE_PASSES = 1000  # Peeks and empty passes take no step.


class Saved(NamedTuple):
    seed: int
    place: Place
    trail: Trail
    unread: Any = None
    """Before the run's first batch, the dataset's own state, as plain values."""


def as_state(
    saved: Saved, own_rank: Topology | None, in_step: bool, name: str, notices: Notices
) -> State:
    """`own_rank` is given if states differ by rank; `in_step`, if their cursors do not."""
    seed, place, trail = saved.seed, saved.place._replace(history=()), saved.trail
    try:
        marks = [save_mark(mark) for mark in trail.marks]
    except TypeError as error:
        notices.tell("unsaved", f"{name} will be resumed by replay. {error}")
        marks = [save_mark(without_states(mark)) for mark in trail.marks]
    record: dict[str, Any] = {"shape": trail.shape, "marks": marks}
    if any(mark.whole for mark in trail.marks):
        record |= format_.NEWER
    if saved.unread is not None:
        record["unread"] = saved.unread
    if own_rank is None:
        return State(_IDENTITY, seed, place, record)
    entry: dict[str, Any] = {
        "rank": own_rank.rank,
        "world_size": own_rank.world_size,
        "in_step": in_step,
    }
    entry |= {"seed": seed, "place": place[:3], **record}
    return State(_IDENTITY, seed, place, ranks=(entry,))


def midway_shape(given: Any) -> Shape | None:
    """The shape of the readers that saved this state, if it is a stream's and from mid-epoch."""
    if not format_.is_state(given) or (state := format_.decode(given)).identity != _IDENTITY:
        return None
    if not state.place.position:
        return None
    if state.ranks:
        return _read_entry(state.ranks[0]).trail.shape
    return _read_trail(state.extra, state.place).shape


class Fit(NamedTuple):
    """Takes what was saved to readers of `shape`, or raises StateError if that cannot be exact."""

    shape: Shape
    kind: Kind
    notices: Notices

    def state(self, given: Any, topology: Topology) -> Saved:
        """This rank's place."""
        if not format_.is_state(given) and is_torchdata_state(given):
            raise StateError(
                "This is a state of torchdata's StatefulDataLoader, which seekloader opens for "
                "map-style datasets only. Finish the epoch with torchdata and then call "
                "loader.seek(epoch). Or, on the same layout, call loader.seek(epoch, batches * "
                "batch_size * world_size) to replay the batches that the epoch has had."
            )
        state = format_.decode(given)
        format_.check_identity(state.identity, _IDENTITY)
        if not state.ranks:
            trail = _read_trail(state.extra, state.place)
            saved = Saved(state.seed, state.place, trail, state.extra.get("unread"))
            return saved._replace(trail=self.trail(saved.trail, saved.place))
        entries = {entry["rank"]: _read_entry(entry) for entry in state.ranks}
        first, then = state.ranks[0], state.ranks[0]["world_size"]
        if then == topology.world_size and topology.rank in entries:
            saved = entries[topology.rank]
            return saved._replace(trail=self.trail(saved.trail, saved.place))
        saved, midway = entries[first["rank"]], any(e.place.position for e in entries.values())
        if then != topology.world_size:
            if midway or len({entry.place.epoch for entry in entries.values()}) > 1:
                raise _other_world(then, topology.world_size)
            trail = self._without_inheritance(saved.trail)
        else:
            self.trail(saved.trail, saved.place)
            self._check_other_rank(saved, first, topology.rank)
            trail = Trail.blank(saved.place.epoch, self.shape)
        if not (first.get("in_step") or len(entries) == then or saved.place.step == 0):
            self.notices.tell(
                "one rank",
                f"This state is that of rank {first['rank']} alone, which had finished epoch "
                f'{saved.place.epoch - 1}. With tail="exact", it cannot tell that the others '
                "had too.",
            )
        return saved._replace(trail=trail, unread=None)

    def trail(self, trail: Trail, place: Place) -> Trail:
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

    def _without_inheritance(self, trail: Trail) -> Trail:
        if trail.inherits:
            self.notices.tell(
                "left behind",
                f"{self.kind.name} ended the last epoch in another state than it began in, which "
                "cannot be taken to other ranks or workers. The next epoch is whole, but starts "
                "from the dataset as it was built. Let its order depend on set_epoch() to be free "
                "of this.",
            )
        return Trail.blank(trail.epoch, self.shape)

    def _check_other_rank(self, saved: Saved, entry: dict[str, Any], rank: int) -> None:
        """Whether another rank's entry will do: this rank can then replay as many steps."""
        kind, marks, midway = self.kind, saved.trail.marks, saved.place.position > 0
        remembers = saved.trail.inherits or any(m.origin.remembers and m.origin.laps for m in marks)
        stateful = midway and (kind.stateful or any(mark.own is not None for mark in marks))
        if midway and not entry.get("in_step"):
            why = 'With tail="exact", ranks need not have taken the same steps'
        elif remembers or (stateful and not kind.repeatable):
            why = f"{kind.name} has a state of its own on each rank"
        else:
            if midway:
                self.notices.tell(
                    "other rank",
                    f"This state holds the place of rank {entry['rank']} but not of rank {rank}, "
                    "which will replay as many steps, with nothing to check them against. Save "
                    "each rank's own state to avoid this.",
                )
            return
        raise StateError(
            f"This state holds the place of rank {entry['rank']}, but not of rank {rank}. {why}. "
            "Save loader.state_dict() on every rank, and give each its own back; with "
            'torch.distributed.checkpoint, use a key for each, such as f"loader{rank}". '
            + START_OVER
        )


def _other_world(then: int, now: int) -> StateError:
    return StateError(
        f"This state was saved in mid-epoch with the stream in {then} part(s), one for each rank, "
        f"and here it is in {now}. Finish the epoch with the world size and the `shard` argument "
        "of the saved run, and load the state once the process group or framework is set up. "
        + _ANY_LAYOUT
    )


def _read_entry(entry: dict[str, Any]) -> Saved:
    seed, place = entry.get("seed"), entry.get("place")
    if type(seed) is not int or not MIN_SEED <= seed <= MAX_SEED or not _counts(place, 3, 0):
        raise damaged(f"the place of rank {entry['rank']} cannot be read")
    found = Place(*entry["place"])
    return Saved(seed, found, _read_trail(entry, found), entry.get("unread"))


def _read_trail(record: Any, place: Place) -> Trail:
    shape, marks = (record.get(k) if isinstance(record, dict) else None for k in ("shape", "marks"))
    if not (
        isinstance(shape, list)
        and len(shape) == 4
        and _counts(shape[:3], 3, 1)
        and isinstance(marks, list)
        and len(marks) == shape[0]
    ):
        raise damaged("its record of the stream cannot be read")
    trail = Trail(place.epoch, Shape(*shape), tuple(map(read_mark, marks)))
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
