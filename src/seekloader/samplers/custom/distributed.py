"""Torch's DistributedSampler. Its order is a pure function, and so needs no replay."""

from bisect import bisect_right
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from seekloader.errors import MAX_COUNT
from seekloader.orders.keys import MAX_SEED, MIN_SEED, Indices
from seekloader.orders.order import NativeOrder, SequentialOrder
from seekloader.ranks.binding import warn_of_seed
from seekloader.samplers.custom.epochs import Assignment, EpochSetup, SamplerEpochs
from seekloader.samplers.sampling import OrderSampling
from seekloader.state.format import State
from seekloader.state.history import Place
from seekloader.validate import expect, read_int, reading

Spans = tuple[tuple[int, int, int], ...]
"""From one of the loader's epochs on: the sampler's epoch there, and by how much it rises."""
_COUNTING: Spans = ((0, 0, 1),)


class TorchShuffleOrder(NativeOrder):
    """The order that torch's DistributedSampler deals from. The loader's seed plays no part."""

    kind = "torch-distributed"
    mixes = True

    def __init__(self, size: int, seed: int, spans: Spans = _COUNTING) -> None:
        super().__init__(size)
        self.seed, self.spans = seed, spans
        self._table: tuple[int, Indices] | None = None

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if (table := self._table) is None or table[0] != epoch:
            generator = torch.Generator().manual_seed(
                self.seed + self.setup_in(epoch).number(epoch)
            )
            rows = torch.randperm(self.size, generator=generator, device="cpu")
            table = self._table = epoch, rows.numpy()
        return table[1][positions]

    def setup_in(self, epoch: int) -> EpochSetup:
        first, number, rise = self.spans[bisect_right(self.spans, (epoch + 1,)) - 1]
        return (
            EpochSetup(number - first)
            if rise
            else EpochSetup(assigned=(Assignment(0, "epoch", number),))
        )

    def with_epoch(self, epoch: int, setup: EpochSetup) -> "TorchShuffleOrder":
        """The same order before `epoch`."""
        was = self.setup_in(epoch)
        if (was.number(epoch), bool(was.assigned)) == (setup.number(epoch), bool(setup.assigned)):
            return self
        span = epoch, setup.number(epoch), int(not setup.assigned)
        spans = (*(one for one in self.spans if one[0] < epoch), span)
        return TorchShuffleOrder(self.size, self.seed, spans)

    def part(self, start: int, stop: int) -> NativeOrder:
        return TorchShuffleOrder(stop - start, self.seed, self.spans)

    def extra(self) -> Any:
        return {"seed": self.seed} | ({} if self.spans == _COUNTING else {"epochs": self.spans})

    def restored(self, extra: Any, epoch: int, position: int) -> NativeOrder:
        with reading("the DistributedSampler's seed or epochs"):
            seed = read_int("the DistributedSampler's seed", extra["seed"], MIN_SEED, MAX_SEED)
            spans = _read_spans(extra.get("epochs", _COUNTING))
        if seed != self.seed:
            warn_of_seed(seed, self.seed)
        return TorchShuffleOrder(self.size, seed, spans)


def _read_spans(saved: Any) -> Spans:
    name = "an epoch of the DistributedSampler"
    spans = [(read_int(name, a), read_int(name, b, -MAX_COUNT), int(bool(c))) for a, b, c in saved]
    in_order = spans[0][0] == 0 and spans == sorted(spans)
    expect(in_order, "the DistributedSampler's epochs are not in order")
    return tuple(spans)


class DistributedSampling(OrderSampling):
    """The whole order behind a DistributedSampler, so that it can be dealt to other ranks."""

    resume = "exact"

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self._sampler, self.epochs = sampler, SamplerEpochs([sampler])
        super().__init__(self._order(_COUNTING), self._order)
        self.begin(0)

    def begin(self, epoch: int) -> None:
        """A pass starts in `epoch`."""
        self.order = self._order_from(epoch)
        self.epochs.follow(epoch, self.epochs.upcoming(epoch))

    def save(self, place: Place) -> Any:
        return (self.order if place.position else self._order_from(place.epoch)).extra()

    def restore(self, state: State, saved: Any, own: bool) -> None:
        super().restore(state, saved, own)
        epoch, setup = state.place.epoch, EpochSetup()
        if isinstance(self.order, TorchShuffleOrder):
            self._sampler.seed, setup = self.order.seed, self.order.setup_in(epoch)
        self.epochs.follow(epoch, setup)

    def _order_from(self, epoch: int) -> NativeOrder:
        if not isinstance(self.order, TorchShuffleOrder):
            return self.order
        return self.order.with_epoch(epoch, self.epochs.upcoming(epoch))

    def _order(self, spans: Spans = ()) -> NativeOrder:
        sampler = self._sampler
        size = len(sampler.dataset)  # type: ignore[arg-type]
        if not sampler.shuffle:
            return SequentialOrder(size)
        spans = spans or getattr(self.order, "spans", _COUNTING)
        return TorchShuffleOrder(size, sampler.seed, spans)


def is_stock_distributed(sampler: Any) -> bool:
    kind = type(sampler)
    return kind is DistributedSampler or (
        kind.__name__ == "StatefulDistributedSampler" and kind.__module__.startswith("torchdata.")
    )
