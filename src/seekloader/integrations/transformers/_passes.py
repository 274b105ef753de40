"""Tells Trainer's own passes over the train loader from those that a callback makes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset

from seekloader.integrations._looking import pass_of_a_copy
from seekloader.loading.loader import DataLoader


class Passes:
    """The loader's `_pass_wrapper` during `train`, in front of Accelerate's."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.expected = False
        """Whether Trainer is opening an epoch's pass. No callback runs meanwhile."""
        self.disturbed: dict[str, Any] | None = None
        """The state to put a stream back to, if a callback has read from it."""
        self._loader = loader
        self._accelerates: Any = loader._pass_wrapper
        loader._pass_wrapper = self

    def __call__(self, loader: DataLoader[Any], batches: Iterator[Any]) -> Iterator[Any]:
        expected = self.expected
        if not expected and not isinstance(loader.dataset, IterableDataset):
            batches, device = pass_of_a_copy(loader, loader.epoch), self._accelerates.device
            return map(partial(send_to_device, device=device), batches) if device else batches
        if not expected and loader.in_order and self.disturbed is None:
            self.disturbed = loader.state_dict()
        wrapped: Iterator[Any] = self._accelerates(loader, batches)
        return wrapped

    def put_back(self) -> None:
        if self.disturbed is not None:
            self._loader.load_state_dict(self.disturbed)
        self.disturbed = None

    def close(self) -> None:
        self.put_back()
        if self._loader._pass_wrapper is self:
            self._loader._pass_wrapper = self._accelerates
