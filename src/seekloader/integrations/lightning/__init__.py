"""Lightning's Trainer, under both `lightning` and `pytorch_lightning`. See docs/lightning.md.

Lightning calls the two factories through entry points, for every Trainer. Their callback does
nothing until it meets a seekloader loader or sampler.
"""

import sys
from importlib import import_module
from traceback import walk_stack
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
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "_set_sampler_epoch" and frame.f_back is not None:
            if frame.f_back.f_code.co_name != "on_advance_start":
                break
            from seekloader.integrations.lightning._callback import run_of

            run_of(frame.f_back.f_locals["self"].trainer)  # which raises if nobody took its place
            # A native sampler in another library's loader is left to Lightning.
            return bool(getattr(callers[0], "_in_loader", True))
    return False
