"""`gather_for_metrics`: each row once, in the order's order.

Accelerate joins equal batches rank after rank and keeps the first `remainder` rows. That is right
for equal blocks on distinct processes. All else takes `loader.gather`.
"""

from typing import Any

import torch

from seekloader.loading import control
from seekloader.loading.loader import DataLoader


class GatherForMetrics:
    """Stands in for the method on an Accelerator that has prepared one of our loaders."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._stock = accelerator, type(accelerator).gather_for_metrics

    def __call__(self, input_data: Any, use_gather_object: bool = False) -> Any:
        from accelerate.utils import recursively_apply

        accelerator = self._accelerator
        loader = accelerator.gradient_state.active_dataloader
        if not isinstance(loader, DataLoader):
            return self._stock(accelerator, input_data, use_gather_object=use_gather_object)
        regular = self._is_regular(loader)
        # With batch_size=None a sample is a whole batch, so the remainder does not count rows.
        whole_batches = loader.batch_sampler is None and loader.remainder > 0
        if regular and not whole_batches:
            return self._stock(accelerator, input_data, use_gather_object=use_gather_object)
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if regular:
            return self._of_first(loader.remainder, input_data, use_gather_object)
        if use_gather_object:
            return self._objects(loader, input_data)
        return recursively_apply(lambda tensor: self._tensor(loader, tensor), input_data)

    def _is_regular(self, loader: DataLoader[Any]) -> bool:
        processes = int(self._accelerator.num_processes)
        if processes == 1 or loader.last_batch is None:
            return True
        if (dealing := control.dealing(loader)) is None:
            return False
        if not dealing.by_loader:  # Only the sampler or dataset knows what it repeats.
            return loader.topology.world_size == processes or not control.per_rank(loader)
        layout = dealing.layout
        equal = layout.tail != "exact" or layout.drop_last
        return layout.split == "block" and equal and layout.world_size == processes

    def _of_first(self, processes: int, data: Any, as_objects: bool) -> Any:
        """All that the first processes pass. The others hold repeats."""
        from accelerate.utils import gather_object, recursively_apply

        accelerator = self._accelerator
        if as_objects:
            return [item for part in gather_object([data])[:processes] for item in part]
        return recursively_apply(
            lambda rows: rows[: len(rows) // accelerator.num_processes * processes],
            accelerator.gather(data),
        )

    def _tensor(self, loader: DataLoader[Any], tensor: torch.Tensor) -> Any:
        if self._is_per_sample(loader, len(tensor) if tensor.ndim else None):
            return loader.gather(tensor)
        return self._stock(self._accelerator, tensor)

    def _objects(self, loader: DataLoader[Any], items: Any) -> Any:
        from accelerate.utils import gather_object

        accelerator = self._accelerator
        rows = len(items) if isinstance(items, list | tuple | torch.Tensor) else None
        if not self._is_per_sample(loader, rows):
            return self._stock(accelerator, items, use_gather_object=True)
        parts = gather_object([list(items)])
        names = [[accelerator.process_index, row] for row in range(len(items))]
        found = loader.gather(torch.tensor(names, device=accelerator.device))
        return [parts[process][row] for process, row in found.tolist()]

    def _is_per_sample(self, loader: DataLoader[Any], rows: int | None) -> bool:
        """Whether all ranks pass one row for each sample, and not a loss, say."""
        misfit = torch.tensor(int(rows != control.rows_to_gather(loader)))
        return not self._accelerator.gather(misfit.to(self._accelerator.device)).any()
