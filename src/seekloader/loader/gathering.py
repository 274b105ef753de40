"""The loader's side of `gather` and `verify`. `ranks/collectives.py` does the talking."""

from seekloader.ranks import collectives
from seekloader.ranks.topology import Topology
from seekloader.sources.source import UNEVEN_TAIL, Facts, Source
from seekloader.state.ledger import BatchInfo
from seekloader.streams.source import StreamSource
from seekloader.tables.source import TableSource


def batch_to_gather(source: Source) -> tuple[BatchInfo, Topology]:
    """The last batch, and the ranks that have its step. Raises on all ranks alike."""
    run = source.run
    if (latest := run.ledger.entry.latest) is None:
        raise RuntimeError("gather() needs a batch. Call it inside the loop over the loader.")
    if isinstance(source, TableSource):
        return latest, source.gathering(latest)
    if run.topology.world_size > 1:
        if isinstance(source.chosen, StreamSource):
            run.need_order("gather()")
        if source.describe().is_uneven:
            raise RuntimeError(UNEVEN_TAIL)
    return latest, run.topology


def verify(source: Source) -> None:
    binding = source.run.binding

    def facts() -> Facts:
        binding.need_decision("which verify() depends on")
        found = source.identity()
        seed = found.pop("seed", None)  # Loaders that differ otherwise draw different ones.
        return found | {"seed": None if binding.has_own_seed else seed}

    binding.settle_seed()
    try:
        collectives.verify(source.run.topology, facts)
    except RuntimeError:
        binding.drawn.release()  # The ranks may have taken different slots.
        raise
