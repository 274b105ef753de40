"""A stream's place in the state format, and which layouts it may be taken to."""

import warnings
from typing import Any, NamedTuple

from seekloader.core import state as format_
from seekloader.core.errors import MAX_COUNT, StateError
from seekloader.core.history import Place
from seekloader.core.keys import MAX_SEED, MIN_SEED
from seekloader.core.state import START_OVER, Identity, State, damaged
from seekloader.loading.streams.kinds import Kind
from seekloader.loading.streams.marks import Mark, read_mark, save_mark, without_states
from seekloader.samplers.migration.reading import is_torchdata_state
from seekloader.topology import Topology

_IDENTITY = Identity("stream", 0, {})
_ANY_LAYOUT = f"A state saved between epochs loads on any layout. {START_OVER}"


class Shape(NamedTuple):
    """All that the meaning of a lane's marks depends on."""

    lanes: int
    rows: int
    """Rows that a lane reads for one step."""
    streams: int
    """How many different streams the ranks read. 1 if the loader deals the rows of one."""
    splitter: str
    """Who made those streams, if there are several."""


class Trail(NamedTuple):
    """How far the lanes have got in an epoch. The cursor may stand further on."""

    epoch: int
    shape: Shape
    marks: tuple[Mark, ...]

    @classmethod
    def blank(cls, epoch: int, shape: Shape) -> "Trail":
        return cls(epoch, shape, (Mark(),) * shape.lanes)

    def position(self) -> int:
        return position_of(self.marks, self.shape)

    def at_start(self, epoch: int) -> "Trail":
        """The start of this epoch again, or of another."""
        if epoch == self.epoch:
            return self._replace(marks=tuple(Mark(mark.origin) for mark in self.marks))
        return self.followed_by(epoch)

    def followed_by(self, epoch: int) -> "Trail":
        return Trail(epoch, self.shape, tuple(Mark(mark.next_origin()) for mark in self.marks))

    @property
    def inherits(self) -> bool:
        """Whether this epoch depends on what earlier ones left in the dataset."""
        return any(mark.origin.lead is not None for mark in self.marks)


def position_of(marks: "tuple[Mark, ...] | list[Mark]", shape: Shape) -> int:
    if shape.streams == 1:
        return marks[0].past.rows if len(marks) == 1 else sum([mark.past.rows for mark in marks])
    # Other ranks' short batches are not known here, and all ranks must count alike.
    return sum([mark.batches for mark in marks]) * shape.rows * shape.streams


class Saved(NamedTuple):
    seed: int
    place: Place
    trail: Trail


def encode(saved: Saved, own_rank: Topology | None, in_step: bool, name: str) -> dict[str, Any]:
    """`own_rank` is given if states differ by rank; `in_step`, if their cursors do not."""
    seed, place, trail = saved.seed, saved.place._replace(history=()), saved.trail
    try:
        marks = [save_mark(mark) for mark in trail.marks]
    except TypeError as error:
        warnings.warn(f"{name} will be resumed by replay. {error}", stacklevel=2)
        marks = [save_mark(without_states(mark)) for mark in trail.marks]
    record = {"shape": trail.shape, "marks": marks}
    if own_rank is None:
        return format_.encode(State(_IDENTITY, seed, place, record))
    entry = {"rank": own_rank.rank, "world_size": own_rank.world_size, "in_step": in_step}
    entry |= {"seed": seed, "place": place[:3], **record}  # type: ignore[dict-item]
    return format_.encode(State(_IDENTITY, seed, place, ranks=(entry,)))


def decode(given: Any, shape: Shape, topology: Topology, kind: Kind) -> Saved:
    """This rank's place on this layout. Raises StateError if there is no exact one."""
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
        saved = Saved(state.seed, state.place, _read_trail(state.extra, state.place))
        return saved._replace(trail=fit(saved.trail, saved.place, shape, kind.name))
    entries = {entry["rank"]: _read_entry(entry) for entry in state.ranks}
    first, then = state.ranks[0], state.ranks[0]["world_size"]
    if then == topology.world_size and topology.rank in entries:
        saved = entries[topology.rank]
        return saved._replace(trail=fit(saved.trail, saved.place, shape, kind.name))
    saved, midway = entries[first["rank"]], any(e.place.position for e in entries.values())
    if then != topology.world_size:
        if midway or len({entry.place.epoch for entry in entries.values()}) > 1:
            raise _other_world(then, topology.world_size)
        trail = _without_inheritance(saved.trail, shape, kind.name)
    else:
        fit(saved.trail, saved.place, shape, kind.name)
        _check_borrowing(saved, first, topology.rank, kind)
        trail = Trail.blank(saved.place.epoch, shape)
    if not (first.get("in_step") or len(entries) == then or saved.place.step == 0):
        warnings.warn(
            f"This state is that of rank {first['rank']} alone, which had finished epoch "
            f'{saved.place.epoch - 1}. With tail="exact", it cannot tell that the others had too.',
            stacklevel=2,
        )
    return saved._replace(trail=trail)


