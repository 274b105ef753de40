"""The extension point for a framework: what an adapter may do to a loader, and a script may not."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch

from seekloader.loader.choice import HuggingFaceSource
from seekloader.loader.data_loader import DataLoader
from seekloader.loader.info import Driven, LoaderInfo, StateInfo, TorchdataInfo
from seekloader.objects.copies import as_is, copy_for_look
from seekloader.orders.edits import Exclusion
from seekloader.orders.order import RandomOrder
from seekloader.ranks.topology import TopologyLike, as_topology, has_process_group
from seekloader.samplers.custom import torchdata_state as torchdata
from seekloader.samplers.inherited import InheritedOrder
from seekloader.samplers.native import NativeSampler
from seekloader.sources import preview, resizing
from seekloader.sources.iterator import Batches, PassHook
from seekloader.sources.run import Resizes
from seekloader.sources.source import Draft, Source
from seekloader.state.format import decode, encode, is_state
from seekloader.state.joining import join
from seekloader.state.ledger import BatchInfo
from seekloader.state.progress import Progress
from seekloader.streams.source import StreamSource
from seekloader.tables.source import TableSource
from seekloader.workers.options import Options

__all__ = [
    "BatchInfo",
    "Driver",
    "NativeSampler",
    "OnPass",
    "PassHook",
    "Resizes",
    "StateInfo",
    "TorchdataInfo",
]

OnPass = Callable[[DataLoader[Any]], PassHook | Iterator[Any] | None]


class Driver:
    """Steers a loader on behalf of a framework.

    Most adapters need four members: `bind` before training, `checkpoint` to save, `close` at the
    end, and `info` to ask. The others are for a framework that owns the loop, and follows its
    passes or reads ahead of them.

    A Driver holds nothing but its loader, so make one wherever it is needed.

    Args:
        loader: A `seekloader.DataLoader`. One of our samplers, inside another library's loader,
            will do for `bind` and `info`.

    Attributes:
        info: A read-only view of the loader's seed, ranks, place and data.

    Raises:
        TypeError: `loader` is neither.

    Example::

        >>> loader = seekloader.DataLoader(range(8), batch_size=2)
        >>> driver = seekloader.Driver(loader)
        >>> driver.bind(seed=0, topology=seekloader.Topology(1, 2))
        >>> batches = iter(loader)
        >>> next(batches)
        tensor([1, 3])
        >>> driver.checkpoint()["position"]
        4
        >>> driver.close()
    """

    __slots__ = ("info",)

    def __init__(self, loader: Driven) -> None:
        if not isinstance(loader, DataLoader | NativeSampler):
            raise TypeError(
                f"Driver takes a seekloader.DataLoader, but got a {type(loader).__name__}. For "
                "torch's, use seekloader.DataLoader.from_torch(loader)."
            )
        self.info = LoaderInfo(loader)

    def bind(
        self,
        *,
        seed: int | None = None,
        topology: "TopologyLike | None" = None,
        shard: bool | None = None,
        deal_streams: bool = False,
        pad_streams: bool = False,
        pad_tables: bool = True,
        blocks: Literal["rank", "global"] | None = None,
        read_ahead: bool = False,
        any_thread: bool = False,
        resizes: Resizes | None = None,
    ) -> None:
        """Give the loader the framework's seed, ranks and ways. It talks to no other rank.

        The loader's own arguments and a loaded state win, and a run that has begun keeps its seed.
        What a call leaves out stays as it is.

        Args:
            seed: The same on all ranks, if they share one order.
            topology: The data-parallel ranks, as for `DataLoader`.
            shard: Whether to split the data. True, unless an earlier call has said otherwise.
            deal_streams: Take a stream of no known kind to be whole, and deal out its rows.
            pad_streams: Pad streams that the user has split to the longest, as training needs.
            pad_tables: False makes a map-style loader's `tail` "exact".
            blocks: Give each rank a contiguous part of each step. It says whether `batch_size` is
                that of one "rank", or the "global" one.
            read_ahead: Read a custom sampler one step ahead, so that an epoch's last batch is
                known even if the sampler's length is wrong.
            any_thread: Let any thread save. The framework answers for batches that others hold.
            resizes: When the program may assign `loader.batch_size`: "always", "between epochs" or
                "never". A framework that has counted its steps beforehand would lose rows.
        """
        info = self.info
        has_begun = info._ledger.progress.place_without_peek.step > 0
        if shard is None:
            shard = info._binding.supplied_split is not False
        dealt_to = info._binding.data_ranks, info._binding.is_split
        info._binding.supply(None if has_begun else seed, as_topology(topology), shard)
        if not isinstance(loader := info._driven, DataLoader):
            return
        source, run = info._source, info._source.run
        run.settings.pads_streams |= pad_streams
        run.threads.any_may_save |= any_thread
        run.settings.resizes = resizes or run.settings.resizes
        if blocks is not None:
            run.settings.split = run.settings.split or "block"
            run.settings.divides_batch = blocks == "global"
        if deal_streams and isinstance(source, StreamSource) and source.is_plain:
            run.binding.ask_to_split()
        if isinstance(source, TableSource):
            if run.ledger.progress.open and dealt_to != (run.topology, run.binding.is_split):
                run.ledger.replan()  # What was planned is the part of other ranks.
            if not pad_tables:
                vars(loader)["tail"] = run.settings.tail = "exact"
            if read_ahead:
                source.read_ahead()

    def agree(self, on: Literal["seed", "data", "pass"] = "data") -> None:
        """Collective: settle now what the ranks would otherwise settle in a pass's first steps.

        Args:
            on: With "seed", data rank 0's stands, if a split loader is to draw one. "data" is
                `loader.verify()`, unless the loader has `checks=False`. "pass" comes after a first
                batch, and compares the ranks as the next batches would.

        Raises:
            RuntimeError: The ranks differ.
        """
        loader, run = self.info._loader, self.info._source.run
        if on == "seed":
            if run.binding.fixed_seed is None:
                run.binding.settle_seed()
        elif on == "pass":
            loader._rank_check.confirm(run)
        elif on != "data":
            raise ValueError(f'on must be "seed", "data" or "pass", but got {on!r}.')
        elif run.settings.checks:
            loader.verify()

    def checkpoint(self) -> dict[str, Any]:
        """Collective, if there is a process group: the one state that a checkpoint has to hold.

        Returns:
            A state that is equal on all ranks. Give it to `loader.load_state_dict` on each rank of
            the next run, which may have another number of them if the kind of data allows.

        Raises:
            RuntimeError: States differ by rank, and there is no process group to join them through.
        """
        loader = self.info._loader
        differs = self.info.source.per_rank or not loader.auto_commit
        return loader.gather_state() if differs or has_process_group() else loader.state_dict()

    def close(self) -> None:
        """Stop the workers, persistent ones too. The place stays, and reading on starts others."""
        run = self.info._source.run
        if run.ledger.progress.open and (iterator := run.iterator()) is not None:
            iterator.interrupt()
        run.executor.stop()

    # Following the passes.

    def on_pass(self, callback: OnPass | None) -> None:
        """Have each `iter(loader)` call `callback(loader)` first. It replaces an earlier one.

        Args:
            callback: Returns a hook to follow that pass, an iterator to stand in for it, or None.
                A hook's `hand_over(batch, info)` returns what the loop gets, and its `close()` is
                called when the pass ends or is dropped.

        Example::

            >>> class Negate:
            ...     def hand_over(self, batch, info):
            ...         return -batch
            ...     def close(self):
            ...         pass
            >>> loader = seekloader.DataLoader(range(4), batch_size=2)
            >>> seekloader.Driver(loader).on_pass(lambda loader: Negate())
            >>> list(loader)
            [tensor([ 0, -1]), tensor([-2, -3])]
        """
        self.info._loader._watcher = callback

    def open_pass(
        self, hook: PassHook | None = None, *, side_epoch: int | None = None
    ) -> Iterator[Any]:
        """A pass that the `on_pass` callback does not hear of, for it to wrap or to return.

        Args:
            hook: Follows the pass.
            side_epoch: Makes it a side pass, which reads that epoch from its start and moves
                nothing. By default it is the loader's next pass.
        """
        loader = self.info._loader
        if side_epoch is not None:
            return preview.side_pass(loader._batch_source, Options.of(loader), side_epoch, hook)
        return Batches(loader._batch_source, Options.of(loader), hook, loader._rank_check)

    def mark_trained(self) -> None:
        """Say that the latest batch was trained on, so it is no peek even if its pass ends here."""
        self.info._ledger.count_as_trained()

    def announce(self, epoch: int | None) -> bool:
        """Tell a custom sampler of an epoch before its pass, so that `len(loader)` is right for it.

        One whose order would change by being told twice is left to the pass.

        Args:
            epoch: None, after a load, tells even such a sampler if the saved run had done so.

        Returns:
            Whether a sampler was told of `epoch`.
        """
        if not isinstance(source := self.info._source, TableSource):
            return False
        if epoch is None:
            source.announce_as_saved()
            return False
        return source.announce_epoch(epoch)

    @contextmanager
    def override(
        self,
        *,
        batch: BatchInfo | None = None,
        pad_alone: bool = False,
        collate: bool = True,
        **arguments: Any,
    ) -> Iterator[None]:
        """A context in which the loader differs, for `len` and for passes that begin in it.

        Args:
            batch: What `last_batch` and `gather` refer to, for a framework that has read ahead of
                its loop. Read no batch meanwhile.
            pad_alone: Give a map-style loader's padding a step of its own, so that each batch is
                all real or all padding.
            collate: False gives plain lists of rows, on the host, for a framework to cut anew.
            arguments: Others for the constructor. A stream keeps its place through a `batch_size`
                alone. With any others, it reads as a new loader around its dataset and sampler
                would, and needs `bind` again.
        """
        loader, run = self.info._loader, self.info._source.run
        with ExitStack() as stack:
            if batch is not None:
                stack.callback(run.ledger.show, self.info.batch)
                run.ledger.show(batch)
            if pad_alone:
                _swap(stack, run.settings, {"pads_alone": True})
            if not collate:
                _swap(stack, loader, {"collate_fn": list, "pin_memory": False})
                _swap(stack, loader, {"_fetch_options": loader._fetch_options | {"device": None}})
            is_stream = isinstance(self.info._source, StreamSource | HuggingFaceSource)
            if set(arguments) == {"batch_size"} and is_stream:
                stack.callback(resizing.rebuild_with, run, loader.batch_size or 1)
                resizing.rebuild_with(run, arguments["batch_size"])
            elif arguments:
                other = vars(DataLoader(**self.info.arguments | arguments))
                names = ("_batch_source", "batch_sampler", *arguments.keys() & other.keys())
                _swap(stack, loader, {name: other[name] for name in names})
            yield

    def clone(self, seed: int) -> DataLoader[Any]:
        """A second loader, to be read beside this one. Of the datasets, only a stream is copied.

        Args:
            seed: Takes the place of any that this loader has.
        """
        loader = self.info._loader
        shared = [loader.collate_fn, loader.worker_init_fn, vars(loader)["seed_fn"]]
        shared += [loader.generator, loader.multiprocessing_context, Options.of(loader).transform]
        if isinstance(loader._batch_source, TableSource):
            shared.append(loader.dataset)
        second = copy_for_look(loader, as_is(*shared))
        second._batch_source.run.binding.reseed(seed)
        if isinstance(source := second._batch_source, TableSource):
            source.note_binding()
        return second

    # A framework's own checkpoints.

    def bookmark(self) -> Callable[[], dict[str, Any]]:
        """Keep this rank's state, for a framework that is about to read a batch ahead of training.

        Returns:
            A function that gives the state of this moment, with the weights that have been set
            since. For a native order, it adds exclusions and jumps too.
        """
        loader, source = self.info._loader, self.info._source
        if not loader.auto_commit:
            return partial(dict, loader.state_dict())
        run = source.run
        beside = {"datasets": run.dataset_epochs.save(), "batch_sizes": resizing.saved_sizes(run)}
        return partial(_bookmarked, source, source.save(), run.ledger.progress, beside)

    def take_over(self, epoch: int, position: int, generator: torch.Generator | None) -> None:
        """Go on in an epoch that torch's loader began, and in our own order after it.

        Args:
            epoch: That epoch.
            position: The samples that all ranks together have had of it.
            generator: As it stood before `torch.randperm` shuffled the epoch. None for plain order.
        """
        loader = self.info._loader
        loader.seek(epoch, position)
        placed = decode(loader.state_dict())
        if generator is not None:
            rows = placed.identity.size
            order = InheritedOrder(RandomOrder(rows, rows, False), epoch, generator.get_state())
            placed = placed._replace(borrowed=order.record)
        loader.load_state_dict(encode(placed))

    @staticmethod
    def read(state: Any, *others: Any) -> StateInfo | TorchdataInfo | None:
        """What a saved state says, without loading it.

        Args:
            state: Any value of a checkpoint.
            others: The states that other ranks saved at the same step. Their parts are joined in.

        Returns:
            None if `state` is neither ours nor torchdata's.

        Raises:
            StateError: It is damaged.
        """
        if torchdata.is_torchdata_state(state):
            return TorchdataInfo(state)
        if not is_state(state):
            return None
        saved = join([*map(decode, (state, *others))]) if others else decode(state)
        return StateInfo(
            encode(saved) if others else state,
            saved.place,
            saved.identity.kind,
            saved.split,
            per_rank=bool(saved.ranks),
            has_exclusions=any(isinstance(edit, Exclusion) for edit in saved.place.edits),
            batch_sizes=saved.batch_sizes,
        )


def _swap(stack: ExitStack, owner: object, values: dict[str, Any]) -> None:
    """Set attributes past any setter's checks, until the stack closes."""
    stack.callback(vars(owner).update, {name: vars(owner)[name] for name in values})
    vars(owner).update(values)


def _bookmarked(source: Source, draft: Draft, then: Progress, beside: Any) -> dict[str, Any]:
    state, changed = draft.state(source), source.run.ledger.progress.version != then.version
    if changed and isinstance(source, TableSource):
        state = source.with_later_changes(state, then.cursor)
    return encode(state._replace(**beside))
