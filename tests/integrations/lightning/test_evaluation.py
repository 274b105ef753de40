"""Validation beside training: padded metrics, one loader in both roles, and other strategies."""

import warnings
from collections import deque
from itertools import islice

import lightning.fabric
import lightning.pytorch
import pytest
import torch
import torchmetrics

from seekloader import DataLoader, DataWarning, TokenBudgetBatchSampler
from tests.integrations.lightning.harness import (
    Saver,
    Stream,
    assert_resumes_everywhere,
    fit,
    module_class,
    on_ranks,
    plain,
    rows_of,
    shuffled,
    trainer_of,
)
from tests.support.data import Countdown, Rows, flat, take
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


class Scoring(module_class()):
    def __init__(self, gathers=False):
        super().__init__()
        self.mean, self.gathers, self.gathered = torchmetrics.MeanMetric(), gathers, []

    def validation_step(self, batch, batch_idx):
        if self.gathers:
            self.gathered += self.trainer.val_dataloaders.gather(batch).tolist()
        self.mean.update(batch.flatten(1)[:, 0] if batch.ndim > 1 else batch)
        self.log("mean", self.mean)

    test_step = validation_step


def told(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **keywords)
    return [str(each.message) for each in caught if each.category is DataWarning]


def test_padding_that_reaches_a_metric_is_told_on_all_ranks_and_the_fixes_work():
    def check(rank):
        trainer = trainer_of(**on_ranks(2))
        for run in (trainer.validate, trainer.test):
            (message,) = told(run, Scoring(), plain(5, 2), verbose=False)
            assert "repeated 1 row(s)" in message
            assert 'tail="exact"' in message
        assert told(
            trainer.validate, Scoring(), DataLoader(Stream(5), 2, shard=True), verbose=False
        )
        # Once for a loader, over the sanity check and two epochs. Also if it is the train loader.
        assert len(told(fit, plain(8), plain(5, 2), module=Scoring(), **on_ranks(2))) == 1
        assert len(told(fit, both := plain(5, 2), both, module=Scoring(), **on_ranks(2))) == 1

        for loader, mean in ((plain(5, 2, tail="exact"), 2.0), (plain(6, 2), 2.5)):
            assert trainer.validate(Scoring(), loader, verbose=False) == [{"mean": mean}]
        trainer.validate(module := Scoring(gathers=True), plain(5, 2), verbose=False)
        assert module.gathered == list(range(5))

    run_ranks(2, check)


MAKERS = {
    "native": shuffled,
    "foreign": lambda: plain(16, sampler=Countdown(16)),
    "stream": lambda: DataLoader(Stream(16), 4),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("limit", [1, 2, 3, 1.0])
def test_one_loader_may_train_and_validate(kind, limit):
    make = MAKERS[kind]
    both, apart = (
        fit(one := make(), one, limit_train_batches=limit),
        fit(make(), make(), limit_train_batches=limit),
    )
    assert len(both.trained()) == 2 * (4 if isinstance(limit, float) else limit)
    assert both.trained() == apart.trained()
    scored = [rows_of(flat(event[-1])) for event in both.events if event[0] == "validate"]
    assert [sorted(rows) for rows in scored] == [list(range(16))] * 2


@pytest.mark.parametrize("kind", ["native", "foreign"])
def test_one_loader_in_both_roles_validates_in_mid_epoch_and_resumes(tmp_path, kind):
    made = []

    def make():
        made.append(MAKERS[kind]())
        return made[-1]

    names, flags = ["on_validation_end"], {"val_check_interval": 2}
    both = assert_resumes_everywhere(tmp_path, make, lambda: made[-1], names, **flags)
    assert both.events == fit(make(), make(), **flags).events


def test_a_pass_that_was_left_before_the_fit_takes_nothing_from_it():
    loader = shuffled()
    take(batches := iter(loader), 2)
    assert (
        fit(loader, limit_train_batches=3).events == fit(shuffled(), limit_train_batches=3).events
    )
    del batches


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_resumed_epoch_keeps_its_count_of_optimizer_steps(tmp_path, accumulation):
    def run(saver=None, path=None):
        counts = []

        def note(module, name):
            if name == "on_train_epoch_end":
                progress = module.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
                counts.append(progress.optimizer.step.state_dict())
            if saver is not None:
                saver(module, name)

        fit(shuffled(), hook=note, path=path, accumulate_grad_batches=accumulation)
        return counts

    unbroken = run(saver := Saver(tmp_path, ["on_train_batch_end"]))
    assert unbroken[0]["current"]["completed"] == 4 // accumulation
    for checkpoint in saver.saved[:4]:
        assert run(path=checkpoint.path) == unbroken


def test_deepspeed_gets_a_micro_batch_size_from_a_token_budget():
    strategies, found = lightning.pytorch.strategies, []

    class DeepSpeed(strategies.SingleDeviceStrategy):
        _auto_select_batch_size = strategies.DeepSpeedStrategy._auto_select_batch_size

        def setup_environment(self):  # where DeepSpeedStrategy completes its configuration
            found.append(self._auto_select_batch_size())
            super().setup_environment()

    budget = DataLoader(Rows(8), batch_sampler=TokenBudgetBatchSampler([3] * 8, 6))
    for loader in (budget, plain(8)):
        fit(loader, strategy=DeepSpeed(), max_epochs=1)
    assert found == [1, 4]


class Wrapper:
    """As XLA's MpDeviceLoader, it keeps `ahead` batches in hand."""

    def __init__(self, loader, ahead):
        self.loader, self.ahead = loader, ahead

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        held = deque(islice(batches := iter(self.loader), self.ahead))
        for batch in batches:
            held.append(batch)
            yield held.popleft()
        yield from held


def strategy(package, name="Wrapping", ahead=2):
    methods = {"process_dataloader": lambda self, loader: Wrapper(loader, ahead)}
    return type(name, (package.strategies.SingleDeviceStrategy,), methods)()


def fabric_with(*arguments):
    return lightning.fabric.Fabric(strategy=strategy(lightning.fabric, *arguments))


def test_a_strategy_that_wraps_the_loader_is_told_where_that_costs_the_place():
    with pytest.warns(DataWarning, match="Wrapper takes batches from the loader before"):
        take(fabric_with().setup_dataloaders(plain(16)))
    assert flat(take(fabric_with("Wrapping", 0).setup_dataloaders(plain(16)))) == list(range(16))
    with pytest.warns(DataWarning, match="checkpoints do not hold its place"):
        fit(plain(8), strategy=strategy(lightning.pytorch))


def test_xla_is_refused_for_our_loader_alone():
    with pytest.raises(RuntimeError, match="MpDeviceLoader, which reads ahead"):
        fabric_with("XLAStrategy").setup_dataloaders(plain())
    with pytest.raises(RuntimeError, match="MpDeviceLoader, which reads ahead"):
        fit(plain(), strategy=strategy(lightning.pytorch, "XLAStrategy"))
    stock = torch.utils.data.DataLoader(Rows(4))
    assert len(take(fabric_with("XLAStrategy").setup_dataloaders(stock))) == 4
