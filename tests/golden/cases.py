"""The loaders whose orders, noise and states are pinned. Add cases, and change none."""

import random
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader, MixtureSampler, Topology
from tests.golden.runs import Case, draw, marked
from tests.support import streams
from tests.support.data import Countdown, Rows

FEW = ("0:2", "1:1")
WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class Marked(Rows):
    def __getitem__(self, row):
        return marked(row)


class MarkedTogether(Rows):
    def __getitems__(self, rows):
        noise = draw()
        return [row + 100 * noise for row in rows]


class DrawsForEpoch(Rows):
    offset = 0

    def set_epoch(self, epoch):
        self.offset = 100 * draw()

    def __getitem__(self, row):
        return row + self.offset


class ShowsWorker(Rows):
    """Its rows show the seed that torch gives a worker. Which worker read them is left out."""

    def __getitem__(self, row):
        worker = data.get_worker_info()
        return row + 100 * ((worker.seed - worker.id) % 10**6)


class CountsReads(Rows):
    reads = 0

    def __getitem__(self, row):
        self.reads += 1
        return marked(row) * 100 + self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


class ConstantState(Marked):
    def state_dict(self):
        return {"vocabulary": 7}

    def load_state_dict(self, state):
        assert state == {"vocabulary": 7}


class MarkedStream(streams.Plain):
    """Shuffles with a global generator, and has no state."""

    def __iter__(self):
        rows = self.rows()
        random.shuffle(rows)
        return (marked(row) for row in rows)


class MarkedContinues(streams.Continues):
    def make(self, row):
        return marked(row)


class StreamDrawsForEpoch(streams.Plain):
    def set_epoch(self, epoch):
        self.first = 100 * draw()


class StreamShowsWorker(streams.Plain):
    def __iter__(self):
        return (row + 100 * (data.get_worker_info().seed % 10**6) for row in self.rows())


def collate_marked(rows):
    return torch.tensor([*rows, -draw()])


class Shuffles(Countdown):
    """Draws from each of the global generators."""

    def __iter__(self):
        return iter(sorted(range(self.size), key=lambda _: draw()))


class ByEpoch(Countdown):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(streams.shuffled(range(self.size), self.epoch))


class Unsized:
    def __iter__(self):
        return iter(Shuffles(14))


class Ragged(ByEpoch):
    """A batch sampler with batches of 2, 3 and 4 rows."""

    def __len__(self):
        return 6

    def __iter__(self):
        rows = super().__iter__()
        return ([next(rows) for _ in range(2 + batch % 3)] for batch in range(6))


class Stateful(Countdown):
    """Keeps its place, in an order that changes with each pass."""

    given = passes = 0

    def items(self):
        return streams.shuffled(range(self.size), self.passes)

    def __iter__(self):
        for item in self.items()[self.given :]:
            self.given += 1
            yield item
        self.given, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"given": self.given, "passes": self.passes}

    def load_state_dict(self, state):
        self.given, self.passes = state["given"], state["passes"]


class StatefulBatches(Stateful):
    def items(self):
        return [[row, row + self.size] for row in super().items()]


class OwnPart(ByEpoch):
    """Splits the data itself: this is the second of two ranks."""

    rank, num_replicas = 1, 2

    def __len__(self):
        return self.size // 2

    def __iter__(self):
        return iter(list(super().__iter__())[1::2])


class StatefulPart(Stateful):
    rank, num_replicas = 1, 2

    def items(self):
        return [2 * row + 1 for row in super().items()]


