"""What a state holds, how it is written, and the checks that it passes when it is read.

torch.distributed.checkpoint loads only the keys that a fresh state has, fails on one that the
checkpoint lacks, and takes each key from a rank of its own choice. So the set of keys never
changes, and one of them holds all that a load relies on: the JSON text of

    [checksum, order, size, seed, epoch, position, step, params, history, {other fields}]

The checksum is the CRC-32 of the text after the first comma. The other keys are for people to read.
"""

import json
import zlib
from base64 import b85decode, b85encode
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from seekloader.errors import MAX_COUNT, START_OVER, StateError, damaged, show
from seekloader.orders.dealing import MAX_RANKS, NO_BACKLOG
from seekloader.orders.edits import MAX_EXCLUDED, Edits, Exclusion, Growth
from seekloader.orders.keys import MAX_SEED, MIN_SEED
from seekloader.state.backlog_format import MAX_BATCH, BacklogReader, BacklogWriter, read_layout
from seekloader.state.backlogs import OpenRows
from seekloader.state.history import MAX_RAMP_RECORDS, MAX_RECORDS, Place, Record
from seekloader.state.rebuilding import rebuilt
from seekloader.state.upgrade import upgrade
from seekloader.validate import (
    expect,
    read_as,
    read_choice,
    read_int,
    read_ints,
    read_list,
    reading,
)

FORMAT, VERSION = "seekloader", 3
KEYS = (
    *("format", "version", "order", "size", "params", "seed"),
    *("epoch", "position", "step", "history", "extra", "borrowed", "ranks"),
)
RECORD = "extra"
"""The key that holds everything."""
SHARDED = "sharded"
"""The kind of a sharded stream's identity."""

Fields = dict[str, Any]
"""JSON values by name. Those that most states lack are left out."""

_SHOWN = ("order", "size", "seed", "epoch", "position", "step")
_ALWAYS = (*_SHOWN, "params", "history")
_BLANK = dict.fromkeys(KEYS, "") | {"format": FORMAT, "version": VERSION}
_EDITED = "its record of open, appended or excluded rows"
_MAX_PACKED_BYTES = 256 * MAX_RAMP_RECORDS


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
    """What differs by rank. Each entry has "rank" and "world_size"; see joining.py."""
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
    batch_sizes: tuple[int, int] | None = None
    """The size that the loader was built with and the one last set, if they differ."""

    def of_rank(self, rank: int) -> dict[str, Any] | None:
        return next((entry for entry in self.ranks if entry["rank"] == rank), None)


_OPTIONAL = {name: value for name, value in State._field_defaults.items() if name != "open_rows"}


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


# Writing.


def encode(state: State) -> dict[str, Any]:
    return seal(fields_of(state))


def fields_of(state: State) -> Fields:
    (kind, size, params), place = state.identity, state.place
    fields = {"order": kind, "size": size, "params": params, "seed": state.seed}
    fields |= {"epoch": place.epoch, "position": place.position, "step": place.step}
    records = [(one.step, one.epoch, one.position, *one.layout) for one in place.history]
    fields["history"] = [*map(list, records[-MAX_RECORDS:])]
    backlogs = {one.step: one.backlog for one in place.history if one.backlog.size}
    backlogs[place.step] = place.backlog
    write = BacklogWriter(size, place.edits)
    rare = {
        "earlier": _pack_records(tuple(records[:-MAX_RECORDS])),
        "edits": [_write_edit(edit) for edit in place.edits],
        "revisions": [record.revision for record in place.history] if place.edits else [],
        "backlogs": [[step, *write.backlog(one)] for step, one in backlogs.items() if one.size],
        "listing": state.open_rows and write.open_rows(state.open_rows),
        "bitmaps": list(write.bitmaps),
    }
    if state.rows is not None and not state.rows.fingerprint:
        state = state._replace(rows=None)
    optional = {name: getattr(state, name) for name in _OPTIONAL}
    fields |= {name: value for name, value in rare.items() if value}
    return fields | {name: value for name, value in optional.items() if value != _OPTIONAL[name]}


def seal(fields: Fields) -> dict[str, Any]:
    others = {name: fields[name] for name in sorted(fields) if name not in _ALWAYS}
    text = json.dumps([*(fields[name] for name in _ALWAYS), others], separators=(",", ":"))[1:]
    return _for_people(fields) | {RECORD: f"[{_checksum(text)},{text}"}


def _for_people(fields: Fields) -> dict[str, Any]:
    return _BLANK | {name: fields[name] for name in _SHOWN}


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


