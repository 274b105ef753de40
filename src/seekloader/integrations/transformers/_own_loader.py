"""Taking over the torch loader that a subclass builds in its own `get_train_dataloader`."""

from collections.abc import Callable
from typing import Any

from torch.utils import data

from seekloader.integrations._patching import Patches
from seekloader.integrations.accelerate._adoption import adopt
from seekloader.integrations.transformers._loader import data_options
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader


def take_over(build: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `build`, which is a subclass's method, and return our loader in place of torch's."""

    def prepare(stock: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        # Accelerate would split the samplers, and hide them in a loader of its own.
        if isinstance(loader, DataLoader):
            return stock(loader, *args, **kwargs)
        return _ours(loader, trainer, prepared=True)

    patches = Patches()
    patches.around(trainer.accelerator, "prepare_data_loader", prepare)
    try:
        loader = build(trainer, *args, **kwargs)
    finally:
        patches.undo()
    if isinstance(loader, data.DataLoader) and not isinstance(loader, DataLoader):
        return _ours(loader, trainer, prepared=False)
    return loader


def _ours(loader: Any, trainer: Any, prepared: bool) -> DataLoader[Any]:
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    options = data_options(trainer, loader.dataset, sampler)
    if not prepared:
        # Trainer does not split such a loader, so each rank reads what the subclass gave it.
        torch_splits = any(
            isinstance(s, data.DistributedSampler) for s in control.chain_of(sampler)
        )
        options["shard"] = None if torch_splits else False
    try:
        ours: DataLoader[Any] = DataLoader.from_torch(loader, **options | trainer.loader_options)
    except TypeError as error:
        raise TypeError(
            f"The loader of {type(trainer).__name__}.get_train_dataloader() cannot keep its "
            f"place. {error}"
        ) from error
    adopt(ours, trainer.accelerator)
    return ours
