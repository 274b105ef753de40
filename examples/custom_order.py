"""A curriculum as an `Order`: it is split, resumed and looked up with no more code."""

import numpy as np

from seekloader import DataLoader, Order, Topology


class Curriculum(Order):
    """Each epoch shuffles more of the rows, easiest first, until epoch `ramp - 1` has all."""

    def __init__(self, difficulty, ramp):
        super().__init__(len(difficulty))
        self.easiest_first = np.argsort(difficulty, kind="stable")
        self.ramp = ramp

    def indices(self, seed, epoch, positions):
        allowed = max(self.size * min(epoch + 1, self.ramp) // self.ramp, 1)
        shuffled = self.permute(positions, self.size, seed, epoch)
        return self.easiest_first[shuffled % allowed]


def make_loader(rank, ranks):
    order = Curriculum([row % 10 for row in range(100)], ramp=5)
    return DataLoader(range(100), 8 // ranks, sampler=order, seed=0, topology=Topology(rank, ranks))


loader = make_loader(0, 2)
batches = iter(loader)
for _ in range(3):
    assert all(next(batches) % 10 < 2)  # the easiest fifth

resumed = make_loader(0, 1)  # on other ranks
resumed.load_state_dict(loader.state_dict())
assert next(iter(resumed)).tolist() == loader.indices_at(3)
