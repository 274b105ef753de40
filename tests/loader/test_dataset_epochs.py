"""Who gives a dataset its epoch: the loader, unless the loop does."""

import copy
import multiprocessing
import os
import pickle
import random
from itertools import product

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, StateError
from tests.support.data import Rows, flat, take, through_json
from tests.support.states import forged

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
PERSISTENT = {"num_workers": 1, "persistent_workers": True}
NAMED = [0, 0, 1, 1, 7, 0.5, -1]


class Plain(Rows):
    epoch = 0

    def __getitem__(self, index):
        return self.epoch


class Listening(Plain):
    def set_epoch(self, epoch):
        self.epoch = epoch


class Dated(Rows):
    """It keeps the epoch under a name of its own."""

    def __init__(self, size, first=0):
        super().__init__(size)
        self.now = first

    def set_epoch(self, number):
        self.now = number

    def __getitem__(self, index):
        return self.now


class Wrapping(Rows):
    def __init__(self, size):
        super().__init__(size)
        self.parts = [Dated(size)]

    def set_epoch(self, epoch):
        self.parts[0].set_epoch(epoch)

    def __getitem__(self, index):
        return self.parts[0][index]


class InTensor(Rows):
    """As a Hugging Face stream reaches its persistent workers."""

    def __init__(self, size):
        super().__init__(size)
        self.cell = torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        self.cell += epoch - self.cell

    def __getitem__(self, index):
        return self.cell.item()


class InValue(Rows):
    def __init__(self, size):
        super().__init__(size)
        self.cell = multiprocessing.Value("i")

    def set_epoch(self, epoch):
        self.cell.value = epoch

    def __getitem__(self, index):
        return self.cell.value


class Derives(Rows):
    """It keeps only what it makes of the epoch."""

    offset = 0

    def set_epoch(self, epoch):
        self.offset = 100 * epoch

    def __getitem__(self, index):
        return self.offset / 100


class Rebuilds(Listening):
    table = (0,)

    def set_epoch(self, epoch):
        self.epoch, self.table = epoch, [epoch] * 40

    def __getitem__(self, index):
        return self.table[0]


class Saves(Listening):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class Stream(data.IterableDataset):
    def __init__(self, size):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * self.size)


KINDS = [Listening, Dated, Wrapping, InTensor, Rebuilds, Saves, Stream]


def call(dataset, epoch):
    dataset.set_epoch(epoch)


def assign(dataset, epoch):
    dataset.epoch = epoch


def seen(kind, dataset, named, how=call, **arguments):
    """The epoch that each pass shows, where the loop names those that are not None."""
    loader, epochs = kind(dataset, 2, **arguments), []
    for epoch in named:
        if epoch is not None:
            how(dataset, epoch)
        epochs += set(flat(take(loader)))
    return epochs


@pytest.mark.parametrize("arguments", [{}, PERSISTENT])
@pytest.mark.parametrize("kind", [*KINDS, InValue, Derives])
def test_a_dataset_that_is_left_alone_gets_the_loaders_epoch(kind, arguments):
    assert seen(DataLoader, kind(4), [None] * 3, **arguments) == [0, 1, 2]
    assert seen(DataLoader, kind(4), [0, 1, 2], **arguments) == [0, 1, 2]


@pytest.mark.parametrize("arguments", [{}, PERSISTENT])
@pytest.mark.parametrize("kind", KINDS)
def test_what_the_loop_names_stands_as_in_torch(kind, arguments):
    assert seen(DataLoader, kind(4), NAMED, **arguments) == NAMED
    assert seen(data.DataLoader, kind(4), NAMED) == NAMED


@pytest.mark.parametrize("kind", [*KINDS, InValue, Derives])
def test_the_loader_does_not_count_on_from_it(kind):
    assert seen(DataLoader, kind(4), [10, None, None]) == [10, 10, 10]
    assert seen(DataLoader, kind(4), [None, None, 5, None]) == [0, 1, 5, 5]


@pytest.mark.parametrize("kind", [Plain, Listening, Stream])
def test_an_assigned_epoch_stands_as_in_torch(kind):
    assert seen(DataLoader, kind(4), NAMED, assign) == NAMED
    # With no `set_epoch`, persistent workers keep their copy, as torch's do.
    expected = [0] * 3 if kind is Plain else [0, 0, 4]
    assert seen(DataLoader, kind(4), [0, 0, 4], assign, **PERSISTENT) == expected


def test_persistent_workers_stay_if_the_loop_changes_only_numbers():
    class ShowsWorker(Listening):
        def __getitem__(self, index):
            return os.getpid()

    assert len(set(seen(DataLoader, ShowsWorker(2), [3, 4, 5], **PERSISTENT))) == 1


