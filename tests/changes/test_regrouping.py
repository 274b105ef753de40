"""`loader.topology = ranks` holds from the next batch, with no sample repeated or lost."""

import os
import random
import runpy
import signal
import warnings
from collections import Counter
from datetime import timedelta
from itertools import count, islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import seekloader
from seekloader import DataLoader, DataWarning, Driver, StateError, Topology
from tests.support.data import Countdown, Noisy, Rows, flat, through_json
from tests.support.ranks import outcome, run_apart, run_ranks
from tests.support.shards import samples_of, stream_of

SIZES = [9, 14, 3, 11, 8, 15]
KINDS = {
    "shuffled": lambda: {"dataset": Rows(60), "shuffle": True},
    "custom sampler": lambda: {"dataset": Rows(60), "sampler": Countdown(60)},
    "workers": lambda: {"dataset": Rows(60), "num_workers": 1, "persistent_workers": True},
    "sharded": lambda: {"dataset": stream_of(SIZES, window=4)},
    "sharded, workers": lambda: {"dataset": stream_of(SIZES, window=4), "num_workers": 1},
}


def rows_of(kind):
    return samples_of(SIZES) if "sharded" in kind else list(range(60))


def build(kind, topology, batch_size=2, **options):
    options = {"collate_fn": list, "seed": 0, "auto_commit": False} | options
    return DataLoader(**KINDS[kind](), batch_size=batch_size, topology=topology, **options)


def steps_of(loader, epochs):
    """Each batch's epoch and real rows, as a training loop gets them."""
    for _ in loader.epochs(epochs):
        for batch in loader:
            yield loader.last_batch.epoch, batch[: len(batch) - loader.last_batch.padding]


@pytest.mark.filterwarnings("ignore::seekloader.DataWarning")  # These ranks cannot talk.
@pytest.mark.parametrize("auto_commit", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_ranks_come_and_go_at_any_step(kind, auto_commit):
    for seed in range(2 if "workers" in kind else 12):
        chance, trained = random.Random(seed), Counter()
        loaders = [build(kind, Topology(rank, 2), auto_commit=auto_commit) for rank in range(2)]
        loops = [steps_of(loader, 2) for loader in loaders]
        while any(step := [next(loop, None) for loop in loops]):
            fails = not auto_commit and chance.random() < 0.2
            if not fails:
                trained.update((epoch, row) for epoch, rows in step for row in rows)
                for loader in () if auto_commit else loaders:
                    loader.commit()
            if not fails and chance.random() < 0.8:
                continue
            ranks, size = chance.randint(1, 4), chance.randint(1, 3)
            alive = chance.sample(range(len(loaders)), chance.randint(1, min(ranks, len(loaders))))
            loaders, loops = [loaders[n] for n in alive], [loops[n] for n in alive]
            for rank, loader in enumerate(loaders):
                changes = [("topology", Topology(rank, ranks)), ("batch_size", size)]
                for name, value in changes[:: 1 if seed % 2 else -1]:
                    setattr(loader, name, value)
            for rank in range(len(loaders), ranks):
                loaders.append(build(kind, Topology(rank, ranks), auto_commit=auto_commit))
                loaders[-1].load_state_dict(through_json(loaders[0].state_dict()))
                assert loaders[-1].batch_size == size
                loops.append(steps_of(loaders[-1], 2))
        assert trained == Counter((e, row) for e in range(2) for row in rows_of(kind)), seed


def test_what_the_loader_says_stays_true():
    loader = DataLoader(Rows(24), 2, topology=Topology(1, 2))
    batches = iter(loader)
    assert next(batches).tolist() == [1, 3]
    loader.topology = Topology(0, 3)
    assert (loader.topology, loader.sampler.num_replicas) == (Topology(0, 3), 3)
    assert (loader.last_batch.step, len(loader), loader.remaining) == (0, 4, 4)
    assert next(batches).tolist() == [4, 7]
    assert [loader.indices_at(step) for step in (0, 1)] == [[0, 1, 2, 3], [4, 5, 6, 7, 8, 9]]


def test_the_noise_is_that_of_a_resume_on_the_new_ranks():
    loader, resumed = (DataLoader(Noisy(24), 2, topology=Topology(1, n)) for n in (2, 3))
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    loader.topology = Topology(1, 3)
    assert [batch.tolist() for batch in batches] == [batch.tolist() for batch in resumed]


def test_a_subclass_is_regrouped_too_and_may_keep_another_value_under_the_name():
    class Mine(DataLoader):
        pass

    loader = Mine(Rows(8), 2)
    loader.topology = Topology(1, 2)
    assert next(iter(loader)).tolist() == [1, 3]
    loader.topology = "ring"
    assert loader.topology == "ring"


class Counting(data.IterableDataset):
    def __iter__(self):
        return iter(range(24))


def bound():
    Driver(loader := DataLoader(Rows(24), 2)).bind(topology=Topology(0, 2))
    return loader


def with_open_rows():
    loader = DataLoader(Rows(24), 2, topology=Topology(0, 2), auto_commit=False)
    loader.after_two = lambda: loader.commit(1, [0])
    return loader


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (bound, RuntimeError, "framework"),
        (
            lambda: DataLoader(Rows(24), 2, sampler=data.DistributedSampler(Rows(24), 2, 0)),
            RuntimeError,
            "names its own ranks",
        ),
        (with_open_rows, StateError, "other ranks"),
        (lambda: DataLoader(Counting(), 2, topology=Topology(0, 2), shard=False), StateError, None),
        (
            lambda: DataLoader(Rows(24), 2, topology=Topology(0, 2), in_order=False),
            RuntimeError,
            "in_order",
        ),
    ],
)
def test_a_change_that_cannot_be_exact_raises_and_changes_nothing(make, error, words):
    expected, loader = [batch.tolist() for batch in make()], make()
    batches = iter(loader)
    found = [next(batches).tolist(), next(batches).tolist()]
    getattr(loader, "after_two", tuple)()
    with pytest.raises(error, match=words):
        loader.topology = Topology(0, 3)
    assert loader.topology == Topology(0, 2)
    assert found + [batch.tolist() for batch in batches] == expected


