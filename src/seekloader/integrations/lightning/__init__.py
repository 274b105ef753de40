"""Lightning's Trainer, under both `lightning` and `pytorch_lightning`. See docs/lightning.md.

Lightning calls the two factories through entry points, for every Trainer. Their callback does
nothing, and imports none of the library, until the program has a seekloader loader or sampler.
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
    return [import_module(f"{__name__}.{name}").SeekloaderCallback()]
