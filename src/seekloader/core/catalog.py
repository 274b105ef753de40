"""Rebuild an order from a state alone, where the state holds all that the order needs."""

from seekloader.core.errors import whole_number
from seekloader.core.orders import Order, RandomOrder, SequentialOrder
from seekloader.core.state import State, damaged


def rebuild_order(state: State) -> Order | None:
    """The saved run's order, or None if it takes data such as weights or a foreign sampler."""
    kind, size, params = state.identity
    try:
        if kind == SequentialOrder.kind:
            return SequentialOrder(size)
        if kind == RandomOrder.kind:
            length = whole_number("num_samples", params["num_samples"]) if size else 0
            return RandomOrder(size, length, bool(params["replacement"]))
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(f"its parameters do not describe a {kind!r} order") from error
    return None
