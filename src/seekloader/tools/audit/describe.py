"""What any loader will really do, read from its parts without running it."""

from dataclasses import dataclass
from typing import Any, Literal

from seekloader.loader import control
from seekloader.objects.recognise import is_a
from seekloader.ranks.topology import ALONE, Topology, has_process_group
from seekloader.samplers.native import NativeSampler
from seekloader.tools.audit.exactness import noise_problems, resume_limit
from seekloader.tools.audit.tags import real_dataset
from seekloader.tools.audit.wrappers import (
    Anatomy,
    Split,
    dissect,
    is_ours,
    is_torchdata,
    iterates_as_stock,
    state_holder,
)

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
_RANDOM = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


@dataclass(frozen=True)
class Description:
    """What `describe` found. Print it, or read its fields."""

    sampler: Any
    """The sampler or batch sampler that decides the order. None for an iterable dataset."""
    batch_size: int | None
    """Samples in each of this rank's batches. None if that varies, or there is no batching."""
    rank: int
    world_size: int
    """The data-parallel ranks: those that the data is split over, or else the job's."""
    split_by: list[str]
    """The name of each part that splits the data over several ranks."""
    resume: str
    problems: list[str]
    limit: str | None = None
    """What the guarantee that `resume` names leaves out, if anything."""
    rows: str | None = None
    """A fingerprint of a map-style dataset's tables, to compare between ranks or runs."""
    seed: int | Literal["drawn"] | None = None
    """That of seekloader's loader: "drawn" unless an argument, a framework or a state fixes it."""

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
    """Say which sampler drives `loader`, who splits its data, how it resumes, and what is wrong.

    It takes seekloader's, torch's and torchdata's loaders, also inside Accelerate's, Fabric's and
    Lightning's wrappers. It reads no data, waits for no rank, and changes and draws nothing.
    """
    anatomy = dissect(loader)
    if not anatomy.is_dataloader:
        raise TypeError(
            f"describe() takes a DataLoader, or a wrapper around a single one, but got "
            f"{_name(loader)}. If it holds several loaders, describe each."
        )
    job, problems = _job(), list[str]()
    splits, batch_size = anatomy.splits, anatomy.batch_size
    decided = control.decisions(anatomy.base) if is_ours(anatomy) else None
    if decided is not None:
        ranks, splits, batch_size, resume = _read_ours(anatomy, decided, job, problems)
    else:
        resume = _foreign_resume(anatomy, problems)
        splits = [split for split in splits if (split.world_size or job.world_size) > 1]
        ranks = _ranks_of(splits, job)
        if not splits and job.world_size > 1 and not anatomy.on_mesh:
            problems.append(_not_sharded(anatomy, job))
    problems += _split_problems(splits, job, is_ours(anatomy))
    if anatomy.reshuffled_by and not is_a(anatomy.sampler, *_RANDOM):
        problems.append(
            f"order lost: {anatomy.reshuffled_by} shuffles what {_name(anatomy.sampler)} yields. "
            + (
                "Give the loader that sampler without the wrapper."
                if is_ours(anatomy)
                else f"Use {_OURS}, which keeps the sampler's order."
            )
        )
    problems += noise_problems(anatomy, resume)
    if is_ours(anatomy):
        problems += [told for told in control.warnings_of(anatomy.base) if told not in problems]
    names, limit = [split.name for split in splits], resume_limit(anatomy, resume)
    if decided is not None and decided.is_undecided:
        resume, limit = "none", "It cannot be saved until it is given shard=True or shard=False."
    elif decided is not None and decided.has_own_seed and limit is None:
        limit = (
            "Each rank draws a seed of its own, so one rank's state does not resume another. Save "
            "loader.gather_state() or each rank's state, or pass seed=."
        )
    rows = None if anatomy.is_stream else control.fingerprint_of(real_dataset(anatomy.dataset))
    return Description(
        anatomy.sampler,
        batch_size,
        ranks.rank,
        ranks.world_size,
        names,
        resume,
        problems,
        limit,
        rows,
        None if decided is None else "drawn" if decided.seed is None else decided.seed,
    )