class Reversed(data.DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def generator():
    return torch.Generator().manual_seed(3)


def loader_of(dataset, batch_size=3, **arguments):
    """A function that builds a loader, and anew what is given as a `partial`."""

    def make(**asks):
        given = {"dataset": dataset, "batch_size": batch_size, **asks, **arguments}
        return DataLoader(**{k: v() if isinstance(v, partial) else v for k, v in given.items()})

    return make


def case(kind, size=14, cuts=Case._field_defaults["cuts"], then=None, **arguments):
    """`then` is what differs in the loader that resumes."""
    dataset = partial(kind, size)
    remake = loader_of(dataset, **arguments | then) if then else None
    asks = {"seed": 3 if "generator" in arguments else 0}
    own_streams = arguments.get("shard") is False and "sampler" not in arguments
    if own_streams and not arguments.get("drop_last"):
        asks["tail"] = "pad"
    if {"sampler", "topology"} <= arguments.keys() and "shard" not in arguments:
        asks["split"] = "stride"
    return Case(loader_of(dataset, **arguments), cuts, remake, None, asks, not own_streams)


SECOND = {"topology": Topology(1, 2)}
SHUFFLED = {"shuffle": True, "seed": 5}

NOISE = {
    "batch": case(Marked, **SHUFFLED),
    "batch, workers": case(Marked, cuts=FEW, **SHUFFLED, **WORKERS, **SECOND),
    "batch, padded": case(Marked, 13, **SHUFFLED, **SECOND),
    "sample, other layout": case(
        Marked, rng="sample", **SHUFFLED, **SECOND, then={"topology": None, "batch_size": 4}
    ),
    "unbatched": case(Marked, 5, FEW, batch_size=None, **SHUFFLED),
    "getitems": case(MarkedTogether, cuts=FEW),
    "getitems, sample": case(MarkedTogether, cuts=FEW, rng="sample"),
    "collate": case(Marked, cuts=FEW, collate_fn=collate_marked, **SECOND),
    "collate, sample": case(Marked, cuts=FEW, collate_fn=collate_marked, rng="sample", **SECOND),
    "set_epoch": case(DrawsForEpoch, **SHUFFLED, **SECOND),
    "set_epoch, persistent": case(DrawsForEpoch, cuts=FEW, **PERSISTENT),
    "worker seeds": case(ShowsWorker, cuts=FEW, seed=4, **WORKERS, **SECOND),
    "worker seeds, persistent": case(ShowsWorker, cuts=("0:2",), **PERSISTENT),
    "no rng": case(Marked, cuts=(), rng=None),
    "no rng, workers": case(Marked, cuts=(), rng=None, **WORKERS),
    "no rng, generator": case(
        Marked, cuts=(), rng=None, generator=partial(generator), **PERSISTENT
    ),
}

STATEFUL = {
    "counts": case(CountsReads, **SHUFFLED),
    "counts, second rank": case(CountsReads, cuts=FEW, **SHUFFLED, **SECOND),
    "counts, workers": case(CountsReads, **SHUFFLED, **WORKERS),
    "counts, persistent": case(CountsReads, **SHUFFLED, **PERSISTENT),
    "counts, foreign sampler": case(CountsReads, cuts=FEW, sampler=partial(Shuffles, 14)),
    "constant, other layout": case(
        ConstantState, cuts=FEW, **SHUFFLED, **WORKERS, then={"num_workers": 0, **SECOND}
    ),
}

WHOLE = {"shard": True, **SECOND}
STREAMS = {
    **{
        kind.__name__: case(kind)
        for kind in (
            *(MarkedStream, MarkedContinues, StreamDrawsForEpoch, streams.ByEpoch),
            *(streams.CountsPasses, streams.OwnGenerator, streams.Lags, streams.Restarts),
            *(streams.Buffered, streams.ShufflesFirst, streams.StatefulIterator),
        )
    },
    "sample noise": case(MarkedContinues, cuts=FEW, rng="sample", collate_fn=collate_marked),
    "collate noise": case(MarkedStream, cuts=FEW, collate_fn=collate_marked, seed=9),
    "no rng": case(streams.Continues, cuts=FEW, rng=None),
    "unbatched": case(MarkedContinues, 5, FEW, batch_size=None),
    "drop_last": case(MarkedContinues, drop_last=True),
    "one worker to none": case(MarkedContinues, cuts=FEW, num_workers=1, then={"num_workers": 0}),
    "replay, workers": case(MarkedStream, **WORKERS),
    "state, workers": case(MarkedContinues, cuts=("0:1", "0:last", "1:4"), **WORKERS),
    "sample noise, workers": case(MarkedContinues, cuts=FEW, rng="sample", **WORKERS),
    "lopsided workers": case(streams.Lopsided, cuts=("0:3",), num_workers=3),
    "state, persistent": case(streams.Restarts, **PERSISTENT),
    "replay, persistent": case(streams.CountsPasses, cuts=("0:end", "2:1"), **PERSISTENT),
    "set_epoch, persistent": case(StreamDrawsForEpoch, cuts=FEW, **PERSISTENT),
    "worker seeds": case(StreamShowsWorker, cuts=FEW, seed=4, **WORKERS),
    "worker seeds, persistent": case(StreamShowsWorker, cuts=FEW, **PERSISTENT),
    "no rng, workers": case(MarkedStream, cuts=(), rng=None, **WORKERS),
    "split": case(MarkedStream, 19, collate_fn=collate_marked, **WHOLE),
    "split, exact": case(MarkedContinues, 19, tail="exact", **WHOLE),
    "split, sample noise": case(MarkedContinues, 19, FEW, rng="sample", **WHOLE),
    "split, workers": case(MarkedContinues, 27, FEW, **WHOLE, **WORKERS),
    "split, other ranks": case(
        MarkedContinues, 19, **WHOLE, then={"topology": Topology(2, 3), "batch_size": 2}
    ),
    "own rows, exact": case(MarkedStream, shard=False, tail="exact", **SECOND),
}


def sampled(kind, size=14, cuts=Case._field_defaults["cuts"], **arguments):
    return case(Marked, 28, cuts, sampler=partial(kind, size), **arguments)


def batched(make, **arguments):
    return case(Marked, 28, batch_size=1, batch_sampler=partial(make), **arguments)


def drawing(kind, *arguments, **keywords):
    return lambda size: kind(range(1, size + 1), *arguments, generator=generator(), **keywords)


ALONE = {"topology": None, "batch_size": 4}
OWN = {"shard": False, **SECOND}
SAMPLERS = {
    "global generators": sampled(Shuffles, **SECOND),
    "global generators, other layout": sampled(Shuffles, 14, FEW, **SECOND, then=ALONE),
    "set_epoch, workers": sampled(ByEpoch, 14, FEW, **WORKERS),
    "no length": sampled(lambda _: Unsized(), **SECOND),
    "list": sampled(lambda size: list(range(size, 0, -1)), 14, FEW, **SECOND),
    "array": sampled(lambda size: np.arange(size)[::-1], 14, FEW),
    "torch's random": sampled(lambda size: data.RandomSampler(range(size)), **SECOND),
    "torch's random, generator": sampled(drawing(data.RandomSampler), 14, ("0:last", "1:2")),
    "torch's subset, generator": sampled(
        drawing(data.SubsetRandomSampler), 14, ("0:end",), **SECOND
    ),
    "torch's weighted, generator": sampled(drawing(data.WeightedRandomSampler, 11), 14, ("0:1",)),
    "loader's generator": case(Marked, shuffle=True, generator=partial(generator)),
    "stateful": sampled(Stateful),
    "stateful, workers": sampled(Stateful, 14, FEW, **WORKERS),
    "stateful, other layout": sampled(Stateful, **SECOND, then=ALONE),
    "distributed": sampled(lambda size: data.DistributedSampler(range(size), 2, 1, seed=2), 15),
    "distributed, other layout": sampled(
        lambda size: data.DistributedSampler(range(size), 2, 1),
        then={"sampler": partial(data.DistributedSampler, range(14), 3, 0)},
    ),
    # The noise of samplers that split the data themselves was wrongly alike on all ranks.
    "own part": case(Rows, 28, sampler=partial(OwnPart, 28), **OWN),
    "own part, stateful": case(Rows, 28, sampler=partial(StatefulPart, 14), **OWN),
    "distributed subclass": case(Rows, 28, sampler=partial(Reversed, range(28), 2, 1), **SECOND),
    "batches": batched(lambda: Ragged(18)),
    "batches, second rank": batched(lambda: Ragged(18), **SECOND),
    "batches, list": batched(lambda: [[1, 2], [3], [4, 5, 6], [7], [8, 9]], cuts=FEW, **SECOND),
    "batches, stateful": batched(lambda: StatefulBatches(7), **SECOND),
    "torch's batches": batched(lambda: data.BatchSampler(Shuffles(14), 3, True), **SECOND),
    "torch's batches, distributed": batched(
        lambda: data.BatchSampler(data.DistributedSampler(range(15), 2, 1), 3, False)
    ),
}


def from_torchdata(make_sampler=None, then=None, facts=None, **arguments):
    """A run that takes over torchdata's first epoch after one batch."""

    def settings():
        return {**arguments, "sampler": make_sampler and make_sampler()}

    def make(**asks):
        return DataLoader(Marked(14), 3, **settings(), **asks)

    def begin(loader):
        from torchdata.stateful_dataloader import StatefulDataLoader

        old = StatefulDataLoader(Marked(14), 3, **settings())
        next(iter(old))
        loader.load_state_dict(old.state_dict(), epoch=0, **facts or {})

    remake = then and (lambda: DataLoader(Marked(14), **settings() | then))
    return Case(make, ("0:1", "0:end"), remake, begin)


TORCHDATA = {
    "sequential": from_torchdata(),
    "shuffle": from_torchdata(shuffle=True)._replace(cuts=("0:1",)),
    "shuffle, other layout": from_torchdata(shuffle=True, then={"batch_size": 2, **SECOND}),
    "distributed": from_torchdata(
        lambda: data.DistributedSampler(range(14), 2, 1), facts={"world_size": 2}
    ),
    "stateful sampler": from_torchdata(lambda: Stateful(14)),
}


def mixture(sources, **asks):
    dataset = data.ConcatDataset([range(source, source + 3) for source in range(sources)])
    sampler = MixtureSampler(dataset, range(1, sources + 1), 12)
    return DataLoader(dataset, 3, sampler=sampler, **asks)


def reweight(loader):
    """Change the weights twice in the first epoch, and go back to its start."""
    sources = len(loader.sampler.weights)
    for position in (4, 9):
        loader.seek(0, position)
        loader.sampler.set_weights([n * position % 7 + 0.5 for n in range(sources)])
    next(iter(loader))
    loader.seek(0)


MIXTURES = {
    "4 sources": Case(partial(mixture, 4), FEW, begin=reweight),
    "70 sources": Case(partial(mixture, 70), ("0:2",), begin=reweight),
}

ONE_PROCESS = {
    "mixtures": MIXTURES,
    "noise": NOISE,
    "stateful": STATEFUL,
    "streams": STREAMS,
    "samplers": SAMPLERS,
    "torchdata": TORCHDATA,
}


def own_rows(kind):
    """Rank 0 has 8 rows and rank 1 has 16."""
    return lambda _: kind(8 + 8 * dist.get_rank(), 50 * dist.get_rank())


TWO_RANKS = {
    "replay": case(own_rows(MarkedStream), cuts=("0:1", "0:4", "0:last", "0:end"), shard=False),
    "state": case(own_rows(MarkedContinues), cuts=("0:2", "0:last", "1:4"), shard=False),
    "drop_last": case(own_rows(MarkedContinues), shard=False, drop_last=True),
    "workers": case(own_rows(MarkedContinues), cuts=("1:3",), shard=False, **WORKERS),
    "split": case(MarkedContinues, 19, FEW, shard=True),
    "stateful dataset": case(CountsReads, cuts=FEW, **SHUFFLED)._replace(asks={"shard": True}),
}


def hugging_face(chain=lambda stream: stream, shards=4):
    def make(size):
        import datasets

        table = datasets.Dataset.from_dict({"id": list(range(size))})
        return chain(table.to_iterable_dataset(num_shards=shards))

    return make


def shuffled_stream(stream):
    return stream.shuffle(seed=1, buffer_size=4)


def mapped_stream(stream):
    return stream.filter(lambda row: row["id"] % 5).map(lambda row: {"id": marked(row["id"])})


EXACT = {"tail": "exact", **SECOND}
HUGGING_FACE = {
    "plain": case(hugging_face()),
    "map and filter": case(hugging_face(mapped_stream), cuts=FEW),
    "shuffle": case(hugging_face(shuffled_stream), cuts=FEW),
    "workers": case(hugging_face(mapped_stream), cuts=FEW, **WORKERS),
    "split by shard": case(hugging_face(), 24, FEW, **EXACT),
    "split by row": case(hugging_face(shards=3), 24, FEW, **EXACT),
}
