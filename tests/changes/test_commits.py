import copy
import json
import queue
import random
import threading
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import chain, islice, repeat

import pytest
from torch.utils import data

from seekloader import DataLoader, DataWarning, ShardedStream, StateError, Topology
from seekloader.state import commits
from tests.samplers.natives import NATIVES, loader_around, ranks_of
from tests.support.data import (
    Countdown,
    Counting,
    Noisy,
    Rows,
    flat,
    loaders_of,
    take,
    through_json,
)
from tests.support.ranks import run_ranks
from tests.support.shards import stream_of
from tests.support.states import fields, forged


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 22, info.num_workers) if info else range(22))


class Pairs(data.Sampler):
    """A custom batch sampler whose indices are no integers."""

    def __len__(self):
        return 6

    def __iter__(self):
        return ([(start, n) for n in range(1 + start % 3)] for start in range(6))


class Echo(data.Dataset):
    def __getitem__(self, index):
        return index


KINDS = {
    "shuffled": lambda **k: DataLoader(Noisy(22), 4, True, **k),
    "workers": lambda **k: DataLoader(
        Rows(22), 4, True, num_workers=2, persistent_workers=True, **k
    ),
    "mixture": lambda **k: loader_around(NATIVES["mixture"](22), 22, **k),
    "token budget": lambda **k: loader_around(NATIVES["token-budget"](22), 22, **k),
    "custom": lambda **k: DataLoader(Rows(22), 4, sampler=data.RandomSampler(range(22)), **k),
    "stateful": lambda **k: DataLoader(Counting(22), 4, **k),
    "stateful workers": lambda **k: DataLoader(Counting(22), 4, num_workers=2, **k),
    "shards": lambda **k: DataLoader(stream_of([9, 5, 8], lanes=2), 4, **k),
    "endless shards": lambda **k: DataLoader(
        stream_of([9, 5, 8], endless=True), 4, num_workers=2, **k
    ),
    "stream": lambda **k: DataLoader(Stream(), 4, **k),
    "stream workers": lambda **k: DataLoader(Stream(), 4, num_workers=2, shard=False, **k),
}
KINDS = {name: partial(build, seed=0) for name, build in KINDS.items()}


def endless(loader):
    return (batch.tolist() for batch in chain.from_iterable(repeat(loader)))


@pytest.mark.parametrize("kind", KINDS)
def test_whole_steps_in_order_give_the_state_of_an_ordinary_loop(kind):
    ordinary, batches = KINDS[kind](), []
    states = [ordinary.state_dict()]
    for batch in islice(endless(ordinary), 14):
        batches.append(batch)
        states.append(ordinary.state_dict())

    loader = KINDS[kind](auto_commit=False)
    ahead = endless(loader)
    assert list(islice(ahead, 3)) == batches[:3]
    for step in range(9):
        assert loader.state_dict() == states[step]
        loader.commit()
        assert next(ahead) == batches[step + 3]
    resumed = KINDS[kind](auto_commit=False)
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert list(islice(endless(resumed), 5)) == batches[9:]


@pytest.mark.parametrize("kind", ["stateful", "stream", "shards"])
def test_what_cannot_be_read_again_by_index_is_committed_in_order(kind):
    loader = KINDS[kind](auto_commit=False)
    batches = iter(loader)
    next(batches), next(batches)
    for arguments in [(1,), (0, [1])]:
        with pytest.raises(ValueError, match="Only whole steps"):
            loader.commit(*arguments)
    for move in (lambda: loader.skip(4), lambda: loader.seek(1)):
        with pytest.raises(RuntimeError, match="open"):
            move()
    loader.commit(0, range(4))
    loader.commit(1)
    loader.skip(4)
    assert loader.state_dict()["position"] == 12


