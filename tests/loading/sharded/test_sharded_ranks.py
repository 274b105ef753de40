"""Sharded streams on real ranks."""

import random
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from seekloader import DataLoader, DataWarning
from seekloader.loading.sources.sharded import horizons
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


def train(make, size, steps=None, state=None, long_padding=False, **options):
    """One rank of a job whose ranks meet at every step."""

    def run(rank):
        warnings.simplefilter("error", DataWarning)
        if long_padding:  # These shards are few and uneven, which the loader rightly tells of.
            warnings.filterwarnings("ignore", ".* repeats its last batch", DataWarning)
        loader, batches = DataLoader(make(), size, **options), []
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
def test_ranks_that_divide_the_lanes_read_each_shard_once(tmp_path, ranks, lanes, workers):
    read = Logged(count_up, tmp_path / "read")
    make = partial(stream_of, SIZES, read, lanes=lanes, window=4)
    done = job(ranks, make, 5, long_padding=ranks == 2, num_workers=workers)
    assert sorted(read.calls()) == [*range(len(SIZES))]
    assert sorted(flat(done.steps)) == samples_of(SIZES)
    assert done.batches == simulate(make, ranks, 5).batches


def test_a_chain_of_resumes_into_the_tail(tmp_path):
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
def test_with_many_shards_the_last_lanes_are_shared_out_in_place_of_padding(tmp_path, ranks, lanes):
    sizes = random.Random(ranks).choices(range(16), k=32 * ranks)
    read = Logged(count_up, tmp_path / "read")
    done = job(ranks, partial(stream_of, sizes, read, lanes=lanes, window=4), 6, num_workers=1)
    assert sorted(flat(done.steps)) == samples_of(sizes)
    assert len(done.steps) == -(-sum(sizes) // (6 * ranks))
    assert len(read.calls()) <= 1.3 * len(sizes)


def test_drop_last_shares_the_last_lanes_out():
    done = job(2, partial(stream_of, SIZES, lanes=2, window=4), 4, drop_last=True)
    assert len(set(flat(done.steps))) == len(flat(done.steps)) == sum(SIZES) // 8 * 8


def test_a_rank_may_peek_or_run_the_loader_alone(monkeypatch):
    monkeypatch.setattr(horizons, "GRACE", 0.2)
    make = partial(stream_of, SIZES, lanes=2, window=4)

    def run(rank):
        loader = DataLoader(make(), 4, collate_fn=list)
        if rank == 1:
            next(iter(loader))
        dist.barrier()
        together = real_rows(loader)
        dist.barrier()
        return together, rank == 0 and real_rows(loader)

    (first, alone), (second, _) = run_ranks(2, run)
    assert [first, second] == simulate(make, 2, 4).batches
    assert alone and alone != first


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


def test_without_a_process_group_the_ranks_are_told_what_it_costs():
    with pytest.warns(DataWarning, match="each reads all shards"):
        list(loader_of(stream_of(SIZES), ranks=2))


@pytest.mark.parametrize("gathered", [False, True])
def test_distributed_checkpoint_resumes_on_other_ranks(tmp_path, gathered):
    make = partial(stream_of, SIZES, lanes=4, window=4, endless=True)

    def save(rank):
        loader = DataLoader(make(), 6, collate_fn=list)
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
    assert any(told) != gathered
