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

from seekloader.objects.recognise import length_of
from seekloader.samplers.native import NativeSampler
from seekloader.sources.epochs import tell_dataset
from seekloader.tools.audit.facts import LoaderFacts, facts_of
from seekloader.tools.audit.launch import Heartbeat, ImportedFunction
from seekloader.tools.audit.parts import (
    LoaderParts,
    parts_of,
)
from seekloader.tools.audit.row_ids import (
    IdScheme,
    KeyFunction,
    RecordedBatch,
    RowId,
    as_id,
    attach_ids,
    choose_id_scheme,
    id_of_row,
    keys_of,
    of_all_ranks,
    read_sample,
    real_collate,
    real_dataset,
    seed_all,
)

CutPoint = Literal["mid-epoch", "on the last batch", "after the epoch"]

_UNSIZED_STEPS, _ENDLESS_STEPS = 10_000, 100
CUT_EPOCH = 1  # Not 0, where a loader that forgets its epoch is right by accident.
_SEED = 20_011
_GLANCE = 32
_ENOUGH_LAPS = 8
_BEAT = 0.2


@dataclass(frozen=True)
class CheckOptions:
    factory: Callable[[], Any]
    key: KeyFunction | None
    ranks: int
    max_steps: int | None
    set_epoch: bool


class RecordedPass(NamedTuple):
    batches: list[RecordedBatch]
    whole: bool
    """False if it was stopped at a limit."""
    padding: int = 0
    """Samples that the loader marked as repeats. They are left out of `batches`."""


class UnbrokenRun(NamedTuple):
    """One rank's run of two epochs."""

    rank: int
    facts: LoaderFacts
    epochs: list[RecordedPass]
    without_set_epoch: RecordedPass | None
    """The start of a third pass, with no set_epoch before it."""
    cut_step: int
    states: dict[CutPoint, bytes]
    refusal: str | None
    """Why there are no states."""
    id_scheme: IdScheme
    ids: dict[RowId, RowId]
    """For each index that was read, the row's id on every rank. Empty if indices will do."""


class ResumedRun(NamedTuple):
    """One rank's run from a state that was saved at a cut."""

    rest: RecordedPass | None
    """Of the epoch that was cut in its middle."""
    following: RecordedPass
    empty_first: bool
    """Whether an empty pass came before `following`."""
    ids: dict[RowId, RowId]
    facts: LoaderFacts


class SingleRankRun(NamedTuple):
    """What the factory gives when it is alone."""

    facts: LoaderFacts
    epochs: list[RecordedPass]
    subset: list[RowId] | None
    ids: dict[RowId, RowId]