@lru_cache(maxsize=4)  # A loop may save at every step.
def _pack_records(records: tuple[tuple[Any, ...], ...]) -> str:
    """Each number as how far it is from `_expected`, which in a ramp is little and regular."""
    rows, last = [], _NO_RECORD
    for record in records:
        expected = _expected(last, *record[:2])
        rows.append([*(a - b for a, b in zip(record, expected, strict=False)), *record[5:]])
        last = record
    columns = json.dumps([*zip(*rows, strict=True)], separators=(",", ":"))
    return b85encode(zlib.compress(columns.encode())).decode() if records else ""


_NO_RECORD: tuple[Any, ...] = (0, 0, 0, 0, 0)


def _expected(last: tuple[Any, ...], step: int, epoch: int) -> tuple[int, ...]:
    """The numbers of the record before, with the position that it leads to at `step`."""
    last_step, last_epoch, position, batch_size, world_size, *_ = last
    position += (step - last_step) * batch_size * world_size
    return last_step, last_epoch, position if epoch == last_epoch else 0, batch_size, world_size


def _write_edit(edit: Exclusion | Growth) -> dict[str, Any]:
    if isinstance(edit, Growth):
        return {"appended": edit}
    return {"excluded": np.diff(edit.rows, prepend=0).tolist()}


# Reading.


def is_state(value: object) -> bool:
    """Whether `value` claims to be one of our states, sound or not."""
    marker = value.get("format") if isinstance(value, Mapping) else None
    return isinstance(marker, str) and marker == FORMAT


def decode(saved: Any) -> State:
    """Check a saved state in full, and return it."""
    fields = unseal(saved)
    take = fields.pop

    def unless_absent(name: str, read: Any, *arguments: Any, **keywords: Any) -> Any:
        value = take(name, None)
        return _OPTIONAL[name] if value is None else read(name, value, *arguments, **keywords)

    kind, size = read_as("order", take("order"), str), read_int("size", take("size"))
    identity = Identity(kind, size, read_as("params", take("params"), dict))
    seed, extra = read_seed(take("seed")), unless_absent("extra", read_as, dict)
    order = partial(rebuilt, identity, extra, fields["epoch"], fields["position"])
    with reading(_EDITED):
        edits = tuple(map(_read_edit, take("edits", ())))
        read = BacklogReader(size, seed, order, edits, take("bitmaps", ()))
    place = _take_place(fields, edits, read)
    batch_sizes = unless_absent("batch_sizes", read_ints, 1, length=2)
    state = State(
        identity,
        seed,
        place,
        extra=extra,
        borrowed=unless_absent("borrowed", read_as, dict),
        ranks=tuple(map(_read_entry, unless_absent("ranks", read_list))),
        open_rows=read.open_rows(take("listing"), place.backlog) if "listing" in fields else None,
        rows=read_rows(take("rows", None)),
        split=unless_absent("split", read_as, bool),
        draws_by_rank=unless_absent("draws_by_rank", read_as, bool),
        committers=unless_absent("committers", read_int, 1, MAX_RANKS),
        named=unless_absent("named", read_int),
        passes=unless_absent("passes", read_int),
        datasets=unless_absent("datasets", _read_datasets),
        batch_sizes=batch_sizes and tuple(batch_sizes),
    )
    if fields:
        raise StateError(
            f"This state holds {show(sorted(fields))}, which this seekloader does not know. "
            "Upgrade seekloader."
        )
    return state


def unseal(saved: Any) -> Fields:
    """The fields that were sealed, if no value has changed since."""
    if not is_state(saved):
        found = f"keys {show(list(saved))}" if isinstance(saved, Mapping) else show(saved)
        raise StateError(
            f"This is not a seekloader state: it has no format key of {FORMAT!r} (got {found}). "
            "Pass what loader.state_dict() returned, not the checkpoint that holds it."
        )
    version = saved.get("version")
    if type(version) is int and version > VERSION:
        raise StateError(
            f"This state, of format version {show(version)}, is newer than this seekloader, which "
            f"reads versions up to {VERSION}. Upgrade seekloader."
        )
    read_int("version", version, 1, VERSION)
    if odd := set(saved) ^ set(KEYS):
        raise damaged(f"the keys {show(sorted(map(str, odd)))} are missing or unknown")
    if version < VERSION:
        return upgrade(saved)
    checksum, _, text = read_as(RECORD, saved[RECORD], str).partition(",")
    if checksum != f"[{_checksum(text)}":
        raise damaged("its checksum does not match, so it has been changed or cut short")
    with reading(RECORD):
        *values, others = json.loads(f"[{text}")
        fields = {**others, **dict(zip(_ALWAYS, values, strict=True))}
    for key, value in _for_people(fields).items():
        if key != RECORD and (type(saved[key]) is not type(value) or saved[key] != value):
            raise StateError(
                f"This state is damaged: {key} is {show(saved[key])}, but was saved as "
                f"{show(value)}. If it was edited, load it as it was, and move the loader with "
                "seek(). If it comes from torch.distributed.checkpoint, which takes each key from "
                "a rank of its own choice, the ranks' states differed: load an earlier "
                "checkpoint, and save loader.gather_state() from now on."
            )
    return fields


