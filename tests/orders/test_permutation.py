"""The shuffle is a permutation, is uniform, and never changes."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seekloader.orders.keys import derive_key, draw_below, permute
from seekloader.orders.order import RandomOrder

EDGES = sorted({2**k + d for k in range(18) for d in (-1, 0, 1)} | {4099, 10_007, 100_003})


def assert_uniform(counts):
    """Chi-square within five standard deviations: too even is as suspect as too uneven."""
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(statistic - freedom) < 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("size", EDGES)
def test_every_row_comes_once(size):
    values = permute(np.arange(size), size, derive_key(size))
    assert np.array_equal(np.sort(values), np.arange(size))


@given(size=st.integers(1, 2**62), key=st.integers(0, 2**64 - 1), data=st.data())
def test_any_position_can_be_looked_up_alone(size, key, data):
    drawn = data.draw(st.sets(st.integers(0, size - 1), max_size=8))
    positions = np.array(sorted(drawn | {0, size - 1}))
    values = permute(positions, size, key).tolist()
    assert values == [permute(np.array([p]), size, key)[0] for p in positions]
    assert len(set(values)) == len(values)
    assert all(0 <= value < size for value in values)


def test_all_orders_of_a_few_rows_are_equally_likely():
    counts = dict.fromkeys(itertools.permutations(range(4)), 0)
    for seed in range(6000):
        counts[tuple(permute(np.arange(4), 4, derive_key(seed)))] += 1
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [4097, 6000, 10**12])
def test_pairs_of_positions_are_uniform_over_keys(size):
    column = 2 ** ((size - 1).bit_length() // 2)  # neighbours in either half of the network
    positions = np.array([0, 1, column])
    values = np.array([permute(positions, size, derive_key(seed)) for seed in range(3000)])
    for cells in (values * 8 // size, values % 8):
        for other in (1, 2):
            assert_uniform(np.bincount(cells[:, 0] * 8 + cells[:, other], minlength=64))


@pytest.mark.parametrize("size", [2**16 + 1, 10**6])
def test_one_shuffle_has_no_pattern(size):
    values = permute(np.arange(size), size, derive_key(7))
    for lag in (1, 2, 256, 1024):
        gaps = (values[lag:] - values[:-lag]) % size
        assert_uniform(np.bincount(gaps * 200 // size))
        assert_uniform(np.bincount((values[lag:] ^ values[:-lag]) % 128))


def test_seeds_and_epochs_do_not_trade_places():
    order, positions = RandomOrder(100), np.arange(100)
    seen = {tuple(order.indices(seed, epoch, positions)) for seed in range(6) for epoch in range(6)}
    assert len(seen) == 36


def test_draws_are_fair_where_a_remainder_would_not_be():
    bound = 3 * 2**60
    assert_uniform(np.bincount(draw_below(np.arange(200_000), bound, 1) // (bound // 48)))
