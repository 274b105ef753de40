"""The methods and hooks that an Accelerator gets once it has prepared one of our loaders."""

import weakref
from functools import partial
from typing import Any

from seekloader.errors import StateError
from seekloader.integrations.accelerate import _checkpoints, _metrics
from seekloader.integrations.accelerate._passes import note_training, passes_of
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader
from seekloader.state.history import Place


def attach(accelerator: Any) -> None:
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
        return _metrics.gather_for_metrics(self._accelerator, input_data, use_gather_object)

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        accelerator, self._has_trained = self._accelerator, True
        note_training(accelerator.gradient_state.dataloader_references)
        if self._own_backward is not None:
            return self._own_backward(*args, **kwargs)
        return type(accelerator).backward(accelerator, *args, **kwargs)

    def save(self, models: Any, weights: Any, folder: str) -> None:
        _checkpoints.save(self._accelerator, folder, self._has_trained)

    def load(self, models: Any, folder: str) -> None:
        _checkpoints.load(self._accelerator, folder)
        for loader in self._accelerator._dataloaders[1:]:
            if (passes := passes_of(loader)) and loader.position:
                passes.check = partial(self._refuse_evaluating, control.saved_place(loader))

    def _refuse_evaluating(self, loaded: Place, loader: DataLoader[Any]) -> None:
        """`backward` has not shown that this pass was over. A move or load makes a new `Place`."""
        models = getattr(self._reference(), "_models", ())  # The loader may outlive it.
        evaluates = models and not any(model.training for model in models)
        if evaluates and control.saved_place(loader) is loaded:
            raise StateError(
                f"This pass would start at sample {loader.position}, where load_state() found the "
                "loader, and the model is in eval mode. After load_state(), call "
                "loader.seek(loader.epoch) if it is an evaluation that must see all rows, or "
                "loader.load_state_dict(loader.state_dict()) to go on from there."
            )
