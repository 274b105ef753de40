"""The state: plain, small, and refused whole when it is damaged or belongs to other data."""

import io
import json
import tracemalloc
import warnings

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, RandomSampler, StateError, SubsetRandomSampler
from seekloader.state.history import MAX_RECORDS
from tests.support.data import Rows, take, through_json
from tests.support.states import fields, forged


def after(steps, size=1000, **arguments):
    loader = DataLoader(Rows(size), **{"batch_size": 100, "shuffle": True, "seed": 0, **arguments})
    take(loader, steps)
    return loader


def with_sampler(sampler):
    return after(3, shuffle=None, sampler=sampler)


def assert_refused(loader, state, message):
    before = loader.state_dict()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


def test_a_state_is_plain_and_small():
    loader = after(3, 2**62, seed=2**64 - 1)
    loader.seek(10**6, 2**61)
    state, buffer = loader.state_dict(), io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    assert torch.load(buffer, weights_only=True) == through_json(state) == state
    assert len(json.dumps(state)) < 512
    assert state.keys() == after(0).state_dict().keys()


def test_memory_does_not_grow_with_the_rows():
    def peak(size):
        tracemalloc.start()
        try:
            resumed = after(0, size)
            resumed.load_state_dict(after(2, size).state_dict())
            assert len(take(resumed, 1)[0]) == 100
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(180_000)
    assert peak(180_000_000) < 1.2 * small < 2**20


def test_saving_and_loading_read_no_data():
    class Unreadable(Rows):
        def __getitem__(self, index):
            raise AssertionError

    loader = DataLoader(Unreadable(1000), batch_size=100, shuffle=True)
    loader.load_state_dict(after(3).state_dict())
    assert loader.state_dict() == after(3).state_dict()
    assert loader.indices_at(3) == take(after(0))[3]


@pytest.mark.parametrize("size", [5000, 500])
def test_another_length_is_refused(size):
    assert_refused(after(2, size), after(8).state_dict(), f"length 1000.*length {size}")


@pytest.mark.parametrize(
    ("saved", "here", "message"),
    [
        (lambda: after(3), lambda: after(2, shuffle=False), "'random' order.*'sequential'"),
        (lambda: after(3), lambda: with_sampler(RandomSampler(range(1000), True)), "replacement"),
        (
            lambda: with_sampler(SubsetRandomSampler(range(500))),
            lambda: with_sampler(SubsetRandomSampler(range(500, 1000))),
            "indices",
        ),
        (
            lambda: with_sampler(data.RandomSampler(range(1000))),
            lambda: with_sampler(data.SubsetRandomSampler(range(1000))),
            "RandomSampler.*SubsetRandomSampler",
        ),
        (
            lambda: with_sampler(data.RandomSampler(range(1000), generator=torch.Generator())),
            lambda: with_sampler(data.RandomSampler(range(1000))),
            "generator",
        ),
        (
            lambda: with_sampler(data.RandomSampler(range(1000), num_samples=600)),
            lambda: with_sampler(data.RandomSampler(range(1000), num_samples=700)),
            "600.*700",
        ),
    ],
)
def test_another_order_is_refused(saved, here, message):
    assert_refused(here(), saved().state_dict(), message)


@pytest.mark.parametrize("state", [None, {}, [], "text", {"model": 1, "loader": {}}, torch.ones(2)])
def test_a_custom_state_is_refused(state):
    assert_refused(after(2), state, "not a seekloader state")


def test_a_newer_format_is_refused():
    state = after(3).state_dict()
    assert_refused(after(2), {**state, "version": 4, "new": 1}, "version 4.*Upgrade")
    assert_refused(after(2), forged(state, new=1), "'new'.*Upgrade")


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: RandomSampler(range(1000)),
        lambda: data.DistributedSampler(range(1000), 1, 0),
        lambda: data.RandomSampler(range(1000), generator=torch.Generator()),
    ],
)
def test_damage_to_any_key_is_refused(sampler):
    loader, state = with_sampler(sampler()), with_sampler(sampler()).state_dict()
    garbage = [None, 1.5, True, -(2**70), 10**5000, "{", "[[1]]", "[" * 10**5, [], torch.ones(2)]
    for key in state:
        assert_refused(loader, {k: v for k, v in state.items() if k != key}, "state")
        for value in garbage:
            assert_refused(loader, {**state, key: value}, "state")
    for key in ("epoch", "position", "step"):
        assert_refused(loader, {**state, key: -1}, f"damaged: {key} is -1, but was saved as")
        assert_refused(loader, forged(state, **{key: -1}), f"damaged: {key}")
    assert_refused(loader, forged(state, position=1001), "damaged: position")
    for name in (*fields(state), "rows", "ranks", "edits", "committers", "passes", "datasets"):
        for value in (1.5, -(2**70), "{", [[1]]):
            assert_refused(loader, forged(state, **{name: value}), "state")


def test_the_saved_seed_wins():
    state, expected = after(3, seed=5).state_dict(), take(after(0, seed=5))[3:]
    explicit, silent = after(0, seed=0), after(0, seed=None)
    with pytest.warns(UserWarning, match="seed 5.*given here, 0"):
        explicit.load_state_dict(state)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        silent.load_state_dict(state)
    assert take(explicit) == take(silent) == expected


def test_history_is_capped_and_says_so():
    loader, seen = after(0, batch_size=2), []
    for batch in loader:
        seen.append(batch.tolist())
        loader.skip(3)
    resumed = after(0, batch_size=7)
    resumed.load_state_dict(loader.state_dict())
    assert len(json.dumps(loader.state_dict())) < 4096
    oldest = len(seen) - MAX_RECORDS + 2
    assert [resumed.indices_at(step) for step in range(oldest, len(seen))] == seen[oldest:]
    with pytest.raises(ValueError, match="older than the oldest record"):
        resumed.indices_at(0)


def test_a_far_step_is_found_at_once():
    loader = after(0, batch_size=300)
    far = loader.indices_at(4 * 10**12 + 3)
    loader.seek(10**12, 900)
    assert take(loader) == [far]
