import pickle

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from lightning.fabric import Fabric
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader
from seekloader import describe
from tests.support.data import Rows, take
from tests.support.ranks import run_apart, run_ranks


class Countdown(data.Sampler):
    def __iter__(self):
        return iter(range(99, -1, -1))

    def __len__(self):
        return 100


class Stateful(Countdown):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Ranked(Countdown):
    rank, world_size = 1, 4


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(100))


def summary(loader):
    found = describe(loader)
    return (
        type(found.sampler).__name__,
        found.batch_size,
        (found.rank, found.world_size),
        found.split_by,
        [problem.partition(":")[0] for problem in found.problems],
    )


@pytest.mark.parametrize(
    ("make", "resume"),
    [
        (lambda: seekloader.DataLoader(Rows(100), shuffle=True), "constant-time"),
        (lambda: seekloader.DataLoader(Rows(9), sampler=data.RandomSampler(Rows(9))), "exact"),
        (lambda: seekloader.DataLoader(Rows(100), sampler=Stateful()), "sampler-state"),
        (lambda: seekloader.DataLoader(Rows(100), sampler=Countdown()), "replay"),
        (lambda: seekloader.DataLoader(Rows(100), in_order=False), "none"),
        (lambda: data.DataLoader(Rows(100), shuffle=True), "none"),
        (lambda: data.DataLoader(Rows(100), sampler=Stateful()), "unknown"),
        (lambda: data.DataLoader(Rows(9), 3, sampler=seekloader.RandomSampler(Rows(9))),
         "constant-time"),
        (lambda: StatefulDataLoader(Rows(100), shuffle=True), "same-layout"),
    ],
)  # fmt: skip
def test_it_names_the_sampler_and_the_resume_guarantee(make, resume):
    loader = make()
    found = describe(loader)
    assert found.sampler is loader.sampler
    assert (found.resume, found.problems) == (resume, [])
    assert resume in str(found)
    assert type(loader.sampler).__name__ in str(found)


@pytest.mark.parametrize("kind", [data.DataLoader, StatefulDataLoader, seekloader.DataLoader])
def test_it_looks_into_batch_samplers(kind):
    sampler, batches = Countdown(), [[0, 1], [2]]
    for arguments in (
        {"batch_sampler": data.BatchSampler(sampler, 5, False)},
        {"sampler": data.BatchSampler(sampler, 5, False), "batch_size": None},
    ):
        found = describe(kind(Rows(100), **arguments))
        assert found.sampler is sampler
        assert found.batch_size == 5
    found = describe(kind(Rows(100), batch_sampler=batches))
    assert found.sampler is batches
    assert found.batch_size is None


@pytest.mark.parametrize("kind", [data.DataLoader, StatefulDataLoader, seekloader.DataLoader])
def test_it_changes_nothing(kind):
    def run(look):
        torch.manual_seed(0)
        loader, batches = kind(Rows(20), 4, shuffle=True), []
        for _ in range(2):
            look(loader)
            for batch in loader:
                look(loader)
                batches.append(batch.tolist())
        return batches, torch.rand(()).item()

    assert run(describe) == run(lambda loader: None)
    loader = kind(Rows(20), 4, sampler=Countdown())
    before = pickle.dumps(loader)
    describe(loader)
    assert pickle.dumps(loader) == before


def test_it_reads_given_ranks_and_doubts():
    ours = seekloader.DataLoader(Rows(100), 4, topology=seekloader.Topology(2, 3))
    assert summary(ours) == ("SequentialSampler", 4, (2, 3), ["seekloader.DataLoader"], [])
    for kind in (data.DataLoader, seekloader.DataLoader):
        stock = kind(Rows(100), 4, sampler=data.DistributedSampler(Rows(100), 4, 1))
        assert summary(stock) == ("DistributedSampler", 4, (1, 4), ["DistributedSampler"], [])
    ranked = data.DataLoader(Rows(100), sampler=Ranked())
    assert summary(ranked) == ("Ranked", 1, (1, 4), ["Ranked"], [])
    doubtful = seekloader.DataLoader(Rows(100), sampler=Ranked(), topology=ours.topology)
    assert "shard=False" in describe(doubtful).problems[0]


