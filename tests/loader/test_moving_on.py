"""An iterator that has raised moves on, as torch's does. All else stays before the failed batch."""

import os
import signal
import time

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader
from tests.support.data import Countdown, Rows, flat, take, through_json
from tests.support.ranks import run_apart, run_ranks


class Flawed(Rows):
    def __init__(self, size, *bad, error=OSError):
        super().__init__(size)
        self.bad, self.error = set(bad), error

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error("unreadable")
        return index


def survive(batches, each=lambda: None):
    """The batches of an iterator, with None for each error."""
    found = []
    while len(found) < 50:
        try:
            found.append(next(batches).tolist())
        except StopIteration:
            break
        except OSError:
            found.append(None)
        else:
            each()
    return found


def collate(rows):
    return torch.tensor([Flawed(12, 0, 5, 6, 11)[row] for row in rows])


ARGUMENTS = {
    "plain": lambda: {"batch_size": 2},
    "workers": lambda: {"batch_size": 2, "num_workers": 2, "persistent_workers": True},
    "custom sampler": lambda: {"batch_size": 2, "sampler": Countdown(12)},
    "no length": lambda: {"batch_size": 2, "sampler": Unsized()},
    "batch sampler": lambda: {"batch_sampler": [[0], [1, 2, 3], [4, 5], [7], [10, 11]]},
    "drop_last": lambda: {"batch_size": 5, "drop_last": True},
    "collate_fn": lambda: {"batch_size": 2, "collate_fn": collate, "dataset": Rows(12)},
}


class Unsized:
    def __iter__(self):
        return iter(range(12))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_batches_and_errors_are_torchs(name):
    ours, torchs = (
        kind(**{"dataset": Flawed(12, 0, 5, 6, 11)} | ARGUMENTS[name]())
        for kind in (DataLoader, data.DataLoader)
    )
    expected = survive(iter(torchs))
    for epoch in range(2):
        assert ours.epoch == epoch
        assert survive(iter(ours)) == expected


@pytest.mark.parametrize("sampler", [None, Countdown(12)])
def test_until_it_moves_on_a_state_holds_the_failed_batch_and_a_new_iterator_tries_it(sampler):
    def rest(state):
        resumed = DataLoader(Rows(12), 2, sampler=sampler and Countdown(12))
        resumed.load_state_dict(through_json(state))
        return take(resumed)

    loader = DataLoader(Flawed(12, 5), 2, sampler=sampler)
    whole = take(data.DataLoader(Rows(12), 2, sampler=sampler and Countdown(12)))
    failed = next(number for number, batch in enumerate(whole) if 5 in batch)
    for _ in range(2):
        with pytest.raises(OSError, match="index 5"):
            list(batches := iter(loader))
        assert rest(loader.state_dict()) == whole[failed:]
    assert next(batches).tolist() == whole[failed + 1]
    assert rest(loader.state_dict()) == whole[failed + 2 :]


@pytest.mark.parametrize(
    "mend", [lambda loader: loader.skip(2), lambda loader: loader.exclude([5])]
)
def test_a_loop_that_deals_with_the_row_itself_loses_no_further_batch(mend):
    loader = DataLoader(Flawed(12, 5), 2)
    with pytest.raises(OSError, match="index 5"):
        list(batches := iter(loader))
    mend(loader)
    assert set(flat(take(batches))) >= set(range(6, 12))


@pytest.mark.parametrize("sampler", [None, Countdown(24)])
def test_out_of_order_every_other_batch_comes_once(sampler):
    class Slow(Flawed):
        def __getitem__(self, index):
            time.sleep(0.1 * (index in (0, 7, 23)))
            return super().__getitem__(index)

    loader = DataLoader(Slow(24, 7, 10), 2, sampler=sampler, num_workers=2, in_order=False)
    found = survive(iter(loader))
    assert found.count(None) == 2
    assert sorted(flat(filter(None, found))) == sorted(set(range(24)) - {6, 7, 10, 11})
    assert loader.epoch == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_with_a_state_goes_on_from_where_the_failure_left_it(workers):
    class Cursor(Rows):
        at = 0

        def __getitem__(self, index):
            self.at += 1
            return Flawed(12, 3)[self.at]

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    def make(kind=DataLoader):
        return kind(Cursor(14), 2, num_workers=workers)

    loader, resumed, states = make(), make(), []
    found = survive(iter(loader), lambda: states.append(loader.state_dict()))
    assert found == survive(iter(make(data.DataLoader)))
    resumed.load_state_dict(states[-2])
    assert take(resumed) == found[-1:]


@pytest.mark.parametrize("sampler", [None, Countdown(12)])
def test_a_batch_that_was_passed_over_needs_no_commit(sampler):
    def make(dataset):
        return DataLoader(dataset, 2, sampler=sampler and Countdown(12), auto_commit=False)

    loader, resumed = make(Flawed(12, 5, 6)), make(Rows(12))
    batches = iter(loader)
    second = take(batches, 2)[1]
    loader.commit()
    for _ in range(2):
        with pytest.raises(OSError, match="unreadable"):
            next(batches)
    next(batches)
    loader.commit(loader.last_batch.step)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert take(resumed) == [second, *take(batches)]


def test_a_spent_budget_is_an_error_of_that_batch_too():
    loader = DataLoader(Flawed(12, 1, 5), 2, max_errors=1)
    assert survive(iter(loader)) == [[0, 7], [2, 3], None, [6, 7], [8, 9], [10, 11]]


def _on_ranks(rank):
    found = []
    for tail in ("pad", "exact"):
        loader = DataLoader(Flawed(13, 0, 7, 11), 2, shard=True, tail=tail)
        found += [survive(iter(loader)) for _ in range(2)]
    return found


def test_each_rank_moves_on_by_itself():
    first, second = run_ranks(2, _on_ranks, timeout=50)
    assert first == [[None, [4, 6], [8, 10], [12]]] * 4
    assert second == [[[1, 3], None, None, None]] * 2 + [[[1, 3], None, None]] * 2


def test_ctrl_c_skips_nothing():
    loader = DataLoader(Flawed(8, 5, error=KeyboardInterrupt), 2)
    with pytest.raises(KeyboardInterrupt):
        list(batches := iter(loader))
    loader.dataset.bad.clear()
    assert take(batches) == [[4, 5], [6, 7]]


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_nor_does_a_timeout():
    class Hangs(Flawed):
        def __getitem__(self, index):
            time.sleep(30 * (index in self.bad))
            return index

    loader = DataLoader(Hangs(4, 0), 2, num_workers=1, timeout=0.1)
    with pytest.raises(RuntimeError, match="timed out"):
        list(batches := iter(loader))
    loader.dataset.bad.clear()
    assert take(batches) == [[0, 1], [2, 3]]


def test_ctrl_c_gets_through_a_loop_that_catches_errors():
    def run():
        batches = iter(DataLoader(Flawed(20, *range(20)), 2, num_workers=1))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(OSError, match="unreadable"):
            next(batches)
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            survive(batches)

    run_apart(run)
