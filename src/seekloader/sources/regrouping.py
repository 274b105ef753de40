"""Changing the data ranks of a running loader.

It is a resume in place: this rank's committed state is restored on the new ranks, as a rank that
joins restores it. So it is exact wherever a resume is, and raises wherever a resume would.
"""

from seekloader.ranks.store import unreachable
from seekloader.ranks.topology import Topology
from seekloader.sources.committing import committed_state
from seekloader.sources.resizing import follow_batch_sampler
from seekloader.sources.run import Run
from seekloader.sources.source import Source
from seekloader.state.format import State, decode, encode


def regroup(source: Source, topology: Topology) -> None:
    """Have the next batch be this rank's part among `topology`, or raise and change nothing."""
    run = source.run
    binding, ledger, given = run.binding, run.ledger, run.binding.given_topology
    _need_own_ranks(run)
    follow_batch_sampler(source)
    if run.ranks_in_use is None:  # Nothing has been read or loaded.
        binding.given_topology = topology
        return
    latest = ledger.entry.latest
    with unreachable(), run.dataset_epochs:  # The old ranks may be dead.
        try:
            # The default group may be the new one by now.
            binding.given_topology = run.ranks_in_use
            ledger.before_saving()
            state = decode(encode(committed_state(source)))
            _need_running_epoch(run, state)
            binding.given_topology = topology
            source.restore(state, appended=False)
        except BaseException:
            binding.given_topology = given
            raise
        run.note_ranks()
        if (iterator := run.iterator()) is not None:
            iterator.restart()
        run.executor.stop()
    ledger.show(latest and latest._replace(ends_pass=False))


def _need_own_ranks(run: Run) -> None:
    if run.binding.supplied_topology is not None:
        raise RuntimeError(
            "A framework has given this loader its ranks, so they cannot be changed under it. Save "
            "a checkpoint, and resume it on the new ranks."
        )
    if run.binding.sampler_topology is not None:
        raise RuntimeError(
            "This loader's DistributedSampler names its own ranks, so they cannot be changed. Pass "
            "shuffle=True and shard=True in its place, or build a new loader and load this one's "
            "state."
        )


def _need_running_epoch(run: Run, state: State) -> None:
    """A loop that counts its own epochs would name the next one, and the running one be lost."""
    progress, latest = run.ledger.progress, run.ledger.entry.latest
    counts_itself = progress.announced and progress.looping is None
    if counts_itself and latest is not None and state.place.epoch < latest.epoch:
        raise RuntimeError(
            f"Steps of epoch {state.place.epoch} are still open, and would have to come again "
            f"though the loop has named epoch {latest.epoch}. Commit them first, or loop over "
            "loader.epochs(n), which goes back with them."
        )
