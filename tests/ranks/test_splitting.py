"""Who splits the data on real ranks: the loader if it is asked to, and else nobody."""

import os
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils import data

import seekloader
from seekloader import DataLoader, ShardedStream, StateError, Topology
from tests.support import streams
from tests.support.data import Countdown, Noisy, Rows, flat, take
from tests.support.ranks import outcome, run_ranks
from tests.support.tables import Holder, files

ALL = list(range(24))


def loader_of(**arguments):
    return DataLoader(Rows(24), 4, **arguments)


def from_a_split_state():
    loader = loader_of(shuffle=True)
    loader.load_state_dict(loader_of(shuffle=True, shard=True).state_dict())
    return loader


ASKED = {
    "shard": lambda: loader_of(shard=True),
    "topology": lambda: loader_of(shuffle=True, topology=dist.group.WORLD),
    "split": lambda: loader_of(sampler=Countdown(24), split="block"),
    "torch's sampler": lambda: loader_of(sampler=data.DistributedSampler(ALL)),
    "our sampler": lambda: loader_of(sampler=seekloader.RandomSampler(ALL)),
    "ours, wrapped": lambda: DataLoader(
        Rows(24), batch_sampler=data.BatchSampler(seekloader.SequentialSampler(ALL), 4, False)
    ),
    "shards": lambda: DataLoader(ShardedStream([ALL[:12], ALL[12:]], iter), 4),
    "state": from_a_split_state,
}
WHOLE = {
    "plain": loader_of,
    "plain, with workers": lambda: loader_of(num_workers=1),
    "torch's plain sampler": lambda: loader_of(sampler=data.SequentialSampler(ALL)),
    "its batch sampler": lambda: DataLoader(
        Rows(24), batch_sampler=data.BatchSampler(data.SequentialSampler(ALL), 5, False)
    ),
    "shard": lambda: loader_of(shuffle=True, shard=False),
    "topology and shard": lambda: loader_of(shuffle=True, shard=False, topology=dist.group.WORLD),
    "stream": lambda: DataLoader(streams.Plain(24), 4, shard=False),
}
UNCLEAR = {
    "a shuffle": lambda: loader_of(shuffle=True),
    "a Countdown": lambda: loader_of(sampler=Countdown(24)),
    "a RandomSampler": lambda: loader_of(sampler=data.RandomSampler(ALL)),
    "a list": lambda: DataLoader(Rows(24), batch_sampler=[ALL[:4], ALL[4:]]),
    "a stream": lambda: DataLoader(streams.Plain(24), 4),
}


def rows_of(make):
    return outcome(lambda: flat(take(make())))


def test_the_data_is_split_once_if_that_is_asked_for_and_else_whole():
    def run(rank):
        torch.manual_seed(rank)
        alone = [rows_of(list if rank else make) for make in WHOLE.values()]
        return [*map(rows_of, ASKED.values())], [*map(rows_of, WHOLE.values())], alone

    (asked, whole, alone), (others, other_whole, _) = run_ranks(2, run, timeout=60)
    for name, first, second in zip(ASKED, asked, others, strict=True):
        assert sorted(first + second) == ALL, name
    assert all(sorted(rows) == ALL for rows in whole + other_whole + alone)


def test_a_torch_scripts_validation_is_untouched():
    def accuracy(rank):
        labels = torch.arange(200) % 2
        loader = DataLoader(data.TensorDataset(labels, labels), 16)
        return sum(int((x == y).sum()) for x, y in loader) / len(loader.dataset), len(loader)

    assert run_ranks(2, accuracy) == [(1.0, 13)] * 2


def test_an_unclear_loader_gives_one_batch_and_then_asks():
    def run(rank):
        for what, make in UNCLEAR.items():
            next(iter(loader := make()))
            next(batches := iter(loader))
            for _ in range(2):
                with pytest.raises(ValueError, match=f"{what}.*shard=True.*shard=False.*every"):
                    next(batches)
        take(plain := loader_of(), 2)
        for save in (plain.state_dict, plain.gather_state):
            with pytest.raises(ValueError, match=r"saved place.*shard=True"):
                save()
        return True

    assert run_ranks(2, run, timeout=60) == [True, True]


