"""The epoch rules, the loader's members and torch's arguments, on a stream."""

import copy
import multiprocessing
import pickle
import random
import warnings
from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata.stateful_dataloader import StatefulDataLoader

from seekloader import DataLoader, StateError
from seekloader.sources.fingerprints import fingerprint
from tests.support import streams
from tests.support.data import flat, loaders_of, take, through_json
from tests.support.states import fields, forged
from tests.support.streams import check_resumes, run, shuffled

ROWS = list(range(12))


def in_epoch(epoch):
    return shuffled(ROWS, epoch)


@pytest.mark.parametrize("stream", [streams.Noisy, streams.Continues, streams.Sticky])
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_peek_does_not_count_even_after_a_restore(stream, arguments):
    loader, states = DataLoader(stream(12), 2, seed=0, **arguments), []
    unbroken = run(DataLoader(stream(12), 2, seed=0, **arguments), 2, states)
    next(iter(loader))
    assert run(loader, 2) == unbroken
    loader.load_state_dict(states[2])
    next(iter(loader))
    assert run(loader, 2) == unbroken[3:]


def test_a_pass_left_early_leads_to_the_next_epoch():
    loader = DataLoader(streams.ByEpoch(12), 2)
    take(loader, 2)
    assert flat(take(loader)) == in_epoch(1)


def test_iter_is_lazy_and_set_epoch_keeps_a_restored_place():
    first, loader = (DataLoader(streams.ByEpoch(12), 2) for _ in range(2))
    first.set_epoch(3)
    take(first, 2)
    batches = iter(loader)
    loader.load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="throw away"):
        loader.set_epoch(0)
    loader.set_epoch(3)
    assert flat(take(batches)) == in_epoch(3)[4:]
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(3)
    assert take(loader) == []
    assert flat(take(loader)) == in_epoch(4)


def test_an_iterator_that_is_never_exhausted_rolls_over_and_ends_its_workers():
    before = set(multiprocessing.active_children())
    loader = DataLoader(streams.Sized(12), 2, num_workers=2)
    batches = iter(loader)
    for left in reversed(range(len(loader))):
        assert loader.remaining == left + 1
        next(batches)
        assert (loader.epoch == 1) == (left == 0)
    assert (loader.epoch, loader.position) == (1, 0)
    assert set(multiprocessing.active_children()) <= before
    take(loader, 2)
    assert set(multiprocessing.active_children()) <= before


def test_the_epoch_reaches_the_dataset_here_as_well_as_in_workers():
    loader = DataLoader(streams.ByEpoch(12), 2, num_workers=1)
    loader.set_epoch(4)
    assert flat(take(loader)) == in_epoch(4) and loader.dataset.epoch == 4


def test_a_newer_pass_ends_an_older_one():
    loader = DataLoader(streams.Plain(12), 2)
    older = iter(loader)
    next(older), next(older), next(iter(loader))
    with pytest.raises(RuntimeError):
        next(older)


@pytest.mark.parametrize(
    ("stream", "workers"), [(streams.Noisy, 0), (streams.Continues, 0), (streams.Lopsided, 3)]
)
def test_seek_and_skip_move_by_whole_steps(stream, workers):
    def make():
        return DataLoader(stream(20), 3, num_workers=workers, seed=0)

    unbroken, loader = take(make()), make()
    loader.seek(0, 12)
    assert take(loader) == unbroken[4:]
    loader, seen = make(), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 2:
            loader.skip(6)
            state = through_json(loader.state_dict())
    assert seen == unbroken[:2] + unbroken[4:]
    loader.load_state_dict(state)
    assert take(loader) == unbroken[4:]
    loader.skip(300)
    assert take(loader) == [] and loader.epoch == 2
    with pytest.raises(ValueError, match="multiple of"):
        loader.skip(4)


def test_members_that_a_stream_cannot_have_say_so():
    loader = DataLoader(streams.Plain(12), 4)
    with pytest.raises(TypeError, match="no __len__"):
        len(loader)
    with pytest.raises(TypeError, match="no indices"):
        loader.indices_at(0)
    with pytest.raises(ValueError, match="max_errors needs a map-style"):
        DataLoader(streams.Plain(12), max_errors=1)
    with pytest.raises(ValueError, match="shuffle"):
        DataLoader(streams.Plain(12), shuffle=True)
    assert [loader.gather(batch).tolist() for batch in loader][1] == [4, 5, 6, 7]
    assert tuple(loader.last_batch) == (0, 2, [8, 9, 10, 11], 0)


