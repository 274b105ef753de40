"""On several ranks, a metric counts each row once."""

import warnings
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.utilities import CombinedLoader
from torch.distributed.fsdp import fully_shard
from torch.utils import data

from seekloader import DataLoader, ShardedStream
from tests.integrations.lightning.harness import (
    PACKAGES,
    Pairs,
    Unsized,
    module_class,
    on_ranks,
    plain,
    trainer_of,
)
from tests.integrations.lightning.test_ranks import OnCpu, gathered
from tests.support.data import Countdown, Rows, flat
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


class Numbers(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        worker = data.get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if worker else self.rows)


class SizedNumbers(Numbers):
    def __len__(self):
        return len(self.rows)


class Listing(torchmetrics.Metric):
    """As ROUGE and mAP do, it keeps lists that the ranks exchange entry by entry."""

    def __init__(self):
        super().__init__()
        self.add_state("scalars", [], dist_reduce_fx=None)
        self.add_state("batches", [], dist_reduce_fx=None)

    def update(self, rows):
        self.scalars += list(rows)
        self.batches.append(rows)

    def compute(self):
        return torch.stack([torch.stack(self.scalars).mean(), torch.cat(self.batches).mean()])


class Counting(Callback):
    def __init__(self):
        self.metrics = {"rows": torchmetrics.SumMetric()}

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, *_, **__):
        self.metrics["rows"].update(len(batch))


def scoring(package="lightning"):
    class Scoring(module_class(package)):
        def __init__(self, gathers=True):
            super().__init__()
            self.mean, self.all = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
            self.listing, self.gathers, self.found, self.stepped = Listing(), gathers, [], []
            self.group = torchmetrics.MetricCollection(
                {
                    name: torchmetrics.MeanSquaredError(name == "squared")
                    for name in ("squared", "root")
                }
            )

        def validation_step(self, batch):
            self.stepped += batch.tolist()
            rows = batch.float()
            if self.gathers:
                assert self.all_gather(rows).shape == (self.trainer.world_size, len(rows))
            self.mean(rows), self.all.update(rows), self.listing.update(rows)
            self.group.update(rows, rows * 0)
            self.log("metric", self.mean)
            self.log("mean", rows.mean(), sync_dist=True)
            self.log("sum", rows.sum(), sync_dist=True, reduce_fx="sum")

        def on_validation_epoch_end(self):
            logged = {name: value.item() for name, value in self.trainer.callback_metrics.items()}
            logged["scalars"], logged["batches"] = self.listing.compute().tolist()
            logged["squared"] = self.group.compute()["squared"].item()
            self.found.append((sorted(self.all.compute().reshape(-1).tolist()), logged))
            self.all.reset(), self.listing.reset(), self.group.reset()

        def predict_step(self, batch):
            self.stepped += batch.tolist()
            if self.gathers:
                self.all_gather(batch)
            return batch

        test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    return Scoring


def truth(rows):
    rows = sorted(rows)
    means = dict.fromkeys(("metric", "mean", "scalars", "batches"), sum(rows) / len(rows))
    squared = sum(row * row for row in rows) / len(rows)
    return rows, pytest.approx({**means, "sum": sum(rows), "squared": squared}, rel=1e-5)


def ranks_trainer(package="lightning", **flags):
    return trainer_of(package, **on_ranks(dist.get_world_size()), **flags)


def validated(loader, **arguments):
    ranks_trainer().validate(module := scoring()(**arguments), loader, verbose=False)
    return module


def test_five_rows_on_two_ranks_in_every_stage():
    rows = [1, 0, 0, 0, 0]  # The first is the one that pads.

    def check(rank):
        for package, size in product(PACKAGES, (2, 1)):
            module = scoring(package)()
            trainer = ranks_trainer(package, max_epochs=2, num_sanity_val_steps=-1)
            trainer.fit(module, plain(4), DataLoader(rows, size))
            trainer.validate(module, DataLoader(rows, size), verbose=False)
            (tested,) = trainer.test(module, DataLoader(rows, size), verbose=False)
            assert tested["mean"] == tested["metric"] == pytest.approx(0.2)
            assert module.found == [truth(rows)] * 5
        module, both = scoring()(), plain(7, 2)
        ranks_trainer(max_epochs=1, num_sanity_val_steps=0).fit(module, both, both)
        assert module.found == [truth(range(7))]

        counting = Counting()
        ranks_trainer(callbacks=[counting]).validate(scoring()(), plain(5, 2), verbose=False)
        assert counting.metrics["rows"].compute() == 5

    run_ranks(2, check, timeout=55)


def sharded(size):
    return ShardedStream([range(2), range(2, size)], read=iter)


