"""`preview`, `split`, subclasses, and states that cannot be right."""

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, ShardedStream, StateError, Topology
from tests.support import streams
from tests.support.data import Countdown, Noisy, Resuming, Rows, flat, loaders_of, take
from tests.support.ranks import run_ranks
from tests.tables.test_stateful_dataset import Drawing

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(12), 2, shuffle=True, topology=Topology(1, 2), seed=0),
    "workers": lambda: DataLoader(Noisy(9), 3, True, num_workers=1, persistent_workers=True),
    "custom": lambda: DataLoader(Rows(9), 3, sampler=Countdown(9)),
    "stateful sampler": lambda: DataLoader(Rows(20), 7, sampler=Resuming()),
    "generator": lambda: DataLoader(
        Rows(9), 3, sampler=data.RandomSampler(range(9), generator=torch.Generator())
    ),
    "stream": lambda: DataLoader(streams.Noisy(9), 3),
    "stateful stream": lambda: DataLoader(streams.Restarts(9), 3),
    "stream with workers": lambda: DataLoader(streams.Continues(9), 3, num_workers=2),
    "sharded": lambda: DataLoader(ShardedStream([range(4), range(4, 9)], iter), 3),
    "uncommitted": lambda: DataLoader(Rows(9), 3, shuffle=True, auto_commit=False),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_preview_shows_the_epoch_and_moves_nothing(name):
    plain, loader = LOADERS[name](), LOADERS[name]()
    for each in (plain, loader):
        torch.manual_seed(0)
        each.seed  # noqa: B018
    for _ in range(2):
        expected, seen = take(plain), []
        assert take(loader.preview()) == expected
        for batch in loader:
            seen.append(batch.tolist())
            if len(seen) == 2:
                before = loader.state_dict(), loader.last_batch
                assert take(loader.preview()) == expected
                assert (loader.state_dict(), loader.last_batch) == before
        assert seen == expected


def test_a_preview_leaves_a_datasets_own_state_alone():
    loader, seen = DataLoader(Drawing(9), 3), []
    for batch in loader:
        seen.append(batch.tolist())
        assert [row % 1000 for row in flat(take(loader.preview()))] == list(range(9))
    assert seen == take(DataLoader(Drawing(9), 3))


def _preview_on_one_rank(rank):
    loaders = [
        DataLoader(streams.Continues(6 + 2 * rank), 2, shard=False, tail="pad"),
        DataLoader(Rows(12), 2, shuffle=True, shard=True),
        DataLoader(ShardedStream([range(5), range(5, 12)], iter), 2),
    ]
    shown = [take(loader.preview()) for loader in loaders] if rank == 0 else None
    return shown, [take(loader) for loader in loaders]


def test_one_rank_may_preview_alone():
    (shown, trained), _ = run_ranks(2, _preview_on_one_rank)
    assert shown == [trained[0][:3], *trained[1:]]


@pytest.mark.parametrize("dataset", [Rows(8), streams.Plain(8)], ids=["rows", "stream"])
def test_split_chooses_which_rows_of_a_step_a_rank_gets(dataset):
    def first(split):
        loaders = loaders_of(2, dataset, batch_size=2, shard=True, split=split)
        return [take(loader)[0] for loader in loaders]

    assert first(None) == first("stride") == [[0, 2], [1, 3]]
    assert first("block") == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match="split must be one of"):
        first("whole")


def test_a_subclass_may_use_our_names_for_attributes_of_its_own():
    class Mine(DataLoader):
        def __init__(self, dataset):
            self.seed, self.split = "mine", "train"
            super().__init__(dataset, 2, shuffle=True, seed=0)
            self.epoch = 100

        def __iter__(self):
            self.epoch += 1
            return super().__iter__()

    loader, plain = Mine(Rows(8)), DataLoader(Rows(8), 2, shuffle=True, seed=0)
    assert [take(loader), take(loader)] == [take(plain), take(plain)]
    assert (loader.seed, loader.split, loader.epoch) == ("mine", "train", 102)
    assert loader.state_dict() == plain.state_dict()
    with pytest.raises(AttributeError, match="set_epoch"):
        plain.epoch = 3


def test_a_subclasss_get_iterator_is_used_or_refused():
    class Doubles(DataLoader):
        def _get_iterator(self):
            return (2 * batch for batch in super()._get_iterator())

    class Torchs(data.DataLoader):
        def _get_iterator(self):
            return (2 * batch for batch in super()._get_iterator())

    class Bypasses(DataLoader):
        def _get_iterator(self):
            return data.DataLoader._get_iterator(self)

    for kind in (Doubles, type("Both", (Torchs, DataLoader), {})):
        loader = kind(Rows(4), 2)
        assert (take(loader), loader.epoch) == ([[0, 2], [4, 6]], 1)
    for kind in (Bypasses, type("Hidden", (DataLoader, Torchs), {})):
        with pytest.raises(TypeError, match="_get_iterator"):
            take(kind(Rows(4), 2))


@pytest.mark.parametrize("arguments", [{"shuffle": True}, {"sampler": Countdown(40)}])
@pytest.mark.parametrize("edit", [{"position": 16}, {"step": 5}, {"step": 10**15}])
def test_a_position_that_its_history_contradicts_is_refused(arguments, edit):
    loader = DataLoader(Rows(40), 4, **arguments)
    take(loader, 3)
    with pytest.raises(StateError, match="damaged"):
        DataLoader(Rows(40), 4, **arguments).load_state_dict({**loader.state_dict(), **edit})


def test_a_subclass_may_always_save_the_gathered_state():
    class Gathering(DataLoader):
        def state_dict(self):
            return self.gather_state()

    def run(rank):
        loader, resumed = (Gathering(Rows(12), 2, shuffle=True, shard=False) for _ in range(2))
        torch.manual_seed(rank)
        take(batches := iter(loader), 2)
        resumed.load_state_dict(loader.state_dict())
        return take(resumed) == take(batches)

    assert run_ranks(2, run) == [True, True]
