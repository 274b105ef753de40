"""Trainer in one process: from any checkpoint, the rest of the fit is that of an unbroken one."""

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import seekloader
from seekloader import DataLoader
from tests.integrations.lightning.harness import (
    PACKAGES,
    Boom,
    OwnShard,
    Pairs,
    Saver,
    Stream,
    Unsized,
    assert_resumes_everywhere,
    fit,
    module_class,
    plain,
    rows_of,
    seeded,
    shuffled,
    trainer_of,
    validation,
)
from tests.support.data import Countdown, Noisy, Rows, flat

BY_STEPS = {"max_epochs": -1, "max_steps": 7}
BATCH_AND_EPOCH_ENDS = ("on_train_batch_end", "on_train_epoch_end")
LENGTHS = [3, 9, 2, 7, 4, 4, 8, 1, 6, 5, 2, 9]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"package": "pytorch_lightning", **BY_STEPS},
        {"accumulate_grad_batches": 3, "val_check_interval": 2},
        {"limit_train_batches": 1, "max_epochs": 3},
        {"limit_train_batches": 0.75, "check_val_every_n_epoch": 2},
        {"val_check_interval": 3, "check_val_every_n_epoch": None, **BY_STEPS},
    ],
    ids=str,
)
def test_every_checkpoint_resumes_exactly(tmp_path, flags):
    unbroken = assert_resumes_everywhere(tmp_path, shuffled, validation, **flags)
    assert unbroken.rows(0) != unbroken.rows(1)


def mixture():
    rows = data.ConcatDataset([Noisy(5), Noisy(20)])
    return DataLoader(rows, 4, sampler=seekloader.MixtureSampler(rows, [1, 1], num_samples=12))


def over(make_sampler):
    return lambda: DataLoader(Noisy(12), 4, sampler=make_sampler())


ORDERS = {
    "custom": over(lambda: Countdown(12)),
    "batches": lambda: DataLoader(Noisy(6), batch_sampler=Pairs(6)),
    "generator": over(lambda: data.RandomSampler(range(12), generator=torch.Generator())),
    "weighted": over(lambda: seekloader.WeightedRandomSampler(LENGTHS, 12)),
    "grouped": over(lambda: seekloader.LengthGroupedSampler(LENGTHS, window=8, group=4)),
    "blocks": over(lambda: seekloader.BlockShuffleSampler(range(12), 2, window=2)),
    "subset": over(lambda: seekloader.SubsetRandomSampler(range(2, 12))),
    "budget": lambda: DataLoader(
        Noisy(12), batch_sampler=seekloader.TokenBudgetBatchSampler(LENGTHS, 27)
    ),
    "mixture": mixture,
    "in torch's loader": lambda: data.DataLoader(
        Rows(12), 4, sampler=seekloader.RandomSampler(range(12), seed=0)
    ),
}


@pytest.mark.parametrize("name", ORDERS)
def test_any_order_is_that_of_a_plain_loop_and_resumes(tmp_path, name):
    unbroken = assert_resumes_everywhere(tmp_path, ORDERS[name], names=["on_train_batch_end"])
    loader = seeded(ORDERS[name])
    assert unbroken.trained() == [batch.tolist() for _ in range(2) for batch in loader]


class Shrinking(OwnShard):
    """Its length is what it has left."""

    def __len__(self):
        return len(self.rows) - len(self.given)


class Widening(Pairs):
    """Each epoch has one batch more."""

    def set_epoch(self, epoch):
        self.size = 6 + 2 * epoch


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: DataLoader(Noisy(10), 2, sampler=Shrinking(10, 0, 1)), [10, 10]),
        (lambda: DataLoader(Noisy(10), batch_sampler=Widening(6)), [6, 8]),
    ],
    ids=["shrinking", "widening"],
)
def test_a_sampler_whose_length_moves_loses_no_rows(tmp_path, make, rows):
    unbroken = assert_resumes_everywhere(tmp_path, make, validation, BATCH_AND_EPOCH_ENDS)
    assert [sorted(unbroken.rows(epoch)) for epoch in (0, 1)] == [list(range(n)) for n in rows]
    assert [event[0] for event in unbroken.events].count("validate") == 2


@pytest.mark.parametrize("flags", [{}, {"accumulate_grad_batches": 2}], ids=str)
def test_a_loader_that_is_read_ahead_loses_no_batch(tmp_path, flags):
    make = over(lambda: Unsized(12))
    unbroken = assert_resumes_everywhere(tmp_path, make, validation, **flags)
    loader = seeded(make)
    assert unbroken.trained() == [batch.tolist() for _ in range(2) for batch in loader]


