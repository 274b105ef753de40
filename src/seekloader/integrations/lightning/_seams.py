"""The private parts of Lightning that the adapter stands on, and how it gets between them."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

_EPOCH_LOOP = (
    *("advance", "on_run_start", "on_advance_end", "update_lr_schedulers", "restarting"),
    *("_should_check_val_fx", "_batches_that_stepped", "batch_progress.is_last_batch"),
    *("batch_progress.total.processed", "batch_progress.current.increment_by"),
    *("val_loop.reset", "val_loop._max_batches", "val_loop._combined_loader"),
)
_FIT_LOOP = (
    *("setup_data", "is_resuming", "max_batches", "_restarting", "epoch_progress.current.started"),
    *("_combined_loader", "_data_fetcher", "_last_train_dl_reload_epoch"),
    "_combined_loader_states_to_load",
    *(f"epoch_loop.{name}" for name in _EPOCH_LOOP),
)
OF_TRAINER = (
    "_data_connector._prepare_dataloader",
    "_accelerator_connector",
    "predict_loop._get_batch_indices",
    *(f"fit_loop.{name}" for name in _FIT_LOOP),
)
OF_FIT_DATA = (
    *(f"_data_fetcher.{name}" for name in ("fetched", "done", "length")),
    *(f"_combined_loader.{name}" for name in ("_mode", "_iterator")),
)
"""Of the fit loop, once it has set its data up."""

_ABSENT = object()


def missing(root: Any, paths: Iterable[str]) -> list[str]:
    def step(owner: Any, name: str) -> Any:
        return owner if owner is _ABSENT else getattr(owner, name, _ABSENT)

    return [path for path in paths if reduce(step, path.split("."), root) is _ABSENT]


def require(root: Any, paths: Iterable[str]) -> None:
    if lacking := missing(root, paths):
        raise RuntimeError(
            f"This version of Lightning has no {type(root).__name__}.{lacking[0]}, which "
            "seekloader needs to split the data once and resume it exactly. Upgrade seekloader, "
            "or install Lightning 2.6.6, which it is tested with."
        )


class Patches:
    """Attributes set on single objects, never on classes, until `undo`."""

    def __init__(self) -> None:
        self._before: list[tuple[Any, str, list[Any]]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner)
        self._before.append((owner, name, [own[name]] if name in own else []))
        own[name] = value

    def around(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of the method go to `wrapper`, with the method as its first argument."""
        # A bound method would be pickled by name, and so come back as the wrapper.
        method = vars(owner).get(name) or partial(getattr(type(owner), name), owner)
        self.set(owner, name, partial(wrapper, method))

    def undo(self) -> None:
        while self._before:
            owner, name, before = self._before.pop()
            vars(owner).pop(name, None)
            vars(owner).update((name, value) for value in before)
