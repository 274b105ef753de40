"""One call of `fit`, `validate`, `test` or `predict`: takes our loaders as Lightning meets them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seekloader.integrations._patching import Patches, missing
from seekloader.integrations.lightning import _record, _seams
from seekloader.integrations.lightning._adoption import concerns_us, replacement
from seekloader.integrations.lightning._evaluation import Evaluation, Prediction
from seekloader.integrations.lightning._fit import Fit
from seekloader.integrations.lightning._saving import LostPlace, Place, place_of
from seekloader.loader import control
from seekloader.loader.data_loader import DataLoader
from seekloader.objects.recognise import calls_from, owners
from seekloader.samplers.native import NativeSampler

_RUN = "_seekloader_run"
_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")


class Run:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._patches = trainer, (patches := Patches())
        patches.set(trainer, _RUN, self)
        patches.around(trainer._data_connector, "_prepare_dataloader", self._prepare)
        patches.around(trainer.strategy, "process_dataloader", self._process)
        if hasattr(trainer.strategy, "_auto_select_batch_size"):
            patches.around(trainer.strategy, "_auto_select_batch_size", _micro_batch_size)
        self.fit = Fit(trainer, patches) if trainer.state.fn == "fit" else None
        kind = Prediction if trainer.state.fn == "predict" else Evaluation
        self._evaluation = kind(trainer, patches)
        self._must_stay_bare: DataLoader[Any] | None = None

    def load(self, checkpoint: dict[str, Any]) -> None:
        if self.fit is not None:
            self.fit.pending = _record.take(checkpoint)

    def place(self) -> Place | None:
        return None if self.fit is None else place_of(self.fit, self._trainer)

    def final_place(self) -> Place | LostPlace | None:
        try:
            return self.place()
        except Exception as error:  # It must not hide the exception that ended the fit.
            return LostPlace(str(error))

    def close(self) -> None:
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
        loader = replacement(dataloader, trainer.strategy)
        split = getattr(trainer._accelerator_connector, "use_distributed_sampler", True)
        if stage == "train" and self.fit is not None:
            loader = self.fit.meet(loader, split)
        else:
            self._evaluation.meet(loader, split)
        if not isinstance(loader, DataLoader):
            return lightnings(loader, *args, **kwargs) if stage == "predict" else loader
        if stage == "train" or loader.topology.world_size > 1:
            self._must_stay_bare = loader
        return loader

    def _process(self, lightnings: Callable[[Any], Any], dataloader: Any) -> Any:
        bare, self._must_stay_bare = self._must_stay_bare, None
        if (processed := lightnings(dataloader)) is not dataloader and dataloader is bare:
            raise RuntimeError(
                f"{type(self._trainer.strategy).__name__}.process_dataloader() wraps the "
                "seekloader.DataLoader, so checkpoints would not hold its place, and metrics would "
                "count its padding. Have that method return the loader as it is, and change "
                "batches in the strategy's batch_to_device()."
            )
        return processed


def open_run(trainer: Any) -> Run | None:
    """None if this version of Lightning lacks a seam, which only our loaders may suffer from."""
    return None if missing(trainer, _seams.OF_TRAINER) else Run(trainer)


def refuse_unadopted(trainer: Any, only_training: bool = False) -> None:
    if not hasattr(trainer, _RUN):
        names = _LOADERS[:1] if only_training else _LOADERS
        if any(map(concerns_us, _flatten([getattr(trainer, name, None) for name in names]))):
            _need_run(trainer)


def overrules_set_epoch(sampler: Any) -> bool:
    """The fit loop's calls of `set_epoch` would undo a resume.

    No hook comes between those calls and the user's own, so the running calls must tell them apart.
    """
    loops = [f"{name}.loops.fit_loop" for name in _seams.TRAINERS]
    calls = calls_from(*loops, *(f"{name}.utilities.data" for name in _seams.FABRICS))[:2]
    if [call.f_code.co_name for call in calls] != ["_set_sampler_epoch", "on_advance_start"]:
        return False
    _need_run(owners(calls)[0].trainer)
    # A native sampler in another library's loader is left to Lightning.
    return not isinstance(sampler, NativeSampler) or control.sampler_facts(sampler).in_loader


def _need_run(trainer: Any) -> None:
    if not hasattr(trainer, _RUN):
        _seams.require(trainer, _seams.OF_TRAINER)
        raise RuntimeError(
            "seekloader's callback is not in this Trainer, so the data cannot be split once and "
            "resumed exactly. Lightning adds it if seekloader is installed with pip. Otherwise, "
            "or after replacing trainer.callbacks, add what lightning_callbacks() or "
            "pytorch_lightning_callbacks() of seekloader.integrations.lightning returns."
        )


def _flatten(loaders: Any) -> Iterator[Any]:
    if isinstance(loaders, Mapping | list | tuple):
        for each in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _flatten(each)
    else:
        yield loaders


def _micro_batch_size(lightnings: Callable[[], int | None]) -> int:
    """DeepSpeed needs a number, for its logs. A token budget has none, so it gets the default."""
    return lightnings() or 1
