"""Stop anywhere, resume on any layout, and compare with an unbroken run."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from seekloader import DataLoader, RandomSampler, SubsetRandomSampler, Topology
from tests.support.data import Noisy, Rows, flat, global_steps, loaders_of, take, through_json

SIZES = st.one_of(st.integers(0, 40), st.sampled_from([63, 64, 65, 127, 129, 255, 257]))
LEGS = st.lists(
    st.tuples(
        st.integers(1, 5),  # world size
        st.integers(1, 7),  # batch size
        st.sampled_from(["pad", "exact"]),
        st.integers(0, 12),  # steps before the cut
    ),
    min_size=1,
    max_size=4,
)
SAMPLERS = {
    "sequential": lambda size, seed: {"seed": seed},
    "shuffle": lambda size, seed: {"shuffle": True, "seed": seed},
    "replacement": lambda size, seed: {"sampler": RandomSampler(range(size), True, seed=seed)},
    "subset": lambda size, seed: {"sampler": SubsetRandomSampler(range(0, size, 2), seed=seed)},
    "torch": lambda size, seed: {"sampler": data.SubsetRandomSampler(range(size)), "seed": seed},
    "torch-generator": lambda size, seed: {
        "sampler": data.SubsetRandomSampler(range(size), torch.Generator().manual_seed(seed)),
        "seed": seed,
    },
    "list": lambda size, seed: {"sampler": list(range(size))[::-1], "seed": seed},
}
EPOCHS = 3


def run_legs(size, make_arguments, legs, workers=()):
    """Each leg is a new job that loads the last one's state. The final leg runs to the end."""
    state, seen, by_step = None, [], []
    for number, (world_size, batch_size, tail, steps) in enumerate(legs, 1):
        loaders = loaders_of(
            world_size,
            Rows(size),
            make_arguments,
            batch_size=batch_size,
            tail=tail,
            split="stride",
            num_workers=workers[number - 1] if workers else 0,
        )
        for loader in loaders if state else ():
            loader.load_state_dict(state)
            assert loader.state_dict() == state
        left = None if number == len(legs) else steps
        for _ in range(loaders[0].epoch, EPOCHS):
            if left == 0:
                break
            done = global_steps(loaders, left)
            left = left and left - len(done)
            seen += flat(done)
            by_step += done
        state = through_json(loaders[0].state_dict())
        assert all(loader.state_dict() == state for loader in loaders)
    assert [loaders[-1].indices_at(step) for step in range(len(by_step))] == by_step
    return seen


def unbroken(size, make_arguments):
    loader = DataLoader(Rows(size), batch_size=4, **make_arguments())
    return flat(flat(take(loader) for _ in range(EPOCHS)))


@pytest.mark.parametrize("sampler", SAMPLERS)
@settings(max_examples=60)
@given(size=SIZES, seed=st.integers(0, 2**63 - 1), legs=LEGS)
def test_any_chain_of_resumes_gives_the_unbroken_order(sampler, size, seed, legs):
    def arguments():
        return SAMPLERS[sampler](size, seed)

    assert run_legs(size, arguments, legs) == unbroken(size, arguments)


@pytest.mark.parametrize("sampler", ["shuffle", "torch-generator"])
@settings(max_examples=6)
@given(size=SIZES, legs=LEGS, workers=st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_workers_do_not_change_the_order(sampler, size, legs, workers):
    def arguments():
        return SAMPLERS[sampler](size, 3)

    legs = [(min(world_size, 2), *rest) for world_size, *rest in legs]
    assert run_legs(size, arguments, legs, workers) == unbroken(size, arguments)


@settings(max_examples=150)
@given(
    size=SIZES,
    world_size=st.integers(1, 6),
    batch_size=st.integers(1, 6),
    tail=st.sampled_from(["pad", "exact"]),
    drop_last=st.booleans(),
    start=st.integers(0, 20),
)
def test_len_remaining_and_tails(size, world_size, batch_size, tail, drop_last, start):
    start = min(start, max(size - 1, 0))
    left, global_batch = size - start, world_size * batch_size
    arguments = {"batch_size": batch_size, "tail": tail, "drop_last": drop_last}
    loaders = loaders_of(world_size, Rows(size), **arguments)
    assert [len(loader) for loader in loaders] == [len(take(loader)) for loader in loaders]
    for loader in loaders:
        loader.seek(1, start)
    if drop_last and left < global_batch:
        start, left = 0, size  # Nothing is left of this epoch, so the next one begins.
    remaining = [loader.remaining for loader in loaders]
    passes = [take(loader) for loader in loaders]
    assert remaining == [len(batches) for batches in passes]
    rows = flat(flat(passes))
    if drop_last:
        assert sorted(rows) == list(range(start, size - left % global_batch))
    elif tail == "exact":
        assert sorted(rows) == list(range(start, size))
    else:
        assert set(rows) >= set(range(start, size))
        assert len(rows) - left == -left % world_size
        assert len({tuple(map(len, batches)) for batches in passes}) == 1


def test_one_step_on_one_rank_then_two_ranks():
    loader = DataLoader(Rows(16), batch_size=4)
    next(batches := iter(loader))
    loaders = loaders_of(2, Rows(16), batch_size=4)
    for resumed in loaders:
        resumed.load_state_dict(loader.state_dict())
    assert [take(resumed, 1) for resumed in loaders] == [[[4, 6, 8, 10]], [[5, 7, 9, 11]]]
    del batches


@pytest.mark.parametrize("workers", [8, 0])
def test_another_worker_count(workers):
    def make(num_workers):
        return DataLoader(Rows(10_000), batch_size=100, shuffle=True, num_workers=num_workers)

    loader = make(4)
    batches = iter(loader)
    take(batches, 60)
    resumed = make(workers)
    resumed.load_state_dict(loader.state_dict())
    rest = flat(take(batches))
    assert len(rest) == 4000
    assert flat(take(resumed)) == rest


def test_a_resumed_run_saves_its_whole_progress():
    first, second, third = (DataLoader(Rows(100)) for _ in range(3))
    take(first, 30)
    second.load_state_dict(first.state_dict())
    take(second, 10)
    third.load_state_dict(second.state_dict())
    assert third.state_dict() == second.state_dict()
    assert take(third, 1) == [[40]]
    assert third.last_batch.step == 40


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rng", ["batch", "sample"])
def test_noise_survives_a_resume(workers, rng):
    def make(num_workers):
        return DataLoader(Noisy(60), batch_size=4, shuffle=True, num_workers=num_workers, rng=rng)

    loader = make(1)
    take(loader)
    batches = iter(loader)
    take(batches, 10)
    resumed = make(workers)
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(batches)
    assert take(resumed) == take(loader)


def test_noise_per_sample_survives_another_layout():
    arguments = {"shuffle": True, "rng": "sample", "seed": 0}
    expected = flat(take(DataLoader(Noisy(50), batch_size=5, **arguments)))
    assert flat(global_steps(loaders_of(3, Noisy(50), batch_size=2, **arguments))) == expected


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("sampler", ["shuffle", "torch-generator"])
def test_a_copy_of_a_loader_is_independent(sampler, duplicate):
    arguments = SAMPLERS[sampler](20, 1)
    loader = DataLoader(Rows(20), batch_size=4, topology=Topology(1, 2), **arguments)
    take(loader)
    twin = duplicate(loader)
    assert take(twin) == take(loader)
    assert twin.epoch == loader.epoch == 2