def train(build, epochs, seed):
    """Commit rows at random, and resume at random on a new layout. Gives what was trained on."""
    chance, state, trained = random.Random(seed), None, []
    while True:
        loaders = build(chance.randint(1, 3), chance.randint(1, 4))
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        passes = [chain.from_iterable(repeat(one, epochs - one.epoch)) for one in loaders]
        flying, over = [], set()
        for _ in range(chance.randint(3, 60)):
            rank = chance.randrange(len(loaders))
            loader = loaders[rank]
            if chance.random() < 0.3:
                if (batch := next(passes[rank], None)) is None:
                    over.add(rank)
                    continue
                real = batch[: len(batch) - loader.last_batch.padding]
                flying += [(loader, loader.last_batch.step, *row) for row in enumerate(real)]
            elif flying:
                loader, step, place, row = flying.pop(chance.randrange(len(flying)))
                loader.commit(step, [place])
                trained.append(row)
        if len(over) == len(loaders) and not flying:
            return trained
        state = [through_json(loader.state_dict()) for loader in loaders]


@pytest.mark.parametrize("tail", ["pad", "exact"])
@pytest.mark.parametrize("name", ["random", "weighted", "token-budget", "length-grouped"])
def test_rows_in_any_order_over_a_chain_of_resumes(name, tail):
    def build(ranks, batch_size):
        arguments = {"tail": tail, "collate_fn": list, "auto_commit": False, "seed": 0}
        return ranks_of(name, 23, ranks, batch_size, **arguments)

    plain = loader_around(NATIVES[name](23), 23, seed=0)
    expected = Counter(flat(take(plain) + take(plain) + take(plain)))
    for seed in range(6):
        assert Counter(train(build, 3, seed)) == expected


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [
        (lambda size: {"sampler": Countdown(11), "batch_size": size}, list(range(11))),
        (lambda size: {"batch_sampler": Pairs()}, flat(Pairs())),
    ],
    ids=["sampler", "batch sampler"],
)
def test_a_custom_samplers_rows_in_any_order(arguments, rows):
    def build(ranks, size):
        return loaders_of(
            ranks, Echo(), lambda: arguments(size), collate_fn=list, auto_commit=False
        )

    for seed in range(10):
        assert Counter(train(build, 3, seed)) == Counter(rows * 3)


def lists(size=10, batch_size=4, **arguments):
    arguments |= {"collate_fn": list, "auto_commit": False, "seed": 0}
    return DataLoader(Rows(size), batch_size, **arguments)


def resumed(loader, **arguments):
    again = lists(**arguments)
    again.load_state_dict(through_json(loader.state_dict()))
    return again


