"""The one epoch that another loader began, as an order. A state holds it under `borrowed`."""

from typing import Any

import numpy as np
import torch

from seekloader.errors import START_OVER, StateError, damaged
from seekloader.objects.plain import from_plain, to_plain
from seekloader.orders.keys import Indices, digest
from seekloader.orders.order import NativeOrder, RandomOrder, among

_LIBRARY = "torchdata"
_DRAWS_AT_A_TIME = 32


class InheritedOrder(RandomOrder):
    """The shuffle of torchdata or a stock Trainer in one epoch, and ours in all others."""

    def __init__(self, own: RandomOrder, epoch: int, generator: torch.Tensor) -> None:
        super().__init__(own.size, own.length, own.replacement)
        self.epoch = epoch
        self._table, _ = draw_epoch(self, generator)
        self.record = {
            "library": _LIBRARY,
            "epoch": epoch,
            "generator": to_plain(generator),
            # Unlike our own orders, this one rests on a random stream that torch may change.
            "digest": digest(self._table),
        }

    def indices(self, seed: int, epoch: int, positions: Indices) -> Indices:
        if epoch == self.epoch:
            return self._table[positions]
        return super().indices(seed, epoch, positions)

    def positions_of(self, seed: int, epoch: int, rows: Indices) -> Indices | None:
        if epoch == self.epoch:
            return np.flatnonzero(among(self._table, rows))
        return super().positions_of(seed, epoch, rows)


def draw_epoch(shape: RandomOrder, start: torch.Tensor) -> tuple[Indices, torch.Tensor]:
    """What torchdata's RandomSampler gives from a generator state, and the state after that."""
    generator = torch.Generator().set_state(start)
    parts = [torch.empty(0, dtype=torch.int64, device="cpu")]
    for _ in range(0, shape.length, _DRAWS_AT_A_TIME if shape.replacement else shape.size or 1):
        if shape.replacement:
            part = torch.randint(shape.size, (_DRAWS_AT_A_TIME,), generator=generator, device="cpu")
        else:
            part = torch.randperm(shape.size, generator=generator, device="cpu")
        parts.append(part)
    return torch.cat(parts).numpy()[: shape.length], generator.get_state()


def checked_generator(state: Any) -> torch.Tensor:
    try:
        # A checkpoint is often loaded with a map_location that moves every tensor.
        return torch.Generator().set_state(state.cpu()).get_state()
    except (AttributeError, TypeError, RuntimeError) as error:
        raise damaged("the sampler's generator cannot be read") from error


def record_of(order: NativeOrder) -> Any:
    """The JSON values that `with_inherited` takes."""
    return order.record if isinstance(order, InheritedOrder) else None


def with_inherited(order: NativeOrder, record: Any) -> NativeOrder:
    """`order` with the inherited epoch that a state describes, and with no other."""
    if record == record_of(order):
        return order
    if not isinstance(order, RandomOrder):
        raise damaged(f"a {order.kind!r} order cannot have an epoch that another loader began")
    if record is None:
        return RandomOrder(order.size, order.length, order.replacement)
    epoch = record.get("epoch") if isinstance(record, dict) else None
    if type(epoch) is not int or epoch < 0 or record.get("library") != _LIBRARY:
        raise damaged("its record of the epoch that another loader began cannot be read")
    inherited = InheritedOrder(order, epoch, checked_generator(from_plain(record.get("generator"))))
    if inherited.record["digest"] != record.get("digest"):
        raise StateError(
            f"Epoch {epoch} of this state runs in the order of the loader that began it, and torch "
            f"{torch.__version__} does not draw the order that was saved. Finish that epoch on the "
            f"version of torch that saved the state. {START_OVER}"
        )
    return inherited
