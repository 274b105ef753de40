"""Changing the batch size of a running loader.

Torch's `BatchSampler` is never run, but people assign to its `batch_size`. So that attribute holds
the size that is asked for, and the run follows it before it plans or counts.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from seekloader.errors import whole_number
from seekloader.sources.run import Run
from seekloader.sources.source import Resize, Source


def resize(source: Source, batch_size: int | None) -> None:
    """Have the next batch be of this size, or raise and change nothing."""
    run = source.run
    if run.batch_sampler is None or run.settings.batch_size is None:
        raise ValueError(
            "This loader has no batch_size to change: its batch_sampler makes the batches, or it "
            "was built with batch_size=None. Change what makes the batches, or build a new loader."
        )
    try:
        if batch_size is None:
            raise ValueError("batch_size cannot be changed to None. Build a new loader.")
        size = whole_number("batch_size", batch_size, 1)
        if size != run.settings.batch_size:
            _need_frameworks_consent(run)
            run.rank_batch_size(size)
            source.move(Resize(size))
            run.ledger.replan()
    except Exception:
        run.batch_sampler.batch_size = run.settings.batch_size
        raise
    set_batch_size(run, size)
    run.resized_at = run.ledger.progress.cursor.step


def _need_frameworks_consent(run: Run) -> None:
    progress, allowed = run.ledger.progress, run.settings.resizes
    if allowed == "never" or (allowed != "always" and progress.open and progress.place.position):
        what = "run" if allowed == "never" else "epoch"
        fix = "Save" if allowed == "never" else "Do it between epochs, or save"
        raise RuntimeError(
            f"batch_size cannot be changed now: the framework has counted this {what}'s steps at "
            f"{run.settings.batch_size}, so rows could be lost. {fix} a checkpoint and resume it "
            "with the new size."
        )


def follow_batch_sampler(source: Source) -> None:
    batch_sampler = source.run.batch_sampler
    if batch_sampler is not None and batch_sampler.batch_size != source.run.settings.batch_size:
        resize(source, batch_sampler.batch_size)


def set_batch_size(run: Run, size: int) -> None:
    """For a size that the source has agreed to, or that holds from a load on."""
    run.settings.batch_size = size
    if run.batch_sampler is not None:
        run.batch_sampler.batch_size = size


def rebuild_with(run: Run, size: int) -> None:
    """As if the loader had been built with this size, which a state therefore does not carry."""
    set_batch_size(run, size)
    run.built_batch_size = size


def saved_sizes(run: Run) -> tuple[int, int] | None:
    """The size that the loader was built with and the one asked for since, if they differ."""
    if run.batch_sampler is None or run.built_batch_size in (None, run.batch_sampler.batch_size):
        return None
    assert run.built_batch_size is not None
    return run.built_batch_size, whole_number("batch_size", run.batch_sampler.batch_size, 1)


@contextmanager
def restoring_size(source: Source, saved: tuple[int, int] | None) -> Iterator[None]:
    """While a state is loaded, and from then on if that succeeds, the size to go on with holds.

    A loader that is built as the saved one was goes on at the size last set. Any other size that
    the script gives wins, whether to the constructor or just before the load.
    """
    follow_batch_sampler(source)
    run, before = source.run, source.run.settings.batch_size
    is_asked = run.resized_at == run.ledger.progress.cursor.step
    if not is_asked and (built := run.built_batch_size) is not None:
        set_batch_size(run, saved[1] if saved is not None and saved[0] == built else built)
    try:
        yield
    except BaseException:
        if before is not None:
            set_batch_size(run, before)
        raise
    run.resized_at = run.ledger.progress.cursor.step if is_asked else None
