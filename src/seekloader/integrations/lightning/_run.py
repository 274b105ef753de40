"""One call of `fit`, `validate`, `test` or `predict`: takes our loaders as Lightning meets them."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import BatchSampler

from seekloader.integrations._base import StepLog
from seekloader.integrations._patching import Patches
from seekloader.integrations.lightning._adoption import (
    adopt,
    concerns_us,
    ranks_can_talk,
    samplers_of,
    warn_if_split_unasked,
)
from seekloader.integrations.lightning._evaluation import Evaluation
from seekloader.integrations.lightning._fit import Fit
from seekloader.integrations.lightning._loaders import batches_of, limited
from seekloader.loading import control
from seekloader.loading.loader import DataLoader

_VERIFIED: "weakref.WeakSet[DataLoader[Any]]" = weakref.WeakSet()


class Run:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._patches = trainer, Patches()
        self._patches.around(trainer._data_connector, "_prepare_dataloader", self._prepare)
        self.fit = Fit(trainer, self._patches) if trainer.state.fn == "fit" else None
        self.evaluation, self._validating = Evaluation(trainer), False
        if hasattr(trainer.strategy, "_auto_select_batch_size"):
            self._patches.around(trainer.strategy, "_auto_select_batch_size", _micro_batch_size)
        self._predicted: dict[DataLoader[Any], StepLog] = {}

    def close(self) -> None:
        self.evaluation.close()
        if self.fit is not None:
            self.fit.close()
        self._patches.undo()

    def _prepare(
        self, lightnings: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Lightning would build the loader again, around a sampler of its own."""
        if not concerns_us(dataloader):
            return lightnings(dataloader, *args, **kwargs)
        trainer, stage = self._trainer, kwargs["mode"] if "mode" in kwargs else args[-1]
        loader = adopt(dataloader, trainer.strategy)
        if not getattr(trainer._accelerator_connector, "use_distributed_sampler", True):
            warn_if_split_unasked(dataloader)
        if stage == "train" and self.fit is not None:
            self.fit.meet(loader)
        elif not isinstance(loader, DataLoader):
            if stage == "predict":
                self._refuse_padding(loader)
                return lightnings(loader, *args, **kwargs)
        else:
            if stage == "predict":
                self._predict_each_row_once(loader)
            self._prepare_evaluation(loader)
        return loader

    def _prepare_evaluation(self, loader: DataLoader[Any]) -> None:
        trainer = self._trainer
        if trainer.predicting:
            loader.set_epoch(trainer.fit_loop.epoch_progress.current.processed)
        elif self.fit is None:
            self.evaluation.begin(loader)
        elif not self._validating:
            self._validating = True
            self._patches.around(trainer.fit_loop.epoch_loop.val_loop, "reset", self._validate)
        # With shard=False, ranks may have data of their own. After one run, with tail="exact",
        # they may have taken different numbers of steps.
        checkable = loader.shard is not False and loader not in _VERIFIED
        if checkable and ranks_can_talk(trainer.strategy):
            _VERIFIED.add(loader)
            control.verify(loader)

    def _validate(self, lightnings_reset: Callable[[], None]) -> None:
        """Before each validation in a fit. Lightning would keep the first one's lengths."""
        loop = self._trainer.fit_loop.epoch_loop.val_loop
        for index, loader in enumerate(loop._combined_loader.flattened):
            if isinstance(loader, DataLoader):
                self.evaluation.begin(loader)
                limit = self._trainer.limit_val_batches
                loop._max_batches[index] = limited(batches_of(loader), limit)
        lightnings_reset()

    def _predict_each_row_once(self, loader: DataLoader[Any]) -> None:
        """Until the run ends, the loader neither pads nor drops, and notes each batch's rows."""
        arguments = {
            **control.arguments_of(loader, DataLoader),
            "tail": "exact",
            "drop_last": False,
        }
        batches = arguments.get("batch_sampler")
        if type(batches) is BatchSampler and batches.drop_last:
            arguments["batch_sampler"] = BatchSampler(batches.sampler, batches.batch_size, False)
        elif not loader.drop_last and loader.topology.world_size == 1:
            arguments = {}
        if arguments:
            exact = adopt(DataLoader(**arguments), self._trainer.strategy)
            for name, value in control.insides(exact).items():
                self._patches.set(loader, name, value)
        if not self._predicted:
            self._patches.around(self._trainer.predict_loop, "_get_batch_indices", self._indices)
        self._patches.watch(loader, self._predicted.setdefault(loader, StepLog(keeps_indices=True)))

    def _indices(self, lightnings: Callable[[Any], Any], dataloader: Any) -> Any:
        """What a BasePredictionWriter gets as `batch_indices`."""
        ours = isinstance(dataloader, DataLoader)
        return self._predicted[dataloader].indices if ours else lightnings(dataloader)

    def _refuse_padding(self, loader: Any) -> None:
        if any(sampler.num_replicas > 1 for sampler in samplers_of(loader)):
            raise RuntimeError(
                f"Inside a {type(loader).__name__}, a seekloader sampler repeats rows to give all "
                "ranks equal parts, so predict would return them twice. Use "
                "seekloader.DataLoader, or predict on one device."
            )


def _micro_batch_size(lightnings: Callable[[], int | None]) -> int:
    """DeepSpeed needs a number, for its logs. A token budget has none, so it gets the default."""
    return lightnings() or 1