def test_drop_last_loses_no_listed_row():
    loader = lists(drop_last=True)
    assert list(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    loader.commit(1, [0, 1, 2])
    again = resumed(loader, drop_last=True)
    assert (again.epoch, again.remaining) == (0, 1)
    assert list(again) == [[0, 1, 2, 3]]
    assert list(again) == [[7, 0, 1, 2], [3, 4, 5, 6]]
    assert [again.indices_at(step) for step in (1, 3)] == [[4, 5, 6, 7], [7, 0, 1, 2]]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_change_of_weights_stays_behind_the_open_steps(sharded):
    def build():
        if not sharded:
            return loader_around(NATIVES["mixture"](200), 200, auto_commit=False)
        streams = [stream_of([30, 30], first=2 * number, lanes=2) for number in range(3)]
        return DataLoader(ShardedStream.mix(streams, [5, 3, 2]), 4, auto_commit=False)

    for committed in (0, 1):
        loader = build()
        ahead = endless(loader)
        batches = list(islice(ahead, 3))
        (loader.dataset if sharded else loader.sampler).set_weights([0, 0, 1])
        for _ in range(committed):
            loader.commit()
        state = loader.state_dict()
        batches += islice(ahead, 3)
        again = build()
        again.load_state_dict(through_json(state))
        again.set_epoch(0)
        assert take(again, 6 - committed) == batches[committed:]
        assert "backlogs" not in fields(state)


def test_new_weights_hold_right_after_the_open_rows_of_an_epoch_that_was_left():
    first, loader = (loader_around(NATIVES["mixture"](60), 60, auto_commit=False) for _ in "12")
    batches = take(first, 3)
    first.set_epoch(1)
    loader.load_state_dict(first.state_dict())
    assert sum(loader.sampler.consumed) == 12
    loader.sampler.set_weights([0, 0, 1])
    assert take(loader) == batches
    assert min(flat(take(loader, 2))) >= 40


def test_open_rows_outlast_more_changes_of_weight_than_a_state_keeps():
    loader, again = (loader_around(NATIVES["mixture"](400), 400, auto_commit=False) for _ in "12")
    ahead, batches = endless(loader), []
    for step in range(50):
        batches.append(next(ahead))
        loader.sampler.set_weights([1, 1 + step, 3])
    again.load_state_dict(through_json(loader.state_dict()))
    assert take(again, 53) == batches + list(islice(ahead, 3))


def test_a_peek_leaves_nothing_open():
    loader = lists()
    next(iter(loader))
    for _ in loader:
        loader.commit()
    assert loader.state_dict()["epoch"] == 1
    with pytest.raises(ValueError, match="nothing to commit"):
        loader.commit()


def test_a_committed_batch_is_no_peek():
    loader = lists()
    for _ in loader:
        loader.commit()
        break
    assert next(iter(resumed(loader))) == [4, 5, 6, 7]


def test_padding_may_be_committed_or_not():
    loader = lists(5, topology=Topology(1, 2))
    assert list(loader) == [[1, 3, 0]]
    loader.commit(0, [0, 1])
    assert loader.state_dict()["epoch"] == 1
    loader.commit(0, [2])
    with pytest.raises(ValueError, match="already"):
        loader.commit(0, [2])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "committed already"),
        ((1, [2, 0]), ValueError, "Row 0 of step 1 is committed twice"),
        ((1, [2, 2]), ValueError, "twice"),
        ((1, [4]), ValueError, "not dataset indices"),
        ((2,), ValueError, "not been handed over"),
        ((-1,), ValueError, "at least 0"),
        ((1, 2), TypeError, "sequence"),
        ((1, [True]), TypeError, "integer"),
    ],
)
def test_a_mistake_changes_nothing(arguments, error, message):
    loader = lists()
    batches = iter(loader)
    next(batches), next(batches)
    loader.commit()
    loader.commit(rows=[0])
    state = loader.state_dict()
    with pytest.raises(error, match=message):
        loader.commit(*arguments)
    assert loader.state_dict() == state


def test_other_misuse_is_refused():
    with pytest.raises(RuntimeError, match="auto_commit=False"):
        DataLoader(Rows(4)).commit()
    with pytest.raises(ValueError, match="in_order"):
        lists(in_order=False)
    loader = lists()
    list(loader)
    loader.commit(1)
    with pytest.raises(ValueError, match="before the state was loaded"):
        resumed(loader).commit(0)


def test_an_ordinary_loader_and_a_copy_take_the_open_rows():
    loader = lists()
    list(loader)
    loader.commit(1)
    ordinary = DataLoader(Rows(10), 4)
    ordinary.load_state_dict(loader.state_dict())
    assert flat(take(ordinary)) == [0, 1, 2, 3, 8, 9]
    twin = copy.deepcopy(loader)
    twin.commit()
    assert (flat(resumed(twin)), flat(resumed(loader))) == ([8, 9], [0, 1, 2, 3, 8, 9])


def test_a_loop_that_never_commits_is_told_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(commits, "MAX_OPEN_STEPS", 100)
    loader = lists(40, 1, rng=None)
    with pytest.warns(DataWarning, match="commit") as told:
        assert len(list(islice(chain.from_iterable(repeat(loader)), 500))) == 500
    assert len(told) == 1
    assert loader.state_dict()["step"] == 0
    for _ in range(100):
        loader.commit()
    with pytest.raises(RuntimeError, match="too many steps"):
        loader.commit()
    assert next(iter(resumed(loader, size=40, batch_size=1))) == [20]


