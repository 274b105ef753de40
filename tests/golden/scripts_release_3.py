"""Scripts whose states have what release 0.3 added. Change none."""

from functools import partial

import torch.distributed as dist
from torch.utils import data

from seekloader import (
    BalancedPackSampler,
    DataLoader,
    MixtureSampler,
    PackedDataset,
    ShardedStream,
    TokenBudgetBatchSampler,
    Topology,
    WeightedRandomSampler,
)
from tests.golden import cases
from tests.golden.cases import Marked, MarkedContinues, MarkedStream
from tests.golden.scripts import (
    ALONE,
    ANY,
    BY_ROWS,
    EVERY,
    GATHERED,
    JOINED,
    OWN,
    Named,
    Script,
    after,
    hugging_face,
    lines,
    loader_of,
    own,
    reweighted,
    some_steps,
    unsplit,
)
from tests.support.shards import Rows, count_up, stream_of

split = partial(loader_of, shard=True)
SHUFFLED = split(partial(Marked, 21), shuffle=True)


def resizing(loader):
    next(batches := iter(loader))
    loader.batch_size = 3
    next(batches)


def ramping(loader):
    """More changes than a state has plain records for."""
    for step, _ in zip(range(80), loader, strict=False):
        loader.batch_size = 1 + step % 3


def looking_back(loader):
    return [str(loader.indices_at(step)) for step in (0, 7, 79)] + some_steps(loader)


def regrouping(loader):
    loader.topology = Topology(1, 3)
    next(batches := iter(loader)), next(batches)
    loader.topology = Topology(0, 1)
    next(batches)


LIVE = {
    "batch size": Script(SHUFFLED, resizing, EVERY, holds="batch_sizes"),
    "ramp": Script(
        loader_of(partial(Marked, 300), shuffle=True),
        ramping,
        go_on=looking_back,
        holds="earlier",
        **ALONE,
    ),
    "topology": Script(split(partial(Marked, 21), shuffle=True, seed=0), regrouping, **ALONE),
    "custom sampler, batch size": Script(
        split(partial(Marked, 21), sampler=partial(cases.Shuffles, 21)), resizing, ANY
    ),
    "dealt stream, batch size": Script(
        split(partial(MarkedContinues, 21)), resizing, ANY, holds="cursor"
    ),
    "replayed stream, batch size": Script(
        split(partial(MarkedStream, 21)), resizing, holds="cursor"
    ),
    "own streams, batch size": unsplit(own(MarkedContinues, 12), resizing, GATHERED),
    "stream in workers, batch size": Script(
        loader_of(partial(MarkedContinues, 21), num_workers=2), resizing, holds="changes", **ALONE
    ),
    "dealt stream, topology": Script(split(partial(MarkedStream, 21), seed=0), regrouping, **ALONE),
}


def by_hand(size=100, batch_size=4, **arguments):
    return split(partial(Marked, size), batch_size, auto_commit=False, **arguments)


def mixture():
    dataset = data.ConcatDataset([Named(60), Named(40, 60)])
    sampler = MixtureSampler(dataset, [2, 1])
    return DataLoader(dataset, 4, sampler=sampler, shard=True, auto_commit=False)


def out_of_order(then=None):
    """Seven steps are open before one that is committed."""

    def begin(loader):
        batches = iter(loader)
        for _ in range(8):
            next(batches)
        loader.commit(7)
        if then is not None:
            then(loader)

    return begin


def single_rows(loader, steps=8):
    for step, _ in zip(range(steps), loader, strict=False):
        loader.commit(loader.last_batch.step, [(step + dist.get_rank()) % 3])


def taking_over(then):
    def begin(loader):
        single_rows(loader)
        loader.load_state_dict(loader.gather_state())
        then(loader)

    return begin


def moving_on(loader):
    """The first rank commits nothing, and so saves no share."""
    for step, _ in zip(range(3), loader, strict=False):
        if dist.get_rank():
            loader.commit(loader.last_batch.step, [step])
    loader.skip(3)


def long_after(loader):
    """Its backlog is too large to be saved for ever."""
    loader.batch_size = 300
    out_of_order()(loader)
    loader.load_state_dict(loader.state_dict())
    for _ in zip(range(75), loader, strict=False):
        loader.commit()
    loader.batch_size = 2


