"""Whole scripts as users of release 0.1 wrote them, and what that release gave after a save.

Only the release runs a script up to its save. This code gets the states, and the script unchanged:
it names no `shard` or `seed` that the release did not need. Add scripts, and change none.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch.distributed as dist
from torch.utils import data

from seekloader import DataLoader, MixtureSampler, RandomSampler, ShardedStream
from tests.golden import cases
from tests.golden.cases import Marked, MarkedContinues, MarkedStream
from tests.golden.runs import marked, quietly
from tests.support import streams
from tests.support.data import Rows, through_json
from tests.support.ranks import run_apart, run_ranks
from tests.support.shards import stream_of

EPOCHS = 2
OWN, ANY = ("own on 2",), ("own on 2", "first on 3")
JOINED = ("list on 2", "list on 3", "gathered on 2")


def lines(loader, steps=None):
    found = []
    for batch in islice(loader, steps):
        last = loader.last_batch
        found.append(f"{last.epoch} {last.step} {last.padding} {streams.as_list(batch)}")
    return found


def to_the_end(loader):
    return [line for _ in range(loader.epoch, EPOCHS) for line in lines(loader)]


def after(steps, epochs=0):
    """Whole epochs, and then some steps."""

    def begin(loader):
        for _ in range(epochs):
            lines(loader)
        lines(loader, steps)

    return begin


class Script(NamedTuple):
    make: Callable
    """Builds this rank's loader."""
    begin: Callable = after(2)
    """Runs it up to the save."""
    resumes: tuple = OWN
    """Which state each rank loads, on how many ranks: its own, the first rank's, the list of all,
    or the gathered one."""
    go_on: Callable = to_the_end
    ranks: int = 2
    holds: str = ""
    """A name that the states must hold, as the reason for the script."""


def loader_of(dataset, batch_size=2, **arguments):
    return cases.loader_of(dataset, batch_size, **arguments)


class Named(Marked):
    """Has a table, and so a fingerprint."""

    def __init__(self, size, first=0):
        super().__init__(size)
        self.names = [f"{first + row}.jpg" for row in range(size)]


def mixture():
    dataset = data.ConcatDataset([Named(9), Named(6, 9)])
    return DataLoader(dataset, 2, sampler=MixtureSampler(dataset, [2, 1], 16))


def reweighted(weights):
    def begin(loader):
        batches = iter(loader)
        next(batches), next(batches)
        weights(loader).set_weights([1, 3])
        next(batches)

    return begin


def excluding(loader):
    lines(loader, 2)
    loader.exclude([1, 5, 6, 11])


TABLE = partial(Marked, 15)
SHUFFLED = loader_of(TABLE, shuffle=True)
SPLIT = {
    "plain order": Script(loader_of(TABLE), resumes=ANY),
    "plain order, between epochs": Script(loader_of(TABLE), after(0, 1), ANY),
    "before the first step": Script(SHUFFLED, after(0), ANY),
    "one step": Script(SHUFFLED, after(1)),
    "shuffle": Script(SHUFFLED, resumes=(*ANY, *JOINED)),
    "shuffle, between epochs": Script(SHUFFLED, after(0, 1), ANY),
    "shuffle, workers": Script(loader_of(TABLE, shuffle=True, num_workers=2), after(1, 1)),
    "shuffle, exact": Script(loader_of(TABLE, shuffle=True, tail="exact"), resumes=ANY),
    "fingerprint": Script(loader_of(partial(Named, 15), shuffle=True), resumes=ANY, holds="rows"),
    "exclusion": Script(SHUFFLED, excluding, ANY, holds="excluded"),
    "native sampler": Script(loader_of(TABLE, sampler=partial(RandomSampler, range(15)))),
    "mixture": Script(mixture, reweighted(lambda loader: loader.sampler), ANY, holds="rows"),
    "foreign sampler": Script(loader_of(TABLE, sampler=partial(cases.Shuffles, 15)), resumes=ANY),
    "torch's sampler": Script(loader_of(TABLE, sampler=partial(data.RandomSampler, range(15)))),
    "batch sampler": Script(
        loader_of(partial(Marked, 18), 1, batch_sampler=partial(cases.Ragged, 18))
    ),
    "distributed sampler": Script(
        loader_of(TABLE, sampler=partial(data.DistributedSampler, range(15))), resumes=ANY
    ),
    "stateful dataset": Script(
        loader_of(partial(cases.CountsReads, 15), shuffle=True), resumes=(*OWN, "gathered on 2")
    ),
    "stream": Script(loader_of(partial(MarkedContinues, 15), shard=True), resumes=OWN),
    "stream, exact": Script(
        loader_of(partial(MarkedStream, 15), shard=True, tail="exact"), resumes=(*OWN, "list on 2")
    ),
}


