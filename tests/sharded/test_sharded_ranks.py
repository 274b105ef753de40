"""Sharded streams on real ranks."""

import random
import warnings
from functools import partial
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from seekloader import DataLoader, DataWarning, ShardedStream, StateError
from seekloader.sharded import lengths
from tests.support.ranks import run_ranks
from tests.support.shards import (
    Job,
    Logged,
    count_up,
    flat,
    loader_of,
    real_rows,
    samples_of,
    simulate,
    stream_of,
)

SIZES = [17, 0, 30, 9, 22, 14, 1, 25, 60, 12, 19, 8, 27, 16, 11, 21]
SLOW = ("starting", "resuming", "training")


@pytest.fixture
def patient(monkeypatch):
    """No rank reads for another that is merely slow."""
    monkeypatch.setattr(lengths, "PATIENCE", lengths.PATIENCE | dict.fromkeys(SLOW, 60))


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(lengths, "PATIENCE", lengths.PATIENCE | dict.fromkeys(SLOW, 0.1))


def train(make, size, steps=None, state=None, **options):
    """One rank of a job whose ranks meet at every step."""

    def run(rank):
        warnings.simplefilter("error", DataWarning)
        loader, batches = DataLoader(make(), size, seed=0, **options), []
        if state is not None:
            loader.load_state_dict(state)
        loader.verify()
        for batch in loader:
            batches.append(batch.tolist()[: len(batch) - loader.last_batch.padding])
            sizes = [None] * dist.get_world_size()
            dist.all_gather_object(sizes, (len(batch), batches[-1]))
            assert len({size for size, _ in sizes}) == 1
            assert sorted(loader.gather(batch).tolist()) == sorted(flat(rows for _, rows in sizes))
            if len(batches) == steps:
                break
        return batches, loader.gather_state()

    return run


def job(ranks, *arguments, **options):
    return Job(*map(list, zip(*run_ranks(ranks, train(*arguments, **options)), strict=True)))


@pytest.mark.parametrize(("ranks", "lanes", "workers"), [(2, 4, 2), (3, 6, 0)])
def test_ranks_that_divide_the_lanes_read_each_shard_once(tmp_path, patient, ranks, lanes, workers):
    read, sizes = Logged(count_up, tmp_path / "read"), [15] * 24
    make = partial(stream_of, sizes, read, lanes=lanes, window=4)
    done = job(ranks, make, 6, num_workers=workers)
    assert sorted(read.calls()) == [*range(len(sizes))]
    assert sorted(flat(done.steps)) == samples_of(sizes)
    assert done.batches == simulate(make, ranks, 6).batches


def test_a_chain_of_resumes_into_the_tail(tmp_path, patient):
    read = Logged(count_up, tmp_path / "read")
    make = partial(stream_of, SIZES, read, lanes=8, window=4)
    first = job(3, make, 8, 4, num_workers=1)
    assert len(read.calls()) < 2 * len(SIZES)  # Each rank reads its arc, and not all lanes.
    second = job(2, make, 6, 11, first.states[0])
    third = job(3, make, 2, None, second.states[1], num_workers=2)
    assert first.states[0] == first.states[2] and third.states[0]["epoch"] == 1
    assert sorted(flat(first.steps + second.steps + third.steps)) == samples_of(SIZES)


@pytest.mark.parametrize("lanes", [None, 3])
def test_fewer_shards_than_ranks(lanes):
    done = job(3, partial(stream_of, [11, 0], lanes=lanes), 2)
    assert sorted(flat(done.steps)) == samples_of([11])


