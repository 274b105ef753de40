"""Random scripts run on torch's loader and ours. What differs is listed, and nothing warns."""

import random
import warnings
from itertools import combinations, islice
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils import data

import seekloader

SIZE, BATCH = 24, 4

LISTED = {
    "order": "another order",
    "epochs": "each pass is [the next epoch]",
    "retried": "reads it again",
    "overlap": "Two passes at once",
}
"""Every difference that a script may meet, with its words on docs/differences.md."""


def shuffled(seed):
    return random.Random(seed).sample(range(SIZE), SIZE)


class Table(data.Dataset):
    """A row is its index and the epoch that the dataset was told. Row `bad` fails, once."""

    def __init__(self):
        self._told, self.bad = 0, torch.tensor(-1).share_memory_()

    def set_epoch(self, epoch):
        self._told = epoch

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        if index == self.bad:
            self.bad.fill_(-1)
            raise OSError("unreadable")
        return int(index), self._told


class Forwarding(data.Dataset):
    def __init__(self):
        self.inner = Table()

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.inner[index]


class ByEpoch(data.Sampler):
    def __init__(self):
        self._told = 0

    def set_epoch(self, epoch):
        self._told = epoch

    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(shuffled(self._told))


class Drawing(data.Sampler):
    def __init__(self, source=random):
        self.draw = source.sample

    def __len__(self):
        return SIZE

    def __iter__(self):
        yield from self.draw(range(SIZE), SIZE)


class Stream(Table, data.IterableDataset):
    def order(self):
        return range(SIZE)

    def __iter__(self):
        return (self[index] for index in self.order())


class StreamByEpoch(Stream):
    def order(self):
        return shuffled(self._told)


class DrawingStream(Stream):
    def order(self):
        return random.sample(range(SIZE), SIZE)


class Kind(NamedTuple):
    dataset: type
    order: str
    """It is "fixed", "drawn", or follows the epoch of the "sampler" or of the "dataset"."""
    sampler: object = lambda dataset: None
    shuffle: bool = False
    batches: bool = False


KINDS = {
    "sequential": Kind(Table, "fixed"),
    "forwarding": Kind(Forwarding, "fixed"),
    "shuffle": Kind(Table, "drawn", shuffle=True),
    "subset": Kind(Table, "drawn", lambda _: data.SubsetRandomSampler(range(SIZE))),
    "distributed": Kind(Table, "sampler", lambda rows: data.DistributedSampler(rows, 1, 0)),
    "by epoch": Kind(Table, "sampler", lambda _: ByEpoch()),
    "batch sampler": Kind(Table, "sampler", lambda _: ByEpoch(), batches=True),
    "drawing": Kind(Table, "drawn", lambda _: Drawing()),
    "own generator": Kind(Table, "drawn", lambda _: Drawing(random.Random(3))),
    "stream": Kind(Stream, "fixed"),
    "stream by epoch": Kind(StreamByEpoch, "dataset"),
    "drawing stream": Kind(DrawingStream, "drawn"),
}


class Pass(NamedTuple):
    act: str
    rows: list
    epochs: set
    """Those that the dataset had been told."""
    loader: int
    named: frozenset
    """Whose `set_epoch` was called since the pass before."""
    steered: bool
    """Whether this loader or its sampler has ever been given an epoch."""
    owned: bool
    """Whether the script has ever given the dataset one. From then on the loader gives it none."""


class Script:
    """Does to one kind of loader what people do."""

    def __init__(self, loader_class, kind, workers):
        self.loader_class, self.kind, self.workers = loader_class, kind, workers
        self.dataset = kind.dataset()
        self.sampler = kind.sampler(self.dataset)
        self.passes, self.named, self.built, self.steered = [], set(), 0, False
        self.loader, self.owned = None, False

    def do(self, act, number):
        if act == "rebuild":
            self.loader, self.steered = None, "sampler" in self.named
            self.named = set() if "loader" in self.named else self.named
        elif act in ("loader", "sampler", "dataset"):
            self.name_epoch(act, number)
        else:
            rows = [row for batch in self.batches(act, number) for row in batch]
            found = [index for index, _ in rows], {epoch for _, epoch in rows}
            named = frozenset(self.named)
            self.passes.append(Pass(act, *found, self.built, named, self.steered, self.owned))
            self.named = set()

    def build(self):
        if self.loader is None:
            arguments = {"batch_size": BATCH, "sampler": self.sampler, "shuffle": self.kind.shuffle}
            if self.kind.batches:
                arguments = {"batch_sampler": data.BatchSampler(self.sampler, BATCH, False)}
            self.built += 1
            self.loader = self.loader_class(
                self.dataset, collate_fn=list, num_workers=self.workers, **arguments
            )
        return self.loader

    def name_epoch(self, whose, epoch):
        parts = {"sampler": self.sampler, "dataset": self.dataset}
        if whose != "loader":
            targets = [parts[whose]]
        elif hasattr(self.build(), "set_epoch"):
            targets = [self.loader]
        else:  # Torch's loader has no such method, so this does what Accelerate's does.
            targets = parts.values()
        targets = [target for target in targets if hasattr(target, "set_epoch")]
        for target in targets:
            target.set_epoch(epoch)
        if targets:
            self.named.add(whose)
            self.steered |= whose != "dataset"
            self.owned |= whose == "dataset"

    def batches(self, act, number):
        if act != "error":
            steps = {"pass": None, "peek": 1, "break": 2 + number % 4}[act]
            return list(islice(self.build(), steps))
        self.dataset.bad.fill_(number)
        batches, found = iter(self.build()), []
        while True:
            try:
                found.append(next(batches))
            except OSError:
                continue
            except StopIteration:
                return found


