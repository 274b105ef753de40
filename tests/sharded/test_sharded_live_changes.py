"""Assigning `batch_size` and `topology` to a loader over a sharded stream, in mid-pass."""

import os
import random
import signal
import warnings
from collections import Counter
from datetime import timedelta
from functools import partial
from itertools import islice

import pytest
import torch.distributed as dist

from seekloader import DataLoader, DataWarning, ShardedStream, StateError, Topology
from tests.support.data import through_json
from tests.support.ranks import run_ranks
from tests.support.shards import (
    Logged,
    Rows,
    count_up,
    flat,
    loader_of,
    noisy,
    real_rows,
    samples_of,
    stream_of,
)

SIZES = [17, 0, 30, 9, 22, 14, 1, 25]


def mixture(**options):
    streams = [stream_of(SIZES, window=4, **options), stream_of([40], Rows, 10, transform=noisy)]
    return ShardedStream.mix(streams, [2, 1])


ENDLESS = {
    "endless": partial(stream_of, SIZES, window=4, transform=noisy, endless=True),
    "shared shards": partial(stream_of, [30, 45], lanes=5, window=4, endless=True),
    "mixture": mixture,
    "mixture of many lanes": partial(mixture, lanes=36),
}


@pytest.mark.filterwarnings("ignore:.*replays those lanes")
@pytest.mark.parametrize("kind", ENDLESS)
@pytest.mark.parametrize("seed", range(3))
def test_an_endless_stream_keeps_its_order_through_any_changes(kind, seed):
    """Steps fail, ranks go and join, and the size and the weights change."""
    chance, make = random.Random(seed), partial(loader_of, auto_commit=False)
    loaders = [make(ENDLESS[kind](), 3, rank, 2) for rank in range(2)]
    (alone := loader_of(ENDLESS[kind]())).load_state_dict([one.state_dict() for one in loaders])
    passes, unbroken = list(map(iter, loaders)), iter(alone)
    for number in range(20):
        step = flat(map(next, passes))
        if not (fails := number > 1 and chance.random() < 0.25):
            alone.batch_size = len(step)
            assert Counter(step) == Counter(next(unbroken))
            for loader in loaders:
                loader.commit()
        if "mixture" in kind and number % 6 == 5 and not fails:
            for loader in (alone, *loaders):
                loader.dataset.set_weights([number, 7])
        if fails or chance.random() < 0.25:
            ranks = chance.randint(1, 4)
            alive = chance.sample(range(len(loaders)), chance.randint(1, min(ranks, len(loaders))))
            loaders, passes = [loaders[n] for n in alive], [passes[n] for n in alive]
            for rank, loader in enumerate(loaders):
                loader.topology = Topology(rank, ranks)
            for rank in range(len(loaders), ranks):
                loaders.append(make(ENDLESS[kind](), 3, rank, ranks))
                loaders[-1].load_state_dict(through_json(loaders[0].state_dict()))
                passes.append(iter(loaders[-1]))
        size = chance.randint(1, 6)
        for loader in loaders if chance.random() < 0.5 else ():
            loader.batch_size = size


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"concurrency": 3}])
def test_a_ramp_holds_from_each_next_batch_and_does_nothing_twice(tmp_path, options):
    read, transform = Logged(count_up, tmp_path / "read"), Logged(int, tmp_path / "transform")
    make = partial(stream_of, SIZES, lanes=4, window=4)
    loader, batches = loader_of(make(read, transform=transform), 1, **options), []
    for batch in loader:
        batches.append(batch)
        loader.batch_size += 1
    assert [len(batch) for batch in batches[:-1]] == [*range(1, 15)]
    assert flat(batches) == flat(loader_of(make(), 7))
    assert sorted(read.calls()) == [*range(8)] and sorted(transform.calls()) == samples_of(SIZES)


def test_a_new_size_survives_a_resume():
    batches = iter(loader := loader_of(mixture(), 2))
    next(batches), next(batches)
    loader.batch_sampler.batch_size = 5
    (resumed := loader_of(mixture(), 2)).load_state_dict(through_json(loader.state_dict()))
    assert real_rows(resumed, 3) == list(islice(batches, 3)) and resumed.position == 0
    assert len(resumed.last_batch.indices) == 5


