"""Generators that a dataset or collate_fn owns are seeded like the global ones."""

import copy
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data

from seekloader import DataLoader, Topology
from tests.support import streams
from tests.support.data import Rows, flat, take

pytestmark = pytest.mark.filterwarnings("error::seekloader.DataWarning")
IN_MODULE = np.random.default_rng()
GENERATORS = {
    "default_rng": (np.random.default_rng, lambda each: each.random()),
    "RandomState": (np.random.RandomState, lambda each: each.randn()),
    "Philox": (lambda: np.random.Generator(np.random.Philox()), lambda each: each.random()),
    "spawn": (lambda: np.random.default_rng(0), lambda each: each.spawn(1)[0].random()),
    "random": (random.Random, lambda each: each.random()),
    "torch": (torch.Generator, lambda each: torch.rand((), generator=each).item()),
}


class Transform:
    def __init__(self, name="default_rng"):
        self.name, self.generator = name, GENERATORS[name][0]()

    def __call__(self, row):
        return GENERATORS[self.name][1](self.generator)


class Augmented(Rows):
    def __init__(self, name="default_rng"):
        super().__init__(16)
        self.transform = Transform(name)

    def __getitem__(self, index):
        return self.transform(index)


class Lazy(Rows):
    generator = None

    def __getitem__(self, index):
        if self.generator is None:
            self.generator = np.random.default_rng(0)
        return self.generator.random()


class ByEpoch(Lazy):
    def set_epoch(self, epoch):
        self.generator = np.random.default_rng(epoch)


class FromModule(Rows):
    def __getitem__(self, index):
        return IN_MODULE.random()


class Saved(Augmented):
    def __init__(self):
        super().__init__()
        self.transform.generator = np.random.default_rng(0)

    def state_dict(self):
        return self.transform.generator.bit_generator.state

    def load_state_dict(self, state):
        self.transform.generator.bit_generator.state = state


class Collator(Transform):
    def __call__(self, rows):
        return torch.tensor([Transform.__call__(self, row) for row in rows], dtype=torch.float64)


class AugmentedStream(streams.Continues):
    def __init__(self):
        super().__init__(16)
        self.transform = Transform()

    def make(self, row):
        return self.transform(row)


CASES = {
    **{name: lambda name=name: {"dataset": Augmented(name)} for name in GENERATORS},
    "wrapped": lambda: {"dataset": data.Subset(data.ConcatDataset([Augmented()]), range(16))},
    "lazy": lambda: {"dataset": Lazy(16)},
    "lazy, persistent": lambda: {"dataset": Lazy(16), "persistent_workers": True},
    "by epoch": lambda: {"dataset": ByEpoch(16), "persistent_workers": True},
    "module": lambda: {"dataset": FromModule(16)},
    "saved": lambda: {"dataset": Saved()},
    "sample": lambda: {"dataset": Augmented(), "rng": "sample"},
    "collate_fn": lambda: {"dataset": Rows(16), "collate_fn": Collator()},
    "stream": lambda: {"dataset": AugmentedStream()},
    "stream's collate_fn": lambda: {"dataset": streams.Plain(16), "collate_fn": Collator()},
}


@pytest.mark.parametrize("case", CASES)
def test_all_draws_differ_and_a_resume_makes_the_same(case):
    def make():
        return DataLoader(**CASES[case](), batch_size=2, num_workers=2, seed=1)

    seen = streams.check_resumes(make, 3, lambda steps: [10])
    assert len(set(flat(step[0] for step in seen))) == 48


@pytest.mark.parametrize("case", [*GENERATORS, "lazy", "module", "collate_fn"])
def test_they_follow_the_seed_and_not_the_workers(case):
    def run(seed, workers=0):
        torch.manual_seed(seed)
        return take(DataLoader(**CASES[case](), batch_size=4, num_workers=workers))

    assert run(1) == run(1) == run(1, workers=1) != run(2)


@pytest.mark.parametrize("kind", [Augmented, Saved])
def test_ranks_draw_their_own(kind):
    loaders = [DataLoader(kind(), 2, seed=0, topology=Topology(rank, 2)) for rank in range(2)]
    assert len(set(flat(flat(map(take, loaders))))) == 16


