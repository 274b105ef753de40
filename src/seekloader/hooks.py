"""How frameworks are told about loaders and samplers without the library importing them.

An event goes to the function of the same name in the adapter of each framework that the program
has imported, if the adapter has one:

    loader_built(loader)                   at the end of DataLoader.__init__
    sampler_built(sampler)                 at the end of NativeSampler.__init__
    unpickled(loader_or_sampler)           in a spawned process, where neither of those is heard
    sampler_iterated(sampler, callers)     at the first `next` of a native sampler; may raise.
                                           True says that its wrapper reads ahead
    epoch_set(callers, epoch) -> bool      before a sampler's set_epoch; True ignores the call
    loader_offered(loader, frame)          something asks if Accelerate has prepared the loader
    loader_prepared(loader, frame)         Accelerate marks the loader as prepared
    loader_rebuilt(function)               Accelerate is about to copy the loader; raises
"""

import sys
from importlib import import_module
from types import FrameType
from typing import Any

_ADAPTERS = {
    "accelerate": "seekloader.integrations.accelerate",
    "lightning.fabric": "seekloader.integrations.fabric",
    "lightning_fabric": "seekloader.integrations.fabric",
    "lightning.pytorch": "seekloader.integrations.lightning",
    "pytorch_lightning": "seekloader.integrations.lightning",
}
_CALL_DEPTH = 16


def notify(event: str, *arguments: Any) -> bool:
    """Tell the adapters, and say whether any of them answered True."""
    names = dict.fromkeys(name for framework, name in _ADAPTERS.items() if framework in sys.modules)
    handlers = (getattr(import_module(name), event, None) for name in names)
    answers = [handler(*arguments) for handler in handlers if handler is not None]
    return any(answers)


def callers() -> list[Any]:
    """The objects whose methods led to this call, nearest first.

    A sampler is never told who wraps it, yet a wrapper that reads ahead or shards again decides
    whether its promises hold.
    """
    found: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_CALL_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_varnames[:1] == ("self",) and "self" in frame.f_locals:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found