def test_out_of_order_workers_give_every_row_and_no_state():
    loader = DataLoader(streams.Lopsided(12), 2, num_workers=3, in_order=False)
    assert sorted(flat(take(loader))) == ROWS and loader.epoch == 1
    with pytest.raises(RuntimeError, match="in_order=True"):
        loader.state_dict()


def _shift(worker):
    info = data.get_worker_info()
    assert (info.id, info.num_workers) == (worker, 1)
    info.dataset.first = 100


def test_spawned_persistent_workers_see_their_own_dataset():
    arguments = {"multiprocessing_context": "spawn", "persistent_workers": True, "timeout": 120}
    loader = DataLoader(streams.Continues(4), 2, num_workers=1, worker_init_fn=_shift, **arguments)
    assert take(loader) == take(loader) == [[100, 101], [102, 103]]


class Images(streams.Continues):
    def make(self, row):
        return torch.full((2**17,), float(row))


def test_large_batches_stay_intact_while_they_are_kept():
    arguments = {"batch_size": 2, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(Images(40), **arguments)
    next(iter(loader))
    kept, expected = list(loader), list(data.DataLoader(Images(40), **arguments))
    assert torch.equal(torch.cat(kept), torch.cat(expected))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_may_write_each_batch_into_the_same_memory(workers):
    class Reuses(data.IterableDataset):
        def __iter__(self):
            memory = torch.zeros(2)
            return (memory.fill_(row) for row in ROWS)

    assert take(DataLoader(Reuses(), None, num_workers=workers)) == [[row] * 2 for row in ROWS]


def test_pin_memory_warns_as_torch_does():
    with warnings.catch_warnings(record=True, action="always") as theirs:
        expected = take(data.DataLoader(streams.Plain(4), 2, pin_memory=True))
    with warnings.catch_warnings(record=True, action="always") as ours:
        assert take(DataLoader(streams.Plain(4), 2, pin_memory=True)) == expected
    assert [str(w.message) for w in ours] == [str(w.message) for w in theirs]


class Whole(data.IterableDataset):
    """Every worker gives `rows()`."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows())


@pytest.mark.parametrize(
    "rows",
    [
        lambda: ROWS,
        lambda: ROWS[:1],
        lambda: ({"id": row, "x": torch.rand(())} for row in ROWS),
        lambda: random.sample(ROWS, 12),
        lambda: ((row % 2, float(row)) for row in random.sample(ROWS, 12)),
    ],
    ids=["plain", "one row", "noise", "shuffled", "shuffled with labels"],
)
def test_a_stream_that_ignores_its_workers_raises(rows):
    loader = DataLoader(Whole(rows), 2, num_workers=2, seed=0)
    next(iter(loader))
    with pytest.raises(RuntimeError, match=r"Several workers.*get_worker_info.*checks=False"):
        list(loader)
    theirs = list(data.DataLoader(Whole(rows), 2, num_workers=2))
    assert len(list(DataLoader(Whole(rows), 2, num_workers=2, checks=False))) == len(theirs)


@pytest.mark.parametrize(
    "rows",
    [
        lambda: (torch.randn(2) for _ in ROWS),
        lambda: (random.randrange(2) for _ in ROWS),
        lambda: [0] * 12,
        lambda: ((row % 3, row + 0.5 * data.get_worker_info().id) for row in ROWS),
    ],
    ids=["drawn", "few values", "constant", "same labels"],
)
def test_workers_whose_rows_only_look_alike_run(rows):
    assert len(list(DataLoader(Whole(rows), 2, num_workers=2, seed=0))) == 12


def test_a_datapipe_is_seeded_and_split_by_its_own_filter():
    def pipe():
        return IterableWrapper(ROWS).shuffle().sharding_filter()

    check_resumes(lambda: DataLoader(pipe(), 2), 2)
    with pytest.raises(ValueError, match="same seed="):
        take(loaders_of(2, pipe(), batch_size=2)[0])
    loaders = loaders_of(2, pipe(), batch_size=2, num_workers=2, seed=0)
    rows = flat(flat(take(loader) for loader in loaders))
    assert rows != sorted(rows) == ROWS


def test_what_a_dataset_has_kept_of_the_last_epoch_is_not_left_behind_unasked():
    def change_workers(stream, **arguments):
        loader = DataLoader(stream(12), 2, **arguments)
        take(loader)
        loader.num_workers = 2
        return sorted(flat(take(loader)))

    assert change_workers(streams.Continues) == ROWS
    with pytest.raises(StateError, match="cannot be taken to other ranks or workers"):
        change_workers(streams.Restarts)
    assert change_workers(streams.Restarts, checks=False) == ROWS


def test_a_loader_can_be_copied_in_mid_pass():
    loader = DataLoader(streams.Continues(12), 2)
    batches = iter(loader)
    next(batches), next(batches)
    for clone in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        clone.load_state_dict(clone.state_dict())
        assert flat(take(clone)) == ROWS[4:]


def test_states_of_other_loaders_are_refused():
    loader = DataLoader(streams.Continues(12), 2)
    for workers in (0, 1):
        state = StatefulDataLoader(streams.Continues(12), 2, num_workers=workers).state_dict()
        with pytest.raises(StateError, match="Finish the epoch with torchdata"):
            loader.load_state_dict(state)
    with pytest.raises(StateError, match="'sequential' order"):
        loader.load_state_dict(DataLoader(ROWS).state_dict())
    with pytest.raises(StateError, match="'stream' order"):
        DataLoader(ROWS).load_state_dict(loader.state_dict())


def _damaged(value):
    """Copies of a JSON value, each with one part replaced."""
    yield from ("x", -1, {})
    parts = value.items() if isinstance(value, dict) else ()
    for key, part in enumerate(value) if isinstance(value, list) else parts:
        for other in _damaged(part):
            changed = copy.copy(value)
            changed[key] = other
            yield changed


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_record_is_refused_or_does_no_harm():
    saved = DataLoader(streams.Continues(12), 2)
    take(saved, 2)
    state, refused = saved.state_dict(), 0
    for extra in _damaged(fields(state)["extra"]):
        loader = DataLoader(streams.Continues(12), 2)
        try:
            loader.load_state_dict(forged(state, extra=extra))
            assert flat(take(loader)) == ROWS[4:]
        except StateError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("count", ["laps", "batches"])
def test_an_absurd_count_is_refused(count):
    loader = DataLoader(streams.CountsPasses(12), 2)
    take(loader), take(loader, 3)
    state = loader.state_dict()
    extra = fields(state)["extra"]
    mark = extra["marks"][0]
    mark["origin"][1], mark["batches"] = (10**9, 3) if count == "laps" else (1, 10**9)
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(forged(state, extra=extra))


@dataclass
class Sample:
    name: str
    size: int


def test_prints_never_change():
    rows = [
        *(7, "é" * 1000, b"abc", 0.5, [1, [2.5, "x"]], Sample("a", 2), None),
        UserDict(b=torch.arange(1000), a=np.ones((3, 2), np.float32)),
        torch.ones(3, dtype=torch.bfloat16, requires_grad=True),
    ]
    assert [tuple(fingerprint([row]))[1:] for row in rows] == GOLDEN_PRINTS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stream", [streams.Plain, streams.Continues])
def test_states_of_the_first_release_open(stream):
    loader = DataLoader(stream(12), 2)
    loader.load_state_dict({**GOLDEN_STATE, "extra": GOLDEN_RECORDS[stream.__name__]})
    assert flat(take(loader)) == ROWS[4:]


GOLDEN_PRINTS = [
    (1790921346, 0),
    (282694854, 0),
    (891568578, 0),
    (0, 2369388984),
    (3171402773, 2006080509),
    (1202864683, 0),
    (0, 0),
    (1563863965, 702353957),
    (0, 3699134100),
]
GOLDEN_STATE = {
    "format": "seekloader",
    "version": 1,
    "order": "stream",
    "size": 0,
    "params": "{}",
    "seed": 0,
    "epoch": 1,
    "position": 4,
    "step": 8,
    "history": "[]",
    "borrowed": "null",
    "ranks": "[]",
}
GOLDEN_RECORDS = {
    "Plain": (
        '{"shape":[1,2,1,""],"marks":[{"origin":[null,1,true,false,[4,1706252566,0]],"batches":'
        '2,"opening":[4,1706252566,0],"past":[4,1706252566,0],"ahead":[[2,3013688275,0],[2,1579'
        '912849,0]],"own":null,"sequel":null}]}'
    ),
    "Continues": (
        '{"shape":[1,2,1,""],"marks":[{"origin":[null,1,true,false,[4,1706252566,0]],"batches":'
        '2,"opening":[4,1706252566,0],"past":[4,1706252566,0],"ahead":[[2,3013688275,0],[2,1579'
        '912849,0]],"own":[2,{"done":4},null],"sequel":null}]}'
    ),
}
