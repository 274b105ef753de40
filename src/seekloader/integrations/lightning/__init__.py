"""Lightning's Trainer, under both `lightning` and `pytorch_lightning`. See docs/lightning.md.

Lightning calls the two factories through entry points, for every Trainer. Their callback sleeps
until the program has one of our loaders or samplers, or a checkpoint of one. So this module imports
nothing that a program without them would not have loaded anyway.
"""

import weakref
from functools import cache
from importlib import import_module
from typing import Any

from seekloader import hooks

__all__ = ["lightning_callbacks", "pytorch_lightning_callbacks"]

_sleeping: "weakref.WeakSet[_Callback]" = weakref.WeakSet()  # in a run that has begun


def lightning_callbacks() -> list[Any]:
    """The callbacks for a `lightning.pytorch.Trainer`, which adds them itself as a rule.

    Example::

        >>> trainer.callbacks = [*mine, *lightning_callbacks()]  # doctest: +SKIP
    """
    return [_new_callback("lightning.pytorch")]


def pytorch_lightning_callbacks() -> list[Any]:
    """As `lightning_callbacks`, for a `pytorch_lightning.Trainer`."""
    return [_new_callback("pytorch_lightning")]


def _new_callback(package: str) -> Any:
    return _callback_class(package)()


@cache
def _callback_class(package: str) -> type:
    bases = (_Callback, import_module(package).Callback)
    return type("SeekloaderCallback", bases, {"__module__": __name__, "_package": package})


def _calls() -> Any:
    return import_module("seekloader.integrations.lightning.call")


def created(_: Any) -> None:
    """A run may build the program's first loader itself, as in `train_dataloader`."""
    while _sleeping:
        _sleeping.pop().wake()


def epoch_set(sampler: Any, epoch: int) -> bool:
    return bool(_calls().overrules_set_epoch(sampler))


class _Callback:
    """All of the callback but its base class, which differs between the two packages."""

    _package: str

    def __init__(self) -> None:
        self._log: Any = None
        self._trainer: Any = None  # while it runs
        self._call: Any = None
        self._loaded: dict[str, Any] | None = None  # of a checkpoint that was loaded in its sleep
        self._last_fit: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self._package,), vars(self)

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
            self._close()
            self._open(trainer)

    def wake(self) -> None:
        _sleeping.discard(self)
        self._call = _calls().open_call(self._trainer)
        if self._call is not None and self._loaded is not None:
            self._call.load(self._loaded)
        self._loaded = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._acts_in(trainer) and self._call is None:
            if hooks.in_use and stage == "fit":
                _calls().refuse_unadopted(trainer, only_training=True)
            self._open(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer is self._trainer:
            self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if hooks.in_use:
            _calls().refuse_unadopted(trainer)

    on_test_start = on_predict_start = on_validation_start

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_start(trainer, pl_module)
        self._loaded = None
        if fit := self._fit(trainer):
            fit.pending = None

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if fit := self._fit(trainer):
            fit.catch_up()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if fit := self._fit(trainer):
            fit.begin_step()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        fit = self._fit(trainer)
        if fit and fit.epoch is not None and not trainer.sanity_checking:
            fit.epoch.validated = True

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer is not self._trainer or trainer.state.fn != "fit":
            return
        if self in _sleeping and "seekloader" in checkpoint:
            self.wake()
        if self._call is not None:
            self._call.load(checkpoint)
        else:
            self._loaded = {"loops": checkpoint.get("loops", {})}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        place = self._call.place() if self._fit(trainer) else self._last_fit
        if place is not None and self._acts_in(trainer):
            place.write(trainer, checkpoint)

    def _acts_in(self, trainer: Any) -> bool:
        """A list of callbacks that several Trainers were given holds one of us for each."""
        return next((c for c in trainer.callbacks[::-1] if isinstance(c, _Callback)), None) is self

    def _fit(self, trainer: Any) -> Any:
        return self._call.fit if self._call is not None and trainer is self._trainer else None

    def _open(self, trainer: Any) -> None:
        self._trainer = trainer
        if hooks.in_use:
            self.wake()
        else:
            _sleeping.add(self)

    def _close(self) -> None:
        _sleeping.discard(self)
        call, self._call, self._trainer, self._loaded = self._call, None, None, None
        if call is None:
            return
        try:
            if call.fit is not None:
                self._last_fit = call.final_place()
        finally:
            call.close()
