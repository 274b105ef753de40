"""The feed for map-style datasets: plan steps, have them fetched, and hand them over."""

from collections.abc import Iterator
from typing import Any

from seekloader.core import state as format_
from seekloader.core.history import Place
from seekloader.loading.engine import Engine, InProcess
from seekloader.loading.failures import Budget
from seekloader.loading.feed import LastBatch, Share
from seekloader.loading.jobs import Dealing, Job
from seekloader.loading.options import Options
from seekloader.loading.passes import Pass, Prefetch
from seekloader.loading.workers import Workers
from seekloader.samplers.adopt import Adopted
from seekloader.topology import Topology

_PROBE = 64


class IndexedFeed:
    def __init__(self, adopted: Adopted, in_order: bool) -> None:
        self.adopted, self.tracker = adopted, adopted.tracker
        self.last_batch: LastBatch | None = None
        self.ends_epoch = False
        self.in_order = in_order
        self._divided = False
        self._last: tuple[Job, Dealing] | None = None
        self.budget = Budget()
        self.prefetch = Prefetch()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "prefetch": Prefetch()}

    @property
    def seed(self) -> int:
        return self.tracker.binding.seed

    @property
    def topology(self) -> Topology:
        return self.tracker.topology

    @property
    def per_rank(self) -> bool:
        return self.tracker.per_rank

    def supply(self, seed: int | None = None, topology: Topology | None = None) -> None:
        self.tracker.supply(seed, topology)

    def deal_in_blocks(self) -> None:
        if self.adopted.split == "stride":
            self.adopted.split = "block"

    def divide_batch(self, divided: bool) -> None:
        self._divided = divided

    def dealing(self) -> Dealing:
        ranks = self.tracker.dealt_to()
        layout = self.adopted.layout(ranks.world_size)
        if self._divided and (world_size := self.topology.world_size) > 1:
            if self.adopted.atomic or not layout.batch_size or layout.batch_size % world_size:
                raise ValueError(
                    f"To divide each batch among {world_size} ranks, the loader needs a batch_size "
                    f"that is a multiple of {world_size}. Change it, or stop splitting batches."
                )
            layout = layout._replace(batch_size=layout.batch_size // world_size)
        return Dealing(layout, ranks.rank)

    def place(self) -> Place:
        place = self.tracker.ledger.progress.shown
        return self.tracker.shown(self.dealing().layout) if place.position else place

    def length(self) -> int:
        self.tracker.refresh()
        return self.tracker.count(*self.dealing(), Place(self.place().epoch))

    def remaining(self) -> int:
        self.tracker.refresh()
        return (
            0
            if self.tracker.ledger.progress.empty
            else self.tracker.count(*self.dealing(), self.place())
        )

    def state_dict(self) -> dict[str, Any]:
        self._need_order("state_dict()")
        return format_.encode(self.tracker.state())

    def load_state_dict(self, state: Any, **lacking: Any) -> None:
        self.tracker.load(state, **lacking)
        self.last_batch = self._last = None

    def set_epoch(self, epoch: int) -> None:
        self.tracker.set_epoch(epoch)

    def seek(self, epoch: int, position: int) -> None:
        self.tracker.seek(epoch, position)

    def skip(self, samples: int) -> None:
        self._need_order("skip()")
        if self.adopted.atomic:
            raise ValueError(
                "With a batch sampler that the loader does not split, the position counts batches "
                "and not samples. Use loader.seek(loader.epoch, loader.position + batches)."
            )
        self.tracker.skip(samples)

    def indices_at(self, step: int) -> list[Any]:
        self._need_order("indices_at()")
        if self.tracker.per_rank and self.tracker.sampler_topology is not None:
            raise ValueError(
                "The sampler splits the data itself, so this rank cannot know the other ranks' "
                "samples. Log loader.last_batch on each rank, or let the loader split the data."
            )
        indices = self.tracker.indices_at(step, self.dealing().layout)
        return list(indices[0]) if self.adopted.atomic else indices

    def share(self) -> Share:
        if self._last is None:
            raise RuntimeError("gather() needs a batch. Call it inside the loop over the loader.")
        self._need_order("gather()")
        job, (layout, _) = self._last
        if layout.tail == "exact" and not layout.drop_last:
            place, last_rank = Place(job.epoch, job.step.start), layout.world_size - 1
            if self.tracker.count(layout, 0, place) != self.tracker.count(layout, last_rank, place):
                raise RuntimeError(
                    'With tail="exact", some ranks have no batch in this epoch\'s last step, so '
                    'gather() would hang there. Use tail="pad": gather() removes the padding.'
                )
        indices, positions, padding = job.hand
        topology = self.topology if self.tracker.per_rank else self.tracker.dealt_to()
        stride = 0 if self.adopted.atomic else positions.step
        return Share(topology, positions.start, stride, len(indices), padding)

    def facts(self) -> dict[str, Any]:
        tracker, (layout, _) = self.tracker, self.dealing()
        tracker.refresh()
        place, identity = tracker.ledger.progress.without_peek, tracker.source.identity()
        facts = {
            "seed": self.seed,
            "dataset length": identity.size,
            "order": (identity.kind, identity.params),
            "batch size": layout.batch_size,
            "tail": layout[2:],
            "cursor (epoch, position)": place[:2],
            "step": place.step,
        }
        if tracker.source.pure:
            facts["order's settings"] = tracker.source.save(place)
            facts["epoch from torchdata"] = tracker.source.borrowed() if tracker.splits else None
        elif tracker.splits:
            epoch = tracker.source.open(self.seed, place.epoch, place.position)
            # With a state of its own, a sampler must not be read further than the next steps.
            probe = _PROBE if tracker.source.resume != "sampler-state" else 0
            stop = epoch.reach(place.position + probe)
            facts["sampler's next indices"] = repr(epoch.take(range(place.position, stop)))
        return facts

    def batches(self, options: Options) -> Iterator[Any]:
        return Pass(self, options)

    def make_engine(self, options: Options) -> Engine:
        if not options.num_workers:
            return InProcess(options)
        identity = (self.seed, self.tracker.ledger.progress.cursor.epoch, self.topology.rank)
        return Workers(options, identity)

    def _need_order(self, what: str) -> None:
        if not self.in_order:
            raise RuntimeError(
                f"{what} needs in_order=True. With in_order=False, the batches handed over are "
                "not a prefix of the order, so no position describes them."
            )
