"""The few attributes that Accelerate looks for on a loader.

They only pass the word on: see `seekloader.integrations.accelerate`.
"""

import sys
from typing import TYPE_CHECKING, Any, NoReturn

from torch.utils.data import IterableDataset

from seekloader import hooks


class _NoDataset(IterableDataset[Any]):
    """What `skip_first_batches` is shown. The loader that it returns never reads it."""

    def __iter__(self) -> NoReturn:
        raise RuntimeError(
            "This version of Accelerate's skip_first_batches() is not supported. Use "
            "loader.skip(samples), or upgrade seekloader."
        )


class _Dataset:
    """`loader.dataset`, which is what Accelerate reads first when it builds another loader."""

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if "accelerate" in sys.modules and hooks.notify("dataset_read", sys._getframe(1)):
            return _NoDataset()
        try:
            return loader.__dict__["dataset"]
        except KeyError:
            raise AttributeError("dataset") from None

    def __set__(self, loader: Any, dataset: Any) -> None:
        loader.__dict__["dataset"] = dataset


class _TotalBatchSize:
    """Follows `batch_size`. Unlike a property, it lets a subclass have an attribute of the name."""

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if "ranks_in_batch" not in loader.__dict__:
            raise AttributeError("Only a loader that Accelerate has prepared has total_batch_size.")
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        return size and size * loader.ranks_in_batch


class AccelerateMixin:
    end_of_dataloader = False
    """Under Accelerate: whether the latest batch was the last of its pass."""
    remainder = -1
    """Under Accelerate: the samples in a pass's last step, 0 if it is full, -1 if unknown."""

    if not TYPE_CHECKING:
        dataset = _Dataset()
        total_batch_size = _TotalBatchSize()

    @property
    def gradient_state(self) -> Any:
        """Under Accelerate: its `GradientState`, which cannot be pickled and so is not held."""
        if "ranks_in_batch" not in self.__dict__:
            raise AttributeError("Only a loader that Accelerate has prepared has a gradient_state.")
        return sys.modules["accelerate.state"].GradientState()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """True makes an Accelerator keep this object. It would otherwise shard a copy again."""
        hooks.notify("flag_used", self, False)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        hooks.notify("flag_used", self, True)
