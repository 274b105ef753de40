"""Which seed a Trainer's loaders get."""

import pytest
import torch
from lightning.pytorch import LightningDataModule, seed_everything

from tests.integrations.lightning.harness import (
    assert_resumes_everywhere,
    fit,
    rows_of,
    shuffled,
)
from tests.support.data import flat, take


def unseeded(size=16):
    return shuffled(size, seed=None)


def test_without_seed_everything_the_seed_follows_torch():
    def order(seed):
        torch.manual_seed(seed)
        return fit(unseeded(), max_epochs=1).trained()

    assert order(1) == order(1) != order(2)
    torch.manual_seed(1)
    assert take(unseeded()) == order(1)


def test_the_frameworks_seed_wins_over_torchs_and_the_loaders_over_both():
    seed_everything(3, verbose=False)
    torch.manual_seed(4)
    assert fit(unseeded(), unseeded(), max_epochs=1).trained() == take(shuffled(seed=3))
    assert fit(shuffled(seed=5), max_epochs=1).trained() == take(shuffled(seed=5))


class Rebuilt(LightningDataModule):
    def train_dataloader(self):
        return {"a": unseeded(), "b": unseeded(), "short": unseeded(8)}

    def val_dataloader(self):
        return [unseeded(8), unseeded(8)]


@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("every", [0, 1])
def test_no_two_passes_of_a_fit_share_an_order(tmp_path, seed, every):
    if seed is not None:
        seed_everything(seed, verbose=False)
    flags = {"reload_dataloaders_every_n_epochs": every, "limit_val_batches": 1.0}
    names = ["on_train_batch_end", "on_train_epoch_end"]
    module = assert_resumes_everywhere(tmp_path, Rebuilt, names=names, **flags)
    orders = []
    for name, size in (("a", 16), ("b", 16), ("short", 8)):
        rows = rows_of(flat(step[name] for step in module.trained()))
        orders += [tuple(rows[start : start + size]) for start in range(0, 32, size)]
    assert len(set(orders)) == len(orders) == 8
    assert rows_of(flat(module.seen[:2])) != rows_of(flat(module.seen[2:]))
