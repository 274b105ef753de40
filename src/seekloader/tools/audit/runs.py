"""The jobs that run on the ranks: drive a loader as a training loop would, and record it.

Each rank is seeded with a seed of its own, the same in every run, so a seed that a loader draws is
the same too. A checkpoint holds the loader's state and the epoch's number, and nothing else.
"""

import pickle
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from seekloader.loader.control import tell_dataset
from seekloader.objects.sized import length_of
from seekloader.samplers.native import NativeSampler
from seekloader.tools.audit.facts import Facts, facts_of
from seekloader.tools.audit.launch import Named, Say
from seekloader.tools.audit.parts import Anatomy, dissect, is_ours, reread_settings, state_holder
from seekloader.tools.audit.row_ids import (
    Batch,
    Key,
    Naming,
    Row,
    attach,
    choose_naming,
    keys_of,
    name_of,
    name_row,
    of_all_ranks,
    read_sample,
    real_collate,
    real_dataset,
    seed_all,
)

Cut = Literal["mid-epoch", "on the last batch", "after the epoch"]

_UNSIZED_STEPS, _ENDLESS_STEPS = 10_000, 100
CUT_EPOCH = 1  # Not 0, where a loader that forgets its epoch is right by accident.
_SEED = 20_011
_GLANCE = 32
_ENOUGH_LAPS = 8
_BEAT = 0.2


@dataclass(frozen=True)
class Plan:
    factory: Callable[[], Any]
    key: Key | None
    max_steps: int | None
    set_epoch: bool


class Pass(NamedTuple):
    batches: list[Batch]
    whole: bool
    padding: int = 0
    """Samples that the loader marked as repeats. They are left out of `batches`."""


class Unbroken(NamedTuple):
    """One rank's run of two epochs."""

    rank: int
    facts: Facts
    epochs: list[Pass]
    unannounced: Pass | None
    """The start of a third pass, with no set_epoch before it."""
    cut_step: int
    states: dict[Cut, bytes]
    refusal: str | None
    """Why there are no states."""
    naming: Naming
    names: dict[Row, Row]


class Resumed(NamedTuple):
    rest: Pass | None
    following: Pass
    empty_first: bool
    names: dict[Row, Row]
    facts: Facts


class Reference(NamedTuple):
    """What the factory gives when it is alone."""

    facts: Facts
    epochs: list[Pass]
    subset: list[Row] | None
    names: dict[Row, Row]


