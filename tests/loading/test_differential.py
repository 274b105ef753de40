"""Random scripts run on torch's loader and ours. What differs is listed, and what harms is told."""

import random
import warnings
from collections import Counter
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
    "error": "stays before that batch",
    "overlap": "Two passes at once",
    "rewound": "is put back to the start",
    "rebuilt": "repeats its order",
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


class Counting(data.IterableDataset):
    """Under torch's loader, a pass goes on where the one before was left."""

    done = 0

    def __iter__(self):
        while self.done < SIZE:
            self.done += 1
            yield self.done - 1, 0
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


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


class Script:
    """Does to one kind of loader what people do."""

    def __init__(self, loader_class, kind, workers):
        self.loader_class, self.kind, self.workers = loader_class, kind, workers
        self.dataset = kind.dataset()
        self.sampler = kind.sampler(self.dataset)
        self.passes, self.named, self.built, self.steered = [], set(), 0, False
        self.loader = None

    def do(self, act, number):
        if act == "rebuild":
            self.loader, self.steered = None, "sampler" in self.named
            self.named = set() if "loader" in self.named else self.named
        elif act in ("loader", "sampler", "dataset"):
            self.name_epoch(act, number)
        else:
            rows = [row for batch in self.batches(act, number) for row in batch]
            found = [index for index, _ in rows], {epoch for _, epoch in rows}
            self.passes.append(Pass(act, *found, self.built, frozenset(self.named), self.steered))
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
    with warnings.catch_warnings(record=True, action="always") as told:
        for act in acts:
            script.do(*act)
    found = [str(each.message) for each in told if each.category is seekloader.DataWarning]
    return script.passes, found


def random_acts(seed):
    choose = random.Random(seed)
    acts = ["pass"] * 3 + ["peek", "break", "error", "rebuild", "loader", "sampler", "dataset"]
    return [(choose.choice(acts), choose.randrange(6)) for _ in range(choose.randint(3, 10))]


def differences(kind, theirs, ours):
    """The keys of `LISTED` that explain one pass. It fails on anything else."""
    found = set()
    if ours.act == "error":
        assert sorted(ours.rows) == list(range(SIZE)) and len(theirs.rows) < SIZE
        found.add("error")
    else:
        assert len(ours.rows) == len(set(ours.rows)) == len(theirs.rows)
    assert len(ours.epochs) == 1
    if theirs.epochs and ours.epochs != theirs.epochs:
        # An epoch that is named on the loader or the sampler goes to the dataset too.
        assert "dataset" not in ours.named or len(ours.named) > 1
        assert ours.named != {"loader"}
        found.add("epochs")
    if [row for row in ours.rows if row in theirs.rows] != theirs.rows:
        assert kind.order != "fixed"
        if kind.order == "drawn":
            found.add("order")
        elif kind.order == "dataset":
            assert ours.rows == shuffled(*ours.epochs)[: len(ours.rows)] and "epochs" in found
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
    theirs, _ = run(data.DataLoader, kind, acts, workers)
    ours, told = run(seekloader.DataLoader, kind, acts, workers)
    found = set().union(*(differences(kind, *pair) for pair in zip(theirs, ours, strict=True)))
    pairs = repeats(theirs, ours)
    if any(not (one.steered or other.steered) for one, other in pairs if kind.order == "drawn"):
        assert told, "an order was repeated in silence"
        found.add("rebuilt")
    for message in told:
        assert "same order" in message
        # A few looks at the first batch do no harm.
        starts = Counter(tuple(each.rows[: 2 * BATCH]) for each in ours)
        assert kind.order == "drawn"
        assert any(count > (1 if len(rows) > BATCH else 2) for rows, count in starts.items())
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
    assert {"error", "epochs"} <= found <= set(LISTED)
    assert ("order" in found) == (KINDS[name].order == "drawn")


@pytest.mark.parametrize("name", ["shuffle", "by epoch", "stream by epoch", "drawing stream"])
def test_and_so_they_do_with_a_worker(name):
    assert check(KINDS[name], range(1000, 1005), workers=1) <= set(LISTED)


def test_a_stream_that_torch_would_go_on_with_is_rewound_and_that_is_told():
    kind = Kind(Counting, "fixed")
    for seed in range(100):
        acts = [act for act in random_acts(seed) if act[0] in ("pass", "peek", "break")]
        theirs, _ = run(data.DataLoader, kind, acts)
        ours, told = run(seekloader.DataLoader, kind, acts)
        assert all(each.rows == list(range(len(each.rows))) for each in ours)
        peeks = bool(ours) and ours[0].act == "peek"
        # The first pass may be a peek, which is undone: no row is lost or trained on twice.
        left = ours[peeks:-1]
        assert bool(told) == any(each.act != "pass" for each in left), acts
        assert told or [e.rows for e in ours] == [e.rows for e in theirs] or peeks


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