@pytest.mark.parametrize("mode", ["max_size_cycle", "max_size", "min_size"])
def test_several_loaders(tmp_path, mode):
    def make():
        return CombinedLoader({"short": shuffled(8), "long": shuffled(20, seed=1)}, mode)

    unbroken = assert_resumes_everywhere(tmp_path, make, names=BATCH_AND_EPOCH_ENDS)
    short = [rows_of(step["short"]) for step in unbroken.trained() if step["short"]]
    assert len(short) == len({tuple(rows) for rows in short}), "each lap has an order of its own"


def test_several_loaders_without_lengths(tmp_path):
    def make():
        return {"short": over(lambda: Unsized(8))(), "long": over(lambda: Unsized(12))()}

    assert_resumes_everywhere(tmp_path, make, names=BATCH_AND_EPOCH_ENDS)


@pytest.mark.parametrize(
    "make",
    [lambda: shuffled(12), ORDERS["custom"], lambda: DataLoader(Stream(12), 4)],
    ids=["native", "custom", "stream"],
)
def test_one_loader_may_be_given_twice(tmp_path, make):
    def twice():
        return dict.fromkeys("ab", make())

    unbroken = assert_resumes_everywhere(tmp_path, twice, names=["on_train_batch_end"])
    a, b = (flat(step[name] for step in unbroken.trained()) for name in "ab")
    assert sorted(rows_of(a)) == sorted(rows_of(b)) == sorted([*range(12)] * 2)
    assert a != b


def test_a_row_that_is_excluded_from_a_loader_given_twice_comes_from_neither():
    loader = plain(12)

    def exclude(module, name):
        if name == "on_train_batch_end":
            loader.exclude([5, 9])

    steps = fit(dict.fromkeys("ab", loader), hook=exclude).trained()
    for name in "ab":
        assert flat(step[name] for step in steps) == [0, 1, 2, 3, 4, 6, 7, 8, 10, 11] * 2


def test_beside_torchdatas_loader(tmp_path):
    def make():
        return {"theirs": StatefulDataLoader(Rows(12), 4), "ours": shuffled(12)}

    assert_resumes_everywhere(tmp_path, make, names=BATCH_AND_EPOCH_ENDS)


@pytest.mark.parametrize("reader", ["setup", "configure_optimizers", "on_fit_start"])
@pytest.mark.parametrize("make", [shuffled, over(lambda: Unsized(8))], ids=["sized", "unsized"])
def test_hooks_may_build_the_loader_early(tmp_path, reader, make):
    def read(module, name):
        if name == reader:
            assert module.trainer.estimated_stepping_batches

    assert_resumes_everywhere(tmp_path, make, names=["on_train_batch_end"], hook=read)


def test_the_loop_may_skip_and_reweigh(tmp_path):
    def steer(module, name):
        loader = module.trainer.train_dataloader
        if name == "on_train_batch_end" and module.global_step == 1:
            loader.skip(4)
        if name == "on_train_epoch_end":
            loader.sampler.set_weights([1, 0])

    unbroken = assert_resumes_everywhere(tmp_path, mixture, validation, hook=steer)
    assert [event[0] for event in unbroken.events[:5]] == [
        *("start", "train", "train", "validate", "end")
    ]
    assert len(unbroken.rows(1)) == 12
    assert max(unbroken.rows(1)) < 5


@pytest.mark.parametrize("read", [next, list])
def test_hooks_may_look_at_the_train_loader(tmp_path, read):
    def look(module, name):
        if module.trainer.train_dataloader is not None:
            assert len(read(iter(module.trainer.train_dataloader)))

    for make in (lambda: shuffled(8), ORDERS["custom"]):
        unbroken = assert_resumes_everywhere(tmp_path, make, hook=look)
        assert unbroken.events == fit(seeded(make)).events


def test_a_hook_may_choose_the_epoch():
    def jump(module, name):
        if name == "on_train_epoch_start":
            module.trainer.train_dataloader.sampler.set_epoch(1 - module.current_epoch)

    jumping, usual = fit(shuffled(), hook=jump), fit(shuffled())
    assert (jumping.rows(0), jumping.rows(1)) == (usual.rows(1), usual.rows(0))


