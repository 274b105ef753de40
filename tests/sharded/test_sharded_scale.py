"""One rank's state, requests and work do not grow with the number of ranks."""

import json
import math
import sys
import tracemalloc
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch.distributed as dist

from seekloader import DataLoader, DataWarning, ShardedStream, StateError
from seekloader.ranks.store import SharedKeys
from seekloader.sharded import cursor, lengths, pass_store
from seekloader.sharded.interleaving import Interleaving
from seekloader.sharded.stream import InterleavedStream
from tests.support.many_ranks import OtherRanks
from tests.support.ranks import run_ranks
from tests.support.shards import flat, loader_of, real_rows, samples_of, simulate, stream_of
from tests.support.states import fields


class OthersAhead(SharedKeys):
    """The store of a job whose other ranks have reached every milestone. It counts requests."""

    def __init__(self, ranks):
        super().__init__(dist.HashStore(), "job", ranks, 1)
        self.requests = Counter()

    def under(self, name):
        return self

    def count(self, key):
        return super().count(key) + (key != "reading") * (self.ranks.world_size - 1)

    def __getattribute__(self, name):
        if name == "store":
            vars(self).get("requests", Counter())["all"] += 1
        return super().__getattribute__(name)


def read(shard):
    return iter(range(1000 * shard, 1000 * shard + 1000))


def source(**options):
    return ShardedStream(range(8192), read, window=16, **options)


