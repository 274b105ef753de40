"""Real ranks check each other on a loader's first pass, and are told only of real faults."""

import random
import re
import time
import warnings
from datetime import timedelta
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, Subset

from seekloader import DataLoader, DataWarning, ShardedStream, Topology, describe
from seekloader.loading.ranks import ending, store
from tests.support import streams
from tests.support.data import Noisy, Rows, take
from tests.support.ranks import run_ranks
from tests.support.tables import Holder, files


def told(function, *arguments):
    """What this rank is told, after which it waits for the others."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*arguments)
    dist.barrier()
    return [str(each.message) for each in caught if issubclass(each.category, DataWarning)]


def in_step(batches):
    for _ in batches:
        dist.barrier()


def shuffled(size=80, **arguments):
    return DataLoader(Rows(size), 4, shuffle=True, **arguments)


def restored(steps):
    loader, resumed = shuffled(topology=Topology(0, dist.get_world_size())), shuffled()
    loader.skip(steps * 4 * dist.get_world_size())
    resumed.load_state_dict(loader.state_dict())
    return resumed


class OwnPart:
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return iter(range(self.first, 32, 2))


def sharded(shards):
    return ShardedStream(shards, lambda shard: range(10 * shard, 10 * shard + 10))


# Each takes 1 on the rank that differs, and 0 on the others.
FAULTS = {
    "rows.*shard=False": lambda odd: DataLoader(Subset(Rows(40), range(odd, 40, 2)), 4),
    "rows.*sort": lambda odd: DataLoader(Holder(files=files(range(200)[:: 1 - 2 * odd])), 4),
    "rows": lambda odd: DataLoader(range(40 * odd, 40 * odd + 40), 40),
    "seed: rank 0 has 0, and rank . has 1": lambda odd: shuffled(seed=odd),
    "length: rank 0 has 80, and rank . has 2": lambda odd: shuffled(80 - 78 * odd, tail="exact"),
    "batch size": lambda odd: DataLoader(Rows(50), 4 + odd),
    "cursor": lambda odd: restored(2 + odd),
    "order: ": lambda odd: DataLoader(Rows(60), 4, shuffle=bool(odd)),
    "indices.*only this rank's part": lambda odd: DataLoader(Rows(32), 2, sampler=OwnPart(odd)),
    "indices.*shard=False": lambda odd: DataLoader(Rows(16), 2, sampler=[*range(odd, 16, 2)]),
    "indices": lambda odd: DataLoader(Rows(64), 4, sampler=DistributedSampler(Rows(64), seed=odd)),
    "shards": lambda odd: DataLoader(sharded(range(odd, 6 + odd)), 4, tail="exact"),
}


def _faults(rank):
    odd = int(rank == dist.get_world_size() - 1)
    return {cause: told(take, make(odd)) for cause, make in FAULTS.items()}


@pytest.mark.parametrize("world_size", [2, 3])
def test_every_rank_is_told_once_what_differs(world_size):
    for found in run_ranks(world_size, _faults):
        for cause, messages in found.items():
            assert len(messages) == 1, (cause, messages)
            assert re.search(f"disagree on the loader's .*{cause}", messages[0]), messages


def _long_pass(rank):
    loader = shuffled(10**9, seed=rank)
    early = told(in_step, islice(loader, 12))
    later = told(in_step, islice(loader, 12))
    with warnings.catch_warnings(action="error"), pytest.raises(DataWarning, match="seed"):
        take(strict := shuffled(seed=2 + rank))
    return len(early), later, len(take(strict)) > 0


def test_a_long_pass_is_told_early_and_an_error_leaves_the_loader_usable():
    assert run_ranks(2, _long_pass) == [(1, [], True)] * 2


def _alone(rank):
    store.PATIENCE, ending.GRACE, found = 0.3, 0.1, []
    loaders = [
        lambda: DataLoader(Rows(100), 10),
        lambda: DataLoader(Rows(100), 50),
        lambda: DataLoader(streams.Plain(100), 10, shard=True),
        lambda: DataLoader(streams.Plain(50), 10, shard=False),
        lambda: DataLoader(streams.Plain(50), 10, shard=False, drop_last=True),
        lambda: DataLoader(streams.Plain(5), 10, shard=False),
    ]
    for make in loaders * 2:  # Before the ranks have met, and after.
        steps = []
        if len(found) >= 6 and make is not loaders[1]:  # There, a peek is the whole pass.
            next(iter(make()))
            dist.barrier()
        found.append(told(lambda: rank or steps.extend(make())))  # noqa: B023
        assert len(steps) == (0 if rank else 1 if len(found) % 6 in (0, 2) else 5)
        if len(found) >= 6:
            store.PATIENCE = 20
            assert told(in_step, make()) == []
            store.PATIENCE = 0.3
    return found


def test_a_rank_that_runs_a_split_loader_alone_is_told_and_goes_on():
    first, second = run_ranks(2, _alone, timeout=60)
    assert [len(messages) for messages in first] == [1] * 12
    assert all("only some ranks run" in messages[0] for messages in first)
    assert second == [[]] * 12


class Cached(Holder):
    def __getitem__(self, row):
        self.cache[row] = f"{row} decoded"
        return row


def _sound(rank):
    random.seed(rank), torch.manual_seed(rank)
    own = torch.Generator().manual_seed(rank)

    def slow():
        time.sleep(0.5 * rank)
        take(DataLoader(Noisy(90), 4, shuffle=True))

    def looks_on_one_rank():
        loader = shuffled(200)
        if rank == 0:
            next(iter(loader))
            batches = iter(shuffled(300, seed=5))
            take(batches, 5)
            time.sleep(0.3)
            take(shuffled(shard=False))
        take(loader)

    def the_opener_leaves_early():
        take(shuffled(400), 3 if rank == 0 else None)

    def one_after_the_other_left_early():
        time.sleep(0.6 * (rank == 2))
        for _ in islice(shuffled(500), 12):
            time.sleep(0.03 * (rank == 0))
        take(shuffled(600))

    def two_at_once():
        for _ in zip(shuffled(160), shuffled(160, seed=1), strict=True):
            time.sleep(0.01 * (rank == 0))

    def rebuilt():
        for _ in range(3):
            time.sleep(0.05 * rank)
            take(shuffled(24))

    def warm_cache():
        dataset = Cached(cache=[None] * 30)
        if rank == 1:
            take(DataLoader(dataset, shard=False))
        take(DataLoader(dataset, 4))

    def local_files():
        dataset = Holder(files=files(range(70), f"/scratch/{rank}"), handle=object())
        take(loader := DataLoader(dataset, 4, shuffle=True, num_workers=1))
        loader.verify()

    scripts = [
        *(the_opener_leaves_early, slow, looks_on_one_rank, two_at_once, rebuilt),
        *(one_after_the_other_left_early, warm_cache, local_files),
        lambda: take(DataLoader(Rows(30), 4, generator=own)),
        lambda: take(shuffled(seed="torch")),
        lambda: rank or take(shuffled(90).preview()),
        lambda: take(DataLoader(Rows(31), 4, sampler=DistributedSampler(Rows(31)), seed=rank)),
        lambda: take(DataLoader(Rows(32), 4, sampler=torch.utils.data.RandomSampler(Rows(32)))),
        lambda: take(DataLoader(Rows(1), 4, sampler=[0], tail="exact")),
        lambda: take(DataLoader(Subset(Rows(40), range(rank, 40, 3)), 4, shard=False)),
        lambda: take(DataLoader(streams.Noisy(40), 4, shard=True)),
        lambda: take(DataLoader(sharded(range(6)), 4)),
        lambda: rank or take(shuffled(topology=Topology(0, 1))),
    ]
    return [(number, found) for number, script in enumerate(scripts) if (found := told(script))]


def test_sound_scripts_are_told_nothing():
    assert run_ranks(3, _sound) == [[]] * 3


def _pairs(rank):
    topology = Topology(rank // 2, 2)
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    stage = Holder(files=files(range(rank % 2, 80, 2)))  # Each stage of a pipeline has its own.
    sound = [
        told(in_step, shuffled(topology=topology)),
        told(in_step, DataLoader(stage, 2, topology=topology)),
        told(in_step, DataLoader(stage, 2, topology=groups[rank % 2])),
        told(lambda: rank % 2 or take(shuffled(70, topology=topology))),
    ]
    store.PATIENCE = 0.5
    return sound, len(told(take, shuffled(topology=topology, seed=1 + rank // 2)))


def test_processes_that_share_a_data_rank():
    assert run_ranks(4, _pairs) == [([[]] * 4, 1)] * 4


def _start(rank, path, seeds):
    timeout = timedelta(seconds=60)
    kept = dist.FileStore(str(path), -1)
    attempt = dist.PrefixStore(str(seeds), kept)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=2, timeout=timeout)
    # As under torchrun, the loaders of each start find those of the last in the store.
    dist.distributed_c10d._get_process_group_store = lambda group: kept
    time.sleep(0.2 * rank)
    return len(told(in_step, shuffled(seed=seeds[rank])))


def test_a_restart_over_the_same_store_sees_nothing_of_the_last_start(tmp_path):
    for seeds, messages in (((0, 0), 0), ((0, 1), 1), ((1, 1), 0)):
        assert run_ranks(2, _start, tmp_path / "store", seeds, group=False) == [messages] * 2


def _requests(rank):
    real, requests = dist.PrefixStore, []

    class Counting:
        def __init__(self, *arguments):
            self.store = real(*arguments)

        def __getattr__(self, name):
            requests.append(name)
            return getattr(self.store, name)

    store.dist = type("dist", (), {**vars(dist), "PrefixStore": Counting})
    loader, counts = shuffled(4000), []
    before = torch.get_rng_state()
    for _ in loader:
        counts.append(len(requests))
        if len(counts) < 20:
            dist.barrier()
    take(loader)
    assert torch.equal(before, torch.get_rng_state())
    return counts[0], counts[6] == counts[-2], len(requests) < 40


@pytest.mark.parametrize("world_size", [2, 5])
def test_a_rank_makes_few_requests_and_none_for_a_first_batch(world_size):
    assert run_ranks(world_size, _requests) == [(0, True, True)] * world_size


def _late(rank):
    store.PATIENCE, ending.GRACE, counts = 0.2, 0.1, []
    for drop_last in (False, True):
        time.sleep(0.6 * rank)
        loader = DataLoader(streams.Plain(16 + 8 * rank), 2, shard=False, drop_last=drop_last)
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", ".*as padding")
            for step, _ in enumerate(loader, 1):
                if step % 4 == 0:  # as under gradient accumulation
                    dist.barrier()
        counts.append(step)
    return counts


def test_streams_end_together_though_a_rank_comes_after_the_others_gave_up_waiting():
    assert run_ranks(2, _late) == [[12, 8]] * 2


def _verify(rank):
    loader = DataLoader(Subset(Rows(40), range(rank, 40, 2)), 4)
    with pytest.raises(RuntimeError, match="disagree on the loader's rows"):
        loader.verify()
    assert told(take, loader) == describe(loader).problems != []
    return describe(loader).rows


def test_verify_and_describe_show_that_rows_differ():
    first, second = run_ranks(2, _verify)
    assert first != second


def _host_ends(rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    dist.barrier()
    if rank:
        time.sleep(0.5)
        return len(take(shuffled()))
    dist.destroy_process_group()
    return 0


def test_a_pass_goes_on_when_the_stores_host_has_ended():
    assert run_ranks(2, _host_ends, group=False) == [0, 10]