def own(kind, size):
    return partial(lambda: kind(size, 50 * dist.get_rank()))


def unsplit(dataset, *script, **arguments):
    return Script(loader_of(dataset, shard=False, **arguments), *script)


SMALL = partial(Marked, 7)
UNSPLIT = {
    "plain order": unsplit(SMALL),
    "shuffle": unsplit(SMALL, after(2), ANY, shuffle=True),
    "shuffle, between epochs": unsplit(SMALL, after(0, 1), shuffle=True),
    "shuffle, sample noise": unsplit(SMALL, shuffle=True, rng="sample"),
    "workers": unsplit(partial(cases.ShowsWorker, 7), shuffle=True, num_workers=2),
    "collate": unsplit(SMALL, collate_fn=cases.collate_marked),
    "foreign sampler": unsplit(SMALL, sampler=partial(cases.Shuffles, 7)),
    "own part": unsplit(partial(Marked, 14), sampler=partial(cases.OwnPart, 14)),
    "stateful dataset": unsplit(partial(cases.CountsReads, 7), shuffle=True),
    "replayed streams": unsplit(own(MarkedStream, 8), after(2), (*OWN, "gathered on 2")),
    "stateful streams": unsplit(own(MarkedContinues, 8), after(1, 1), (*OWN, "list on 2")),
}


def with_an_extra_pass(loader):
    loader.set_epoch(0)
    lines(loader), lines(loader)


def naming_epochs(loader):
    found = []
    for epoch in (1, 2):
        loader.set_epoch(epoch)
        found += lines(loader)
    return found


class ShowsEpoch(Rows):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        return row + 100 * self.epoch


def told_once(loader):
    loader.dataset.set_epoch(10)
    lines(loader, 2)


class StartsOver:
    """A sampler with no length, which goes on from its place only after a load."""

    given = loaded = 0

    def __iter__(self):
        self.given, self.loaded = self.loaded, 0
        for row in streams.shuffled(range(15), 1)[self.given :]:
            self.given += 1
            yield row

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = self.loaded = state["given"]


def leaving_a_pass(loader):
    lines(loader, 2), lines(loader, 1)


def committing(*commits):
    """Take three steps, and commit `(step, rows)` as this rank's entry says."""

    def begin(loader):
        lines(loader, 3)
        for step, rows in commits[dist.get_rank()]:
            loader.commit(step, rows)

    return begin


def long_rows(size):
    class Long(streams.Plain):
        def __iter__(self):
            return (f"{row:0300}" for row in self.rows())

    return Long(size)


def last_digits(rows):
    return [int(row) for row in rows]


ALONE = {"resumes": ("own on 1",), "ranks": 1}
OPEN = loader_of(partial(Marked, 20), shuffle=True, auto_commit=False)
BY_ROWS = committing([(0, [1]), (2, None)], [(0, None), (1, [0])])
LONG_ROWS = Script(loader_of(partial(long_rows, 8), collate_fn=last_digits), **ALONE)
LOOPS = {
    "named": Script(SHUFFLED, with_an_extra_pass, go_on=naming_epochs, holds="named", **ALONE),
    "named, ranks": Script(SHUFFLED, with_an_extra_pass, go_on=naming_epochs, holds="named"),
    "datasets": Script(
        loader_of(partial(ShowsEpoch, 8), shuffle=True), told_once, holds="datasets", **ALONE
    ),
    "left": Script(
        loader_of(TABLE, sampler=partial(StartsOver)), leaving_a_pass, holds="left", **ALONE
    ),
    "listing, rows": Script(OPEN, BY_ROWS, JOINED, holds="listing"),
    "listing, steps": Script(
        OPEN, committing([(1, None)], [(1, None)]), (*ANY, *JOINED), holds="listing"
    ),
    "listing, foreign sampler": Script(
        loader_of(partial(Marked, 20), sampler=partial(cases.Shuffles, 20), auto_commit=False),
        BY_ROWS,
        JOINED,
        holds="listing",
    ),
    "commits apart": Script(OPEN, committing([(0, None)], [(0, None), (1, None)]), JOINED),
    "long rows": LONG_ROWS,
}
FIRST_RELEASE = {"long rows": LONG_ROWS}
"""These are written by the release of format 1."""

SIZES = [5, 0, 7, 3, 6, 4]


def shards(sizes=SIZES, **options):
    return partial(stream_of, sizes, window=4, transform=marked, **options)