def read_seed(saved: Any) -> int:
    return read_int("seed", saved, MIN_SEED, MAX_SEED)


def read_rows(saved: Any) -> Rows | None:
    if saved is None:
        return None
    size, text = read_list("the rows' fingerprint", saved, 2)
    return Rows(read_int("the number of rows", size), read_as("the rows' fingerprint", text, str))


def _take_place(fields: Fields, edits: Edits, read: BacklogReader) -> Place:
    """It takes what it reads out of `fields`."""
    take = fields.pop
    epoch, position, step = (read_int(name, take(name)) for name in ("epoch", "position", "step"))
    rows = _unpack_records(take("earlier", "")) + read_list("history", take("history"))
    expect(len(rows) <= MAX_RAMP_RECORDS, f"history has {len(rows)} records")
    with reading(_EDITED):
        backlogs = {at: read.backlog(*rest) for at, *rest in take("backlogs", ())}
    revisions = read_ints("revisions", take("revisions", [0] * len(rows)), length=len(rows))
    in_order = revisions == sorted(revisions) and revisions[-1:] in ([], [len(edits)])
    expect(in_order, "its history does not fit its appended or excluded rows")
    history: list[Record] = []
    for row, revision in zip(rows, revisions, strict=True):
        record = _read_record(row, history[-1].step + 1 if history else 0, step)
        backlog = backlogs.get(record.step, NO_BACKLOG)
        history.append(record._replace(backlog=backlog, revision=revision))
    return Place(epoch, position, step, tuple(history), backlogs.get(step, NO_BACKLOG), edits)


@reading("its earlier history")
def _unpack_records(text: Any) -> list[Any]:
    if text == "":
        return []
    try:
        columns = zlib.decompressobj().decompress(b85decode(text), _MAX_PACKED_BYTES)
    except zlib.error as error:
        raise ValueError from error
    records, last = [], _NO_RECORD
    for row in zip(*json.loads(columns), strict=True):
        numbers = read_ints("a record of history", row[:5], -MAX_BATCH * 2, MAX_BATCH * 2)
        expected = _expected(last, last[0] + numbers[0], last[1] + numbers[1])
        records.append(last := (*map(sum, zip(numbers, expected, strict=True)), *row[5:]))
    return records


def _read_record(row: Any, first_step: int, last_step: int) -> Record:
    step, epoch, position, *layout = read_list("history", row, 8)
    return Record(
        read_int("a step in history", step, first_step, last_step),
        read_int("an epoch in history", epoch),
        read_int("a position in history", position),
        read_layout(*layout),
    )


def _read_edit(saved: Any) -> Exclusion | Growth:
    ((kind, values),) = saved.items()
    if read_choice("an edit", kind, ("appended", "excluded")) == "appended":
        return Growth(*read_ints("the record of appended rows", values, length=3))
    gaps = read_ints("the list of excluded rows", values)
    rising = 0 < len(gaps) <= MAX_EXCLUDED and 0 not in gaps[1:] and sum(gaps) <= MAX_COUNT
    expect(rising, "its excluded rows are not a rising list")
    return Exclusion(np.cumsum(np.array(gaps, dtype=np.int64)))


def _read_entry(entry: Any) -> dict[str, Any]:
    entry = read_as("an entry in ranks", entry, dict)
    world_size = read_int("a world size in ranks", entry.get("world_size"), 1, MAX_RANKS)
    read_int("a rank in ranks", entry.get("rank"), 0, world_size - 1)
    return dict(entry)


def _read_datasets(name: str, saved: Any) -> list[Any]:
    for one in (datasets := read_list(name, saved)):
        if not isinstance(one, dict | None):
            read_ints("a dataset's epoch", one, -MAX_BATCH, MAX_BATCH, length=2)
    return datasets
