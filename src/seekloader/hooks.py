"""How frameworks are told about loaders and samplers without the library importing them.

An event goes to the function of the same name in the adapter of each framework that the program
has imported, if the adapter has one:

    created(loader_or_sampler)         it has been built, or unpickled as in a spawned process
    epoch_set(sampler, epoch) -> bool  before a sampler's set_epoch; True ignores the call
    sampler_iterated(sampler) -> bool  at the first `next` of a native sampler; may raise.
                                       True says that its wrapper reads ahead

Three more are there for Accelerate, which says nothing of what it does to a loader:

    loader_epoch_set(loader, epoch)    after a loader's set_epoch
    flag_used(loader, is_set)          something reads or sets the flag that says "prepared"
    dataset_read(frame) -> bool        that call reads `loader.dataset`; may raise.
                                       True shows it an empty stream instead
"""

import sys
from importlib import import_module
from typing import Any

_ADAPTERS = {
    "accelerate": "seekloader.integrations.accelerate",
    "lightning.fabric": "seekloader.integrations.fabric",
    "lightning_fabric": "seekloader.integrations.fabric",
    "lightning.pytorch": "seekloader.integrations.lightning",
    "pytorch_lightning": "seekloader.integrations.lightning",
}

in_use = False
"""Whether this process has had one of our loaders or samplers."""


def notify(event: str, *arguments: Any) -> bool:
    """Tell the adapters, and say whether any of them answered True."""
    global in_use
    in_use = True
    names = dict.fromkeys(name for framework, name in _ADAPTERS.items() if framework in sys.modules)
    handlers = (getattr(import_module(name), event, None) for name in names)
    answers = [handler(*arguments) for handler in handlers if handler is not None]
    return any(answers)