def fit(trail: Trail, place: Place, shape: Shape, name: str) -> Trail:
    """`trail` for lanes of `shape`, which only between epochs may be another one."""
    then = trail.shape
    if then == shape:
        return trail
    if not place.position:
        if (then.lanes, then.streams, then.splitter) == (shape.lanes, *shape[2:]):
            return trail._replace(shape=shape)
        return _without_inheritance(trail, shape, name)
    if then.streams != shape.streams:
        raise _other_world(then.streams, shape.streams)
    if then.lanes != shape.lanes:
        was = f"num_workers={then.lanes}" if then.lanes > 1 else "num_workers=0 or 1"
        difference = f"{was}, and each worker reads a stream of its own"
    elif then.splitter != shape.splitter:
        difference = "another `shard` argument, or a dataset that was split in another way"
    elif then.streams == 1:
        difference = f"batch_size x world_size = {then.rows}, which here is {shape.rows}"
    else:
        difference = f"batch_size={then.rows}, which here is {shape.rows}"
    raise StateError(
        f"This place in the middle of a stream was reached with {difference}. Finish the epoch "
        f"with the same setting. {_ANY_LAYOUT}"
    )


def _other_world(then: int, now: int) -> StateError:
    return StateError(
        f"This state was saved in mid-epoch with the stream in {then} part(s), one for each rank, "
        f"and here it is in {now}. Finish the epoch with the world size and the `shard` argument "
        "of the saved run, and load the state once the process group or framework is set up. "
        + _ANY_LAYOUT
    )


def _without_inheritance(trail: Trail, shape: Shape, name: str) -> Trail:
    if trail.inherits:
        warnings.warn(
            f"{name} ended the last epoch in another state than it began in, which cannot be "
            "taken to other ranks or workers. The next epoch is whole, but starts from the "
            "dataset as it was built. Let its order depend on set_epoch() to be free of this.",
            stacklevel=2,
        )
    return Trail.blank(trail.epoch, shape)


def _check_borrowing(saved: Saved, entry: dict[str, Any], rank: int, kind: Kind) -> None:
    """Whether another rank's entry will do: this rank can then replay as many steps."""
    marks, midway = saved.trail.marks, saved.place.position > 0
    remembers = saved.trail.inherits or any(m.origin.remembers and m.origin.laps for m in marks)
    stateful = midway and (kind.stateful or any(mark.own is not None for mark in marks))
    if midway and not entry.get("in_step"):
        why = 'With tail="exact", ranks need not have taken the same steps'
    elif remembers or (stateful and not kind.repeatable):
        why = f"{kind.name} has a state of its own on each rank"
    else:
        if midway:
            warnings.warn(
                f"This state holds the place of rank {entry['rank']} but not of rank {rank}, which "
                "will replay as many steps, with nothing to check them against. Save each rank's "
                "own state to avoid this.",
                stacklevel=2,
            )
        return
    raise StateError(
        f"This state holds the place of rank {entry['rank']}, but not of rank {rank}. {why}. Save "
        "loader.state_dict() on every rank, and give each its own back; with "
        'torch.distributed.checkpoint, use a key for each, such as f"loader{rank}". ' + START_OVER
    )


def _read_entry(entry: dict[str, Any]) -> Saved:
    seed, place = entry.get("seed"), entry.get("place")
    if type(seed) is not int or not MIN_SEED <= seed <= MAX_SEED or not _counts(place, 3, 0):
        raise damaged(f"the place of rank {entry['rank']} cannot be read")
    found = Place(*entry["place"])
    return Saved(seed, found, _read_trail(entry, found))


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
    return trail


def _counts(values: Any, length: int, low: int) -> bool:
    return (
        isinstance(values, list)
        and len(values) == length
        and all(type(value) is int and low <= value <= MAX_COUNT for value in values)
    )
