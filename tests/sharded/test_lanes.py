"""The arithmetic of lanes and slots."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from seekloader.orders.dealing import Layout
from seekloader.sharded.lanes import Front, LaneDealer, ShardOrder, default_lanes

lanes_, ranks_, sizes_ = st.integers(1, 12), st.integers(1, 7), st.integers(1, 9)


@given(lanes_, ranks_, sizes_, st.integers(0, 200))
def test_a_step_is_a_range_of_turns_and_each_rank_stays_in_its_lanes(lanes, ranks, size, start):
    dealers = [LaneDealer(lanes, Layout(size, ranks), rank) for rank in range(ranks)]
    steps = [dealer.step(Front(lanes, start), {}) for dealer in dealers]
    assert sorted(t for step in steps for t in step.turns) == [*range(start, start + size * ranks)]
    for dealer, step in zip(dealers, steps, strict=True):
        assert len(step.turns) == size
        assert {turn % lanes for turn in step.turns} <= set(dealer.own_lanes())
    assert all(lane in dealers[dealers[0].reporter(lane)].own_lanes() for lane in range(lanes))
    if lanes % ranks == 0:
        assert sorted(lane for dealer in dealers for lane in dealer.own_lanes()) == [*range(lanes)]


def test_three_ranks_share_two_of_eight_lanes():
    own = [LaneDealer(8, Layout(8, 3), rank).own_lanes() for rank in range(3)]
    assert own == [[0, 1, 2], [2, 3, 4, 5], [5, 6, 7]]


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=8),
    st.lists(st.tuples(ranks_, sizes_), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([0, 1, 10**6]),
)
def test_every_turn_is_dealt_once_whatever_the_layout_of_each_step(
    lengths, layouts, drop_last, pads_apart
):
    lanes, front, dealt = len(lengths), Front(len(lengths)), []
    for ranks, size in layouts * 200:
        layout = Layout(size, ranks, "pad", drop_last)
        steps = [
            LaneDealer(lanes, layout, r, pads_apart).step(front, dict(enumerate(lengths)))
            for r in range(ranks)
        ]
        if steps[0] is None:
            assert steps == [None] * ranks
            break
        assert {(step.after, step.size) for step in steps} == {
            (steps[0].after, max(len(step.turns) for step in steps))
        }
        assert not drop_last or {len(step.turns) for step in steps} == {size}
        front, dealt = steps[0].after, dealt + [turn for step in steps for turn in step.turns]
    everything = {index * lanes + lane for lane, n in enumerate(lengths) for index in range(n)}
    assert len(set(dealt)) == len(dealt) == front.total and set(dealt) <= everything
    assert len(everything) - len(dealt) < (size * ranks if drop_last else 1)


@given(st.integers(1, 30), lanes_, st.booleans())
def test_each_lap_has_every_shard_once_and_each_lane_meets_them_all(shards, lanes, shuffle):
    order = ShardOrder(shards, lanes, shuffle, True, key=5)
    lap = order.lap(1000)
    slots = [slot for slot in lap if order.next_slot(slot) == slot]
    assert sorted(order.visit(slot).shard for slot in slots) == [*range(shards)]
    if not shuffle:
        own = [slot for slot in range(0, lanes * len(lap), lanes) if order.next_slot(slot) == slot]
        assert Counter(order.visit(slot).shard for slot in own) == Counter(range(shards))


def test_by_default_each_reading_process_has_a_lane_and_each_lane_a_shard():
    layouts = [(100, 4, 2), (100, 4, 0), (6, 4, 2), (3, 4, 2)]
    assert [default_lanes(*layout) for layout in layouts] == [8, 4, 4, 3]
