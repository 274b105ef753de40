"""A fingerprint of which row stands at which index, from the tables that a dataset holds.

Reading rows would draw from generators, open handles, and show random transforms as differences.
A dataset's attributes are free of that, but hold caches and the like beside its real table. So of
all columns with an entry for each row, one is taken: the first that tells most rows apart,
and text before numbers. Where that is no text, the files that the dataset lists or maps count too.

A fingerprint reads "table+files". Its table begins with "=" if a dataset has named its rows.
"""

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from seekloader.errors import StateError
from seekloader.objects.recognise import length_of
from seekloader.objects.tables import (
    Column,
    columns_of,
    file_name,
    mapped_contents,
    own_name,
    possible_holders,
    table_length,
)
from seekloader.orders.mixture import MixtureOrder
from seekloader.packing.packs import PackedDataset
from seekloader.state.format import Rows, State
from seekloader.state.history import Place
from seekloader.state.lookup import rebuild_order

COUNTING = ""
"""The fingerprint of `range(n)`, of which its length says all."""

OTHER_ROWS = (
    "This state was saved over a dataset that held other rows, or in another order, so its place "
    "does not name the same samples: some would be lost and others repeated. Build the dataset as "
    "in the saved run: sort a list of files, and seed a random split. If the data is meant to be "
    "new, leave the state out and call loader.seek(epoch). If the rows are the same after all, "
    "pass checks=False, and give the dataset a string `fingerprint` that names its rows."
)
_REORDERED = (
    "This state is from the middle of an epoch for which the dataset's set_epoch had put its rows "
    "in another order than it has now, so some would be lost and others repeated. Have set_epoch "
    "make the order from the epoch alone and not from the last order, or give the dataset a "
    "state_dict. If the rows are the same after all, pass checks=False."
)
_RESHUFFLED = (
    "The dataset's set_epoch has put its rows in another order in mid-epoch, so some would be lost "
    "and others repeated. It is called again after an error or a change of plan, and by any other "
    "loader over the dataset. Have it make the order from the epoch alone and not from the last "
    "order, or leave the shuffling to the loader with shuffle=True."
)
_REPACKED = (
    "This state is from a PackedDataset with fewer documents. More documents change what every "
    "pack holds, so some would be lost and others repeated. Pack the new documents by themselves, "
    "and resume over ConcatDataset([old_packs, new_packs]) with appended=True."
)

_MOST_ROWS = 1024
_MOST_SOURCES = 64
_MOST_COLUMNS = 8
_MOST_MAPS = 16
_DEPTH = 4
_TELLING = 0.9  # A cache of numbers that is partly filled has fewer distinct entries than this.
_ENOUGH = 0.75  # distinct entries, to look at no further column


def fingerprint(dataset: Any) -> str | None:
    """That of a map-style dataset's rows. None if nothing shows them."""
    look = _Look()
    table = look.at(dataset)
    files = None if look.is_enough else _files_of(dataset)
    return f"{table or ''}+{files or ''}" if table or files else table


