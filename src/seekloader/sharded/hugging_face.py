"""A Hugging Face stream, taken apart into shards for `ShardedStream`.

Nothing here is for users to call. `datasets` builds a stream as a tree of stages, and its own
`shard()` takes time in the number of shards, so a shard's branch of that tree is copied here.
"""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any

from datasets import IterableDataset
from datasets.formatting import get_formatter

from seekloader.objects.recognise import is_a

_LEAVES = ("ExamplesIterable", "ArrowExamplesIterable")
_CHAIN = "VerticallyConcatenatedMultiSourcesExamplesIterable"
_ROW_BY_ROW = (
    *("MappedExamplesIterable", "FilteredExamplesIterable", "FormattedExamplesIterable"),
    *("RebatchedArrowExamplesIterable", "SelectColumnsIterable"),
)
_SHUFFLE = ("shuffle()", "Leave it out: ShardedStream shuffles the shards, and each window of one.")
_MIX = ("interleave_datasets()", "Write ShardedStream.mix([ShardedStream(a), ...], weights).")
_SPLIT = ("split_dataset_by_node()", "Leave it out: the loader splits a ShardedStream.")
_INSTEAD = {
    "BufferShuffledExamplesIterable": _SHUFFLE,
    "InterleavedShardsExamplesIterable": _SHUFFLE,
    "CyclingMultiSourcesExamplesIterable": _MIX,
    "RandomlyCyclingMultiSourcesExamplesIterable": _MIX,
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


class _Shard(tuple[Any, ...]):
    """To look at, what sets it apart from its neighbours, such as its file and row group."""

    stages: tuple[Any, ...]
    """From the first, which reads files, to the last."""
    arguments: dict[str, Any]


def split(
    dataset: Any, read: Callable[[Any], Iterable[Any]] | None
) -> tuple[list[_Shard], Callable[[_Shard], Iterable[Any]]]:
    """The stream's shards, and the function that reads one."""
    if getattr(dataset._distributed, "world_size", 1) > 1:
        raise _refusal(*_SPLIT)
    branches = list(_branches(dataset._ex_iterable, ()))  # Refuse before any file is opened.
    return [shard for stages in branches for shard in _shards(stages)], _Rows(dataset, read)


def _branches(stage: Any, later: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    kind = type(stage).__name__
    if kind in _LEAVES:
        yield stage, *later
    elif kind == _CHAIN:
        for part in stage.ex_iterables:
            yield from _branches(part, later)
    elif kind not in _ROW_BY_ROW:
        unknown = (f"a stage of the kind {kind}", "Leave it out, and do its work in read.")
        raise _refusal(*_INSTEAD.get(kind, unknown))
    elif getattr(stage, "with_indices", False):
        raise _refusal(
            "add_column(), or with_indices=True",
            "Its rows would be numbered from 0 in each shard. Go by a column of the data.",
        )
    elif getattr(stage, "drop_last_batch", False):
        raise _refusal(
            "drop_last_batch=True",
            "It would drop the last rows of every shard. Leave it out, and filter() short batches "
            "out if they must go.",
        )
    else:
        yield from _branches(stage.ex_iterable, (stage, *later))


def _refusal(stage: str, instead: str) -> ValueError:
    return ValueError(
        f"This Hugging Face stream has {stage} in it, which cannot be applied shard by shard. "
        f"{instead}"
    )


def _shards(stages: tuple[Any, ...]) -> Iterator[_Shard]:
    finer = getattr(stages[0], "generate_more_kwargs_fn", None)
    for whole in _one_by_one(stages[0].kwargs):
        try:
            parts = [whole] if finer is None else list(finer(**whole))
        except ValueError:  # A damaged file stays whole, and fails when its turn comes.
            parts = [whole]
        for arguments in (single for part in parts for single in _one_by_one(part)):
            shard = _Shard(_label([v[0] for v in arguments.values() if isinstance(v, list)]))
            shard.stages, shard.arguments = stages, arguments
            yield shard


def _label(values: list[Any]) -> list[Any]:
    """A file is among the arguments in several forms. One will do, with the numbers beside it."""
    # In datasets 4.0, a file may come only as an iterable that was built from its path.
    forms = [*values, *(value.args[0] for value in values if is_a(value, "FilesIterable"))]
    path = next((value for value in forms if isinstance(value, str)), None)
    if path is None:
        return values
    outermost_first = "::".join(reversed(path.split("::")))  # as in gzip://rows::folder/rows.gz
    return [outermost_first, *(value for value in values if isinstance(value, int | tuple))]


def _one_by_one(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """In `datasets`, the arguments that are lists have one entry for each shard."""
    lists = [key for key, value in arguments.items() if isinstance(value, list)]
    if not lists:
        yield arguments
    for values in zip(*(arguments[key] for key in lists), strict=True):
        yield arguments | {key: [value] for key, value in zip(lists, values, strict=True)}


class _Rows:
    def __init__(self, dataset: Any, read: Callable[[Any], Iterable[Any]] | None) -> None:
        self._dataset, self._read = dataset, read

    def __call__(self, shard: _Shard) -> Iterable[Any]:
        rows = self._rows(shard)
        return rows if self._read is None else self._read(rows)

    def _rows(self, shard: _Shard) -> Iterator[Any]:
        whole, (stage, *later) = self._dataset, map(copy, shard.stages)
        stage.kwargs = shard.arguments
        for outer in later:
            outer.ex_iterable, stage = stage, outer
        formatting = whole._formatting
        dataset = IterableDataset(
            stage, whole.info, whole.split, formatting, token_per_repo_id=whole._token_per_repo_id
        )
        # In a worker, iterating over the dataset would split it once more, among the workers.
        stage = dataset._prepare_ex_iterable_for_iteration()
        if formatting and (stage.iter_arrow or formatting.is_table):
            formatter = get_formatter(formatting.format_type, features=dataset.features)
            yield from (formatter.format_row(table) for _, table in stage.iter_arrow())
        else:
            yield from (row for _, row in stage)
