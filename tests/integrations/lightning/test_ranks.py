"""Trainer on real gloo ranks."""

import os
import signal
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule, seed_everything
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy, ParallelStrategy, Strategy
from torch.utils import data

import seekloader
from seekloader import DataLoader, describe
from tests.integrations.lightning.harness import (
    PACKAGES,
    Boom,
    OwnShard,
    Pairs,
    Saver,
    assert_resumes_everywhere,
    fit,
    module_class,
    on_ranks,
    plain,
    rows_of,
    shuffled,
    trainer_of,
    validation,
)
from tests.integrations.lightning.test_resume import BATCH_AND_EPOCH_ENDS, ORDERS
from tests.support.data import Countdown, Noisy, Rows, flat, interleave
from tests.support.ranks import run_apart, run_ranks

DDP = on_ranks(2)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def global_steps(steps):
    return [interleave(parts) for parts in zip(*gathered(steps), strict=True)]


@pytest.mark.alone
def test_every_kind_of_checkpoint_resumes_exactly(tmp_path):
    def check(rank):
        flags = {"accumulate_grad_batches": 2, **DDP}
        assert_resumes_everywhere(tmp_path, lambda: shuffled(21), validation, **flags)
        flags = {"package": "pytorch_lightning", "max_epochs": -1, "max_steps": 5, **DDP}
        assert_resumes_everywhere(
            tmp_path, lambda: shuffled(21), names=BATCH_AND_EPOCH_ENDS, **flags
        )
        for make in ORDERS.values():
            assert_resumes_everywhere(tmp_path, make, names=["on_train_batch_end"], **DDP)

    run_ranks(2, check)


def test_workers_and_a_stop_in_the_third_epoch(tmp_path):
    def check(rank):
        unbroken = fit(shuffled(96), max_epochs=3, **DDP)
        first = fit(shuffled(96, num_workers=2), max_epochs=3, max_steps=29, **DDP)
        first.trainer.save_checkpoint(path := tmp_path / "a.ckpt")
        resumed = fit(shuffled(96, num_workers=1), max_epochs=3, path=path, **DDP)
        assert len(resumed.trained()) == 7
        assert first.trained() + resumed.trained() == unbroken.trained()
        assert resumed.weight == unbroken.weight

    run_ranks(2, check)


def test_a_killed_job_goes_on_from_its_last_checkpoint(tmp_path):
    def die(module, name):
        if name == "training_step" and module.global_step == 17 and module.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def job(rank, hook=None):
        saves = [ModelCheckpoint(tmp_path, every_n_train_steps=5, save_last=True)]
        flags = {"callbacks": saves, "enable_checkpointing": True, **DDP}
        return fit(shuffled(96), hook=hook, path="last", **flags)

    def resume(rank):
        resumed, unbroken = job(rank), fit(shuffled(96), **DDP)
        assert resumed.trained() == unbroken.trained()[15:]
        assert resumed.weight == unbroken.weight

    with pytest.raises(AssertionError):
        run_ranks(2, job, die)
    run_ranks(2, resume)


def test_another_global_batch(tmp_path):
    path = tmp_path / "a.ckpt"

    def stop(rank):
        module = fit(plain(96, 4, shuffle=True), max_steps=17, **DDP)
        module.trainer.save_checkpoint(path)
        return flat(global_steps(module.trained()))

    def resume(rank, world_size, batch_sizes):
        flags = on_ranks(world_size) if world_size > 1 else {}
        for size in batch_sizes:
            loader = plain(96, size, shuffle=True)
            rows = []

            def note(module, name, loader=loader, rows=rows):
                if name == "training_step":
                    rows += loader.gather(torch.tensor(loader.last_batch.indices)).tolist()

            module = fit(loader, validation(), hook=note, path=path, max_epochs=3, **flags)
            assert before + rows == order
            assert [event[1] for event in module.events if event[0] == "validate"] == [1, 2]

    alone = plain(96, shuffle=True)
    order = flat(batch.tolist() for _ in range(3) for batch in alone)
    before = run_ranks(2, stop)[0]
    run_ranks(2, resume, 2, [2, 6, 8])
    run_ranks(3, resume, 3, [4, 5])
    resume(0, 1, [4])


class Backwards(LightningDataModule):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def setup(self, stage):
        if stage == "fit":  # before any callback's `setup`
            self.steps = self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return self.make()

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


