"""Streams in the styles that people write them, and loops to cut and resume them."""

import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from seekloader import DataLoader
from tests.support.data import through_json


class Plain(IterableDataset):
    """Rows `first` to `first + size`, split over the workers. It has no state."""

    def __init__(self, size, first=0):
        self.size, self.first = size, first

    def rows(self):
        info = get_worker_info()
        rows = list(range(self.first, self.first + self.size))
        return rows if info is None else rows[info.id :: info.num_workers]

    def __iter__(self):
        return iter(self.rows())


class Sized(Plain):
    def __len__(self):
        return self.size


class Lopsided(Plain):
    """Of three workers, the first has few rows and the second none."""

    def rows(self):
        info = get_worker_info()
        rows = list(range(self.size))
        return rows if info is None else [rows[:3], [], rows[3:]][info.id]


class Noisy(Plain):
    """Shuffles with the global generator, and adds a draw from each of the three."""

    def __iter__(self):
        rows = self.rows()
        random.shuffle(rows)
        for row in rows:
            yield noisy(row)


def noisy(row):
    noise = [random.random(), np.random.standard_normal(), torch.rand(()).item()]
    return torch.tensor([row, *noise], dtype=torch.float64)


def shuffled(rows, seed):
    return random.Random(seed).sample(rows, len(rows))


class ByEpoch(Plain):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(shuffled(self.rows(), self.epoch))


class CountsPasses(Plain):
    """Its order depends on earlier passes, and it has no state to say so."""

    passes = 0

    def __iter__(self):
        yield from shuffled(self.rows(), self.passes)
        self.passes += 1


class OwnGenerator(Plain):
    def __init__(self, size):
        super().__init__(size)
        self.generator = random.Random(5)

    def __iter__(self):
        rows = self.rows()
        while rows:
            yield rows.pop(self.generator.randrange(len(rows)))


class Continues(Plain):
    """Goes on from its counter, which it resets at the end."""

    done = 0

    def __iter__(self):
        rows = self.rows()
        while self.done < len(rows):
            self.done += 1
            yield self.make(rows[self.done - 1])
        self.done = 0

    def make(self, row):
        return row

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class ContinuesNoisily(Continues):
    def make(self, row):
        return noisy(row)


class Lags(Continues):
    """Counts after the yield, so its state is one row behind."""

    def __iter__(self):
        for row in self.rows()[self.done :]:
            yield self.make(row)
            self.done += 1
        self.done = 0


class Endless(Continues):
    def __iter__(self):
        info = get_worker_info()
        while True:
            self.done += 1
            yield self.done - 1 if info is None else (self.done - 1) * info.num_workers + info.id


class NeverResets(Continues):
    def __iter__(self):
        for row in self.rows()[self.done :]:
            self.done += 1
            yield row


class Restarts(Plain):
    """Starts over unless a state was just loaded, in an order that changes with each pass."""

    done = loaded = passes = 0

    def __iter__(self):
        self.done, self.loaded = self.loaded, 0
        for row in shuffled(self.rows(), self.passes)[self.done :]:
            self.done += 1
            yield row
        self.passes += 1

    def state_dict(self):
        return {"done": self.done, "passes": self.passes}

    def load_state_dict(self, state):
        self.done = self.loaded = state["done"]
        self.passes = state["passes"]


class Sticky(Continues):
    """Starts every pass where the last state that it loaded says."""

    start = 0

    def __iter__(self):
        self.done = self.start
        for row in self.rows()[self.start :]:
            self.done += 1
            yield row

    def load_state_dict(self, state):
        self.start = self.done = state["done"]


class Buffered(Continues):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        buffer, generator = [], random.Random(1)
        for row in super().__iter__():
            buffer.append(row)
            if len(buffer) > 6:
                yield buffer.pop(generator.randrange(len(buffer)))
        yield from buffer


class ShufflesFirst(Continues):
    """Its state leaves out the shuffle that it draws from the global generator."""

    def rows(self):
        rows = super().rows()
        return [rows[index] for index in torch.randperm(len(rows))]


class Heavy(Continues):
    """Its state is too large to be copied for every batch."""

    def state_dict(self):
        return {"done": self.done, "table": np.arange(2500)}


class OwnIterator(Continues):
    def __iter__(self):
        self.done = 0
        return self

    def __next__(self):
        if self.done == len(self.rows()):
            raise StopIteration
        self.done += 1
        return self.rows()[self.done - 1]


class StatefulIterator(Plain):
    def __iter__(self):
        return OwnIterator(self.size, self.first)


def own_part(stream, lengths, rank, **arguments):
    """A loader over this rank's own rows, which begin at 100 times its rank."""
    return DataLoader(stream(lengths[rank], first=100 * rank), 4, shard=False, **arguments)


def as_list(batch):
    batch = batch["id"] if isinstance(batch, dict) else batch
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def run(loader, epochs, states=None):
    """Everything that a loop sees from here on. `states` gets the state after each step."""
    seen = []
    for _ in range(loader.epoch, epochs):
        for batch in loader:
            seen.append((as_list(batch), *loader.last_batch, loader.epoch, loader.position))
            if states is not None:
                states.append(through_json(loader.state_dict()))
    return seen


def check_resumes(make, epochs=3, cuts=None):
    """Resume after every step, or those that `cuts(steps)` names. Returns the unbroken run."""
    states = []
    unbroken = run(make(), epochs, states)
    for cut in range(len(states)) if cuts is None else cuts(len(states)):
        loader, later = make(), []
        loader.load_state_dict(states[cut])
        assert loader.state_dict() == states[cut]
        assert run(loader, epochs, later) == unbroken[cut + 1 :], f"cut after step {cut}"
        if cuts is None and len(later) > 2:
            loader = make()
            loader.load_state_dict(later[1])
            assert run(loader, epochs) == unbroken[cut + 3 :], f"cut twice from step {cut}"
    return unbroken


def rows_of(seen, epoch):
    """The rows of one epoch of `run`, less padding."""
    batches = [batch[: len(batch) - padding] for batch, e, _, _, padding, *_ in seen if e == epoch]
    return [int(row[0]) if isinstance(row, list) else row for batch in batches for row in batch]
