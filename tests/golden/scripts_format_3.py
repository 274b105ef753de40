"""Scripts whose states the release of format 3, commit 012e6d6, has written. Change none.

They name no `window` or `lanes` unless that is their point: a run keeps the defaults it began with.
"""

from functools import partial

from torch.utils import data

from seekloader import (
    BlockShuffleSampler,
    DataLoader,
    MixtureSampler,
    ShardedStream,
    TokenBudgetBatchSampler,
)
from tests.golden import cases
from tests.golden.cases import Marked, MarkedContinues, MarkedStream
from tests.golden.runs import marked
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
    ShowsEpoch,
    after,
    committing,
    excluding,
    lines,
    loader_of,
    own,
    reweighted,
    some_steps,
    told_once,
    unevenly,
    unsplit,
)
from tests.support.shards import count_up, stream_of

TABLE = partial(Marked, 15)
split = partial(loader_of, shard=True)
SHUFFLED = split(TABLE, shuffle=True)


def mixture(**arguments):
    dataset = data.ConcatDataset([Named(9), Named(6, 9)])
    return DataLoader(dataset, 2, sampler=MixtureSampler(dataset, [2, 1], 16), **arguments)


def moving_often(loader):
    """More records than a run without edits keeps."""
    for step, _ in zip(range(70), loader, strict=False):
        loader.exclude([3 * step])


def in_a_second_pass(loader):
    for _ in loader.epochs(1):
        lines(loader)
        next(batches := iter(loader)), next(batches)
        loader.state_dict = partial(dict, loader.state_dict())  # It is saved after the loop.


def in_epochs(loader):
    return [line for _ in loader.epochs(2) for _ in "12" for line in lines(loader)]


def breaks_at_four(row):
    if row % 1000 == 4:
        raise OSError("unreadable")
    return row


class Breaks(Marked):
    def __getitem__(self, row):
        return marked(breaks_at_four(row))


TABLES = {
    "shuffle": Script(SHUFFLED, resumes=EVERY),
    "between epochs": Script(SHUFFLED, after(0, 1), ANY),
    "sample noise, exact": Script(split(TABLE, shuffle=True, rng="sample", tail="exact")),
    "unsplit, own seeds": unsplit(partial(Named, 7), after(2), GATHERED, shuffle=True),
    "exclusion": Script(SHUFFLED, excluding, ANY, holds="excluded"),
    "many exclusions": Script(
        loader_of(partial(Marked, 300), shuffle=True), moving_often, go_on=some_steps, **ALONE
    ),
    "blocks": Script(loader_of(TABLE, sampler=partial(BlockShuffleSampler, range(15), 4, 2))),
    "token budget": Script(
        loader_of(TABLE, 1, batch_sampler=partial(TokenBudgetBatchSampler, range(1, 16), 24)),
        resumes=ANY,
    ),
    "mixture": Script(mixture, reweighted(lambda loader: loader.sampler), ANY),
    "mixture, left early": Script(mixture, lambda loader: [lines(loader, 2) for _ in "12"], ANY),
    "replaced rows": Script(split(partial(Breaks, 15), max_errors=1), resumes=(*OWN, *JOINED)),
    "stateful dataset": Script(
        split(partial(cases.CountsReads, 15), shuffle=True, num_workers=2), resumes=GATHERED
    ),
    "dataset's epoch": Script(
        loader_of(partial(ShowsEpoch, 8), shuffle=True), told_once, holds="datasets", **ALONE
    ),
    "second pass": Script(
        loader_of(partial(Marked, 7), shuffle=True),
        in_a_second_pass,
        go_on=in_epochs,
        holds="passes",
        **ALONE,
    ),
}

SAMPLERS = {
    "global generators": Script(split(TABLE, sampler=partial(cases.Shuffles, 15)), resumes=ANY),
    "set_epoch": Script(split(TABLE, sampler=partial(cases.ByEpoch, 15)), after(1, 1), ANY),
    "stateful": Script(split(TABLE, sampler=partial(cases.Stateful, 15)), resumes=ANY),
    "torch's random": Script(split(TABLE, sampler=partial(data.RandomSampler, range(15)))),
    "batches": Script(split(partial(Marked, 18), 1, batch_sampler=partial(cases.Ragged, 18))),
    "distributed": Script(
        loader_of(TABLE, sampler=partial(data.DistributedSampler, range(15))), resumes=ANY
    ),
    "own part": unsplit(
        partial(Marked, 14), after(2), GATHERED, sampler=partial(cases.OwnPart, 14)
    ),
}

STREAMS = {
    "dealt": Script(split(partial(MarkedContinues, 15))),
    "dealt, replayed, exact": Script(
        split(partial(MarkedStream, 15), tail="exact"), resumes=(*OWN, "list on 2")
    ),
    "own rows": unsplit(own(MarkedContinues, 8), after(1, 1), (*GATHERED, "list on 2")),
    "own rows, replayed": unsplit(own(MarkedStream, 8), after(2), GATHERED),
    "workers": Script(loader_of(partial(MarkedContinues, 11), num_workers=2), after(3), **ALONE),
}

