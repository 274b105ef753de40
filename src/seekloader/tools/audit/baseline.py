"""The unbroken run, and which of its rows came once, again or never."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, pairwise, zip_longest

from seekloader.tools.audit.facts import Coverage, LoaderFacts
from seekloader.tools.audit.row_ids import RowId
from seekloader.tools.audit.runs import RecordedPass, SingleRankRun, UnbrokenRun, rows_of

StepBatches = list[list[list[RowId]]]
"""For each step, the batch of each rank. A rank that has run out has an empty one."""

ONCE, REPEATED, LOST, BOTH, LEFT_OUT = ".", "+", "x", "#", "-"
_CELLS = 128
_EXAMPLES = 5
LEAST_SHUFFLE = 8  # Fewer rows than this may come in the same order by chance.


@dataclass
class RowCounts:
    """The samples by which an epoch differs from what was expected."""

    repeated: Counter[RowId] = field(default_factory=Counter)
    lost: Counter[RowId] = field(default_factory=Counter)
    padding: Counter[RowId] = field(default_factory=Counter)
    """Repeats that the tail explains."""
    dropped: Counter[RowId] = field(default_factory=Counter)
    """Absent rows that drop_last explains."""

    @property
    def sound(self) -> bool:
        return not (self.repeated or self.lost)


def steps_of(passes: Sequence[RecordedPass], ids: Sequence[dict[RowId, RowId]] = ()) -> StepBatches:
    """Put the ranks' passes side by side, with rows under their common ids."""
    ranks = [
        [[table.get(row, row) for row in batch.rows] for batch in one.batches]
        for one, table in zip(passes, ids or [{}] * len(passes), strict=True)
    ]
    return [list(step) for step in zip_longest(*ranks, fillvalue=[])]


def flatten(steps: StepBatches) -> list[RowId]:
    return [row for step in steps for batch in step for row in batch]


def rows_by_rank(steps: StepBatches) -> list[list[RowId]]:
    return [[row for batch in batches for row in batch] for batches in zip(*steps, strict=True)]


def drop_allowance(facts: LoaderFacts, steps: StepBatches) -> int:
    """The most rows that drop_last may leave out of an epoch that ends in these steps."""
    ranks = len(steps[-1]) if steps else 1
    batch = max((len(batch) for step in steps for batch in step), default=0)
    # Each of a stream's workers drops an incomplete batch of its own.
    batchers = max(facts.workers, 1) if facts.stream else 1
    dropped = ranks * batch * batchers - 1 if facts.drops_batch and batch else 0
    return dropped + (ranks - 1 if facts.drops_samples else 0)


def count_rows(
    steps: StepBatches, expected: Counter[RowId] | None, facts: LoaderFacts, may_drop: int
) -> RowCounts:
    """Hold `steps` against the rows expected. A row that is not among them may come once."""
    seen, wanted = Counter(flatten(steps)), expected or Counter()
    extra = Counter({row: count - max(wanted[row], 1) for row, count in seen.items()})
    extra, absent = +extra, wanted - seen
    none: Counter[RowId] = Counter()
    lost, dropped = (none, absent) if absent.total() <= may_drop else (absent, none)
    # Repeats that stand in for lost rows are no padding, unless they are fewer than the ranks.
    padded = _is_padding(extra, steps, facts, by_batch=facts.pads_batches and not lost)
    repeated, padding = (none, extra) if padded else (extra, none)
    return RowCounts(repeated, lost, padding, dropped)


def _is_padding(
    extra: Counter[RowId], steps: StepBatches, facts: LoaderFacts, by_batch: bool
) -> bool:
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


def examples(rows: Iterable[RowId]) -> list[RowId]:
    return sorted(set(rows), key=_in_row_order)[:_EXAMPLES]


def draw_map(rows: Iterable[RowId], found: RowCounts) -> str:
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


def same_order(first: StepBatches, second: StepBatches) -> bool:
    """Whether two epochs agree, as far as both were read, in more rows than chance explains."""
    length = min(len(first), len(second))
    return first[:length] == second[:length] and len(set(flatten(first[:length]))) >= LEAST_SHUFFLE


def lap_of(rows: list[RowId]) -> int | None:
    """The number of rows, if these go through all of them again and again, each once a lap."""
    size = len(set(rows))
    if len(rows) < size + LEAST_SHUFFLE:
        return None
    laps = (rows[start : start + size] for start in range(0, len(rows), size))
    return size if all(len(set(lap)) == len(lap) for lap in laps) else None


