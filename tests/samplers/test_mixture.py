"""A mixture's ratios are exact, on every rank, and each source goes through whole passes."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import MixtureSampler, StateError
from seekloader.orders.interleave import Interleaving
from seekloader.state.format import decode
from seekloader.state.lookup import rebuild_order
from tests.samplers.natives import sources_of
from tests.support.states import forged

WEIGHTS = st.lists(
    st.one_of(st.integers(0, 9), st.floats(1e-4, 1), st.sampled_from([1e-6, 1e-3, 0.1, 100])),
    min_size=1,
    max_size=30,
).filter(any)


def sources_drawn(weights, count, seed=0):
    sampler = MixtureSampler(sources_of(*[5000] * len(weights)), weights, count, seed=seed)
    return np.array(list(sampler)) // 5000


def worst_error(sources, weights):
    shares, prefixes = np.array(weights) / sum(weights), np.arange(1, len(sources) + 1)
    return max(
        abs(np.cumsum(sources == s) - share * prefixes).max() for s, share in enumerate(shares)
    )


@settings(max_examples=60)
@given(weights=WEIGHTS, seed=st.integers(0, 99))
def test_every_prefix_is_within_two_samples_of_each_share(weights, seed):
    sources = sources_drawn(weights, 3000, seed)
    assert worst_error(sources, weights) < 2
    assert all(weights[source] for source in set(sources.tolist()))


@pytest.mark.parametrize(
    "weights",
    [[100] + [1] * 100, [1] * 48, [0.6**n for n in range(30)], [1 / n for n in range(1, 65)]],
    ids=["one-giant", "equal", "geometric", "zipf"],
)
def test_many_sources_stay_within_two_samples(weights):
    assert worst_error(sources_drawn(weights, 16_000), weights) < 2


@settings(max_examples=40)
@given(weights=WEIGHTS, start=st.sampled_from([0, 2**32 - 100, 10**12]), data=st.data())
def test_each_source_gets_its_turns_one_by_one_wherever_they_start(weights, start, data):
    owed = data.draw(st.lists(st.floats(-2, 2), min_size=len(weights), max_size=len(weights)))
    interleaving = Interleaving(weights, owed)
    before, after = interleaving.counts(start, 1), interleaving.counts(start + 500, 1)
    assert sum(before) == start and sum(after) == start + 500
    for source, _, had in interleaving.turns(start + np.arange(500), 1):
        assert had.tolist() == list(range(before[source], after[source]))


@pytest.mark.parametrize(
    "weights", [[1, 1], [3, 2], [7, 1], [0.5, 0.3, 0.2], [1] * 4, [8, 4, 4, 3, 2, 1, 1, 1]]
)
def test_every_rank_gets_the_mixture(weights):
    sources, shares = sources_drawn(weights, 96_000), np.array(weights) / sum(weights)
    for world_size in (2, 3, 4, 5, 8, 10, 24, 64):
        for rank in range(world_size):
            part = sources[rank::world_size]
            counts, expected = np.bincount(part, minlength=len(shares)), len(part) * shares
            assert (abs(counts - expected) < 5 * np.sqrt(expected * (1 - shares))).all()


def test_a_weight_of_a_millionth_does_not_vanish_even_in_short_epochs():
    sampler = MixtureSampler(sources_of(1000, 10), [1 - 1e-6, 1e-6], num_samples=100)
    sampler.set_epoch(70_000)
    assert sampler.consumed == [7_000_000 - 7, 7]
    assert np.count_nonzero(sources_drawn([1 - 1e-6, 1e-6], 1_000_000)) == 1


def test_sources_go_through_whole_shuffled_passes_across_epochs():
    sampler = MixtureSampler(sources_of(10, 33), [2, 1], num_samples=17)
    rows = [row for _ in range(30) for row in sampler]
    own = [[row for row in rows if row < 10], [row for row in rows if row >= 10]]
    assert sampler.consumed == [340, 170]
    for drawn, source in zip(own, (range(10), range(10, 43)), strict=True):
        passes = [drawn[len(source) * n : len(source) * (n + 1)] for n in range(5)]
        assert all(sorted(one) == list(source) for one in passes)
        assert len(set(map(tuple, passes))) == 5


def test_memory_does_not_grow_with_the_rows():
    dataset = sources_of(10**12, 10**11)
    tracemalloc.start()
    rows = list(islice(MixtureSampler(dataset, [1, 1]), 1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(row >= 10**12 for row in rows) == 500
    assert peak < 2**21


@pytest.mark.parametrize(
    ("dataset", "weights", "message"),
    [
        (sources_of(3, 4), [1, 2, 3], "weights has 3 entries, but the dataset has 2 sources"),
        (sources_of(3, 0), [1, 2], r"weights\[1\] is 2.0, but source 1 is empty"),
        ([range(3), range(4)], [1, 2], "must be a torch.utils.data.ConcatDataset"),
    ],
)
def test_weights_that_do_not_fit_the_sources_are_refused(dataset, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MixtureSampler(dataset, weights)


def test_a_state_of_other_sources_is_refused():
    state = MixtureSampler(sources_of(3, 4), [1, 1]).state_dict()
    with pytest.raises(StateError, match="sizes"):
        MixtureSampler(sources_of(4, 3), [1, 1]).load_state_dict(state)


def extra_with(*changes, built=(0.5, 0.5)):
    return {"extra": {"built": built, "changes": changes}}


OPENING = [0, 0, [0.5, 0.5], [0, 0], [0, 0]]


@pytest.mark.parametrize(
    "damage",
    [
        {"extra": None},
        {"extra": ["built", "changes"]},
        {"epoch": 2**62},
        extra_with(built=[1]),
        extra_with(built=[0, 0]),
        extra_with(built=[float("nan"), 1]),
        extra_with(built="ab"),
        extra_with(OPENING, OPENING),
        extra_with(OPENING[1:]),
        extra_with([4, 1, [0.5, 0.5], [2, 2], [0, 0]]),
        extra_with(OPENING, [4, 1, [0.5, 0.5], [2, 3], [0, 0]]),
        extra_with(OPENING, [4, 1, [0.5, 0.5], [2, 2], [1e300, 0]]),
        extra_with(*[[2 * n, n, [0.5, 0.5], [n, n], [0, 0]] for n in range(100)]),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage):
    sampler = MixtureSampler(sources_of(3, 4), [1, 1])
    state = sampler.state_dict()
    with pytest.raises(StateError, match="damaged"):
        sampler.load_state_dict(forged(state, **damage))
    assert sampler.state_dict() == state
    with pytest.raises(StateError, match="damaged"):
        rebuild_order(decode(forged(state, **damage)))


@pytest.mark.parametrize(
    "params",
    [
        {"sizes": [3, 5], "num_samples": 7},
        {"sizes": [8, -1], "num_samples": 7},
        {"sizes": [3, 4], "num_samples": 10**30},
        {"sizes": [7] + [0] * 100_000, "num_samples": 7},
        {"sizes": 7, "num_samples": 7},
        {},
    ],
)
def test_absurd_parameters_are_not_rebuilt(params):
    state = MixtureSampler(sources_of(3, 4), [1, 1]).state_dict()
    with pytest.raises(StateError, match="damaged"):
        rebuild_order(decode(forged(state, params=params)))
