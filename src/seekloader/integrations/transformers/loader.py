"""The training loader: built from Trainer's arguments, or taken over from a subclass."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils import data
from transformers import trainer_pt_utils
from transformers.trainer_utils import seed_worker

from seekloader import (
    BalancedPackSampler,
    DataLoader,
    Driver,
    LengthGroupedSampler,
    RandomSampler,
    SequentialSampler,
)
from seekloader.integrations.accelerate.prepare import adopt, data_ranks
from seekloader.integrations.common import Loader, sampler_of, samplers_in
from seekloader.integrations.patching import Patches
from seekloader.integrations.transformers.checkpoints import data_seed
from seekloader.integrations.transformers.packs import PackCollator, only_joins, with_collator
from seekloader.loader.driver import NativeSampler
from seekloader.objects.recognise import is_a

OPTIONS = (
    *("shard", "rng", "max_errors", "timeout", "topology", "split", "seed_fn", "appended"),
    *("checks", "tail", "concurrency", "transform"),
)
"""The loader's arguments that TrainingArguments has no word for."""

_BATCHES_IN_WINDOW, _GROUPS_IN_WINDOW = 128, 16


def build_loader(
    trainer: Any,
    dataset: Any,
    description: str,
    batch_size: int,
    sampler_fn: Callable[[Any], Any] | None,
) -> Loader:
    args = trainer.args
    dataset, collator = with_collator(trainer, dataset, description, whole=True)
    workers = args.dataloader_num_workers
    options: dict[str, Any] = {
        "collate_fn": collator,
        "num_workers": workers,
        "pin_memory": args.dataloader_pin_memory,
        "persistent_workers": args.dataloader_persistent_workers,
        "prefetch_factor": args.dataloader_prefetch_factor,
        "worker_init_fn": partial(seed_worker, num_workers=workers, rank=args.process_index),
        # Older TrainingArguments have no word for these two.
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        "in_order": getattr(args, "dataloader_in_order", True) or not workers,
    }
    sampler = None
    if sampler_fn is not None and not isinstance(dataset, data.IterableDataset):
        sampler = sampler_fn(dataset)
    options |= data_options(trainer, dataset, sampler)
    if is_a(sampler, "BatchRebalanceSampler", of=("transformers",)):  # It splits the data itself.
        options.update(batch_sampler=sampler, shard=False)
    elif isinstance(sampler, data.BatchSampler) or (
        isinstance(sampler, NativeSampler) and Driver(sampler).info.makes_batches
    ):
        options.update(batch_sampler=sampler)
    else:
        options.update(sampler=sampler, batch_size=batch_size, drop_last=args.dataloader_drop_last)
    loader: Loader = DataLoader(dataset, **{**options, **trainer.loader_options})
    adopt(loader, trainer.accelerator)
    return loader


def data_options(trainer: Any, dataset: Any, sampler: Any) -> dict[str, Any]:
    """The arguments that torch's loader does not have."""
    options: dict[str, Any] = {}
    if isinstance(dataset, data.IterableDataset):
        # Trainer splits any stream. The loader can tell whether one of these is split already.
        options["shard"] = None if is_a(dataset, "IterableDataset", of=("datasets",)) else True
        if _arranges_rows(trainer):
            options["split"] = "block"
    else:
        options["rng"] = "batch" if _reads_batches(dataset) else "sample"
    if isinstance(sampler, BalancedPackSampler):  # A block would give one rank all the dearest.
        options["split"] = "stride"
    if not any(Driver(each).info.has_given_seed for each in samplers_in(sampler)):
        options["seed"] = data_seed(trainer.args)
    return options


def native_sampler(stock: Any, trainer: Any, grouping: list[int] | None) -> Any:
    """Our counterpart of a sampler that Trainer chose. `grouping` is that of the saved run."""
    if type(stock) is data.RandomSampler:
        return RandomSampler(stock.data_source)
    if type(stock) is data.SequentialSampler:
        return SequentialSampler(stock.data_source)
    if type(stock) is trainer_pt_utils.LengthGroupedSampler:
        accelerator = trainer.accelerator
        ranks = 1 if accelerator.split_batches else data_ranks(accelerator).world_size
        fitted = _grouping(len(stock.lengths), trainer.args.train_batch_size * ranks)
        window, group = grouping or fitted
        return LengthGroupedSampler(stock.lengths, window, group)
    return stock


def grouping_of(loader: Loader) -> list[int] | None:
    """The order depends on these two, so a run keeps them when its batch size changes."""
    sampler = loader.sampler
    if isinstance(sampler, LengthGroupedSampler):
        return [sampler.window, sampler.group]
    return None


def _grouping(rows: int, global_batch: int) -> list[int]:
    """Whole global batches in a group, and several windows even in a small dataset."""
    window = max(min(_BATCHES_IN_WINDOW, rows // (4 * global_batch)), 1)
    group = max(window // _GROUPS_IN_WINDOW, 1)
    return [window // group * group * global_batch, group * global_batch]


def _arranges_rows(trainer: Any) -> bool:
    """TRL's trainers make their own loader in order to lay out groups of rows across the ranks."""
    kinds = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    return any("get_train_dataloader" in vars(kind) for kind in kinds)


def _reads_batches(dataset: Any) -> bool:
    """Whether reading rows one at a time, to seed each, could be slower or give other values."""
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


def take_over(build: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `build`, which is a subclass's method, and return our loader in place of torch's."""

    def prepare(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        # Accelerate would split the samplers, and hide them in a loader of its own.
        if isinstance(loader, DataLoader):
            return stock(loader, *args, **kwargs)
        return _ours(loader, trainer, prepared=True)

    with Patches() as patches:
        patches.around(trainer.accelerator, "prepare_data_loader", prepare)
        loader = build(trainer, *args, **kwargs)
    if isinstance(loader, data.DataLoader) and not isinstance(loader, DataLoader):
        return _ours(loader, trainer, prepared=False)
    return loader


def _ours(loader: Any, trainer: Any, prepared: bool) -> Loader:
    sampler = sampler_of(loader)
    options = data_options(trainer, loader.dataset, sampler)
    if only_joins(loader.collate_fn):
        options["collate_fn"] = PackCollator(loader.collate_fn, loader.collate_fn)
    if not prepared:
        # Trainer does not split such a loader, so each rank reads what the subclass gave it.
        options["shard"] = None if samplers_in(sampler, data.DistributedSampler) else False
    try:
        ours: Loader = DataLoader.from_torch(loader, **options | trainer.loader_options)
    except TypeError as error:
        raise TypeError(
            f"The loader of {type(trainer).__name__}.get_train_dataloader() cannot keep its "
            f"place. {error}"
        ) from error
    adopt(ours, trainer.accelerator)
    return ours
