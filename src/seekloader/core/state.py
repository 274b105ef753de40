"""The saved state: plain JSON values under a fixed set of keys. See docs/state.md.

Whatever varies in shape is held as JSON text, because torch.distributed.checkpoint loads only the
keys that a fresh loader's state already has.
"""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, get_args

from seekloader.core.dealing import Layout, Split, Tail
from seekloader.core.errors import MAX_COUNT, StateError
from seekloader.core.history import MAX_EDITED_RECORDS, MAX_RECORDS, Place, Record
from seekloader.core.keys import MAX_SEED, MIN_SEED
from seekloader.core.listing import Listing, read_course, write_course

FORMAT, VERSION = "seekloader", 2
NEWER = {"version": 2}
"""Marks a part of a state that a reader of version 1 would misread. Other states stay version 1."""
KEYS = (
    *("format", "version", "order", "size", "params", "seed"),
    *("epoch", "position", "step", "history", "extra", "borrowed", "ranks"),
)
START_OVER = "To go on without the saved place, leave the state out and call loader.seek(epoch)."

_MAX_WORLD, _MAX_BATCH = 2**24, 2**36
_ALL_RANKS = {"rank": 0, "world_size": 1}


class Identity(NamedTuple):
    """What a state and a loader must agree on."""

    kind: str
    size: int
    params: dict[str, Any]


class Rows(NamedTuple):
    """Which rows a dataset holds. A state keeps it where a reader of version 1 passes over it."""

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

    def of_rank(self, rank: int) -> dict[str, Any] | None:
        return next((entry for entry in self.ranks if entry["rank"] == rank), None)


def encode(state: State) -> dict[str, Any]:
    state = _with_rows_inside(state)
    identity, place = state.identity, state.place
    records = [[*record[:3], *record.layout] for record in place.history]
    course = write_course(place, state.listing)
    course |= {"run": [state.split, state.draws_by_rank]}
    return {
        "format": FORMAT,
        "version": 2 if course else _version(state),
        "order": identity.kind,
        "size": identity.size,
        "params": _dumps(identity.params),
        "seed": state.seed,
        "epoch": place.epoch,
        "position": place.position,
        "step": place.step,
        "history": _dumps({"records": records, **course} if course else records),
        "extra": _dumps(state.extra),
        "borrowed": _dumps(state.borrowed),
        "ranks": _dumps(state.ranks),
    }


def _with_rows_inside(state: State) -> State:
    if state.rows is None or not state.rows.fingerprint:
        return state
    if state.identity.kind != "mixture":
        return state._replace(extra={**(state.extra or {}), "rows": state.rows})
    # Version 1 refuses an unknown key in a mixture's `extra`, but not an unknown entry of `ranks`.
    return state._replace(ranks=state.ranks or ({**_ALL_RANKS, "rows": state.rows},))


def _with_rows_outside(state: State) -> State:
    if state.extra and "rows" in state.extra:
        rows, state = state.extra.pop("rows"), state._replace(extra=state.extra or None)
    elif len(state.ranks) == 1 and set(state.ranks[0]) == {*_ALL_RANKS, "rows"}:
        rows, state = state.ranks[0]["rows"], state._replace(ranks=())
    else:
        return state
    if not (isinstance(rows, list) and len(rows) == 2 and isinstance(rows[1], str)):
        raise damaged(f"the rows' fingerprint is {_show(rows)}")
    return state._replace(rows=Rows(_number("the number of rows", rows[0]), rows[1]))


def _version(state: State) -> int:
    parts = (state.extra, state.borrowed, *state.ranks)
    return 2 if any(isinstance(p, dict) and NEWER.items() <= p.items() for p in parts) else 1


def is_state(value: object) -> bool:
    """Whether `value` claims to be one of our states, sound or not."""
    marker = value.get("format") if isinstance(value, Mapping) else None
    return isinstance(marker, str) and marker == FORMAT


def decode(saved: Any) -> State:
    """Check a saved state in full, and return it."""
    if not is_state(saved):
        found = f"keys {_show(list(saved))}" if isinstance(saved, Mapping) else _show(saved)
        raise StateError(
            f"This is not a seekloader state: it has no format key of {FORMAT!r} (got {found}). "
            "Pass what loader.state_dict() returned, not the checkpoint that holds it."
        )
    version = _number("version", saved.get("version"), 1)
    if version > VERSION or (version > 1 and set(saved) - set(KEYS)):
        raise StateError(
            f"This state, of format version {version}, is newer than this seekloader, which reads "
            f"versions up to {VERSION}. Upgrade seekloader."
        )
    if odd := set(saved) ^ set(KEYS):
        raise damaged(f"the keys {_show(sorted(map(str, odd)))} are missing or unknown")
    if not isinstance(saved["order"], str):
        raise damaged(f"order is {_show(saved['order'])}")
    identity = Identity(
        saved["order"], _number("size", saved["size"]), _loads(saved, "params", dict)
    )
    place, listing = _place(saved)
    history = _loads(saved, "history", list | dict)
    was_split = any(record.layout.world_size > 1 for record in place.history)
    was_split |= any(
        e.get("shape", [""])[-1] == "kind" for e in _ranks(_loads(saved, "ranks", list))
    )
    split, by_rank = (history if isinstance(history, dict) else {}).get("run", [was_split, True])
    state = State(
        identity,
        _number("seed", saved["seed"], MIN_SEED, MAX_SEED),
        place,
        _loads(saved, "extra", dict | None),
        _loads(saved, "borrowed", dict | None),
        _ranks(_loads(saved, "ranks", list)),
        listing,
        split=split,
        draws_by_rank=by_rank,
    )
    return _with_rows_outside(state)


