"""States of ranks that differ: gathered, kept by torch.distributed.checkpoint, or blended."""

import warnings
from functools import partial
from itertools import chain, islice, product, repeat

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from seekloader import DataLoader, StateError, Topology
from seekloader.state.joining import merge
from tests.golden.cases import CountsReads, Marked, MarkedContinues, Shuffles, StatefulPart
from tests.support.data import Rows, flat, take, through_json
from tests.support.ranks import run_ranks
from tests.support.shards import stream_of


def steps_of(loader, count):
    return take(chain.from_iterable(repeat(loader)), count)


def save_and_load(folder, loader, fresh, kept_rank, key="loader", **arguments):
    """A tensor that only one rank has makes the planner keep all keys of the other's."""
    weights = {} if kept_rank in (None, dist.get_rank()) else {"weights": torch.ones(99)}
    dcp.save({**weights, key: loader}, checkpoint_id=folder, **arguments)
    dcp.load({key: fresh}, checkpoint_id=folder)
    return fresh


COMMITS = {
    "in step": ([(0,)], [(0,)]),
    "rank 0 ahead": ([(0,), (1,)], [(0,)]),
    "rank 1 ahead": ([], [(0,)]),
    "out of order": ([(0,)], [(0,), (2,)]),
    "a row ahead": ([(0,), (1, [1])], [(0,)]),
}


def commits_apart(rank, folder):
    build = partial(DataLoader, Rows(20), 2, True, shard=True, auto_commit=False, collate_fn=list)
    found = {}
    for (name, commits), kept in product(COMMITS.items(), (None, 0, 1)):
        loader = build()
        batches = list(islice(passing := iter(loader), 3))
        trained = []
        for step, *places in commits[rank]:
            loader.commit(step, *places)
            trained += [batches[step][place] for place in (places[0] if places else (0, 1))]
        resumed = save_and_load(folder / f"{name} {kept}", loader, build(), kept)
        del passing
        for batch in resumed:
            trained += batch[: len(batch) - resumed.last_batch.padding]
        found[name, kept] = trained

    stream = DataLoader(MarkedContinues(20), 2, shard=True, auto_commit=False)
    take(stream, 4)
    for _ in range(1 + rank):
        stream.commit()
    with pytest.raises(StateError, match="different steps"):
        dcp.save({"loader": stream}, checkpoint_id=folder / "stream")
    return found


def test_a_distributed_checkpoint_of_ranks_that_commit_apart_is_exact_or_refused_at_once(tmp_path):
    first, second = run_ranks(2, commits_apart, tmp_path, timeout=60)
    for case in first:
        assert sorted(first[case] + second[case]) == list(range(20)), case


OWN = {
    "stream": lambda rank: DataLoader(MarkedContinues(8, 50 * rank), 2, shard=False),
    "shuffle": lambda rank: DataLoader(Marked(7), 2, True, shard=False),
    "given seeds": lambda rank: DataLoader(Marked(7), 2, True, shard=False, seed=rank),
    "other lengths": lambda rank: DataLoader(Marked(5 + 4 * rank), 2, True, shard=False),
    "sampler": lambda rank: DataLoader(Marked(9), 2, sampler=Shuffles(5 + rank), shard=False),
    "stateful sampler": lambda rank: DataLoader(Rows(16), 2, sampler=StatefulPart(8), shard=False),
    "stateful dataset": lambda rank: DataLoader(CountsReads(15), 2, True, shard=True),
    "shards": lambda rank: DataLoader(stream_of([9, 5, 8, 7], endless=True), 2),
    "shards apart": lambda rank: DataLoader(stream_of([20, 24], shuffle=False), 2, tail="exact"),
}


