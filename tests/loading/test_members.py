"""`preview`, `split`, subclasses, and states that cannot be right."""

import json
import random

import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, DataWarning, ShardedStream, StateError, Topology
from tests.loading.test_stateful_dataset import Drawing
from tests.support import streams
from tests.support.data import Countdown, Noisy, Rows, flat, loaders_of, take
from tests.support.ranks import run_ranks
from tests.test_golden import Resuming

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(12), 2, shuffle=True, topology=Topology(1, 2)),
    "workers": lambda: DataLoader(Noisy(9), 3, True, num_workers=1, persistent_workers=True),
    "foreign": lambda: DataLoader(Rows(9), 3, sampler=Countdown(9)),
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
        DataLoader(streams.Continues(6 + 2 * rank), 2, shard=False),
        DataLoader(Rows(12), 2, shuffle=True),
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
            super().__init__(dataset, 2, shuffle=True)
            self.epoch = 100

        def __iter__(self):
            self.epoch += 1
            return super().__iter__()

    loader, plain = Mine(Rows(8)), DataLoader(Rows(8), 2, shuffle=True)
    assert [take(loader), take(loader)] == [take(plain), take(plain)]
    assert (loader.seed, loader.split, loader.epoch) == ("mine", "train", 102)
    assert loader.state_dict() == plain.state_dict()
    with pytest.raises(AttributeError, match="set_epoch"):
        plain.epoch = 3


def test_a_subclasss_get_iterator_is_used_or_told_of():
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
        with pytest.warns(DataWarning, match="_get_iterator"):
            take(kind(Rows(4), 2))


@pytest.mark.parametrize("arguments", [{"shuffle": True}, {"sampler": Countdown(40)}])
@pytest.mark.parametrize("edit", [{"position": 16}, {"step": 5}, {"step": 10**15}])
def test_a_position_that_its_history_contradicts_is_refused(arguments, edit):
    loader = DataLoader(Rows(40), 4, **arguments)
    take(loader, 3)
    with pytest.raises(StateError, match="damaged"):
        DataLoader(Rows(40), 4, **arguments).load_state_dict({**loader.state_dict(), **edit})


@pytest.mark.parametrize("count", ["batches", "laps"])
def test_a_streams_absurd_count_is_refused(count):
    loader = DataLoader(streams.CountsPasses(12), 2)
    take(loader), take(loader, 3)
    state = loader.state_dict()
    extra = json.loads(state["extra"])
    mark = extra["marks"][0]
    mark["origin"][1], mark["batches"] = (10**9, 3) if count == "laps" else (1, 10**9)
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict({**state, "extra": json.dumps(extra)})


def padded(row):
    return [1, *(100 * row + token for token in range(40)), *[0] * 471]


PADDED = {
    "list": padded,
    "tensor": lambda row: torch.eye(1000)[3 * row + 1],
    "image": lambda row: torch.zeros(2**16).index_fill(0, torch.tensor(row + 1), 1),
    "text": lambda row: f"a{chr(65 + row)}{' ' * 2000}",
}


@pytest.mark.parametrize("form", PADDED)
def test_rows_that_are_mostly_padding_are_told_apart(form):
    class Unseeded(streams.Plain):
        def __iter__(self):
            return map(PADDED[form], random.SystemRandom().sample(range(40), 40))

    class Late(streams.Lags):
        def make(self, row):
            return PADDED[form](row)

    def resumed(kind):
        loader, other = (DataLoader(kind(40), 4, collate_fn=repr) for _ in range(2))
        batches = iter(loader)
        next(batches), next(batches)
        other.load_state_dict(loader.state_dict())
        return list(other), list(batches)

    with pytest.raises(StateError, match="does not give the samples"):
        resumed(Unseeded)
    rest, expected = resumed(Late)
    assert rest == expected


@pytest.mark.parametrize("stream", [streams.Lags, streams.Continues])
@pytest.mark.parametrize(("run", "batch_size"), [(16, 4), (3, 4), (7, 1)])
def test_runs_of_equal_rows_resume_exactly(stream, run, batch_size):
    class Repeats(stream):
        def make(self, row):
            return row // run

    streams.check_resumes(lambda: DataLoader(Repeats(32), batch_size), 1, range)


def _padding(rank, workers):
    def make():
        stream = streams.Continues((60, 12)[rank], first=100 * rank)
        return DataLoader(stream, 2, shard=False, num_workers=workers)

    with pytest.warns(DataWarning, match="ran out") if rank else torch.no_grad():
        return streams.check_resumes(make, 1, lambda steps: [6, 15])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_short_stream_is_padded_with_all_its_rows_in_turn(workers):
    _, short = run_ranks(2, _padding, workers)
    rows = flat(step[0] for step in short)
    assert [rows.count(row) for row in range(100, 112)] == [5] * 12
    assert [step[4] for step in short] == [0] * 6 + [2] * 24
