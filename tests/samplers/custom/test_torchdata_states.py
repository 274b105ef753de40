"""States of the real StatefulDataLoader, opened and compared with how torchdata itself goes on."""

import copy
import io
import json
import subprocess
import sys

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as torchdata_samplers

import seekloader
from seekloader import DataLoader, StateError, Topology
from tests.support.data import Rows, flat, global_steps, interleave, loaders_of, take, through_json
from tests.support.ranks import run_ranks
from tests.support.states import fields, forged

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

ROWS = Rows(22)


def seeded(seed=5):
    return torch.Generator().manual_seed(seed)


def record(loader, epochs=2):
    """Each epoch's batches, and its states: after each batch, and then after the loop."""
    found = []
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        batches, states = [], []
        for batch in loader:
            batches.append(torch.as_tensor(batch).reshape(-1).tolist())
            states.append(copy.deepcopy(loader.state_dict()))
        found.append((batches, [*states, copy.deepcopy(loader.state_dict())]))
    return found


def state_after(steps, dataset=ROWS, **arguments):
    loader = StatefulDataLoader(dataset, **{"batch_size": 4, **arguments})
    take(loader, steps)
    return loader.state_dict()


def rest_of(loader, epoch):
    loader.set_epoch(epoch)
    return take(loader)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "workers",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 1, "persistent_workers": True},
        {"num_workers": 1, "snapshot_every_n_steps": 4},
    ],
    ids=str,
)
def test_every_state_finishes_its_epoch_and_goes_on_in_our_order(workers, shuffle, drop_last):
    arguments = {"batch_size": 4, "shuffle": shuffle, "drop_last": drop_last}
    old = StatefulDataLoader(ROWS, generator=seeded(), **arguments, **workers)
    for epoch, (batches, states) in enumerate(record(old)):
        ours = DataLoader(ROWS, **arguments, seed=2)
        ours.seek(epoch + 1)
        following = take(ours)
        for done, state in enumerate(states, 1):
            named, unnamed = (DataLoader(ROWS, **arguments, seed=2) for _ in range(2))
            for loader in (named, unnamed):
                loader.load_state_dict(state, epoch=epoch, batch_size=4)
            assert rest_of(named, epoch) == batches[done:]
            assert rest_of(named, epoch + 1) == following
            assert unnamed.epoch == epoch + (done >= len(batches))
            assert take(unnamed) == (batches[done:] or following)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "kind", [data.DistributedSampler, torchdata_samplers.StatefulDistributedSampler]
)
def test_a_distributed_state_resumes_on_other_ranks(kind, shuffle, workers):
    rows = Rows(25)  # Three ranks pad it.

    def sampler(rank, world_size):
        return kind(rows, world_size, rank, shuffle=shuffle, seed=3)

    runs = [
        record(
            StatefulDataLoader(rows, 2, sampler=sampler(rank, 3), num_workers=workers * (not rank))
        )
        for rank in range(3)
    ]
    for epoch in range(2):
        order = interleave([flat(run[epoch][0]) for run in runs])[:25]
        for done, state in enumerate(runs[0][epoch][1], 1):
            for world_size in (1, 2, 3):
                loaders = [
                    DataLoader(rows, 3, sampler=sampler(rank, world_size))
                    for rank in range(world_size)
                ]
                for loader in loaders:
                    loader.load_state_dict(state, epoch=epoch, world_size=3)
                    loader.sampler.set_epoch(epoch)
                assert flat(global_steps(loaders)) == order[6 * done :]