OPEN = split(partial(Marked, 20), shuffle=True, auto_commit=False)
IN_ORDER = committing([(0, None)], [(0, None)])
COMMITS = {
    "rows": Script(OPEN, BY_ROWS, JOINED, holds="listing"),
    "rows, one rank behind": Script(OPEN, committing([(2, [0])], []), JOINED, holds="listing"),
    "steps": Script(OPEN, committing([(1, None)], [(1, None)]), EVERY, holds="listing"),
    "apart": Script(OPEN, committing([(0, None)], [(0, None), (1, None)]), JOINED),
    "mixture": Script(partial(mixture, auto_commit=False), BY_ROWS, JOINED),
    "custom sampler": Script(
        split(partial(Marked, 20), sampler=partial(cases.Shuffles, 20), auto_commit=False),
        BY_ROWS,
        JOINED,
    ),
    "stream": Script(split(partial(MarkedContinues, 15), auto_commit=False), IN_ORDER, GATHERED),
    "shards": Script(
        loader_of(partial(stream_of, [5, 7, 3, 6]), auto_commit=False), IN_ORDER, (*OWN, *JOINED)
    ),
}


def as_list(shard):
    return list(count_up(shard))


def breaking(shard):
    return map(breaks_at_four, count_up(shard))


def shards(sizes, **options):
    return partial(stream_of, sizes, transform=marked, **options)


def mixed():
    """The last source has fewer shards than there are lanes."""
    sources = [stream_of([4] * 12), stream_of([6, 3], first=20), stream_of([9], first=30)]
    return ShardedStream.mix(sources, [3, 2, 1])


def reweighting_three(loader):
    lines(loader, 3)
    loader.dataset.set_weights([1, 1, 4])


def many_steps(loader):
    return lines(loader, 12)


MANY = [2, 1, 3] * 4
SHARDED = {
    "many shards": Script(loader_of(shards(MANY)), resumes=EVERY),
    "before the first step": Script(loader_of(shards(MANY)), after(0), ANY),
    "between epochs": Script(loader_of(shards(MANY)), after(0, 1), (*OWN, "gathered on 3")),
    "one process": Script(loader_of(shards(MANY), 4), **ALONE),
    "workers": Script(loader_of(shards(MANY), num_workers=2), resumes=(*OWN, "list on 3")),
    "one shard": Script(loader_of(shards([11])), resumes=EVERY),
    "uneven shards": Script(loader_of(shards([1, 13])), after(1), EVERY),
    "shards past the window": Script(loader_of(shards([2500] * 12)), after(3), EVERY, some_steps),
    "many lanes": Script(loader_of(shards([1500] * 32, lanes=32)), after(3), ANY, some_steps),
    "shards that are lists": Script(
        loader_of(shards([1500, 9, 1100], read=as_list)), after(3), EVERY, some_steps
    ),
    "unshuffled": Script(loader_of(shards(MANY, shuffle=False)), resumes=ANY),
    "endless": Script(loader_of(shards(MANY, endless=True)), after(5), EVERY, many_steps),
    "mixture": Script(loader_of(partial(mixed)), after(4), EVERY, many_steps),
    "mixture, new weights": Script(loader_of(partial(mixed)), reweighting_three, EVERY, many_steps),
    "drop_last": Script(loader_of(shards([5, 0, 7, 3, 6]), drop_last=True), resumes=ANY),
    "apart": Script(
        loader_of(shards(MANY), tail="exact"), unevenly(1, 3), (*OWN, *JOINED), holds="apart"
    ),
    "lead": Script(
        loader_of(shards([5, 7, 3, 6, 4], lanes=1), tail="exact"),
        unevenly(None, 6),
        (*OWN, *JOINED),
        holds="lead",
    ),
    "broken shard": Script(
        loader_of(shards([3, 9, 4, 3], read=breaking, window=2), max_errors=1),
        after(3),
        (*OWN, *JOINED),
    ),
}


def hugging_face(*chain, shards=4, wrap=lambda stream: stream, **arguments):
    build = cases.hugging_face(*chain, shards=shards)
    return split(partial(lambda: wrap(build(24))), **arguments)


def uneven(stream):
    return stream.filter(lambda row: row["id"] < 17)


HUGGING_FACE = {
    "uneven, padded": Script(hugging_face(uneven, shards=2, tail="pad"), resumes=GATHERED),
    "shuffle, padded": Script(hugging_face(cases.shuffled_stream, tail="pad")),
    "by shard": Script(hugging_face(), resumes=GATHERED),
    "by row": Script(hugging_face(shards=3), resumes=GATHERED),
    "shuffle": Script(hugging_face(cases.shuffled_stream)),
    "map and filter": Script(hugging_face(cases.mapped_stream, tail="pad")),
    "as shards": Script(hugging_face(cases.mapped_stream, wrap=ShardedStream), resumes=EVERY),
}

SCRIPTS = {
    "format_3_tables": TABLES,
    "format_3_samplers": SAMPLERS,
    "format_3_streams": STREAMS,
    "format_3_commits": COMMITS,
    "format_3_sharded": SHARDED,
    "format_3_hugging_face": HUGGING_FACE,
}
