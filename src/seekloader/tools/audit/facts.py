"""What a loader is meant to do, as far as its parts show. The check holds it to that."""

from typing import Literal, NamedTuple

from torch.utils import data

from seekloader.loader.driver import Driver
from seekloader.objects.plain import has_state
from seekloader.objects.recognise import is_a, length_of
from seekloader.samplers.native import NativeSampler
from seekloader.sharded.stream import ShardedStream
from seekloader.tools.audit.describe import describe, unseeded_generators
from seekloader.tools.audit.parts import (
    RANDOM_SAMPLERS,
    LoaderParts,
    iterates_as_stock,
    stream_shuffles,
)

Coverage = Literal["all", "subset", "distinct", "repeats"]
"""An epoch holds every row, every given index, some rows once each, or draws with replacement."""


class LoaderFacts(NamedTuple):
    """What a loader is meant to do, as far as its parts show. None is what does not show."""

    ordered_by: str
    """The name of the sampler, or of the stream."""
    is_order: bool
    """Whether that is somebody's `Order`, which says itself how long an epoch is."""
    is_ours: bool
    stream: bool
    is_dataloader: bool
    sharded: bool
    """It is our loader over a `ShardedStream`, which marks its padding and merges its states."""
    endless: bool
    rows: int | None
    fingerprint: str | None
    """That of the tables which say what row stands at each index."""
    excluded: list[int]
    steps: int | None
    coverage: Coverage | None
    shuffled: bool | None
    has_state: bool
    resume: str | None
    """The guarantee that `describe` names."""
    dataset_has_state: bool
    seeds_noise: bool
    """It is our loader, and its `rng` is not None."""
    has_seed_fn: bool
    generators: list[str]
    """Those that the dataset and `collate_fn` hold, and the loader does not seed."""
    drops_batch: bool
    drops_samples: bool
    pads_batches: bool
    replaces: bool
    """It may replace rows that cannot be read."""
    workers: int
    in_order: bool
    ranks: tuple[int, int] | None
    """The data rank and world size, if something splits the data."""
    problems: list[str]


def facts_of(parts: LoaderParts) -> LoaderFacts:
    loader, stream = parts.layers[0], parts.is_stream
    found = describe(loader) if parts.is_dataloader else None
    is_order = is_a(parts.ordered_by, "OrderSampler")
    ordered_by = parts.ordered_by
    named = ordered_by.order if is_order else ordered_by
    rows = None if stream else length_of(parts.dataset)
    sharded = parts.is_ours and isinstance(parts.dataset, ShardedStream)
    endless = sharded and parts.dataset.endless
    by_sample = (
        not stream
        and iterates_as_stock(ordered_by)
        and not any(split.by_batch for split in parts.splits)
        and not (parts.is_ours and parts.innermost.batch_size is None)
    )
    return LoaderFacts(
        ordered_by=type(parts.innermost if named is None else named).__name__,
        is_order=is_order,
        is_ours=parts.is_ours,
        stream=stream,
        is_dataloader=parts.is_dataloader,
        sharded=sharded,
        endless=endless,
        rows=rows,
        fingerprint=found.rows if found else None,
        excluded=Driver(parts.innermost).info.excluded.tolist() if parts.is_ours else [],
        steps=length_of(loader),
        coverage="repeats" if endless else None if stream else _coverage(parts, rows),
        shuffled=_shuffled(parts),
        has_state=parts.state_holder is not None,
        resume=found.resume if found else None,
        dataset_has_state=has_state(parts.dataset),
        seeds_noise=parts.is_ours and parts.innermost.rng is not None,
        has_seed_fn=parts.is_ours and parts.innermost.seed_fn is not None,
        generators=list(unseeded_generators(parts) if found else ()),
        drops_batch=parts.drops_batch or getattr(parts.innermost, "drop_last", False) is True,
        drops_samples=parts.drops_samples,
        pads_batches=not (by_sample or sharded),
        replaces=parts.is_ours and parts.innermost.max_errors > 0,
        workers=parts.innermost.num_workers if parts.is_dataloader else 0,
        in_order=getattr(parts.innermost, "in_order", True),
        ranks=(found.rank, found.world_size) if found and found.split_by else None,
        problems=found.problems if found else [],
    )


def _coverage(parts: LoaderParts, rows: int | None) -> Coverage | None:
    sampler = parts.sampler
    for part in parts.samplers:
        if getattr(part, "replacement", False) is True or is_a(part, "MixtureSampler"):
            return "repeats"
    if rows is None or not iterates_as_stock(sampler) or is_a(sampler, "OrderSampler"):
        return None
    if is_a(sampler, "SubsetRandomSampler"):
        return "subset"
    if is_a(sampler, "RandomSampler", "WeightedRandomSampler"):
        # RandomSampler(range(k)) draws from the first k rows, and is no whole epoch either.
        pool = length_of(getattr(sampler, "data_source", None)) or rows
        if sampler.num_samples != pool:
            return "repeats" if sampler.num_samples > pool else "distinct"
    return "all"


def _shuffled(parts: LoaderParts) -> bool | None:
    if parts.reshuffled_by or stream_shuffles(parts.dataset):
        return True
    ordered_by = parts.ordered_by
    if is_a(ordered_by, "OrderSampler"):
        return None
    declared = getattr(ordered_by, "shuffle", None)
    if isinstance(declared, bool) and (declared or not isinstance(ordered_by, NativeSampler)):
        return declared
    if is_a(ordered_by, *RANDOM_SAMPLERS):
        return True
    return False if isinstance(ordered_by, data.SequentialSampler | NativeSampler) else None