class CheckedLoader:
    """A loader, fresh from the factory."""

    def __init__(
        self, options: CheckOptions, heartbeat: Heartbeat, one_worker: bool = False
    ) -> None:
        self.options, self.heartbeat = options, heartbeat
        _restart(options, heartbeat)
        heartbeat("calling the factory")
        self.loader = options.factory()
        if not isinstance(self.loader, Iterable) or isinstance(self.loader, str | tuple | dict):
            raise TypeError(
                f"The factory must return one loader, but it returned {type(self.loader).__name__}."
            )
        heartbeat("looking at the loader")
        self.parts = parts_of(self.loader)
        _draw_seed(self.parts)
        self.facts = facts_of(self.parts)
        if one_worker and self.facts.stream and self.facts.workers > 1:
            self.parts.innermost.num_workers = 1
            self.parts.reread_settings()
        self.holder = self.parts.state_holder
        self.collate: Any = real_collate(getattr(self.parts.innermost, "collate_fn", None))
        self.read = attach_ids(self.parts, options.key)
        self.dataset = real_dataset(self.parts.dataset)

    def set_epoch(self, epoch: int) -> bool:
        """Call set_epoch as torch's documentation and the frameworks do. Say if there was one."""
        if not self.options.set_epoch:
            return False
        parts = self.parts
        layers = [layer for layer in parts.layers if _has_set_epoch(layer)]
        listeners = layers[:1] or [p for p in (*parts.samplers, parts.dataset) if _has_set_epoch(p)]
        for part in reversed(listeners):
            part.set_epoch(epoch)
        return bool(listeners)

    def take(
        self,
        doing: str,
        limit: int | None = None,
        after: Callable[[list[RecordedBatch]], bool | None] | None = None,
    ) -> RecordedPass:
        """One pass, or its first `limit` steps. `after` sees those so far, and may say "enough"."""
        if limit is None:
            least = _ENDLESS_STEPS if self.facts.endless else _UNSIZED_STEPS
            limit = self.options.max_steps or max(2 * (self.facts.steps or 0), least)
        batches: list[RecordedBatch] = []
        self.heartbeat(f"reading {doing}")
        said, padding = time.monotonic(), 0
        for batch in self.loader:
            if self.facts.is_ours and not self.parts.innermost.auto_commit:
                self.parts.innermost.commit()
            if len(batches) == limit:  # It has taken one more, so even one step is no mere look.
                return RecordedPass(batches, False, padding)
            rows, values = self.read(batch)
            if self.facts.sharded and (last := self.parts.innermost.last_batch).padding:
                real = len(rows) * (len(last.indices) - last.padding) // len(last.indices)
                rows, padding = rows[:real], padding + len(rows) - real
            batches.append(RecordedBatch(rows, values))
            if after is not None and after(batches):
                limit = len(batches)
            if time.monotonic() - said > _BEAT:
                self.heartbeat(f"reading {doing}, after step {len(batches)}")
                said = time.monotonic()
        return RecordedPass(batches, True, padding)

    def ids(self, id_scheme: IdScheme, indices: Iterable[Any]) -> dict[RowId, RowId]:
        """Ids that mean the same on every rank, for datasets whose indices do not."""
        if id_scheme == "index":
            return {}
        tell_dataset(self.dataset, 0)
        return {i: id_of_row(self.dataset, i, id_scheme) for i in self.counted(set(indices))}

    def counted(self, indices: Iterable[Any]) -> Iterator[Any]:
        for count, index in enumerate(indices):
            if count % _GLANCE == 0:
                self.heartbeat("reading the dataset")
            yield index


def _draw_seed(parts: LoaderParts) -> None:
    """Rank 0 first, as under `loader.epochs`. Else a split order is that of the quickest rank."""
    natives = [part for part in parts.samplers if isinstance(part, NativeSampler)]
    for is_turn in (dist.get_rank() == 0, dist.get_rank() > 0):
        for part in [parts.innermost] if parts.is_ours else natives:
            if is_turn:
                _ = part.seed
        dist.barrier()


_AFTER_IMPORT: list[Any] = []


def _restart(options: CheckOptions, heartbeat: Heartbeat) -> None:
    """Put the global generators where a new process has them when it calls the factory."""
    if not _AFTER_IMPORT:
        seed_all(_SEED + dist.get_rank())
        for function in (options.factory, options.key):
            if isinstance(function, ImportedFunction):
                heartbeat(f"importing {function}")
                function.resolve()  # A module may seed them itself.
        _AFTER_IMPORT.extend([random.getstate(), np.random.get_state(), torch.get_rng_state()])
    random.setstate(_AFTER_IMPORT[0])
    np.random.set_state(_AFTER_IMPORT[1])
    torch.set_rng_state(_AFTER_IMPORT[2])


def run_unbroken(options: CheckOptions, heartbeat: Heartbeat) -> Iterator[UnbrokenRun]:
    run = CheckedLoader(options, heartbeat)
    run.set_epoch(0)
    first = run.take("epoch 0")
    cut_step = min(of_all_ranks(len(first.batches))) // 2
    states: dict[CutPoint, bytes] = {}
    refusals: list[str] = []

    def save(cut: CutPoint) -> None:
        if run.holder is not None and not refusals:
            try:
                states[cut] = pickle.dumps(run.holder.state_dict())
            except Exception as error:
                refusals.append(f"{type(error).__name__}: {error}")

    def after(batches: list[RecordedBatch]) -> None:
        if len(batches) == cut_step:
            save("mid-epoch")
        if first.whole and len(batches) >= last_step:
            save("on the last batch")

    told = run.set_epoch(CUT_EPOCH)
    # A state is saved at each step that may be the last. A stream's len is only a guess.
    sized = not run.facts.stream and length_of(run.loader)
    last_step = min(sized, len(first.batches)) - 1 if sized else 0
    second = run.take(f"epoch {CUT_EPOCH}", after=after)
    if second.whole:
        save("after the epoch")
    without_set_epoch = run.take("a third epoch", _GLANCE) if told else None
    heartbeat("comparing the ranks' datasets")
    id_scheme = "index" if options.key is not None else choose_id_scheme(run.dataset)
    yield UnbrokenRun(
        rank=dist.get_rank(),
        facts=run.facts,
        epochs=[first, second],
        without_set_epoch=without_set_epoch,
        cut_step=cut_step,
        states=states,
        refusal=refusals[0] if refusals else None,
        id_scheme=id_scheme,
        ids=run.ids(id_scheme, rows_of(first, second)),
    )


