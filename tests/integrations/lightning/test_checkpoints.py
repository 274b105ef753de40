"""Checkpoints from elsewhere, runs without our loader, and Lightning's private seams."""

import copy
import pickle

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from seekloader import Driver, StateError
from seekloader.integrations.lightning import adoption
from seekloader.integrations.patching import missing
from tests.integrations.lightning.harness import (
    PACKAGES,
    Saver,
    fit,
    module_class,
    plain,
    shuffled,
    trainer_of,
    validation,
)
from tests.support.data import Rows

ENDS = ("on_train_batch_end", "on_train_epoch_end")


def is_ours(callback):
    return type(callback).__name__ == "SeekloaderCallback"


def stock():
    return data.DataLoader(Rows(16), 4, shuffle=True)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_run_without_our_loader_is_the_same_as_without_the_callback(tmp_path, package):
    def run(with_callback, path=None):
        torch.manual_seed(0)
        (folder := tmp_path / f"{with_callback}-{bool(path)}").mkdir()
        saver = Saver(folder, ENDS)
        module, trainer = module_class(package)(saver), trainer_of(package, max_epochs=2)
        assert sum(map(is_ours, trainer.callbacks)) == 1
        trainer.callbacks = [each for each in trainer.callbacks if with_callback]
        trainer.fit(module, stock(), stock(), ckpt_path=path)
        saved = [repr(torch.load(each.path)) for each in saver.saved]
        parts = (trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer._data_connector)
        return module.events, saved, torch.rand(()), [sorted(vars(part)) for part in parts]

    assert run(True) == run(False)
    path = tmp_path / "False-False" / "1.ckpt"
    assert run(True, path) == run(False, path)


def test_a_list_of_callbacks_may_serve_several_trainers():
    callbacks = [PACKAGES["lightning"].Callback()]
    fit(shuffled(), callbacks=callbacks, max_steps=2).trainer.save_checkpoint("a.ckpt")
    resumed = fit(shuffled(), callbacks=callbacks, path="a.ckpt")
    assert sum(map(is_ours, resumed.trainer.callbacks)) == 2
    assert resumed.trained() == fit(shuffled()).trained()[2:]


class Waiving(module_class()):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["seekloader"] = None


@pytest.mark.parametrize("goal", [{}, {"max_epochs": -1, "max_steps": 8}], ids=str)
def test_a_stock_checkpoint_goes_on_at_an_epochs_end_and_is_refused_inside(tmp_path, goal):
    saver, second_epoch = Saver(tmp_path, ENDS), fit(shuffled()).rows(1)
    fit(stock(), hook=saver)
    for checkpoint in saver.saved[3:5]:
        assert fit(shuffled(), path=checkpoint.path, **goal).rows(1) == second_epoch
    inside = saver.saved[6].path
    with pytest.raises(StateError, match=r'kept no place.*checkpoint\["seekloader"\] = None'):
        fit(shuffled(), path=inside, **goal)
    assert fit(shuffled(), path=inside, module=Waiving()).rows(1) == second_epoch


def test_the_way_out_for_other_data():
    fit(shuffled(), max_steps=6).trainer.save_checkpoint("a.ckpt")
    resumed = fit(plain(20), path="a.ckpt", module=Waiving())
    assert (resumed.rows(0), resumed.rows(1)) == ([], list(range(20)))


def test_a_checkpoint_of_torchdatas_loader_finishes_its_epoch(tmp_path):
    saver = Saver(tmp_path, ENDS)
    unbroken = fit(StatefulDataLoader(Rows(16), 4, shuffle=True), hook=saver)
    resumed = fit(plain(16, shuffle=True), path=saver.saved[6].path, max_epochs=3)
    assert resumed.rows(1) == unbroken.rows(1)[8:]
    assert sorted(resumed.rows(2)) == list(range(16))


def test_other_loaders_than_those_saved():
    fit(shuffled(), max_steps=2).trainer.save_checkpoint("a.ckpt")
    with pytest.raises(StateError, match=r"states of 1 train loader.*this run has 2"):
        fit({"a": shuffled(), "b": shuffled()}, path="a.ckpt")
    with pytest.raises(StateError, match=r"does not train on one.*on_load_checkpoint"):
        fit(stock(), path="a.ckpt")
    assert len(fit(stock(), path="a.ckpt", module=Waiving()).rows(1)) == 16
    fit(shuffled(), max_epochs=1).trainer.save_checkpoint("ended.ckpt")
    resumed = fit(stock(), path="ended.ckpt")
    assert (resumed.rows(0), sorted(resumed.rows(1))) == ([], list(range(16)))


GOLDEN = {
    "version": 1,
    "stage": "inside",
    "epoch": 1,
    "batch": 2,
    "total": 6,
    "logged": 6,
    "validated": False,
    "built": 0,
    "first_epochs": [1],
}


def test_the_checkpoints_entry_is_pinned_and_checked():
    fit(shuffled(), max_steps=6).trainer.save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt", weights_only=True)
    assert checkpoint["seekloader"] == GOLDEN
    faults = [({"version": 2}, "Upgrade"), ({"stage": "x"}, "damaged"), ({"batch": -1}, "damaged")]
    for change, message in faults:
        torch.save({**checkpoint, "seekloader": {**GOLDEN, **change}}, "b.ckpt")
        with pytest.raises(StateError, match=message):
            fit(shuffled(), path="b.ckpt")


def test_a_loader_without_a_state_trains_and_fails_only_to_be_saved():
    module = fit(shuffled(in_order=False))
    assert sorted(module.rows(1)) == list(range(16))
    with pytest.raises(RuntimeError, match="in_order=True"):
        module.trainer.save_checkpoint("a.ckpt")


def test_the_trainer_and_the_loader_can_be_copied_in_mid_fit():
    def check(module, name):
        if name == "training_step":
            copied = pickle.loads(pickle.dumps(module.trainer.train_dataloader))
            assert Driver(copied).info.on_pass is None
        if name == "on_fit_start":
            copied = copy.deepcopy(module.trainer)
            assert copied.fit_loop.setup_data.args[0].args == (copied.fit_loop,)

    assert fit(shuffled(), hook=check).trained()


@pytest.mark.parametrize("package", PACKAGES)
def test_the_private_seams_are_there(package):
    def check(module, name):
        if name == "training_step":
            loop = module.trainer.fit_loop
            assert not missing(loop, adoption.OF_FIT_DATA)
            assert not missing(loop, ["_data_fetcher.batches"])
            assert loop._combined_loader._iterator._consumed == [False]

    assert not missing(trainer_of(package), adoption.OF_TRAINER)
    assert fit(shuffled(), validation(), hook=check, package=package).trained()


@pytest.mark.parametrize("seams", ["OF_TRAINER", "OF_FIT_DATA"])
def test_a_missing_seam_is_an_error_for_our_loader_alone(monkeypatch, seams):
    monkeypatch.setattr(adoption, seams, (*getattr(adoption, seams), "gone.seam"))
    assert fit(stock()).trained()
    module = module_class()()
    with pytest.raises(RuntimeError, match=r"This version of Lightning has no .*gone\.seam"):
        fit(plain(sampler=[3, 2, 1]), module=module)
    assert not module.trained()


def test_a_trainer_without_the_callback_is_refused():
    trainer = trainer_of(max_epochs=1, limit_val_batches=0)
    trainer.callbacks = []
    with pytest.raises(RuntimeError, match="callback is not in this Trainer"):
        trainer.fit(module_class()(), shuffled())