def steps_within(steps: StepBatches, samples: int) -> StepBatches:
    """The first steps, as many as hold no more than `samples`."""
    totals = accumulate(len(flatten([step])) for step in steps)
    return steps[: sum(total <= samples for total in totals)]


def looks_shuffled(steps: StepBatches, dense: bool) -> bool:
    """Whether the first rank's rows jump back and forth by many different distances.

    With `dense`, they must also be a run of numbers: ids may be random in a file's own order.
    """
    rows = [row for step in steps for row in step[0] if isinstance(row, int)]
    jumps = [after - before for before, after in pairwise(rows)]
    if len(rows) < LEAST_SHUFFLE:
        return False
    if dense and max(rows) - min(rows) > 2 * len(flatten(steps)):
        return False
    backwards = sum(jump < 0 for jump in jumps) / len(jumps)
    return 0.2 <= backwards <= 0.8 and len(set(jumps)) > min(len(jumps) // 3, 12)


def _in_row_order(row: RowId) -> tuple[bool, RowId]:
    return isinstance(row, str), row


class Baseline:
    """The unbroken run, held against what its epochs should have had.

    `runs` has one entry for each data rank, and `epochs` their two epochs side by side. Every later
    stage of the check adds to `notes`.
    """

    def __init__(self, runs: list[UnbrokenRun], alone: SingleRankRun | None, keyed: bool) -> None:
        self.notes: list[str] = []
        self.processes = runs
        self.runs, self.facts = self._data_ranks(runs), runs[0].facts
        self.whole = all(one.whole for run in runs for one in run.epochs)
        self.id_scheme = runs[0].id_scheme
        self.alone, self._keyed = alone, keyed
        if self._ranks_stamp_their_rows():
            self.id_scheme = "index"
        tables = [] if self.id_scheme == "index" else [run.ids for run in self.runs]
        self.epochs = [steps_of([run.epochs[n] for run in self.runs], tables) for n in range(2)]
        self.by_index = self.id_scheme == "index" and not keyed
        self.lap: int | None = None
        """How many rows there are, if a pass goes through them again and again."""
        self.lap_rows: set[RowId] = set()
        """The rows that a lap should hold, if that is known."""
        self.coverage = self.facts.coverage or self._coverage_alone()
        self.expected = self._expected() if self.whole else None
        if self.expected is not None:
            ids = alone.ids if alone else {}
            self.expected -= Counter(ids.get(row, row) for row in self.facts.excluded)
        self.row_counts = [self.count_rows(steps) for steps in self.epochs]
        self.shuffled = self.facts.shuffled
        if self.shuffled is None:
            by_id = self.facts.stream or keyed or self.id_scheme == "content"
            order = self.epochs[0]
            if self.lap is not None and alone is not None:
                order = steps_within(steps_of(alone.epochs[:1]), self.lap)
            self.shuffled = looks_shuffled(order, dense=by_id)
        self.replays: bool | None = None
        """Whether a stream that is built again begins as it did. None if that was not tried."""
        self.repeats_order = self.shuffled and same_order(*self.epochs)

    def count_rows(self, steps: StepBatches) -> RowCounts:
        """Hold an epoch against what the sampler promises."""
        if self.lap is not None:
            return self._count_laps(steps, self.lap)
        if self.coverage == "repeats":
            copies = Counter[RowId]() if self._share_one_order() else _copied_draws(steps)
            return RowCounts(copies)
        return count_rows(steps, self.expected, self.facts, drop_allowance(self.facts, steps))

    @property
    def sound(self) -> bool:
        return all(found.sound for found in self.row_counts)

    def map(self) -> str:
        if self.coverage == "repeats":
            return ""
        worst = next((n for n, found in enumerate(self.row_counts) if not found.sound), 0)
        return draw_map(self.expected or flatten(self.epochs[worst]), self.row_counts[worst])

    def _share_one_order(self) -> bool:
        """Whether the ranks together give what one rank does, as when each row stands twice."""
        if self.alone is None or not self.alone.epochs:
            return False
        steps, alone = self.epochs[0], rows_of(self.alone.epochs[0])
        rows = flatten(steps)
        beyond = Counter(rows) - Counter(alone if self.whole else alone[: len(rows)])
        return len(steps) > 1 and beyond.total() < len(flatten(steps[:1]))

    def _count_laps(self, steps: StepBatches, lap: int) -> RowCounts:
        """Ranks and workers with unequal parts end their laps apart, so only what is sure counts.

        No row may come twice in the first half of a lap, and each must come once in three laps.
        """
        early = Counter(flatten(steps_within(steps, lap // 2)))
        repeated, lost = early - Counter(set(early)), Counter[RowId]()
        if len(rows := flatten(steps)) >= 3 * lap:
            lost = Counter(self.lap_rows - set(rows))
        return RowCounts(repeated or _copied_draws(steps), lost)

    def _data_ranks(self, runs: list[UnbrokenRun]) -> list[UnbrokenRun]:
        """One process of each model replica, if several share each replica's data on purpose."""
        by_rank: dict[tuple[int, int] | None, list[UnbrokenRun]] = {}
        for run in runs:
            by_rank.setdefault(run.facts.ranks, []).append(run)
        size = len(by_rank)
        if size in (1, len(runs)) or set(by_rank) != {(rank, size) for rank in range(size)}:
            return runs
        for first, *others in by_rank.values():
            if any(rows_of(other.epochs[0]) != rows_of(first.epochs[0]) for other in others):
                return runs
        self.notes.append(
            f"The {len(runs)} processes form {size} data ranks. Those that share one got the same "
            "rows, and count once."
        )
        return [sharers[0] for sharers in by_rank.values()]

    def _ranks_stamp_their_rows(self) -> bool:
        """Whether rows differ by rank only since they hold a process id or the like."""
        alone, last = self.alone, self.runs[-1]
        if self.id_scheme != "content" or alone is None or alone.facts.rows != last.facts.rows:
            return False
        shared = set(rows_of(last.epochs[0])) & set(rows_of(self.runs[0].epochs[0]))
        foreign = set(last.ids.values()).isdisjoint(alone.ids.values())
        return foreign and 2 * len(shared) < len(set(rows_of(last.epochs[0])))

    def _coverage_alone(self) -> Coverage:
        """What an unknown sampler or stream does on one rank is taken to be what it means to do."""
        alone = self.alone
        if alone is None or not alone.epochs:
            return "all"
        first, second = (rows_of(one) for one in alone.epochs)
        if len(set(first)) < len(first):
            self.lap = lap_of(first)
            if self.lap is not None:
                if self._keyed or self.id_scheme == "index":
                    numbered = not self._keyed and all(type(row) is int for row in first)
                    self.lap_rows = {*first, *(range(self.facts.rows or 0) if numbered else ())}
                how = f"goes through its {self.lap} rows again and again, so it is judged by laps"
            elif alone.epochs[0].whole:
                how = "repeats rows within an epoch, so it is taken to sample with replacement"
            else:
                how = "repeats rows and was not seen to end, so repeats are not counted as faults"
            self.notes.append(f"On one rank too, {self.facts.ordered_by} {how}.")
            return "repeats"
        slack = drop_allowance(alone.facts, steps_of(alone.epochs[:1]))
        if all(one.whole for one in alone.epochs) and len(set(second) - set(first)) > slack:
            self.notes.append(
                f"{self.facts.ordered_by} picks other rows in each epoch on one rank too, so rows "
                "that an epoch leaves out are not counted as missing."
            )
            return "distinct"
        return "subset" if self.facts.is_order else "all"

    def _expected(self) -> Counter[RowId] | None:
        facts, alone = self.facts, self.alone
        if self.coverage in ("distinct", "repeats"):
            return None
        seen = flatten(self.epochs[0])
        numbered = facts.rows is not None and all(type(row) is int for row in seen)
        if self.by_index and self.coverage == "all" and numbered:
            return Counter(range(facts.rows or 0))
        if alone is not None and alone.subset is not None:
            ids = {} if self.by_index else alone.ids
            return Counter(ids.get(row, row) for row in alone.subset)
        if alone is not None and alone.ids and not (self.by_index or facts.is_order):
            return Counter(alone.ids.values())
        if alone is not None and alone.epochs and alone.epochs[0].whole:
            rows = Counter(rows_of(alone.epochs[0]))
            if not rows.keys().isdisjoint(seen):
                return rows
            self.notes.append(
                "`missing` was not checked: no row has the id that it has on one rank. Pass a key "
                "that gives a row the same id in every run."
            )
        return None


def _copied_draws(steps: StepBatches) -> Counter[RowId]:
    """The draws of each rank that has the very same sequence as an earlier one."""
    parts = rows_by_rank(steps)
    copies = {
        later
        for earlier, later in combinations(range(len(parts)), 2)
        if parts[earlier] == parts[later] and _looks_random(parts[later])
    }
    return Counter(row for rank in copies for row in parts[rank])


def _looks_random(draws: list[RowId]) -> bool:
    """Whether independent draws would hardly ever give this sequence twice."""
    commonest = max(Counter(draws).values(), default=0)
    return len(draws) - commonest >= 7
