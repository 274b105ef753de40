"""What holds for every native sampler, in our loader and alone."""

import copy
import json
import pickle
from functools import partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader
from seekloader import StateError, Topology
from seekloader.state.format import decode
from seekloader.state.lookup import rebuild_order
from tests.samplers import natives
from tests.samplers.natives import (
    EACH_ROW_ONCE,
    is_batched,
    loader_around,
    ranks_of,
    rows_of,
)
from tests.support.data import flat, global_steps, interleave, take, through_json
from tests.support.ranks import run_ranks

NATIVES = {name: partial(make, seed=0) for name, make in natives.ALL.items()}
every_sampler = pytest.mark.parametrize("name", NATIVES)
SIZES = st.one_of(st.integers(1, 40), st.sampled_from([63, 64, 65, 129]))
LEGS = st.lists(
    st.tuples(
        st.integers(1, 5),  # world size
        st.integers(1, 7),  # batch size
        st.sampled_from(["pad", "exact"]),
        st.integers(0, 10),  # steps before the cut
    ),
    min_size=1,
    max_size=3,
)


def epochs_of(name, size, count, **arguments):
    sampler = NATIVES[name](size, **arguments)
    return [rows_of(sampler) for _ in range(count)]


def test_the_suite_covers_every_public_sampler():
    public = {name for name in seekloader.__all__ if name.endswith("Sampler")}
    assert {type(make(8)).__name__ for make in NATIVES.values()} == public


@every_sampler
@settings(max_examples=20)
@given(size=SIZES, legs=LEGS)
def test_resuming_on_any_layouts_gives_the_unbroken_run(name, size, legs):
    join = flat if name == "token-budget" else interleave
    state, steps_taken = None, []
    for number, (world_size, batch_size, tail, steps) in enumerate(legs, 1):
        loaders = ranks_of(name, size, world_size, batch_size, tail=tail, seed=0)
        for loader in loaders if state else ():
            loader.load_state_dict(state)
            assert loader.state_dict() == state
        left = None if number == len(legs) else steps
        for _ in range(loaders[0].epoch, 2):
            if left != 0:
                done = global_steps(loaders, left, join)
                left = left and left - len(done)
                steps_taken += done
        state = through_json(loaders[0].state_dict())
        assert all(loader.state_dict() == state for loader in loaders)
    assert flat(steps_taken) == flat(epochs_of(name, size, 2))
    assert [loaders[-1].indices_at(step) for step in range(len(steps_taken))] == steps_taken


@every_sampler
@settings(max_examples=15)
@given(size=SIZES, world_size=st.integers(1, 6))
def test_alone_ranks_share_one_order_in_equal_and_true_lengths(name, size, world_size):
    whole = NATIVES[name](size)
    ranks = [NATIVES[name](size, topology=Topology(r, world_size)) for r in range(world_size)]
    for _ in range(2):
        expected, promised = list(whole), [len(sampler) for sampler in ranks]
        parts = [list(sampler) for sampler in ranks]
        assert [len(part) for part in parts] == promised == [promised[0]] * world_size
        dealt = interleave(parts)
        assert dealt[: len(expected)] == expected
        assert len(dealt) - len(expected) < world_size


@every_sampler
@settings(max_examples=15)
@given(size=SIZES, cut=st.integers(0, 40))
def test_alone_it_resumes_after_any_item(name, size, cut):
    unbroken = NATIVES[name](size)
    first, second = list(unbroken), list(unbroken)
    cut %= len(first)
    sampler, resumed = NATIVES[name](size), NATIVES[name](size)
    iterator = iter(sampler)
    assert list(islice(iterator, cut)) == first[:cut]
    resumed.load_state_dict(through_json(sampler.state_dict()))
    assert [list(resumed), list(resumed)] == [first[cut:], second]


@every_sampler
@pytest.mark.parametrize("size", [1, 4097, 20011])
def test_any_positions_can_be_looked_up_in_any_company(name, size):
    order = NATIVES[name](size)._sampling.order
    whole = order.indices(3, 2, np.arange(order.length))
    assert whole.dtype == np.int64 and whole.min() >= 0 and whole.max() < size
    if name in EACH_ROW_ONCE:
        assert np.array_equal(np.sort(whole), np.arange(size))
    scattered = np.random.default_rng(0).integers(order.length, size=50)
    order.indices(3, 1, scattered)  # What is cached for another epoch must not show.
    order.indices(4, 2, scattered)
    for positions in (scattered, np.arange(order.length)[-1::-997], scattered[:0]):
        assert np.array_equal(order.indices(3, 2, positions), whole[positions])


