"""A pass that a framework's hook makes over the train loader. In torch, that never moves it."""

import copy
from collections.abc import Iterator
from typing import Any

from seekloader.loading.loader import DataLoader
from seekloader.loading.options import Options


def pass_of_a_copy(loader: DataLoader[Any], epoch: int) -> Iterator[Any]:
    """A map-style loader's epoch from its start."""
    try:
        feed = copy.deepcopy(loader._feed, {id(loader.dataset): loader.dataset})
    except TypeError as error:
        raise RuntimeError(
            "A second pass over the train loader would move the run's place, and its sampler "
            f"cannot be copied ({error}). Build another loader for this pass."
        ) from error
    feed.seek(epoch, 0)
    return feed.batches(Options.of(loader))
