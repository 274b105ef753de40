"""inspect on checkpoints that the frameworks themselves have written."""

import json
import re

import lightning
import pytest
import torch
from accelerate import Accelerator

import seekloader
from seekloader.tools.cli.main import main
from tests.integrations.trainer_support import train
from tests.support.data import Rows, take
from tests.support.ranks import run_apart, run_ranks


@pytest.fixture
def inspect(capsys):
    def run(path, step=0):
        capsys.readouterr()
        assert main(["inspect", str(path), "--step", str(step), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def first_loader_step(rule, logged):
    """Follow the printed rule, as a reader would."""
    return eval(re.search(r"loader steps from (.*) on", rule)[1], {"N": logged})


@pytest.mark.parametrize(("accumulation", "last"), [(2, 9), (4, 5)])
def test_trainer(accumulation, last, tmp_path, inspect):
    steps = run_apart(lambda: train(tmp_path, accumulation=accumulation).steps)
    folder = tmp_path / f"checkpoint-{last}"
    rule = inspect(folder)["optimizer_steps"]
    for logged in range(1, last + 1):
        rows, first = [row for row, _ in steps[logged]], first_loader_step(rule, logged)
        found = [inspect(folder, first + n)["indices"] for n in range(len(rows) // 4)]
        assert sum(found, []) == rows  # noqa: RUF017
    assert inspect(tmp_path)["steps"] == 18  # Of all the run's checkpoints, the last comes first.


def test_accelerate(tmp_path, inspect):
    def rank(_):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(seekloader.DataLoader(Rows(96), 4, shuffle=True))
        batches = take(loader, 5)
        accelerator.save_state(tmp_path)
        return batches

    first, second = run_ranks(2, rank)
    found = inspect(tmp_path, 3)
    assert sorted(found["indices"]) == sorted(first[3] + second[3])
    assert (found["position"], len(found["states"])) == (40, 1)


class Settings:
    """A class of the user's, which a Lightning checkpoint holds among the hyperparameters."""


class Module(lightning.LightningModule):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layer, self.seen = torch.nn.Linear(1, 1), {}

    def training_step(self, batch):
        self.seen.setdefault(self.global_step, []).append(batch.tolist())
        return self.layer(batch[:, None].float()).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_lightning(tmp_path, inspect):
    def fit():
        module = Module(Settings())
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=6,
            accumulate_grad_batches=3,
            logger=False,
            enable_progress_bar=False,
            enable_checkpointing=False,
        )
        trainer.fit(module, seekloader.DataLoader(Rows(40), 4, shuffle=True))
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.seen

    seen = run_apart(fit)
    rule = inspect(tmp_path / "last.ckpt")["optimizer_steps"]
    assert len(seen) == 6
    for logged, batches in seen.items():
        found = inspect(tmp_path / "last.ckpt", first_loader_step(rule, logged))
        assert found["indices"] == batches[0]
