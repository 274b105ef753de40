"""Errors in the dataset, and `max_errors`."""

import threading
from itertools import islice

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, SubsetRandomSampler, Topology
from tests.support.data import Noisy, flat, global_steps, loaders_of, take, through_json


class Damaged(Noisy):
    def __init__(self, size, bad, error=lambda: ValueError("unreadable")):
        super().__init__(size)
        self.bad, self.error = set(bad), error

    def __getitem__(self, index):
        row = super().__getitem__(index)
        if index in self.bad:
            raise self.error()
        return row


class DamagedTogether(Damaged):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def rows_of(batches):
    return [int(row[0]) for row in flat(batches)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rng", ["batch", "sample"])
@pytest.mark.parametrize("kind", [Damaged, DamagedTogether])
def test_an_error_names_its_row_and_step_and_the_cursor_stays(kind, rng, workers):
    dataset = kind(1000, [617])
    loader = DataLoader(dataset, 100, num_workers=workers, rng=rng, seed=0)
    found = []
    with pytest.raises(ValueError) as caught:
        found.extend(batch.tolist() for batch in loader)
    assert str(caught.value) == "unreadable (while reading dataset index 617 at step 6, epoch 0)"
    assert (loader.epoch, loader.position, loader.last_batch.step) == (0, 600, 5)
    dataset.bad.clear()
    assert found + take(loader) == take(DataLoader(dataset, 100, rng=rng, seed=0))


class Picky(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} is bad")
        self.code, self.lock = code, threading.Lock()


class Reworded(Exception):
    def __init__(self, path):
        super().__init__(f"cannot open {path}")


def local_class():
    class Local(LookupError):
        pass

    return Local


LOCAL = local_class()
ERRORS = {
    KeyError: (lambda: KeyError("label"), {"args": ("label",)}),
    FileNotFoundError: (lambda: FileNotFoundError(2, "Gone", "a"), {"errno": 2, "filename": "a"}),
    OSError: (lambda: OSError("truncated"), {}),
    AssertionError: (AssertionError, {}),
    UnicodeDecodeError: (lambda: b"\xff".decode(), {"object": b"\xff"}),
    Picky: (lambda: Picky("a", code=7), {"code": 7}),
    Reworded: (lambda: Reworded("a"), {}),
    LOCAL: (LOCAL, {}),
    RuntimeError: (StopIteration, {}),
}


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_from_a_worker_is_the_same_error(kind):
    make, attributes = ERRORS[kind]
    errors = []
    for workers in (0, 1):
        with pytest.raises(kind, match="dataset index 3 at step 1") as caught:
            list(DataLoader(Damaged(4, [3], make), 2, num_workers=workers))
        assert type(caught.value) is kind
        assert {name: getattr(caught.value, name) for name in attributes} == attributes
        errors.append(caught.value)
    assert str(errors[0]) == str(errors[1])
    assert "in __getitem__" in str(errors[1].__cause__)


def fail(_):
    raise ZeroDivisionError("no")


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"collate_fn": fail}, ZeroDivisionError, r"collating dataset indices \[0, 1\] at step 0"),
        ({"worker_init_fn": fail}, ZeroDivisionError, "in worker_init_fn"),
        (
            {"collate_fn": lambda _: threading.Lock()},
            TypeError,
            r"sending dataset indices \[0, 1\]",
        ),
    ],
)
def test_errors_that_are_no_rows_fault_are_never_replaced(arguments, kind, words):
    with pytest.raises(kind, match=words):
        list(DataLoader(Noisy(4), 2, num_workers=1, max_errors=5, **arguments))


def test_a_batch_that_fails_only_as_a_whole_names_all_its_rows():
    class Whole(Noisy):
        def __getitems__(self, indices):
            assert len(indices) == 1
            return [self[indices[0]]]

    for max_errors in (0, 3):
        with pytest.raises(AssertionError, match=r"dataset indices \[0, 1\] at step 0"):
            list(DataLoader(Whole(4), 2, max_errors=max_errors))


EVEN = list(range(0, 60, 2))
SAMPLERS = {
    "native": lambda: {"sampler": SubsetRandomSampler(EVEN), "batch_size": 4},
    "torch's": lambda: {"sampler": data.SubsetRandomSampler(EVEN), "batch_size": 4},
    "one row a batch": lambda: {"sampler": EVEN},
    "batch sampler": lambda: {"batch_sampler": [EVEN[i : i + 3] for i in range(0, 30, 3)]},
}


