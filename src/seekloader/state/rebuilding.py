"""A saved run's order from its state alone."""

from typing import Any

from seekloader.orders.mixture import MixtureOrder
from seekloader.orders.order import BlockOrder, NativeOrder, RandomOrder, SequentialOrder
from seekloader.validate import expect, read_int, read_ints, reading

REBUILT_KINDS = (SequentialOrder.kind, RandomOrder.kind, BlockOrder.kind, MixtureOrder.kind)
_MAX_SOURCES = 2**16


def rebuilt(
    identity: tuple[str, int, dict[str, Any]], extra: Any, epoch: int, position: int
) -> NativeOrder | None:
    """None if it takes data such as weights or a custom sampler."""
    kind, size, params = identity
    with reading(f"the parameters of its {kind!r} order"):
        if kind == SequentialOrder.kind:
            return SequentialOrder(size)
        if kind == RandomOrder.kind:
            length = read_int("num_samples", params["num_samples"]) if size else 0
            return RandomOrder(size, length, bool(params["replacement"]))
        if kind == BlockOrder.kind:
            block_size = read_int("block_size", params["block_size"], 1)
            return BlockOrder(size, block_size, read_int("window", params["window"], 1))
        if kind == MixtureOrder.kind:
            sizes = read_ints("sizes", params["sizes"])
            expect(0 < len(sizes) <= _MAX_SOURCES, f"it has {len(sizes)} sources")
            expect(sum(sizes) == size, "its sources do not add up to the dataset")
            blank = MixtureOrder(sizes, read_int("num_samples", params["num_samples"], 1), ())
            return blank.restored(extra, epoch, position)
    return None
