"""The callback that Lightning loads into every Trainer. It starts and ends runs, and saves."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from seekloader.core.errors import DataWarning
from seekloader.integrations._base import of_all_ranks
from seekloader.integrations._patching import missing
from seekloader.integrations.lightning import _record, _seams
from seekloader.integrations.lightning._adoption import concerns_us, ranks_can_talk
from seekloader.integrations.lightning._fit import Fit
from seekloader.integrations.lightning._run import Run
from seekloader.loading import control
from seekloader.recognise import calls_from, owners
from seekloader.samplers.native import NativeSampler

_LOOPS = {"fit_loop": "on_advance_start", "evaluation_loop": "reset"}
_RUN = "_seekloader_run"
_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")


class _Place(NamedTuple):
    saved: _record.Saved
    per_rank: bool
    """Whether the states hold only this rank's part of something that differs by rank."""


def run_of(trainer: Any) -> Run:
    """The run in progress. It raises, so call it only where our loader or sampler is in use."""
    run: Run | None = getattr(trainer, _RUN, None)
    if run is None:
        _seams.require(trainer, _seams.OF_TRAINER)
        raise RuntimeError(
            "seekloader's callback is not in this Trainer, so the data cannot be split once and "
            "resumed exactly. Lightning adds it if seekloader is installed with pip. Otherwise, "
            "or after replacing trainer.callbacks, add what lightning_callbacks() or "
            "pytorch_lightning_callbacks() of seekloader.integrations.lightning returns."
        )
    return run


def epoch_set(sampler: Any, epoch: int) -> bool:
    """Overrule the loops' calls of `set_epoch`, which would undo a resume or end a running epoch.

    No hook comes between those calls and the user's own, so the running calls must tell them apart.
    """
    loops = [f"{name}.loops.{loop}" for name in _seams.TRAINERS for loop in _LOOPS]
    calls = calls_from(*loops, *(f"{name}.utilities.data" for name in _seams.FABRICS))[:2]
    names = [call.f_code.co_name for call in calls]
    if names not in (["_set_sampler_epoch", method] for method in _LOOPS.values()):
        return False
    trainer = owners(calls)[0].trainer
    if names[1] == "reset" and not hasattr(trainer, _RUN):
        return False
    run_of(trainer)  # which raises if nobody took the fit loop's place
    # A native sampler in another library's loader is left to Lightning.
    return not isinstance(sampler, NativeSampler) or control.sampler_facts(sampler).in_loader


class Hooks:
    """All of the callback but its base class, which differs between the two packages."""

    def __init__(self) -> None:
        self._last_fit: _Place | None = None
        self._log: Any = None

    @property
    def log(self) -> Any:
        return self._log

    @log.setter
    def log(self, log: Any) -> None:
        # Lightning gives each callback the module's `log` as a run begins. The `setup` hook is too
        # late: a DataModule's comes first, and may build the loaders by reading from the trainer.
        self._log = log
        trainer = getattr(getattr(log, "__self__", None), "_trainer", None)
        if trainer is not None and self._acts_in(trainer):
            self._close(trainer)
            self._open(trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._acts_in(trainer) and not hasattr(trainer, _RUN):
            self._refuse_unadopted(trainer, _LOADERS[:1] if stage == "fit" else ())
            self._open(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._acts_in(trainer):
            self._close(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._refuse_unadopted(trainer, _LOADERS)

    on_validation_start = on_test_start = on_predict_start = on_train_start

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if fit := self._fit(trainer):
            fit.share()

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        if self._acts_in(trainer) and hasattr(trainer, _RUN):
            run_of(trainer).evaluation.end()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_test_end(trainer, pl_module)
        fit = self._fit(trainer)
        if fit and fit.epoch is not None and not trainer.sanity_checking:
            fit.epoch.validated = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if fit := self._fit(trainer):
            fit.pending = _record.take(checkpoint)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        fit = self._fit(trainer)
        place = _place_of(fit, trainer) if fit else self._last_fit
        if place is None or not self._acts_in(trainer):
            return
        saved = place.saved
        if place.per_rank and ranks_can_talk(trainer.strategy) and not trainer.interrupted:
            saved = saved._replace(states=of_all_ranks(saved.states, saved.record.total))
        elif place.per_rank:
            warnings.warn(
                "The loader's state differs by rank, and the other ranks cannot be asked for "
                "theirs now, so this checkpoint may be refused on resume. To save on an exception, "
                "use OnExceptionCheckpoint or ModelCheckpoint(save_on_exception=True).",
                DataWarning,
                stacklevel=2,
            )
        _record.write(checkpoint, saved)

    def _acts_in(self, trainer: Any) -> bool:
        """A list of callbacks that several Trainers were given holds one of us for each."""
        return next((c for c in trainer.callbacks[::-1] if isinstance(c, Hooks)), None) is self

    def _fit(self, trainer: Any) -> Fit | None:
        run: Run | None = getattr(trainer, _RUN, None)
        return run.fit if run is not None and self._acts_in(trainer) else None

    def _open(self, trainer: Any) -> None:
        if not missing(trainer, _seams.OF_TRAINER):
            setattr(trainer, _RUN, Run(trainer))

    def _close(self, trainer: Any) -> None:
        if (run := vars(trainer).pop(_RUN, None)) is None:
            return
        try:
            if run.fit is not None:
                self._last_fit = None
                self._last_fit = _place_of(run.fit, trainer)
        except Exception as error:  # It must not hide the exception that ended the fit.
            message = f"The loader's place cannot be saved: {error!r}"
            warnings.warn(message, DataWarning, stacklevel=2)
        finally:
            run.close()

    def _refuse_unadopted(self, trainer: Any, names: tuple[str, ...]) -> None:
        if not hasattr(trainer, _RUN) and any(
            map(concerns_us, _flatten([getattr(trainer, name, None) for name in names]))
        ):
            run_of(trainer)


def _place_of(fit: Fit, trainer: Any) -> _Place | None:
    if (saved := fit.saved()) is None:
        return None
    if fit.pending is not None or fit.epoch is None or not fit.epoch.loaders.per_rank:
        return _Place(saved, False)
    shared = fit.epoch.shared(saved) if trainer.interrupted else None
    return _Place(saved._replace(states=shared), False) if shared else _Place(saved, True)


def _flatten(loaders: Any) -> Iterator[Any]:
    if isinstance(loaders, Mapping | list | tuple):
        for each in loaders.values() if isinstance(loaders, Mapping) else loaders:
            yield from _flatten(each)
    else:
        yield loaders