@pytest.mark.parametrize("arguments", [{}, PERSISTENT])
def test_a_call_may_have_any_signature(arguments):
    class Required(Plain):
        def set_epoch(self, epoch, total):
            self.epoch = epoch + total

    class Optional(Plain):
        total = 0

        def set_epoch(self, epoch, total=0):
            self.epoch, self.total = epoch, total

        def __getitem__(self, index):
            return self.epoch + self.total

    def with_total(dataset, epoch):
        dataset.set_epoch(epoch, total=50)

    for kind in (Required, Optional):
        assert seen(DataLoader, kind(2), [0, 1, 2], with_total, **arguments) == [50, 51, 52]
    assert seen(DataLoader, Required(2), [None] * 2) == [0, 0]


def test_a_call_for_epoch_0_is_not_made_twice():
    class Shuffles(Listening):
        def __init__(self, size):
            super().__init__(size)
            self.order = list(range(size))

        def set_epoch(self, epoch):
            self.epoch = epoch
            random.Random(epoch).shuffle(self.order)

        def __getitem__(self, index):
            return self.order[index]

    def run(kind):
        loader = kind(Shuffles(50), 10)
        return [loader.dataset.set_epoch(epoch) or take(loader) for epoch in range(3)]

    assert run(DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("kind", [Listening, Dated, Stream])
def test_a_call_in_mid_pass_stands(kind):
    def run(loader_kind):
        loader, found = loader_kind(kind(1 if kind is Stream else 3)), []
        for _ in range(3):
            for batch in loader:
                found.append(batch.item())
                loader.dataset.set_epoch(len(found) / 4)
        return found

    assert run(DataLoader) == run(data.DataLoader)


@pytest.mark.parametrize("kind", [*KINDS, InValue])
def test_a_call_before_the_loader_is_built_stands(kind):
    dataset = kind(2)
    for epoch in (3, 4, 4, 0):
        dataset.set_epoch(epoch)
        assert take(DataLoader(dataset, 2)) == [[epoch] * 2]


@pytest.mark.parametrize("kind", [Listening, Dated, InTensor])
def test_what_an_earlier_loader_has_told_does_not(kind):
    dataset = kind(2)
    assert seen(DataLoader, dataset, [None] * 3) == seen(DataLoader, dataset, [None] * 3)
    if kind is not InTensor:
        assert seen(DataLoader, copy.deepcopy(dataset), [None] * 2) == [0, 1]


def test_where_it_cannot_be_told_who_sets_the_epoch_it_asks():
    loader = DataLoader(Dated(1, first=1))
    assert take(loader) == [[1]]
    with pytest.raises(ValueError, match="held an epoch of its own"):
        take(loader)
    with pytest.raises(ValueError, match="held an epoch of its own"):
        seen(DataLoader, InTensor(1), [0, None])
    assert seen(DataLoader, Dated(1, first=1), [1, 1, 2]) == [1, 1, 2]

    (dataset := Derives(1)).set_epoch(3)
    with pytest.raises(ValueError, match=r"offset from 300 to 0.*self.epoch = epoch"):
        take(DataLoader(dataset))
    assert dataset.offset == 300

    with pytest.raises(ValueError, match="back to epoch 0"):
        seen(DataLoader, InValue(1), [0, 0, 0])


def nothing(*_):
    pass


LOOPS = {
    "left alone": {},
    "once": {"before": lambda dataset, loader: dataset.set_epoch(10)},
    "once, at 0": {"before": lambda dataset, loader: dataset.set_epoch(0)},
    "once, after the load": {"after": lambda dataset, loader: dataset.set_epoch(10)},
    "each": {"top": lambda dataset, epoch: dataset.set_epoch(epoch)},
    "in turns": {"top": lambda dataset, epoch: dataset.set_epoch(epoch % 2)},
    "twice each": {"top": lambda dataset, epoch: dataset.set_epoch(epoch // 2)},
    "fraction": {"top": lambda dataset, epoch: dataset.set_epoch(epoch / 4)},
    "late": {"top": lambda dataset, epoch: epoch == 1 and dataset.set_epoch(9)},
    "at the end": {
        "before": lambda dataset, loader: dataset.set_epoch(5),
        "end": lambda dataset, epoch: dataset.set_epoch(epoch + 6),
    },
}


ASKS = (InTensor, "once, at 0")


@pytest.mark.parametrize(("kind", "loop"), [c for c in product(KINDS, LOOPS) if c != ASKS])
def test_a_resume_is_exact(kind, loop):
    def run(state):
        dataset, calls = kind(2), LOOPS[loop]
        loader = DataLoader(dataset, seed=0)
        calls.get("before", nothing)(dataset, loader)
        if state is not None:
            loader.load_state_dict(state)
        calls.get("after", nothing)(dataset, loader)
        for epoch in loader.epochs(4):
            calls.get("top", nothing)(dataset, epoch)
            for batch in loader:
                if not loader.position:
                    calls.get("end", nothing)(dataset, epoch)
                yield batch.item(), through_json(loader.state_dict())

    unbroken = list(run(None))
    for cut in range(1, 8):
        assert [row for row, _ in run(unbroken[cut - 1][1])] == [row for row, _ in unbroken[cut:]]


def test_a_resume_that_cannot_be_exact_raises():
    def resumed(kind, steps):
        loader, resumed = DataLoader(kind(4)), DataLoader(kind(4))
        loader.dataset.set_epoch(3)
        take(loader, steps)
        resumed.load_state_dict(loader.state_dict())
        return resumed

    with pytest.raises(StateError, match="cannot repeat"):
        take(loader := resumed(Derives, None))
    loader.dataset.set_epoch(3)
    assert take(loader) == [[3]] * 4

    (loader := resumed(Listening, 2)).dataset.epoch += 1
    with pytest.raises(StateError, match=r"epoch=3.*epoch=4"):
        take(loader)


def test_a_released_state_counts_on_whether_or_not_the_script_repeats_its_call():
    saved = DataLoader(Listening(1))
    take(saved), take(saved)
    for repeats in (False, True):
        loader = DataLoader(Listening(1))
        loader.load_state_dict(forged(saved.state_dict(), datasets=[[10, 10]]))
        if repeats:
            loader.dataset.set_epoch(10)
        assert [take(loader)[0][0] for _ in loader.epochs(4)] == [12, 13]


def test_a_damaged_record_is_refused():
    loader = DataLoader(Listening(2))
    for damage in (["4"], {"values": 3}):
        with pytest.raises(StateError, match="dataset's epoch"):
            loader.load_state_dict(forged(loader.state_dict(), datasets=[damage]))


def test_what_a_dataset_does_to_itself_names_no_epoch():
    class Counts(Stream):
        def __iter__(self):
            self.epoch += 5
            return super().__iter__()

    class Restores(Stream):
        def __iter__(self):
            try:
                yield from super().__iter__()
            finally:
                self.epoch = 40

        def state_dict(self):
            return {"size": self.size}

        def load_state_dict(self, state):
            self.size, self.epoch = state["size"], 50

    class Rewinds(Derives):
        at = 0

        def set_epoch(self, epoch):
            self.offset, self.at = 100 * epoch, 0

        def __getitem__(self, index):
            self.at += 1
            return super().__getitem__(index)

    assert seen(DataLoader, Counts(2), [None] * 3) == [5, 6, 7]
    assert seen(DataLoader, Rewinds(4), [None] * 3) == [0, 1, 2]
    loader = DataLoader(Restores(20), 2)
    loader.load_state_dict(DataLoader(Restores(40), 2).state_dict())
    assert [take(loader, 2)[0][0] for _ in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("kind", [Listening, Derives])
def test_nor_does_another_attribute_that_the_loop_changes(kind):
    loader, found = DataLoader(kind(1)), []
    for epoch in range(3):
        loader.dataset.stage = epoch
        found += flat(take(loader))
    assert found == [0, 1, 2]


@pytest.mark.parametrize("named", [None, 10])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: data.Subset(rows, range(3))])
def test_a_preview_or_another_loader_inside_the_loop_leaves_it(named, wrap):
    dataset = Dated(3)
    loader, other = DataLoader(wrap(dataset)), DataLoader(wrap(dataset))
    if named is not None:
        dataset.set_epoch(named)
    for epoch in range(3):
        for batch in loader:
            assert batch.item() == (named or epoch)
            if loader.position:
                assert flat(take(loader.preview())) == [named or epoch] * 3
            take(other)


@pytest.mark.parametrize("named", [None, 10])
def test_a_copy_of_a_loader_goes_on_like_the_original(named):
    loader = DataLoader(Dated(1), shuffle=True)
    if named:
        loader.dataset.set_epoch(named)
    take(loader), take(loader)
    for other in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)), loader):
        assert take(other) == [[named or 2]]


@pytest.mark.parametrize("kind", [Listening, Dated, Stream])
def test_the_dataset_and_its_class_stay_as_they_are(kind):
    dataset, other = kind(2), kind(2)
    classes = [dict(vars(each)) for each in kind.__mro__]
    loader = DataLoader(dataset)
    assert pickle.dumps(dataset) == pickle.dumps(other)
    take(loader), take(loader), other.set_epoch(1)
    assert vars(dataset) == vars(other)
    for each, before in zip(kind.__mro__, classes, strict=True):
        assert vars(each).keys() - {"__slotnames__"} == before.keys() - {"__slotnames__"}
        assert all(vars(each)[name] is value for name, value in before.items())