def test_a_custom_order_is_kept_in_every_stage():
    def by_sampler():
        return plain(100, 4, sampler=Countdown(100), split="stride")

    def by_batches():
        return DataLoader(Rows(100), batch_sampler=Pairs(100), shard=True)

    def check(rank):
        for package in PACKAGES:
            loader = by_sampler()
            module = fit(loader, package=package, max_steps=1, **DDP)
            assert global_steps(module.trained()) == [list(range(99, 91, -1))]
            assert module.trainer.train_dataloader is loader
            assert describe(module.trainer.train_dataloader).sampler is loader.sampler

        for make in (by_sampler, by_batches):
            mine = [batch.tolist() for batch in make()]
            assert sorted(flat(flat(gathered(mine)))) == list(range(100))
            for source in (make, lambda make=make: Backwards(make)):
                given = source()
                val = None if isinstance(given, Backwards) else make()
                module = fit(given, val, max_epochs=1, limit_val_batches=1.0, **DDP)
                assert module.trained() == module.seen == mine
                assert getattr(given, "steps", len(mine)) == len(mine)
                module.trainer.test(module, source(), verbose=False)
                assert module.seen == mine
                assert [part.tolist() for part in module.trainer.predict(module, source())] == mine

    run_ranks(2, check)


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
        self.indices = batch_indices


def test_predict_returns_each_row_once():
    def around(kind, drop_last):
        return DataLoader(Rows(21), batch_sampler=data.BatchSampler(kind(range(21)), 4, drop_last))

    def check(rank):
        for package in PACKAGES:
            module = module_class(package)()
            rows = trainer_of(package, **DDP).predict(module, plain(17))
            assert interleave(gathered(torch.cat(rows).tolist())) == list(range(17))
        budget = seekloader.TokenBudgetBatchSampler([2] * 21, 6)
        loaders = [
            plain(21, shuffle=True, drop_last=True, num_workers=1),
            plain(21, sampler=Countdown(21)),
            plain(21, sampler=data.DistributedSampler(range(21))),
            around(seekloader.RandomSampler, True),
            around(lambda rows: Countdown(len(rows)), False),
            DataLoader(Rows(21), batch_sampler=budget),
            data.DataLoader(Rows(21), 4, sampler=seekloader.RandomSampler(range(21))),
        ]
        writer = Writer("epoch")
        trainer = trainer_of(callbacks=[writer], **DDP)
        for _ in range(2):
            found = trainer.predict(module_class()(), loaders)
            for batches, indices in zip(found, writer.indices, strict=True):
                assert [batch.tolist() for batch in batches] == indices
                assert sorted(flat(flat(gathered(indices)))) == list(range(21))
        assert (loaders[0].drop_last, loaders[0].tail, len(loaders[0])) == (True, None, 2)

    run_ranks(2, check)


class OwnAccelerator(CPUAccelerator):
    pass


class OwnPrecision(Precision):
    batches = 0

    def convert_input(self, data):
        self.batches += 1
        return data


class OwnEnvironment(TorchElasticEnvironment):
    pass


class Bare:
    """The least that a strategy must define."""

    root_device = torch.device("cpu")

    def model_to_device(self):
        pass

    def reduce(self, tensor, *_, **__):
        return tensor

    all_gather = broadcast = reduce

    def barrier(self, name=None):
        pass


class BareStrategy(Bare, Strategy):
    def __init__(self, rank, world_size):
        super().__init__()
        self.global_rank = self.local_rank = rank
        if world_size:
            self.world_size = world_size

    @property
    def is_global_zero(self):
        return self.global_rank == 0


class BareParallelStrategy(Bare, ParallelStrategy):
    pass


@pytest.mark.parametrize("group", [True, False], ids=["with a group", "without"])
def test_custom_parts_split_the_data_once(group):
    def check(rank):
        def rows(**flags):
            module = fit(plain(96, shuffle=True), max_epochs=1, **flags)
            return module.rows(0), module.trainer

        one_device_each = BareParallelStrategy(cluster_environment=OwnEnvironment())
        found = [rows(strategy=one_device_each, num_nodes=2), rows(strategy=BareStrategy(rank, 2))]
        if group:
            parts = OwnAccelerator(), OwnPrecision(), OwnEnvironment()
            found.append(rows(accelerator=parts[0], plugins=list(parts[1:]), **DDP))
            strategy = found[-1][1].strategy
            used = strategy.accelerator, strategy.precision_plugin, strategy.cluster_environment
            assert used == parts
            assert parts[1].batches == 12
            found.append(rows(strategy=BareStrategy(rank, None)))
        return [each for each, _ in found]

    for first, second in zip(*run_ranks(2, check, group=group), strict=True):
        assert len(first) == len(second) == 48
        assert sorted(first + second) == list(range(96))


