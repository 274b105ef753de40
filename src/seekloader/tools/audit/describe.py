"""What any loader will really do, read from its parts without running it."""

import random
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils import data

from seekloader.loader.driver import Driver
from seekloader.objects.generators import find_generators, get_state, set_state
from seekloader.objects.plain import has_state
from seekloader.objects.recognise import is_a
from seekloader.ranks.topology import ALONE, Topology, has_process_group
from seekloader.samplers.native import NativeSampler
from seekloader.seeding.noise import noise_generators
from seekloader.sharded.stream import ShardedStream
from seekloader.tables.rows import fingerprint
from seekloader.tools.audit.parts import (
    RANDOM_SAMPLERS,
    LoaderParts,
    Splitter,
    iterates_as_stock,
    parts_of,
)
from seekloader.tools.audit.row_ids import digest, real_collate, real_dataset

_GUARANTEES = {
    "constant-time": "exact and at once, on any layout",
    "exact": "exact in any epoch",
    "shards": "exact on any layout, by reading one shard again for each lane",
    "sampler-state": "from the sampler's own state, as of the batch handed over",
    "replay": "by running the order again up to the saved place",
    "stream-state": "from the stream's own state",
    "stream-replay": "by reading the stream again up to the saved place",
    "same-layout": "torchdata's state, for the same ranks and workers only",
    "unknown": "it has a state of its own; check_loader can test it",
    "none": "a restarted run starts its data over",
}
_OURS = "seekloader.DataLoader"
_DECIDE = (
    "Pass shard=True to give each rank its part, or shard=False if each rank has data of its own "
    "or is to read all of it."
)
LEAVE_RNG = "Leave rng=None out, and the loader seeds each batch by its place."
_TABLES = (range, list, tuple, dict, np.ndarray, torch.Tensor, data.TensorDataset)
_SHOWN = 3


@dataclass(frozen=True)
class Description:
    """What `describe` found. Print it, or read its fields.

    Attributes:
        sampler: The sampler or batch sampler that decides the order. None for an iterable dataset.
        batch_size: Samples in a batch of this rank. None if that varies, or there is no batching.
        rank: This process's, among `world_size`.
        world_size: The ranks that the data is split over, or else the job's.
        split_by: The name of each part that splits the data over several ranks.
        resume: The name of the guarantee that holds, such as "exact", "replay" or "none".
        problems: What is wrong, what a pass would raise, and each `DataWarning` so far. The first
            begin with "undecided", "not sharded", "sharded twice", "sharded for N ranks", "order
            lost", "state runs ahead", "own generator" or "noise not seeded".
        limit: What the guarantee leaves out, if anything.
        rows: A fingerprint of a map-style dataset's tables, such as its list of files. Ranks that
            let the loader split the data must show the same one.
        seed: That of seekloader's loader: "drawn" unless an argument, a framework or a state fixes
            it. None for another loader.

    Example::

        >>> found = seekloader.describe(seekloader.DataLoader(range(96), 4, shuffle=True, seed=7))
        >>> found.batch_size, found.seed, found.problems
        (4, 7, [])
    """

    sampler: Any
    batch_size: int | None
    rank: int
    world_size: int
    split_by: list[str]
    resume: str
    problems: list[str]
    limit: str | None = None
    rows: str | None = None
    seed: int | Literal["drawn"] | None = None

    def __str__(self) -> str:
        sampler = "none: the dataset decides" if self.sampler is None else _name(self.sampler)
        meaning = _GUARANTEES.get(self.resume)
        seed = "drawn as torch draws one, and saved" if self.seed == "drawn" else self.seed
        rows = [
            ("sampler", sampler),
            ("batch size", self.batch_size or "not fixed"),
            ("rank", f"{self.rank} of {self.world_size}"),
            ("split by", ", ".join(self.split_by) or "nothing"),
            *([] if seed is None else [("seed", seed)]),
            *([("rows", self.rows)] if self.rows else []),
            ("resume", f"{self.resume} ({meaning})" if meaning else self.resume),
            *([("limit", self.limit)] if self.limit else []),
            *(("problem", problem) for problem in self.problems),
            *([] if self.limit or self.problems else [("problems", "none")]),
        ]
        return "\n".join(f"{label:<12}{value}" for label, value in rows)