def _read_ours(
    anatomy: Anatomy, decided: control.Decisions, job: Topology, problems: list[str]
) -> tuple[Topology, list[Split], int | None, str]:
    loader, batch_size = anatomy.base, anatomy.batch_size
    found, ranks = control.diagnose(loader), loader.topology
    resume = found.resume if loader.in_order or found.resume == "shards" else "none"
    if decided.ambiguous:
        problems.append(
            f"undecided on {ranks.world_size} ranks: the loader has {decided.ambiguous} and has "
            f"not been told whether to split the data, so it raises at its second batch. {_DECIDE}"
        )
    refused = bool(decided.ambiguous or decided.refusal or found.splits is None)
    problems += [decided.refusal, *found.problems] if decided.refusal else found.problems
    splits = [split for split in anatomy.splits if (split.world_size or ranks.world_size) > 1]
    own = Split(_OURS, ranks.rank, ranks.world_size)
    unbatched = found.splits is None or loader.batch_sampler is None
    dealing = None if unbatched else control.dealing(loader)
    if dealing and dealing.layout.batch_size and not dealing.counts_batches:
        batch_size = dealing.layout.batch_size
    if found.splits and ranks.world_size > 1 and not (anatomy.is_stream and splits):
        splits = [own]  # With shard=True, a sampler's `rank` is known to split nothing.
    if not (found.has_ranks or splits):
        ranks = job
    # shard=False around a sampler or stream of the user's own says that it splits the data.
    driver = anatomy.dataset if anatomy.is_stream else anatomy.sampler
    if ranks.world_size > 1 and not splits and not refused:
        if loader.shard is False and not iterates_as_stock(driver):
            splits = [own._replace(name=_name(driver))]
        else:
            problems.append(_not_sharded(anatomy, ranks))
    return ranks, splits, batch_size, resume


def _foreign_resume(anatomy: Anatomy, problems: list[str]) -> str:
    holder = state_holder(anatomy)
    if holder is None:
        return "none"
    if is_torchdata(anatomy):
        return "same-layout"
    if not any(holder is sampler for sampler in anatomy.samplers):
        return "unknown"
    prefetching = any(is_a(layer, "DataLoaderAdapter") for layer in anatomy.layers)
    if anatomy.base.num_workers or prefetching:
        refuses = isinstance(holder, NativeSampler) and anatomy.base.num_workers
        harm = "saving it raises" if refuses else "resuming from its state would skip samples"
        problems.append(
            f"state runs ahead: this loader pulls indices from {_name(holder)} before they are "
            f"trained on, so {harm}. Use {_OURS}."
        )
        return "none"
    direct = isinstance(holder, NativeSampler) and holder is anatomy.sampler
    return "constant-time" if direct else "unknown"


def _job() -> Topology:
    if has_process_group():
        return Topology.from_group()
    try:
        return Topology.from_env()
    except ValueError:
        return ALONE


def _ranks_of(splits: list[Split], job: Topology) -> Topology:
    for _, rank, world_size, _ in splits:
        if rank is not None and world_size is not None and 0 <= rank < world_size:
            return Topology(rank, world_size)
    return job


def _not_sharded(anatomy: Anatomy, ranks: Topology) -> str:
    if not is_ours(anatomy):
        fix = f"To split it, use {_OURS} with shard=True."
    elif anatomy.base.shard is False:
        fix = "To split it, pass shard=True in place of shard=False."
    else:
        fix = _DECIDE
    if not has_process_group():
        fix += (
            " There is no process group to split it over: make one, or pass seed= and "
            "topology=seekloader.Topology.from_env()."
        )
    return (
        f"not sharded on {ranks.world_size} ranks: each reads all of {_name(anatomy.dataset)}, "
        f"unless that holds only this rank's part. {fix}"
    )


def _split_problems(splits: list[Split], job: Topology, ours: bool) -> list[str]:
    if len(splits) > 1:
        otherwise = "" if ours else f", or use {_OURS}"
        return [
            f"sharded twice: by {splits[-1].name} and then by {splits[0].name}, so most samples "
            f"reach no rank. Leave one of them out{otherwise}."
        ]
    parts = splits[0].world_size if splits else None
    if parts and has_process_group() and job.world_size % parts:
        return [
            f"sharded for {parts} ranks, but the job has {job.world_size}: {splits[0].name} will "
            "lose or repeat samples. Give it the real number of data-parallel ranks."
        ]
    return []


def _name(value: Any) -> str:
    return type(value).__name__