class Parallel(module_class()):
    def configure_model(self):
        pass


class OnCpu(ModelParallelStrategy):
    def _setup_distributed(self):
        self.set_world_ranks()


def test_model_parallel_splits_by_data_rank():
    def check(rank):
        def read(module, name):
            if name == "configure_optimizers":
                assert module.trainer.estimated_stepping_batches == 4

        strategy = OnCpu(data_parallel_size=2, tensor_parallel_size=2)
        module = fit(shuffled(), module=Parallel(read), strategy=strategy, devices=4)
        return module.trained()

    steps = run_ranks(4, check)
    assert steps[0] == steps[1]
    assert steps[2] == steps[3]
    assert sorted(rows_of(flat(steps[0][:2] + steps[2][:2]))) == list(range(16))


def test_seeds_and_disagreements(tmp_path):
    def check(rank):
        seed_everything(7 + rank, verbose=False)
        given, seven, eight = (fit(shuffled(seed=s), **DDP).trained() for s in (None, 7, 8))
        assert given == seven != eight
        with pytest.raises(RuntimeError, match="disagree on the loader's seed"):
            fit(shuffled(seed=rank), **DDP)
        with pytest.raises(RuntimeError, match="disagree on the loader's sampler's next indices"):
            fit(shuffled(), plain(8, sampler=list(range(rank, 8, 2))), **DDP)
        assert len(fit(plain(16, shard=False), **DDP).rows(0)) == 16
        if rank == 0:  # Lightning's advice for testing, while the fit's group is still there.
            assert fit(plain(16)).rows(0) == list(range(16))

    run_ranks(2, check)


@pytest.mark.filterwarnings("error::seekloader.DataWarning")
def test_without_a_distributed_sampler_each_rank_reads_what_it_is_given(tmp_path):
    flags = {"use_distributed_sampler": False, **DDP}

    class Rebuilt(LightningDataModule):
        def train_dataloader(self):
            return shuffled(8, seed=None)

    def run(source, **more):
        saver = Saver(tmp_path, ["on_train_batch_end"])
        unbroken = fit(source(), hook=saver, **flags, **more)
        for step in (1, 3):
            resumed = fit(source(), path=saver.saved[step - 1].path, **flags, **more)
            assert resumed.trained() == unbroken.trained()[step:]
        assert sorted(unbroken.rows(0)) == sorted(unbroken.rows(1)) == list(range(8))
        first, second = gathered(unbroken.trained())
        return first == second

    def check(rank):
        torch.manual_seed(rank)
        assert not run(Rebuilt, reload_dataloaders_every_n_epochs=1)
        seed_everything(7 + rank, verbose=False)
        assert not run(lambda: shuffled(8, seed=None))
        assert not run(lambda: shuffled(8, seed=rank))
        seed_everything(7, verbose=False)
        assert run(lambda: shuffled(8, seed=None))
        own = DataLoader(range(10 * rank, 10 * rank + 5), 2)
        assert fit(own, **flags).rows(0) == list(range(10 * rank, 10 * rank + 5))
        split = plain(16, sampler=data.DistributedSampler(range(16), shuffle=False))
        assert fit(split, **flags).rows(0) == list(range(rank, 16, 2))
        stream = DataLoader(seekloader.ShardedStream([range(4), range(4, 8)], read=iter), 2)
        assert sorted(flat(gathered(fit(stream, **flags).rows(0)))) == list(range(8))

    run_ranks(2, check)


def test_ranks_with_torch_seeds_of_their_own_take_the_first_ones_draw():
    def check(rank):
        torch.manual_seed(5)
        wanted = fit(shuffled(seed=None), **DDP).trained()
        torch.manual_seed(5 + rank)
        assert fit(shuffled(seed=None), **DDP).trained() == wanted

    run_ranks(2, check)


class Subclass(data.DataLoader):
    pass


