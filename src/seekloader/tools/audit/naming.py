"""Names for the rows of a map-style dataset that differs by rank, where indices do not compare."""

import random
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Subset

from seekloader.objects.sized import length_of
from seekloader.tools.audit.tags import NEEDS_KEY, Row, digest, name_of

Naming = Literal["index", "subset", "content"]
"""A row is known by its index, by its index under the Subsets, or by what it holds."""

_PROBES = 8


def name_row(dataset: Any, index: int, naming: Naming) -> Row:
    base, index = _under_subsets(dataset, index)
    return index if naming == "subset" else _content(base, index)


def choose_naming(dataset: Any) -> Naming:
    """Collective: indices will do unless the dataset itself differs by rank."""
    base, _ = _under_subsets(dataset, None)
    size, picks = length_of(base), []
    outer = dataset
    while isinstance(outer, Subset):
        picks.append(digest(np.asarray(outer.indices)))
        outer = outer.dataset
    probes: list[Row] | None
    try:
        indices = sorted({(size or 0) * part // _PROBES for part in range(_PROBES)})
        probes, again = ([_content(base, index) for index in indices] for _ in range(2))
        probes = probes if probes == again else None
    except Exception:  # Its keys are not integers, or it is empty.
        probes = None
    sizes, all_picks, all_probes = zip(*of_all_ranks((size, picks, probes)), strict=True)
    if None in all_probes and len(set(sizes)) > 1:
        raise ValueError(
            f"The dataset differs by rank, and a row is not the same twice running. {NEEDS_KEY}"
        )
    if len(set(sizes)) > 1 or (None not in all_probes and any(p != probes for p in all_probes)):
        return "content"
    return "subset" if any(other != picks for other in all_picks) else "index"


def _under_subsets(dataset: Any, index: Any) -> tuple[Any, Any]:
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, None if index is None else int(dataset.indices[index])
    return dataset, index


def _content(dataset: Any, index: int) -> Row:
    seed_all(0)  # Augmentation must not make one row look like two.
    sample = read_sample(dataset, index)
    if isinstance(sample, int | str) or getattr(sample, "shape", None) == ():
        return name_of(sample)
    return f"#{digest(sample).hex()}"


def read_sample(dataset: Any, index: int) -> Any:
    try:
        return dataset[index]
    except NotImplementedError:
        return dataset.__getitems__([index])[0]


def of_all_ranks(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
