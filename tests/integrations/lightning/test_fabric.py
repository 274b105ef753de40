"""Fabric, alone and on real gloo ranks."""

import pickle

import lightning.fabric
import lightning_fabric
import pytest
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader
from seekloader import DataLoader, describe
from seekloader.integrations import fabric as adapter
from seekloader.integrations.patching import missing
from tests.integrations.lightning.harness import Pairs, Stream, plain, rows_of, shuffled
from tests.integrations.lightning.test_ranks import gathered, global_steps, own_shard
from tests.integrations.lightning.test_resume import ORDERS
from tests.support.data import Countdown, Rows, flat, take
from tests.support.ranks import run_ranks

PACKAGES = {"lightning": lightning.fabric, "lightning_fabric": lightning_fabric}


def launched(devices=1, package="lightning", strategy="ddp"):
    strategy = strategy if devices > 1 else "auto"
    fabric = PACKAGES[package].Fabric(accelerator="cpu", devices=devices, strategy=strategy)
    fabric.launch()
    return fabric


def train(fabric, loader, folder=None, path=None, epochs=2):
    """The loop of the docs. Returns this rank's batches and the final weight."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 1e-4, 0.9))
    loader = fabric.setup_dataloaders(loader)
    state, batches = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}, []
    if path is not None:
        fabric.load(path, state)
    for _ in loader.epochs(epochs):
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(model(batch.float().mean()[None]).square().sum())
            optimizer.step()
            batches.append(batch.tolist())
            state["step"] += 1
            if folder is not None:
                fabric.save(folder / f"{state['step']}.ckpt", state)
    assert state["loader"] is loader
    return batches, model.weight.item(), state["step"]


def assert_resumes_everywhere(fabric, make, folder, **arguments):
    batches, *end = train(fabric, make(), folder, **arguments)
    for step in range(1, len(batches) + 1):
        resumed = train(fabric, make(), path=folder / f"{step}.ckpt", **arguments)
        assert resumed == (batches[step:], *end), step
    return batches


@pytest.mark.parametrize("package", PACKAGES)
def test_resume_in_any_epoch(tmp_path, package):
    batches = assert_resumes_everywhere(launched(package=package), shuffled, tmp_path, epochs=3)
    loader = shuffled()
    assert batches == flat(take(loader) for _ in range(3))


def test_every_order_resumes_on_two_ranks(tmp_path):
    def check(rank):
        fabric = launched(2)
        for make in (*ORDERS.values(), own_shard):
            batches = assert_resumes_everywhere(fabric, make, tmp_path)
            torch.manual_seed(0)
            torch.nn.Linear(1, 1)  # as `train` does before the seed is drawn
            loader = fabric.setup_dataloaders(make())
            assert batches == take(loader) + take(loader)
        assert_resumes_everywhere(launched(2, "lightning_fabric"), own_shard, tmp_path)

    run_ranks(2, check)


def test_another_layout_with_workers(tmp_path):
    def first(rank):
        loader = plain(96, shuffle=True, num_workers=1)
        return flat(global_steps(train(launched(2), loader, tmp_path, epochs=3)[0]))

    rows = run_ranks(2, first)[0]
    rest = train(launched(), plain(96, 12, shuffle=True), path=tmp_path / "29.ckpt", epochs=3)[0]
    assert flat(rest) == rows[29 * 8 :]


def test_a_custom_order_is_kept_and_split_once():
    def check(rank):
        for package in PACKAGES:
            fabric, sampler = launched(2, package), Countdown(100)
            given = plain(100, 4, sampler=sampler, split="stride")
            loader, pairs = fabric.setup_dataloaders(
                given, DataLoader(Rows(8), batch_sampler=Pairs(8))
            )
            batches = iter(loader)
            assert global_steps(take(batches, 2))[0] == list(range(99, 91, -1))
            assert describe(loader).sampler is loader.sampler is sampler
            assert (loader.position, given.position, len(loader)) == (16, 16, 13)
            assert gathered(take(pairs)) == [[[7, 6], [3, 2]], [[5, 4], [1, 0]]]

    run_ranks(2, check)


def test_seeds_and_disagreements(tmp_path):
    def check(rank):
        fabric = launched(2)
        fabric.seed_everything(7 + rank, verbose=False)
        assert take(fabric.setup_dataloaders(shuffled(seed=None))) == take(
            shuffled(seed=7, shard=True)
        )
        with pytest.raises(RuntimeError, match="disagree on the loader's seed"):
            fabric.setup_dataloaders(shuffled(seed=rank))
        loader, again = (shuffled(seed=rank, shard=False) for _ in range(2))
        take(batches := iter(loader), 2)
        fabric.save(tmp_path / "a.ckpt", {"loader": loader})
        fabric.load(tmp_path / "a.ckpt", {"loader": again})
        assert take(again) == take(batches)
        if rank == 0:
            whole = fabric.setup_dataloaders(plain(16), use_distributed_sampler=False)
            assert flat(take(whole)) == list(range(16))

    run_ranks(2, check)


@pytest.mark.filterwarnings("error::seekloader.DataWarning")
def test_without_a_distributed_sampler_each_rank_reads_what_it_is_given(tmp_path):
    def check(rank):
        fabric, path = launched(2), tmp_path / "a.ckpt"

        def whole(loader):
            return fabric.setup_dataloaders(loader, use_distributed_sampler=False)

        for reseed in (torch.manual_seed, fabric.seed_everything):
            reseed(7 + rank)
            batches = iter(loader := whole(shuffled(seed=None)))
            first = take(batches, 2)
            fabric.save(path, {"loader": loader})
            rest = take(batches)
            assert sorted(rows_of(flat(first + rest))) == list(range(16))
            assert gathered(rest)[0] != gathered(rest)[1]
            early, late = shuffled(seed=None), whole(shuffled(seed=None))
            fabric.load(path, {"loader": early})
            fabric.load(path, {"loader": late})
            assert take(whole(early)) == take(late) == rest

    run_ranks(2, check)


def test_loaders_that_are_built_anew_have_orders_of_their_own_and_resume():
    def run(start=0):
        (fabric := launched()).seed_everything(3, verbose=False)
        batches = []
        for epoch in range(start, 3):
            state = {"loader": fabric.setup_dataloaders(shuffled(seed=None))}
            if epoch == start > 0:
                fabric.load(f"{epoch}.ckpt", state)
            fabric.save(f"{epoch}.ckpt", state)
            batches.append(rows_of(flat(take(state["loader"]))))
        return batches

    unbroken = run()
    assert len(set(map(tuple, unbroken))) == 3
    assert run(1) == unbroken[1:]


@pytest.mark.parametrize("trains", [True, False])
def test_a_pass_of_one_batch_counts_if_an_optimizer_has_stepped(trains):
    fabric, optimizer = launched(), torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)
    loader, again = fabric.setup_dataloaders(plain(12), plain(12))
    for _ in loader:
        if trains:
            optimizer.step()
        break
    optimizer.step()
    fabric.save("a.ckpt", {"loader": loader})
    fabric.load("a.ckpt", {"loader": again})
    assert flat(take(again)) == list(range(4 * trains, 12))


def test_a_loader_deep_in_the_state_is_refused():
    fabric = launched()
    state = {"data": {"train": [fabric.setup_dataloaders(plain())]}}
    for call in (fabric.save, fabric.load):
        with pytest.raises(ValueError, match="a key of its own"):
            call("a.ckpt", state)


def test_model_parallel_splits_by_data_rank_and_loads_sharded_checkpoints(tmp_path):
    def check(rank):
        strategy = ModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 2
        )
        fabric = launched(4, strategy=strategy)
        model = fabric.setup_module(torch.nn.Linear(2, 2))
        loader, again = fabric.setup_dataloaders(shuffled(32), shuffled(32))
        batches = iter(loader)
        steps = take(batches, 2)
        fabric.save(tmp_path / "sharded", {"model": model, "loader": loader})
        steps += take(batches)
        fabric.load(tmp_path / "sharded", {"model": model, "loader": again})
        assert take(again) == steps[2:]
        return steps

    steps = run_ranks(4, check)
    assert (steps[0], steps[2]) == (steps[1], steps[3])
    assert sorted(rows_of(flat(steps[0] + steps[2]))) == list(range(32))


def test_the_loader_may_be_loaded_first_or_saved_unwrapped(tmp_path):
    fabric, given, again = launched(), shuffled(), shuffled()
    batches = iter(fabric.setup_dataloaders(given))
    take(batches, 2)
    fabric.save("a.ckpt", {"loader": given, "more": 1})
    state = {"loader": again, "absent": shuffled()}
    assert fabric.load("a.ckpt", state, strict=False) == {"more": 1}
    assert state["loader"] is again
    loader = pickle.loads(pickle.dumps(fabric.setup_dataloaders(again)))
    assert take(loader) == take(batches)
    with pytest.raises(KeyError, match="absent"):
        fabric.load("a.ckpt", state)


def test_batches_move_to_the_device():
    fabric = launched()
    fabric.strategy._root_device = torch.device("meta")
    assert next(iter(fabric.setup_dataloaders(plain()))).is_meta
    assert not next(iter(fabric.setup_dataloaders(plain(), move_to_device=False))).is_meta


def test_a_native_sampler_in_torchdatas_loader():
    def make():
        sampler = seekloader.RandomSampler(range(8))
        return fabric.setup_dataloaders(StatefulDataLoader(Rows(8), 2, sampler=sampler))

    fabric = launched()
    loader, again = make(), make()
    take(loader), take(loader)
    batches = iter(loader)
    next(batches)
    fabric.save("a.ckpt", {"loader": loader})
    fabric.load("a.ckpt", {"loader": again})
    assert take(again) + take(again) == take(batches) + take(loader)


def test_other_loaders_are_left_to_fabric():
    def check(rank):
        plain()
        loader = launched(2).setup_dataloaders(data.DataLoader(Rows(8), 2, shuffle=True))
        assert type(loader) is lightning.fabric.wrappers._FabricDataLoader
        assert type(loader.sampler) is data.DistributedSampler
        assert take(loader) != take(loader)

    run_ranks(2, check)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_private_seams_are_there(package):
    assert not missing(PACKAGES[package], adapter._SEAMS)


def forget_the_adapter():
    Fabric = lightning.fabric.Fabric
    Fabric._setup_dataloader = Fabric._setup_dataloader.__wrapped__


@pytest.mark.parametrize("lacking", [True, False], ids=["a seam is missing", "imported late"])
def test_without_the_adapter_the_loader_refuses(lacking):
    def check(rank):
        native, custom = plain(), plain(sampler=Countdown(8))
        forget_the_adapter()
        if lacking:
            adapter._SEAMS += ("Fabric.gone",)
            stream = DataLoader(Stream(8), shard=True)
            with pytest.raises(RuntimeError, match=r"has no .*Fabric\.gone"):
                launched(2).setup_dataloaders(stream)
            assert len(launched(2).setup_dataloaders(data.DataLoader(Rows(8)))) == 4
        fabric = launched(2)
        message = "has no .*Fabric.gone" if lacking else "Import Lightning before"
        with pytest.raises(RuntimeError, match=message):
            next(iter(fabric.setup_dataloaders(native)))
        with pytest.raises(RuntimeError, match=message):
            fabric.setup_dataloaders(custom)

    run_ranks(2, check)


def test_a_loader_that_arrives_by_pickle_as_in_a_spawned_process():
    def check(rank):
        sent = pickle.dumps(plain(100, 4, sampler=Countdown(100), split="stride"))
        forget_the_adapter()
        loader = pickle.loads(sent)
        steps = global_steps(take(launched(2).setup_dataloaders(loader), 1))
        assert steps == [list(range(99, 91, -1))]

    run_ranks(2, check)
