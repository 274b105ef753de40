"""How far the lanes of a mixture that ends have been taken, until the first of them ends.

Each source has a *group* of lanes, and the lanes of all groups with one remainder make a *column*.
The columns take turns, as the lanes of another stream do, and a turn takes from its column's lanes
of the source that is due. So a column's counts follow from its own turns, and a rank need count
only in its own columns.
"""

import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from seekloader.orders.keys import Indices

_ROWS, _KEPT = 1024, 4  # a column's turns that are looked up at once, and how many times that
_BATCH, _FEW = 2**16, 64  # turns, and lanes
_LOCK = threading.RLock()  # A state may be finished in another thread.


class _Stretch(NamedTuple):
    """`_ROWS` turns of one column."""

    sources: list[int]
    before: list[int]
    """By source, its turns in the column before these."""
    rows: list[list[int]]
    """By source, the places of its turns among these."""


class Columns:
    """Any total can be asked about, in a time that grows with its distance from the last.

    Args:
        due: Gives the source of each turn.
    """

    def __init__(self, groups: Sequence[int], due: Callable[[Indices], Indices]) -> None:
        self.count, self._due = math.gcd(*groups), due
        self._starts = [0, *accumulate(groups)]
        self._widths = [size // self.count for size in groups]
        self._group = np.repeat(np.arange(len(groups)), groups)  # by lane
        # Each column's turns by source, as of so many of its turns.
        self._table = np.zeros((self.count, len(groups)), np.int64)
        self._rows = np.zeros(self.count, np.int64)
        self._stretches: dict[int, dict[int, _Stretch]] = {}

    def taken(self, total: int, lane: int) -> int:
        source, column = int(self._group[lane]), lane % self.count
        number, place = divmod(rows := self._rows_below(total, column), _ROWS)
        with _LOCK:
            if rows == self._rows[column]:
                turns = int(self._table[column, source])
            else:
                stretch = self._stretch(column, number)
                turns = stretch.before[source] + bisect_left(stretch.rows[source], place)
        return (turns - (lane - self._starts[source]) // self.count - 1) // self._widths[source] + 1

    def counts(self, total: int, lanes: Indices) -> Indices:
        """`taken` for many lanes."""
        if len(lanes) <= _FEW:
            return np.array([self.taken(total, lane) for lane in lanes.tolist()], np.int64)
        sources, columns = self._group[lanes], lanes % self.count
        with _LOCK:
            distinct = np.unique(columns)
            self._move(distinct, (total - distinct - 1) // self.count + 1)
            turns = self._table[columns, sources]
        places = (lanes - np.array(self._starts)[sources]) // self.count
        counts: Indices = (turns - places - 1) // np.array(self._widths)[sources] + 1
        return counts

    def lane_turn(self, turn: int) -> int:
        """The sample that a turn takes, as `index * lanes + lane`."""
        row, column = divmod(turn, self.count)
        stretch = self._stretch(column, row // _ROWS)
        source = stretch.sources[row % _ROWS]
        earlier = stretch.before[source] + bisect_left(stretch.rows[source], row % _ROWS)
        index, place = divmod(earlier, self._widths[source])
        return index * self._starts[-1] + self._starts[source] + place * self.count + column

    def turn_of(self, lane: int, index: int, start: int, horizon: int) -> int:
        """The turn that takes a lane's sample, but no less than `start` or more than `horizon`."""
        source, column = int(self._group[lane]), lane % self.count
        earlier = index * self._widths[source] + (lane - self._starts[source]) // self.count
        first, last = (self._rows_below(turn, column) // _ROWS for turn in (start, horizon))
        for number in range(first, last + 1):
            stretch = self._stretch(column, number)
            if (place := earlier - stretch.before[source]) < 0:
                return start
            if place < len(stretch.rows[source]):
                turn = (number * _ROWS + stretch.rows[source][place]) * self.count + column
                return min(max(turn, start), horizon)
        return horizon

    def learn(self, total: int, taken: Mapping[int, int]) -> bool:
        """Spare the counting up to `total` in whole columns. False if the counts do not add up."""
        table: dict[int, list[int]] = {}
        for lane, count in taken.items():
            table.setdefault(lane % self.count, [0] * len(self._widths))[self._group[lane]] += count
        if any(sum(row) != self._rows_below(total, column) for column, row in table.items()):
            return False
        with _LOCK:
            for column, row in table.items():
                self._table[column], self._rows[column] = row, sum(row)
        return True

    def _rows_below(self, total: int, column: int) -> int:
        return (total - column - 1) // self.count + 1

    def _stretch(self, column: int, number: int) -> _Stretch:
        with _LOCK:
            kept = self._stretches.setdefault(column, {})
            if number not in kept:
                sources = self._due((np.arange(_ROWS) + number * _ROWS) * self.count + column)
                rows = [np.flatnonzero(sources == n).tolist() for n in range(len(self._widths))]
                if self._rows[column] != number * _ROWS:
                    self._move(np.array([column]), np.array([number * _ROWS]))
                kept[number] = _Stretch(sources.tolist(), self._table[column].tolist(), rows)
                self._table[column] += list(map(len, rows))
                self._rows[column] += _ROWS
                if len(kept) > _KEPT:
                    del kept[max(kept, key=lambda other: abs(other - number))]
            return kept[number]

    def _move(self, columns: Indices, rows: Indices) -> None:
        """Count forward or back, to so many turns of each column."""
        ways = rows - self._rows[columns]
        stops, change = np.abs(ways).cumsum(), np.zeros(self._table[columns].size, np.int64)
        ends = np.maximum(rows, self._rows[columns]) - stops
        for first in range(0, int(stops[-1]), _BATCH):
            places = np.arange(first, min(first + _BATCH, int(stops[-1])))
            which = stops.searchsorted(places, "right")
            sources = self._due((places + ends[which]) * self.count + columns[which])
            change += np.bincount(which * len(self._widths) + sources, minlength=len(change))
        self._table[columns] += change.reshape(len(columns), -1) * np.sign(ways)[:, None]
        self._rows[columns] = rows