def test_streams():
    def ours(**arguments):
        return seekloader.DataLoader(Stream(), 4, topology=seekloader.Topology(1, 2), **arguments)

    assert describe(ours(shard=True)).resume == "stream-replay"
    assert summary(ours(shard=True)) == ("NoneType", 4, (1, 2), ["seekloader.DataLoader"], [])
    assert summary(ours(shard=False, tail="exact")) == ("NoneType", 4, (1, 2), ["Stream"], [])
    assert summary(ours()) == summary(ours(shard=True))


def test_a_sampler_state_behind_workers_is_a_problem():
    loader = data.DataLoader(Rows(9), sampler=seekloader.RandomSampler(Rows(9)), num_workers=1)
    found = describe(loader)
    assert found.resume == "none"
    assert found.problems[0].startswith("state runs ahead")


def test_a_launch_without_a_process_group_is_not_sharded(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    for kind in (data.DataLoader, seekloader.DataLoader):
        for dataset in (Rows(9), Stream()):
            assert summary(kind(dataset))[2:] == ((3, 4), [], ["not sharded on 4 ranks"])


def test_it_names_what_a_split_would_raise_without_a_process_group(monkeypatch):
    def problems(**arguments):
        loader = seekloader.DataLoader(Rows(9), shuffle=True, **arguments)
        found = describe(loader).problems
        if found:
            with pytest.raises(ValueError, match="no process group") as raised:
                take(loader)
            assert found == [str(raised.value)]
        return found

    assert "seed=" in problems(topology=seekloader.Topology(0, 2))[0]
    assert not problems(topology=seekloader.Topology(0, 2), seed=0)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert "WORLD_SIZE is 4" in problems(shard=True)[0]


def test_it_names_the_seed_and_draws_none():
    before = torch.get_rng_state()
    drawn = [
        seekloader.DataLoader(Rows(9), shuffle=True),
        seekloader.DataLoader(Rows(9), sampler=data.RandomSampler(Rows(9))),
        seekloader.DataLoader(
            Rows(9), batch_sampler=seekloader.TokenBudgetBatchSampler([3] * 9, 6)
        ),
        seekloader.DataLoader(Stream()),
        seekloader.DataLoader(seekloader.ShardedStream([3, 4], range)),
    ]
    assert [describe(loader).seed for loader in drawn] == ["drawn"] * len(drawn)
    assert "drawn as torch" in str(describe(drawn[0]))
    assert (
        describe(data.DataLoader(Rows(9), sampler=seekloader.RandomSampler(Rows(9)))).seed is None
    )
    assert torch.equal(torch.get_rng_state(), before)

    given = seekloader.DataLoader(Rows(9), shuffle=True, seed=0)
    drawn[0].load_state_dict(given.state_dict())
    assert describe(given).seed == describe(drawn[0]).seed == 0
    assert "seed        0" in str(describe(given))


def _who_splits(rank):
    def ours(dataset=None, **arguments):
        return seekloader.DataLoader(dataset or Rows(100), 4, **arguments)

    before = torch.get_rng_state()
    for loader in (ours(shuffle=True), ours(sampler=Countdown()), ours(Stream()), ours()):
        found = describe(loader)
        assert torch.equal(torch.get_rng_state(), before)
        (problem,) = found.problems
        assert "shard=True" in problem and "shard=False" in problem
        assert (found.split_by, found.resume) == ([], "none") and "cannot be saved" in found.limit
        if type(found.sampler).__name__ == "SequentialSampler":
            assert problem.startswith("not sharded") and len(take(loader)) == 25
        else:
            assert problem.startswith("undecided on 2 ranks")
            with pytest.raises(ValueError, match="shard=True"):
                take(loader)
        with pytest.raises(ValueError, match="shard=True"):
            loader.state_dict()
        torch.set_rng_state(before)

    assert "seed of its own" in describe(ours(shuffle=True, shard=False)).limit
    assert describe(ours(shuffle=True, shard=False, seed=1)).limit is None
    split = ours(shuffle=True, shard=True)
    assert "problems    none" in str(describe(split))
    assert torch.equal(torch.get_rng_state(), before)
    (resumed := ours(shuffle=True)).load_state_dict(split.state_dict())
    assert summary(resumed)[3:] == (["seekloader.DataLoader"], [])


def test_it_tells_who_splits_as_the_loader_then_acts():
    run_ranks(2, _who_splits, timeout=50)


def test_it_unwraps_a_users_wrapper_and_refuses_other_things():
    class Prefetcher:
        def __init__(self, loader):
            self.loader = loader

    loader = data.DataLoader(Rows(100), sampler=Countdown())
    assert describe(Prefetcher(loader)).sampler is loader.sampler
    with pytest.raises(TypeError, match="takes a DataLoader"):
        describe([1, 2, 3])


def _on_ranks(rank):
    rows, found = Rows(100), {}

    def countdown(**arguments):
        return data.DataLoader(rows, 4, **{"sampler": Countdown(), **arguments})

    found["plain"] = summary(countdown())
    found["ours"] = summary(seekloader.DataLoader(rows, 4, shuffle=True, shard=True))
    found["ours, unsplit"] = summary(seekloader.DataLoader(rows, 4, shard=False))
    found["too many"] = summary(countdown(sampler=data.DistributedSampler(rows, 3, rank)))
    found["shuffling"] = summary(countdown(sampler=DistributedSamplerWrapper(Countdown())))

    def prepared(loader, **settings):
        config = DataLoaderConfiguration(**settings)
        return Accelerator(cpu=True, dataloader_config=config).prepare(loader)

    shuffled = prepared(data.DataLoader(rows, 4, shuffle=True))
    assert type(shuffled.sampler) is data.SequentialSampler  # the lie that describe sees through
    assert describe(shuffled).resume == "none"
    assert describe(prepared(countdown(), use_stateful_dataloader=True)).resume == "same-layout"
    found["prepared"] = summary(shuffled)
    found["skipping"] = summary(skip_first_batches(prepared(countdown()), 2))
    found["divided"] = summary(prepared(countdown(), split_batches=True))
    found["dispatched"] = summary(prepared(countdown(), dispatch_batches=True))
    found["stream"] = summary(prepared(data.DataLoader(Stream(), 4), dispatch_batches=False))
    found["twice"] = summary(prepared(countdown(sampler=data.DistributedSampler(rows))))

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    wrapped = fabric.setup_dataloaders(countdown())
    found["fabric"] = summary(wrapped)
    ours = seekloader.DataLoader(rows, 4, sampler=Countdown())
    found["ours, fabric"] = summary(fabric.setup_dataloaders(ours))
    found["ours, prepared"] = summary(prepared(seekloader.DataLoader(rows, 4), split_batches=True))
    assert take(wrapped, 1) == [[99 - rank, 97 - rank, 95 - rank, 93 - rank]]
    return found


def test_through_real_frameworks_on_two_ranks():
    for rank, found in enumerate(run_ranks(2, _on_ranks)):
        ranks, shard, wrapper = (rank, 2), "BatchSamplerShard", "DistributedSamplerWrapper"
        stock = "DistributedSampler"
        assert found == {
            "plain": ("Countdown", 4, ranks, [], ["not sharded on 2 ranks"]),
            "ours": ("RandomSampler", 4, ranks, ["seekloader.DataLoader"], []),
            "ours, unsplit": ("SequentialSampler", 4, ranks, [], ["not sharded on 2 ranks"]),
            "too many": (stock, 4, (rank, 3), [stock], ["sharded for 3 ranks, but the job has 2"]),
            "shuffling": ("Countdown", 4, ranks, [wrapper], ["order lost"]),
            "prepared": ("RandomSampler", 4, ranks, [shard], []),
            "skipping": ("Countdown", 4, ranks, [shard], []),
            "divided": ("Countdown", 2, ranks, [shard], []),
            "dispatched": ("Countdown", 4, ranks, ["DataLoaderDispatcher"], []),
            "stream": ("NoneType", 4, ranks, ["IterableDatasetShard"], []),
            "twice": (stock, 4, ranks, [shard, stock], ["sharded twice"]),
            "ours, fabric": ("Countdown", 4, ranks, ["seekloader.DataLoader"], []),
            "ours, prepared": ("SequentialSampler", 2, ranks, ["seekloader.DataLoader"], []),
            "fabric": ("Countdown", 4, ranks, [wrapper], []),
        }


def test_a_prepared_loader_in_one_process():
    def alone():
        return summary(Accelerator(cpu=True).prepare(data.DataLoader(Rows(9), 3, shuffle=True)))

    assert run_apart(alone) == ("RandomSampler", 3, (0, 1), [], [])
