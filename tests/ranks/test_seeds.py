"""The seed follows torch: a script that varies its order or noise there does so here."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils import data

import seekloader
from seekloader import DataLoader, ShardedStream, Topology
from tests.support.data import Noisy, Rows, flat, take
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

ALL = list(range(32))
SHUFFLED = {
    "shuffle": lambda **more: DataLoader(Rows(32), 4, shuffle=True, **more),
    "torch's": lambda **more: DataLoader(Rows(32), 4, sampler=data.RandomSampler(ALL), **more),
    "ours": lambda **more: DataLoader(Rows(32), 4, sampler=seekloader.RandomSampler(ALL), **more),
    "shards": lambda **more: DataLoader(
        ShardedStream([ALL[n : n + 4] for n in ALL[::4]], iter, shuffle=True), 4, **more
    ),
}
each_kind = pytest.mark.parametrize("make", SHUFFLED.values(), ids=SHUFFLED)


def order(loader):
    return tuple(flat(take(loader)))


def in_torchs_loader():
    return data.DataLoader(ALL, 4, sampler=seekloader.RandomSampler(ALL))


@pytest.mark.parametrize("make", [*SHUFFLED.values(), in_torchs_loader])
@pytest.mark.parametrize("seeded_late", [False, True])
def test_a_sweep_over_manual_seed(make, seeded_late):
    def run(seed):
        torch.manual_seed(99 if seeded_late else seed)
        loader = make()
        if not isinstance(loader.dataset, ShardedStream):
            len(loader)
        if seeded_late:
            torch.manual_seed(seed)
        return order(loader)

    assert len({run(seed) for seed in range(5)}) == 5
    assert run(1) == run(1)


@each_kind
def test_loaders_that_are_built_anew_or_zipped_differ(make):
    assert len({order(make()) for _ in range(4)}) == 4
    first, second = zip(*zip(make(), make(), strict=True), strict=True)
    assert order(first) != order(second)


def test_a_new_job_that_resumes_by_its_own_epoch_count_gets_a_new_order():
    torch.manual_seed(1)
    first = order(SHUFFLED["shuffle"]())
    saved = torch.get_rng_state()
    torch.manual_seed(1)
    torch.set_rng_state(saved)
    assert order(SHUFFLED["shuffle"]()) != first


@each_kind
def test_a_generator_gives_the_seed_and_a_number_wins(make):
    before, generator = torch.get_rng_state(), torch.Generator().manual_seed(1)
    first, second = order(make(generator=generator)), order(make(generator=generator))
    assert order(make(generator=generator.manual_seed(1))) == first != second
    assert order(make(seed=3)) == order(make(seed=3, generator=generator))
    assert torch.equal(before, torch.get_rng_state())


@each_kind
def test_a_states_seed_wins_and_a_resume_leaves_torchs_generator_alone(make):
    take(batches := iter(loader := make()), 2)
    before, resumed = torch.get_rng_state(), make()
    resumed.state_dict()  # as torch.distributed.checkpoint does before it loads
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == take(batches)
    assert torch.equal(before, torch.get_rng_state())


def test_a_native_sampler_has_its_loaders_seed_unless_it_has_one():
    sampler = seekloader.RandomSampler(ALL)
    assert DataLoader(ALL, sampler=sampler, seed=4).seed == sampler.seed == 4
    assert DataLoader(ALL, sampler=seekloader.RandomSampler(ALL, seed=5)).seed == 5


@each_kind
def test_ranks_without_a_process_group_are_asked_for_a_seed(make):
    with pytest.raises(ValueError, match="seed="):
        next(iter(make(topology=Topology(0, 2), tail="exact")))
    assert order(DataLoader(Rows(4), topology=Topology(1, 2))) == (1, 3)


def _job(rank, disturb, seeds):
    found = []
    for name, make in SHUFFLED.items():
        more = {} if name == "shards" else {"shard": True}
        torch.manual_seed(seeds[rank])
        loader = make(**more)
        if disturb and rank == 0:
            next(iter(loader if disturb == "look" else make(**more)))
            make(**more)
        dist.barrier()
        found.append([order(loader) for _ in range(2)])
    return found


def test_a_look_or_a_spare_loader_on_rank_0_changes_nothing_for_anyone():
    def run(rank):
        equal = [_job(rank, disturb, (1, 1)) for disturb in (None, "look", "spare")]
        assert equal[0] == equal[1] == equal[2]
        return [equal[0], *(_job(rank, disturb, (2, 3)) for disturb in (None, "look", "spare"))]

    for first, second in zip(*map(flat, map(flat, run_ranks(2, run, timeout=60))), strict=True):
        assert sorted(first + second) == ALL


@pytest.mark.parametrize("data_ranks", [1, 2])
def test_another_loader_that_one_process_has_only_looked_into_gives_way(data_ranks):
    looks = [
        lambda spare: next(spare.preview()),
        lambda spare: list(spare.sampler),
        lambda spare: spare.state_dict(),
        lambda spare: (kept := iter(spare), next(kept)),
    ]

    def run(rank):
        torch.manual_seed(rank)
        found, topology = [], Topology(rank % data_ranks, data_ranks)
        for look in looks:
            loader, spare = (SHUFFLED["shuffle"](topology=topology) for _ in range(2))
            kept = rank == 0 and look(spare)
            dist.barrier()
            found += [order(loader) for _ in loader.epochs(1)] + [order(spare)]
            del kept
        return found

    for first, second in zip(*run_ranks(2, run, timeout=60), strict=True):
        assert first == second if data_ranks == 1 else sorted(first + second) == ALL


def test_a_job_has_the_order_of_one_process_with_data_rank_0s_seed():
    def run(rank, late):
        torch.manual_seed(7 + rank)
        time.sleep(0.2 * (rank == late))
        loader = SHUFFLED["shuffle"](shard=True)
        return flat(loader.indices_at(0) for _ in loader.epochs(1))

    torch.manual_seed(7)
    expected = list(order(SHUFFLED["shuffle"]())[:8])
    assert run_ranks(2, lambda rank: [run(rank, 0), run(rank, 1)]) == [[expected] * 2] * 2


def test_a_sweep_on_two_ranks():
    def run(rank):
        found = []
        for steps in (1, None):
            for seed in range(4):
                torch.manual_seed(seed + 10 * (steps is None))
                found.append(tuple(flat(take(SHUFFLED["shuffle"](shard=True), steps))))
                dist.barrier()
        return len(set(found))

    assert run_ranks(2, run) == [8, 8]


@pytest.mark.parametrize("seed", [None, "torch"])
def test_peers_on_a_mesh_agree_whatever_their_torch_seeds(seed):
    def run(rank):
        torch.manual_seed(rank)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        if rank == 0:
            DataLoader(Noisy(64), 4, shuffle=True, seed=seed, topology=mesh["dp"])
        return flat(take(DataLoader(Noisy(64), 4, True, seed=seed, topology=mesh["dp"])))

    a, b, c, d = run_ranks(4, run)
    assert a == b and c == d
    assert sorted(row[0] for row in a + c) == list(range(64))


@pytest.mark.parametrize("arguments", [{"shuffle": True}, {"sampler": np.arange(8)}])
def test_unsplit_ranks_draw_as_they_are_seeded(arguments):
    def run(rank):
        found = []
        for seed in (5, rank):
            torch.manual_seed(seed)
            found.append(take(DataLoader(Noisy(8), 2, shard=False, **arguments)))
        return found

    (alike, own), (also_alike, other) = run_ranks(2, run)
    assert alike == also_alike
    assert not {row[1] for row in flat(own)} & {row[1] for row in flat(other)}
    orders = [[row[0] for row in flat(batches)] for batches in (own, other)]
    assert (orders[0] != orders[1]) == ("shuffle" in arguments)
