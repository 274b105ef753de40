"""A Hugging Face pipeline as people write it, taken apart into sources and shards.

`datasets` builds a stream as a tree of stages. Its leaves read files, and the way from a leaf to
the root is a *branch*. Stages that shuffle, concatenate or interleave are left out of the branches,
since the lanes do that. The others are applied to each shard: see `branches.py`.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from datasets import Dataset

from seekloader.objects.generators import find_generators
from seekloader.objects.recognise import is_a
from seekloader.orders.keys import derive_key
from seekloader.orders.mixture import as_shares
from seekloader.sharded.branches import (
    Branch,
    BranchReader,
    Interleaved,
    Shard,
    changes_count,
    is_filter,
)
from seekloader.sharded.interleaving import Interleaving, PipelineShards, Stop
from seekloader.sharded.shards import ShardList, name_of
from seekloader.sources.fingerprints import fingerprint

_LEAVES = ("ExamplesIterable", "ArrowExamplesIterable")
_CHAIN = "VerticallyConcatenatedMultiSourcesExamplesIterable"
_MIXES = ("CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable")
_BUFFER, _REBATCHED = "BufferShuffledExamplesIterable", "RebatchedArrowExamplesIterable"
_ROW_BY_ROW = (
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    *(_REBATCHED, "SelectColumnsIterable"),
)
_STOPS = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")
_PRIVATE = ("_formatting", "_token_per_repo_id", "_prepare_ex_iterable_for_iteration")
_MOST_OPENED = 1024  # files whose row groups the loader looks up unasked

_SPLIT = ("split_dataset_by_node()", "Leave it out: the loader splits a ShardedStream.")
_INDICES = (
    "add_column(), or with_indices=True",
    "Rows can be numbered only in tables and local Parquet files, and before any shuffle, filter, "
    "batched map or interleaving. Move it there, or go by a column of the data.",
)
_INSTEAD = {
    "StepExamplesIterable": _SPLIT,
    "TakeExamplesIterable": (
        "take()",
        "Stop the loop after as many steps, or choose fewer files with data_files or shard().",
    ),
    "SkipExamplesIterable": (
        "skip()",
        "Call loader.skip(), or hold rows out with filter(), or files with data_files.",
    ),
    "RepeatExamplesIterable": ("repeat()", "Pass endless=True, or loop over epochs."),
    "HorizontallyConcatenatedMultiSourcesExamplesIterable": (
        "concatenate_datasets(axis=1)",
        "Pass pairs of files as the shards, and join them in read.",
    ),
}


class NotByShards(ValueError):
    """The pipeline would mean something else if it were applied shard by shard."""

    def __init__(self, stage: str, instead: str) -> None:
        super().__init__(
            f"This Hugging Face stream has {stage} in it, which cannot be applied shard by shard. "
            f"{instead} Or give the stream itself to the loader, which then deals out its rows."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError, self.args


class _Sources(NamedTuple):
    """What comes out of a stage."""

    branches: list[list[Branch]]
    """Those of each source."""
    weights: list[float]
    stop: Stop | None = None
    """None unless there are several."""
    is_shuffled: bool = False
    has_phases: bool = False
    """Whether it concatenates streams, and no shuffle comes after that."""


class Pipeline:
    """What a stream's stages say. To make one opens no file.

    Raises:
        NotByShards: If a stage spans shards, or is unknown.
        RuntimeError: If `datasets` lacks a private part.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._buffers: list[int] = []
        self._seeds: set[int] = set()
        self._is_unseeded = self._mixes_by_chance = False
        try:
            for name in _PRIVATE:
                getattr(dataset, name)
            if getattr(dataset._distributed, "world_size", 1) > 1:
                raise NotByShards(*_SPLIT)
            self._sources = self._parse(dataset._ex_iterable, ())
        except AttributeError as error:
            raise RuntimeError(
                "This version of `datasets` builds its streams in a way that seekloader does not "
                f"know ({error}). Upgrade seekloader, or install datasets 4.0 to 5.2."
            ) from error
        self._branches = [branch for source in self._sources.branches for branch in source]

    @property
    def has_plain_order(self) -> bool:
        """Whether its rows come in an order that a program may rely on, as to line up results."""
        return not (self._buffers or self._mixes_by_chance)

    def as_given(
        self,
        read: Callable[[Any], Any] | None,
        transform: Callable[[Any], Any] | None,
        shuffle: bool,
        window: int | None,
    ) -> PipelineShards:
        """For `ShardedStream(dataset, ...)`."""
        # States from when only such pipelines were taken hold their names and their mapped rows.
        is_plain = not self._buffers and self._sources.stop is None
        reader = BranchReader(self._dataset, read, transform, defers=not (is_plain or read))
        return self._take_apart(reader, shuffle, window, finely=True, by_rows=not is_plain)

    def for_loader(self) -> PipelineShards:
        """For a loader that splits the stream, and can deal out its rows if lanes would differ."""
        if self._buffers and self._sources.has_phases:
            raise NotByShards("concatenate_datasets() with no shuffle() after it", "Add one.")
        for branch in self._branches:
            for stage in branch:
                if _makes_batches(stage):
                    raise NotByShards("batch(), or a map of all rows at once", "Leave it out.")
            if any(map(is_filter, Interleaved.weighed(branch))):
                raise NotByShards("filter() after interleave_datasets()", "Filter each source.")
        files = sum(branch[0].num_shards for branch in self._branches)
        reader = BranchReader(self._dataset, None, None, defers=True)
        early = (stage for branch in self._branches for stage in branch[: reader.ending(branch)])
        maps = {id(one.function): (one.function, one.fn_kwargs) for one in early if _is_map(one)}
        if find_generators(list(maps.values())):  # A shard would not give the same rows again.
            raise NotByShards("a map or filter with a generator of its own", "Put it last.")
        found = self._take_apart(reader, False, None, finely=files <= _MOST_OPENED, by_rows=True)
        # The stream's own state finds a place in a single shard sooner.
        if sum(len(source.shards) for source in found.sources) == 1:
            raise NotByShards("only one shard", "Write more files.")
        return found

    def _take_apart(
        self, reader: BranchReader, shuffle: bool, window: int | None, finely: bool, by_rows: bool
    ) -> PipelineShards:
        """`by_rows` says to name a table's shards by some of their rows."""
        seed = derive_key(*sorted(self._seeds)) if self._seeds else None
        held, shuffle = max(self._buffers, default=None), shuffle or bool(self._buffers)
        transform, parts = reader.transform_for(self._branches), []
        for branches in self._sources.branches:
            shards = [shard for branch in branches for shard in _shards(branch, finely, by_rows)]
            if not shards:
                raise NotByShards("a source with no shards", "Leave that out.")
            if self._buffers:
                self._undo_shuffle(shards)
            _number_rows(shards)
            parts.append(ShardList(tuple(shards), reader, transform, shuffle, window, seed, held))
        stop, shares = self._sources.stop, as_shares(self._sources.weights)
        return PipelineShards(
            parts, None if stop is None else Interleaving(shares, stop, seed or 0)
        )

    def _undo_shuffle(self, shards: list[Shard]) -> None:
        """`shuffle()` may have reordered them, and with no seed does so otherwise on each rank."""
        names = {id(shard): name_of(shard, whole=True) for shard in shards}
        shards.sort(key=lambda shard: names[id(shard)])
        if self._is_unseeded and len(set(names.values())) < len(shards):
            raise NotByShards(
                "a shuffle() with no seed, of shards that cannot be told apart,",
                "Pass seed= to it.",
            )

    # Reading the stages.

    def _parse(self, stage: Any, later: Branch) -> _Sources:
        kind = type(stage).__name__
        if kind in _LEAVES:
            return _Sources([[(stage, *later)]], [1.0])
        if kind == _CHAIN:
            return _concatenated([self._parse(part, later) for part in stage.ex_iterables])
        if kind in _MIXES:
            return self._interleaved(stage, later)
        if kind == "InterleavedShardsExamplesIterable":  # It is part of a shuffle.
            return self._parse(stage.ex_iterable, later)
        if kind == _BUFFER:
            self._buffers.append(stage.buffer_size)
            self._is_unseeded |= not self._note_seed(stage)
            return self._parse(stage.ex_iterable, later)._replace(
                is_shuffled=True, has_phases=False
            )
        if kind not in _ROW_BY_ROW:
            unknown = (f"a stage of the kind {kind}", "Leave it out, and do its work in read.")
            raise NotByShards(*_INSTEAD.get(kind, unknown))
        if getattr(stage, "is_batch_accumulate_arrow_table_function", False):
            raise NotByShards("batch(by_column=...)", "Group the rows of a shard in read.")
        if getattr(stage, "drop_last_batch", False):
            raise NotByShards(
                "drop_last_batch=True",
                "It would drop the last rows of every shard. Leave it out, and filter() short "
                "batches out if they must go.",
            )
        sources = self._parse(stage.ex_iterable, (stage, *later))
        if getattr(stage, "with_indices", False) and (sources.stop or sources.is_shuffled):
            raise NotByShards(*_INDICES)
        return sources

    def _interleaved(self, stage: Any, later: Branch) -> _Sources:
        parts, stop = stage.ex_iterables, stage.stopping_strategy
        weights = getattr(stage, "probabilities", None)
        weights = [1 / len(parts) for _ in parts] if weights is None else list(map(float, weights))
        if stop not in _STOPS or len(weights) != len(parts) or min(weights, default=-1) < 0:
            raise NotByShards(
                f"interleave_datasets() with stopping_strategy={stop!r} and shares of {weights}",
                "Give each source a probability, and leave stopping_strategy out.",
            )
        if 0 in weights and stop != "first_exhausted":
            raise NotByShards("a source that is never drawn", "Leave that out, or it never ends.")
        if hasattr(stage, "generator"):
            self._mixes_by_chance |= not self._note_seed(stage)
        # `datasets` takes tables apart row by row to interleave them, which is slow.
        parts = [p.ex_iterable if type(p).__name__ == _REBATCHED else p for p in parts]
        tallies: dict[int, tuple[int, int]] = {}
        found = [
            (self._parse(part, (Interleaved(stage, number, tallies), *later)), weights[number])
            for number, part in enumerate(parts)
            if weights[number]
        ]
        if len(found) == 1:
            return found[0][0]
        if any(inner.stop not in (None, stop) for inner, _ in found):
            raise NotByShards(
                "an interleave_datasets() inside one with another stopping_strategy",
                "Interleave all sources at once.",
            )
        branches = [source for inner, _ in found for source in inner.branches]
        shares = [weight * own for inner, weight in found for own in inner.weights]
        return _Sources(branches, shares, stop, has_phases=any(one.has_phases for one, _ in found))

    def _note_seed(self, stage: Any) -> bool:
        """Returns whether it was given one. NumPy makes up 128 bits for a generator that is not."""
        entropy = getattr(stage.generator.bit_generator._seed_seq, "entropy", None)
        if not isinstance(entropy, int | np.integer) or int(entropy) >= 2**64:
            return False
        self._seeds.add(int(entropy))
        return True