def mixed():
    return ShardedStream.mix([shards()(), shards([6, 3], first=10)()], [3, 1])


def some_steps(loader):
    return lines(loader, 6)


def unevenly(*steps):
    return lambda loader: lines(loader, steps[dist.get_rank()])


EVERY = (*ANY, *JOINED)
SHARDED = {
    "finite": Script(loader_of(shards()), resumes=EVERY),
    "drop_last, workers": Script(
        loader_of(shards(), drop_last=True, num_workers=2), after(2, 1), (*OWN, "list on 3")
    ),
    "endless": Script(loader_of(shards(endless=True)), after(9), EVERY, some_steps),
    "mixture": Script(
        loader_of(partial(mixed)), reweighted(lambda loader: loader.dataset), EVERY, some_steps
    ),
    "apart": Script(
        loader_of(shards(), tail="exact"), unevenly(1, 3), (*OWN, *JOINED), holds="apart"
    ),
    "lead": Script(
        loader_of(shards(lanes=1), tail="exact"), unevenly(None, 6), (*OWN, *JOINED), holds="lead"
    ),
}


def by_node(stream):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(stream, dist.get_rank(), dist.get_world_size())


def hugging_face(*chain, shards=4, **arguments):
    return loader_of(partial(cases.hugging_face(*chain, shards=shards), 24), **arguments)


GATHERED = (*OWN, "gathered on 2")
HUGGING_FACE = {
    "by shard": Script(hugging_face(), resumes=GATHERED),
    "by shard, between epochs": Script(hugging_face(), after(0, 1), (*OWN, "gathered on 3")),
    "by row": Script(hugging_face(shards=3), resumes=GATHERED),
    "shuffle": Script(hugging_face(cases.shuffled_stream)),
    "map and filter, workers": Script(hugging_face(cases.mapped_stream, num_workers=2)),
    "dealt": Script(hugging_face(split="stride")),
    "split by the script": Script(hugging_face(by_node)),
    "as shards": Script(hugging_face(lambda stream: ShardedStream(cases.mapped_stream(stream)))),
}

SCRIPTS = {
    "scripts_split": SPLIT,
    "scripts_unsplit": UNSPLIT,
    "scripts_loops": LOOPS,
    "scripts_sharded": SHARDED,
    "scripts_first_release": FIRST_RELEASE,
    "scripts_hugging_face": HUGGING_FACE,
}


def on_ranks(ranks, function):
    return run_ranks(ranks, function) if ranks > 1 else [run_apart(function, 0)]


def resume(script, golden, which, rank):
    states = golden["states"]
    state = {"list": states, "first": states[0], "gathered": golden.get("gathered")}.get(which)
    loader = script.make()
    loader.load_state_dict(states[rank] if which == "own" else state)
    return script.go_on(loader)


def found(table, goldens, ranks):
    """By script and resume, each rank's steps after the released states, on `ranks` ranks."""
    wanted = [
        (name, how) for name in table for how in table[name].resumes if how.endswith(f" {ranks}")
    ]

    def run(rank):
        rests = []
        for name, how in wanted:
            try:
                rests.append(quietly(resume, table[name], goldens[name], how.split()[0], rank))
            except Exception as error:
                error.add_note(f"In {name!r}, from {how}.")
                raise
        return rests

    by_rank = on_ranks(ranks, run) if wanted else []
    return {key: [rests[n] for rests in by_rank] for n, key in enumerate(wanted)}


def expected(goldens, ranks):
    return {
        (name, how): rest
        for name, golden in goldens.items()
        for how, rest in golden["rests"].items()
        if len(rest) == ranks
    }


def assert_released(table, goldens, ranks):
    got, wanted = found(table, goldens, ranks), expected(goldens, ranks)
    wrong = {key: (got.get(key), wanted[key]) for key in wanted if got.get(key) != wanted[key]}
    assert not wrong, "\n".join(f"{key}: {pair[0]} for {pair[1]}" for key, pair in wrong.items())


def record(script):
    def save():
        loader = script.make()
        script.begin(loader)
        gathers = any(how.startswith("gathered") for how in script.resumes)
        return through_json([loader.state_dict(), gathers and loader.gather_state()])

    states, gathered = zip(*on_ranks(script.ranks, lambda _: quietly(save)), strict=True)
    assert not script.holds or f'"{script.holds}"' in str(states), (script.holds, states)
    golden = {"states": list(states)} | ({"gathered": gathered[0]} if gathered[0] else {})
    rests = (found({"": script}, {"": golden}, ranks) for ranks in (1, 2, 3))
    return golden | {"rests": {how: rest for each in rests for (_, how), rest in each.items()}}
