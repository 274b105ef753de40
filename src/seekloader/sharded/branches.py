"""Running the stages of a Hugging Face pipeline over one shard.

The stream's own `shard()` takes time in the number of shards, so a shard's branch is copied here.
The maps of single rows that end a branch wait until a row is about to be handed over, as a
`transform`. So a resume runs them on no past row, lanes that share a shard do not repeat them, and
they may draw random numbers in any way.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from inspect import iscoroutinefunction
from itertools import pairwise
from typing import Any

from datasets import IterableDataset
from datasets.formatting import get_formatter

Branch = tuple[Any, ...]
"""Stages of `datasets`, from the one that reads files to the last."""

_KEPT_ENDINGS = 256
_LEEWAY = 1.1
_OTHER_SHARES = (
    "The stages after interleave_datasets() have made {} rows out of {} of source {}, and {} out "
    "of {} of source {}. `datasets` counts a source's share in the rows that go in, and lanes in "
    "those that come out, so this would be another mixture. For shares of what comes out, filter "
    "or pack each source before it is interleaved; a saved run then goes on. For those of "
    '`datasets`, give the stream itself to the loader, with split="stride".'
)


class Shard(tuple[Any, ...]):
    """To look at, what sets it apart from its neighbours, such as its file and row group."""

    branch: Branch
    arguments: dict[str, Any]
    """For the branch's first stage."""
    first_rows: list[int]
    """The number of its first row, in each stage that asks for indices."""


class _Stage:
    """The least that `datasets` asks of a stage. Its own states are never used here."""

    iter_arrow: Callable[[], Iterator[tuple[Any, Any]]] | None = None
    features, is_typed, num_shards = None, False, 1

    def _init_state_dict(self) -> dict[str, Any]:
        return self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        return {"type": type(self).__name__}  # An empty one would be taken for none.


class Interleaved(_Stage):
    """Stands in a branch for an interleaving, whose types the later stages were built for."""

    ex_iterable: Any

    def __init__(self, whole: Any, source: int, tallies: dict[int, tuple[int, int]]) -> None:
        """Its sources share `tallies`: the rows in and out of the shards that have been read."""
        self.is_typed, self.features = whole.is_typed, whole.features
        self._has_tables, self._source, self._tallies = bool(whole.iter_arrow), source, tallies
        self.weighs = whole.stopping_strategy != "all_exhausted_without_replacement"
        """Whether the shares decide which rows come, and not only their order."""
        self.rows = 0
        """Those that have passed."""

    @staticmethod
    def weighed(branch: Branch) -> Branch:
        """The stages after the first interleaving that `weighs`, with that in front."""
        places = (n for n, one in enumerate(branch) if isinstance(one, Interleaved) and one.weighs)
        return branch[next(places, len(branch)) :]

    @property
    def iter_arrow(self) -> Callable[[], Iterator[tuple[Any, Any]]] | None:  # type: ignore[override]
        return self._iter_arrow if self._has_tables else None

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        return self.state_dict()

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for pair in self.ex_iterable:
            self.rows += 1
            yield pair

    def _iter_arrow(self) -> Iterator[tuple[Any, Any]]:
        for key, table in self.ex_iterable.iter_arrow():
            self.rows += len(table)
            yield key, table

    def check_shares(self, made: int) -> None:
        """At a shard's end. Raise if later stages make more of one source than of another."""
        taken, before = self._tallies.get(self._source, (0, 0))
        self._tallies[self._source] = taken + self.rows, before + made
        known = [(out, rows, source) for source, (rows, out) in [*self._tallies.items()] if rows]

        def bound(tally: tuple[int, int, int], sign: int) -> float:
            """Chance may have had a say in a count."""
            return (tally[0] + sign * 3 * math.sqrt(tally[0] + 1)) / tally[1]

        if len(known) > 1:
            most = max(known, key=lambda tally: bound(tally, -1))
            least = min(known, key=lambda tally: bound(tally, 1))
            if bound(most, -1) > _LEEWAY * bound(least, 1):
                raise ValueError(_OTHER_SHARES.format(*most, *least))


class _OneRow(_Stage):
    row: Any = None

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        yield 0, self.row


class _Unfinished(dict[str, Any]):
    """A row that has yet to pass the `ending` of its `branch`."""

    __slots__ = ("branch", "ending")
    branch: Branch
    ending: int


def is_filter(stage: Any) -> bool:
    return hasattr(stage, "mask_function")


