"""Commits, growth, exclusion, new batch sizes and ranks, and all other moves, against lists."""

import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import pytest
from torch.utils.data import Sampler

import seekloader
from seekloader import DataLoader, Topology
from seekloader.orders.edits import Growth
from seekloader.orders.mixture import MixtureOrder, as_shares
from seekloader.state.history import Place
from tests.samplers.natives import sources_of
from tests.support.backlogs import as_if_large
from tests.support.data import Rows, interleave, through_json, trained


class Shuffler(Sampler):
    """A custom sampler."""

    def __init__(self, size):
        self.size, self.epoch = size, 0

    def __len__(self):
        return self.size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(self.size), self.size))


SAMPLERS = {
    "sequential": lambda sizes: seekloader.SequentialSampler(range(sum(sizes))),
    "shuffled": lambda sizes: seekloader.RandomSampler(range(sum(sizes)), seed=0),
    "blocks": lambda sizes: seekloader.BlockShuffleSampler(range(sum(sizes)), 3, 2, seed=0),
    "mixture": lambda sizes: seekloader.MixtureSampler(sources_of(*sizes), [1] * len(sizes)),
    "custom": lambda sizes: Shuffler(sum(sizes)),
}


@dataclass
class Handed:
    cursor: tuple
    """The epoch, position and backlog before it."""
    rows: list
    jumped: bool
    done: set = field(default_factory=set)


class Model:
    """An epoch is a list, and the cursor is an index into it."""

    def __init__(self, kind, sizes):
        self.kind, self.sizes = kind, sizes
        self.epoch, self.position, self.backlog, self.step = 0, 0, [], 0
        self.excluded, self.grown = set(), {}
        self.handed, self.past, self.landed = {}, {}, (0, 0, [])
        self.mixture = MixtureOrder(sizes, sum(sizes), as_shares([1] * len(sizes)))

    @property
    def cursor(self):
        return self.epoch, self.position, self.backlog

    def rows(self, epoch):
        if self.kind == "mixture":
            positions = np.arange(self.mixture.length_of(epoch))
            return self.mixture.indices(0, epoch, positions).tolist()
        if epoch in self.grown:
            return self.grown[epoch]
        sampler = SAMPLERS[self.kind](self.sizes)
        sampler.set_epoch(epoch)
        return list(sampler)

    def left(self):
        """Each row that is left in the epoch, with the position after it."""
        rows = list(enumerate(self.rows(self.epoch), 1))[self.position :]
        kept = [(row, position) for position, row in rows if row not in self.excluded]
        return [(row, self.position) for row in self.backlog] + kept

    def steps_in(self, rows, batch, ranks, drop_last):
        return rows // (batch * ranks) if drop_last else -(-rows // (batch * ranks))

    def take(self, batch, ranks, drop_last):
        before, left = self.cursor, self.left()
        rows = [row for row, _ in left[: batch * ranks]]
        self.handed[self.step] = Handed(before, rows, before != self.landed)
        self.past[self.step] = rows
        self.position, self.backlog = left[len(rows) - 1][1], self.backlog[len(rows) :]
        self.step += 1
        if last := self.steps_in(len(left), batch, ranks, drop_last) == 1:
            self.epoch, self.position = self.epoch + 1, 0
        self.landed = self.cursor
        return rows, last

    def skip(self, samples):
        while samples and samples >= len(left := self.left()):
            self.epoch, self.position, self.backlog = self.epoch + 1, 0, []
            samples -= len(left)
        if samples:
            self.position, self.backlog = left[samples - 1][1], self.backlog[samples:]

    def exclude(self, rows):
        self.excluded |= set(rows)
        self.backlog = [row for row in self.backlog if row not in self.excluded]

    def resume(self):
        """Steps that are wholly open, with no jump after them, are simply taken back."""
        steps, jumped = dict(self.handed), self.cursor != self.landed
        while steps and not steps[max(steps)].done:
            self.step = max(steps)
            del self.past[self.step]
            taken = steps.pop(self.step)
            if not jumped:
                self.epoch, self.position, self.backlog = self.handed.pop(self.step).cursor
                jumped = taken.jumped
        still_open = [
            row
            for step in self.handed.values()
            for place, row in enumerate(step.rows)
            if place not in step.done and row not in self.excluded
        ]
        self.backlog = still_open + [row for row in self.backlog if row not in self.excluded]
        if still_open and self.epoch and not self.position:
            self.epoch -= 1
            self.position = len(self.rows(self.epoch))
        self.handed, self.landed = {}, self.cursor