def run(loader_class, kind, acts, workers=0):
    random.seed(0)
    torch.manual_seed(0)
    script = Script(loader_class, kind, workers)
    with warnings.catch_warnings(action="error", category=seekloader.DataWarning):
        for act in acts:
            script.do(*act)
    return script.passes


def random_acts(seed):
    choose = random.Random(seed)
    acts = ["pass"] * 3 + ["peek", "break", "error", "rebuild", "loader", "sampler", "dataset"]
    return [(choose.choice(acts), choose.randrange(6)) for _ in range(choose.randint(3, 10))]


def differences(kind, theirs, ours):
    """The keys of `LISTED` that explain one pass. It fails on anything else."""
    found = set()
    assert len(ours.rows) == len(set(ours.rows))
    # A stream ends at its bad row, wherever its order has put that.
    if ours.act != "error" or kind.order == "fixed" or not issubclass(kind.dataset, Stream):
        assert len(ours.rows) == len(theirs.rows)
    assert len(ours.epochs) == bool(ours.rows)
    if not ours.rows:
        return found
    if theirs.epochs and ours.epochs != theirs.epochs:
        # An epoch that is named on the loader or the sampler goes to the dataset too.
        assert "dataset" not in ours.named or len(ours.named) > 1
        assert ours.named != {"loader"} or ours.owned
        found.add("epochs")
    if ours.act == "error" and len(theirs.rows) < len(ours.rows) == SIZE:
        assert issubclass(kind.dataset, Stream)
        found.add("retried")
    elif ours.rows != theirs.rows:
        assert kind.order != "fixed"
        if kind.order == "drawn":
            found.add("order")
        elif kind.order == "dataset":
            assert ours.rows == shuffled(*ours.epochs)[: len(ours.rows)]
            assert "epochs" in found or not theirs.rows  # Torch's met the bad row at once.
        else:
            assert not ours.named & {"loader", "sampler"}
            found.add("epochs")
    return found


def repeats(theirs, ours):
    """The pairs of passes that go alike under our loader alone, with no epoch named."""
    return [
        (one, other)
        for (one, same), (other, different) in combinations(zip(ours, theirs, strict=True), 2)
        if min(len(each.rows) for each in (one, other, same, different)) >= 2 * BATCH
        and one.rows[: 2 * BATCH] == other.rows[: 2 * BATCH]
        and same.rows[: 2 * BATCH] != different.rows[: 2 * BATCH]
    ]


def compare(kind, acts, workers=0):
    theirs = run(data.DataLoader, kind, acts, workers)
    try:
        ours = run(seekloader.DataLoader, kind, acts, workers)
    except ValueError as error:
        assert "held an epoch of its own" in str(error) and "dataset" in dict(acts)
        return set()
    found = set().union(*(differences(kind, *pair) for pair in zip(theirs, ours, strict=True)))
    for one, other in repeats(theirs, ours) if kind.order == "drawn" else ():
        assert one.steered or other.steered, "an order was repeated"
    return found


def check(kind, seeds, workers=0):
    found = set()
    for seed in seeds:
        acts = random_acts(seed)
        try:
            found |= compare(kind, acts, workers)
        except Exception as error:
            error.add_note(f"seed {seed}: {acts}")
            raise
    return found


@pytest.mark.parametrize("name", KINDS)
def test_random_scripts_differ_from_torch_only_as_listed(name):
    found = check(KINDS[name], range(100))
    assert {"epochs"} <= found <= set(LISTED) - {"retried"}
    assert ("order" in found) == (KINDS[name].order == "drawn")


@pytest.mark.parametrize("name", ["shuffle", "by epoch", "stream by epoch", "drawing stream"])
def test_and_so_they_do_with_a_worker(name):
    assert check(KINDS[name], range(1000, 1005), workers=1) <= set(LISTED)


@pytest.mark.parametrize("name", KINDS)
def test_a_pass_inside_another_is_refused_and_a_preview_is_not(name):
    script = Script(seekloader.DataLoader, KINDS[name], 0)
    batches = iter(script.build())
    first = next(batches)
    shown = list(script.loader.preview())
    assert shown == [first, *batches]
    next(batches := iter(script.loader))
    list(script.loader)
    with pytest.raises(RuntimeError, match="pass"):
        next(batches)


def test_the_page_lists_every_difference():
    page = " ".join((Path(__file__).parents[2] / "docs/differences.md").read_text().split())
    assert [words for words in LISTED.values() if words not in page] == []