def test_open_steps_of_an_epoch_that_the_loop_has_left_behind_are_refused():
    loader = DataLoader(Rows(8), 2, topology=Topology(0, 2), auto_commit=False)
    list(loader)
    loader.set_epoch(1)
    next(batches := iter(loader)), next(batches)
    with pytest.raises(RuntimeError, match="still open"):
        loader.topology = Topology(0, 1)


def loop_with(style, moment, regroup):
    """What a loop gets, where `regroup(loader)` is called at one of the moments that it passes."""
    loader, seen, moments = DataLoader(Rows(8), 2, True, collate_fn=list, seed=0), [], count()

    def pause():
        if next(moments) == moment:
            regroup(loader)

    def one_pass(epoch, most=None):
        for step, batch in enumerate(loader, 1):
            seen.append((epoch, loader.last_batch.epoch, batch))
            if step == most:
                break
            pause()
        if most is None or style == "short epochs":
            pause()

    if style == "a pass before":
        list(loader)
        pause()
    for epoch in range(3) if style in ("short passes", "one epoch") else loader.epochs(3):
        if style == "one epoch":
            loader.set_epoch(0)
        one_pass(epoch, 3 if "short" in style else None)
        if style == "two passes":
            one_pass(epoch)
    return seen


@pytest.mark.parametrize(
    "style", ["a pass before", "two passes", "one epoch", "short epochs", "short passes"]
)
def test_the_loop_goes_on_as_if_nothing_had_happened(style):
    def twice(loader):
        loader.topology = Topology(1, 2)
        loader.topology = Topology(0, 1)

    for moment in range(12):
        assert loop_with(style, moment, twice) == loop_with(style, None, None), moment


@pytest.mark.parametrize("whole_loop", [False, True])
def test_a_handler_regroups_and_the_loop_comes_back_to_the_step_that_failed(whole_loop):
    def run(failing):
        loader, trained, moments = DataLoader(Rows(6), 2, auto_commit=False), [], count()

        def collective():
            if next(moments) == failing:
                raise ConnectionError

        def body(epoch):
            collective()
            for batch in loader:
                collective()
                trained.append((epoch, batch.tolist()))
                loader.commit()
            collective()

        def guarded(code, *arguments):
            try:
                code(*arguments)
            except ConnectionError:
                loader.topology = Topology(0, 1)
                return False
            return True

        if whole_loop:
            while not guarded(lambda: [body(epoch) for epoch in loader.epochs(2)]):
                pass
        else:
            for epoch in loader.epochs(2):
                guarded(body, epoch)
        return trained

    for failing in range(10):
        assert run(failing) == run(None), failing


