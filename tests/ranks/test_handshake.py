"""Real ranks compare every split pass. All raise if they differ, and sound scripts run."""

import random
import re
import time
from datetime import timedelta
from functools import partial
from itertools import islice, product

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler, Subset

from seekloader import DataLoader, RandomSampler, ShardedStream, Topology
from seekloader.ranks import handshake, store
from tests.support import streams
from tests.support.data import Noisy, Rows, flat, take
from tests.support.ranks import outcome, run_apart, run_ranks
from tests.support.tables import Holder, files

split = partial(DataLoader, shard=True)


def in_step(batches):
    found = []
    for batch in batches:
        found.append(batch)
        dist.barrier()
    return len(found)


def shuffled(size=80, **arguments):
    return DataLoader(Rows(size), 4, shuffle=True, **{"shard": True, **arguments})


def restored(steps):
    saved, resumed = shuffled(seed=0), shuffled(seed=0)
    saved.skip(steps * 4 * dist.get_world_size())
    if steps:
        resumed.load_state_dict(saved.state_dict())
    return resumed


def later(odd):
    take(loader := shuffled(24))
    loader.exclude([odd])
    return loader


class OwnPart:
    def __init__(self, first):
        self.first = first

    def __iter__(self):
        return iter(range(self.first, 32, 2))


def sharded(shards):
    return ShardedStream(shards, lambda shard: range(10 * shard, 10 * shard + 10))


# Each takes 1 on the rank that differs, and 0 on the others.
FAULTS = {
    "rows.*shard=False": lambda odd: split(Subset(Rows(40), range(odd, 40, 2)), 4),
    "rows.*sort": lambda odd: split(Holder(files=files(range(200)[:: 1 - 2 * odd])), 4),
    "rows.*checks=False": lambda odd: split(range(40 * odd, 40 * odd + 40), 40),
    "seed: rank . has [01], and rank . has [01]": lambda odd: shuffled(seed=odd),
    "length: .* 2": lambda odd: shuffled(80 - 78 * odd, tail="exact"),
    "batch size": lambda odd: split(Rows(50), 4 + odd),
    "cursor": lambda odd: restored(2 + odd),
    "cursor.*same state": lambda odd: restored(3 * odd),
    "excluded rows": later,
    "order: ": lambda odd: split(Rows(60), 4, shuffle=bool(odd)),
    "indices.*only this rank's part": lambda odd: split(Rows(32), 2, sampler=OwnPart(odd)),
    "indices.*shard=False": lambda odd: split(Rows(16), 2, sampler=[*range(odd, 16, 2)]),
    "indices": lambda odd: DataLoader(Rows(64), 4, sampler=DistributedSampler(Rows(64), seed=odd)),
    "shards": lambda odd: DataLoader(sharded(range(odd, 6 + odd)), 4, tail="exact"),
}


def _faults(rank):
    found = {}
    for odd_rank in (0, dist.get_world_size() - 1):
        for cause, make in FAULTS.items():
            loader = make(int(rank == odd_rank))
            dist.barrier()
            found[cause, odd_rank] = str(outcome(take, loader))
            assert len(take(shuffled(48))) == 12 // dist.get_world_size()  # Nothing is left over.
    return found


@pytest.mark.parametrize("world_size", [2, 3])
def test_every_rank_raises_and_says_what_differs(world_size):
    for found in run_ranks(world_size, _faults, timeout=60):
        for (cause, _), message in found.items():
            assert re.search(f"disagree on the loader's .*{cause}", message), (cause, message)


def _long_pass(rank):
    loader = shuffled(10**9, seed=rank)
    batches = iter(loader)
    errors = [outcome(in_step, batches), outcome(next, batches)]
    steps = loader.state_dict()["step"]
    unchecked = outcome(in_step, islice(shuffled(10**9, seed=rank, checks=False), 12))
    return [type(error) for error in errors], steps, unchecked


def test_ranks_in_step_raise_early_and_stay_there_unless_checks_are_off():
    assert run_ranks(2, _long_pass, timeout=60) == [([RuntimeError] * 2, 3, 12)] * 2