def describe(loader: Any) -> Description:
    """Say which sampler orders a loader, who splits its data, how it resumes, and what is wrong.

    It reads no data, waits for no rank, and changes and draws nothing.

    Args:
        loader: The one that the loop iterates: seekloader's, torch's or torchdata's, also inside
            the wrappers of Accelerate, Fabric and Lightning.

    Returns:
        A `Description`, which prints as a short table.

    Raises:
        TypeError: It is no DataLoader, nor a wrapper around a single one.

    Example::

        >>> loader = torch.utils.data.DataLoader(range(96), batch_size=4, shuffle=True)
        >>> found = seekloader.describe(loader)
        >>> type(found.sampler).__name__, found.split_by, found.resume
        ('RandomSampler', [], 'none')
    """
    parts = parts_of(loader)
    if not parts.is_dataloader:
        raise TypeError(
            f"describe() takes a DataLoader, or a wrapper around a single one, but got "
            f"{_name(loader)}. If it holds several loaders, describe each."
        )
    job = _job()
    found = _setup_of_ours(parts, job) if parts.is_ours else _setup_of_other(parts, job)
    problems = found.problems + _split_problems(found.splits, job, parts.is_ours)
    if parts.reshuffled_by and not is_a(parts.sampler, *RANDOM_SAMPLERS):
        fix = f"Use {_OURS}, which keeps the sampler's order."
        if parts.is_ours:
            fix = "Give the loader that sampler without the wrapper."
        problems.append(
            f"order lost: {parts.reshuffled_by} shuffles what {_name(parts.sampler)} yields. {fix}"
        )
    problems += _noise_problems(parts, found.resume)
    resume, limit = found.resume, _resume_limit(parts, found.resume)
    seed: int | Literal["drawn"] | None = None
    if parts.is_ours:
        info = Driver(parts.innermost).info
        problems += [warning for warning in info.warnings if warning not in problems]
        seed = "drawn" if info.seed is None else info.seed
        if info.is_undecided:
            resume = "none"
            limit = "It cannot be saved until it is given shard=True or shard=False."
        elif info.has_own_seed and limit is None:
            limit = (
                "Each rank draws a seed of its own, so one rank's state does not resume another. "
                "Save loader.gather_state() or each rank's state, or pass seed=."
            )
    return Description(
        sampler=parts.sampler,
        batch_size=found.batch_size,
        rank=found.ranks.rank,
        world_size=found.ranks.world_size,
        split_by=[split.name for split in found.splits],
        resume=resume,
        problems=problems,
        limit=limit,
        rows=None if parts.is_stream else fingerprint(real_dataset(parts.dataset)),
        seed=seed,
    )


class _Setup(NamedTuple):
    """What our loader knows of itself, and another's parts have to show."""

    ranks: Topology
    splits: list[Splitter]
    batch_size: int | None
    resume: str
    problems: list[str]


def _setup_of_ours(parts: LoaderParts, job: Topology) -> _Setup:
    loader, info, problems = parts.innermost, Driver(parts.innermost).info, []
    source, ranks, loader_splits = info.source, loader.topology, info.loader_splits
    if info.is_undecided and source.ambiguous:
        problems.append(
            f"undecided on {ranks.world_size} ranks: the loader has {source.ambiguous} and has "
            f"not been told whether to split the data, so it raises at its second batch. {_DECIDE}"
        )
    if refusal := info.refusal:
        problems.append(refusal)
    raises = bool(problems) or loader_splits is None
    problems += source.problems

    splits = [split for split in parts.splits if (split.world_size or ranks.world_size) > 1]
    own = Splitter(_OURS, ranks.rank, ranks.world_size)
    if loader_splits and ranks.world_size > 1 and not (parts.is_stream and splits):
        splits = [own]  # With shard=True, a sampler's `rank` is known to split nothing.
    if not (info.has_ranks or splits):
        ranks = job
    if ranks.world_size > 1 and not splits and not raises:
        # shard=False around a sampler or stream of the user's own says that it splits the data.
        if loader.shard is False and not iterates_as_stock(parts.ordered_by):
            splits = [own._replace(name=_name(parts.ordered_by))]
        else:
            problems.append(_not_sharded(parts, ranks))

    batch_size = parts.batch_size
    layout = info.table_layout if loader_splits is not None and info.makes_batches else None
    if layout is not None and layout.batch_size and not source.counts_batches:
        batch_size = layout.batch_size
    resume = source.resume if loader.in_order or source.resume == "shards" else "none"
    return _Setup(ranks, splits, batch_size, resume, problems)


