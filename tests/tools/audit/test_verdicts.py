"""Faults that our own loader is given, and advice that its users can follow."""

import os
import random
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader, check_loader, describe
from tests.support.data import Noisy, Rows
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
        lambda: DataLoader(Rows(24), 2, sampler=list(mine()), shard=True), {}, ["refused"],
        "shard=False",
    ),
    "a sampler that splits too, unchecked": (
        lambda: DataLoader(Rows(24), 2, sampler=list(mine()), shard=True, checks=False), {},
        ["missing"], "shard=False",
    ),
    "a seed for each rank": (
        lambda: DataLoader(Rows(24), 4, True, shard=True, seed=dist.get_rank()), {},
        ["refused"], "seed",
    ),
    "a seed for each rank, unchecked": (
        lambda: DataLoader(Rows(24), 4, True, shard=True, seed=dist.get_rank(), checks=False), {},
        ["duplicated", "missing"], "the same one on all ranks",
    ),
    "files in another order on each rank": (
        lambda: DataLoader(Files(dist.get_rank()), 4, shard=True), {}, ["refused"],
        "sort a list of files",
    ),
    "an undecided shuffle": (lambda: DataLoader(Rows(24), 4, True), {}, ["refused"], "shard=True"),
    "undecided, in plain order": (
        lambda: DataLoader(Rows(24), 4), {}, ["duplicated"], "shard=True",
    ),
    "undecided, with rows of its own": (
        lambda: DataLoader(data.Subset(Rows(24), mine()), 4), {}, ["resume"], "shard=False",
    ),
    "undecided, resumed on two ranks": (
        lambda: DataLoader(Rows(24), 4), {**ALONE, "resume_ranks": 2}, ["resume"], "shard=True",
    ),
    "not split": (lambda: DataLoader(Rows(24), 4, shard=False), {}, ["duplicated"], "shard=True"),
    "an exact tail": (
        lambda: DataLoader(Rows(9), 4, shard=True, tail="exact"), {}, ["uneven-steps"],
        "Leave tail",
    ),
    "files in another order at a resume": (
        lambda: DataLoader(Files(os.getpid()), 4), ALONE, ["resume"], "sort a list of files",
    ),
    "a sampler that cannot be replayed": (
        lambda: DataLoader(Rows(24), 4, sampler=Unseeded()), ALONE, ["resume"], "only on set_epoch",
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
        loader = DataLoader(Noisy(30), 4, shuffle=True, shard=True, auto_commit=False)
        loader.exclude([3, 7, 8])
        return loader

    for report in (check_loader(make), check_loader(make, ranks=1, max_steps=4)):
        assert report.ok and not report.warnings and "refuses" not in str(report), report


def test_ranks_that_each_shuffle_their_own_rows_with_their_own_seed_resume():
    report = check_loader(lambda: DataLoader(data.Subset(Noisy(24), mine()), 4, True, shard=False))
    assert report.ok and not report.warnings, report


def test_the_checks_own_seeds_and_loaders_cause_no_warning():
    rows = Noisy(24)
    report = check_loader(lambda: DataLoader(rows, 4, shuffle=True), ranks=1, set_epoch=False)
    assert report.ok and not report.warnings, report


def test_rows_that_stand_twice_are_not_duplicated():
    report = check_loader(
        lambda: DataLoader(Rows(24), 4, sampler=Twice(), shard=True), resume_ranks=2
    )
    assert report.ok and not report.warnings, report


def test_a_drawn_seed_is_the_same_in_every_run_whichever_rank_is_quicker(tmp_path):
    class Late(DataLoader):
        def __iter__(self):
            time.sleep(0.1 * (dist.get_rank() == 0))
            (tmp_path / str(self.seed)).touch()
            return super().__iter__()

    report = check_loader(lambda: Late(Noisy(24), 4, True, shard=True), key=lambda rows: rows[:, 0])
    assert report.ok, report
    check_loader(lambda: Late(Noisy(24), 4, True), ranks=1, key=lambda rows: rows[:, 0])
    assert len(list(tmp_path.iterdir())) == 1


def test_a_loader_that_would_wait_for_other_ranks_is_refused_and_no_hang():
    report = check_loader(lambda: DataLoader(Rows(64), 4, shard=dist.get_rank() == 0), timeout=5)
    (finding,) = report.findings
    assert finding.kind == "refused" and "waiting for the other ranks" in finding.cause
    assert "shard=False" in finding.fix


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_of_the_dataset_is_no_refusal(workers):
    class Broken(Rows):
        def __getitem__(self, index):
            raise ValueError("a bad row")

    with pytest.raises(RuntimeError, match="reading epoch 0: ValueError: a bad row"):
        check_loader(lambda: DataLoader(Broken(4), num_workers=workers), ranks=1)


def _with_a_subset_each(rank):
    return describe(DataLoader(data.Subset(Rows(24), mine()), 4, shard=True)).rows


def test_describe_shows_that_ranks_hold_other_rows():
    rows, other_rows = run_ranks(2, _with_a_subset_each)
    assert rows != other_rows