def run_resumed(
    options: CheckOptions,
    cuts: dict[CutPoint, list[bytes]],
    id_scheme: IdScheme,
    heartbeat: Heartbeat,
) -> Iterator[ResumedRun]:
    """Resume from each cut's states. A new rank takes the state of an old one."""
    for cut, states in cuts.items():
        run = CheckedLoader(options, heartbeat)
        heartbeat("loading the state")
        saved = list(map(pickle.loads, states))
        own = saved[dist.get_rank() % len(saved)]
        joined = run.facts.sharded and run.holder is run.parts.innermost
        run.holder.load_state_dict(saved if joined else own)
        rest, following = None, f"epoch {CUT_EPOCH + 1} after the resume"
        if cut == "mid-epoch":
            run.set_epoch(CUT_EPOCH)
            rest = run.take(f"the rest of epoch {CUT_EPOCH}")
        run.set_epoch(CUT_EPOCH + 1)
        after = run.take(following)
        # A loop that resumes at the epoch it saved in gets that epoch's empty rest first.
        empty_first = cut == "on the last batch" and not any(of_all_ranks(len(after.batches)))
        if empty_first:
            run.set_epoch(CUT_EPOCH + 1)
            after = run.take(following)
        ids = run.ids(id_scheme, rows_of(rest or after, after))
        facts = run.facts
        del run
        yield ResumedRun(rest, after, empty_first, ids, facts)


def run_single_rank(
    options: CheckOptions, id_scheme: IdScheme, whole: bool, limit: int, heartbeat: Heartbeat
) -> Iterator[SingleRankRun]:
    """`whole` says that the ranks read whole epochs. This one reads at most `limit` steps."""
    run = CheckedLoader(options, heartbeat, one_worker=True)
    facts, epochs, subset = run.facts, [], None
    if facts.coverage is None:
        for epoch in range(2):
            run.set_epoch(epoch)
            steps = max(limit, whole * (facts.steps or 0))
            after = None if whole else _goes_round()
            epochs.append(run.take(f"epoch {epoch} on one rank", steps, after))
    elif facts.coverage == "subset":
        subset = [as_id(index) for index in run.parts.sampler.indices]
    ids = run.ids(id_scheme, range(facts.rows or 0) if whole else rows_of(*epochs))
    if options.key is not None and facts.rows and whole and run.parts.passes_batches_on:
        collate, batching = run.collate, run.parts.innermost.batch_sampler is not None
        for index in run.counted(range(facts.rows)):
            sample = read_sample(run.dataset, index)
            (ids[index], *_), _ = keys_of(
                [sample] if batching else sample, options.key, collate, batching
            )
    yield SingleRankRun(facts, epochs, subset, ids)


def _goes_round() -> Callable[[list[RecordedBatch]], bool]:
    """A test that a pass has given each of its rows many times, so that no new one is to come."""
    seen: set[RowId] = set()
    stale = 0

    def after(batches: list[RecordedBatch]) -> bool:
        nonlocal stale
        rows = batches[-1].rows
        stale = stale + len(rows) if seen.issuperset(rows) else 0
        seen.update(rows)
        return stale > _ENOUGH_LAPS * max(len(seen), _GLANCE)

    return after


def rows_of(*passes: RecordedPass) -> list[RowId]:
    return [row for one in passes for batch in one.batches for row in batch.rows]


def _has_set_epoch(part: Any) -> bool:
    return callable(getattr(part, "set_epoch", None))
