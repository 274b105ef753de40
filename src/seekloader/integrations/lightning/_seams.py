"""The private parts of Lightning that the adapter stands on."""

from collections.abc import Iterable
from typing import Any

from seekloader.integrations._patching import missing

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")

_EPOCH_LOOP = (
    *("advance", "on_run_start", "on_advance_end", "update_lr_schedulers", "restarting"),
    *("_should_check_val_fx", "_batches_that_stepped", "batch_progress.is_last_batch"),
    *("batch_progress.total.processed", "batch_progress.current.increment_by"),
    *("reset", "scheduler_progress", "automatic_optimization.optim_progress"),
    "_results.update_metrics",
)
_FIT_LOOP = (
    *("setup_data", "is_resuming", "max_batches", "_restarting", "epoch_progress.current.started"),
    *("_combined_loader", "_data_fetcher", "_last_train_dl_reload_epoch"),
    *("_combined_loader_states_to_load", "reset"),
    *(f"epoch_loop.{name}" for name in _EPOCH_LOOP),
)
_EVALUATION_LOOP = (
    *("setup_data", "reset", "_evaluation_step", "_max_batches", "_combined_loader"),
    "_results.update_metrics",
)
_PREDICT_LOOP = (
    *("setup_data", "reset", "_predict_step", "max_batches", "_combined_loader"),
    *("_get_batch_indices", "_predictions"),
)
OF_TRAINER = (
    "_data_connector._prepare_dataloader",
    "_accelerator_connector",
    *(f"predict_loop.{name}" for name in _PREDICT_LOOP),
    *(f"fit_loop.epoch_loop.val_loop.{name}" for name in _EVALUATION_LOOP),
    *(f"fit_loop.{name}" for name in _FIT_LOOP),
)
OF_FIT_DATA = (
    *(f"_data_fetcher.{name}" for name in ("fetched", "done", "length")),
    *(f"_combined_loader.{name}" for name in ("_mode", "_iterator")),
)
"""Of the fit loop, once it has set its data up."""


def require(root: Any, paths: Iterable[str]) -> None:
    if lacking := missing(root, paths):
        raise RuntimeError(
            f"This version of Lightning has no {type(root).__name__}.{lacking[0]}, which "
            "seekloader needs to split the data once and resume it exactly. Upgrade seekloader, "
            "or install Lightning 2.5.6 to 2.6.6, which it is tested with."
        )
