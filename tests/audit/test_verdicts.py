"""Faults that our own loader is given, and advice that its users can follow."""

import os
import random
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader, DataWarning, check_loader, describe
from tests.support.data import Noisy, Rows, take
from tests.support.ranks import run_ranks


class Files(data.Dataset):
    def __init__(self, seed):
        self.files = [f"{number}.png" for number in random.Random(seed).sample(range(24), 24)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.files[index]


class Unseeded(data.Sampler):
    def __iter__(self):
        return iter(random.Random().sample(range(24), 24))


class Twice(data.Sampler):
    """Each row twice running, from a generator of its own."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __iter__(self):
        return iter(torch.randperm(24, generator=self.generator).repeat_interleave(2).tolist())


def mine():
    return range(dist.get_rank(), 24, dist.get_world_size())


ALONE = {"ranks": 1}
FAULTS = {
    "a sampler that splits too": (
        lambda: DataLoader(Rows(24), 2, sampler=list(mine())), {}, ["missing"], "shard=False",
    ),
    "a seed for each rank": (
        lambda: DataLoader(Rows(24), 4, True, seed=dist.get_rank()), {},
        ["duplicated", "missing"], 'seed="torch"',
    ),
    "not split": (lambda: DataLoader(Rows(24), 4, shard=False), {}, ["duplicated"], "shard=True"),
    "an exact tail": (
        lambda: DataLoader(Rows(9), 4, tail="exact"), {}, ["uneven-steps"], "Leave tail",
    ),
    "files in another order at a resume": (
        lambda: DataLoader(Files(os.getpid()), 4), ALONE, ["resume"], "sort a list of files",
    ),
    "a sampler that cannot be replayed": (
        lambda: DataLoader(Rows(24), 4, sampler=Unseeded()), ALONE, ["resume"], "a fixed seed",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_the_fix_is_one_for_our_loader(name):
    make, options, kinds, words = FAULTS[name]
    report = check_loader(make, **{"resume_ranks": options.get("ranks", 2), **options})
    assert [finding.kind for finding in report.findings] == kinds, report
    assert words in report.findings[0].fix
    for finding in report.findings:
        assert not re.search(r"seekloader\.DataLoader|remove it", finding.fix), report


def test_what_a_sound_loader_may_do_is_no_finding_and_no_warning():
    def make():
        loader = DataLoader(Noisy(30), 4, shuffle=True, seed="torch", auto_commit=False)
        loader.exclude([3, 7, 8])
        return loader

    report = check_loader(make)
    assert report.ok and not report.warnings and "refuses" not in str(report), report


def test_the_checks_own_seeds_and_loaders_cause_no_warning():
    rows = Noisy(24)
    report = check_loader(lambda: DataLoader(rows, 4, shuffle=True), ranks=1, set_epoch=False)
    assert report.ok and not report.warnings, report


def test_rows_that_stand_twice_are_not_duplicated_but_their_split_is_warned_of():
    report = check_loader(lambda: DataLoader(Rows(24), 4, sampler=Twice()), resume_ranks=2)
    assert report.ok, report
    (warning,) = report.warnings
    assert 'split="block"' in warning
    assert str(report).endswith("but the loader warned.")


def _with_a_subset_each(rank):
    loader = DataLoader(data.Subset(Rows(24), mine()), 4)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", DataWarning)
        take(loader)
    return describe(loader).rows, describe(loader).problems, [str(w.message) for w in told]


def test_describe_shows_that_ranks_hold_other_rows():
    (rows, *_), (other_rows, problems, told) = run_ranks(2, _with_a_subset_each)
    assert rows != other_rows
    assert problems == told and "shard=False" in problems[0]
