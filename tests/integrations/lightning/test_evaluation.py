"""Validation beside training: one loader in both roles, and other strategies."""

from collections import deque
from itertools import islice

import lightning.fabric
import lightning.pytorch
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader

from seekloader import DataLoader, TokenBudgetBatchSampler
from tests.integrations.lightning.harness import (
    Saver,
    Stream,
    assert_resumes_everywhere,
    fit,
    plain,
    rows_of,
    shuffled,
)
from tests.support.data import Countdown, Rows, flat, take

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


MAKERS = {
    "native": shuffled,
    "custom": lambda: plain(16, sampler=Countdown(16)),
    "stream": lambda: DataLoader(Stream(16), 4, seed=0),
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


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("mode", ["sequential", "max_size_cycle"])
def test_one_loader_may_be_validated_twice(kind, mode):
    twice = CombinedLoader(dict.fromkeys("ab", MAKERS[kind]()), mode)
    seen = fit(plain(4), twice, max_epochs=1).seen
    batches = seen if mode == "sequential" else [step[name] for name in "ab" for step in seen]
    assert batches == take(MAKERS[kind]()) * 2


@pytest.mark.parametrize("kind", ["native", "custom"])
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


def test_a_strategy_that_wraps_the_loader_is_refused_where_that_costs_the_place():
    with pytest.raises(RuntimeError, match="Wrapper takes batches from the loader before"):
        take(fabric_with().setup_dataloaders(plain(16)))
    assert flat(take(fabric_with("Wrapping", 0).setup_dataloaders(plain(16)))) == list(range(16))
    with pytest.raises(RuntimeError, match="checkpoints would not hold its place"):
        fit(plain(8), strategy=strategy(lightning.pytorch))
    stock = torch.utils.data.DataLoader(Rows(8), 4)
    assert fit(stock, plain(8), strategy=strategy(lightning.pytorch)).seen == take(plain(8))


def test_xla_is_refused_for_our_loader_alone():
    with pytest.raises(RuntimeError, match="MpDeviceLoader, which reads ahead"):
        fabric_with("XLAStrategy").setup_dataloaders(plain())
    with pytest.raises(RuntimeError, match="MpDeviceLoader, which reads ahead"):
        fit(plain(), strategy=strategy(lightning.pytorch, "XLAStrategy"))
    stock = torch.utils.data.DataLoader(Rows(4))
    assert len(take(fabric_with("XLAStrategy").setup_dataloaders(stock))) == 4
