"""A dataset that more than one pass reads."""

import random
import threading

import pytest
from torch.utils import data

from seekloader import DataLoader
from tests.support.data import Rows, flat, take
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")


def test_a_preview_starts_a_stream_that_keeps_its_place_in_an_attribute_over():
    class Counting(data.IterableDataset):
        done = passes = 0

        def __iter__(self):
            self.passes += 1
            while self.done < 12:
                self.done += 1
                yield 100 * self.passes + self.done
            self.done = 0

    loader = DataLoader(Counting(), 2)
    for _ in range(3):
        first = take(batches := iter(loader), 2)
        assert take(loader.preview()) == first + take(batches)


@pytest.mark.parametrize("rng", ["batch", None])
def test_a_preview_leaves_the_datasets_own_generator(rng):
    class Augmented(Rows):
        def __init__(self):
            super().__init__(4)
            self.generator = random.Random(1)

        def __getitem__(self, index):
            return self.generator.random()

    loader, seen = DataLoader(Augmented(), seed=0, rng=rng), []
    for batch in loader:
        seen.append(batch.tolist())
        assert len(set(flat(take(loader.preview())))) == 4
    assert seen == take(DataLoader(Augmented(), seed=0, rng=rng))


class Files(data.IterableDataset):
    def __init__(self, size):
        self.size, self.lock = size, threading.Lock()

    def __iter__(self):
        yield from range(self.size)


def _padded(rank):
    return flat(take(DataLoader(Files(4 if rank else 12), 2, shard=False, tail="pad")))


def test_a_stream_that_cannot_be_copied_deeply_pads_with_all_its_rows():
    assert run_ranks(2, _padded)[1] == [0, 1, 2, 3, 2, 3, 0, 1, 2, 3, 0, 1]
