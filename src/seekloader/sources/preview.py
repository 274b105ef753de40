"""A pass that moves nothing: it is made by a copy of the loader's source."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from seekloader.objects.generators import find_generators, get_state, global_generators, set_state
from seekloader.orders.queue import NO_BACKLOG
from seekloader.sources.iterator import Batches, PassHook
from seekloader.sources.source import Seek, Source
from seekloader.workers.options import Options


def copy_source(source: Source, options: Options, dataset: Any = None) -> tuple[Source, Options]:
    """A source that reads as this one does, but tells nobody and talks to no other rank.

    `dataset` is the copy for it to read, if the source is not to choose.
    """
    source.run.binding.seed  # noqa: B018  (A drawn seed is agreed on once, and not by the copy.)
    try:
        memo = {id(options.collate_fn): options.collate_fn, **source.shared_with_copy(options)}
        memo |= {
            id(source.run.dataset_epochs): source.run.dataset_epochs.twin(),
            **global_generators(),
        }
        if dataset is not None:
            memo[id(options.dataset)] = dataset
        twin, dataset = copy.deepcopy((source, options.dataset), memo)
    except Exception as error:
        raise RuntimeError(
            "A second pass over this loader would move the run's place, and its sampler or stream "
            f"cannot be copied ({error}). Build another loader for this pass."
        ) from error
    twin.run.is_copy = twin.run.ledger.notices.silent = True
    twin.run.ledger.configure(auto_commit=True, check_saver=None)
    return twin, replace(options, dataset=dataset)


def side_pass(
    source: Source, options: Options, epoch: int, hook: PassHook | None = None
) -> Iterator[Any]:
    """This rank's batches of an epoch, from its start."""
    twin, options = copy_source(source, options)
    twin.move(Seek(epoch, 0))
    twin.run.ledger.jump(epoch, 0, NO_BACKLOG)
    batches = Batches(twin, options, hook)
    owned = {} if options.num_workers else find_generators((options.dataset, options.collate_fn))
    return _Aside(batches, list(owned.values())) if owned else batches


class _Aside(Iterator[Any]):
    """Batches that leave the generators of a dataset's transforms where the run has them."""

    def __init__(self, batches: Batches, generators: list[Any]) -> None:
        self._batches, self._generators = batches, generators
        self._states = [*map(get_state, generators)]

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        self._swap()
        try:
            return next(self._batches)
        finally:
            self._swap()

    def _swap(self) -> None:
        states, self._states = self._states, [*map(get_state, self._generators)]
        for generator, state in zip(self._generators, states, strict=True):
            set_state(generator, state)
