"""A loader's state: what its source saves, what the loop around it adds, and that of all ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch.distributed as dist

from seekloader.errors import StateError
from seekloader.objects.recognise import calls_from
from seekloader.ranks import collectives
from seekloader.ranks.topology import Topology, has_process_group
from seekloader.samplers.custom.torchdata_state import is_torchdata_state
from seekloader.sharded.saving import check_in_step
from seekloader.sharded.source import ShardedSource
from seekloader.sources import resizing
from seekloader.sources.committing import committed_state
from seekloader.sources.source import Source
from seekloader.state.format import SHARDED, State, decode, encode
from seekloader.state.joining import fit_side_by_side, join, of_one_rank
from seekloader.tables.joining import JoinedTable
from seekloader.tables.source import TableSource

_DCP_SAVER = "torch.distributed.checkpoint.state_dict_saver"


def own_state(source: Source) -> dict[str, Any]:
    """This rank's place after the latest batch, or after what is committed."""
    run = source.run
    progress = run.ledger.progress
    # torch.distributed.checkpoint saves a new loader to learn the keys of the state to load.
    if progress.passes or progress.start is not None:
        run.binding.need_decision("which a saved place depends on")
    run.ledger.before_saving()
    state = committed_state(source)
    state = state._replace(
        named=progress.overtaken if state.place.step == progress.place.step else None,
        passes=progress.earlier if state.place.position else 0,
        datasets=run.dataset_epochs.save(),
        batch_sizes=resizing.saved_sizes(run),
    )
    return encode(state)


def gathered_state(source: Source, ranks: Topology | None = None) -> dict[str, Any]:
    """Collective: one state that holds every rank's part. `ranks` may name another group."""
    is_checked = source.run.ledger.commits is not None or isinstance(source.chosen, ShardedSource)
    joiner = partial(_join_all, source, loading=False) if is_checked else join
    return _gathered(source, own_state(source), ranks or source.run.topology, joiner)


def state_dict(source: Source) -> dict[str, Any]:
    """This rank's state, or one for all ranks if it is torch.distributed.checkpoint that asks.

    That keeps only one rank's value of each key, which cannot tell what another has committed, or
    where its own stream stands. But its save is a collective over equal keys, so all ranks are
    asked at once, and can join their states.
    """
    run, state = source.run, own_state(source)
    by_hand = run.ledger.commits is not None
    if run.topology.world_size == 1 or not (by_hand or source.describe().per_rank):
        return state
    if (ranks := _ranks_in_dcp_save(run.topology)) is None:
        return state

    def join_if_whole(states: Sequence[State]) -> State | None:
        if len(states) < ranks.world_size:
            return None
        if by_hand and run.binding.is_split:
            return _join_all(source, states, loading=False)
        return join(states) if fit_side_by_side(states) else None

    return _gathered(source, state, ranks, join_if_whole)


def load(source: Source, given: Any, appended: bool, lacking: Mapping[str, int]) -> None:
    """Go on from a state or a list of all ranks' states, or raise and change nothing.

    `lacking` is what a state of torchdata's does not hold. Our own states ignore it, so that one
    call serves before and after the move.
    """
    run, saved = source.run, None
    with run.dataset_epochs:
        if is_torchdata_state(given):
            _table(source).restore_torchdata(given, lacking)
        else:
            several = [*map(decode, given)] if isinstance(given, list | tuple) else []
            saved = several[0] if several else decode(given)
            with run.binding.restoring(saved):
                saved = _join_all(source, several, loading=True) if several else saved
                saved = of_one_rank(saved, run.topology.rank, run.topology.world_size)
                with resizing.restoring_size(source, saved.batch_sizes):
                    source.restore(saved, appended)
    if saved is not None:
        run.ledger.restore_loop(saved.named, saved.passes)
    run.dataset_epochs.restore(saved and saved.datasets, run.ledger.progress.cursor)


def _gathered(
    source: Source,
    own: dict[str, Any],
    ranks: Topology,
    joiner: Callable[[Sequence[State]], State | None],
) -> dict[str, Any]:
    state = collectives.gather_state(own, ranks, joiner)
    if isinstance(source.chosen, ShardedSource) and state != own:
        source.chosen.note_gathered(state)
    return state


def _join_all(source: Source, states: Sequence[State], loading: bool) -> State:
    """`states` are to be those of all ranks, in their order."""
    table = JoinedTable(source.traversal, loading) if isinstance(source, TableSource) else None
    joined = join(states, all_ranks=True, uneven=source.run.tail == "exact", table=table)
    if joined.identity.kind == SHARDED:
        check_in_step(joined)
    return joined


def running_dcp_save() -> FrameType | None:
    """The call of torch.distributed.checkpoint's `save` or `async_save` that has led here."""
    calls = (one for one in calls_from(_DCP_SAVER) if one.f_code.co_name in ("save", "async_save"))
    return next(calls, None)


def _ranks_in_dcp_save(ranks: Topology) -> Topology | None:
    """The data ranks in a group of which every process is now saving this loader, if one is."""
    if (call := running_dcp_save()) is None or call.f_locals.get("no_dist"):
        return None
    if not has_process_group():
        return None
    if (group := call.f_locals.get("process_group")) is not None:
        if dist.get_world_size(group) < ranks.world_size:
            return None
        # `save` may be running beside the training, which is why it was given a group of its own.
        if call.f_code.co_name == "save":
            ranks = replace(ranks, group=group)
    # In a larger group, some processes may hold no data, as in the middle of a pipeline.
    return ranks if dist.get_world_size(ranks.group) == ranks.world_size else None


def _table(source: Source) -> TableSource:
    if not isinstance(source, TableSource):
        raise StateError(
            "This is a state of torchdata's StatefulDataLoader, which seekloader opens for "
            "map-style datasets only. Finish the epoch with torchdata and then call "
            "loader.seek(epoch). Or, on the same layout, call loader.seek(epoch, batches * "
            "batch_size * world_size) to replay the batches that the epoch has had."
        )
    return source
