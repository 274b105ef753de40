"""Rebuild an order from a state alone, where the state holds all that the order needs."""

from seekloader.errors import StateError, damaged, whole_number
from seekloader.orders.blocks import BlockOrder
from seekloader.orders.mixture import MixtureOrder
from seekloader.orders.order import Order, RandomOrder, SequentialOrder
from seekloader.state.format import State

_MAX_SOURCES = 2**16


def rebuild_order(state: State) -> Order | None:
    """The saved run's order, or None if it takes data such as weights or a custom sampler."""
    kind, size, params = state.identity
    try:
        if kind == SequentialOrder.kind:
            return SequentialOrder(size)
        if kind == RandomOrder.kind:
            length = whole_number("num_samples", params["num_samples"]) if size else 0
            return RandomOrder(size, length, bool(params["replacement"]))
        if kind == BlockOrder.kind:
            block_size = whole_number("block_size", params["block_size"], 1)
            return BlockOrder(size, block_size, whole_number("window", params["window"], 1))
        if kind == MixtureOrder.kind:
            return _rebuild_mixture(state)
    except StateError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(f"its parameters do not describe a {kind!r} order") from error
    return None


def _rebuild_mixture(state: State) -> Order:
    _, size, params = state.identity
    if not 0 < len(params["sizes"]) <= _MAX_SOURCES:
        raise ValueError("There are no sources, or too many.")
    sizes = [whole_number("a source's size", rows) for rows in params["sizes"]]
    if sum(sizes) != size:
        raise ValueError("The sources do not add up to the dataset.")
    blank = MixtureOrder(sizes, whole_number("num_samples", params["num_samples"], 1), ())
    return blank.restored(state.extra, *state.place[:2])
