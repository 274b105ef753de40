"""A mixture's sources come to all lanes alike, and stay in their shares."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seekloader import ShardedStream
from seekloader.orders.mixture import as_shares
from seekloader.sharded import evening
from seekloader.sharded.evening import EvenInterleaving
from tests.support.shards import flat, loader_of, real_rows, simulate, stream_of

WEIGHTS = st.lists(st.sampled_from([0, 0.03, 1, 1, 2, 3, 7.7, 50]), min_size=2, max_size=9).filter(
    any
)


def interleaving(weights, lanes, first=0):
    return EvenInterleaving(as_shares(weights), [0] * len(weights), lanes, first)


def sources_at(order, turns, key=5):
    sources = np.empty(len(turns), np.int64)
    for source, own, _ in order.turns(np.array(turns), key):
        sources[own] = source
    return sources


def running_counts(sources, weights):
    return (sources[..., None] == np.arange(len(weights))).cumsum(0)


@settings(max_examples=30)
@given(WEIGHTS, st.integers(2, 50), st.sampled_from([0, 0, 1, 77]), st.randoms())
def test_shares_hold_at_every_turn_and_any_can_be_looked_up(weights, lanes, first, random):
    turns = np.arange(lanes * (400 if first else 150))
    sources = sources_at(interleaving(weights, lanes, first), turns)
    counts = running_counts(sources, weights)
    assert np.abs(counts - np.outer(turns + 1, as_shares(weights))).max() < 2
    fresh, some = interleaving(weights, lanes, first), random.sample(range(len(turns)), 6)
    for turn in some:
        assert fresh.counts(turn + 1, 5) == counts[turn].tolist()
    assert sources_at(pickle.loads(pickle.dumps(fresh)), some).tolist() == sources[some].tolist()


@settings(max_examples=30)
@given(WEIGHTS, st.integers(2, 16), st.integers(0, 99))
def test_no_lane_gets_far_ahead_in_any_source(weights, lanes, key):
    sources = sources_at(interleaving(weights, lanes), range(500 * lanes), key)
    counts = running_counts(sources.reshape(-1, lanes), weights)
    assert (counts - counts.mean(1, keepdims=True)).max() < 4


def test_nor_among_many_lanes_or_over_many_tiles(monkeypatch):
    monkeypatch.setattr(evening, "_ROUNDS", 512)
    weights = [60, 25, 10, 4, 1]
    sources = sources_at(interleaving(weights, 100), range(2048 * 100))
    counts = running_counts(sources.reshape(-1, 100), weights)[-1]
    assert (counts - counts.mean(0)).max() < 10  # Chance gives about 60.


def test_a_turns_source_does_not_depend_on_what_was_looked_up_before(monkeypatch):
    monkeypatch.setattr(evening, "_ROUNDS", 128)
    monkeypatch.setattr(evening, "_ENOUGH", 100)
    whole, order = sources_at(interleaving([3, 2, 1], 3), range(2100)), interleaving([3, 2, 1], 3)
    for start in (1700, 3, 900, 380, 1790, 0):
        assert (sources_at(order, range(start, start + 300)) == whole[start : start + 300]).all()


def with_small_source(shards, rows, weights, **options):
    large = [stream_of([999] * 8, first=40 + 10 * n) for n in range(len(weights) - 1)]
    return ShardedStream.mix([stream_of([rows] * shards, **options), *large], weights)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@settings(max_examples=40)
@given(
    st.integers(1, 25),
    st.none() | st.integers(1, 12),
    st.integers(1, 6),
    st.integers(0, 3),
    st.lists(st.integers(1, 6), min_size=2, max_size=4),
    st.integers(0, 99),
)
def test_on_any_layout_a_small_source_repeats_nothing_early(
    shards, lanes, ranks, workers, weights, seed
):
    rows = -(-400 // shards)
    make = partial(with_small_source, shards, rows, weights, lanes=lanes)
    state = loader_of(make(), 1, 0, ranks, num_workers=workers, seed=seed).state_dict()
    steps = int(0.93 * rows * shards * sum(weights) / weights[0]) // 12
    job = simulate(make, 1, 12, steps, state)
    seen = [row for row in flat(job.steps) if row < 40_000]
    assert len(set(seen)) == len(seen) > 0.89 * rows * shards


def test_weights_that_change_at_every_step_favour_no_lane():
    loader = loader_of(stream := with_small_source(4, 999, [1, 5], lanes=4), 4)
    counts, batches = np.zeros(4), iter(loader)
    for step in range(300):
        stream.set_weights([1, 5 + step % 2])
        counts += np.array(next(batches)) < 40_000
    assert counts.max() < 1.4 * counts.mean()


@pytest.mark.parametrize(("lanes", "ranks"), [(5, 2), (40, 3)])
def test_changes_and_resumes_in_mid_round_keep_the_counts_true(lanes, ranks, monkeypatch):
    monkeypatch.setattr(evening, "_SETTLING", 2)
    make = partial(with_small_source, 5, 999, [2, 3, 4], lanes=lanes)
    loader, seen = loader_of(stream := make(), 42), []
    for step, batch in zip(range(20), loader, strict=False):
        seen += [(row >= 40_000) + (row >= 50_000) for row in batch]
        assert stream.consumed == np.bincount(seen, minlength=3).tolist()
        if step % 7 == 6:
            stream.set_weights([step, 5, 3])
        if step == 15:
            state = loader.state_dict()
    whole = loader_of(make(), 42)
    whole.load_state_dict(state)
    expected = list(map(sorted, real_rows(whole, 4)))
    assert expected[-1] == sorted(batch)
    assert simulate(make, ranks, 42 // ranks, 4, state).steps == expected
