"""Scripts that would get wrong samples of a sharded stream, unless they were stopped."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
import torch

from seekloader import DataLoader, ShardedStream, StateError, Topology
from tests.support.data import trained


def read(shard):
    return range(100 * shard, 100 * shard + 10)


def loader_of(shards=range(6), read=read, *, lanes=None, endless=False, **keywords):
    stream = ShardedStream(shards, read, shuffle=False, lanes=lanes, endless=endless)
    return DataLoader(stream, 4, collate_fn=list, seed=0, **keywords)


def take(loader, steps):
    return list(islice(loader, steps))


class Slotted:
    __slots__ = ("number",)

    def __init__(self, number):
        self.number = number


def fragments(folder):
    for number in range(3):
        pyarrow.parquet.write_table(pa.table({"n": [number]}), folder / f"{number}.parquet")
    return list(pyarrow.dataset.dataset(folder).get_fragments())


@pytest.mark.parametrize(
    "make",
    [
        lambda _: np.array_split(np.array([f"data/{n}.txt" for n in range(60)]), 3),
        lambda _: torch.arange(60).view(3, 4, 5),
        lambda _: [frozenset("ab"), frozenset("cd"), frozenset("ef")],
        lambda _: [Slotted(number) for number in range(3)],
        fragments,
    ],
)
def test_another_list_is_refused_whatever_a_shard_is(make, tmp_path):
    state = loader_of(make(tmp_path)).state_dict()
    loader_of(make(tmp_path)).load_state_dict(state)
    with pytest.raises(StateError, match="another list of shards"):
        loader_of(list(make(tmp_path))[::-1]).load_state_dict(state)


@pytest.mark.parametrize(
    "wrap", [list, np.array, lambda files: {"files": files}, lambda files: [[f, 0] for f in files]]
)
@pytest.mark.parametrize("count", [10, 1000])
def test_shards_that_differ_after_their_first_items_are_refused(wrap, count):
    one, two, new = ([f"data/{name}-{n}.txt" for n in range(count)] for name in "abc")
    state = loader_of([wrap(one), wrap(two)]).state_dict()
    loader_of([wrap(one), wrap(two)]).load_state_dict(state)
    loader_of([wrap(one), wrap(two), wrap(new)]).load_state_dict(state, appended=True)
    one[-2], two[-2] = two[-2], one[-2]
    for more in ([], [wrap(new)]):
        with pytest.raises(StateError, match="another list of shards"):
            loader_of([wrap(one), wrap(two), *more]).load_state_dict(state, appended=True)


def test_a_shard_that_can_be_read_only_once_is_refused():
    with pytest.raises(TypeError, match="only once"):
        ShardedStream([iter("ab"), iter("cd")], iter)


@pytest.mark.parametrize("max_errors", [0, 9])
def test_a_buffer_that_read_fills_anew_is_refused(max_errors):
    def refill(shard):
        buffer = np.zeros(3)
        for number in read(shard):
            buffer[:] = number
            yield buffer

    with pytest.raises(ValueError, match="changes it in between"):
        take(loader_of(read=refill, max_errors=max_errors), 1)


@pytest.mark.parametrize("wrap", [lambda b: {"ids": b}, lambda b: (b[:], 1), torch.from_numpy])
def test_a_buffer_is_refused_inside_new_samples_too(wrap):
    def refill(shard):
        buffer = np.zeros(3)
        for number in read(shard):
            buffer[:] = number
            yield wrap(buffer)

    with pytest.raises(ValueError, match="changes it in between"):
        take(loader_of(read=refill), 1)


def test_a_sample_may_refer_to_an_object_that_reads_on():
    def members(shard):
        archive = SimpleNamespace(offset=0)
        for archive.offset in read(shard):
            yield archive.offset, archive

    assert [number for number, _ in take(loader_of(read=members), 1)[0]] == [0, 1, 2, 3]


def test_a_subclass_whose_iter_would_be_passed_over_is_refused():
    class Filtered(ShardedStream):
        def __iter__(self):
            return (sample for sample in super().__iter__() if sample % 2)

    with pytest.raises(TypeError, match=r"Filtered.*__iter__.*read"):
        DataLoader(Filtered(range(3), read))


def test_read_may_repeat_a_sample():
    def thrice(shard):
        for number in read(shard):
            yield from [[number]] * 3

    assert take(loader_of(read=thrice), 2) == [[[0], [0], [0], [1]], [[1], [1], [2], [2]]]


def test_an_endless_stream_keeps_a_skip_when_the_next_epoch_is_named():
    loader = loader_of(endless=True)
    take(loader, 2)
    loader.skip(12)
    loader.set_epoch(1)
    assert take(loader, 1) == [[200, 201, 202, 203]]


@pytest.mark.parametrize(("lanes", "ranks"), [(3, 2), (2, 4)])
def test_ranks_that_share_lanes_must_have_committed_the_same_steps(lanes, ranks):
    states = []
    for rank in range(ranks):
        topology = Topology(rank, ranks)
        loader = loader_of(lanes=lanes, topology=topology, tail="exact", auto_commit=False)
        take(loader, 2)
        for _ in range(1 if rank else 2):
            loader.commit()
        states.append(loader.state_dict())
    with pytest.raises(StateError, match="share lanes"):
        loader_of(tail="exact").load_state_dict(states)


def test_appended_shards_stay_out_of_an_epoch_that_the_first_rank_has_ended():
    def uneven(shard):
        return range(100 * shard, 100 * shard + (10 if shard % 2 else 3))

    def ranks(shards, state=None):
        for rank in range(2):
            loader = loader_of(range(shards), uneven, topology=Topology(rank, 2), tail="exact")
            if state is not None:
                loader.load_state_dict(state, appended=True)
            yield loader

    seen, states = [], None
    for shards in (4, 6):
        loaders = list(ranks(shards, states))
        seen += [batch for loader in loaders for batch in take(loader, 1)]
        trained(*loaders)
        states = [loader.state_dict() for loader in loaders]
    assert [state["epoch"] for state in states] == [1, 0]

    last = loader_of(range(6), uneven, tail="exact")
    last.load_state_dict(states)
    rows = sorted(row for batch in [*seen, *last] for row in batch)
    assert rows == [row for shard in range(4) for row in uneven(shard)]