def test_a_borrowed_epoch_is_saved_again_and_resumed_on_any_layout():
    batches, states = record(StatefulDataLoader(ROWS, 4, shuffle=True), 3)[2]
    loader = DataLoader(ROWS, 3, shuffle=True, num_workers=1, seed=9)
    loader.load_state_dict(states[0], epoch=2)
    seen = flat(take(loader, 2))
    saved = through_json(loader.state_dict())
    assert set(saved) == set(DataLoader(ROWS).state_dict())

    loaders = loaders_of(2, ROWS, batch_size=2, shuffle=True)
    for resumed in loaders:
        resumed.load_state_dict(saved)
        assert fields(resumed.state_dict()) == fields(saved) | {"split": True}
    assert batches[0] + seen + flat(global_steps(loaders)) == flat(batches)
    ours = DataLoader(ROWS, 4, shuffle=True, seed=9)
    ours.seek(3)
    assert global_steps(loaders) == take(ours)

    later = DataLoader(ROWS, 4, shuffle=True)
    later.load_state_dict(through_json(loaders[0].state_dict()))
    assert later.indices_at(0) + later.indices_at(1) == seen


def test_loading_one_of_our_states_ends_the_borrowing_and_ignores_the_keywords():
    loader = DataLoader(ROWS, 4, shuffle=True, seed=0)
    fresh = loader.state_dict()
    loader.load_state_dict(state_after(2, shuffle=True), epoch=0)
    loader.load_state_dict(fresh, epoch=7, world_size=3)
    assert loader.state_dict() == fresh
    assert take(loader) == take(DataLoader(ROWS, 4, shuffle=True, seed=0))


@pytest.mark.parametrize("keep", [False, True], ids=["our sampler", "torchdata's sampler"])
@pytest.mark.parametrize(
    "settings", [{}, {"num_samples": 50}, {"replacement": True, "num_samples": 70}], ids=str
)
def test_each_setting_of_torchdatas_random_sampler(settings, keep):
    def theirs(seed):
        return torchdata_samplers.RandomSampler(ROWS, generator=seeded(seed), **settings)

    def build():
        return DataLoader(
            ROWS, 8, sampler=theirs(1) if keep else seekloader.RandomSampler(ROWS, **settings)
        )

    _, (batches, states), (following, _) = record(StatefulDataLoader(ROWS, 8, sampler=theirs(5)), 3)
    for done, state in enumerate(states, 1):
        loader, again = build(), build()
        loader.load_state_dict(state, epoch=1)
        again.load_state_dict(through_json(loader.state_dict()))
        for resumed in (loader, again):
            assert rest_of(resumed, 1) == batches[done:]
            assert (rest_of(resumed, 2) == following) is keep


def test_a_state_that_torchdata_itself_had_resumed_from():
    old = StatefulDataLoader(ROWS, 4, shuffle=True, num_workers=1)
    old.load_state_dict(state_after(1, shuffle=True, num_workers=1))
    batches, states = record(old, 1)[0]
    loader = DataLoader(ROWS, 4, shuffle=True)
    loader.load_state_dict(states[1], epoch=0)
    assert take(loader) == batches[2:]


def test_a_state_saved_before_the_first_batch():
    old = StatefulDataLoader(ROWS, 4, shuffle=True)
    file = io.BytesIO()
    torch.save(old.state_dict(), file)
    loader = DataLoader(ROWS, 4, shuffle=True)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue())), epoch=0)
    assert take(loader) == take(old)


def test_unbatched_states():
    batches, states = record(StatefulDataLoader(ROWS, None, shuffle=True), 1)[0]
    loader = DataLoader(ROWS, None, shuffle=True)
    loader.load_state_dict(states[4], epoch=0)
    assert list(loader) == flat(batches[5:])


def test_a_list_of_indices_as_the_sampler():
    order = list(range(21, -1, -1))
    loader, again = (DataLoader(ROWS, 3, sampler=order) for _ in range(2))
    loader.load_state_dict(state_after(2, sampler=order), epoch=1)
    again.load_state_dict(through_json(loader.state_dict()))
    assert flat(take(loader)) == flat(take(again)) == order[8:]


class Countdown(data.Sampler):
    """Each epoch starts one row further down. It keeps its own place."""

    def __init__(self):
        self.laps = self.given = 0

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        while self.given < len(ROWS):
            self.given += 1
            yield (-self.given - self.laps) % len(ROWS)
        self.laps, self.given = self.laps + 1, 0

    def state_dict(self):
        return {"laps": self.laps, "given": self.given}

    def load_state_dict(self, state):
        self.laps, self.given = state["laps"], state["given"]