class CheckedLoader:
    """A loader, fresh from the factory."""

    def __init__(self, plan: Plan, say: Say, one_worker: bool = False) -> None:
        self.plan, self.say = plan, say
        factory, key = plan.factory, plan.key
        _restart(plan, say)
        say("calling the factory")
        self.loader = factory()
        if not isinstance(self.loader, Iterable) or isinstance(self.loader, str | tuple | dict):
            raise TypeError(
                f"The factory must return one loader, but it returned {type(self.loader).__name__}."
            )
        say("looking at the loader")
        self.anatomy = dissect(self.loader)
        _draw_seed(self.anatomy)
        self.facts = facts_of(self.anatomy)
        if one_worker and self.facts.stream and self.facts.workers > 1:
            self.anatomy.base.num_workers = 1
            reread_settings(self.anatomy)
        self.holder = state_holder(self.anatomy)
        self.collate: Any = real_collate(getattr(self.anatomy.base, "collate_fn", None))
        self.read = attach(self.anatomy, key)
        self.dataset = real_dataset(self.anatomy.dataset)

    def announce(self, epoch: int) -> bool:
        """Call set_epoch as torch's documentation and the frameworks do. Say if there was one."""
        if not self.plan.set_epoch:
            return False
        anatomy = self.anatomy
        layers = [layer for layer in anatomy.layers if _listens(layer)]
        parts = layers[:1] or [p for p in (*anatomy.samplers, anatomy.dataset) if _listens(p)]
        for part in reversed(parts):
            part.set_epoch(epoch)
        return bool(parts)

    def take(
        self,
        doing: str,
        limit: int | None = None,
        after: Callable[[list[Batch]], bool | None] | None = None,
    ) -> Pass:
        """One pass, or its first `limit` steps. `after` sees those so far, and may say "enough"."""
        if limit is None:
            least = _ENDLESS_STEPS if self.facts.endless else _UNSIZED_STEPS
            limit = self.plan.max_steps or max(2 * (self.facts.steps or 0), least)
        batches: list[Batch] = []
        self.say(f"reading {doing}")
        said, padding = time.monotonic(), 0
        for batch in self.loader:
            if self.facts.library == "seekloader" and not self.anatomy.base.auto_commit:
                self.anatomy.base.commit()
            if len(batches) == limit:  # It has taken one more, so even one step is no mere look.
                return Pass(batches, False, padding)
            rows, values = self.read(batch)
            if self.facts.sharded and (last := self.anatomy.base.last_batch).padding:
                real = len(rows) * (len(last.indices) - last.padding) // len(last.indices)
                rows, padding = rows[:real], padding + len(rows) - real
            batches.append(Batch(rows, values))
            if after is not None and after(batches):
                limit = len(batches)
            if time.monotonic() - said > _BEAT:
                self.say(f"reading {doing}, after step {len(batches)}")
                said = time.monotonic()
        return Pass(batches, True, padding)

    def names(self, naming: Naming, indices: Iterable[Any]) -> dict[Row, Row]:
        """Names that mean the same on every rank, for datasets whose indices do not."""
        if naming == "index":
            return {}
        tell_dataset(self.dataset, 0)
        return {i: name_row(self.dataset, i, naming) for i in self.counted(set(indices))}

    def counted(self, indices: Iterable[Any]) -> Iterator[Any]:
        for count, index in enumerate(indices):
            if count % _GLANCE == 0:
                self.say("reading the dataset")
            yield index


def _draw_seed(anatomy: Anatomy) -> None:
    """Rank 0 first, as under `loader.epochs`. Else a split order is that of the quickest rank."""
    natives = [part for part in anatomy.samplers if isinstance(part, NativeSampler)]
    for is_turn in (dist.get_rank() == 0, dist.get_rank() > 0):
        for part in [anatomy.base] if is_ours(anatomy) else natives:
            if is_turn:
                _ = part.seed
        dist.barrier()


_AFTER_IMPORT: list[Any] = []


def _restart(plan: Plan, say: Say) -> None:
    """Put the global generators where a new process has them when it calls the factory."""
    if not _AFTER_IMPORT:
        seed_all(_SEED + dist.get_rank())
        for named in (plan.factory, plan.key):
            if isinstance(named, Named):
                say(f"importing {named}")
                named.resolve()  # A module may seed them itself.
        _AFTER_IMPORT.extend([random.getstate(), np.random.get_state(), torch.get_rng_state()])
    random.setstate(_AFTER_IMPORT[0])
    np.random.set_state(_AFTER_IMPORT[1])
    torch.set_rng_state(_AFTER_IMPORT[2])


def run_unbroken(plan: Plan, say: Say) -> Iterator[Unbroken]:
    run = CheckedLoader(plan, say)
    run.announce(0)
    first = run.take("epoch 0")
    cut_step = min(of_all_ranks(len(first.batches))) // 2
    states: dict[Cut, bytes] = {}
    refusals: list[str] = []

    def save(cut: Cut) -> None:
        if run.holder is not None and not refusals:
            try:
                states[cut] = pickle.dumps(run.holder.state_dict())
            except Exception as error:
                refusals.append(f"{type(error).__name__}: {error}")

    def after(batches: list[Batch]) -> None:
        if len(batches) == cut_step:
            save("mid-epoch")
        if first.whole and len(batches) >= last_step:
            save("on the last batch")

    told = run.announce(CUT_EPOCH)
    # A state is saved at each step that may be the last. A stream's len is only a guess.
    sized = not run.facts.stream and length_of(run.loader)
    last_step = min(sized, len(first.batches)) - 1 if sized else 0
    second = run.take(f"epoch {CUT_EPOCH}", after=after)
    if second.whole:
        save("after the epoch")
    unannounced = run.take("a third epoch", _GLANCE) if told else None
    epochs = [first, second]
    say("comparing the ranks' datasets")
    naming = "index" if plan.key is not None else choose_naming(run.dataset)
    names = run.names(naming, rows_of(*epochs))
    refusal = refusals[0] if refusals else None
    yield Unbroken(
        dist.get_rank(), run.facts, epochs, unannounced, cut_step, states, refusal, naming, names
    )


