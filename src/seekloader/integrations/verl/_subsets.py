"""`data.train_max_samples` and `val_max_samples`, which verl draws anew at each start."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch


def with_seed(argument: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around a maker of datasets, whose `argument` is the `data` part of verl's config.

    With no `data.seed`, the subset gets the seed that verl's shuffle then has: a new generator's.
    """
    from omegaconf import DictConfig, open_dict

    call = inspect.signature(original).bind(*args, **kwargs)
    config, most = call.arguments.get(argument), call.arguments.get("max_samples") or 0
    if most > 0 and isinstance(config, DictConfig) and config.get("seed") is None:
        config = call.arguments[argument] = copy.deepcopy(config)
        with open_dict(config):
            config.seed = torch.Generator().initial_seed()
    return original(*call.args, **call.kwargs)
