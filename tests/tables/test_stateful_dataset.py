"""Map-style datasets whose own state changes as they are read."""

import multiprocessing
import os
import random
import signal

import pytest
from torch.utils.data import get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from seekloader import DataLoader, Driver, StateError, Topology
from seekloader.state.joining import merge
from tests.support.data import Rows, flat, global_steps, loaders_of, take, through_json
from tests.support.streams import check_resumes, run


class Drawing(Rows):
    """Each row has a draw from the dataset's own generator in its thousands."""

    def __init__(self, size):
        super().__init__(size)
        self.generator = random.Random(3)

    def __getitem__(self, index):
        info = get_worker_info()
        assert info is None or info.dataset is self
        return index + 1000 * self.generator.randrange(10**6)

    def state_dict(self):
        return {"generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.generator.setstate(state["generator"])


class Reseeded(Drawing):
    def set_epoch(self, epoch):
        self.generator.seed(epoch)


class Curriculum(Rows):
    """Only the training loop changes its state, and with it the length."""

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


@pytest.mark.parametrize("dataset", [Drawing, Reseeded])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_resume_is_exact(dataset, workers, persistent):
    def make():
        arguments = {"num_workers": workers, "persistent_workers": persistent}
        return DataLoader(dataset(14), 3, shuffle=True, **arguments)

    check_resumes(make, 2, (lambda steps: [0, 3, 4, 5]) if workers else None)


@pytest.mark.parametrize(("workers", "rng"), [(0, "batch"), (2, None)])
def test_the_batches_are_torchdatas_where_its_workers_would_not_repeat_each_other(workers, rng):
    ours = DataLoader(Drawing(14), 3, num_workers=workers, rng=rng)
    theirs = StatefulDataLoader(Drawing(14), 3, num_workers=workers)
    assert [take(ours), take(ours)] == [take(theirs), take(theirs)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_changes_nothing(workers):
    loaders = [DataLoader(Drawing(14), 3, num_workers=workers, seed=0) for _ in range(2)]
    next(iter(loaders[0]))
    assert run(loaders[0], 1) == run(loaders[1], 1)


def test_a_peek_changes_nothing_in_a_later_epoch_either():
    loaders = [DataLoader(Drawing(14), 3, seed=0) for _ in range(2)]
    next(iter(loaders[0]))
    for loader in loaders:
        loader.set_epoch(3)
    assert take(loaders[0]) == take(loaders[1])


def test_a_state_that_is_repaired_after_the_first_batch_has_failed_stays_so():
    class Short(Curriculum):
        def __getitem__(self, index):
            return index // (self.size > 4)

    loader = DataLoader(Short(4), 3)
    with pytest.raises(ZeroDivisionError):
        take(loader)
    loader.dataset.size = 6
    assert take(loader) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_a_killed_workers_state_is_not_lost():
    armed = multiprocessing.RawValue("b", True)

    class Fatal(Drawing):
        def __getitem__(self, index):
            if index == 20 and armed.value:
                armed.value = False
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__getitem__(index)

    expected = take(DataLoader(Drawing(30), 3, num_workers=2, seed=0))
    assert take(DataLoader(Fatal(30), 3, num_workers=2, seed=0)) == expected
    assert not armed.value


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 2])
def test_skips_and_replaced_rows(workers):
    class Flawed(Drawing):
        def __getitem__(self, index):
            return 1 // (index != 10) * super().__getitem__(index)

    def make():
        return DataLoader(Flawed(21), 3, num_workers=workers, max_errors=1)

    loader, resumed = make(), make()
    batches = iter(loader)
    next(batches), next(batches)
    loader.skip(3)
    resumed.load_state_dict(through_json(loader.state_dict()))
    rest = take(batches)
    assert len(rest) == 4 and take(resumed) == rest


def test_each_rank_gets_its_own_state_back_and_no_other():
    def make(rank, world_size=2, **arguments):
        return DataLoader(Drawing(20), 2, topology=Topology(rank, world_size), **arguments)

    loaders = [make(0), make(1)]
    loaders[1].dataset.generator.seed(4)
    passes = [iter(loader) for loader in loaders]
    for each in passes * 2:
        next(each)
    states = [through_json(loader.state_dict()) for loader in loaders]
    assert Driver(loaders[0]).info.source.per_rank
    for loader, state, fix in [
        (make(1), states[0], "on every rank"),
        (make(0, 3), merge(states), "world size 2"),
        (make(0, num_workers=2), states[0], "num_workers=0"),
    ]:
        before = loader.state_dict()
        with pytest.raises(StateError, match=fix):
            loader.load_state_dict(state)
        assert loader.state_dict() == before
    for rank in range(2):
        loader = make(rank)
        loader.load_state_dict(merge(states))
        assert take(loader) == take(passes[rank])


def test_between_epochs_another_layout_is_refused_only_if_a_state_would_be_lost():
    def saved(**arguments):
        take(loader := DataLoader(Drawing(8), 2, **arguments))
        return loader.state_dict(), loader.dataset.generator.getstate()

    for state, generator in (saved(), saved(num_workers=1)):
        loader = DataLoader(Drawing(8), 2, topology=Topology(1, 2))
        loader.load_state_dict(state)
        assert loader.dataset.generator.getstate() == generator
    state, _ = saved(num_workers=1, persistent_workers=True)
    with pytest.raises(StateError, match="num_workers=1 would be lost"):
        DataLoader(Drawing(8), 2).load_state_dict(state)
    (loader := DataLoader(Drawing(8), 2, checks=False)).load_state_dict(state)
    assert len(take(loader)) == 4


def test_a_state_that_reading_leaves_alone_loads_on_any_layout():
    loader = DataLoader(Curriculum(8), 4, num_workers=1)
    take(loader)
    loader.dataset.size = 20
    take(loader, 2)
    resumed = loaders_of(2, Curriculum(8), batch_size=3)
    for each in resumed:
        each.load_state_dict(loader.state_dict())
    assert flat(global_steps(resumed)) == list(range(8, 20))


def test_a_refused_state_leaves_the_dataset_as_it_was():
    saved = DataLoader(Drawing(9), 3)
    take(saved, 2)
    loader = DataLoader(Drawing(12), 3)
    with pytest.raises(StateError, match="length 9"):
        loader.load_state_dict(saved.state_dict())
    assert take(loader) == take(DataLoader(Drawing(12), 3))
