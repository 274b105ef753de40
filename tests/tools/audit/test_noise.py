"""Noise that workers repeat or a resume changes: what `check` measures and `describe` reads."""

import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader
from seekloader import check_loader, describe
from tests.support.data import Noisy, Rows

ALONE = {"ranks": 1}
MODULE_RNG = random.Random(3)


class Owner(Rows):
    """Draws as many numbers as the row is large, from a generator of its own and a global one."""

    def __init__(self, size=16):
        super().__init__(size)
        self.transforms = [{"rng": np.random.default_rng(7)}]

    def __getitem__(self, index):
        return index, self.transforms[0]["rng"].random(index + 1).sum() + torch.rand(()).item()


class Saving(Owner):
    def state_dict(self):
        return self.transforms[0]["rng"].bit_generator.state

    def load_state_dict(self, state):
        self.transforms[0]["rng"].bit_generator.state = state


class Counting(Owner):
    """It has a state, but its generator is not in it."""

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        pass


class Innocent(Rows):
    """One generator is idle, one is seeded by the row, and the values count the reads."""

    def __init__(self, size=16):
        super().__init__(size)
        self.idle, self.by_row, self.reads = random.Random(0), random.Random(0), 0

    def __getitem__(self, index):
        self.by_row.seed(index)
        self.reads += 1
        return index, self.by_row.random(), self.reads


class Stream(data.IterableDataset):
    """Each worker has its own rows. Its generator adds noise to them, or only shuffles them."""

    def __init__(self, noisy):
        self.noisy, self.rng = noisy, random.Random(0)

    def __iter__(self):
        worker = data.get_worker_info()
        rows = list(range(48))[worker.id :: worker.num_workers]
        while rows:
            row = rows.pop(0 if self.noisy else self.rng.randrange(len(rows)))
            yield row, self.rng.random() if self.noisy else torch.rand(()).item()


def masking(samples):
    return torch.tensor(samples) * MODULE_RNG.random()


def reseed(dataset, seed):
    dataset.transforms[0]["rng"] = np.random.default_rng(seed)


def reseed_worker(_):
    worker = data.get_worker_info()
    reseed(worker.dataset, worker.seed)


def first(sample):
    return sample[0]


def theirs(dataset, **arguments):
    return data.DataLoader(dataset, 4, **{"num_workers": 2, **arguments})


@pytest.mark.parametrize(
    ("make", "options", "counts", "words"),
    [
        (lambda: theirs(Owner()), ALONE, (2, 2), "dataset.transforms[0][rng]"),
        (lambda: theirs(Owner(), persistent_workers=True), ALONE, (2, 1), "worker_init_fn"),
        (lambda: theirs(Rows(16), collate_fn=masking, num_workers=1), ALONE, (0, 2), "MODULE_RNG"),
        (lambda: theirs(Noisy(16), worker_init_fn=np.random.seed), ALONE, (0, 2), "NumPy's global"),
        (lambda: theirs(Stream(noisy=True)), {**ALONE, "key": first}, (2, 2), "dataset.rng"),
    ],
    ids=["copied", "persistent", "collate_fn", "seeded by the worker's id", "stream"],
)
def test_repeated_noise_is_found(make, options, counts, words):
    report = check_loader(make, **options)
    (finding,) = report.findings
    assert finding.kind == "same-noise"
    assert (finding.counts["workers"], finding.counts["epochs"]) == counts, report
    assert words in finding.cause + finding.fix


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: theirs(Owner(), worker_init_fn=reseed_worker), ALONE),
        (lambda: theirs(Owner(), num_workers=1, persistent_workers=True), ALONE),
        (lambda: theirs(Innocent()), ALONE),
        (lambda: theirs(Noisy(16)), {**ALONE, "set_epoch": False}),
        (lambda: theirs(Stream(noisy=False)), {**ALONE, "key": first}),
    ],
    ids=["seeded for each worker", "one worker", "innocent", "global", "a stream's order"],
)
def test_other_noise_is_not(make, options):
    report = check_loader(make, **options)
    assert "same-noise" not in str(report), report