def test_a_deep_pool_gets_no_warning():
    loader = lists(5000, 1, rng=None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step, _ in enumerate(loader):
            if step > 2048:
                loader.commit()


def test_another_thread_commits_and_saves():
    loader, ready = lists(50, 2, rng=None), queue.Queue(3)

    def read():
        for batch in chain.from_iterable(repeat(loader, 40)):
            ready.put(batch)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    for step in range(1, 1001):
        ready.get(timeout=60)
        loader.commit()
        state = loader.state_dict()
        assert (state["step"], state["epoch"], state["position"]) == (
            step,
            step // 25,
            step % 25 * 2,
        )
    thread.join()


def commit_differently(rank):
    loader = lists(20, 2, shard=True)
    batches = iter(loader)
    for _ in range(3 + rank):
        next(batches)
    loader.commit(*[(0,), (2, [1])][rank])
    return loader.gather_state(), loader.state_dict()


def test_ranks_that_commit_differently_save_together():
    (gathered, _), (same, own) = run_ranks(2, commit_differently)
    assert gathered == same
    loader = lists(20, 5)
    loader.load_state_dict(json.loads(json.dumps(gathered)))
    assert flat(loader) == [row for row in range(20) if row not in (0, 2, 11)]
    with pytest.raises(StateError, match="gather_state"):
        loader.load_state_dict(own)


def test_states_that_cannot_be_joined_are_refused():
    def states(build, commits):
        loaders = [build(topology=Topology(rank, 2)) for rank in range(2)]
        for loader, arguments in zip(loaders, commits, strict=True):
            list(islice(loader, 2))
            for each in arguments:
                loader.commit(*each)
        return [loader.state_dict() for loader in loaders]

    by_rows = states(lambda **k: lists(20, **k), [[(0, [0])], [(0, [1])]])
    with pytest.raises(StateError, match="order of the ranks"):
        lists(20).load_state_dict(by_rows[::-1])
    unsplit = states(lambda **k: lists(20, shard=False, **k), [[(0, [0])], [(0, [1])]])
    with pytest.raises(StateError, match="on the ranks that saved it"):
        lists(20).load_state_dict(unsplit)
    for rank, first in enumerate((1, 0)):
        own = lists(20, shard=False, topology=Topology(rank, 2))
        own.load_state_dict(unsplit)
        assert flat(own) == [first, *range(2, 20)]
    stateful = states(lambda **k: KINDS["stateful"](auto_commit=False, **k), [[(0,)], []])
    with pytest.raises(StateError, match="different steps"):
        KINDS["stateful"]().load_state_dict(stateful)


@pytest.mark.filterwarnings("ignore:There is no process group")
@pytest.mark.parametrize(
    ("dataset", "arguments"),
    [
        (Rows(22), {}),
        (Rows(22), {"sampler": Countdown(22)}),
        (Stream(), {"shard": True}),
        (stream_of([11, 11], shuffle=False), {}),
    ],
)
def test_ranks_with_no_group_may_draw_their_own_seeds_for_an_order_that_needs_none(
    dataset, arguments
):
    build = partial(DataLoader, dataset, auto_commit=False, **arguments)
    states, loader = committed_on_ranks(partial(build, 2), [2, 2]), build(4)
    assert states[0]["seed"] != states[1]["seed"]
    loader.load_state_dict(states)
    assert len(set(flat(take(loader)))) == 14


def test_the_states_of_two_shuffles_are_not_one_runs():
    ranks = [DataLoader(Rows(22), 2, True, topology=Topology(n, 2), seed=n) for n in range(2)]
    with pytest.raises(StateError, match="not the states of one run"):
        ranks[0].load_state_dict([loader.state_dict() for loader in ranks])


def committed_on_ranks(build, counts, state=None):
    """Each rank's state, after it has taken three steps and committed its count of them."""
    loaders = [build(topology=Topology(rank, len(counts))) for rank in range(len(counts))]
    for loader, count in zip(loaders, counts, strict=True):
        if state is not None:
            loader.load_state_dict(state)
        list(islice(loader, 3))
        for _ in range(count):
            loader.commit()
    return [loader.state_dict() for loader in loaders]


@pytest.mark.filterwarnings("ignore:There is no process group")
@pytest.mark.parametrize("kind", ["shuffled", "mixture", "custom", "stateful", "shards"])
def test_a_list_that_lacks_a_rank_is_refused(kind):
    build = partial(KINDS[kind], auto_commit=False)
    states = committed_on_ranks(build, [1, 1, 0])
    for short in (states[:2], states[:1]):
        with pytest.raises(StateError, match="of a run on 3 data ranks"):
            build(topology=Topology(0, len(short))).load_state_dict(short)
    with pytest.raises(StateError, match="of a run on 3 data ranks"):
        KINDS[kind](topology=Topology(0, 3)).load_state_dict(states[:2])


@pytest.mark.parametrize(
    "auto_commit", [(True, True), (True, False), (False, True), (False, False)]
)
@pytest.mark.parametrize("kind", ["shuffled", "mixture", "custom", "shards"])
def test_a_list_saved_on_fewer_ranks_before_any_step_loads(kind, auto_commit):
    def on(ranks, state, steps, auto_commit=True):
        arguments = {"auto_commit": auto_commit, "collate_fn": list}
        loaders = [KINDS[kind](topology=Topology(r, ranks), **arguments) for r in range(ranks)]
        for loader in loaders:
            if state is not None:
                loader.load_state_dict(state)
        passes = [iter(loader) for loader in loaders if steps]
        rows = [str(next(batches)) for batches in passes for _ in range(steps)]
        return rows, [loader.state_dict() for loader in loaders]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "There is no process group")
        _, three = on(3, None, 1)
        _, two = on(2, three, 0, auto_commit[0])
        assert on(2, two, 1, auto_commit[1])[0] == on(2, three, 1)[0]