OPEN = by_hand(shuffle=True)
WEIGHTED = partial(WeightedRandomSampler, range(1, 101))
REST = (*OWN, "first on 3", "list on 3")
COMMITS = {
    "own rows": Script(by_hand(20, 2, shuffle=True), BY_ROWS, JOINED, holds="listing"),
    "positions": Script(OPEN, out_of_order(), EVERY, some_steps, holds="layout"),
    "positions, excluded": Script(
        OPEN, out_of_order(lambda loader: loader.exclude(range(0, 100, 6))), REST, holds="excluded"
    ),
    "positions, new weights": Script(
        mixture, out_of_order(lambda loader: loader.sampler.set_weights([1, 5])), ANY
    ),
    "positions of batches": Script(
        by_hand(100, 1, batch_sampler=partial(TokenBudgetBatchSampler, [5, 6, 7, 8] * 25, 28)),
        out_of_order(),
        ANY,
        some_steps,
    ),
    "bitmaps": Script(OPEN, taking_over(lambda loader: lines(loader, 2)), ANY, holds="bitmaps"),
    "shares": Script(
        by_hand(sampler=partial(WEIGHTED, 100)),
        taking_over(partial(single_rows, steps=2)),
        JOINED,
        some_steps,
        holds="unsaved",
    ),
    "a share and the whole": Script(
        by_hand(sampler=partial(WEIGHTED, 100)), taking_over(moving_on), JOINED, some_steps
    ),
    "shares, custom sampler": Script(
        by_hand(sampler=partial(cases.Shuffles, 100)),
        taking_over(partial(single_rows, steps=2)),
        JOINED,
        some_steps,
        holds="unsaved",
    ),
    "an old backlog": Script(
        by_hand(sampler=partial(WEIGHTED, 10**5), rng=None),
        long_after,
        ANY,
        some_steps,
        2,
        "unsaved",
    ),
}

SIZES = [17, 0, 30, 9, 52, 14, 1, 25, 12, 19, 8, 5]
MANY = [1 + 7 * shard % 11 for shard in range(40)]


def sharded(*stream, batch_size=6, loader=(), **options):
    return loader_of(partial(stream_of, *stream, **options), batch_size, **dict(loader))


def as_list(shard):
    return list(count_up(shard))


def mixed(lanes=None):
    small = stream_of([40, 40], first=50, lanes=lanes)
    return ShardedStream.mix([stream_of([30] * 40, lanes=lanes), small], [3, 1])


def token_ids(packs):
    return [int(pack["input_ids"][0]) for pack in packs]


def balanced():
    packs = PackedDataset([[n] * (1 + 7 * n % 16) for n in range(1, 90)], 16)
    sampler = BalancedPackSampler(packs, group=12, ranks=2)
    return DataLoader(packs, 3, sampler=sampler, collate_fn=token_ids, shard=True)


PRETRAINING = {
    "default lanes": Script(sharded(SIZES), after(4), EVERY, holds="parts"),
    "divided window": Script(sharded(SIZES, window=40), after(4), EVERY, holds="lane_window"),
    "shared shard": Script(sharded([90], lanes=4, window=8), after(3), EVERY),
    "sequences": Script(sharded(SIZES, Rows), after(4), EVERY),
    "lists, workers": Script(sharded(SIZES, as_list, loader={"num_workers": 2}), after(4), REST),
    "endless": Script(sharded([20] * 3, endless=True), after(9), EVERY, some_steps),
    "mixture": Script(loader_of(partial(mixed), 6), after(20), EVERY, some_steps, holds="evened"),
    "mixture, many lanes, new weights": Script(
        loader_of(partial(mixed, 36), 6),
        reweighted(lambda loader: loader.dataset),
        EVERY,
        some_steps,
        holds="evened",
    ),
    "many lanes": Script(sharded(MANY, lanes=40), after(2), EVERY, holds="wide"),
    "many lanes, in the tail": Script(sharded(MANY, lanes=40), after(14), EVERY, holds="legs"),
    "many lanes, exact": Script(
        sharded(MANY, lanes=40, loader={"tail": "exact"}), after(14), JOINED, holds="apart"
    ),
    "balanced packs": Script(balanced, after(3), ANY),
}


def interleaved(stop, **options):
    def chain(stream):
        from datasets import interleave_datasets

        other = stream.map(lambda row: {"id": row["id"] + 100})
        both = interleave_datasets([stream, other], [0.7, 0.3], 0, stopping_strategy=stop)
        return ShardedStream(both.shuffle(seed=1), **options)

    return hugging_face(chain, shards=6)


PIPELINES = {
    "by lanes": Script(hugging_face(cases.shuffled_stream, shard=True), after(3), EVERY),
    "first_exhausted": Script(interleaved("first_exhausted"), after(3), EVERY, holds="groups"),
    "all_exhausted": Script(interleaved("all_exhausted"), after(12), EVERY, holds="groups"),
    "many lanes": Script(interleaved("all_exhausted", lanes=18), after(12), EVERY, holds="wide"),
    "endless": Script(interleaved("first_exhausted", endless=True), after(9), EVERY, some_steps),
}

SCRIPTS = {
    "release_3_live": LIVE,
    "release_3_commits": COMMITS,
    "release_3_pretraining": PRETRAINING,
    "release_3_hugging_face": PIPELINES,
}
