"""The DataLoader: torch's arguments and the public members, over a source that does the work."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
from torch.utils import data

from seekloader import hooks
from seekloader.errors import whole_number
from seekloader.loader import gathering, saving, subclassing
from seekloader.loader.accelerate_mixin import AccelerateMixin
from seekloader.loader.choice import make_source
from seekloader.loader.epoch_loop import Epochs, Loaded, RepeatedPass
from seekloader.loader.from_torch import taken_over
from seekloader.loader.subclassing import member
from seekloader.orders.extension import Order
from seekloader.orders.keys import MAX_SEED, MIN_SEED
from seekloader.ranks import collectives
from seekloader.ranks.store import claim_place
from seekloader.ranks.topology import Topology, TopologyLike, as_topology, is_topology
from seekloader.samplers.defaults import RandomSampler, SequentialSampler
from seekloader.samplers.of_order import OrderSampler
from seekloader.sharded.stream import ShardedStream
from seekloader.sources import regrouping, resizing
from seekloader.sources.committing import need_commits
from seekloader.sources.iterator import Batches, PassHook
from seekloader.sources.preview import side_pass
from seekloader.sources.rank_check import RankCheck
from seekloader.sources.run import Settings
from seekloader.sources.source import Exclude, NameEpoch, Seek, Skip, Source
from seekloader.tables.source import TableSource
from seekloader.workers.concurrency import MOST_CONCURRENT
from seekloader.workers.device import checked_device
from seekloader.workers.options import Options, Rng
from seekloader.workers.stats import LoaderStats, Timings

T_co = TypeVar("T_co", covariant=True)


class LastBatch(NamedTuple):
    """What this rank was last handed."""

    epoch: int
    step: int
    """Batches handed over before this one, in the whole run."""
    indices: list[Any]
    padding: int
    """How many at the end of the batch are repeats."""


class DataLoader(AccelerateMixin, data.DataLoader[T_co]):
    """Torch's DataLoader, which keeps its place and, if asked, splits the data over the ranks.

    Torch's arguments mean what they do in torch. Only the others are listed here.

    Args:
        seed: Seeds the order and the fetch RNG. By default a native sampler's seed, else one that
            is drawn from `generator`, else the framework's, else one that is drawn from torch's
            global generator at the first use. "torch" draws even under a framework.
        topology: The data-parallel ranks, as a `Topology`, process group or 1-D `DeviceMesh`. By
            default the framework's, else the default process group, else one process.
        shard: Whether the loader splits the data. By default it does if a framework, the sampler,
            `topology`, `split` or a loaded state says so. Else it reads rows in plain order whole,
            and on several ranks raises for any other order.
        tail: "pad" gives all ranks equal batches by repeating fewer than `world_size` samples.
            "exact" repeats none, so ranks may differ by one step. By default, data that the
            loader splits is padded, and streams that the user has split must be equally long.
        rng: Seeds `random`, NumPy and torch around fetching, for each "batch" or each "sample".
            None leaves them to torch's rules.
        max_errors: How many unreadable samples an epoch may replace, on each rank.
        split: Whether a rank takes every `world_size`-th row of a step, or a block of neighbours.
        seed_fn: Called as `seed_fn(dataset, seed)` wherever `rng` seeds the global generators, for
            transforms that own a generator.
        auto_commit: If False, a state counts a batch only once `commit` has been called for it.
        appended: The default for `load_state_dict`, for when a framework makes that call.
        checks: If False, ranks are not compared with each other, nor rows with a state's.
        concurrency: How many rows are being read at a time in each worker, or in this process if
            there is none: by threads, or as tasks if `__getitem__` is `async`. For a
            `ShardedStream`, how many lanes. Such reads must not draw random numbers.
        transform: Called with each row once it is read, one at a time and seeded like a fetch.
        device: Where batches arrive, as "cuda" for the current GPU. Their tensors are copied on a
            side stream, and an object with a `to` method is moved by it. It changes no state.
        snapshot_every_n_steps: Accepted for code written for torchdata. Every step can be saved.

    Raises:
        ValueError: If an argument is out of range, two contradict each other, or this process
            does not have `device`.

    Example::

        >>> loader = seekloader.DataLoader(range(8), batch_size=2, shard=True)
        >>> for epoch in loader.epochs(2):
        ...     for batch in loader:
        ...         state = loader.state_dict()  # Save it with the model.
        >>> state["epoch"], state["step"]
        (2, 8)
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | Order | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | Literal["torch"] | None = None,
        topology: "TopologyLike | None" = None,
        shard: bool | None = None,
        tail: Literal["pad", "exact"] | None = None,
        rng: Rng = "batch",
        max_errors: int = 0,
        split: Literal["stride", "block"] | None = None,
        seed_fn: Callable[[Any, int], object] | None = None,
        auto_commit: bool = True,
        appended: bool = False,
        checks: bool = True,
        concurrency: int | None = None,
        transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        _check_choice("shard", shard, (None, True, False))
        _check_choice("tail", tail, (None, "pad", "exact"))
        _check_choice("checks", checks, (True, False))
        _check_choice("rng", rng, ("batch", "sample", None))
        _check_choice("auto_commit", auto_commit, (True, False))
        _check_choice("appended", appended, (True, False))
        if not (auto_commit or in_order):
            raise ValueError("auto_commit=False needs in_order=True, as state_dict() does.")
        _check_choice("split", split, (None, "stride", "block"))
        if seed_fn is not None and (rng is None or not callable(seed_fn)):
            raise ValueError("seed_fn must be a function of a dataset and a seed, and needs rng.")
        if seed is not None and not (isinstance(seed, str) and seed == "torch"):
            seed = whole_number("seed", seed, MIN_SEED, MAX_SEED)
        if prefetch_factor is not None:
            whole_number("prefetch_factor", prefetch_factor, 1)
        ranks = as_topology(topology)
        self.shard, self.tail, self.rng, self.auto_commit = shard, tail, rng, auto_commit
        self.max_errors, self.appended = whole_number("max_errors", max_errors), appended
        self.checks = checks
        # Frameworks rebuild a loader from vars(loader), and must find the arguments as given.
        self.__dict__.update(seed=seed, topology=ranks, seed_fn=seed_fn)
        self._fetch_options = _fetch_options(dataset, seed_fn, transform, concurrency, device)
        for name, value in (self._fetch_options | {"split": split}).items():
            self.__dict__.setdefault(name, value)  # A subclass may have its own use for the word.
        self._timings = Timings()

        indexed = not isinstance(dataset, data.IterableDataset)
        own_sampler = indexed and sampler is None and batch_sampler is None
        if own_sampler:
            sampler = (RandomSampler if shuffle else SequentialSampler)(dataset)  # type: ignore[arg-type]
            shuffle = None
        if isinstance(batch_sampler, Order):
            raise ValueError(f"Pass a {type(batch_sampler).__name__} as sampler=.")
        for outer in (sampler, batch_sampler):
            inner = getattr(outer, "sampler", None)  # A subclass need not have one.
            if isinstance(outer, data.BatchSampler) and isinstance(inner, Order):
                raise ValueError(
                    f"{type(inner).__name__} is an Order, which a BatchSampler cannot "
                    "iterate. Pass it to the loader as sampler=, with batch_size= and drop_last=."
                )
        if isinstance(sampler, Order):
            sampler = OrderSampler(sampler)
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if batch_sampler is not None:
            # Torch puts a SequentialSampler here, which has no say in the order.
            self.__dict__["sampler"] = getattr(batch_sampler, "sampler", batch_sampler)
        batcher = self.batch_sampler if type(self.batch_sampler) is data.BatchSampler else None
        settings = Settings(
            batch_size=None if batcher is None else batcher.batch_size,
            drop_last=self.drop_last if batcher is None else batcher.drop_last,
            shard=shard,
            tail=tail,
            split=split,
            checks=checks,
            max_errors=self.max_errors,
            num_workers=self.num_workers,
            persistent_workers=self.persistent_workers,
            in_order=in_order,
        )
        self._batch_source = source = make_source(self, batch_sampler, settings)
        run, binding = source.run, source.run.binding
        run.batch_sampler = batcher
        run.ledger.configure(auto_commit, run.threads.before_saving if checks else None)
        if split is not None:
            binding.ask_to_split()
        binding.give(seed, ranks, generator)
        claim_place()
        if isinstance(source, TableSource):
            source.note_binding()
        self._watcher: Callable[[DataLoader[Any]], PassHook | Iterator[Any] | None] | None = None
        self._rank_check = RankCheck()
        self._iterators_made = 0
        self._loaded: Loaded | None = None
        hooks.notify("created", self)

    @classmethod
    def from_torch(cls, loader: data.DataLoader[T_co], **keywords: Any) -> Self:
        """Our loader with the dataset, samplers, collation and worker settings of another's.

        Args:
            loader: Torch's loader, or a subclass of it from another library.
            **keywords: Any of the constructor's. They replace that loader's own.

        Raises:
            TypeError: If the class has an iteration of its own, which would be lost.

        Example::

            >>> theirs = torch.utils.data.DataLoader(range(4), batch_size=2, collate_fn=tuple)
            >>> list(seekloader.DataLoader.from_torch(theirs))
            [(0, 1), (2, 3)]
        """
        if isinstance(loader, DataLoader):
            raise TypeError("This is a seekloader.DataLoader already. Use it as it is.")
        return cls(**taken_over(loader, keywords))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        before = self._iterators_made
        subclassing.refuse_hidden_iteration(type(self), DataLoader)

        def check() -> None:
            if self._iterators_made == before:
                raise subclassing.bypassed(type(self))

        batches = self._get_iterator()
        if isinstance(batches, Generator) and self._iterators_made == before:
            return subclassing.checked_once_begun(batches, check)
        check()
        return batches

    def _get_iterator(self) -> Iterator[Any]:  # type: ignore[override]
        """Subclasses of torch's loader override this, to work on each batch."""
        self._iterators_made += 1
        if isinstance(self._batch_source, TableSource):
            self._batch_source.check_samplers(self)
        found = self._watcher and self._watcher(self)
        if isinstance(found, Iterator):
            return found
        source, options = self._resized_source(), Options.of(self)
        if source.run.ledger.progress.repeats_pass:
            if torch.is_grad_enabled():  # It may be one that trains, and has had all its rows.
                source.run.ledger.repeat_pass()
                return iter(())
            hook = RepeatedPass(source.run.ledger, found)
            return side_pass(source, options, source.place().epoch, hook)
        return Batches(source, options, found, self._rank_check)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._resized_source().count(whole=True)

    def _resized_source(self) -> Source:
        """The source, once it has followed an assignment to `batch_sampler.batch_size`."""
        resizing.follow_batch_sampler(self._batch_source)
        return self._batch_source

    def __setattr__(self, name: str, value: Any) -> None:
        if "_batch_source" not in self.__dict__:
            super().__setattr__(name, value)
        elif name in ("shard", "tail", "auto_commit", "checks"):
            raise ValueError(f"{name} cannot be changed after the loader is built. Build another.")
        elif name == "batch_size":  # Torch refuses this one.
            resizing.resize(self._batch_source, value)
        elif name == "topology" and (type(self) is DataLoader or is_topology(value)):
            self._regroup(as_topology(value))
        else:
            # A subclass that did not give us one of these has its own use for the word.
            ours, seed_fn = self._fetch_options, vars(self)["seed_fn"]
            if name in ours and (type(self) is DataLoader or ours[name] is not None):
                self._fetch_options = _fetch_options(self.dataset, seed_fn, **ours | {name: value})
            super().__setattr__(name, value)
            if name in ("num_workers", "in_order"):
                setattr(self._batch_source.run.settings, name, value)

    def _regroup(self, topology: Topology | None) -> None:
        if topology is None:
            raise TypeError("loader.topology must be set to the new data ranks, and not to None.")
        regrouping.regroup(source := self._batch_source, topology)
        if isinstance(source, TableSource):
            source.note_binding()
        self.__dict__["topology"] = topology
        self._rank_check.reset()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        hooks.notify("created", self)

    @property
    def batch_size(self) -> int | None:
        """One rank's batch size. An assignment holds from the next batch, and over a resume.

        Assign on all ranks after the same batch. `batch_sampler.batch_size` is the same value.

        Example::

            >>> loader = seekloader.DataLoader(range(6), batch_size=2, collate_fn=list)
            >>> for batch in loader:
            ...     print(batch)
            ...     loader.batch_size = 4
            [0, 1]
            [2, 3, 4, 5]
        """
        given: int | None = self.__dict__["batch_size"]
        return given and getattr(self.__dict__.get("batch_sampler"), "batch_size", given)

    @batch_size.setter
    def batch_size(self, size: int | None) -> None:
        self.__dict__["batch_size"] = size

    @member
    def seed(self) -> int:
        """The seed in effect."""
        return self._batch_source.run.binding.seed

    @member
    def topology(self) -> Topology:
        """The data-parallel ranks in effect. An assignment holds from the next batch.

        Assign on every rank that goes on, after the same step. It talks to nobody, so the other
        ranks may be dead. With `auto_commit=False`, the steps that are open come again. A rank that
        joins loads one of these ranks' states. Where that would not be exact, it raises.

        Example::

            >>> loader = seekloader.DataLoader(range(6), 2, topology=seekloader.Topology(0, 2))
            >>> for batch in loader:
            ...     print(batch)
            ...     loader.topology = seekloader.Topology(0, 1)
            tensor([0, 2])
            tensor([4, 5])
        """
        return self._batch_source.run.topology

    @member
    def epoch(self) -> int:
        """The epoch that the next batch comes from."""
        return self._resized_source().place().epoch

    @member
    def position(self) -> int:
        """Samples of this epoch that all ranks together have been handed."""
        return self._resized_source().place().position

    @member
    def remaining(self) -> int:
        """This rank's batches left in this epoch."""
        return self._resized_source().count(whole=False)

    @member
    def last_batch(self) -> LastBatch | None:
        """The `epoch`, `step`, `indices` and `padding` of the latest batch, if there was one."""
        latest = self._batch_source.run.ledger.entry.latest
        return latest and LastBatch(latest.epoch, latest.step, list(latest.indices), latest.padding)

    @member
    def stats(self) -> LoaderStats:
        """Where the time has gone so far. `print(loader.stats)` also says what to change."""
        can_overlap, reads = not _is_plain_stream(self.dataset), self._fetch_options["concurrency"]
        workers, persistent = self.num_workers, self.persistent_workers
        return self._timings.report(workers, persistent, reads, can_overlap)

    def epochs(self, count: int) -> Iterable[int]:
        """The epochs from the restored one, or 0, to `count - 1`. Call it on all ranks alike.

        Every pass in the loop's body is the epoch that was yielded, and leaving a pass ends that
        epoch, so neither a `break` nor an extra pass shifts the run.

        Args:
            count: The epochs of the whole run, those before a resume included.

        Example::

            >>> loader = seekloader.DataLoader(range(8), batch_size=2)
            >>> loader.seek(epoch=1)
            >>> list(loader.epochs(3))
            [1, 2]
        """
        count = whole_number("the number of epochs", count)
        name = partial(DataLoader.set_epoch, self)
        return Epochs(self._batch_source, count, lambda: self._loaded, name)

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch, or after what is committed. It reads no data.

        Returns:
            Strings and integers under a fixed set of keys. For a table that is split they are equal
            on all ranks. For any other data, see `gather_state`.

        Raises:
            ValueError: On several ranks, if nobody has said who splits the data.
            RuntimeError: If another thread takes the batches, or with `in_order=False`.

        Example::

            >>> loader = seekloader.DataLoader(range(8), batch_size=2)
            >>> [loader.state_dict()["position"] for batch in loader]
            [2, 4, 6, 0]
        """
        return saving.state_dict(self._batch_source)

    def commit(self, step: int | None = None, rows: Iterable[int] | None = None) -> None:
        """With `auto_commit=False`: let states count a batch as trained on. Any thread may call it.

        Args:
            step: The batch's `last_batch.step`. By default the oldest that is open.
            rows: Places in that batch. By default all that are open.

        Raises:
            ValueError: If they are not open, or this data can only be committed in order.

        Example::

            >>> loader = seekloader.DataLoader(range(8), batch_size=2, auto_commit=False)
            >>> batches = iter(loader)
            >>> first, second = next(batches), next(batches)
            >>> loader.commit()
            >>> loader.state_dict()["position"]
            2
        """
        source, ledger = self._batch_source, self._batch_source.run.ledger
        if ledger.commits is None:
            raise RuntimeError(
                "commit() needs a loader built with auto_commit=False. This one commits each batch "
                "as it hands it over."
            )
        handed = ledger.progress.cursor.step
        ledger.commits.commit(handed, step, rows, lambda: source.describe().in_order_because)
        if not ledger.progress.open:
            ledger.count_committed_peek()

    def gather_state(self) -> dict[str, Any]:
        """Collective: one state that holds every rank's part, and is equal on all ranks.

        Returns:
            A state that every rank can load, whatever the kind of data.

        Example::

            >>> loader = seekloader.DataLoader(range(8), batch_size=2, shard=True)
            >>> state = loader.gather_state()  # on all ranks; then rank 0 writes it
            >>> loader.load_state_dict(state)
        """
        return saving.gathered_state(self._batch_source)

    def load_state_dict(
        self,
        state: dict[str, Any] | Sequence[dict[str, Any]],
        *,
        appended: bool | None = None,
        epoch: int | None = None,
        world_size: int | None = None,
        batch_size: int | None = None,
        step: int | None = None,
    ) -> None:
        """Go on from a saved place, on any number of ranks, batch size or workers.

        Args:
            state: What `state_dict` or `gather_state` returned, or the list of all ranks' states in
                their order. A state of torchdata's StatefulDataLoader opens too.
            appended: Whether the data may have grown at its end since it was saved.
            epoch: For torchdata's state, the epoch that it was saved in.
            world_size: For torchdata's state, how many ranks split the data in that run.
            batch_size: For torchdata's state, one rank's batch size in that run.
            step: For torchdata's state, the steps taken so far, for `last_batch.step` to go on.

        Raises:
            StateError: If the resume would not be exact. The loader is left as it was.

        Example::

            >>> loader = seekloader.DataLoader(range(8), batch_size=2)
            >>> states = [loader.state_dict() for batch in loader]
            >>> resumed = seekloader.DataLoader(range(8), batch_size=6)
            >>> resumed.load_state_dict(states[0])
            >>> list(resumed)
            [tensor([2, 3, 4, 5, 6, 7])]
        """
        given = {"epoch": epoch, "world_size": world_size, "batch_size": batch_size, "step": step}
        appended = self.appended if appended is None else appended
        _check_choice("appended", appended, (True, False))
        lacking = {name: value for name, value in given.items() if value is not None}
        saving.load(self._batch_source, state, appended, lacking)
        self._batch_source.run.note_ranks()
        place = self._batch_source.run.ledger.progress.cursor
        kept = [*map(copy.copy, state)] if isinstance(state, list | tuple) else copy.copy(state)
        self._loaded = Loaded(place, kept, appended, lacking)

    def exclude(self, indices: Iterable[int]) -> None:
        """Never hand these rows of the dataset over again. Call it on all ranks alike.

        Args:
            indices: Indices of the dataset. They are kept in the state.

        Raises:
            TypeError: For a stream, or a sampler that has to be run to learn its order.

        Example::

            >>> loader = seekloader.DataLoader(range(6), batch_size=4)
            >>> loader.exclude([1, 2])
            >>> list(loader)
            [tensor([0, 3, 4, 5])]
        """
        self._batch_source.move(Exclude(indices))

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch `epoch`. A place that was just restored or sought is kept.

        Args:
            epoch: Counted from 0. `epochs` makes this call for you.

        Raises:
            StateError: If a restored place in a later epoch would be lost.

        Example::

            >>> loader = seekloader.DataLoader(range(8), shuffle=True)
            >>> loader.set_epoch(3)
            >>> loader.epoch
            3
        """
        self._batch_source.move(NameEpoch(epoch))
        hooks.notify("loader_epoch_set", self, epoch)

    def seek(self, epoch: int, position: int = 0) -> None:
        """Move the cursor, forwards or back. Call it on all ranks alike.

        Args:
            epoch: The epoch that the next batch is to come from.
            position: The samples of that epoch, on all ranks together, that come before it.

        Example::

            >>> loader = seekloader.DataLoader(range(8), batch_size=2)
            >>> loader.seek(0, 6)
            >>> list(loader)
            [tensor([6, 7])]
        """
        need_commits(self._batch_source, "seek()")
        self._resized_source().move(Seek(epoch, position))

    def skip(self, samples: int) -> None:
        """Pass over samples, into the next epoch if need be. Call it on all ranks alike.

        Args:
            samples: Counted on all ranks together. A table's are not read.

        Example::

            >>> loader = seekloader.DataLoader(range(8), batch_size=2)
            >>> loader.skip(10)
            >>> loader.epoch, loader.position
            (1, 2)
        """
        need_commits(self._batch_source, "skip()")
        self._resized_source().move(Skip(samples))

    def preview(self) -> Iterator[Any]:
        """This rank's batches of the current epoch, from its start. It moves nothing.

        It talks to no other rank, so one rank may call it, also inside the loop.

        Example::

            >>> loader = seekloader.DataLoader(range(4), batch_size=2)
            >>> list(loader.preview()), loader.epoch
            ([tensor([0, 1]), tensor([2, 3])], 0)
        """
        return side_pass(self._resized_source(), Options.of(self), self._batch_source.place().epoch)

    def indices_at(self, step: int) -> list[Any]:
        """The samples of all ranks at a past or future step, in order and without padding.

        Args:
            step: Counted from 0 over the whole run, as `last_batch.step` is.

        Raises:
            TypeError: For a stream, whose samples have no indices.
            ValueError: If the step is no longer on record.

        Example::

            >>> seekloader.DataLoader(range(8), batch_size=2).indices_at(2)
            [4, 5]
        """
        if not isinstance(source := self._resized_source(), TableSource):
            raise TypeError(
                f"{type(self.dataset).__name__} is a stream, whose samples have no indices. To see "
                "a step's batch again, load a state from before it and read on, or call skip()."
            )
        return source.indices_at(step)

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective: the last batch's per-sample values from all ranks, without padding.

        Args:
            tensor: One row for each sample of the last batch, of one dtype and shape on all ranks.

        Returns:
            The rows of all ranks, in order, on the tensor's device and with no gradient.

        Example::

            >>> loader = seekloader.DataLoader(range(3), batch_size=2, shard=True)
            >>> torch.cat([loader.gather(batch * 2) for batch in loader])
            tensor([0, 2, 4])
        """
        return collectives.gather(tensor, *gathering.batch_to_gather(self._batch_source))

    def verify(self) -> None:
        """Collective: make sure, before any batch, that the ranks would split one order.

        Raises:
            RuntimeError: On all ranks, if they differ in rows, order, seed, batch size or cursor.

        Example::

            >>> seekloader.DataLoader(range(8), shuffle=True, shard=True).verify()
        """
        gathering.verify(self._resized_source())


def _is_plain_stream(dataset: object) -> bool:
    return isinstance(dataset, data.IterableDataset) and not isinstance(dataset, ShardedStream)


def _checked_concurrency(concurrency: int | None, dataset: object, seed_fn: object) -> int | None:
    if concurrency is None:
        return None
    if _is_plain_stream(dataset):
        raise ValueError(
            f"concurrency needs rows that can be read in any order, but {type(dataset).__name__} "
            "is a stream, which gives one after the other. Use num_workers, or read its files "
            "with a ShardedStream."
        )
    if seed_fn is not None and not isinstance(dataset, ShardedStream):
        raise ValueError(
            "seed_fn seeds a generator for the reads of one batch, but with concurrency the reads "
            "of several overlap. Move the random part into transform=, and seed that generator "
            "there, as from random.getrandbits(31)."
        )
    return whole_number("concurrency", concurrency, 1, MOST_CONCURRENT)


def _fetch_options(
    dataset: object, seed_fn: object, transform: Any, concurrency: int | None, device: Any
) -> dict[str, Any]:
    if transform is not None and (not callable(transform) or iscoroutinefunction(transform)):
        raise TypeError(f"transform must be a plain function of a row, but got {transform!r}.")
    concurrency = _checked_concurrency(concurrency, dataset, seed_fn)
    return {"transform": transform, "concurrency": concurrency, "device": checked_device(device)}


def _check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {choices}, but got {value!r}.")
