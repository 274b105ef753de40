"""`check` on data that never ends, and on streams that cannot be replayed."""

import itertools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import seekloader
from seekloader import check_loader
from seekloader.tools.audit.baseline import lap_of
from tests.support.data import Noisy

SIZE = 24


def laps(order_of):
    return itertools.chain.from_iterable(map(order_of, itertools.count()))


def shuffled(seed):
    return random.Random(seed).sample(range(SIZE), SIZE)


def mine(rows):
    return itertools.islice(rows, dist.get_rank(), None, dist.get_world_size())


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ({"id": row, "noise": torch.rand(())} for row in self.rows())


class Forever(data.Sampler):
    def __iter__(self):
        return laps(shuffled)


def check(make, **options):
    return check_loader(make, key=lambda sample: sample["id"], **{"max_steps": 20, **options})


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    "run",
    [
        lambda: check(
            lambda: seekloader.DataLoader(
                Stream(lambda: laps(lambda _: range(SIZE))), 4, shard=True
            )
        ),
        lambda: check(lambda: data.DataLoader(Stream(lambda: mine(laps(shuffled))), 4)),
        lambda: check_loader(
            lambda: seekloader.DataLoader(Noisy(SIZE), 4, sampler=Forever(), shard=True),
            max_steps=20,
        ),
    ],
    ids=["ours", "torch", "a sampler"],
)
def test_an_endless_repeat_is_sound(run):
    report = run()
    assert report.ok, report
    assert f"goes through its {SIZE} rows again and again" in " ".join(report.notes)
    assert "replacement" not in str(report)


@pytest.mark.parametrize(
    ("rows", "expected", "words"),
    [
        (lambda: laps(shuffled), ["duplicated"], "Nothing splits"),
        (lambda: mine(mine(laps(lambda _: range(SIZE)))), ["missing"], "split twice"),
        (lambda: mine(itertools.cycle(shuffled(0))), ["same-order"], "shuffles once"),
    ],
    ids=["not split", "split twice", "shuffled once"],
)
def test_an_endless_repeat_is_judged_by_its_laps(rows, expected, words):
    report = check(lambda: data.DataLoader(Stream(rows), 2), max_steps=30)
    assert kinds(report) == expected, report
    assert words in report.findings[0].cause


def test_a_sampler_that_gives_its_first_batch_for_ever():
    class Restarting(data.Sampler):
        """Torch's BatchSampler calls `iter` on it for each batch."""

        def __iter__(self):
            self.rows = iter(range(SIZE))
            return self

        def __next__(self):
            return next(self.rows)

    report = check_loader(
        lambda: data.DataLoader(Noisy(SIZE), 4, sampler=Restarting()), ranks=1, max_steps=20
    )
    assert kinds(report) == ["missing"], report
    assert report.findings[0].counts == {"lost": SIZE - 4, "rows": SIZE}


def test_draws_with_replacement_are_never_taken_for_laps():
    rng = random.Random(0)
    for size in range(4, 60):
        for length in (size + 8, 2 * size + 8, 5 * size):
            assert lap_of(rng.choices(range(size), k=length)) is None
            rows = laps(lambda _, size=size: rng.sample(range(size), size))
            assert lap_of(list(itertools.islice(rows, length))) == size


def test_a_stream_that_cannot_be_replayed():
    def stream():
        return Stream(lambda: shuffled(None))

    report = check(lambda: seekloader.DataLoader(stream(), 4), ranks=1)
    assert kinds(report) == ["resume"], report
    assert "cannot be replayed" in report.findings[0].cause
    assert "remove" not in report.findings[0].fix
    report = check(lambda: data.DataLoader(stream(), 4), ranks=1)
    assert "cannot be replayed" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("rows", "arguments", "words"),
    [
        (lambda: range(SIZE), {}, "shard=True"),
        (lambda: range(SIZE), {"shard": True, "num_workers": 2}, "get_worker_info"),
        (lambda: mine(range(SIZE + 1)), {"shard": False}, 'tail="pad"'),
    ],
    ids=["undecided", "ignores its workers", "unequal"],
)
def test_a_stream_that_the_loader_refuses(rows, arguments, words):
    report = check(lambda: seekloader.DataLoader(Stream(rows), 4, **arguments))
    assert kinds(report) == ["refused"], report
    assert words in report.findings[0].fix, report


def test_the_loaders_warnings_are_in_the_report_whatever_the_callers_filters():
    def make():
        saved, loader = (seekloader.DataLoader(Noisy(SIZE), 4, True, seed=n) for n in (1, 2))
        loader.load_state_dict(saved.state_dict())
        return loader

    with warnings.catch_warnings():
        warnings.simplefilter("error", seekloader.DataWarning)
        report = check_loader(make, ranks=1)
    (warning,) = report.warnings
    assert "warning: The state was saved with seed 1" in str(report)
    assert str(report).endswith("but the loader warned.")
    assert report.to_dict()["warnings"] == [warning]
