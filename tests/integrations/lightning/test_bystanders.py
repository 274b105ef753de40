"""Programs that use none of our loaders, or that build their first one late."""

import subprocess
import sys

import lightning.fabric
import pytest
from lightning.pytorch import LightningDataModule
from torch.utils import data

import seekloader
from seekloader import StateError, hooks
from tests.integrations.lightning.harness import Saver, Stream, fit, shuffled
from tests.support.data import Rows
from tests.support.ranks import run_apart

STOCK_SCRIPT = """
import sys, torch, lightning.pytorch, pytorch_lightning

def attributes(trainer):
    fit, fabric = trainer.fit_loop, lightning.fabric.Fabric
    loops = fit, fit.epoch_loop, fit.epoch_loop.val_loop, trainer.test_loop, trainer.predict_loop
    parts = trainer, trainer._data_connector, trainer.strategy, *loops
    own = {n for part in parts for n in vars(part) if hasattr(type(part), n) or "seek" in n}
    return own, [dict(vars(kind)) for kind in (fabric, *map(type, parts))]

for package in (lightning.pytorch, pytorch_lightning):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch):
            assert attributes(self.trainer) == before
            return self.weight.square()

        validation_step = test_step = predict_step = training_step

    loader = torch.utils.data.DataLoader(range(2))
    for path in (None, "a.ckpt"):
        trainer = package.Trainer(accelerator="cpu", max_epochs=2 if path else 1, logger=False)
        assert "SeekloaderCallback" in [type(each).__name__ for each in trainer.callbacks]
        before = attributes(trainer)
        trainer.fit(model := Module(), loader, loader, ckpt_path=path)
        trainer.save_checkpoint("a.ckpt")
        saved = torch.load("a.ckpt")
        assert not [key for key in (*saved, *saved["callbacks"]) if "seekloader" in key.lower()]
    trainer.test(model, loader)
    trainer.predict(model, loader)
print("\\n", *sorted(name for name in sys.modules if name.startswith("seekloader")))
"""


def test_a_script_that_never_uses_us_is_not_patched_and_imports_next_to_nothing():
    run = subprocess.run([sys.executable, "-c", STOCK_SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1].split() == [
        "seekloader",
        "seekloader.hooks",
        "seekloader.integrations",
        "seekloader.integrations.lightning",
    ]


def stock():
    return data.DataLoader(Rows(16), 4)


class Building(LightningDataModule):
    def __init__(self, make, from_epoch=0):
        super().__init__()
        self.make, self.from_epoch = make, from_epoch

    def train_dataloader(self):
        return self.make() if self.trainer.current_epoch >= self.from_epoch else stock()


def fit_as_a_new_program(*arguments, **flags):
    hooks.in_use = False
    return fit(*arguments, **flags)


@pytest.mark.parametrize("from_epoch", [0, 1])
@pytest.mark.parametrize("make", [shuffled, lambda: seekloader.DataLoader(Stream(16), 4, seed=0)])
def test_the_first_loader_may_be_built_in_mid_run(tmp_path, make, from_epoch):
    flags = {"reload_dataloaders_every_n_epochs": from_epoch}
    saver = Saver(tmp_path, ["on_train_batch_end"])
    unbroken = fit_as_a_new_program(Building(make, from_epoch), hook=saver, **flags)
    assert unbroken.trained()[4:] == fit(make()).trained()[4:]
    resumed = fit_as_a_new_program(Building(make, from_epoch), path=saver.saved[5].path, **flags)
    assert resumed.trained() == unbroken.trained()[6:]


def test_a_sleeping_callback_still_minds_the_checkpoint(tmp_path):
    fit(stock(), hook=(saver := Saver(tmp_path, ["on_train_batch_end"])))
    with pytest.raises(StateError, match="kept no place"):
        fit_as_a_new_program(Building(shuffled), path=saver.saved[1].path)
    resumed = fit_as_a_new_program(Building(shuffled), path=saver.saved[3].path)
    assert resumed.trained() == fit(shuffled()).trained()[4:]
    fit(shuffled(), max_steps=2).trainer.save_checkpoint("a.ckpt")
    with pytest.raises(StateError, match="does not train on one"):
        fit_as_a_new_program(stock(), path="a.ckpt")


def test_fabrics_class_is_wrapped_only_as_far_as_needed():
    def wrapped():
        members = vars(lightning.fabric.Fabric).items()
        return {name for name, member in members if hasattr(member, "_seekloader")}

    def check():
        for name in wrapped():
            setattr(lightning.fabric.Fabric, name, vars(lightning.fabric.Fabric)[name].__wrapped__)
        seekloader.RandomSampler(range(4))
        assert wrapped() == {"_setup_dataloader"}
        shuffled()
        assert wrapped() == {"_setup_dataloader", "save", "load"}

    run_apart(check)
