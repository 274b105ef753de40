"""One call of `fit`, `validate`, `test` or `predict`: takes our loaders as Lightning meets them."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from seekloader import DataLoader, Driver
from seekloader.integrations.common import Loader, of_all_ranks, read_ours
from seekloader.integrations.lightning import adoption, record
from seekloader.integrations.lightning.adoption import concerns_us, ranks_can_talk, replacement
from seekloader.integrations.lightning.evaluation import Evaluation, Prediction
from seekloader.integrations.lightning.fit import FitCall
from seekloader.integrations.patching import Patches, missing
from seekloader.loader.driver import NativeSampler
from seekloader.objects.recognise import calls_from, owners

_CALL = "_seekloader_call"
_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")


_INTERRUPTED = (
    "after an exception they cannot be asked. To save then, use OnExceptionCheckpoint or "
    "ModelCheckpoint(save_on_exception=True), for which they exchange their states at each step."
)
_NO_GROUP = "there is no process group to ask them through. Have the strategy start one."


class FitPlace(NamedTuple):
    """What a checkpoint is to hold of a fit."""

    saved: record.SavedFit
    per_rank: bool = False
    """Whether the states hold only this rank's part of something that differs by rank."""

    def write(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        saved = self.saved
        if self.per_rank and ranks_can_talk(trainer.strategy) and not trainer.interrupted:
            saved = saved._replace(states=of_all_ranks(saved.states, saved.record.total))
        elif self.per_rank and any(one and one.per_rank for one in map(read_ours, saved.states)):
            once, cause = Patches(), _INTERRUPTED if trainer.interrupted else _NO_GROUP
            once.around(trainer.strategy, "save_checkpoint", partial(_save_and_raise, once, cause))
        record.write(checkpoint, saved)


class LostPlace(NamedTuple):
    """The fit has ended, and its place could not be taken."""

    cause: str

    def write(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        raise RuntimeError(
            f"The loader's place cannot be saved: {self.cause} To save the model alone, pass "
            "weights_only=True."
        )


def _save_and_raise(
    once: Patches, cause: str, lightnings: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """The weights of a run that has failed are worth having all the same."""
    once.undo()
    lightnings(*args, **kwargs)
    raise RuntimeError(
        "The checkpoint has been written with this rank's place in the data alone, so a resume may "
        f"refuse it. The other ranks have places of their own, and {cause}"
    )


class TrainerCall:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._patches = trainer, (patches := Patches())
        patches.set(trainer, _CALL, self)
        patches.around(trainer._data_connector, "_prepare_dataloader", self._prepare)
        patches.around(trainer.strategy, "process_dataloader", self._process)
        if hasattr(trainer.strategy, "_auto_select_batch_size"):
            patches.around(trainer.strategy, "_auto_select_batch_size", _micro_batch_size)
        self.fit = FitCall(trainer, patches) if trainer.state.fn == "fit" else None
        kind = Prediction if trainer.state.fn == "predict" else Evaluation
        self._evaluation = kind(trainer, patches)
        self._must_stay_bare: Loader | None = None

    def load(self, checkpoint: dict[str, Any]) -> None:
        if self.fit is not None:
            self.fit.pending = record.take(checkpoint)

    def place(self) -> FitPlace | None:
        if (fit := self.fit) is None or (saved := fit.saved()) is None:
            return None
        if fit.pending is not None or fit.epoch is None or not fit.epoch.loaders.per_rank:
            return FitPlace(saved)
        shared = fit.epoch.shared(saved) if self._trainer.interrupted else None
        return FitPlace(saved._replace(states=shared)) if shared else FitPlace(saved, per_rank=True)

    def final_place(self) -> FitPlace | LostPlace | None:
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


def open_call(trainer: Any) -> TrainerCall | None:
    """None if this version of Lightning lacks a seam, which only our loaders may suffer from."""
    return None if missing(trainer, adoption.OF_TRAINER) else TrainerCall(trainer)


def refuse_unadopted(trainer: Any, only_training: bool = False) -> None:
    if not hasattr(trainer, _CALL):
        names = _LOADERS[:1] if only_training else _LOADERS
        if any(map(concerns_us, _flatten([getattr(trainer, name, None) for name in names]))):
            _need_call(trainer)


def overrules_set_epoch(sampler: Any) -> bool:
    """The fit loop's calls of `set_epoch` would undo a resume.

    No hook comes between those calls and the user's own, so the running calls must tell them apart.
    """
    loops = [f"{name}.loops.fit_loop" for name in adoption.TRAINERS]
    calls = calls_from(*loops, *(f"{name}.utilities.data" for name in adoption.FABRICS))[:2]
    if [call.f_code.co_name for call in calls] != ["_set_sampler_epoch", "on_advance_start"]:
        return False
    _need_call(owners(calls)[0].trainer)
    # A native sampler in another library's loader is left to Lightning.
    return not isinstance(sampler, NativeSampler) or Driver(sampler).info.in_loader


def _need_call(trainer: Any) -> None:
    if not hasattr(trainer, _CALL):
        adoption.require(trainer, adoption.OF_TRAINER)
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
