"""What a state holds, and the checks that it passes when it is read. See docs/state.md."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import numpy as np

from seekloader.errors import MAX_COUNT, START_OVER, StateError, damaged, show, whole_number
from seekloader.orders.dealing import NO_BACKLOG, Backlog, Layout, Split, Tail
from seekloader.orders.edits import MAX_EXCLUDED, Exclusion, Growth
from seekloader.orders.keys import MAX_SEED, MIN_SEED
from seekloader.state.commits import OpenRows, StepRows
from seekloader.state.history import MAX_EDITED_RECORDS, MAX_RECORDS, Place, Record, _write_edit
from seekloader.state.upgrade import upgrade

Fields = dict[str, Any]
"""JSON values by name. Those that most states lack are left out."""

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
    open_rows: OpenRows | None = None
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


_OPTIONAL = {name: value for name, value in State._field_defaults.items() if name != "open_rows"}


def encode(state: State) -> dict[str, Any]:
    (kind, size, params), place = state.identity, state.place
    fields = {"order": kind, "size": size, "params": params, "seed": state.seed}
    fields |= {"epoch": place.epoch, "position": place.position, "step": place.step}
    fields["history"] = [[*record[:3], *record.layout] for record in place.history]
    if state.rows is not None and not state.rows.fingerprint:
        state = state._replace(rows=None)
    optional = _unless_default({name: getattr(state, name) for name in _OPTIONAL})
    return seal(fields | write_course(place, state.open_rows) | optional)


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
    fields = _fields_of(saved)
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
        open_rows=listing,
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


def _fields_of(saved: Mapping[str, Any]) -> Fields:
    version = saved.get("version")
    if type(version) is not int or version < 1:
        raise damaged(f"version is {show(version)}")
    if version > VERSION:
        raise StateError(
            f"This state, of format version {show(version)}, is newer than this seekloader, which "
            f"reads versions up to {VERSION}. Upgrade seekloader."
        )
    check_keys(saved)
    return unseal(saved) if version == VERSION else upgrade(saved)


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


def _place(fields: Fields) -> tuple[Place, OpenRows | None]:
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


FORMAT, VERSION = "seekloader", 3
KEYS = (
    *("format", "version", "order", "size", "params", "seed"),
    *("epoch", "position", "step", "history", "extra", "borrowed", "ranks"),
)
RECORD = "extra"
"""The key that holds everything."""


_SHOWN = ("order", "size", "seed", "epoch", "position", "step")
_ALWAYS = (*_SHOWN, "params", "history")
_BLANK = dict.fromkeys(KEYS, "") | {"format": FORMAT, "version": VERSION}


def seal(fields: Fields) -> dict[str, Any]:
    others = {name: fields[name] for name in sorted(fields) if name not in _ALWAYS}
    text = json.dumps([*(fields[name] for name in _ALWAYS), others], separators=(",", ":"))[1:]
    return _around(fields) | {RECORD: f"[{_checksum(text)},{text}"}


def unseal(saved: Mapping[str, Any]) -> Fields:
    """The fields that were sealed, if no value has changed since."""
    check_keys(saved)
    if not isinstance(record := saved[RECORD], str):
        raise damaged(f"{RECORD} is {show(record)}, not JSON text")
    checksum, _, text = record.partition(",")
    if checksum != f"[{_checksum(text)}":
        raise damaged("its checksum does not match, so it has been changed or cut short")
    try:
        *values, others = json.loads(f"[{text}")
        fields = {**others, **dict(zip(_ALWAYS, values, strict=True))}
    except (TypeError, ValueError, RecursionError):
        raise damaged(f"{RECORD} is {show(record)}") from None
    for key, value in _around(fields).items():
        if key != RECORD and (type(saved[key]) is not type(value) or saved[key] != value):
            raise StateError(
                f"This state is damaged: {key} is {show(saved[key])}, but was saved as "
                f"{show(value)}. If it was edited, load it as it was, and move the loader with "
                "seek(). If it comes from torch.distributed.checkpoint, which takes each key from "
                "a rank of its own choice, the ranks' states differed: load an earlier "
                "checkpoint, and save loader.gather_state() from now on."
            )
    return fields


def check_keys(saved: Mapping[str, Any]) -> None:
    if odd := set(saved) ^ set(KEYS):
        raise damaged(f"the keys {show(sorted(map(str, odd)))} are missing or unknown")


def _around(fields: Fields) -> dict[str, Any]:
    return _BLANK | {name: fields[name] for name in _SHOWN}


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


COURSE = ("edits", "revisions", "backlogs", "listing")
"""The fields that `write_course` may return."""


def write_course(place: Place, listing: OpenRows | None) -> dict[str, Any]:
    """What the cursor and the records' first fields do not tell. Empty for most runs."""
    backlogs = {record.step: record.backlog for record in place.history}
    backlogs[place.step] = place.backlog
    found = {
        "edits": [_write_edit(edit) for edit in place.edits],
        "revisions": [record.revision for record in place.history] if place.edits else [],
        "backlogs": [[step, *backlog] for step, backlog in backlogs.items() if backlog.rows],
        "listing": listing and [*listing[:3], [[n, *step] for n, step in listing.steps.items()]],
    }
    return {name: value for name, value in found.items() if value}


def read_course(place: Place, saved: dict[str, Any]) -> tuple[Place, OpenRows | None]:
    """`place` with what `write_course` returned."""
    edits = tuple(_read_edit(edit) for edit in saved.get("edits", ()))
    revisions = saved.get("revisions", [0] * len(place.history))
    _expect(revisions == sorted(revisions) and revisions[-1:] in ([], [len(edits)]))
    backlogs = {step: _read_backlog(*rest) for step, *rest in saved.get("backlogs", ())}
    history = tuple(
        record._replace(
            backlog=backlogs.get(record.step, NO_BACKLOG), revision=whole_number("", revision)
        )
        for record, revision in zip(place.history, revisions, strict=True)
    )
    backlog = backlogs.get(place.step, NO_BACKLOG)
    place = place._replace(history=history, backlog=backlog, edits=edits)
    return place, _read_listing(backlog, *saved["listing"]) if "listing" in saved else None


def _read_edit(saved: Any) -> Exclusion | Growth:
    ((kind, values),) = dict(saved).items()
    if kind == "appended":
        return Growth(*(whole_number("", value) for value in values))
    _expect(kind == "excluded" and 0 < len(values) <= MAX_EXCLUDED)
    _expect(set(map(type, values)) == {int} and values[0] >= 0 and sum(values) <= MAX_COUNT)
    _expect(min(values[1:], default=1) > 0)
    return Exclusion(np.cumsum(np.array(values, dtype=np.int64)))


def _read_backlog(rows: Any, sizes: Any) -> Backlog:
    sizes = tuple(whole_number("", size, 1) for size in sizes)
    _expect(isinstance(rows, list) and sum(sizes) in (0, len(rows)))
    return Backlog(tuple(rows), sizes)


def _read_listing(backlog: Backlog, frontier: Any, carried: Any, rank: Any, steps: Any) -> OpenRows:
    for _, rank_slices, _, _ in steps:
        _expect(
            isinstance(rank_slices, list)
            and all(isinstance(rank_slice, list) for rank_slice in rank_slices)
        )
    return OpenRows(
        whole_number("", frontier),
        whole_number("", carried, 0, len(backlog.rows)),
        None if rank is None else whole_number("", rank),
        {whole_number("", number): StepRows(*step) for number, *step in steps},
    )


def _expect(sound: bool) -> None:
    if not sound:
        raise ValueError
