"""An `Order` from outside gets all that a native one has, and a faulty one is refused."""

import copy
import logging
import pickle
import random
import runpy
import threading
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import seekloader
from seekloader import DataLoader, Order, StateError, Topology
from seekloader.samplers import of_order
from tests.support.data import flat, take, through_json
from tests.support.ranks import run_ranks

PROJECT = Path(__file__).parents[2]


class Shuffle(Order):
    def indices(self, seed, epoch, positions):
        return self.permute(positions, self.size, seed, epoch)


class Halves(Order):
    """Each even row twice, and no odd one."""

    def indices(self, seed, epoch, positions):
        return self.permute(positions, self.size, seed, epoch) // 2 * 2


class Part(Shuffle):
    """Other rows in each epoch."""

    def __init__(self, size):
        super().__init__(size, size // 2)


class Evens(Order):
    def __init__(self, size):
        super().__init__(size, size // 2)

    def indices(self, seed, epoch, positions):
        return 2 * positions


class Cached(Order):
    """A table for each epoch, from NumPy's generator."""

    def __init__(self, size):
        super().__init__(size)
        self.key = self.table = None
        self.lock, self.log = threading.Lock(), logging.getLogger("order")

    @cached_property
    def rows(self):
        return np.arange(self.size)

    def indices(self, seed, epoch, positions):
        if self.key != (seed, epoch):
            self.key = seed, epoch
            self.table = np.random.default_rng(self.key).permutation(self.rows)
        return self.table[positions]


@dataclass(frozen=True, slots=True)
class Rolled(Order):
    size: int
    by: int = 1

    def indices(self, seed, epoch, positions):
        return torch.as_tensor((positions + self.by * (epoch > 5)) % self.size)


ORDERS = [Shuffle, Halves, Part, Evens, Cached, Rolled]


def loader_of(order, batch_size=4, **arguments):
    return DataLoader(range(order.size), batch_size, sampler=order, **{"seed": 0} | arguments)


def epoch_of(order, epoch):
    length = getattr(order, "length", order.size)
    return np.asarray(order.indices(0, epoch, np.arange(length))).tolist()


@pytest.mark.parametrize("kind", ORDERS)
def test_it_is_split_resumed_on_other_ranks_and_looked_up(kind):
    order = kind(48)
    ranks = [loader_of(order, 2, topology=Topology(rank, 3)) for rank in range(3)]
    first = [flat(take(loader, 2)) for loader in ranks]
    expected = epoch_of(order, 0)
    assert first == [expected[rank:12:3] for rank in range(3)]
    resumed = loader_of(kind(48), 5)
    resumed.load_state_dict(through_json(ranks[1].state_dict()))
    assert flat(take(resumed)) == expected[12:]
    assert flat(take(resumed)) == epoch_of(order, 1)
    assert resumed.indices_at(1) == expected[6:12]


@pytest.mark.parametrize("kind", ORDERS)
def test_excluded_rows_go_and_no_other_row_changes(kind):
    order = kind(48)
    loader, gone = loader_of(order), set(range(0, 48, 3))
    loader.exclude(gone)
    for epoch in range(3):
        kept = [row for row in epoch_of(order, epoch) if row not in gone]
        assert len(loader) == -(-len(kept) // 4)
        assert flat(take(loader)) == kept
    far = loader_of(order)
    far.exclude(gone)
    assert far.indices_at(loader.last_batch.step) == loader.last_batch.indices


def test_a_long_epoch_is_searched_and_not_drawn_again_up_to_a_limit(monkeypatch):
    loader = loader_of(Rolled(2**20 + 8), 8)
    loader.exclude(range(8))
    assert (len(loader), take(loader, 1)) == (2**17, [list(range(8, 16))])
    monkeypatch.setattr(of_order, "MAX_SEARCHED", 2**20)
    with pytest.raises(ValueError, match="limit"):
        loader.exclude([9])


def test_appended_rows_join_between_epochs_and_are_refused_inside_one():
    loader, longer = loader_of(Halves(20)), loader_of(Halves(30))
    loader.exclude([4])
    take(loader, 2)
    with pytest.raises(StateError, match="mid-epoch"):
        longer.load_state_dict(loader.state_dict(), appended=True)
    take(loader)
    longer.load_state_dict(loader.state_dict(), appended=True)
    assert Counter(flat(take(longer))) == {row: 2 for row in range(0, 30, 2) if row != 4}


class Holder(Shuffle):
    """Its settings show in no early epoch."""

    def __init__(self, setting):
        super().__init__(16)
        self._setting = setting


class Config:
    def __init__(self, ramp):
        self.ramp = ramp


def one_changed(make, value):
    table = make([1.0] * 5000)
    table[1234] = value
    return table


SETTINGS = {
    "number": lambda n: n,
    "float": lambda n: [float("nan"), float("inf")][n],
    "text": lambda n: "x" * 200 + str(n),
    "list": partial(one_changed, list),
    "array": partial(one_changed, np.array),
    "tensor": partial(one_changed, partial(torch.tensor, dtype=torch.bfloat16)),
    "names": lambda n: np.array(["a", "bc"[n]]),
    "nested": lambda n: {"a": [np.arange(3), {"b", ("c", n)}]},
    "arguments": lambda n: Namespace(ramp=n),
    "object": Config,
    "closure": lambda n: lambda epoch: epoch + n,
    "partial": lambda n: partial(max, n),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_state_loads_only_with_the_same_settings(name):
    make = SETTINGS[name]
    state = through_json(loader_of(Holder(make(0))).state_dict())
    loader_of(Holder(make(0))).load_state_dict(state)
    with pytest.raises(StateError, match=r"Holder with other settings: '_setting'.*params\(\)"):
        loader_of(Holder(make(1))).load_state_dict(state)


def test_slots_class_attributes_code_and_the_class_count_too():
    def of(shift, **attributes):
        def indices(self, seed, epoch, positions):
            return (positions + shift) % self.size

        return type("Mine", (Order,), {"indices": indices, **attributes})(16)

    for saved, other in [
        (Rolled(16), Rolled(16, 2)),
        (of(0, window=1), of(0, window=2)),
        (of(0), of(1)),
        (Shuffle(16), Shuffle(16, 8)),
        (Shuffle(16), type("Other", (Shuffle,), {})(16)),
    ]:
        with pytest.raises(StateError):
            loader_of(other).load_state_dict(loader_of(saved).state_dict())


def test_params_lets_a_state_load_that_was_saved_without_it():
    state = loader_of(Holder("/here")).state_dict()
    lenient = type("Holder", (Holder,), {"params": lambda self: {}})
    loader_of(lenient("/there")).load_state_dict(state)


def test_a_change_to_the_order_does_not_reach_the_run_and_is_told():
    order = Holder(np.zeros(3))
    batches = iter(loader := loader_of(order))
    next(batches)
    order._setting[0] = 1
    assert len(list(batches)) == 3
    with pytest.raises(RuntimeError, match=r"Holder\._setting has changed"):
        take(loader)


def remembered(self, key, draw):
    tables = vars(self).setdefault("tables", {})
    if key not in tables:
        tables[key] = draw()
    return tables[key]


def from_own_generator(self, seed, epoch, positions):
    generator = vars(self).setdefault("generator", np.random.default_rng(0))
    return remembered(self, (seed, epoch), lambda: generator.permutation(self.size))[positions]


def seeded(seed, epoch):
    return np.random.default_rng([seed, epoch])


FAULTS = {
    "floats": (lambda self, s, e, p: p / 1, "must return integers"),
    "mask": (lambda self, s, e, p: p > 3, "must return integers"),
    "none": (lambda self, s, e, p: None, "must return integers"),
    "ragged": (lambda self, s, e, p: [[1], [1, 2]], "must return integers"),
    "short": (lambda self, s, e, p: p[1:], "one index for each"),
    "matrix": (lambda self, s, e, p: p[:, None], "one index for each"),
    "negative": (lambda self, s, e, p: p - 1, "gave index -1"),
    "too high, later": (lambda self, s, e, p: p + (e == 2), "gave index 40"),
    "numpy": (lambda self, s, e, p: np.random.permutation(40)[p], "global generator"),
    "torch": (lambda self, s, e, p: torch.randperm(40)[p], "global generator"),
    "random": (lambda self, s, e, p: [random.randrange(40) for _ in p], "global generator"),
    "later": (lambda self, s, e, p: np.random.permutation(40)[p] if e == 2 else p, "asked again"),
    "in a row": (lambda self, s, e, p: seeded(s, e).integers(40, size=len(p)), "asked again"),
    "among themselves": (lambda self, s, e, p: seeded(s, e).permutation(p), "asked again"),
    "sorted": (lambda self, s, e, p: np.sort(p), "asked again"),
    "from the first": (lambda self, s, e, p: p - p.min(), "asked again"),
    "own generator": (from_own_generator, "asked again"),
    "cached entropy": (
        lambda self, s, e, p: remembered(
            self, (s, e), lambda: np.random.default_rng().permutation(40)
        )[p],
        "asked again",
    ),
    "cached by epoch": (
        lambda self, s, e, p: remembered(self, e, lambda: seeded(s, e).permutation(40))[p],
        "asked again",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_order_is_refused_by_name(name):
    indices, message = FAULTS[name]

    def run():
        loader = loader_of(type("Mine", (Order,), {"indices": indices})(40))
        return [take(loader) for _ in range(3)]

    with pytest.raises((TypeError, ValueError), match=rf"Mine\.indices.*{message}"):
        run()


def test_an_order_must_know_the_datasets_size():
    with pytest.raises(ValueError, match="size of this Shuffle is 8, but the dataset has 9"):
        DataLoader(range(9), sampler=Shuffle(8))
    with pytest.raises(TypeError, match=r"Mine\.__init__ must call super"):
        DataLoader(range(9), sampler=type("Mine", (Shuffle,), {"__init__": lambda self: None})())
    with pytest.raises(ValueError, match="Pass a Shuffle as sampler="):
        DataLoader(range(8), batch_sampler=Shuffle(8))
    for name in ("sampler", "batch_sampler"):
        with pytest.raises(ValueError, match=r"Shuffle is an Order.*as sampler=, with batch_size="):
            DataLoader(range(8), **{name: torch.utils.data.BatchSampler(Shuffle(8), 2, False)})
    assert take(loader_of(Shuffle(0))) == []


def test_the_keyed_shuffle_is_pinned_and_checks_what_it_is_given():
    assert Order.permute([[0, 1], [2, 3]], 10**12, 5, "a").tolist() == [
        [97978316861, 175768380767],
        [973251080228, 622524516601],
    ]
    assert sorted(Order.permute(range(5000), 5000, np.int64(1))) == list(range(5000))
    for arguments in [([5000], 5000), ([-1], 5), ([0.5], 5), ([0], 5, np.arange(2))]:
        with pytest.raises((TypeError, ValueError)):
            Order.permute(*arguments)


def test_the_loaders_sampler_is_a_true_one():
    order = Shuffle(12)
    loader = loader_of(order, topology=Topology(1, 2))
    assert isinstance(loader.sampler, data.DistributedSampler)
    assert (loader.sampler.order, len(loader.sampler)) == (order, 6)
    assert list(loader.sampler) == epoch_of(order, 0)[1::2]
    rebuilt = DataLoader(loader.dataset, 4, sampler=loader.sampler)
    for same in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)), rebuilt):
        assert flat(take(same)) == epoch_of(order, 0)[1::2]


def on_real_ranks(rank):
    rows = flat(take(DataLoader(range(24), 3, sampler=Shuffle(24))))
    with pytest.raises(RuntimeError, match="order"):
        take(DataLoader(range(16), 2, sampler=Holder(rank)))
    return rows


def test_real_ranks_share_it_unasked_and_compare_its_settings():
    assert sorted(flat(run_ranks(2, on_real_ranks, timeout=60))) == list(range(24))


def audited(kind):
    return DataLoader(range(48), 4, sampler=kind(48))


@pytest.mark.parametrize("kind", [Halves, Part, Evens])
def test_the_audit_blames_no_order_for_rows_that_it_repeats_or_omits(kind):
    report = seekloader.check_loader(partial(audited, kind))
    assert report.ok, report


def test_the_example_runs_and_is_the_manuals():
    runpy.run_path(str(path := PROJECT / "examples" / "custom_order.py"))
    lines = path.read_text().splitlines()
    assert len(lines) < 40
    assert "\n".join(lines[2:]) in (PROJECT / "docs" / "extending.md").read_text()
