"""pytorch-metric-learning's samplers shuffle their tables, and draw from a module's generator."""

import numpy as np
import pytest
import torch
from pytorch_metric_learning import losses
from pytorch_metric_learning.samplers import MPerClassSampler
from pytorch_metric_learning.utils import common_functions
from torch.utils import data

from seekloader import DataLoader, DataWarning, Topology
from tests.support.data import through_json

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

LABELS, EPOCHS = torch.arange(128) % 32, 3
POINTS = torch.randn(128, 4, generator=torch.Generator().manual_seed(0))


def make(loader=DataLoader, m=2, batch_size=32, **keywords):
    sampler = MPerClassSampler(LABELS, m, length_before_new_iter=128)
    return loader(data.TensorDataset(POINTS, LABELS), batch_size, sampler=sampler, **keywords)


def train(loader, weights=None, first_epoch=0, checkpoints=None):
    weights = torch.eye(4) if weights is None else weights
    for _ in range(first_epoch, EPOCHS):
        for points, labels in loader:
            weights = weights.detach().requires_grad_()
            losses.ContrastiveLoss()(points @ weights, labels).backward()
            weights = weights.detach() - 0.1 * weights.grad
            if checkpoints is not None:
                checkpoints.append((weights, through_json(loader.state_dict())))
    return weights


@pytest.mark.parametrize("own_generator", [False, True])
def test_it_resumes_at_any_step_of_any_epoch(own_generator, monkeypatch):
    def start(loader=DataLoader):
        if own_generator:
            monkeypatch.setattr(common_functions, "NUMPY_RANDOM", np.random.RandomState(7))
        return make(loader)

    checkpoints = []
    expected = train(start(), checkpoints=checkpoints)
    assert not own_generator or torch.equal(expected, train(start(data.DataLoader)))
    for weights, state in checkpoints:
        resumed = start()
        resumed.load_state_dict(state)
        assert torch.equal(train(resumed, weights, resumed.epoch), expected)


@pytest.mark.parametrize("m", [2, 4])
def test_two_ranks_are_told_to_take_blocks(m):
    with pytest.warns(DataWarning, match='MPerClassSampler.*split="block"'):
        list(make(m=m, batch_size=8, topology=Topology(0, 2)))


def test_in_blocks_every_row_keeps_its_partner():
    for rank in range(2):
        loader = make(batch_size=8, topology=Topology(rank, 2), split="block")
        assert [bool((labels[::2] == labels[1::2]).all()) for _, labels in loader] == [True] * 8