def _setup_of_other(parts: LoaderParts, job: Topology) -> _Setup:
    ranks, problems = job, list[str]()
    resume = _foreign_resume(parts, problems)
    splits = [split for split in parts.splits if (split.world_size or job.world_size) > 1]
    for split in splits:
        if split.rank is not None and 0 <= split.rank < (size := split.world_size or 0):
            ranks = Topology(split.rank, size)
            break
    if not splits and job.world_size > 1 and not parts.on_mesh:
        problems.append(_not_sharded(parts, job))
    return _Setup(ranks, splits, parts.batch_size, resume, problems)


def _foreign_resume(parts: LoaderParts, problems: list[str]) -> str:
    holder = parts.state_holder
    if holder is None:
        return "none"
    if parts.is_torchdata:
        return "same-layout"
    if not any(holder is sampler for sampler in parts.samplers):
        return "unknown"
    prefetching = any(is_a(layer, "DataLoaderAdapter") for layer in parts.layers)
    if parts.innermost.num_workers or prefetching:
        refuses = isinstance(holder, NativeSampler) and parts.innermost.num_workers
        harm = "saving it raises" if refuses else "resuming from its state would skip samples"
        problems.append(
            f"state runs ahead: this loader pulls indices from {_name(holder)} before they are "
            f"trained on, so {harm}. Use {_OURS}."
        )
        return "none"
    direct = isinstance(holder, NativeSampler) and holder is parts.sampler
    return "constant-time" if direct else "unknown"


def _job() -> Topology:
    if has_process_group():
        return Topology.from_group()
    try:
        return Topology.from_env()
    except ValueError:
        return ALONE


def _not_sharded(parts: LoaderParts, ranks: Topology) -> str:
    if not parts.is_ours:
        fix = f"To split it, use {_OURS} with shard=True."
    elif parts.innermost.shard is False:
        fix = "To split it, pass shard=True in place of shard=False."
    else:
        fix = _DECIDE
    if not has_process_group():
        fix += (
            " There is no process group to split it over: make one, or pass seed= and "
            "topology=seekloader.Topology.from_env()."
        )
    return (
        f"not sharded on {ranks.world_size} ranks: each reads all of {_name(parts.dataset)}, "
        f"unless that holds only this rank's part. {fix}"
    )


def _split_problems(splits: list[Splitter], job: Topology, ours: bool) -> list[str]:
    if len(splits) > 1:
        otherwise = "" if ours else f", or use {_OURS}"
        return [
            f"sharded twice: by {splits[-1].name} and then by {splits[0].name}, so most samples "
            f"reach no rank. Leave one of them out{otherwise}."
        ]
    ways = splits[0].world_size if splits else None
    if ways and has_process_group() and job.world_size % ways:
        return [
            f"sharded for {ways} ranks, but the job has {job.world_size}: {splits[0].name} will "
            "lose or repeat samples. Give it the real number of data-parallel ranks."
        ]
    return []


def _name(value: Any) -> str:
    return type(value).__name__


def owned_generators(dataset: Any, collate: Any) -> dict[str, Any]:
    """The generators that reading and collating can draw from, but the global ones, by name.

    Those that are variables of their modules are among them, whether their code uses them or not.
    """
    owners = {"dataset": dataset, "collate_fn": collate}
    return {
        path[1:].replace(":", "") if path.startswith("@") else f"{label}{path}": generator
        for label, owner in owners.items()
        for path, generator in find_generators(owner, _is_loader).items()
    }


def unseeded_generators(parts: LoaderParts) -> dict[str, Any]:
    """Those that the dataset and `collate_fn` hold themselves, and the loader does not seed."""
    dataset, collate = real_dataset(parts.dataset), real_collate(parts.innermost.collate_fn)
    seeds = parts.is_ours and parts.innermost.rng is not None
    seeded = set(map(id, noise_generators(dataset, collate).values())) if seeds else set()
    return {
        name: generator
        for name, generator in owned_generators(dataset, collate).items()
        if re.match(r"(dataset|collate_fn)\b", name) and id(generator) not in seeded
    }