@pytest.mark.parametrize("batch_size", [2, 4])
@pytest.mark.parametrize("make", [Countdown, lambda: seekloader.RandomSampler(ROWS, seed=4)])
def test_a_sampler_with_a_state_of_its_own_takes_it_back(make, batch_size):
    old = StatefulDataLoader(ROWS, batch_size, sampler=make())
    _, (batches, states), (following, _) = record(old, 3)
    for done, state in enumerate(states, 1):
        loader, again = (DataLoader(ROWS, batch_size, sampler=make()) for _ in range(2))
        loader.load_state_dict(state, epoch=1)
        again.load_state_dict(through_json(loader.state_dict()))
        for resumed in (loader, again):
            assert rest_of(resumed, 1) == batches[done:]
            assert rest_of(resumed, 2) == following


def refused(loader, state, match, **given):
    before = loader.state_dict()
    with pytest.raises(StateError, match=match):
        loader.load_state_dict(state, **given)
    assert loader.state_dict() == before


def test_what_the_state_lacks_is_asked_for_by_name():
    def sampler():
        return data.DistributedSampler(ROWS, 2, 0)

    refused(DataLoader(ROWS, 4), state_after(1), r"\(state, epoch=\.\.\.\)")
    split = state_after(1, sampler=sampler())
    refused(DataLoader(ROWS, 4, sampler=sampler()), split, r"epoch=\.\.\., world_size=\.\.\.\)")
    several = DataLoader(ROWS, 4, topology=Topology(0, 2))
    refused(several, state_after(1), r"\(state, world_size=\.\.\.\)", epoch=0)

    in_threes = data.BatchSampler(data.SequentialSampler(ROWS), 3, False)
    counted = state_after(2, batch_size=1, batch_sampler=in_threes)
    loader = DataLoader(ROWS, batch_sampler=in_threes)
    refused(loader, counted, r"\(state, batch_size=\.\.\.\)", epoch=0)
    loader.load_state_dict(counted, epoch=0, batch_size=3)
    assert flat(take(loader)) == list(range(6, 22))


def test_an_order_that_cannot_be_recovered_is_refused():
    shuffled, plain = state_after(2, shuffle=True), state_after(2)
    refused(DataLoader(ROWS, 4), shuffled, "shuffle=True", epoch=0)
    refused(DataLoader(ROWS, 4, shuffle=True), plain, r"no order.*seek\(3, 8\)", epoch=3)
    torchs = state_after(2, sampler=data.RandomSampler(ROWS))
    refused(DataLoader(ROWS, 4, sampler=data.RandomSampler(ROWS)), torchs, "no order", epoch=0)
    refused(DataLoader(ROWS, 4), state_after(2, sampler=Countdown()), "state of a sampler", epoch=0)
    refused(DataLoader(ROWS, 4, shuffle=True), shuffled, "of its own", epoch=0, world_size=2)
    refused(DataLoader(ROWS, 4, shard=False), plain, "does not split", epoch=0, world_size=2)
    refused(DataLoader(Rows(7), 4), plain, "8 samples.*only 7", epoch=0)
    refused(DataLoader(ROWS, 4), plain, "4 rank.*only 22", epoch=0, world_size=4)


def test_an_unknown_order_is_no_obstacle_at_an_epochs_end():
    _, states = record(StatefulDataLoader(ROWS, 4, sampler=data.RandomSampler(ROWS)), 1)[0]
    for state in states[-2:]:
        loader = DataLoader(ROWS, 4, sampler=data.RandomSampler(ROWS))
        loader.load_state_dict(state, epoch=2, step=18)
        assert sorted(flat(take(loader))) == list(range(22))
        assert loader.last_batch[:2] == (3, 23)


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(22))


class Remembering(Rows):
    def state_dict(self):
        return {"level": 1}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_own_state_is_not_dropped(workers):
    loader = DataLoader(ROWS, 4)
    refused(loader, state_after(1, Stream(), num_workers=workers), "IterableDataset", epoch=0)
    refused(loader, state_after(1, Remembering(22), num_workers=workers), "dataset_state", epoch=0)