@pytest.mark.parametrize("world_size", [2, 3])
def test_any_rows_and_any_kind_of_loader(world_size):
    def check(rank):
        sizes = [(1, 2), (7, 2), (11, 4)] if world_size == 2 else [(2, 2), (6, 2), (8, 3)]
        for size, batch_size in sizes:
            for loader in (
                plain(size, batch_size),
                DataLoader(Numbers(range(size)), batch_size, shard=True),
            ):
                assert validated(loader).found == [truth(range(size))], (size, loader.dataset)
        for loader in [
            plain(11, 3, shuffle=True, num_workers=1),
            plain(11, 3, sampler=Countdown(11)),
            plain(11, 3, sampler=Unsized(11)),
            plain(11, 3, sampler=data.DistributedSampler(range(11))),
            plain(11, 3, tail="exact"),
            DataLoader(SizedNumbers(range(11)), 3, shard=True),
            DataLoader(sharded(11), 3),
        ]:
            assert validated(loader).found == [truth(range(11))], vars(loader)
        pairs = DataLoader(Rows(10), batch_sampler=Pairs(10))
        assert validated(pairs).found == [truth(range(10))]
        assert validated(plain(11, 3, drop_last=True)).found == [truth(range(3 * world_size))]

    run_ranks(world_size, check, timeout=55)


class Gathering(module_class()):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, batch):
        self.mean.update(self.trainer.val_dataloaders.gather(batch))
        self.log("mean", self.mean)


class Fetching(module_class()):
    def validation_step(self, dataloader_iter):
        batch = next(dataloader_iter)[0]
        self.log("mean", batch.float().mean(), sync_dist=True, batch_size=len(batch))


class Combining(module_class()):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        rows = torch.cat(batch) if isinstance(batch, list) else batch
        self.log("mean", rows.float().mean(), sync_dist=True, batch_size=len(rows))


class Training(module_class()):
    def training_step(self, batch, batch_idx):
        self.log("mean", batch.float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return super().training_step(batch, batch_idx)


def test_other_ways_to_write_the_step():
    def validate(module, loaders):
        return ranks_trainer().validate(module, loaders, verbose=False)

    def check(rank):
        for loader in (
            plain(7, 2),
            plain(7, 2, tail="exact"),
            DataLoader(Numbers(range(7)), 2, shard=True),
        ):
            assert validate(Gathering(), loader) == validate(Fetching(), loader) == [{"mean": 3}]
        found = validate(
            Combining(), [plain(7, 2), DataLoader(Numbers(range(3)), 2, shard=True), plain(5)]
        )
        assert [list(each.values()) for each in found] == [[3], [1], [2]]
        equal = CombinedLoader([plain(7, 2), plain(7, 2)], "min_size")
        assert validate(Combining(), equal) == [{"mean": 3}]
        with pytest.raises(RuntimeError, match="one is padding and another is not"):
            validate(Combining(), CombinedLoader([plain(7, 2), plain(12, 2)], "max_size_cycle"))

        assert validated(plain(7, 2, tail="exact"), gathers=False).found == [truth(range(7))]
        assert validate(Combining(), plain(5, 2, tail="exact")) == [{"mean": 2}]
        validate(module := module_class()(), plain(7, 2, tail="exact"))
        assert sorted(flat(flat(gathered(module.seen)))) == list(range(7))

        warnings.filterwarnings("ignore", "The stream of rank 1 ran out")

        def own(**arguments):
            return DataLoader(Numbers([range(6), range(6, 8)][rank]), 2, shard=False, **arguments)

        assert validated(own(tail="pad")).found == [truth(range(8))]
        (trainer := ranks_trainer(max_epochs=1, limit_val_batches=0)).fit(
            module := Training(), own()
        )
        assert (len(module.trained()), trainer.callback_metrics["mean"]) == (3, 3.5)

    run_ranks(2, check, timeout=55)


class Writer(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch")
        self.rows = []

    def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, *_):
        assert prediction.tolist() == batch_indices
        self.rows += batch_indices


def test_predict_runs_a_step_of_padding_only_for_a_collective_and_keeps_nothing_of_it():
    def check(rank):
        for size, gathers in product((2, 5, 8), (True, False)):
            module, writer = scoring()(gathers), Writer()
            batches = ranks_trainer(callbacks=[writer]).predict(module, plain(size, 3))
            assert flat(batch.tolist() for batch in batches) == writer.rows
            assert sorted(flat(gathered(writer.rows))) == list(range(size))
            assert gathers or size < 3 or module.stepped == writer.rows

    run_ranks(3, check, timeout=55)


class Sharded(module_class()):
    def configure_model(self):
        self.layer = fully_shard(torch.nn.Linear(1, 2), mesh=self.device_mesh["data_parallel"])

    def predict_step(self, batch):
        self.layer(batch.float()[:, None])
        self.layer.reshard()
        return batch


def test_a_sharded_model_takes_every_step_on_all_ranks():
    def check(rank):
        trainer = trainer_of(strategy=OnCpu(2, 1), devices=2, inference_mode=False)
        rows = torch.cat(trainer.predict(Sharded(), plain(5, 2))).tolist()
        assert sorted(flat(gathered(rows))) == list(range(5))

    run_ranks(2, check, timeout=30)
