"""A loader's state: what its source saves, and what only the loader knows of the loop around it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from seekloader.errors import StateError
from seekloader.ranks import collectives
from seekloader.samplers.custom.torchdata_state import is_torchdata_state
from seekloader.sharded.source import ShardedSource
from seekloader.sources.committing import committed_state
from seekloader.sources.source import Source
from seekloader.state.format import State, decode, encode
from seekloader.state.joining import of_one_rank
from seekloader.tables.source import TableSource


def own_state(source: Source) -> dict[str, Any]:
    """This rank's place after the latest batch, or after what is committed."""
    run = source.run
    progress = run.ledger.progress
    # torch.distributed.checkpoint saves a new loader to learn the keys of the state to load.
    if progress.passes or progress.start is not None:
        run.binding.need_decision("which a saved place depends on")
    run.ledger.before_saving()
    state = committed_state(source)
    named = progress.overtaken if state.place.step == progress.place.step else None
    passes = progress.earlier if state.place.position else 0
    return encode(state._replace(named=named, passes=passes, datasets=run.dataset_epochs.save()))


def gathered_state(source: Source) -> dict[str, Any]:
    """Collective: one state that holds every rank's part."""
    merges = source.run.settings.auto_commit and not isinstance(source, ShardedSource)
    join = None if merges else partial(source.join, loading=False)
    return collectives.gather_state(own_state(source), source.run.topology, join)


def load(source: Source, given: Any, appended: bool, lacking: Mapping[str, int]) -> None:
    """Go on from a state or a list of all ranks' states, or raise and change nothing.

    `lacking` is what a state of torchdata's does not hold. Our own states ignore it, so that one
    call serves before and after the move.
    """
    run, saved = source.run, None
    several: Sequence[Any] = given if isinstance(given, list | tuple) else ()
    with run.dataset_epochs:
        if is_torchdata_state(given):
            _table(source).restore_torchdata(given, lacking)
        else:
            saved = decode(several[0] if several else given)
            with run.binding.restoring(saved):
                if several:
                    saved = decode(source.join(several, loading=True))
                saved = of_one_rank(saved, run.topology.rank, run.topology.world_size)
                source.restore(saved, appended)
    _restore_loop(source, saved)


def _restore_loop(source: Source, saved: State | None) -> None:
    run = source.run
    if saved is not None:
        run.ledger.restore_loop(saved.named, saved.passes)
    run.dataset_epochs.restore(saved and saved.datasets, run.ledger.progress.cursor)


def _table(source: Source) -> TableSource:
    if not isinstance(source, TableSource):
        raise StateError(
            "This is a state of torchdata's StatefulDataLoader, which seekloader opens for "
            "map-style datasets only. Finish the epoch with torchdata and then call "
            "loader.seek(epoch). Or, on the same layout, call loader.seek(epoch, batches * "
            "batch_size * world_size) to replay the batches that the epoch has had."
        )
    return source