@pytest.mark.parametrize("name", [name for name in NATIVES if name != "sequential"])
def test_each_seed_and_epoch_has_its_own_order(name):
    orders = [*epochs_of(name, 90, 2), *epochs_of(name, 90, 2, seed=1)]
    assert len(set(map(tuple, orders))) == 4
    sampler = NATIVES[name](90)
    sampler.set_epoch(1)
    assert rows_of(sampler) == orders[1]
    assert flat(take(loader_around(NATIVES[name](90, seed=7), 90, seed=1))) == orders[2]


@every_sampler
def test_a_far_place_is_reached_without_the_way_there(name):
    epoch = 10**12
    sampler = NATIVES[name](90)
    sampler.set_epoch(epoch)
    loader = loader_around(NATIVES[name](90), 90)
    loader.seek(epoch, 17)
    resumed = loader_around(NATIVES[name](90), 90)
    resumed.load_state_dict(loader.state_dict())
    assert len(json.dumps(loader.state_dict())) < 512
    assert flat(take(resumed)) == rows_of(sampler)[17:]


@every_sampler
def test_copies_go_on_from_the_same_place_by_themselves(name):
    sampler = NATIVES[name](90)
    first, second = epochs_of(name, 90, 2)
    assert rows_of(sampler) == first
    for twin in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler)), sampler):
        assert rows_of(twin) == second


@every_sampler
def test_a_state_of_other_data_is_refused_and_changes_nothing(name):
    sampler = NATIVES[name](90)
    before = sampler.state_dict()
    others = [make(90) for other, make in NATIVES.items() if other != name]
    for other in [*others, NATIVES[name](92)]:
        with pytest.raises(StateError, match="This state was saved for"):
            sampler.load_state_dict(other.state_dict())
    assert sampler.state_dict() == before


@every_sampler
@pytest.mark.parametrize("kind", [data.DataLoader, StatefulDataLoader])
def test_it_resumes_in_other_loaders(name, kind):
    sampler, fresh = NATIVES[name](90), NATIVES[name](90)
    loader, resumed = (loader_around(s, 90, loader=kind) for s in (sampler, fresh))
    iterator = iter(loader)
    seen = take(iterator, 3)
    if kind is StatefulDataLoader:
        resumed.load_state_dict(loader.state_dict())
    else:
        fresh.load_state_dict(sampler.state_dict())
    assert flat(seen + take(resumed) + take(resumed)) == flat(epochs_of(name, 90, 2))


@every_sampler
def test_prefetch_does_not_move_the_saved_place(name):
    sampler = NATIVES[name](90)
    loader = loader_around(sampler, 90, num_workers=1, prefetch_factor=4)
    iterator = iter(loader)
    seen = take(iterator, 3)
    assert sampler.state_dict() == loader.state_dict()
    resumed = loader_around(NATIVES[name](90), 90, 5)
    resumed.load_state_dict(loader.state_dict())
    assert flat(seen + take(resumed)) == epochs_of(name, 90, 1)[0]


@every_sampler
def test_an_order_that_needs_no_data_is_rebuilt_from_its_state(name):
    sampler = NATIVES[name](90, seed=5)
    order = rebuild_order(decode(sampler.state_dict()))
    if name.startswith(("sequential", "random", "blocks", "mixture")):
        assert order.indices(5, 0, np.arange(order.length)).tolist() == list(sampler)
    else:
        assert order is None


def run_each_on_a_rank(rank):
    found = {}
    for name, make in NATIVES.items():
        loader = loader_around(make(45), 45)
        loader.verify()
        batches = [loader.gather(batch).tolist() for batch in loader]
        assert len(batches) == len(loader)
        found[name] = (flat(batches), list(make(45)))
    return found


def test_real_ranks_split_each_order_once():
    results = run_ranks(2, run_each_on_a_rank)
    for name, make in NATIVES.items():
        whole = list(sampler := make(45))
        rows = flat(whole) if is_batched(sampler) else whole
        assert results[0][name][0] == results[1][name][0] == rows, name
        assert interleave([result[name][1] for result in results])[: len(whole)] == whole, name
