"""A `set_epoch` that builds on its last order may not be called again under a running epoch."""

import random

import pytest

from seekloader import DataLoader
from tests.support.data import flat, take


class Shuffles:
    def __init__(self):
        self.rows = list(range(40))

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.rows[index]

    def set_epoch(self, epoch):
        self.epoch = epoch
        random.Random(epoch).shuffle(self.rows)


class ShufflesAnew(Shuffles):
    def set_epoch(self, epoch):
        self.rows.sort()
        super().set_epoch(epoch)


def resize(loader):
    loader.batch_size = 5


def evaluate(loader):
    take(DataLoader(loader.dataset, 10))


def run(dataset, act, rows, **arguments):
    loader = DataLoader(dataset, 10, seed=0, **arguments)
    take(loader)
    for step, batch in enumerate(loader):
        rows += batch.tolist()
        if step == 1:
            act(loader)
    return sorted(rows)


@pytest.mark.parametrize("act", [resize, evaluate])
def test_it_raises_before_a_row_comes_twice(act):
    with pytest.raises(RuntimeError, match=r"in mid-epoch.*from the epoch alone"):
        run(Shuffles(), act, rows := [])
    assert len(set(rows)) == len(rows) == 20
    assert run(ShufflesAnew(), act, []) == list(range(40))
    assert run(Shuffles(), act, [], num_workers=1) == list(range(40))


@pytest.mark.parametrize("by_program", [False, True])
def test_so_it_does_after_a_look_at_a_resumed_loader(by_program):
    def begin(loader):
        if by_program:
            loader.dataset.set_epoch(0)
        return loader

    def resume(kind):
        saved, resumed = DataLoader(kind(), 10), DataLoader(kind(), 10)
        first = take(begin(saved), 2)
        resumed.load_state_dict(saved.state_dict())
        take(resumed, 1)
        return sorted(flat(first + take(begin(resumed))))

    assert resume(ShufflesAnew) == list(range(40))
    with pytest.raises(RuntimeError, match="from the epoch alone"):
        resume(Shuffles)
