"""The base of all native samplers."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeVar

from torch.utils.data import DistributedSampler

from seekloader import hooks
from seekloader.errors import whole_number
from seekloader.orders.dealing import Layout
from seekloader.ranks.binding import Binding
from seekloader.ranks.handshake import Agreement
from seekloader.ranks.topology import Topology, TopologyLike
from seekloader.samplers.custom.torchdata_state import state_of_native_sampler
from seekloader.samplers.sampling import OrderSampling
from seekloader.samplers.scope import SCOPE
from seekloader.samplers.standalone import SamplerPass, identify_puller, stretches
from seekloader.samplers.traversal import Traversal
from seekloader.state import format as format_
from seekloader.state.history import Place

T_co = TypeVar("T_co", covariant=True)


class NativeSampler(DistributedSampler[T_co]):
    """A sampler that shards itself and keeps its place. Subclasses supply the order.

    It is a `DistributedSampler` because that is how frameworks learn not to shard it again.
    """

    _asks_to_split: bool | None = True
    _traversal_type: type[Traversal] = Traversal

    def __init__(
        self, sampling: OrderSampling, seed: int | None, topology: "TopologyLike | None"
    ) -> None:
        # DistributedSampler.__init__ needs the process group now; here it is looked up on use.
        binding = Binding(f"{sampling.order.kind} {sampling.order.size}", self._asks_to_split)
        binding.give(seed, topology)
        self._sampling, self._traversal = sampling, self._traversal_type(sampling, binding)
        self._has_ranks = topology is not None
        self._in_loader = False
        self._replayed = False  # A loader replays it, and keeps the place elsewhere.
        self._agreement = Agreement()
        self._pass: SamplerPass | None = None  # the latest that was not our loader's
        hooks.notify("created", self)

    # DistributedSampler's attributes, as read-only views of the truth.

    @property
    def rank(self) -> int:  # type: ignore[override]
        """This process's number among the ranks that the order is dealt to."""
        return self._ranks().rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """How many ranks the order is dealt to."""
        return self._ranks().world_size

    @property
    def seed(self) -> int:  # type: ignore[override]
        """The seed in effect. If none was given, to ask for it draws one."""
        binding = self._traversal.binding
        # Inside a wrapper, the loader moves all seeds by its own.
        return binding.seed if SCOPE.get() is None else binding.fixed_seed or 0

    @property
    def epoch(self) -> int:  # type: ignore[override]
        """The epoch that the next index comes from."""
        if (scope := SCOPE.get()) is not None:
            return scope.upcoming(self._traversal, self.seed)[1]
        return self._settled().ledger.progress.place_of_next_batch.epoch

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        """Samples in an epoch, on all ranks together."""
        self._settled().refresh()
        return self._sampling.order.length

    @property
    def total_size(self) -> int:  # type: ignore[override]
        """What all ranks together yield in a whole epoch, padding included."""
        return len(self) * self.num_replicas

    shuffle = True
    drop_last = False

    def __len__(self) -> int:
        """This rank's part of a whole epoch."""
        traversal, scope = self._settled(), SCOPE.get()
        traversal.refresh()
        if scope is not None:
            seed, epoch = scope.upcoming(traversal, self.seed)
            start = Place(epoch)
        else:
            start = Place(self.epoch, edits=traversal.ledger.progress.cursor.edits)
            seed = traversal.seed_for_counting(start)
        return self._sampling.queue(seed, start).count(self._layout(), self.rank)

    def __iter__(self) -> Iterator[T_co]:
        return chain.from_iterable(self._stretches())

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`. Without this call, each pass is the next epoch.

        Args:
            epoch: If a place in this epoch was just restored, the pass goes on from there.

        Raises:
            StateError: If it would throw a restored place in a later epoch away.

        Example::

            >>> sampler = seekloader.RandomSampler(range(100), seed=0)
            >>> first = list(sampler)
            >>> sampler.set_epoch(0)
            >>> list(sampler) == first
            True
        """
        if (scope := SCOPE.get()) is not None:
            scope.set_epoch(self._traversal, whole_number("epoch", epoch))
        elif not hooks.notify("epoch_set", self, epoch):
            self._settled().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest index. In our loader, save the loader's state instead.

        Returns:
            Plain JSON values, which are equal on all ranks and load on any number of them.

        Raises:
            RuntimeError: If the sampler cannot know what has been trained on, because a loader
                pulls its indices ahead or runs another sampler around it.

        Example::

            >>> sampler = seekloader.SequentialSampler(range(5))
            >>> indices = iter(sampler)
            >>> next(indices), next(indices)
            (0, 1)
            >>> state = sampler.state_dict()
        """
        self._refuse_if_replayed("state_dict")
        self._traversal.ledger.before_saving()
        self._refuse_if_pulled_ahead("A saved place would be ahead too, and a resume lose samples")
        return format_.encode(self._settled().state())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Have the next pass go on from a saved place.

        Args:
            state: What `state_dict` returned, on any rank.

        Raises:
            StateError: If it is damaged, or is that of another order. Nothing has changed then.

        Example::

            >>> saved, resumed = (seekloader.SequentialSampler(range(5)) for _ in range(2))
            >>> indices = iter(saved)
            >>> next(indices), next(indices)
            (0, 1)
            >>> resumed.load_state_dict(saved.state_dict())
            >>> list(resumed)
            [2, 3, 4]
        """
        self._refuse_if_replayed("load_state_dict")
        self._settled().load(state_of_native_sampler(state) or format_.decode(state))
        if self._pass is not None:
            self._pass.forget_puller()

    def __getstate__(self) -> dict[str, Any]:
        self._settled()
        return {**self.__dict__, "_pass": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        hooks.notify("created", self)

    def _join_loader(self, rows: int | None, batched: bool, shard: bool | None) -> Traversal:
        """Share the cursor with a loader over `rows` rows, which expects batches if `batched`."""
        name, order = type(self).__name__, self._sampling.order
        if self._sampling.batched != batched:
            raise ValueError(f"Pass a {name} as {'sampler' if batched else 'batch_sampler'}=.")
        if order.describes_rows and rows not in (None, 0, order.size):
            raise ValueError(
                f"The {order.describes_rows} of this {name} cover {order.size} rows, but the "
                f"dataset has {rows}. They must describe every row of the dataset that the loader "
                "reads. To leave rows out, give the loader a Subset."
            )
        self._in_loader, self._replayed = True, False
        asked = self._asks_to_split if shard is None else shard
        self._traversal.binding.give_split(self._has_ranks or asked)
        return self._settled()

    def _refuse_if_replayed(self, method: str) -> None:
        if self._replayed:
            raise RuntimeError(
                f"This {type(self).__name__} is wrapped, or has an __iter__ of its own, so its "
                f"state is not the loader's place. Call loader.{method} instead."
            )

    def _refuse_if_pulled_ahead(self, harm: str) -> None:
        if self._pass is not None and self._pass.is_ahead:
            raise RuntimeError(
                "This sampler is inside a loader that pulls indices ahead of training (torch's "
                f"with workers, or Accelerate's). {harm}. Use seekloader.DataLoader."
            )

    def _settled(self) -> Traversal:
        """The traversal, brought up to date with a running pass. Call this before using it."""
        if self._pass is not None:
            self._pass.settle()
        return self._traversal

    def _ranks(self) -> Topology:
        scope, traversal = SCOPE.get(), self._traversal
        return scope.topology(traversal.binding.given_topology) if scope else traversal.dealt_to()

    def _layout(self) -> Layout:
        if self._sampling.batched:
            return Layout(0, self.num_replicas, split="whole")
        return Layout(1, self.num_replicas)

    def _stretches(self) -> Iterator[Iterator[Any]]:
        traversal, scope = self._settled(), SCOPE.get()
        if scope is not None:
            traversal.refresh()
            seed, epoch = scope.begin(traversal, self.seed)
            yield from self._view(seed, Place(epoch))
            return
        puller = identify_puller()
        if hooks.notify("sampler_iterated", self):
            puller = puller._replace(reads_ahead=True)
        self._replayed &= not puller.is_loader
        if self._in_loader and not puller.is_loader:
            # Only the loader's hand-over moves its cursor. Looking at its sampler does not.
            traversal.refresh()
            if not traversal.ledger.progress.empty:
                yield from self._view(self.seed, traversal.ledger.progress.place_of_next_pass)
            return
        self._pass = SamplerPass(traversal, self._agreement, self._layout(), self.rank, puller)
        yield from self._pass.stretches()

    def _view(self, seed: int, place: Place) -> Iterator[Iterator[Any]]:
        """The rest of an epoch, with no effect on the cursor."""
        queue = self._sampling_at(place).queue(seed, place)
        return (iter(each.items) for each in stretches(queue, self._layout(), self.rank))

    def _sampling_at(self, place: Place) -> OrderSampling:
        return self._sampling
