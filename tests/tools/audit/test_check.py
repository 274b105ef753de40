"""check_loader on sound loaders and on really broken ones, all on real ranks."""

import json
import random

import datasets
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.fabric import Fabric
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import seekloader
from seekloader import check_loader
from tests.support.data import Noisy, Rows

ROWS, ODD, NOISY = Rows(96), Rows(101), Noisy(53)
WEIGHTS = [1.0 + row % 3 for row in range(96)]
LENGTHS = [5 + row * 7 % 23 for row in range(96)]


def mine(items):
    return items[dist.get_rank() :: dist.get_world_size()]


def distributed(dataset, drop_batch=False, **arguments):
    sampler = data.DistributedSampler(dataset, **arguments)
    return data.DataLoader(dataset, 4, sampler=sampler, drop_last=drop_batch)


def stateful(dataset, **arguments):
    sampler = StatefulDistributedSampler(dataset)
    return StatefulDataLoader(dataset, 4, sampler=sampler, **arguments)


def prepared(loader, **settings):
    return Accelerator(dataloader_config=DataLoaderConfiguration(**settings)).prepare(loader)


def under_fabric(loader):
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    fabric.launch()
    return fabric.setup_dataloaders(loader)


def split(*arguments, **keywords):
    return seekloader.DataLoader(*arguments, shard=True, **keywords)


def looked_at(loader):
    if dist.get_rank() == 0:
        next(iter(loader))
    return loader


def seeded():
    return torch.Generator().manual_seed(0)


class Shuffler(data.Sampler):
    """Shuffles with the seed that `seed_of(epoch)` gives, and takes this rank's part."""

    def __init__(self, seed_of, size=96):
        self.seed_of, self.size, self.epoch = seed_of, size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(
            mine(random.Random(self.seed_of(self.epoch)).sample(range(self.size), self.size))
        )


class Counted(data.Sampler):
    """This rank's rows in plain order. Its state counts those that it has given."""

    done = 0

    def __iter__(self):
        for row in mine(range(96))[self.done :]:
            self.done += 1
            yield row
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Bootstrap(data.Sampler):
    def __iter__(self):
        return iter(torch.randint(96, (48,)).tolist())


class Stream(data.IterableDataset):
    def __init__(self, size=96, by_rank=True, by_worker=True):
        self.size, self.by_rank, self.by_worker = size, by_rank, by_worker

    def __iter__(self):
        rows = mine(range(self.size)) if self.by_rank else range(self.size)
        if self.by_worker and (worker := data.get_worker_info()):
            rows = rows[worker.id :: worker.num_workers]
        return ({"id": row} for row in rows)


class Stamped(Rows):
    def __getitem__(self, index):
        return index, dist.get_rank()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return ({"x": batch} for batch in self.loader)


def shuffled_stream():
    rows = datasets.Dataset.from_dict({"id": range(96)})
    return rows.to_iterable_dataset(num_shards=6).shuffle(seed=0, buffer_size=16)


def by_id(sample):
    return sample["id"]