@pytest.mark.parametrize("looker", [0, 1])
def test_a_longer_look_on_one_rank_has_moved_its_epoch_and_all_raise(looker):
    def run(rank):
        take(loader := shuffled(), 2 * (rank == looker))
        return str(outcome(in_step, loader))

    assert all(re.search("cursor.*preview", error) for error in run_ranks(2, run, timeout=60))


def test_passes_that_are_all_left_early_are_compared_in_the_end():
    def run(rank):
        loader = shuffled(seed=rank)
        two = outcome(lambda: [in_step(islice(loader, 2)) for _ in range(12)])
        loader = shuffled(seed=rank)
        return two, outcome(lambda: [in_step(islice(loader, 1)) for _ in loader.epochs(12)])

    assert all("disagree" in str(error) for error in flat(run_ranks(2, run, timeout=60)))


def _alone(rank):
    handshake.PATIENCE = 0.2
    group = dist.new_group(timeout=timedelta(seconds=1))
    own = DataLoader(Rows(40), 4, sampler=DistributedSampler(Rows(40), shuffle=False))
    found = [outcome(lambda: rank or flat(take(own)))]
    found.append(outcome(lambda: len(take(shuffled()))))
    found.append(outcome(lambda: rank or take(split(Rows(100), 10, topology=group))))
    return found


def test_a_rank_that_runs_a_split_loader_alone():
    (rows, steps, error), other = run_ranks(2, _alone, timeout=60)
    assert rows == list(range(0, 40, 2))  # as in torch, since the script has named this part
    assert isinstance(error, TimeoutError) and "shard=False" in str(error)
    assert (steps, other) == (10, [1, 10, 1])


class Cached(Holder):
    def __getitem__(self, row):
        self.cache[row] = f"{row} decoded"
        return row


class FailsOnce(Rows):
    bad = None

    def __getitem__(self, index):
        if index == self.bad:
            self.bad = None
            raise OSError("unreadable")
        return index


def _sound(rank):
    random.seed(rank), torch.manual_seed(rank)
    handshake.PATIENCE = 0.3

    def slow():
        time.sleep(0.3 * rank)
        take(split(Noisy(90), 4, shuffle=True))
        time.sleep(0.3 * rank)
        for _ in range(2):
            take(DataLoader(Rows(60), 4, sampler=DistributedSampler(Rows(60))))

    def looks_on_one_rank():
        for looker in range(3):
            loader = shuffled(200)
            if rank == looker:
                next(iter(loader))
                next(iter(shuffled(200)))
                take(held := iter(shuffled(300, seed=5)), 3)
                take(shuffled(shard=False))
            dist.barrier()
            take(loader)
            if rank == looker:
                next(iter(loader))
                del held
            take(loader)

    def a_long_look_at_a_named_epoch():
        (loader := shuffled(360)).set_epoch(0)
        take(loader, 6 * (rank == 0))
        loader.set_epoch(0)
        in_step(loader)

    def one_leaves_early():
        take(shuffled(400), 3 if rank == 0 else None)

    def one_after_the_other_left_early():
        time.sleep(0.3 * (rank == 2))
        take(shuffled(500), 12)
        take(shuffled(600))

    def two_at_once():
        for seeds in ((None, None), (1, 1), (1, 2)):
            list(zip(*(shuffled(160, seed=seed) for seed in seeds), strict=True))

    def one_reads_ahead():
        batches = iter(shuffled(480, auto_commit=False))
        held = list(islice(batches, 8 if rank == 0 else 1))
        assert len(held) + in_step(islice(batches, 20)) > 20

    def one_begins_again_after_an_error():
        for bad in (3, 60):
            dataset = FailsOnce(120)
            dataset.bad, loader, steps = bad, split(dataset, 1), []
            while loader.epoch == 0:
                try:
                    steps += (dist.barrier() for _ in loader)
                except OSError:
                    assert rank == 0

    def saved_on_either_side_of_an_uneven_end():
        loader, resumed = (shuffled(13, tail="exact") for _ in range(2))
        state = [loader.state_dict() for _ in loader][-1]
        resumed.load_state_dict(state)
        assert len([batch for _ in resumed.epochs(2) for batch in resumed]) == len(loader)

    def rebuilt():
        for _ in range(3):
            time.sleep(0.05 * rank)
            take(shuffled(24, seed=0))

    def a_cache_that_fills_up():
        dataset = Cached(cache=[None] * 30)
        take(loader := split(dataset, 4))
        if rank == 1:
            take(DataLoader(dataset))
        take(loader)

    def local_files():
        dataset = Holder(files=files(range(70), f"/scratch/{rank}"), handle=object())
        take(loader := split(dataset, 4, shuffle=True, num_workers=1))
        loader.verify()

    scripts = [
        *(one_leaves_early, slow, looks_on_one_rank, a_long_look_at_a_named_epoch, two_at_once),
        *(one_after_the_other_left_early, one_reads_ahead, one_begins_again_after_an_error),
        *(saved_on_either_side_of_an_uneven_end, rebuilt, a_cache_that_fills_up, local_files),
        lambda: take(split(Rows(30), 4, generator=torch.Generator().manual_seed(rank))),
        lambda: take(shuffled(seed="torch")),
        lambda: rank or take(shuffled(90).preview()),
        lambda: take(DataLoader(Rows(31), 4, sampler=DistributedSampler(Rows(31)), seed=rank)),
        lambda: take(split(Rows(32), 4, sampler=torch.utils.data.RandomSampler(Rows(32)))),
        lambda: take(split(Rows(1), 4, sampler=[0], tail="exact")),
        lambda: take(DataLoader(Subset(Rows(40), range(rank, 40, 3)), 4, shard=False)),
        lambda: take(split(streams.Noisy(40), 4)),
        lambda: take(DataLoader(sharded(range(6)), 4, drop_last=True)),
        lambda: rank or take(shuffled(topology=Topology(0, 1))),
    ]
    found = enumerate(map(outcome, scripts))
    return [(number, error) for number, error in found if isinstance(error, Exception)]


