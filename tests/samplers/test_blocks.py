"""A block shuffle keeps to a few blocks at a time."""

from functools import lru_cache
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import BlockShuffleSampler, StateError, Topology
from seekloader.state.format import decode
from seekloader.state.lookup import rebuild_order
from tests.support.states import forged


def reads(rows, block_size, window):
    """How many blocks are read through a cache of `window` of them."""
    read = lru_cache(window)(lambda block: None)
    for row in rows:
        read(row // block_size)
    return read.cache_info().misses


@settings(max_examples=200)
@given(
    size=st.integers(0, 150),
    block_size=st.one_of(st.integers(1, 20), st.just(2**62)),
    window=st.one_of(st.integers(1, 6), st.just(2**62)),
    seed=st.integers(0, 99),
)
def test_each_row_comes_once_and_at_most_a_window_of_blocks_is_live(size, block_size, window, seed):
    rows = list(BlockShuffleSampler(range(size), block_size, window, seed=seed))
    assert sorted(rows) == list(range(size))
    last_use = {row // block_size: position for position, row in enumerate(rows)}
    live = set()
    for position, row in enumerate(rows):
        live.add(block := row // block_size)
        assert len(live) <= window
        if last_use[block] == position:
            live.remove(block)


def test_no_rank_reads_a_block_twice():
    for rank in range(8):
        sampler = BlockShuffleSampler(range(10_024), 250, 4, seed=0, topology=Topology(rank, 8))
        assert reads(sampler, 250, 4) <= 41


def test_no_row_tends_to_come_early_or_late_even_in_the_short_block():
    sampler = BlockShuffleSampler(range(14), 4, 2)
    epochs = np.array([list(sampler) for _ in range(1000)])
    places = np.argsort(epochs, axis=1)
    assert set(epochs[:, 0].tolist()) == set(epochs[:, -1].tolist()) == set(range(14))
    assert abs(places.mean(axis=0) - 6.5).max() < 0.6


def test_the_blocks_of_a_window_are_well_mixed():
    rows = np.array(list(BlockShuffleSampler(range(64_000), 1000)))
    assert np.mean(np.diff(rows // 1000) == 0) == pytest.approx(1 / 8, abs=0.01)
    assert np.mean(np.diff(rows) == 1) < 0.001


def test_a_huge_dataset_needs_no_table():
    rows = list(islice(BlockShuffleSampler(range(2**61 + 1), 4096), 3000))
    assert len(set(rows)) == 3000 and len({row // 4096 for row in rows}) == 8


def test_a_dataset_that_grew_is_followed_at_the_next_epoch():
    dataset = [0] * 10
    sampler = BlockShuffleSampler(dataset, 4)
    assert len(list(sampler)) == 10
    dataset += [0] * 5
    assert sorted(sampler) == list(range(15))


@pytest.mark.parametrize("name", ["block_size", "window"])
@pytest.mark.parametrize("value", [0, 1.5, None, 10**30])
def test_bad_numbers_are_refused_as_arguments_and_in_a_state(name, value):
    params = {"block_size": 4, "window": 2, name: value}
    with pytest.raises((TypeError, ValueError), match=name):
        BlockShuffleSampler(range(10), **params)
    state = forged(BlockShuffleSampler(range(10), 4, 2).state_dict(), params=params)
    with pytest.raises(StateError, match="damaged"):
        rebuild_order(decode(state))
