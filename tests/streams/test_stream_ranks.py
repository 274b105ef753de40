"""Streams on several ranks: who splits them, and whose state a rank may load."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils import data

from seekloader import DataLoader, DataWarning, Driver, StateError, Topology
from tests.support import streams
from tests.support.data import flat, global_steps, loaders_of, take, through_json
from tests.support.ranks import run_ranks
from tests.support.streams import check_resumes, own_part, rows_of


class Slices(data.IterableDataset):
    """Shuffles with torch's generator, and then takes its rank's part."""

    def __iter__(self):
        return iter(torch.randperm(200)[dist.get_rank() :: 2].tolist())


def _who_splits(rank):
    warnings.simplefilter("error", DataWarning)
    undecided = DataLoader(streams.Plain(20), 4)
    assert take(undecided, 1) == [[0, 1, 2, 3]]
    with pytest.raises(ValueError, match=r"shard=True.*shard=False"):
        take(undecided)
    for asked in ({"shard": True}, {"topology": Topology(rank, 2)}, {"split": "stride"}):
        assert flat(take(DataLoader(streams.Plain(20), 2, **asked))) == [*range(rank, 20, 2)]
    whole = DataLoader(streams.Sized(22), 4, shard=False)
    theirs = data.DataLoader(streams.Sized(22), 4)
    assert (take(whole), len(whole)) == (take(theirs), len(theirs))

    for tail in (None, "exact"):
        with pytest.raises(RuntimeError, match=r"disagree on the loader's rows.*shard=False"):
            take(DataLoader(streams.Plain(40, first=40 * rank), 2, shard=True, tail=tail))
    assert len(take(DataLoader(streams.Plain(8, first=rank), 2, shard=True, checks=False))) == 2
    assert take(DataLoader(streams.Plain(1), 2, shard=True, tail="exact")) == [[0]][rank:]

    torch.manual_seed(rank)
    dealt = [int(row[0]) for row in flat(take(DataLoader(streams.Noisy(20), 2, shard=True)))]
    torch.manual_seed(5)
    return dealt, flat(take(DataLoader(Slices(), 10, shard=False)))


def test_who_splits_a_stream():
    (dealt, sliced), (other_dealt, other_sliced) = run_ranks(2, _who_splits, timeout=40)
    assert sorted(dealt + other_dealt) == list(range(20))
    assert sorted(sliced + other_sliced) == list(range(200))


def test_with_no_process_group_a_stream_that_draws_needs_a_seed_to_be_dealt():
    with pytest.raises(ValueError, match="same seed="):
        take(DataLoader(streams.Noisy(8), 2, topology=Topology(0, 2)))
    assert len(take(DataLoader(streams.Noisy(8), 2, topology=Topology(0, 2), seed=1))) == 2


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
        return [DataLoader(stream(25), size, seed=0, topology=each) for each in ranks]

    unbroken, loaders = global_steps(make(2)), make(2)
    assert sorted(row[0] for row in flat(unbroken)) == list(range(25))
    global_steps(loaders, 2)
    state = loaders[0].state_dict()
    assert state == loaders[1].state_dict() and not Driver(loaders[0]).info.source.per_rank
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
            Driver(loader).bind(blocks="rank")
        gathered.append(flat(loader.gather(batch).tolist() for batch in loader))
    return rows_of(exact, 0), gathered


def test_shard_true_with_workers():
    (first, gathered), (second, _) = run_ranks(2, _dealt_with_workers)
    assert sorted(first + second) == list(range(23))
    assert gathered == [flat(take(DataLoader(streams.Continues(23), 4, num_workers=2)))] * 2


def _checkpoints(rank, folder):
    def make(stream, seed):
        torch.manual_seed(seed)
        return own_part(stream, (13, 22), rank, tail="pad")

    for stream, seed in ((streams.Noisy, 0), (streams.Noisy, rank), (streams.Continues, 0)):
        loader = make(stream, seed)
        batches = iter(loader)
        next(batches), next(batches)
        torch.save(loader.gather_state(), file := io.BytesIO())
        dist.all_gather_object(states := [None, None], loader.state_dict())
        dcp.save({"loader": loader}, checkpoint_id=folder)
        rest = take(batches)

        resumed = make(stream, 9)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert take(resumed) == rest
        resumed = make(stream, 9)
        dcp.load({"loader": resumed}, checkpoint_id=folder)
        assert take(resumed) == rest

        # The other rank's state alone is exact, or refused.
        resumed, own_seeds = make(stream, seed), states[0]["seed"] != states[1]["seed"]
        if stream is streams.Continues or own_seeds:
            before = torch.get_rng_state()
            with pytest.raises(StateError, match="another seed" if own_seeds else "of its own"):
                resumed.load_state_dict(states[1 - rank])
            assert torch.equal(torch.get_rng_state(), before)
        else:
            with pytest.warns(DataWarning, match="will replay"):
                resumed.load_state_dict(states[1 - rank])
            assert take(resumed) == rest


def test_each_rank_resumes_its_own_stream_and_seed(tmp_path):
    run_ranks(2, _checkpoints, tmp_path, timeout=50)


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"topology": Topology(0, 3)}, "in 2 part"),
        ({"topology": Topology(0, 1)}, "in 2 part"),
        ({"topology": Topology(1, 2)}, "not of rank 1"),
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
    if "topology" in change:  # With this tail, the other rank may not have finished the epoch.
        with pytest.raises(StateError, match="need not have taken the same steps"):
            loader.load_state_dict(saved.state_dict())
    other = DataLoader(streams.Continues(12), **{**arguments, "topology": Topology(1, 2)})
    take(other)
    loader.load_state_dict([saved.state_dict(), other.state_dict()])
    assert loader.epoch == 1
    assert take(loader) == take(DataLoader(streams.Continues(12), **{**arguments, **change}))
