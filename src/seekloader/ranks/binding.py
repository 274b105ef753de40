"""Which seed and which ranks apply, and whether the data is split, out of all who may say."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch.utils.data import get_worker_info

from seekloader.errors import warn, whole_number
from seekloader.orders.keys import MAX_SEED, MIN_SEED
from seekloader.ranks.seed import DrawnSeed, in_rank_order
from seekloader.ranks.store import shared_keys
from seekloader.ranks.topology import ALONE, Topology, TopologyLike, as_topology, has_process_group
from seekloader.state.format import State

ASK_WHO_SPLITS = (
    "Pass shard=True for the loader to give each rank its part of one order. Pass shard=False if "
    "each rank has data of its own, or is to read all of it as with torch's loader. Decide this "
    "for every loader of the script, those for evaluation too."
)


class Binding:
    """In each group of fields, the first that is set wins."""

    def __init__(
        self, kind: str = "", split: bool | None = None, sampler_topology: Topology | None = None
    ) -> None:
        """`kind` tells apart the loaders that draw seeds. `split` is what the user has said."""
        self.restored_seed: int | None = None
        self.given_seed: int | None = None
        self.supplied_seed: int | None = None
        """A framework's. It gives way to a `generator`, and to `always_draws`."""
        self.drawn = DrawnSeed()
        self.drawn.kind = kind
        self.always_draws = False
        self.is_restored_seed_own = False

        self.sampler_topology = sampler_topology
        """The ranks of a DistributedSampler that is not ours."""
        self.given_topology: Topology | None = None
        self.supplied_topology: Topology | None = None

        self.given_split = split
        self.restored_split: bool | None = None
        self.supplied_split: bool | None = None

        self.draws_by_rank = False
        """Whether a loaded run gives ranks other noise from one seed, though it is not split."""

    def give(
        self,
        seed: int | Literal["torch"] | None,
        topology: "TopologyLike | None",
        generator: torch.Generator | None = None,
    ) -> None:
        """Take the user's own arguments, where they are not None."""
        resolved = as_topology(topology)
        if isinstance(seed, str) and seed == "torch":
            self.given_seed, self.always_draws = None, True
        elif seed is not None:
            self.given_seed = whole_number("seed", seed, MIN_SEED, MAX_SEED)
        self.given_topology = resolved or self.given_topology
        self.drawn.generator = generator or self.drawn.generator

    def give_split(self, split: bool | None) -> None:
        """Take the word of a loader that a native sampler has been given to."""
        self.given_split = split

    def ask_to_split(self) -> None:
        """Split the data, unless the user has said whether to."""
        if self.given_split is None:
            self.given_split = True

    @property
    def given(self) -> tuple[int | None, Topology | None, bool | None]:
        """The user's own seed, ranks and word on splitting."""
        return self.given_seed, self.given_topology, self.given_split

    def reseed(self, seed: int) -> None:
        """For a copy of a loader: a framework's `seed` takes the place of any other."""
        self.given_seed = self.restored_seed = self.drawn.generator = None
        self.always_draws, self.supplied_seed = False, seed

    def supply(self, seed: int | None, topology: Topology | None, split: bool) -> None:
        """Take a framework's seed and data ranks, where they are not None."""
        if seed is not None:
            self.supplied_seed = whole_number("seed", seed, MIN_SEED, MAX_SEED)
        if topology is not None:
            self.supplied_topology = topology
        self.supplied_split = split

    # The ranks.

    @property
    def topology(self) -> Topology:
        """Those that the loader would split over, looked up anew on each use."""
        named = self.given_topology or self.supplied_topology
        return named or (Topology.from_group() if has_process_group() else ALONE)

    @property
    def data_ranks(self) -> Topology:
        """The data-parallel ranks, whoever splits the data."""
        return self.sampler_topology or self.topology

    @property
    def is_split(self) -> bool | None:
        """Whether the ranks share one order, by the loader or its sampler. None if nobody says."""
        if self.given_split is not None:
            return self.given_split
        return True if self.given_topology or self.restored_split else self.supplied_split

    @property
    def is_undecided(self) -> bool:
        return self.is_split is None and self.topology.world_size > 1

    def need_decision(self, why: str) -> None:
        if self.is_undecided:
            raise ValueError(
                f"There are {self.topology.world_size} ranks, and this loader has not been told "
                f"whether to split the data, {why}. {ASK_WHO_SPLITS}"
            )

    @property
    def noise_rank(self) -> int:
        """What keeps apart the draws of ranks that each run an order of their own."""
        return self.data_ranks.rank if self.is_split or self.draws_by_rank else 0

    # The seed.

    @property
    def fixed_seed(self) -> int | None:
        """The seed, unless it is one to be drawn."""
        if self.restored_seed is not None or self.given_seed is not None:
            return self.given_seed if self.restored_seed is None else self.restored_seed
        return None if self.always_draws or self.drawn.generator else self.supplied_seed

    @property
    def seed(self) -> int:
        """To ask for it is the loader's first use."""
        if (seed := self.fixed_seed) is not None:
            return seed
        shares = self.is_split and not self.drawn.is_shared
        return self.drawn.shared(self.data_ranks) if shares else self.drawn.own()

    @property
    def has_own_seed(self) -> bool:
        """Whether other ranks may have other seeds, so that only its own state resumes this one."""
        own = self.given_seed is None if self.restored_seed is None else self.is_restored_seed_own
        return own and not self.is_split and self.topology.world_size > 1

    def begin_pass(self, for_real: bool = False) -> None:
        if self.is_split and self.fixed_seed is None:
            self.drawn.begin(self.data_ranks, for_real)

    def settle_seed(self) -> None:
        """All ranks are about to run the loader, so they can wait for data rank 0's seed."""
        self.begin_pass(for_real=True)
        if self.is_split and self.data_ranks.world_size > 1:
            draws = self.fixed_seed is None
            waits = draws and not self.drawn.is_shared
            in_rank_order(self.data_ranks, lambda: self.seed, waits, draws)
            self.drawn.keep()

    @property
    def may_draw_apart(self) -> bool:
        """Whether ranks that split the data may have drawn different seeds."""
        ranks = self.data_ranks
        drawn = self.fixed_seed is None and not (self.drawn.is_shared or self.drawn.generator)
        return bool(drawn and self.is_split and ranks.world_size > 1 and shared_keys(ranks) is None)

    def need_one_seed(self) -> None:
        """For an order that follows the seed."""
        if self.may_draw_apart:
            raise ValueError(
                f"The {self.data_ranks.world_size} ranks must shuffle alike to split the data, and "
                "there is no process group through which to agree on a seed. Pass the same seed= "
                "on every rank, or call torch.distributed.init_process_group() first."
            )

    def need_ranks(self) -> None:
        """Raise if the data is to be split, by one of several processes that know of no other."""
        named = self.sampler_topology or self.given_topology or self.supplied_topology
        launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
        if launched and self.is_split and not (named or has_process_group() or get_worker_info()):
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so "
                "every process would read all the data. Call "
                "torch.distributed.init_process_group() first, or pass "
                "topology=seekloader.Topology.from_env() to split the data without one, or "
                "topology=seekloader.Topology(0, 1) if each process is to read everything."
            )

    # The state.

    def stamp(self, state: State) -> State:
        """`state` with what a resume needs to split and seed as this run does."""
        return state._replace(split=bool(self.is_split), draws_by_rank=self.draws_by_rank)

    @contextmanager
    def restoring(self, state: State) -> Iterator[None]:
        """While `state` is checked and loaded, and from then on if that succeeds, it has a say."""
        before, self.restored_split = self.restored_split, state.split
        try:
            yield
        except BaseException:
            self.restored_split = before
            raise
        self.draws_by_rank = state.draws_by_rank

    @contextmanager
    def without_seed(self) -> Iterator[None]:
        """While a state that holds no seed is loaded: one to be drawn is left for the first use."""
        if self.fixed_seed is not None:
            yield
            return
        self.restored_seed = 0
        try:
            yield
        finally:
            self.restored_seed = None

    def restore_seed(self, saved: int, own: bool = False) -> None:
        """`own` says that this rank had drawn it for itself."""
        if self.given_seed not in (None, saved):
            warn_of_seed(saved, self.given_seed)
        self.restored_seed, self.is_restored_seed_own = saved, own
        self.drawn.discard()


def warn_of_seed(saved: int, given: int | None) -> None:
    warn(
        f"The state was saved with seed {saved}, which wins over the seed given here, {given}: "
        "the run goes on in its own order. For another order, leave the state out and call seek()."
    )