STREAMS = {
    "finite": lambda ranks: source(),
    "endless": lambda ranks: source(endless=True),
    "shared lanes": lambda ranks: source(lanes=ranks * 3 // 2),
    "mixture": lambda ranks: ShardedStream.mix([source() for _ in range(10)], range(1, 11)),
}


def lines_run(function):
    lines, before = Counter(), sys.gettrace()

    def trace(frame, event, argument):
        lines["all"] += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return lines["all"]


def costs(make, ranks, monkeypatch):
    """Those of 10 windows and a save. What is done in C shows in the memory that it takes."""
    loader = loader_of(make(ranks), 8, 0, ranks, auto_commit=False)
    keys = OthersAhead(loader.topology)
    for module in (cursor, pass_store):
        monkeypatch.setattr(module, "shared_keys", lambda _: keys)
    batches = iter(loader)

    def steps():
        for _ in islice(batches, 20):
            loader.commit()
        return loader.state_dict()

    steps(), keys.requests.clear()
    found = {"lines": lines_run(steps), "requests": keys.requests["all"]}
    tracemalloc.start()
    state = steps()
    found["memory"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # A gathered state is the shared part and every rank's entry, so it is then linear.
    return found | {part: len(json.dumps(fields(state)[part])) for part in ("extra", "ranks")}


@pytest.mark.parametrize("kind", STREAMS)
def test_from_64_to_4096_ranks_nothing_doubles(kind, monkeypatch):
    few, many = (costs(STREAMS[kind], ranks, monkeypatch) for ranks in (64, 4096))
    assert {name: (few[name], many[name]) for name in few if many[name] > 2 * few[name]} == {}
    assert (few["requests"] > 0) == (kind in ("finite", "shared lanes"))


def of_lengths(sizes, opened, interleaves=False):
    """Lane `n` has shard `n`, of `sizes[n]` samples."""

    def read(shard):
        opened.append(shard)
        return range(sizes[shard])

    def part(shards):
        return ShardedStream(shards, read, shuffle=False, lanes=len(shards), window=1024)

    if not interleaves:
        return part(range(len(sizes)))
    halves = range(len(sizes) // 2), range(len(sizes) // 2, len(sizes))
    mix = Interleaving((0.75, 0.25), "all_exhausted_without_replacement", 1)
    return InterleavedStream([*map(part, halves)], mix)


def costs_later(ranks, each, shortest, longest, steps, interleaves=False, **options):
    """Those of 128 steps and a save after so many `steps`, with `each` lanes for each rank."""
    sizes, opened = np.random.default_rng(0).integers(shortest, longest, ranks * each).tolist(), []
    sizes[rank := ranks // 3] = shortest
    loader = loader_of(of_lengths(sizes, opened, interleaves), 8, rank, ranks, **options)
    with pytest.MonkeyPatch.context() as patch:
        others, batches = OtherRanks(loader.topology, sizes, 1024, patch), iter(loader)
        assert sum(1 for _ in islice(batches, steps)) == steps
        loader.state_dict(), others.costs.clear()  # The first digests the shards' names.
        found = {"lines": lines_run(lambda: list(islice(batches, 128))), **others.costs}
        tracemalloc.start()
        assert sum(1 for _ in islice(batches, 16)) == 16
        state = loader.state_dict()
        found["memory"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return found | {"state": len(json.dumps(state)), "shards opened": len(opened)}


def doubled(few, many):
    return {name for name in few if many[name] > 2 * few[name]}


def test_nothing_doubles_for_a_rank_that_goes_on_by_itself_once_a_lane_has_ended():
    few, many = (costs_later(n, 4, 50, 10**4, 40, tail="exact") for n in (64, 4096))
    assert not doubled(few, many) and "requests" not in many, (few, many)


def test_nothing_doubles_in_an_interleaving_until_a_lane_ends():
    few, many = (costs_later(n, 2, 10**5, 2 * 10**5, 20, interleaves=True) for n in (64, 4096))
    assert not doubled(few, many) and few["requests"], (few, many)


@pytest.mark.parametrize(("each", "interleaves"), [(1, False), (2, False), (2, True)])
def test_in_a_shared_tail_only_arrays_and_the_news_of_ends_grow(each, interleaves):
    """Each rank hears once of each lane that ends, and plans a step in arrays over all lanes."""
    few, many = (
        costs_later(n, each, 300 // each, 20_000 // each, 500, interleaves) for n in (64, 4096)
    )
    assert doubled(few, many) <= {"bytes", "memory", "shards opened"}, (few, many)
    assert many["shards opened"] <= each * math.log2(4096) / 2
    assert many["bytes"] < few["bytes"] + 10 * 4096 * each
    assert many["memory"] < few["memory"] + 300 * 4096 * each


def test_a_state_with_runs_of_equal_lanes_resumes():
    make = partial(stream_of, [3] * 32 + [30] * 2, lanes=32, shuffle=False)
    first = simulate(make, 2, 8, 7)
    assert fields(first.states[0])["extra"]["uneven"] == [[11, 2], [3, 30]]
    rest = simulate(make, 1, 7, None, first.states)
    assert sorted(flat(first.steps + rest.steps)) == samples_of([3] * 32 + [30] * 2)


def test_real_ranks_read_each_others_posts_only_at_an_epochs_end(monkeypatch):
    monkeypatch.setattr(lengths, "PATIENCE", dict.fromkeys(lengths.PATIENCE, 60) | {"gone": 0})
    sizes, read_all, asked = [200, 210, 220], lengths.read_all, []

    def run(rank):
        loader = DataLoader(stream_of(sizes, window=16), 4, collate_fn=list, seed=0)
        lengths.read_all = lambda *args: asked.append(loader.position) or read_all(*args)
        return real_rows(loader), asked

    batches, positions = zip(*run_ranks(3, run, timeout=50), strict=True)
    assert sorted(flat(flat(batches))) == samples_of(sizes)
    assert 500 < min(flat(positions)) < 600


def wide():
    streams = [stream_of([9] * 36, first=40 * n, lanes=36, window=4) for n in range(2)]
    return ShardedStream.mix(streams, [1, 2])


@pytest.mark.parametrize(("before", "after"), [(2, 3), (4, 5), (5, 1)])
def test_a_mixture_whose_ranks_count_only_their_own_lanes_resumes_on_others(before, after):
    whole, first = simulate(wide, 1, 60, 20), simulate(wide, before, 60 // before, 10)
    assert "counts" not in fields(first.states[0])["extra"]
    rest = partial(simulate, wide, after, 60 // after, 10)
    with warnings.catch_warnings(action="error", category=DataWarning):
        assert first.steps + rest(first.states).steps == whole.steps
    with pytest.warns(DataWarning, match="replays"):
        assert rest(first.states[1]).steps == whole.steps[10:]


def test_with_many_lanes_one_ranks_state_needs_the_weights_on_record():
    def run(rank, ranks, steps, state=None):
        loader = loader_of(wide(), 12 // ranks, rank, ranks)
        if state is not None:
            loader.load_state_dict(state)
        rows = []
        for batch in islice(loader, steps):
            loader.dataset.set_weights([loader.last_batch.step + 1, 5])
            rows += batch
        return sorted(rows), loader.state_dict(), loader.dataset.consumed

    first, states, _ = zip(*(run(rank, 2, 12) for rank in range(2)), strict=True)
    (rest, _, consumed), whole = run(0, 1, 5, states), run(0, 1, 17)
    assert sorted(flat([*first, rest])) == whole[0] and consumed == whole[2]
    assert run(1, 2, 5, states[1])[0] == run(1, 2, 5, states)[0]
    with pytest.raises(StateError, match=r"weights have changed too often.*gather_state"):
        run(0, 1, 5, states[0])
    other = loader_of(wide(), 6, 1, 2)
    real_rows(other, 12)
    with pytest.raises(StateError, match="different weights"):
        run(0, 1, 5, [states[0], other.state_dict()])