class Keeping(LightningDataModule):
    """As Lightning's docs suggest for a stateful loader."""

    def setup(self, stage):
        self.loader = shuffled()

    def train_dataloader(self):
        return self.loader

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def test_a_data_module_may_save_the_loader_too(tmp_path):
    def read(module, name):
        if name == "configure_optimizers":
            assert module.trainer.estimated_stepping_batches == 8

    assert_resumes_everywhere(tmp_path, Keeping, names=BATCH_AND_EPOCH_ENDS, hook=read)


class Growing(LightningDataModule):
    def train_dataloader(self):
        return shuffled(8 + 4 * self.trainer.current_epoch)


@pytest.mark.parametrize("every", [1, 2])
def test_loaders_that_are_reloaded(tmp_path, every):
    flags = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": every}
    unbroken = assert_resumes_everywhere(tmp_path, Growing, names=BATCH_AND_EPOCH_ENDS, **flags)
    assert sorted(unbroken.rows(2)) == list(range(16))


def test_a_length_that_changes_between_epochs_is_followed():
    train, val = plain(8), plain(4, 2)

    def grow(module, name):
        if name == "on_train_epoch_end":
            train.dataset.size, val.dataset.size = 16, 6

    module = fit(train, val, hook=grow)
    assert module.rows(1) == list(range(16))
    assert module.events[-2] == ("validate", 1, [[0, 1], [2, 3], [4, 5]])


@pytest.mark.parametrize("make", [shuffled, lambda: DataLoader(Stream(16), 4, seed=0)])
def test_a_fit_of_one_step_counts_it(make):
    fit(make(), max_steps=1).trainer.save_checkpoint("a.ckpt")
    assert fit(make(), path="a.ckpt").trained() == fit(make()).trained()[1:]
    loader = make()
    fit(loader, max_steps=1)
    assert loader.state_dict()["position"] > 0


def test_last_batch_is_the_one_in_hand_although_lightning_reads_ahead():
    loader, shown = over(lambda: Unsized(12))(), []

    def note(module, name):
        if name == "training_step":
            shown.append(loader.last_batch.indices)

    assert list(map(rows_of, fit(loader, hook=note).trained())) == shown


def stop_after_two(module, name):
    """As `max_time` does."""
    module.trainer.should_stop = module.global_step == 2


@pytest.mark.parametrize("stop", [{"max_steps": 3}, {"max_steps": 4}, {"hook": stop_after_two}])
@pytest.mark.parametrize("by", ["callback", "hand"])
@pytest.mark.parametrize("goal", [{"max_epochs": 1}, BY_STEPS], ids=str)
def test_a_fit_that_was_cut_short_goes_on_where_it_stopped(stop, by, goal):
    callbacks = [ModelCheckpoint(".", "stopped")] if by == "callback" else []
    first = fit(shuffled(), callbacks=callbacks, enable_checkpointing=bool(callbacks), **stop)
    if by == "hand":
        first.trainer.save_checkpoint("stopped.ckpt")
    resumed, unbroken = fit(shuffled(), path="stopped.ckpt", **goal), fit(shuffled(), **goal)
    assert first.trained() + resumed.trained() == unbroken.trained()
    assert resumed.events == unbroken.events[len(unbroken.events) - len(resumed.events) :]
    assert resumed.weight == unbroken.weight


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("where", ["training_step", "on_train_batch_end", "validation_step"])
def test_a_checkpoint_on_exception_trains_the_failed_batch_again(accumulate, where):
    flags = {"accumulate_grad_batches": accumulate}
    unbroken = fit(shuffled(), validation(), **flags)

    def fail(module, name):
        if name == where and len(module.trained()) >= 5:
            raise Boom

    first, saves = module_class()(fail), [OnExceptionCheckpoint(".")]
    with pytest.raises(Boom):
        fit(
            shuffled(),
            validation(),
            module=first,
            callbacks=saves,
            enable_checkpointing=True,
            **flags,
        )
    resumed = fit(shuffled(), validation(), path="on_exception.ckpt", **flags)
    assert resumed.trained() == unbroken.trained()[first.global_step * accumulate :]
    assert resumed.events[-2:] == unbroken.events[-2:]
    assert resumed.weight == unbroken.weight


def test_a_resume_that_fails_does_not_spoil_its_checkpoint():
    fit(shuffled(), max_steps=2).trainer.save_checkpoint("on_exception.ckpt")
    saves = {"callbacks": [OnExceptionCheckpoint(".")], "enable_checkpointing": True}
    with pytest.raises(seekloader.StateError, match=r"length 16.*length 20.*on_load_checkpoint"):
        fit(shuffled(20), path="on_exception.ckpt", **saves)
    assert fit(shuffled(), path="on_exception.ckpt").trained() == fit(shuffled()).trained()[2:]


