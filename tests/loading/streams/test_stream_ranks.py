"""Streams on several ranks: split once, and ended together."""

import io
import time
import warnings
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

from seekloader import DataLoader, StateError, Topology, describe
from seekloader.loading import control
from seekloader.loading.ranks import ending
from tests.support import streams
from tests.support.data import flat, global_steps, loaders_of, take, through_json
from tests.support.ranks import run_ranks
from tests.support.streams import check_resumes, rows_of, run

LENGTHS = [(12, 16), (16, 12), (13, 30), (8, 8), (3, 9), (4, 4)]


def own_part(stream, lengths, rank, **arguments):
    return DataLoader(stream(lengths[rank], first=100 * rank), 4, shard=False, **arguments)


def test_the_loader_asks_who_splits():
    loader = DataLoader(streams.Plain(8), topology=Topology(0, 2))
    assert "shard=True" in describe(loader).problems[0]
    with pytest.raises(ValueError, match=r"shard=True.*shard=False"):
        take(loader)


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("size", [0, 1, 12, 13, 23])
@pytest.mark.parametrize("ending", [{}, {"tail": "exact"}, {"drop_last": True}])
def test_shard_true_deals_a_stream_as_it_would_a_dataset(world_size, size, ending):
    arguments = {"batch_size": 2, "shard": True, **ending}
    ours = loaders_of(world_size, streams.Sized(size), **arguments)
    mapped = loaders_of(world_size, range(size), **arguments)
    assert list(map(len, ours)) == list(map(len, mapped))
    assert global_steps(ours) == global_steps(mapped)
    assert [loader.epoch for loader in ours] == [1] * world_size


@pytest.mark.parametrize("stream", [streams.Noisy, streams.ContinuesNoisily])
def test_shard_true_has_one_state_for_all_ranks_and_for_any_of_equal_global_batch(stream):
    def make(world_size):
        size = 6 // world_size
        ranks = (Topology(rank, world_size) for rank in range(world_size))
        return [DataLoader(stream(25), size, shard=True, topology=each) for each in ranks]

    unbroken, loaders = global_steps(make(2)), make(2)
    assert sorted(row[0] for row in flat(unbroken)) == list(range(25))
    global_steps(loaders, 2)
    state = loaders[0].state_dict()
    assert state == loaders[1].state_dict() and not control.per_rank(loaders[0])
    for world_size in (1, 2, 3):
        resumed = make(world_size)
        for loader in resumed:
            loader.load_state_dict(through_json(state))
        assert global_steps(resumed) == unbroken[2:]


def _dealt_with_workers(rank):
    def make(**arguments):
        return DataLoader(streams.Continues(23), 2, shard=True, num_workers=2, **arguments)

    exact = check_resumes(lambda: make(tail="exact"), 1, lambda steps: [2, steps - 2])
    gathered = []
    for blocks in (False, True):
        loader = make()
        if blocks:
            control.deal_in_blocks(loader, False)
        gathered.append(flat(loader.gather(batch).tolist() for batch in loader))
    return rows_of(exact, 0), gathered


def test_shard_true_with_workers():
    (first, gathered), (second, _) = run_ranks(2, _dealt_with_workers)
    assert sorted(first + second) == list(range(23))
    assert gathered == [flat(take(DataLoader(streams.Continues(23), 4, num_workers=2)))] * 2


def _end_together(rank):
    model, found = DistributedDataParallel(torch.nn.Linear(1, 1)), {}
    for lengths in LENGTHS:
        for drop_last in (False, True):
            if drop_last and min(lengths) < 4:
                continue
            loader = own_part(streams.Continues, lengths, rank, drop_last=drop_last)
            for epoch in range(2):
                steps = found[lengths, drop_last, epoch] = []
                for batch in loader:
                    model(batch.float()[:, None]).sum().backward()
                    steps.append((loader.gather(batch).tolist(), loader.epoch - epoch))
                    batch.zero_()
            loader.verify()
    return found


def test_ranks_end_together_under_ddp():
    first, second = run_ranks(2, _end_together)
    assert first == second
    for (lengths, drop_last, _), steps in first.items():
        count = min(lengths) // 4 if drop_last else -(-max(lengths) // 4)
        assert [rolled for _, rolled in steps] == [0] * (count - 1) + [1]
        kept = [count * 4] * 2 if drop_last else lengths
        expected = [100 * rank + row for rank in range(2) for row in range(kept[rank])]
        assert sorted(flat(rows for rows, _ in steps)) == expected


def _resume_everywhere(rank):
    for drop_last in (False, True):
        for stream in (streams.Noisy, streams.Restarts):
            check_resumes(
                lambda: own_part(stream, (9, 18), rank, drop_last=drop_last),  # noqa: B023
                2,
                range,
            )
    return check_resumes(
        lambda: own_part(streams.Continues, (10, 25), rank, num_workers=2), 2, lambda n: [1, 4, 8]
    )


def test_resume_at_every_step_padding_included():
    short, long = run_ranks(2, _resume_everywhere)
    assert [step[4] for step in short[:7]] == [0, 0, 0, 0, 1, 1, 1]
    assert sorted(rows_of(short, 1) + rows_of(long, 1)) == [*range(10), *range(100, 125)]