def run_resumed(
    plan: Plan, cuts: list[tuple[Cut, list[bytes]]], naming: Naming, say: Say
) -> Iterator[Resumed]:
    """Resume from each cut's states. A new rank takes the state of an old one."""
    for cut, states in cuts:
        run = CheckedLoader(plan, say)
        say("loading the state")
        saved = list(map(pickle.loads, states))
        own = saved[dist.get_rank() % len(saved)]
        joined = run.facts.sharded and run.holder is run.anatomy.base
        run.holder.load_state_dict(saved if joined else own)
        rest, following = None, f"epoch {CUT_EPOCH + 1} after the resume"
        if cut == "mid-epoch":
            run.announce(CUT_EPOCH)
            rest = run.take(f"the rest of epoch {CUT_EPOCH}")
        run.announce(CUT_EPOCH + 1)
        after = run.take(following)
        # A loop that resumes at the epoch it saved in gets that epoch's empty rest first.
        empty_first = cut == "on the last batch" and not any(of_all_ranks(len(after.batches)))
        if empty_first:
            run.announce(CUT_EPOCH + 1)
            after = run.take(following)
        names = run.names(naming, rows_of(rest or after, after))
        facts = run.facts
        del run
        yield Resumed(rest, after, empty_first, names, facts)


def run_single_rank(
    plan: Plan, naming: Naming, whole: bool, limit: int, say: Say
) -> Iterator[Reference]:
    """`whole` says that the ranks read whole epochs. This one reads at most `limit` steps."""
    run = CheckedLoader(plan, say, one_worker=True)
    facts, epochs, subset = run.facts, [], None
    if facts.coverage is None:
        for epoch in range(2):
            run.announce(epoch)
            steps = max(limit, whole * (facts.steps or 0))
            after = None if whole else _goes_round()
            epochs.append(run.take(f"epoch {epoch} on one rank", steps, after))
    elif facts.coverage == "subset":
        subset = [name_of(index) for index in run.anatomy.sampler.indices]
    names = run.names(naming, range(facts.rows or 0) if whole else rows_of(*epochs))
    if plan.key is not None and facts.rows and whole and run.anatomy.passes_batches_on:
        collate, batching = run.collate, run.anatomy.base.batch_sampler is not None
        for index in run.counted(range(facts.rows)):
            sample = read_sample(run.dataset, index)
            (names[index], *_), _ = keys_of(
                [sample] if batching else sample, plan.key, collate, batching
            )
    yield Reference(facts, epochs, subset, names)


def _goes_round() -> Callable[[list[Batch]], bool]:
    """A test that a pass has given each of its rows many times, so that no new one is to come."""
    seen: set[Row] = set()
    stale = 0

    def after(batches: list[Batch]) -> bool:
        nonlocal stale
        rows = batches[-1].rows
        stale = stale + len(rows) if seen.issuperset(rows) else 0
        seen.update(rows)
        return stale > _ENOUGH_LAPS * max(len(seen), _GLANCE)

    return after


def rows_of(*passes: Pass) -> list[Row]:
    return [row for one in passes for batch in one.batches for row in batch.rows]


def _listens(part: Any) -> bool:
    return callable(getattr(part, "set_epoch", None))