def test_a_state_still_tells_which_of_an_epochs_passes_it_is_of():
    def body(loader, stop=None):
        seen = []
        for _ in loader.epochs(1):
            for number in range(2):
                for batch in loader:
                    seen.append((number, batch.tolist()))
                    if len(seen) == stop:
                        loader.topology = Topology(0, 1)
                        return loader.state_dict()
        return seen

    resumed = DataLoader(Rows(8), 2)
    resumed.load_state_dict(body(DataLoader(Rows(8), 2), stop=6))
    assert body(resumed) == [(1, [4, 5]), (1, [6, 7])]


@pytest.mark.parametrize("step", range(4))
def test_a_loop_may_leave_its_pass_and_name_the_same_epoch_again(step):
    loader, seen = DataLoader(Rows(8), 2), []
    for attempt in range(2):
        loader.set_epoch(0)
        for batch in loader:
            seen += batch.tolist()
            if (attempt, loader.last_batch.step) == (0, step):
                loader.topology = Topology(0, 1)
                break
    assert seen == [*range(8)]


def test_a_plain_loop_loses_no_epoch_to_open_steps_of_the_one_before():
    loader = DataLoader(Rows(8), 4, auto_commit=False)
    list(loader), loader.commit()
    next(batches := iter(loader))
    with pytest.raises(RuntimeError, match="still open"):
        loader.topology = Topology(0, 2)
    assert next(batches).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("is_named", [False, True])
def test_open_steps_are_refused_once_a_loop_that_names_epochs_is_past_theirs(is_named):
    loader = DataLoader(Rows(8), 2, topology=Topology(0, 2), auto_commit=False)
    loader.set_epoch(0)
    list(loader)
    loader.commit()
    if is_named:
        loader.set_epoch(1)
    with pytest.raises(RuntimeError, match="still open"):
        loader.topology = Topology(0, 1)
    loader.commit()
    loader.topology = Topology(0, 1)


def test_a_seed_drawn_for_a_look_does_not_split_ranks_that_cannot_talk():
    next(iter(loader := DataLoader(Rows(8), 2, shuffle=True)))
    with pytest.raises(ValueError, match="same seed"):
        loader.topology = Topology(1, 2)
    assert len(loader) == 4


def test_a_rank_that_reads_all_rows_keeps_its_own_order_under_a_new_number():
    loader = DataLoader(Rows(12), 2, True, collate_fn=list, shard=False, topology=Topology(2, 3))
    expected, batches = list(loader.preview()), iter(loader)
    found = [next(batches), next(batches)]
    loader.topology = Topology(0, 2)
    assert found + list(batches) == expected


def test_real_ranks_go_from_subgroup_to_subgroup_and_run_a_new_loader_after_a_join():
    def member(rank):
        warnings.simplefilter("error", DataWarning)
        loader, batches, rows = DataLoader(Rows(96), 2, True, collate_fn=list, seed=0), None, []
        for members in ([0, 1], [0, 2], [0, 1], [0, 1, 2]):
            group = dist.new_group(members, timeout=timedelta(seconds=30))
            dist.broadcast_object_list(state := [None if rank else loader.state_dict()])
            if rank not in members:
                batches = None
                continue
            loader.topology = group
            if batches is None:
                loader.load_state_dict(state[0])
                batches = steps_of(loader, 1)
            rows += [row for _, batch in islice(batches, 5) for row in batch]
            dist.barrier(group)
            if len(members) < 3:
                dist.destroy_process_group(group)
        later = DataLoader(Rows(6), 2, True, collate_fn=list, topology=group)
        return rows, [row for _, batch in steps_of(later, 1) for row in batch]

    rows, later = zip(*run_ranks(3, member, timeout=80), strict=True)
    assert len(set(flat(rows))) == len(flat(rows)) == 90
    assert sorted(flat(later)) == [*range(6)]


def test_real_ranks_swap_their_numbers_in_one_group():
    def member(rank):
        loader, rows = DataLoader(Rows(72), 2, True, collate_fn=list, shard=True), []
        for step, (_, batch) in enumerate(steps_of(loader, 1), 1):
            rows += batch
            if step == 5:
                loader.topology = Topology([0, 2, 1][rank], 3)
        return rows

    assert sorted(flat(run_ranks(3, member, timeout=40))) == [*range(72)]


