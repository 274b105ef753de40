"""Small sharded streams whose samples name themselves, and jobs that read them."""

import random
import warnings
from itertools import islice, zip_longest
from typing import NamedTuple

from seekloader import DataLoader, ShardedStream, Topology
from tests.support.data import trained


def count_up(shard):
    """Shard (n, size) has the samples 1000 n, 1000 n + 1 and so on."""
    number, size = shard
    yield from range(1000 * number, 1000 * number + size)


class Rows:
    """The same samples as a sequence. It notes those that it is asked for."""

    def __init__(self, shard, asked=None):
        self.first, self.size, self.asked = 1000 * shard[0], shard[1], asked

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        if not 0 <= row < self.size:
            raise IndexError(row)
        if self.asked is not None:
            self.asked.append(self.first + row)
        return self.first + row


def stream_of(sizes, read=count_up, first=0, **options):
    return ShardedStream(list(enumerate(sizes, first)), read, **options)


def samples_of(sizes):
    return [sample for shard in enumerate(sizes) for sample in count_up(shard)]


def noisy(sample):
    return sample, random.random()


def loader_of(stream, batch_size=2, rank=0, ranks=1, **options):
    options = {"collate_fn": list, "seed": 0} | options
    return DataLoader(stream, batch_size, topology=Topology(rank, ranks), **options)


def real_rows(loader, steps=None):
    """Each batch of a pass, or of its first `steps`, without the padding."""
    return [batch[: len(batch) - loader.last_batch.padding] for batch in islice(loader, steps)]


def flat(batches):
    return [sample for batch in batches for sample in batch]


class Job(NamedTuple):
    batches: list
    """By rank."""
    states: list

    @property
    def steps(self):
        """The sorted samples of each global batch."""
        return [sorted(flat(step)) for step in zip_longest(*self.batches, fillvalue=[])]


def simulate(make_stream, ranks, batch_size, steps=None, state=None, **options):
    """Run the ranks one after another in this process. They cannot talk, and need not."""
    batches, states = [], []
    options = options if state is None else {"seed": None} | options
    for rank in range(ranks):
        loader = loader_of(make_stream(), batch_size, rank, ranks, **options)
        if state is not None:
            loader.load_state_dict(state)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is no process group")
            batches.append(real_rows(loader, steps))
        trained(loader)
        states.append(loader.state_dict())
    return Job(batches, states)


class Logged:
    """A function that notes its arguments in a file, from any process."""

    def __init__(self, function, path):
        self.function, self.path = function, path
        path.touch()

    def __call__(self, value):
        with self.path.open("a") as file:
            file.write(f"{value[0] if isinstance(value, tuple) else value}\n")
        return self.function(value)

    def calls(self):
        """Those since the last look."""
        found = list(map(int, self.path.read_text().split()))
        self.path.write_text("")
        return found
