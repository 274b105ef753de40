"""A pass that moves nothing: it is made by a copy of the loader's source."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from seekloader.loading.iterator import Batches, PassHook
from seekloader.loading.options import Options
from seekloader.loading.sources.source import Source


def twin_of(source: Source, options: Options) -> tuple[Source, Options]:
    """A source that reads as this one does, but tells nobody and talks to no other rank."""
    source.binding.seed  # noqa: B018  (A drawn seed is agreed on once, and not by the copy.)
    try:
        memo = {id(options.collate_fn): options.collate_fn, **source.shared_with_twin(options)}
        twin, dataset = copy.deepcopy((source, options.dataset), memo)
    except Exception as error:
        raise RuntimeError(
            "A second pass over this loader would move the run's place, and its sampler or stream "
            f"cannot be copied ({error}). Build another loader for this pass."
        ) from error
    twin.is_twin, twin.ledger.commits, twin.ledger.notices.silent = True, None, True
    return twin, replace(options, dataset=dataset)


def side_pass(
    source: Source, options: Options, epoch: int, hook: PassHook | None = None
) -> Iterator[Any]:
    """This rank's batches of an epoch, from its start."""
    twin, options = twin_of(source, options)
    twin.seek(epoch, 0)
    return Batches(twin, options, hook)
