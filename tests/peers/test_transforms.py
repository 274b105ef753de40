"""albumentations and MONAI keep generators of their own; a TensorDict is its own state."""

import json

import albumentations
import pytest
import torch
from monai.data import Dataset as MonaiDataset
from monai.transforms import Compose, RandSpatialCrop
from tensordict import TensorDict
from torch.utils import data

from seekloader import DataLoader
from tests.support import streams
from tests.support.crops import IMAGE, Crops
from tests.support.data import flat, take
from tests.support.streams import check_resumes

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


def monai_crops():
    transform = Compose([RandSpatialCrop((1, 1)), float]).set_random_state(7)
    return MonaiDataset([IMAGE[None]] * 24, transform)


RECIPES = {
    "albumentations": (Crops, lambda dataset, seed: dataset.transform.set_random_seed(seed)),
    "MONAI": (monai_crops, lambda dataset, seed: dataset.transform.set_random_state(seed)),
}


@pytest.mark.parametrize("name", RECIPES)
def test_without_rng_seeded_transforms_give_torchs_crops(name):
    def run(kind, **arguments):
        return take(kind(RECIPES[name][0](), 2, num_workers=2, **arguments))

    assert run(DataLoader, rng=None) == run(data.DataLoader)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_crops_vary_and_resume_on_any_workers(name, by_hand):
    make, seed_fn = RECIPES[name]
    workers, arguments = iter([2, 0, 1]), {"seed": 0, "seed_fn": seed_fn if by_hand else None}
    seen = check_resumes(
        lambda: DataLoader(make(), 2, True, num_workers=next(workers), **arguments),
        2,
        lambda steps: [4, 15],
    )
    assert len(set(flat(step[0] for step in seen))) > 44  # Of 4,096 crops, a few may coincide.


class CroppedStream(streams.Continues):
    def __init__(self):
        super().__init__(24)
        self.augment = albumentations.Compose([albumentations.RandomCrop(1, 1)])

    def make(self, row):
        return self.augment(image=IMAGE)["image"].item()


def test_so_do_a_streams_with_no_seed_of_their_own():
    seen = check_resumes(
        lambda: DataLoader(CroppedStream(), 2, num_workers=2, seed=0), 2, lambda steps: [4]
    )
    assert len(set(flat(step[0] for step in seen))) > 44


@pytest.mark.parametrize("rng", ["batch", "sample"])
def test_a_tensordict_is_read_as_a_table_and_left_out_of_the_state(rng):
    rows = TensorDict({"id": torch.arange(256), "x": torch.rand(256, 1024)}, [256])

    def make():
        return DataLoader(rows, 32, shuffle=True, collate_fn=lambda batch: batch["id"], rng=rng)

    seen = check_resumes(make, 1, lambda steps: [2])
    assert sorted(flat(step[0] for step in seen)) == list(range(256))
    assert len(json.dumps(make().state_dict())) < 600
