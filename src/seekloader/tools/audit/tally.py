"""Counting an epoch: which rows came once, again or never, beyond what a tail explains."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import NamedTuple

from seekloader.tools.audit.drive import Pass
from seekloader.tools.audit.facts import Facts
from seekloader.tools.audit.tags import Row

Steps = list[list[list[Row]]]
"""For each step, the batch of each rank. A rank that has run out has an empty one."""

ONCE, REPEATED, LOST, BOTH, LEFT_OUT = ".", "+", "x", "#", "-"
_CELLS = 128
_EXAMPLES = 5
_LEAST_SHUFFLE = 8  # Fewer rows than this may come in the same order by chance.


class Tally(NamedTuple):
    repeated: Counter[Row]
    """Copies beyond those expected."""
    lost: Counter[Row]
    padding: Counter[Row]
    dropped: Counter[Row]

    @property
    def sound(self) -> bool:
        return not (self.repeated or self.lost)


def steps_of(passes: Sequence[Pass], names: Sequence[dict[Row, Row]]) -> Steps:
    """Put the ranks' passes side by side, with rows under their common names."""
    ranks = [
        [[table.get(row, row) for row in batch.rows] for batch in one.batches]
        for one, table in zip(passes, names, strict=True)
    ]
    return [list(step) for step in zip_longest(*ranks, fillvalue=[])]


def flatten(steps: Steps) -> list[Row]:
    return [row for step in steps for batch in step for row in batch]


def drop_allowance(facts: Facts, steps: Steps) -> int:
    """The most rows that drop_last may leave out of an epoch that ends in these steps."""
    ranks = len(steps[-1]) if steps else 1
    batch = max((len(batch) for step in steps for batch in step), default=0)
    # Each of a stream's workers drops an incomplete batch of its own.
    batchers = max(facts.workers, 1) if facts.stream else 1
    dropped = ranks * batch * batchers - 1 if facts.drops_batch and batch else 0
    return dropped + (ranks - 1 if facts.drops_samples else 0)


def tally(steps: Steps, expected: Counter[Row] | None, facts: Facts, may_drop: int) -> Tally:
    """Hold `steps` against the rows expected. A row that is not among them may come once."""
    seen, wanted = Counter(flatten(steps)), expected or Counter()
    extra = Counter({row: count - max(wanted[row], 1) for row, count in seen.items()})
    extra, absent = +extra, wanted - seen
    none: Counter[Row] = Counter()
    lost, dropped = (none, absent) if absent.total() <= may_drop else (absent, none)
    # Repeats that stand in for lost rows are no padding, unless they are fewer than the ranks.
    padded = _is_padding(extra, steps, facts, by_batch=facts.pads_batches and not lost)
    repeated, padding = (none, extra) if padded else (extra, none)
    return Tally(repeated, lost, padding, dropped)


def _is_padding(extra: Counter[Row], steps: Steps, facts: Facts, by_batch: bool) -> bool:
    if not extra:
        return True
    last = steps[-1]
    if extra.total() < len(last) and all(last) and len(set(map(len, last))) == 1:
        return True  # Fewer than one for each rank, and they made the ranks' parts equal.
    rows = Counter(flatten([last]))
    if not by_batch or len(last) == 1 or not all(last) or extra - rows:
        return False
    # Whole batches fill the last step. In an epoch of one step, that needs a known splitter.
    return extra.total() < rows.total() and (len(steps) > 1 or facts.ranks is not None)


def examples(rows: Iterable[Row]) -> list[Row]:
    return sorted(set(rows), key=_in_row_order)[:_EXAMPLES]


def draw_map(rows: Iterable[Row], found: Tally) -> str:
    """One character for each stretch of the dataset, in the order of its rows."""
    ordered = sorted({*rows, *found.repeated}, key=_in_row_order)
    width = -(-len(ordered) // _CELLS) or 1
    cells = []
    for start in range(0, len(ordered), width):
        stretch = ordered[start : start + width]
        repeated, lost, dropped = (
            any(row in counter for row in stretch)
            for counter in (found.repeated, found.lost, found.dropped)
        )
        if repeated or lost:
            cells.append(BOTH if repeated and lost else REPEATED if repeated else LOST)
        else:
            cells.append(LEFT_OUT if dropped else ONCE)
    return "".join(cells)


def same_order(first: Steps, second: Steps) -> bool:
    """Whether two epochs agree, as far as both were read, in more rows than chance explains."""
    length = min(len(first), len(second))
    return first[:length] == second[:length] and len(set(flatten(first[:length]))) >= _LEAST_SHUFFLE


def lap_of(rows: list[Row]) -> int | None:
    """The number of rows, if these go through all of them again and again, each once a lap."""
    size = len(set(rows))
    if len(rows) < size + _LEAST_SHUFFLE:
        return None
    laps = (rows[start : start + size] for start in range(0, len(rows), size))
    return size if all(len(set(lap)) == len(lap) for lap in laps) else None


def steps_within(steps: Steps, samples: int) -> Steps:
    """The first steps, as many as hold no more than `samples`."""
    totals = accumulate(len(flatten([step])) for step in steps)
    return steps[: sum(total <= samples for total in totals)]


def looks_shuffled(steps: Steps, dense: bool) -> bool:
    """Whether the first rank's rows jump back and forth by many different distances.

    With `dense`, they must also be a run of numbers: ids may be random in a file's own order.
    """
    rows = [row for step in steps for row in step[0] if isinstance(row, int)]
    jumps = [after - before for before, after in pairwise(rows)]
    if len(rows) < _LEAST_SHUFFLE:
        return False
    if dense and max(rows) - min(rows) > 2 * len(flatten(steps)):
        return False
    backwards = sum(jump < 0 for jump in jumps) / len(jumps)
    return 0.2 <= backwards <= 0.8 and len(set(jumps)) > min(len(jumps) // 3, 12)


def _in_row_order(row: Row) -> tuple[bool, Row]:
    return isinstance(row, str), row
