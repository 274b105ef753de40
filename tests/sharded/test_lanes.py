"""The arithmetic of lanes and slots."""

from collections import Counter
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from seekloader.orders.dealing import Layout
from seekloader.sharded.arrangement import default_lanes
from seekloader.sharded.front import Front, LaneEnds
from seekloader.sharded.lanes import LaneDealer
from seekloader.sharded.slots import ShardOrder

lanes_, ranks_, sizes_ = st.integers(1, 12), st.integers(1, 7), st.integers(1, 9)


def ends_of(lengths):
    ends = LaneEnds(len(lengths))
    for lane, length in enumerate(lengths):
        ends.add(lane, length)
    return ends


@given(lanes_, ranks_, sizes_, st.integers(0, 200))
def test_a_step_is_a_range_of_turns_and_each_rank_stays_in_its_lanes(lanes, ranks, size, start):
    dealers = [LaneDealer(lanes, Layout(size, ranks), rank) for rank in range(ranks)]
    steps = [dealer.step(Front(lanes, start), LaneEnds(lanes)) for dealer in dealers]
    assert sorted(t for step in steps for t in step.turns) == [*range(start, start + size * ranks)]
    for dealer, step in zip(dealers, steps, strict=True):
        assert len(step.turns) == size
        assert {turn % lanes for turn in step.turns} <= set(dealer.own_lanes)
    assert all(lane in dealers[dealers[0].reporter(lane)].own_lanes for lane in range(lanes))
    if lanes % ranks == 0:
        assert sorted(lane for dealer in dealers for lane in dealer.own_lanes) == [*range(lanes)]


def test_three_ranks_share_two_of_eight_lanes():
    own = [LaneDealer(8, Layout(8, 3), rank).own_lanes for rank in range(3)]
    assert own == [(0, 1, 2), (2, 3, 4, 5), (5, 6, 7)]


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
            LaneDealer(lanes, layout, r, pads_apart).step(front, ends_of(lengths))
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
    order = ShardOrder(shards, lanes, shuffle, True, key=5, has_parts=False)
    lap = order.lap(1000)
    slots = [slot for slot in lap if order.next_slot(slot) == slot]
    assert sorted(order.visit(slot).shard for slot in slots) == [*range(shards)]
    if not shuffle:
        own = [slot for slot in range(0, lanes * len(lap), lanes) if order.next_slot(slot) == slot]
        assert Counter(order.visit(slot).shard for slot in own) == Counter(range(shards))


@given(st.integers(1, 50), st.integers(1, 24), st.integers(0, 60), st.booleans())
def test_parts_give_each_row_of_a_lap_once_and_each_lane_as_many(shards, lanes, rows, endless):
    order = ShardOrder(shards, lanes, True, endless, key=5)
    slots = [slot for slot in order.lap(500 * endless) if order.next_slot(slot) == slot]
    for way in ("windows", "sequence"):
        found, by_lane = [], Counter(dict.fromkeys(range(lanes), 0))
        for slot in slots:
            visit = order.visit(slot)
            places = visit.part.within(rows) if visit.part else range(rows)
            own = visit.window(0, rows) if way == "windows" else visit.rows(places, rows)
            found += [(visit.shard, row) for row in own]
            by_lane[slot % lanes] += len(own)
        assert sorted(found) == [(shard, row) for shard in range(shards) for row in range(rows)]
        assert not order.is_cut or max(by_lane.values()) - min(by_lane.values()) <= 1
    assert order.is_cut or shards % lanes <= (shards / 20 if endless else shards - 1)


@given(st.integers(1, 60), ranks_, sizes_, st.integers(0, 200))
def test_a_block_found_by_arithmetic_is_the_one_found_by_sorting(lanes, ranks, size, start):
    for rank in range(ranks):
        dealer, even = LaneDealer(lanes, Layout(size, ranks), rank), Front(lanes, start)
        listed, ends = even._replace(uneven=even.counts().tobytes()), LaneEnds(lanes)
        assert list(dealer.step(even, ends).turns) == list(dealer.step(listed, ends).turns)


@given(st.data(), st.integers(1, 4), st.integers(1, 5), st.integers(1, 40))
def test_each_partition_takes_its_lowest_turns(data, ranks, each, size):
    lanes = ranks * each
    numbers = partial(st.lists, min_size=lanes, max_size=lanes)
    counts, left = (data.draw(numbers(st.integers(0, n) | st.just(n))) for n in (30, 50))
    ends = ends_of([count + more for count, more in zip(counts, left, strict=True)])
    for rank in range(ranks):
        own = range(rank, lanes, ranks)
        turns = sorted(n * lanes + lane for lane in own for n in range(counts[lane], ends[lane]))
        step = LaneDealer(lanes, Layout(size, ranks, "exact"), rank).step(
            Front(lanes).with_counts(counts), ends
        )
        assert list(step.turns if step else ()) == turns[:size]


@given(st.integers(1, 300), st.integers(1, 20), st.integers(0, 9), st.booleans(), st.booleans())
def test_default_lanes_mix_ten_shards_and_divide_among_the_ranks(
    shards, ranks, workers, endless, transforms
):
    options = {"endless": endless, "transforms": transforms}
    lanes = default_lanes(shards, ranks, workers, shuffle=True, **options)
    readers = ranks * max(workers, 1)
    assert lanes % ranks == 0 and min(shards, 10) <= lanes <= max(readers, 20 + ranks)
    assert not transforms or lanes >= readers
    assert default_lanes(shards, ranks, workers, shuffle=False, **options) <= readers