def test_ranks_that_shuffle_files_of_their_own(tmp_path):
    def run(rank):
        np.arange(100 * rank, 100 * rank + 100).tofile(path := tmp_path / str(rank))
        own = np.memmap(path, np.int64, "r")
        return [rows_of(lambda s=s: DataLoader(own, 4, True, shard=s)) for s in (None, True, False)]

    (unsaid, asked, first), (_, other, second) = run_ranks(2, run, timeout=60)
    assert "shard=False" in str(unsaid) and "disagree" in str(asked) == str(other)
    assert sorted(first + second) == list(range(200))


def test_a_state_that_was_split_goes_on_split_through_any_layout(tmp_path):
    def first(rank):
        seen = flat(take(loader := DataLoader(Rows(48), 4, shuffle=True, shard=True), 2))
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / "2")
        return seen

    def later(rank, before, steps):
        loader = DataLoader(Rows(48), 2, shuffle=True)
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / before)
        seen = flat(take(loader, steps))
        dcp.save({"loader": loader}, checkpoint_id=tmp_path / str(dist.get_world_size()))
        return seen

    seen = run_ranks(2, first) + run_ranks(1, later, "2", 4) + run_ranks(3, later, "1", None)
    assert sorted(flat(seen)) == list(range(48))


def _unsplit_resumes(rank):
    def make(own_rows=False, **arguments):
        dataset = Holder(files=files(range(rank, 48, 2))) if own_rows else Noisy(24)
        return DataLoader(dataset, 4, shard=False, **arguments)

    torch.manual_seed(rank)
    sampled = {"sampler": data.RandomSampler(ALL)}
    for arguments in ({}, {"shuffle": True}, sampled, {"shuffle": True, "own_rows": True}):
        for seed in (None, 3):
            take(batches := iter(loader := make(seed=seed, **arguments)), 2)
            states = [None, None]
            dist.all_gather_object(states, loader.state_dict())
            ways, rest = [states[rank], states, loader.gather_state()], take(batches)
            for state in ways:
                (resumed := make(seed=seed, **arguments)).load_state_dict(state)
                assert take(resumed) == rest
            resumed = make(seed=seed, **arguments)
            refused = rank and seed is None
            with pytest.raises(StateError, match="seed=") if refused else nullcontext():
                resumed.load_state_dict(states[0])
                assert take(resumed) == rest
    with pytest.raises(StateError, match=r"other rows"):
        backwards = Holder(files=files(range(rank, 48, 2))[::-1])
        DataLoader(backwards, 4, True, shard=False).load_state_dict(states[rank])
    return True


def test_unsplit_ranks_resume_exactly_from_their_own_states_and_from_no_other():
    assert run_ranks(2, _unsplit_resumes, timeout=60) == [True, True]


def test_a_load_over_other_rows_raises_unless_checks_are_off():
    names = files(range(40))
    take(loader := DataLoader(Holder(files=names), 4), 2)
    with pytest.raises(StateError, match=r"other rows.*checks=False"):
        DataLoader(Holder(files=names[::-1]), 4).load_state_dict(loader.state_dict())
    unchecked = DataLoader(Holder(files=names[::-1]), 4, checks=False)
    unchecked.load_state_dict(loader.state_dict())
    assert unchecked.position == 8


def test_a_launch_without_a_process_group():
    def run(rank):
        assert os.environ["WORLD_SIZE"] == "2"
        assert sorted(flat(take(loader_of(shuffle=True)))) == ALL  # as in torch
        for make in (ASKED["shard"], ASKED["shards"], lambda: seekloader.RandomSampler(ALL)):
            with pytest.raises(ValueError, match="no process group"):
                list(make())
        return flat(take(loader_of(shuffle=True, seed=0, topology=Topology.from_env())))

    assert sorted(flat(run_ranks(2, run, group=False))) == ALL