def own_states(rank, folder):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", category=UserWarning, module="torch")
    torch.manual_seed(rank)
    other_group = dist.new_group()
    for name, build in OWN.items():
        loader = build(rank)
        batches = chain.from_iterable(repeat(loader))
        take(batches, 6)
        resumed = [
            save_and_load(folder / f"{name} {kept}", loader, build(rank), kept)
            for kept in (None, 0, 1)
        ]
        resumed += [
            save_and_load(folder / f"{name} keys", loader, build(rank), None, f"loader{rank}"),
            save_and_load(folder / name, loader, build(rank), 0, process_group=other_group),
            build(rank),
        ]
        resumed[-1].load_state_dict(through_json(loader.gather_state()))
        dcp.async_save({"loader": loader}, checkpoint_id=folder / f"{name} async").result()
        resumed.append(build(rank))
        dcp.load({"loader": resumed[-1]}, checkpoint_id=folder / f"{name} async")
        rest = take(batches, 4)
        for number, each in enumerate(resumed):
            assert steps_of(each, 4) == rest, (name, number)

    if rank == 0:  # It must not wait for the other.
        dcp.save({"loader": OWN["stream"](0)}, checkpoint_id=folder / "alone", no_dist=True)


def test_a_distributed_checkpoint_keeps_what_differs_by_rank(tmp_path):
    run_ranks(2, own_states, tmp_path, timeout=60)


def unsplit(rank, size=9, world_size=2, **arguments):
    ranks = Topology(rank, world_size)
    return DataLoader(Marked(size), 2, True, shard=False, topology=ranks, **arguments)


def begun(loader, steps=2):
    take(loader, steps)
    return loader.state_dict()


def test_another_ranks_state_is_exact_or_refused():
    resumed = unsplit(1, seed=4)
    resumed.load_state_dict(begun(unsplit(0, seed=4)))
    assert take(resumed) == take(unsplit(1, seed=4))[2:]
    for saved, here, cause in [
        ({}, {}, "a seed of its own"),
        ({"seed": 0}, {"seed": 1}, "a seed of its own"),
        ({"seed": 4, "auto_commit": False}, {"seed": 4}, "commits of its own"),
    ]:
        with pytest.raises(StateError, match=f"{cause}.*rank 0 but not of rank 1"):
            unsplit(1, **here).load_state_dict(begun(unsplit(0, **saved)))


def test_ranks_that_read_by_themselves_each_find_their_place_in_a_merged_state():
    loaders = [unsplit(rank, 9 + rank, 3, seed=4) for rank in range(3)]
    loaders[2].exclude([3])
    states = [begun(loader, 2 + rank % 2) for rank, loader in enumerate(loaders)]
    for merged in (merge(states), merge([states[2], merge(states[:2])])):
        for rank, state in enumerate(states):
            resumed = unsplit(rank, 9 + rank, 3, seed=4)
            resumed.load_state_dict(through_json(merged))
            assert resumed.state_dict() == state
    with pytest.raises(StateError, match="none for rank 0 of 2"):
        unsplit(0, seed=4).load_state_dict(merge(states))


def test_a_blend_of_two_ranks_keys_is_refused_or_is_one_of_them():
    def build(rank):
        return DataLoader(Rows(20), 2, True, seed=0, auto_commit=False, topology=Topology(rank, 2))

    loaders = [build(rank) for rank in range(2)]
    for rank, loader in enumerate(loaders):
        take(loader, 3)
        for _ in range(1 + rank):
            loader.commit()
    first, second = (loader.state_dict() for loader in loaders)
    differing = [key for key in first if first[key] != second[key]]
    assert len(differing) == 3
    for choices in product((first, second), repeat=3):
        blend = first | {key: state[key] for key, state in zip(differing, choices, strict=True)}
        if blend not in (first, second):
            with pytest.raises(StateError, match=r"ranks' states differed.*gather_state"):
                build(0).load_state_dict(blend)
    resumed = DataLoader(Rows(20), 4, True)
    resumed.load_state_dict([first, second])
    assert len(flat(take(resumed))) == 14
