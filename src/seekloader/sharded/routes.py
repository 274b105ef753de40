"""Finding the front of a wide run from states that hold only their own ranks' lanes.

On the same ranks, each tells the others of the lanes that it reports. Failing that, the route since
the front was last even is dealt again. Either way, the counts must have the saved digest.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress

from seekloader.errors import StateError
from seekloader.orders.dealing import Layout
from seekloader.sharded import lengths
from seekloader.sharded.lane_state import LaneState
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.pass_store import PassStore, read_all
from seekloader.sharded.planner import StepPlanner
from seekloader.sharded.windows import Anchor

_CANNOT_TELL = 2**32  # what a rank adds to the count of those that have told


def exchanged(state: LaneState, dealer: LaneDealer, store: PassStore | None) -> LaneState:
    """With a whole front, if it has one or the other ranks can tell it."""
    front, name, own = state.front, f"front {state.front.total}", dealer.reported_lanes
    with suppress(RuntimeError):  # The process that served the store has ended.
        if store is None or (keys := store.keys()) is None:
            return state
        if not all(map(state.knows, own)):
            keys.add(name, _CANNOT_TELL)
        elif own:
            rows = [[lane, front.taken(lane), *state.anchor(0, lane)] for lane in own]
            keys.store.set(f"{name} of {dealer.rank}", json.dumps(rows))
            keys.attend(name)
        if front.partial is None:
            return state
        since = time.monotonic()
        while (count := keys.count(name)) < dealer.reporters:
            if (waited := time.monotonic() - since) >= lengths.PATIENCE["resuming"]:
                return state
            lengths.pause(waited)
        if count == dealer.reporters:
            ranks = {*map(dealer.reporter, range(front.lanes))}
            posts = read_all(keys, [f"{name} of {rank}" for rank in ranks])
            rows = [row for post in posts for row in json.loads(post or "[]")]
            if (whole := front.completed({row[0]: row[1] for row in rows})).partial is None:
                anchors = (((0, lane), Anchor(*anchor)) for lane, _, *anchor in rows)
                return state._replace(front=whole).with_anchors([*state.anchors.items(), *anchors])
    return state


def retraced(
    state: LaneState, planner: StepPlanner, dealer_for: Callable[[Layout], LaneDealer]
) -> LaneState:
    """With a whole front. `planner` stands at the start of the route."""
    front = state.front
    assert front.route is not None
    try:
        for leg in front.route.legs:
            planner.pass_over(leg.stop, dealer_for(Layout(leg.batch_size, leg.world_size)))
    except BaseException:
        planner.close()
        raise
    planner.rest()
    whole = front.completed(dict(enumerate(planner.state.front.counts().tolist())))
    if whole.partial is not None:
        raise StateError(
            "The lanes do not have the lengths that they had in the saved run: a shard has changed "
            "or has broken at another sample. So one rank's state does not tell how far the others "
            "had come. Load a state from loader.gather_state(), or the list of all ranks' states."
        )
    return state._replace(front=whole).with_anchors(planner.state.anchors.items())
