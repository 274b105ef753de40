"""Samplers that must be told each epoch once, and changes made while Lightning reads ahead."""

import random
import threading

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, MixtureSampler
from tests.integrations.lightning.harness import (
    Saver,
    Stream,
    assert_resumes_everywhere,
    fit,
    plain,
    rows_of,
)
from tests.support.data import Rows, flat

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
STEP_ENDS = ["on_train_batch_end"]


class Buckets(data.Sampler):
    """Each `set_epoch` shuffles the rows further, and their order decides the number of batches."""

    def __init__(self, lock=None):
        self.rows, self.size, self.lock = list(range(8)), 8, lock

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.rows)
        self.size = 2 + self.rows[0] % 3

    def __len__(self):
        return -(-8 // self.size)

    def __iter__(self):
        return (self.rows[start : start + self.size] for start in range(0, 8, self.size))


def test_a_sampler_that_shuffles_in_place_in_set_epoch_gives_torchs_order(tmp_path):
    sampler, epochs = Buckets(), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        epochs.append(list(sampler))
    assert len(set(map(len, epochs))) > 1
    names = [*STEP_ENDS, "on_train_epoch_end"]
    module = assert_resumes_everywhere(
        tmp_path, lambda: plain(8, 1, batch_sampler=Buckets()), names=names, max_epochs=3
    )
    uncopyable = fit(plain(8, 1, batch_sampler=Buckets(threading.Lock())), max_epochs=3)
    assert module.trained() == uncopyable.trained() == flat(epochs)


def test_a_checkpoint_of_a_run_that_told_it_twice_finishes_that_epoch(tmp_path):
    """As one of the first release does."""
    sampler, saver = Buckets(), Saver(tmp_path, STEP_ENDS)
    sampler.set_epoch(0)
    unbroken = fit(plain(8, 1, batch_sampler=sampler), hook=saver, max_epochs=1)
    assert unbroken.trained() != fit(plain(8, 1, batch_sampler=Buckets()), max_epochs=1).trained()
    path, _, events = saver.saved[0]
    resumed = fit(plain(8, 1, batch_sampler=Buckets()), path=path, max_epochs=1)
    assert resumed.trained() and resumed.events == unbroken.events[events:]


def beside_a_stream(loader):
    return {"rows": loader, "stream": DataLoader(Stream(10), 2)}


def at_first_step(change):
    def hook(module, name):
        if name == "on_train_batch_end" and module.trainer.fit_loop.total_batch_idx == 0:
            change(module.trainer.train_dataloader["rows"])

    return hook


def mixture():
    rows = data.ConcatDataset([Rows(8), range(8, 16)])
    return DataLoader(rows, 2, sampler=MixtureSampler(rows, [1, 0]))


CHANGES = {
    "exclude": (lambda: plain(16, 2), lambda loader: loader.exclude([4, 5, 7])),
    "skip": (lambda: plain(16, 2), lambda loader: loader.skip(3)),
    "set_weights": (mixture, lambda loader: loader.sampler.set_weights([0, 1])),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_beside_an_unsized_stream_is_in_that_steps_checkpoint(tmp_path, name):
    build, change = CHANGES[name]
    flags = {"hook": at_first_step(change), "max_steps": 4}
    module = assert_resumes_everywhere(
        tmp_path, lambda: beside_a_stream(build()), names=STEP_ENDS, **flags
    )
    rows = rows_of(flat(step["rows"] for step in module.trained()))
    if name == "set_weights":
        assert [row >= 8 for row in rows] == [False] * 4 + [True] * 4
    else:
        assert rows == [0, 1, 2, 3, *([6, 8, 9, 10] if name == "exclude" else [7, 8, 9, 10])]


def test_what_comes_too_late_for_the_batch_that_was_read_ahead_is_refused(tmp_path):
    hook = at_first_step(lambda loader: loader.exclude([3, 9]))
    with pytest.raises(RuntimeError, match=r"had read rows \[3\]"):
        fit(beside_a_stream(plain(16, 2)), hook=hook, max_steps=3)

    def custom():
        return beside_a_stream(plain(16, 2, sampler=torch.arange(16).tolist()))

    skip = at_first_step(lambda loader: loader.skip(3))
    fit(custom(), hook=skip, max_steps=3)
    with pytest.raises(RuntimeError, match="would lack its skip"):
        fit(custom(), hook=Saver(tmp_path, STEP_ENDS, skip), max_steps=3)
