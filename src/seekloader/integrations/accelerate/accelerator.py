"""What `accelerator.prepare` does to one of our loaders, and to the Accelerator's own methods."""

import weakref
from functools import partial
from typing import Any

import torch

from seekloader import DataLoader, Driver, StateError
from seekloader.integrations.accelerate import checkpoints
from seekloader.integrations.accelerate.prepare import (
    adopt,
    note_training,
    prepared_of,
    unsupported,
)
from seekloader.integrations.common import Loader
from seekloader.objects.recognise import calls_from


def flag_used(loader: Loader, is_set: bool) -> None:
    """An Accelerator hands a loader nothing, not even itself. It only asks whether it is prepared.

    So that is the moment to prepare it, and the running call tells by whom.
    """
    calls = calls_from("accelerate.accelerator")
    method = calls[0].f_code.co_name if calls else None
    if is_set and method == "prepare" and prepared_of(loader) is None:
        raise unsupported("prepare() did not ask the loader whether it was prepared")
    if not is_set and method in ("prepare_data_loader", "_prepare_one"):
        try:
            _prepare(loader, calls[0].f_locals["self"], calls[0].f_locals.get("device_placement"))
        except AttributeError as error:  # The caller's getattr would take it for a "no".
            raise RuntimeError(f"The loader could not be prepared: {error}") from error


def _prepare(loader: Loader, accelerator: Any, device_placement: bool | None) -> None:
    if getattr(getattr(accelerator, "parallelism_config", None), "sp_size", 1) > 1:
        raise RuntimeError(
            "DeepSpeed's sequence parallelism (Ulysses) makes several steps of one fetch, so a "
            "place saved between them would lose batches. Use torch's DataLoader with it."
        )
    adopt(loader, accelerator, device_placement)
    driver = Driver(loader)
    driver.bind(pad_tables=accelerator.dataloader_config.even_batches)
    driver.info.table_layout  # noqa: B018  (It raises if the ranks cannot divide a batch.)
    _attach(accelerator)
    # As with Accelerate's own loader, several ranks draw their seed here, and the first's stands.
    driver.agree("seed")


def _attach(accelerator: Any) -> None:
    if isinstance(getattr(accelerator.gather_for_metrics, "__self__", None), _Attachment):
        return
    ours = _Attachment(accelerator)
    accelerator.gather_for_metrics, accelerator.backward = ours.gather_for_metrics, ours.backward
    accelerator.register_save_state_pre_hook(ours.save)
    accelerator.register_load_state_pre_hook(ours.load)


class _Attachment:
    """It holds its Accelerator weakly: a cycle would keep the models until garbage is collected."""

    def __init__(self, accelerator: Any) -> None:
        self._reference = weakref.ref(accelerator)
        self._own_backward = vars(accelerator).get("backward")
        self._has_trained = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reference": self._accelerator}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _reference=weakref.ref(state["_reference"]))

    @property
    def _accelerator(self) -> Any:
        if (accelerator := self._reference()) is None:
            raise ReferenceError("Keep the Accelerator for as long as you call its methods.")
        return accelerator

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        return gather_for_metrics(self._accelerator, input_data, use_gather_object)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        accelerator, self._has_trained = self._accelerator, True
        note_training(accelerator.gradient_state.dataloader_references)
        if self._own_backward is not None:
            return self._own_backward(*args, **kwargs)
        return type(accelerator).backward(accelerator, *args, **kwargs)

    def save(self, models: Any, weights: Any, folder: str) -> None:
        checkpoints.save(self._accelerator, folder, self._has_trained)

    def load(self, models: Any, folder: str) -> None:
        checkpoints.load(self._accelerator, folder)
        for loader in self._accelerator._dataloaders[1:]:
            if (prepared := prepared_of(loader)) and loader.position:
                prepared.check = partial(self._refuse_evaluating, Driver(loader).info.place)

    def _refuse_evaluating(self, loaded: object, loader: Loader) -> None:
        """`backward` has not shown that this pass was over. A move or load makes a new place."""
        models = getattr(self._reference(), "_models", ())  # The loader may outlive it.
        evaluates = models and not any(model.training for model in models)
        if evaluates and Driver(loader).info.place is loaded:
            raise StateError(
                f"This pass would start at sample {loader.position}, where load_state() found the "
                "loader, and the model is in eval mode. After load_state(), call "
                "loader.seek(loader.epoch) if it is an evaluation that must see all rows, or "
                "loader.load_state_dict(loader.state_dict()) to go on from there."
            )


def gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Each row once, in the order's order.

    Accelerate joins equal batches rank after rank and keeps the first `remainder` rows. That is
    right for equal blocks on distinct processes. All else takes `loader.gather`.
    """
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


def _is_regular(loader: Loader, processes: int) -> bool:
    if processes == 1 or loader.last_batch is None:
        return True
    info = Driver(loader).info
    if (layout := info.table_layout) is None:
        return False
    if not (source := info.source).splits:  # Only the sampler or dataset knows what it repeats.
        return loader.topology.world_size == processes or not source.replayed
    equal = layout.tail != "exact" or layout.drop_last
    return layout.split == "block" and equal and layout.world_size == processes


def _survey(accelerator: Any, loader: Loader, data: Any) -> tuple[bool, list[int]]:
    """Whether all pass one row for each sample, and not a loss, say; and whose are all repeats."""
    has_rows = data.ndim if isinstance(data, torch.Tensor) else isinstance(data, list | tuple)
    rows, last = len(Driver(loader).info.batch_to_gather.indices), loader.last_batch
    own = [rows != (len(data) if has_rows else None), last is not None and last.padding == rows]
    found = accelerator.gather(torch.tensor([own], dtype=torch.int64, device=accelerator.device))
    return not found[:, 0].any(), found[:, 1].tolist()
