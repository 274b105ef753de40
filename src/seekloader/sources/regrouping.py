"""Changing the data ranks of a running loader.

It is a resume in place: this rank's committed state is restored on the new ranks, as a rank that
joins restores it. So it is exact wherever a resume is, and raises wherever a resume would.
"""

from seekloader.ranks.store import unreachable
from seekloader.ranks.topology import Topology, has_process_group
from seekloader.sources.committing import committed_state
from seekloader.sources.resizing import follow_batch_sampler
from seekloader.sources.run import Run
from seekloader.sources.source import Source
from seekloader.state.format import State, decode, encode

_OF_A_PROCESS = {"rank", "world_size", "seed", "drawn", "rows", "replaced"}
"""What a rank's entry in a state may hold that does not depend on which rank it is."""


def regroup(source: Source, topology: Topology) -> None:
    """Have the next batch be this rank's part among `topology`, or raise and change nothing."""
    run = source.run
    binding, ledger, given = run.binding, run.ledger, run.binding.given_topology
    _need_own_ranks(run)
    follow_batch_sampler(source)
    if run.ranks_in_use is None:  # Nothing has been read or loaded.
        binding.given_topology = topology
        if ledger.progress.has_failed:  # The loop is to come back to this epoch.
            ledger.jump(ledger.progress.place.epoch, ledger.progress.place.position)
        return
    if not ledger.progress.place.step:
        _need_one_seed(source, topology)
    with unreachable(), run.dataset_epochs:  # The old ranks may be dead.
        try:
            # The default group may be the new one by now.
            binding.given_topology = run.ranks_in_use
            ledger.before_saving()
            state = decode(encode(committed_state(source)))
            _need_running_epoch(run, state)
            binding.drawn.keep_for_good()
            before, binding.given_topology = ledger.entry, topology
            source.restore(_renumbered(state, topology), appended=False)
        except BaseException:
            binding.given_topology = given
            raise
        run.note_ranks()
        ledger.regroup(before)
        if (iterator := run.iterator()) is not None:
            iterator.restart()
        run.executor.stop()


def _renumbered(state: State, ranks: Topology) -> State:
    """A rank that reads all of a table takes its own seed along, whatever its new number."""
    if len(state.ranks) != 1 or "seed" not in (own := state.ranks[0]) or own.keys() - _OF_A_PROCESS:
        return state
    return state._replace(ranks=(own | {"rank": ranks.rank, "world_size": ranks.world_size},))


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


def _need_one_seed(source: Source, topology: Topology) -> None:
    """Each of the new ranks may have drawn its own for a look, and a restore would keep it."""
    binding, given = source.run.binding, source.run.binding.given_topology
    if binding.fixed_seed is None and not has_process_group() and source.describe().follows_seed:
        binding.given_topology = topology
        try:
            binding.need_one_seed()
        finally:
            binding.given_topology = given


def _need_running_epoch(run: Run, state: State) -> None:
    """A loop that counts its own epochs would lose one to a pass that only had open steps."""
    progress, latest = run.ledger.progress, run.ledger.entry.latest
    counts_itself = progress.looping is None and (progress.announced or progress.open)
    if not counts_itself or latest is None:
        return
    if progress.is_cut_short:
        reached = max(latest.epoch, progress.last_named or 0)
    else:
        reached = progress.place.epoch
    if state.place.step < progress.place.step and state.place.epoch < reached:
        raise RuntimeError(
            f"Steps of epoch {state.place.epoch} are still open, and would have to come again "
            f"though the loop has gone on to epoch {reached}. Commit them first, or loop over "
            "loader.epochs(n), which goes back with them."
        )
