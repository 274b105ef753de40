"""Torch's own samplers whose order is a pure function, and so needs no replay."""

import json
from bisect import bisect_right
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from seekloader.errors import MAX_COUNT, damaged, whole_number
from seekloader.orders.keys import MAX_SEED, MIN_SEED, Indices
from seekloader.orders.order import NativeOrder, SequentialOrder
from seekloader.ranks.binding import warn_of_seed
from seekloader.samplers.custom.numbering import Numbering, Told
from seekloader.samplers.sampling import OrderSampling
from seekloader.state.format import State
from seekloader.state.history import Place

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
            generator = torch.Generator().manual_seed(self.seed + self.told(epoch).number(epoch))
            rows = torch.randperm(self.size, generator=generator, device="cpu")
            table = self._table = epoch, rows.numpy()
        return table[1][positions]

    def told(self, epoch: int) -> Told:
        first, number, rise = self.spans[bisect_right(self.spans, (epoch + 1,)) - 1]
        return Told(number - first) if rise else Told(assigned=((0, "epoch", number),))

    def with_epoch(self, epoch: int, told: Told) -> "TorchShuffleOrder":
        """The same order before `epoch`."""
        was = self.told(epoch)
        if (was.number(epoch), bool(was.assigned)) == (told.number(epoch), bool(told.assigned)):
            return self
        span = epoch, told.number(epoch), int(not told.assigned)
        spans = (*(one for one in self.spans if one[0] < epoch), span)
        return TorchShuffleOrder(self.size, self.seed, spans)

    def part(self, start: int, stop: int) -> NativeOrder:
        return TorchShuffleOrder(stop - start, self.seed, self.spans)

    def extra(self) -> Any:
        return {"seed": self.seed} | ({} if self.spans == _COUNTING else {"epochs": self.spans})

    def restored(self, extra: Any, epoch: int, position: int) -> NativeOrder:
        seed = extra.get("seed") if isinstance(extra, dict) else None
        if type(seed) is not int or not MIN_SEED <= seed <= MAX_SEED:
            raise damaged(f"the DistributedSampler's seed is {json.dumps(seed)[:40]}")
        spans = _read_spans(extra.get("epochs", _COUNTING))
        if seed != self.seed:
            warn_of_seed(seed, self.seed)
        return TorchShuffleOrder(self.size, seed, spans)


def _read_spans(saved: Any) -> Spans:
    try:
        spans = tuple(
            (whole_number("", first), whole_number("", number, -MAX_COUNT), int(bool(rise)))
            for first, number, rise in saved
        )
        if spans[0][0] or spans != tuple(sorted(spans)):
            raise ValueError
    except (IndexError, TypeError, ValueError) as error:
        raise damaged("the DistributedSampler's epochs cannot be read") from error
    return spans


class DistributedSampling(OrderSampling):
    """The whole order behind a DistributedSampler, so that it can be dealt to other ranks."""

    resume = "exact"

    def __init__(self, sampler: DistributedSampler[Any]) -> None:
        self._sampler, self.numbering = sampler, Numbering([sampler])
        super().__init__(self._order(_COUNTING), self._order)
        self.begin(0)

    def begin(self, epoch: int) -> None:
        """A pass starts in `epoch`."""
        self.order = self._order_from(epoch)
        self.numbering.follow(epoch, self.numbering.upcoming(epoch))

    def save(self, place: Place) -> Any:
        return (self.order if place.position else self._order_from(place.epoch)).extra()

    def restore(self, state: State, saved: Any, own: bool) -> None:
        super().restore(state, saved, own)
        epoch, told = state.place.epoch, Told()
        if isinstance(self.order, TorchShuffleOrder):
            self._sampler.seed, told = self.order.seed, self.order.told(epoch)
        self.numbering.follow(epoch, told)

    def _order_from(self, epoch: int) -> NativeOrder:
        if not isinstance(self.order, TorchShuffleOrder):
            return self.order
        return self.order.with_epoch(epoch, self.numbering.upcoming(epoch))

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