def test_a_resume_can_be_saved_and_resumed_again(tmp_path):
    trained, path = [], None
    for steps in (1, 2, 4, 5, 8):
        module = fit(shuffled(), path=path, max_steps=steps)
        module.trainer.save_checkpoint(path := tmp_path / f"{steps}.ckpt")
        trained += module.trained()
    assert trained == fit(shuffled()).trained()


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("batch_size", [4, 12, 16, 64])
def test_another_batch_size(tmp_path, package, batch_size):
    saver = Saver(tmp_path, ["on_train_batch_end"])
    flags = {"package": package, "max_epochs": 1}
    unbroken = fit(plain(40, 8, shuffle=True), validation(), hook=saver, **flags)
    for steps in (1, 4, 5):
        loader, path = plain(40, batch_size, shuffle=True), saver.saved[steps - 1].path
        resumed = fit(loader, validation(), path=path, accumulate_grad_batches=2, **flags)
        assert resumed.rows(0) == unbroken.rows(0)[8 * steps :]
        assert resumed.events[-2:] == unbroken.events[-2:], "validation ends the epoch"
        assert resumed.optimizers().param_groups[0]["lr"] == 0.005


def test_what_is_left_may_make_no_batch_of_the_new_size():
    fit(plain(16, 4, drop_last=True), max_steps=3).trainer.save_checkpoint("a.ckpt")
    resumed = fit(plain(16, 8, drop_last=True), validation(), path="a.ckpt")
    assert [event[:2] for event in resumed.events[:3]] == [
        ("validate", 0),
        ("end", 0),
        ("start", 1),
    ]
    assert resumed.rows(1) == list(range(16))
    assert resumed.optimizers().param_groups[0]["lr"] == 0.0025


class Manual(module_class()):
    def __init__(self, hook=None):
        super().__init__(hook)
        self.automatic_optimization = False

    def training_step(self, dataloader_iter):
        batches = [next(dataloader_iter)[0] for _ in range(2)]
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(torch.cat(batches), 0))
        self.optimizers().step()


def test_manual_optimization_that_reads_the_iterator_itself(tmp_path):
    saver = Saver(tmp_path, ["on_train_batch_end"])
    unbroken = fit(shuffled(24), module=Manual(saver))
    for path, _, events in saver.saved:
        resumed = fit(shuffled(24), module=Manual(), path=path)
        assert resumed.events == unbroken.events[events:]
        assert resumed.weight == unbroken.weight


def test_one_loader_for_training_and_validation(tmp_path):
    saver, loader = Saver(tmp_path), shuffled(8)
    unbroken = fit(loader, loader, hook=saver, val_check_interval=1)
    assert unbroken.trained() == fit(shuffled(8)).trained()
    for path, where, events in saver.saved:
        loader = shuffled(8)
        resumed = fit(loader, loader, path=path, val_check_interval=1)
        assert resumed.events == unbroken.events[events:], where


def test_a_used_loader_and_a_second_fit_follow_the_trainers_epoch():
    loader = shuffled()
    next(iter(loader)), list(loader)
    module = fit(loader, max_epochs=1)
    module.trainer.fit_loop.max_epochs = 2
    module.trainer.fit(module, loader)
    assert module.trained() == fit(shuffled()).trained()


def test_the_tuners_trials_leave_no_trace():
    module, loader = module_class()(), shuffled()
    trainer = trainer_of(max_epochs=2, limit_val_batches=0)
    Tuner(trainer).lr_find(module, loader, num_training=6, update_attr=False, max_lr=0.01)
    module.events.clear()
    trainer.fit(module, loader)
    assert module.trained() == fit(shuffled()).trained()


def test_overfit_batches_repeats_the_first_rows():
    assert fit(plain(shuffle=True), overfit_batches=1).trained() == [[0, 1, 2, 3]] * 2


def test_the_default_callbacks_and_a_logger_take_every_kind_of_resume(tmp_path):
    saver = Saver(tmp_path)
    unbroken = fit(shuffled(8), validation(), hook=saver, max_epochs=1)
    for path, _, events in saver.saved:
        module = module_class()()
        trainer = PACKAGES["lightning"].Trainer(max_epochs=1, accelerator="cpu")
        trainer.fit(module, shuffled(8), validation(), ckpt_path=path)
        assert module.events == unbroken.events[events:]