def _concatenated(parts: list[_Sources]) -> _Sources:
    if len(parts) == 1:
        return parts[0]
    if any(part.stop for part in parts):
        raise NotByShards(
            "interleave_datasets() inside concatenate_datasets()", "Concatenate first."
        )
    branches = [branch for part in parts for branch in part.branches[0]]
    return _Sources([branches], [1.0], None, any(part.is_shuffled for part in parts), True)


def _is_map(stage: Any) -> bool:
    return hasattr(stage, "function")


def _makes_batches(stage: Any) -> bool:
    """Whether each shard would end with a short one, or be all of one."""
    name = getattr(getattr(stage, "function", None), "__name__", "")
    takes_all = getattr(stage, "batched", False) and (stage.batch_size or 0) <= 0
    return takes_all or name.lstrip("_") in ("batch_fn", "batch_arrow_table")


# The shards of a branch.


def _shards(branch: Branch, finely: bool, by_rows: bool) -> Iterator[Shard]:
    finer = getattr(branch[0], "generate_more_kwargs_fn", None) if finely else None
    for whole in _one_by_one(branch[0].kwargs):
        try:
            parts = [whole] if finer is None else list(finer(**whole))
        except ValueError:  # A damaged file stays whole, and fails when its turn comes.
            parts = [whole]
        for arguments in (single for part in parts for single in _one_by_one(part)):
            values = [value[0] for value in arguments.values() if isinstance(value, list)]
            shard = Shard(_label(list(map(_by_rows, values)) if by_rows else values))
            shard.branch, shard.arguments = branch, arguments
            yield shard