@pytest.mark.parametrize("name", GENERATORS)
def test_the_loop_gets_a_shared_generator_back_as_it_was(name):
    dataset = Augmented(name)
    dataset.transform(0)
    copied = Transform(name)
    copied.generator = copy.deepcopy(dataset.transform.generator)
    if name == "spawn":  # NumPy 1 copies a generator without its seed sequence.
        spawner = copy.deepcopy(dataset.transform.generator.bit_generator.seed_seq)
        copied.generator = np.random.default_rng(spawner)
    for _ in DataLoader(dataset, 4):
        assert dataset.transform(0) == copied(0)


def test_a_sampler_that_shares_it_keeps_its_order():
    def orders(draws):
        dataset = Augmented("torch") if draws else Rows(16)
        generator = dataset.transform.generator if draws else torch.Generator()
        sampler = data.RandomSampler(dataset, generator=generator.manual_seed(3))
        loader = DataLoader(dataset, 4, sampler=sampler)
        return [loader.last_batch.indices for _ in range(2) for _ in loader]

    assert orders(True) == orders(False)


def test_generators_that_were_seeded_alike_stay_in_step():
    class Pairs(Rows):
        def __init__(self, size):
            super().__init__(size)
            self.image, self.mask, self.other = (np.random.default_rng(n) for n in (7, 7, 8))

        def __getitem__(self, index):
            return np.array([self.image.random(), self.mask.random(), self.other.random()])

    loader = DataLoader(Pairs(8), 2, num_workers=2, persistent_workers=True)
    assert all(
        image == mask != other for _ in range(2) for image, mask, other in flat(take(loader))
    )


def test_an_order_that_is_drawn_at_the_first_read_is_the_same_in_all_workers():
    class Permuted(Rows):
        order = None

        def __init__(self, size):
            super().__init__(size)
            self.generator = np.random.default_rng(0)

        def __getitem__(self, index):
            if self.order is None:
                self.order = self.generator.permutation(self.size)
            return self.order[index]

    ours, torchs = (kind(Permuted(16), 2, num_workers=2) for kind in (DataLoader, data.DataLoader))
    assert take(ours) == take(torchs)


def test_a_stream_that_shuffles_with_its_own_keeps_its_order():
    class Shuffles(data.IterableDataset):
        def __init__(self):
            self.generator = random.Random(5)

        def __iter__(self):
            return iter(self.generator.sample(range(16), 16)[data.get_worker_info().id :: 2])

    ours, torchs = (kind(Shuffles(), 2, num_workers=2) for kind in (DataLoader, data.DataLoader))
    assert take(ours) == take(torchs)


def test_without_rng_they_are_as_in_torch():
    class Uneven(Rows):
        def __init__(self, size):
            super().__init__(size)
            self.generator = random.Random(7)

        def __getitem__(self, index):
            time.sleep(0.2 * (index == 2))
            return self.generator.random()

    def run(kind, **arguments):
        loader = kind(Uneven(60), num_workers=2, persistent_workers=True, **arguments)
        return take(loader, 4), take(loader, 4)

    assert run(DataLoader, rng=None) == run(data.DataLoader)


class OwnNoiseStream(streams.Continues):
    generator = random.Random(7)

    def make(self, row):
        return self.generator.random()


@pytest.mark.parametrize(("workers", "rng"), [(0, "batch"), (2, "batch"), (0, "sample")])
def test_seed_fn_reaches_a_streams_own_generator(workers, rng):
    def make():
        arguments = {"num_workers": workers, "rng": rng, "seed": 0}
        return DataLoader(
            OwnNoiseStream(12), 2, seed_fn=lambda s, n: s.generator.seed(n), **arguments
        )

    seen = streams.check_resumes(make, 2, lambda steps: [2, 8])
    assert len(set(flat(step[0] for step in seen))) == 24


def test_seed_fn_has_the_last_word():
    def seed_fn(dataset, seed):
        dataset.transform.generator.seed(4)

    assert (
        flat(take(DataLoader(Augmented("random"), seed_fn=seed_fn)))
        == [random.Random(4).random()] * 16
    )
    with pytest.raises(ValueError, match="seed_fn"):
        DataLoader(Augmented(), seed_fn=seed_fn, rng=None)
