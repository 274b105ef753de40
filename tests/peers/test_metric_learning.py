"""pytorch-metric-learning's samplers shuffle their tables, and draw from a module's generator."""

import numpy as np
import pytest
import torch
from pytorch_metric_learning import losses
from pytorch_metric_learning.samplers import MPerClassSampler
from pytorch_metric_learning.utils import common_functions
from torch.utils import data

from seekloader import DataLoader, Topology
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
        return make(loader, **{"seed": 0} if loader is DataLoader else {})

    checkpoints = []
    expected = train(start(), checkpoints=checkpoints)
    assert not own_generator or torch.equal(expected, train(start(data.DataLoader)))
    for weights, state in checkpoints:
        resumed = start()
        resumed.load_state_dict(state)
        assert torch.equal(train(resumed, weights, resumed.epoch), expected)


@pytest.mark.parametrize(("m", "batch_size", "ranks"), [(2, 8, 2), (4, 8, 2), (4, 6, 2), (2, 8, 4)])
def test_every_row_keeps_a_partner(m, batch_size, ranks):
    for rank in range(ranks):
        for _, labels in make(m=m, batch_size=batch_size, topology=Topology(rank, ranks), seed=0):
            assert (labels.unique(return_counts=True)[1] > 1).all()


def test_a_look_changes_nothing_though_it_shuffles_its_labels_in_place():
    def labels(loader):
        return [batch.tolist() for _ in loader.epochs(2) for _, batch in loader]

    looked = make(seed=0)
    next(batches := iter(looked)), next(batches)
    assert labels(looked) == labels(make(seed=0))