def test_damaged_states_are_refused():
    state, loader = state_after(2, shuffle=True), DataLoader(ROWS, 4, shuffle=True)
    inner = state["_sampler_iter_state"]
    for change in (
        {"_sampler_iter_yielded": -1},
        {"_iterator_finished": None},
        {"_snapshot": 3},
        {"_sampler_iter_state": {**inner, "samples_yielded": 9}},
        {"_sampler_iter_state": {**inner, "sampler_iter_state": {"yielded": 8, "generator": 1}}},
    ):
        refused(loader, {**state, **change}, "damaged", epoch=0)
    loader.load_state_dict(state, epoch=0)
    saved, loader = loader.state_dict(), DataLoader(ROWS, 4, shuffle=True)
    for borrowed in (1, {"library": "torchdata", "epoch": 0}):
        refused(loader, forged(saved, borrowed=borrowed), "damaged")
    borrowed = fields(saved)["borrowed"]
    refused(loader, forged(saved, borrowed=borrowed | {"digest": "0"}), "does not draw the order")
    in_order = DataLoader(ROWS, 4)
    refused(in_order, forged(in_order.state_dict(), borrowed=borrowed), "damaged")


def test_a_run_that_was_split_goes_on_split_with_one_seed():
    in_order = state_after(2, batch_size=2, sampler=data.DistributedSampler(ROWS, 2, 0, False))
    native = state_after(2, sampler=seekloader.RandomSampler(ROWS, seed=1, topology=Topology(0, 2)))
    shuffled = state_after(2, shuffle=True)

    def run(rank):
        torch.manual_seed(rank)
        plain, own = DataLoader(ROWS, 1), DataLoader(ROWS, 1, shuffle=True)
        with pytest.raises(StateError, match="world_size"):
            plain.load_state_dict(in_order, epoch=0)
        plain.load_state_dict(in_order, epoch=0, world_size=2)
        own.load_state_dict(native)
        split = DataLoader(ROWS, 1, shuffle=True, shard=True)
        for turn in range(2):  # One rank has loaded before the other begins to.
            if turn == rank:
                split.load_state_dict(shuffled, epoch=0, world_size=1)
            torch.distributed.barrier()
        return [flat(take(each)) for each in (plain, own, split, split)]

    plain, own, rest, following = map(interleave, zip(*run_ranks(2, run, timeout=50), strict=True))
    assert plain == list(range(8, 22))
    assert own == list(seekloader.RandomSampler(ROWS, seed=1))[16:]
    assert len(set(rest)) == 14 and sorted(following) == list(range(22))


def test_a_named_epoch_with_no_step_left_is_empty_and_the_next_comes_once():
    loader = DataLoader(ROWS, 4, drop_last=True, shuffle=True)
    take(loader, 4)
    resumed = DataLoader(ROWS, 8, drop_last=True, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert [len(rest_of(resumed, epoch)) for epoch in range(2)] == [0, 2]
    assert resumed.epoch == 2


def test_a_golden_state_opens_without_torchdata():
    script = """
import json, sys
sys.modules["torchdata"] = None
import seekloader, torch
loader = seekloader.DataLoader(range(10), 2, shuffle=True)
generator = torch.Generator().manual_seed(5).get_state()
sampler = dict(samples_yielded=4, sampler_iter_state=dict(yielded=4, generator=generator))
state = dict(_index_sampler_state=None, _sampler_iter_state=sampler, _sampler_iter_yielded=2)
loader.load_state_dict(dict(state, _iterator_finished=False), epoch=1)
borrowed = seekloader.state.format.decode(loader.state_dict()).borrowed
borrowed["generator"]["$"].pop()  # The packed bytes may differ between builds of zlib.
print(json.dumps([borrowed, torch.cat(list(loader)).tolist()]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    generator = {"$": ["tensor", "uint8", [5056]]}
    assert json.loads(done.stdout) == [
        {"library": "torchdata", "epoch": 1, "generator": generator, "digest": "d3584ebba401e64f"},
        [3, 5, 0, 2, 8, 7],
    ]