def test_a_broken_shard_is_counted_though_its_reply_was_thrown_away(caplog):
    def breaks(shard):
        return (sample // (sample != 2013) for sample in count_up(shard))

    loader = loader_of(stream_of(SIZES, breaks, lanes=2, window=4), 3, num_workers=1, max_errors=1)
    for _ in loader:
        loader.batch_size = 5 - loader.batch_size
    assert caplog.text.count("Passed over the rest of shard '(2, 30)'") == 1


def test_what_cannot_be_exact_raises_and_changes_nothing():
    def fails(sample):
        return sample // (sample != 2)

    def make():
        stream = stream_of([20, 20], lanes=1, shuffle=False, transform=fails)
        return loader_of(stream, 1, 0, 2, tail="exact", max_errors=1)

    batches, expected = iter(loader := make()), list(make())
    seen = [next(batches), next(batches)]  # It has had no batch in the step in between.
    with pytest.raises(RuntimeError, match=r"batch_size cannot be changed.*between epochs"):
        loader.batch_size = 2
    with pytest.raises(StateError, match=r'tail="exact".*only some ranks'):
        loader.topology = Topology(0, 1)
    assert seen + list(batches) == expected


def test_ranks_that_share_lanes_replay_none_for_another_batch_size():
    def run(rank):
        opened = []

        def read(shard):
            opened.append(shard)
            return count_up(shard)

        stream = stream_of([4] * 400, read, lanes=8, endless=True)
        batches, seen = iter(loader := DataLoader(stream, 8, collate_fn=list, seed=0)), []
        for size in (8, 2, 1, 5):
            loader.batch_size = size
            opened.clear()
            for _ in range(40 if size == 8 else 3):
                seen += next(batches)
                dist.barrier()
            assert size == 8 or len(opened) <= 8 * 3
        return seen

    seen = flat(run_ranks(3, run, timeout=50))
    assert sorted(seen) == sorted(
        flat(real_rows(loader_of(stream_of([4] * 400, lanes=8, endless=True), len(seen)), 1))
    )


def long_mixture(read=count_up):
    streams = [stream_of([3] * 360, read, 400 * n, lanes=36) for n in range(2)]
    return ShardedStream.mix(streams, [1, 2])


def train(name, folder, breaking):
    """Rank "a", which serves the store, is killed two steps after a checkpoint."""
    opened, trained = [], []

    def read(shard):
        opened.append(shard)
        return (sample // (name != breaking or len(opened) != 5) for sample in count_up(shard))

    dist.init_process_group("gloo", "env://", timedelta(seconds=40), 3, "abc".index(name))
    options = {"collate_fn": list, "seed": 0, "auto_commit": False, "max_errors": 1}
    loader = DataLoader(long_mixture(read), 12, **options)
    for batch in islice(loader, 45):
        if (name, len(trained)) == ("a", 42):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            dist.all_gather_object(step := [None] * dist.get_world_size(), batch)
        except RuntimeError:
            step = None
        if step is None:
            dist.destroy_process_group()
            store = dist.FileStore(str(folder / "store"), 2)
            dist.init_process_group("gloo", store=store, rank="bc".index(name), world_size=2)
            opened.clear()
            try:
                loader.topology, loader.batch_size = Topology.from_group(), 18
            except StateError as error:
                return str(error), None
            continue
        trained.append(sorted(flat(step)))
        loader.commit()
        loader.dataset.set_weights([len(trained), 20])
        if len(trained) == 40:
            loader.gather_state()
    return trained, len(opened)


@pytest.mark.parametrize("breaking", [None, "a"])
def test_survivors_take_over_from_the_last_gathered_state(tmp_path, breaking):
    def run(rank):
        warnings.simplefilter("error", DataWarning)
        if rank:
            return train("abc"[rank], tmp_path, breaking)
        if not (child := os.fork()):
            try:
                train("a", tmp_path, breaking)
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    code, *survivors = run_ranks(3, run, group=False, timeout=80)
    assert code == -signal.SIGKILL
    loader, unbroken = loader_of(long_mixture(), 36), []
    for batch in islice(loader, 44):
        unbroken.append(sorted(batch))
        loader.dataset.set_weights([len(unbroken), 20])
    for trained, opened in survivors:
        if breaking:  # The dead rank cut a shard short, which a replay need not do.
            assert "max_errors has passed over" in trained
        else:
            assert trained == unbroken and opened < 18 * 2 * 3  # From the start, it would be 260.
