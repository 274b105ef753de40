"""Dealing, against a plain account of what the ranks should get."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler

from seekloader.orders.dealing import Layout, count_steps, deal, next_step, steps_left
from seekloader.orders.lengths import LengthGroupedOrder, TokenBudgetOrder
from seekloader.orders.order import BlockOrder, PureEpoch, RandomOrder, SequentialOrder

LAYOUTS = st.builds(
    Layout,
    st.integers(1, 5),
    st.integers(1, 5),
    st.sampled_from(["pad", "exact"]),
    st.booleans(),
    st.sampled_from(["stride", "block", "whole"]),
)


def in_order(size):
    return PureEpoch(SequentialOrder(size), 0, 0)


def steps_of(epoch, layout, position=0):
    while step := next_step(epoch, position, layout):
        yield step
        position = step.stop


def hands_of(epoch, layout, rank, position=0):
    hands = (deal(epoch, step, layout, rank) for step in steps_of(epoch, layout, position))
    return [hand for hand in hands if hand]


@pytest.mark.parametrize(
    ("layout", "batches"),
    [
        (Layout(2, 2), [[[0, 2], [4, 6]], [[1, 3], [5, 0]]]),
        (Layout(2, 2, "exact"), [[[0, 2], [4, 6]], [[1, 3], [5]]]),
        (Layout(2, 2, "trim"), [[[0, 2], [4]], [[1, 3], [5]]]),
        (Layout(2, 2, "exact", drop_last=True), [[[0, 2]], [[1, 3]]]),
        (Layout(2, 2, split="block"), [[[0, 1], [4, 5]], [[2, 3], [6, 0]]]),
        (Layout(3, 2, split="whole"), [[[0, 1, 2], [6]], [[3, 4, 5], [6]]]),
        (Layout(3, 2, "exact", split="whole"), [[[0, 1, 2], [6]], [[3, 4, 5]]]),
    ],
)
def test_seven_rows_on_two_ranks(layout, batches):
    found = [[hand.indices for hand in hands_of(in_order(7), layout, rank)] for rank in (0, 1)]
    assert found == batches


@settings(max_examples=150)
@given(size=st.integers(0, 40), start=st.integers(0, 40), layout=LAYOUTS)
def test_each_row_is_dealt_once_from_any_position(size, start, layout):
    epoch, start = in_order(size), min(start, size)
    steps = list(steps_of(epoch, layout, start))
    assert [step.last for step in steps] == [False] * (len(steps) - 1) + [True] * bool(steps)
    ranks = [hands_of(epoch, layout, rank, start) for rank in range(layout.world_size)]
    rows = []
    for hand in (hand for hands in ranks for hand in hands):
        real = len(hand.indices) - hand.padding
        assert 0 < len(hand.indices) == len(hand.positions) <= layout.batch_size
        assert hand.indices[:real] == [place for place in hand.positions if place < size]
        assert not layout.drop_last or len(hand.indices) == layout.batch_size
        assert layout.tail == "pad" or not hand.padding
        rows += hand.indices[:real]
    assert sorted(rows) == list(range(start, start + len(rows)))
    dropped = size - start - len(rows)
    assert dropped < layout.batch_size * layout.world_size if layout.drop_last else not dropped
    for rank, hands in enumerate(ranks):
        assert len(hands) == steps_left(epoch, start, layout, rank)
        assert len(hands) == count_steps(size - start, layout, rank)
        assert layout.tail != "pad" or len(hands) == len(steps)


@given(size=st.integers(1, 30), layout=LAYOUTS, trim=st.booleans())
def test_strides_are_torchs(size, layout, trim):
    layout = layout._replace(tail="trim" if trim else "pad", split="stride")
    for rank in range(layout.world_size):
        sampler = DistributedSampler(range(size), layout.world_size, rank, False, drop_last=trim)
        expected = list(BatchSampler(sampler, layout.batch_size, layout.drop_last))
        assert [hand.indices for hand in hands_of(in_order(size), layout, rank)] == expected


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_an_orders_own_batches_are_dealt_whole_and_in_turn(world_size):
    epoch = PureEpoch(TokenBudgetOrder(np.arange(1, 30), 60), 0, 0)
    alone = [hand.indices for hand in hands_of(epoch, Layout(0, split="whole"), 0)]
    layout = Layout(0, world_size, "exact", split="whole")
    for rank in range(world_size):
        hands = hands_of(epoch, layout, rank)
        assert [hand.indices for hand in hands] == alone[rank::world_size]
        assert len(hands) == steps_left(epoch, 0, layout, rank)


@pytest.mark.parametrize("split", ["stride", "block"])
@pytest.mark.parametrize("world_size", [1, 8, 4096])
@pytest.mark.parametrize(
    "make",
    [
        lambda: RandomOrder(2**21),
        lambda: BlockOrder(2**21, 1000, 8),
        lambda: LengthGroupedOrder(np.arange(2**21) % 999, 4096, 256),
    ],
)
def test_a_rank_computes_little_beyond_its_own_rows(make, world_size, split):
    order, asked = make(), []
    indices, layout = order.indices, Layout(8, world_size, split=split)
    order.indices = lambda *place: asked.append(place[-1]) or indices(*place)
    epoch = PureEpoch(order, 0, 0)
    steps = [next_step(epoch, 8 * world_size * step, layout) for step in range(12)]
    hands = [deal(epoch, step, layout, 0) for step in steps]
    assert len(asked[0]) == 8
    assert sum(map(len, asked)) <= 8 * 12 * 8
    assert not order.windowed or max(np.ptp(positions) for positions in asked) <= 2**17
    positions = np.concatenate([hand.positions for hand in hands])
    assert [row for hand in hands for row in hand.indices] == indices(0, 0, positions).tolist()