def _one_by_one(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """In `datasets`, the arguments that are lists have one entry for each shard."""
    lists = [key for key, value in arguments.items() if isinstance(value, list)]
    if not lists:
        yield arguments
    for values in zip(*(arguments[key] for key in lists), strict=True):
        yield arguments | {key: [value] for key, value in zip(lists, values, strict=True)}


def _label(values: list[Any]) -> list[Any]:
    """A file is among the arguments in several forms. One will do, with the numbers beside it."""
    # In datasets 4.0, a file may come only as an iterable that was built from its path.
    forms = [*values, *(value.args[0] for value in values if is_a(value, "FilesIterable"))]
    path = next((value for value in forms if isinstance(value, str)), None)
    if path is None:
        return values
    outermost_first = "::".join(reversed(path.split("::")))  # as in gzip://rows::folder/rows.gz
    return [outermost_first, *(value for value in values if isinstance(value, int | tuple))]


def _by_rows(value: Any) -> Any:
    if not isinstance(value, Dataset):
        return value
    table, size = value.with_format("arrow"), len(value)
    ends = [table[at : at + 1].to_pylist() for at in (0, size // 2, size - 1) if size]
    return f"{size} rows of a table ({fingerprint(ends, whole=True).discrete:08x})"


def _number_rows(shards: Iterable[Shard]) -> None:
    """Tell each shard the number of its first row, in each stage that asks for indices."""
    counted: dict[tuple[int, int], int] = {}
    sizes: dict[str, list[int]] = {}
    for shard in shards:
        branch, shard.first_rows = shard.branch, []
        for place, stage in enumerate(branch):
            if getattr(stage, "with_indices", False):
                if any(map(changes_count, branch[:place])):
                    raise NotByShards(*_INDICES)
                key = id(stage), len(branch) - place
                shard.first_rows.append(first := counted.get(key, 0))
                counted[key] = first + _size(shard, sizes)


def _size(shard: Shard, sizes: dict[str, list[int]]) -> int:
    """Its rows, which must be known without reading them. `sizes` keeps those of row groups."""
    tables = shard.arguments.get("shards")
    if isinstance(tables, list) and isinstance(tables[0], Dataset):
        return len(tables[0])
    builder = getattr(getattr(shard.branch[0], "generate_tables_fn", None), "__self__", None)
    if not is_a(builder, "Parquet") or builder.config.filters is not None:  # type: ignore[union-attr]
        raise NotByShards(*_INDICES)
    path, *row_groups = shard
    if not (isinstance(path, str) and os.path.isfile(path)):
        raise NotByShards(*_INDICES)
    if path not in sizes:
        footer = pq.read_metadata(path)
        sizes[path] = [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
    return sum(sizes[path][n] for n in row_groups[0]) if row_groups else sum(sizes[path])
