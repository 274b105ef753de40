"""Real ranks on gloo, with no sampler to split the data."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data

from seekloader import DataLoader, Topology
from tests.support.data import Noisy, Rows, flat, interleave, take
from tests.support.ranks import run_ranks

split = partial(DataLoader, shard=True)


def test_ranks_that_seed_themselves_still_share_each_epoch():
    early = DataLoader(Rows(30), batch_size=4, shuffle=True, shard=True)  # built before the group

    def train(rank):
        random.seed(rank), np.random.seed(rank), torch.manual_seed(rank)
        late = DataLoader(
            Rows(30),
            batch_size=4,
            sampler=data.RandomSampler(range(30)),
            shard=True,
            split="stride",
        )
        if rank == 0:
            next(iter(early)), next(iter(late))
        early.verify(), late.verify()
        return [flat(take(loader)) for loader in (early, late) for _ in range(3)]

    orders = [interleave(parts) for parts in zip(*run_ranks(2, train), strict=True)]
    assert len(set(map(tuple, orders))) == 6
    assert all(sorted(order) == list(range(30)) for order in orders)


def test_gather_returns_each_row_once_and_in_order():
    def evaluate(rank):
        batches = [[0], [1, 2, 3], [4, 5], *([row] for row in range(6, 21))]
        own = data.DistributedSampler(range(21), shuffle=False)
        loaders = [
            split(Rows(21), batch_size=4),
            DataLoader(Rows(21), batch_size=4),
            split(Rows(21), batch_size=4, tail="exact"),
            split(Rows(21), batch_size=5),  # The last rank's last batch is all padding.
            DataLoader(Rows(21), batch_size=4, shard=False),
            DataLoader(Rows(21), batch_size=4, sampler=own),
            split(Rows(21), batch_sampler=[*batches[:-1], [20]]),
            split(Rows(21), batch_sampler=[*batches[:-2], [19, 20]]),
        ]
        found = [torch.cat([each.gather(b[:, None] * 1.0) for b in each]) for each in loaders]
        uneven = split(Rows(21), batch_size=5, tail="exact")
        with pytest.raises(RuntimeError, match="would hang"):
            uneven.gather(next(iter(uneven)))
        with pytest.raises(ValueError, match="rank 1 passed a scalar"):
            batch = next(iter(loaders[0]))
            loaders[0].gather(batch.sum() if rank else batch)
        for odd in (torch.zeros(4, 2 + rank), torch.zeros(4, dtype=[torch.int32, None][rank])):
            with pytest.raises(ValueError, match="one dtype and shape"):
                loaders[0].gather(odd)
        with pytest.raises(TypeError, match="got a list"):
            loaders[0].gather(batch.tolist())
        return [rows.flatten().tolist() for rows in found]

    assert run_ranks(2, evaluate) == [[list(range(21))] * 8] * 2


def test_pairs_that_share_a_replica_get_the_same_batches():
    def train(rank):
        torch.manual_seed(rank)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        found = []
        for topology in (mesh["dp"], mesh.get_group("dp"), Topology(rank // 2, 2)):
            loader = DataLoader(
                Noisy(21), batch_size=4, shuffle=True, topology=topology, num_workers=rank % 2
            )
            loader.verify()
            steps = [(batch.tolist(), loader.gather(batch[:, 0]).tolist()) for batch in loader]
            assert [rows for _, rows in steps] == [loader.indices_at(step) for step in range(3)]
            found.append([batch for batch, _ in steps])
        return found

    a, b, c, d = run_ranks(4, train)
    assert a == b and c == d
    for one, other in zip(a, c, strict=True):
        assert {row[0] for row in flat(one + other)} == set(range(21))


def test_verify_raises_on_all_ranks():
    def moved(rank):
        loader = split(Rows(20))
        loader.seek(0, rank)
        return loader

    def check(rank):
        generator = torch.Generator().manual_seed(rank)
        for name, loader in {
            "seed": split(Rows(20), seed=rank),
            "dataset length": split(Rows(20 + rank)),
            "batch size": split(Rows(20), batch_size=1 + rank),
            "order": split(Rows(20), shuffle=bool(rank)),
            "cursor": moved(rank),
            "next indices": split(
                Rows(20), sampler=data.RandomSampler(range(20), generator=generator)
            ),
            "No process has data rank 1": split(Rows(20), topology=Topology(0, 2)),
        }.items():
            with pytest.raises(RuntimeError, match=name):
                loader.verify()
        with pytest.raises(ValueError, match="shard=True"):
            DataLoader(Rows(20)).verify()
        torch.manual_seed(rank)
        DataLoader(Rows(20), shuffle=True, shard=False).verify()
        return True

    assert run_ranks(2, check) == [True, True]


@pytest.mark.parametrize("custom", [False, True])
def test_a_distributed_checkpoint_saved_on_two_ranks_loads_on_three(tmp_path, custom):
    def make(batch_size):
        sampler = data.RandomSampler(range(60), generator=torch.Generator().manual_seed(1))
        arguments = {"sampler": sampler} if custom else {"shuffle": True}
        return split(Rows(60), batch_size=batch_size, split="stride", seed=0, **arguments)

    def save(rank):
        loader = make(3)
        take(loader)
        seen = take(loader, 4)
        dcp.save({"loader": loader}, checkpoint_id=tmp_path)
        return flat(seen)

    def load(rank):
        loader = make(4)
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        assert dist.get_world_size() == 3
        return flat(take(loader))

    unbroken = make(5)
    take(unbroken)
    assert interleave(run_ranks(2, save)) + interleave(run_ranks(3, load)) == flat(take(unbroken))
