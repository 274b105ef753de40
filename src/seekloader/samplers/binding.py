"""Which seed and which ranks apply, out of all who may name them."""

import os
import warnings
from collections.abc import Callable

from seekloader.core.errors import DataWarning, whole_number
from seekloader.core.keys import MAX_SEED, MIN_SEED
from seekloader.topology import ALONE, Topology, TopologyLike, as_topology, has_process_group


class Binding:
    """In each group of fields, the first that is set wins."""

    def __init__(self) -> None:
        self.restored_seed: int | None = None
        self.drawn_seed: Callable[[Topology], int] | None = None
        self.given_seed: int | None = None
        self.default_seed: int | None = None
        self.supplied_seed: int | None = None

        self.given_topology: Topology | None = None
        self.supplied_topology: Topology | None = None
        self._warned = False

    def give(self, seed: int | None, topology: "TopologyLike | None") -> None:
        """Take the user's own arguments, where they are not None."""
        resolved = as_topology(topology)
        if seed is not None:
            self.given_seed = whole_number("seed", seed, MIN_SEED, MAX_SEED)
        if resolved is not None:
            self.given_topology = resolved

    def supply(self, seed: int | None, topology: Topology | None) -> None:
        """Take a framework's seed and data ranks, where they are not None."""
        if seed is not None:
            self.supplied_seed = whole_number("seed", seed, MIN_SEED, MAX_SEED)
        if topology is not None:
            self.supplied_topology = topology

    @property
    def seed(self) -> int:
        if self.restored_seed is None and self.drawn_seed is not None:
            return self.drawn_seed(self.topology)
        for seed in (self.restored_seed, self.given_seed, self.default_seed, self.supplied_seed):
            if seed is not None:
                return seed
        return 0

    @property
    def topology(self) -> Topology:
        """The data-parallel ranks, looked up anew on each use."""
        named = self.given_topology or self.supplied_topology
        return named or (Topology.from_group() if has_process_group() else ALONE)

    def check_seed(self, saved: int) -> None:
        """Warn if a state is about to override the seed that the user gave."""
        if self.given_seed not in (None, saved) and self.drawn_seed is None:
            warn_of_seed(saved, self.given_seed)

    def check_launch(self) -> None:
        """Warn, once, if this looks like one of several processes that know nothing of another."""
        if self._warned or self.given_topology or self.supplied_topology or has_process_group():
            return
        if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            self._warned = True
            warnings.warn(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so "
                "every process reads all the data. Call torch.distributed.init_process_group() "
                "first, or pass topology=seekloader.Topology.from_env() to split the data without "
                "one, or shard=False if each process should read everything.",
                DataWarning,
                stacklevel=2,
            )


def warn_of_seed(saved: int, given: int | None) -> None:
    warnings.warn(
        f"The state was saved with seed {saved}, which wins over the seed given here, {given}: "
        "the run goes on in its own order. For another order, leave the state out and call seek().",
        DataWarning,
        stacklevel=2,
    )