def changes_count(stage: Any) -> bool:
    """Whether it may give another number of rows than it takes."""
    return is_filter(stage) or bool(getattr(stage, "batched", False))


class BranchReader:
    """The `read` of a pipeline's shards. If it `defers`, its transform runs their last maps."""

    def __init__(
        self,
        dataset: Any,
        read: Callable[[Any], Any] | None,
        transform: Callable[[Any], Any] | None,
        defers: bool,
    ) -> None:
        self._dataset, self._read, self._transform, self._defers = dataset, read, transform, defers
        self._endings: dict[int, tuple[Branch, _OneRow, Any]] = {}  # by the branch's id

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_endings": {}}

    def __call__(self, shard: Shard) -> Any:
        rows = self._rows(shard)
        return rows if self._read is None else self._read(rows)

    def transform_for(self, branches: Iterable[Branch]) -> Callable[[Any], Any] | None:
        waits = any(self.ending(branch) < len(branch) for branch in branches)
        return self._finish if waits else self._transform

    def ending(self, branch: Branch) -> int:
        """Where the stages begin that can wait."""
        ending = len(branch)
        for place in range(len(branch) - 1, 0, -1) if self._defers else ():
            stage = branch[place]
            if changes_count(stage) or getattr(stage, "with_indices", False):
                break
            if hasattr(stage, "function"):
                if stage.iter_arrow or iscoroutinefunction(stage.function):
                    break
                ending = place
        return ending

    def _rows(self, shard: Shard) -> Iterator[Any]:
        branch, count = shard.branch, 0
        ending = self.ending(branch)
        last = joined(branch[:ending], shard)[-1]
        if ending == len(branch):
            rows = self._formatted(last := self._prepared(last))
        else:
            last._init_state_dict()
            rows = (_unfinished(row, branch, ending) for _, row in last)
        numbered(stages := _stages(last), shard.first_rows)
        for row in rows:
            count += 1
            yield row
        for stage in stages:
            if isinstance(stage, Interleaved) and stage.weighs:
                stage.check_shares(count)

    def _finish(self, row: Any) -> Any:
        if isinstance(row, _Unfinished):
            if id(row.branch) not in self._endings:
                if len(self._endings) >= _KEPT_ENDINGS:
                    self._endings.clear()
                last = self._prepared(joined((_OneRow(), *row.branch[row.ending :]))[-1])
                for stage in (stages := _stages(last)):
                    stage._state_dict = None  # Each row is a pass of its own.
                self._endings[id(row.branch)] = row.branch, stages[0], last
            _, first, last = self._endings[id(row.branch)]
            first.row = row
            [row] = self._formatted(last)
        return row if self._transform is None else self._transform(row)

    def _prepared(self, last: Any) -> Any:
        """With the stream's features and format. To iterate over a stream would split it again."""
        whole = self._dataset
        arguments = whole.info, whole.split, whole._formatting
        dataset = IterableDataset(last, *arguments, token_per_repo_id=whole._token_per_repo_id)
        return dataset._prepare_ex_iterable_for_iteration()

    def _formatted(self, last: Any) -> Iterator[Any]:
        formatting = self._dataset._formatting
        if formatting and (last.iter_arrow or formatting.is_table):
            formatter = get_formatter(formatting.format_type, features=self._dataset.features)
            return (formatter.format_row(table) for _, table in last.iter_arrow())
        return (row for _, row in last)


def joined(branch: Branch, shard: Shard | None = None) -> Branch:
    """A new row of these stages, which reads that shard."""
    stages = tuple(map(copy, branch))
    if shard is not None:
        stages[0].kwargs = shard.arguments
    for before, stage in pairwise(stages):
        stage.ex_iterable = before
        stage._owned_loops_and_tasks = []  # Shared, an async map's would make it unpicklable.
    return stages


def _stages(last: Any) -> Branch:
    return (*_stages(last.ex_iterable), last) if hasattr(last, "ex_iterable") else (last,)


def numbered(stages: Branch, first_rows: list[int]) -> None:
    """Have the stages that ask for indices count on from the shards before."""
    numbering = (stage for stage in stages if getattr(stage, "with_indices", False))
    for stage, first in zip(numbering, first_rows, strict=False):
        stage._state_dict["previous_state_example_idx"] += first


def _unfinished(row: dict[str, Any], branch: Branch, ending: int) -> _Unfinished:
    waiting = _Unfinished(row)
    waiting.branch, waiting.ending = branch, ending
    return waiting