class Machine:
    def __init__(self, kind, seed):
        self.kind, self.chance = kind, random.Random(seed)
        count = 2 if kind == "mixture" else 1
        self.model = Model(kind, [self.chance.randint(14, 30) for _ in range(count)])
        self.build()

    def build(self):
        chance = self.chance
        # A custom sampler's epoch is left where its last step ends, which lists cannot foresee.
        drop_last = chance.random() < 0.3 and self.kind != "custom"
        self.layout = _, ranks, _ = chance.randint(1, 3), chance.randint(1, 3), drop_last
        self.built_with, self.named = self.layout[0], set()
        self.loaders = [self.loader_of(rank) for rank in range(ranks)]
        self.passes, self.open = None, [{} for _ in range(ranks)]
        # A custom sampler's ranks commit alike here. See test_commits.py for the other way.
        self.style = chance.choice(["in order", "steps", "rows"][: 2 + (self.kind != "custom")])

    def loader_of(self, rank):
        (_, ranks, drop_last), sizes = self.layout, self.model.sizes
        return DataLoader(
            Rows(sum(sizes)),
            self.built_with,
            sampler=SAMPLERS[self.kind](sizes),
            collate_fn=list,
            drop_last=drop_last,
            topology=Topology(rank, ranks),
            rng=None,
            seed=0,
            split="stride",
            auto_commit=False,
        )

    def everywhere(self, method, *arguments):
        for loader in self.loaders:
            getattr(loader, method)(*arguments)

    def steps_left(self):
        return self.model.steps_in(len(self.model.left()), *self.layout)

    def take(self):
        model = self.model
        if not self.steps_left():
            model.epoch, model.position = model.epoch + 1, 0
        if self.passes is not None and model.epoch > self.running:
            self.end_pass()
        assert {loader.remaining for loader in self.loaders} == {self.steps_left()}
        whole = [row for row in model.rows(model.epoch) if row not in model.excluded]
        assert len(self.loaders[0]) == model.steps_in(len(whole), *self.layout)
        foreseen = self.loaders[-1].indices_at(model.step)
        self.passes = self.passes or [iter(loader) for loader in self.loaders]
        batches, number, self.running = [next(one) for one in self.passes], model.step, model.epoch
        trained(*self.loaders)
        real = []
        for loader, batch, still_open in zip(self.loaders, batches, self.open, strict=True):
            assert loader.last_batch[:2] == (model.epoch, number)
            assert not model.excluded & set(batch)
            real.append(batch[: len(batch) - loader.last_batch.padding])
            still_open[number] = list(range(len(batch)))
        rows, last = model.take(*self.layout)
        if last:
            self.end_pass()
        assert interleave(real) == rows
        assert foreseen == rows
        assert len(set(map(len, batches))) == 1

    def end_pass(self):
        assert [next(one, None) for one in self.passes] == [None] * len(self.passes)
        self.passes = None

    def settle(self):
        self.take()
        self.take()

    def commit(self):
        chance, ranks = self.chance, len(self.loaders)
        if self.style == "rows":
            rank = chance.randrange(ranks)
            if steps := list(self.open[rank]):
                places = self.open[rank][step := chance.choice(steps)]
                self._commit(rank, step, chance.sample(places, chance.randint(1, len(places))))
        elif steps := list(self.open[0]):
            step = steps[0] if self.style == "in order" else chance.choice(steps)
            for rank in range(ranks):
                self._commit(rank, step, None)

    def _commit(self, rank, step, places):
        self.loaders[rank].commit(None if self.style == "in order" else step, places)
        left = self.open[rank].pop(step)
        self.model.handed[step].done |= {n * len(self.loaders) + rank for n in places or left}
        if left := [place for place in left if places and place not in places]:
            self.open[rank][step] = left

    def look_up(self):
        for step in self.chance.sample(sorted(self.model.past), min(len(self.model.past), 3)):
            assert self.chance.choice(self.loaders).indices_at(step) == self.model.past[step]

    def skip(self):
        samples = self.chance.choice([1, 2, 5, 40])
        if self.kind == "custom" and samples >= len(self.model.left()):
            return
        self.everywhere("skip", samples)
        self.model.skip(samples)

    def seek(self):
        model = self.model
        epoch = model.epoch + (1 if self.kind == "mixture" else self.chance.randint(-1, 1))
        position = self.chance.randrange(1, 10)
        if epoch >= 0 and (epoch, position) != model.cursor[:2]:
            self.everywhere("seek", epoch, position)
            model.epoch, model.position, model.backlog = epoch, position, []

    def set_epoch(self):
        model = self.model
        if self.kind == "custom":
            return
        self.passes = None
        if self.kind == "mixture" and 0 < model.position < len(model.rows(model.epoch)):
            model.mixture = model.mixture.left(model.epoch, model.position)
        model.epoch, model.position = model.epoch + self.chance.randint(1, 2), 0
        self.everywhere("set_epoch", model.epoch)
        self.named = set(self.loaders)

    def resize(self):
        _, ranks, drop_last = self.layout
        self.layout = self.chance.randint(1, 3), ranks, drop_last
        for loader in self.loaders:
            loader.batch_size = self.layout[0]

    def regroup(self):
        """Some ranks go on in their running passes, and others join from the first one's state."""
        batch, before, drop_last = self.layout
        if self.style == "rows":
            return
        ranks = self.chance.randint(1, 3)
        alive = self.chance.sample(range(before), self.chance.randint(1, min(before, ranks)))
        self.loaders, self.layout = [self.loaders[n] for n in alive], (batch, ranks, drop_last)
        self.passes = self.passes and [self.passes[n] for n in alive]
        self.open = [{} for _ in range(ranks)]
        reached, step = self.running if self.passes else self.model.epoch, self.model.step
        self.model.resume()
        goes_back = self.model.epoch < reached and self.model.step < step
        for rank, loader in enumerate(self.loaders):
            if goes_back and (self.passes or loader in self.named):
                with pytest.raises(RuntimeError, match="still open"):
                    loader.topology = Topology(rank, ranks)
                loader.load_state_dict(loader.state_dict())  # It is no longer in the named epoch.
                self.named.discard(loader)
            loader.topology = Topology(rank, ranks)
        state = through_json(self.loaders[0].state_dict())
        if self.passes and self.model.epoch + (not self.steps_left()) > self.running:
            self.end_pass()
        for rank in range(len(alive), ranks):
            self.loaders.append(loader := self.loader_of(rank))
            loader.load_state_dict(state)
            self.passes = self.passes and [*self.passes, iter(loader)]
        self.settle()

    def set_weights(self):
        if self.kind == "mixture":
            weights = [self.chance.randint(1, 4) for _ in self.model.sizes]
            for loader in self.loaders:
                loader.sampler.set_weights(weights)
            self.reweigh(weights)

    def reweigh(self, weights):
        model = self.model
        at_end = model.position == len(model.rows(model.epoch))  # but for open rows
        turn = model.mixture.turn_at(model.epoch + at_end, 0 if at_end else model.position)
        model.mixture, _ = model.mixture.changed(0, turn, 0, as_shares(weights))

    def exclude(self):
        if self.kind != "custom" and len(self.model.excluded) < 4:
            near = [row for row, _ in self.model.left()[:4]] + self.model.past.get(
                max(self.model.step - 1, 0), []
            )
            rows = [self.chance.choice(near or [0])]
            self.everywhere("exclude", rows)
            self.model.exclude(rows)

    def resume(self, appended=False):
        states = [through_json(loader.state_dict()) for loader in self.loaders]
        if self.style != "rows":
            assert all(state == states[0] for state in states)
        self.model.resume()
        unread = self.grow() if appended else None
        state = states if self.style == "rows" else states[0]
        self.build()
        for loader in self.loaders:
            loader.load_state_dict(state, appended=appended)
            loader.batch_size = self.layout[0]  # If built alike, it has taken the saved size.
        if unread is not None:
            self.learn_grown_epoch(unread)
        self.look_up()
        if self.chance.random() < 0.2:
            return self.resume()
        return self.settle()

    def append(self):
        if self.kind != "custom":
            self.resume(appended=True)

    def grow(self):
        model, old = self.model, self.model.sizes
        sizes = [size + self.chance.randint(0, 5) for size in old]
        if self.kind != "mixture":
            rows, model.sizes = model.rows(model.epoch), [sizes[0] + 1]
            # Growth within one epoch adds up. Any other epoch is made anew, of all the rows.
            model.grown = {model.epoch: rows + list(range(old[0], sizes[0] + 1))}
            if not model.position:
                model.grown = {}
            return model.grown.get(model.epoch)
        model.sizes = sizes + [6] * (len(old) < 4 and self.chance.random() < 0.5)
        starts = zip(accumulate([0, *old]), accumulate([0, *sizes]), old, strict=False)
        now = {then + row: start + row for then, start, size in starts for row in range(size)}
        model.excluded = {now[row] for row in model.excluded}
        model.backlog = [now[row] for row in model.backlog]
        model.landed = model.cursor
        model.past = {step: [now[row] for row in rows] for step, rows in model.past.items()}
        model.mixture = model.mixture.grown(
            0, model.epoch, model.position, model.sizes, sum(model.sizes)
        )
        if len(model.sizes) > len(old):
            self.reweigh([1] * len(model.sizes))
        return None

    def learn_grown_epoch(self, rows):
        """How the rest is shuffled cannot be foreseen, only which rows it has."""
        model = self.model
        traversal = self.loaders[0].sampler._traversal
        growths = [one for one in traversal.ledger.progress.cursor.edits if isinstance(one, Growth)]
        epoch = traversal.queue(Place(model.epoch, edits=tuple(growths))).epoch
        order = epoch.take(range(epoch.length))
        assert order[: model.position] == rows[: model.position]
        assert Counter(order) == Counter(rows)
        assert self.kind != "sequential" or order == rows
        model.grown = {model.epoch: order}

    def run(self, moves):
        weights = {
            self.take: 10,
            self.commit: 12,
            self.look_up: 2,
            self.resume: 2,
            self.append: 1,
            **dict.fromkeys([self.skip, self.seek, self.set_epoch], 0.7),
            **dict.fromkeys([self.set_weights, self.exclude, self.resize, self.regroup], 1),
        }
        self.settle()
        for move in self.chance.choices(list(weights), list(weights.values()), k=moves):
            move()


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_random_run_matches_the_lists(kind):
    for seed in range(6 if kind == "mixture" else 12):
        print("seed", seed)
        Machine(kind, seed).run(70)


@pytest.mark.parametrize("bulky", [False, True])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_so_does_one_that_saves_positions_and_shares(kind, bulky, monkeypatch):
    as_if_large(monkeypatch, bulky)
    for seed in (213, 225, 227) if kind == "mixture" else (218, 219, 220, 221, 223, 246):
        print("seed", seed)
        Machine(kind, seed).run(70)
