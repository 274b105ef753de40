"""Running the stages of a Hugging Face pipeline over one shard.

The stream's own `shard()` takes time in the number of shards, so a shard's branch is copied here.
The maps of single rows that end a branch wait until a row is about to be handed over, as a
`transform`. So a resume runs them on no past row, lanes that share a shard do not repeat them, and
they may draw random numbers in any way.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from inspect import iscoroutinefunction
from itertools import islice
from typing import Any

from datasets import IterableDataset
from datasets.formatting import get_formatter

from seekloader.seeding.rng import Borrowed, Seeder
from seekloader.sources.fingerprints import fingerprint

logger = logging.getLogger("seekloader")

Branch = tuple[Any, ...]
"""Stages of `datasets`, from the one that reads files to the last."""

_LOOK = 64  # rows
_KEPT_ENDINGS = 256
_OTHER_SHARES = (
    "The stages after interleave_datasets() have made %d rows out of %d of shard %r. Lanes count a "
    "source's share in the rows that come out, and `datasets` in those that go in. Filter or pack "
    'each source before it is interleaved, or give the stream to the loader with split="stride".'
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

    def __init__(self, whole: Any, weighs: bool) -> None:
        self.is_typed, self.features = whole.is_typed, whole.features
        self._has_tables = bool(whole.iter_arrow)
        self.weighs = weighs
        """Whether the shares decide which rows come, and not only their order."""
        self.rows = 0
        """Those that have passed."""
        self.most: int | None = None
        """It ends once as many have."""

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
        for pair in islice(self.ex_iterable, self.most):
            self.rows += 1
            yield pair

    def _iter_arrow(self) -> Iterator[tuple[Any, Any]]:
        for key, table in self.ex_iterable.iter_arrow():
            table = table if self.most is None else table.slice(0, self.most - self.rows)
            self.rows += len(table)
            yield key, table
            if self.rows == self.most:
                return


class _OneRow(_Stage):
    row: Any = None

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        yield 0, self.row


class _Unfinished(dict[str, Any]):
    """A row that has yet to pass the `ending` of its `branch`."""

    __slots__ = ("branch", "ending")
    branch: Branch
    ending: int


def changes_count(stage: Any) -> bool:
    """Whether it may give another number of rows than it takes."""
    return hasattr(stage, "mask_function") or bool(getattr(stage, "batched", False))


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
        self._has_warned = False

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
        last = _joined(branch[:ending], shard)
        if ending == len(branch):
            last = self._prepared(last)
            rows = self._formatted(_numbered(last, shard))
        else:
            last._init_state_dict()
            rows = (_unfinished(row, branch, ending) for _, row in _numbered(last, shard))
        for row in rows:
            count += 1
            yield row
        mixed = Interleaved.weighed(_stages(last))
        if mixed and abs(count - mixed[0].rows) * 10 > mixed[0].rows and not self._has_warned:
            self._has_warned = True
            logger.warning(_OTHER_SHARES, count, mixed[0].rows, tuple(shard))

    def _finish(self, row: Any) -> Any:
        if isinstance(row, _Unfinished):
            if id(row.branch) not in self._endings:
                if len(self._endings) >= _KEPT_ENDINGS:
                    self._endings.clear()
                last = self._prepared(_joined((_OneRow(), *row.branch[row.ending :])))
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


# Looks at a few rows, in the loop's process. An error is left for the lane that meets it.


def keeps_shares(shards: Sequence[Shard]) -> bool:
    """Whether the stages after an interleaving give a row for each, as a tokenizer does."""
    for shard in _first_of_each(shards, Interleaved.weighed):
        mixed = Interleaved.weighed(stages := _stages(_joined(shard.branch, shard)))
        mixed[0].most = _LOOK
        with suppress(Exception):
            if len(_look(stages[-1], 2 * _LOOK)) != mixed[0].rows:
                return False
    return True


def filtered_rows(shards: Sequence[Shard]) -> list[int]:
    """Digests of the first rows that filters keep, to show one that goes by the rank."""

    def filtering(branch: Branch) -> Branch:
        places = [n for n, stage in enumerate(branch) if hasattr(stage, "mask_function")]
        return branch[: places[-1] + 1] if places else ()

    digests = []
    for shard in _first_of_each(shards, filtering):
        with suppress(Exception):
            rows = _look(_joined(filtering(shard.branch), shard), 4)
            digests.append(fingerprint(rows, whole=True).discrete)
    return digests


def _first_of_each(shards: Sequence[Shard], part: Callable[[Branch], Branch]) -> list[Shard]:
    """The first shard of each source of files, if that `part` of its branch may change a count."""
    firsts: dict[int, Shard] = {}
    for shard in shards:
        leaf = vars(shard.branch[0])
        generate = leaf.get("generate_tables_fn") or leaf.get("generate_examples_fn")
        mixed = (stage for stage in shard.branch if isinstance(stage, Interleaved))
        source = id(shard.branch[0]) if any(mixed) else id(getattr(generate, "__self__", generate))
        if source not in firsts and any(map(changes_count, part(shard.branch))):
            firsts[source] = shard
    return list(firsts.values())[:_LOOK]


def _look(last: Any, most: int) -> list[Any]:
    with Borrowed():
        Seeder(0, 0, "look").seed(0)
        last._init_state_dict()
        return [row for _, row in islice(last, most)]


def _joined(branch: Branch, shard: Shard | None = None) -> Any:
    """The last of a new row of these stages, which reads that shard."""
    last, *later = map(copy, branch)
    if shard is not None:
        last.kwargs = shard.arguments
    for stage in later:
        stage.ex_iterable, last = last, stage
    return last


def _stages(last: Any) -> Branch:
    return (*_stages(last.ex_iterable), last) if hasattr(last, "ex_iterable") else (last,)


def _numbered(last: Any, shard: Shard) -> Any:
    """Have the stages that ask for indices count on from the shards before."""
    numbering = (stage for stage in _stages(last) if getattr(stage, "with_indices", False))
    for stage, first in zip(numbering, shard.first_rows, strict=True):
        stage._state_dict["previous_state_example_idx"] += first
    return last


def _unfinished(row: dict[str, Any], branch: Branch, ending: int) -> _Unfinished:
    waiting = _Unfinished(row)
    waiting.branch, waiting.ending = branch, ending
    return waiting
