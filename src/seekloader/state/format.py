"""What a state holds, and the checks that it passes when it is read. See docs/state.md."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

from seekloader.errors import MAX_COUNT, START_OVER, StateError, damaged, show
from seekloader.orders.dealing import Layout, Split, Tail
from seekloader.orders.edits import Exclusion
from seekloader.orders.keys import MAX_SEED, MIN_SEED
from seekloader.state.envelope import FORMAT, Fields, seal, unseal
from seekloader.state.history import MAX_EDITED_RECORDS, MAX_RECORDS, Place, Record
from seekloader.state.listing import COURSE, Listing, read_course, write_course
from seekloader.state.upgrade import upgrade

SHARDED = "sharded"
"""The kind of a sharded stream's identity."""
_MAX_WORLD, _MAX_BATCH = 2**24, 2**36


class Identity(NamedTuple):
    """What a state and a loader must agree on."""

    kind: str
    size: int
    params: dict[str, Any]


class Rows(NamedTuple):
    """Which rows a dataset holds."""

    size: int
    fingerprint: str
    """Empty if there is nothing to say."""


class State(NamedTuple):
    identity: Identity
    seed: int
    place: Place
    extra: Any = None
    """What the order or the sampler needs to go on, equal on all ranks."""
    borrowed: Any = None
    """An epoch that was begun by another library and runs in that library's order."""
    ranks: tuple[dict[str, Any], ...] = ()
    """What differs by rank. Each entry has "rank" and "world_size"; see `merge`."""
    listing: Listing | None = None
    """Whose rows the place's backlog holds, if ranks may have committed differently."""
    rows: Rows | None = None
    split: bool = False
    """Whether the ranks shared one order. Such a run goes on split, unless the script says not."""
    draws_by_rank: bool = False
    """Whether ranks that do not share an order get other noise from the same seed."""
    committers: int = 1
    """How many ranks committed by hand. None of them knows what the others have left open."""
    named: int | None = None
    """See `Progress.overtaken`."""
    passes: int = 0
    """See `Progress.earlier`."""
    datasets: list[Any] | None = None
    """For each dataset, a dict of what the program has set in it, if anything. Or the epoch that it
    was given, and how far the loader counts ahead."""

    def of_rank(self, rank: int) -> dict[str, Any] | None:
        return next((entry for entry in self.ranks if entry["rank"] == rank), None)


_OPTIONAL = {name: value for name, value in State._field_defaults.items() if name != "listing"}


def encode(state: State) -> dict[str, Any]:
    (kind, size, params), place = state.identity, state.place
    fields = {"order": kind, "size": size, "params": params, "seed": state.seed}
    fields |= {"epoch": place.epoch, "position": place.position, "step": place.step}
    fields["history"] = [[*record[:3], *record.layout] for record in place.history]
    if state.rows is not None and not state.rows.fingerprint:
        state = state._replace(rows=None)
    optional = _unless_default({name: getattr(state, name) for name in _OPTIONAL})
    return seal(fields | write_course(place, state.listing) | optional)


def _unless_default(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value != _OPTIONAL[name]}


def is_state(value: object) -> bool:
    """Whether `value` claims to be one of our states, sound or not."""
    marker = value.get("format") if isinstance(value, Mapping) else None
    return isinstance(marker, str) and marker == FORMAT


def decode(saved: Any) -> State:
    """Check a saved state in full, and return it."""
    if not is_state(saved):
        found = f"keys {show(list(saved))}" if isinstance(saved, Mapping) else show(saved)
        raise StateError(
            f"This is not a seekloader state: it has no format key of {FORMAT!r} (got {found}). "
            "Pass what loader.state_dict() returned, not the checkpoint that holds it."
        )
    fields = unseal(upgrade(saved))
    take = fields.pop
    identity = Identity(
        _typed("order", take("order"), str),
        _number("size", take("size")),
        _typed("params", take("params"), dict),
    )
    seed = read_seed(take("seed"))
    place, listing = _place(fields)
    named = take("named", None)
    state = State(
        identity,
        seed,
        place,
        extra=_typed("extra", take("extra", None), dict | None),
        borrowed=_typed("borrowed", take("borrowed", None), dict | None),
        ranks=_ranks(_typed("ranks", take("ranks", []), list)),
        listing=listing,
        rows=read_rows(take("rows", None)),
        split=_typed("split", take("split", False), bool),
        draws_by_rank=_typed("draws_by_rank", take("draws_by_rank", False), bool),
        committers=_number("committers", take("committers", 1), 1, _MAX_WORLD),
        named=None if named is None else _number("the named epoch", named),
        passes=_number("passes", take("passes", 0)),
        datasets=_datasets(take("datasets", None)),
    )
    if fields:
        raise StateError(
            f"This state holds {show(sorted(fields))}, which this seekloader does not know. "
            "Upgrade seekloader."
        )
    return state