def _pairs(rank):
    found = []
    for drop_last in (False, True):
        topology = Topology(rank // 2, 2)
        loader = own_part(streams.Noisy, (9, 22), rank // 2, topology=topology, drop_last=drop_last)
        time.sleep(0.2 * (rank == 1))
        found.append(run(loader, 2))
    return found


def test_pairs_that_share_a_data_rank():
    found = run_ranks(4, _pairs)
    assert found[0] == found[1] != found[2] == found[3]
    assert [[len(seen) for seen in rank] for rank in found] == [[12, 4]] * 4


def _odd_loops(rank):
    ending.GRACE, found = 0.2, []
    for drop_last in (False, True):

        def make(lengths=(8, 14)):
            return own_part(streams.Continues, lengths, rank, drop_last=drop_last)  # noqa: B023

        loader = make()
        if rank == 0:
            next(iter(make()))
            next(iter(loader))
        dist.barrier()
        found.append(len(take(loader)))
        found.append(len(list(zip(make(), make((20, 20)), strict=False))))
        loader = make((20, 30))
        loader.skip(16)
        found.append(take(loader)[0][0] % 100)
    if rank == 0:
        found.append(len(take(own_part(streams.Plain, (9, 0), rank, tail="exact"))))
    return found


def test_peeks_on_one_rank_two_loaders_at_once_and_exact_tails():
    assert run_ranks(2, _odd_loops) == [[4, 4, 8, 2, 2, 8, 3], [4, 4, 8, 2, 2, 8]]


def _host_leaves_first(rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    if rank == 1:
        with pytest.raises(TimeoutError, match="same loaders in the same order"):
            dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=0.2))
            take(own_part(streams.Noisy, (9, 9), rank))
        dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=60))
    dist.barrier()
    steps = 0
    for _ in own_part(streams.Plain, (12, 30), rank, drop_last=True):
        time.sleep(0.1 * rank)
        steps += 1
    dist.destroy_process_group()
    return steps


def test_over_tcp_a_lone_rank_times_out_and_the_stores_host_stays_to_the_end():
    assert run_ranks(2, _host_leaves_first, group=False) == [3, 3]


def _empty(rank):
    assert take(own_part(streams.Plain, (0, 0), rank)) == []
    assert take(own_part(streams.Plain, (3, 9), rank, drop_last=True)) == []
    with pytest.raises(RuntimeError, match="rank 0 has no batch at all"):
        take(own_part(streams.Plain, (0, 9), rank))
    dist.barrier()
    with pytest.raises(TypeError, match='tail="exact"'):
        len(own_part(streams.Sized, (8, 9), rank))
    loader = DataLoader(streams.Plain(20, first=rank), 2, shard=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        take(loader)
    return [str(warning.message) for warning in caught]


def test_empty_and_unlike_streams():
    (message,) = flat(run_ranks(2, _empty))
    assert "does not begin with the same samples on all ranks" in message


def _checkpoints(rank, folder):
    def make(stream):
        return own_part(stream, (13, 22), rank)

    for stream in (streams.Noisy, streams.Continues):
        loader = make(stream)
        batches = iter(loader)
        next(batches), next(batches)
        torch.save(loader.gather_state(), file := io.BytesIO())
        saved = {"shared": loader, f"own{rank}": loader}
        dcp.save(saved, checkpoint_id=folder / stream.__name__)
        rest = take(batches)

        resumed = make(stream)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert take(resumed) == rest
        resumed = make(stream)
        dcp.load({f"own{rank}": resumed}, checkpoint_id=folder / stream.__name__)
        assert take(resumed) == rest

        # Under one key, it keeps the copy of whichever rank it likes.
        shared = {"shared": make(stream).state_dict()}
        dcp.load(shared, checkpoint_id=folder / stream.__name__)
        resumed, mine = make(stream), f'"rank":{rank}' in shared["shared"]["ranks"]
        if stream is streams.Noisy:
            with nullcontext() if mine else pytest.warns(UserWarning, match="will replay"):
                resumed.load_state_dict(shared["shared"])
            assert take(resumed) == rest
        elif not mine:
            with pytest.raises(StateError, match="use a key for each"):
                resumed.load_state_dict(shared["shared"])


def test_merged_states_and_distributed_checkpoints(tmp_path):
    run_ranks(2, _checkpoints, tmp_path)


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"topology": Topology(0, 3)}, "in 2 part"),
        ({"topology": Topology(0, 1)}, "in 2 part"),
        ({"topology": Topology(1, 2)}, "not of rank 1"),
        ({"batch_size": 2}, "batch_size=4"),
        ({"shard": True}, "`shard`"),
    ],
)
def test_another_layout_is_refused_in_mid_epoch_and_taken_between_epochs(change, fix):
    arguments = {"batch_size": 4, "topology": Topology(0, 2), "shard": False, "tail": "exact"}
    saved = DataLoader(streams.Continues(12), **arguments)
    loader = DataLoader(streams.Continues(12), **{**arguments, **change})
    batches, before = iter(saved), loader.state_dict()
    next(batches), next(batches)
    with pytest.raises(StateError, match=fix):
        loader.load_state_dict(saved.state_dict())
    assert loader.state_dict() == before
    next(batches)
    with pytest.warns(UserWarning, match="alone") if "topology" in change else nullcontext():
        loader.load_state_dict(saved.state_dict())
    assert loader.epoch == 1
    assert take(loader) == take(DataLoader(streams.Continues(12), **{**arguments, **change}))


def test_ranks_with_no_process_group_are_told_that_they_end_apart():
    with pytest.warns(UserWarning, match="no process group"):
        assert len(take(own_part(streams.Plain, (8, 12), 0, topology=Topology(0, 2)))) == 2