@pytest.mark.parametrize("kind", [Damaged, DamagedTogether])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_substitutes_are_the_samplers_own_rows_at_any_worker_count(sampler, kind, caplog):
    bad = [0, 2, 30, 58]

    def run(**arguments):
        loader = DataLoader(kind(60, bad), seed=0, max_errors=4, **SAMPLERS[sampler](), **arguments)
        batches = []
        for _ in range(2):  # The budget is each epoch's.
            for batch in loader:
                assert batch[:, 0].tolist() == loader.last_batch.indices
                batches.append(batch.tolist())
        return batches

    batches = run()
    assert len(caplog.records) == 8
    assert "Replaced dataset index 58 with index" in caplog.text
    assert len(rows_of(batches)) == 60
    assert set(rows_of(batches)) == set(EVEN) - set(bad)
    log, _ = caplog.messages, caplog.clear()
    assert run(num_workers=3, persistent_workers=True) == batches
    assert caplog.messages == log


def test_a_resumed_run_picks_the_same_substitutes_and_noise():
    def build(**arguments):
        return DataLoader(Damaged(40, range(0, 40, 5)), 4, True, seed=0, max_errors=8, **arguments)

    first, second = build(), build(num_workers=2)
    found = take(first, 4)
    second.load_state_dict(first.state_dict())
    assert found + take(second) == take(build())


def test_ranks_stay_in_step_and_agree_with_one_rank():
    def run(world_size):
        arguments = {"shuffle": True, "batch_size": 8 // world_size, "rng": "sample"}
        loaders = loaders_of(world_size, Damaged(1000, [617]), seed=0, max_errors=1, **arguments)
        steps = global_steps(loaders)
        assert len({str(loader.state_dict()) for loader in loaders}) == 1
        return steps

    steps = run(4)
    assert len(steps) == 125
    assert set(rows_of(steps)) == set(range(1000)) - {617}
    assert steps == run(1)


@pytest.mark.parametrize("workers", [0, 3])
def test_the_budget_counts_what_is_handed_over(workers):
    loader = DataLoader(Damaged(40, [1, 5, 6, 9]), 2, num_workers=workers, max_errors=2)
    next(iter(loader))  # A peek costs nothing.
    for _ in range(2):
        with pytest.raises(ValueError, match=r"index 6 at step 3.*max_errors=2"):
            list(loader)
        assert loader.position == 6
    loader.max_errors = 3
    with pytest.raises(ValueError, match="index 9 at step 4"):
        list(loader)
    loader.skip(2)
    assert rows_of(take(loader)) == list(range(10, 40))


@pytest.mark.parametrize("auto_commit", [True, False])
def test_the_count_holds_over_a_resume(auto_commit):
    def make(rank, world_size=2):
        ranks = {"topology": Topology(rank, world_size), "auto_commit": auto_commit}
        return DataLoader(Damaged(40, [1, 3, 21]), 2, seed=0, max_errors=2, **ranks)

    loaders = [make(0), make(1)]
    for loader in loaders:
        for _ in islice(loader, 3):
            auto_commit or loader.commit()
    states = [through_json(loader.state_dict()) for loader in loaders]
    for resumed, state in [(make(1), states[1]), (make(1), states), (make(0, 1), states)]:
        resumed.load_state_dict(state)
        with pytest.raises(ValueError, match=r"index 21.*max_errors=2"):
            list(resumed)
    (resumed := make(0)).load_state_dict(states)
    assert len(list(resumed)) == 7


def test_one_batch_can_exhaust_the_budget():
    with pytest.raises(ValueError, match=r"index 2 at step 0.*max_errors=2"):
        list(DataLoader(Damaged(40, [0, 1, 2]), 4, max_errors=2))


def test_with_nothing_readable_the_error_is_raised():
    with pytest.raises(ValueError, match=r"index 0 at step 0.*none of the rows tried"):
        list(DataLoader(Damaged(5, range(5)), 2, max_errors=100))


def test_unbatched_rows_are_replaced():
    rows = list(DataLoader(Damaged(6, [1]), batch_size=None, max_errors=1))
    assert torch.stack(rows)[:, 0].tolist() == [0, 4, 2, 3, 4, 5]