class RowsOfRun:
    """What one loader knows of its dataset's rows.

    A state has them as they were when the loader was built or their number last changed, since a
    new run finds them so. If `set_epoch` has reordered them, it has that epoch's after a "/" too.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._built: Rows | None = None
        self._in_epoch = self._expected = ""
        self._read_in: tuple[int, str | None] | None = None  # an epoch, and its batches' order
        self._compared: tuple[int, int, str | None] | None = None
        self.has_state = False
        """Whether the dataset's own state may hold their order."""

    def _as_built(self) -> Rows:
        size = length_of(self._dataset) or 0
        if self._built is None or self._built.size != size:
            self._built = Rows(size, fingerprint(self._dataset) or "")
        return self._built

    def to_save(self) -> Rows:
        size, built = self._as_built()
        if self.has_state and built and _table(fingerprint(self._dataset)) != _table(built):
            self._built = Rows(size, built := "")  # A new run has to begin with another order.
        in_epoch = self._expected or self._in_epoch
        return Rows(size, f"{built}/{in_epoch}" if in_epoch else built)

    def to_compare(self, step: int) -> str | None:
        """For other ranks: as of the first pass. Later, tables that a run fills differ by rank."""
        size, built = self._as_built()
        if self._compared is None or self._compared[0] != size or self._compared[1] == step:
            # What is opened at the first read is open only on a rank that has looked at a batch.
            table = _table(built) and (_Look().at(self._dataset) or "")
            self._compared = size, step, f"{table}+{built.partition('+')[2]}" if built else None
        return self._compared[2]

    def enter(self, place: Place) -> None:
        """The dataset has been told the epoch of `place`."""
        built = _table(self._as_built().fingerprint)
        if self.has_state:
            return
        now, (epoch, _, expected) = _Look().at(self._dataset), self._expected.partition(":")
        if place.position and epoch == str(place.epoch) and now not in (expected, None):
            raise StateError(_REORDERED)
        self._in_epoch, self._expected = "" if now in (built, None) else f"{place.epoch}:{now}", ""

    def need_same_order(self, place: Place) -> None:
        """Before the batch at `place`, if `set_epoch` may have been called since the last one."""
        if self._in_epoch:
            before, now = self._read_in, (place.epoch, _Look().at(self._dataset))
            if place.position and before and before[0] == place.epoch and before != now:
                raise RuntimeError(_RESHUFFLED)
            self._read_in = now

    def restore(self, saved: Rows | None) -> None:
        self._read_in = None
        self._expected = saved.fingerprint.partition("/")[2] if saved else ""

    def differ(self, state: State, appended: bool) -> bool:
        """Whether a state was saved over other rows than the dataset has, or begins with."""
        saved, size, dataset = state.rows, length_of(self._dataset) or 0, self._dataset
        if saved is None or saved.size > size or (saved.size < size and not appended):
            return False
        then, _, in_epoch = saved.fingerprint.partition("/")
        if saved.size == size:
            if not _contradicts(then, self._as_built().fingerprint or None, dataset):
                return False
            if in_epoch and not state.place.position:  # It may have been told the next epoch.
                return False
            now = fingerprint(dataset)
            is_in_epoch = bool(in_epoch) and _table(now) == in_epoch.partition(":")[2]
            return not is_in_epoch and _contradicts(then, now, dataset)
        return _begins_otherwise(dataset, state, then, saved.size)


def _begins_otherwise(dataset: Any, state: State, then: str, size: int) -> bool:
    """Whether the first `size` rows of a dataset that has grown are not those of `then`."""
    order, place = rebuild_order(state), state.place
    if isinstance(order, MixtureOrder):
        # Each source may have grown, so the old rows are the first of each.
        if not isinstance(dataset, ConcatDataset):
            return False
        dataset = copy.copy(dataset)
        dataset.cumulative_sizes = order.starts[1:]
    if _is_repacked(dataset, size):
        if isinstance(order, MixtureOrder) or place.position or place.edits or place.backlog.size:
            raise StateError(_REPACKED)
        return False  # Between epochs, the next one takes the new packs whole.
    if then.startswith("="):  # A name stands for all rows, and says nothing of the first of them.
        return False
    first = dataset.datasets[0] if isinstance(dataset, ConcatDataset) else None
    if length_of(first) == size and not _contradicts(then, fingerprint(first), first):
        return False
    return _contradicts(then, _Look().at(dataset, size), dataset, size)


