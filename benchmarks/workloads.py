"""The datasets that are loaded. Each is made from a seed, in any process, and pickles small."""

import io
import random
import time
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

ROWS = 1_000_000
STORED = 64


class Long(Dataset):
    """More rows than any measurement reads, so that none of them meets an epoch's end."""

    def __init__(self, size=ROWS):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index


@cache
def tokens():
    ids = torch.randint(50_000, (4096, 128), generator=torch.Generator().manual_seed(0))
    return ids, torch.ones_like(ids), ids.roll(1, 1)


class Tokens(Long):
    def __getitem__(self, index):
        (ids, mask, labels), row = tokens(), index % 4096
        return {"input_ids": ids[row], "attention_mask": mask[row], "labels": labels[row]}


@cache
def images():
    return torch.rand(STORED, 3, 224, 224, generator=torch.Generator().manual_seed(0))


class Images(Long):
    def __getitem__(self, index):
        return images()[index % STORED], index % 1000


@cache
def jpegs(quality=90):
    """Files of a typical ImageNet photograph's size: 500 x 375 pixels, about 60 kB at 90."""
    files, generator = [], np.random.default_rng(0)
    for _ in range(STORED):
        shapes = Image.fromarray(generator.integers(256, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(shapes.resize((500, 375), Image.BICUBIC))
        grain = generator.normal(0, 8, (375, 500, 1))
        file = io.BytesIO()
        Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(
            file, "JPEG", quality=quality
        )
        files.append(file.getvalue())
    return files


class Jpegs(Long):
    def __getitem__(self, index):
        left, top = random.randrange(500 - 224), random.randrange(375 - 224)
        with Image.open(io.BytesIO(jpegs()[index % STORED])) as image:
            crop = np.array(image.crop((left, top, left + 224, top + 224)))
        return torch.from_numpy(crop).permute(2, 0, 1).contiguous().float().div_(255), index % 1000


class Uneven(Long):
    """Rows wait, as on a network, so that four workers can overlap on fewer cores."""

    def __getitem__(self, index):
        time.sleep(0.025 if index % 100 == 0 else 0.00025)
        return torch.full((128,), index)


class Paced(Tokens):
    def __getitem__(self, index):
        time.sleep(0.0001)
        return super().__getitem__(index)


def table():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.rand(ROWS, 32, generator=generator), torch.arange(ROWS) % 10)


class Workload(NamedTuple):
    title: str
    make: object
    batch_size: int
    workers: int
    seconds: float
    """How long each timing lasts."""


WORKLOADS = {
    "tokens": Workload("Tokens, 2 workers", Tokens, 32, 2, 0.6),
    "images": Workload("Float images, 2 workers", Images, 32, 2, 0.6),
    "jpegs": Workload("JPEG decoding, 2 workers", Jpegs, 32, 2, 1.0),
    "uneven": Workload("1% slow rows, 4 workers", Uneven, 32, 4, 0.8),
    "tokens-alone": Workload("Tokens, no workers", Tokens, 32, 0, 0.02),
    "table": Workload("TensorDataset, no workers", table, 256, 0, 0.02),
}
