"""Native samplers alone, in torch's DataLoader and in torchdata's."""

import gc
import multiprocessing
import pickle
from itertools import islice

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader
from seekloader import DataLoader, RandomSampler, SequentialSampler, SubsetRandomSampler, Topology
from seekloader.state.ledger import Ledger
from tests.support.data import Rows, flat, interleave, take
from tests.support.ranks import run_apart


def epochs(size, count=3, **arguments):
    sampler = RandomSampler(range(size), **{"seed": 0, **arguments})
    return [list(sampler) for _ in range(count)]


def test_torchs_loader_resumes_in_a_new_process(tmp_path):
    def make():
        return data.DataLoader(Rows(10), sampler=SequentialSampler(range(10)))

    def resume():
        loader = make()
        loader.sampler.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
        return flat(take(loader)), flat(take(loader))

    loader = make()
    take(loader, 3)
    torch.save(loader.sampler.state_dict(), tmp_path / "state.pt")
    assert run_apart(resume) == (list(range(3, 10)), list(range(10)))


@pytest.mark.parametrize("size", [0, 1, 2, 200, 5001])
def test_ranks_share_the_order_and_resume_on_other_ranks(size):
    def make(world_size):
        ranks = (Topology(rank, world_size) for rank in range(world_size))
        return [RandomSampler(range(size), seed=0, topology=topology) for topology in ranks]

    order, first, second = epochs(size)[0], make(3), make(2)
    assert [len(sampler) for sampler in first] == [-(-size // 3)] * 3
    assert interleave([list(islice(s, size // 7)) for s in first]) == order[: size // 7 * 3]
    for sampler in second:
        sampler.load_state_dict(first[2].state_dict())
    rest = order[size // 7 * 3 :]
    assert interleave([list(sampler) for sampler in second]) == rest + order[: len(rest) % 2]


def test_saving_at_every_index_changes_nothing():
    sampler, seen = RandomSampler(range(150), seed=0), []
    for index in sampler:
        seen.append(index)
        assert sampler.state_dict()["position"] == len(seen) % 150
    assert [seen, list(sampler)] == epochs(150, 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_through_torchs_loader_does_not_count(workers):
    sampler = RandomSampler(range(100), seed=0)
    loader = data.DataLoader(Rows(100), batch_size=4, sampler=sampler, num_workers=workers)
    next(iter(loader))
    assert [flat(take(loader)) for _ in range(3)] == epochs(100)


def test_a_short_epoch_through_torchs_workers_is_no_peek():
    loader = data.DataLoader(
        Rows(8), batch_size=4, sampler=RandomSampler(range(8), seed=0), num_workers=2
    )
    assert [flat(take(loader)) for _ in range(3)] == epochs(8)


@pytest.mark.parametrize("persistent", [False, True])
def test_torchs_workers_read_ahead_and_the_sampler_is_not_saved_meanwhile(persistent):
    sampler = RandomSampler(range(40))
    loader = data.DataLoader(
        Rows(40), batch_size=4, sampler=sampler, num_workers=1, persistent_workers=persistent
    )
    for step, _ in enumerate(loader):
        if step < 9:
            with pytest.raises(RuntimeError, match=r"ahead.*seekloader.DataLoader"):
                sampler.state_dict()
    assert sampler.state_dict()["epoch"] == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [1, 7, 10, 11])
def test_torchdatas_loader_resumes_exactly(workers, steps):
    def make():
        sampler = RandomSampler(range(38), seed=0)
        return StatefulDataLoader(Rows(38), batch_size=4, sampler=sampler, num_workers=workers)

    loader, resumed = make(), make()
    seen = take(loader) + take(loader, steps)
    resumed.load_state_dict(loader.state_dict())
    while len(seen) < 30:
        seen += take(resumed)
    assert flat(seen) == flat(epochs(38))


def test_inside_our_loader_the_samplers_state_is_the_loaders():
    sampler = RandomSampler(range(40), seed=1, topology=Topology(0, 4))
    loader = DataLoader(
        Rows(40), batch_size=4, sampler=sampler, num_workers=2, seed=2, topology=Topology(1, 2)
    )
    assert (sampler.seed, sampler.rank, sampler.num_replicas) == (2, 1, 2)
    assert (len(sampler), sampler.total_size) == (20, 40)
    order = list(sampler)  # Looking moves nothing.
    assert order == flat(loader.batch_sampler) == epochs(40, seed=2)[0][1::2]
    batches = iter(loader)
    assert flat(take(batches, 2)) == order[:8]
    assert sampler.state_dict() == loader.state_dict()
    alone = RandomSampler(range(40), topology=Topology(1, 2))
    alone.load_state_dict(sampler.state_dict())
    assert list(alone) == flat(take(batches))


def test_a_sampler_can_be_pickled_in_mid_pass():
    sampler = RandomSampler(range(10), seed=0)
    indices = iter(sampler)
    next(indices), next(indices)
    assert pickle.loads(pickle.dumps(sampler)).state_dict() == sampler.state_dict()
    assert list(indices) == epochs(10)[0][2:]


def test_a_long_epoch_chains_whole_shuffles():
    (order,) = epochs(5, 1, num_samples=13)
    assert sorted(order[:5]) == sorted(order[5:10]) == list(range(5))
    assert order[:5] != order[5:10]
    assert len(set(order[10:])) == 3


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: RandomSampler(range(3), num_samples=0), ValueError, "num_samples"),
        (lambda: RandomSampler([], num_samples=2), ValueError, "empty"),
        (lambda: RandomSampler(range(3), replacement="yes"), TypeError, "replacement"),
        (lambda: RandomSampler(range(3), seed=1.5), TypeError, "seed"),
        (lambda: RandomSampler(range(3), topology=(0, 1)), TypeError, "topology"),
        (lambda: RandomSampler(iter([])), TypeError, "__len__"),
        (lambda: SubsetRandomSampler([0.5]), TypeError, "integers"),
        (lambda: SubsetRandomSampler(torch.tensor([True])), TypeError, "mask"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_torchs_workers_end_when_their_iterator_is_dropped():
    loader = data.DataLoader(Rows(100), sampler=RandomSampler(range(100)), num_workers=1)
    before, batches = set(multiprocessing.active_children()), iter(loader)
    gc.disable()  # They must not have to wait for the cycle collector.
    try:
        next(batches)
        del batches
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_a_long_epoch_is_dealt_in_long_stretches(monkeypatch):
    moves, advance = [], Ledger.advance
    monkeypatch.setattr(Ledger, "advance", lambda *args: (moves.append(args), advance(*args)))
    assert len(set(seekloader.RandomSampler(range(100_000), seed=0))) == 100_000
    assert len(moves) < 20
