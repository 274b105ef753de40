"""`gather_for_metrics`: each row once, in the order's order.

Accelerate joins equal batches rank after rank and keeps the first `remainder` rows. That is right
for equal blocks on distinct processes. All else takes `loader.gather`.
"""

from functools import partial
from typing import Any

import torch

from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader


def gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Stands in for the method on an Accelerator that has prepared one of our loaders."""
    from accelerate.utils import gather_object, recursively_apply

    stock = partial(type(accelerator).gather_for_metrics, accelerator)
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, DataLoader):
        return stock(input_data, use_gather_object=use_gather_object)
    regular = _is_regular(loader, accelerator.num_processes)
    # With batch_size=None a sample is a whole batch, so the remainder counts processes, not rows.
    if regular and not (loader.batch_sampler is None and loader.remainder > 0):
        return stock(input_data, use_gather_object=use_gather_object)

    def join(data: Any, as_objects: bool = False) -> Any:
        if regular:
            parts = gather_object([data]) if as_objects else accelerator.gather(data)
            kept = parts[: len(parts) // accelerator.num_processes * loader.remainder]
            return [item for part in kept for item in part] if as_objects else kept
        is_per_sample, is_padding = _survey(accelerator, loader, data)
        if not is_per_sample and not any(is_padding):
            return stock(data, use_gather_object=as_objects)
        if not is_per_sample:
            whole = gather_object([data]) if as_objects else accelerator.gather(data)
            parts = whole if as_objects else whole.chunk(len(is_padding))
            kept = [part for part, repeats in zip(parts, is_padding, strict=True) if not repeats]
            return [item for part in kept for item in part] if as_objects else torch.cat(kept)
        if not as_objects:
            return loader.gather(data)
        parts = gather_object([list(data)])
        names = [[accelerator.process_index, row] for row in range(len(data))]
        found = loader.gather(torch.tensor(names, device=accelerator.device))
        return [parts[process][row] for process, row in found.tolist()]

    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    return join(input_data, True) if use_gather_object else recursively_apply(join, input_data)


def _is_regular(loader: DataLoader[Any], processes: int) -> bool:
    if processes == 1 or loader.last_batch is None:
        return True
    if (dealing := control.dealing(loader)) is None:
        return False
    if not dealing.by_loader:  # Only the sampler or dataset knows what it repeats.
        return loader.topology.world_size == processes or not dealing.replayed
    layout = dealing.layout
    equal = layout.tail != "exact" or layout.drop_last
    return layout.split == "block" and equal and layout.world_size == processes


def _survey(accelerator: Any, loader: DataLoader[Any], data: Any) -> tuple[bool, list[int]]:
    """Whether all pass one row for each sample, and not a loss, say; and whose are all repeats."""
    has_rows = data.ndim if isinstance(data, torch.Tensor) else isinstance(data, list | tuple)
    rows, last = control.rows_to_gather(loader), loader.last_batch
    own = [rows != (len(data) if has_rows else None), last is not None and last.padding == rows]
    found = accelerator.gather(torch.tensor([own], dtype=torch.int64, device=accelerator.device))
    return not found[:, 0].any(), found[:, 1].tolist()