def test_a_native_sampler_in_a_subclass_of_torchs_loader_is_right_or_refused(tmp_path):
    def make():
        return Subclass(Rows(21), 4, sampler=seekloader.RandomSampler(range(21), seed=0))

    def check(rank):
        saver = Saver(tmp_path, BATCH_AND_EPOCH_ENDS)
        unbroken = fit(make(), hook=saver, **DDP)
        assert unbroken.trained() == fit(plain(21, shuffle=True), **DDP).trained()
        assert fit(make(), path=saver.saved[3].path, **DDP).trained() == unbroken.trained()[3:]
        with pytest.raises(seekloader.StateError, match=r"Pass a seekloader\.DataLoader"):
            fit(make(), path=saver.saved[0].path, **DDP)
        with pytest.raises(RuntimeError, match="predict would return them twice"):
            trainer_of(**DDP).predict(unbroken, make())
        with pytest.raises(RuntimeError, match="metrics would count them twice"):
            trainer_of(**DDP).validate(unbroken, make())

    run_ranks(2, check)


@pytest.mark.parametrize("batched", [False, True])
def test_such_a_loader_resumes_in_the_right_epoch(tmp_path, batched):
    def make():
        if batched:
            return Subclass(Rows(21), batch_sampler=seekloader.TokenBudgetBatchSampler([2] * 21, 6))
        return Subclass(Rows(21), 4, sampler=seekloader.RandomSampler(range(21)), num_workers=1)

    seed_everything(1, verbose=False)
    unbroken = assert_resumes_everywhere(tmp_path, make, names=["on_train_epoch_end"], max_epochs=3)
    assert unbroken.rows(0) != unbroken.rows(1) != unbroken.rows(2)


def own_shard():
    return DataLoader(Noisy(16), 2, sampler=OwnShard(16, dist.get_rank(), 2), shard=False, seed=0)


def test_states_that_differ_by_rank_are_all_saved(tmp_path):
    def check(rank):
        assert_resumes_everywhere(tmp_path, own_shard, names=BATCH_AND_EPOCH_ENDS, **DDP)

    run_ranks(2, check)


@pytest.mark.parametrize("where", ["training_step", "on_train_batch_end"])
def test_an_exception_on_one_rank_saves_the_states_of_all(tmp_path, where):
    class Last(OnExceptionCheckpoint):
        def on_exception(self, trainer, *_):
            trainer.strategy.barrier = lambda *_: None  # The other rank will never come.
            super().on_exception(trainer)

    def crash(rank):
        def fail(module, name):
            if name == where and module.global_step == 6 and rank == 0:
                raise Boom

        dist.init_process_group("gloo", f"file://{tmp_path}/store", timedelta(seconds=60), 2, rank)
        saves = {"callbacks": [Last(tmp_path, f"rank{rank}")], "enable_checkpointing": True}
        with pytest.raises(RuntimeError if rank else Boom):  # Rank 1 loses its connection.
            fit(own_shard(), hook=fail, **saves, **DDP)

    def resume(rank):
        resumed, unbroken = (
            fit(own_shard(), path=tmp_path / "rank0.ckpt", **DDP),
            fit(own_shard(), **DDP),
        )
        assert resumed.trained() == unbroken.trained()[6:]
        assert resumed.weight == unbroken.weight

    run_ranks(2, crash, group=False)
    run_ranks(2, resume)


def test_a_checkpoint_that_lacks_the_other_ranks_places_is_written_and_raises(tmp_path):
    def fail(module, name):
        if name == "training_step" and module.global_step == 2:
            raise Boom

    def check(rank):
        module = module_class()(fail)
        with pytest.raises(Boom):
            fit(own_shard(), module=module, **DDP)
        with pytest.raises(RuntimeError, match=r"has been written.*OnExceptionCheckpoint"):
            module.trainer.save_checkpoint(tmp_path / "a.ckpt")
        module.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
        assert torch.load(tmp_path / "a.ckpt")["global_step"] == 2

    run_ranks(2, check)


class Spawned(module_class()):
    def on_train_end(self):
        torch.save(self.trained(), f"{self.global_rank}.pt")


def test_ranks_that_lightning_spawns():
    def check():
        warnings.simplefilter("ignore")
        del os.environ["MASTER_PORT"]
        loader = plain(100, 4, sampler=Countdown(100), split="stride")
        fit(loader, module=Spawned(), strategy="ddp_spawn", devices=2, max_steps=1)

    run_apart(check)
    assert interleave([torch.load(f"{rank}.pt")[0] for rank in (0, 1)]) == list(range(99, 91, -1))