def test_ranks_that_share_noise_are_noted():
    rows = Owner()
    report = check_loader(lambda: data.DataLoader(rows, 4, sampler=data.DistributedSampler(rows)))
    assert report.ok
    assert any("ranks draw the same noise" in note for note in report.notes), report


@pytest.mark.parametrize("ranks", [1, 2])
def test_our_loader_seeds_the_generators_that_a_dataset_owns(ranks):
    def make():
        return seekloader.DataLoader(Owner(), 2, num_workers=2, shard=True)

    report = check_loader(make, ranks=ranks, resume_ranks=ranks)
    assert report.ok and not report.warnings and "noise" not in str(report), report


def test_the_fix_for_noise_that_our_loader_does_not_seed():
    report = check_loader(
        lambda: seekloader.DataLoader(Owner(), 2, num_workers=2, rng=None), **ALONE
    )
    assert [finding.kind for finding in report.findings] == ["same-noise", "augmentation"]
    assert all("Leave rng=None out" in finding.fix for finding in report.findings)

    def check(seed_fn=None):
        def make():
            return seekloader.DataLoader(Stream(noisy=True), 4, num_workers=2, seed_fn=seed_fn)

        return check_loader(make, key=first, **ALONE)

    (finding,) = check().findings
    assert finding.kind == "same-noise" and "dataset.rng" in finding.cause
    assert "seed_fn" in finding.fix and "seekloader.DataLoader" not in finding.fix
    report = check(lambda stream, seed: stream.rng.seed(seed))
    assert report.ok and not report.warnings, report


def heads(loader):
    return [problem.partition(":")[0] for problem in describe(loader).problems]


def test_describe_names_what_a_resume_would_not_repeat():
    ours, own = seekloader.DataLoader, ["own generator"]
    table = datasets.Dataset.from_dict({"id": range(4)})
    for loader, expected in [
        (ours(Owner()), []),
        (ours(data.Subset(Owner(), [1, 2]), num_workers=2), []),
        (ours(Counting()), []),
        (ours(Rows(4), collate_fn=masking), []),
        (ours(seekloader.ShardedStream([1], range, transform=Owner().__getitem__)), []),
        (ours(seekloader.ShardedStream(["ab"], random.Random(0).choices)), own),
        (ours(Saving(), num_workers=2), []),
        (StatefulDataLoader(Counting()), own),
        (StatefulDataLoader(Saving(), num_workers=2), own),
        (ours(Noisy(4), rng=None), ["noise not seeded"]),
        (StatefulDataLoader(Owner()), own),
        (data.DataLoader(Owner(), num_workers=2), own),
        (ours(Owner(), seed_fn=reseed, num_workers=2), []),
        (ours(Saving()), []),
        (ours(table.shuffle(seed=0)), []),
        (ours(table.to_iterable_dataset(2)), []),
        (ours(table.with_transform(masking)), []),
        (ours(Noisy(4), num_workers=2), []),
        (ours(torch.arange(4), rng=None), []),
        (ours(Rows(4), shuffle=True, generator=torch.Generator()), []),
    ]:
        assert heads(loader) == expected, describe(loader)
        assert ("problems    none" in str(describe(loader))) == (not expected)
    assert "worker_init_fn" in describe(theirs(Owner())).problems[0]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: seekloader.DataLoader(Rows(4), in_order=False), "in_order=False"),
        (lambda: data.DataLoader(Rows(4)), "cannot keep its place"),
        (lambda: StatefulDataLoader(Noisy(4)), "global generators"),
        (lambda: seekloader.DataLoader(Stream(True)), "seeds dataset.rng alike"),
    ],
)
def test_describe_states_the_limit_of_a_guarantee(make, words):
    found = describe(make())
    assert words in found.limit and words in str(found)
    assert "problems" not in str(found)


def test_describe_leaves_a_generator_where_it_was():
    looked_at, other = Saving(), Saving()
    describe(StatefulDataLoader(looked_at))
    draws = [rows.transforms[0]["rng"].random() for rows in (looked_at, other)]
    assert draws[0] == draws[1]