def advance(generator: Any) -> None:
    """Move a generator on by one draw."""
    if isinstance(generator, torch.Generator):
        torch.rand((), generator=generator, device=generator.device)
    elif isinstance(generator, np.random.BitGenerator):
        generator.random_raw()
    elif isinstance(generator, random.Random | np.random.RandomState | np.random.Generator):
        generator.random()


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def seeding_fix(ours: bool, stream: bool) -> str:
    """How to make a generator that nothing seeds differ by batch, and resume."""
    if ours:
        return (
            "Pass a seed_fn(dataset, seed) that seeds it, or draw from the global generators of "
            "random, NumPy or torch."
        )
    return (
        "Seed it from get_worker_info().seed in a worker_init_fn, or use seekloader.DataLoader, "
        + ("with a seed_fn(dataset, seed) that seeds it." if stream else "which seeds it.")
    )


def _noise_problems(parts: LoaderParts, resume: str) -> list[str]:
    """The random draws that a resume would not make again, or that workers would share."""
    innermost, ours = parts.innermost, parts.is_ours
    if ours and innermost.rng is None and not _only_looks_up(parts.dataset, innermost.collate_fn):
        return [
            "noise not seeded: with rng=None, whatever the dataset or collate_fn draws is drawn "
            "anew after a resume. Leave rng out."
        ]
    owned = {} if ours and innermost.seed_fn is not None else unseeded_generators(parts)
    unsaved = [] if resume == "none" else _unsaved(parts, owned)
    # A stream's workers may share a generator on purpose, to deal out one shuffled order.
    copied = [
        name
        for name in (owned if innermost.num_workers and innermost.worker_init_fn is None else ())
        if not (parts.is_stream and name.startswith("dataset"))
        and (name in unsaved or innermost.num_workers > 1 or resume == "none")
        and (innermost.num_workers > 1 or not innermost.persistent_workers)
    ]
    if not (names := unsaved or copied):
        return []
    harms = ["a resume gives other noise, since no state holds it"] * bool(unsaved)
    harms += ["workers repeat each other's noise, since each starts with a copy"] * bool(copied)
    return [
        f"own generator: {listed(names)}. If reading draws from it, {', and '.join(harms)}. "
        + seeding_fix(ours, parts.is_stream)
    ]


def _resume_limit(parts: LoaderParts, resume: str) -> str | None:
    """What the guarantee that `resume` names leaves out."""
    if not parts.is_ours:
        if resume == "none":
            return "It cannot keep its place. seekloader.DataLoader does."
        if _only_looks_up(parts.dataset, parts.innermost.collate_fn):
            return None
        return "Its state is not known to hold the global generators, so noise may not resume."
    if resume == "none":
        return "With in_order=False it cannot keep its place. Leave in_order out."
    if resume.startswith("stream") and parts.innermost.seed_fn is None:
        owned = unseeded_generators(parts).items()
        if names := [name for name, one in owned if not _is_in_state(parts.dataset, one)]:
            return (
                f"It resumes only if every run seeds {listed(names)} alike, or never draws from "
                "it. check_loader can test that."
            )
    return None


def _unsaved(parts: LoaderParts, owned: dict[str, Any]) -> list[str]:
    dataset, ours = parts.dataset, parts.is_ours
    names = list(owned)
    if isinstance(dataset, ShardedStream):
        return names
    if ours and parts.is_stream:
        return []  # Where its state does not lead to the next batch, the stream is read again.
    if ours or parts.is_torchdata:
        return [name for name in names if not _is_in_state(dataset, owned[name])]
    return names


def _is_in_state(dataset: Any, generator: Any) -> bool:
    """Whether the dataset's state changes with the generator, which is put back as it was."""
    if not has_state(dataset):
        return False
    saved = get_state(generator)
    try:
        before = digest(dataset.state_dict())
        advance(generator)
        return digest(dataset.state_dict()) != before
    except Exception:  # It may need a running pass. Then it has the benefit of the doubt.
        return True
    finally:
        set_state(generator, saved)


def _is_loader(part: Any) -> bool:
    """A bound method may lead back to the loader, whose samplers' generators make no noise."""
    return issubclass(type(part), data.DataLoader | data.Sampler)


def _only_looks_up(dataset: Any, collate: Any) -> bool:
    """Whether no code of the user's runs for a batch."""
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return type(dataset) in _TABLES and collate in (data.default_collate, data.default_convert)
