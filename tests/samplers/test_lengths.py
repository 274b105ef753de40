"""The length-aware samplers save padding, and stay random."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import (
    DataLoader,
    LengthGroupedSampler,
    StateError,
    TokenBudgetBatchSampler,
    Topology,
)
from tests.support.data import Rows, flat, take

LENGTHS = np.minimum(np.random.default_rng(0).lognormal(5.5, 0.9, 100_000), 4096).astype(int)


def padding(batches):
    tokens = [LENGTHS[batch] for batch in batches]
    return 1 - sum(map(np.sum, tokens)) / sum(batch.max() * len(batch) for batch in tokens)


def batches_of(sampler, size=32):
    rows = list(sampler)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@settings(max_examples=100)
@given(
    lengths=st.lists(st.integers(0, 300), min_size=1, max_size=120).filter(any),
    spare=st.one_of(st.integers(0, 2000), st.just(2**61)),
)
def test_batches_fit_the_budget_and_hold_each_row_once(lengths, spare):
    budget = max(lengths) + spare
    sampler = TokenBudgetBatchSampler(lengths, budget)
    promised = len(sampler)
    for _ in range(2):
        batches = list(sampler)
        assert len(batches) == promised
        assert sorted(flat(batches)) == list(range(len(lengths)))
        assert all(len(batch) * max(lengths[row] for row in batch) <= budget for batch in batches)


def test_token_budget_pads_little_in_shuffled_batches_of_new_company():
    sampler = TokenBudgetBatchSampler(LENGTHS, 16_384)
    first, second = list(sampler), list(sampler)
    assert padding(first) <= 0.03 and padding(second) <= 0.03
    assert LENGTHS.sum() / len(first) > 0.95 * 16_384
    longest = [LENGTHS[batch].max() for batch in first]
    assert abs(np.corrcoef(longest, np.arange(len(first)))[0, 1]) < 0.1
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.1
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.005 * len(first)


def test_company_changes_even_if_no_two_rows_have_one_length():
    sampler = TokenBudgetBatchSampler(range(100, 600), 8000)
    first, second = (set(map(frozenset, sampler)) for _ in range(2))
    assert len(first & second) <= 1


def test_short_and_long_rows_make_batches_of_their_own_size_on_four_ranks():
    lengths = [500, 500, 2000] * 101
    ranks = [
        DataLoader(
            Rows(303),
            batch_sampler=TokenBudgetBatchSampler(lengths, 8000, seed=0),
            topology=Topology(rank, 4),
        )
        for rank in range(4)
    ]
    for _ in range(2):
        parts = [take(loader) for loader in ranks]
        assert [len(part) for part in parts] == [len(loader) for loader in ranks] == [10] * 4
        assert set(flat(flat(parts))) == set(range(303))
        shapes = {(len(batch), *{lengths[row] for row in batch}) for batch in flat(parts)}
        assert shapes == {(16, 500), (10, 500), (4, 2000), (1, 2000)}


def test_a_row_over_the_budget_is_named():
    with pytest.raises(ValueError, match=r"Row 2 has length 101.*max_tokens=100.*2 row.*to 300"):
        TokenBudgetBatchSampler([5, 100, 101, 300], 100)


@pytest.mark.parametrize(("world_size", "window"), [(1, 4096), (2, 8192), (4, 16_384)])
def test_grouping_pads_little_with_a_window_of_128_global_batches(world_size, window):
    tokens = []
    for rank in range(world_size):
        sampler = LengthGroupedSampler(LENGTHS, window, seed=0, topology=Topology(rank, world_size))
        batches = batches_of(sampler)
        assert padding(batches) <= 0.06
        tokens.append(LENGTHS[flat(batches)].sum())
    assert max(tokens) < 1.002 * min(tokens)


def test_grouping_has_no_long_run_from_short_to_long():
    sampler = LengthGroupedSampler(LENGTHS)
    first, second = batches_of(sampler), batches_of(sampler)
    longest = np.array([LENGTHS[batch].max() for batch in first])
    turns = np.flatnonzero(np.diff(np.diff(longest) >= 0))
    assert np.diff(turns).max() <= 40  # of the 128 batches in a window
    assert abs(np.corrcoef(longest, np.arange(len(first)) % 128)[0, 1]) < 0.15
    assert not set(map(frozenset, first)) & set(map(frozenset, second))


@settings(max_examples=60)
@given(size=st.integers(1, 200), window=st.integers(1, 250), group=st.integers(1, 40))
def test_groups_are_sorted_and_aligned_whatever_the_window(size, window, group):
    sampler = LengthGroupedSampler(LENGTHS[:size], window, group)
    groups = batches_of(sampler, sampler.group)
    assert sorted(flat(groups)) == list(range(size))
    for rows in groups[: size // sampler.group]:
        steps = np.diff(LENGTHS[rows])
        assert (steps >= 0).all() or (steps <= 0).all()


def test_drop_last_does_not_always_drop_the_same_end_of_the_lengths():
    sampler = LengthGroupedSampler(range(1, 21))
    loader = DataLoader(Rows(20), 8, sampler=sampler, drop_last=True)
    assert {row for _ in range(6) for row in flat(take(loader))} == set(range(20))


@pytest.mark.parametrize("kind", [LengthGroupedSampler, TokenBudgetBatchSampler])
def test_a_state_of_other_lengths_or_settings_is_refused(kind):
    state = kind([1, 2, 3], 8).state_dict()
    for sampler in (kind([1, 3, 2], 8), kind([1, 2, 3], 9)):
        with pytest.raises(StateError, match="other data or settings"):
            sampler.load_state_dict(state)
