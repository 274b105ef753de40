"""The source for map-style datasets: a sampler's order, dealt to this rank and read by index."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch.utils import data

from seekloader.errors import MAX_COUNT, StateError
from seekloader.objects.copies import StandIns, as_is, with_own_tables
from seekloader.objects.recognise import length_of
from seekloader.orders.dealing import MAX_BATCH_ROWS, Layout, Split, Tail
from seekloader.orders.keys import Indices
from seekloader.ranks.handshake import ROWS
from seekloader.ranks.topology import Topology
from seekloader.samplers.custom.distributed import DistributedSampling
from seekloader.samplers.custom.epochs import tell_epoch
from seekloader.samplers.custom.migration import translate
from seekloader.samplers.custom.replay import ReplaySampling
from seekloader.samplers.custom.sampler import chain_of, rank_attribute
from seekloader.samplers.custom.torchdata_state import state_of_native_sampler
from seekloader.samplers.editing import new_exclusions
from seekloader.samplers.scope import EpochScope
from seekloader.sources.committing import need_commits
from seekloader.sources.epochs import epoch_listeners
from seekloader.sources.run import Run, Settings
from seekloader.sources.source import (
    Draft,
    Exclude,
    Facts,
    Move,
    NameEpoch,
    Resize,
    Seek,
    Skip,
    SourceInfo,
)
from seekloader.state.commits import Commits, DealtStep, OpenStep, SavePoint
from seekloader.state.format import Rows, State
from seekloader.state.history import Place
from seekloader.state.ledger import BatchInfo
from seekloader.tables.adopt import adopt, is_native
from seekloader.tables.budget import ErrorBudget, spent_in
from seekloader.tables.fetch import Draws
from seekloader.tables.jobs import Dealing, OwedJobs
from seekloader.tables.passes import TableBase, TablePass, facts_of_place
from seekloader.tables.rows import OTHER_ROWS, RowsOfRun, fingerprint
from seekloader.workers.options import Options


class TableSource(TableBase):
    """Its place is in a `Traversal`, which it shares with its sampler if that is a native one."""

    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any, settings: Settings) -> None:
        """`batch_sampler` is one that the user gave."""
        self.dataset, self._sampler, self._batch_sampler = dataset, sampler, batch_sampler
        # Torch's BatchSampler is never run: the layout cuts the order of the sampler inside it.
        batched = batch_sampler is not None and type(batch_sampler) is not data.BatchSampler
        self._top = batch_sampler if batched else sampler
        self._is_native = is_native(self._top)
        self.traversal = adopt(dataset, self._top, batched, settings.shard)
        self.run = Run(dataset, settings, self.traversal.ledger, self.traversal.binding)
        self.counts_batches = batched and not self.traversal.sampling.batched
        """Whether each of the order's "samples" is a whole batch."""
        self._split = self._own_split()
        self._goes_on_strided = False  # A loaded run has dealt its rows to the ranks in turn.
        self._excluded: list[Indices] = []  # by this run's own calls, which a load does not undo
        self.budget, self.rows, self.owed = ErrorBudget(), RowsOfRun(dataset), OwedJobs()
        self.traversal.rows = self.rows.to_save()
        self.traversal.smallest_step = settings.smallest_step
        self.note_binding()

    # The samplers.

    def note_binding(self) -> None:
        """The seed, ranks and split that have been given so far are this loader's own."""
        self._given = self.run.binding.given

    def check_samplers(self, loader: data.DataLoader[Any]) -> None:
        """Raise if they no longer decide the order. Torch reads them anew for each pass."""
        batcher = self.run.batch_sampler
        inner = self._sampler if batcher is None else batcher.sampler
        outer = self._batch_sampler if batcher is None else batcher
        if not (loader.sampler is inner is self._sampler and loader.batch_sampler is outer):
            raise ValueError(
                "The loader's sampler or batch_sampler was replaced after the loader was built, "
                "and would have no say in the order. Build a new loader with it. To keep the "
                "workers between epochs, pass persistent_workers=True."
            )
        if self.run.binding.given != self._given:
            raise ValueError(
                f"This loader's {type(self._sampler).__name__} has since been given to a loader "
                "with another seed, topology or shard, which would change this one's data too. A "
                "sampler holds one cursor: build one for each loader."
            )

    def tell_samplers(self, epoch: int) -> None:
        """Tell those that are never run which epoch it is."""
        traversal = self.traversal
        scope = EpochScope(epoch, ranks=traversal.binding if traversal.splits else None)
        if self._is_native:
            scope.call(None, tell_epoch, [self._top], epoch)
        elif isinstance(traversal.sampling, DistributedSampling):
            scope.call(None, traversal.sampling.epochs.settled().apply, [self._top], epoch)

    def read_ahead(self) -> None:
        """Read a custom sampler one step ahead, for a framework whose own loader does."""
        if isinstance(sampling := self.traversal.sampling, ReplaySampling):
            sampling.sampler.is_expected_ahead = True

    def announce_epoch(self, epoch: int) -> bool:
        """Make the length that of a coming epoch, and say whether a custom sampler was told of it.

        One whose order would change by being told twice is left to the pass.
        """
        sampling, seed = self.traversal.sampling, self.run.binding.seed
        return isinstance(sampling, ReplaySampling) and sampling.announce(seed, epoch)

    def announce_as_saved(self) -> None:
        """After a load: tell such a sampler twice all the same, if the saved run had done so."""
        if isinstance(sampling := self.traversal.sampling, ReplaySampling):
            sampling.announce_as_saved(self.run.binding.seed, self.run.ledger.progress.cursor)

    # The layout.

    def _own_split(self) -> Split:
        sampling = self.traversal.sampling
        if sampling.batched:
            return "whole"
        if self._is_native or self.counts_batches or isinstance(sampling, DistributedSampling):
            return "stride"
        if self._batch_sampler is not None:
            return "whole"
        # A custom sampler's neighbours may belong together, as the rows of one class do.
        return "stride" if sampling.pure else "block"

    def dealing(self, pads_alone: bool | None = None) -> Dealing:
        """How the order is cut into steps now. A pass keeps the `pads_alone` that it began with."""
        ranks, settings = self.traversal.dealt_to(), self.run.settings
        size = 0 if self.traversal.sampling.batched else settings.batch_size or 1
        size = self.run.rank_batch_size(0 if self.counts_batches else size) or size
        self._check_batch_size(size)
        split = self._split
        # One rank has the same rows either way.
        if split == "block" and (ranks.world_size == 1 or self._goes_on_strided):
            split = "stride"
        if split != "whole":
            split = settings.split or split
        tail = self._tail(settings.pads_alone if pads_alone is None else pads_alone)
        return Dealing(Layout(size, ranks.world_size, tail, settings.drop_last, split), ranks.rank)

    def _check_batch_size(self, size: int) -> None:
        """Any size will do for one batch of all rows, if those are few enough."""
        if size > MAX_BATCH_ROWS:
            length = self.traversal.sampling.length()
            if length is None or length > MAX_BATCH_ROWS:
                raise ValueError(
                    f"batch_size is {size}, but the limit is {MAX_BATCH_ROWS} rows, unless an "
                    "epoch is known to have fewer. Pass a smaller one."
                )

    def _tail(self, pads_alone: bool) -> Tail:
        tail = self.run.tail
        if self.run.settings.drop_last and self.run.binding.sampler_topology is None:
            tail = "exact"  # An incomplete step is dropped, even if padding would fill it.
        elif isinstance(self.traversal.sampling, DistributedSampling) and self._top.drop_last:
            return "trim"
        return "alone" if pads_alone else tail

    # Reading.

    def begin(self, options: Options) -> TablePass:
        return TablePass(self, options)

    def draws(self) -> Draws:
        if self.traversal.splits:
            return Draws()
        binding, chain = self.run.binding, () if self._is_native else chain_of(self._top)
        by_index = binding.sampler_topology is not None or any(map(rank_attribute, chain))
        return Draws(binding.noise_rank, by_index)

    def shared_with_copy(self, options: Options) -> StandIns:
        shared = as_is(options.dataset)
        if isinstance(sampling := self.traversal.sampling, ReplaySampling):
            shared |= sampling.stand_ins(self.place().epoch)
        if epoch_listeners(options.dataset):  # Its `set_epoch` may shuffle it.
            shared |= with_own_tables(options.dataset)
        return shared

    # Moves.

    def move(self, move: Move) -> None:
        match move:
            case NameEpoch(epoch):
                self.traversal.set_epoch(epoch)
            case Seek(epoch, position):
                self.traversal.seek(epoch, position)
            case Skip(samples):
                self._skip(samples)
            case Exclude(indices):
                self._exclude(indices)
            case Resize(batch_size):
                self._resize(batch_size)

    def _skip(self, samples: int) -> None:
        self.run.need_order("skip()")
        if self.counts_batches:
            raise ValueError(
                "With a batch sampler that the loader does not split, the position counts batches "
                "and not samples. Use loader.seek(loader.epoch, loader.position + batches)."
            )
        self.traversal.skip(samples)

    def _exclude(self, indices: Iterable[int]) -> None:
        if not self.traversal.sampling.pure:
            raise TypeError(
                "exclude() needs shuffle=, a native sampler or torch's DistributedSampler. With "
                "any other, the loader cannot tell where the rows will come, or how long an epoch "
                "is. Leave them out in the sampler."
            )
        self.run.need_order("exclude()")
        need_commits(self, "exclude()")
        self.traversal.refresh()
        size = length_of(self.dataset)
        asked = new_exclusions(indices, MAX_COUNT if size is None else size, ())
        self.traversal.exclude(asked)
        self._excluded.append(asked)

    def _resize(self, batch_size: int) -> None:
        """The cursor counts samples, so the next plan can begin there at any size."""
        self._check_batch_size(batch_size)
        progress = self.run.ledger.progress
        place = progress.place_of_next_batch
        if place.position and not self.run.settings.in_order:
            raise RuntimeError(
                "With in_order=False, batch_size cannot be changed in mid-epoch: the batches "
                "handed over are not a prefix of the order, so the rest cannot be cut anew. "
                "Change it between epochs, or pass in_order=True."
            )
        if progress.open and progress.midway and self._brings_rank_back(place, batch_size):
            raise RuntimeError(
                'With tail="exact", batch_size cannot be changed before this epoch\'s last step: '
                "some ranks have had their last batch, and would miss the rows that the new size "
                'gives them. Change it after the epoch, or use tail="pad".'
            )
        self.owed = OwedJobs()  # A peek may have left some, of the old size.

    def _brings_rank_back(self, place: Place, batch_size: int) -> bool:
        """Only where whole batches are dealt does their size decide which ranks have one."""
        layout = self.dealing().layout
        if layout.split != "whole" or layout.tail != "exact" or layout.drop_last:
            return False
        queue, size = self.traversal.queue(place), self.run.rank_batch_size(batch_size)
        if layout.world_size == 1 or (step := queue.step(layout)) is None:
            return False
        return len(step.ends) < min(-(-step.size // size), layout.world_size)

    # Saving and restoring.

    def save(self) -> Draft:
        self.run.need_order("state_dict()")
        self.traversal.rows = self.rows.to_save()
        return Draft(self.budget.stamp(self.traversal.state(), self.run.topology))

    def with_later_changes(self, state: State, then: Place) -> State:
        """The `state` of `then`, with the weights, exclusions and jumps of the step since."""
        if not self.traversal.sampling.pure:
            return state
        ledger, rank = self.run.ledger, self.dealing().rank
        commits, latest = Commits(ledger.notices), ledger.entry.latest
        commits.restart(then)
        if latest is not None and ledger.progress.cursor.step > then.step:  # Else none was left.
            if latest.step != then.step:
                return state
            place = then if then.epoch == latest.epoch else then.moved(latest.epoch)
            queue, layout = self.traversal.queue(place), latest.layout
            step = queue.step(layout)
            assert step is not None
            dealt = DealtStep(queue, step, layout)
            opened = OpenStep(place.step, SavePoint(place), 1, dealt, 0, rank)
            commits.record(opened, place.dealt_in(layout).after(latest.span))
        now = self.traversal.state(commits)
        return state._replace(place=now.place, extra=now.extra)

    def restore(self, state: State, appended: bool) -> None:
        traversal, saved = self.traversal, self.traversal.with_own_rows(state)
        if self.run.settings.checks and self.rows.differ(saved, appended):
            raise StateError(OTHER_ROWS)
        spent = spent_in(saved, self.run.topology)
        traversal.restore(traversal.appended(state) if appended else state)
        self._after_restoring(spent, saved.rows)

    def restore_torchdata(self, saved: Mapping[str, Any], lacking: Mapping[str, int]) -> None:
        """Go on from a state of torchdata's, with `lacking` for what it does not hold."""
        traversal = self.traversal
        if (state := state_of_native_sampler(saved)) is not None:
            traversal.load(state)
        else:
            traversal.refresh(at_once=True)
            with traversal.binding.without_seed():
                traversal.load(translate(traversal, saved, **lacking))
        self._after_restoring([], None)

    def _after_restoring(self, spent: list[int], rows: Rows | None) -> None:
        cursor = self.run.ledger.progress.cursor
        layouts = (record.layout for record in cursor.history[-1:])
        self._goes_on_strided = any(one.split == "stride" and one.world_size > 1 for one in layouts)
        self.budget.restore(cursor, spent)
        self.rows.restore(rows)
        self.owed = OwedJobs()
        if self._excluded:
            self._excluded = [np.concatenate(self._excluded)]
            self.traversal.exclude(self._excluded[0])

    # Questions.

    @property
    def in_order_because(self) -> str | None:
        """Why steps can only be committed whole and in order, if that is so."""
        if not (self.traversal.per_rank or self.counts_batches):
            return None
        return (
            "the sampler and not the loader splits the data, so open rows could not be shared out "
            "again. Let the loader split it (shard=True)."
        )

    def describe(self) -> SourceInfo:
        traversal, sampling, layout, problems = self.traversal, self.traversal.sampling, None, []
        try:
            layout = self.dealing().layout
        except ValueError as error:  # The first pass would raise this.
            problems.append(str(error))
        names = {"sequential": None, "random": "a shuffle"}
        return SourceInfo(
            sampling.resume,
            problems,
            layout,
            splits=traversal.splits,
            per_rank=traversal.per_rank or not traversal.shares_rows,
            follows_seed=sampling.follows_seed(),
            ambiguous=names.get(sampling.identity().kind, f"a {type(self._top).__name__}"),
            in_order_because=self.in_order_because,
            counts_batches=self.counts_batches,
            replayed=not sampling.pure,
        )

    def identity(self) -> Facts:
        traversal, sampling = self.traversal, self.traversal.sampling
        layout, seed = self.dealing().layout, self.run.binding.seed
        traversal.refresh()
        place, identity = self.run.ledger.progress.place_without_peek, sampling.identity()
        facts = {
            "seed": seed,
            "dataset length": identity.size,
            "order": (identity.kind, identity.params),
            **facts_of_place(place, layout),
            "step": place.step,
        }
        if sampling.pure:
            facts["order's settings"] = sampling.save(place)
            facts["epoch from torchdata"] = sampling.inherited() if traversal.splits else None
        elif traversal.splits and layout.world_size > 1:
            facts["sampler's next indices"] = sampling.opening(seed, place.epoch)
        compares = self.run.settings.checks and traversal.shares_rows
        return facts | {ROWS: fingerprint(self.dataset) if compares else None}

    def place(self) -> Place:
        place = super().place()
        return self.traversal.shown(self.dealing().layout) if place.position else place

    def count(self, whole: bool) -> int:
        self.traversal.refresh()
        if not whole and self.run.ledger.progress.empty:
            return 0
        place = self.place()
        start = Place(place.epoch, edits=place.edits) if whole else place
        layout, rank = self.dealing()
        return self.traversal.count(layout, rank, start)

    def indices_at(self, step: int) -> list[Any]:
        self.run.need_order("indices_at()")
        if self.traversal.per_rank and self.run.binding.sampler_topology is not None:
            raise ValueError(
                "The sampler splits the data itself, so this rank cannot know the other ranks' "
                "samples. Log loader.last_batch on each rank, or let the loader split the data."
            )
        indices = self.traversal.indices_at(step, self.dealing().layout)
        return list(indices[0]) if self.counts_batches else indices

    def gathering(self, latest: BatchInfo) -> Topology:
        """The ranks that have the step of `latest`. Raises on all alike if some will lack one."""
        self.run.need_order("gather()")
        traversal, layout, span = self.traversal, latest.layout, latest.span
        if layout.tail == "exact" and not layout.drop_last:
            if span.last:
                uneven = (len(span.ends) or span.size) < layout.world_size
            else:
                cursor, last_rank = self.run.ledger.progress.cursor, layout.world_size - 1
                place = cursor._replace(epoch=latest.epoch, position=span.stop)
                uneven = traversal.count(layout, 0, place) != traversal.count(
                    layout, last_rank, place
                )
            if uneven:
                raise RuntimeError(
                    'With tail="exact", some ranks have no batch in this epoch\'s last step, so '
                    'gather() would hang there. Use tail="pad": gather() removes the padding.'
                )
        return self.run.topology if traversal.per_rank else traversal.dealt_to()
