"""Weighted draws follow their weights."""

import math
from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from seekloader import StateError, Topology, WeightedRandomSampler
from seekloader.orders.weighted import negative_log
from tests.support.data import interleave


def assert_fits(counts, chances):
    """A chi-squared test, at five standard deviations."""
    expected = np.sum(counts) * np.asarray(chances) / np.sum(chances)
    freedom = len(expected) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 5 * math.sqrt(2 * freedom)


def test_draws_with_replacement_are_independent_and_by_weight():
    weights = np.array([1, 2, 3, 4, 0.5, 20])
    draws = np.array(list(WeightedRandomSampler(weights, 200_000)))
    assert_fits(np.bincount(draws), weights)
    assert_fits(np.bincount(draws[::2] * 6 + draws[1::2]), np.outer(weights, weights).ravel())


def test_draws_without_replacement_are_by_weight_among_the_rows_left():
    weights = [1, 2, 3, 6]
    sampler = WeightedRandomSampler(weights, 3, replacement=False)
    seen = Counter(tuple(sampler) for _ in range(4000))
    chances = {
        (a, b, c): weights[a]
        * weights[b]
        / (12 - weights[a])
        * weights[c]
        / (weights[c] + weights[d])
        for a, b, c, d in permutations(range(4))
    }
    assert seen.keys() == chances.keys()
    assert_fits([seen[draw] for draw in chances], list(chances.values()))


def test_twenty_million_weights_give_distinct_rows_by_weight():
    weights = np.ones(20_000_000, dtype=np.float32)
    weights[2**24 :] = 9
    rows = np.array(list(WeightedRandomSampler(weights, 500_000, replacement=False)))
    assert len(np.unique(rows)) == 500_000
    # By the time that a light row has been drawn with chance 1 - q, a heavy one has with 1 - q^9.
    light = np.count_nonzero(rows < 2**24)
    heavy = (len(weights) - 2**24) * (1 - (1 - light / 2**24) ** 9)
    assert 500_000 - light == pytest.approx(heavy, rel=0.01)
    assert_fits(np.bincount(rows[rows < 2**24] >> 20), np.ones(16))

    rows = np.array(list(WeightedRandomSampler(weights, 100_000)))
    assert_fits(np.bincount(rows >= 2**24), [2**24, 9 * (len(weights) - 2**24)])


def test_ranks_share_the_same_draws_and_each_gets_the_rare_rows():
    weights = [1] * 9000 + [9] * 1000
    whole = list(WeightedRandomSampler(weights, 8000, seed=0))
    for world_size in (2, 4, 5):
        parts = [
            list(WeightedRandomSampler(weights, 8000, seed=0, topology=Topology(rank, world_size)))
            for rank in range(world_size)
        ]
        assert interleave(parts) == whole
        for part in parts:
            assert len(part) == 8000 // world_size
            assert np.mean(np.array(part) >= 9000) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize("scale", [5e-324, 1e-200, 1.0, 5e307])
def test_only_the_ratios_count_and_zero_is_never_drawn(replacement, scale):
    weights = np.array([0, 1, 0, 2, 2, 0] * 20)
    with np.errstate(all="raise"):
        draws = list(WeightedRandomSampler(np.float64(scale) * weights, 60, replacement, seed=0))
    assert draws == list(WeightedRandomSampler(weights, 60, replacement, seed=0))
    assert weights[draws].all()


def test_the_lightest_rows_come_last_but_before_those_of_no_weight():
    assert list(WeightedRandomSampler([0, 1e-300, 0, 1e300, 1e150], 3, False)) == [3, 4, 1]


def test_more_distinct_rows_than_can_be_drawn_is_an_error():
    with pytest.raises(ValueError, match="only 2 of the 4 weights are positive"):
        WeightedRandomSampler([1, 0, 0, 1], 3, replacement=False)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [((0,), "num_samples"), ((2.0,), "num_samples"), ((2, 1), "replacement")],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        WeightedRandomSampler([1, 2], *arguments)


def test_the_weights_cannot_change_unnoticed():
    weights = np.array([1.0, 2.0, 3.0])
    sampler = WeightedRandomSampler(weights, 3, replacement=False)
    weights[0] = 0
    assert sampler.weights.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        sampler.weights[0] = 5
    with pytest.raises(AttributeError, match="Build a new sampler"):
        sampler.weights = weights
    with pytest.raises(StateError, match="weights"):
        WeightedRandomSampler([1, 2, 4], 3, False).load_state_dict(sampler.state_dict())


def test_the_portable_logarithm_is_accurate():
    near_the_ends = 2.0 ** -np.arange(1, 54)
    values = np.concatenate([np.linspace(0.001, 0.999, 9999), near_the_ends, 1 - near_the_ends])
    np.testing.assert_allclose(negative_log(values), -np.log(values), rtol=1e-10)