def test_a_real_rank_that_sat_out_shares_the_seed_of_the_next_loader():
    def member(rank):
        torch.manual_seed(rank)
        first, second = (DataLoader(Rows(12), 2, True, collate_fn=list, shard=True) for _ in "ab")
        list(steps_of(first, 1))
        if not rank:
            first.topology = Topology(0, 1)
        dist.barrier()
        return [row for _, batch in steps_of(second, 1) for row in batch]

    assert sorted(flat(run_ranks(2, member, timeout=40))) == [*range(12)]


@pytest.mark.parametrize("value", [None, 2])
def test_it_takes_only_ranks(value):
    with pytest.raises(TypeError, match="topology"):
        seekloader.DataLoader(Rows(8)).topology = value


def form_group(folder, name, members):
    if dist.is_initialized():
        dist.destroy_process_group()
    store = dist.FileStore(str(folder / members), len(members))
    ranks = {"rank": members.index(name), "world_size": len(members)}
    dist.init_process_group("gloo", store=store, timeout=timedelta(seconds=60), **ranks)


def elastic_member(name, kind, drop_last, folder):
    """The first group's store lives in the rank that is killed."""
    trained, seen = [], 0
    if name == "d":
        form_group(folder, name, "bcd")
    else:
        dist.init_process_group("gloo", "env://", timedelta(seconds=60), 3, "abc".index(name))
    loader = build(kind, None, shard=True, seed=None, drop_last=drop_last)
    if name == "d":
        dist.broadcast_object_list(state := [None])
        loader.load_state_dict(state[0])
    for epoch, rows in steps_of(loader, 2):
        seen += 1
        if (name, seen) == ("a", 6):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            dist.all_gather_object(step := [None] * dist.get_world_size(), rows)
        except RuntimeError:
            step = None
        if step is None:
            form_group(folder, name, "bc")
            loader.topology = Topology.from_group()
            continue
        trained += [(epoch, row) for rows in step for row in rows]
        loader.commit()
        if name != "d" and len(trained) == (54 if drop_last else 42):
            form_group(folder, name, "bcd")
            loader.topology, loader.batch_size = Topology.from_group(), 3
            dist.broadcast_object_list([loader.state_dict()])
    dist.barrier()
    return trained


@pytest.mark.parametrize(
    ("kind", "drop_last"), [("shuffled", False), ("shuffled", True), ("sharded", False)]
)
def test_real_ranks_lose_the_host_of_their_store_and_take_a_new_rank(kind, drop_last, tmp_path):
    def member(rank):
        warnings.simplefilter("ignore" if kind == "sharded" else "error", DataWarning)
        if rank == 0:
            if not (child := os.fork()):
                elastic_member("a", kind, drop_last, tmp_path)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return elastic_member("abcd"[rank], kind, drop_last, tmp_path)

    code, first, second, joined = run_ranks(4, member, group=False, timeout=100)
    assert code == -signal.SIGKILL and first == second and joined == first[-len(joined) :]
    if drop_last:  # The new rank came when the rest of the epoch made no step.
        assert len(set(first)) == len(first) == 54 + 54
    else:
        assert Counter(first) == Counter((e, row) for e in range(2) for row in rows_of(kind))


def test_the_example_ends_with_an_unbroken_runs_weights(tmp_path):
    def run():
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "elastic.py"))
        return example["main"](tmp_path, "fork")

    assert run_apart(run) < 1e-12


def test_ranks_that_assign_different_batch_sizes_raise_before_the_next_batch():
    def ramp(rank, size):
        loader, seen = DataLoader(Rows(96), 2, shard=True), []
        for batch in loader:
            seen.append(len(batch))
            if len(seen) in (2, 6):
                loader.batch_size = size if len(seen) == 6 else 3
        return seen

    def member(rank):
        return [outcome(ramp, rank, size) for size in (4, 4 + rank)]

    for alike, apart in run_ranks(2, member):
        assert alike == [2] * 2 + [3] * 4 + [4] * 8
        assert "disagree on the loader's batch size" in str(apart)


def test_the_states_of_ranks_that_were_built_with_different_batch_sizes_join():
    first, joined = (DataLoader(Rows(24), 2 + n, topology=Topology(n, 2)) for n in (0, 1))
    first.batch_size = 3
    passes = [iter(first), iter(joined)]
    assert [next(one).tolist() for one in passes] == [[0, 2, 4], [1, 3, 5]]
    resumed = DataLoader(Rows(24), 2)
    resumed.load_state_dict([first.state_dict(), joined.state_dict()])
    assert next(iter(resumed)).tolist() == [6, 7, 8]