def read_seed(saved: Any) -> int:
    return _number("seed", saved, MIN_SEED, MAX_SEED)


def read_rows(saved: Any) -> Rows | None:
    if saved is None:
        return None
    if not (isinstance(saved, list) and len(saved) == 2 and isinstance(saved[1], str)):
        raise damaged(f"the rows' fingerprint is {show(saved)}")
    return Rows(_number("the number of rows", saved[0]), saved[1])


def has_exclusions(saved: Any) -> bool:
    """Whether `saved` is one of our states, of a run that has excluded rows."""
    edits = decode(saved).place.edits if is_state(saved) else ()
    return any(isinstance(edit, Exclusion) for edit in edits)


def merge(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first state with the `ranks` entries of all, so that each rank can load it.

    A rank that reads by itself, and stands elsewhere than the first, has its state in its entry.
    """
    found = [decode(state) for state in states]
    first, entries = _common(found[0]), dict[int, dict[str, Any]]()
    for state in found:
        alone = not (state.split or _has_own_places(state)) and _common(state) != first
        own = {"state": encode(state._replace(ranks=()))} if alone else {}
        entries |= {entry["rank"]: own | entry for entry in state.ranks}
    return encode(found[0]._replace(ranks=tuple(entries[rank] for rank in sorted(entries))))


def merges_whole(states: Sequence[dict[str, Any]]) -> bool:
    """Whether `merge` keeps all that each state says."""
    found = [decode(state) for state in states]
    first = _common(found[0])
    return all(
        (state.ranks and (not state.split or _has_own_places(state))) or _common(state) == first
        for state in found
    )


def of_one_rank(state: State, rank: int, world_size: int) -> State:
    """`state`, unless `merge` has put several ranks' states in it. Then it is this rank's."""
    if not any("state" in entry for entry in state.ranks):
        return state
    entry = state.of_rank(rank)
    if entry is None or entry["world_size"] != world_size:
        raise StateError(
            f"This state is of {state.ranks[0]['world_size']} ranks that each read by themselves "
            f"and stood at different places, and it holds none for rank {rank} of {world_size}. "
            f"Load it on the ranks that saved it. {START_OVER}"
        )
    own = decode(entry.pop("state")) if "state" in entry else state
    return own._replace(ranks=(entry,))


def _common(state: State) -> dict[str, Any]:
    return encode(state._replace(seed=0, ranks=()))


def _has_own_places(state: State) -> bool:
    return all("place" in entry for entry in state.ranks)


def check_one_run(states: Sequence[State]) -> None:
    """Raise if `states` cannot be those of one run's ranks, in the order of the ranks."""
    ranks = max(state.committers for state in states)
    if max(len(states), len({e["rank"] for state in states for e in state.ranks})) < ranks:
        raise StateError(
            f"This list has {len(states)} state(s) of a run on {ranks} data ranks. With "
            "auto_commit=False, the rows that the other ranks had not committed would be lost. "
            "Pass the state of each rank of the saved run, or save loader.gather_state(). If all "
            "ranks had committed the same steps, pass one state and not a list."
        )
    for rank, state in enumerate(states):
        misplaced = state.listing is not None and state.listing.rank not in (None, rank)
        reseeded = state.split and state.seed != states[0].seed and _follows_seed(state.identity)
        if misplaced or reseeded or state.identity.kind != states[0].identity.kind:
            raise StateError(
                "These are not the states of one run's ranks. Pass one for each data rank, in the "
                "order of the ranks."
            )


def _follows_seed(identity: Identity) -> bool:
    """Whether a state shows that its order does. If not, each rank may have drawn its own."""
    if identity.kind == SHARDED:
        return bool(identity.params.get("mixed") or identity.params.get("shuffle") != [False])
    return identity.kind not in ("sequential", "torch-distributed", "replay", "stream")


def check_identity(saved: Identity, here: Identity) -> None:
    """Raise if a state names other data than the loader has."""
    remedy = "Build"
    if saved.kind != here.kind:
        difference = f"a {show(saved.kind)} order, but this one is {here.kind!r}"
    elif saved.size != here.size:
        difference = f"a dataset of length {saved.size}, but this one has length {here.size}"
        if here.size > saved.size:
            remedy = "If rows were added at its end, pass appended=True. If not, build"
    elif saved.params != here.params:
        names = sorted(saved.params.keys() | here.params.keys())
        name = next((n for n in names if saved.params.get(n) != here.params.get(n)), names[0])
        difference = (
            f"other data or settings: {show(name)} was {show(saved.params.get(name))} and is "
            f"now {show(here.params.get(name))}"
        )
    else:
        return
    raise StateError(
        f"This state was saved for {difference}. {remedy} the loader over the data and sampler "
        f"of the saved run. {START_OVER}"
    )


def _place(fields: Fields) -> tuple[Place, Listing | None]:
    """It takes what it reads out of `fields`."""
    epoch, position, step = (_number(key, fields.pop(key)) for key in ("epoch", "position", "step"))
    queue = {name: fields.pop(name) for name in COURSE if name in fields}
    records = _typed("history", fields.pop("history"), list)
    most = MAX_EDITED_RECORDS if queue else MAX_RECORDS
    place = Place(epoch, position, step, _history(records, step, most))
    try:
        return read_course(place, queue) if queue else (place, None)
    except (TypeError, ValueError) as error:
        raise damaged("its open, appended or excluded rows cannot be read") from error


def _datasets(pairs: Any) -> list[Any] | None:
    for pair in _typed("datasets", pairs, list | None) or ():
        is_pair = isinstance(pair, list) and [*map(type, pair)] == [int, int]
        if not (is_pair or isinstance(pair, dict | None)):
            raise damaged(f"a dataset's epoch is {show(pair)}")
    return None if pairs is None else list(pairs)


def _history(rows: list[Any], step: int, most: int) -> tuple[Record, ...]:
    if len(rows) > most:
        raise damaged(f"history has {len(rows)} records")
    records: list[Record] = []
    for row in rows:
        if not isinstance(row, list) or len(row) != 8:
            raise damaged(f"history holds {show(row)}")
        tail, drop_last, split = row[5:]
        if (
            tail not in get_args(Tail)
            or split not in get_args(Split)
            or type(drop_last) is not bool
        ):
            raise damaged(f"history holds {show(row)}")
        batch_size = _number("a batch size in history", row[3], int(split != "whole"), _MAX_BATCH)
        world_size = _number("a world size in history", row[4], 1, _MAX_WORLD)
        records.append(
            Record(
                _number("a step in history", row[0], records[-1].step + 1 if records else 0, step),
                _number("an epoch in history", row[1]),
                _number("a position in history", row[2]),
                Layout(batch_size, world_size, tail, drop_last, split),
            )
        )
    return tuple(records)


def _ranks(entries: list[Any]) -> tuple[dict[str, Any], ...]:
    for entry in entries:
        if not isinstance(entry, dict):
            raise damaged(f"ranks holds {show(entry)}")
        world_size = _number("a world size in ranks", entry.get("world_size"), 1, _MAX_WORLD)
        _number("a rank in ranks", entry.get("rank"), 0, world_size - 1)
    return tuple(entries)


def _number(name: str, value: Any, low: int = 0, high: int = MAX_COUNT) -> int:
    if type(value) is not int or not low <= value <= high:
        raise damaged(f"{name} is {show(value)}, not an integer from {low} to {high}")
    return value


def _typed(name: str, value: Any, expected: Any) -> Any:
    if not isinstance(value, expected):
        raise damaged(f"{name} is {show(value)}")
    return value