def _is_repacked(dataset: Any, size: int) -> bool:
    """Whether its first `size` rows end inside a PackedDataset, which must then have grown."""
    if isinstance(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        parts = zip(dataset.datasets, [0, *ends], ends, strict=False)
        return any(_is_repacked(part, min(size, end) - start) for part, start, end in parts)
    packs = dataset.dataset if isinstance(dataset, Subset) else dataset
    return isinstance(packs, PackedDataset) and 0 < size < len(dataset)


def _table(found: str | None) -> str:
    return (found or "").partition("+")[0]


def _contradicts(saved: str, now: str | None, dataset: Any, first: int | None = None) -> bool:
    """Only what both know counts."""
    (table, plus, files), (now_table, _, now_files) = (x.partition("+") for x in (saved, now or ""))
    if now is None or (now_table.startswith("=") and not table.startswith("=")):
        return False
    if now == COUNTING:
        return bool(table)
    if files and now_files and files != now_files:
        return True
    if not (table and now_table) or table == now_table:
        return False
    # With no "+", it is of the first table of any kind, which need not be the one to go by.
    return bool(plus) or _Look(any_table=True).at(dataset, first) == now_table


class _Look:
    """One search for a dataset's table."""

    def __init__(self, any_table: bool = False) -> None:
        self._any_table, self._is_named = any_table, False
        self.is_enough = True

    def at(self, dataset: Any, first: int | None = None) -> str | None:
        """The fingerprint of its table, or of the `first` rows of that."""
        size = length_of(dataset) or 0
        count = size if first is None else min(first, size)
        taken = min(count, _MOST_ROWS)
        rows = [number * (count - 1) // max(taken - 1, 1) for number in range(taken)]
        try:
            found = self._of(dataset, rows, size, _DEPTH) if rows else None
        except Exception:  # Tables can hold anything, and that must not stop a run.
            return None
        return f"={found}" if self._is_named else found

    def _of(self, dataset: Any, rows: Sequence[int], size: int | None, depth: int) -> str | None:
        """`size` is None inside a Subset: to ask the dataset for it might open its files."""
        if (name := own_name(dataset)) is not None:
            self._is_named = True
            return _digest(name)
        if isinstance(dataset, Subset):
            indices = [int(dataset.indices[row]) for row in rows]
            return _digest(indices, self._of(dataset.dataset, indices, None, depth) or None)
        if isinstance(dataset, ConcatDataset):
            return self._of_sources(dataset, rows, depth)
        if type(dataset) is range and not dataset.start and dataset.step == 1:
            return COUNTING
        found = list(self._holders(dataset, max(rows) + 1, size, depth))
        for holder in found:
            if _is_nested(holder):
                return self._of(holder, rows, size, depth - 1)
        is_dataset = isinstance(dataset, TensorDataset) or any(table is dataset for table in found)
        best = _best_column(found, rows, is_dataset)
        if not (self._any_table or is_dataset or _is_text(best)):
            texts = [t for t in found if _is_text(next(columns_of(t, rows[:1]), None))]
            text = _best_column(texts, rows, False)
            best = text if text and _is_text(text) and len({*text}) >= _ENOUGH * len(text) else best
        self.is_enough &= (is_dataset and bool(best)) or _is_text(best)
        if best:
            return _digest(best, [order for order in _orders(found, rows) if order != best])
        return None

    def _of_sources(
        self, dataset: ConcatDataset[Any], rows: Sequence[int], depth: int
    ) -> str | None:
        ends = dataset.cumulative_sizes
        rows = sorted(row % ends[-1] for row in rows)
        groups = [(n, list(own)) for n, own in groupby(rows, lambda row: bisect_right(ends, row))]
        prints = []
        for number, own in groups[:: -(-len(groups) // _MOST_SOURCES)]:
            start = ends[number - 1] if number else 0
            own = [row - start for row in own]
            source: Any = dataset.datasets[number]
            prints.append(self._of(source, own, len(source), depth))
        return _digest(prints) if any(prints) else None

    def _holders(self, value: Any, least: int, size: int | None, depth: int) -> Iterator[Any]:
        """The tables with an entry for each row, in the order in which they were assigned."""
        nested = _is_nested(value)
        count = length_of(value) if nested else table_length(value)
        if count is not None and (count >= least if size is None else count == size):
            yield value
        elif depth > 0 and not nested and (count is None or type(value) in (list, tuple)):
            for part in possible_holders(value, self._any_table):
                yield from self._holders(part, least, size, depth - 1)


def _is_nested(value: Any) -> bool:
    if isinstance(value, Subset | ConcatDataset):
        return True
    return hasattr(type(value), "__getitem__") and own_name(value) is not None


def _is_text(column: Column | None) -> bool:
    return bool(column) and isinstance((column or [])[0], str | bytes)


def _files_of(dataset: Any) -> str | None:
    """Of the arrays that it maps, the plans of its packs, and the order in which it lists files.

    Their names do not count, only how they are sorted, since ranks may each have their own copies.
    """
    maps: list[Any] = []
    lists: list[list[str]] = []
    try:
        _gather_files(dataset, _DEPTH, maps, lists)
        maps = maps[:: 1 + len(maps) // _MOST_MAPS]
        found = (
            m._plan.digest() if isinstance(m, PackedDataset) else mapped_contents(m) for m in maps
        )
        contents = [*filter(None, found)]
    except Exception:
        return None
    orders = [sorted(range(len(names)), key=names.__getitem__) for names in lists]
    return _digest(contents, orders) if contents or orders else None


def _gather_files(value: Any, depth: int, maps: list[Any], lists: list[list[str]]) -> str | None:
    """Add to `maps` and `lists`. Returns the first single file that `value` names."""
    if isinstance(value, np.memmap | PackedDataset):
        maps.append(value)
        return None
    if (name := file_name(value)) is not None or depth < 0 or own_name(value) is not None:
        return name
    if isinstance(value, Subset):
        return _gather_files(value.dataset, depth, maps, lists)
    if isinstance(value, ConcatDataset):
        value, depth = value.datasets, depth + 1
    is_list = type(value) in (list, tuple)
    if is_list and value and type(value[0]) in (int, float):
        return None
    parts = value[:: 1 + len(value) // _MOST_SOURCES] if is_list else possible_holders(value)
    names = []
    for part in parts:
        found = len(maps)
        names.append(_gather_files(part, depth - 1, maps, lists))
        if is_list and names[-1] is None and len(maps) == found:  # It is no list of files.
            return None
    if is_list and len(names) > 1 and all(names):
        lists.append([name for name in names if name])
    return next(filter(None, names), None)


def _best_column(tables: list[Any], rows: Sequence[int], is_dataset: bool) -> Column | None:
    """If the tables are the dataset, none of them can be a cache."""
    best, most, possible = None, 0.0, len(set(rows))
    columns = (column for table in tables for column in columns_of(table, rows))
    for column in islice(columns, _MOST_COLUMNS):
        if None in column:  # as in a cache that is not full
            continue
        distinct = len(set(column)) / min(possible, len(column))
        is_text = isinstance(column[0], str | bytes) and len(set(column)) > 1
        if not (is_dataset or is_text or distinct >= _TELLING):
            continue
        if column == list(rows)[:: -(-len(rows) // len(column))]:
            distinct = 1 / _MOST_ROWS**2  # Rows that are numbered by their place all look alike.
        if distinct > most:
            best, most = column, distinct
        if most >= _ENOUGH:
            break
    return best


def _orders(tables: list[Any], rows: Sequence[int]) -> Iterator[Column]:
    """Tables of row numbers, through which a dataset may look its rows up."""
    for table in tables:
        if _is_order(next(columns_of(table, rows[:1]), [None]), len(table)) and _is_order(
            column := next(columns_of(table, rows)), len(table)
        ):
            yield column


def _is_order(column: Column, size: int) -> bool:
    return all(type(n) is int and 0 <= n < size for n in column) and len({*column}) == len(column)


def _digest(*values: Any) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=8).hexdigest()
