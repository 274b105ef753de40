"""A pass that moves nothing: it is made by a copy of the loader's source."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from seekloader.objects.copies import as_is, copy_for_look, replaced, shallow
from seekloader.objects.generators import exchange_states, find_generators, get_state
from seekloader.orders.dealing import NO_BACKLOG
from seekloader.sources.iterator import Batches, PassHook
from seekloader.sources.source import Seek, Source
from seekloader.workers.options import Options


def copy_source(
    source: Source, options: Options, shallow_dataset: bool = False
) -> tuple[Source, Options]:
    """A source that reads as this one does, but tells nobody and talks to no other rank.

    With `shallow_dataset`, it reads a shallow copy of the dataset, whatever the source says.
    """
    source.run.binding.seed  # noqa: B018  (A drawn seed is agreed on once, and not by the copy.)
    epochs = source.run.dataset_epochs
    try:
        stand_ins = as_is(options.collate_fn, options.transform) | source.shared_with_copy(options)
        stand_ins |= replaced(epochs, epochs.for_copy())
        if shallow_dataset:
            stand_ins |= shallow(options.dataset)
        copied, dataset = copy_for_look((source, options.dataset), stand_ins)
    except Exception as error:
        raise RuntimeError(
            "A second pass over this loader would move the run's place, and its sampler or stream "
            f"cannot be copied ({error}). Build another loader for this pass."
        ) from error
    copied.run.is_copy = copied.run.ledger.notices.silent = True
    copied.run.ledger.configure(auto_commit=True, check_saver=None)
    return copied, replace(options, dataset=dataset)


def side_pass(
    source: Source, options: Options, epoch: int, hook: PassHook | None = None
) -> Iterator[Any]:
    """This rank's batches of an epoch, from its start."""
    copied, options = copy_source(source, options)
    copied.move(Seek(epoch, 0))
    copied.run.ledger.jump(epoch, 0, NO_BACKLOG)
    batches = Batches(copied, options, hook)
    users = options.dataset, options.collate_fn, options.transform
    owned = {} if options.num_workers else find_generators(users)
    return _SideBatches(batches, list(owned.values())) if owned else batches


class _SideBatches(Iterator[Any]):
    """Batches that leave the generators of a dataset's transforms where the run has them."""

    def __init__(self, batches: Batches, generators: list[Any]) -> None:
        self._batches = batches
        self._states = [(generator, get_state(generator)) for generator in generators]

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        of_the_run = exchange_states(self._states)
        try:
            return next(self._batches)
        finally:
            self._states = exchange_states(of_the_run)