def test_a_list_is_counted_against_the_run_that_saved_it_and_not_an_earlier_one():
    build = partial(lists, 60, 2)
    first = committed_on_ranks(build, [1, 1, 1])
    for ranks in (2, 4):
        states, loader = committed_on_ranks(build, [0] * ranks, first), build()
        with pytest.raises(StateError, match=f"{ranks} data ranks"):
            loader.load_state_dict(states[1:])
        loader.load_state_dict(states)
        assert flat(loader) == list(range(6, 60))


@pytest.mark.parametrize(
    ("size", "counts", "sound"),
    [(22, [2, 1], False), (22, [3, 2], False), (22, [2, 3], False), (17, [2, 2], True)],
)
def test_an_exact_tail_does_not_excuse_a_rank_that_is_behind(size, counts, sound):
    build = partial(DataLoader, batch_size=4, tail="exact", auto_commit=False, seed=0)
    states = committed_on_ranks(lambda **k: build(Counting(size), **k), counts)
    with nullcontext() if sound else pytest.raises(StateError, match="different steps"):
        build(Counting(size), topology=Topology(0, 2)).load_state_dict(states)


def test_saving_with_nothing_ever_committed_is_told():
    loader = lists(100, 1, rng=None)
    list(loader)
    with pytest.warns(DataWarning, match="100 steps are open"):
        loader.state_dict()


@pytest.mark.parametrize("row", [10, -1, None, [1]])
def test_a_damaged_open_row_is_refused(row):
    loader = lists()
    list(loader)
    loader.commit(1)
    state = loader.state_dict()
    ((step, rows, sizes),) = fields(state)["backlogs"]
    with pytest.raises(StateError, match="damaged"):
        lists().load_state_dict(forged(state, backlogs=[[step, [*rows[:-1], row], sizes]]))


def test_a_preview_has_no_open_rows():
    loader = lists()
    list(loader)
    loader.commit(1)
    loader.seek(0)
    again = resumed(loader)
    assert flat(again.preview()) == list(range(10))
    assert flat(again) == [0, 1, 2, 3, 8, 9, *range(10)]
