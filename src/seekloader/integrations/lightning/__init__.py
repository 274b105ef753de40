"""Lightning's Trainer, under both `lightning` and `pytorch_lightning`. See docs/lightning.md.

Lightning calls the two factories through entry points, for every Trainer. Their callback does
nothing until it meets a seekloader loader or sampler.
"""

from importlib import import_module
from typing import Any

__all__ = ["lightning_callbacks", "pytorch_lightning_callbacks"]


def lightning_callbacks() -> list[Any]:
    """The callbacks for a `lightning.pytorch.Trainer`."""
    return _callbacks("_for_lightning")


def pytorch_lightning_callbacks() -> list[Any]:
    """The callbacks for a `pytorch_lightning.Trainer`."""
    return _callbacks("_for_pytorch_lightning")


def _callbacks(name: str) -> list[Any]:
    try:
        import_module("seekloader.loading.loader")
    except Exception:  # Then no run can be using the loader, and none may fail because of it.
        return []
    return [import_module(f"{__name__}.{name}").SeekloaderCallback()]


def epoch_set(callers: list[Any], epoch: int) -> bool:
    """Overrule the fit loop, which would undo a resume in a loader that has cycled."""
    loop: Any = next((caller for caller in callers if not _is_sampler(caller)), None)
    if type(loop).__name__ != "_FitLoop":
        return False
    from seekloader.integrations.lightning._callback import run_of

    return run_of(loop.trainer).sets_epoch_of(callers[0])


def _is_sampler(caller: Any) -> bool:
    return hasattr(caller, "set_epoch") or type(caller).__module__.startswith("seekloader.samplers")
