"""A fingerprint of which row stands at which index, from the tables that a dataset holds.

Reading rows would draw from generators, open handles, and show random transforms as differences.
A dataset's attributes are free of that, but hold caches and the like beside its real table. So of
all columns with an entry for each row, one is taken: the first that tells most rows apart.
"""

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

from torch.utils.data import ConcatDataset, Subset, TensorDataset

from seekloader.core.catalog import rebuild_order
from seekloader.core.mixture import MixtureOrder
from seekloader.core.sized import length_of
from seekloader.core.state import Rows, State
from seekloader.loading.tables import Column, columns_of, possible_holders, table_length

COUNTING = ""
"""The fingerprint of `range(n)`, of which its length says all."""

OTHER_ROWS = (
    "This state was saved over a dataset that held other rows, or in another order, so its place "
    "does not name the same samples: some would be lost and others repeated. Build the dataset as "
    "in the saved run: sort a list of files, and seed a random split. If the data is meant to be "
    "new, leave the state out and call loader.seek(epoch). If the rows are the same after all, "
    "pass checks=False."
)

_MOST_ROWS = 1024
_MOST_SOURCES = 64
_MOST_COLUMNS = 8
_DEPTH = 4
_TELLING = 0.9  # A cache of numbers that is partly filled has fewer distinct entries than this.
_ENOUGH = 0.75  # distinct entries, to look at no further column


def fingerprint(dataset: Any, first: int | None = None) -> str | None:
    """That of a map-style dataset's rows, or of the `first` of them. None if no table shows."""
    size = length_of(dataset) or 0
    try:
        count = size if first is None else min(first, size)
        taken = min(count, _MOST_ROWS)
        rows = [number * (count - 1) // max(taken - 1, 1) for number in range(taken)]
        return _of(dataset, rows, size, _DEPTH) if rows else None
    except Exception:  # Tables can hold anything, and one that cannot be read must not stop a run.
        return None


def to_save(dataset: Any, before: Rows | None = None) -> Rows:
    """What a state says of the rows.

    It is taken when the loader is built, and stands until the length changes: a dataset may reorder
    itself each epoch, and a new run finds it as it was at first.
    """
    size = length_of(dataset) or 0
    return before if before and before.size == size else Rows(size, fingerprint(dataset) or "")


def differ(state: State, dataset: Any, built: Rows | None, appended: bool) -> bool:
    """Whether a state was saved over other rows than those that `dataset` has, or begins with."""
    saved, size = state.rows, length_of(dataset) or 0
    if saved is None or saved == built or saved.size > size or (saved.size < size and not appended):
        return False
    if saved.size < size and isinstance(order := rebuild_order(state), MixtureOrder):
        # Each source may have grown, so the old rows are the first of each.
        if not isinstance(dataset, ConcatDataset):
            return False
        dataset = copy.copy(dataset)
        dataset.cumulative_sizes = order.starts[1:]
    return fingerprint(dataset, saved.size) not in (saved.fingerprint, None)


def _of(dataset: Any, rows: Sequence[int], size: int | None, depth: int) -> str | None:
    """`size` is None inside a Subset: to ask the dataset for it might open its files."""
    if isinstance(dataset, Subset):
        indices = [int(dataset.indices[row]) for row in rows]
        return _digest(indices, _of(dataset.dataset, indices, None, depth) or None)
    if isinstance(dataset, ConcatDataset):
        return _of_sources(dataset, rows, depth)
    if type(dataset) is range and not dataset.start and dataset.step == 1:
        return COUNTING
    found = list(_holders(dataset, max(rows) + 1, size, depth))
    for holder in found:
        if isinstance(holder, Subset | ConcatDataset):
            return _of(holder, rows, size, depth - 1)
    is_dataset = isinstance(dataset, TensorDataset) or any(table is dataset for table in found)
    if best := _best_column(found, rows, is_dataset):
        return _digest(best, [order for order in _orders(found, rows) if order != best])
    return None


def _of_sources(dataset: ConcatDataset[Any], rows: Sequence[int], depth: int) -> str | None:
    ends = dataset.cumulative_sizes
    rows = sorted(row % ends[-1] for row in rows)
    groups = [(n, list(own)) for n, own in groupby(rows, lambda row: bisect_right(ends, row))]
    prints = []
    for number, own in groups[:: -(-len(groups) // _MOST_SOURCES)]:
        start = ends[number - 1] if number else 0
        own = [row - start for row in own]
        source: Any = dataset.datasets[number]
        prints.append(_of(source, own, len(source), depth))
    return _digest(prints) if any(prints) else None


def _holders(value: Any, least: int, size: int | None, depth: int) -> Iterator[Any]:
    """The tables with an entry for each row, in the order in which they were assigned."""
    nested = isinstance(value, Subset | ConcatDataset)
    count = len(value) if nested else table_length(value)
    if count is not None and (count >= least if size is None else count == size):
        yield value
    elif depth > 0 and not nested and (count is None or type(value) in (list, tuple)):
        for part in possible_holders(value):
            yield from _holders(part, least, size, depth - 1)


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
