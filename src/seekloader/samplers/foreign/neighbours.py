"""Noticing that dealing every n-th sample to a rank undoes batches that a sampler has composed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch

from seekloader.core.dealing import Layout, Step
from seekloader.generators import attributes_of
from seekloader.samplers.foreign.run import Run
from seekloader.samplers.foreign.sampler import ForeignSampler

_ENOUGH, _FEWEST, _MOST = 64, 16, 4096
_MOST_TABLES = 16
_TABLE = (list, tuple, np.ndarray, torch.Tensor)


class Neighbours:
    """Compares, once, the batches of the first steps with those that blocks would have been.

    Rows belong together if they are one row, or if a table of the sampler's or its dataset's says
    so: a label for each row, or the rows of each group. No row is read.
    """

    def __init__(self, sampler: ForeignSampler, rows: int) -> None:
        self._sampler, self._rows = sampler, rows
        self._strided: list[list[Any]] = []
        self._blocks: list[list[Any]] = []
        self._done = sampler.trusted

    def review(self, run: Run, step: Step, layout: Layout) -> str | None:
        """Take note of a step, and return the warning if there is to be one."""
        size, ranks = layout.batch_size, layout.world_size
        if self._done or ranks == 1 or size < 2 or layout.split != "stride":
            return None
        if step.stop - step.start == size * ranks:
            for rank in range(min(ranks, max(_MOST // size, 1))):
                first = step.start + rank * size
                self._strided.append(run.take(range(step.start + rank, step.stop, ranks)))
                self._blocks.append(run.take(range(first, first + size)))
        seen = len(self._blocks) * size
        if seen < (_FEWEST if step.last else _ENOUGH):
            return None
        self._done, strided, blocks = True, self._strided, self._blocks
        rows = [row for batch in strided + blocks for row in batch]
        if not all(isinstance(row, Integral) and 0 <= int(row) < self._rows for row in rows):
            return None
        for group in _groupings(self._sampler, self._rows, sorted({int(row) for row in rows})):
            fewer, more = sorted((_mates(strided, group), _mates(blocks, group)), key=np.sum)
            # Chance does not give every row a mate in one dealing, and far fewer in the other.
            if more.all() and fewer.sum() <= 0.6 * more.sum():
                return (
                    f"{self._sampler.name} composes its batches: which rows stand next to each "
                    f"other depends on their group. The loader deals the rows to {ranks} ranks in "
                    'turn, which gives other batches. Pass split="block" to keep neighbours '
                    'together, or split="stride" if this is what you want.'
                )
        return None


def _mates(batches: list[list[Any]], group: dict[int, Any]) -> Any:
    """For each row, how many others of its group are in its batch."""
    labels = [[group.get(int(row), ("alone", int(row))) for row in batch] for batch in batches]
    counts = [Counter(batch) for batch in labels]
    return np.array(
        [n[each] - 1 for batch, n in zip(labels, counts, strict=True) for each in batch]
    )


def _groupings(sampler: ForeignSampler, size: int, rows: list[int]) -> Iterator[dict[int, Any]]:
    """Ways to tell the group of each of `rows`."""
    yield {}
    held = [value for each in sampler.chain for _, value in attributes_of(each)]
    datasets = [value for value in held if isinstance(value, torch.utils.data.Dataset)]
    held += [value for each in datasets for _, value in attributes_of(each)]
    for table in islice(
        (each for each in held if isinstance(each, (*_TABLE, Mapping))), _MOST_TABLES
    ):
        if isinstance(table, np.ndarray | torch.Tensor) and not table.ndim:
            continue
        first = next(iter(table.values() if isinstance(table, Mapping) else table[:1]), None)
        if _is_label(first) and len(table) == size and not isinstance(table, Mapping):
            labels = [table[row] for row in rows]
            if all(map(_is_label, labels)):
                yield {row: np.asarray(each).item() for row, each in zip(rows, labels, strict=True)}
        elif _is_rows(first):
            groups = table.values() if isinstance(table, Mapping) else table
            yield _group_numbers(groups, set(rows))


def _is_label(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.ndim and value.is_cpu and not value.is_floating_point()
    return isinstance(value, Integral | str)


def _is_rows(value: Any) -> bool:
    flat = isinstance(value, (*_TABLE, range)) and getattr(value, "ndim", 1) == 1
    return flat and len(value) > 0 and _is_label(value[0]) and not isinstance(value[0], str)


def _group_numbers(groups: Any, rows: set[int]) -> dict[int, int]:
    """Empty unless `groups` are lists of rows, with no row in two of them."""
    found: dict[int, int] = {}
    for number, group in enumerate(groups):
        if not _is_rows(group):
            continue
        try:
            members = rows.intersection(group.tolist() if hasattr(group, "tolist") else group)
        except TypeError:
            return {}
        if not members.isdisjoint(found):
            return {}
        found |= dict.fromkeys(members, number)
    return found
