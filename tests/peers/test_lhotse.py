"""lhotse's samplers are their own iterators, give sets of cuts, and have states of their own."""

from itertools import islice

import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler, SimpleCutSampler
from lhotse.testing.dummies import dummy_cut
from torch.utils import data

from seekloader import DataLoader, StateError, Topology
from tests.support.data import through_json

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")

CUTS, EPOCHS = 24, 2
SAMPLERS = {
    "simple": SimpleCutSampler,
    "dynamic": DynamicCutSampler,
    "bucketing": lambda *args, **keywords: DynamicBucketingSampler(
        *args, num_buckets=2, **keywords
    ),
}


class Durations(data.Dataset):
    def __getitem__(self, cuts):
        return [cut.id for cut in cuts], torch.tensor([[cut.duration] for cut in cuts])


def make(name, loader=DataLoader, first=0, ranks=None, **keywords):
    cuts = CutSet.from_cuts(dummy_cut(first + n, duration=1.0 + n % 4) for n in range(CUTS))
    sampler = SAMPLERS[name](cuts, max_duration=14, shuffle=True, seed=3, **(ranks or {}))
    return loader(Durations(), batch_size=None, sampler=sampler, **keywords)


def train(loader, weight=0.0, first_epoch=0, checkpoints=None, steps=None):
    """Fit a number to the durations. Returns it, and the cuts of each step."""
    seen = []
    for epoch in range(first_epoch, EPOCHS):
        loader.sampler.set_epoch(epoch)
        for names, durations in islice(loader, steps):
            weight -= 0.1 * (weight - durations).mean().item()
            seen.append(list(names))
            if checkpoints is not None:
                checkpoints.append((weight, through_json(loader.state_dict())))
    return weight, seen


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_trains_as_in_torch_and_resumes_at_any_step(name):
    checkpoints = []
    weight, seen = train(make(name), checkpoints=checkpoints)
    assert (weight, seen) == train(make(name, data.DataLoader))
    assert sum(map(len, seen)) == EPOCHS * CUTS
    for done, (saved, state) in enumerate(checkpoints, 1):
        resumed = make(name)
        resumed.load_state_dict(state)
        assert train(resumed, saved, resumed.epoch) == (weight, seen[done:])


@pytest.mark.parametrize("name", SAMPLERS)
def test_epochs_that_are_left_early(name):
    assert train(make(name), steps=2) == train(make(name, data.DataLoader), steps=2)


def test_each_rank_resumes_its_own_part_from_behind_workers():
    for rank in range(2):
        ranks = {"world_size": 2, "rank": rank}
        ours, checkpoints = {"shard": False, "topology": Topology(rank, 2)}, []
        whole = train(make("simple", ranks=ranks, num_workers=1, **ours), checkpoints=checkpoints)
        assert whole == train(make("simple", data.DataLoader, ranks=ranks))
        resumed = make("simple", ranks=ranks, **ours)
        resumed.load_state_dict(checkpoints[0][1])
        assert train(resumed, checkpoints[0][0]) == (whole[0], whole[1][1:])


def test_other_cuts_are_refused():
    loader, other = make("simple"), make("simple", first=100)
    list(islice(loader, 2))
    other.load_state_dict(loader.state_dict())
    with pytest.raises(StateError, match="checksum"):
        next(iter(other))