@pytest.mark.parametrize(("ranks", "lanes"), [(2, 4), (3, 3)])
def test_the_last_lanes_are_shared_out_in_place_of_padding(tmp_path, patient, ranks, lanes):
    sizes = random.Random(ranks).choices(range(16), k=32 * ranks)
    read = Logged(count_up, tmp_path / "read")
    done = job(ranks, partial(stream_of, sizes, read, lanes=lanes, window=4), 6, num_workers=1)
    assert sorted(flat(done.steps)) == samples_of(sizes)
    assert len(done.steps) == -(-sum(sizes) // (6 * ranks))
    assert len(read.calls()) <= 1.3 * len(sizes)


def test_two_uneven_shards_are_shared_out():
    done = job(2, partial(stream_of, [10, 91], window=16), 4)
    assert sorted(flat(done.steps)) == samples_of([10, 91]) and len(done.steps) == 13


def test_drop_last_shares_the_last_lanes_out():
    done = job(2, partial(stream_of, SIZES, lanes=2, window=4), 4, drop_last=True)
    assert len(set(flat(done.steps))) == len(flat(done.steps)) == sum(SIZES) // 8 * 8


def test_a_rank_may_look_at_a_batch_or_run_an_unchecked_loader_alone(hasty):
    make = partial(stream_of, SIZES, lanes=2, window=4)

    def run(rank):
        torch.manual_seed(rank)
        loader, epochs = DataLoader(make(), 4, collate_fn=list), []
        for _ in range(2):
            if rank == 1:
                next(iter(loader))
            dist.barrier()
            epochs.append(real_rows(loader))
        alone = DataLoader(make(), 4, collate_fn=list, seed=loader.seed, checks=False)
        assert rank or real_rows(alone) == epochs[0]
        dist.barrier()
        return loader.seed, epochs

    (seed, first), (other, second) = run_ranks(2, run)
    assert seed == other and [first[0], second[0]] == simulate(make, 2, 4, seed=seed).batches
    assert sorted(flat(first[1] + second[1])) == samples_of(SIZES) and first[0] != first[1]


def test_the_epoch_loop_is_the_same_after_one_rank_has_looked_at_two_batches(hasty):
    def run(rank):
        found = []
        for endless in (False, True):
            make = partial(stream_of, SIZES, lanes=3, window=4, endless=endless)
            torch.manual_seed(rank)
            loader = DataLoader(make(), 4, collate_fn=list)
            real_rows(loader, 2 * rank)
            epochs = [real_rows(loader, 5) for _ in loader.epochs(3)]
            plain = DataLoader(make(), 4, collate_fn=list, seed=loader.seed)
            assert epochs == [real_rows(plain, 5) for _ in plain.epochs(3)]
            found.append(loader.seed)
        return found

    first, second = run_ranks(2, run, timeout=50)
    assert first == second


def same_names(rows, **options):
    stream = ShardedStream(range(4), lambda shard: range(1000 * shard, 1000 * shard + rows))
    return DataLoader(stream, 4, collate_fn=list, drop_last=True, **options)


def test_a_look_at_a_stream_with_the_same_names_spoils_no_pass(hasty):
    def run(rank):
        found, cases = [], [(3, 100, 1), (100, 2, 1), (8, 100, 3), (100, 20, 3), (20, 100, 1)]
        for seed, (looked, rows, steps) in enumerate(cases):
            for ending in ("dropped", "at the same time", "kept"):
                if ending != "dropped" and rows < 10:  # This may raise.
                    continue
                options = {"seed": seed} if steps > 1 or ending != "dropped" else {}
                if rank == 0:
                    look = iter(same_names(looked, checks=steps == 1, **options))
                    list(islice(look, steps))
                    look = look if ending == "kept" else None
                if ending != "at the same time":
                    dist.barrier()
                found.append((rows, real_rows(same_names(rows, **options))))
                look = None
                dist.barrier()
        return found

    for (rows, first), (_, second) in zip(*run_ranks(2, run, timeout=50), strict=True):
        assert len(first) == len(second) == rows // 2
        assert sorted(flat(first + second)) == samples_of([rows] * 4)


def test_streams_with_the_same_names_may_follow_each_other_or_run_side_by_side():
    def run(rank):
        make = partial(same_names, seed=0)
        in_turn = [len(real_rows(make(rows))) for rows in (20, 60, 4, 30)]
        both = iter(make(20)), iter(make(40))
        return [*in_turn, len(list(zip(*both, strict=False))) + len(list(both[1]))]

    assert run_ranks(2, run, timeout=50) == [[10, 30, 2, 15, 20]] * 2


def test_a_rank_that_holds_batches_ahead_does_not_wait_for_one_that_waits_for_it():
    make = partial(stream_of, SIZES, lanes=2, window=4)

    def run(rank):
        loader = DataLoader(make(), 4, collate_fn=list, seed=0, auto_commit=False)
        batches = iter(loader)
        held, seen = list(islice(batches, 8 if rank == 0 else 0)), []
        while held := [*held, *islice(batches, 1)]:
            seen.append(held.pop(0))
            dist.all_reduce(torch.ones(1))
            loader.commit()
        return seen

    first, second = run_ranks(2, run, timeout=50)
    assert len(first) == len(second) == -(-sum(SIZES) // 8)
    assert sorted(set(flat(first + second))) == samples_of(SIZES)


def test_ranks_that_differ_raise_in_their_first_steps(hasty):
    def mixture(*folders, weights=(1, 1)):
        parts = [ShardedStream([f"/{at}/0", f"/{at}/1"], lambda _: range(9)) for at in folders]
        return ShardedStream.mix(parts, weights)

    def resumed(**options):
        real_rows(saved := loader_of(stream_of(SIZES, lanes=2), checks=False), 2)
        loader = DataLoader(stream_of(SIZES), seed=0, **options)
        if dist.get_rank() == 0:
            loader.load_state_dict(saved.state_dict())
        return loader

    def run(rank):
        order, files = 1 - 2 * rank, [(*range(9), rank + n) for n in (10, 20)]
        cases = [
            ("list of shards", stream_of(SIZES[::order])),
            ("list of shards", ShardedStream(files, iter)),
            ("stream", stream_of(SIZES, window=4 + rank)),
            ("number of lanes", stream_of(SIZES, lanes=2 + 2 * rank)),
            ("weights", mixture("web", "code", weights=[1, 1 + rank])),
            ("order of sources", mixture(*["web", "code"][::order])),
        ]
        loaders = [(name, DataLoader(stream)) for name, stream in cases]
        loaders += [("seed", DataLoader(stream_of(SIZES, shuffle=False), seed=rank))]
        loaders += [("batch size", DataLoader(stream_of(SIZES), 1 + rank))]
        loaders += [("cursor", resumed()), ("place", resumed(tail="exact"))]
        for name, loader in loaders:
            with pytest.raises(RuntimeError, match=f"disagree on the loader's {name}"):
                list(islice(loader, 5))
            dist.barrier()

    run_ranks(2, run, timeout=50)


@pytest.mark.parametrize("endless", [False, True])
def test_a_shard_in_a_shared_lane_must_break_on_every_rank(hasty, endless):
    def make(breaking):
        def read(shard):
            for sample in count_up(shard):
                if sample == 2013 and dist.get_rank() in breaking:
                    raise OSError("bad block")
                yield sample

        stream = stream_of([17, 9, 30, 20], read, lanes=1, window=4, shuffle=False, endless=endless)
        return DataLoader(stream, 2, collate_fn=list, max_errors=1)

    def run(rank):
        alike, batches, raised = real_rows(make([0, 1]), 14), iter(make([1])), ["", ""]
        for _ in range(11):  # The shards differ from sample 39 on, which is in step 10.
            found = ""
            try:
                next(batches)
            except RuntimeError as error:
                found = str(error)
            dist.all_gather_object(raised, found)
            if any(raised):
                break
        assert "different numbers of samples" in "".join(raised)
        return alike

    assert sorted(flat(flat(run_ranks(2, run, timeout=50)))) == samples_of([17, 9, 13, 17])


def test_one_ranks_state_knows_whether_any_rank_has_cut_a_shard_short():
    def read(bad, shard):
        return (sample // (sample != bad) for sample in count_up(shard))

    def make(bad):
        return stream_of([9] * 4, partial(read, bad), shuffle=False, endless=True)

    def run(rank):
        states = []
        for bad in (-1, 1003):
            real_rows(loader := DataLoader(make(bad), 2, max_errors=1), 5)
            dist.barrier()
            states.append(loader.state_dict())
        return states

    sound, broken = run_ranks(2, run)[0]
    with pytest.warns(DataWarning, match="replays"):
        DataLoader(make(-1)).load_state_dict(sound)
    with pytest.raises(StateError, match="max_errors has passed over"):
        DataLoader(make(1003)).load_state_dict(broken)


def test_ranks_with_other_shards_are_caught():
    def run(rank):
        with pytest.raises(RuntimeError, match="disagree on the loader's list of shards"):
            DataLoader(stream_of(SIZES[:: 1 - 2 * rank])).verify()

    run_ranks(2, run)


def test_ranks_that_left_an_endless_epoch_at_other_places_are_caught():
    def run(rank):
        loader = DataLoader(stream_of(SIZES, endless=True), collate_fn=list)
        real_rows(loader, 2)
        loader.skip(4 * rank)
        loader.set_epoch(1)
        with pytest.raises(RuntimeError, match="disagree on the loader's place in the stream"):
            loader.verify()

    run_ranks(2, run)


def test_without_a_process_group_the_loader_warns_of_what_it_costs():
    with pytest.warns(DataWarning, match="each reads all shards"):
        list(loader_of(stream_of(SIZES), ranks=2))


@pytest.mark.parametrize("gathered", [False, True])
def test_distributed_checkpoint_resumes_on_other_ranks(tmp_path, gathered):
    make = partial(stream_of, SIZES, lanes=4, window=4, endless=True)

    def save(rank):
        loader = DataLoader(make(), 6, collate_fn=list, seed=0)
        real_rows(loader, 9)
        part = loader.gather_state() if gathered else loader
        dcp.save({"weights": torch.ones(2), "loader": part}, checkpoint_id=tmp_path)

    def load(rank):
        loader = DataLoader(make(), 4, collate_fn=list)
        with warnings.catch_warnings(record=True, action="always") as told:
            dcp.load({"weights": torch.ones(2), "loader": loader}, checkpoint_id=tmp_path)
        return real_rows(loader, 5), any(w.category is DataWarning for w in told)

    run_ranks(2, save)
    batches, told = zip(*run_ranks(3, load), strict=True)
    assert Job(batches, None).steps == simulate(make, 1, 12, 14).steps[9:]
    assert not any(told)