def test_sound_scripts_run():
    assert run_ranks(3, _sound, timeout=90) == [[]] * 3


def _pairs(rank):
    topology = Topology(rank // 2, 2)
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    stage = Holder(files=files(range(rank % 2, 80, 2)))  # Each stage of a pipeline has its own.

    def one_comes_late():
        if rank == 1:
            dist.barrier()
        steps = len(take(shuffled(topology=topology)))
        if rank != 1:
            dist.barrier()
        return steps

    sound = [
        outcome(in_step, shuffled(topology=topology)),
        outcome(one_comes_late),
        outcome(in_step, DataLoader(stage, 2, topology=topology)),
        outcome(in_step, DataLoader(stage, 2, topology=groups[rank % 2])),
    ]
    handshake.PATIENCE = 0.5
    error = outcome(take, shuffled(topology=topology, seed=1 + rank // 2))
    handshake.PATIENCE = 20
    sound.append(outcome(lambda: 10 if rank % 2 else len(take(shuffled(79, topology=topology)))))
    sound.append(outcome(in_step, shuffled(topology=topology)))
    return sound, "disagree on the loader's seed" in str(error)


def test_processes_that_share_a_data_rank():
    assert run_ranks(4, _pairs, timeout=60) == [([10] * 6, True)] * 4


def _start(rank, path, number, seeds):
    kept = dist.FileStore(str(path), -1)
    attempt, timeout = dist.PrefixStore(str(number), kept), timedelta(seconds=20)
    dist.init_process_group("gloo", store=attempt, rank=rank, world_size=2, timeout=timeout)
    # As under torchrun, the loaders of each start find those of the last in the store.
    dist.distributed_c10d._get_process_group_store = lambda group: kept
    if seeds == "dies":
        return rank or len(take(shuffled(seed=7), 3))
    time.sleep(0.2 * (rank == 0))
    torch.manual_seed(number)
    return outcome(lambda: in_step(loader := shuffled(seed=seeds[rank])) and loader.seed)


def test_a_restart_over_the_same_store_sees_nothing_of_the_last_start(tmp_path):
    starts = [(0, 0), (0, 1), (1, 1), (None, None), (None, None), "dies", (0, 0)]
    found = [
        run_ranks(2, _start, tmp_path / "store", *start, group=False, timeout=60)
        for start in enumerate(starts)
    ]
    assert all("disagree" in str(error) for error in found[1])
    assert [found[0], found[2], found[6]] == [[0, 0], [1, 1], [0, 0]]
    assert found[3][0] == found[3][1] != found[4][0] == found[4][1]


def _requests(rank):
    real, requests = dist.PrefixStore, []

    class Counting:
        def __init__(self, *arguments):
            self.store = real(*arguments)

        def __getattr__(self, name):
            requests.append(name)
            return getattr(self.store, name)

    store.dist = type("dist", (), {**vars(dist), "PrefixStore": Counting})
    loader, counts = shuffled(400), []
    for _ in range(2):
        for _ in loader:
            counts.append(len(requests))
            dist.barrier()
    return counts[3], counts[len(loader) - 1], counts[-1]


def test_a_ranks_requests_grow_with_neither_ranks_nor_steps():
    found = {*run_ranks(2, _requests), *run_ranks(5, _requests)}
    assert found == {(7, 7, 12)}


def test_a_pass_goes_on_when_the_stores_host_has_ended():
    def run(rank):
        dist.init_process_group("gloo", timeout=timedelta(seconds=20))
        dist.barrier()
        if rank:
            time.sleep(0.5)
            return len(take(shuffled(seed=0)))
        dist.destroy_process_group()
        return 0

    assert run_ranks(2, run, group=False, timeout=60) == [0, 10]


def test_a_loader_inside_a_worker_leaves_the_stores_socket_alone():
    class Nested(Rows):
        def __getitem__(self, index):
            return index + 100 * len(take(shuffled(16, seed=0)))

    def run(rank):
        dist.init_process_group("gloo", timeout=timedelta(seconds=20))
        return flat(take(split(Nested(40), 2, num_workers=2)))

    assert sorted(flat(run_ranks(2, run, group=False, timeout=60))) == list(range(200, 240))


def test_the_fake_backend_has_nobody_to_talk_to():
    def run():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
        loader = shuffled(seed=0)
        return [len(take(loader)) for _ in loader.epochs(2)]

    assert run_apart(run) == [5, 5]


def test_native_samplers_in_torchs_loader_make_sure_of_one_order():
    def run(rank):
        def rows():
            sampler = RandomSampler(range(40))
            return flat(take(torch.utils.data.DataLoader(range(40), 4, sampler=sampler)))

        torch.manual_seed(rank)
        found = outcome(rows)
        sampler = RandomSampler(range(40), seed=0)
        handshake.PATIENCE = 0.1
        if rank == 0:
            list(sampler)  # It has moved on to the next epoch.
        dist.barrier()
        handshake.PATIENCE = 20
        loader = torch.utils.data.DataLoader(range(40), 4, sampler=sampler)
        return found, str(outcome(in_step, loader))

    (first, error), (second, other) = run_ranks(2, run, timeout=60)
    assert sorted(first + second) == list(range(40))
    assert "disagree on the loader's cursor" in error == other


def test_a_spare_loader_whose_look_is_kept_on_one_rank_gives_an_error_and_no_hang():
    def run(rank):
        kept = iter(shuffled())
        if rank == 0:
            next(kept)
        dist.barrier()
        time.sleep(0.2 * (rank == 0))
        return outcome(take, shuffled())

    assert "disagree" in str(run_ranks(2, run, timeout=60)[0])


def test_with_an_exact_tail_new_batch_sizes_are_compared_where_all_ranks_have_a_batch():
    def ramp(make, rows, size):
        loader, seen = make(rows), []
        for step, batch in enumerate(loader):
            seen += batch.tolist()
            if step == 4:
                loader.batch_size = size
        return seen

    exact = partial(split, tail="exact")
    kinds = [
        lambda rows: exact(Rows(rows), 2),
        lambda rows: exact(Rows(rows), 2, split="block"),
        lambda rows: exact(streams.Plain(rows), 2),
        lambda rows: exact(Rows(rows), batch_sampler=BatchSampler(range(rows), 2, False)),
    ]
    cases = [*product(kinds[:3], (21, 22, 26, 27)), *product(kinds[3:], (23, 26, 27))]

    def member(rank):
        alike = [outcome(ramp, make, rows, 3) for make, rows in cases]
        return alike, [outcome(ramp, make, 60, 3 + rank) for make in kinds]

    (first, apart), (second, also_apart) = run_ranks(2, member, timeout=60)
    for (_, rows), one, other in zip(cases, first, second, strict=True):
        assert sorted(one + other) == list(range(rows))
    assert all("disagree on the loader's batch size" in str(error) for error in apart + also_apart)
