"""A dataset whose transform, from albumentations, has a generator of its own."""

import albumentations
import numpy as np

from tests.support.data import Rows

IMAGE = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


class Crops(Rows):
    def __init__(self, size=24):
        super().__init__(size)
        self.transform = albumentations.Compose([albumentations.RandomCrop(1, 1)], seed=7)

    def __getitem__(self, index):
        return self.transform(image=IMAGE)["image"].item()