def merge(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the states of all ranks into one that each of them can load."""
    entries = {entry["rank"]: entry for state in states for entry in decode(state).ranks}
    ranks = _dumps([entries[rank] for rank in sorted(entries)]) if entries else states[0]["ranks"]
    return {**states[0], "version": max(state["version"] for state in states), "ranks": ranks}


class Named(NamedTuple):
    """The epochs that the loop has named, where a resume must know them."""

    named: int | None = None
    """See `Progress.overtaken`."""
    datasets: list[list[int]] | None = None
    """For each dataset, the epoch that it was given, and how far it is ahead of the loader."""
    passes: int | None = None
    """See `Progress.earlier`."""


def with_named_epochs(saved: dict[str, Any], named: Named) -> dict[str, Any]:
    if named == Named():
        return saved
    history = json.loads(saved["history"])
    history = history if isinstance(history, dict) else {"records": history}
    history |= {key: value for key, value in named._asdict().items() if value is not None}
    return {**saved, "version": 2, "history": _dumps(history)}


def named_epochs(saved: Any) -> Named:
    """What `with_named_epochs` has put in a state that is known to be sound."""
    history = _loads(saved, "history", list | dict) if is_state(saved) else None
    return Named(*map(history.get, Named._fields)) if isinstance(history, dict) else Named()


def check_one_run(states: Sequence[State]) -> None:
    """Raise if `states` cannot be those of one run's ranks, in the order of the ranks."""
    for rank, state in enumerate(states):
        misplaced = state.listing is not None and state.listing.rank not in (None, rank)
        reseeded = state.split and state.seed != states[0].seed
        if misplaced or reseeded or state.identity.kind != states[0].identity.kind:
            raise StateError(
                "These are not the states of one run's ranks. Pass one for each data rank, in the "
                "order of the ranks."
            )


def check_identity(saved: Identity, here: Identity) -> None:
    """Raise if a state names other data than the loader has."""
    remedy = "Build"
    if saved.kind != here.kind:
        difference = f"a {_show(saved.kind)} order, but this one is {here.kind!r}"
    elif saved.size != here.size:
        difference = f"a dataset of length {saved.size}, but this one has length {here.size}"
        if here.size > saved.size:
            remedy = "If rows were added at its end, pass appended=True. If not, build"
    elif saved.params != here.params:
        names = sorted(saved.params.keys() | here.params.keys())
        name = next((n for n in names if saved.params.get(n) != here.params.get(n)), names[0])
        difference = (
            f"other data or settings: {_show(name)} was {_show(saved.params.get(name))} and is "
            f"now {_show(here.params.get(name))}"
        )
    else:
        return
    raise StateError(
        f"This state was saved for {difference}. {remedy} the loader over the data and sampler "
        f"of the saved run. {START_OVER}"
    )


def damaged(what: str) -> StateError:
    return StateError(f"This state is damaged: {what}. Load an earlier checkpoint. {START_OVER}")


def _place(saved: Mapping[str, Any]) -> tuple[Place, Listing | None]:
    epoch, position, step = (_number(key, saved[key]) for key in ("epoch", "position", "step"))
    history = _loads(saved, "history", list if saved["version"] == 1 else list | dict)
    if isinstance(history, list):
        return Place(epoch, position, step, _history(history, step, MAX_RECORDS)), None
    if not isinstance(rows := history.pop("records", None), list):
        raise damaged("history has no records")
    place = Place(epoch, position, step, _history(rows, step, MAX_EDITED_RECORDS))
    history.pop("run", None)
    if not history:
        return place, None
    if history.keys() & set(Named._fields):
        _number("the number of passes", history.pop("passes", 0))
        _number("the named epoch", history.pop("named", 0))
        pairs = history.pop("datasets", [])
        for pair in pairs if isinstance(pairs, list) else [pairs]:
            if not isinstance(pair, list) or [*map(type, pair)] != [int, int]:
                raise damaged(f"a dataset's epoch is {_show(pair)}")
        if not history:
            return place, None
    try:
        return read_course(place, history)
    except (TypeError, ValueError) as error:
        raise damaged("its open, appended or excluded rows cannot be read") from error


def _history(rows: list[Any], step: int, most: int) -> tuple[Record, ...]:
    if len(rows) > most:
        raise damaged(f"history has {len(rows)} records")
    records: list[Record] = []
    for row in rows:
        if not isinstance(row, list) or len(row) != 8:
            raise damaged(f"history holds {_show(row)}")
        tail, drop_last, split = row[5:]
        if (
            tail not in get_args(Tail)
            or split not in get_args(Split)
            or type(drop_last) is not bool
        ):
            raise damaged(f"history holds {_show(row)}")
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
            raise damaged(f"ranks holds {_show(entry)}")
        world_size = _number("a world size in ranks", entry.get("world_size"), 1, _MAX_WORLD)
        _number("a rank in ranks", entry.get("rank"), 0, world_size - 1)
    return tuple(entries)


def _number(name: str, value: Any, low: int = 0, high: int = MAX_COUNT) -> int:
    if type(value) is not int or not low <= value <= high:
        raise damaged(f"{name} is {_show(value)}, not an integer from {low} to {high}")
    return value


def _loads(saved: Mapping[str, Any], key: str, expected: Any) -> Any:
    try:
        value = json.loads(saved[key])
    except (TypeError, ValueError, RecursionError):
        raise damaged(f"{key} is {_show(saved[key])}, not JSON text") from None
    if not isinstance(value, expected):
        raise damaged(f"{key} is {_show(value)}")
    return value


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _show(value: Any) -> str:
    """A short repr: a damaged state may hold anything."""
    try:
        return reprlib.repr(value)
    except ValueError:  # an integer with too many digits to print
        return "a huge number"