SAME = {"resume_ranks": 2}
SOUND = {
    "ours": (lambda: split(NOISY, 4, shuffle=True, num_workers=1), {}),
    "ours, drop_last": (lambda: split(ODD, 8, shuffle=True, drop_last=True), {}),
    "ours, the rest is dropped": (
        lambda: split(Rows(35), 8, shuffle=True, drop_last=True), {},
    ),
    "ours, cut short": (lambda: split(Rows(10**9), 4, True), {"max_steps": 6}),
    "ours, one step": (lambda: split(NOISY, 4, True), {"max_steps": 1, "set_epoch": False}),
    "ours, looked at on one rank": (lambda: looked_at(split(NOISY, 4, True)), {}),
    "ours, tiny": (lambda: split(Rows(3), 4, shuffle=True), {}),
    "ours, weighted": (
        lambda: seekloader.DataLoader(
            ROWS, 4, sampler=seekloader.WeightedRandomSampler(WEIGHTS, 75)
        ),
        {},
    ),
    "ours, token budget": (
        lambda: seekloader.DataLoader(
            ROWS, batch_sampler=seekloader.TokenBudgetBatchSampler(LENGTHS, 100)
        ),
        {},
    ),
    "ours, subset": (
        lambda: split(ODD, 4, sampler=data.SubsetRandomSampler(range(10, 61))),
        {},
    ),
    "ours, prepared": (lambda: prepared(seekloader.DataLoader(NOISY, 4, shuffle=True)), {}),
    "ours, pairs share a replica": (
        lambda: seekloader.DataLoader(
            ROWS, 4, shuffle=True, topology=seekloader.Topology(dist.get_rank() // 2, 2)
        ),
        {"ranks": 4},
    ),
    "ours, one stream": (
        lambda: seekloader.DataLoader(Stream(101, by_rank=False), 4, shard=True), {"key": by_id},
    ),
    "ours, a stream each": (
        lambda: seekloader.DataLoader(Stream(101), 4, shard=False, num_workers=2), {"key": by_id},
    ),
    "ours, a datasets stream": (
        lambda: split(shuffled_stream(), 4), {"key": by_id},
    ),
    "ours, under fabric": (lambda: under_fabric(seekloader.DataLoader(NOISY, 4, True)), {}),
    "our sampler": (lambda: data.DataLoader(ODD, 4, sampler=seekloader.RandomSampler(ODD)), {}),
    "torch, alone": (lambda: data.DataLoader(ROWS, 4, shuffle=True), {"ranks": 1}),
    "torch, padded": (lambda: distributed(ODD), {"ranks": 3}),
    "torch, drop_last": (lambda: distributed(Rows(111), drop_batch=True, drop_last=True), {}),
    "torch, weighted": (
        lambda: data.DataLoader(ROWS, 4, sampler=data.WeightedRandomSampler(WEIGHTS, 48)),
        {},
    ),
    "torch, own draws": (lambda: data.DataLoader(ROWS, 4, sampler=Bootstrap()), {}),
    "torch, own shuffle": (lambda: data.DataLoader(ROWS, 4, sampler=Shuffler(int)), {}),
    "torch, countdown": (lambda: data.DataLoader(ROWS, 4, sampler=mine(range(95, -1, -1))), {}),
    "torch, a Subset each": (lambda: data.DataLoader(data.Subset(ROWS, mine(range(96))), 4), {}),
    "torch, a list each": (lambda: data.DataLoader(mine([(n, -n) for n in range(96)]), 4), {}),
    "torch, rows name their rank": (lambda: distributed(Stamped(96)), {}),
    "torch, batches as indices": (
        lambda: data.DataLoader(
            torch.arange(96), None,
            sampler=data.BatchSampler(data.DistributedSampler(ROWS), 5, False)
        ),
        {},
    ),
    "torch, stream": (lambda: data.DataLoader(Stream(), 4, num_workers=2), {"key": by_id}),
    "torch, key of a batch": (
        lambda: data.DataLoader(Stream(), 4),
        {"key": lambda batch: batch["id"].tolist()},
    ),
    "a wrapper": (
        lambda: Wrapper(distributed(ROWS, shuffle=False)),
        {"key": lambda batch: batch["x"]},
    ),
    "torchdata, alone": (lambda: StatefulDataLoader(ROWS, 4, shuffle=True), {"ranks": 1}),
    "torchdata, same ranks": (
        lambda: StatefulDataLoader(ODD, 4, sampler=data.DistributedSampler(ODD)),
        SAME,
    ),
    "accelerate": (lambda: prepared(data.DataLoader(ODD, 8, shuffle=True)), {}),
    "accelerate, dispatched": (
        lambda: prepared(data.DataLoader(Stream(101, by_rank=False), 4)),
        {"key": by_id},
    ),
    "fabric": (lambda: under_fabric(data.DataLoader(ODD, 4, shuffle=True)), {}),
}  # fmt: skip


@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    make, options = SOUND[name]
    report = check_loader(make, **options)
    assert report.ok, report
    assert "OK" in str(report)
    if name.startswith("ours"):
        assert not any("no state_dict" in note for note in report.notes)
        assert "stream" in name or not any("refuses" in note for note in report.notes)


BROKEN = {
    "not sharded": (
        lambda: data.DataLoader(ROWS, 4, shuffle=True), {},
        {"duplicated": {"rows": 96, "repeats": 96, "on_several_ranks": 96}}, "Nothing splits",
    ),
    "not sharded, one batch": (
        lambda: data.DataLoader(Rows(8), 8), {}, {"duplicated": {"rows": 8}}, "Nothing splits",
    ),
    "not sharded, cut short": (
        lambda: data.DataLoader(Rows(10**6), 4), {"max_steps": 5},
        {"duplicated": {"rows": 20}}, "Nothing splits",
    ),
    "a seed for each rank": (
        lambda: distributed(ROWS, seed=dist.get_rank()), {},
        {"duplicated": {}, "missing": {}}, "overlap",
    ),
    "a dataset shuffled by each rank": (
        lambda: distributed(random.sample(range(96), 96)), {},
        {"duplicated": {}, "missing": {}}, "overlap",
    ),
    "the same draws": (
        lambda: data.DataLoader(
            ROWS, 4, sampler=data.WeightedRandomSampler(WEIGHTS, 48, generator=seeded())
        ), {},
        {"duplicated": {"repeats": 48}}, "share a seed",
    ),
    "a stream in each worker": (
        lambda: data.DataLoader(Stream(by_worker=False), 4, num_workers=2), {"key": by_id},
        {"duplicated": {"rows": 96, "on_several_ranks": 0}}, "2 workers",
    ),
    "sharded twice": (
        lambda: prepared(distributed(ROWS)), {}, {"missing": {"lost": 48}}, "Sharded twice",
    ),
    "a Subset, sharded again": (
        lambda: distributed(data.Subset(ROWS, mine(range(96)))), {},
        {"missing": {"lost": 48, "rows": 96}}, "Sharded twice",
    ),
    "too many replicas": (
        lambda: distributed(ROWS, drop_batch=True, num_replicas=3), {},
        {"missing": {"lost": 32}}, "for 3 ranks",
    ),
    "a short sampler": (
        lambda: data.DataLoader(ROWS, 4, sampler=Shuffler(int, 80)), {},
        {"missing": {"lost": 16}}, "on one rank too",
    ),
    "uneven batches": (
        lambda: prepared(data.DataLoader(Rows(100), 4), even_batches=False), {},
        {"uneven-steps": {"fewest": 12, "most": 13}}, "wait for ever",
    ),
    "a fixed seed": (
        lambda: data.DataLoader(ROWS, 4, sampler=Shuffler(lambda epoch: 0)), {},
        {"same-order": {"samples": 96}}, "does not follow",
    ),
    "no set_epoch": (
        lambda: distributed(ROWS), {"set_epoch": False}, {"same-order": {}}, "told no epoch",
    ),
    "other ranks": (
        lambda: StatefulDataLoader(ROWS, 4, sampler=data.DistributedSampler(ROWS)), {},
        {"resume": {"ranks": 3, "lost": 24, "repeated": 0}}, "other ranks",
    ),
    "other ranks, cut short": (
        lambda: stateful(Rows(960)), {"max_steps": 8}, {"resume": {"ranks": 3}}, "other ranks",
    ),
    "an order outside the state": (
        lambda: StatefulDataLoader(ROWS, 4, sampler=data.RandomSampler(ROWS)), {"ranks": 1},
        {"resume": {"ranks": 1}}, "drawn anew",
    ),
    "a state that runs ahead": (
        lambda: data.DataLoader(ROWS, 4, sampler=Counted(), num_workers=1),
        SAME, {"resume": {"lost": 16}}, "prefetched",
    ),
    "a shuffle buffer outside the state": (
        lambda: StatefulDataLoader(shuffled_stream(), 4), {"ranks": 1, "key": by_id},
        {"resume": {}}, "state",
    ),
    "noise": (
        lambda: StatefulDataLoader(NOISY, 4, sampler=data.DistributedSampler(NOISY)), SAME,
        {"augmentation": {"batches": 8, "compared": 8}}, "random generator",
    ),
    "ours, told not to seed": (
        lambda: split(NOISY, 4, rng=None), SAME,
        {"augmentation": {}}, "random generator",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_loader_is_found(name):
    make, options, expected, cause = BROKEN[name]
    report = check_loader(make, **options)
    assert [finding.kind for finding in report.findings] == list(expected), report
    for finding in report.findings:
        assert finding.counts.items() >= expected[finding.kind].items(), report
        assert finding.examples
        assert finding.fix
    assert cause in report.findings[0].cause, report
    assert not report
    assert json.loads(json.dumps(report.to_dict()))["ok"] is False


def test_the_map_shows_each_row():
    def make():
        return data.DataLoader(Rows(12), 2, sampler=[[0, 1, 2, 3], [2, 3, 4, 5]][dist.get_rank()])

    report = check_loader(make)
    assert report.map == "..++..xxxxxx"
    assert [finding.examples for finding in report.findings] == [[2, 3], [6, 7, 8, 9, 10]]
    assert report.map in str(report)


def test_what_rests_on_the_loop_is_noted():
    notes = " ".join(check_loader(lambda: distributed(ROWS)).notes)
    assert "only because the check called set_epoch" in notes
    assert "no state_dict" in notes


class Picky(seekloader.DataLoader):
    ranks = 2

    def load_state_dict(self, state):
        if dist.get_world_size() != self.ranks and dist.get_rank() == 1:
            raise ValueError("not on these ranks")
        super().load_state_dict(state)


def test_a_loud_refusal_is_a_fault_only_on_the_same_ranks():
    report = check_loader(lambda: Picky(ROWS, 4, shard=True), max_steps=4)
    assert report.ok
    assert any("refuses to resume on 3 ranks" in note for note in report.notes)
    report = check_loader(lambda: Picky(ROWS, 4, shard=True), ranks=3, resume_ranks=3, max_steps=4)
    assert "not on these ranks" in report.findings[0].summary


def test_a_torchdata_sampler_that_loses_the_next_epoch():
    report = check_loader(lambda: stateful(ROWS), resume_ranks=2)
    assert "cut after the epoch, the next epoch is empty" in report.findings[0].summary
    assert report.findings[0].counts == {"ranks": 2, "repeated": 0, "lost": 96, "cuts": 1}
